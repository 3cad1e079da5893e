"""A soft sensor on a feed of rows, or on a log that is still being written."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from idaes_estim.errors import LogError
from idaes_estim.live.output import OutputError, RowWriter
from idaes_estim.live.pacing import Stop
from idaes_estim.live.tracker import Tracker
from idaes_estim.logs.formats import MAX_BYTES
from idaes_estim.logs.reader import read_log
from idaes_estim.results.text import as_text

Row = tuple[Any, Mapping[str, float]]

# A fast feed is saved less often than every row, so that saving takes no more than this share of the time.
_SAVING_SHARE = 0.1
# A step of this many times the usual one is believed only once the next time bears it out.
_JUMP = 10
_NOT_TEXT = (".xlsx", ".xlsm", ".parquet", ".pq", ".gz", ".sqlite")


def header_of(tracker: Tracker) -> list[str]:
    tags = tracker.estimator.config.plant.compiled.tags
    names = [name for tag in (*tags.outputs, *tags.inputs) for name in (tag, f"{tag}_std")]
    return ["time", *map(as_text, names), "status"]


def written_past_checkpoint(tracker: Tracker, last_written: str | None) -> float:
    """The time up to which estimates were written but not saved, as a kill leaves them, or else -inf."""
    if last_written is None or tracker.time is None:
        return -inf
    try:
        stamp: float | str = float(last_written)
    except ValueError:
        stamp = last_written
    written, slack = tracker.time_of(stamp), 1e-6 * tracker.sample_time
    return written + slack if written > tracker.time + slack else -inf


def follow_feed(
    tracker: Tracker,
    rows: Iterable[Row],
    output: RowWriter,
    say: Callable[[str], None],
    *,
    with_header: bool,
    written: float,
    units: Mapping[str, str],
    ages: Mapping[str, float],
) -> None:
    """Write an estimate for each row that brings something new, but none again up to the time `written`."""
    stop, gate = Stop(), _TimeGate(tracker, say)
    count = failures = saved = 0
    next_save = 0.0

    def save() -> None:
        output.sync()
        tracker.save()

    # The last save is inside too, so that a second signal does not cut it short.
    with stop.on_signals():
        try:
            for estimate in tracker.estimator.follow(gate.admit(stop.between(rows)), units=units, ages=ages):
                if with_header and not count:
                    output.write(header_of(tracker))
                if written == -inf or tracker.time_of(estimate.time) > written:
                    values = [value for tag in estimate for value in (estimate[tag], estimate.std(tag))]
                    output.write([estimate.time, *(v if v == v else "" for v in values), estimate.status])
                count, failures = count + 1, failures + (not estimate.ok)
                if tracker.checkpoint is not None and (now := time.monotonic()) >= next_save:
                    save()
                    saved, next_save = count, now + (time.monotonic() - now) / _SAVING_SHARE
        except OutputError:
            # The estimator has taken a row that the output lacks, so the last checkpoint must stay.
            saved = count
            raise
        finally:
            if tracker.checkpoint is not None and count > saved:
                save()
    if not (stop.count or stop.asked):
        raise LogError("standard input has a header but no rows.")
    if not (count or stop.asked) and gate.is_behind:
        raise LogError(
            f"standard input ends before time {tracker.stamp(tracker.time or 0.0)}, where the estimator "
            f"already is. If its clock has started again, move {tracker.checkpoint} away."
        )
    say(f"{tracker.estimator.METHOD}: {count} rows, {failures or 'none'} failed.")


class _TimeGate:
    """One time far in the future would make every later row a late one, so a jump waits for the next time."""

    def __init__(self, tracker: Tracker, say: Callable[[str], None]) -> None:
        self._tracker, self._say = tracker, say
        self._usual = tracker.sample_time
        self.is_behind = tracker.time is not None  # Whether no row has come up to the estimator's time.

    def admit(self, rows: Iterable[Row]) -> Iterator[Row]:
        tracker, held = self._tracker, list[Row]()
        for row in rows:
            if (present := tracker.time) is None:
                yield row
                continue
            step = tracker.time_of(row[0]) - present
            self.is_behind &= step < -1e-6 * tracker.sample_time
            if held and step > 0:
                jump = tracker.time_of(held[0][0]) - present
                if step == jump:
                    held.append(row)
                    continue
                # After a real gap, the next row may also be a result that was sampled just before its end.
                if step > jump / 2 and step > _JUMP * self._usual:
                    yield from held
                    self._usual, step = min(jump, max(step - jump, self._usual)), step - jump
                else:
                    self._say(f"The time {held[0][0]} is far ahead of the rows around it, and is left out.")
                held = []
            if step > _JUMP * self._usual:
                held = [row]
                continue
            if step > 0:
                self._usual = max(step, tracker.sample_time)
            yield row
        if held:
            self._say(f"The time {held[0][0]} is far ahead, and is left out until a later row bears it out.")


def finished_lines(lines: Iterable[str], say: Callable[[str], None]) -> Iterator[str]:
    """A last line without its end may have been cut in the middle of a number."""
    for line in lines:
        if line.endswith("\n"):
            yield line
        else:
            say("The last line has no end, and is left for the next run.")


def read_finished_rows(paths: Sequence[Path], say: Callable[[str], None], **options: Any) -> pd.DataFrame:
    """As `read_log`, on a copy of each text file that ends with its last whole line."""
    with TemporaryDirectory() as folder:
        sources = []
        for k, path in enumerate(paths):
            sources.append(path)
            if path.suffix.lower() in _NOT_TEXT or not path.is_file() or path.stat().st_size > MAX_BYTES:
                continue
            try:
                content = path.read_bytes()
                end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
                end += content[end : end + 1] == b"\0" and end % 2  # The other half of UTF-16's line end.
                sources[-1] = Path(folder) / f"{k}-{path.name}"
                sources[-1].write_bytes(content[: end or None])
            except OSError as error:
                raise LogError(f"{path} cannot be read: {error.strerror or error}.") from None
            if end and content[end:].strip():
                say(f"The last line of {path} has no end, and is left for the next run.")
        try:
            return read_log(sources, **options)
        except LogError as error:
            message = str(error)
            for source, path in zip(sources, paths, strict=True):
                message = message.replace(str(source), str(path))
            raise LogError(message) from None
