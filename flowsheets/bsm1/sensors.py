"""The benchmark's classes of sensor, and the readings that they give of a simulated plant."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

import idaes_estim as ie

MINUTE = 1 / 1440
NOISE_SHARE = 0.025


class SensorClass(NamedTuple):
    """`order` equal lags in series, then a sample every `interval`, shown after `delay` (all in days)."""

    order: int
    time_constant: float
    interval: float = 0.0
    delay: float = 0.0


# A step is 90% through two equal lags after 3.89 time constants, and through eight after 11.7724.
SENSOR_CLASSES = {
    "A": SensorClass(2, MINUTE / 3.89),
    "B0": SensorClass(8, 10 * MINUTE / 11.7724),
    "B1": SensorClass(8, 10 * MINUTE / 11.7724, 5 * MINUTE),
    "C0": SensorClass(8, 20 * MINUTE / 11.7724),
    "C1": SensorClass(8, 20 * MINUTE / 11.7724, 5 * MINUTE),
    "D": SensorClass(0, 0.0, 30 * MINUTE, 30 * MINUTE),
}


@dataclass(frozen=True)
class Sensor:
    """An instrument of class `kind` that reads from zero to `top`, with noise of 2.5% of that range."""

    kind: str
    top: float

    def __post_init__(self) -> None:
        if self.kind not in SENSOR_CLASSES:
            raise ie.EstimationError(
                f"there is no sensor class {self.kind!r}. Choose from {', '.join(SENSOR_CLASSES)}."
            )
        if not 0 < self.top < np.inf:
            raise ie.EstimationError(f"the top of a sensor's range must be positive, not {self.top}.")

    @property
    def std(self) -> float:
        return NOISE_SHARE * self.top

    @property
    def response(self) -> SensorClass:
        return SENSOR_CLASSES[self.kind]

    def read(self, truth: pd.Series, random: np.random.Generator | None = None) -> pd.Series:
        """What it shows at the evenly spaced times of `truth`, in days. Without `random`, no noise."""
        times, values = truth.index.to_numpy(dtype=float), truth.to_numpy(dtype=float)
        times, response = times - times[0], self.response
        if response.order and len(times) > 1:
            values = _lagged(times, values, response)
        sampled = times
        if response.interval:
            sampled = np.floor(times / response.interval + 1e-4) * response.interval
        moments, shown = np.unique(sampled, return_inverse=True)
        readings = np.interp(moments - response.delay, times, values)
        if random is not None:
            readings += random.normal(0, self.std, len(readings))
        return pd.Series(readings.clip(0, self.top)[shown], truth.index, name=truth.name)


def _lagged(times: np.ndarray, values: np.ndarray, response: SensorClass) -> np.ndarray:
    from scipy.signal import lsim

    even = np.linspace(0, times[-1], len(times))
    if np.abs(times - even).max() > 1e-3 * even[1]:
        raise ie.LogError("a sensor's lag needs evenly spaced rows. Simulate on `as_inputs(influent)`.")
    stages = np.eye(response.order)
    chain = np.eye(response.order, k=-1) - stages, stages[:, :1], stages[-1:], 0
    return values[0] + lsim(chain, values - values[0], even / response.time_constant)[1]


_USUAL = {
    "S_O": Sensor("A", 10),
    "S_NO": Sensor("B0", 20),
    "S_NH": Sensor("B0", 20),
    "TSS": Sensor("A", 10_000),
    "Q": Sensor("A", 100_000),
}
# These ranges are our own choice, for places where the usual one would not suit.
_SPECIAL = {
    "S_NH_0": Sensor("B0", 50),
    "S_NH_1": Sensor("B0", 50),
    "S_NH_2": Sensor("B0", 50),
    "TSS_e": Sensor("A", 200),
    "TSS_0": Sensor("A", 1000),
    "COD_0": Sensor("D", 1000),
    "COD_e": Sensor("D", 200),
    "N_tot_e": Sensor("D", 50),
}


def usual_sensor(tag: str) -> Sensor | None:
    """The instrument that would measure `tag`, or None where there is no such instrument."""
    quantity = "TSS" if tag.startswith("TSS_") else tag.rpartition("_")[0]
    return _SPECIAL.get(tag, _USUAL.get(quantity))


def measure(
    truth: pd.DataFrame, sensors: Iterable[str] | Mapping[str, Sensor], seed: int | None = None
) -> pd.DataFrame:
    """Noisy readings of a simulation's `truth`, for tags with a `usual_sensor` or for sensors by tag.

    A sampled sensor's column is NaN between its samples, so that an estimator counts each one once.
    """
    readings = {}
    random = np.random.default_rng(seed)
    for tag in [sensors] if isinstance(sensors, str) else sensors:
        sensor = sensors[tag] if isinstance(sensors, Mapping) else usual_sensor(tag)
        if tag not in truth:
            raise ie.TagError(f"the simulation has no tag {tag!r} to measure.")
        if sensor is None:
            raise ie.TagError(
                f"{tag} has no usual sensor. Give one, as in {{{tag!r}: Sensor('D', top=100)}}."
            )
        readings[tag] = sensor.read(truth[tag], random)
        if interval := sensor.response.interval:
            count = np.floor((truth.index.to_numpy() - truth.index[0]) / interval + 1e-4)
            readings[tag] = readings[tag].where(np.diff(count, prepend=-1) > 0)
    return pd.DataFrame(readings)
