"""Second-order Taylor expansions, which carry exact derivatives out of an iterative solve.

A property is worked out by kernels: CasADi functions that are called but never inlined or differentiated.
The last kernel returns the property's *jet*, its Taylor coefficients at the arguments. The model holds only
the polynomial of that jet, which has the property's value and its first and second derivatives.
"""

from collections.abc import Sequence
from functools import cache

import casadi as ca
import numpy as np

# Every double above 2**-148 is a whole number once multiplied by this. So `floor` leaves it as it is, and
# has no derivative. CasADi's own `is_diff_out` gives wrong forward derivatives of a call in an SX graph.
_WHOLE = 2.0**200
_KERNEL_OPTIONS = {"never_inline": True, "is_diff_in": [False], "is_diff_out": [False], "cse": True}


def kernel(name: str, inputs: ca.SX, outputs: ca.SX) -> ca.Function:
    # CasADi would differentiate the whole kernel for every Jacobian, only to find that it has no derivative.
    no_input, no_output = ca.SX(inputs.numel(), 1), ca.SX(outputs.numel(), 1)
    derivatives = {
        f"fwd1_{name}": ca.Function(f"fwd1_{name}", [inputs, no_output, no_input], [no_output]),
        f"adj1_{name}": ca.Function(f"adj1_{name}", [inputs, no_output, no_output], [no_input]),
    }
    return ca.Function(
        name, [inputs], [ca.densify(ca.vec(outputs))], _KERNEL_OPTIONS | {"cache": derivatives}
    )


def is_kernel(function: ca.Function) -> bool:
    return function.n_in() == function.n_out() == 1 and not function.is_diff_in(0)


def monomials(size: int) -> list[tuple[int, ...]]:
    """The order of a jet's entries: 1, a, aa, b, ab, bb, c, ... So a shorter jet is the start of a longer."""
    terms: list[tuple[int, ...]] = [()]
    for j in range(size):
        terms += [(j,), *((i, j) for i in range(j + 1))]
    return terms


def at_zero(expression: ca.SX, offsets: ca.SX) -> ca.SX:
    return ca.substitute(ca.SX(expression), offsets, ca.SX.zeros(offsets.numel()))


def forward_jacobian(expression: ca.SX, offsets: ca.SX) -> ca.SX:
    """Reverse mode would let a NaN out of the branch of an `if` that is not taken."""
    return ca.densify(ca.jacobian(expression, offsets, {"allow_reverse": False}))


def jets(expressions: ca.SX, offsets: ca.SX) -> ca.SX:
    """A row of Taylor coefficients for each of `expressions`, about zero `offsets`."""
    first = forward_jacobian(expressions, offsets)
    columns = [expressions]
    for j in range(offsets.numel()):
        second = forward_jacobian(first[:, j], offsets[: j + 1])
        columns += [first[:, j], second[:, :j], second[:, j] / 2]
    return at_zero(ca.hcat(columns), offsets)


def polynomial(coefficients: ca.SX, offsets: ca.SX) -> ca.SX:
    """The inverse of `jets`."""
    powers = [ca.SX(1)]
    for j in range(offsets.numel()):
        powers += [offsets[j], offsets[: j + 1] * offsets[j]]
    return coefficients @ ca.vcat(powers)


class ImplicitSolution:
    """The root of residual(unknowns, offsets) = 0 as a function of the offsets, where both are near zero.

    `correction` is Newton's step from zero, which shows how near that is.
    """

    def __init__(self, residual: ca.SX, unknowns: ca.SX, offsets: ca.SX) -> None:
        self._unknowns, self._offsets = unknowns, offsets
        both = ca.vertcat(unknowns, offsets)
        inverse = ca.inv_minor(at_zero(forward_jacobian(residual, unknowns), both))
        self.correction = -inverse @ at_zero(residual, both)
        linear = -inverse @ at_zero(forward_jacobian(residual, offsets), both) @ offsets
        curvature = jets(ca.substitute(residual, unknowns, linear), offsets)
        for k, term in enumerate(monomials(offsets.numel())):
            if len(term) < 2:
                curvature[:, k] = 0
        self._root = linear - polynomial(inverse @ curvature, offsets)

    def expand(self, expressions: ca.SX) -> ca.SX:
        """Expressions in the unknowns, as polynomials in the offsets."""
        coefficients = jets(ca.substitute(expressions, self._unknowns, self._root), self._offsets)
        corrected = ca.substitute(expressions, self._unknowns, self.correction)
        coefficients[:, 0] = at_zero(corrected, self._offsets)
        return polynomial(coefficients, self._offsets)


def is_finite(value: ca.SX) -> ca.SX:
    return ca.fabs(value) < np.inf


def all_of(*conditions: ca.SX) -> ca.SX:
    return ca.logic_all(ca.vcat(conditions))


def clip(value: ca.SX, lower: ca.SX | float, upper: ca.SX | float) -> ca.SX:
    return ca.fmin(ca.fmax(value, lower), upper)


def packed(jet: ca.SX) -> ca.SX:
    """What the last kernel returns. An infinite slope is dropped, since it would spoil the value too."""
    jet = ca.vec(jet)
    return _WHOLE * ca.vertcat(jet[0], ca.if_else(is_finite(jet[1:]), jet[1:], 0))


def unpacked(numbers: Sequence[float]) -> list[float]:
    return [number / _WHOLE for number in numbers]


@cache
def packed_polynomial(size: int) -> ca.Function:
    """(arguments, what the last kernel gave for them) -> the property."""
    terms = monomials(size)
    arguments, coefficients = ca.SX.sym("arguments", size), ca.SX.sym("jet", len(terms))
    # The compiler finds linear equations by what their slopes contain. So the highest coefficients must
    # be seen to contain the arguments, which the kernels hide.
    trace = 1e-300 * ca.sum1(arguments)
    constants = [ca.floor(coefficients[k] + (trace if len(t) == 2 else 0)) for k, t in enumerate(terms)]
    offsets = arguments - ca.floor(arguments * _WHOLE) * (1 / _WHOLE)
    value = polynomial(ca.hcat(constants) * (1 / _WHOLE), offsets)
    return ca.Function("polynomial", [arguments, coefficients], [value])
