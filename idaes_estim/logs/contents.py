"""From a table's cells to numbers by tag, with its times still to be placed."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError
from idaes_estim.logs.cells import Kind
from idaes_estim.logs.columns import match_columns, split_unit
from idaes_estim.logs.dates import Stamps, read_stamps, serial_date
from idaes_estim.logs.options import Options
from idaes_estim.logs.quality import is_good
from idaes_estim.logs.readings import Readings, distinct
from idaes_estim.logs.table import Table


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
    signals: list[Signal] = field(default_factory=list)
    text_columns: dict[str, str] = field(default_factory=dict)


def read_contents(table: Table, options: Options) -> Contents:
    """Read every column of `table`, which is emptied to free memory."""
    layout = table.layout
    contents = Contents(table.source, table.rows, timezone=table.timezone)
    clock = None
    if not layout.time:
        contents.times = np.arange(len(table.rows)) * float(options.interval or 1)
    elif layout.dated:
        parts = [pc.cast(table.columns.pop(k), pa.string()).fill_null("") for k in layout.time]
        for cells in parts:
            refuse_no_time(table.source, layout.time_name, table.rows, np.array(pc.equal(cells, "")))
        cells = pc.binary_join_element_wise(*parts, " ")
        contents.times = read_stamps(table.source, layout.time_name, cells, table.rows, options)
    else:
        readings = Readings(table.source, layout.time_name)
        clock = Signal(
            "time", readings, *readings.add_column(table.columns.pop(layout.time[0]), table.rows, ())
        )
        refuse_no_time(table.source, layout.time_name, table.rows, ~np.isfinite(clock.values), readings)
        contents.times, contents.time_unit = clock.values, layout.units.get(layout.time[0])
        if layout.serial_dates:
            cells = pa.chunked_array([[serial_date(days) for days in clock.values]])
            contents.times = read_stamps(table.source, layout.time_name, cells, table.rows, options)

    groups = _groups(table, contents)
    renamed = {
        column: options.columns[name]
        for name, column in match_columns(contents.names, list(options.columns)).items()
    }
    flags = {k: _bad_flags(table, k, options) for k in set(layout.quality.values())}
    for name, column, at, unit in groups:
        if (tag := renamed.get(name, name)) is None:
            continue
        cells = table.columns.pop(column) if at is None else table.columns[column].take(at)
        chosen = slice(None) if at is None else at
        readings = Readings(table.source, name)
        if column in layout.quality:
            words, which, bad = flags[layout.quality[column]]
            counts = np.bincount(which[chosen], minlength=len(words))
            readings.status.update({words[k]: int(counts[k]) for k in np.flatnonzero(bad & (counts > 0))})
            blank = pa.scalar("" if pa.types.is_string(cells.type) else None, cells.type)
            cells = pc.if_else(pa.array(bad[which[chosen]]), blank, cells)
        flagged = readings.status.copy()
        values, kinds = readings.add_column(cells, table.rows[chosen], options.missing)
        if readings.is_text() and (written := readings.unit_in_cells()):
            bare = Readings(table.source, name, status=flagged)
            numbers = pc.replace_substring_regex(cells, rf"(\d) ?\Q{written}\E$", r"\1")
            found = bare.add_column(numbers, table.rows[chosen], options.missing)
            if not bare.counts[Kind.TEXT]:
                readings, (values, kinds), unit = bare, found, written
        if readings.is_text() and name not in renamed:
            contents.text_columns[name] = readings.cite(Kind.TEXT)
            continue
        readings.refuse_text()
        contents.signals.append(Signal(tag, readings, values, kinds, unit, at))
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


def _groups(table: Table, contents: Contents) -> list[tuple[str, int, np.ndarray | None, str | None]]:
    """Name, value column, rows and unit of each signal."""
    layout = table.layout
    groups: list[tuple[str, int, np.ndarray | None, str | None]]
    if layout.tag is None:
        groups = [(layout.header[k], k, None, layout.units.get(k)) for k in layout.values]
    else:
        names, contents.tag_numbers = distinct(table.columns[layout.tag])
        if "" in names:
            row = table.rows[np.argmax(contents.tag_numbers == names.index(""))]
            raise LogError(
                f"{table.source}, row {row}, column {layout.header[layout.tag]!r}: "
                "the tag is missing. Add it, or remove the row."
            )
        order = np.argsort(contents.tag_numbers, kind="stable")
        rows = np.split(order, np.cumsum(np.bincount(contents.tag_numbers))[:-1])
        value = layout.values[0]
        table.columns[value] = pa.chunked_array([table.columns[value].combine_chunks()])
        units = _long_units(table, names, rows)
        groups = [(name, value, at, unit) for name, at, unit in zip(names, rows, units, strict=True)]
    contents.names = [group[0] for group in groups]
    return groups


def _long_units(table: Table, names: list[str], rows: list[np.ndarray]) -> Iterator[str | None]:
    column = table.layout.unit
    words, which = (
        ([""], np.zeros(len(table.rows), int)) if column is None else distinct(table.columns[column])
    )
    for name, at in zip(names, rows, strict=True):
        units = [k for k in np.unique(which[at]) if words[k]]
        if len(units) > 1:
            raise LogError(
                f"{table.source}, row {table.rows[at[np.argmax(which[at] == units[1])]]}: "
                f"{name!r} is logged in {words[units[0]]!r} and in {words[units[1]]!r}. Use one unit."
            )
        yield words[units[0]] if units else split_unit(name)[1]


def _bad_flags(table: Table, column: int, options: Options) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The different flags, each row's among them, and which are bad."""
    words, which = distinct(table.columns[column])
    rows = table.rows[np.unique(which, return_index=True)[1]]
    place = f"column {table.layout.header[column]!r}"
    good = [
        is_good(word, words, options.good_quality, f"{table.source}, row {row}, {place}")
        for word, row in zip(words, rows, strict=True)
    ]
    return words, which, ~np.array(good)
