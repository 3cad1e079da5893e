"""Newton's method and its factorisations on their own, with no Ipopt behind them."""

from itertools import combinations

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from idaes_estim.solvers.active_set import Newton
from idaes_estim.solvers.kkt_banded import Symmetric
from idaes_estim.solvers.kkt_by_stage import SchurByStage, interiors
from idaes_estim.solvers.nlp import Program
from idaes_estim.solvers.stages import Stages


def assert_factorises(factorise, matrix, rows, columns, random):
    solve, sign = factorise(matrix[rows, columns], matrix.diagonal())
    rhs = random.normal(size=len(matrix))
    assert solve(rhs) == pytest.approx(np.linalg.solve(matrix, rhs), rel=1e-6, abs=1e-7)
    assert sign == np.linalg.slogdet(matrix)[0]


@given(st.integers(0, 10_000), st.booleans())
def test_banded_and_sparse_factors_solve_as_dense_ones(seed, banded):
    random = np.random.default_rng(seed)
    half = np.triu(np.tril(random.normal(size=(15, 15)), 3))
    order = random.permutation(15)
    matrix = (half + half.T)[np.ix_(order, order)]
    rows, columns = np.nonzero(np.triu(matrix, 1))
    factorise = Symmetric(rows, columns, 15)
    factorise.banded = banded
    assert_factorises(factorise, matrix, rows, columns, random)


@given(st.integers(0, 10_000), st.sampled_from([(0, 1, 2, 3), (0, 0, 1, 2)]))
def test_stages_are_eliminated_in_a_chain_and_in_a_tree(seed, parents):
    """Stage k has two variables and two equations, and leads from node `parents[k]` to node k + 1."""
    random, matrix = np.random.default_rng(seed), np.zeros((21, 21))
    for k, parent in enumerate(parents):
        variables, equations = [5 + 2 * k, 6 + 2 * k], [13 + 2 * k, 14 + 2 * k]
        for i, j in combinations([parent, k + 1, *variables], 2):
            matrix[i, j] = random.normal()
        matrix[np.ix_(variables, equations)] = random.normal(size=(2, 2)) + 4 * np.eye(2)
        matrix[parent, equations] = random.normal(size=2)
    rows, columns = np.nonzero(matrix)
    matrix += matrix.T + np.diag(np.append(random.normal(size=13), np.zeros(8)))
    inner = np.repeat(np.arange(4), 2)
    inside = interiors(Stages(np.append(np.full(5, -1), inner), inner))
    factorise = SchurByStage(rows, columns, 21, inside, whole=None)
    assert factorise.fits
    assert_factorises(factorise, matrix, rows, columns, random)


@pytest.mark.parametrize("seed", range(5))
def test_finds_the_active_bounds_of_a_least_squares_problem(seed):
    random = np.random.default_rng(seed)
    A, b = random.normal(size=(12, 5)), 3 * random.normal(size=12)
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(5), bounds=(-0.4, 0.4), initialize=0)
    m.cost = pyo.Objective(expr=sum((sum(A[i, j] * m.x[j] for j in m.x) - b[i]) ** 2 for i in range(12)))
    program = Program(m, list(m.x.values()))
    expected = lsq_linear(A, b, (-0.4, 0.4), method="bvls")
    assert expected.active_mask.any()
    assert Newton(program)(program.stored()).x == pytest.approx(expected.x, abs=1e-8)


def test_gives_the_multiplier_of_a_curved_inequality():
    """The point of the unit disc nearest to (3, 4) is (0.6, 0.8), with the multiplier 4."""
    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(initialize=0.7), pyo.Var(initialize=0.7)
    m.disc = pyo.Constraint(expr=m.x**2 + m.y**2 <= 1)
    m.cost = pyo.Objective(expr=(m.x - 3) ** 2 + (m.y - 4) ** 2)
    program = Program(m, [m.x, m.y])
    found = Newton(program)(program.stored())
    assert [*found.x, *found.on_rows] == pytest.approx([0.6, 0.8, 4], abs=1e-5)
    assert Newton(program)(program.stored(), deadline=0) is None


def test_does_not_take_a_maximum_for_a_minimum():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(initialize=0.1)
    m.cost = pyo.Objective(expr=pyo.cos(m.x))
    program = Program(m)
    assert Newton(program)(program.stored()) is None
