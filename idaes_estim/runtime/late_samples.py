"""The recent rows, kept so that a late sample can be put in its place and the rest done again."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from math import nan, ulp
from typing import Any, NamedTuple

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.logs.schema import Late
from idaes_estim.runtime.state import State

# The time, the step that led to it (zero for the row that only corrects the prior), the input given for
# that step, and the readings. A plain tuple, because one is made for every step.
Row = tuple[float, float, Sequence[float], Sequence[float]]

_COVARIANCE_BYTES = 32 * 2**20
_SHORTEST_STRETCH = 10
_MOST_STRETCHES, _KEPT_SHORT = 64, 16


class BatchRows(Sequence[Row]):
    """Rows that are made from arrays only when they are read. Most of a long log's never are."""

    def __init__(self, times: Vector, steps: Vector, inputs: Matrix, samples: Matrix) -> None:
        self._columns = [part.copy() for part in (times, steps, inputs, samples)]

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    @cached_property
    def _rows(self) -> list[Row]:
        return list(zip(*(part.tolist() for part in self._columns), strict=True))


class Stretch(NamedTuple):
    start: State
    rows: Sequence[Row]


class History:
    """At least the last `length` rows, with a belief only every so often, since those can be large."""

    def __init__(self, length: int, n_states: int, sample_time: float) -> None:
        self.length, self._sample_time = length, sample_time
        spacing = max(_SHORTEST_STRETCH, length // 1000, 8 * n_states**2 * length // _COVARIANCE_BYTES)
        self.spacing = max(min(spacing, length), 1)
        self.stretches: list[Stretch] = []
        self._closed = 0  # The number of rows in all stretches but the last.

    def replace(self, stretches: Sequence[Stretch]) -> None:
        self.stretches = list(stretches)
        self._closed = sum(len(stretch.rows) for stretch in stretches[:-1])

    def open(self, start: State) -> list[Row]:
        """Begin a stretch, and return the list to which its rows are to be added."""
        rows: list[Row] = []
        self.add(Stretch(start, rows))
        return rows

    def add(self, stretch: Stretch) -> None:
        stretches = self.stretches
        if stretches:
            self._closed += len(stretches[-1].rows)
        while stretches and self._closed - len(stretches[0].rows) >= self.length:
            self._closed -= len(stretches.pop(0).rows)
        if len(stretches) >= _MOST_STRETCHES:
            stretches[:-_KEPT_SHORT] = self._joined(stretches[:-_KEPT_SHORT])
        stretches.append(stretch)

    def _joined(self, old: list[Stretch]) -> list[Stretch]:
        """In fewer stretches, so that the beliefs kept do not grow with the rows."""
        joined = old[:1]
        for stretch in old[1:]:
            if len(joined[-1].rows) + len(stretch.rows) <= self.length // 16:
                joined[-1] = Stretch(joined[-1].start, [*joined[-1].rows, *stretch.rows])
            else:
                joined.append(stretch)
        return joined

    def slack(self, time: float) -> float:
        """Times this close are the same, since steps that are added up gather rounding."""
        return max(1e-6 * self._sample_time, 4 * ulp(time))

    def reaches(self, time: float) -> bool:
        start = self.stretches[0].start
        # A start that has seen no reading, such as the prior, can still take one of its own time.
        at_prior = all(sensor[0] != sensor[0] for sensor in start.sensors)
        return time - start.time > (-self.slack(time) if at_prior else self.slack(time))

    def latest(self, count: int) -> list[Row]:
        """The last rows, up to so many."""
        rows: list[Row] = []
        for stretch in reversed(self.stretches):
            rows[:0] = stretch.rows[len(rows) - count :]
            if len(rows) >= count:
                break
        return rows

    def reading(self, sensor: int, time: float) -> float:
        """NaN if there is none at that time."""
        rows = self.stretches[self._stretch_at(time)].rows
        k = self._row_at(rows, time)
        return rows[k][3][sensor] if k < len(rows) and rows[k][0] - time <= self.slack(time) else nan

    def rewind(self, samples: Sequence[Late], n_sensors: int) -> tuple[State, list[Row]]:
        """Take off the rows from before the earliest sample on, and return them with the samples in place."""
        first = self._stretch_at(min(sample.time for sample in samples))
        start = self.stretches[first].start
        rows = [row for stretch in self.stretches[first:] for row in stretch.rows]
        for sensor, time, value in samples:
            k = self._row_at(rows, time)
            if k == len(rows) or rows[k][0] - time > self.slack(time):
                dt = time - (rows[k - 1][0] if k else start.time)
                if dt <= self.slack(time):
                    rows.insert(k, (start.time, 0.0, start.applied, [nan] * n_sensors))
                else:
                    end, _, u, readings = rows[k]
                    rows[k : k + 1] = [(time, dt, u, [nan] * n_sensors), (end, end - time, u, readings)]
            at, dt, u, readings = rows[k]
            rows[k] = at, dt, u, [*readings[:sensor], value, *readings[sensor + 1 :]]
        self.replace(self.stretches[:first])
        return start, rows

    def until(self, time: float) -> list[Stretch]:
        """The stretches that lead to that time."""
        earlier = [stretch for stretch in self.stretches if stretch.rows and stretch.rows[0][0] <= time]
        if earlier:
            earlier[-1] = Stretch(earlier[-1].start, [row for row in earlier[-1].rows if row[0] <= time])
        return earlier

    def thinned(self) -> list[Stretch]:
        """The same rows in few stretches, which double in length towards the past."""
        merged, end, count = [], len(self.stretches), 1
        while end:
            group = self.stretches[max(end - count, 0) : end]
            merged.append(Stretch(group[0].start, [row for stretch in group for row in stretch.rows]))
            end, count = end - len(group), 2 * count
        return merged[::-1]

    def _stretch_at(self, time: float) -> int:
        return max(bisect_left(self.stretches, time - self.slack(time), key=lambda s: s.start.time) - 1, 0)

    def _row_at(self, rows: Sequence[Row], time: float) -> int:
        return bisect_left(rows, time - self.slack(time), key=lambda row: row[0])
