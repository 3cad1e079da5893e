"""Numbers that instruments and historians write in the place of a reading."""

from math import inf, nan

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector

# Beyond this lie the largest single-precision number and the round figures written for an overflow.
OVERFLOW = 1e30

_NINES = [float("9" * whole + "." + "9" * part) for whole in range(3, 11) for part in range(5)]
_INTEGER_LIMITS = [2.0**15 - 1, 2.0**15, 2.0**16 - 1, 2.0**31 - 1, 2.0**31, 2.0**32 - 1]
_SINGLE = [single for code in _NINES if not (single := float(np.float32(code))).is_integer()]
# -999.25 is the null of well logs.
ERROR_CODES = frozenset(
    [sign * code for code in (*_NINES, *_SINGLE, *_INTEGER_LIMITS) for sign in (1, -1)] + [-999.25]
)
_CODES, _LEAST = np.array(sorted(ERROR_CODES)), min(map(abs, ERROR_CODES))
# A tag that is known to read this near a code may truly read the code.
_NEAR = 0.02


def is_code(value: float, low: float = nan, high: float = nan) -> bool:
    """The one rule: a number that could be a code is one, unless its tag plausibly reads about that much.

    `low` and `high` span the plausible readings, as far as the caller knows them: a prediction, the last
    value or the range in training. Without them, this says whether `value` could be a code. Infinity is one.
    """
    if value not in ERROR_CODES and not abs(value) >= OVERFLOW:
        return False
    return not low - _NEAR * abs(value) <= value <= high + _NEAR * abs(value) or abs(value) == inf


def are_codes(values: Matrix, low: Matrix | float = nan, high: Matrix | float = nan) -> Mask:
    """`is_code` for an array, against which `low` and `high` are broadcast."""
    found = np.abs(values) >= _LEAST
    found[found] = np.isin(values[found], _CODES) | (np.abs(values[found]) >= OVERFLOW)
    if found.any():
        suspects = (np.broadcast_to(part, values.shape)[found].tolist() for part in (values, low, high))
        found[found] = list(map(is_code, *suspects))
    return found


def error_codes(signal: Vector) -> Mask:
    """The codes in one tag's record, judged by the nearest of its other readings."""
    found = are_codes(signal)
    readings = signal[~found & ~np.isnan(signal)]
    for code in np.unique(signal[found & (np.abs(signal) < OVERFLOW)]) if len(readings) else ():
        nearest = readings[np.abs(readings - code).argmin()]
        found[signal == code] = is_code(code, nearest, nearest)
    return found
