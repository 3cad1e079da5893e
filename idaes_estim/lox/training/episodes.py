"""What the observer is trained and judged on: stretches of the records with noise, gaps and cold starts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.lox import maps
from idaes_estim.lox.maps import Array, Weights
from idaes_estim.lox.records import Records

# What counts in the loss: settled samples, the warm-up, and samples in or soon after a gap.
_SHARES = np.array([1.0, 0.35, 0.15])
_FORECAST_SHARE = 0.15
_STREAMS_WITH_GAPS = 0.25


@dataclass(frozen=True)
class Lesson:
    """Scaled records, and how to read them."""

    records: Records
    noise: Matrix  # Draws of the noise to add to the sensors, one a row.
    time_scale: float
    importance: Vector  # Of each tag.
    floor: Vector  # Each tag's mean square error below which nothing is gained.

    @property
    def settling(self) -> int:
        """The age from which an estimate counts in full."""
        lengths = self.records.lengths
        return int(min(2 * self.time_scale + 3, np.median(np.repeat(lengths, lengths)) / 2))

    def noisy(self, rows: Indices, random: np.random.Generator) -> Matrix:
        return self.records.y[rows] + self.noise[random.integers(len(self.noise), size=rows.shape)]


class Window(NamedTuple):
    """Arrays by sample and then by stream. A `fresh` stream starts from its sample `first`, just before."""

    fresh: Array
    first: Array
    v: Array
    y: Array
    seen: Array
    x: Array
    groups: Array  # Which of the three parts of the loss each sample counts in.
    logged: Array  # Whether y holds a reading, seen or withheld.


class Episodes:
    """Streams that each follow a run, and start cold somewhere else when it ends."""

    def __init__(
        self, lesson: Lesson, random: np.random.Generator, streams: int = 48, length: int | None = None
    ) -> None:
        self._lesson, self._random, self.streams = lesson, random, streams
        records = lesson.records
        self._length = length or int(np.clip(lesson.time_scale, 16, 48))
        roomy = records.left >= min(2 * lesson.settling, records.lengths.max() // 2)
        self._starts = np.flatnonzero(roomy & (records.age == 0)), np.flatnonzero(roomy)
        self._row, self._age, self._left = np.zeros((3, streams), dtype=int)
        self._gappy = np.arange(streams) < _STREAMS_WITH_GAPS * streams

    def next(self) -> Window:
        lesson, records, random, count = self._lesson, self._lesson.records, self._random, self.streams
        fresh = self._left < max(self._length // 2, 1)
        at_start, anywhere = (rows[random.integers(len(rows), size=count)] for rows in self._starts)
        row = np.where(fresh, np.where(random.random(count) < 0.5, at_start, anywhere), self._row)
        lifetime = np.minimum(
            records.left[row], self._length + random.integers(2, 8, count) * lesson.settling
        )
        left, age = np.where(fresh, lifetime, self._left), np.where(fresh, 0, self._age)
        steps = np.arange(1, self._length + 1)[:, None]
        rows = row + np.minimum(steps, left)
        y = lesson.noisy(rows, random)
        logged, valid, settled = ~np.isnan(y), steps <= left, age + steps >= lesson.settling
        warming = ~settled & (age + steps >= lesson.settling / 4)
        groups = np.stack([settled & ~self._gappy, warming & ~self._gappy, settled & self._gappy], axis=-1)
        self._row, self._age, self._left = rows[-1], age + self._length, left - self._length
        return Window(
            fresh,
            np.nan_to_num(lesson.noisy(row, random)),
            records.u[rows],
            np.nan_to_num(y),
            logged & ~self._withheld(),
            records.x[rows],
            (groups & valid[..., None]) * 1.0,
            logged,
        )

    def _withheld(self) -> Mask:
        """Stretches in which some or all sensors are silent, or report only now and then."""
        random, sensors, gappy = self._random, self._lesson.records.y.shape[1], int(self._gappy.sum())
        stretch = int(min(self._length, max(self._lesson.time_scale, 16)))
        shape = -(-self._length // stretch), gappy
        affected = (random.random((*shape, sensors)) < 0.3) | (random.random((*shape, 1)) < 0.3)
        share = np.minimum(random.uniform(0.3, 1.7, (*shape, 1)), 1.0) * affected
        withheld = np.zeros((self._length, self.streams, sensors), dtype=bool)
        chance = np.repeat(share, stretch, axis=0)[: self._length]
        withheld[:, :gappy] = random.random(chance.shape) < chance
        return withheld


def score(xp: Any, window: Window, x: Array, forecasts: Array, importance: Array, floor: Array) -> Array:
    """The mean logarithm of each tag's mean square error, so that all tags count alike."""
    groups = window.groups.reshape(-1, 3)
    counts = groups.sum(axis=0)
    errors = groups.T @ ((x - window.x) ** 2).reshape(len(groups), -1) / (counts[:, None] + 1e-3)
    counted = groups[:, :1] * window.logged.reshape(len(groups), -1)
    squares = (counted * ((forecasts - window.y) ** 2).reshape(len(groups), -1)).sum(axis=0)
    # A group with few samples in this window says little.
    shares = _SHARES.astype(x.dtype) * counts / (counts + 30)
    forecast = xp.log(squares / (counted.sum(axis=0) + 1e-3) + 1e-6).mean()
    return shares @ xp.log(errors + floor) @ importance + _FORECAST_SHARE * shares[0] * forecast


def roll(weights: Weights, first: Matrix, v: Matrix, y: Matrix, seen: Mask) -> tuple[Matrix, Matrix, Matrix]:
    """From cold starts, in NumPy: w, the estimates and the forecasts, by sample and stream."""
    z = maps.with_one(np, first) @ weights.start
    clipped, path = maps.whiten(np, weights, z)[1], []
    for k in range(len(v)):
        memory, forecast = maps.advance(np, weights, z, clipped, v[k])
        z = memory + np.where(seen[k], y[k], forecast) @ weights.gain
        w, clipped = maps.whiten(np, weights, z)
        path.append((w, maps.estimate(np, weights, w, clipped, v[k]), forecast))
    w, x, forecasts = (np.array(part) for part in zip(*path, strict=True))
    return w, x, forecasts
