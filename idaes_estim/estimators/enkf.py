"""An ensemble square-root Kalman filter that takes one sensor at a time, after Whitaker and Hamill (2002).

Time and memory grow with the number of members times the number of states.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import orth, solve_triangular

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.distributions.roots import square_root
from idaes_estim.errors import EstimationError, EvaluationError
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.batch import Cloud
from idaes_estim.model.blockwise import AnyMatrix, dense
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.localisation import EquationGraph, reach_of, taper
from idaes_estim.uncertainty.sampling import Fence, RandomKey, check_phases
from idaes_estim.uncertainty.setting import Setting

MOST_NUMBERS = 50_000_000

_MEMBERS_PER_STATE = 3  # With more, the draws can be given exact moments, and need no localisation.
_COLLAPSED = 0.3  # As a share of a standard deviation: what a bound may leave of it.
_REDRAWS, _PROJECTIONS, _RETREATS = 30, 8, 6
# The integration error allowed, as a share of each scaled state's standard deviation, and at the most.
_ERROR_SHARE, _MOST_ERROR, _MOST_ERROR_IF_LARGE = 1e-2, 1e-5, 1e-3


@stored_as("ensemble")
@dataclass(frozen=True, slots=True)
class Ensemble:
    """Every member is `ok`. `values` has a row of the output tags for each."""

    members: Cloud
    values: Matrix
    key: RandomKey


def _centred(rows: Matrix) -> tuple[Vector, Matrix]:
    # Measured from one row, so that a column on which all agree gains no variance by rounding.
    anomalies = rows - rows[0]
    shift = anomalies.mean(axis=0)
    anomalies -= shift
    return rows[0] + shift, anomalies


def _stds(anomalies: Matrix) -> Vector:
    return np.sqrt(np.einsum("ij,ij->j", anomalies, anomalies) / (len(anomalies) - 1))


def _basis(anomalies: Matrix) -> Matrix:
    """Orthonormal columns with the same span, whatever their scales."""
    return orth(anomalies / (_stds(anomalies) + 1e-300), 1e-9)


class EnsembleKalmanFilter(Estimator[Ensemble]):
    """Every member keeps the bounds. `localisation` is True, False, or a fixed reach in links."""

    keeps_bounds = True

    def __init__(
        self,
        model: CompiledModel,
        setting: Setting,
        n_members: int = 100,
        seed: int | None = 0,
        localisation: bool | int = True,
    ) -> None:
        super().__init__(model, setting)
        n = len(model.start.x)
        width = n + len(model.start.z) + len(model.tags.outputs) + len(self.bounds.lower)
        if n_members * width > MOST_NUMBERS:
            raise EstimationError(f"n_members: at most {MOST_NUMBERS // width:,} fit a plant of this size.")
        self._count, self._key = n_members, RandomKey.of(seed)
        self._is_ample = n_members > _MEMBERS_PER_STATE * n
        self.has_covariance &= self._is_ample
        self._localisation = not self._is_ample if localisation is True else localisation
        self._graphs: dict[Chart, EquationGraph] = {}
        self._fence = Fence(model.tags.readout, self.bounds)

    # What a belief means.

    def start(self) -> Ensemble:
        prior, (random, key) = self.prior, self._key.split()
        draws = self._matched(prior.sample(random, self._count), prior.root)
        members = Cloud.around(prior.point, prior.point.x + draws)
        if not self.avoids_covariance:  # With many bounds, hardly a draw keeps them all.
            fence = self._fence.within(self.bounds)
            members = fence.redrawn(*fence.read(members), lambda k: prior.sample(random, k), _REDRAWS)[0]
        return self._admitted(members, key)

    def to_factor(self, belief: Ensemble) -> tuple[Point, Matrix]:
        mean, anomalies = _centred(belief.members.x)
        return self._near(belief.members, anomalies).moved_to(mean), anomalies.T / math.sqrt(self._count - 1)

    def from_factor(self, point: Point, root: AnyMatrix) -> Ensemble:
        return self._drawn(point, root, self._key)

    def restated(self, belief: Ensemble, point: Point, cov: Matrix) -> Ensemble:
        return self._drawn(point, square_root(cov), belief.key)

    def to_gaussian(self, belief: Ensemble) -> tuple[Point, Matrix]:
        """Localised, or a smoother would take the ensemble's chance correlations for real."""
        point, root = self.to_factor(belief)
        cov = root @ root.T
        if not self._localisation:
            return point, cov
        stds, distances = np.sqrt(cov.diagonal()) + 1e-150, self._graph(point.chart).between_states()
        correlations = cov / stds / stds[:, None]
        weights = np.array([self._weights(*pair) for pair in zip(correlations, distances, strict=True)])
        root = square_root(cov * np.maximum(weights, weights.T))
        root *= (stds / (np.linalg.norm(root, axis=1) + 1e-150))[:, None]
        return point, root @ root.T

    def covariance_times(self, belief: Ensemble, vectors: Matrix) -> Matrix:
        if vectors.ndim > 1:
            return np.column_stack([self.covariance_times(belief, vector) for vector in vectors.T])
        point, root = self.to_factor(belief)
        product = root @ (vectors @ root)
        if not self._localisation:
            return product
        sizes = np.linalg.norm(root, axis=1) * np.linalg.norm(vectors @ root) + 1e-300
        distances = self._graph(point.chart).from_states(np.flatnonzero(vectors))
        return product * self._weights(product / sizes, distances)

    def outputs(self, belief: Ensemble) -> tuple[Vector, Vector]:
        mean, anomalies = _centred(belief.values)
        return self.bounds.clip(mean), _stds(anomalies)

    def moments(self, belief: Ensemble, quantities: Readout) -> tuple[Vector, Vector]:
        members, values = belief.members.read(quantities)
        if members.ok.sum() < 2:
            return super().moments(belief, quantities)
        mean, anomalies = _centred(values[members.ok])
        return mean, _stds(anomalies)

    # A step.

    def predict(self, belief: Ensemble, u: Vector, dt: float) -> Ensemble:
        random, key = belief.key.split()
        most = _MOST_ERROR_IF_LARGE if self.avoids_covariance else _MOST_ERROR
        tolerance = np.minimum(_ERROR_SHARE * _stds(_centred(belief.members.x)[1]) + 1e-9, most)
        members = belief.members.stepped(self.model, u, dt, tolerance)
        if 2 * members.ok.sum() < self._count:
            self.model.step(self.point(belief), u, dt)  # If it raises, it says why.
        members = self._refilled(members)
        anomalies = _centred(members.x)[1]
        noise, samples = self.process_noise.distribution, dt / self.model.sample_time
        loading = self.process_noise.loading(self._near(members, anomalies))
        draws = noise.sample(random, self._count) @ loading.T
        draws = self._matched(draws, loading @ self._noise_root, anomalies)
        x = members.x + samples * (loading @ noise.mean) + math.sqrt(samples) * draws
        return self._admitted(members.moved_to(x), key)

    def disturbed(self, belief: Ensemble, loading: AnyMatrix) -> Ensemble:
        (random, key), members = belief.key.split(), belief.members
        draws = random.standard_normal((self._count, loading.shape[1])) @ loading.T
        draws = self._matched(draws, loading, _centred(members.x)[1])
        return self._admitted(members.moved_to(members.x + draws), key)

    def correct(self, belief: Ensemble, y: Vector) -> Ensemble:
        seen = np.flatnonzero(~np.isnan(y))
        if not len(seen):
            return belief
        members, n, degrees = belief.members, belief.members.x.shape[1], self._count - 1
        # Whitened, the readings have independent noise of unit variance, so they can be taken in turn.
        root = np.linalg.cholesky(self.sensor_cov[np.ix_(seen, seen)])
        residuals = belief.values[:, seen] + self.sensor_mean[seen] - y[seen]
        mean, anomalies = _centred(np.hstack([members.x, solve_triangular(root, residuals.T, lower=True).T]))
        columns = np.append(np.arange(n), n + seen)
        for i, mixed in enumerate(root != 0):
            sensed = anomalies[:, n + i].copy()
            variance = sensed.dot(sensed) / degrees
            covariances, weights = sensed @ anomalies / degrees, np.ones(len(mean))
            if self._localisation:
                distances = self._graph(members.base.chart).from_sensors[seen[mixed]].min(axis=0)[columns]
                correlations = covariances / (_stds(anomalies) * math.sqrt(variance) + 1e-300)
                weights = self._weights(correlations, distances)
            gain = weights * covariances / (variance + 1)
            mean -= gain * mean[n + i]
            anomalies -= np.outer(sensed, gain / (1 + math.sqrt(1 / (variance + 1))))
            if not self._is_ample:
                # A chance correlation narrows the ensemble by as much as it adds to the error.
                anomalies *= np.sqrt(1 + 2 * weights * variance / (variance + 1) / degrees)
        corrected = self._admitted(members.moved_to(mean[:n] + anomalies[:, :n]), belief.key)
        if members.base.chart.can_change_phase:
            check_phases(members, y - self.sensor_mean, self.sensor_cov, *self.outputs(corrected))
        return corrected

    # Localisation.

    def _graph(self, chart: Chart) -> EquationGraph:
        if chart not in self._graphs:
            self._graphs[chart] = EquationGraph(self.model, chart)
        return self._graphs[chart]

    def _weights(self, correlations: Vector, distances: Vector) -> Vector:
        if self._localisation is True:
            return taper(distances, reach_of(correlations, distances, self._count))
        return taper(distances, self._localisation)

    # Draws, and keeping the members where the model has a value.

    @cached_property
    def _noise_root(self) -> AnyMatrix:
        root = self.process_noise.distribution.root
        return root if self.avoids_covariance else dense(root)

    def _drawn(self, point: Point, root: AnyMatrix, key: RandomKey) -> Ensemble:
        random, key = key.split()
        draws = self._matched(random.standard_normal((self._count, root.shape[1])) @ root.T, root)
        return self._admitted(Cloud.around(point, point.x + draws), key)

    def _matched(self, draws: Matrix, root: AnyMatrix, anomalies: Matrix | None = None) -> Matrix:
        """The draws with a mean of zero, and the variances of `root`.

        Given enough members, they get its covariance too, and no correlation with the `anomalies`.
        """
        draws = _centred(draws)[1]
        stds = np.sqrt((root**2).sum(axis=1))
        if not self._is_ample:
            return draws * (stds / (_stds(draws) + 1e-300))
        if anomalies is not None:
            basis = _basis(anomalies)
            draws = draws - basis @ (basis.T @ draws)
        # The nearest such draws, so that a mixture keeps its shape.
        left, sizes, right = np.linalg.svd(draws / (stds + 1e-300), full_matrices=False)
        real = sizes > 1e-9 * sizes[0]
        white = math.sqrt(self._count - 1) * left[:, real] @ right[real]
        return white @ square_root(dense(root @ root.T)).T

    def _near(self, members: Cloud, anomalies: Matrix) -> Point:
        """The member nearest to the mean, whose algebraic unknowns are a good guess there."""
        return members.point(int((anomalies**2 @ (1 / (_stds(anomalies) ** 2 + 1e-300))).argmin()))

    def _refilled(self, members: Cloud) -> Cloud:
        """With copies of good members in the place of those that have failed."""
        good = np.flatnonzero(members.ok)
        if 2 * len(good) < self._count:
            raise EvaluationError(
                "most of the ensemble is outside the bounds or where the model has no value"
            )
        return members if len(good) == self._count else members.take(np.resize(good, self._count))

    def _admitted(self, members: Cloud, key: RandomKey, keeps_spread: bool = True) -> Ensemble:
        """The belief with every member inside the bounds, and where the model has a value."""
        fence, mean = self._fence.within(self.bounds), _centred(members.x)[0]
        members, values = fence.read(replace(members, ok=np.ones(self._count, bool)))
        for _ in range(_RETREATS):
            if not (failed := ~members.ok).any():
                break
            x = np.where(failed[:, None], (members.x + mean) / 2, members.x)
            members, values = fence.read(replace(members, x=x, ok=np.ones(self._count, bool)))
        if not fence.inside(members, values).all():
            anomalies, readable, before = _centred(members.x)[1], members.ok, values
            if self._is_ample and not self.avoids_covariance:
                members, values = fence.projected(members, values, anomalies.T @ anomalies)
                members, values = fence.read(replace(members, ok=readable))
            members, values = fence.clipped(members, values, _stds(anomalies) ** 2, _PROJECTIONS)
            members, values = fence.read(self._refilled(members))
            if (
                keeps_spread
                and (_stds(_centred(values)[1]) < _COLLAPSED * _stds(_centred(before[readable])[1])).any()
            ):
                # All were past a bound, and now agree. Centred on it, half of them stay inside.
                return self._admitted(members.moved_to(_centred(members.x)[0] + anomalies), key, False)
        return Ensemble(members, values[:, : len(self.model.tags.outputs)].copy(), key)
