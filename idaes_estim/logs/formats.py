"""Opening text, Excel, Parquet and history files as tables."""

import gzip
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from io import BytesIO, TextIOWrapper
from itertools import chain, islice
from math import isfinite
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError, listing
from idaes_estim.logs.columns import is_plain_unit
from idaes_estim.logs.delimited import find_table, no_delimited_table, split_rows, text_lines
from idaes_estim.logs.history import history_as_log
from idaes_estim.logs.layout import HEAD_ROWS, Row, find_layout, no_table
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.table import Table, check_size, collect

MAX_BYTES, _BLOCK = 2 * 10**9, 10**6
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def open_table(path: Path, options: Options) -> Table:
    """Read a file in the format that its suffix names; anything unknown is delimited text."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            raise LogError(f"{path} is a folder. Name the files in it.")
        if suffix == ".sqlite" and path.exists():
            return _typed(path, history_as_log(path).reset_index(), replace(options, time="time"))
        if path.stat().st_size > MAX_BYTES:
            raise LogError(f"{path} is past the limit of 2 GB. Export fewer tags or a shorter period.")
        if path.is_file() and not path.stat().st_size:
            raise no_table(str(path), [], options)
        if suffix in (".xls", ".xlsb", ".ods"):
            raise LogError(f"{path}: {suffix} workbooks are not read. Save it as .xlsx or CSV.")
        if suffix in (".xlsx", ".xlsm"):
            return _excel(path, options)
        return _parquet(path, options) if suffix in (".parquet", ".pq") else _text(path, options)
    except FileNotFoundError:
        raise LogError(f"{path} does not exist. Check the name and the folder.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise LogError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _text(path: Path, options: Options) -> Table:
    from charset_normalizer import from_bytes

    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = b"".join(islice(iter(lambda: file.read(_BLOCK), b""), MAX_BYTES // _BLOCK + 1))
    if len(data) > MAX_BYTES:
        raise LogError(f"{path} is past the limit of 2 GB. Export fewer tags or a shorter period.")
    # Columns of numbers look like noise to its test for garbled text, so that test is left open.
    encoding = options.encoding
    if not encoding:
        matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False)
        # Text is hardly ever valid UTF-8 by chance, but a lone Δ is scored better as Windows-1252.
        likely = [match.encoding for match in matches]
        encoding = "utf_8" if not likely or (likely[0] == "cp1252" and "utf_8" in likely) else likely[0]
    with TextIOWrapper(BytesIO(data), encoding, newline="") as stream:
        lines = text_lines(str(path), stream)
        head = list(islice(lines, HEAD_ROWS))
        found = find_table(str(path), head, options)
        if found is None:
            raise no_delimited_table(str(path), head, options)
        dialect, layout = found
        table = collect(str(path), layout, split_rows(str(path), chain(head, lines), dialect))
    table.semicolons = dialect.separator == ";"
    return table


def _as_text(value: object) -> str:
    """Write a typed cell so that it reads back exactly, and has no decimal mark to be doubted."""
    if value is None:
        return ""
    if isinstance(value, float) and isfinite(value):
        exact = Decimal(repr(value))
        places = -int(exact.as_tuple().exponent)
        return str(int(value)) if value.is_integer() else f"{exact.scaleb(places):f}e{-places}"
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return str(value)


@cache
def _is_percent(number_format: str) -> bool:
    """A sign in quotes or after a backslash is only text."""
    return "%" in re.sub(r'"[^"]*"|\\.', "", number_format)


@cache
def _unit_shown(number_format: str) -> str:
    """The ending of a format such as 0.0" °F", if that is a unit."""
    text = "".join(map("".join, re.findall(r'"([^"]*)"|\\(.)', number_format.partition(";")[0]))).strip()
    return f" {text}" if text != "%" and is_plain_unit(text) else ""


def _shown(cell: Any) -> str:
    """A cell that is formatted as 45% holds 0.45."""
    value = cell.value
    if type(value) not in (int, float):
        return _as_text(value)
    if _is_percent(cell.number_format):
        return _as_text(float(Decimal(repr(value)).scaleb(2))) + "%"
    return _as_text(value) + _unit_shown(cell.number_format)


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    # Some exporters state a wrong size, which would cut the sheet short.
    sheet.reset_dimensions()
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        yield number, [_shown(cell) for cell in cells]


def _excel(path: Path, options: Options) -> Table:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings():
            # About styles and extensions, which do not bear on values.
            warnings.filterwarnings("ignore", module="openpyxl")
            with closing(load_workbook(path, read_only=True, data_only=True)) as book:
                return replace(_log_sheet(path, book.worksheets, options), epoch=book.epoch)
    except (BadZipFile, KeyError, ParseError):
        raise LogError(f"{path} is damaged, or is not an Excel workbook. Export it again.") from None


def _log_sheet(path: Path, sheets: list[Any], options: Options) -> Table:
    if options.sheet is not None:
        wanted = str(options.sheet).casefold()
        chosen = [
            sheet for sheet in sheets if sheet.title.casefold() == wanted and isinstance(options.sheet, str)
        ]
        chosen = chosen or [sheet for k, sheet in enumerate(sheets) if str(k) == wanted]
        if not chosen:
            titles = listing(repr(sheet.title) for sheet in sheets)
            raise LogError(f"{path} has no sheet {options.sheet!r}. Choose from {titles}.")
        sheets = chosen
    heads = {
        f"{path}, sheet {sheet.title!r}": (sheet, list(islice(_sheet_rows(sheet), HEAD_ROWS)))
        for sheet in sheets
    }
    logs = [
        (source, sheet, layout)
        for source, (sheet, head) in heads.items()
        if (layout := find_layout(source, head, options))
    ]
    if not logs:
        fullest = max(heads, key=lambda source: len(heads[source][1]))
        raise no_table(fullest, heads[fullest][1], options)
    source, sheet, layout = logs[0]
    if len(logs) > 1:
        raise LogError(
            f"{path} has logs on sheets {listing(repr(log[1].title) for log in logs)}. "
            f"Choose one, as in {option('sheet', sheet.title)}."
        )
    return collect(source, layout, _sheet_rows(sheet))


def as_cells(values: pd.Series | pd.Index) -> pa.ChunkedArray:
    """A pandas column as numbers if it is typed so, and otherwise as text."""
    if values.dtype.kind in "iufb":
        return pa.chunked_array([pa.array(values, from_pandas=True)])
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        # Through UTC, since Arrow on Windows has no database of time zones.
        instants = pa.array(values)
        clock = pc.cast(instants.cast(pa.timestamp(instants.type.unit)), pa.string())
        cells = pc.binary_join_element_wise(clock, "Z", "")
    elif values.dtype.kind == "M" or isinstance(values.dtype, pd.StringDtype):
        cells = pc.cast(pa.array(values), pa.string())
        if values.dtype.kind == "M":
            cells = pc.replace_substring_regex(cells, r" 00:00:00(\.0+)?$", "")
    else:
        gaps = np.asarray(values.isna())
        texts = [
            "" if gap else _as_text(v.item() if isinstance(v, np.generic) else v)
            for v, gap in zip(values, gaps, strict=True)
        ]
        cells = pa.array(texts, pa.string())
    cells = pc.utf8_trim_whitespace(cells.fill_null(""))
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def frame_cells(frame: pd.DataFrame) -> tuple[dict[int, pa.ChunkedArray], list[list[str]]]:
    """A DataFrame's columns, and its first rows as text."""
    columns = {k: as_cells(frame.iloc[:, k]) for k in range(frame.shape[1])}
    first = zip(*(cells[:HEAD_ROWS].to_pylist() for cells in columns.values()), strict=True)
    return columns, [[_as_text(cell) for cell in row] for row in first]


def _parquet(path: Path, options: Options) -> Table:
    from pyarrow import parquet

    try:
        size = parquet.read_metadata(path)
        check_size(str(path), size.num_rows, size.num_columns)
        frame = pd.read_parquet(path)
    except pa.ArrowException:
        raise LogError(f"{path} is damaged, or is not a Parquet file. Export it again.") from None
    if frame.index.names != [None] or frame.index.dtype.kind not in "iu":
        unnamed = frame.index.names == [None] and "time" not in frame
        frame = frame.reset_index(names="time" if unnamed else None, allow_duplicates=True)
    return _typed(path, frame, options)


def _typed(path: Path, frame: pd.DataFrame, options: Options) -> Table:
    """A file whose columns have types, and whose units are in the frame's `attrs`."""
    columns, body = frame_cells(frame)
    head = list(enumerate([list(map(str, frame.columns)), *body]))
    layout = find_layout(str(path), head, options)
    if layout is None:
        raise no_table(str(path), head, options)
    recorded = frame.attrs.get("units", {})
    layout.units |= {k: recorded[name] for k, name in enumerate(layout.header) if name in recorded}
    zone = getattr(frame.dtypes.iloc[layout.time[0]], "tz", None) if layout.time else None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # pandas 2 has pytz's zones.
    return Table(str(path), layout, np.arange(1, len(frame) + 1), columns, timezone=name)
