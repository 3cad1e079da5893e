"""A log's columns and times, in a plant's tags, units and clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.compiler.units import between
from idaes_estim.errors import LogError, listing
from idaes_estim.logs import match_columns, tidy_log


@dataclass(frozen=True)
class Clock:
    """Turns the flowsheet's time back into the log's: a number, a date or a duration."""

    origin: Any = 0.0
    tick: Any = 1.0  # One unit of the flowsheet's time.

    def __call__(self, time: float) -> Any:
        return self.origin + time * self.tick


class BoundLog:
    def __init__(self, plant: PlantModelData, log: pd.DataFrame) -> None:
        if not isinstance(log, pd.DataFrame):
            raise LogError(
                f"a log is a pandas DataFrame, not a {type(log).__name__}. Read a file with ie.read_log."
            )
        self._plant, self.frame = plant, tidy_log(log)
        if self.frame.empty:
            raise LogError("the log has no rows.")
        aliases = {
            tag: [names] if isinstance(names, str) else names for tag, names in plant.config.aliases.items()
        }
        self.columns = match_columns([str(column) for column in self.frame.columns], plant.tags, aliases)
        self._units = log.attrs.get("units", {})
        self.times, self.clock = self._times()

    def require(self, tags: Sequence[str]) -> None:
        missing = [tag for tag in tags if tag not in self.columns]
        if missing:
            raise LogError(
                f"the log has no column for {listing(missing)}; its columns are {listing(self.frame.columns, 20)}. "
                f"Name the right one, as in read_log(..., columns={{'column': {missing[0]!r}}}) or "
                f"--column 'column={missing[0]}'. A sensor that was never sampled needs an empty column."
            )

    def values(self, tags: Sequence[str]) -> Matrix:
        """In the tags' units, where the log states others; NaN for a tag with no column."""
        values, units = np.full((len(self.frame), len(tags)), np.nan), self._plant.units()
        for i, tag in enumerate(tags):
            if tag in self.columns:
                values[:, i] = self.frame[self.columns[tag]]
                stated = self._units.get(self.columns[tag])
                if stated and units[tag] and (conversion := between(stated, units[tag])):
                    values[:, i] = conversion.to_tag(values[:, i])
        return values

    def held_inputs(self, tags: Sequence[str]) -> Matrix:
        """An input keeps its last value until the log gives another."""
        values = self.values(tags)
        unset = [tag for tag, first in zip(tags, values[0], strict=True) if np.isnan(first)]
        if unset:
            raise LogError(
                f"the input {listing(unset)} has no value at the start of the log (time {self.frame.index[0]}). "
                "Fill it in, or start the log at a row that has one."
            )
        return np.ascontiguousarray(pd.DataFrame(values).ffill().to_numpy())

    def _times(self) -> tuple[Vector, Clock]:
        index, plant = self.frame.index, self._plant
        if not isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
            stated, own = self._units.get("time"), plant.time_unit()
            conversion = between(stated, own) if stated and own else None
            factor = conversion.factor if conversion else 1.0
            return index.to_numpy(dtype=float) * factor, Clock(0.0, 1 / factor)
        seconds = plant.seconds_per_time_unit()
        if seconds is None:
            raise LogError(
                f"the log's times are dates or durations, but {plant.name} does not say what its time is "
                "counted in. Give the PlantModel a `time_unit`, such as 's' or 'h'."
            )
        tick = pd.Timedelta(seconds=seconds)
        return ((index - index[0]) / tick).to_numpy(dtype=float), Clock(index[0], tick)
