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
from pyomo.core.base.component import ComponentData
from pyomo.core.base.units_container import _PyomoUnit

from idaes_estim.compiler.clock import Now
from idaes_estim.compiler.elements import Term
from idaes_estim.compiler.external import ExternalCall
from idaes_estim.compiler.piecewise import written_out
from idaes_estim.errors import FlowsheetError
from idaes_estim.properties.function import SharedCalls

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
    (ex.NotEqualExpression, ca.OP_NE),
    (ex.AndExpression, ca.OP_AND),
    (ex.OrExpression, ca.OP_OR),
    (ex.XorExpression, ca.OP_NE),
    (ex.EquivalenceExpression, ca.OP_EQ),
    (ex.ImplicationExpression, ca.OP_LE),
    (ex.NotExpression, "not"),
)
_ROUNDING = 1e-10


Identify = Callable[[Any], tuple[Hashable, float | None]]


def _root(base: ca.SX, exponent: ca.SX) -> ca.SX:
    """A power that is zero, and flat, for a base just below zero, so that a tank can run dry."""
    at_zero = binary(ca.OP_LE, unary(ca.OP_FABS, binary(ca.OP_ADD, base, _ROUNDING / 2)), _ROUNDING / 2)
    if not exponent.is_constant():
        at_zero = binary(ca.OP_AND, at_zero, binary(ca.OP_LT, 0, exponent))
        power = binary(ca.OP_POW, base, exponent)
    else:
        power = unary(ca.OP_SQRT, base) if float(exponent) == 0.5 else binary(ca.OP_CONSTPOW, base, exponent)
    return binary(ca.OP_IF_ELSE_ZERO, unary(ca.OP_NOT, at_zero), power)


class Graph:
    """Collects expressions. `identify` gives the key and the time of a variable or mutable parameter."""

    def __init__(self, identify: Identify, guard_roots: bool = True) -> None:
        self._usual = self._identify = identify
        self._guard_roots = guard_roots
        # Each is its kind, a detail, and the numbers of its children, which come before it.
        self.nodes: list[tuple[Any, ...]] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._visited: dict[int, tuple[int, frozenset[float], Any]] = {}
        self._visited_with = {identify: self._visited}
        self._written_out: dict[int, tuple[Any, Any]] = {}
        self._operations: dict[type, Any] = {}
        self._never_negative: set[int] = set()
        self._times: set[float] = set()

    def add(self, expression: Term, identify: Identify | None = None) -> tuple[int, set[float]]:
        """The expression's node, and the time points that it refers to."""
        self._identify = identify or self._usual
        self._visited, self._times = self._visited_with.setdefault(self._identify, {}), set()
        try:
            return self._visit(expression), self._times
        except RecursionError:
            return self._visit_from_below(expression)

    def define(self, variable: ComponentData, equation: Any) -> int:
        """Substitute the variable from now on by `equation`, in which it has the slope one."""
        known = self._visited_with[self._usual]
        known[id(variable)] = self._node("number", 0.0), frozenset(), variable
        left, right = (self.add(side)[0] for side in equation.to_bounded_expression()[1:])
        number = self._node("binary", ca.OP_ADD, right, self._node("negative", None, left))
        known[id(variable)] = number, frozenset(), variable
        return number

    def _visit_from_below(self, expression: Term) -> tuple[int, set[float]]:
        """Remembering every term is slower, but then no visit goes deep."""
        stack = [(expression, False)]
        while stack:
            item, ready = stack.pop()
            if ready:
                self._times = set()
                self._visited[id(item)] = self._visit(item), frozenset(self._times), item
            elif id(item) not in self._visited and getattr(item, "is_expression_type", bool)():
                stack += [(item, True), *((child, False) for child in self._children(item))]
        number, times, _ = self._visited[id(expression)]
        return number, set(times)

    def _children(self, item: Any) -> Sequence[Any]:
        if not hasattr(item, "pw_linear_function"):
            return item.args
        if id(item) not in self._written_out:
            self._written_out[id(item)] = written_out(item), item
        return self._written_out[id(item)][:1]

    def leaves(self, nodes: Sequence[int]) -> list[Any]:
        """The keys of the variables and parameters below `nodes`."""
        return [self.nodes[i][1] for i in self._below(nodes) if self.nodes[i][0] == "leaf"]

    def build(self, nodes: Sequence[int], leaf: Callable[[Any], ca.SX], strict: bool = True) -> list[ca.SX]:
        """The nodes in CasADi, with `leaf(key)` in the place of each variable and parameter.

        Outside a fluid's range its properties are NaN if `strict`, and otherwise those at the edge.
        """
        built: dict[int, ca.SX] = {}
        shared: SharedCalls = {}
        for i in self._below(nodes):
            kind, detail, *children = self.nodes[i]
            arguments = [built[child] for child in children]
            if kind == "leaf":
                built[i] = leaf(detail)
            elif kind == "number":
                built[i] = ca.SX(detail)
            elif kind == "external":
                built[i] = detail(arguments, shared, strict)
            elif kind == "power":
                built[i] = self._power(arguments[0], arguments[1], self._is_positive(children[0], built))
            else:
                built[i] = _apply(kind, detail, arguments)
        return [built[i] for i in nodes]

    def _power(self, base: ca.SX, exponent: ca.SX, positive: bool) -> ca.SX:
        number = float(exponent) if exponent.is_constant() else None
        if self._guard_roots and not positive and (number is None or (number > 0 and number % 1)):
            return _root(base, exponent)
        return unary(ca.OP_SQRT, base) if number == 0.5 else binary(ca.OP_POW, base, exponent)

    def _is_positive(self, node: int, built: dict[int, ca.SX]) -> bool:
        """As a**2 + eps**2 is. A norm can be zero, and has no derivative there."""
        is_sum = node in self._never_negative and self.nodes[node][0] == "binary"
        terms = self.nodes[node][2:] if is_sum else (node,)
        return any(built[term].is_constant() and float(built[term]) > 0 for term in terms)

    def _below(self, nodes: Sequence[int]) -> list[int]:
        seen, stack = set(nodes), list(nodes)
        while stack:
            fresh = set(self.nodes[stack.pop()][2:]) - seen
            seen |= fresh
            stack += fresh
        return sorted(seen)

    def _node(self, *node: Any) -> int:
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
            squared = node[0] == "power" and self.nodes[node[3]] == ("number", 2.0)
            if squared or (node[0] == "binary" and node[1] == ca.OP_ADD and self._positive_sum(node[2:])):
                self._never_negative.add(number)
        return number

    def _positive_sum(self, terms: Sequence[int]) -> bool:
        """Recognises the a**2 + eps**2 inside IDAES's smooth functions."""
        return len(terms) > 1 and all(
            term in self._never_negative or (self.nodes[term][0] == "number" and self.nodes[term][1] > 0)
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
            if item.expr is None:
                raise FlowsheetError(f"the Expression {item.name} has no formula. Give it one.")
            outer, self._times = self._times, set()
            number, times = self._visit(item.expr), frozenset(self._times)
            self._times = outer
        elif item.is_expression_type():
            return self._visit_operation(item)
        elif isinstance(item, _PyomoUnit):
            number, times = self._node("number", 1.0), frozenset()
        elif not isinstance(item, Now) and (item.is_constant() or item.parent_component() is None):
            number, times = self._node("number", float(item())), frozenset()
        elif item.is_logical_type() and not item.is_numeric_type():
            raise FlowsheetError(f"{item.name} is a BooleanVar. Use a Var or a mutable Param that is 0 or 1.")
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
        if operation is None and hasattr(item, "pw_linear_function"):
            return self._visit(self._children(item)[0])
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
    if kind == "not":
        return unary(ca.OP_NOT, *arguments)
    return ca.if_else(*arguments)
