"""Binding a log's columns, units and clock to tags: the one way in for plants, networks and fitted models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import LogError, TagError, listing, suggestion
from idaes_estim.logs.clock import Clock, Stamp
from idaes_estim.logs.codes import are_codes
from idaes_estim.logs.columns import MAYBE, has_short_ending, match_columns, possible_unit, split_unit
from idaes_estim.logs.frame import Log, orphaned_units, stated_units
from idaes_estim.logs.lost_units import lost_units
from idaes_estim.logs.spellings import USUAL_IN_MODELS
from idaes_estim.logs.tidy import tidy_log
from idaes_estim.logs.units import RATIO, Conversion, UnitError, between, convert, differ, is_unit, seconds_in

# The column `<tag>_age` says how long before its row the tag's sample was taken.
AGE = "_age"
# A first reading within this share of the flowsheet's starting value is taken to be that value.
_SAME_VALUE = 0.05


class Late(NamedTuple):
    """A sample from an earlier time. `sensor` is its place among the measured tags."""

    sensor: int
    time: float
    value: float


@dataclass(frozen=True)
class Schema:
    """What a model expects of a log, as plain data.

    `seconds` are those in one unit of its time, if that is known. `units` has one for "time" too.
    `sensors` are the `tags` that may have an age, and `name` is the model's in messages.
    `sizes` are the flowsheet's own values of the tags, and its step if time has none.
    """

    sample_time: float
    seconds: float | None = None
    units: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    tags: Sequence[str] = ()
    sensors: Sequence[str] = ()
    name: str = "the model"
    sizes: dict[str, float] = field(default_factory=dict, compare=False)

    def columns(self, names: Sequence[str]) -> dict[str, str]:
        """The column of each tag, and of each sensor's age, that has one."""
        # We write an apostrophe before a name that a spreadsheet would take for a formula.
        aliases = {tag: [*self.aliases.get(tag, ()), f"'{tag}"] for tag in self.tags}
        ages = [tag + AGE for tag in self.sensors if tag + AGE not in self.tags]
        return match_columns(names, [*self.tags, *ages], aliases)

    def conversion(self, tag: str, column: str, stated: str | None) -> Conversion:
        """From a column's unit to its tag's. For a tag that has no unit, see `check_size`."""
        own, in_name = self.units.get(tag), split_unit(column)[1]
        if not stated or not own or stated.endswith(MAYBE):
            return Conversion()
        if column == tag and stated == in_name and has_short_ending(tag):
            return Conversion()
        try:
            return convert(stated, own)
        except UnitError as error:
            # The brackets of a tag such as c[A] hold no unit, and a dash may only fill a row of units.
            is_name = column.casefold() == tag.casefold() or (
                column in self.aliases.get(tag, ()) and not is_unit(stated)
            )
            if (is_name and stated == in_name) or not stated.strip("-–"):
                return Conversion()
            raise LogError(
                f"column {column!r} is in {stated}, and {tag} is "
                f"{'a ratio' if own == RATIO else 'in ' + own}, but {error}. {_state_unit(column, own)}"
            ) from None

    def check_size(self, tag: str, column: str, stated: str | None, values: Vector) -> bool:
        """Where only the column or the tag has a sure unit, refuse readings that seem to need converting.

        The flowsheet's own value is the only evidence. Returns False if `values` cannot tell.
        """
        if stated is None and column.casefold() != tag.casefold():
            stated = possible_unit(column)
        if not stated or tag not in self.sizes or bool(self.units.get(tag)) != stated.endswith(MAYBE):
            return True
        readings = values[(np.abs(values) > 0) & ~are_codes(values)]
        if not len(readings):
            return False
        if self.units.get(tag):
            self._check_ending(tag, stated.removesuffix(MAYBE), readings[0])
        elif stated.strip("-–") and not (column == tag and stated == split_unit(tag)[1]):
            self._check_unconverted(tag, column, stated, readings)
        return True

    def _check_ending(self, tag: str, ending: str, first: float) -> None:
        own, unit = self.sizes[tag], self.units[tag]
        found = between(ending, unit)
        if own and found and abs(found.to_tag(first) - own) < abs(first - own):
            raise LogError(
                f"the name of the column for {tag} ends in {ending}, and its first value, {first:.4g}, is "
                f"nearer to the flowsheet's {own:.4g} {unit} if that is its unit. {_state_unit(tag, ending)} "
                f"If it is in {unit}, state that."
            )

    def _check_unconverted(self, tag: str, column: str, stated: str, readings: Vector) -> None:
        own, sizes = self.sizes[tag], np.abs(readings)
        fits = sizes.min() / 2 <= abs(own) <= 2 * sizes.max()
        better = None if tag == "time" else _better_unit(stated, readings[0], own)
        if (fits and not better) or not is_unit(stated):
            return
        what, setting = "values", f"units={{{tag!r}: {repr(better) if better else '...'}}}"
        if tag == "time":
            what, setting = "steps", "time_unit=..."
        raise LogError(
            f"column {column!r} is in {stated}, with {what} near {np.median(sizes):.3g}, but {self.name} has "
            f"no unit for {tag}, and {what} near {own:.3g}. Name the flowsheet's unit, with "
            f"PlantModel({setting}), or take the numbers as they are, with "
            f"read_log(..., units={{{column!r}: ''}}) or --unit '{column}=-'."
        )

    def clock(self, first: Stamp, stated_unit: str | None = None) -> Clock:
        """The clock of a log whose first time is `first`."""
        if isinstance(first, Real):
            if not (stated_unit and self.seconds):
                return Clock()
            return Clock(0.0, self.seconds / _seconds("time", stated_unit))
        if self.seconds is None:
            raise LogError(
                f"the log's times are dates or durations, but {self.name} does not say what its time is "
                "counted in. Give times as numbers, or give the PlantModel a `time_unit`, such as 's' or 'h'."
            )
        try:
            origin = pd.Timedelta(first) if isinstance(first, timedelta) else pd.Timestamp(first)
        except (TypeError, ValueError):
            raise LogError(f"{first!r} is not a time. Give a number or a date.") from None
        return Clock(origin, pd.Timedelta(seconds=self.seconds))

    def age_factor(self, clock: Clock, column: str, stated: str | None) -> float:
        """From an age column's own unit, or else that of the log's times, to the model's."""
        if not stated:
            return 1.0 if isinstance(clock.tick, pd.Timedelta) else 1 / clock.tick
        seconds = _seconds(column, stated)
        return seconds / (self.seconds or seconds)


def _better_unit(stated: str, first: float, own: float) -> str | None:
    """A unit in which the first reading is the flowsheet's starting value, where as written it is not."""
    if (gap := abs(first - own)) <= _SAME_VALUE * abs(own):
        return None
    conversions = {unit: found for unit in USUAL_IN_MODELS.split() if (found := between(stated, unit))}
    gaps = {unit: abs(found.to_tag(first) - own) for unit, found in conversions.items()}
    best = min(gaps, key=gaps.__getitem__, default=None)
    return best if best and gaps[best] <= min(_SAME_VALUE * abs(own), gap / 4) else None


def _seconds(column: str, stated: str) -> float:
    if (seconds := seconds_in(stated)) is None:
        raise LogError(
            f"{column} is in {stated!r}, which is not a unit of time. {_state_unit(column, 'min')}"
        )
    return seconds


def _state_unit(column: str, example: str) -> str:
    return (
        f"State its unit, as in read_log(..., units={{{column!r}: {example!r}}}), "
        f"--unit '{column}={example}' or log.attrs.setdefault('units', {{}})[{column!r}] = {example!r}."
    )


def no_column(
    missing: Sequence[str], columns: Sequence[str], what: str = "the log", sensors: Sequence[str] = ()
) -> LogError:
    hint = suggestion(missing[0], columns)
    unsampled = " A sensor that was never sampled needs an empty column." * bool({*missing} & {*sensors})
    return LogError(
        f"{what} has no column for {listing(missing)}; its columns are {listing(columns, 20)}. "
        f"{hint + ' ' if hint.endswith('?') else ''}"
        f"Name the right one, as in read_log(..., columns={{'column': {missing[0]!r}}}) or "
        f"--column 'column={missing[0]}'.{unsampled}"
    )


def to_vector(what: str, given: Mapping[str, Any], places: Mapping[str, int], default: Vector) -> Vector:
    """Values by tag, in the order of `places`. An absent tag, None or NaN leaves the default."""
    vector = default.copy()
    try:
        items = given.items()
    except AttributeError:
        raise LogError(f"{what}: give a dict by tag, not a {type(given).__name__}.") from None
    for tag, value in items:
        try:
            place = places[tag]
            if value is not None and value is not pd.NA and value == value:
                vector[place] = value
        except KeyError:
            raise TagError(f"{what}: {tag!r} is not one of its tags. {suggestion(tag, places)}") from None
        except (TypeError, ValueError):
            raise LogError(f"{what}: {tag} is {value!r}, which is not a number.") from None
    return vector


def checked_age(age: float, tag: str, stamp: Stamp) -> float:
    if age < 0 or age == np.inf:
        raise LogError(
            f"{tag}{AGE} is {age:g} at time {stamp}. Give how long before that time the sample was taken, "
            "or leave it empty for a sample that is on time."
        )
    return age


class BoundLog:
    """A log in a schema's terms. `frame` is the tidy log, and `times` are its rows' on the model's clock."""

    def __init__(self, schema: Schema, log: pd.DataFrame, what: str = "the log") -> None:
        self.schema, self.frame, self._what = schema, tidy_log(log), what
        if self.frame.empty:
            raise LogError(f"{what} has no rows.")
        self.columns = schema.columns(list(self.frame.columns))
        self.units = stated_units(self.frame)
        self.clock = schema.clock(self.frame.index[0], self.units.get("time"))
        self.times: Vector = self.clock.time_of(self.frame.index, "the log's first time")
        if isinstance(log, Log) and "units" not in log.attrs:
            raise LogError(
                f"{what} was read with units, but pandas has dropped them since. Put them back, with "
                "log.attrs = original.attrs, or take its numbers as they are, with pd.DataFrame(log)."
            )
        self._lost = lost_units(self.frame)
        if len(self.times) > 1 and self.frame.index.dtype.kind in "fiu":
            schema.check_size("time", "time", self.units.get("time"), np.diff(self.times))
            if "time" not in self.units:
                self._refuse_lost_unit("time", "time")
                self._check_time_unit(log)

    def _check_time_unit(self, log: pd.DataFrame) -> None:
        """Bare numbers are in the model's time unit, so those that cannot be meant so are refused."""
        step, sample_time = float(np.median(np.diff(self.times))), self.schema.sample_time
        unnamed = isinstance(log.index, pd.RangeIndex) and log.index.name is None and log.index.step == 1
        if unnamed and len(log.columns) == len(self.frame.columns) and not 0.5 <= sample_time <= 2:
            raise LogError(
                "the log has row numbers but no times, "
                f"and {self.schema.name} is sampled every {sample_time:g}. "
                f"Give it times, as in log.index = {sample_time:g} * log.index, or a column named time."
            )
        seconds = self.schema.seconds
        if seconds and 20_000 < self.times[0] < 80_000 and step < sample_time / 100 < step * 86_400 / seconds:
            raise LogError(
                f"the log's times, such as {self.times[0]:g}, are {step:.3g} apart, "
                f"but {self.schema.name} is sampled every {sample_time:g} "
                f"{self.schema.units.get('time', '')}. "
                "If they are a spreadsheet's dates, name the column 'date'. "
                "Otherwise give their unit in the header, as in 'time (h)'."
            )

    def require(self, tags: Sequence[str]) -> None:
        missing = [tag for tag in tags if tag not in self.columns]
        self.refuse_text(missing)
        if missing:
            raise no_column(missing, list(self.frame.columns), self._what, self.schema.sensors)

    def refuse_text(
        self, names: Sequence[str], advice: str = "Give numbers, and leave a cell empty where there is none."
    ) -> None:
        """Reading leaves out a column that has no numbers, and notes its first cell."""
        cells = self.frame.attrs.get("text_columns", {})
        for name, column in self.schema.columns(list(cells)).items():
            if name in names:
                raise LogError(f"column {column!r} holds text. {cells[column]} is not a number. {advice}")

    def values(self, tags: Sequence[str]) -> Matrix:
        """In the tags' units, where the log states others; NaN for a tag with no column."""
        values = np.full((len(self.frame), len(tags)), np.nan)
        for i, tag in enumerate(tags):
            if (column := self.columns.get(tag)) is not None:
                self._refuse_lost_unit(tag, column)
                conversion = self.schema.conversion(tag, column, self.units.get(column))
                values[:, i] = conversion.to_tag(self.frame[column].to_numpy())
                self.schema.check_size(tag, column, self._unit_of(column), values[:, i])
        return values

    def _unit_of(self, column: str) -> str | None:
        """Empty if the user has said that it has none."""
        notes = self.frame.attrs
        return (notes.get("possible_units", {}) | notes.get("units", {}) | self.units).get(column)

    def _refuse_lost_unit(self, tag: str, column: str) -> None:
        """A column with no unit may have had one, or be made from one that is gone."""
        own, attrs = self.schema.units.get(tag), self.frame.attrs
        if not own or column in self.units or column in attrs.get("units", {}):
            return
        if differ(unit := self._lost.get(column, ""), own):
            raise LogError(
                f"column {column!r} was read in {unit}, but pandas has dropped that unit since, as it does "
                f"in a join onto a plain DataFrame. {_state_unit(column, unit)}"
            )
        if column == "time" or column in attrs.get("unitless", ()):
            return
        for old, unit in orphaned_units(self.frame).items():
            if (found := between(unit, own)) and found.changes:
                raise LogError(
                    f"column {column!r} has no unit, but may have been made from {old!r}, "
                    f"which was in {unit}. {_state_unit(column, unit)}"
                )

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
                f"the input {listing(unset)} has no value at the start of {self._what} "
                f"(time {self.frame.index[0]}). Fill it in, or start the log at a row that has one."
            )
        return np.ascontiguousarray(pd.DataFrame(values).ffill().to_numpy())

    def take_late(
        self, tags: Sequence[str], times: Vector, samples: Matrix, usual_ages: Vector
    ) -> dict[int, list[Late]]:
        """Move the samples that have an age out of `samples`, and list them by their row of arrival."""
        late: dict[int, list[Late]] = {}
        self.refuse_text([tag + AGE for tag in tags], "Give each sample's age as a number.")
        for i, tag in enumerate(tags):
            ages = np.full(len(times), usual_ages[i])
            if tag + AGE not in self.schema.tags and (column := self.columns.get(tag + AGE)) is not None:
                factor = self.schema.age_factor(self.clock, column, self.units.get(column))
                ages = (self.frame[column] * factor).fillna(usual_ages[i]).to_numpy()
            for k in np.flatnonzero(~np.isnan(samples[:, i]) & (ages != 0)).tolist():
                age = checked_age(ages[k], tag, self.frame.index[k])
                late.setdefault(k, []).append(Late(i, float(times[k] - age), float(samples[k, i])))
                samples[k, i] = np.nan
        return late
