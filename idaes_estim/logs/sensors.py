"""Which rows are of which sensor, in a table that holds several one under another."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError
from idaes_estim.logs import names
from idaes_estim.logs.cells import Kind
from idaes_estim.logs.columns import split_unit
from idaes_estim.logs.readings import distinct, read_cells
from idaes_estim.logs.roles import flag_name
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
    numbers = (
        [k for k in columns if k not in candidates and not _is_text(table.columns[k])] if candidates else []
    )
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


def _label_columns(table: Table, columns: list[int]) -> list[int]:
    header = table.layout.header
    numbered = [k for k in names.named(names.TAG, header, columns) if names.is_identifier(header[k])]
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
        is_named = bool(names.named(names.TAG, layout.header, [k]))
        # Beside several columns of numbers, labels that take turns may be a valve's positions.
        values = read_cells(table.columns[numbers[0]].take(at))[0] if is_named or len(numbers) == 1 else None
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
