"""A Pyomo problem translated once into CasADi: minimise f(x, p) with g(x, p) = 0 or <= 0, and bounds on x."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core import Block, Constraint, Objective

from idaes_estim.arrays import Indices, Vector
from idaes_estim.compiler.elements import bounds_of, guess_for, is_free, is_variable, stored_value
from idaes_estim.compiler.translation import Graph, binary, unary
from idaes_estim.errors import FlowsheetError
from idaes_estim.model.kernel import column, resolve
from idaes_estim.records import stored_as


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


def active(block: Any, kind: Any) -> list[Any]:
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
        block: Any,
        own: Sequence[Any] = (),
        definitions: Sequence[tuple[Any, Any]] = (),
        shared: Sequence[Any] = (),
        cost: Any = None,
    ) -> None:
        elements = {id(element): element for element in own}

        def identify(element: Any) -> tuple[int, None]:
            elements[id(element)] = element
            return id(element), None

        graph = Graph(identify, guard_roots=False)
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
        for _, equation in definitions:
            sides += equation.to_bounded_expression()[1:]
        objectives = active(block, Objective) if cost is None else []
        if len(objectives) > 1:
            raise FlowsheetError(f"{objectives[0].name} and {objectives[1].name} are both active objectives.")
        self.sense = int(objectives[0].sense) if objectives else 1
        if cost is None:
            cost = objectives[0].expr if objectives else 0.0
        nodes = [graph.add(side)[0] for side in [*sides, cost]]

        self.defined = [variable for variable, _ in definitions]
        always, substituted = set(map(id, own)), set(map(id, self.defined))
        used = always | set(graph.leaves(nodes))
        kept = [element for key, element in elements.items() if key in used and key not in substituted]
        self.variables = [e for e in kept if is_variable(e) and (is_free(e) or id(e) in always)]
        varying = set(map(id, self.variables))
        self.parameters = [element for element in kept if id(element) not in varying]
        self._places = {id(e): i for group in (self.variables, self.parameters) for i, e in enumerate(group)}
        symbols = {id(element): ca.SX.sym("v") for element in kept + self.defined}
        *built, f = graph.build(nodes, symbols.__getitem__, strict=False)
        residuals = [
            binary(ca.OP_SUB, left, right) for left, right in zip(built[::2], built[1::2], strict=True)
        ]
        self.x, self.p = (
            column([symbols[id(e)] for e in group]) for group in (self.variables, self.parameters)
        )
        self.f, self.g = self.sense * f, column(residuals[: len(self.rows)])
        formulas = ca.SX(0, 1)
        if definitions:
            defined = column([symbols[id(variable)] for variable in self.defined])
            formulas = column(
                [
                    unary(ca.OP_NEG, ca.substitute(residual, symbols[id(variable)], ca.SX(0)))
                    for variable, residual in zip(self.defined, residuals[len(self.rows) :], strict=True)
                ]
            )
            formulas, (self.f, self.g) = resolve(defined, formulas, [self.f, self.g])
        self._defined_values = ca.Function("defined", [self.x, self.p], [formulas])
        self._cost = ca.Function("cost", [self.x, self.p], [self.f])
        self.data = np.zeros(len(self.parameters))
        self.read_bounds()
        self.read_data(np.arange(len(self.parameters)))

    def places(self, elements: Sequence[Any]) -> Indices:
        """Of variables in x, or of Params in `data`."""
        return np.array([self._places[id(element)] for element in elements], dtype=int)

    def cost(self, x: Vector, data: Vector | None = None) -> float:
        return float(self._cost(x, self.data if data is None else data))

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
        values = [*x.tolist(), *self._defined_values(x, self.data).nonzeros()]
        for variable, value in zip(self.variables + self.defined, values, strict=True):
            if not variable.fixed:
                variable.set_value(value, skip_validation=True)
        for i in data_places.tolist():
            self.parameters[i].set_value(float(self.data[i]))
