"""AGS-EKF after the abstract of Valipour and Ricardez-Sandoval: sampling, EM and overall moments."""

from dataclasses import replace
from typing import Self

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.distributions import overall_moments
from idaes_estim.distributions.roots import square_root
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator
from idaes_estim.estimators.ekf import ExtendedKalmanFilter
from idaes_estim.estimators.kalman import Linearised
from idaes_estim.model.batch import Cloud
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.uncertainty.flowsheet_bounds import Bounds
from idaes_estim.uncertainty.projection import LinearBounds
from idaes_estim.uncertainty.sampling import Fence, RandomKey, gaussian_draws, squared_distance
from idaes_estim.uncertainty.setting import Setting
from idaes_estim.uncertainty.truncation import truncate_prior

_COMPONENTS, _EM_STEPS = 2, 5
_REDRAWS = 10
_LEAST_SAMPLES_A_STATE = 4

Keyed = tuple[Linearised, RandomKey]


class SampledAbridgedFilter(Estimator[Keyed]):
    """An EKF whose prediction is replaced by the moments of samples within the bounds. Its update is free."""

    keeps_bounds = True

    def __init__(
        self, model: CompiledModel, setting: Setting, n_samples: int = 500, seed: int | None = 0
    ) -> None:
        super().__init__(model, setting)
        self._ekf, self._key = ExtendedKalmanFilter(model, setting), RandomKey.of(seed)
        self._count = max(n_samples, _LEAST_SAMPLES_A_STATE * len(model.start.x))
        self._fence = Fence(model.readout_of(np.arange(0)), self.bounds)

    def from_gaussian(self, point: Point, cov: Matrix) -> Keyed:
        return self._constrained(self._ekf.from_gaussian(point, cov), self._key)

    def within(self, bounds: Bounds) -> Self:
        other = super().within(bounds)
        other._fence = self._fence.within(bounds)
        return other

    def restated(self, belief: Keyed, point: Point, cov: Matrix) -> Keyed:
        return self._ekf.from_gaussian(point, cov), belief[1]

    def to_gaussian(self, belief: Keyed) -> tuple[Point, Matrix]:
        return self._ekf.to_gaussian(belief[0])

    def outputs(self, belief: Keyed) -> tuple[Vector, Vector]:
        return self._ekf.outputs(belief[0])

    def predict(self, belief: Keyed, u: Vector, dt: float) -> Keyed:
        return self._constrained(self._ekf.predict(belief[0], u, dt), belief[1])

    def correct(self, belief: Keyed, y: Vector) -> Keyed:
        return self._ekf.correct(belief[0], y), belief[1]

    def _constrained(self, belief: Linearised, key: RandomKey) -> Keyed:
        if not len(self.bounds.lower):
            return belief, key
        (point, cov), fence, (random, key) = self._ekf.to_gaussian(belief), self._fence, key.split()
        first = point.x + _standardised(random.standard_normal((self._count, len(cov)))).dot(
            square_root(cov).T
        )
        cloud, values = fence.read(Cloud.around(point, first))
        if fence.inside(cloud, values).all():
            return belief, key  # These samples have exactly the belief's moments, and so would their fit.
        cloud, values = fence.redrawn(cloud, values, gaussian_draws(point.x, cov, random), _REDRAWS)
        if (outside := ~fence.inside(cloud, values)).any():
            cloud = cloud.with_rows(outside, self._from_the_tail(point, cov, int(outside.sum()), random))
        if cloud.ok.sum() <= len(cov):
            raise EvaluationError("too few samples could be brought within the bounds; raise `n_samples`")
        mean, cov = overall_moments(*fit_mixture(cloud.x[cloud.ok]))
        return self._ekf.from_gaussian(replace(point, x=mean), cov), key

    def _from_the_tail(self, point: Point, cov: Matrix, count: int, random: np.random.Generator) -> Cloud:
        """Samples of N(point.x, cov) within bounds that hold too little of it for rejection to find them.

        Projecting them instead would pile them up on the bounds, and leave no variance there.
        """
        limits, from_mean = self.bounds, squared_distance(point.x, cov)
        _, values, jacobian = limits.quantities.linearize(point)
        guide = truncate_prior(point.x, cov, LinearBounds(values, jacobian, limits.lower, limits.upper))[:2]
        start = self._fence.drawn(point, gaussian_draws(*guide, random), count, _REDRAWS, cov)
        return self._fence.stirred(*start, lambda x, _: -from_mean(x) / 2, guide, random)[0]


def _standardised(draws: Matrix) -> Matrix:
    """With a mean of exactly zero and a unit covariance, so that sampling alone does not move the belief."""
    draws = draws - draws.mean(axis=0)
    return draws.dot(np.linalg.inv(np.linalg.cholesky(draws.T.dot(draws) / len(draws))).T)


def fit_mixture(samples: Matrix) -> tuple[Vector, Matrix, Matrix]:
    """Weights, means and covariances after a few steps of EM.

    scikit-learn's fit would cost many times more, and would widen each covariance to keep it regular.
    """
    count = len(samples)
    variances = samples.var(axis=0)
    ridge = np.diag(1e-6 * variances + (variances == 0))
    shares = np.eye(_COMPONENTS)[:, samples[:, variances.argmax()].argsort().argsort() * _COMPONENTS // count]
    for step in range(_EM_STEPS):
        totals = shares.sum(axis=1)
        means = shares.dot(samples) / totals[:, None]
        offsets = samples - means[:, None]
        covs = (offsets.transpose(0, 2, 1) * shares[:, None]) @ offsets / totals[:, None, None]
        if step < _EM_STEPS - 1:
            distances = ((offsets @ np.linalg.inv(covs + ridge)) * offsets).sum(axis=2)
            logs = (np.log(totals) - np.linalg.slogdet(covs + ridge)[1] / 2)[:, None] - distances / 2
            shares = np.exp(logs - logs.max(axis=0)) + 1e-12
            shares /= shares.sum(axis=0)
    return totals / count, means, covs
