"""The compiled algebra against the formulas written out in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm

from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.kalman import condition, predict_covariance


def covariance(random, n):
    root = random.normal(size=(n, n + 2))
    return root @ root.T


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 7, 30, 90]), st.integers(0, 20), st.floats(0, 1))
def test_small_large_sparse_and_dense(seed, n, m, density):
    random = np.random.default_rng(seed)
    P, Q, R = covariance(random, n), covariance(random, n), covariance(random, m)
    F, H = (random.normal(size=(rows, n)) * (random.random((rows, n)) < density**3) for rows in (n, m))
    np.testing.assert_allclose(predict_covariance(P, F, Q), F @ P @ F.T + Q, atol=1e-12 * n**2)
    gain, cov, whitener = condition(np.asfortranarray(P), H, R)
    S = H @ P @ H.T + R
    np.testing.assert_allclose(gain, np.linalg.solve(S, H @ P).T, atol=1e-8)
    np.testing.assert_allclose(cov, P - gain @ H @ P, atol=1e-8)
    np.testing.assert_allclose(whitener @ np.linalg.cholesky(S), np.eye(m), atol=1e-9)


def test_what_is_dropped_from_a_long_tube_is_rounding_in_any_units():
    random, n = np.random.default_rng(0), 200
    units = 10.0 ** random.integers(-12, 12, n)
    F, P = expm(np.eye(n, k=-1) + np.eye(n, k=1) - 2 * np.eye(n)), covariance(random, n)
    found = predict_covariance(P * np.outer(units, units), F * np.outer(units, 1 / units))
    np.testing.assert_allclose(found / np.outer(units, units), F @ P @ F.T, atol=1e-11)


def test_a_very_precise_sensor_leaves_its_own_variance():
    cov = condition(np.array([[1e6, 1.0], [1.0, 1.0]]), np.eye(1, 2), np.array([[1e-14]])).cov
    assert cov[0, 0] == pytest.approx(1e-14, rel=1e-6, abs=0)


def test_a_stack_is_taken_one_by_one():
    random = np.random.default_rng(0)
    P, H = np.array([covariance(random, 3) for _ in range(4)]), random.normal(size=(2, 3))
    np.testing.assert_array_equal(condition(P, H, np.eye(2)).cov[3], condition(P[3], H, np.eye(2)).cov)


def test_bad_arguments_are_refused():
    with pytest.raises(EvaluationError, match="not positive definite"):
        condition(np.zeros((2, 2)), np.eye(2), np.zeros((2, 2)))
    with pytest.raises(ValueError, match="broadcast"):
        predict_covariance(np.eye(3), np.eye(2))
