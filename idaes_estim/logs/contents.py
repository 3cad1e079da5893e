"""From a table's cells to numbers by tag, with its times still to be placed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError
from idaes_estim.logs.cells import Kind
from idaes_estim.logs.columns import match_columns, possible_unit
from idaes_estim.logs.dates import Stamps, read_stamps, serial_dates
from idaes_estim.logs.options import Options
from idaes_estim.logs.quality import Flags, unclear_zero
from idaes_estim.logs.readings import Readings, distinct
from idaes_estim.logs.sensors import Sensor, find_sensors
from idaes_estim.logs.spellings import SECONDS
from idaes_estim.logs.table import Table
from idaes_estim.logs.time_parts import seconds_past
from idaes_estim.logs.units import differ


@dataclass
class Signal:
    """One column of a wide log, or one tag of a long one."""

    tag: str
    readings: Readings
    values: np.ndarray
    kinds: np.ndarray
    unit: str | None = None
    # Its rows among the table's, in a long log.
    at: np.ndarray | None = None


@dataclass
class Contents:
    """What one file holds."""

    source: str
    rows: np.ndarray
    times: np.ndarray | Stamps = field(init=False)
    time_unit: str | None = None
    timezone: str | None = None
    tag_numbers: np.ndarray | None = None
    names: list[str] = field(default_factory=list)
    # The columns that are not signals, such as those of tags and flags.
    other_names: list[str] = field(default_factory=list)
    signals: list[Signal] = field(default_factory=list)
    text_columns: dict[str, str] = field(default_factory=dict)


def read_contents(table: Table, options: Options, times: np.ndarray | None = None) -> Contents:
    """Read every column of `table`, which is emptied to free memory. A DataFrame brings its own `times`."""
    layout = table.layout
    contents = Contents(table.source, table.rows, timezone=table.timezone)
    clock = None
    past = seconds_past(table.source, layout.header, layout.time_parts, table.columns, table.rows)
    if times is not None:
        contents.times = times
    elif not layout.time:
        contents.times = np.arange(len(table.rows)) * float(options.interval or 1)
    elif layout.dated:
        parts = [pc.cast(table.columns.pop(k), pa.string()).fill_null("") for k in layout.time]
        for cells in parts:
            refuse_no_time(table.source, layout.time_name, table.rows, np.array(pc.equal(cells, "")))
        cells = pc.binary_join_element_wise(*parts, layout.time_separator)
        contents.times = read_stamps(table.source, layout.time_name, cells, table.rows, options)
        if layout.time_parts:
            contents.times.add(past)
    else:
        readings = Readings(table.source, layout.time_name)
        cells = table.columns.pop(layout.time[0])
        if layout.time_ending:
            cells = pc.replace_substring_regex(cells, rf"(\d) ?{layout.time_ending}$", r"\1")
        clock = Signal("time", readings, *readings.add_column(cells, table.rows, ()))
        refuse_no_time(table.source, layout.time_name, table.rows, ~np.isfinite(clock.values), readings)
        contents.times, contents.time_unit = clock.values, layout.units.get(layout.time[0])
        if layout.time_parts:
            clock.values += past / SECONDS[layout.units[layout.time[0]].lower()]
        if layout.serial_dates:
            cells = pa.chunked_array([serial_dates(clock.values, table.epoch)])
            contents.times = read_stamps(table.source, layout.time_name, cells, table.rows, options)

    flags, zeros = _bad_flags(table, options)
    sensors = _sensors(table, contents, options, set(flags))
    renamed, stated = (
        {column: given[name] for name, column in match_columns(contents.names, list(given)).items()}
        for given in (options.columns, options.units)
    )
    ranges = []  # Of the sensors whose quality is always 0.
    for name, column, at, unit in sensors:
        if (tag := renamed.get(name, name)) is None:
            continue
        cells = table.columns.pop(column) if at is None else table.columns[column].take(at)
        chosen = slice(None) if at is None else at
        readings = Readings(table.source, name)
        for words, which, bad in (flags[k] for k in layout.quality.get(column, ()) if k in flags):
            counts = np.bincount(which[chosen], minlength=len(words))
            readings.status.update({words[k]: int(counts[k]) for k in np.flatnonzero(bad & (counts > 0))})
            blank = pa.scalar("" if pa.types.is_string(cells.type) else None, cells.type)
            cells = pc.if_else(pa.array(bad[which[chosen]]), blank, cells)
        flagged = readings.status.copy()
        values, kinds = readings.add_column(cells, table.rows[chosen], options.missing)
        if readings.is_text() and (written := readings.unit_in(readings.first[Kind.TEXT][1])):
            bare = Readings(table.source, name, status=flagged)
            numbers = pc.replace_substring_regex(cells, rf"(\d) ?\Q{written}\E$", r"\1")
            found = bare.add_column(numbers, table.rows[chosen], options.missing)
            if not bare.counts[Kind.TEXT]:
                readings, (values, kinds), unit = bare, found, written
        if readings.is_text() and name not in renamed:
            contents.text_columns[name] = readings.cite(Kind.TEXT)
            continue
        readings.refuse_text()
        if _in_percent(cells, values, readings) and "%" not in (unit or ""):
            unit = "%"
        if zeros.intersection(layout.quality.get(column, ())) and np.isfinite(values).sum() > 1:
            ranges.append(np.ptp(values[np.isfinite(values)]))
        unit = stated.get(name, options.units.get(tag, unit))
        contents.signals.append(Signal(tag, readings, values, kinds, unit, at))
    if ranges and not any(ranges):
        raise unclear_zero(table.source, layout.header[min(zeros)])
    contents.time_unit = options.units.get("time", options.units.get(layout.time_name, contents.time_unit))
    table.columns.clear()
    settle_marks(contents.signals + ([clock] if clock else []), options.decimal, table.semicolons)
    return contents


def refuse_no_time(
    source: str, name: str, rows: np.ndarray, wrong: np.ndarray, readings: Readings | None = None
) -> None:
    """Raise at the first row whose time is `wrong`."""
    if wrong.any():
        row = rows[np.argmax(wrong)]
        for kind in (Kind.TEXT, Kind.STATUS):
            if readings and kind in readings.first and readings.first[kind][0] == row:
                raise LogError(f"{readings.cite(kind)} is not a time. Correct it, or remove the row.")
        raise LogError(
            f"{source}, row {row}, column {name!r}: the time is missing. Add it, or remove the row."
        )


def settle_marks(signals: list[Signal], decimal: str | None, semicolons: bool = False) -> None:
    """Give numbers such as 1,234 their true value."""
    everyone = [signal.readings for signal in signals if signal.readings.marks()]
    for signal in signals:
        # Between semicolons, 1.234 beside 987 looks like thousands.
        suspect = semicolons and (np.abs(signal.values[signal.kinds == Kind.PLAIN]) >= 100).any()
        suspect = suspect and (np.abs(signal.values[signal.kinds == Kind.DOUBTFUL_POINT]) < 10).any()
        if thousands := signal.readings.settle(decimal, everyone, trust_point=not suspect):
            grouped = signal.kinds == thousands
            signal.values[grouped] = np.rint(1000 * signal.values[grouped])


def _in_percent(cells: pa.ChunkedArray, values: np.ndarray, readings: Readings) -> bool:
    """Whether the cells are written as 45%. A bare 0.45 among those could mean either."""
    if not pa.types.is_string(cells.type) or not (signed := np.array(pc.ends_with(cells, "%"))).any():
        return False
    bare = np.abs(values[~signed & np.isfinite(values)])
    if len(bare) and 0 < bare.max() <= 1 < np.abs(values[signed]).max():
        raise LogError(
            f"{readings.source}, column {readings.name!r}: some cells are percentages, and others are "
            f"fractions such as {bare.max():g}. Give the whole column one format."
        )
    return True


def _sensors(table: Table, contents: Contents, options: Options, flags: set[int]) -> list[Sensor]:
    layout, times = table.layout, contents.times
    ignored = {k for k, name in enumerate(layout.header) if name in options.columns}
    order = times if isinstance(times, np.ndarray) else next(iter(times.candidates.values()))
    sensors = find_sensors(table, [k for k in layout.values if k not in flags], order, ignored)
    contents.names = [sensor.name for sensor in sensors]
    contents.other_names = [name for name in layout.header if name not in contents.names]
    if sensors and sensors[0].at is not None:
        contents.tag_numbers = np.zeros(len(order), dtype=np.int32)
        for number, sensor in enumerate(sensors):
            contents.tag_numbers[sensor.at] = number
    return sensors


def _bad_flags(
    table: Table, options: Options
) -> tuple[dict[int, tuple[list[str], np.ndarray, np.ndarray]], set[int]]:
    """For each quality column: its different flags, each row's among them, and which are bad.

    Also the columns whose flags are all a zero that no other code explains.
    """
    cells = {k: distinct(table.columns[k]) for k in table.layout.flags}
    flags = Flags(table.source, table.layout.flags, options.good_quality)
    flags.show({k: words for k, (words, _) in cells.items()})
    found = {}
    for k in flags.codes:
        words, which = cells[k]
        rows = table.rows[np.unique(which, return_index=True)[1]]
        good = [flags.is_good(k, word, row) for word, row in zip(words, rows, strict=True)]
        found[k] = words, which, ~np.array(good)
    return found, {k for k, (words, _) in cells.items() if len(words) == 1 and flags.awaits_code(k, words[0])}


def describe(files: list[Contents]) -> dict[str, Any]:
    """The ``attrs`` of the log that these files make up."""
    units: dict[str, tuple[str, str]] = {}
    status: dict[str, Counter[str]] = {}
    possible = {}
    for file in files:
        for tag, unit in [("time", file.time_unit), *((signal.tag, signal.unit) for signal in file.signals)]:
            if unit is not None and differ(units.setdefault(tag, (unit, file.source))[0], unit):
                raise LogError(
                    f"{tag!r} is in {units[tag][0]!r} in {units[tag][1]}, but in {unit!r} in {file.source}. "
                    "Export them in one unit."
                )
        for signal in file.signals:
            is_renamed = signal.unit is None and signal.tag != signal.readings.name
            if is_renamed and (ending := possible_unit(signal.readings.name)):
                possible[signal.tag] = ending
            if signal.readings.status:
                status.setdefault(signal.tag, Counter()).update(signal.readings.status)
    return {
        "units": {tag: unit for tag, (unit, _) in units.items()},
        **({"possible_units": possible} if possible else {}),
        "status_words": {tag: dict(counts) for tag, counts in status.items()},
        "text_columns": {name: place for file in files for name, place in file.text_columns.items()},
    }
