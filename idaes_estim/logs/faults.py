"""The noise and the faults that one signal shows without a model. A fault's test takes finite samples."""

import numpy as np
from scipy.ndimage import convolve1d, median_filter

from idaes_estim.arrays import Indices, Mask, Vector

_SHORTEST_FREEZE = 8
_BEFORE_FREEZE = 12
_NEIGHBOURS, _OUTLIER = 7, 6.0


def runs(values: np.ndarray) -> tuple[Indices, Indices]:
    """Where each run of equal values starts, and one past its end."""
    edges = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    return edges[:-1], edges[1:]


def _rows_of(chosen: Mask, starts: Indices, ends: Indices) -> Mask:
    return np.repeat(chosen, ends - starts)


def _changes(values: Vector) -> Vector:
    """The changes between readings other than zero."""
    changes = np.diff(values[values != 0])
    return changes[changes != 0]


def outages(values: Vector) -> Mask:
    """Runs of zeros that begin or end with a jump, which a signal that sinks to zero does not make."""
    changes, (starts, ends) = np.abs(_changes(values)), runs(values)
    if len(changes) < 5:
        return np.zeros(len(values), dtype=bool)
    padded = np.abs(np.concatenate([[0.0], values, [0.0]]))
    jump = np.maximum(padded[starts], padded[ends + 1])
    return _rows_of((values[starts] == 0) & (jump > 8 * np.median(changes)), starts, ends)


def _finest_step(values: Vector) -> float:
    """Interpolation puts small steps between a coarse sensor's levels, but it still rests only on those."""
    finest = float(np.abs(_changes(values)).min(initial=np.inf))
    starts, ends = runs(values)
    lengths, levels = ends - starts, values[starts]
    rests, counts = np.unique(levels[(lengths > 1) & (lengths < _SHORTEST_FREEZE)], return_counts=True)
    rests = rests[(counts >= 3) & (rests != 0)]
    if np.isin(values, rests).mean() < 0.3:
        return finest
    return max(finest, float(np.diff(rests).min(initial=np.inf)))


def constant(values: Vector) -> bool:
    """Whether a signal never moves. It may be a dead channel, or a set point."""
    return len(values) >= _SHORTEST_FREEZE and bool((values == values[0]).all())


def frozen(values: Vector) -> Mask:
    """Repeats that are too many for chance, of a signal that was noisy just before."""
    starts, ends = runs(values)
    lengths, levels = ends - starts, values[starts]
    chosen = np.zeros(len(starts), dtype=bool)
    candidates = np.flatnonzero((lengths >= _SHORTEST_FREEZE) & (levels != 0))
    finest = _finest_step(values)
    for k in candidates[starts[candidates] > _BEFORE_FREEZE]:
        before = np.diff(values[starts[k] - _BEFORE_FREEZE : starts[k] + 1])
        turns = (before[1:] * before[:-1] < 0) & (np.abs(before[1:]) > 2.5 * finest)
        chance = max((before == 0).mean(), (lengths > 1).mean())
        chosen[k] = turns.sum() >= 3 and len(values) * chance ** (lengths[k] - 1) < 1e-3
    found = _rows_of(chosen, starts, ends)
    found[starts] = False
    return found


def clipped(values: Vector) -> Mask:
    """A noisy signal's highest value, if readings pile up there or it is a converter's full scale."""
    changes, top = _changes(values), values.max()
    levels, counts = np.unique(values, return_counts=True)
    is_coarse = len(levels) < 50 or top - levels[0] < 20 * _finest_step(values[values < top])
    if is_coarse or top <= 0 or (changes[1:] * changes[:-1] < 0).mean() < 0.2:
        return np.zeros(len(values), dtype=bool)
    half_decade = 10.0 ** np.floor(np.log10(top)) / 2
    short = np.ceil(top / half_decade) * half_decade - top
    # The last count of 12 bits lies 1/4096 below a round figure. One reading must hit it to say anything.
    at_last_count = abs(4096 * short / (top + short) - 1) < 0.003
    full_scale = (
        (at_last_count or counts[-1] > 1) and short <= 3e-4 * top and 500 * short < top - np.median(values)
    )
    return (values == top) & (full_scale or counts[-1] >= 2 * counts[-4:-1].sum())


def spikes(values: Vector) -> Mask:
    """One or two readings far from their neighbours, by the standard of the signal's larger changes."""
    changes = np.abs(_changes(values))
    if len(changes) < 20:
        return np.zeros(len(values), dtype=bool)
    far = np.abs(values - median_filter(values, 5, mode="nearest")) > 8 * np.quantile(changes, 0.8)
    # Many together are the plant's own swings.
    return far & (convolve1d(far.astype(int), np.ones(11), mode="constant") <= 2)


def resolution(readings: Vector) -> float:
    """The step of a coarse sensor, and zero for any other."""
    readings = readings[np.isfinite(readings)]
    levels = np.unique(readings)
    if not 3 <= len(levels) < len(readings) / 3:
        return 0.0
    gaps = np.diff(levels)
    step = float(np.median(gaps))
    return step if np.mean(np.abs(gaps / step - 1) < 0.2) > 0.5 else 0.0


def noise_std(readings: Vector) -> float:
    """About the std of the noise, if the plant is smooth from one sample to the next."""
    seen = readings[np.isfinite(readings)]
    bends = np.diff(seen, 2)
    bends = bends[bends != 0]
    scatter = 1.4826 * np.median(np.abs(bends - np.median(bends))) / 6**0.5 if len(bends) else 0.0
    return max(float(scatter), resolution(readings) / 12**0.5)


def outliers(readings: Vector) -> Mask:
    """Readings far from the median of their neighbours, by the standard of the noise. A step is not one."""
    places = np.flatnonzero(np.isfinite(readings))
    found = np.zeros(len(readings), dtype=bool)
    if len(places) >= _NEIGHBOURS and (usual := noise_std(readings)):
        seen = readings[places]
        found[places] = np.abs(seen - median_filter(seen, _NEIGHBOURS, mode="mirror")) > _OUTLIER * usual
    return found
