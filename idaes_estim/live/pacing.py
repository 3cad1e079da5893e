"""Keeping a period on the monotonic clock, and stopping between two cycles."""

import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

Item = TypeVar("Item")

# SIGBREAK is what Windows sends to a console program that is to stop.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


def ticks(
    period: float, now: Callable[[], float] = time.monotonic, sleep: Callable[[float], None] = time.sleep
) -> Iterator[int]:
    """At the start of each period, yield the number that have passed. Missed ones are not made up."""
    start, last = now(), 0
    yield 1
    while True:
        due = max(last + 1, math.ceil((now() - start) / period))
        sleep(max(start + due * period - now(), 0.0))
        due = max(due, math.floor((now() - start) / period))
        yield due - last
        last = due


class Stop:
    """Ctrl-C and SIGTERM end a loop between two items, so that the state which is saved is whole."""

    def __init__(self) -> None:
        self.asked = self._waiting = False
        self.count = 0

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._ask) for number in _SIGNALS}
        try:
            with suppress(KeyboardInterrupt):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def between(self, items: Iterable[Item]) -> Iterator[Item]:
        if self.asked:
            return
        self._waiting = True
        for item in items:
            self._waiting, self.count = False, self.count + 1
            yield item
            self._waiting = True
            if self.asked:
                break
        self._waiting = False

    def _ask(self, *_: object) -> None:
        self.asked = True
        if self._waiting:
            self._waiting = False
            raise KeyboardInterrupt
