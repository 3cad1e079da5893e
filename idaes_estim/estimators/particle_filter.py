"""A regularised bootstrap particle filter, which takes in a sharp likelihood by stages."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.distributions.roots import square_root
from idaes_estim.errors import EstimationError, EvaluationError
from idaes_estim.estimators.base import Estimator
from idaes_estim.estimators.kalman import state_tolerance
from idaes_estim.model.batch import Cloud, step_cloud
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.flowsheet_bounds import Bounds
from idaes_estim.uncertainty.sampling import (
    Fence,
    RandomKey,
    check_phases,
    gaussian_draws,
    squared_distance,
    weighted_moments,
)
from idaes_estim.uncertainty.setting import JointDistribution, Setting

MOST_NUMBERS = 50_000_000

# Effective sample sizes, as shares of all: resample below the first, and use stages below the second.
_RESAMPLE_BELOW, _STAGES_BELOW = 0.5, 0.2
_MOST_STAGES = 50
# A cloud that has moved this many standard deviations in one update has run out of tail, and would shrink
# to a point on the way. From then on its copies are parted by Metropolis moves.
_FAR = 1.5
_REDRAWS = 50
_FEWEST = 3


@stored_as("particles")
@dataclass(frozen=True, slots=True)
class Particles:
    """`values` has the output tags, and then the bounded quantities. A failed particle has no weight."""

    base: Point
    x: Matrix
    z: Matrix
    step: Vector
    weights: Vector
    values: Matrix
    key: RandomKey

    @classmethod
    def of(cls, cloud: Cloud, weights: Vector, values: Matrix, key: RandomKey) -> "Particles":
        return cls(cloud.base, cloud.x, cloud.z, cloud.step, weights, values, key)

    @property
    def cloud(self) -> Cloud:
        return Cloud(self.base, self.x, self.z, self.step, self.weights > 0)


def systematic(weights: Vector, offset: float) -> Indices:
    """The parent of each new particle, for an `offset` drawn from [0, 1)."""
    edges = np.cumsum(weights)
    marks = (np.arange(len(weights)) + offset) * (edges[-1] / len(weights))
    return np.minimum(np.searchsorted(edges, marks, side="right"), np.flatnonzero(weights)[-1])


def log_likelihood(noise: JointDistribution, residuals: Matrix) -> Vector:
    """Of each row, up to a constant. A column of NaN is a sensor that was not sampled."""
    total = np.zeros(len(residuals))
    for places, distribution in noise.groups:
        seen = ~np.isnan(residuals[0, places])
        if seen.any():
            roots = np.linalg.cholesky(distribution.covs[:, seen][:, :, seen])
            with np.errstate(all="ignore"):
                offsets = residuals[:, places[seen]].T - distribution.means[:, seen, None]
                scores = np.linalg.inv(roots) @ offsets
                heights = np.log(distribution.weights) - np.log(roots.diagonal(0, 1, 2)).sum(axis=1)
                total += np.logaddexp.reduce(heights[:, None] - 0.5 * (scores * scores).sum(axis=1), axis=0)
    return total


def _effective(weights: Vector) -> float:
    return 1 / (len(weights) * weights.dot(weights))


def _reweighed(weights: Vector, logs: Vector) -> Vector:
    with np.errstate(all="ignore"):
        logs = np.where(weights > 0, np.log(weights) + logs, -np.inf)
    if not math.isfinite(logs.max()):
        raise EvaluationError("the readings are impossible for every particle")
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()


class BootstrapFilter(Estimator[Particles]):
    """It uses the noise as given. Its prior is truncated at bounds, and process noise is cut short there."""

    keeps_bounds = uses_mixtures = True

    def __init__(
        self, model: CompiledModel, setting: Setting, n_particles: int = 1000, seed: int | None = 0
    ) -> None:
        super().__init__(model, setting)
        limits, n = self.bounds, len(model.start.x)
        width = n + len(model.start.z) + len(model.tags.outputs) + len(limits.lower)
        if n_particles * width > MOST_NUMBERS:
            raise EstimationError(f"n_particles: at most {MOST_NUMBERS // width:,} fit a plant of this size.")
        self._count, self._key, self._fence = (
            n_particles,
            RandomKey.of(seed),
            Fence(model.tags.readout, limits),
        )
        # The width of kernel that is best for a Gaussian density.
        self._bandwidth = (4 / (n_particles * (n + 2))) ** (1 / (n + 4))

    def start(self) -> Particles:
        prior, (random, key) = self.prior, self._key.split()

        def draw(count: int) -> Matrix:
            return (
                prior.point.x
                + (prior.distribution.sample(random, count) - prior.distribution.mean) @ prior.loading.T
            )

        return self._drawn(prior.point, prior.cov, draw, key)

    def from_gaussian(self, point: Point, cov: Matrix) -> Particles:
        random, key = self._key.split()
        return self._drawn(point, cov, gaussian_draws(point.x, cov, random), key)

    def within(self, bounds: Bounds) -> Self:
        other = super().within(bounds)
        other._fence = self._fence.within(bounds)
        return other

    def disturbed(self, belief: Particles, loading: Matrix) -> Particles:
        (random, key), added = belief.key.split(), loading.dot(loading.T)
        pushes = random.standard_normal((len(belief.x), loading.shape[1])) @ loading.T
        cloud, values = self._fence.projected(
            *self._fence.read(belief.cloud.moved_to(belief.x + pushes)), added
        )
        return Particles.of(cloud, self._surviving(belief.weights, cloud), values, key)

    def to_gaussian(self, belief: Particles) -> tuple[Point, Matrix]:
        mean, cov = weighted_moments(belief.weights, belief.x)
        return belief.cloud.point(int(belief.weights.argmax())).moved_to(mean), cov

    def outputs(self, belief: Particles) -> tuple[Vector, Vector]:
        values, weights = belief.values[:, : len(self.bounds.lowest)], belief.weights
        origin = values[weights.argmax()]
        offsets = values - origin
        shift = weights.dot(offsets)
        offsets -= shift
        return self.bounds.clip(origin + shift), np.sqrt(weights.dot(offsets * offsets))

    def predict(self, belief: Particles, u: Vector, dt: float) -> Particles:
        if _effective(belief.weights) < _RESAMPLE_BELOW:
            belief = self._resampled(belief)
        (random, key), weights = belief.key.split(), belief.weights
        centre, cov = self.to_gaussian(belief)
        allowed = state_tolerance(np.sqrt(cov.diagonal()), most=1e-4, share=1e-2)
        cloud = step_cloud(self.model, belief.cloud, u, dt, allowed)
        if cloud.ok.sum() < _FEWEST:
            self.model.step(centre, u, dt)  # If it raises, it says why.
        weights = self._surviving(weights, cloud)
        cloud = cloud.moved_to(np.where(cloud.ok[:, None], cloud.x, cloud.x[weights.argmax()]))
        mean, cov = weighted_moments(weights, cloud.x)
        distances = np.where(cloud.ok, ((cloud.x - mean) ** 2).dot(1 / (cov.diagonal() + 1e-300)), np.inf)
        G, drift, Q = self.process_noise.at(cloud.point(int(distances.argmin())))
        samples, noise = dt / self.model.sample_time, self.process_noise.distribution
        pushes = samples * drift + math.sqrt(samples) * (noise.sample(random, len(cloud)) - noise.mean) @ G.T
        # The cloud's own spread gives a direction where the model, and not the noise, has crossed a bound.
        cloud, values = self._fence.projected(
            *self._fence.read(cloud.moved_to(cloud.x + pushes)), samples * Q + 1e-6 * cov
        )
        return Particles.of(cloud, self._surviving(weights, cloud), values, key)

    def correct(self, belief: Particles, y: Vector) -> Particles:
        if np.isnan(y).all():
            return belief
        corrected = self._in_stages(belief, y)
        if belief.base.chart.can_change_phase:
            check_phases(belief.cloud, y - self.sensor_mean, self.sensor_cov, *self.outputs(corrected))
        return corrected

    def _in_stages(self, belief: Particles, y: Vector) -> Particles:
        left, travelled = 1.0, 0.0
        from_prediction = squared_distance(*weighted_moments(belief.weights, belief.x))

        def fit(values: Matrix) -> Vector:
            return log_likelihood(self.setting.sensor_noise, y - values[:, : len(y)])

        def posterior_so_far(x: Matrix, values: Matrix) -> Vector:
            return (1 - left) * fit(values) - from_prediction(x) / 2

        for _ in range(_MOST_STAGES):
            logs = fit(belief.values)
            weights = _reweighed(belief.weights, left * logs)
            if _effective(weights) >= _STAGES_BELOW and _effective(weights) * len(weights) >= _FEWEST:
                belief, left = replace(belief, weights=weights), 0.0
                return self._renewed(belief, posterior_so_far) if travelled > _FAR else belief
            power = _bearable_power(belief.weights, logs, left)
            weights, left = _reweighed(belief.weights, power * logs), left - power
            mean, std = self.outputs(belief)
            belief = replace(belief, weights=weights)
            shift = np.abs(self.outputs(belief)[0] - mean)
            travelled += (shift / (std + 1e-12 * np.abs(mean) + 1e-300)).max()
            belief = self._renewed(belief, posterior_so_far) if travelled > _FAR else self._resampled(belief)
        raise EvaluationError(
            "the particles collapsed, as the readings are far from all of them; "
            "check the sensors, or raise `process_noise` or `n_particles`"
        )

    def _drawn(self, point: Point, cov: Matrix, draw: Callable[[int], Matrix], key: RandomKey) -> Particles:
        cloud, values = self._fence.drawn(point, draw, self._count, _REDRAWS, cov)
        return Particles.of(cloud, self._surviving(np.ones(self._count), cloud), values, key)

    def _surviving(self, weights: Vector, cloud: Cloud) -> Vector:
        weights = weights * cloud.ok
        if np.count_nonzero(weights) < _FEWEST:
            raise EvaluationError(
                "the particles collapsed: nearly all are outside the bounds or where the model has no value"
            )
        return weights / weights.sum()

    def _resampled(self, belief: Particles) -> Particles:
        """Copies are parted by a narrow kernel, and drawn in so that the mean and covariance stay."""
        (random, key), h = belief.key.split(), self._bandwidth
        mean, cov = weighted_moments(belief.weights, belief.x)
        parents = systematic(belief.weights, random.random())
        copies = belief.cloud.take(parents)
        jitter = h * random.standard_normal(copies.x.shape).dot(square_root(cov).T)
        offsets = math.sqrt(1 - h * h) * (copies.x - mean) + jitter
        cloud, values = self._fence.read(copies.moved_to(mean + (offsets - offsets.mean(axis=0))))
        outside = ~self._fence.inside(cloud, values)
        if outside.any():
            cloud = cloud.with_rows(outside, copies.take(outside))
            values[outside] = belief.values[parents[outside]]
        return Particles.of(cloud, np.full(len(cloud), 1 / len(cloud)), values, key)

    def _renewed(self, belief: Particles, log_density: Callable[[Matrix, Matrix], Vector]) -> Particles:
        """Copies are parted by Metropolis moves, whose errors do not add up as a wide kernel's would."""
        random, key = belief.key.split()
        moments, parents = (
            weighted_moments(belief.weights, belief.x),
            systematic(belief.weights, random.random()),
        )
        copies = belief.cloud.take(parents), belief.values[parents]
        cloud, values = self._fence.stirred(*copies, log_density, moments, random)
        return Particles.of(cloud, np.full(len(cloud), 1 / len(cloud)), values, key)


def _bearable_power(weights: Vector, logs: Vector, most: float) -> float:
    """The power of the likelihood that halves the effective sample size, by bisection on its logarithm."""
    wanted, low, high = 0.5 * _effective(weights), -50.0, 0.0
    for _ in range(10):
        middle = (low + high) / 2
        if _effective(_reweighed(weights, most * math.exp(middle) * logs)) >= wanted:
            low = middle
        else:
            high = middle
    return most * math.exp(low)
