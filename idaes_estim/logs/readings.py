"""Turning one tag's cells into numbers, once the decimal mark is known."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError
from idaes_estim.logs.cells import DOUBTFUL, Kind, quoted, read_cell
from idaes_estim.logs.columns import is_plain_unit
from idaes_estim.logs.options import option

_LABELS = re.compile(
    r"(?:^|[\W_])(comments?|notes?|remarks?|description|operator|batch|lot|id|message|event)(?:$|[\W_])", re.I
)
_WITH_UNIT = re.compile(r"[+-]?[\d.,]*\d(?:e-?\d+)?( ?)([^\W\d]\S*|°\S*|deg \w)")
_SHOWN_BY = {".": Kind.POINT, ",": Kind.COMMA}
_IN_DOUBT = {".": Kind.DOUBTFUL_POINT, ",": Kind.DOUBTFUL_COMMA}
_ORDINARY = r"^-?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?$"


def read_cells(cells: pa.ChunkedArray, missing: Sequence[str] = ()) -> tuple[np.ndarray, np.ndarray]:
    """`read_cell` on a whole column: its values and their kinds."""
    if not pa.types.is_string(cells.type):
        values = np.array(pc.cast(cells, pa.float64(), safe=False), dtype=float).copy()
        codes = [read_cell(word)[0] for word in missing]
        values[np.isin(values, codes)] = np.nan
        return values, np.where(np.isnan(values), Kind.BLANK, Kind.PLAIN).astype(np.int8)

    # Ordinary numbers are converted in bulk, and each distinct other cell once.
    ordinary = np.array(pc.match_substring_regex(cells, _ORDINARY), dtype=bool)
    if missing:
        ordinary &= ~np.array(pc.is_in(cells, pa.array(missing)), dtype=bool)
    values, kinds = np.empty(len(cells)), np.empty(len(cells), np.int8)
    numbers = cells.filter(pa.array(ordinary))
    values[ordinary] = pc.cast(pc.replace_substring(numbers, ",", "."), pa.float64())
    point, comma, doubtful = (
        np.array(pc.match_substring_regex(numbers, pattern), dtype=bool)
        for pattern in (r"\.", ",", f"^{DOUBTFUL}$")
    )
    kinds[ordinary] = np.select(
        [doubtful & point, doubtful, point, comma],
        [Kind.DOUBTFUL_POINT, Kind.DOUBTFUL_COMMA, Kind.POINT, Kind.COMMA],
        Kind.PLAIN,
    )
    if not ordinary.all():
        words, which = distinct(cells.filter(pa.array(~ordinary)))
        values[~ordinary], kinds[~ordinary] = np.array([read_cell(word, missing) for word in words])[which].T
    return values, kinds


def distinct(cells: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """The different cells as text, in order of appearance, and each cell's position among them."""
    cells = pc.cast(cells, pa.string()).fill_null("")
    words = pc.unique(cells)
    return words.to_pylist(), np.array(pc.index_in(cells, words), dtype=np.int32)


@dataclass
class Readings:
    """What has been seen of one column, or of one tag in a long log."""

    source: str
    name: str
    counts: Counter[Kind] = field(default_factory=Counter)
    first: dict[Kind, tuple[int, str]] = field(default_factory=dict)
    status: Counter[str] = field(default_factory=Counter)

    def add_cell(self, text: str, row: int, missing: Sequence[str]) -> tuple[float, Kind]:
        """Read and remember one cell."""
        value, kind = read_cell(text, missing)
        self.counts[kind] += 1
        self.first.setdefault(kind, (row, text))
        return value, kind

    def add_column(
        self, cells: pa.ChunkedArray, rows: np.ndarray, missing: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read and remember many cells."""
        values, kinds = read_cells(cells, missing)
        for kind in Kind:
            if count := int(np.count_nonzero(kinds == kind)):
                at = int(np.argmax(kinds == kind))
                self.counts[kind] += count
                self.first.setdefault(kind, (int(rows[at]), str(cells[at].as_py())))
        if Kind.STATUS in self.first:
            words, which = distinct(cells.filter(pa.array(kinds == Kind.STATUS)))
            self.status.update(dict(zip(words, np.bincount(which).tolist(), strict=True)))
        return values, kinds

    def cite(self, kind: Kind) -> str:
        """The place and text of the first cell of this kind, to open a message."""
        row, text = self.first[kind]
        return f"{self.source}, row {row}, column {self.name!r}: {quoted(text)}"

    def is_text(self) -> bool:
        """Whether this holds comments or labels, as opposed to numbers with some stray text."""
        numbers = sum(count for kind, count in self.counts.items() if kind >= Kind.PLAIN)
        texts = self.counts[Kind.TEXT]
        return texts > 4 * numbers or (texts > 0 and bool(_LABELS.search(self.name)))

    def unit_in(self, cell: str) -> str | None:
        """What follows the number in a cell such as "21.5 °C" or "3bar"."""
        found = _WITH_UNIT.fullmatch(cell)
        if not found or _LABELS.search(self.name):
            return None
        gap, unit = found.groups()
        return unit if gap or (len(unit) > 1 and is_plain_unit(unit)) else None

    def refuse_text(self) -> None:
        """Raise if any cell was neither a number nor a status word."""
        if Kind.TEXT in self.first:
            word = self.first[Kind.TEXT][1].strip()[:40]
            raise LogError(
                f"{self.cite(Kind.TEXT)} is not a number. Correct the cell, "
                f"or read it as a missing sample with {option('missing', word)}."
            )

    def marks(self) -> set[str]:
        """The decimal marks that cells have shown beyond doubt."""
        return {mark for mark, kind in _SHOWN_BY.items() if kind in self.first}

    def settle(self, decimal: str | None, others: Iterable["Readings"], trust_point: bool) -> Kind | None:
        """Return the kind of doubtful cell whose mark separates thousands, if there is one.

        The option decides, then this column's other cells, then the other columns.
        """
        marks = self.marks()
        if decimal and marks - {decimal}:
            raise LogError(
                f"{self.cite(_SHOWN_BY[(marks - {decimal}).pop()])} does not fit "
                f"{option('decimal', decimal)}. Correct the cell or the option."
            )
        if len(marks) > 1:
            usual, odd = sorted(_SHOWN_BY.values(), key=lambda kind: (-self.counts[kind], self.first[kind]))
            raise LogError(
                f"{self.cite(odd)} has another decimal mark than {quoted(self.first[usual][1])} "
                f"in row {self.first[usual][0]}. Use one mark throughout the column."
            )
        doubts = {mark for mark, kind in _IN_DOUBT.items() if kind in self.first}
        if not doubts:
            return None
        marks = {decimal} if decimal else marks or {mark for other in others for mark in other.marks()}
        if len(marks) == 1:
            return Kind.DOUBTFUL_COMMA if marks == {"."} else Kind.DOUBTFUL_POINT
        if doubts == {"."} and trust_point:
            return None
        raise LogError(
            f"{self.cite(_IN_DOUBT[min(doubts)])} may have a decimal mark or a thousands separator. "
            f"Name the decimal mark with {option('decimal', ',')} or {option('decimal', '.')}."
        )
