"""`estimate` as a live soft sensor: rows in on standard input, and an estimate out for each."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from idaes_estim.cli import console
from idaes_estim.errors import LogError
from idaes_estim.live.feed import finished_lines, follow_feed
from idaes_estim.live.output import RowWriter, rows_to
from idaes_estim.live.tracker import Tracker
from idaes_estim.logs import follow_log


class _FinishedInput:
    """Standard input without a half-written last line. `follow_log` finds the `name` for its messages."""

    name = "<stdin>"

    def __iter__(self) -> Iterator[str]:
        return finished_lines(sys.stdin, console.say)


def follow_input(
    tracker: Tracker,
    out: Path | None,
    append: bool,
    written: float,
    ages: Mapping[str, float],
    log_options: dict[str, Any],
) -> None:
    """With a checkpoint, a bad row is left out, since a restart would only meet it again."""
    encoding, is_kept = log_options.get("encoding") or "utf-8", tracker.checkpoint is not None
    sys.stdin.reconfigure(encoding=encoding, errors="strict", newline=None)  # type: ignore[union-attr]
    units: dict[str, str] = dict(log_options.get("units", {}))
    rows = follow_log(
        _FinishedInput() if is_kept else sys.stdin,
        on_bad_row=_leave_out if is_kept else None,
        **log_options | {"units": units},
    )
    standard = nullcontext(RowWriter(console.results(), "standard output"))
    with standard if out is None else rows_to(out, append or is_kept) as output:
        follow_feed(
            tracker,
            rows,
            output,
            console.say,
            with_header=not append,
            written=written,
            units=units,
            ages=ages,
        )


def _leave_out(error: LogError) -> None:
    console.say(f"warning: a row is left out. {error}")
