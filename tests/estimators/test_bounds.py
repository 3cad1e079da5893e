import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from idaes_estim.uncertainty.projection import LinearBounds, project
from idaes_estim.uncertainty.truncation import (
    constrain_prediction,
    constrain_update,
    truncate_prior,
)

INF = math.inf


def bounds_at(mean, rows=None, lo=0.0, hi=INF):
    rows = np.eye(len(mean)) if rows is None else np.array(rows, dtype=float)
    return LinearBounds(rows @ mean, rows, np.full(len(rows), lo, float), np.full(len(rows), hi, float))


def start(mean, cov, **limits):
    mean = np.array(mean, dtype=float)
    return truncate_prior(mean, np.array(cov, dtype=float), bounds_at(mean, **limits))


def update(belief, H, y, sensor_std, **limits):
    S = H @ belief.cov @ H.T + sensor_std**2 * np.eye(len(H))
    K = np.linalg.solve(S, H @ belief.cov).T
    mean = belief.mean + K @ (y - H @ belief.mean)
    return constrain_update(belief, mean, belief.cov - K @ S @ K.T, bounds_at(mean, **limits))


def track(step, H, truth, guess, stds, seed, true_noise=1.0, steps=100, **limits):
    """Errors and standard deviations of a filter on a plant whose states are clipped at zero."""
    process_std, sensor_std, prior_std = stds
    rng, H, n = np.random.default_rng(seed), np.array(H, dtype=float), len(truth)
    belief, Q = start(guess, prior_std**2 * np.eye(n), **limits), process_std**2 * np.eye(n)
    truth, history = np.array(truth, dtype=float), []
    for _ in range(steps):
        truth = np.maximum(step(truth)[0] + true_noise * rng.normal(0, process_std, n), 0)
        mean, F = step(belief.mean)
        belief = constrain_prediction(belief, mean, F @ belief.cov @ F.T + Q, bounds_at(mean, **limits), F, Q)
        belief = update(belief, H, H @ truth + rng.normal(0, sensor_std, len(H)), sensor_std, **limits)
        assert not bounds_at(belief.mean, **limits).violated()
        history.append((belief.mean - truth, np.sqrt(belief.cov.diagonal())))
    return np.array(history).swapaxes(0, 1)


def against_ekf(*case, seeds=4, **options):
    """The mean squared error over that of a filter without bounds, and the share of errors within 2 std."""
    errors, stds = np.concatenate([track(*case, seed, **options) for seed in range(seeds)], axis=1)
    unbounded = [track(*case, seed, **options, lo=-INF)[0] for seed in range(seeds)]
    return np.mean(errors**2) / np.mean(np.square(unbounded)), np.mean(np.abs(errors) < 2 * stds)


def batch_reactor(x):
    stoichiometry = np.array([[-1, 0], [1, -2], [1, 1]])
    F = np.eye(3)
    for _ in range(2):
        a, b, c = x
        x = x + 0.125 * stoichiometry @ [0.5 * a - 0.05 * b * c, 0.2 * b * b - 0.01 * c]
        F = F + 0.125 * stoichiometry @ [[0.5, -0.05 * c, -0.05 * b], [0, 0.4 * b, -0.01]] @ F
    return x, F


def gas_reactor(x):
    left = 1 / (1 + 0.032 * x[0])
    return x + x[0] * (1 - left) * np.array([-1, 0.5]), np.array([[left**2, 0], [(1 - left**2) / 2, 1]])


def decay(x):
    return math.exp(-0.05) * x, math.exp(-0.05) * np.eye(len(x))


@pytest.mark.parametrize("guess", [[1, 0, 4], [0, 0, 4]])
def test_batch_reactor_recovers_from_a_bad_guess(guess):
    case = batch_reactor, [[32.84] * 3], [0.5, 0.05, 0], guess, (0.001, 0.25, 0.5)
    assert against_ekf(*case, steps=120)[0] < 1 / 30


def test_gas_reactor_recovers_with_honest_error_bars():
    ratio, covered = against_ekf(gas_reactor, [[1, 1]], [3, 1], [0.1, 4.5], (0.001, 0.1, 6), seeds=12)
    assert ratio < 1 / 30
    assert covered > 0.85


@pytest.mark.parametrize("true_noise", [0, 1])
@pytest.mark.parametrize("n", [1, 8])
def test_resting_states_are_no_worse_than_without_bounds(n, true_noise):
    case = decay, np.eye(n), [1] * n, [1] * n, (0.01, 0.1, 0.3)
    ratio, covered = against_ekf(*case, steps=400, true_noise=true_noise, seeds=4 if n == 1 else 1)
    assert ratio < 1
    assert covered > 0.9


def test_a_state_driven_into_its_bound_leaves_it_on_time():
    belief = start([0], [[0.01]])
    for flow in [-0.05] * 100 + [0.05] * 20:
        mean, Q = belief.mean + flow, np.array([[1e-4]])
        belief = constrain_prediction(belief, mean, belief.cov + Q, bounds_at(mean), np.eye(1), Q)
    assert abs(belief.mean[0] - 1) < 2 * math.sqrt(belief.cov[0, 0])


@pytest.mark.parametrize(("std", "hi"), [(0.5, INF), (0.5, 1), (1e3, 1)])
def test_prior_has_the_exact_truncated_moments(std, hi):
    belief = start([0.2], [[std**2]], hi=hi)
    expected = stats.truncnorm.stats(-0.2 / std, (hi - 0.2) / std, loc=0.2, scale=std)
    np.testing.assert_allclose([belief.mean[0], belief.cov[0, 0]], expected, rtol=1e-5)


def test_correlated_prior_is_close_to_rejection_sampling():
    mean, cov = [0.3, 0.1], [[1, -0.6], [-0.6, 1]]
    draws = np.random.default_rng(0).multivariate_normal(mean, cov, 400_000)
    draws = draws[(draws > 0).all(axis=1)]
    belief = start(mean, cov)
    np.testing.assert_allclose(belief.mean, draws.mean(axis=0), atol=0.01)
    np.testing.assert_allclose(belief.cov, np.cov(draws.T), atol=0.02)


@pytest.mark.parametrize("y", [-1.0, 0.0, 0.5, 1.5])
def test_one_update_gives_the_exact_truncated_posterior(y):
    belief = update(start([0.2], [[1]]), np.eye(1), [y], 0.5)
    mean, std = 0.2 + 0.8 * (y - 0.2), math.sqrt(0.2)
    expected = stats.truncnorm.stats(-mean / std, INF, loc=mean, scale=std)
    np.testing.assert_allclose([belief.mean[0], belief.cov[0, 0]], expected, rtol=1e-4)


def test_a_bound_is_not_counted_again_as_time_passes():
    first = belief = start([0.0], [[1]])
    for _ in range(50):
        belief = constrain_prediction(
            belief, *belief[:2], bounds_at(belief.mean), np.eye(1), np.zeros((1, 1))
        )
        belief = constrain_update(belief, *belief[:2], bounds_at(belief.mean))
    np.testing.assert_allclose(
        [belief.mean[0], belief.cov[0, 0]], [first.mean[0], first.cov[0, 0]], rtol=1e-3
    )


def test_repeated_scaled_empty_and_distant_rows_change_nothing():
    case = gas_reactor, [[1, 1]], [3, 1], [0.1, 4.5], (0.001, 0.1, 6), 0
    rows = [[1, 0], [0, 1], [1e6, 0], [0, -1e-6], [0, 0], [1, 0], [1, 1]] * 30
    lo, hi = [0, 0, 0, -INF, 0, -0.5, -1e3] * 30, [INF, INF, INF, 0, 1, INF, 1e3] * 30
    np.testing.assert_allclose(track(*case, rows=rows, lo=lo, hi=hi), track(*case), atol=1e-8)


@pytest.mark.parametrize("rows", [None, np.empty((0, 2))])
def test_distant_bounds_return_the_same_arrays(rows):
    mean, cov = np.array([6.0, 60.0]), np.diag([1.0, 100.0])
    bounds = bounds_at(mean, rows)
    prior = truncate_prior(mean, cov, bounds)
    predicted = constrain_prediction(prior, mean, cov, bounds, np.eye(2), cov / 10)
    updated = constrain_update(predicted, mean, cov, bounds)
    assert updated.mean is predicted.mean is mean and updated.cov is predicted.cov is cov


def test_an_unobserved_state_spreads_no_further_than_its_interval():
    belief, Q = start([0.5], [[0.01]], hi=1), np.array([[0.1]])
    for _ in range(30):
        belief = constrain_prediction(
            belief, belief.mean, belief.cov + Q, bounds_at(belief.mean, hi=1), np.eye(1), Q
        )
    assert belief.cov[0, 0] == pytest.approx(0.25)


def test_an_exactly_known_state_is_clipped_and_stays_known():
    belief = start([-1, 9], np.diag([0, 1]))
    np.testing.assert_allclose(belief.mean, [0, 9], atol=1e-8)
    np.testing.assert_array_equal(belief.cov, np.diag([0, 1]))


def test_a_sum_that_is_always_on_its_bound_is_left_alone():
    mean, cov = np.array([0.1, 0.2, 0.7]) * (1 + 1e-15), 1e-4 * (np.eye(3) - 1 / 3)
    belief = start(mean, cov, rows=[[1, 1, 1]], hi=1)
    np.testing.assert_array_equal(belief.mean, mean)
    np.testing.assert_array_equal(belief.cov, cov)


def test_contradictory_bounds_stay_violated_and_finite():
    limits = {"rows": [[1], [1]], "lo": [1, -INF], "hi": [INF, 0]}
    belief = start([0.4], [[1]], **limits)
    assert bounds_at(belief.mean, **limits).violated()
    assert 0 <= belief.mean[0] <= 1 and belief.cov[0, 0] == 1


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_projection_is_the_constrained_mode_in_any_units(seed, n):
    rng = np.random.default_rng(seed)
    root, mean, units = rng.normal(size=(n, n + 2)), rng.normal(0, 5, n), 10.0 ** rng.integers(-8, 8, n)
    whiten = np.linalg.inv(np.linalg.cholesky(root @ root.T))
    expected = optimize.lsq_linear(whiten, whiten @ mean, bounds=(0, 2), method="bvls", max_iter=200).x
    cov = root @ root.T * np.outer(units, units)
    projected = project(mean * units, cov, bounds_at(mean * units, hi=2 * units))
    np.testing.assert_allclose(projected / units, expected, atol=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 6), st.integers(1, 20))
def test_results_are_feasible_and_covariances_valid(seed, n, rank, m):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(n, rank)) * 10.0 ** rng.integers(-3, 3)
    hi = np.where(rng.random(m) < 0.5, INF, rng.random(m))
    limits = {"rows": rng.normal(size=(m, n)), "lo": -rng.random(m), "hi": hi}
    belief = start(rng.normal(0, 3, n), root @ root.T, **limits)
    for _ in range(4):
        mean, Q = belief.mean + rng.normal(size=n), np.diag(rng.choice([0, 0.01], n))
        belief = constrain_prediction(belief, mean, belief.cov + Q, bounds_at(mean, **limits), np.eye(n), Q)
        belief = update(belief, rng.normal(size=(1, n)), rng.normal(0, 10, 1), 0.1, **limits)
        assert bounds_at(belief.mean, **limits).depths().min() > -1e-9
        assert np.linalg.eigvalsh(belief.cov)[0] > -1e-9 * max(np.abs(root).max() ** 2, 0.01)
