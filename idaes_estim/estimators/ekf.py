"""The extended Kalman filter."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg.lapack import dposv

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator, spread_of
from idaes_estim.estimators.setting import Setting
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel

# The integration error allowed in a scaled state: this share of its standard deviation, within these limits.
_ERROR_SHARE, _LEAST_ERROR, _MOST_ERROR = 1e-3, 1e-9, 1e-6


@dataclass(slots=True)
class Linearised:
    """A Gaussian belief, with the values and slopes at its mean of the quantities that the filter watches."""

    point: Point
    cov: Matrix
    values: Vector
    slopes: Matrix
    extra: Any = None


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

    def from_gaussian(self, point: Point, cov: Matrix) -> Linearised:
        return self.linearised(point, cov)

    def to_gaussian(self, belief: Linearised) -> tuple[Point, Matrix]:
        return belief.point, belief.cov

    def outputs(self, belief: Linearised) -> tuple[Vector, Vector]:
        return belief.values[: self._outputs], spread_of(belief.slopes[: self._outputs], belief.cov)

    def predict(self, belief: Linearised, u: Vector, dt: float) -> Linearised:
        return self.propagate(belief, u, dt)[0]

    def correct(self, belief: Linearised, y: Vector) -> Linearised:
        residual, H, R, _ = self.residual(belief, y)
        if not len(residual):
            return belief
        K, cov, _ = condition(belief.cov, H, R)
        return self.moved(belief, K.dot(residual), cov)

    def propagate(
        self, belief: Linearised, u: Vector, dt: float
    ) -> tuple[Linearised, Matrix, Matrix, Matrix]:
        """The prediction, the step's Jacobian, and the loading and covariance of one sample's process noise."""
        P, samples = belief.cov, dt / self.model.sample_time
        tolerance = np.minimum(_ERROR_SHARE * np.sqrt(np.abs(P.diagonal())) + _LEAST_ERROR, _MOST_ERROR)
        point, F = self.model.linearize_step(belief.point, u, dt, tolerance)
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
        """The belief after an update, with the gain cut back if the model has no value where it would lead."""
        point, share = belief.point, 1.0
        try:
            return self.linearised(point.moved_to(point.x + move), cov)
        except EvaluationError:
            while (share := share / 2) > 1e-4:
                try:
                    cut_back = cov + (1 - share) ** 2 * (belief.cov - cov)
                    return self.linearised(point.moved_to(point.x + share * move), cut_back)
                except EvaluationError:
                    continue
        return belief
