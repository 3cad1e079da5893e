"""Noticing an input that does not follow its command."""

import numpy as np

from idaes_estim.arrays import Mask, Vector

# A valve stands still if it moves by less than this share of its distance from the command.
_STILL = 0.25
# It is named after this many such samples, once those distances add up to this share of its scale.
_SAMPLES, _MISSED = 3, 0.03


class ValveWatch:
    """Compares each command with the input that is reported at the next sample."""

    def __init__(self, scales: Vector) -> None:
        self._scales = scales
        self._count, self._missed = np.zeros((2, len(scales)))
        self._last: tuple[float, Vector, Vector] | None = None

    def commanded(self, time: float, before: Vector, command: Vector) -> None:
        self._last = time, before, command

    def lagging(self, time: float, u: Vector) -> Mask | None:
        """The inputs that have stood still away from their commands, if there are any."""
        if self._last is None or time <= self._last[0]:
            return None
        gap = self._last[2] - u
        if not np.count_nonzero(gap):
            self._count[:] = self._missed[:] = 0.0
            return None
        still = np.abs(u - self._last[1]) < _STILL * np.abs(gap)
        self._count = np.where(still, self._count + 1, 0)
        self._missed = np.where(still, self._missed + np.abs(gap), 0.0)
        lagging = (self._count >= _SAMPLES) & (self._missed > _MISSED * self._scales)
        return lagging if lagging.any() else None
