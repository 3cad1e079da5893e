"""What a sensor's readings say of it without any model. Tuning starts from this."""

import numpy as np
from scipy.ndimage import median_filter
from scipy.stats import median_abs_deviation

from idaes_estim.arrays import Mask, Vector

_WINDOW, _SPIKE = 7, 6.0


def resolution(readings: Vector) -> float:
    """The step of a coarse sensor, and zero for any other."""
    readings = readings[np.isfinite(readings)]
    levels = np.unique(readings)
    if not 3 <= len(levels) < len(readings) / 3:
        return 0.0
    gaps = np.diff(levels)
    step = float(np.median(gaps))
    return step if np.mean(np.abs(gaps / step - 1) < 0.2) > 0.5 else 0.0


def roughness(readings: Vector) -> float:
    """About the std of the noise, if the plant is smooth from one sample to the next."""
    seen = readings[np.isfinite(readings)]
    bends = np.diff(seen, 2)
    bends = bends[bends != 0]
    scatter = median_abs_deviation(bends, scale="normal") / 6**0.5 if len(bends) else 0.0
    return max(float(scatter), resolution(readings) / 12**0.5)


def spikes(readings: Vector) -> Mask:
    """Readings far from the median of their neighbours. A step is not one."""
    places = np.flatnonzero(np.isfinite(readings))
    found = np.zeros(len(readings), dtype=bool)
    if len(places) >= _WINDOW and (usual := roughness(readings)):
        seen = readings[places]
        found[places] = np.abs(seen - median_filter(seen, _WINDOW, mode="mirror")) > _SPIKE * usual
    return found
