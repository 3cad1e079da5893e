"""The Gaussian sum filter: an EKF for each combination of components, within bounds and under a cap."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_ndtr

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.distributions import Distribution, Gaussian, overall_moments
from idaes_estim.errors import EstimationError, EvaluationError
from idaes_estim.estimators.base import Estimator, stds_of
from idaes_estim.estimators.kalman import condition, predict_covariance, state_tolerance
from idaes_estim.estimators.mixtures import Terms, reduce
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.correction import Mover
from idaes_estim.uncertainty.flowsheet_bounds import Bounds
from idaes_estim.uncertainty.projection import LinearBounds
from idaes_estim.uncertainty.setting import JointDistribution, Setting
from idaes_estim.uncertainty.truncation import (
    BoundedBelief,
    constrain_prediction,
    constrain_update,
    truncate_prior,
)

MOST_NUMBERS = 5_000_000

# Within a step there may be this many times the cap, so that little is merged before the readings are seen.
_HEADROOM = 4


@stored_as("mixture component", renamed={"slopes": "jacobian"})
class Component(NamedTuple):
    """`values` and `jacobian` are those of the output tags, and then of the bounded quantities."""

    point: Point
    bounded: BoundedBelief
    values: Vector
    jacobian: Matrix


@stored_as("mixture")
@dataclass(frozen=True, slots=True)
class Mixture:
    """All components are in one chart."""

    weights: Vector
    components: tuple[Component, ...]

    def terms(self) -> Terms:
        means = np.array([component.point.x for component in self.components])
        covs = np.array([component.bounded.cov for component in self.components])
        return Terms(self.weights, means, covs, np.arange(len(means)))


class GaussianSumFilter(Estimator[Mixture]):
    """It uses the prior and the noise as given, and applies AGS-EKF's rule for bounds to each component."""

    keeps_bounds = uses_mixtures = True

    def __init__(
        self, model: CompiledModel, setting: Setting, max_components: int = 8, min_weight: float = 1e-6
    ) -> None:
        super().__init__(model, setting)
        if max_components > (most := max(MOST_NUMBERS // len(model.start.x) ** 2, 8)):
            raise EstimationError(f"max_components: at most {most} fit a plant of this size.")
        self._most, self._least_weight = max_components, min_weight
        self.move, self._outputs = Mover(model, self.bounds), len(model.tags.outputs)
        self._process, self._sensors = _parted(self.process_noise.distribution), _parted(setting.sensor_noise)

    def within(self, bounds: Bounds) -> Self:
        other = super().within(bounds)
        other.move = self.move.within(bounds)
        return other

    def start(self) -> Mixture:
        point, n = self.prior.point, len(self.prior.point.x)
        terms = Terms(np.ones(1), point.x[None], np.zeros((1, n, n)), np.zeros(1, int))
        terms = self._plus(terms, self.prior.loading[None], _parted(self.prior.distribution))
        return self._truncated(point, terms)

    def from_gaussian(self, point: Point, cov: Matrix) -> Mixture:
        return self._truncated(point, Terms(np.ones(1), point.x[None], cov[None], np.zeros(1, int)))

    def to_gaussian(self, belief: Mixture) -> tuple[Point, Matrix]:
        mean, cov = overall_moments(*belief.terms()[:3])
        return belief.components[belief.weights.argmax()].point.moved_to(mean), cov

    def outputs(self, belief: Mixture) -> tuple[Vector, Vector]:
        values = np.array([part.values[: self._outputs] for part in belief.components])
        stds = np.array([stds_of(p.jacobian[: self._outputs], p.bounded.cov) for p in belief.components])
        mean = values[0] + belief.weights.dot(values - values[0])
        std = np.sqrt(belief.weights.dot(stds * stds + (values - mean) ** 2))
        return self.bounds.clip(mean), std

    def is_held_back(self, belief: Mixture) -> bool:
        return bool(belief.components[belief.weights.argmax()].bounded.pull.any())

    def disturbed(self, belief: Mixture, loading: Matrix) -> Mixture:
        added = loading.dot(loading.T)

        def wider(bounded: BoundedBelief) -> BoundedBelief:
            cov = bounded.cov + added
            share = bounded.share * bounded.cov.diagonal() / (cov.diagonal() + 1e-300)
            return BoundedBelief(bounded.mean, cov, share, np.zeros(len(cov)))

        return Mixture(
            belief.weights, tuple(part._replace(bounded=wider(part.bounded)) for part in belief.components)
        )

    def predict(self, belief: Mixture, u: Vector, dt: float) -> Mixture:
        if len(belief.weights) > self._most:
            belief = self._capped(
                belief, belief.terms(), lambda old, mean, cov: old.bounded._replace(mean=mean, cov=cov)
            )
        samples, (order, points, transitions) = dt / self.model.sample_time, self._stepped(belief, u, dt)
        G, drift, Q = (np.array(part) for part in zip(*map(self.process_noise.at, points), strict=True))
        F, before = np.array(transitions), belief.terms().take(order)
        means = np.array([point.x for point in points]) + samples * drift
        terms = Terms(before.weights, means, predict_covariance(before.covs, F), np.arange(len(order)))

        def settle(origin: int, mean: Vector, cov: Matrix) -> Component:
            old = belief.components[order[origin]].bounded
            near = self._at(points[origin].moved_to(mean), old._replace(mean=mean, cov=cov))
            bounded = constrain_prediction(old, mean, cov, self._bounds(near), F[origin], samples * Q[origin])
            return self._settled(near, bounded)

        return _gathered(self._plus(terms, math.sqrt(samples) * G, self._process), settle)

    def correct(self, belief: Mixture, y: Vector) -> Mixture:
        if np.isnan(y).all():
            return belief
        terms = before = belief.terms()
        H = np.array([part.jacobian[: len(y)] for part in belief.components])
        residuals = y - np.array([part.values[: len(y)] for part in belief.components])
        surprise = np.nan_to_num(np.abs(belief.weights.dot(residuals) - self.sensor_mean))
        surprise = surprise / np.sqrt(self.sensor_cov.diagonal())
        # An outlier goes first, so that it is not blamed on the sensors that it disagrees with.
        for places, noise in sorted(self._sensors, key=lambda group: -surprise[group[0]].max()):
            seen = ~np.isnan(y[places])
            if seen.any():
                terms = reduce(terms, _HEADROOM * self._most, 0.0)
                rows = np.ix_(terms.origins, places[seen])
                moves = terms.means - before.means[terms.origins]
                left = residuals[rows] - (H[rows] @ moves[:, :, None])[:, :, 0]
                terms = _updated(terms, H[rows], left, noise, np.flatnonzero(seen))

        def bound(old: Component, mean: Vector, cov: Matrix) -> BoundedBelief:
            return constrain_update(old.bounded, mean, cov, self._bounds(old).shifted(mean - old.point.x))

        return self._capped(belief, terms, bound)

    def _stepped(self, belief: Mixture, u: Vector, dt: float) -> tuple[Indices, list[Point], list[Matrix]]:
        """The components that can take the step, their ends in the heaviest's chart, and the Jacobians."""
        points: list[Point] = []
        order, transitions, errors = [], [], []
        for i in np.argsort(-belief.weights, kind="stable").tolist():
            stds = np.sqrt(np.abs(belief.components[i].bounded.cov.diagonal()))
            allowed = state_tolerance(stds, most=1e-6)
            try:
                point, F = self.model.linearize_step(belief.components[i].point, u, dt, allowed)
                if points and point.chart is not points[0].chart:
                    point, change = self.model.in_chart(point, points[0].chart)
                    F = change.dot(F)
            except EvaluationError as error:
                errors.append(error)
                continue
            order.append(i)
            points.append(point)
            transitions.append(F)
        if not order:
            raise errors[0]
        return np.array(order), points, transitions

    def _plus(self, terms: Terms, loadings: Matrix, groups: list[tuple[Indices, Distribution]]) -> Terms:
        """After each term gains `loadings[origin] @ (e - mean of e)`."""
        for places, noise in groups:
            G, n = loadings[terms.origins][:, None, :, places], terms.means.shape[1]
            means = terms.means[:, None] + (G @ (noise.means - noise.mean)[:, :, None])[..., 0]
            covs = terms.covs[:, None] + G @ noise.covs @ G.transpose(0, 1, 3, 2)
            weights, origins = (
                np.outer(terms.weights, noise.weights),
                terms.origins.repeat(len(noise.weights)),
            )
            terms = Terms(weights.ravel(), means.reshape(-1, n), covs.reshape(-1, n, n), origins)
            terms = reduce(terms, _HEADROOM * self._most, 0.0)
        return terms

    def _truncated(self, point: Point, terms: Terms) -> Mixture:
        """Each term within the bounds, and weighed by the share of it that was."""
        bounds = self._bounds(self._at(point, BoundedBelief(point.x, terms.covs[0], point.x, point.x)))
        logs = [
            _log_share_inside(bounds.shifted(mean - point.x), cov)
            for mean, cov in zip(terms.means, terms.covs, strict=True)
        ]

        def settle(_: int, mean: Vector, cov: Matrix) -> Component:
            near = self._at(point.moved_to(mean), BoundedBelief(mean, cov, mean, mean))
            return self._settled(near, truncate_prior(mean, cov, self._bounds(near)))

        weights = terms.weights * np.exp(np.array(logs) - max(logs))
        return _gathered(terms._replace(weights=weights).take(weights > 0), settle)

    def _capped(
        self, belief: Mixture, terms: Terms, bound: Callable[[Component, Vector, Matrix], BoundedBelief]
    ) -> Mixture:
        def settle(origin: int, mean: Vector, cov: Matrix) -> Component:
            return self._settled(belief.components[origin], bound(belief.components[origin], mean, cov))

        return _gathered(reduce(terms, self._most, self._least_weight), settle)

    def _at(self, point: Point, bounded: BoundedBelief) -> Component:
        point, values, jacobian = self.move.watched.linearize(point)
        return Component(point, bounded._replace(mean=point.x), values, jacobian)

    def _bounds(self, component: Component) -> LinearBounds:
        n, limits = self._outputs, self.bounds
        return LinearBounds(component.values[n:], component.jacobian[n:], limits.lower, limits.upper)

    def _settled(self, near: Component, bounded: BoundedBelief) -> Component:
        """The component at the bounded mean, or as far towards it as the model has a value."""
        if bounded.mean is near.point.x:
            return near._replace(bounded=bounded)
        moved = self.move(near.point, bounded.mean - near.point.x, bounded.cov, near.bounded.cov)
        bounded = bounded._replace(mean=moved.point.x, cov=moved.cov)
        return Component(moved.point, bounded, moved.values, moved.jacobian)


def _parted(joint: JointDistribution) -> list[tuple[Indices, Distribution]]:
    """The groups of a joint distribution, with all the Gaussian ones first and as one."""
    mixed = [(places, d) for places, d in joint.groups if len(d.weights) > 1]
    plain = np.concatenate([np.arange(0), *(places for places, d in joint.groups if len(d.weights) == 1)])
    if not len(plain):
        return mixed
    return [(plain, Gaussian(joint.mean[plain], cov=joint.cov[np.ix_(plain, plain)])), *mixed]


def _updated(terms: Terms, H: Matrix, residuals: Matrix, noise: Distribution, seen: Indices) -> Terms:
    """A Kalman update of each term for each component of the noise, weighed by its likelihood."""
    n, R = terms.means.shape[1], noise.covs[:, seen][:, :, seen]
    K, covs, whiteners = condition(terms.covs[:, None].repeat(len(R), axis=1), H[:, None], R)
    r = (residuals[:, None] - noise.means[:, seen])[..., None]
    with np.errstate(all="ignore"):
        fits = np.log(whiteners.diagonal(0, 2, 3)).sum(axis=2) - np.square(whiteners @ r).sum(axis=(2, 3)) / 2
        logs = (np.log(terms.weights)[:, None] + np.log(noise.weights) + fits).ravel()
    if not math.isfinite(logs.max()):
        raise EvaluationError("the readings are impossible for every component")
    means = terms.means[:, None] + (K @ r)[..., 0]
    origins = terms.origins.repeat(len(noise.weights))
    weights = np.exp(logs - logs.max())
    return Terms(weights / weights.sum(), means.reshape(-1, n), covs.reshape(-1, n, n), origins)


def _gathered(terms: Terms, settle: Callable[[int, Vector, Matrix], Component]) -> Mixture:
    """A term at which the model has no value is dropped, unless all are."""
    weights, components, errors = [], [], []
    for weight, mean, cov, origin in zip(*terms, strict=True):
        try:
            components.append(settle(origin, mean, cov))
            weights.append(weight)
        except EvaluationError as error:
            errors.append(error)
    if not components:
        raise errors[0]
    return Mixture(np.array(weights) / sum(weights), tuple(components))


def _log_share_inside(bounds: LinearBounds, cov: Matrix) -> float:
    """As if the bounds were independent."""
    stds = stds_of(bounds.rows, cov) + 1e-9 * np.abs(bounds.values) + 1e-100
    return float(log_ndtr(np.array([bounds.values - bounds.lo, bounds.hi - bounds.values]) / stds).sum())
