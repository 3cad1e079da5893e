"""Random draws for the filters that use them, kept within the bounds."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.distributions.roots import principal_axes, square_root
from idaes_estim.errors import EvaluationError
from idaes_estim.model.batch import Cloud, read_cloud
from idaes_estim.model.chart import Point
from idaes_estim.model.readout import Readout
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.setting import Limits

# Keeps a filter's draws apart from simulated noise that has the same seed.
_STREAM = 0x5A17
_MOST_PROJECTIONS = 4
_MOST_SWEEPS = 30
# The number of Metropolis moves in a stir, and their length as a share of the cloud's spread.
_MOVES, _STRIDE = 3, 0.8
_FAR_FROM_READING = 6.0  # In standard deviations.


@stored_as("random key")
class RandomKey(NamedTuple):
    """The random state that a belief carries, so that a step can be repeated exactly.

    Example::

        key = ie.RandomKey.of(0)
        random, key = key.split()
        noise = random.normal(size=3)
    """

    seed: int
    used: int = 0

    @classmethod
    def of(cls, seed: int | None) -> "RandomKey":
        return cls(int(np.random.default_rng().integers(2**53)) if seed is None else seed)

    def split(self) -> tuple[np.random.Generator, "RandomKey"]:
        """A generator for one step, and the key for the next."""
        return np.random.default_rng([_STREAM, self.used, self.seed]), RandomKey(self.seed, self.used + 1)


def gaussian_draws(mean: Vector, cov: Matrix, random: np.random.Generator) -> Callable[[int], Matrix]:
    """A function that gives so many rows from N(mean, cov)."""
    root = square_root(cov)
    return lambda count: mean + random.standard_normal((count, len(cov))).dot(root.T)


def squared_distance(mean: Vector, cov: Matrix) -> Callable[[Matrix], Vector]:
    """A function that gives Mahalanobis's for each row, along the directions in which `cov` has a spread."""
    stds, values, vectors = principal_axes(cov)
    whitening = vectors / np.sqrt(values) / np.where(stds > 0, stds, np.inf)[:, None]
    return lambda rows: np.square((rows - mean).dot(whitening)).sum(axis=1)


def weighted_moments(weights: Vector, rows: Matrix) -> tuple[Vector, Matrix]:
    # Measured from one row, so that a column on which all agree gains no variance by rounding.
    origin = rows[weights.argmax()]
    mean = origin + weights.dot(rows - origin)
    offsets = rows - mean
    return mean, (offsets.T * weights).dot(offsets)


class Fence:
    """Reads a cloud's `outputs`, and after them the bounded quantities, and keeps it within the bounds."""

    def __init__(self, outputs: Readout, limits: Limits) -> None:
        self._limits, self._first = limits, len(outputs)
        self._watched = outputs + limits.quantities

    def within(self, limits: Limits) -> "Fence":
        """With other values for the same bounds."""
        other = copy(self)
        other._limits = limits
        return other

    def read(self, cloud: Cloud) -> tuple[Cloud, Matrix]:
        return read_cloud(self._watched, cloud)

    def inside(self, cloud: Cloud, values: Matrix) -> Mask:
        return cloud.ok & ~self._gaps(values).any(axis=1)

    def drawn(
        self, point: Point, draw: Callable[[int], Matrix], count: int, rounds: int, metric: Matrix
    ) -> tuple[Cloud, Matrix]:
        """So many draws of x near `point`. Those outside are `redrawn`, and in the end `projected`."""
        cloud, values = self.read(Cloud.around(point, draw(count)))
        return self.projected(*self.redrawn(cloud, values, draw, rounds), metric)

    def redrawn(
        self, cloud: Cloud, values: Matrix, draw: Callable[[int], Matrix], rounds: int
    ) -> tuple[Cloud, Matrix]:
        """With each point outside replaced by a new draw of x, for up to so many `rounds`."""
        values = values.copy()
        for _ in range(rounds):
            rows = np.flatnonzero(~self.inside(cloud, values))
            if not len(rows):
                break
            fresh, found = self.read(Cloud.around(cloud.base, draw(len(rows))))
            rows = rows[fresh.ok]
            cloud, values[rows] = cloud.with_rows(rows, fresh.take(fresh.ok)), found[fresh.ok]
        return cloud, values

    def projected(self, cloud: Cloud, values: Matrix, metric: Matrix) -> tuple[Cloud, Matrix]:
        """With each point outside moved to the bounds, along the covariance `metric`, or else marked."""
        values, metric = values.copy(), metric + (1e-9 * metric.trace() + 1e-30) * np.eye(len(metric))
        for _ in range(_MOST_PROJECTIONS):
            rows = np.flatnonzero(cloud.ok & ~self.inside(cloud, values))
            if not len(rows):
                return cloud, values
            try:
                jacobian = self._limits.quantities.linearize(cloud.point(rows[0]))[2]
            except EvaluationError:
                break
            moves = self._moves(values[rows], jacobian, metric)
            moved, values[rows] = self.read(cloud.take(rows).moved_to(cloud.x[rows] + moves))
            cloud = cloud.with_rows(rows, moved)
        return replace(cloud, ok=self.inside(cloud, values)), values

    def clipped(self, cloud: Cloud, values: Matrix, variances: Vector, rounds: int) -> tuple[Cloud, Matrix]:
        """As `projected` for a diagonal covariance, with all bounds at once and no dense matrix."""
        values, variances = values.copy(), variances + 1e-9 * variances.mean() + 1e-30
        for _ in range(rounds):
            rows = np.flatnonzero(cloud.ok & ~self.inside(cloud, values))
            if not len(rows):
                break
            try:
                jacobian = self._limits.quantities.linearize_sparsely(cloud.point(rows[0]))[2]
            except EvaluationError:
                break
            pulls = 1.001 * self._gaps(values[rows]) / (jacobian**2 @ variances + 1e-300)
            # Bounds that move the same state share the move, or together they would overshoot.
            sharing = np.maximum(1.0 * (pulls != 0) @ (1.0 * (jacobian != 0)), 1.0)
            moves = pulls @ jacobian * variances / sharing
            moved, values[rows] = self.read(cloud.take(rows).moved_to(cloud.x[rows] + moves))
            cloud = cloud.with_rows(rows, moved)
        return replace(cloud, ok=self.inside(cloud, values)), values

    def stirred(
        self,
        cloud: Cloud,
        values: Matrix,
        log_density: Callable[[Matrix, Matrix], Vector],
        moments: tuple[Vector, Matrix],
        random: np.random.Generator,
    ) -> tuple[Cloud, Matrix]:
        """After Metropolis moves towards a density of x and its values, which has roughly these `moments`."""
        mean, cov = moments
        cov = cov * (1 + len(cov) ** -0.5)  # A little wider, so that the tails fill.
        root, from_mean, values = square_root(cov), squared_distance(mean, cov), values.copy()

        def merit(x: Matrix, values: Matrix) -> Vector:
            # The moves by themselves would keep N(mean, cov), so that is divided out.
            return log_density(x, values) + from_mean(x) / 2

        for _ in range(_MOVES):
            jitter = _STRIDE * random.standard_normal(cloud.x.shape).dot(root.T)
            x = mean + math.sqrt(1 - _STRIDE**2) * (cloud.x - mean) + jitter
            tried, found = self.read(cloud.moved_to(x))
            loss = merit(cloud.x, values) - merit(x, found)
            taken = self.inside(tried, found) & (loss < random.exponential(size=len(x)))
            cloud, values[taken] = cloud.with_rows(taken, tried.take(taken)), found[taken]
        return cloud, values

    def _gaps(self, values: Matrix) -> Matrix:
        """What each bounded value lacks to be within its bounds; zero if that is only rounding."""
        bounded = values[:, self._first :]
        gaps = np.minimum(np.maximum(bounded, self._limits.lower), self._limits.upper) - bounded
        return gaps * (np.abs(gaps) > 1e-12 * np.abs(bounded))

    def _moves(self, values: Matrix, jacobian: Matrix, metric: Matrix) -> Matrix:
        """Each point meets its worst linearised bound, again and again."""
        directions = jacobian.dot(metric)
        couplings = directions.dot(jacobian.T)
        variances = np.where(couplings.diagonal() > 0, couplings.diagonal(), np.inf)
        moves, rows = np.zeros((len(values), len(metric))), np.arange(len(values))
        for _ in range(_MOST_SWEEPS):
            gaps = self._gaps(values)
            if not gaps.any():
                break
            worst = (gaps * gaps / variances).argmax(axis=1)
            # A little further, so that rounding and curvature do not leave the point just outside.
            pulls = (1.001 * gaps[rows, worst] / variances[worst])[:, None]
            moves += pulls * directions[worst]
            values[:, self._first :] += pulls * couplings[worst]
        return moves


def check_phases(predicted: Cloud, y: Vector, sensor_cov: Matrix, means: Vector, stds: Vector) -> None:
    """Refuse a correction, to these output tags, that a cloud in two phases has left far from the readings.

    Noise that suits wet steam gives a vessel full of liquid an enormous pressure. No reading then looks
    remarkable, and only the points that have boiled by mistake survive it.
    """
    allowed = _FAR_FROM_READING * np.sqrt(sensor_cov.diagonal() + stds[: len(y)] ** 2)
    points = map(predicted.point, np.flatnonzero(predicted.ok).tolist())
    if (np.abs(y - means[: len(y)]) > allowed).any() and predicted.base.chart.crosses_saturation(points):
        raise EvaluationError(
            "the samples lie on both sides of a saturation line, and could not be brought near the readings; "
            "use EKF, UKF or MHE there"
        )
