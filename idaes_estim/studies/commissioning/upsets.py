"""`Upset`, and the `scenarios` option that is made of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.domains import number, whole
from idaes_estim.errors import suggestion

PROCESS_UPSETS = ("step", "jump", "wrong constant")
SENSOR_FAULTS = ("spike", "stuck sensor", "dead sensor", "missing sensor", "late sensor")
KINDS = (*PROCESS_UPSETS, *SENSOR_FAULTS, "stuck valve", "restart")
SIZED = (*PROCESS_UPSETS, "spike", "dead sensor", "late sensor")
NORMAL = "normal"


@dataclass(frozen=True, eq=False)
class Upset:
    """Something that happens to the simulated plant in `commission`. What is left out is chosen for you.

    Args:
        kind: "step" or "wrong constant" (`size` is added to an input or a fixed value, unknown to the loop),
            "jump" (the true value of a tag moves by `size` at once), "spike" (`size` is added to a reading),
            "stuck sensor", "dead sensor" (it reads `size`, by default 0), "missing sensor",
            "late sensor" (by `size` samples, by default 5), "stuck valve", or "restart".
        tag: What it happens to. A fixed value that has no tag is given as a component or by its name.
        size: In the unit of the tag, or of the component.
        start: Its first row. By default 0 for a wrong constant, and otherwise three tenths into the run.
        duration: In samples. By default 1 for a spike, a fifth of the run for other faults of sensors and
            valves, and the rest of the run for a step or a wrong constant.

    Example::

        ie.Upset("step", "T_feed", size=10, start=40, duration=20)
    """

    kind: str
    tag: Any = None
    size: float | None = None
    start: int | None = None
    duration: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise OptionError(f"there is no upset of the kind {self.kind!r}. {suggestion(self.kind, KINDS)}")
        size = whole(1) if self.kind == "late sensor" else number("a finite number")
        for name, domain in (("size", size), ("start", whole(0)), ("duration", whole(1))):
            try:
                if getattr(self, name) is not None:
                    object.__setattr__(self, name, domain(getattr(self, name)))
            except ValueError as error:
                raise OptionError(f"{self.kind}: {name}: {error}") from None
        meaningless = {
            "tag": self.kind == "restart",
            "size": self.kind not in SIZED,
            "duration": self.kind in ("jump", "restart"),
        }
        for name, refused in meaningless.items():
            if refused and getattr(self, name) is not None:
                raise OptionError(f"a {self.kind} has no {name}. Leave it out.")
        if self.size is not None and self.tag is None and self.kind not in ("dead sensor", "late sensor"):
            raise OptionError(f"{self.kind}: a size is in the unit of its tag, so give the tag too.")


@dataclass(frozen=True)
class Event:
    """An upset with nothing left open. It acts on the `rows`."""

    kind: str
    tag: str
    size: float
    rows: range

    def __str__(self) -> str:
        if self.kind == "late sensor" or (self.kind == "dead sensor" and self.size):
            return f"{self.kind} {self.tag} {self.size:g}"
        if self.kind in SIZED and self.kind != "dead sensor":
            return f"{self.kind} {self.tag} {self.size:+g}"
        return f"{self.kind} {self.tag}".rstrip()


@dataclass(frozen=True)
class Scenario:
    """One run. Its first event is the one that it is about, and gives it its `kind` and `start`."""

    name: str
    events: tuple[Event, ...] = ()
    is_loaded: bool = False  # Whether the other events are only there to make the first one matter.

    @property
    def kind(self) -> str:
        return self.events[0].kind if self.events else NORMAL

    @property
    def start(self) -> int:
        return self.events[0].rows.start if self.events else 0

    def acting(self, row: int, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds and row in event.rows]


@dataclass(frozen=True)
class Request:
    """An entry of `scenarios`: upsets that happen in one run."""

    upsets: tuple[Upset, ...]
    name: str | None = None
    is_kind: bool = False  # Only a kind was named, so the whole design is ours.
    optional: bool = False  # It comes from "all", and is left out where it does not apply.


def parse_scenarios(given: Any) -> list[Request]:
    """A list of entries, or a dict of them by name. An entry is "all", a kind, an `Upset`, or several."""
    given = "all" if given is None else given
    entries: list[tuple[str | None, Any]]
    if isinstance(given, Mapping):
        entries = [(str(name), entry) for name, entry in given.items()]
    else:
        entries = [(None, entry) for entry in (given if isinstance(given, list | tuple) else [given])]
    requests = []
    for name, entry in entries:
        if isinstance(entry, str):
            kinds = KINDS if entry == "all" else () if entry == NORMAL else (entry,)
            requests += [Request((_upset(kind),), name, True, entry == "all") for kind in kinds]
        else:
            together = entry if isinstance(entry, list | tuple) and entry else [entry]
            requests.append(Request(tuple(map(_upset, together)), name))
    return requests


def _upset(entry: Any) -> Upset:
    if isinstance(entry, str):
        return Upset(entry.replace("-", " ").replace("_", " "))
    if not isinstance(entry, Upset):
        raise OptionError(f"scenarios: give a kind, such as 'spike', or an ie.Upset, not {entry!r}.")
    return entry
