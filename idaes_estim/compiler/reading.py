"""Reading a Pyomo model's equations, and writing those after the first time point as one set."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import casadi as ca
from pyomo.core import Block, Constraint, LogicalConstraint, Param, Reals, SOSConstraint, Var
from pyomo.core.expr.visitor import identify_variables
from pyomo.dae import DerivativeVar
from pyomo.gdp import Disjunction
from pyomo.network import Arc

from idaes_estim.compiler.addresses import Address, Addresses, name_of
from idaes_estim.compiler.clock import CLOCK, Clock, Now
from idaes_estim.compiler.restating import Restater
from idaes_estim.compiler.translation import Graph, binary
from idaes_estim.errors import FlowsheetError, listing

# The nodes of an equation's two sides.
Sides = tuple[int, int]


@dataclass(frozen=True)
class Derivative:
    state: Address
    rate: Address


class Reading:
    """The active equations of a flowsheet, sorted by the time point that they speak of.

    Those of the second stand for all later ones, with the leaf `CLOCK` where they change with time.
    """

    def __init__(self, flowsheet: Any, time: Any, inputs: Collection[Address], sample_time: float) -> None:
        self._inputs = inputs
        self.model, self.time = flowsheet.model(), time
        self.first, self.second = time.first(), time.at(2)
        self.addresses = Addresses(time)
        # Each variable and mutable parameter met, by address and time.
        self.elements: dict[Address, dict[float | None, Any]] = defaultdict(dict)
        self.graph = Graph(self.identify)
        self.clock = Clock(time, sample_time)
        self.restater = Restater(time, self.clock, self.graph, self.addresses)
        self.elements[CLOCK][None] = Param(initialize=self.first, mutable=True, within=Reals)
        self.elements[CLOCK][None].construct()
        self.equations: dict[float | None, dict[Sides, Any]] = defaultdict(dict)
        _refuse_other_components(flowsheet)
        self._by_time, discretisations = _time_derivatives(self.model, time)
        for constraint in _equalities(flowsheet, discretisations):
            self._read(constraint)
        self._restate(self._changing())

    def identify(self, element: Any) -> tuple[Address, float | None]:
        if isinstance(element, Now):
            return CLOCK, None
        address, t = self.addresses.split(element)
        self.elements[address][t] = element
        return address, t

    def element(self, address: Address, t: float | None = None) -> Any:
        """The element at time `t` if it was met there, and otherwise the one that stands for all times."""
        known = self.elements[address]
        return known[next((key for key in (t, self.second) if key in known), next(iter(known)))]

    def leaves(self, equations: Iterable[Sides]) -> list[Address]:
        """The variables and mutable parameters in these equations."""
        return self.graph.leaves([node for sides in equations for node in sides])

    def residuals(self, equations: Iterable[Sides], leaf: Callable[[Address], ca.SX]) -> list[ca.SX]:
        """The equations in CasADi, with `leaf(address)` in the place of each variable and parameter."""
        sides = self.graph.build([node for pair in equations for node in pair], leaf)
        return [binary(ca.OP_SUB, left, right) for left, right in zip(sides[::2], sides[1::2], strict=True)]

    def derivative(self, address: Address) -> Derivative | None:
        """If the variable is a derivative in time, what it is the derivative of."""
        element = self.element(address)
        component = element.parent_component()
        if not isinstance(component, DerivativeVar):
            return None
        domains = component.get_continuousset_list()
        for domain in domains:
            if domain is not self.time and "scheme" not in domain.get_discretization_info():
                raise FlowsheetError(
                    f"{name_of(address)} is a derivative in {domain.name}, which is not discretised. "
                    f"Apply 'dae.finite_difference' or 'dae.collocation' with wrt={domain.name} first."
                )
        if id(component) not in self._by_time:
            return None
        if len(domains) > 1:
            raise FlowsheetError(
                f"{name_of(address)} is a derivative of higher order. "
                "Write it as the first derivative of a variable of its own."
            )
        return Derivative(self.identify(component.get_state_var()[element.index()])[0], address)

    def _read(self, constraint: Any) -> None:
        _, body, bound = constraint.to_bounded_expression()
        try:
            (left, times), (right, more_times) = self.graph.add(body), self.graph.add(bound)
        except FlowsheetError as error:
            raise FlowsheetError(f"In {constraint.name}, {error}") from None
        times |= more_times
        if len(times) > 1:
            # Such as those that hold an input over an element, which the samples now do.
            if all(leaf in self._inputs for leaf in self.graph.leaves([left, right])):
                return
            raise FlowsheetError(
                f"{constraint.name} couples the time points {listing(sorted(times), 4)}, as a delay, an "
                "integral or a periodic condition does. Deactivate it, or write it as a differential "
                "equation (a delay as a chain of lags)."
            )
        self.equations[times.pop() if times else None].setdefault((left, right), constraint)

    def _by_address(self, t: float) -> dict[Address, Sides]:
        return {self.addresses.split(constraint)[0]: sides for sides, constraint in self.equations[t].items()}

    def _changing(self) -> list[Address]:
        """The equations that change with time. Those that come or go are refused."""
        reference = self.equations[self.second]
        changing = [self.addresses.split(c)[0] for c in reference.values() if self.restater.hides_time(c)]
        if len(self.time) == 2:
            self._check_both_ends(changing)
        for t in list(self.time)[2:]:
            here = self.equations[t]
            new = {self.addresses.split(here[sides])[0] for sides in here.keys() - reference.keys()}
            gone = {self.addresses.split(reference[sides])[0] for sides in reference.keys() - here.keys()}
            # Forward differences leave equations out at the last point.
            if odd := new - gone if t == self.time.last() else new ^ gone:
                raise FlowsheetError(
                    f"{listing(sorted(map(name_of, odd)), 4)} holds at only one of the times {self.second} "
                    f"and {t}. Deactivate a condition that holds at one time only, and write an equation for "
                    "all times as one Constraint indexed by time."
                )
            changing += sorted(new, key=name_of)
        return list(dict.fromkeys(changing))

    def _check_both_ends(self, explained: list[Address]) -> None:
        """With no third point to compare, the same variables in another formula are what betrays time."""
        start = self._by_address(self.first)
        odd = [
            name_of(address)
            for address, sides in self._by_address(self.second).items()
            if address not in explained
            and start.get(address, sides) != sides
            and set(self.graph.leaves(start[address])) == set(self.graph.leaves(sides))
        ]
        if odd:
            raise FlowsheetError(
                f"{listing(odd, 4)} is not the same equation at time {self.second} as at time {self.first}, "
                "and nothing says what it is in between. Discretise time with at least two elements, "
                "or write it with Pyomo's functions (pyo.sin, not math.sin)."
            )

    def _restate(self, changing: list[Address]) -> None:
        if changing:
            equations, sides_of = self.equations[self.second], self._by_address(self.second)
            for address in changing:
                residual = self.graph.add(self.restater.formula(address))[0]
                equations[residual, self.graph.add(0)[0]] = equations.pop(sides_of[address])


def _refuse_other_components(flowsheet: Any) -> None:
    arcs = [arc.name for arc in flowsheet.component_data_objects(Arc, active=True)]
    if arcs:
        raise FlowsheetError(
            f"the Arcs {listing(arcs)} are not expanded. "
            "Call TransformationFactory('network.expand_arcs').apply_to(m) first."
        )
    kinds = SOSConstraint, LogicalConstraint, Disjunction
    discrete = [item.name for item in flowsheet.component_objects(kinds, active=True)]
    if discrete:
        raise FlowsheetError(f"discrete choices cannot be compiled: {listing(discrete)}. Deactivate them.")


def _time_derivatives(model: Any, time: Any) -> tuple[set[int], set[int]]:
    """The ids of the derivatives in time, and of the equations that pyomo.dae has added for them."""
    derivatives, equations = set(), set()
    # Discretisation turns a DerivativeVar's ctype into Var.
    for component in model.component_objects((Var, DerivativeVar), descend_into=Block):
        if isinstance(component, DerivativeVar) and any(
            s is time for s in component.get_continuousset_list()
        ):
            state = component.get_state_var()
            added = component.parent_block().component(f"{component.local_name}_disc_eq")
            continuity = state.parent_block().component(f"{state.local_name}_{time.local_name}_cont_eq")
            equations |= {id(added), id(continuity)}
            if added is None or added.active:
                derivatives.add(id(component))
    return derivatives, equations


def _equalities(flowsheet: Any, skipped: set[int]) -> Iterator[Any]:
    """The flowsheet's equations, and those elsewhere that share an unfixed variable with them."""

    def active_in(block: Any) -> dict[int, Any]:
        return {
            id(constraint): constraint
            for constraint in block.component_data_objects(Constraint, active=True, descend_into=Block)
            # A Constraint deactivated before discretisation gains members that call themselves active.
            if constraint.parent_component().active
            and id(constraint.parent_component()) not in skipped
            and (constraint.equality or (constraint.lb is not None and constraint.lb == constraint.ub))
        }

    def unfixed(constraint: Any) -> set[int]:
        return {id(variable) for variable in identify_variables(constraint.expr, include_fixed=False)}

    inside = active_in(flowsheet)
    yield from inside.values()
    if flowsheet.parent_block() is None:
        return
    outside = [
        (other, unfixed(other)) for key, other in active_in(flowsheet.model()).items() if key not in inside
    ]
    reached = set().union(*map(unfixed, inside.values())) if outside else set()
    while linked := [(other, variables) for other, variables in outside if not reached.isdisjoint(variables)]:
        outside = [(other, variables) for other, variables in outside if reached.isdisjoint(variables)]
        for other, variables in linked:
            reached |= variables
            yield other
