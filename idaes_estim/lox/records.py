"""Runs of a plant with its true states, end to end in arrays, as training reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector


@dataclass(frozen=True)
class Records:
    """Row k holds the input held up to sample k, the sensors (NaN if not sampled) and the true tags."""

    u: Matrix
    y: Matrix
    x: Matrix
    lengths: Indices

    @classmethod
    def of(cls, runs: Sequence[tuple[Matrix, Matrix, Matrix]]) -> "Records":
        u, y, x = (np.vstack(part) for part in zip(*runs, strict=True))
        return cls(u, y, x, np.array([len(run[0]) for run in runs]))

    def __len__(self) -> int:
        return len(self.x)

    @cached_property
    def age(self) -> Indices:
        """How many rows of its run come before each row."""
        return np.arange(len(self)) - np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)

    @cached_property
    def left(self) -> Indices:
        """How many rows of its run come after each row."""
        return np.repeat(self.lengths, self.lengths) - self.age - 1

    def runs(self) -> list[tuple[Matrix, Matrix, Matrix]]:
        cuts = np.cumsum(self.lengths)[:-1]
        return list(zip(*(np.split(part, cuts) for part in (self.u, self.y, self.x)), strict=True))

    def split(self) -> tuple["Records", "Records"]:
        """For training, and a fifth for validation: whole runs if there are many, else the end of each."""
        runs = self.runs()
        if len(runs) >= 10 and self.lengths.max() < 0.2 * len(self):
            return self.of([run for i, run in enumerate(runs) if i % 5 != 2]), self.of(runs[2::5])
        cuts = 4 * self.lengths // 5
        return (
            self.of([(u[:k], y[:k], x[:k]) for (u, y, x), k in zip(runs, cuts, strict=True)]),
            self.of([(u[k:], y[k:], x[k:]) for (u, y, x), k in zip(runs, cuts, strict=True)]),
        )

    def time_scale(self) -> float:
        """The samples in which the slower tags lose most of their correlation with the past."""
        variance = self.x.var(axis=0)
        x, variance = self.x[:, variance > 0], variance[variance > 0]
        longest = max(int(np.median(np.repeat(self.lengths, self.lengths))) // 4, 2)
        lags = np.unique(np.geomspace(1, min(longest, 2000), 40).astype(int))
        change = []
        for lag in lags:
            rows = np.flatnonzero(self.left >= lag)[:: max(1, len(self) // 20_000)]
            change.append(np.mean((x[rows + lag] - x[rows]) ** 2, axis=0) / (2 * variance))
        # A tag that differs between runs but hardly moves within one, such as a parameter, sets no scale.
        reached = np.array(change) > 0.5
        times = lags[reached.argmax(axis=0)][reached.any(axis=0)]
        return max(float(np.quantile(times, 0.75)) if len(times) else longest / 2, 2.0)


@dataclass(frozen=True)
class Scaling:
    """A row of centres over a row of sizes, for the inputs, the sensors and the tags."""

    u: Matrix
    y: Matrix
    x: Matrix

    @classmethod
    def of(cls, records: Records, nominal: Vector) -> "Scaling":
        def standard(values: Matrix) -> Matrix:
            mean, std = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
            return np.array([mean, np.where(moves(values), std, 0.0)])

        reach = np.abs(records.u - nominal).max(axis=0, initial=0.0)
        return cls(np.array([nominal, reach]), standard(records.y), standard(records.x))

    def __call__(self, records: Records) -> Records:
        u, y, x = (
            (values - centre) / np.where(size > 0, size, np.inf)
            for values, (centre, size) in ((records.u, self.u), (records.y, self.y), (records.x, self.x))
        )
        return replace(records, u=u, y=y, x=x)


def moves(values: Matrix) -> np.ndarray:
    """Which columns change by more than rounding and the integrator's error."""
    return np.nanstd(values, axis=0) > 1e-8 * np.nanmax(np.abs(values), axis=0, initial=0.0)
