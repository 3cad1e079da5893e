"""A log's columns and times, in a plant's tags, units and clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.compiler.units import between
from idaes_estim.errors import LogError, listing
from idaes_estim.logs import match_columns, tidy_log
from idaes_estim.results.files import as_text
from idaes_estim.runtime.late_samples import Late

# The column `<tag>_age` says how long before its row the tag's sample was taken.
AGE = "_age"


@dataclass(frozen=True)
class Clock:
    """Turns the flowsheet's time back into the log's: a number, a date or a duration."""

    origin: Any = 0.0
    tick: Any = 1.0  # One unit of the flowsheet's time.

    def __call__(self, time: float) -> Any:
        return self.origin + time * self.tick

    def time_of(self, stamp: Any, what: str) -> Any:
        """The reverse, for one time or an index of them."""
        try:
            if isinstance(stamp, pd.Index):
                if (stamp.dtype.kind in "Mm") == isinstance(self.tick, pd.Timedelta):
                    return ((stamp - self.origin) / self.tick).to_numpy(dtype=float)
            elif isinstance(self.origin, pd.Timestamp):
                if not isinstance(stamp, Real) and isfinite(
                    time := (pd.Timestamp(stamp) - self.origin) / self.tick
                ):
                    return float(time)
            elif isfinite(time := (stamp - self.origin) / self.tick):
                return float(time)
        except (TypeError, ValueError):
            pass
        example = stamp[0] if isinstance(stamp, pd.Index) else stamp
        raise LogError(
            f"{what} is {example}, but the estimator's times so far are like {self(0.0)}. "
            "Give it in the same form: a number, a date with a zone, or a date without one."
        )


def clock_for(plant: PlantModelData, first: Any, stated_unit: str | None = None) -> Clock:
    """The clock of a log whose first time is `first`."""
    if isinstance(first, Real):
        own = plant.time_unit()
        conversion = between(stated_unit, own) if stated_unit and own else None
        return Clock(0.0, 1 / conversion.factor if conversion else 1.0)
    seconds = plant.seconds_per_time_unit()
    if seconds is None:
        raise LogError(
            f"the log's times are dates or durations, but {plant.name} does not say what its time is "
            "counted in. Give the PlantModel a `time_unit`, such as 's' or 'h'."
        )
    try:
        origin = pd.Timedelta(first) if isinstance(first, timedelta) else pd.Timestamp(first)
    except (TypeError, ValueError):
        raise LogError(f"{first!r} is not a time. Give a number or a date.") from None
    return Clock(origin, pd.Timedelta(seconds=seconds))


def find_columns(plant: PlantModelData, columns: Sequence[str]) -> dict[str, str]:
    """The column of each tag, and of each sensor's age, that has one."""
    aliases = {
        tag: [names] if isinstance(names, str) else names for tag, names in plant.config.aliases.items()
    }
    # As we write a name that a spreadsheet would take for a formula.
    aliases |= {tag: [*aliases.get(tag, ()), as_text(tag)] for tag in plant.tags if as_text(tag) != tag}
    ages = [tag + AGE for tag in plant.config.measured if tag + AGE not in plant.tags]
    return match_columns(columns, [*plant.tags, *ages], aliases)


def no_column(missing: Sequence[str], columns: Sequence[str]) -> LogError:
    return LogError(
        f"the log has no column for {listing(missing)}; its columns are {listing(columns, 20)}. "
        f"Name the right one, as in read_log(..., columns={{'column': {missing[0]!r}}}) or "
        f"--column 'column={missing[0]}'. A sensor that was never sampled needs an empty column."
    )


def age_factor(plant: PlantModelData, clock: Clock, column: str, stated: str | None) -> float:
    """From an age column's own unit, or else that of the log's times, to the flowsheet's."""
    if not stated:
        return 1.0 if isinstance(clock.tick, pd.Timedelta) else 1 / clock.tick
    if (conversion := between(stated, plant.time_unit() or stated)) is None:
        raise LogError(f"{column} is in {stated!r}, which is not a unit of time. Write 's', 'min' or 'h'.")
    return conversion.factor


def checked_age(age: float, tag: str, stamp: Any) -> float:
    if age < 0 or age == np.inf:
        raise LogError(
            f"{tag}{AGE} is {age:g} at time {stamp}. Give how long before that time the sample was taken, "
            "or leave it empty for a sample that is on time."
        )
    return age


class BoundLog:
    def __init__(self, plant: PlantModelData, log: pd.DataFrame) -> None:
        if not isinstance(log, pd.DataFrame):
            raise LogError(
                f"a log is a pandas DataFrame, not a {type(log).__name__}. Read a file with ie.read_log."
            )
        self._plant, self.frame = plant, tidy_log(log)
        if self.frame.empty:
            raise LogError("the log has no rows.")
        self.columns = find_columns(plant, [str(column) for column in self.frame.columns])
        self._units = log.attrs.get("units", {})
        self.clock = clock_for(plant, self.frame.index[0], self._units.get("time"))
        self.times: Vector = self.clock.time_of(self.frame.index, "the log's first time")
        if len(self.times) > 1 and self.frame.index.dtype.kind in "fiu" and "time" not in self._units:
            self._check_time_unit(log)

    def _check_time_unit(self, log: pd.DataFrame) -> None:
        """Bare numbers are in the flowsheet's time unit, so those that cannot be meant so are refused."""
        step, sample_time = float(np.median(np.diff(self.times))), self._plant.config.sample_time
        unnamed = isinstance(log.index, pd.RangeIndex) and log.index.name is None and log.index.step == 1
        if unnamed and len(log.columns) == len(self.frame.columns) and not 0.5 <= sample_time <= 2:
            raise LogError(
                "the log has row numbers but no times, "
                f"and {self._plant.name} is sampled every {sample_time:g}. "
                f"Give it times, as in log.index = {sample_time:g} * log.index, or a column named time."
            )
        seconds = self._plant.seconds_per_time_unit()
        if seconds and 20_000 < self.times[0] < 80_000 and step < sample_time / 100 < step * 86_400 / seconds:
            raise LogError(
                f"the log's times, such as {self.times[0]:g}, are {step:.3g} apart, "
                f"but {self._plant.name} is sampled every {sample_time:g} {self._plant.time_unit()}. "
                "If they are a spreadsheet's dates, name the column 'date'. "
                "Otherwise give their unit in the header, as in 'time (h)'."
            )

    def require(self, tags: Sequence[str]) -> None:
        missing = [tag for tag in tags if tag not in self.columns]
        self._refuse_text(missing, "Give numbers, and leave a cell empty where there is none.")
        if missing:
            raise no_column(missing, list(self.frame.columns))

    def _refuse_text(self, names: Sequence[str], advice: str) -> None:
        """Reading leaves out a column that has no numbers, and notes its first cell."""
        cells = self.frame.attrs.get("text_columns", {})
        for name, column in find_columns(self._plant, list(cells)).items():
            if name in names:
                raise LogError(f"{cells[column]} is not a number. {advice}")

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

    def held_inputs(
        self, tags: Sequence[str], rows: slice = slice(None), before: Vector | None = None
    ) -> Matrix:
        """An input keeps its last value, at first that from `before`, until the log gives another."""
        values = self.values(tags)[rows]
        if before is not None:
            values[0] = np.where(np.isnan(values[0]), before, values[0])
        unset = [tag for tag, first in zip(tags, values[0], strict=True) if np.isnan(first)]
        if unset:
            raise LogError(
                f"the input {listing(unset)} has no value at the start of the log "
                f"(time {self.frame.index[0]}). Fill it in, or start the log at a row that has one."
            )
        return np.ascontiguousarray(pd.DataFrame(values).ffill().to_numpy())

    def take_late(
        self, tags: Sequence[str], times: Vector, samples: Matrix, usual_ages: Vector
    ) -> dict[int, list[Late]]:
        """Move the samples that have an age out of `samples`, and list them by their row of arrival."""
        late: dict[int, list[Late]] = {}
        self._refuse_text([tag + AGE for tag in tags], "Give each sample's age as a number.")
        for i, tag in enumerate(tags):
            ages = np.full(len(times), usual_ages[i])
            if tag + AGE not in self._plant.tags and (column := self.columns.get(tag + AGE)) is not None:
                factor = age_factor(self._plant, self.clock, column, self._units.get(column))
                ages = (self.frame[column] * factor).fillna(usual_ages[i]).to_numpy()
            for k in np.flatnonzero(~np.isnan(samples[:, i]) & (ages != 0)).tolist():
                age = checked_age(ages[k], tag, self.frame.index[k])
                late.setdefault(k, []).append(Late(i, float(times[k] - age), float(samples[k, i])))
                samples[k, i] = np.nan
        return late
