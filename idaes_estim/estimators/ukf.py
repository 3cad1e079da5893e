"""The unscented Kalman filter, with scaled sigma points."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.distributions.roots import any_root
from idaes_estim.errors import EstimationError, EvaluationError
from idaes_estim.estimators.base import Estimator
from idaes_estim.estimators.kalman import predict_covariance, state_tolerance
from idaes_estim.model.batch import Cloud, read_cloud, step_cloud
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.setting import Setting

# Where the model has no value at a sigma point, all are drawn in by these factors in turn. At the very
# edge of its domain, as in an empty tank, that does not help, and the model is linearised. So it is where the
# points lie on both sides of a saturation line: slopes jump there by 1e5, and one point would set the mean.
_SHRINKAGES = (1.0, 0.3, 0.1, 0.01)


@stored_as("unscented")
@dataclass(frozen=True, slots=True)
class Unscented:
    """A Gaussian belief, with the moments of the output tags. `cross` is their covariance with x."""

    point: Point
    cov: Matrix
    values: Vector
    value_cov: Matrix
    cross: Matrix


class UnscentedKalmanFilter(Estimator[Unscented]):
    """Of each noise it uses the overall mean and covariance, and it ignores bounds."""

    def __init__(
        self,
        model: CompiledModel,
        setting: Setting,
        alpha: float | None = None,
        beta: float = 2.0,
        kappa: float = 0.0,
    ) -> None:
        super().__init__(model, setting)
        n = len(model.start.x)
        if n + kappa <= 0:
            raise EstimationError(f"kappa must be above {-n}, minus the number of states and parameters.")
        self._alpha = min(1.0, math.sqrt(3 / (n + kappa))) if alpha is None else alpha
        self._beta, self._reach = beta, math.sqrt(n + kappa)

    def from_gaussian(self, point: Point, cov: Matrix) -> Unscented:
        readout = self.model.tags.readout
        point = readout.values(point)[0]
        if found := self._transform(point, cov, lambda cloud, _: read_cloud(readout, cloud)):
            return Unscented(point, cov, *found[1:])
        point, values, jacobian = readout.linearize(point)
        return Unscented(point, cov, values, jacobian @ cov @ jacobian.T, jacobian @ cov)

    def to_gaussian(self, belief: Unscented) -> tuple[Point, Matrix]:
        return belief.point, belief.cov

    def outputs(self, belief: Unscented) -> tuple[Vector, Vector]:
        return belief.values, np.sqrt(np.abs(belief.value_cov.diagonal()))

    def predict(self, belief: Unscented, u: Vector, dt: float) -> Unscented:
        allowed = state_tolerance(np.sqrt(np.abs(belief.cov.diagonal())), most=1e-6)

        def step(cloud: Cloud, alpha: float) -> tuple[Cloud, Matrix]:
            # The mean magnifies each point's error by 1 / alpha².
            cloud = step_cloud(self.model, cloud, u, dt, np.maximum(allowed * min(alpha, 1.0) ** 2, 1e-12))
            if not cloud.ok[0]:
                self.model.step(belief.point, u, dt)  # It raises, and says why.
            return cloud, cloud.x

        if found := self._transform(belief.point, belief.cov, step):
            centre, mean, cov = found[0].point(0), found[1], found[2]
        else:
            centre, F = self.model.linearize_step(belief.point, u, dt, allowed)
            mean, cov = centre.x, predict_covariance(belief.cov, F)
        samples = dt / self.model.sample_time
        _, drift, Q = self.process_noise.at(centre)
        cov = cov + samples * Q
        return self._moved(centre, mean + samples * drift - centre.x, cov, cov)

    def correct(self, belief: Unscented, y: Vector) -> Unscented:
        seen = np.flatnonzero(~np.isnan(y))
        if not len(seen):
            return belief
        both = np.ix_(seen, seen)
        S, cross = belief.value_cov[both] + self.sensor_cov[both], belief.cross[seen]
        try:
            K = np.linalg.solve(S, cross).T
        except np.linalg.LinAlgError:
            raise EvaluationError("the covariance of the sensors is singular") from None
        cov = belief.cov - K.dot(cross)
        residual = y[seen] - belief.values[seen] - self.sensor_mean[seen]
        return self._moved(belief.point, K.dot(residual), 0.5 * (cov + cov.T), belief.cov)

    def _moved(self, point: Point, move: Vector, cov: Matrix, before: Matrix) -> Unscented:
        try:
            return self.from_gaussian(*self.move(point, move, cov, before)[:2])
        except EvaluationError:
            return self.from_gaussian(point, before)

    def _transform(
        self, point: Point, cov: Matrix, function: Callable[[Cloud, float], tuple[Cloud, Matrix]]
    ) -> tuple[Cloud, Vector, Matrix, Matrix] | None:
        """The sigma points after `function`, its mean and covariance, and its covariance with x."""
        root = any_root(cov)
        directions = self._reach * np.vstack([np.zeros(len(cov)), root.T, -root.T])
        for shrinkage in _SHRINKAGES:
            alpha = self._alpha * shrinkage
            cloud, values = function(Cloud.around(point, point.x + alpha * directions), alpha)
            if cloud.ok.all():
                if cloud.base.chart.crosses_saturation(map(cloud.point, range(len(cloud)))):
                    return None
                # Measured from the centre, the sums have no negative weight that could cancel the rest.
                offsets, weight = values - values[0], 0.5 / (alpha * self._reach) ** 2
                shift = weight * offsets.sum(axis=0)
                values_cov = weight * offsets.T.dot(offsets) + (self._beta - alpha**2) * np.outer(
                    shift, shift
                )
                return cloud, values[0] + shift, values_cov, weight * alpha * offsets.T.dot(directions)
        return None
