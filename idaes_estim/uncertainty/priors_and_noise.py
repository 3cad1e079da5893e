"""Carrying a prior or noise from the user's variables over to the states that the compiler chose.

The variables named are completed to a set of coordinates with physical ones: parameters, temperatures,
pressures, compositions and sizes. A change in a named variable then holds the other coordinates still, so a
kelvin of noise on a tank's temperature leaves its pressure alone, whatever that does to its holdups.
"""

from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.errors import EstimationError, EvaluationError, listing
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.linear import independent_rows
from idaes_estim.model.readout import Readout
from idaes_estim.uncertainty.setting import JointDistribution, Uncertain

# Standard deviations where none is given, as shares of a variable's value at the start.
DEFAULT_STD = 0.1
DEFAULT_TEMPERATURE_STD = 0.01
# The default process noise per sample, as a share of that spread.
DEFAULT_NOISE = 0.01

_INDEPENDENT = 1e-5
# In its own standard deviations, how far a prior's mean may be from every value that the model can give.
_MOST_RESIDUAL = 4.0


def complete(model: CompiledModel, point: Point, named: Readout) -> Indices:
    """Places of the variables that, with the `named` ones, determine the state."""
    jacobian = model.everything.linearize(point)[2] / model.variables.scale[:, None]
    span = _unit_rows(model.without_time(named.linearize(point)[2]))
    _, strengths, span = np.linalg.svd(span, full_matrices=False)
    # A variable that barely responds, such as the density of water, would make a poor coordinate.
    jacobian /= np.maximum(np.linalg.norm(jacobian, axis=1, keepdims=True), 1.0)
    tiers = model.variables.parameters, *model.variables.physical, point.chart.states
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


def _invert(jacobian: Matrix, stds: Vector) -> Matrix:
    """The change of state for a change of each coordinate.

    If more are named than there are states, as all mole fractions may be, they are reconciled by their stds.
    """
    norms = np.linalg.norm(jacobian, axis=1)
    if jacobian.shape[0] == jacobian.shape[1]:
        try:
            return np.linalg.inv(jacobian / norms[:, None]) / norms
        except np.linalg.LinAlgError:
            raise EvaluationError(
                "the variables given a prior or noise do not determine the state here"
            ) from None
    relative = stds / np.maximum(norms, 1e-300)
    weights = 1 / (np.maximum(norms, 1e-300) * np.maximum(relative, 1e-6 * (relative.max() or 1.0)))
    return np.linalg.pinv(jacobian * weights[:, None]) * weights


@dataclass(frozen=True)
class Prior:
    """The state is `point.x + loading @ (e - distribution.mean)`, with e drawn from `distribution`."""

    point: Point
    loading: Matrix
    distribution: JointDistribution

    @property
    def cov(self) -> Matrix:
        return self.loading @ self.distribution.cov @ self.loading.T


def place_prior(model: CompiledModel, given: Uncertain) -> Prior:
    """Whatever `given` leaves open starts at the flowsheet's initial condition, with the default spread."""
    named = given.quantities
    if (prior := _prior_with(model, given, complete(model, model.start, named))) is not None:
        return prior
    # A flow that mostly follows the inputs says too little of the state to stand for a part of it.
    led = model.responds(named)[1]
    if led.any():
        prior = _prior_with(model, given, complete(model, model.start, named.select(np.flatnonzero(~led))))
    if prior is not None:
        residuals = np.abs(named.values(prior.point)[1] - given.distribution.mean)
        if (residuals <= _MOST_RESIDUAL * np.sqrt(given.distribution.cov.diagonal()))[led].all():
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
    found = reach(coordinates, model.start, joint.mean, np.sqrt(joint.cov.diagonal()))
    return None if found is None else Prior(*found, joint)


def reach(
    coordinates: Readout, point: Point, target: Vector, stds: Vector, most_failures: float = np.inf
) -> tuple[Point, Matrix] | None:
    """The point at which the coordinates take the `target` values, and its slopes in them.

    It gives up once the model has had no value at more than `most_failures` of the points tried.
    """
    point, values, jacobian = coordinates.linearize(point)
    for _ in range(100):
        loading = _invert(jacobian, stds)
        step = loading @ (target - values)
        if np.abs(step).max() < 1e-11 * (1 + np.abs(point.x).max()):
            break
        for damping in 0.5 ** np.arange(20):
            try:
                trial = coordinates.linearize(point.moved_to(point.x + damping * step))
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
        self._mean, self._cov = self.distribution.mean, self.distribution.cov
        self._charts: dict[Chart, tuple[Readout, Vector, tuple[Matrix, Vector, Matrix] | None]] = {}

    def at(self, point: Point) -> tuple[Matrix, Vector, Matrix]:
        """The loading, and the mean and covariance that one sample's noise gives the state."""
        if point.chart not in self._charts:
            self._charts[point.chart] = self._prepare(point)
        coordinates, stds, constant = self._charts[point.chart]
        return constant or self._moments(coordinates.linearize(point)[2], stds)

    def is_constant(self, chart: Chart) -> bool:
        """Whether the loading is the same everywhere in the chart."""
        if chart not in self._charts:
            self._charts[chart] = self._prepare(chart.anchor)
        return self._charts[chart][2] is not None

    def _moments(self, jacobian: Matrix, stds: Vector) -> tuple[Matrix, Vector, Matrix]:
        loading = _invert(jacobian, stds)[:, : self.distribution.size]
        return loading, loading.dot(self._mean), loading.dot(self._cov).dot(loading.T)

    def _prepare(self, point: Point) -> tuple[Readout, Vector, tuple[Matrix, Vector, Matrix] | None]:
        model, anchor = self._model, point.chart.anchor
        named = model.readout_of(np.arange(0)) if self._given is None else self._given.quantities
        rest = complete(model, anchor, named)
        if self._given is None:
            rest = rest[np.argsort(np.isin(rest, model.variables.parameters), kind="stable")]
        coordinates = named + model.readout_of(rest)
        stds = np.zeros(len(coordinates))
        stds[: self.distribution.size] = np.sqrt(self._cov.diagonal())
        if self.distribution.size and not coordinates.is_linear(point.chart):
            return coordinates, stds, None
        return coordinates, stds, self._moments(coordinates.linearize(anchor)[2], stds)
