"""Scoring one run of an estimator against the truth, or against readings that it was not shown."""

import math
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.runtime.state import Track

# A run has diverged if, over its last quarter, a tag's error is this many of its own standard deviations.
DIVERGED = 10.0
TRACED_TAGS = 12

_Z_95 = 1.959964
# Errors and error bars below this share of a tag's size are the integrator's, and not the estimator's.
_RESOLUTION = 1e-6


@dataclass(frozen=True)
class Outcome:
    """Sums over the scored rows, with a row for each stretch of the run and a column for each tag."""

    counts: Matrix
    squares: Matrix
    resolution: Matrix  # What `squares` would be for errors too small to count.
    uncertain: Matrix  # The number of samples that count towards the next two.
    normalised: Matrix
    covered: Matrix
    rows: int
    failed: int
    diverged: bool
    outside: int = 0
    set_aside: int = 0
    remark: str = ""
    seconds: float = math.nan
    cost: float = math.nan
    broken: float = math.nan
    failed_moves: int = 0
    trace: tuple[Matrix, Matrix] | None = None  # The estimates and the truth of the first few tags.


@dataclass(frozen=True)
class Yardstick:
    """The same for all estimators. `bias` and `variance` are those of the reference's own noise.

    `limits` holds the bounds of any tag, scored or not.
    """

    tags: list[str]
    limits: dict[str, tuple[float, float]]
    skip: int
    stretches: int = 1
    bias: Vector | float = 0.0
    variance: Vector | float = 0.0

    def judge(self, track: Track, names: list[str], truth: Matrix, keep_trace: bool) -> Outcome:
        """`names` are the track's columns. A failed step is scored on the estimate that it reported."""
        places = [names.index(tag) for tag in self.tags]
        mean, std = track.mean[:, places], np.sqrt(track.std[:, places] ** 2 + self.variance)
        known, floor = ~np.isnan(truth), self._floor(truth)
        errors = np.where(known, np.abs(mean + self.bias - truth), 0.0)
        uncertain = known & (np.maximum(std, errors) > floor)
        scores = errors / np.maximum(std, floor) * uncertain
        tail = slice(-max(len(truth) // 4, 1), None)
        with np.errstate(over="ignore"):
            squares, normalised = errors**2, scores**2
        ratios = np.sqrt(normalised[tail].sum(axis=0) / np.maximum(known[tail].sum(axis=0), 1))
        stuck, lost = not track.ok[tail].any(), bool(ratios.max() > DIVERGED)
        remark = "" if track.ok.all() else track.status[int(track.ok.argmin())]
        if lost and not stuck:
            remark = f"{self.tags[ratios.argmax()]} ends {ratios.max():.0f} of its standard deviations off"
        lower, upper = np.array([self.limits.get(name, (-math.inf, math.inf)) for name in names]).T
        slack = 1e-9 * np.median(np.abs(track.mean) + track.std, axis=0)
        return Outcome(
            counts=self._sums(known),
            squares=self._sums(squares),
            resolution=self._sums(known * floor**2),
            uncertain=self._sums(uncertain),
            normalised=self._sums(normalised),
            covered=self._sums(uncertain & (scores <= _Z_95)),
            rows=len(truth),
            failed=int((~track.ok).sum()),
            diverged=stuck or lost,
            outside=int(((track.mean < lower - slack) | (track.mean > upper + slack)).any(axis=1).sum()),
            set_aside=sum(status.count("set aside") for status in track.status),
            remark=remark,
            trace=(mean[:, :TRACED_TAGS], truth[:, :TRACED_TAGS]) if keep_trace else None,
        )

    def lost(self, truth: Matrix, cause: str) -> Outcome:
        """A run that did not reach its end has an infinite error, and all its steps count as failed."""
        counts = self._sums(~np.isnan(truth))
        endless, none = np.where(counts > 0, math.inf, 0.0), 0 * counts
        return Outcome(
            counts, endless, none, counts, endless, none, len(truth), len(truth), True, remark=cause
        )

    def _floor(self, truth: Matrix) -> Vector:
        size = np.nanmax(np.abs(truth), axis=0)
        return _RESOLUTION * np.where(size > 0, size, _RESOLUTION)

    def _sums(self, values: np.ndarray) -> Matrix:
        parts = np.array_split(values[self.skip :], self.stretches)
        return np.array([part.sum(axis=0, dtype=float) for part in parts])
