"""Events: what has changed, told once."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping

from idaes_estim.live.recorder import Event

SHOWN = 30
_MOST_UNRECORDED = 1000


class Journal:
    """`recent` is for the page. `unrecorded` waits for the history, also while that cannot be written."""

    def __init__(
        self, now: Callable[[], float], say: Callable[[str], None], earlier: Iterable[Event]
    ) -> None:
        self._now, self._say = now, say
        self.recent = tuple(earlier)
        self.unrecorded: deque[Event] = deque(maxlen=_MOST_UNRECORDED)
        self._lasting: dict[str, dict[str, str]] = {}

    def tell(self, text: str) -> None:
        event = Event(self._now(), text)
        self.recent = (*self.recent[1 - SHOWN :], event)
        self.unrecorded.append(event)
        self._say(text)

    def track(self, topic: str, conditions: Mapping[str, str]) -> None:
        """Tell when each condition begins and ends. Its key identifies it, so its text may vary meanwhile."""
        before, self._lasting[topic] = self._lasting.get(topic, {}), dict(conditions)
        for key in before:
            if key not in conditions:
                self.tell(f"Cleared: {key}")
        for key, text in conditions.items():
            if key not in before:
                self.tell(text)

    def lasting(self, topic: str) -> list[str]:
        return list(self._lasting.get(topic, {}).values())
