import copy
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from idaes_estim.distributions import Gaussian, GaussianMixture
from idaes_estim.errors import DistributionError

COV = [[4, -1], [-1, 1]]
JOINT = GaussianMixture([0.25, 0.75], [[4, 0], [0, 4]], covs=[COV, np.eye(2)])
EXAMPLES = [Gaussian(0.5, 2), Gaussian([1, 2], cov=COV), GaussianMixture([0.5, 0.5], [0, 1], [1, 0]), JOINT]


def test_overall_moments_by_hand():
    np.testing.assert_allclose(JOINT.mean, [1, 3])
    np.testing.assert_allclose(JOINT.cov, [[4.75, -3.25], [-3.25, 4]])


def test_a_single_mean_or_std_applies_to_every_variable():
    assert Gaussian(std=[1, 2]) == Gaussian([0, 0], cov=[[1, 0], [0, 4]])
    assert Gaussian([1, 2], 3).covs.tolist() == [[[9, 0], [0, 9]]]
    assert Gaussian(cov=COV).means.tolist() == [[0, 0]]


@pytest.mark.parametrize("original", EXAMPLES)
def test_copies_are_equal_and_read_only(original):
    for twin in (
        original,
        pickle.loads(pickle.dumps(original)),
        copy.deepcopy(original),
        eval(repr(original)),
    ):
        assert twin == original and hash(twin) == hash(original) and twin != Gaussian(std=7)
        with pytest.raises(ValueError, match="read-only"):
            twin.covs[0] = 1
        with pytest.raises(AttributeError, match="cannot be changed"):
            twin.mean = 1


@pytest.mark.parametrize("distribution", EXAMPLES)
def test_samples_have_the_overall_moments(distribution):
    draws = distribution.sample(np.random.default_rng(0), 200_000)
    np.testing.assert_allclose(draws.mean(axis=0), distribution.mean, atol=0.02)
    np.testing.assert_allclose(np.atleast_2d(np.cov(draws.T)), distribution.cov, atol=0.06)


def test_samples_of_a_singular_badly_scaled_covariance():
    direction = np.array([1e-9, 1e9, 0])
    draws = Gaussian([0, 0, 5], cov=np.outer(direction, direction)).sample(np.random.default_rng(0), 5000)
    np.testing.assert_allclose(draws[:, 0] * 1e18, draws[:, 1], rtol=1e-9)
    assert draws[:, 0].std() == pytest.approx(1e-9, rel=0.05)
    assert (draws[:, 2] == 5).all()


def test_logpdf_matches_scipy():
    points = np.random.default_rng(0).normal(size=(6, 2))
    first, second = stats.multivariate_normal([4, 0], COV), stats.multivariate_normal([0, 4])
    np.testing.assert_allclose(
        JOINT.logpdf(points), np.log(first.pdf(points) / 4 + second.pdf(points) * 0.75)
    )
    np.testing.assert_allclose(Gaussian(1, 2).logpdf([0, 1e4]), stats.norm(1, 2).logpdf([0, 1e4]))
    assert Gaussian(1, 2).logpdf(3) == pytest.approx(stats.norm(1, 2).logpdf(3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gaussian(1), "exactly one"),
        (lambda: Gaussian(0, 1, cov=1), "exactly one"),
        (lambda: Gaussian(0, -1), "`std` must be between"),
        (lambda: Gaussian(0, math.nan), "`std` must hold finite"),
        (lambda: Gaussian("warm", 1), "`mean` must hold plain numbers"),
        (lambda: Gaussian([0, 0, 0], [1, 1]), "does not go with"),
        (lambda: Gaussian(cov=[1, 1]), "does not go with"),
        (lambda: Gaussian(cov=[[1e-20, 1e-21], [0, 1e-20]]), "not symmetric"),
        (lambda: Gaussian(cov=[[1e12, 0], [0, -1e-12]]), "not positive"),
        (lambda: Gaussian(cov=[[0, 1e-12], [1e-12, 1]]), "not positive"),
        (lambda: Gaussian(0, 0).logpdf(0), "no density"),
        (lambda: JOINT.logpdf([1, 2, 3]), "needs 2 values"),
        (lambda: GaussianMixture([0.5, 0.4], [0, 0], [1, 1]), "sum to 1, not 0.9"),
        (lambda: GaussianMixture([1.5, -0.5], [0, 0], [1, 1]), "zero or more"),
        (lambda: GaussianMixture([0.5, 0.5], [0], [1, 1]), "one mean for each"),
        (lambda: GaussianMixture([0.5, 0.5], [0, 0], [1, 1, 1]), "`stds` has shape"),
        (lambda: GaussianMixture([0.5, 0.5], [0, 0], covs=[1, -1]), r"`covs\[1\]` is not positive"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(DistributionError, match=message):
        make()


@given(st.lists(st.integers(-30, 30), min_size=3, max_size=3))
def test_covariance_is_judged_whatever_the_units(exponents):
    units = 10.0 ** np.array(exponents)
    scale = np.outer(units, units)
    np.testing.assert_allclose(Gaussian(cov=scale * (1.5 * np.eye(3) - 0.5)).std, units)
    with pytest.raises(DistributionError, match="not positive"):
        Gaussian(cov=scale * (1.51 * np.eye(3) - 0.51))
