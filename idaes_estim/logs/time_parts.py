"""Times that are split over columns: Year, Month, Day, Hour, Minute, Second and milliseconds."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from idaes_estim.arrays import Vector
from idaes_estim.errors import LogError
from idaes_estim.logs import names
from idaes_estim.logs.cells import quoted, read_cell
from idaes_estim.logs.readings import distinct

DAY = 86_400.0
# The seconds in each part, and what its count stays below. Some logs have an hour 24, or a leap second.
_LIMITS = {3600.0: 25, 60.0: 60, 1.0: 61, 1e-3: 1000}
_FINER = dict(zip([DAY, *_LIMITS], _LIMITS, strict=False))


def calendar_columns(header: Sequence[str], best: str) -> list[int]:
    """Those of the year, month and day, if the `best` single column of times is only one of the parts."""
    if not any(part.fullmatch(names.words(best)) for part in (*names.CALENDAR, *names.TIME_PARTS.values())):
        return []
    found = [names.named([pattern], header, range(len(header))) for pattern in names.CALENDAR]
    return [columns[0] for columns in found] if all(found) else []


def finer_parts(
    header: Sequence[str], after: int, step: float | None, cells: Callable[[int], Collection[str]]
) -> dict[int, float]:
    """The seconds in each part, by column, that refines a time in whole steps of `step` seconds.

    They must follow it without a gap, from column `after` on, since a lone "Minute" may count a run's.
    """
    parts: dict[int, float] = {}
    while step in _FINER:
        step = _FINER[step]
        columns = [k for k, name in enumerate(header) if names.TIME_PARTS[step].fullmatch(names.words(name))]
        columns = [k for k in columns if k == after or names.MILLISECONDS.fullmatch(names.words(header[k]))]
        if not columns or not all(0 <= read_cell(cell)[0] < _LIMITS[step] for cell in cells(columns[0])):
            break
        parts[columns[0]], after = step, after + 1
    return parts


def seconds_past(
    source: str,
    header: Sequence[str],
    parts: Mapping[int, float],
    columns: Mapping[int, pa.ChunkedArray],
    rows: np.ndarray,
) -> Vector:
    """What the parts add to each row's time."""
    total = np.zeros(len(rows))
    for k, seconds in parts.items():
        cells, which = distinct(columns[k])
        counts = np.array([read_cell(cell)[0] for cell in cells])[which]
        if (wrong := ~((counts >= 0) & (counts < _LIMITS[seconds]))).any():
            at = np.argmax(wrong)
            raise LogError(
                f"{source}, row {rows[at]}, column {header[k]!r}: {quoted(cells[which[at]])} cannot be part "
                "of a time. Correct it, or give the column a name with columns (--column) if it is no part."
            )
        total += seconds * counts
    return total
