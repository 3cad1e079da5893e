"""AGS-EKF in closed form, after Valipour and Ricardez-Sandoval: bounds and mixture noise in one EKF."""

import math

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.ekf import ExtendedKalmanFilter, Linearised, condition, solve_positive
from idaes_estim.estimators.fused.equations import Extension
from idaes_estim.estimators.kalman import Extra
from idaes_estim.estimators.mixtures import Weigher
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.uncertainty.setting import Setting
from idaes_estim.uncertainty.truncation import (
    BoundedBelief,
    LinearBounds,
    constrain_prediction,
    constrain_update,
    project,
    truncate_prior,
)

_MOST_PROJECTIONS = 5


class AbridgedGaussianSumFilter(ExtendedKalmanFilter):
    """An EKF whose belief stays within the bounds, and that weighs each component of the noise."""

    keeps_bounds = uses_mixtures = True

    def __init__(self, model: CompiledModel, setting: Setting) -> None:
        super().__init__(model, setting)
        self.watched = model.tags.readout + self.bounds.quantities
        process = self.process_noise.distribution
        self._weigher = Weigher(process, setting.sensor_noise)
        places = self._weigher.places
        self._mixed_process = places[places < process.size]
        self._mixed_sensors = np.eye(self._sensors)[:, places[places >= process.size] - process.size]

    def from_gaussian(self, point: Point, cov: Matrix) -> Linearised:
        belief = self.linearised(point, cov)
        return self._settled(belief, truncate_prior(point.x, cov, self._bounds(belief)))

    def outputs(self, belief: Linearised) -> tuple[Vector, Vector]:
        mean, std = super().outputs(belief)
        return self.bounds.clip(mean), std

    def is_held_back(self, belief: Linearised) -> bool:
        return any(belief.extra.pull.tolist())

    def restated(self, belief: Linearised, point: Point, cov: Matrix) -> Linearised:
        near, still = self.linearised(point, cov), np.zeros(len(cov))
        # What was added is no part of the prior, and so is not truncated.
        share = belief.extra.share * np.minimum(belief.cov.diagonal() / (cov.diagonal() + 1e-300), 1.0)
        bounded = BoundedBelief(project(near.point.x, cov, self._bounds(near)), cov, share, still)
        return self._settled(near, bounded, belief.extra.loading)

    def predict(self, belief: Linearised, u: Vector, dt: float) -> Linearised:
        predicted, F, G, Q = self.propagate(belief, u, dt)
        mean, bounds = predicted.point.x, self._bounds(predicted)
        bounded = constrain_prediction(_bounded(belief), mean, predicted.cov, bounds, F, Q)
        loading = None
        if len(self._mixed_process):
            loading = G[:, self._mixed_process] * math.sqrt(dt / self.model.sample_time)
        return self._settled(predicted, bounded, loading)

    def correct(self, belief: Linearised, y: Vector) -> Linearised:
        residual, H, R, seen = self.residual(belief, y)
        if not len(residual):
            return belief
        K, cov, S = condition(belief.cov, H, R)
        move = K.dot(residual)
        if len(self._weigher.places):
            G = belief.extra.loading
            G = np.zeros((len(cov), len(self._mixed_process))) if G is None else G
            D = np.concatenate([H.dot(G), self._mixed_sensors[seen]], axis=1)
            weighted, effect = solve_positive(S, D), -K.dot(D)
            effect[:, : G.shape[1]] += G
            shift, widening = self._weigher(effect, residual.dot(weighted), D.T.dot(weighted))
            if (cov.diagonal() + widening.diagonal() >= 0).all():
                move, cov = move + shift, cov + widening
        bounds = self._bounds(belief).shifted(move)
        return self._settled(belief, constrain_update(_bounded(belief), belief.point.x + move, cov, bounds))

    def _half_step(self, belief: Linearised, u: Vector, y: Vector, dt: float) -> Linearised | None:
        # A fused step keeps no process noise for a later correction to weigh.
        return None if len(self._mixed_process) else super()._half_step(belief, u, y, dt)

    def _extension(self) -> Extension:
        return Extension(
            self.bounds,
            self.bounds.lowest,
            self.bounds.highest,
            self._weigher,
            self._mixed_process,
            self._mixed_sensors,
        )

    def _bounds(self, belief: Linearised) -> LinearBounds:
        n = self._outputs
        return LinearBounds(belief.values[n:], belief.slopes[n:], self.bounds.lower, self.bounds.upper)

    def _settled(self, near: Linearised, bounded: BoundedBelief, loading: Matrix | None = None) -> Linearised:
        """The belief at the bounded mean, projected again where the bounds are not linear in the states."""
        if bounded.mean is near.point.x:
            belief = Linearised(near.point, bounded.cov, near.values, near.slopes)
        else:
            belief = self.moved(near, bounded.mean - near.point.x, bounded.cov)
            for _ in range(_MOST_PROJECTIONS):
                if not (bounds := self._bounds(belief)).violated():
                    break
                try:
                    inside = belief.point.moved_to(project(belief.point.x, belief.cov, bounds))
                    belief = self.linearised(inside, belief.cov)
                except EvaluationError:
                    break
        extra = Extra(bounded.share, bounded.pull, loading)
        return Linearised(belief.point, belief.cov, belief.values, belief.slopes, extra)


def _bounded(belief: Linearised) -> BoundedBelief:
    return BoundedBelief(belief.point.x, belief.cov, belief.extra.share, belief.extra.pull)
