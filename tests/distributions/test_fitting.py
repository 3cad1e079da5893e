import numpy as np
import pytest

from idaes_estim.distributions import GaussianMixture
from idaes_estim.errors import DistributionError


def with_outliers(count=2000):
    rng = np.random.default_rng(0)
    return np.where(rng.random(count) < 0.1, rng.normal(5, 10, count), rng.normal(0, 1, count))


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_recovers_outliers_in_any_unit_and_ignores_nan(unit):
    fit = GaussianMixture.fit(np.append(with_outliers() * unit, np.nan), max_components=3)
    np.testing.assert_allclose(fit.weights, [0.9, 0.1], atol=0.02)
    np.testing.assert_allclose(np.sqrt(fit.covs.ravel()) / unit, [1, 10], rtol=0.15)


@pytest.mark.parametrize("step", [0.3, 1, 2])
def test_levels_of_a_quantised_sensor_are_not_modes(step):
    readings = 20 + step * np.round(np.random.default_rng(0).normal(size=2000) / step)
    fit = GaussianMixture.fit(readings)
    assert len(fit.weights) == 1
    assert fit.std[0] == pytest.approx(readings.std(), rel=1e-4)


def test_outliers_of_a_quantised_sensor_are_found():
    np.testing.assert_allclose(GaussianMixture.fit(with_outliers().round()).weights, [0.9, 0.1], atol=0.02)


def test_joint_fit_keeps_the_sample_moments():
    rng = np.random.default_rng(0)
    samples = (rng.normal(size=(600, 2)) + 6 * (rng.random((600, 1)) < 0.3)) * [1e-6, 1e6]
    fit = GaussianMixture.fit(samples, max_components=3)
    assert len(fit.weights) == 2
    np.testing.assert_allclose(fit.mean, samples.mean(axis=0))
    np.testing.assert_allclose(fit.cov, np.cov(samples.T, ddof=0), rtol=1e-4)


def test_a_constant_is_exactly_known():
    assert GaussianMixture.fit([0.1] * 100) == GaussianMixture([1], [0.1], [0])


@pytest.mark.parametrize(
    ("samples", "most", "message"),
    [
        ([], 2, "at least 2"),
        ([1, np.nan], 2, "at least 2"),
        ([1, 2, np.inf], 2, "infinite"),
        ([1, 2], 0, "max_"),
    ],
)
def test_bad_input(samples, most, message):
    with pytest.raises(DistributionError, match=message):
        GaussianMixture.fit(samples, max_components=most)
