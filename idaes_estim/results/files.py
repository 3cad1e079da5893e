"""Writing tables so that users' text stays text."""

from typing import IO, Any

import pandas as pd

from idaes_estim.files import PathLike, replacing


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
