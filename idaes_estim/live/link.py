"""What the service needs of a connection to the plant. Values are in the tags' units."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from math import nan
from typing import NamedTuple, Protocol

from idaes_estim.errors import EstimationError


class LinkError(EstimationError):
    """The server cannot be reached, refuses the client, or has stopped answering."""


class Reading(NamedTuple):
    """With a `fault` the value is NaN. `stamp` is its source time, in seconds since 1970."""

    value: float = nan
    stamp: float | None = None
    fault: str = ""


class Quality(Enum):
    """The OPC UA status with which an estimate is written."""

    GOOD = "Good"
    DOUBTED = "Uncertain"
    OUTDATED = "UncertainLastUsableValue"


@dataclass(frozen=True)
class Snapshot:
    """One read of the plant. `now` is on the server's clock, and `setpoints` are the moves' nodes.

    `is_first` marks the first of a connection.
    """

    now: float
    readings: Mapping[str, Reading]
    enable: Reading
    setpoints: Mapping[str, Reading]
    is_first: bool = False


class LimitedMove(NamedTuple):
    """A value, and the range that it must stay in when it is rounded to its node's type."""

    value: float
    lower: float
    upper: float


class Link(Protocol):
    """Only `read` reconnects, so nothing is written on the strength of an earlier connection's readings.

    Each method raises `LinkError` if there is no connection. Writes return the reason for each refusal.
    """

    def read(self) -> Snapshot: ...

    def read_enable(self) -> Reading: ...

    def write_moves(self, moves: Mapping[str, LimitedMove]) -> dict[str, str]: ...

    def publish(self, estimates: Mapping[str, float], quality: Quality, beat: bool) -> dict[str, str]:
        """Write the estimates and, with `beat`, raise the heartbeat."""


HEARTBEAT = "the heartbeat"
