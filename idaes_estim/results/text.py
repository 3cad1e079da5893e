"""Plain text for reports."""

import textwrap
from collections.abc import Sequence

WIDTH = 106


def paragraph(text: str) -> str:
    """Wrapped, without breaking a component's name."""
    return textwrap.fill(text, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns aligned on the left, without those that are empty."""
    columns = [[str(cell) for cell in column] for column in zip(header, *rows, strict=True)]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns if any(column[1:])]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
