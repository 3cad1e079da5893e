"""An equation or named Expression that differs between time points, written once with time as a symbol.

Pyomo has put numbers in the place of time, so the formula is found by calling the component's rule again.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pyomo.core import Constraint
from pyomo.core.base.component import ComponentData
from pyomo.core.expr.visitor import replace_expressions
from pyomo.dae import ContinuousSet

from idaes_estim.compiler.addresses import Address, Addresses, locate, name_of
from idaes_estim.compiler.clock import CLOCK, Clock
from idaes_estim.compiler.elements import Term
from idaes_estim.compiler.translation import Graph
from idaes_estim.errors import FlowsheetError


class Restater:
    def __init__(self, time: ContinuousSet, clock: Clock, graph: Graph, addresses: Addresses) -> None:
        self._time, self._clock, self._graph, self._addresses = time, clock, graph, addresses
        self._named: dict[Address, Any] = {}
        self.restated: list[Address] = []

    def named(self, element: ComponentData) -> Any:
        """The named Expression itself, or its formula in time if it has one."""
        if element.parent_block() is None:
            return element
        address, t = self._addresses.split(element)
        if t is None:
            return element
        if address not in self._named:
            later = [member for t, member in self._members(address).items() if t != self._time.first()]
            varies = len({self._graph.add(member)[0] for member in later}) > 1 or self.hides_time(element)
            self._named[address] = self.formula(address) if varies else None
        return element if self._named[address] is None else self._named[address]

    def hides_time(self, element: ComponentData) -> bool:
        """Whether it uses time in a way that the few points of an undiscretised model need not show."""
        if "scheme" in self._time.get_discretization_info():
            return False
        address, t = self._addresses.split(element)
        with suppress(FlowsheetError):
            if not is_stock(element) and t is not None:
                return CLOCK in self._graph.leaves([self._graph.add(self._formula_at(address, t))[0]])
        return False

    def formula(self, address: Address) -> Any:
        """For an equation, its residual. Numbers that a rule looks up by time become a profile."""
        self.restated.append(address)
        times = list(self._members(address))
        formulas = [self._formula_at(address, t) for t in times]
        nodes = [self._graph.add(formula)[0] for formula in formulas]
        # The first point may have an equation of its own.
        leaves = [set(self._graph.leaves([node])) for node in nodes[:2]]
        skip = int(times[0] == self._time.first() and (len(set(nodes[1:])) == 1 or leaves[0] != leaves[-1]))
        if times[0] == self._time.first() and times[0] in self._graph.add(formulas[-1])[1]:
            skip = 1  # The later ones refer to the start, and the first could not be told from that.
        return self._clock.profile(times[skip:], formulas[skip:], nodes[skip:])

    def _members(self, address: Address) -> dict[float, Any]:
        members = {}
        for t in self._time:
            with suppress(KeyError):
                members[t] = locate(self._time.model(), address, t)
        return members

    def _formula_at(self, address: Address, t: float) -> Any:
        element = locate(self._time.model(), address, t)
        rule = _rule_in_time(element, address)
        try:
            # The element may have been set by hand since, or the rule's data changed.
            same = rule is not None and self._graph.add(rule(t))[0] == self._graph.add(element.expr)[0]
            formula = self._clock.formula(rule, t) if rule is not None and same else None
        except Exception:  # The user's rule can raise anything at a symbol.
            formula = None
        if formula is None:
            raise FlowsheetError(
                f"{name_of(address)} changes with time, and its formula in time cannot be found. Write it as "
                "a rule over time with Pyomo's functions (pyo.sin, not math.sin), or make the term that "
                "changes a variable or mutable Param."
            )
        inner = {id(named): self.named(named) for named in _named_in(formula)}
        return replace_expressions(formula, inner, False, False) if inner else formula


def _rule_of(element: ComponentData) -> Any:
    component = element.parent_component()
    return getattr(component, "rule" if component.ctype is Constraint else "_rule", None)


def is_stock(element: ComponentData) -> bool:
    module = getattr(getattr(_rule_of(element), "_fcn", None), "__module__", None) or ""
    return module.startswith(("idaes.", "pyomo."))


def _rule_in_time(element: ComponentData, address: Address) -> Callable[[Any], Any] | None:
    rule, index = _rule_of(element), address[-1][1]
    if rule is None or ... not in index:
        return None

    def at(t: Any) -> Any:
        full = tuple(t if i is ... else i for i in index)
        return rule(element.parent_block(), full if len(full) > 1 else t)

    return at


def _named_in(expression: Term) -> Iterator[Any]:
    """The outermost named Expressions."""
    stack = [expression]
    while stack:
        item = stack.pop()
        if hasattr(item, "is_expression_type") and item.is_expression_type():
            if item.is_named_expression_type():
                yield item
            else:
                stack += item.args
