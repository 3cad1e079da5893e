"""The estimate in hindsight: each filtered belief, times the likelihood of all later samples.

On a linear plant this is the Rauch-Tung-Striebel smoother. It inverts neither a covariance nor a transition,
so it holds for singular covariances and stiff plants, and for the moments of any filter.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import softmax

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator, spread_of
from idaes_estim.estimators.bounds import LinearBounds, project
from idaes_estim.estimators.limits import gather_limits, output_limits
from idaes_estim.estimators.tracker import strides
from idaes_estim.model.chart import Point

# A row is linearised again about its smoothed mean until that moves by less than this many of its stds.
_SETTLED, _MOST_PASSES = 0.5, 4
_MOST_PROJECTIONS = 5
_TOLERANCE = 1e-8


@dataclass(frozen=True)
class Filtered:
    """A forward run. `samples` is NaN where it used none, and `fresh` marks rows that do not follow on."""

    times: Vector
    beliefs: Sequence[tuple[Point, Matrix]]
    samples: Matrix
    innovations: Matrix
    innovation_std: Matrix
    fresh: Mask


class Evidence(NamedTuple):
    """The likelihood exp(-|rows @ (x - about.x) - values|² / 2)."""

    about: Point
    rows: Matrix
    values: Vector


def square_root(cov: Matrix) -> Matrix:
    """L with L Lᵀ = cov, for a covariance that may be singular and badly scaled."""
    stds = np.sqrt(np.abs(cov.diagonal()))
    divisor = np.where(stds > 0, stds, 1.0)
    values, vectors = np.linalg.eigh(cov / np.outer(divisor, divisor))
    return stds[:, None] * vectors * np.sqrt(np.maximum(values, 0.0))


def combine(offset: Vector, root: Matrix, evidence: Evidence) -> tuple[Vector, Matrix]:
    """The change of mean, and the new root, of a belief whose mean is `offset` from the evidence's point."""
    size = len(root)
    stacked = np.zeros((len(evidence.rows) + size, size + 1))
    stacked[:-size, :size], stacked[:-size, size] = (
        evidence.rows @ root,
        evidence.values - evidence.rows @ offset,
    )
    stacked[-size:, :size] = np.eye(size)
    factor = np.linalg.qr(stacked, mode="r")
    narrowed = solve_triangular(factor[:size, :size], root.T, trans="T", check_finite=False).T
    return narrowed @ factor[:size, size], narrowed


class Smoother:
    def __init__(self, estimator: Estimator, keeps_bounds: bool) -> None:
        self._estimator, self._model = estimator, estimator.model
        given = estimator.setting.limits
        self._limits = gather_limits(self._model, given) if keeps_bounds else None
        self._range = output_limits(self._model, given) if keeps_bounds else (-np.inf, np.inf)
        self._mixtures = [
            group for group in estimator.setting.sensor_noise.groups if len(group[1].weights) > 1
        ]

    def __call__(self, run: Filtered, tick: Callable[[], Any] | None = None) -> tuple[Matrix, Matrix, Mask]:
        """The output tags' means and stds at each row, and the rows that the model failed to smooth."""
        count, readout = len(run.times), self._model.tags.readout
        mean, std = np.full((2, count, len(readout)), np.nan)
        failed, later = np.zeros(count, dtype=bool), None
        for k in reversed(range(count)):
            point, cov = run.beliefs[k]
            try:
                evidence = Evidence(point, np.zeros((0, len(cov))), np.zeros(0))
                if later is not None:
                    evidence, point, cov = self._smoothed(point, cov, later, run.times[k + 1] - run.times[k])
                point, values, slopes = readout.linearize(point)
                if later is not None:
                    mean[k], std[k] = np.clip(values, *self._range), spread_of(slopes, cov)
                later = None if run.fresh[k] else self._with_samples(evidence, point, values, slopes, run, k)
            except EvaluationError:
                failed[k], later = True, None
            if tick is not None:
                tick()
        return mean, std, failed

    def _smoothed(
        self, filtered: Point, cov: Matrix, later: Evidence, dt: float
    ) -> tuple[Evidence, Point, Matrix]:
        root, point = square_root(cov), filtered
        for attempt in range(_MOST_PASSES):
            try:
                evidence = self._carried_back(later, point, dt)
            except EvaluationError:
                if attempt:
                    break
                raise
            move, narrowed = combine(filtered.x - point.x, root, evidence)
            cov = narrowed @ narrowed.T
            point = self._within_bounds(self._towards(point, filtered.x + move), cov)
            if (np.abs(point.x - evidence.about.x) <= _SETTLED * np.sqrt(cov.diagonal()) + _TOLERANCE).all():
                break
        return evidence, point, cov

    def _carried_back(self, later: Evidence, start: Point, dt: float) -> Evidence:
        """What evidence on the next row says of this one."""
        model, point, size = self._model, start, len(start.x)
        transition, noise, count = np.eye(size), np.zeros((size, size)), strides(dt, model.sample_time)
        for _ in range(count):
            point, F = model.linearize_step(point, later.about.u, dt / count, np.full(size, _TOLERANCE))
            _, drift, Q = self._estimator.process_noise.at(point)
            samples = dt / count / model.sample_time
            point = point.moved_to(point.x + samples * drift)
            transition, noise = F @ transition, F @ noise @ F.T + samples * Q
        if point.chart is not later.about.chart:
            point, change = model.in_chart(point, later.about.chart)
            transition, noise = change @ transition, change @ noise @ change.T
        rows = later.rows
        if not len(rows):
            return Evidence(start, rows, later.values)
        blur = np.linalg.qr(np.vstack([np.eye(len(rows)), (rows @ square_root(noise)).T]), mode="r")
        both = np.column_stack([rows @ transition, later.values - rows @ (point.x - later.about.x)])
        both = solve_triangular(blur, both, trans="T", check_finite=False)
        return Evidence(start, both[:, :-1], both[:, -1])

    def _with_samples(
        self, evidence: Evidence, point: Point, values: Vector, slopes: Matrix, run: Filtered, k: int
    ) -> Evidence:
        both = np.column_stack(
            [evidence.rows, evidence.values - evidence.rows @ (point.x - evidence.about.x)]
        )
        seen = np.flatnonzero(np.isfinite(run.samples[k]))
        if len(seen):
            mean, cov = self._sensor_noise(run.innovations[k], run.innovation_std[k])
            read = np.column_stack([slopes[seen], run.samples[k, seen] - values[seen] - mean[seen]])
            both = np.vstack([both, np.linalg.solve(np.linalg.cholesky(cov[np.ix_(seen, seen)]), read)])
            both = np.linalg.qr(both, mode="r")[: len(point.x)]
        return Evidence(point, both[:, :-1], both[:, -1])

    def _sensor_noise(self, innovation: Vector, std: Vector) -> tuple[Vector, Matrix]:
        """A mixture's components count by how well they explain the sample, so that an outlier counts little."""
        mean, cov = self._estimator.sensor_mean.copy(), self._estimator.sensor_cov.copy()
        for places, noise in self._mixtures:
            seen = np.flatnonzero(np.isfinite(innovation[places]))
            if not len(seen):
                continue
            at, used = places[seen], noise.weights > 0
            means, covs = noise.means[used][:, seen], noise.covs[used][:, seen][:, :, seen]
            spreads = covs + np.diag(np.maximum(std[at] ** 2 - cov.diagonal()[at], 0.0))
            misses = (innovation[at] + mean[at] - means)[:, :, None]
            distances = (misses * np.linalg.solve(spreads, misses)).sum(axis=(1, 2))
            weights = softmax(np.log(noise.weights[used]) - (distances + np.linalg.slogdet(spreads)[1]) / 2)
            precisions = weights[:, None, None] * np.linalg.inv(covs)
            cov[np.ix_(at, at)] = within = np.linalg.inv(precisions.sum(axis=0))
            mean[at] = within @ (precisions @ means[:, :, None]).sum(axis=0)[:, 0]
        return mean, cov

    def _towards(self, point: Point, x: Vector) -> Point:
        """As far as the model has a value."""
        for halvings in range(12):
            try:
                trial = point.moved_to(point.x + math.ldexp(1, -halvings) * (x - point.x))
                return self._model.tags.readout.values(trial)[0]
            except EvaluationError:
                continue
        return point

    def _within_bounds(self, point: Point, cov: Matrix) -> Point:
        limits = self._limits
        if limits is None or not len(limits.quantities):
            return point
        for _ in range(_MOST_PROJECTIONS):
            point, values, slopes = limits.quantities.linearize(point)
            bounds = LinearBounds(values, slopes, limits.lower, limits.upper)
            if not bounds.violated():
                break
            point = self._towards(point, project(point.x, cov, bounds))
        return point
