"""Splitting delimited text into rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from idaes_estim.errors import LogError
from idaes_estim.logs.layout import Row, find_layout, no_table
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.roles import Layout

_SEPARATORS = ("\t", ";", ",", "|", " ")


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str = '"'


def text_lines(source: str, stream: Iterable[str]) -> Iterator[str]:
    """The lines of a stream that must be text."""
    try:
        for line in stream:
            if "\0" in line:
                raise UnicodeError
            yield line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError:
        raise LogError(
            f"{source} is binary, or text in another encoding. Save it as CSV in UTF-8, or name "
            f"its encoding, such as {option('encoding', 'cp1252')} or {option('encoding', 'gbk')}."
        ) from None


def split_rows(source: str, lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
    """Each row with the line on which it starts."""
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        for line in lines:
            # The mark before a commented header would count as a column.
            yield line.replace("# ", "#", 1) if dialect.separator == " " else line
        ended = True

    reader = csv.reader(
        watched(), delimiter=dialect.separator, quotechar=dialect.quote, skipinitialspace=True
    )
    start = 1
    with suppress(csv.Error):
        for cells in reader:
            # Only a quote left open makes the reader look past the last line for the end of a row.
            if ended:
                break
            yield start, cells
            start = reader.line_num + 1
        else:
            return
    raise LogError(
        f"{source}, row {start}: a quote is not closed, or a cell is far too long. Correct the row."
    )


def _last(lines: Sequence[str]) -> str:
    return next((line.strip() for line in reversed(lines) if line.strip()), "")


def _dialects(lines: Sequence[str]) -> list[Dialect]:
    """Those in the last line come first. Titles and decimal commas mislead, so a header must confirm one."""
    last = _last(lines)
    quoted = any(re.search(r"(^|[\t;,|])'[^']+'[\t;,|]", line) for line in lines[:20])
    separators = sorted(_SEPARATORS, key=lambda separator: separator == " " or separator not in last)
    return [Dialect(separator, "'" if quoted else '"') for separator in separators]


def _head(source: str, lines: Sequence[str], dialect: Dialect) -> list[Row]:
    head: list[Row] = []
    # The sample may end inside a quoted cell. A real fault shows when the whole file is read.
    with suppress(LogError):
        for row in split_rows(source, lines, dialect):
            head.append(row)
    return head


def find_table(
    source: str, lines: Sequence[str], options: Options, live: bool = False
) -> tuple[Dialect, Layout] | None:
    """The dialect in which the first lines show a header with data under it."""
    last = _last(lines)
    for dialect in _dialects(lines):
        # Any title splits at spaces, so they count only where nothing else separates the data.
        if dialect.separator == " " and (live or options.interval) and any(s in last for s in "\t;,|"):
            continue
        if options.interval and dialect.separator not in last and any(s in last for s in _SEPARATORS):
            continue
        if layout := find_layout(source, _head(source, lines, dialect), options, live):
            return dialect, layout
    return None


def no_delimited_table(source: str, lines: Sequence[str], options: Options) -> LogError:
    """The error that says why `find_table` found nothing."""
    last = _last(lines)
    dialects = _dialects(lines)
    dialect = next((dialect for dialect in dialects if dialect.separator in last), dialects[0])
    return no_table(source, _head(source, lines, dialect), options)
