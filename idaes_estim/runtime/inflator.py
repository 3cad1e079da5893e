"""Where inflation goes: turning what the sensors have shown into noise on the state."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.distributions import Gaussian
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import AnyBelief, Estimator
from idaes_estim.model.blockwise import MOST_DENSE, AnyMatrix, dense, side_by_side
from idaes_estim.model.chart import Point
from idaes_estim.model.readout import Readout
from idaes_estim.runtime.inflation import Inflation
from idaes_estim.runtime.inputs import InputScreen
from idaes_estim.uncertainty.priors_and_noise import DEFAULT_NOISE, ProcessNoise, complete, default_std
from idaes_estim.uncertainty.setting import JointDistribution, Uncertain

# On the states at large, noise is added up to this many times the default, and until their standard
# deviations are this many times the default spread. The rest goes on the measured variable alone.
_MOST_INFLATION, _WIDEST = 30.0, 3.0
_MOST_FOR_COVER = 300.0  # For the rival that only widens the error bars, and so cannot lead a loop astray.
# No sensor shows how far the model is off in a hidden state, and it may well be further than where one reads.
_HIDDEN_MARGIN = 3.0
_UNIT = JointDistribution(1, [(np.array([0]), Gaussian(0.0, 1.0))])
# As a share of its noise: how much of an input's error a sensor could miss in a sample.
_UNSEEN = 0.25
_LARGEST_TRIP = 8.0  # As a multiple of an input's largest error: twice the whole of it.
_PROBE, _TOLERANCE = 0.01, 1e-7


class Suspects(NamedTuple):
    """What narrows down where the model is wrong."""

    witnesses: list[int]  # Sensors that agree with the model, and so clear the states that they watch.
    input_effects: Matrix  # A valve that sticks or a load that enters beside it moves the states together.


class Inflator:
    def __init__(self, estimator: Estimator, inputs: InputScreen) -> None:
        self._estimator, self._model, self._inputs = estimator, estimator.model, inputs
        self._alone: dict[int, ProcessNoise] = {}

    def process_noise(
        self,
        belief: AnyBelief,
        inflations: Mapping[int, Inflation],
        samples: float,
        suspects: Suspects | None,
    ) -> AnyMatrix:
        """The loading of the noise to add to a prediction over so many samples.

        Without `suspects`, the model may be wrong anywhere.
        """
        estimator = self._estimator
        point, _, jacobian = self._model.tags.readout.linearize(estimator.point(belief))
        coordinates, noise = self._everywhere[:2]
        sensitivity = coordinates.linearize_sparsely(point)[2]
        wanted = {i: item.added / sqrt(item.interval) for i, item in inflations.items() if jacobian[i].any()}
        most = _MOST_FOR_COVER if suspects is None else _MOST_INFLATION
        sizes, widest = self._sizes(point, jacobian, sensitivity, inflations, wanted, most)
        room = np.sqrt(np.maximum(widest**2 - estimator.moments(belief, coordinates)[1] ** 2, 0.0))
        columns: list[AnyMatrix] = []
        if suspects is not None and wanted:
            rows = jacobian[[*wanted, *suspects.witnesses]]
            if suspects.witnesses:
                along = estimator.covariance_times(belief, rows.T)
                sizes = sizes * _suspicion(sensitivity @ along, (rows.T * along).sum(axis=0), len(wanted))
            allowed = np.append(
                sqrt(samples) * np.array(list(wanted.values())),
                _UNSEEN * estimator.sensor_std[suspects.witnesses],
            )
            effects = suspects.input_effects
            columns.append(
                effects * _input_shares(rows @ effects, allowed, len(wanted), sensitivity @ effects, room)
            )
        columns.append(noise.loading(point) * np.minimum(sizes * sqrt(samples), room))
        spread = list(columns)
        for i, size in wanted.items():
            left = size**2 * samples - sum(np.square(jacobian[i] @ part).sum() for part in spread)
            alone = self._moving_alone(i, point) * sqrt(max(left, 0.0))
            # A sensor that barely responds to the state must not throw it further than its own size.
            columns.append(alone / max(1.0, np.abs(alone / (1 + np.abs(point.x))).max()))
        return side_by_side(columns) if estimator.is_factored else dense(side_by_side(columns))

    def _sizes(
        self,
        point: Point,
        jacobian: Matrix,
        sensitivity: AnyMatrix,
        inflations: Mapping[int, Inflation],
        wanted: Mapping[int, float],
        most: float,
    ) -> tuple[Vector, Vector]:
        """For each physical variable and parameter, its noise in a sample and its widest std."""
        _, noise, stds, widest, is_parameter = self._everywhere
        own, sensor_std = self._estimator.process_noise, self._estimator.sensor_std
        loading = noise.loading(point) * stds
        effects = {i: float(np.linalg.norm(jacobian[i] @ loading)) for i in wanted}
        level = max((wanted[i] / effects[i] for i in wanted if effects[i]), default=0.0)
        is_read = np.abs(jacobian[: len(sensor_std)] @ loading).sum(axis=0) > 0
        margin = np.where(is_read | is_parameter, 1.0, _HIDDEN_MARGIN)
        sizes = np.maximum(np.minimum(level * margin, _MOST_INFLATION), min(level, most)) * stds
        # The stated noise says where disturbances enter, such as in a speed where a position is read.
        factor = max(
            (wanted[i] / (inflations[i].stated_noise(sensor_std[i]) + 1e-100) for i in wanted), default=0.0
        )
        stated = np.sqrt((sensitivity @ own.loading(point)) ** 2 @ own.distribution.std**2)
        stated[is_parameter] = 0.0
        return (
            np.maximum(sizes, min(factor, most) * stated),
            np.maximum(widest, _WIDEST / DEFAULT_NOISE * stated),
        )

    def input_effects(self, start: Any, end: Any, u: Vector, dt: float) -> Matrix:
        """A column for each input: how far the step between these beliefs would miss if it were off."""
        model, point, chart = self._model, self._estimator.point(start), self._estimator.point(end).chart
        effects = np.zeros((len(point.x), len(u)))
        with suppress(EvaluationError):
            usual = model.step(point, u, dt, _TOLERANCE) if len(u) else point
            # A ramped input is carried in the state, where no noise belongs.
            for j in np.setdiff1d(np.arange(len(u)), model.ramped).tolist():
                probed = u.copy()
                probed[j] += _PROBE * self._inputs.largest_error(j, u[j])
                other = model.step(point, probed, dt, _TOLERANCE)
                if other.chart is usual.chart is chart:
                    effects[: model.n_states, j] = (other.x - usual.x)[: model.n_states] / _PROBE
        return effects

    def scaled_to(self, belief: AnyBelief, effects: Matrix, innovations: Mapping[int, float]) -> Matrix:
        """The `effects` of inputs at the size that gives these innovations, and zero where none would."""
        jacobian = self._model.tags.readout.linearize(self._estimator.point(belief))[2][list(innovations)]
        needed = (np.abs(list(innovations.values()))[:, None] / (np.abs(jacobian @ effects) + 1e-100)).min(
            axis=0
        )
        return np.asarray(effects * np.where(needed < _LARGEST_TRIP, needed, 0.0))

    def opened(self, estimator: Estimator, belief: AnyBelief, innovations: Mapping[int, float]) -> AnyBelief:
        """The belief with room for a jump, so that the next correction reaches these readings.

        A jump may be in the measured variable alone, or in the states that are correlated with it. The
        second gets no more of the blame than the filter's own gain would give it, since a step of a hundred
        standard deviations would otherwise throw every parameter as far.
        """
        if (own := estimator.inflated(belief, innovations)) is not None:
            return own
        point, _, jacobian = self._model.tags.readout.linearize(estimator.point(belief))
        columns = []
        for i, innovation in innovations.items():
            if jacobian[i].any():
                along = estimator.covariance_times(belief, jacobian[i])
                variance = jacobian[i].dot(along)
                share = min(variance / (variance + estimator.sensor_cov[i, i]), 0.5)
                columns.append(sqrt(1 - share) * innovation * self._moving_alone(i, point))
                if variance > 0:
                    columns.append(sqrt(share) * innovation * along / variance)
        return estimator.disturbed(belief, np.column_stack(columns)) if columns else belief

    def from_sensor_noise(self, belief: AnyBelief, noisy: Sequence[tuple[int, float]]) -> Matrix:
        """The loading of the estimate's error from each (sensor, ratio of its variance to the stated one)."""
        jacobian = self._model.tags.readout.linearize(self._estimator.point(belief))[2]
        columns = []
        for i, ratio in noisy:
            along = self._estimator.covariance_times(belief, jacobian[i])
            columns.append(along * sqrt((ratio - 1) / max(jacobian[i].dot(along), 1e-300)))
        return np.column_stack(columns)

    def _moving_alone(self, sensor: int, point: Point) -> Vector:
        """The change of state that moves the sensor by one, and holds other physical variables still."""
        if len(point.x) > MOST_DENSE:
            # The least change of the physical variables, which needs no new choice of coordinates.
            _, noise, stds, *_ = self._everywhere
            loading = noise.loading(point) * stds
            effects = self._model.tags.readout.linearize(point)[2][sensor] @ loading
            return loading @ effects / max(effects.dot(effects), 1e-300)
        if sensor not in self._alone:
            named = Uncertain(self._model.tags.readout.select([sensor]), _UNIT)
            self._alone[sensor] = ProcessNoise(self._model, named)
        return self._alone[sensor].at(point)[0][:, 0]

    @cached_property
    def _everywhere(self) -> tuple[Readout, ProcessNoise, Vector, Vector, Mask]:
        """Physical variables and parameters, noise on them, its default size, their widest stds and kinds."""
        model, prior = self._model, self._estimator.prior
        places = complete(model, model.start, model.readout_of(np.arange(0)))
        coordinates, is_parameter = model.readout_of(places), np.isin(places, model.variables.parameters)
        at_first = np.sqrt(((coordinates.linearize_sparsely(prior.point)[2] @ prior.root) ** 2).sum(axis=1))
        # A parameter is never less sure than its prior, and so one that was given as exact stays so.
        usual = np.where(is_parameter, at_first, default_std(model, places))
        widest = np.where(is_parameter, at_first, np.maximum(_WIDEST * usual, at_first))
        stds = DEFAULT_NOISE * usual
        noise = ProcessNoise(model, Uncertain(coordinates, JointDistribution.independent(0 * stds, stds)))
        return coordinates, noise, stds, widest, is_parameter


def _suspicion(covariances: Matrix, variances: Vector, alarmed: int) -> Vector:
    """For each variable, what the first so many sensors tell of it, as a share of what any sensor tells."""
    explained = covariances**2 / (np.abs(variances) + 1e-100) + 1e-100
    return np.asarray(explained[:, :alarmed].max(axis=1) / explained.max(axis=1))


def _input_shares(
    on_sensors: Matrix, allowed: Vector, alarmed: int, on_states: Matrix, room: Vector
) -> Vector:
    """How much of each input's error fits what is `allowed` on the sensors, and the `room` in the states.

    An input gets none unless it shows most on one of the first so many sensors.
    """
    excess = np.abs(on_sensors) / (allowed[:, None] + 1e-100)
    is_suspect = excess.any(axis=0) & (excess.argmax(axis=0) < alarmed)
    crowding = np.abs(on_states) / (room[:, None] + 1e-100)
    return np.asarray(is_suspect / np.vstack([excess, crowding]).max(axis=0, initial=1.0))
