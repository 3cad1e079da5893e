"""Carrying a prior or noise from the user's variables over to the states that the compiler chose.

The variables named are completed to a set of coordinates with physical ones: parameters, temperatures,
pressures, compositions and sizes. A change in a named variable then holds the other coordinates still, so a
kelvin of noise on a tank's temperature leaves its pressure alone, whatever that does to its holdups.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.errors import EstimationError, EvaluationError, listing
from idaes_estim.model.blockwise import AnyMatrix, blocks, dense
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.linear import independent_rows
from idaes_estim.model.readout import Readout
from idaes_estim.uncertainty.setting import JointDistribution, Uncertain

# Standard deviations where none is given, as shares of a variable's value at the start.
DEFAULT_STD = 0.1
DEFAULT_TEMPERATURE_STD = 0.01
# The default process noise per sample, as a share of that standard deviation.
DEFAULT_NOISE = 0.01

_INDEPENDENT = 1e-5
# In its own standard deviations, how far a prior's mean may be from every value that the model can give.
_MOST_RESIDUAL = 4.0


def complete(model: CompiledModel, point: Point, named: Readout) -> Indices:
    """Places of the variables that, with the `named` ones, determine the state."""
    jacobian = model.everything.linearize_sparsely(point)[2] / model.variables.scale[:, None]
    given = model.without_time(named.linearize_sparsely(point)[2])
    # A tenth of the absolute pressure under a shallow liquid would be many times all that the vessel holds.
    telling = (jacobian * jacobian).sum(axis=1) > DEFAULT_STD**2
    telling[model.variables.temperatures] = True
    physical = [tier[telling[tier]] for tier in model.variables.physical]
    tiers = [model.variables.parameters, *physical, point.chart.states]
    if isinstance(jacobian, np.ndarray):
        return _completing_rows(jacobian, dense(given), tiers)
    candidates = np.concatenate(tiers).astype(int)
    ranks = np.repeat(np.arange(len(tiers)), [len(tier) for tier in tiers])
    both, chosen = sparse.vstack([sparse.csr_array(jacobian)[candidates], given], format="csr"), []
    for rows, columns in blocks(both):
        block, own = both[rows][:, columns].toarray(), rows[rows < len(candidates)]
        by_tier = [np.flatnonzero(ranks[own] == rank) for rank in range(len(tiers))]
        chosen.append(own[_completing_rows(block[: len(own)], block[len(own) :], by_tier)])
    return candidates[np.sort(np.concatenate(chosen))]


def _completing_rows(jacobian: Matrix, given: Matrix, tiers: list[Indices]) -> Indices:
    _, strengths, span = np.linalg.svd(_unit_rows(given), full_matrices=False)
    # A variable that barely responds, such as the density of water, would make a poor coordinate.
    jacobian = jacobian / np.maximum(np.linalg.norm(jacobian, axis=1, keepdims=True), 1.0)
    return independent_rows(jacobian, tiers, span[strengths > _INDEPENDENT], _INDEPENDENT)


def default_std(model: CompiledModel, places: Indices) -> Vector:
    variables = model.variables
    size = np.abs(model.everything.values(model.start)[1][places])
    size = np.where(size > 1e-3 * variables.scale[places], size, variables.scale[places])
    if variables.n_known:
        size[np.isin(places, variables.parameters[-variables.n_known :])] = 0.0
    return size * np.where(np.isin(places, variables.temperatures), DEFAULT_TEMPERATURE_STD, DEFAULT_STD)


def _unit_rows(matrix: Matrix) -> Matrix:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-300)


def _invert(jacobian: AnyMatrix, stds: Vector) -> AnyMatrix:
    """The change of state for a change of each coordinate.

    If more are named than there are states, as all mole fractions may be, they are reconciled by their stds.
    """
    if not isinstance(jacobian, np.ndarray):
        rows, columns = zip(*blocks(jacobian), strict=True)
        parts = [_invert(jacobian[r][:, c].toarray(), stds[r]) for r, c in zip(rows, columns, strict=True)]
        inverse = sparse.block_diag(list(map(sparse.csr_array, parts)), format="csr")
        return inverse[np.argsort(np.concatenate(columns))][:, np.argsort(np.concatenate(rows))]
    norms = np.linalg.norm(jacobian, axis=1)
    if jacobian.shape[0] == jacobian.shape[1]:
        try:
            return np.linalg.inv(jacobian / norms[:, None]) / norms
        except np.linalg.LinAlgError:
            raise EvaluationError(
                "the variables given a prior or noise do not determine the state here"
            ) from None
    relative = stds / np.maximum(norms, 1e-300)
    weights = 1 / (
        np.maximum(norms, 1e-300) * np.maximum(relative, 1e-6 * (relative.max(initial=0.0) or 1.0))
    )
    return np.linalg.pinv(jacobian * weights[:, None]) * weights


@dataclass(frozen=True)
class Prior:
    """The state is `point.x + loading @ (e - distribution.mean)`, with e drawn from `distribution`."""

    point: Point
    sparse_loading: AnyMatrix
    distribution: JointDistribution

    @cached_property
    def loading(self) -> Matrix:
        return dense(self.sparse_loading)

    @property
    def root(self) -> AnyMatrix:
        """R with R Rᵀ = `cov`. It is sparse for a large plant."""
        return self.sparse_loading @ self.distribution.root

    def sample(self, random: np.random.Generator, count: int) -> Matrix:
        """A row for each draw of x."""
        draws = self.distribution.sample(random, count) - self.distribution.mean
        return self.point.x + draws @ self.sparse_loading.T

    @property
    def cov(self) -> Matrix:
        return self.loading @ self.distribution.cov @ self.loading.T


def place_prior(model: CompiledModel, given: Uncertain) -> Prior:
    """Whatever `given` leaves open starts at the flowsheet's initial condition, with the default prior."""
    named = given.quantities
    if (prior := _prior_with(model, given, complete(model, model.start, named))) is not None:
        return prior
    # A flow that mostly follows the inputs says too little of the state to stand for a part of it.
    led = model.responds(named)[1]
    if led.any():
        prior = _prior_with(model, given, complete(model, model.start, named.select(np.flatnonzero(~led))))
    if prior is not None:
        residuals = np.abs(named.values(prior.point)[1] - given.distribution.mean)
        if (residuals <= _MOST_RESIDUAL * given.distribution.std)[led].all():
            return prior
    raise EstimationError(
        f"prior: the model has no state at which {listing(named.names)} take these means"
        f"{', with the inputs at their values in the flowsheet' if led.any() else ''}. "
        "Check their units, or move them nearer to the flowsheet's initial condition."
    )


def _prior_with(model: CompiledModel, given: Uncertain, rest: Indices) -> Prior | None:
    """With the default prior on the variables at `rest`."""
    values = model.everything.values(model.start)[1][rest]
    joint = given.distribution + JointDistribution.independent(values, default_std(model, rest))
    coordinates = given.quantities + model.readout_of(rest)
    found = reach(coordinates, model.start, joint.mean, joint.std)
    return None if found is None else Prior(*found, joint)


def reach(
    coordinates: Readout, point: Point, target: Vector, stds: Vector, most_failures: float = np.inf
) -> tuple[Point, AnyMatrix] | None:
    """The point at which the coordinates take the `target` values, and its Jacobian in them.

    It gives up once the model has had no value at more than `most_failures` of the points tried.
    """
    point, values, jacobian = coordinates.linearize_sparsely(point)
    for _ in range(100):
        loading = _invert(jacobian, stds)
        step = loading @ (target - values)
        if np.abs(step).max() < 1e-11 * (1 + np.abs(point.x).max()):
            break
        for damping in 0.5 ** np.arange(20):
            try:
                trial = coordinates.linearize_sparsely(point.moved_to(point.x + damping * step))
            except EvaluationError:
                if (most_failures := most_failures - 1) < 0:
                    return None
                continue
            if np.linalg.norm(loading @ (target - trial[1])) < np.linalg.norm(step):
                point, values, jacobian = trial
                break
        else:
            break
    return (point, loading) if np.abs(step).max() < 1e-6 else None


class ProcessNoise:
    """Noise on named variables, or by default on the physical ones, as it acts on the state.

    In `t` samples x gains `loading @ (t * mean + sqrt(t) * (e - mean))`, with e from `distribution`.
    """

    def __init__(self, model: CompiledModel, given: Uncertain | None) -> None:
        self._model, self._given = model, given
        if given is None:
            places = complete(model, model.start, model.readout_of(np.arange(0)))
            stds = DEFAULT_NOISE * default_std(model, places[~np.isin(places, model.variables.parameters)])
            self.distribution = JointDistribution.independent(0 * stds, stds)
        else:
            self.distribution = given.distribution
        self._mean = self.distribution.mean
        self._charts: dict[Chart, tuple[Readout, Vector, AnyMatrix | None]] = {}
        self._constant: dict[Chart, tuple[Matrix, Vector, Matrix]] = {}

    def loading(self, point: Point) -> AnyMatrix:
        """It is sparse for a large plant."""
        coordinates, stds, constant = self._in_chart(point.chart)
        return self._loading(coordinates, stds, point) if constant is None else constant

    def at(self, point: Point) -> tuple[Matrix, Vector, Matrix]:
        """The loading, and the mean and covariance that one sample's noise gives the state, all dense."""
        if (moments := self._constant.get(point.chart)) is None:
            loading = dense(self.loading(point))
            moments = loading, loading.dot(self._mean), loading.dot(self._cov).dot(loading.T)
            if self.is_constant(point.chart):
                self._constant[point.chart] = moments
        return moments

    def coordinates(self, chart: Chart) -> tuple[Readout, Vector]:
        """The quantities in which the noise is stated, with those that it holds still, and their stds."""
        return self._in_chart(chart)[:2]

    def is_constant(self, chart: Chart) -> bool:
        """Whether the loading is the same everywhere in the chart."""
        return self._in_chart(chart)[2] is not None

    @cached_property
    def _cov(self) -> Matrix:
        return self.distribution.cov

    def _loading(self, coordinates: Readout, stds: Vector, point: Point) -> AnyMatrix:
        return _invert(coordinates.linearize_sparsely(point)[2], stds)[:, : self.distribution.size]

    def _in_chart(self, chart: Chart) -> tuple[Readout, Vector, AnyMatrix | None]:
        """The coordinates, their noise, and the loading if it is constant."""
        if chart not in self._charts:
            model, size = self._model, self.distribution.size
            named = model.readout_of(np.arange(0)) if self._given is None else self._given.quantities
            rest = complete(model, chart.anchor, named)
            if self._given is None:
                rest = rest[np.argsort(np.isin(rest, model.variables.parameters), kind="stable")]
            coordinates = named + model.readout_of(rest)
            stds = np.zeros(len(coordinates))
            stds[:size] = self.distribution.std
            varies = size and not coordinates.is_linear(chart)
            constant = None if varies else self._loading(coordinates, stds, chart.anchor)
            self._charts[chart] = coordinates, stds, constant
        return self._charts[chart]
