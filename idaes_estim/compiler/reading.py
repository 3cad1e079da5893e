"""Reading a Pyomo model's equations, and writing those after the first time point as one set."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import casadi as ca
from pyomo.core import Block, Constraint, LogicalConstraint, Param, Reals, SOSConstraint
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import ComponentData
from pyomo.core.base.constraint import ConstraintData
from pyomo.core.expr import RangedExpression
from pyomo.core.expr.numvalue import is_potentially_variable, value
from pyomo.core.expr.visitor import identify_variables
from pyomo.dae import ContinuousSet
from pyomo.gdp import Disjunct, Disjunction
from pyomo.network import Arc

from idaes_estim.compiler.addresses import Address, Addresses, at_time, name_of
from idaes_estim.compiler.clock import CLOCK, Clock, Now
from idaes_estim.compiler.declaration import Declaration
from idaes_estim.compiler.derivatives import Derivative, TimeDerivatives
from idaes_estim.compiler.elements import Term
from idaes_estim.compiler.restating import Restater, is_stock
from idaes_estim.compiler.translation import Graph, binary
from idaes_estim.errors import FlowsheetError, listing

# The nodes of an equation's two sides.
Sides = tuple[int, int]
_HIDE_EQUATIONS = ("Complementarity", "ExternalGreyBoxBlock")


class Reading:
    """The active equations of a flowsheet, sorted by the time point that they speak of.

    Those of the second stand for all later ones, with the leaf `CLOCK` where they change with time.
    """

    def __init__(self, flowsheet: BlockData, time: ContinuousSet, declared: Declaration) -> None:
        self._inputs, self._parameters = set(declared.inputs.values()), set(declared.parameters.values())
        self.model, self.time = flowsheet.model(), time
        self.first, self.second = time.first(), time.at(2)
        self.addresses = Addresses(time)
        # Each variable and mutable parameter met, by address and time.
        self.elements: dict[Address, dict[float | None, Any]] = defaultdict(dict)
        self.graph = Graph(self.identify)
        self.clock = Clock(time, declared.sample_time)
        self.restater = Restater(time, self.clock, self.graph, self.addresses)
        self.elements[CLOCK][None] = Param(initialize=self.first, mutable=True, within=Reals)
        self.elements[CLOCK][None].construct()
        self.equations: dict[float | None, dict[Sides, Any]] = defaultdict(dict)
        _refuse_other_components(flowsheet)
        # For each value at the first time point that is used later on, the variable that has it.
        self.initial_values: dict[Address, Address] = {}
        self._in_time, self._derivatives = TimeDerivatives(time), dict[Address, Derivative | None]()
        for constraint in _equalities(flowsheet, self._in_time.equations):
            self._read(constraint)
        self._restate(self._changing())

    def identify(self, element: ComponentData) -> tuple[Address, float | None]:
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

    def residuals(
        self, equations: Iterable[Sides], leaf: Callable[[Address], ca.SX], strict: bool = True
    ) -> list[ca.SX]:
        """The equations in CasADi, with `leaf(address)` in the place of each variable and parameter."""
        sides = self.graph.build([node for pair in equations for node in pair], leaf, strict)
        return [binary(ca.OP_SUB, left, right) for left, right in zip(sides[::2], sides[1::2], strict=True)]

    def derivative(self, address: Address) -> Derivative | None:
        """If the variable is a derivative in time, what it is the derivative of."""
        if address not in self._derivatives:
            found = self._in_time.differentiated(self.element(address), address)
            self._derivatives[address] = found and Derivative(self.identify(found[0])[0], address, found[1])
        return self._derivatives[address]

    def add(self, expression: Term, t: float | None) -> tuple[int, set[float]]:
        """The node of an expression that belongs to time `t`, and the times that it refers to.

        At a later time than the first, what it takes from the first are constants, as in T[t] == T[0].
        """
        node, times = self.graph.add(expression)
        if self.first in times and t not in (None, self.first):
            return self.graph.add(expression, self._identify_later)
        return node, times

    def _identify_later(self, element: ComponentData) -> tuple[Address, float | None]:
        address, t = self.identify(element)
        if t != self.first or address in self._parameters:
            return address, None if address in self._parameters else t
        constant = at_time(address, self.first)
        self.initial_values[constant] = address
        self.elements[constant][None] = element
        return constant, None

    def _read(self, constraint: ConstraintData) -> None:
        _, body, bound = constraint.to_bounded_expression()
        try:
            (left, times), (right, more_times) = self.graph.add(body), self.graph.add(bound)
            times |= more_times
            if self._refers_to_the_start(constraint, times, [left, right]):
                times.remove(self.first)
                left, right = (self.add(side, *times)[0] for side in (body, bound))
        except FlowsheetError as error:
            raise FlowsheetError(f"In {constraint.name}, {error}") from None
        if len(times) > 1:
            # Such as those that hold an input over an element, which the samples now do.
            if all(leaf in self._inputs for leaf in self.graph.leaves([left, right])):
                return
            raise FlowsheetError(
                f"{constraint.name} couples the time points {listing(sorted(times), 4)}, as a delay, an "
                "integral or a periodic condition does. Deactivate it, or write it as a differential "
                "equation. For dead time on an input or a sensor, write the equation without it and give "
                "the PlantModel `delays`, as in delays={'steam': 12}. Write any other as a chain of lags."
                + (" If it refers to the start, discretise time." if len(self.time) == 2 else "")
            )
        self.equations[times.pop() if times else None].setdefault((left, right), constraint)

    def _refers_to_the_start(self, constraint: ConstraintData, times: set[float], nodes: list[int]) -> bool:
        """With only two time points, the first may as well be meant as the one before."""
        if len(times) != 2 or self.first not in times or self.addresses.split(constraint)[1] != max(times):
            return False
        held = all(leaf in self._inputs for leaf in self.graph.leaves(nodes))
        return not held and (len(self.time) > 2 or is_stock(constraint))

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
                refers_back = not self.initial_values.keys().isdisjoint(self.graph.leaves(sides_of[address]))
                residual = self.add(self.restater.formula(address), self.second if refers_back else None)[0]
                equations[residual, self.graph.add(0)[0]] = equations.pop(sides_of[address])


def _refuse_other_components(flowsheet: BlockData) -> None:
    arcs = [arc.name for arc in flowsheet.component_data_objects(Arc, active=True)]
    if arcs:
        raise FlowsheetError(
            f"the Arcs {listing(arcs)} are not expanded. "
            "Call TransformationFactory('network.expand_arcs').apply_to(m) first."
        )
    kinds = SOSConstraint, LogicalConstraint, Disjunction, Disjunct
    discrete = [item.name for item in flowsheet.component_objects(kinds, active=True)]
    if discrete:
        raise FlowsheetError(
            f"discrete choices cannot be compiled: {listing(discrete)}. Deactivate them, or make each choice "
            "and apply 'gdp.fix_disjuncts'. For a table, use pyomo.contrib.piecewise.PiecewiseLinearFunction."
        )
    for kind in flowsheet.collect_ctypes(active=True) - {Block}:
        for block in flowsheet.component_data_objects(kind, active=True) if issubclass(kind, Block) else ():
            if kind.__name__ in _HIDE_EQUATIONS or any(
                True for _ in block.component_objects(Constraint, True)
            ):
                raise FlowsheetError(
                    f"{block.name} is of the kind {kind.__name__}, whose equations cannot be compiled. Write "
                    "them as Constraints on an ordinary Block, or deactivate it."
                )


def _is_equality(constraint: ConstraintData) -> bool:
    if constraint.equality:
        return True
    ends = constraint.expr.args[::2] if isinstance(constraint.expr, RangedExpression) else [None]
    if any(end is None or is_potentially_variable(end) for end in ends):
        return False
    lower, upper = (value(end, exception=False) for end in ends)
    return lower is not None and lower == upper


def _equalities(flowsheet: BlockData, skipped: set[int]) -> Iterator[Any]:
    """The flowsheet's equations, and those elsewhere that share an unfixed variable with them."""

    def active_in(block: BlockData) -> dict[int, Any]:
        return {
            id(constraint): constraint
            for constraint in block.component_data_objects(Constraint, active=True, descend_into=Block)
            # A Constraint deactivated before discretisation gains members that call themselves active.
            if constraint.parent_component().active
            and id(constraint.parent_component()) not in skipped
            and _is_equality(constraint)
        }

    def unfixed(constraint: ConstraintData) -> set[int]:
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
