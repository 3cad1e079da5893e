import operator

import casadi as ca
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from idaes_estim.estimators.fused.matrix_form import fold

X, U = ca.SX.sym("x", 3), ca.SX.sym("u", 2)
UNARY = [operator.neg, ca.sin, lambda a: 2 * a, lambda a: a * a, lambda a: 1 / (2 + ca.cos(a))]
BINARY = [
    *(operator.add, operator.sub, operator.mul, ca.fmax),
    lambda a, b: a / (3 * (1 + b * b)),
    lambda a, b: ca.if_else(a > 0, 5 * ca.sqrt(a), b),
]
formulas = st.recursive(
    st.sampled_from([X[0], X[1], X[2], U[0], U[1], ca.SX(0.7), ca.SX(-3)]),
    lambda inner: (
        st.builds(operator.call, st.sampled_from(UNARY), inner)
        | st.builds(operator.call, st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(st.lists(formulas, min_size=1, max_size=4), st.integers(0, 1000))
def test_the_values_stay_the_same(entries, seed):
    matrix, terms = fold(ca.vcat(entries), X, U)
    assert not ca.depends_on(matrix, X)
    x, u = np.split(np.random.default_rng(seed).normal(size=5), [3])
    before, after = ca.Function("both", [X, U], [ca.vcat(entries), matrix @ terms])(x, u)
    np.testing.assert_allclose(after.full(), before.full(), rtol=1e-9, atol=1e-9)


def test_a_reaction_is_one_term_whatever_multiplies_it():
    rate = 1e6 * ca.exp(-7000 / U[1]) * (0.5 * X[0]) * (X[1] / 8)
    _, terms = fold(ca.vertcat(U[0] * (1 - X[0]) / 60 - rate, 2 * rate - U[0] * X[1] / 60), X, U)
    assert terms.numel() == len(["one", "x0", "x1", "x0 x1"])
