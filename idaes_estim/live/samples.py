"""From a server's readings to samples: which are new, which are late, and which sensors have gone silent."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import inf, isnan, nan
from typing import NamedTuple

from idaes_estim.live.link import Reading, Snapshot
from idaes_estim.logs.codes import OVERFLOW

GOOD, LATE, WAITING, STALE = "good", "late", "no new sample", "stale"
NO_CONNECTION, CLOCK_STEP = "no connection", "time unclear after a clock step"
TOO_OLD = "time stamp too old to use"
NORMAL = frozenset([GOOD, LATE, WAITING])
# A sensor is stale once it has been silent for this many times its longest recent interval.
_OVERDUE, _RECENT = 3, 6


class Sample(NamedTuple):
    """`value` is NaN where nothing new was read. `age` is in the flowsheet's time unit.

    `stamp` is the source time of the sensor's newest value so far, which must not be used twice.
    """

    value: float = nan
    age: float = 0.0
    stamp: float | None = None
    state: str = GOOD


def set_aside(status: str) -> set[str]:
    """The tags whose values the estimator did not believe."""
    return {note.rpartition(": ")[0] for note in status.split("; ") if note.endswith("set aside")}


def _is_repeat(reading: Reading, seen: Reading, is_reconnected: bool) -> bool:
    if reading.stamp is None:
        return False
    if reading.stamp == seen.stamp:
        return reading.value == seen.value or isnan(seen.value)
    # A server that restarts stamps its old values anew, which would make yesterday's lab result today's.
    return is_reconnected and reading.value == seen.value


class Sampler:
    def __init__(
        self, sensors: Sequence[str], inputs: Sequence[str], period: float, sample_time: float
    ) -> None:
        self._inputs, self._period, self._sample_time = inputs, period, sample_time
        self._newest = dict.fromkeys(sensors, Reading())
        self._arrivals: dict[str, deque[int]] = {tag: deque(maxlen=_RECENT) for tag in sensors}
        self._informed = dict.fromkeys(sensors, -inf)

    def take(
        self, number: int, snapshot: Snapshot | None, clock_stepped: bool, reach: float
    ) -> dict[str, Sample]:
        """The samples of cycle `number`. One from over `reach` periods ago is of no use to the estimator."""
        if snapshot is None:
            lost = {tag: Sample(stamp=seen.stamp, state=NO_CONNECTION) for tag, seen in self._newest.items()}
            return lost | dict.fromkeys(self._inputs, Sample(state=NO_CONNECTION))
        samples = {}
        for tag, seen in self._newest.items():
            value, stamp, fault = reading = snapshot.readings[tag]
            if fault:
                samples[tag] = Sample(stamp=seen.stamp, state=fault)
            elif _is_repeat(reading, seen, snapshot.is_first):
                self._newest[tag] = reading
                samples[tag] = Sample(stamp=stamp, state=STALE if self._is_overdue(tag, number) else WAITING)
            else:
                self._newest[tag] = reading
                periods = 0.0 if stamp is None else (snapshot.now - stamp) / self._period
                if periods <= 1:
                    samples[tag] = Sample(value, 0.0, stamp)
                elif clock_stepped:
                    samples[tag] = Sample(stamp=stamp, state=CLOCK_STEP)
                elif round(periods) > reach:
                    # What a node holds when the service starts, such as the last lab result, is no fault.
                    samples[tag] = Sample(stamp=stamp, state=WAITING if seen.stamp is None else TOO_OLD)
                else:
                    samples[tag] = Sample(value, round(periods) * self._sample_time, stamp, LATE)
        # An input such as a set point keeps its time stamp for as long as it is not changed.
        for tag in self._inputs:
            value, stamp, fault = snapshot.readings[tag]
            if abs(value) >= OVERFLOW:  # An input this large could fail the estimator's step.
                value, fault = nan, "error code"
            samples[tag] = Sample(value, 0.0, stamp, fault or GOOD)
        return samples

    def note(self, number: int, samples: Mapping[str, Sample], status: str) -> None:
        """Learn from a cycle that is done, and from the estimator's `status` on it."""
        disbelieved = set_aside(status)
        for tag, arrivals in self._arrivals.items():
            sample = samples.get(tag, Sample())
            if not isnan(sample.value):
                arrivals.append(number)
                if tag not in disbelieved:
                    self._informed[tag] = max(self._informed[tag], number - sample.age / self._sample_time)

    def recall(self, number: int, samples: Mapping[str, Sample], status: str) -> None:
        """As `note`, for a cycle from before a restart."""
        self.note(number, samples, status)
        for tag in self._newest.keys() & samples.keys():
            value, _, stamp, _ = samples[tag]
            if not isnan(value) or stamp != self._newest[tag].stamp:
                self._newest[tag] = Reading(value, stamp)

    def ages(self, number: int) -> dict[str, float]:
        """The periods since each sensor's newest sample that the estimator believed was taken."""
        return {tag: number - last for tag, last in self._informed.items()}

    def _is_overdue(self, tag: str, number: int) -> bool:
        arrivals = self._arrivals[tag]
        if len(arrivals) < _RECENT // 2 + 1:
            return False
        return number - arrivals[-1] > _OVERDUE * max(
            later - earlier for earlier, later in pairwise(arrivals)
        )
