"""Pyomo expressions as a graph of shared nodes, and that graph as CasADi expressions.

Equal subexpressions become one node. So a term is translated once however often it is used, and the same
equation at two time points is recognised by its node's number.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import casadi as ca
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core import expr as ex
from pyomo.core.base.units_container import _PyomoUnit

from idaes_estim.compiler.clock import Now
from idaes_estim.compiler.external import ExternalCall
from idaes_estim.errors import FlowsheetError

# CasADi's operators cost 70 microseconds each in Python, and these about three.
binary, unary = ca.SX.binary, ca.SX.unary

_FUNCTIONS = {
    name: getattr(ca, f"OP_{name.upper()}")
    for name in [
        "exp",
        "log",
        "sqrt",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
        "ceil",
        "floor",
    ]
} | {"abs": ca.OP_FABS}
_OPERATIONS = (
    (ex.SumExpression, ca.OP_ADD),
    (ex.ProductExpression, ca.OP_MUL),
    (ex.DivisionExpression, ca.OP_DIV),
    (ex.PowExpression, "power"),
    (ex.NegationExpression, "negative"),
    (ex.Expr_ifExpression, "if"),
    (ex.numeric_expr.MaxExpression, ca.OP_FMAX),
    (ex.numeric_expr.MinExpression, ca.OP_FMIN),
    (ex.EqualityExpression, ca.OP_EQ),
)
_ROUNDING = 1e-10


def _root(base: ca.SX, exponent: float) -> ca.SX:
    """A power that is zero, and flat, for a base just below zero, so that a tank can run dry."""
    at_zero = binary(ca.OP_LE, unary(ca.OP_FABS, binary(ca.OP_ADD, base, _ROUNDING / 2)), _ROUNDING / 2)
    power = unary(ca.OP_SQRT, base) if exponent == 0.5 else binary(ca.OP_CONSTPOW, base, exponent)
    return binary(ca.OP_IF_ELSE_ZERO, unary(ca.OP_NOT, at_zero), power)


class Graph:
    """Collects expressions. `identify` gives the key and the time of a variable or mutable parameter."""

    def __init__(
        self, identify: Callable[[Any], tuple[Hashable, float | None]], guard_roots: bool = True
    ) -> None:
        self._identify, self._guard_roots = identify, guard_roots
        self._nodes: list[tuple[Any, ...]] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._visited: dict[int, tuple[int, frozenset[float], Any]] = {}
        self._operations: dict[type, Any] = {}
        self._never_negative: set[int] = set()
        self._times: set[float] = set()

    def add(self, expression: Any) -> tuple[int, set[float]]:
        """The expression's node, and the time points that it refers to."""
        self._times = set()
        return self._visit(expression), self._times

    def leaves(self, nodes: Sequence[int]) -> list[Any]:
        """The keys of the variables and parameters below `nodes`."""
        return [self._nodes[i][1] for i in self._below(nodes) if self._nodes[i][0] == "leaf"]

    def build(self, nodes: Sequence[int], leaf: Callable[[Any], ca.SX]) -> list[ca.SX]:
        """The nodes in CasADi, with `leaf(key)` in the place of each variable and parameter."""
        built: dict[int, ca.SX] = {}
        for i in self._below(nodes):
            kind, detail, *children = self._nodes[i]
            arguments = [built[child] for child in children]
            if kind == "leaf":
                built[i] = leaf(detail)
            elif kind == "number":
                built[i] = ca.SX(detail)
            elif kind == "power":
                built[i] = self._power(arguments[0], arguments[1], children[0] in self._never_negative)
            else:
                built[i] = _apply(kind, detail, arguments)
        return [built[i] for i in nodes]

    def _power(self, base: ca.SX, exponent: ca.SX, never_negative: bool) -> ca.SX:
        if not exponent.is_constant():
            return binary(ca.OP_POW, base, exponent)
        if float(exponent) > 0 and float(exponent) % 1 and self._guard_roots and not never_negative:
            return _root(base, float(exponent))
        return unary(ca.OP_SQRT, base) if float(exponent) == 0.5 else binary(ca.OP_POW, base, exponent)

    def _below(self, nodes: Sequence[int]) -> list[int]:
        seen, stack = set(nodes), list(nodes)
        while stack:
            fresh = set(self._nodes[stack.pop()][2:]) - seen
            seen |= fresh
            stack += fresh
        return sorted(seen)

    def _node(self, *node: Any) -> int:
        number = self._numbers.setdefault(node, len(self._nodes))
        if number == len(self._nodes):
            self._nodes.append(node)
            squared = node[0] == "power" and self._nodes[node[3]] == ("number", 2.0)
            if squared or (node[0] == "binary" and node[1] == ca.OP_ADD and self._positive_sum(node[2:])):
                self._never_negative.add(number)
        return number

    def _positive_sum(self, terms: Sequence[int]) -> bool:
        """Recognises the a**2 + eps**2 inside IDAES's smooth functions."""
        return len(terms) > 1 and all(
            term in self._never_negative or (self._nodes[term][0] == "number" and self._nodes[term][1] > 0)
            for term in terms
        )

    def _visit(self, item: Any) -> int:
        if item.__class__ in native_numeric_types or item.__class__ is bool:
            return self._node("number", float(item))
        known = self._visited.get(id(item))
        if known is not None:
            self._times |= known[1]
            return known[0]
        if item.is_named_expression_type():
            outer, self._times = self._times, set()
            number, times = self._visit(item.expr), frozenset(self._times)
            self._times = outer
        elif item.is_expression_type():
            return self._visit_operation(item)
        elif isinstance(item, _PyomoUnit):
            number, times = self._node("number", 1.0), frozenset()
        elif not isinstance(item, Now) and (item.is_constant() or item.parent_component() is None):
            number, times = self._node("number", float(item())), frozenset()
        else:
            key, t = self._identify(item)
            number, times = self._node("leaf", key), frozenset(() if t is None else (t,))
        self._visited[id(item)] = number, times, item
        self._times |= times
        return number

    def _visit_operation(self, item: Any) -> int:
        if item.__class__ not in self._operations:
            matches = (operation for kind, operation in _OPERATIONS if isinstance(item, kind))
            self._operations[item.__class__] = next(matches, None)
        operation = self._operations[item.__class__]
        if operation is None and isinstance(item, ex.ExternalFunctionExpression):
            call = ExternalCall(item)
            return self._node("external", call, *(self._visit(item.args[i]) for i in call.numeric))
        children = [self._visit(argument) for argument in item.args]
        if isinstance(operation, str):
            return self._node(operation, None, *children)
        if operation is not None:
            return self._node("binary", operation, *children) if children else self._node("number", 0.0)
        if isinstance(item, ex.InequalityExpression):
            return self._node("binary", ca.OP_LT if item.strict else ca.OP_LE, *children)
        if isinstance(item, ex.RangedExpression):
            pairs = zip(item.strict, children, children[1:], strict=False)
            tests = [self._node("binary", ca.OP_LT if strict else ca.OP_LE, a, b) for strict, a, b in pairs]
            return self._node("binary", ca.OP_AND, *tests)
        name = item.getname()
        if name == "sqrt":
            return self._node("power", None, children[0], self._node("number", 0.5))
        if name == "log10":
            ten = self._node("unary", ca.OP_LOG, self._node("number", 10.0))
            return self._node("binary", ca.OP_DIV, self._node("unary", ca.OP_LOG, *children), ten)
        if name in _FUNCTIONS:
            return self._node("unary", _FUNCTIONS[name], *children)
        raise FlowsheetError(
            f"the operation '{name}' cannot be compiled. Write it with Pyomo's own functions."
        )


def _apply(kind: str, detail: Any, arguments: list[ca.SX]) -> ca.SX:
    if kind == "binary":
        return reduce(lambda left, right: binary(detail, left, right), arguments)
    if kind == "unary":
        return unary(detail, *arguments)
    if kind == "negative":
        return unary(ca.OP_NEG, *arguments)
    if kind == "if":
        return ca.if_else(*arguments)
    return detail(arguments)
