"""The cells of one file, column by column, with the rows they came from."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError
from idaes_estim.logs.cells import is_number, quoted
from idaes_estim.logs.dates import EPOCH
from idaes_estim.logs.layout import Row
from idaes_estim.logs.roles import Layout

MAX_CELLS = 100_000_000
_CELLS_AT_ONCE = 50_000
_SUMMARY = re.compile(
    r"(grand )?(totals?|sum|average|avg|mean|min(imum)?|max(imum)?|count|std ?(dev)?):?", re.I
)


@dataclass
class Table:
    source: str
    layout: Layout
    rows: np.ndarray
    columns: dict[int, pa.ChunkedArray]
    # Semicolons suggest a country where 1.234 may be a thousand and more.
    semicolons: bool = False
    timezone: str | None = None
    # The day that a spreadsheet's count of days starts from.
    epoch: datetime = EPOCH
    # The different cells of some columns, and each row's place among them.
    labels: dict[int, tuple[list[str], np.ndarray]] = field(default_factory=dict)


def data_rows(source: str, layout: Layout, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows that hold samples, each as wide as the header."""
    width = len(layout.header)
    stamp = layout.time[0] if layout.time else None
    for number, cells in rows:
        if number < layout.first_row or layout.is_aside(cells):
            continue
        if len(cells) != width:
            if extra := "".join(cells[width:]).strip():
                raise LogError(
                    f"{source}, row {number}: {len(cells)} cells, but the header names {width}; "
                    f"{quoted(extra)} is left over. Put quotes around cells that hold the separator."
                )
            cells = cells[:width] + [""] * (width - len(cells))
        if stamp is not None and not cells[stamp][:1].isdigit() and _is_remark(cells, stamp):
            continue
        yield number, cells


def _is_remark(cells: list[str], stamp: int) -> bool:
    """Whether a row is a summary, or holds neither a time nor a number, as footers and unit rows do."""
    if _SUMMARY.fullmatch(cells[stamp].strip()) or _SUMMARY.fullmatch(cells[0].strip()):
        return True
    alone = not "".join(cells[1:]).strip()
    return not any(map(is_number, cells)) and (alone or not re.search(r"\d", cells[stamp]))


def collect(source: str, layout: Layout, rows: Iterable[Row]) -> Table:
    """Gather rows of text into columns, a batch at a time so that few Python strings are alive."""
    width = len(layout.header)
    numbers: list[np.ndarray] = []
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    samples, count = data_rows(source, layout, rows), 0
    while batch := list(islice(samples, max(100, _CELLS_AT_ONCE // width))):
        count += len(batch)
        check_size(source, count, width)
        numbers.append(np.array([number for number, _ in batch]))
        for column, cells in zip(chunks, zip(*(cells for _, cells in batch), strict=True), strict=True):
            column.append(pc.utf8_trim_whitespace(pa.array(cells, pa.string())))
    if not count:
        raise LogError(f"{source} has no rows of data. A log needs a header row, then times and numbers.")
    return Table(source, layout, np.concatenate(numbers), dict(enumerate(map(pa.chunked_array, chunks))))


def check_size(source: str, rows: int, columns: int) -> None:
    """Refuse a table that would exhaust memory."""
    if rows * columns > MAX_CELLS:
        raise LogError(
            f"{source}: {rows:,} rows of {columns:,} columns is past the limit of {MAX_CELLS:,} cells. "
            "Export fewer tags or a shorter period."
        )
