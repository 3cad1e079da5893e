"""Covariance inflation: process noise that is added for as long as the innovations contradict the model.

A model that is off by d in each sample gives normalised innovations whose mean is d / q, where q is the
process noise. So the filter's own corrections measure d, and q is raised to several times that. Removing
only the innovations' excess variance would leave the bias in the states that no sensor reads.
"""

from math import sqrt
from typing import NamedTuple

from idaes_estim.records import stored_as

BIASED = "contradicts the model, process noise inflated"
NOISY = "noisier than stated, error bars inflated"

_NOISE_PER_DRIFT = 4.0
_RECENT, _LATELY, _SCATTER = 1 / 12, 1 / 6, 1 / 16  # Rates of exponentially weighted means.
_LONGEST_MEAN, _FEWEST_QUIET = 200, 20  # In readings.
_DEFLATION = 0.88  # The most that the added noise falls from one reading to the next.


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
        # A long mean began when the gain may have been one, and keeps the noise of that first reading.
        return sqrt(stated**2 / count + (1.0 if count > 1 / _RECENT else gain) * variance / count**2)

    count = min(old.count + 1, _LONGEST_MEAN)
    drift = old.drift + (correction - old.drift) / max(count, 1 / _RECENT)
    # A drift that is plain in a short mean is kept out of the long one, which would be slow to forget it.
    if count > 1 / _RECENT and max(abs(recent - drift) / 3, abs(recent) / 2) > chance(1 / _RECENT):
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
