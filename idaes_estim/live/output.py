"""The CSV file of a feed or a periodic job. Whatever stops the writer, each row is there once and whole."""

import csv
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

from idaes_estim.errors import EstimationError, listing

_LONGEST_ROW = 10**7


class OutputError(EstimationError):
    """The estimates cannot be written."""


def last_time_in(path: Path, header: list[str]) -> str | None:
    """Cut off a row that was left half written, and return the time of the last, if there is one."""
    with _failing_as(path), path.open("r+b") as file:
        found = next(csv.reader([file.readline(_LONGEST_ROW).decode(errors="replace")]))
        if found != header:
            raise EstimationError(
                f"{path} cannot be added to, since its columns are not {listing(header, 4)}. "
                "Choose another name."
            )
        start = file.seek(max(file.tell() - 1, file.seek(0, os.SEEK_END) - _LONGEST_ROW))
        whole, newline, _ = file.read().rpartition(b"\n")
        file.truncate(start + len(whole) + len(newline))
        return whole.rpartition(b"\n")[2].partition(b",")[0].decode() or None


class RowWriter:
    """Each row is passed on at once."""

    def __init__(self, stream: TextIO, name: object) -> None:
        self._stream, self._name, self.rows = stream, name, 0

    def write(self, cells: Iterable[object]) -> None:
        with _failing_as(self._name):
            csv.writer(self._stream, lineterminator="\n").writerow(cells)
            self._stream.flush()
        self.rows += 1

    def sync(self) -> None:
        """So that after a power cut, no checkpoint is ahead of the rows."""
        with suppress(OSError):  # A pipe or a terminal cannot be synced.
            os.fsync(self._stream.fileno())


@contextmanager
def rows_to(path: Path, append: bool) -> Iterator[RowWriter]:
    """An old file is replaced only once the feed ends well. Until then the rows go to one beside it."""
    target = path
    if path.is_file() and not append:
        names = (path.with_stem(f"{path.stem}.unfinished{n if n > 1 else ''}") for n in count(1))
        target = next(name for name in names if not name.exists())
    with _failing_as(target):
        stream = target.open("a", encoding="utf-8", newline="")
        if target != path:
            target.chmod(path.stat().st_mode)
    writer = RowWriter(stream, target)
    try:
        yield writer
    except EstimationError as error:
        if target != path and writer.rows:
            raise type(error)(f"{error} The estimates until then are in {target}.") from None
        raise
    finally:
        with suppress(OSError):
            stream.close()
        if target.is_file() and not target.stat().st_size:
            target.unlink()
    if target != path and writer.rows:
        with _failing_as(path):
            target.replace(path.resolve())


@contextmanager
def _failing_as(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"{name} cannot be written: {error.strerror or error}.") from None
