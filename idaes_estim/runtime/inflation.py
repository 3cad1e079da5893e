"""Covariance inflation: process noise that is added for as long as the innovations contradict the model.

A model that is off by d in each sample gives normalised innovations whose mean is d / q, where q is the
process noise. So the filter's own corrections measure d, and q is raised to several times that. Removing
only the innovations' excess variance would leave the bias in the states that no sensor reads.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.distributions import Gaussian
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.blockwise import MOST_DENSE, AnyMatrix, dense, side_by_side
from idaes_estim.model.chart import Point
from idaes_estim.model.readout import Readout
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.priors_and_noise import DEFAULT_NOISE, ProcessNoise, complete, default_std
from idaes_estim.uncertainty.setting import JointDistribution, Uncertain

BIASED = "contradicts the model, process noise inflated"
NOISY = "noisier than stated, error bars inflated"

_NOISE_PER_DRIFT = 4.0
_RECENT, _LATELY, _SCATTER = 1 / 12, 1 / 6, 1 / 16  # Rates of exponentially weighted means.
_LONGEST_MEAN, _FEWEST_QUIET = 200, 20  # In readings.
_DEFLATION = 0.88  # The most that the added noise falls from one reading to the next.
# On the states at large, noise is added up to this many times the default, and until their standard
# deviations are this many times the default spread. The rest goes on the measured variable alone.
_MOST_INFLATION, _WIDEST = 30.0, 3.0
# No sensor shows how far the model is off in a hidden state, and it may well be further than where one reads.
_HIDDEN_MARGIN = 3.0
_UNIT = JointDistribution(1, [(np.array([0]), Gaussian(0.0, 1.0))])


@stored_as("inflation")
class Inflation(NamedTuple):
    """What one sensor has shown since its alarm. Sizes are in its unit, from one reading to the next."""

    stated_std: float  # Of the innovation, before the alarm.
    added: float  # The standard deviation of the process noise that is added.
    sensor_variance: float  # Of its noise, as stated or as found.
    usual_square: float  # Of recent innovations.
    interval: float = 1.0  # Between readings, in samples.
    since_reading: float = 0.0
    # Of the filter's corrections: a recent mean, the mean of its square, and a mean over `count` readings.
    recent_drift: float = 0.0
    drift_square: float = 0.0
    drift: float = 0.0
    count: int = 0  # type: ignore[assignment]  # It hides the method of tuples.
    quiet_readings: int = 0  # In a row, with no evidence against the model.
    # Successive changes of a reading share its noise with opposite signs, whatever the filter's gain.
    residual: float = 0.0
    change: float = 0.0
    change_square: float = 0.0
    change_product: float = 0.0

    def stated_noise(self, noise: float) -> float:
        """The process noise on this sensor that would give the filter's gain before the alarm."""
        return max(self.stated_std**2 - noise**2, 0.0) / self.stated_std

    def innovation_std(self, std: float, noise: float) -> float:
        """The filter's, with the sensor's noise as it was found."""
        return sqrt(std * std + 2 * max(self.sensor_variance - noise * noise, 0.0))

    def gate_std(self, std: float, noise: float) -> float:
        """Noise that stands for a steady drift must not open the gate to every spike."""
        return self.innovation_std(min(std, sqrt(self.stated_std**2 + self.usual_square)), noise)


def raised(old: Inflation | None, bias: float, scatter: float, std: float, noise: float) -> Inflation:
    """After an alarm, with the innovations' `bias` and root mean square."""
    if old is not None:
        added = max(2 * old.added, bias / 2) if bias else old.added
        return old._replace(added=added, usual_square=max(old.usual_square, scatter**2), count=0)
    if bias:
        return Inflation(std, bias / 2, noise**2, scatter**2)
    variance = max(scatter, noise) ** 2
    return Inflation(std, 0.0, variance, variance, change_square=2 * variance, change_product=variance)


def after_reading(old: Inflation, innovation: float, std: float, noise: float) -> Inflation | None:
    """None once the evidence against the model has stopped."""
    gain = max(1 - (noise / std) ** 2, 0.0)
    correction = gain * innovation
    recent = old.recent_drift + _RECENT * (correction - old.recent_drift)
    drift_square = old.drift_square + _LATELY * (recent**2 - old.drift_square)

    change = innovation - old.residual - recent
    change_square = old.change_square + _SCATTER * (change**2 - old.change_square)
    change_product = old.change_product + _SCATTER * (-change * old.change - old.change_product)
    noisier = change_product > max(change_square / 4, 2 * noise**2)
    variance = change_product if noisier else max(noise**2, _DEFLATION**2 * old.sensor_variance)

    stated = old.stated_noise(noise)

    def chance(count: float) -> float:
        """The standard deviation of a mean of so many corrections, if the model were right."""
        return sqrt(stated**2 / count + gain * variance / count**2)

    count = min(old.count + 1, _LONGEST_MEAN)
    drift = old.drift + (correction - old.drift) / max(count, 1 / _RECENT)
    if count > 1 / _RECENT and abs(recent - drift) > 3 * chance(1 / _RECENT):
        drift, count = recent, round(1 / _RECENT)
    # This one also measures disturbances that have no steady sign.
    unexplained = 2 / _RECENT * drift_square - stated**2 - _RECENT * gain * variance
    quiet = abs(drift) < 2 * chance(count) and unexplained < 2 * (stated**2 + _RECENT * gain * variance)
    quiet_readings = old.quiet_readings + 1 if quiet and variance == noise**2 else 0
    if quiet_readings >= _FEWEST_QUIET and count >= 2 * _FEWEST_QUIET:
        return None
    return Inflation(
        stated_std=old.stated_std,
        added=max(sqrt(max(unexplained, 0.0)), _NOISE_PER_DRIFT * abs(drift), _DEFLATION * old.added),
        sensor_variance=variance,
        usual_square=old.usual_square + _LATELY * (innovation**2 - old.usual_square),
        interval=old.since_reading or old.interval,
        recent_drift=recent,
        drift_square=drift_square,
        drift=drift,
        count=count,
        quiet_readings=quiet_readings,
        residual=innovation - correction,
        change=change,
        change_square=change_square,
        change_product=change_product,
    )


class Inflator:
    """Turns what the sensors have shown into noise on the state."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._model = estimator, estimator.model
        self._alone: dict[int, ProcessNoise] = {}

    def process_noise(self, belief: Any, inflations: Mapping[int, Inflation], samples: float) -> AnyMatrix:
        """The loading of the noise to add to a prediction over so many samples."""
        point, _, jacobian = self._model.tags.readout.linearize(self._estimator.point(belief))
        coordinates, noise, stds, widest, is_parameter = self._everywhere
        estimator, sensor_std = self._estimator, self._estimator.sensor_std
        loading = noise.loading(point) * stds
        wanted = {i: item.added / sqrt(item.interval) for i, item in inflations.items() if jacobian[i].any()}
        effects = {i: float(np.linalg.norm(jacobian[i] @ loading)) for i in wanted}
        level = max((wanted[i] / effects[i] for i in wanted if effects[i]), default=0.0)
        is_read = np.abs(jacobian[: len(self._estimator.sensor_std)] @ loading).sum(axis=0) > 0
        margin = np.where(is_read | is_parameter, 1.0, _HIDDEN_MARGIN)
        sizes = np.minimum(level * margin, _MOST_INFLATION) * stds
        # The stated noise says where disturbances enter, such as in a speed where a position is read.
        factor = max(
            (wanted[i] / (inflations[i].stated_noise(sensor_std[i]) + 1e-100) for i in wanted), default=0.0
        )
        stated = coordinates.linearize_sparsely(point)[2] @ estimator.process_noise.loading(point)
        stated = np.sqrt(stated**2 @ estimator.process_noise.distribution.std**2)
        stated[is_parameter] = 0.0
        sizes = np.maximum(sizes, min(factor, _MOST_INFLATION) * stated)
        widest = np.maximum(widest, _WIDEST / DEFAULT_NOISE * stated)
        room = np.maximum(widest**2 - estimator.moments(belief, coordinates)[1] ** 2, 0.0)
        added = np.minimum(sizes * sqrt(samples), np.sqrt(room))
        columns = [noise.loading(point) * added]
        for i, size in wanted.items():
            left = size**2 * samples - np.square(jacobian[i] @ columns[0]).sum()
            alone = self._moving_alone(i, point) * sqrt(max(left, 0.0))
            # A sensor that barely responds to the state must not throw it further than its own size.
            columns.append(alone / max(1.0, np.abs(alone / (1 + np.abs(point.x))).max()))
        return side_by_side(columns) if estimator.is_factored else dense(side_by_side(columns))

    def opened(self, estimator: Estimator, belief: Any, innovations: Mapping[int, float]) -> Any:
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

    def from_sensor_noise(self, belief: Any, noisy: Sequence[tuple[int, float]]) -> Matrix:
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
