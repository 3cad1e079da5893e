"""The likelihood of a log under the extended Kalman filter, and its gradient in noise and parameters.

The derivatives ride along in the filter's own pass, on the kernels that the estimator has already built.
They leave out how the model's Jacobians change with the estimate. A linear plant's do not.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator, strides
from idaes_estim.estimators.kalman import condition, predict_covariance
from idaes_estim.model.chart import Point
from idaes_estim.uncertainty.correction import Mover
from idaes_estim.uncertainty.priors_and_noise import Prior

_TOLERANCE = 1e-8
# In standard deviations of a parameter.
_DIFFERENCE = 1e-3


@dataclass(frozen=True)
class Origin:
    """A run's prior at θ = 0. The `entries` of θ, counted from the first parameter, move its `places`."""

    prior: Prior
    places: Indices
    entries: Indices


@dataclass(frozen=True)
class Series:
    """Row k holds the input held up to it, and its samples, with NaN for those not to be used."""

    times: Vector
    inputs: Matrix
    samples: Matrix
    origin: Origin


@dataclass(frozen=True)
class Unknowns:
    """What θ holds, in order. It is zero at the estimator's own options.

    First the logarithms of factors: on the stds of each group of `sensors`, of each group of `disturbances`,
    and of the prior. Then the parameters and the runs' fitted starts, in units of their `stds`.
    """

    sensors: list[Indices]
    disturbances: list[Indices]
    stds: Vector

    @property
    def prior_scale(self) -> int:
        return len(self.sensors) + len(self.disturbances)

    @property
    def n_levels(self) -> int:
        return self.prior_scale + 1

    def __len__(self) -> int:
        return self.n_levels + len(self.stds)


@dataclass(frozen=True)
class Innovations:
    """Each innovation in stds, given all before it, the logarithm of that std, and their Jacobians."""

    z: Vector
    log_std: Vector
    z_jacobian: Matrix
    log_std_jacobian: Matrix

    @property
    def cost(self) -> float:
        """Minus the log-likelihood."""
        return float(self.z @ self.z / 2 + self.log_std.sum() + len(self.z) * np.log(2 * np.pi) / 2)

    @property
    def gradient(self) -> Vector:
        return self.z @ self.z_jacobian + self.log_std_jacobian.sum(axis=0)

    @property
    def information(self) -> Matrix:
        """Fisher's."""
        of_mean = self.z_jacobian + self.z[:, None] * self.log_std_jacobian
        return of_mean.T @ of_mean + 2 * self.log_std_jacobian.T @ self.log_std_jacobian


def _scaled(cov: Matrix, groups: list[Indices], first: int, theta: Vector) -> tuple[Matrix, Matrix]:
    """The covariance with each group's stds scaled, and its derivative in each entry of θ."""
    members = np.zeros((len(theta), len(cov)))
    for i, group in enumerate(groups, first):
        members[i, group] = 1.0
    factors = np.exp(theta @ members)
    cov = cov * np.outer(factors, factors)
    return cov, (members[:, :, None] + members[:, None, :]) * cov


class Likelihood:
    """Raises `EvaluationError` at a θ for which the model cannot follow the log."""

    def __init__(self, estimator: Estimator, logs: Sequence[Series], unknowns: Unknowns) -> None:
        self.estimator, self.logs, self.unknowns = estimator, logs, unknowns
        self._move = Mover(estimator.model)

    def __call__(self, theta: Vector, with_jacobian: bool = True) -> Innovations:
        with np.errstate(all="ignore"):
            parts = [part for log in self.logs for part in self._filter(log, theta, with_jacobian)]
        innovations = Innovations(*(np.concatenate(column) for column in zip(*parts, strict=True)))
        if not np.isfinite([innovations.cost, innovations.z_jacobian.sum()]).all():
            raise EvaluationError("the filter diverges")
        return innovations

    def refined(self, theta: Vector, innovations: Innovations) -> Innovations:
        """With the parameters' derivatives by differences, which also see their effect on the gain."""
        z_jacobian, log_std_jacobian = innovations.z_jacobian.copy(), innovations.log_std_jacobian.copy()
        for i in range(self.unknowns.n_levels, len(theta)):
            moved, step = theta.copy(), _DIFFERENCE * max(1.0, 0.1 * abs(theta[i]))
            moved[i] += step
            try:
                other = self(moved, with_jacobian=False)
            except EvaluationError:
                continue
            z_jacobian[:, i] = (other.z - innovations.z) / step
            log_std_jacobian[:, i] = (other.log_std - innovations.log_std) / step
        return Innovations(innovations.z, innovations.log_std, z_jacobian, log_std_jacobian)

    def _start(self, origin: Origin, theta: Vector) -> tuple[Point, Matrix, Matrix, Matrix]:
        prior, unknowns = origin.prior, self.unknowns
        loading = prior.loading.copy()
        dx = np.zeros((len(theta), len(loading)))
        dx[unknowns.n_levels + origin.entries] = (loading[:, origin.places] * unknowns.stds[origin.entries]).T
        loading[:, origin.places] = 0.0
        everything = [np.arange(len(loading))]
        P, dP = _scaled(loading @ prior.distribution.cov @ loading.T, everything, unknowns.prior_scale, theta)
        return prior.point.moved_to(prior.point.x + theta @ dx), P, dx, dP

    def _filter(
        self, log: Series, theta: Vector, with_jacobian: bool
    ) -> list[tuple[Vector, Vector, Matrix, Matrix]]:
        estimator, unknowns, model = self.estimator, self.unknowns, self.estimator.model
        noise, readout = estimator.process_noise, model.tags.readout
        all_R, all_dR = _scaled(estimator.sensor_cov, unknowns.sensors, 0, theta)
        W, dW = _scaled(noise.distribution.cov, unknowns.disturbances, len(unknowns.sensors), theta)
        point, P, dx, dP = self._start(log.origin, theta)
        tolerance, identity, loading = np.full(len(P), _TOLERANCE), np.eye(len(P)), None
        lower_half = np.tri(len(all_R)) - np.eye(len(all_R)) / 2
        found = []
        for dt, u, y in zip(
            np.diff(log.times, prepend=log.times[0]).tolist(), log.inputs, log.samples, strict=True
        ):
            for part in model.inputs_by_stride(point.u, u, count := strides(dt, model.sample_time)):
                point, F = model.linearize_step(point, part, dt / count, tolerance)
                G, drift, _ = noise.at(point)
                if G is not loading:
                    loading, Q, dQ = G, G @ W @ G.T, G @ dW @ G.T
                samples = dt / count / model.sample_time
                point, P = point.moved_to(point.x + samples * drift), predict_covariance(P, F, samples * Q)
                if with_jacobian:
                    dx, dP = dx.dot(F.T), F @ dP @ F.T + samples * dQ
            seen = (y == y).nonzero()[0]
            if not (size := len(seen)):
                continue
            point, values, jacobian = readout.linearize(point)
            H, innovation = jacobian[seen], y[seen] - values[seen] - estimator.sensor_mean[seen]
            R, dR = (all_R, all_dR) if size == len(y) else (all_R[seen][:, seen], all_dR[:, seen][:, :, seen])
            K, narrowed, whiten = condition(P, H, R)
            z, change = whiten.dot(innovation), identity
            with suppress(EvaluationError):
                point, P, _, _, change = self._move(point, K.dot(innovation), narrowed, P)
            dz = d_log_std = np.zeros((0, size))
            if with_jacobian:
                dPH, weighted = dP @ H.T, z.dot(whiten)
                dS = H @ dPH + dR
                d_root = whiten @ dS @ whiten.T * lower_half[:size, :size]
                dz, d_log_std = (
                    -dx.dot(whiten.dot(H).T) - d_root @ z,
                    d_root.diagonal(axis1=1, axis2=2).copy(),
                )
                A = identity - K.dot(H)
                dx = (dx.dot(A.T) + dPH @ weighted - (dS @ weighted).dot(K.T)).dot(change.T)
                dP = change @ (A @ dP @ A.T + K @ dR @ K.T) @ change.T
            found.append((z, -np.log(whiten.diagonal()), dz.T, d_log_std.T))
        return found
