"""The stage-wise solver and its factorisation on their own, with no Ipopt behind them."""

import signal
from _thread import interrupt_main
from functools import partial
from itertools import count, repeat, starmap

import casadi as ca
import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.optimize import lsq_linear

from idaes_estim.solvers import stagewise
from idaes_estim.solvers.nlp import Program
from idaes_estim.solvers.stages import Hints
from idaes_estim.solvers.stagewise import Stagewise

CHAIN, TREE = (0, 1, 2, 3, 4), (0, 0, 1, 1, 2, 5)


def random_horizon(seed, parents, states=3, bend=0.0, across=False):
    """A quadratic programme in which interval k leads from node `parents[k]` to node k + 1."""
    random, m, entries = np.random.default_rng(seed), pyo.ConcreteModel(), range(states)
    nodes = range(len(parents) + 1)
    m.x, m.u = pyo.Var(nodes, entries, initialize=0), pyo.Var(sorted(set(parents)), initialize=0)
    m.rows, cost = pyo.ConstraintList(), sum((1 - bend) * u**2 for u in m.u.values())

    def mix(variables):
        return sum(random.normal(0, 0.5) * variable for variable in variables)

    for k in nodes:
        before = [*m.x[parents[k - 1], :], m.u[parents[k - 1]]] if k else []
        for i in entries:
            m.rows.add(3 * m.x[k, i] + mix(m.x[k, :]) == mix(before) + random.normal())
        cost += (mix([*m.x[k, :], *before]) - 1) ** 2
    if across:
        m.rows.add(m.u[0] + m.x[nodes[-1], 0] + m.x[2, 1] == 0.3)
    m.cost = pyo.Objective(expr=cost)
    program = Program(m, [*m.x.values(), *m.u.values()])
    hints = Hints.none(len(program.variables), len(program.rows))
    hints.stages[: len(m.x)], hints.defining[: len(m.x)] = np.repeat(nodes, states), range(len(m.x))
    return program, Stagewise(program, hints)


def dense_conditions(program, x, on_rows):
    """The optimality conditions and their Jacobian, by CasADi on the whole problem."""
    variables, data, f, g = program.symbolic
    y = ca.SX.sym("y", g.numel())
    both = ca.vertcat(variables, y)
    matrix, residual = ca.hessian(f + ca.dot(y, g), both)
    found = ca.Function("conditions", [both, data], [matrix, residual])(np.append(x, on_rows), program.data)
    return found[0].full(), found[1].full().ravel()


@settings(max_examples=12)
@given(st.integers(0, 10_000), st.sampled_from([CHAIN, TREE]), st.sampled_from([2, 3, 7]), st.booleans())
def test_one_factorisation_solves_as_the_dense_matrix_does(seed, parents, states, across):
    """With seven states there are fewer inputs than that, and all stages are condensed into one."""
    program, solver = random_horizon(seed, parents, states, across=across)
    guess = program.stored()
    matrix, residual = dense_conditions(program, guess.x, guess.on_rows)
    found = solver.newton(guess, once=True)
    if parents is CHAIN and not across:
        assert solver.stages.tree.n_stages == (1 if states == 7 else 6)
    assert [*found.x, *found.on_rows] == pytest.approx(np.linalg.solve(matrix, -residual), rel=1e-4, abs=1e-5)
    # Only the added row's multiplier may need a second solve.
    assert solver.iterations <= 1 + across


@settings(max_examples=12)
@given(st.integers(0, 10_000), st.sampled_from([CHAIN, TREE]), st.floats(0.9, 1.3))
def test_a_minimum_and_only_a_minimum_is_accepted(seed, parents, bend):
    program, solver = random_horizon(seed, parents, bend=bend)
    guess, n = program.stored(), len(program.variables)
    matrix = dense_conditions(program, guess.x, guess.on_rows)[0]
    free = null_space(matrix[n:, :n])
    least = np.linalg.eigvalsh(free.T @ matrix[:n, :n] @ free)[0]
    assert (solver.newton(guess) is not None) == (least > 0) or 0 < least < 1e-2


def test_a_tree_is_factorised_branch_by_branch():
    parents = (0, 0, 0, *range(1, 28))
    stages = random_horizon(0, parents, states=2)[1].stages
    assert (stages.tree.n_stages, stages.widest_border) == (31, 3)


def test_repeated_terms_are_compiled_once_and_have_exact_derivatives():
    def program_of(length):
        m = pyo.ConcreteModel()
        m.x, m.gain = (
            pyo.Var(range(length + 1), range(2)),
            pyo.Param(range(length), initialize=0.7, mutable=True),
        )
        m.rows = pyo.ConstraintList()
        for k in range(length):
            shared = m.x[k, 0] + 2 * m.x[k, 1]
            m.rows.add(m.x[k + 1, 0] == (2 + k) * (pyo.exp(-(shared**2)) * m.gain[k]) + shared / 4 - shared)
            m.rows.add(pyo.inequality(-3, m.x[k, 0] * m.x[k, 1] - m.gain[k], 5))
        m.cost = pyo.Objective(expr=sum(0.9 ** (k + 1) * pyo.cos(m.x[k, 1]) for k in range(length)))
        return Program(m)

    short, long = program_of(3), program_of(30)
    assert [each.template for each in short.functions.repeats] == [long.functions.repeats[0].template]
    assert len(long.functions.repeats) == 1
    random = np.random.default_rng(0)
    x, on_rows = random.normal(size=len(long.variables)), random.normal(size=len(long.rows))
    found = long.functions.matrix(x, on_rows, long.data).toarray()
    assert found == pytest.approx(dense_conditions(long, x, on_rows)[0], abs=1e-11)
    assert long.cost(x) == pytest.approx(float(long.symbolic.function()(x, long.data)[0]))


@pytest.mark.parametrize("method", ["newton", "interior"])
@pytest.mark.parametrize("seed", range(4))
def test_finds_the_active_bounds_of_a_least_squares_problem(seed, method):
    random = np.random.default_rng(seed)
    A, b = random.normal(size=(12, 5)), 3 * random.normal(size=12)
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(5), bounds=(-0.4, 0.4), initialize=0)
    m.cost = pyo.Objective(expr=sum((sum(A[i, j] * m.x[j] for j in m.x) - b[i]) ** 2 for i in range(12)))
    program = Program(m, list(m.x.values()))
    expected = lsq_linear(A, b, (-0.4, 0.4), method="bvls")
    assert expected.active_mask.any()
    found = getattr(Stagewise(program), method)(program.stored())
    assert found.x == pytest.approx(expected.x, abs=1e-8)
    assert found.on_bounds == pytest.approx(2 * A.T @ (b - A @ expected.x), abs=1e-5)


def disc():
    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(initialize=0.7), pyo.Var(initialize=0.7)
    m.disc = pyo.Constraint(expr=m.x**2 + m.y**2 <= 1)
    m.cost = pyo.Objective(expr=(m.x - 3) ** 2 + (m.y - 4) ** 2)
    return m, Program(m, [m.x, m.y])


@pytest.mark.parametrize("method", ["newton", "interior"])
def test_gives_the_multiplier_of_a_curved_inequality(method):
    """The point of the unit disc nearest to (3, 4) is (0.6, 0.8), with the multiplier 4."""
    _, program = disc()
    found = getattr(Stagewise(program), method)(program.stored())
    assert [*found.x, *found.on_rows] == pytest.approx([0.6, 0.8, 4], abs=1e-5)


@pytest.mark.parametrize("method", ["newton", "interior"])
def test_stops_at_the_deadline_and_at_ctrl_c(method, monkeypatch):
    _, program = disc()
    solver, ticks = Stagewise(program), count()
    monkeypatch.setattr(stagewise, "perf_counter", lambda: next(ticks))
    assert getattr(solver, method)(program.stored(), deadline=1.5) is None
    assert solver.iterations == 2

    # A clock with no Python code in it, so that only the solver can notice the signal.
    pressing = map(bool, starmap(interrupt_main, repeat(())))
    monkeypatch.setattr(stagewise, "perf_counter", partial(next, pressing))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            getattr(solver, method)(program.stored(), deadline=1.0)
    finally:
        signal.signal(signal.SIGINT, before)
    assert solver.iterations == 2


def test_solves_hock_and_schittkowski_71():
    m = pyo.ConcreteModel()
    m.x = x = pyo.Var(range(4), bounds=(1, 5), initialize=dict(enumerate([1, 5, 5, 1])))
    m.product = pyo.Constraint(expr=x[0] * x[1] * x[2] * x[3] >= 25)
    m.sphere = pyo.Constraint(expr=sum(x[i] ** 2 for i in x) == 40)
    m.cost = pyo.Objective(expr=x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2])
    program = Program(m, list(x.values()))
    solver = Stagewise(program)
    found = solver.polish(solver.interior(program.stored()))
    assert found.x == pytest.approx([1, 4.7429994, 3.8211503, 1.3794082], abs=1e-6)
    assert found.x[0] == 1


def test_does_not_take_a_maximum_for_a_minimum():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(initialize=0.1)
    m.cost = pyo.Objective(expr=pyo.cos(m.x))
    program = Program(m)
    solver = Stagewise(program)
    assert solver.newton(program.stored()) is None
    assert np.cos(solver.interior(program.stored()).x) == pytest.approx(-1)


@pytest.mark.parametrize("method", ["newton", "interior"])
@pytest.mark.parametrize("fault", ["infeasible", "not a number", "unbounded"])
def test_says_so_when_there_is_no_solution(fault, method):
    m, _ = disc()
    if fault == "infeasible":
        m.far = pyo.Constraint(expr=m.x + m.y == 2)
    elif fault == "not a number":
        m.root = pyo.Constraint(expr=pyo.sqrt(-1 - m.x**2) <= 1)
    else:
        m.disc.deactivate()
        m.cost.expr = m.x + m.y**2
    program = Program(m, [m.x, m.y])
    assert getattr(Stagewise(program), method)(program.stored()) is None
