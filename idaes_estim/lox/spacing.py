"""A network knows one sample time, so the rows that it runs on must keep to it."""

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.errors import LogError

# A step may be off a whole number of samples by this part of one, and the usual step by this share.
JITTER, _DRIFT = 0.25, 0.03


def check_step(dt: float, sample_time: float) -> None:
    if abs(dt / sample_time - max(round(dt / sample_time), 1)) > JITTER:
        raise LogError(
            f"dt: the network was trained for a sample time of {sample_time:g}, and cannot step by {dt:g}. "
            "Step by a whole number of samples, or train a network for that sample time."
        )


def check_spacing(steps: Vector, sample_time: float) -> None:
    """Refuse a log whose usual step, in samples, is not one."""
    if len(steps) < 3:
        return
    usual = float(np.quantile(steps, 0.5, method="lower"))
    single = steps[np.abs(steps - 1) < 2 * JITTER]
    # Jitter averages out, and a different sample time does not.
    allowed = _DRIFT + 3 * single.std() / len(single) ** 0.5 if len(single) else 0.0
    if len(single) < len(steps) / 3 or abs(single.mean() - 1) > allowed:
        raise LogError(
            f"the log's rows are {usual * sample_time:.4g} apart, but the network was trained for a sample "
            f"time of {sample_time:g}. Resample the log, or train a network for that sample time."
        )
