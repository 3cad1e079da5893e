"""Finding a table's header and units, below any titles."""

from collections import Counter
from collections.abc import Sequence

from idaes_estim.errors import LogError, listing, suggestion
from idaes_estim.logs import names
from idaes_estim.logs.cells import is_number
from idaes_estim.logs.columns import is_plain_unit, split_unit
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.quality import is_flag
from idaes_estim.logs.roles import Layout, assign_roles, cell_at, header_names
from idaes_estim.logs.spellings import SECONDS
from idaes_estim.logs.time_column import (
    classify_time,
    is_stamp,
    join_parts,
    named_time,
    refuse_second_clock,
    time_columns,
    typed_unit,
    unnamed_time,
)
from idaes_estim.logs.units import differ, is_unit

Row = tuple[int, list[str]]
HEAD_ROWS = 200


def _is_data(cells: Sequence[str]) -> bool:
    if cells and cells[0].startswith("#") and not is_flag(cells[0]):
        return False
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    # In a row of units, 1 is that of a ratio.
    if set(numbers) == {"1"} and cell_at(cells, 0).strip("[]()").lower() in SECONDS:
        return False
    is_timed = len(header_names(cells)) > 1 and typed_unit(cell_at(cells, 0))
    return bool(numbers or is_timed) or any(map(is_stamp, cells))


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
            if data[k] and (not by_name or any(map(is_stamp, cells))):
                continue
            body = [cells for _, cells in rows[start:]]
            if not by_name and not _heads(header, body, live):
                continue
            time = (
                named_time(header, body[0], options)
                if by_name
                else unnamed_time(source, header, body, options)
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
                classify_time(layout, body, options)
                join_parts(layout, body, options)
            assign_roles(layout, body, options.columns)
            _refuse_twins(source, rows[k][0], layout)
            refuse_second_clock(source, layout, body, options)
            return layout
    return None


def _heads(header: list[str], body: list[list[str]], live: bool) -> bool:
    """Whether a row of words is as wide as the table under it, which a title is not."""
    width = max(len(header_names(cells)) for cells in body[:20])
    return (
        len(header) >= width
        and sum(map(bool, header)) >= width - 1
        and not (live and not any(map(is_number, body[0])))
    )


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
