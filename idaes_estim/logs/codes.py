"""Numbers that instruments and historians write in the place of a reading."""

import numpy as np

from idaes_estim.arrays import Mask, Matrix

# Beyond this lie the largest single-precision number and the round figures written for an overflow.
OVERFLOW = 1e30

_NINES = [float("9" * whole + "." + "9" * part) for whole in range(3, 11) for part in range(5)]
_INTEGER_LIMITS = [2.0**15 - 1, 2.0**15, 2.0**16 - 1, 2.0**31 - 1, 2.0**31, 2.0**32 - 1]
_SINGLE = [single for code in _NINES if not (single := float(np.float32(code))).is_integer()]
# -999.25 is the null of well logs.
ERROR_CODES = frozenset(
    [sign * code for code in (*_NINES, *_SINGLE, *_INTEGER_LIMITS) for sign in (1, -1)] + [-999.25]
)


def are_codes(values: Matrix) -> Mask:
    """Those that could be codes. Whether one is a true reading depends on what is usual for its tag."""
    return np.isin(values, list(ERROR_CODES)) | (np.abs(values) >= OVERFLOW)
