"""The integrators on systems written directly in CasADi, against closed forms and SciPy."""

import casadi as ca
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from idaes_estim.model.dae import Dae, Unknowns
from idaes_estim.model.integrators.stepping import integrate_point, integrate_rows
from idaes_estim.model.integrators.system import ARRIVED, GOING, INCONSISTENT, STALLED, System
from idaes_estim.model.machine.loops import entry_point
from idaes_estim.model.machine.memory import Input, OutputRows, data, floats, new_arena, release
from idaes_estim.model.sparse_lu import Pattern, factorise, new_factors, solve_block

NONE = np.empty(0)


def system_of(rates, x0, algebra=None, z0=(), lower=-np.inf):
    x, z, m = ca.SX.sym("x", len(x0)), ca.SX.sym("z", len(z0)), len(z0)
    anchor = np.array(x0, float), np.array(z0, float), NONE
    unknowns = Unknowns(["z"] * m, np.full(m, lower), np.full(m, np.inf), anchor)
    g = algebra(x, z) if algebra else ca.SX(0, 1)
    return System.of(Dae(x, z, ca.SX.sym("u", 0), rates(x, z), g, unknowns), np.arange(m), m)


def step(system, x, span, z=(), tolerance=1e-9):
    x, z, jacobian = np.array(x, float), np.array(z, float), np.empty((len(x), len(x)))
    allowed = np.full(len(x), tolerance)
    status = integrate_point(system, x, z, NONE, span, 1.0, allowed, NONE, NONE, jacobian)[0]
    return status, x, z, jacobian


def batch_step(system, x, span, z=()):
    x, z, statuses = np.array([x], float), np.array([z], float), np.array([GOING])
    integrate_rows(system, x, z, NONE, np.array([span]), np.ones(1), np.full(x.size, 1e-9), statuses)
    return statuses[0], x[0]


@pytest.mark.parametrize("fastest", [1.0, 1e3, 1e8])
def test_a_linear_plant_follows_its_exponential(fastest):
    A = np.array([[-0.1, 2.0, 0.0], [-2.0, -0.1, 0.0], [fastest, 0.0, -fastest]])
    system, start = system_of(lambda x, z: A @ x, [1, 0, 3]), [1.0, 0.0, 3.0]
    status, x, _, jacobian = step(system, start, 3.0)
    assert status == ARRIVED
    assert x == pytest.approx(expm(3 * A) @ start, abs=1e-7)
    assert jacobian == pytest.approx(expm(3 * A), abs=1e-6)
    assert batch_step(system, start, 3.0)[1] == pytest.approx(expm(3 * A) @ start, abs=1e-7)


@pytest.mark.parametrize("rate", [4.0, 1e5])
def test_a_plant_at_rest_still_gets_its_jacobian_right(rate):
    A = np.diag([-3.0, -rate])
    assert step(system_of(lambda x, z: A @ x, [0, 0]), [0, 0], 1.0)[3] == pytest.approx(expm(A), abs=1e-4)


def test_the_error_follows_the_tolerance():
    system = system_of(lambda x, z: x * (1 - x), [0.01])
    exact = 1 / (1 + 99 * np.exp(-5))
    for tolerance in (1e-5, 1e-8, 1e-11):
        assert abs(step(system, [0.01], 5.0, tolerance=tolerance)[1][0] - exact) < 20 * tolerance


def robertson(x):
    return [
        -0.04 * x[0] + 1e4 * x[1] * x[2],
        0.04 * x[0] - 1e4 * x[1] * x[2] - 3e7 * x[1] ** 2,
        3e7 * x[1] ** 2,
    ]


def van_der_pol(x):
    return [x[1], 50 * (1 - x[0] ** 2) * x[1] - x[0]]


@pytest.mark.parametrize(
    ("rates", "start", "span"), [(robertson, [1, 0, 0], 40.0), (van_der_pol, [2, 0], 45.0)]
)
def test_plants_that_turn_stiff_agree_with_scipy(rates, start, span):
    expected = solve_ivp(lambda t, x: rates(x), (0, span), start, "LSODA", rtol=1e-12, atol=1e-14).y[:, -1]
    system = system_of(lambda x, z: ca.vcat(rates(x)), start)
    assert step(system, start, span)[1] == pytest.approx(expected, abs=1e-6)
    assert batch_step(system, start, span)[1] == pytest.approx(expected, abs=1e-6)


def test_a_draining_tank_keeps_to_its_root_from_a_guess_at_the_other():
    # The outflow z is the positive root of z² = x, so the root of x falls in a straight line.
    system = system_of(lambda x, z: -z, [4.0], lambda x, z: z**2 - x, [2.0], lower=0.0)
    status, x, z, jacobian = step(system, [9.0], 2.0, z=[-3.0])
    assert status == ARRIVED
    assert [x[0], z[0], jacobian[0, 0]] == pytest.approx([4, 2, 2 / 3], rel=1e-6)
    assert batch_step(system, [9.0], 2.0, z=[-3.0])[1] == pytest.approx([4], rel=1e-6)
    assert step(system, [-1.0], 1.0, z=[1.0])[0] == INCONSISTENT


def test_a_runaway_or_a_nan_never_arrives():
    system = system_of(lambda x, z: x**2, [1.0])
    for start, span in ((1.0, 2.0), (np.nan, 1.0), (1.0, np.nan)):
        assert step(system, [start], span)[0] == batch_step(system, [start], span)[0] == STALLED


def test_arrays_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        step(system_of(lambda x, z: -x, [1, 1]), [1.0], 1.0)


@pytest.mark.parametrize(("diffusion", "through_unknowns"), [(0.5, False), (500.0, False), (5.0, True)])
def test_the_jacobian_of_a_long_tube_agrees_with_differences(diffusion, through_unknowns):
    def transport(x):
        left, right = ca.vertcat(2, x[:-1]), ca.vertcat(x[1:], x[-1])
        return 3 * (left - x) + diffusion * (left - 2 * x + right)

    start = 1 + 0.5 * np.sin(np.arange(80) / 5)
    if through_unknowns:
        system, z = system_of(lambda x, z: transport(x) - z, start, lambda x, z: z**3 + z - x, start), start
    else:
        system, z = system_of(lambda x, z: transport(x) - x**2, start), ()
    jacobian = step(system, start, 1.0, z)[3]
    for direction in (np.ones(80), np.eye(80)[3], np.random.default_rng(0).normal(size=80)):
        above, below = (batch_step(system, start + shift * direction, 1.0, z)[1] for shift in (1e-3, -1e-3))
        assert jacobian @ direction == pytest.approx(
            (above - below) / 2e-3, abs=2e-3 * np.abs(direction).max()
        )


def test_a_large_plant_that_exponentials_cannot_follow_gets_exact_sensitivities():
    # The fast states follow the square of the first, so their Jacobian is that of the very last moment.
    def rates(x, z):
        return ca.vertcat(2 * x[0], 1e7 * (x[0] ** 2 - x[1:]))

    jacobian = step(system_of(rates, np.ones(70)), np.ones(70), 1.0)[3]
    assert jacobian[:, 0] == pytest.approx([np.exp(2)] + [2 * np.exp(4)] * 69, rel=1e-3)


@entry_point
def solve_in_turn(pattern: Pattern, first: Input, second: Input, right: OutputRows) -> bool:
    arena = new_arena()
    factors = new_factors(arena, pattern)
    factorise(factors, data(first))
    regular = factorise(factors, data(second))
    if regular:
        solve_block(factors, right.shape[1], data(right), floats(arena, right.size))
    release(arena)
    return regular


@settings(max_examples=150, deadline=None)
@given(st.integers(1, 30), st.integers(1, 9), st.floats(0, 0.5), st.integers(0, 10**6))
def test_factors_that_are_used_again_solve_as_numpy_does(size, width, density, seed):
    random = np.random.default_rng(seed)
    present = (random.random((size, size)) < density) | np.eye(size, dtype=bool)[random.permutation(size)]
    sparsity = ca.sparsify(ca.DM(present.astype(float))).sparsity()
    first, second = random.normal(size=(2, sparsity.nnz())) * 10 ** random.uniform(-2, 2, (2, sparsity.nnz()))
    matrix, right = ca.DM(sparsity, second).full(), random.normal(size=(size, width))
    pattern, solution = Pattern.to_factorise(sparsity), right.copy()
    assert solve_in_turn(pattern, first * (seed % 3 > 0), second, solution)
    scale = np.abs(matrix).max() * np.abs(np.linalg.solve(matrix, right)).max()
    assert np.abs(matrix @ solution - right).max() < 1e-10 * scale
    assert not solve_in_turn(pattern, first, 0 * second, solution)


def test_noisy_members_of_a_large_stiff_plant_follow_its_exponential():
    A = 500 * (np.eye(200, k=1) + np.eye(200, k=-1) - 2 * np.eye(200))
    system = system_of(lambda x, z: ca.sparsify(ca.DM(A)) @ x, np.ones(200))
    start = 1 + np.random.default_rng(0).normal(size=(4, 200)) * np.array([[0.1], [0.0], [1.0], [0.01]])
    x, statuses = start.copy(), np.full(4, GOING)
    integrate_rows(system, x, np.empty((4, 0)), NONE, np.ones(4), np.ones(4), np.full(200, 1e-6), statuses)
    assert (statuses == ARRIVED).all()
    assert x == pytest.approx(start @ expm(A), abs=1e-5)
