import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from idaes_estim.uncertainty.truncated_normal import truncated_moments


def by_quadrature(start, width):
    """Mean and variance of N(-start, 1) on [0, width]."""
    end = min(width, 60 / start if start > 4 else 12 - start)

    def integral(f):
        return integrate.quad(
            lambda t: f(t) * math.exp(-t * (start + t / 2)), 0, end, epsabs=0, epsrel=1e-12
        )[0]

    mass = integral(lambda t: 1)
    mean = integral(lambda t: t) / mass
    return mean, integral(lambda t: (t - mean) ** 2) / mass


@pytest.mark.parametrize("start", [-9, -2, -0.3, 0, 1, 3.99, 4.01, 12, 37, 50, 1e3, 1e8])
def test_matches_quadrature_in_tails_and_narrow_intervals(start):
    for width in [1e-12, 1e-6, 1e-3, 0.03, 0.26, 0.99, 1.01, 5, 80, math.inf]:
        mean, variance = by_quadrature(start, width)
        assert truncated_moments(-start, 1, 0, width) == pytest.approx((mean, variance), rel=1e-9, abs=0)
        assert truncated_moments(start, 1, -width, 0) == pytest.approx((-mean, variance), rel=1e-9, abs=0)


def test_matches_scipy_with_location_and_scale():
    expected = stats.truncnorm.stats(-0.5, 2, loc=300, scale=4)
    np.testing.assert_allclose(truncated_moments(300, 4, 298, 308), expected, rtol=1e-12)


def test_limits():
    assert truncated_moments(1, 2, -math.inf, math.inf) == (1, 4)
    assert truncated_moments(1, 2, -1e300, 1e300) == (1, 4)
    assert truncated_moments(-1, 0, 0, 1) == (0, 0)
    assert truncated_moments(5, 1, 2, 2) == (2, 0)
    assert truncated_moments(-1, 1e-320, 0, 1) == (0, 0)


@given(st.floats(-1e9, 1e9), st.floats(1e-9, 1e9), st.floats(-1e3, 1e3), st.floats(0, 1e12))
def test_mean_is_inside_and_variance_shrinks(mean, std, lo, width):
    new_mean, variance = truncated_moments(mean, std, lo, lo + width)
    assert lo <= new_mean <= lo + width
    assert 0 <= variance <= std**2 * (1 + 1e-12)
