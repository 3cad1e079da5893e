"""A Pyomo problem translated once: minimise f(x, p) with g(x, p) = 0 or <= 0, and bounds on x."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import casadi as ca
import numpy as np
from pyomo.core import Block, Constraint, Objective
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import ComponentData

from idaes_estim.arrays import Indices, Vector
from idaes_estim.compiler.elements import bounds_of, guess_for, is_free, is_variable, stored_value
from idaes_estim.compiler.translation import Graph, binary
from idaes_estim.errors import FlowsheetError
from idaes_estim.model.kernel import column
from idaes_estim.model.machine.equations import BUILDING, built_once
from idaes_estim.records import stored_as
from idaes_estim.solvers.functions import Functions
from idaes_estim.solvers.templates import Leaf, split


@stored_as("iterate")
@dataclass(frozen=True)
class Iterate:
    """Values of the variables, and the multipliers of the constraints and of the bounds."""

    x: Vector
    on_rows: Vector
    on_bounds: Vector


@dataclass(frozen=True)
class Outcome:
    """`failure` is empty if the solver converged."""

    iterate: Iterate
    failure: str = ""


class Symbolic(NamedTuple):
    """Under the names that CasADi's `nlpsol` uses."""

    x: ca.SX
    p: ca.SX
    f: ca.SX
    g: ca.SX

    def function(self) -> ca.Function:
        return ca.Function("problem", [self.x, self.p], [self.f, self.g])


def active(block: BlockData, kind: Any) -> list[Any]:
    found = block.component_data_objects(kind, active=True, descend_into=Block)
    return list({id(item): item for item in found if item.parent_component().active}.values())


class Program:
    """Both sides of each constraint are translated, so that a mutable Param on either stays a parameter.

    Args:
        block: Its active constraints and objective are the problem.
        own: Variables and Params that get a place whether or not they are used, in this order.
        definitions: Pairs of a variable and an equation `variable == ...`, to be substituted out. Each may
            use those before it.
        shared: Named Expressions in the order of their making, which keeps the translation's recursion short.
        cost: What to minimise, in place of the block's one active objective.
    """

    def __init__(
        self,
        block: BlockData,
        own: Sequence[Any] = (),
        definitions: Sequence[tuple[Any, Any]] = (),
        shared: Sequence[Any] = (),
        cost: Any = None,
    ) -> None:
        elements = {id(element): element for element in own}

        def identify(element: ComponentData) -> tuple[int, None]:
            elements[id(element)] = element
            return id(element), None

        graph = Graph(identify, guard_roots=False)
        self.defined = [variable for variable, _ in definitions]
        self._formulas = [graph.define(variable, equation) for variable, equation in definitions]
        for expression in shared:
            graph.add(expression)
        defining = {id(equation) for _, equation in definitions}
        self.rows: list[Any] = []
        self.sides: list[int] = []  # Whether a row is the constraint's upper side (1) or its lower (-1).
        sides: list[Any] = []
        equalities = []
        for constraint in active(block, Constraint):
            if id(constraint) not in defining:
                lower, body, upper = constraint.to_bounded_expression()
                for sign, pair in ((1, (body, upper)), (-1, (lower, body)))[: 2 - constraint.equality]:
                    if not any(side is None or (isinstance(side, float) and np.isinf(side)) for side in pair):
                        self.rows.append(constraint)
                        self.sides.append(sign)
                        sides += pair
                        equalities.append(constraint.equality)
        self.equalities = np.array(equalities, dtype=bool)
        objectives = active(block, Objective) if cost is None else []
        if len(objectives) > 1:
            raise FlowsheetError(f"{objectives[0].name} and {objectives[1].name} are both active objectives.")
        self.sense = int(objectives[0].sense) if objectives else 1
        if cost is None:
            cost = objectives[0].expr if objectives else 0.0
        self._graph, self._nodes = graph, [graph.add(side)[0] for side in [*sides, cost]]

        always = set(map(id, own))
        used = always | set(graph.leaves(self._nodes + self._formulas))
        kept = [element for key, element in elements.items() if key in used]
        self.variables = [e for e in kept if is_variable(e) and (is_free(e) or id(e) in always)]
        varying = set(map(id, self.variables))
        self.parameters = [element for element in kept if id(element) not in varying]
        self._places = {id(e): i for group in (self.variables, self.parameters) for i, e in enumerate(group)}
        self.data = np.zeros(len(self.parameters))
        self.read_bounds()
        self.read_data(np.arange(len(self.parameters)))

    def places(self, elements: Sequence[ComponentData]) -> Indices:
        """Of variables in x, or of Params in `data`."""
        return np.array([self._places[id(element)] for element in elements], dtype=int)

    def cost(self, x: Vector, data: Vector | None = None) -> float:
        return self.functions.cost(x, self.data if data is None else data)

    @built_once
    def functions(self) -> Functions:
        """The problem in machine code, for the stage-wise solver."""
        *sides, cost = self._nodes
        sums = [[(left, 1.0), (right, -1.0)] for left, right in zip(sides[::2], sides[1::2], strict=True)]
        leaves: dict[Hashable, Leaf] = {
            id(element): Leaf(group is self.variables, place, _time_of(element))
            for group in (self.variables, self.parameters)
            for place, element in enumerate(group)
        }
        parts = split(self._graph, [*sums, [(cost, 1.0 * self.sense)]], leaves)
        return Functions(*parts, len(self.variables), len(self.parameters))

    @built_once
    def symbolic(self) -> Symbolic:
        """The whole problem in CasADi, which is built only if Ipopt needs it."""
        x, p, (*sides, cost) = self._build(self._nodes)
        g = [binary(ca.OP_SUB, left, right) for left, right in zip(sides[::2], sides[1::2], strict=True)]
        return Symbolic(x, p, self.sense * cost, column(g))

    def _build(self, nodes: list[int]) -> tuple[ca.SX, ca.SX, list[ca.SX]]:
        symbols = {key: ca.SX.sym("v") for key in self._places}
        x, p = (column([symbols[id(e)] for e in group]) for group in (self.variables, self.parameters))
        return x, p, self._graph.build(nodes, symbols.__getitem__, strict=False)

    @built_once
    def _defined_values(self) -> ca.Function:
        x, p, formulas = self._build(self._formulas)
        return ca.Function("defined", [x, p], [column(formulas)])

    def read_bounds(self) -> None:
        bounds = [(v.value, v.value) if v.fixed else bounds_of(v) for v in self.variables]
        self.lower, self.upper = np.array(bounds, dtype=float).reshape(-1, 2).T.copy()

    def read_data(self, places: Indices) -> None:
        for i in places.tolist():
            value = stored_value(self.parameters[i])
            if value is None:
                raise FlowsheetError(f"{self.parameters[i].name} is fixed, or a Param, but has no value.")
            self.data[i] = value

    def stored(self) -> Iterate:
        """The values on the Pyomo model, with no multipliers."""
        x = np.array([guess_for(variable, 0.0) for variable in self.variables], dtype=float)
        return Iterate(x, np.zeros(len(self.rows)), np.zeros(len(x)))

    def write(self, x: Vector, data_places: Indices) -> None:
        """Put `x`, and the data at those places, on the Pyomo model."""
        with BUILDING:
            values = [*x.tolist(), *self._defined_values(x, self.data).nonzeros()]
        for variable, value in zip(self.variables + self.defined, values, strict=True):
            if not variable.fixed:
                variable.set_value(value, skip_validation=True)
        for i in data_places.tolist():
            self.parameters[i].set_value(float(self.data[i]))


def _time_of(element: ComponentData) -> float:
    """Its first index is taken for a sample, and a second that is a share for the time within an interval."""
    index = element.index()
    first, second = (*index, 0)[:2] if isinstance(index, tuple) else (index, 0)
    if not isinstance(first, int | float):
        return 0.0
    within = (
        isinstance(index, tuple) and len(index) == 3 and isinstance(second, int | float) and 0 < second <= 1
    )
    return first + (second / 2 if within else 0.0)
