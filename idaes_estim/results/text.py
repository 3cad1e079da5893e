"""Plain text for reports."""

import math
import textwrap
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import pandas as pd

from idaes_estim.storage import PathLike, replacing

WIDTH = 106


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    wide: bool = False  # Whether it can have more columns than fit on a screen.


def number(value: float, digits: int = 3) -> str:
    if math.isnan(value) or value == 0:
        return "0" if value == 0 else "-"
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e6 else f"{value:#.{digits}g}".rstrip(".")


def share(value: float) -> str:
    return "-" if math.isnan(value) else "<0.1%" if 0 < value < 1e-3 else f"{value:.1%}"


def paragraph(text: str) -> str:
    """Wrapped, without breaking a component's name."""
    return textwrap.fill(text, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns aligned on the left, without those that are empty."""
    columns = [[str(cell) for cell in column] for column in zip(header, *rows, strict=True)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns if any(column[1:])]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def as_text(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_csv(table: pd.DataFrame, destination: PathLike | IO[Any] | None) -> str | None:
    """To a path or an open file, or else returned as text."""
    table = table.rename(columns=as_text)
    if destination is None or hasattr(destination, "write"):
        return table.to_csv(destination, lineterminator="\n")
    with replacing(destination) as stream:
        table.to_csv(stream, lineterminator="\n")
    return None
