"""Reading the flowsheet's inequalities, and its bounds at every time point, for a controller."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core import Block, Constraint
from pyomo.core.base.component import ComponentData
from pyomo.core.base.param import ParamData
from pyomo.core.expr.visitor import identify_mutable_parameters, identify_variables

from idaes_estim.compiler.addresses import Address, locate, name_of
from idaes_estim.compiler.clock import CLOCK
from idaes_estim.compiler.elements import Term, bounds_of, is_free, stored_value
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.compiler.translation import Graph
from idaes_estim.errors import FlowsheetError, listing
from idaes_estim.model.kernel import column
from idaes_estim.model.readout import Readout
from idaes_estim.model.timed_bounds import FlowsheetLimits, TimedBounds

_OPEN = (-np.inf, np.inf)


@dataclass
class _Limit:
    """One formula, with its bounds by time point. Those under None hold at all times."""

    name: str
    value: ca.SX
    bounds: dict[float | None, tuple[float, float]] = field(default_factory=dict)

    def tighten(self, t: float | None, lower: float, upper: float) -> None:
        old = self.bounds.get(t, _OPEN)
        self.bounds[t] = max(old[0], lower), min(old[1], upper)

    def along(self, times: list[float]) -> np.ndarray:
        """The first time point often lacks what all others have, and then takes the second's."""
        table = np.array([self.bounds.get(t, self.bounds.get(None, _OPEN)) for t in times], dtype=float)
        if len(times) > 2 and times[2] not in self.bounds:
            return table
        table[0] = np.where(np.isfinite(table[0]), table[0], table[1])
        return table


def read_limits(compilation: Compilation) -> FlowsheetLimits:
    """From the flowsheet as it is now, which may differ from the compiled one in these limits."""
    reading, sliced = compilation.reading, compilation.slice
    times, w = list(reading.time), ca.SX.sym("w", len(compilation.model.variables.names))
    limits = dict(_inequalities(compilation, w))
    inputs, superseded = {}, []
    for address, place in sliced.places.items():
        is_input = address in sliced.declared.inputs.values()
        if address == CLOCK or (address in sliced.known and not is_input):
            continue
        bounds = dict(_bounds_by_time(compilation, address, times if is_input else times[1:]))
        changes = len(set(bounds.values())) > 1
        if is_input or changes:
            limit = _Limit(name_of(address), w[place], bounds)
            superseded.append(place)
            if is_input:
                inputs[address] = limit
            else:
                limits[address] = limit
    # What holds at the first time point alone is about the initial state, which a controller is given.
    limits = {key: limit for key, limit in limits.items() if set(limit.bounds) != {reading.first}}
    values = column([limit.value for limit in limits.values()])
    return FlowsheetLimits(
        Readout([limit.name for limit in limits.values()], ca.Function("limits", [w], [values])),
        list(limits),
        _table(times, list(limits.values())),
        _table(times, [inputs[address] for address in sliced.declared.inputs.values()]),
        superseded,
    )


def _table(times: list[float], limits: list[_Limit]) -> TimedBounds:
    table = np.array([limit.along(times) for limit in limits]).reshape(len(limits), len(times), 2)
    return TimedBounds(np.array(times, dtype=float), table[:, :, 0].T, table[:, :, 1].T)


def _bounds_by_time(
    compilation: Compilation, address: Address, times: list[float]
) -> Iterator[tuple[float | None, tuple[float, float]]]:
    for t in times:
        try:
            element = locate(compilation.reading.model, address, t)
        except KeyError:
            continue
        lower, upper = compilation.slice.in_own_unit(address, np.array(bounds_of(element), dtype=float))
        yield t, (float(lower), float(upper))


def _inequalities(compilation: Compilation, w: ca.SX) -> Iterator[tuple[Hashable, _Limit]]:
    """Members that are the same formula with the same given values become one limit."""
    reading, sliced = compilation.reading, compilation.slice

    def identify(element: ComponentData) -> tuple[Hashable, float | None]:
        """A given value is known by its number, so that it may differ from time to time."""
        address, t = reading.addresses.split(element)
        if address in sliced.places:
            return address, t
        if is_free(element):
            raise FlowsheetError(f"{element.name} is in no equation and is not fixed. Fix it, or define it.")
        if (value := stored_value(element)) is None:
            raise FlowsheetError(f"{element.name} has no value. Set one.")
        return value, None

    def leaf(key: Any) -> ca.SX:
        return ca.SX(key) if isinstance(key, float) else sliced.in_flowsheet_unit(key, w[sliced.places[key]])

    graph, found = Graph(identify), dict[tuple[Address, int], _Limit]()
    for constraint in reading.model.component_data_objects(Constraint, active=True, descend_into=Block):
        if constraint.equality or not constraint.parent_component().active:
            continue
        lower, upper = constraint.lb, constraint.ub
        # One with equal sides has been compiled as an equation.
        if lower == upper or not _speaks_of_plant(constraint.body, compilation):
            continue
        try:
            node, times = graph.add(constraint.body)
        except FlowsheetError as error:
            raise FlowsheetError(f"In the inequality {constraint.name}, {error}") from None
        if len(times) > 1:
            raise FlowsheetError(
                f"the inequality {constraint.name} couples the time points {listing(sorted(times), 4)}. "
                "Deactivate it, and use `rate_limits`, a bound on the derivative, or `problem()`."
            )
        address, own_time = reading.addresses.split(constraint)
        # Members of a ConstraintList, or of a Constraint on a part of time, differ in their index alone.
        family = address if own_time is not None else (*address[:-1], (address[-1][0], ()))
        if (family, node) not in found:
            found[family, node] = _Limit(name_of(family), graph.build([node], leaf)[0])
        found[family, node].tighten(
            times.pop() if times else None,
            -np.inf if lower is None else lower,
            np.inf if upper is None else upper,
        )
    for limit in found.values():
        yield (limit.name, ca.Function("key", [w], [limit.value]).serialize()), limit


def _speaks_of_plant(body: Term, compilation: Compilation) -> bool:
    """Mutable Params count too, since an input may be one."""
    parameters = (p for p in identify_mutable_parameters(body) if isinstance(p, ParamData))
    split, places = compilation.reading.addresses.split, compilation.slice.places
    return any(split(element)[0] in places for element in (*identify_variables(body), *parameters))
