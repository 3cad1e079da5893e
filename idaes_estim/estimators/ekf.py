"""The extended Kalman filter."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg.lapack import dposv

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator, stds_of
from idaes_estim.estimators.fused.equations import Design, Extension
from idaes_estim.estimators.fused.step import FusedStep, can_fuse
from idaes_estim.estimators.kalman import Linearised
from idaes_estim.estimators.tolerances import sensitivity_tolerance, state_tolerance
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.uncertainty.setting import Setting


def solve_positive(matrix: Matrix, rhs: Matrix) -> Matrix:
    _, solution, failed = dposv(matrix, rhs)
    if failed:
        raise EvaluationError("the covariance of the sensors is not positive definite")
    return solution


def condition(P: Matrix, H: Matrix, R: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """The gain, the covariance after the update, and the covariance of the residual."""
    HP = H.dot(P)
    S = HP.dot(H.T) + R
    K = solve_positive(S, HP).T
    # Joseph's form, multiplied out, because rounding can make (I - KH)P indefinite for a precise sensor.
    reduced = P - K.dot(HP)
    reduced -= (reduced.dot(H.T) - K.dot(R)).dot(K.T)
    return K, 0.5 * (reduced + reduced.T), S


class ExtendedKalmanFilter(Estimator[Linearised]):
    """First-order filter. Of each noise it uses the overall mean and covariance, and it ignores bounds."""

    def __init__(self, model: CompiledModel, setting: Setting) -> None:
        super().__init__(model, setting)
        self.watched = model.tags.readout
        self._sensors, self._outputs = len(model.tags.measured), len(model.tags.outputs)

    @cached_property
    def fused(self) -> FusedStep | None:
        chart = self.model.start.chart
        # A subclass that changes the step has no fused form of it, unless it says how to extend this one.
        if "_extension" not in vars(type(self)):
            return None

        if self.model.grid is not None:
            return None
        if self.model.strain_limit(chart) < np.inf or not self.process_noise.is_constant(chart):
            return None
        process = self.process_noise.at(chart.anchor)
        sensors, curved = (self.sensor_mean, self.sensor_cov), self.move.is_curved(chart)
        rate = self.model.system(chart).fastest_rate
        design = Design(
            chart, self.watched, self._outputs, process, *sensors, curved, self._extension(), rate
        )
        return FusedStep(design, self.model.sample_time) if can_fuse(design) else None

    def _extension(self) -> Extension | None:
        return None

    def from_gaussian(self, point: Point, cov: Matrix) -> Linearised:
        return self.linearised(point, cov)

    def to_gaussian(self, belief: Linearised) -> tuple[Point, Matrix]:
        return belief.point, belief.cov

    def outputs(self, belief: Linearised) -> tuple[Vector, Vector]:
        return belief.values[: self._outputs], stds_of(belief.slopes[: self._outputs], belief.cov)

    def predict(self, belief: Linearised, u: Vector, dt: float) -> Linearised:
        return self.propagate(belief, u, dt)[0]

    def correct(self, belief: Linearised, y: Vector) -> Linearised:
        residual, H, R, _ = self.residual(belief, y)
        if not len(residual):
            return belief
        K, cov, _ = condition(belief.cov, H, R)
        return self.moved(belief, K.dot(residual), cov)

    def predict_fused(self, belief: Linearised, u: Vector, dt: float) -> Linearised:
        """As `predict`, by a fused step with no samples where there is one."""
        return self._half_step(belief, u, np.nan * self.sensor_mean, dt) or self.predict(belief, u, dt)

    def correct_fused(self, belief: Linearised, y: Vector) -> Linearised:
        """As `correct`, by a fused step of no length where there is one."""
        return self._half_step(belief, belief.point.u, y, 0.0) or self.correct(belief, y)

    def _half_step(self, belief: Linearised, u: Vector, y: Vector, dt: float) -> Linearised | None:
        fused = self.fused
        if fused is None or (frame := fused(belief, u, y, dt)) is None:
            return None
        return fused.belief(frame, belief, u)

    def propagate(
        self, belief: Linearised, u: Vector, dt: float
    ) -> tuple[Linearised, Matrix, Matrix, Matrix]:
        """The prediction, the step's Jacobian, and the loading and covariance of the process noise."""
        P, samples = belief.cov, dt / self.model.sample_time
        stds, chart, probe = np.sqrt(np.abs(P.diagonal())), belief.point.chart, None
        tolerance = state_tolerance(stds)
        if self.process_noise.is_constant(chart):
            probe = sensitivity_tolerance(
                stds, np.sqrt(samples * self.process_noise.at(belief.point)[2].diagonal())
            )
        point, F = self.model.linearize_step(belief.point, u, dt, tolerance, probe)
        G, drift, Q = self.process_noise.at(point)
        if samples != 1:
            drift, Q = samples * drift, samples * Q
        return self.linearised(point.moved_to(point.x + drift), F.dot(P).dot(F.T) + Q), F, G, Q

    def residual(self, belief: Linearised, y: Vector) -> tuple[Vector, Matrix, Matrix, Any]:
        """For the sensors that were sampled: y less its expectation, H, R, and which sensors they are."""
        residual, H = y - belief.values[: self._sensors] - self.sensor_mean, belief.slopes[: self._sensors]
        total = residual.dot(residual)
        if total == total:
            return residual, H, self.sensor_cov, slice(None)
        seen = np.flatnonzero(residual == residual)
        return residual[seen], H[seen], self.sensor_cov[seen][:, seen], seen

    def linearised(self, point: Point, cov: Matrix) -> Linearised:
        point, values, slopes = self.watched.linearize(point)
        return Linearised(point, cov, values, slopes)

    def moved(self, belief: Linearised, move: Vector, cov: Matrix) -> Linearised:
        """The belief after an update, with the gain cut back if the model has no value where it leads."""
        try:
            return self.move(self.linearised, belief.point, move, cov, belief.cov)
        except EvaluationError:
            return belief
