"""Following a log as it is written."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from idaes_estim.errors import LogError, suggestion
from idaes_estim.logs.cells import Kind, read_cell
from idaes_estim.logs.columns import match_columns, split_unit
from idaes_estim.logs.contents import refuse_no_time
from idaes_estim.logs.date_order import ambiguous_date, sole_reading
from idaes_estim.logs.dates import DAY, Stamps, read_stamps, serial_dates
from idaes_estim.logs.delimited import find_table, no_delimited_table, split_rows, text_lines
from idaes_estim.logs.layout import HEAD_ROWS
from idaes_estim.logs.names import IS_BAD, IS_GOOD, REMARK, plain
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.quality import Flags
from idaes_estim.logs.readings import Readings
from idaes_estim.logs.roles import Layout
from idaes_estim.logs.table import data_rows
from idaes_estim.logs.zones import instants


def follow_log(
    stream: Iterable[str], units: dict[str, str] | None = None, **options: Any
) -> Iterator[tuple[float | pd.Timestamp, dict[str, float]]]:
    """Yield ``(time, values by tag)`` for each row of delimited text, as soon as it arrives.

    Takes the options of `read_log`. Rows are neither sorted nor merged; a row of a long log holds one tag.
    A missing sample is NaN. Only earlier rows can settle a doubtful date or number, so a stream needs
    `dayfirst` and `decimal` more often than a file does. The units that the text states, of the tags and of
    ``time``, are added to `units` before the row that needs them. Those that it holds at the start stand.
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
    rows = data_rows(source, layout, split_rows(source, chain(head, lines), dialect))
    for count, (row, cells) in enumerate(rows):
        time, sample = values.read(row, [cell.strip() for cell in cells])
        if units is not None and (not count or layout.tag is not None):
            units |= values.units(cells)
        if layout.serial_dates:
            cells[layout.time[0]] = serial_dates(np.array([time]))[0]
        if layout.dated or layout.serial_dates:
            yield clock.read(row, cells), sample
        else:
            yield time if layout.time else count * float(settings.interval or 1), sample


class _Values:
    """Reads each row's numbers in the light of the rows before it."""

    def __init__(self, source: str, layout: Layout, options: Options) -> None:
        self.source, self.layout, self.options = source, layout, options
        self.seen: dict[str | None, Readings] = {None: Readings(source, layout.time_name)}
        self.flags = Flags(source, layout.flags, options.good_quality)
        self.trusted_zeros: set[int] = set()
        self.last_row: list[str] = []
        self.qualified: dict[str, list[str]] = {}
        self.renamed: dict[str, str | None] = {}
        if layout.tag is None:
            names = list(dict.fromkeys(layout.header[column] for column in layout.values))
            found = self._meet(names)
            if lost := [name for name in options.columns if name not in found]:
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
            self._refuse_second_sensor(row, cells, cells[layout.tag])
            columns = [next((k for k in columns if read_cell(cells[k])[1] != Kind.BLANK), columns[0])]
        else:
            self._refuse_turns(row, cells)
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
            value = readings.add_cell(text, row, self.options.missing)
            if name in self.renamed or not readings.is_text():
                readings.refuse_text()
                parsed[name] = value
        numbers = {name: self._settled(name, *value) for name, value in parsed.items()}
        sample = {self.renamed.get(name) or name: value for name, value in numbers.items() if name}
        return numbers.get(None, math.nan), sample

    def units(self, cells: list[str]) -> dict[str, str]:
        """Those stated for the time, and for the tags in a row that has been read."""
        layout, given = self.layout, self.options.units
        found = {"time": layout.units.get(layout.time[0]) if layout.time else None}
        for column in layout.values if layout.tag is None else layout.values[:1]:
            name, unit = layout.header[column], layout.units.get(column)
            if layout.tag is not None:
                name = cells[layout.tag].strip()
                unit = split_unit(name)[1] or unit
            if column in layout.unit_columns:
                unit = cells[layout.unit_columns[column]].strip() or unit
            if cells[column].strip().endswith("%") and "%" not in (unit or ""):
                unit = "%"
            if tag := self.renamed.get(name, name):
                found[tag] = next((given[key] for key in (name, split_unit(name)[0]) if key in given), unit)
        return {tag: given.get(tag, unit) for tag, unit in found.items() if unit is not None}

    def _refuse_second_sensor(self, row: int, cells: list[str], name: str) -> None:
        """Rows already given cannot be renamed, as a file's are."""
        labels = [cells[k] for k in self.layout.qualifiers]
        if self.qualified.setdefault(name, labels) != labels:
            raise LogError(
                f"{self.source}, row {row}: {name!r} comes from {'.'.join(self.qualified[name])!r} and from "
                f"{'.'.join(labels)!r}. Send one of them, or give each its own tag."
            )

    def _refuse_turns(self, row: int, cells: list[str]) -> None:
        """A second label at one time shows that a log which looked wide holds several sensors in a column."""
        layout, last, self.last_row = self.layout, self.last_row, cells
        if not (last and layout.time) or any(cells[k] != last[k] for k in layout.time):
            return
        for k in layout.values:
            name, kinds = layout.header[k], {read_cell(cells[k])[1], read_cell(last[k])[1]}
            is_label = kinds == {Kind.TEXT} and not REMARK.search(plain(name)) and name not in self.renamed
            if is_label and cells[k] != last[k] and k not in layout.flags:
                raise LogError(
                    f"{self.source}, row {row}, column {name!r}: {last[k]!r} and {cells[k]!r} seem to be "
                    f"different sensors. Name the columns, as in {option('header', 'time,tag,value')}."
                )

    def _is_good(self, row: int, cells: list[str], column: int) -> bool:
        layout, flags = self.layout, self.flags
        columns = layout.quality.get(column if layout.tag is None else layout.values[0], ())
        for k in (k for k in columns if k in flags.codes):
            if not self.options.good_quality and layout.flags[k].kind not in (IS_GOOD, IS_BAD):
                if k in self.trusted_zeros and not flags.zero_is_good(k):
                    raise LogError(
                        f"{self.source}, row {row}: quality {cells[k]!r} shows that the earlier rows of "
                        "quality 0 were not good, as they would be in OPC UA. Start again with the good "
                        f"flags named, as in {option('good_quality', 192)}."
                    )
                if 0 in flags.codes[k] and flags.zero_is_good(k):
                    self.trusted_zeros.add(k)
            if not flags.is_good(k, cells[k], row):
                return False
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
            self.source, layout.time_name, pa.chunked_array([[" ".join(parts)]]), rows, self.options
        )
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
