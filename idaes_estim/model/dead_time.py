"""Dead time: what the plant feels of inputs that were given earlier.

It adds no states. A step is split where a delayed input changes, so it is exact for any length of delay.
"""

from dataclasses import dataclass
from math import ulp
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.records import stored_as

MOST_SAMPLES = 10_000  # The longest dead time.


@stored_as("input history")
class InputHistory(NamedTuple):
    """Row k is the input of the step that ends at `times[k]`. The first and last rows also hold beyond."""

    times: Vector
    values: Matrix

    @classmethod
    def at_rest(cls, time: float, u: Vector) -> "InputHistory":
        return cls(np.array([time]), np.array([u], dtype=float))

    def extended(self, time: float, u: Vector) -> "InputHistory":
        kept = slice(-1 if len(self.times) > 1 and (self.values[-2:] == u).all() else None)
        return InputHistory(np.append(self.times[kept], time), np.vstack([self.values[kept], u]))

    def starting_with(self, u: Vector) -> "InputHistory":
        return InputHistory(self.times, np.vstack([u, self.values[1:]]))


class Piece(NamedTuple):
    """A part of a step, within which no input switches."""

    end: float
    dt: float
    u: Vector


@dataclass(frozen=True)
class DeadTime:
    """The delay of each input and of each sensor, in the flowsheet's time unit."""

    inputs: Vector
    sensors: Vector
    ramped: Indices
    sample_time: float

    def slack(self, time: float) -> float:
        """Times this close are the same, since a delay of whole samples is one only up to rounding."""
        return max(1e-7 * self.sample_time, 8 * ulp(time))

    def felt(self, history: InputHistory, time: float) -> Vector:
        """The inputs that the plant has felt just before `time`."""
        given_at = time - self.inputs
        rows = np.minimum(history.times.searchsorted(given_at - self.slack(time)), len(history.times) - 1)
        u = history.values[rows, np.arange(len(rows))]
        for i in self.ramped.tolist():
            u[i] = np.interp(given_at[i], history.times, history.values[:, i])
        return u

    def pieces(self, history: InputHistory, start: float, end: float) -> list[Piece]:
        """The step from `start` to `end`, split wherever the plant feels a switch or the corner of a ramp."""
        switches = np.zeros(history.values.shape, dtype=bool)
        switches[:-1] = history.values[1:] != history.values[:-1]
        if len(self.ramped):
            switches[1:, self.ramped] |= switches[:-1, self.ramped]
        slack, felt_at = self.slack(end), (history.times[:, None] + self.inputs)[switches]
        pieces = []
        for time in [*np.sort(felt_at[(felt_at > start) & (felt_at < end - slack)]).tolist(), end]:
            if time - start > slack or time == end:
                pieces.append(Piece(time, time - start, self.felt(history, time)))
                start = time
        return pieces

    def needed_from(self, history: InputHistory, time: float) -> InputHistory:
        """Without the rows that the plant no longer feels at `time`."""
        oldest = time - self.inputs.max(initial=0.0) - self.slack(time)
        first = max(int(history.times.searchsorted(oldest)) - 1, 0)
        return InputHistory(history.times[first:], history.values[first:]) if first else history
