"""The units that a log states, and keeping them with it through pandas."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from idaes_estim.logs.columns import split_unit, time_unit_in
from idaes_estim.logs.units import differ


def stated_units(log: pd.DataFrame) -> dict[str, str]:
    """By column and for ``time``: the unit in ``attrs``, or else the one in the name."""
    named = {str(name): split_unit(str(name))[1] for name in log.columns}
    named["time"] = time_unit_in(str(log.index.name))
    recorded = log.attrs.get("units", {})
    return {name: unit for name, own in named.items() if (unit := recorded.get(name, own))}


def orphaned_units(log: pd.DataFrame) -> dict[str, str]:
    """Those recorded for columns that the log no longer has."""
    recorded = log.attrs.get("units", {})
    return {name: unit for name, unit in recorded.items() if name != "time" and name not in log.columns}


def with_attrs(log: pd.DataFrame, attrs: dict[str, Any]) -> pd.DataFrame:
    """A log that states units becomes a `Log`, and notes which of its columns came with none."""
    if units := attrs.get("units"):
        log = Log(log, copy=False)
        attrs = {"unitless": [name for name in log.columns if name not in units]} | attrs
    log.attrs = attrs
    return log


class Log(pd.DataFrame):
    """A DataFrame whose ``attrs["units"]`` follow `rename`, `join`, `merge` and `concat`.

    pandas itself drops ``attrs`` when it combines tables, and a log in minutes would then pass for seconds.
    """

    attrs: dict[str, Any]

    @property
    def _constructor(self) -> type["Log"]:
        return Log

    def __finalize__(self, other: Any, method: str | None = None, **options: Any) -> "Log":
        super().__finalize__(other, method, **options)
        if method in ("concat", "merge"):
            self._take_units(getattr(other, "input_objs", None) or getattr(other, "objs", ()))
        return self

    def _take_units(self, parts: Iterable[Any]) -> None:
        units: dict[str, str] = {}
        for part in parts:
            held = part.columns if isinstance(part, pd.DataFrame) else [part.name]
            for name, unit in part.attrs.get("units", {}).items():
                if (name == "time" or name in held) and differ(units.setdefault(name, unit), unit):
                    # No tag accepts this, so the clash is refused when the column is used.
                    units[name] = f"{units[name]} in one part and {unit} in another"
        if units:
            self.attrs = self.attrs | {"units": units}

    def join(self, other: Any, *arguments: Any, **options: Any) -> "Log":
        joined = super().join(other, *arguments, **options)
        joined._take_units([self, *(other if isinstance(other, list | tuple) else [other])])
        return joined

    def combine_first(self, other: pd.DataFrame) -> "Log":
        combined = Log(super().combine_first(other))
        combined._take_units([self, other])
        return combined

    def rename(self, *arguments: Any, **options: Any) -> "Log | None":
        before = list(self.columns)
        renamed = super().rename(*arguments, **options)
        log = self if renamed is None else renamed
        log.attrs = log.attrs | {"units": _renamed(log.attrs.get("units", {}), before, list(log.columns))}
        unitless = set(log.attrs.get("unitless", ()))
        log.attrs["unitless"] = [new for old, new in zip(before, log.columns, strict=True) if old in unitless]
        return renamed


def _renamed(units: Mapping[str, str], before: list[str], after: list[str]) -> dict[str, str]:
    """A new name that states a unit has the last word."""
    kept = {name: unit for name, unit in units.items() if name not in before}
    for old, new in zip(before, after, strict=True):
        if old in units:
            kept[new] = (old != new and split_unit(str(new))[1]) or units[old]
    return kept
