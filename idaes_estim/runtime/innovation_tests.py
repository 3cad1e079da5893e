"""Running tests of each sensor's innovations for lasting bias and for excess."""

from collections.abc import Sequence
from math import copysign, sqrt

from idaes_estim.runtime.screening import SensorState

# Exponentially weighted means of the normalised innovation on three time scales, and of its square on two.
# A plain tuple, because one is made for every reading.
Statistics = tuple[float, float, float, float, float]
NEUTRAL: Statistics = (0.0, 0.0, 0.0, 1.0, 1.0)

_FAST, _MEDIUM, _SLOW = 1 / 4, 1 / 20, 1 / 200
# With the right model, each limit is passed about once in ten million samples.
_FAST_LIMIT, _MEDIUM_LIMIT, _SLOW_LIMIT = (
    stds * sqrt(rate / (2 - rate)) for stds, rate in ((5.5, _FAST), (5.3, _MEDIUM), (5.0, _SLOW))
)
# A burst must be twice the stated size, and a lasting excess 1.4 times.
_BURST_LIMIT, _EXCESS_LIMIT = 4.0, 2.0
_LARGEST = 4.0  # So that no single reading raises an alarm.


# These two are compiled too, in `batch.py`.
def statistics_after(old: Statistics, innovation: float, std: float, step: float, noise: float) -> Statistics:
    """`step` is the smallest change that the sensor has shown."""
    if step > noise:
        # A coarse sensor is off by up to half a step for as long as the plant rests.
        innovation = copysign(max(abs(innovation) - min(step / 2, 2 * noise), 0.0), innovation)
    z = innovation / std
    if abs(z) > _LARGEST:
        z = _LARGEST if z > 0 else -_LARGEST
    fast, medium, slow, square, slow_square = old
    return (
        fast + _FAST * (z - fast),
        medium + _MEDIUM * (z - medium),
        slow + _SLOW * (z - slow),
        square + _MEDIUM * (z * z - square),
        slow_square + _SLOW * (z * z - slow_square),
    )


def is_alarming(statistics: Statistics) -> bool:
    fast, medium, slow, square, slow_square = statistics
    return (
        abs(fast) > _FAST_LIMIT
        or abs(medium) > _MEDIUM_LIMIT
        or abs(slow) > _SLOW_LIMIT
        or square > _BURST_LIMIT
        or slow_square > _EXCESS_LIMIT
    )


class InnovationTests:
    def __init__(self, noise: Sequence[float], tail_ratios: Sequence[float]) -> None:
        self.scales = list(zip(noise, tail_ratios, strict=True))

    def __call__(
        self,
        statistics: list[Statistics],
        sensors: list[SensorState],
        innovations: list[float],
        stds: list[float],
    ) -> tuple[list[Statistics], dict[int, Statistics]]:
        """The new statistics, and those that raised an alarm, which then start again. NaN is left out."""
        updated, alarms = [], {}
        for old, state, innovation, std, (noise, tail) in zip(  # noqa: B905
            statistics, sensors, innovations, stds, self.scales
        ):
            if innovation != innovation:
                updated.append(old)
                continue
            new = statistics_after(old, innovation, std * tail, state[2], noise)
            if is_alarming(new):
                alarms[len(updated)], new = new, NEUTRAL
            updated.append(new)
        return updated, alarms


def size_in(alarm: Statistics) -> float:
    """The innovations' root mean square, in standard deviations."""
    return sqrt(max(alarm[3:]))


def bias_in(alarm: Statistics) -> float:
    """The bias that raised the alarm, in standard deviations; zero if it was the excess alone."""
    limits = _FAST_LIMIT, _MEDIUM_LIMIT, _SLOW_LIMIT
    return max(
        (abs(mean) for mean, limit in zip(alarm, limits, strict=False) if abs(mean) > limit), default=0.0
    )
