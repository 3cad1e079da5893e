"""A CasADi function written out again on Pyomo variables, so that no equation is typed twice."""

import operator
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import casadi as ca
import numpy as np
import pyomo.environ as pyo
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import Component
from pyomo.core.expr import InequalityExpression

from idaes_estim.arrays import Vector
from idaes_estim.compiler.elements import Term
from idaes_estim.model.kernel import nonzeros
from idaes_estim.model.merging import merged_function
from idaes_estim.properties.kernel_output import kernel_outputs
from idaes_estim.properties.taylor import is_kernel

# A root is rounded off within this share of its base's usual size.
_ROUNDED = 1e-3


def _choose(condition: Term, if_true: Term, if_false: Term) -> Term:
    if condition.__class__ in native_numeric_types or condition.__class__ is bool:
        return if_true if condition else if_false
    return pyo.Expr_if(IF=condition, THEN=if_true, ELSE=if_false)


def _at_most(a: Term, b: Term) -> Term:
    numbers = a.__class__ in native_numeric_types and b.__class__ in native_numeric_types
    return a <= b if numbers else InequalityExpression((a, b), False)


def _rounded_root(width: float, base: Term, exponent: float = 0.5) -> Term:
    """Odd and smooth, with a finite slope at zero, and the root itself a few widths away."""
    return base * (base**2 + width**2) ** ((exponent - 1) / 2)


_RULES: dict[int, Any] = {
    ca.OP_ADD: operator.add,
    ca.OP_SUB: operator.sub,
    ca.OP_MUL: operator.mul,
    ca.OP_DIV: operator.truediv,
    ca.OP_NEG: operator.neg,
    ca.OP_POW: operator.pow,
    ca.OP_CONSTPOW: operator.pow,
    ca.OP_SQ: lambda a: a**2,
    ca.OP_TWICE: lambda a: 2 * a,
    ca.OP_INV: lambda a: 1 / a,
    ca.OP_FABS: abs,
    ca.OP_LOG1P: lambda a: pyo.log(1 + a),
    # CasADi's truth values are the numbers 0 and 1.
    ca.OP_LE: lambda a, b: _choose(_at_most(a, b), 1, 0),
    ca.OP_LT: lambda a, b: _choose(_at_most(b, a), 0, 1),
    ca.OP_EQ: lambda a, b: _choose(_at_most(abs(a - b), 0), 1, 0),
    ca.OP_NE: lambda a, b: _choose(_at_most(abs(a - b), 0), 0, 1),
    ca.OP_NOT: lambda a: 1 - a,
    ca.OP_AND: operator.mul,
    ca.OP_OR: lambda a, b: a + b - a * b,
    ca.OP_IF_ELSE_ZERO: lambda condition, a: _choose(_at_most(0.5, condition), a, 0),
    ca.OP_SIGN: lambda a: _choose(_at_most(0, a), 1, -1),
    ca.OP_FMAX: lambda a, b: _choose(_at_most(a, b), b, a),
    ca.OP_FMIN: lambda a, b: _choose(_at_most(a, b), a, b),
} | {
    getattr(ca, f"OP_{name.upper()}"): getattr(pyo, name)
    for name in (
        *("exp", "log", "sqrt", "ceil", "floor", "sin", "cos", "tan", "asin", "acos", "atan"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    )
}


class Replay:
    """Terms that are used more than once become members of the model's `term` Expression.

    Pyomo would otherwise write each out wherever it is used, which can grow exponentially.
    """

    def __init__(self, model: BlockData, inputs: Sequence[ca.SX], outputs: Sequence[ca.SX]) -> None:
        function = merged_function("replayed", list(inputs), [ca.densify(o) for o in outputs])
        if model.component("term") is None:
            model.term = pyo.Expression(pyo.NonNegativeIntegers)
        self._term, self._sizes = model.term, [output.numel() for output in outputs]
        self._steps: list[tuple[int, Any, list[int]]] = []
        latest: dict[int, int] = {}  # CasADi reuses its work registers.
        nodes = function.instructions_sx() if function.find_functions() else []
        for k in range(function.n_instructions()):
            operation, sources = function.instruction_id(k), function.instruction_input(k)
            targets = function.instruction_output(k)
            if operation == ca.OP_OUTPUT:
                self._steps.append((operation, targets, [latest[sources[0]]]))
                continue
            if operation in (ca.OP_CONST, ca.OP_INPUT):
                details, operands = (
                    [function.instruction_constant(k) if operation == ca.OP_CONST else sources],
                    [],
                )
            else:
                called = operation == ca.OP_CALL
                details = _externals(model, nodes[k].which_function()) if called else [_RULES[operation]]
                operands = [latest[source] for source in sources]
            for target, detail in zip(targets, details, strict=True):
                if target >= 0:  # A call's other results are not used.
                    latest[target] = len(self._steps)
                    self._steps.append((operation, detail, operands))
        self._uses = Counter(source for _, _, sources in self._steps for source in sources)

    def round_roots(self, *usual: Vector) -> None:
        """Round off the roots that can run dry, given `usual` values of the scaled inputs.

        A polynomial that follows an emptying tank dips below zero, where the root has no value.
        """
        if not (roots := self._guarded_roots()):
            return
        here, away = self._numbers(usual), self._numbers([usual[0] + 1, *usual[1:]])
        for k in roots:
            operation, _, (base, *exponent) = self._steps[k]
            size = abs(here[base]) or abs(away[base])
            if 0 < size < np.inf and (not exponent or 0 < here[exponent[0]] < 1):
                self._steps[k] = operation, partial(_rounded_root, _ROUNDED * size), [base, *exponent]

    def _guarded_roots(self) -> set[int]:
        """The compiler puts such a root under the test `not |base + rounding| <= rounding`."""
        steps, roots = self._steps, set[int]()
        for operation, _, sources in steps:
            if operation != ca.OP_IF_ELSE_ZERO:
                continue
            test = sources[0]
            for expected in (ca.OP_NOT, ca.OP_LE, ca.OP_FABS):
                if steps[test][0] != expected:
                    break
                test = steps[test][2][0]
            else:
                # CasADi moves factors inside the test.
                factors = [sources[1]]
                while factors:
                    kind, _, operands = steps[k := factors.pop()]
                    if kind in (ca.OP_SQRT, ca.OP_CONSTPOW):
                        roots.add(k)
                    elif kind in (ca.OP_MUL, ca.OP_DIV, ca.OP_NEG, ca.OP_TWICE):
                        factors += operands[:1] if kind == ca.OP_DIV else operands
        return roots

    def _numbers(self, arguments: Sequence[Vector]) -> list[float]:
        """Every step's value, and NaN for one that has none."""
        values: list[float] = []
        for operation, detail, sources in self._steps:
            try:
                if operation in (ca.OP_CONST, ca.OP_INPUT):
                    value = detail if operation == ca.OP_CONST else arguments[detail[0]][detail[1]]
                else:
                    value = np.nan if operation == ca.OP_OUTPUT else detail(*[values[i] for i in sources])
                values.append(float(pyo.value(value)))
            except (ArithmeticError, ValueError, TypeError):
                values.append(np.nan)
        return values

    def __call__(self, *arguments: Sequence[Term]) -> list[list[Term]]:
        outputs: list[list[Term]] = [[0.0] * size for size in self._sizes]
        values: list[Term] = []
        for k, (operation, detail, sources) in enumerate(self._steps):
            if operation == ca.OP_CONST:
                value = detail
            elif operation == ca.OP_INPUT:
                value = arguments[detail[0]][detail[1]]
            elif operation == ca.OP_OUTPUT:
                value = outputs[detail[0]][detail[1]] = values[sources[0]]
            else:
                value = detail(*[values[source] for source in sources])
                if self._uses[k] > 1 and value.__class__ not in native_numeric_types:
                    value = self._term.add(len(self._term), value)
            values.append(value)
        return outputs


def _externals(model: BlockData, called: ca.Function) -> list[Component]:
    """Each result of the function, as a Pyomo ExternalFunction on the model."""
    if is_kernel(called):
        return kernel_outputs(model, called)
    arguments = called.sx_in()
    results = ca.vcat([nonzeros(result) for result in called.call(arguments)])
    return [_external(model, ca.vcat([nonzeros(a) for a in arguments]), y) for y in ca.vertsplit(results)]


def _external(model: BlockData, x: ca.SX, y: ca.SX) -> Any:
    orders = [y, ca.densify(ca.gradient(y, x)), ca.densify(ca.hessian(y, x)[0])]
    evaluate = [ca.Function("external", [x], orders[: order + 1]) for order in range(3)]
    upper = [(i, j) for j in range(x.numel()) for i in range(j + 1)]

    def fgh(arguments: list[float], order: int, fixed: Any) -> tuple[float, Any, Any]:
        parts: list[Any] = [part.full() for part in evaluate[order].call([arguments])]
        g, h = [*parts, None, None][1:3]
        return (
            parts[0].item(),
            None if g is None else g.ravel().tolist(),
            None if h is None else [h[i] for i in upper],
        )

    name = f"external_{len(list(model.component_objects(pyo.ExternalFunction)))}"
    model.add_component(name, pyo.ExternalFunction(fgh=fgh))
    return model.component(name)
