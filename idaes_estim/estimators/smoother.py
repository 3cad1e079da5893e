"""The smoothed estimate: each filtered belief, times the likelihood of all later samples.

On a linear plant this is the Rauch-Tung-Striebel smoother. It inverts neither a covariance nor a transition,
so it holds for singular covariances and stiff plants, and for the moments of any filter.

Evidence about a point p is a matrix [A b], and stands for the likelihood exp(-|A (x - p) - b|² / 2).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import softmax

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.distributions.roots import square_root
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator, stds_of, strides
from idaes_estim.estimators.kalman import predict_covariance
from idaes_estim.model.chart import Point
from idaes_estim.uncertainty.correction import Mover
from idaes_estim.uncertainty.flowsheet_bounds import Bounds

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
    added_noise: Sequence[Matrix | None]  # The loading of what inflation added on the way to each row.
    bounds: Sequence[Bounds | None]  # Those that held at each row.


def _triangle(matrix: Matrix) -> Matrix:
    """An upper triangular R with RᵀR = MᵀM."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def combine(root: Matrix, evidence: Matrix) -> tuple[Vector, Matrix]:
    """The change in a belief's mean, and the new root of its covariance, given evidence about that mean."""
    size = len(root)
    stacked = np.vstack([evidence, np.eye(size, size + 1)])
    stacked[:-size, :size] = evidence[:, :size] @ root
    factor = _triangle(stacked)
    narrowed = solve_triangular(factor[:size, :size], root.T, trans="T", check_finite=False).T
    return narrowed @ factor[:size, size], narrowed


class Smoother:
    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._model = estimator, estimator.model
        self._movers: dict[int, Mover] = {}  # By the identity of their bounds.
        self._mixtures = [
            group for group in estimator.setting.sensor_noise.groups if len(group[1].weights) > 1
        ]

    def __call__(
        self, run: Filtered, tick: Callable[[], object] | None = None
    ) -> tuple[Matrix, Matrix, Mask]:
        """The tags' means and stds, NaN where nothing later bears on a row, and the rows that failed."""
        count, n_tags = len(run.times), len(self._model.tags.outputs)
        mean, std = np.full((2, count, n_tags), np.nan)
        failed, evidence = np.zeros(count, dtype=bool), None
        for k in reversed(range(count)):
            later, evidence = evidence, None
            if k + 1 < count and not run.fresh[k + 1]:
                (point, cov), bounds = run.beliefs[k], run.bounds[k]
                try:
                    if len(evidence := self._carried_back(later, run, k)):
                        move, root = combine(square_root(cov), evidence)
                        _, cov, values, jacobian, _ = self._mover(bounds)(point, move, root @ root.T, cov)
                        mean[k] = bounds.clip(values[:n_tags]) if bounds else values
                        std[k] = stds_of(jacobian[:n_tags], cov)
                except EvaluationError:
                    failed[k], evidence = True, None
            if tick is not None:
                tick()
        return mean, std, failed

    def _carried_back(self, later: Matrix | None, run: Filtered, k: int) -> Matrix:
        """What all samples after row k say of it, from what those after the next row say of that.

        It linearises where a filter does. Anywhere else, a constant parameter would come out wavering.
        """
        model, point, following = self._model, run.beliefs[k][0], run.beliefs[k + 1][0]
        size, dt = len(point.x), run.times[k + 1] - run.times[k]
        transition, noise, count = np.eye(size), np.zeros((size, size)), strides(dt, model.sample_time)
        for u in model.inputs_by_stride(point.u, following.u, count):
            point, F = model.linearize_step(point, u, dt / count, np.full(size, _TOLERANCE))
            _, drift, Q = self._estimator.process_noise.at(point)
            samples = dt / count / model.sample_time
            point = point.moved_to(point.x + samples * drift)
            transition, noise = F @ transition, predict_covariance(noise, F, samples * Q)
        if point.chart is not following.chart:
            point, change = model.in_chart(point, following.chart)
            transition, noise = change @ transition, predict_covariance(noise, change)
        if (added := run.added_noise[k + 1]) is not None:
            noise = noise + added @ added.T
        evidence = self._read(point, run, k + 1)
        if later is not None:
            later[:, -1] -= later[:, :-1] @ (point.x - following.x)
            evidence = np.vstack([later, evidence])
        if not len(evidence):
            return evidence
        evidence = _triangle(evidence)[:size]
        rows = evidence[:, :-1]
        blur = _triangle(np.vstack([np.eye(len(rows)), (rows @ square_root(noise)).T]))
        evidence[:, :-1] = rows @ transition
        return solve_triangular(blur, evidence, trans="T", check_finite=False)

    def _read(self, point: Point, run: Filtered, k: int) -> Matrix:
        """The evidence of row k's own samples, about `point`."""
        seen = np.flatnonzero(np.isfinite(run.samples[k]))
        if not len(seen):
            return np.zeros((0, len(point.x) + 1))
        _, values, jacobian = self._model.tags.readout.linearize(point)
        mean, cov = self._sensor_noise(run.innovations[k], run.innovation_std[k])
        read = np.column_stack([jacobian[seen], run.samples[k, seen] - values[seen] - mean[seen]])
        return np.linalg.solve(np.linalg.cholesky(cov[np.ix_(seen, seen)]), read)

    def _sensor_noise(self, innovation: Vector, std: Vector) -> tuple[Vector, Matrix]:
        """A mixture's components count by how well they explain the sample, so an outlier is muted."""
        mean, cov = self._estimator.sensor_mean.copy(), self._estimator.sensor_cov.copy()
        for places, noise in self._mixtures:
            seen = np.flatnonzero(np.isfinite(innovation[places]))
            if not len(seen):
                continue
            at, used = places[seen], noise.weights > 0
            means, covs = noise.means[used][:, seen], noise.covs[used][:, seen][:, :, seen]
            totals = covs + np.diag(np.maximum(std[at] ** 2 - cov.diagonal()[at], 0.0))
            innovations = (innovation[at] + mean[at] - means)[:, :, None]
            distances = (innovations * np.linalg.solve(totals, innovations)).sum(axis=(1, 2))
            weights = softmax(np.log(noise.weights[used]) - (distances + np.linalg.slogdet(totals)[1]) / 2)
            precisions = weights[:, None, None] * np.linalg.inv(covs)
            cov[np.ix_(at, at)] = within = np.linalg.inv(precisions.sum(axis=0))
            mean[at] = within @ (precisions @ means[:, :, None]).sum(axis=0)[:, 0]
        return mean, cov

    def _mover(self, bounds: Bounds | None) -> Mover:
        if id(bounds) not in self._movers:
            self._movers[id(bounds)] = Mover(self._model, bounds)
        return self._movers[id(bounds)]
