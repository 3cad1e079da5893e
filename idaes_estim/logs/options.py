"""The options that files and streams share."""

import codecs
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from zoneinfo import ZoneInfo

from idaes_estim.errors import LogError


def option(name: str, value: object) -> str:
    """Spell an option for a message, both for Python and for the command line."""
    word = f'"{value}"' if " " in str(value) else value
    return f"{name}={value!r} (--{name.replace('_', '-')} {word})"


@dataclass
class Options:
    """What the user has said about a log. `read_log` documents each field."""

    columns: Mapping[str, str | None] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    header: Sequence[str] = ()
    time: str | None = None
    dayfirst: bool | None = None
    decimal: str | None = None
    timezone: str | None = None
    sheet: str | int | None = None
    encoding: str | None = None
    time_format: str | None = None
    interval: float | None = None
    missing: Sequence[str] = ()
    good_quality: Sequence[str | int] = ()
    repeated: str | None = None

    def __post_init__(self) -> None:
        self.columns = self.columns or {}
        if not isinstance(self.columns, Mapping):
            raise LogError("columns must map the file's column names to tags, as in {'TI-101': 'T1'}.")
        if not isinstance(self.units or {}, Mapping):
            raise LogError("units must map columns or tags to units, as in {'FI-101': 'm3/h'}.")
        self.units = {
            str(name): "" if unit is None else str(unit) for name, unit in (self.units or {}).items()
        }
        names = self.header.split(",") if isinstance(self.header, str) else self.header
        self.header = [] if names is None else [str(name) for name in names]
        self.missing = _words(self.missing)
        self.good_quality = _words(self.good_quality)
        if self.dayfirst not in (None, True, False):
            raise LogError(f"dayfirst must be True or False, not {self.dayfirst!r}.")
        if self.decimal not in (None, ".", ","):
            raise LogError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.repeated not in (None, "last", "mean"):
            raise LogError(f"repeated must be 'last' or 'mean', not {self.repeated!r}.")
        if self.interval is not None:
            if not (isinstance(self.interval, int | float) and 0 < self.interval < math.inf):
                raise LogError(f"interval must be a positive number, not {self.interval!r}.")
            if self.time is not None:
                raise LogError("Give time or interval, not both: interval is for logs without a time column.")
        if self.time is None:
            self.time = next((name for name, tag in self.columns.items() if tag == "time"), None)
        self.columns = {str(name): tag for name, tag in self.columns.items() if tag != "time"}
        if self.timezone is not None:
            self.timezone = str(self.timezone)
            try:
                ZoneInfo(self.timezone)
            except (KeyError, ValueError, OSError):
                raise LogError(
                    f"{self.timezone!r} is not a time zone. Use a name such as 'Europe/Berlin' or 'UTC'."
                ) from None
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise LogError(f"{self.encoding!r} is not an encoding. Try 'cp1252' or 'utf-16'.") from None


def _words(given: object) -> tuple[str, ...]:
    many = given if isinstance(given, list | tuple | set | frozenset) else [] if given is None else [given]
    return tuple(str(word).strip().casefold() for word in many)
