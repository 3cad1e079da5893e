"""The reduced Helmholtz energy phi, and its derivatives in x = ln(delta) and y = ln(tau).

In these variables a derivative of n delta**d tau**t is the term itself times a constant, so all of them
together cost little more than the value.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from math import comb

import casadi as ca
import numpy as np

from idaes_estim.properties import nl_file as nl
from idaes_estim.properties.fluid import Fluid
from idaes_estim.properties.taylor import forward_jacobian

# Heat capacities need the second derivatives, and their own second derivatives the fourth.
ORDERS = [(i, j) for i in range(5) for j in range(5 - i)]


def ideal_part(fluid: Fluid, delta: ca.SX, tau: ca.SX) -> ca.SX:
    return nl.to_casadi(fluid.ideal, delta, tau) + fluid.reference_offset[0] + fluid.reference_offset[1] * tau


@cache
def derivatives(fluid: Fluid) -> ca.Function:
    """(x, y) -> a derivative of phi for each of `ORDERS`."""
    x, y = ca.SX.sym("x"), ca.SX.sym("y")
    delta, tau = ca.exp(x), ca.exp(y)
    groups = defaultdict(list)
    for term in _terms(fluid.residual):
        n, d, t, rest = _factors(term)
        groups[rest].append((n, d, t))

    delta_powers, tau_powers = _Powers(delta, x), _Powers(tau, y)
    total = _table(x + ideal_part(fluid, ca.SX(1), tau), x, y)
    for rest, terms in groups.items():
        powers = ca.vcat([delta_powers[d] * tau_powers[t] for _, d, t in terms])
        weights = np.array([[n * d**i * t**j for n, d, t in terms] for i, j in ORDERS])
        sums = ca.sparsify(ca.DM(weights)) @ powers
        factor = ca.SX(1)
        for tree in rest:
            factor *= nl.to_casadi(tree, delta, tau)
        total += _product_rule(_table(factor, x, y), ca.densify(sums))
    return ca.Function("phi", [x, y], [total], {"cse": True})


class _Powers(dict[float, ca.SX]):
    """Whole powers by multiplication, and others from the logarithm: `pow` takes far longer than either."""

    def __init__(self, base: ca.SX, logarithm: ca.SX) -> None:
        super().__init__({0: ca.SX(1), 1: base})
        self._logarithm = logarithm

    def __missing__(self, exponent: float) -> ca.SX:
        if exponent > 1 and exponent % 1 == 0:
            self[exponent] = self[exponent // 2] * self[exponent - exponent // 2]
        else:
            self[exponent] = ca.exp(exponent * self._logarithm)
        return self[exponent]


def _terms(tree: nl.Tree) -> Iterator[nl.Tree]:
    if tree[0] in (nl.ADD, nl.SUM):
        for operand in tree[1:]:
            yield from _terms(operand)
    else:
        yield tree


def _factors(tree: nl.Tree) -> tuple[float, float, float, tuple[nl.Tree, ...]]:
    """n, d, t and the other factors, of n * delta**d * tau**t * others."""
    if tree[0] == nl.MULTIPLY:
        left, right = _factors(tree[1]), _factors(tree[2])
        return left[0] * right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]
    if tree[0] == "number":
        return tree[1], 0, 0, ()
    base, exponent = (tree[1], tree[2][1]) if tree[0] == nl.POWER and tree[2][0] == "number" else (tree, 1)
    if base == nl.DELTA:
        return 1, exponent, 0, ()
    if base == nl.TAU:
        return 1, 0, exponent, ()
    return 1, 0, 0, (tree,)


def _table(expression: ca.SX, x: ca.SX, y: ca.SX) -> ca.SX:
    table = {(0, 0): expression}
    for i, j in ORDERS[1:]:
        table[i, j] = forward_jacobian(table[i, j - 1], y) if j else forward_jacobian(table[i - 1, 0], x)
    return ca.vcat(list(table.values()))


def _leibniz() -> ca.Function:
    f, g = ca.SX.sym("f", len(ORDERS)), ca.SX.sym("g", len(ORDERS))
    of_f, of_g = (dict(zip(ORDERS, ca.vertsplit(table), strict=True)) for table in (f, g))
    products = [
        sum(comb(i, k) * comb(j, m) * of_f[k, m] * of_g[i - k, j - m] for k, m in ORDERS if k <= i and m <= j)
        for i, j in ORDERS
    ]
    return ca.Function("product_rule", [f, g], [ca.vcat(products)])


_product_rule = _leibniz()
