"""Error bars and the trained range, measured by running the finished observer on the validation runs."""

from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.lox.maps import Weights
from idaes_estim.lox.training.episodes import Lesson, roll

# The warm-up ends once each tag's error is within this multiple of its last, or this share of its spread.
_NEARLY_SETTLED, _NEGLIGIBLE = 2.0, 0.02
# The share of each sample in a running mean.
RECENT = 0.05
_MOST_CELLS = 4_000_000


class Calibration(NamedTuple):
    """Scaled mean squares. Their columns are the tags' errors, and then the innovations."""

    ages: Vector  # Samples since a cold start.
    by_age: Matrix
    silences: Vector  # Samples since a sensor was last read.
    by_silence: Matrix  # What a silence adds: of each sensor alone, and then of all.
    correlation: Matrix  # Of the tags' errors, once settled.
    drift: Matrix  # The usual and the largest size of the running mean of each sensor's innovations.
    warm_up: Vector  # One number of samples.
    u_range: Matrix  # Rows of lowest and highest values.
    y_range: Matrix
    x_range: Matrix
    w_range: Matrix


class _Trial:
    """Streams from cold starts, with the `silent` sensors withheld from sample `cut` on."""

    def __init__(
        self,
        weights: Weights,
        lesson: Lesson,
        length: int,
        cut: int,
        silent: Mask,
        random: np.random.Generator,
    ) -> None:
        records = lesson.records
        count = int(np.clip(_MOST_CELLS / length / (records.x.shape[1] + len(weights.decay)), 32, 400))
        roomy = records.left >= min(length, 3 * records.lengths.max() // 4)
        starts, anywhere = np.flatnonzero(roomy & (records.age == 0)), np.flatnonzero(roomy)
        first = np.append(
            random.choice(starts, min(count // 2, 2 * len(starts))), random.choice(anywhere, count // 2)
        )
        steps = np.arange(length + 1)[:, None]
        rows = first + np.minimum(steps, records.left[first])
        y = lesson.noisy(rows, random)
        seen = ~np.isnan(y) & ~(silent & (steps[..., None] >= cut))
        w, x, forecasts = roll(weights, np.nan_to_num(y[0]), records.u[rows[1:]], y[1:], seen[1:])
        valid = (steps <= records.left[first])[1:]
        self.w = w[valid]
        self.errors = np.where(
            valid[..., None], np.dstack([x - records.x[rows[1:]], forecasts - y[1:]]), np.nan
        )

    def mean_squares(self, edges: Indices) -> Matrix:
        """Between each edge and the next, counting samples from 1. The whole spread where none is known."""
        squares = self.errors**2
        sums = np.add.reduceat(np.nansum(squares, axis=1), edges - 1)
        counts = np.add.reduceat((~np.isnan(squares)).sum(axis=1), edges - 1)
        return np.where(counts > 0, sums / np.maximum(counts, 1), 1.0)


def _edges(last: int) -> Indices:
    return np.unique(np.geomspace(1, last, 30).round().astype(int))


def _extent(values: Matrix) -> Matrix:
    return np.array([np.nanmin(values, axis=0), np.nanmax(values, axis=0)])


def _drift(trials: list[_Trial], tags: int, ages: Indices, by_age: Matrix) -> Matrix:
    """Innovations count for less during the warm-up, as they do at run time."""
    innovations = np.nan_to_num(np.hstack([trial.errors[..., tags:] for trial in trials]))
    variances = by_age[np.searchsorted(ages, np.arange(1, len(innovations) + 1), side="right") - 1, tags:]
    drift, means = np.zeros(innovations.shape[1:]), []
    for innovation, variance in zip(innovations, variances, strict=True):
        drift = drift + RECENT * (innovation * np.sqrt(by_age[-1, tags:] / variance) - drift)
        means.append(drift)
    # White innovations would give at least this, however short the validation runs.
    usual = np.sqrt(np.maximum(np.mean(np.square(means), axis=(0, 1)), RECENT / 2 * by_age[-1, tags:]))
    return np.array([usual, np.maximum(np.abs(means).max(axis=(0, 1)), 4 * usual)])


def calibrate(
    weights: Weights, training: Lesson, validation: Lesson, unknown: Vector, random: np.random.Generator
) -> Calibration:
    """`unknown` is the variance of each tag's recorded values themselves, which validation cannot see."""
    records, settling = validation.records, validation.settling
    tags, sensors = records.x.shape[1], records.y.shape[1]
    room = 3 * int(records.lengths.max()) // 4
    none, length = np.zeros(sensors, dtype=bool), min(4 * settling, room)

    plain = _Trial(weights, validation, length, 0, none, random)
    ages = _edges(min(2 * settling, 2 * length // 3))
    by_age = plain.mean_squares(ages)
    by_age[:, :tags] += unknown
    # An error bar does not grow as the observer settles, whatever chance does to one stretch.
    by_age = np.maximum.accumulate(by_age[::-1])[::-1]
    unsettled = by_age[:, :tags] > np.maximum(_NEARLY_SETTLED**2 * by_age[-1, :tags], _NEGLIGIBLE**2)
    warm_up = ages[unsettled.any(axis=1).sum()]

    cut = min(ages[-1], length // 2)
    silences = _edges(max(min(2 * settling, room - cut), 1))
    patterns = np.vstack([np.eye(sensors, dtype=bool), ~none])
    by_silence = []
    for silent in patterns[: sensors + (sensors > 1)]:
        trial = _Trial(weights, validation, cut + silences[-1] - 1, cut, silent, random)
        added = trial.mean_squares(cut - 1 + silences) - plain.mean_squares(np.array([ages[-1]]))
        by_silence.append(np.maximum.accumulate(np.maximum(added, 0.0)))

    settled = plain.errors[ages[-1] - 1 :, :, :tags].reshape(-1, tags)
    settled = settled[~np.isnan(settled[:, 0])]
    cov = settled.T @ settled / len(settled) + np.diag(unknown + 1e-14)
    seen = _Trial(weights, training, length, 0, none, random)
    both = [
        (part.records, part.noisy(np.arange(len(part.records)), random)) for part in (training, validation)
    ]
    return Calibration(
        ages.astype(float),
        by_age,
        silences.astype(float),
        np.array(by_silence + by_silence * (sensors == 1)),
        cov / np.sqrt(np.outer(cov.diagonal(), cov.diagonal())),
        _drift([plain, seen], tags, ages, by_age),
        np.array([warm_up], dtype=float),
        _extent(np.vstack([part.u for part, _ in both])),
        _extent(np.vstack([y for _, y in both])),
        _extent(np.vstack([part.x for part, _ in both])),
        _extent(np.vstack([plain.w, seen.w])),
    )
