"""A progress bar."""

import sys
from time import monotonic

_BAR_WIDTH = 30


class Bar:
    """One line on standard error, which terminals and notebooks alike write over.

    By default it is `shown` only in those. It appears once `delay` seconds have passed.
    """

    def __init__(self, total: int, shown: bool | None, delay: float = 0.0) -> None:
        self._total, self._done, self._due = total, 0, monotonic() + delay
        self._shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if shown is None else shown
        self._widest = 0
        self._draw("")

    def advance(self, label: str = "") -> None:
        self._done += 1
        self._draw(label)

    def close(self) -> None:
        if self._widest:
            print(file=sys.stderr)

    def _draw(self, label: str) -> None:
        if self._shown and monotonic() >= self._due:
            filled = "#" * (_BAR_WIDTH * self._done // self._total)
            line = f"[{filled:-<{_BAR_WIDTH}}] {self._done}/{self._total} {label}".rstrip()
            self._widest = max(self._widest, len(line))
            print(f"\r{line:<{self._widest}}", end="", file=sys.stderr, flush=True)
