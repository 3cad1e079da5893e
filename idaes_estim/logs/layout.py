"""Finding the header, and the part that each column plays."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from idaes_estim.errors import LogError, listing, suggestion
from idaes_estim.logs.cells import is_number, read_cell
from idaes_estim.logs.columns import match_columns, split_unit
from idaes_estim.logs.dates import stamp_parts
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.quality import is_flag

Row = tuple[int, list[str]]
HEAD_ROWS = 200

# Best first. A lab result belongs to the time of sampling, not of reporting.
_TIME_NAMES = (
    re.compile(r"(sampled?|sampling|collect(ed|ion)) ?(date ?time|time|date|at|on)|sampled"),
    re.compile(r"time|time ?stamp|date ?(and )?time|zeit|uhrzeit|zeitstempel|temps|tiempo|tijd|时间"),
    re.compile(
        r"date|datum|fecha|ts|(elapsed|run|local|utc|unix|epoch) ?time(stamp)?|elapsed|epoch"
        r"|(t|time|timestamp|elapsed)( in)? (s|secs?|seconds|ms|min|minutes|h|hr|hours|d|days|utc|local)"
    ),
    re.compile(r"seconds|minutes|hours|days?"),
)
_TIME_UNIT = re.compile(r"s|sec|ms|min|h|hr|d", re.I)
_TAG = re.compile(r"(tag|point|variable|signal|sensor|channel|item|parameter) ?(name|id|path)?|name")
_VALUE = re.compile(r"(tag |numeric )?value|val|reading|result|measurement|wert")
_QUALITY = re.compile(r"(data |opc )?(quality|status)( ?(code|flag))?|qual|flag")
_UNIT = re.compile(r"(eng(ineering)? ?)?units?|uom")


@dataclass
class Layout:
    """The columns of a table, by position."""

    header: list[str]
    first_row: int
    units: dict[int, str]
    # One column, a date and a clock time, or none when the rows are evenly spaced.
    time: list[int]
    dated: bool = False
    serial_dates: bool = False
    values: list[int] = field(default_factory=list)
    quality: dict[int, int] = field(default_factory=dict)
    tag: int | None = None
    unit: int | None = None

    @property
    def time_name(self) -> str:
        return " ".join(self.header[column] for column in self.time)

    def is_aside(self, cells: Sequence[str]) -> bool:
        """Whether a row is empty, a comment or the header once more."""
        first = cells[0].strip() if cells else ""
        if not first:
            return not "".join(cells).strip() or _names(cells) == self.header
        if first[0] == "#":
            return not is_flag(first)
        return first.lstrip("\ufeff") == self.header[0] and _names(cells)[1:] == self.header[1:]


def _names(cells: Sequence[str]) -> list[str]:
    names = [" ".join(cell.split()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return [re.sub(r"^# ?(?=.)", "", name) for name in names[:1]] + names[1:]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", split_unit(name)[0].casefold()).strip()


def time_columns(names: Sequence[str]) -> list[int]:
    """The columns whose names say that they hold time, best first. T is a temperature; t is time."""
    found = [k for pattern in _TIME_NAMES for k, name in enumerate(names) if pattern.fullmatch(_plain(name))]
    found = [k for k in found if _plain(names[k]) != "ts" or split_unit(names[k]) == ("ts", None)]
    for k, (name, unit) in enumerate(map(split_unit, names)):
        in_time_unit = _TIME_UNIT.fullmatch(unit or "")
        if (name == "t" and (unit is None or in_time_unit)) or (name == "T" and in_time_unit):
            found.append(k)
    return found


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column].strip() if column < len(cells) else ""


def _is_stamp(text: str) -> bool:
    return (not is_number(text) or len(text) == 14) and any(stamp_parts(text))


def _is_data(cells: Sequence[str]) -> bool:
    if cells and cells[0].startswith("#") and not is_flag(cells[0]):
        return False
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    # In a row of units, 1 is that of a ratio.
    if set(numbers) == {"1"} and _TIME_UNIT.fullmatch(_cell(cells, 0).strip("[]()")):
        return False
    return bool(numbers) or any(map(_is_stamp, cells))


def find_layout(source: str, head: Sequence[Row], options: Options, live: bool = False) -> Layout | None:
    """Find the table in the first rows, below any titles. `live` says that more rows are yet to come."""
    rows = [(number, cells) for number, cells in head if "".join(cells).strip()]
    data = [_is_data(cells) for _, cells in rows]
    if options.header and any(data):
        first = data.index(True)
        rows, data = [(rows[first][0], list(options.header)), *rows[first:]], [False, *data[first:]]
    for by_name in (True, False):
        for k, (_, cells) in enumerate(rows):
            header = _names(cells)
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
            if time is None or (data[k] and any(time_columns(_names(c)) for _, c in rows[k + 1 : k + 10])):
                continue
            between = [cells for _, cells in rows[k + 1 : start] if not cells[0].startswith("#")]
            layout = Layout(header, rows[start][0], _units(header, between), time)
            if time:
                _classify_time(layout, body, options)
            _assign_roles(source, rows[k][0], layout, body)
            return layout
    return None


def _classify_time(layout: Layout, body: list[list[str]], options: Options) -> None:
    cells = (_cell(cells, layout.time[0]) for cells in body)
    first = next((cell for cell in cells if is_number(cell) or _is_stamp(cell)), "")
    named_date = re.search(r"\b(date|datum)", _plain(layout.time_name)) is not None
    compact = named_date and re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", first)
    layout.dated = bool(options.time_format or compact or _is_stamp(first) or not first)
    if not layout.dated and 20_000 < read_cell(first)[0] < 80_000:
        counts = [read_cell(_cell(cells, layout.time[0]))[0] for cells in body]
        layout.serial_dates = named_date or (layout.time[0] not in layout.units and _are_clock_times(counts))


def _are_clock_times(counts: list[float]) -> bool:
    """Whether the numbers have long fractions that are all whole seconds of a day, as spreadsheets' have."""
    days = np.array(counts)[np.isfinite(counts)]
    seconds = days * 86_400
    whole = np.abs(seconds - seconds.round()).max() < 0.01
    return bool(len(days) > 2 and whole and (days != days.round(5)).any())


def _heads(header: list[str], body: list[list[str]], live: bool) -> bool:
    """Whether a row of words is as wide as the table under it, which a title is not."""
    width = max(len(_names(cells)) for cells in body[:20])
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
            key=lambda k: bool(_TIME_NAMES[0].fullmatch(_plain(header[k]))) and is_number(_cell(first, k))
        )
    # The first cell may be wrong or empty. It must not look like several cells, split at the wrong separator.
    usable = [k for k in named if is_number(_cell(first, k)) or _is_stamp(_cell(first, k))]
    if not usable and len(_names(first)) == len(header):
        usable = [k for k in named if not re.search(r"[;|\t]", _cell(first, k))]
    return _with_partner(usable[0], header, first) if usable else None


def _unnamed_time(
    source: str, header: list[str], body: list[list[str]], options: Options
) -> list[int] | None:
    if options.interval:
        return []
    if options.time is not None:
        return None
    stamped = [k for k in range(len(header)) if _is_stamp(_cell(body[0], k))]
    if stamped:
        time = _with_partner(stamped[0], header, body[0])
        if len(stamped) > len(time):
            raise LogError(
                f"{source}: columns {listing(repr(header[k]) for k in stamped)} all hold times. "
                f"Name the time of sampling, as in {option('time', header[stamped[0]])}."
            )
        return time
    # A header in capitals turns t into T. No temperature starts at 0 and rises in every row.
    first = [read_cell(_cell(cells, 0))[0] for cells in body]
    if header[0] == "T" and len(first) > 5 and first[0] == 0 and all(a < b for a, b in pairwise(first)):
        return [0]
    return None


def _with_partner(column: int, header: list[str], first: list[str]) -> list[int]:
    """Join a date to the clock time in another column, or the other way round."""
    parts = [stamp_parts(_cell(first, k)) for k in range(len(header))]
    has_date, has_clock = parts[column]
    partners = [k for k in range(len(header)) if parts[k] == (has_clock, has_date)]
    if has_date == has_clock or not partners:
        return [column]
    partner = min(partners, key=lambda k: abs(k - column - (0.5 if has_date else -0.5)))
    return [column, partner] if has_date else [partner, column]


def _units(header: list[str], between: list[list[str]]) -> dict[int, str]:
    units = {k: unit for k, name in enumerate(header) if (unit := split_unit(name)[1])}
    # Of the rows between header and data, descriptions are long and units short.
    row = min(between, key=lambda cells: max(map(len, cells)), default=[])
    for k, cell in enumerate(row[: len(header)]):
        unit = split_unit(f"x {cell}")[1] if cell.strip()[:1] in ("(", "[") else cell.strip()
        if unit and not _UNIT.fullmatch(unit.casefold()) and not is_flag(unit):
            units.setdefault(k, unit)
    return units


def _assign_roles(source: str, row: int, layout: Layout, body: list[list[str]]) -> None:
    header = layout.header
    others = [k for k in range(len(header)) if k not in layout.time]
    names = [name for name in header if name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise LogError(f"{source}, row {row}: two columns are named {twice!r}. Rename or remove one.")

    def named(pattern: re.Pattern[str]) -> list[int]:
        return [k for k in others if pattern.fullmatch(_plain(header[k]))]

    def holds_names(column: int) -> bool:
        return not is_number(_cell(body[0], column)) or _plain(header[column]).startswith("tag")

    tags, values = list(filter(holds_names, named(_TAG))), named(_VALUE)
    if tags and values:
        layout.tag = min(tags, key=lambda k: not _plain(header[k]).startswith("tag"))
        layout.values = values[:1]
        layout.unit = next(iter(named(_UNIT)), None)
        if flags := named(_QUALITY):
            layout.quality = {values[0]: min(flags, key=lambda k: "qual" not in _plain(header[k]))}
        return

    # In a wide log, "quality" may be a product's and "status" a pump's, so the cells must show flags.
    for k in others:
        owner = re.fullmatch(r"(.*?) ?(quality|status|qual|flag|q)", _plain(header[k]))
        cells = {_cell(cells, k) for cells in body} - {""}
        if not owner or not (any(map(is_flag, cells)) or "192" in cells):
            continue
        if owner[1] and all(is_flag(cell) or (cell.isdigit() and owner[2] != "q") for cell in cells):
            layout.quality |= {j: k for j in others if j != k and _plain(header[j]) == owner[1]}
        elif owner[0] == "quality" and all(is_flag(cell) or cell in ("0", "192") for cell in cells):
            layout.quality = {j: k for j in others if j != k} | layout.quality
    layout.values = [k for k in others if header[k] and k not in layout.quality.values()]


def no_table(source: str, head: Sequence[Row], options: Options) -> LogError:
    """The error that says why `find_layout` found nothing."""
    rows = [cells for _, cells in head if "".join(cells).strip()]
    if not rows:
        return LogError(f"{source} is empty. A log needs a header row and rows of data.")
    start = next((k for k, cells in enumerate(rows) if _is_data(cells)), None)
    if start is None:
        return LogError(f"{source} has no rows of data. A log needs a header row, then times and numbers.")
    words = [list(options.header)] if options.header else [_names(c) for c in rows if not _is_data(c)]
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
