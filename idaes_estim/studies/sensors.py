"""Simulated sensors that are sampled seldom, or whose results come late."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.domains import whole
from idaes_estim.blocks.options import identify, label
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import suggestion
from idaes_estim.logs.schema import AGE


@dataclass(frozen=True)
class Sensor:
    """When a simulated sensor is sampled, and when its result arrives. Both are counted in samples.

    Args:
        every: It is sampled at the first row, and at every so many rows from there. By default 1.
        delay: The rows from taking a sample to the arrival of its result. By default 0.

    Example::

        ie.simulate(m.fs.plant, steps=100, sensors={"X_P": ie.Sensor(every=10, delay=5)})
    """

    every: int = 1
    delay: int = 0

    def __post_init__(self) -> None:
        for name, least in (("every", 1), ("delay", 0)):
            try:
                object.__setattr__(self, name, whole(least)(getattr(self, name)))
            except ValueError as error:
                raise OptionError(f"Sensor: {name} is counted in samples: {error}") from None

    def sampled_at(self, row: int) -> int | None:
        """The row of the sample whose result arrives at `row`, if one does."""
        taken = row - self.delay
        return taken if taken >= 0 and taken % self.every == 0 else None


def parse_sensors(plant: PlantModelData, given: Mapping[object, Sensor] | None) -> dict[str, Sensor]:
    """The `sensors` option, by measured tag."""
    if given is not None and not hasattr(given, "items"):
        raise OptionError(f"sensors: give a dict of ie.Sensor by tag, not a {type(given).__name__}.")
    found = {}
    for key, sensor in ({} if given is None else given).items():
        tag = label(identify(plant, "sensors", key))
        if tag not in plant.config.measured:
            raise OptionError(f"sensors: {tag} is not measured. {suggestion(tag, plant.config.measured)}")
        if not isinstance(sensor, Sensor):
            raise OptionError(f"sensors: {tag}: give ie.Sensor(every=..., delay=...), not {sensor!r}.")
        if sensor.delay and tag + AGE in plant.tags:
            raise OptionError(f"sensors: {tag} needs the column {tag + AGE}, which is a tag. Rename that.")
        found[tag] = sensor
    return found


def as_logged(
    readings: Matrix, measured: list[str], sensors: Mapping[str, Sensor], times: Vector
) -> tuple[Matrix, dict[str, Vector]]:
    """Each result at its row of arrival with NaN between, and the ages of those that come late, by tag."""
    samples, ages = readings.copy(), {}
    for tag, sensor in sensors.items():
        column = measured.index(tag)
        taken = np.arange(max(len(times) - sensor.delay, 0))[:: sensor.every]
        arrived = taken + min(sensor.delay, len(times))
        samples[:, column] = np.nan
        samples[arrived, column] = readings[taken, column]
        if sensor.delay:
            ages[tag] = np.full(len(times), np.nan)
            ages[tag][arrived] = times[arrived] - times[taken]
    return samples, ages
