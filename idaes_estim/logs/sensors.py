"""Which rows are of which sensor, in a table that holds several one under another."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError
from idaes_estim.logs import names
from idaes_estim.logs.cells import Kind, read_cell
from idaes_estim.logs.clock import Stamp
from idaes_estim.logs.columns import split_unit
from idaes_estim.logs.options import option
from idaes_estim.logs.readings import distinct, read_cells
from idaes_estim.logs.roles import Layout, flag_name
from idaes_estim.logs.table import Table
from idaes_estim.logs.units import differ

_LOOKED_AT = 200
Labels = tuple[list[str], np.ndarray]


class Sensor(NamedTuple):
    """`at` are its rows among the table's, or None for all."""

    name: str
    column: int
    at: np.ndarray | None
    unit: str | None


def find_sensors(table: Table, columns: list[int], times: np.ndarray, ignored: set[int]) -> list[Sensor]:
    """The signals in the value `columns`. A column of labels that tells sensors apart splits them.

    Its name need not be known: the labels take turns, or time starts again at a new one.
    """
    layout, header = table.layout, table.layout.header
    if layout.tag is not None:
        value = _joined_values(table)
        taken = (value, layout.tag, *layout.flags, *layout.unit_columns.values(), *ignored)
        others = [k for k in table.columns if k not in taken]
        parts = _split(_tags(table), np.arange(len(times)))
        for k in _label_columns(table, others):
            labels = distinct(table.columns[k])
            parts = [new for part in parts for new in _subdivided(table, part, k, labels, times, [value])]
        return [_sensor(table, name, value, at) for name, at in parts]

    candidates = _label_columns(table, [k for k in columns if k not in ignored])
    numbers = [k for k in columns if candidates and k not in candidates and not _is_text(table.columns[k])]
    parts, keys = [("", np.arange(len(times)))], []
    for k in candidates if numbers else ():
        labels = distinct(table.columns[k])
        finer = [new for part in parts for new in _subdivided(table, part, k, labels, times, numbers)]
        keys += [k] * (len(finer) > len(parts))
        parts = finer
    if not keys:
        return [_sensor(table, header[k], k, None) for k in columns]
    for k in numbers:
        table.columns[k] = pa.chunked_array([table.columns[k].combine_chunks()])
    numbers = sorted({*numbers, *(k for k in candidates if k not in keys and not _is_text(table.columns[k]))})
    if len(numbers) > 1:
        return [_sensor(table, f"{n}.{header[k]}", k, at) for n, at in parts for k in numbers]
    return [_sensor(table, name, numbers[0], at) for name, at in parts]


def _joined_values(table: Table) -> int:
    """Gather in one column the values of a database that has a column for each type."""
    value, *spares = table.layout.values
    cells = table.columns[value]
    for k in spares:
        cells, spare = (pc.cast(part, pa.string()).fill_null("") for part in (cells, table.columns.pop(k)))
        cells = pc.if_else(pa.array(read_cells(cells)[1] == Kind.BLANK), spare, cells)
    table.columns[value] = pa.chunked_array([cells.combine_chunks()])
    return value


def _tags(table: Table) -> Labels:
    column = table.layout.tag or 0
    tags, which = distinct(table.columns[column])
    if "" in tags:
        raise LogError(
            f"{table.source}, row {table.rows[np.argmax(which == tags.index(''))]}, "
            f"column {table.layout.header[column]!r}: the tag is missing. Add it, or remove the row."
        )
    return tags, which


def _split(labels: Labels, at: np.ndarray) -> list[tuple[str, np.ndarray]]:
    which = labels[1][at]
    present, counts = np.unique(which, return_counts=True)
    rows = np.split(at[np.argsort(which, kind="stable")], np.cumsum(counts)[:-1])
    return [(labels[0][k], some) for k, some in zip(present, rows, strict=True)]


def _is_text(cells: pa.ChunkedArray) -> bool:
    kinds = read_cells(cells[:_LOOKED_AT])[1] if pa.types.is_string(cells.type) else np.zeros(1)
    return bool((kinds == Kind.TEXT).mean() > 0.5)


def _is_whole(cells: pa.ChunkedArray) -> bool:
    values = read_cells(cells[:_LOOKED_AT])[0]
    return bool((values == values.round()).all())


def _label_columns(table: Table, columns: list[int]) -> list[int]:
    header = table.layout.header
    numbered = [k for k in columns if names.may_number_sensors(header[k]) and _is_whole(table.columns[k])]
    described = [k for k in columns if flag_name(header[k]) or names.REMARK.search(names.plain(header[k]))]
    return [k for k in columns if k in numbered or (k not in described and _is_text(table.columns[k]))]


def _subdivided(
    table: Table,
    part: tuple[str, np.ndarray],
    k: int,
    labels: Labels,
    times: np.ndarray,
    numbers: list[int],
) -> Iterator[tuple[str, np.ndarray]]:
    """One sensor's rows, or else those of each sensor that column `k` shows among them."""
    (name, at), layout = part, table.layout
    which = labels[1][at]
    count = len(np.unique(which))
    if count > 1 and (k in layout.qualifiers or count <= len(at) / 2):
        is_text = _is_text(table.columns[k])
        is_named = bool(names.named(names.TAG, layout.header, [k]) or names.plain(layout.header[k]) == "id")
        is_named &= is_text or names.is_identifier(layout.header[k])
        # Other labels that come and go may be a valve's positions, or a coarse sensor's readings.
        values = read_cells(table.columns[numbers[0]].take(at))[0] if is_named or is_text else None
        if len(numbers) > 1 and not is_named and any(map(names.POSITION.fullmatch, labels[0])):
            values = None
        if k in layout.qualifiers or _are_several(which, times[at], values, is_named):
            for label, rows in _split(labels, at):
                yield ".".join(filter(None, (label, name))), rows
            return
    yield part


def _are_several(which: np.ndarray, times: np.ndarray, values: np.ndarray | None, is_named: bool) -> bool:
    """Whether the labels are of sensors that ran side by side, and not of periods in one sensor's life."""
    changes = np.diff(which) != 0
    order = np.argsort(which, kind="stable")
    same = np.diff(which[order]) == 0
    direction = np.sign(np.median(np.diff(times[order])[same]))
    if np.mean(direction * np.diff(times)[changes] <= 0) >= 0.4:
        return True
    count = np.count_nonzero(~same) + 1
    if changes.mean() > 0.9 and np.mean(which[count:] == which[:-count]) > 0.8:
        return True
    if values is None or changes.mean() < 0.05 or np.unique(which, return_counts=True)[1].min() < 2:
        return False
    if changes.mean() > 0.9:
        return True
    across, within = np.abs(np.diff(values))[changes], np.abs(np.diff(values[order]))[same]
    across, within = across[np.isfinite(across)], within[np.isfinite(within)]
    if not (len(across) and len(within)):
        return False
    return is_named or bool(changes.mean() > 1 / 3 and np.median(across) > 3 * np.median(within))


def _sensor(table: Table, name: str, column: int, at: np.ndarray | None) -> Sensor:
    layout = table.layout
    if (k := layout.unit_columns.get(column)) is not None:
        if k not in table.labels:
            table.labels[k] = distinct(table.columns[k])
        (words, which), rows = table.labels[k], table.rows
        if at is not None:
            which, rows = which[at], rows[at]
        units = [words[j] for j in np.unique(which) if words[j]]
        if other := next((unit for unit in units if differ(unit, units[0])), None):
            raise LogError(
                f"{table.source}, row {rows[np.argmax(which == words.index(other))]}: "
                f"{name!r} is logged in {units[0]!r} and in {other!r}. Use one unit."
            )
        if units:
            return Sensor(name, column, at, units[0])
    in_label = None if name.endswith(layout.header[column]) else split_unit(name)[1]
    return Sensor(name, column, at, in_label or layout.units.get(column))


class LabelWatch:
    """Stops a feed at the row that shows a second sensor. Rows already given cannot be renamed."""

    def __init__(self, source: str, layout: Layout, mapped: Collection[str]) -> None:
        self._source, self._layout = source, layout
        taken = {*layout.time, *layout.time_parts, layout.tag, *layout.flags, *layout.unit_columns.values()}
        taken |= set(layout.values if layout.tag is not None else ())
        self._columns = [
            k
            for k, name in enumerate(layout.header)
            if name and k not in taken and name not in mapped
            if not flag_name(name) and not names.REMARK.search(names.plain(name))
        ]
        self._numbered = {k for k in self._columns if names.may_number_sensors(layout.header[k])}
        self._named = set(names.named(names.TAG, layout.header, self._columns))
        self._last: dict[str, tuple[list[str], Any]] = {}
        self._rows: Counter[str] = Counter()
        self._changes: Counter[tuple[str, int]] = Counter()
        self._labels: dict[tuple[str, int], set[str]] = {}

    def check(self, row: int, cells: list[str], time: Stamp, readings: Collection[str]) -> None:
        """Raise if a label changes in a column named for tags, while time stands, or in most rows.

        The columns in `readings` hold numbers with their unit.
        """
        layout = self._layout
        tag = "" if layout.tag is None else cells[layout.tag]
        last, before = self._last.get(tag, (cells, time))
        self._last[tag] = cells, time
        self._rows[tag] += 1
        for k in self._columns:
            name, changed = layout.header[k], cells[k] != last[k]
            if changed and name not in readings and self._is_second(tag, k, last, cells, time <= before):
                raise LogError(
                    f"{self._source}, row {row}, column {name!r}: {last[k]!r} and {cells[k]!r} seem to be "
                    "different sensors. Give each its own tag, in columns named as in "
                    f"{option('header', 'time,tag,value')}. If they are not, use columns={{{name!r}: None}} "
                    f"(--column '{name}=-')."
                )

    def _is_second(self, tag: str, k: int, last: list[str], cells: list[str], time_stands: bool) -> bool:
        pair, is_identifier = (last[k], cells[k]), names.is_identifier(self._layout.header[k])
        is_text = all(map(_is_label, pair)) and not any(map(names.POSITION.fullmatch, pair))
        is_number = k in self._numbered and all(map(str.isdigit, pair))
        if k in self._layout.qualifiers or (k in self._named and (is_text or (is_number and is_identifier))):
            return True
        if not (is_text or is_number):
            return False
        self._changes[tag, k] += 1
        changes, rows = self._changes[tag, k], self._rows[tag]
        seen = self._labels.setdefault((tag, k), {last[k]})
        is_back = cells[k] in seen
        if len(seen) < _LOOKED_AT:
            seen.add(cells[k])
        if is_text:
            is_long = sum(read_cell(cells[j])[1] >= Kind.PLAIN for j in self._layout.values) == 1
            is_likely = is_back or is_long or all(re.search(r"\d", label) for label in pair)
            return time_stands or (is_likely and changes >= rows / 3)
        # A count of rows never comes back. A coarse sensor's readings do, but not in every row for long.
        if time_stands and (is_back or changes < rows / 2):
            return is_identifier or changes == rows - 1
        return is_back and changes == rows - 1 >= (0 if is_identifier else 6 * len(seen))


def _is_label(cell: str) -> bool:
    """Text that is neither a sentence nor a date or a number with its unit."""
    is_code = re.search(r"^[^\W\d]|^\S*[^\W\dTZ]\S*$|^(\d+\.){3}\d+$", cell) is not None
    return is_code and cell.count(" ") < 3 and read_cell(cell)[1] == Kind.TEXT
