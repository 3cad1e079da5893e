"""`estimate` as a live soft sensor: rows in on standard input, and an estimate out for each."""

import csv
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from idaes_estim.cli import console
from idaes_estim.errors import EstimationError, LogError

# A fast feed is saved less often than every row, so that saving takes no more than this share of the time.
_SAVING_SHARE = 0.1


def header_of(estimator: Any) -> list[str]:
    from idaes_estim.results.text import as_text

    tags = estimator.config.plant.compiled.tags
    names = [name for tag in (*tags.outputs, *tags.inputs) for name in (tag, f"{tag}_std")]
    return ["time", *map(as_text, names), "status"]


def follow_input(
    estimator: Any,
    stream: TextIO,
    with_header: bool,
    checkpoint: Path | None,
    ages: Mapping[str, float],
    log_options: dict[str, Any],
) -> None:
    from idaes_estim.logs import follow_log

    encoding = log_options.get("encoding") or "utf-8"
    sys.stdin.reconfigure(encoding=encoding, errors="strict", newline=None)  # type: ignore[union-attr]
    units: dict[str, str] = dict(log_options.get("units", {}))
    rows = follow_log(sys.stdin, **log_options | {"units": units})
    writer, stop = csv.writer(stream, lineterminator="\n"), _Stop()
    count = failures = saved = 0
    next_save = 0.0
    try:
        with stop.on_signals():
            for estimate in estimator.follow(stop.between(rows), units=units, ages=ages):
                if with_header and not count:
                    writer.writerow(header_of(estimator))
                values = [value for tag in estimate for value in (estimate[tag], estimate.std(tag))]
                writer.writerow([estimate.time, *(v if v == v else "" for v in values), estimate.status])
                stream.flush()
                count, failures = count + 1, failures + (not estimate.ok)
                if checkpoint is not None and (now := time.monotonic()) >= next_save:
                    estimator.save(checkpoint)
                    saved, next_save = count, now + (time.monotonic() - now) / _SAVING_SHARE
    finally:
        if checkpoint is not None and count > saved:
            estimator.save(checkpoint)
    if not (stop.rows or stop.asked):
        raise LogError("standard input has a header but no rows.")
    console.say(f"{estimator.METHOD}: {count} rows, {failures or 'none'} failed.")


class _Stop:
    """Ctrl-C and SIGTERM end the feed between two rows, so that the state which is saved is whole."""

    def __init__(self) -> None:
        self.asked = self._waiting = False
        self.rows = 0

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._ask) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            with suppress(KeyboardInterrupt):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def between(self, rows: Iterable[Any]) -> Iterator[Any]:
        self._waiting = True
        for row in rows:
            self._waiting, self.rows = False, self.rows + 1
            yield row
            self._waiting = True
            if self.asked:
                break
        self._waiting = False

    def _ask(self, *_: Any) -> None:
        self.asked = True
        if self._waiting:
            raise KeyboardInterrupt


@contextmanager
def live_output(out: Path | None, append: bool) -> Iterator[TextIO]:
    """Rows must reach a file as they come, unless it is an old one that a failed run has to leave whole."""
    from idaes_estim.storage import replacing

    if out is None:
        yield console.results()
    elif out.is_file() and not append:
        with (
            replacing(out) as binary,
            open(binary.fileno(), "w", encoding="utf-8", newline="", closefd=False) as text,
        ):
            yield text
    else:
        try:
            with out.open("a", encoding="utf-8", newline="") as text:
                yield text
        except OSError as error:
            raise EstimationError(f"{out} cannot be written: {error.strerror or error}.") from None
        finally:
            if out.is_file() and not out.stat().st_size:
                out.unlink()
