"""Following a log as it is written."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from idaes_estim.errors import LogError, suggestion
from idaes_estim.logs.cells import Kind, read_cell
from idaes_estim.logs.columns import match_columns, possible_unit, split_unit
from idaes_estim.logs.contents import refuse_no_time
from idaes_estim.logs.date_order import ambiguous_date, sole_reading
from idaes_estim.logs.dates import DAY, Stamps, read_stamps, serial_dates
from idaes_estim.logs.delimited import find_table, no_delimited_table, split_rows, text_lines
from idaes_estim.logs.layout import HEAD_ROWS, Row
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.quality import Flags, unclear_zero
from idaes_estim.logs.readings import Readings
from idaes_estim.logs.roles import Layout
from idaes_estim.logs.sensors import LabelWatch
from idaes_estim.logs.spellings import SECONDS
from idaes_estim.logs.table import data_rows
from idaes_estim.logs.time_parts import seconds_past
from idaes_estim.logs.units import differ
from idaes_estim.logs.zones import instants

# A feed that starts with quality 0 is held back for at least this many rows, unless other codes come.
_HELD_ROWS = 5
_MOST_BAD_ROWS = 4


def follow_log(
    stream: Iterable[str],
    units: dict[str, str] | None = None,
    on_bad_row: Callable[[LogError], None] | None = None,
    **options: Any,
) -> Iterator[tuple[float | pd.Timestamp, dict[str, float]]]:
    """Yield ``(time, values by tag)`` for each row of delimited text, as soon as it arrives.

    Takes the options of `read_log`. Rows are neither sorted nor merged; a row of a long log holds one tag.
    A missing sample is NaN. Only earlier rows can settle a doubtful date or number, so a stream needs
    `dayfirst` and `decimal` more often than a file does. The units that the text states, of the tags and of
    ``time``, are added to `units` before the row that needs them. Those that it holds at the start stand.
    With `on_bad_row`, a row that cannot be read is passed over and its error given to that function, unless
    it is the first row, or the fifth bad one running.
    """
    settings = Options(**options, units=units or {})
    name = getattr(stream, "name", None)
    source = "Standard input" if name == "<stdin>" else name if isinstance(name, str) else "The stream"
    lines, head, found = text_lines(source, stream), [], None
    for line in lines:
        head.append(line)
        found = find_table(source, head, settings, live=True)
        # Several rows of numbers under no usable header will not get better by waiting.
        if found or len(head) >= HEAD_ROWS or sum(text.lstrip()[:1].isdigit() for text in head) >= 5:
            break
    if found is None:
        raise no_delimited_table(source, head, settings)
    dialect, layout = found
    values = _Values(source, layout, settings)
    clock = _Clock(source, layout, settings)
    cut = split_rows(source, chain(head, lines), dialect)
    labels = LabelWatch(source, layout, settings.columns)

    def read(count: int, row: int, cells: list[str]) -> tuple[float | pd.Timestamp, dict[str, float]]:
        cells = [cell.strip() for cell in cells]
        time, sample = values.read(row, cells)
        if (
            not count
            or layout.tag is not None
            or layout.unit_columns
            or values.in_cells
            or "%" in "".join(cells)
        ):
            stated = values.units(row, cells)
            if units is not None:
                units.update(stated)
        if layout.serial_dates:
            cells[layout.time[0]] = serial_dates(np.array([time]))[0]
        if layout.dated or layout.serial_dates:
            time = clock.read(row, cells)
        elif not layout.time:
            time = count * float(settings.interval or 1)
        elif layout.time_parts:
            time += float(clock.past(row, cells)[0]) / SECONDS[layout.units[layout.time[0]].lower()]
        if sample:
            labels.check(row, cells, time, values.in_cells)
        return time, sample

    count, bad = 0, _MOST_BAD_ROWS
    for line_row in chain(values.look_ahead(data_rows(source, layout, cut)), cut):
        try:
            taken = [read(count, *row) for row in data_rows(source, layout, [line_row])]
        except LogError as error:
            if on_bad_row is None or bad >= _MOST_BAD_ROWS:
                raise
            on_bad_row(error)
            values.forget_text(line_row[0])
            count, bad = count + 1, bad + 1
            continue
        if taken:
            count, bad = count + 1, 0
            yield taken[0]


class _Values:
    """Reads each row's numbers in the light of the rows before it."""

    def __init__(self, source: str, layout: Layout, options: Options) -> None:
        self.source, self.layout, self.options = source, layout, options
        self.seen: dict[str | None, Readings] = {None: Readings(source, layout.time_name)}
        self.flags = Flags(source, layout.flags, options.good_quality)
        # By column, the first flag whose sample was passed on.
        self.trusted: dict[int, str] = {}
        self.stated: dict[str, str] = {}
        self.in_cells: dict[str, str] = {}
        self.renamed: dict[str, str | None] = {}
        if layout.tag is None:
            names = list(dict.fromkeys(layout.header[column] for column in layout.values))
            found = self._meet(names)
            if lost := [name for name in options.columns if name not in (*found, *layout.header)]:
                raise LogError(f"{source}: there is no column {lost[0]!r}. {suggestion(lost[0], names)}")

    def _meet(self, names: list[str]) -> dict[str, str]:
        self.seen |= {name: Readings(self.source, name) for name in names}
        found = match_columns(names, list(self.options.columns))
        self.renamed |= {column: self.options.columns[name] for name, column in found.items()}
        tags = [tag for name in self.seen if name and (tag := self.renamed.get(name, name))]
        if len(set(tags)) < len(tags):
            raise LogError(
                f"{self.source}: two columns would both be {max(tags, key=tags.count)!r}. "
                "Give one another name with columns (--column)."
            )
        return found

    def forget_text(self, row: int) -> None:
        """The text in a row that is left out must not count against its column in later rows."""
        for readings in self.seen.values():
            if readings.first.get(Kind.TEXT, (None,))[0] == row:
                del readings.first[Kind.TEXT], readings.counts[Kind.TEXT]

    def look_ahead(self, rows: Iterator[Row]) -> list[Row]:
        """Take the first rows, until they show what quality 0 means.

        Another code shows it. So does a reading that moves, since OPC DA holds a bad one still.
        """
        layout, held, moves = self.layout, [], False
        first: dict[tuple[str, int], str] = {}
        for row, cells in rows:
            held.append((row, cells))
            self.flags.show({k: [cells[k].strip()] for k in layout.flags})
            zeros = [k for k in layout.flags if self.flags.awaits_code(k, cells[k])]
            tag = "" if layout.tag is None else cells[layout.tag]
            for k in layout.values:
                if layout.tag is not None or set(zeros).intersection(layout.quality.get(k, ())):
                    moves |= first.setdefault((tag, k), cells[k]) != cells[k]
            if not zeros or (moves and len(held) >= _HELD_ROWS):
                break
            if len(held) >= HEAD_ROWS + len(first):
                raise unclear_zero(self.source, layout.header[zeros[0]])
        return held

    def read(self, row: int, cells: list[str]) -> tuple[float, dict[str, float]]:
        """The row's time, if that is a number, and its values."""
        layout = self.layout
        parsed: dict[str | None, tuple[float, Kind]] = {}
        if layout.time and not layout.dated:
            parsed[None] = self.seen[None].add_cell(
                cells[layout.time[0]].removesuffix(layout.time_ending), row, ()
            )
            wrong = np.array([not math.isfinite(parsed[None][0])])
            refuse_no_time(self.source, layout.time_name, np.array([row]), wrong, self.seen[None])
        self.flags.show({k: [cells[k]] for k in layout.flags})
        columns = [k for k in layout.values if k not in self.flags.codes]
        if layout.tag is not None:
            columns = [next((k for k in columns if read_cell(cells[k])[1] != Kind.BLANK), columns[0])]
        for column in columns:
            name = layout.header[column] if layout.tag is None else cells[layout.tag]
            if not name:
                raise LogError(f"{self.source}, row {row}: the tag is missing. Add it, or remove the row.")
            if name not in self.seen:
                self._meet([name])
            if self.renamed.get(name, name) is None:
                continue
            readings = self.seen[name]
            text = cells[column] if self._is_good(row, cells, column) else ""
            is_first = not readings.counts.keys() - {Kind.BLANK, Kind.STATUS}
            if is_first and read_cell(text)[1] == Kind.TEXT and (unit := readings.unit_in(text)):
                self.in_cells[name] = unit
            if name in self.in_cells and readings.unit_in(text) == self.in_cells[name]:
                text = text.removesuffix(self.in_cells[name])
            value = readings.add_cell(text, row, self.options.missing)
            if name in self.renamed or not readings.is_text():
                readings.refuse_text()
                parsed[name] = value
        numbers = {name: self._settled(name, *value) for name, value in parsed.items()}
        sample = {self.renamed.get(name) or name: value for name, value in numbers.items() if name}
        return numbers.get(None, math.nan), sample

    def units(self, row: int, cells: list[str]) -> dict[str, str]:
        """Those stated for the time, and for the tags in a row that has been read."""
        layout, given = self.layout, self.options.units
        found = {"time": layout.units.get(layout.time[0]) if layout.time else None}
        for column in layout.values if layout.tag is None else layout.values[:1]:
            name, unit = layout.header[column], layout.units.get(column)
            if layout.tag is not None:
                name = cells[layout.tag]
                unit = split_unit(name)[1] or unit
            if column in layout.unit_columns:
                unit = cells[layout.unit_columns[column]] or self.stated.get(name, unit)
            if cells[column].endswith("%") and "%" not in (unit or ""):
                self.in_cells[name] = "%"
            unit = self.in_cells.get(name, unit)
            if tag := self.renamed.get(name, name):
                if unit and differ(self.stated.setdefault(name, unit), unit):
                    raise LogError(
                        f"{self.source}, row {row}: {name!r} is logged in {self.stated[name]!r} and in "
                        f"{unit!r}. Use one unit."
                    )
                unit = unit or (possible_unit(name) if tag != name else None)
                found[tag] = next((given[key] for key in (name, split_unit(name)[0]) if key in given), unit)
        return {tag: given.get(tag, unit) for tag, unit in found.items() if unit is not None}

    def _is_good(self, row: int, cells: list[str], column: int) -> bool:
        layout, flags = self.layout, self.flags
        columns = layout.quality.get(column if layout.tag is None else layout.values[0], ())
        known = [k for k in columns if k in flags.codes]
        for k in known:
            if k in self.trusted and not flags.is_good(k, self.trusted[k], row):
                raise LogError(
                    f"{self.source}, row {row}: quality {cells[k]!r} shows that the earlier rows of "
                    f"quality {self.trusted[k]} were not good. Start again with the good "
                    f"flags named, as in {option('good_quality', 192)}."
                )
        if not all(flags.is_good(k, cells[k], row) for k in known):
            return False
        self.trusted |= {k: cells[k] for k in columns if k not in self.trusted and cells[k].isdigit()}
        return True

    def _settled(self, name: str | None, value: float, kind: Kind) -> float:
        others = (readings for readings in self.seen.values() if not readings.is_text())
        thousands = self.seen[name].settle(self.options.decimal, others, trust_point=True)
        return float(round(1000 * value)) if kind == thousands else value


class _Clock:
    """Reads each row's date in the light of the rows before it."""

    def __init__(self, source: str, layout: Layout, options: Options) -> None:
        self.source, self.layout, self.options = source, layout, options
        self.orders = {"day", "month"}
        self.zoned: bool | None = None
        self.latest: int | None = None
        self.latest_by_tag: dict[str, int] = {}

    def read(self, row: int, cells: list[str]) -> pd.Timestamp:
        layout, zone, rows = self.layout, self.options.timezone, np.array([row])
        parts = [cells[column].strip() for column in layout.time]
        refuse_no_time(self.source, layout.time_name, rows, np.array([not all(parts)]))
        stamps = read_stamps(
            self.source,
            layout.time_name,
            pa.chunked_array([[layout.time_separator.join(parts)]]),
            rows,
            self.options,
        )
        if layout.time_parts:
            stamps.add(self.past(row, cells))
        clock = self._in_known_order(stamps)
        if not stamps.dated and self.latest is not None and clock[0] < DAY:
            clock = clock + max(0, round((self.latest - clock[0]) / DAY)) * DAY
        zoned = zone is not None or not np.isnan(stamps.offsets[0])
        if self.zoned not in (None, zoned):
            raise LogError(
                f"{stamps.cite(0)}: some rows have a time zone and some do not. "
                f"Name it, as in {option('timezone', 'Europe/Berlin')}."
            )
        self.zoned = zoned
        early, late = (int(times[0]) for times in instants(stamps, clock, zone))
        tag = "" if layout.tag is None else cells[layout.tag]
        time = early if early == late else self._pass(stamps, tag, early, late)
        self.latest_by_tag[tag] = time
        self.latest = time if self.latest is None else max(time, self.latest)
        stamp = pd.Timestamp(np.datetime64(time, "us"))
        return stamp.tz_localize("UTC").tz_convert(zone or "UTC") if zoned else stamp

    def past(self, row: int, cells: list[str]) -> np.ndarray:
        columns = {k: pa.chunked_array([[cells[k]]]) for k in self.layout.time_parts}
        return seconds_past(self.source, self.layout.header, self.layout.time_parts, columns, np.array([row]))

    def _in_known_order(self, stamps: Stamps) -> np.ndarray:
        if not self.options.time_format:
            self.orders &= set(stamps.candidates)
            if not self.orders:
                raise LogError(
                    f"{stamps.cite(0)} does not have day and month in the order of the rows before it. "
                    f"Correct it, or give its form, as in {option('time_format', '%y-%m-%d %H:%M')}."
                )
            stamps.candidates = {order: stamps.candidates[order] for order in self.orders}
        clock = sole_reading(stamps)
        if clock is not None:
            return clock
        # After 01/01, a row that follows within a day shows the order.
        near = [
            o
            for o, t in stamps.candidates.items()
            if self.latest is not None and abs(t[0] - self.latest) < DAY
        ]
        if len(near) != 1:
            raise ambiguous_date(stamps)
        self.orders = set(near)
        return stamps.candidates[near[0]]

    def _pass(self, stamps: Stamps, tag: str, early: int, late: int) -> int:
        """In the hour that comes twice, the instant nearer to the latest row."""
        if self.latest is None:
            raise LogError(
                f"{stamps.cite(0)} came twice, as daylight saving ended, and no earlier row shows which is "
                "meant. Add the UTC offset, as in 02:30+02:00."
            )
        hourly = self.latest_by_tag.get(tag) == early and early % (late - early) == 0
        return late if hourly or abs(late - self.latest) <= abs(early - self.latest) else early
