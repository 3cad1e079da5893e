"""Finding the header, the units and the time column."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from idaes_estim.errors import LogError, listing, suggestion
from idaes_estim.logs import names
from idaes_estim.logs.cells import is_number, read_cell
from idaes_estim.logs.columns import is_plain_unit, match_columns, split_unit, time_unit_in
from idaes_estim.logs.dates import stamp_parts
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.quality import is_flag
from idaes_estim.logs.roles import Layout, assign_roles, cell_at, header_names
from idaes_estim.logs.spellings import SECONDS
from idaes_estim.logs.time_parts import DAY, calendar_columns, finer_parts
from idaes_estim.logs.units import differ, is_unit

Row = tuple[int, list[str]]
HEAD_ROWS = 200

# Unix times from 2001 to 2096, in each unit that they come in.
_UNIX_TIME = {"s": 1e9, "ms": 1e12, "us": 1e15, "ns": 1e18}


def time_columns(header: Sequence[str]) -> list[int]:
    """The columns whose names say that they hold time, best first. T is a temperature; t is time."""
    found = names.named(names.TIME, header, range(len(header)))
    found = [k for k in found if names.plain(header[k]) != "ts" or header[k] == "ts"]
    for k, (name, unit) in enumerate(map(split_unit, header)):
        in_time_unit = (unit or "").lower() in SECONDS
        if (name == "t" and (unit is None or in_time_unit)) or (name == "T" and in_time_unit):
            found.append(k)
    return found


def unit_of_times(name: str, first: float) -> str | None:
    """What a column's name says, or else what the size of a Unix time does."""
    is_stamp = re.search(r"stamp|unix|epoch|^ts$|^time$", names.plain(name))
    sized = (unit for unit, least in _UNIX_TIME.items() if is_stamp and least <= first < 4 * least)
    return time_unit_in(name) or next(sized, None)


def _is_stamp(text: str) -> bool:
    return (not is_number(text) or len(text) == 14) and any(stamp_parts(text))


def _typed_unit(text: str) -> str | None:
    """That of a time such as "5 min"."""
    typed = re.fullmatch(r"[\d.,]+(?:e-?\d+)? ?([^\W\d]+)", text)
    return typed[1] if typed and typed[1].lower() in SECONDS else None


def _is_data(cells: Sequence[str]) -> bool:
    if cells and cells[0].startswith("#") and not is_flag(cells[0]):
        return False
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    # In a row of units, 1 is that of a ratio.
    if set(numbers) == {"1"} and cell_at(cells, 0).strip("[]()").lower() in SECONDS:
        return False
    is_timed = len(header_names(cells)) > 1 and _typed_unit(cell_at(cells, 0))
    return bool(numbers or is_timed) or any(map(_is_stamp, cells))


def find_layout(source: str, head: Sequence[Row], options: Options, live: bool = False) -> Layout | None:
    """Find the table in the first rows, below any titles. `live` says that more rows are yet to come."""
    rows = [(number, cells) for number, cells in head if "".join(cells).strip()]
    marks = [k for k, (_, cells) in enumerate(rows) if cells[0].startswith(names.END_OF_PREAMBLE)]
    preamble, rows = (rows[: marks[-1]], rows[marks[-1] + 1 :]) if marks else ([], rows)
    data = [_is_data(cells) for _, cells in rows]
    if options.header and any(data):
        first = data.index(True)
        rows, data = [(rows[first][0], list(options.header)), *rows[first:]], [False, *data[first:]]
    for by_name in (True, False):
        for k, (_, cells) in enumerate(rows):
            header = header_names(cells)
            start = next((j for j in range(k + 1, min(k + 6, len(rows))) if data[j]), None)
            if start is None or len(header) < (1 if options.interval else 2):
                continue
            # Numbers may be names of tags, but only beside a time column that is named.
            if data[k] and (not by_name or any(map(_is_stamp, cells))):
                continue
            body = [cells for _, cells in rows[start:]]
            if not by_name and not _heads(header, body, live):
                continue
            time = (
                _named_time(header, body[0], options)
                if by_name
                else _unnamed_time(source, header, body, options)
            )
            if time is None or (
                data[k] and any(time_columns(header_names(c)) for _, c in rows[k + 1 : k + 10])
            ):
                continue
            between = [cells for _, cells in rows[k + 1 : start] if not cells[0].startswith("#")]
            labelled = _labelled_units(
                [cells for _, cells in (*preamble, *rows[:k], *rows[k + 1 : start])], header
            )
            layout = Layout(header, rows[start][0], _units(header, between + labelled), time)
            if time:
                _classify_time(layout, body, options)
                _join_parts(layout, body, options)
            assign_roles(layout, body, options.columns)
            _refuse_twins(source, rows[k][0], layout)
            _refuse_second_clock(source, layout, body, options)
            return layout
    return None


def _classify_time(layout: Layout, body: list[list[str]], options: Options) -> None:
    cells = [cell_at(cells, layout.time[0]) for cells in body]
    if (unit := _typed_unit(cells[0])) and not options.time_format:
        layout.time_ending = layout.units[layout.time[0]] = unit
        return
    first = next((cell for cell in cells if is_number(cell) or _is_stamp(cell)), "")
    named_date = re.search(r"\b(date|datum)", names.plain(layout.time_name)) is not None
    compact = named_date and re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", first)
    layout.dated = bool(options.time_format or compact or _is_stamp(first) or not first)
    if not layout.dated and 20_000 < read_cell(first)[0] < 80_000:
        counts = [read_cell(cell_at(cells, layout.time[0]))[0] for cells in body]
        layout.serial_dates = named_date or (layout.time[0] not in layout.units and _are_clock_times(counts))
    if not layout.dated and (unit := unit_of_times(layout.time_name, read_cell(first)[0])):
        layout.units.setdefault(layout.time[0], unit)


def _join_parts(layout: Layout, body: list[list[str]], options: Options) -> None:
    header = ["" if name in options.columns else name for name in layout.header]
    rows = [row for row in body if not layout.is_aside(row) and cell_at(row, layout.time[0])[:1].isdigit()]
    if not rows:
        return
    if options.time is None and (calendar := calendar_columns(header, layout.time_name)):
        layout.time, layout.dated = calendar, True
    if layout.dated or layout.serial_dates:
        has_clock = any(":" in cell_at(row, k) for row in rows for k in layout.time)
        step = None if layout.serial_dates or options.time_format else 1.0 if has_clock else DAY
    else:
        is_whole = all(cell_at(row, layout.time[0]).isdigit() for row in rows)
        step = SECONDS.get(layout.units.get(layout.time[0], "").lower()) if is_whole else None
    layout.time_parts = finer_parts(
        header, max(layout.time) + 1, step, lambda k: {cell_at(row, k) for row in rows}
    )


def _are_clock_times(counts: list[float]) -> bool:
    """Whether the numbers have long fractions that are all round times of day, as spreadsheets' have."""
    days = np.array(counts)[np.isfinite(counts)]
    seconds = days * 86_400
    whole = np.abs(seconds - seconds.round()).max() < 0.01 or np.abs(seconds - seconds.round(2)).max() < 1e-4
    return bool(len(days) > 2 and whole and (days != days.round(5)).any())


def _heads(header: list[str], body: list[list[str]], live: bool) -> bool:
    """Whether a row of words is as wide as the table under it, which a title is not."""
    width = max(len(header_names(cells)) for cells in body[:20])
    return (
        len(header) >= width
        and sum(map(bool, header)) >= width - 1
        and not (live and not any(map(is_number, body[0])))
    )


def _named_time(header: list[str], first: list[str], options: Options) -> list[int] | None:
    if options.interval:
        return None
    if options.time is not None:
        match = match_columns(header, [options.time])
        named = [header.index(name) for name in match.values()]
    else:
        named = time_columns(header)
        # "Sample time" with numbers in it is a duration, if another column has the time.
        named.sort(
            key=lambda k: (
                bool(names.TIME[0].fullmatch(names.plain(header[k]))) and is_number(cell_at(first, k))
            )
        )
    # The first cell may be wrong or empty. It must not look like several cells, split at the wrong separator.
    usable = [k for k in named if is_number(cell_at(first, k)) or _is_stamp(cell_at(first, k))]
    if not usable and len(header_names(first)) == len(header):
        usable = [k for k in named if not re.search(r"[;|\t]", cell_at(first, k))]
    return _with_partner(usable[0], header, first) if usable else None


def _unnamed_time(
    source: str, header: list[str], body: list[list[str]], options: Options
) -> list[int] | None:
    if options.interval:
        return []
    if options.time is not None:
        return None
    stamped = [k for k in range(len(header)) if _is_stamp(cell_at(body[0], k))]
    if stamped:
        time = _with_partner(stamped[0], header, body[0])
        if len(stamped) > len(time):
            raise LogError(
                f"{source}: columns {listing(repr(header[k]) for k in stamped)} all hold times. "
                f"Name the time of sampling, as in {option('time', header[stamped[0]])}."
            )
        return time
    # A header in capitals turns t into T. No temperature starts at 0 and rises in every row.
    first = [read_cell(cell_at(cells, 0))[0] for cells in body]
    if header[0] == "T" and len(first) > 5 and first[0] == 0 and all(a < b for a, b in pairwise(first)):
        return [0]
    return None


def _with_partner(column: int, header: list[str], first: list[str]) -> list[int]:
    """Join a date to the clock time in another column, or the other way round."""
    parts = [stamp_parts(cell_at(first, k)) for k in range(len(header))]
    has_date, has_clock = parts[column]
    partners = [k for k in range(len(header)) if parts[k] == (has_clock, has_date)]
    if has_date == has_clock or not partners:
        return [column]
    partner = min(partners, key=lambda k: abs(k - column - (0.5 if has_date else -0.5)))
    return [column, partner] if has_date else [partner, column]


def _labelled_units(rows: list[list[str]], header: list[str]) -> list[list[str]]:
    """The last row that calls itself one of units, be it above the header or in a comment."""
    for first, *cells in reversed(rows):
        label = first.strip("#:[]() ")
        if label == names.UNITS_ROW:
            return [["s", *cells]]
        is_labelled = names.UNIT[0].fullmatch(names.words(label)) or (
            first.startswith("#") and label in SECONDS
        )
        # A title such as "Unit, CDU-1" names a part of the plant.
        is_full = len(header_names(cells)) == len(header) - 1 > 1
        if is_labelled and (is_full or any(is_plain_unit(cell.strip("[]() ")) for cell in cells)):
            return [[label, *cells]]
    return []


def _units(header: list[str], between: list[list[str]]) -> dict[int, str]:
    units = {k: unit for k, name in enumerate(header) if (unit := split_unit(name)[1])}
    # Descriptions are long and units short. Under Campbell's units comes a row of Avg, Smp and Min.
    rows = sorted(between, key=lambda cells: max(map(len, cells)))
    if len(rows) > 1:
        rows.sort(key=lambda cells: -sum(is_unit(cell.strip("[]() ")) for cell in cells if cell.strip()))
    row = rows[0] if rows else []
    for k, cell in enumerate(row[: len(header)]):
        unit = split_unit(f"x {cell}")[1] if cell.strip()[:1] in ("(", "[") else cell.strip()
        if unit and not names.UNIT[0].fullmatch(unit.casefold()) and not is_flag(unit):
            # The brackets of "T (outlet)" hold no unit. Two true units that differ are refused when used.
            if k in units and not unit.strip("-–"):
                continue
            if k not in units or (is_unit(unit) and not is_unit(units[k])):
                units[k] = unit
            elif is_unit(unit) and differ(units[k], unit):
                units[k] += f" by its name and {unit} by the row below"
    return units


def _refuse_twins(source: str, row: int, layout: Layout) -> None:
    counts = Counter(name for k, name in enumerate(layout.header) if name and k not in layout.flags)
    if twice := next((name for name, count in counts.items() if count > 1), None):
        raise LogError(f"{source}, row {row}: two columns are named {twice!r}. Rename or remove one.")


def _refuse_second_clock(source: str, layout: Layout, body: list[list[str]], options: Options) -> None:
    """Pairs of time and value side by side would all be put at the times of one pair."""
    if len(layout.time) != 1 or layout.tag is not None:
        return
    header, (time,) = layout.header, layout.time
    last_word = [names.words(re.sub(r"\d", " ", split_unit(name)[0])).rpartition(" ")[2] for name in header]
    starts = [k for k in range(len(header) - 1) if last_word[k] == last_word[time]]
    if time not in starts or not time_columns([last_word[time]]) or 1 in np.diff(starts):
        return
    for k in starts:
        # "Residence time" holds readings, and "Report time" is followed by no pair of its own.
        is_twin = re.sub(r"[\W\d_]", "", header[k]) == re.sub(r"[\W\d_]", "", header[time])
        stem = names.plain(header[k]).removesuffix(last_word[k]).strip()
        is_pair = is_twin or (stem and _is_stamp(cell_at(body[0], k)) and stem in names.words(header[k + 1]))
        differs = any(cell_at(row, k) not in ("", cell_at(row, time)) for row in body)
        if is_pair and differs and header[k] not in options.columns:
            raise LogError(
                f"{source}: columns {header[time]!r} and {header[k]!r} give their tags different times. "
                "Export each tag to a file of its own, or all in one table of time, tag and value. "
                f"To ignore a column of times, use columns={{{header[k]!r}: None}}."
            )


def no_table(source: str, head: Sequence[Row], options: Options) -> LogError:
    """The error that says why `find_layout` found nothing."""
    rows = [cells for _, cells in head if "".join(cells).strip()]
    if not rows:
        return LogError(f"{source} is empty. A log needs a header row and rows of data.")
    start = next((k for k, cells in enumerate(rows) if _is_data(cells)), None)
    if start is None:
        return LogError(f"{source} has no rows of data. A log needs a header row, then times and numbers.")
    words = [list(options.header)] if options.header else [header_names(c) for c in rows if not _is_data(c)]
    if not words:
        return LogError(
            f"{source} has no header row. Add a first row that names the time column and the tags, "
            f"or name them as in {option('header', 'time,T1,T2')}."
        )
    header = max(words, key=len)
    if options.time is not None:
        return LogError(f"{source} has no time column {options.time!r}. {suggestion(options.time, header)}")
    return LogError(
        f"{source} has no time column among {listing(map(repr, header))}. Name it with "
        f"{option('time', 'COLUMN')}, or give the time between rows with {option('interval', 1)}."
    )
