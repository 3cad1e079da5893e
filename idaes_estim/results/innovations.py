"""Statistics of one sensor's innovations, each divided by its standard deviation."""

import numpy as np
from scipy import stats

from idaes_estim.arrays import Vector

FEWEST_SAMPLES, LAGS = 20, 20
# In robust standard deviations.
_OUTLIER = 4.5


def autocorrelation(z: Vector) -> Vector:
    """At lags from one up, counted in the sensor's own samples."""
    centred = z - z.mean()
    lags = range(1, min(LAGS, len(z) // 4) + 1)
    return np.array([centred[k:] @ centred[:-k] for k in lags]) / max(centred @ centred, 1e-300)


def without_outliers(z: Vector) -> Vector:
    """A few wild values would hide all else."""
    if not len(z):
        return z
    scale = max(float(stats.median_abs_deviation(z, scale="normal")), 1.0)
    return z[np.abs(z - np.median(z)) < _OUTLIER * scale]
