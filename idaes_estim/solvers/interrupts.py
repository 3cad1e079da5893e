"""Ctrl-C during a call into CasADi, which would otherwise turn it into a failed solve."""

import _signal as signal  # `signal` adds 20 microseconds to every step.
from collections.abc import Callable
from threading import current_thread, main_thread
from types import FrameType
from typing import Any


class Interruptible:
    """A context that raises, on leaving, whatever the handler of SIGINT raised within it."""

    _handler: Callable[[int, FrameType | None], Any] | None = None
    _raised: BaseException | None = None

    def __enter__(self) -> None:
        if current_thread() is main_thread() and callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            signal.signal(signal.SIGINT, self._handle)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        if self._raised is not None:
            raise self._raised from None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        assert self._handler is not None
        try:
            self._handler(number, frame)
        except BaseException as error:
            self._raised = error
            raise
