"""Finding the columns that hold a table's times, and telling their form."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from idaes_estim.errors import LogError, listing
from idaes_estim.logs import names
from idaes_estim.logs.cells import is_number, read_cell
from idaes_estim.logs.columns import match_columns, split_unit, time_unit_in
from idaes_estim.logs.dates import stamp_parts
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.roles import Layout, cell_at, header_names
from idaes_estim.logs.spellings import SECONDS
from idaes_estim.logs.time_parts import DAY, calendar_columns, finer_parts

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


def is_stamp(text: str) -> bool:
    return (not is_number(text) or len(text) == 14) and any(stamp_parts(text))


def typed_unit(text: str) -> str | None:
    """That of a time such as "5 min"."""
    typed = re.fullmatch(r"[\d.,]+(?:e-?\d+)? ?([^\W\d]+)", text)
    return typed[1] if typed and typed[1].lower() in SECONDS else None


def classify_time(layout: Layout, body: list[list[str]], options: Options) -> None:
    cells = [cell_at(cells, layout.time[0]) for cells in body]
    if (unit := typed_unit(cells[0])) and not options.time_format:
        layout.time_ending = layout.units[layout.time[0]] = unit
        return
    first = next((cell for cell in cells if is_number(cell) or is_stamp(cell)), "")
    named_date = re.search(r"\b(date|datum)", names.plain(layout.time_name)) is not None
    compact = named_date and re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", first)
    layout.dated = bool(options.time_format or compact or is_stamp(first) or not first)
    if not layout.dated and 20_000 < read_cell(first)[0] < 80_000:
        counts = [read_cell(cell_at(cells, layout.time[0]))[0] for cells in body]
        layout.serial_dates = named_date or (layout.time[0] not in layout.units and _are_clock_times(counts))
    if not layout.dated and (unit := unit_of_times(layout.time_name, read_cell(first)[0])):
        layout.units.setdefault(layout.time[0], unit)


def join_parts(layout: Layout, body: list[list[str]], options: Options) -> None:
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


def named_time(header: list[str], first: list[str], options: Options) -> list[int] | None:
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
    usable = [k for k in named if is_number(cell_at(first, k)) or is_stamp(cell_at(first, k))]
    if not usable and len(header_names(first)) == len(header):
        usable = [k for k in named if not re.search(r"[;|\t]", cell_at(first, k))]
    return _with_partner(usable[0], header, first) if usable else None


def unnamed_time(source: str, header: list[str], body: list[list[str]], options: Options) -> list[int] | None:
    if options.interval:
        return []
    if options.time is not None:
        return None
    stamped = [k for k in range(len(header)) if is_stamp(cell_at(body[0], k))]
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


def refuse_second_clock(source: str, layout: Layout, body: list[list[str]], options: Options) -> None:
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
        is_pair = is_twin or (stem and is_stamp(cell_at(body[0], k)) and stem in names.words(header[k + 1]))
        differs = any(cell_at(row, k) not in ("", cell_at(row, time)) for row in body)
        if is_pair and differs and header[k] not in options.columns:
            raise LogError(
                f"{source}: columns {header[time]!r} and {header[k]!r} give their tags different times. "
                "Export each tag to a file of its own, or all in one table of time, tag and value. "
                f"To ignore a column of times, use columns={{{header[k]!r}: None}}."
            )
