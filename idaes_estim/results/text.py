"""Plain text for reports."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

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
