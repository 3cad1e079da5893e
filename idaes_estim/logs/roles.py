"""The part that each column plays beside the time: tag, value, unit or quality."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from idaes_estim.logs import names
from idaes_estim.logs.cells import Kind, is_number, read_cell
from idaes_estim.logs.columns import is_plain_unit
from idaes_estim.logs.quality import FlagColumn, is_flag
from idaes_estim.logs.spellings import SECONDS
from idaes_estim.logs.units import is_unit

# TI-101, Reactor.Level or ns=2;s=Flow, as opposed to a word such as Auto.
_LIKE_A_TAG = re.compile(r"[^\W\d]\S*[\d._/:\\]\S*|\d+[-_]?[A-Z]{2,}\S*\d\S*")


@dataclass
class Layout:
    """The columns of a table, by position."""

    header: list[str]
    first_row: int
    units: dict[int, str]
    # One column; a date and a clock time; a year, month and day; or none when the rows are evenly spaced.
    time: list[int]
    dated: bool = False
    serial_dates: bool = False
    # The unit that follows each time, as in "5 min".
    time_ending: str = ""
    # Further columns that add to the time, such as Minute after Hour, with the seconds in each.
    time_parts: dict[int, float] = field(default_factory=dict)
    # In a long log, the first of these that a row fills. In a wide one, they include the `flags`.
    values: list[int] = field(default_factory=list)
    # The columns that may hold quality flags, and which of them belong to each column of values.
    flags: dict[int, FlagColumn] = field(default_factory=dict)
    quality: dict[int, list[int]] = field(default_factory=dict)
    tag: int | None = None
    # Further columns that say which sensor a row is of, such as the device.
    qualifiers: list[int] = field(default_factory=list)
    # For a column of values, the one that gives their unit in each row.
    unit_columns: dict[int, int] = field(default_factory=dict)

    @property
    def time_name(self) -> str:
        return " ".join(self.header[column] for column in self.time)

    @property
    def time_separator(self) -> str:
        return "-" if len(self.time) == 3 else " "

    def is_aside(self, cells: Sequence[str]) -> bool:
        """Whether a row is empty, a comment or the header once more."""
        first = cells[0].strip() if cells else ""
        if not first:
            return not "".join(cells).strip() or header_names(cells) == self.header
        if first[0] in "#$":
            return first.startswith(names.OWN_ROWS) or (first[0] == "#" and not is_flag(first))
        return first.lstrip("\ufeff") == self.header[0] and header_names(cells)[1:] == self.header[1:]


def header_names(cells: Sequence[str]) -> list[str]:
    found = [" ".join(cell.split()) for cell in cells]
    while found and not found[-1]:
        found.pop()
    return [re.sub(r"^# ?(?=.)", "", name) for name in found[:1]] + found[1:]


def cell_at(cells: Sequence[str], column: int) -> str:
    return cells[column].strip() if column < len(cells) else ""


def assign_roles(layout: Layout, body: Sequence[Sequence[str]], mapped: Collection[str] = ()) -> None:
    """Fill in `layout` from its names and first rows. Columns that the user has `mapped` hold no flags."""
    header = layout.header
    others = [k for k in range(len(header)) if k not in (*layout.time, *layout.time_parts) and header[k]]
    free = [k for k in others if header[k] not in mapped]
    if _assign_long(layout, body, others):
        kinds: dict[int, str] = {}
        for kind, pattern in names.FLAGS.items():
            kinds |= {k: kind for k in names.named([pattern], header, free) if k not in kinds}
        # Whatever their columns are called, Good and Bad are flags, and degF is a unit.
        for k in (k for k in free if k not in (*kinds, layout.tag, *layout.qualifiers, *layout.values)):
            cells = {cell_at(row, k).casefold() for row in body if not layout.is_aside(row)} - {""}
            if any(cell.startswith("good") for cell in cells) and all(map(is_flag, cells)):
                kinds[k] = names.STATUS
            elif any(len(cell) > 2 for cell in cells - SECONDS.keys()) and all(map(is_plain_unit, cells)):
                layout.unit_columns.setdefault(layout.values[0], k)
        # Beside OPC's own codes, a historian's summary of them adds nothing.
        summaries = (names.QUALITY, names.STATUS) if names.OPC_DA in kinds.values() else ()
        kinds = {k: kind for k, kind in kinds.items() if kind not in summaries}
        for rank, (k, kind) in enumerate(kinds.items()):
            layout.flags[k] = FlagColumn(
                header[k], kind, certain=not rank or kind in (names.IS_GOOD, names.IS_BAD), alone=bool(rank)
            )
        layout.quality = {layout.values[0]: list(layout.flags)}
    else:
        layout.values = others
        _assign_wide_flags(layout, free)
        _assign_wide_units(layout, body, free)


def _assign_long(layout: Layout, body: Sequence[Sequence[str]], others: list[int]) -> bool:
    header = layout.header

    def cells(k: int) -> list[str]:
        return [cell for row in body if not layout.is_aside(row) and (cell := cell_at(row, k))]

    def holds_names(k: int) -> bool:
        some = cells(k)
        if not some or not is_number(some[0]):
            return True
        is_repeated = all(cell.isdigit() for cell in some) and len(set(some)) <= len(some) / 2
        return names.is_identifier(header[k]) or (is_repeated and len(others) <= 4)

    values = names.named(names.VALUE, header, others)
    if not values:
        return False
    tags = list(filter(holds_names, names.named(names.TAG, header, [k for k in others if k != values[0]])))
    if not tags and names.named(names.VALUE[:1], header, values):
        unnamed = [k for k in others if k not in values and not names.REMARK.search(names.plain(header[k]))]
        unnamed = [
            k for k in unnamed if k not in names.named([*names.UNIT, *names.FLAGS.values()], header, unnamed)
        ]
        tags = [k for k in unnamed if (some := cells(k)) and all(map(_is_like_a_tag, some))][:1]
    if not tags:
        return False
    # InfluxDB calls a measurement's only field "value".
    tags.sort(key=lambda k: set(cells(k)) <= {"value"})
    layout.tag, *layout.qualifiers = tags
    layout.values = list(dict.fromkeys([values[0], *names.named(names.TYPED_VALUE, header, others)]))
    if units := names.named(names.UNIT, header, others):
        layout.unit_columns[layout.values[0]] = units[0]
    return True


def _is_like_a_tag(cell: str) -> bool:
    return bool(_LIKE_A_TAG.fullmatch(cell)) and read_cell(cell)[1] == Kind.TEXT


def _assign_wide_units(layout: Layout, body: Sequence[Sequence[str]], free: list[int]) -> None:
    """A column "T unit" holds that of T, and a column "Unit" that of the numbers before it."""
    stems = {names.plain(name): k for k, name in enumerate(layout.header) if k in layout.values}
    for k in free:
        owner, _, last = names.plain(layout.header[k]).rpartition(" ")
        if not names.UNIT[0].fullmatch(last):
            continue
        cells = {cell_at(row, k) for row in body} - {""}
        numeric = [
            j
            for j in layout.values
            if j < k and j not in layout.flags and any(is_number(cell_at(row, j)) for row in body)
        ]
        column = stems.get(owner, numeric[-1] if numeric else None)
        # A column "Unit" alone may also name a part of the plant.
        is_owned = bool(owner) and owner in stems
        if (
            column is not None
            and cells
            and all(not is_number(cell) and (is_owned or is_unit(cell)) for cell in cells)
        ):
            layout.unit_columns[column] = k
    layout.values = [k for k in layout.values if k not in layout.unit_columns.values()]


def flag_name(name: str) -> tuple[str, str] | None:
    """The kind of a column that is named like "T quality" or "Quality of T", and the words for its tag."""
    text = names.words(name)
    gaps = [0, *(found.end() for found in re.finditer(r" |(?=quality|status)", text))]
    for kind, pattern in names.FLAGS.items():
        # pandas numbers the names that come again.
        if pattern.fullmatch(re.sub(r" \d+$", "", text) if re.search(r"\.\d+$", name) else text):
            return kind, ""
    for kind, pattern in names.FLAGS.items():
        for gap in gaps[1:]:
            if pattern.fullmatch(text[gap:]):
                return kind, text[:gap].strip()
            if kind in (names.QUALITY, names.STATUS) and gap > 2 and pattern.fullmatch(text[:gap].strip()):
                return kind, text[gap:].removeprefix("of ")
    return None


def _assign_wide_flags(layout: Layout, free: list[int]) -> None:
    header = layout.header
    # A lone Q is a flow or a heat duty.
    found = {k: named for k in free if (named := flag_name(header[k])) and names.plain(header[k]) != "q"}
    if not found:
        return
    columns: dict[str, list[int]] = {}
    for k in layout.values:
        stem = names.plain(header[k])
        for key in dict.fromkeys([stem, names.words(header[k]), names.VALUE_ENDING.sub("", stem)]):
            columns.setdefault(key, []).append(k)
    unowned = [kind for kind, owner in found.values() if not owner]
    for k, (kind, owner) in found.items():
        alone = not owner and unowned.count(kind) == 1
        if owner:
            owners = [j for j in columns.get(owner, ()) if j != k]
        else:
            # One such column is for the whole row. Of several, each follows its own values.
            owners = [j for j in layout.values if j not in found and (alone or j == k - 1)]
        if owners:
            layout.flags[k] = FlagColumn(header[k], kind, alone)
            for j in owners:
                layout.quality.setdefault(j, []).append(k)
