"""Interval arithmetic on a CasADi function: limits that its outputs are sure to keep."""

from collections.abc import Callable
from math import inf

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix

Interval = tuple[float, float]
_ANY = -inf, inf


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return min(corners), max(corners)


def _inverse(a: Interval) -> Interval:
    if a[0] < 0 < a[1] or a[0] == a[1] == 0:
        return _ANY
    return 1 / a[1] if a[1] else -inf, 1 / a[0] if a[0] else inf


def _size(a: Interval) -> Interval:
    return max(a[0], -a[1], 0.0), max(-a[0], a[1])


def _rising(function: Callable[[float], float], least: float = -inf) -> Callable[[Interval], Interval]:
    """Where the function may have no value, nothing is sure."""
    return lambda a: (float(function(a[0])), float(function(a[1]))) if a[0] >= least else _ANY


def _power(a: Interval, b: Interval) -> Interval:
    corners = [float(np.power(x, y)) for x in a for y in b]
    return (min(corners), max(corners)) if a[0] >= 0 else _ANY


_RULES: dict[int, Callable[..., Interval]] = {
    ca.OP_ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    ca.OP_SUB: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    ca.OP_NEG: lambda a: (-a[1], -a[0]),
    ca.OP_MUL: _product,
    ca.OP_TWICE: lambda a: (2 * a[0], 2 * a[1]),
    ca.OP_DIV: lambda a, b: _product(a, _inverse(b)),
    ca.OP_INV: _inverse,
    ca.OP_FABS: _size,
    ca.OP_SQ: lambda a: _product(_size(a), _size(a)),
    ca.OP_POW: _power,
    ca.OP_CONSTPOW: _power,
    ca.OP_EXP: _rising(np.exp),
    ca.OP_TANH: _rising(np.tanh),
    ca.OP_SQRT: _rising(np.sqrt, 0.0),
    ca.OP_LOG: _rising(np.log, 0.0),
    ca.OP_SIN: lambda a: (-1.0, 1.0),
    ca.OP_COS: lambda a: (-1.0, 1.0),
    ca.OP_FMAX: lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    ca.OP_FMIN: lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    ca.OP_IF_ELSE_ZERO: lambda _, a: (min(a[0], 0.0), max(a[1], 0.0)),
}


@np.errstate(all="ignore")
def enclose(expression: ca.SX, symbols: ca.SX, box: Matrix) -> Matrix:
    """A row of low and high for each entry of `expression`, given such a row for each symbol in `box`."""
    function = ca.Function("enclosed", [symbols], [ca.densify(expression)])
    work: dict[int, Interval] = {}
    found = np.empty((expression.numel(), 2))
    for k in range(function.n_instructions()):
        operation = function.instruction_id(k)
        sources, targets = function.instruction_input(k), function.instruction_output(k)
        if operation == ca.OP_OUTPUT:
            found[targets[1]] = work[sources[0]]
            continue
        if operation == ca.OP_CONST:
            low = high = function.instruction_constant(k)
        elif operation == ca.OP_INPUT:
            low, high = box[sources[1]].tolist()
        else:
            low, high = _RULES[operation](*(work[i] for i in sources)) if operation in _RULES else _ANY
        work |= dict.fromkeys(targets, (low, high) if low <= high else _ANY)
    return found
