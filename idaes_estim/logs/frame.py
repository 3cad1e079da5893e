"""The units that a log states, and keeping them with it through pandas."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from idaes_estim.logs.columns import split_unit, time_unit_in
from idaes_estim.logs.units import RATIO, differ, is_unit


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
    """A DataFrame whose ``attrs["units"]`` follow `rename`, `join`, `merge`, `concat` and `rolling`.

    pandas itself drops ``attrs`` when it combines tables, and a log in minutes would then pass for seconds.
    """

    attrs: dict[str, Any]

    @property
    def _constructor(self) -> Callable[..., "Log"]:
        """Some methods of pandas build their result here, and never call `__finalize__`."""
        return lambda *arguments, **options: _with_units_of(self, Log(*arguments, **options))

    def rolling(self, *arguments: Any, **options: Any) -> "_Window":
        return _Window(self, super().rolling(*arguments, **options))

    def ewm(self, *arguments: Any, **options: Any) -> "_Window":
        return _Window(self, super().ewm(*arguments, **options))

    def __finalize__(self, other: Any, method: str | None = None, **options: Any) -> "Log":
        super().__finalize__(other, method, **options)
        if method in ("concat", "merge"):
            # pandas 3 has one name for the parts, and pandas 2 has one for each method.
            parts = getattr(other, "input_objs", None) or getattr(other, "objs", None)
            self._take_units(parts or (other.left, other.right))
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

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        """As pandas' own, with each unit in the header."""
        return super().to_csv(*arguments, **self._labelled(options))

    def to_excel(self, *arguments: Any, **options: Any) -> None:
        """As pandas' own, with each unit in the header."""
        super().to_excel(*arguments, **self._labelled(options))

    def _labelled(self, options: dict[str, Any]) -> dict[str, Any]:
        units, columns = self.attrs.get("units", {}), options.get("columns")
        if options.get("header", True) is not True or self.columns.nlevels > 1:
            return options
        header = [
            _with_unit(name, units.get(name)) for name in (self.columns if columns is None else columns)
        ]
        if self.index.name == "time":
            options = {"index_label": _with_unit("time", units.get("time"))} | options
        return options | {"header": header}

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


class _Window:
    """One of pandas' windows on a log. Their results pass through no hook of the log's."""

    def __init__(self, log: Log, window: Any) -> None:
        self._log, self._window = log, window

    def __getattr__(self, name: str) -> Any:
        if not callable(found := getattr(self._window, name)):
            return found
        return lambda *arguments, **options: _with_units_of(self._log, found(*arguments, **options))

    def __getitem__(self, columns: Any) -> "_Window":
        return _Window(self._log, self._window[columns])

    def __iter__(self) -> Iterator[Log]:
        return iter(self._window)


def _with_units_of(log: Log, result: Any) -> Any:
    if isinstance(result, Log):
        result.attrs = {key: log.attrs[key].copy() for key in ("units", "unitless") if key in log.attrs}
    return result


def _with_unit(name: Any, unit: str | None) -> Any:
    stem, own = split_unit(str(name))
    if not unit or unit == own:
        return name
    return f"{stem if own and is_unit(own) else name} [{'-' if unit == RATIO else unit}]"


def _renamed(units: Mapping[str, str], before: list[str], after: list[str]) -> dict[str, str]:
    """A new name that states a unit has the last word."""
    kept = {name: unit for name, unit in units.items() if name not in before}
    for old, new in zip(before, after, strict=True):
        if old in units:
            kept[new] = (old != new and split_unit(str(new))[1]) or units[old]
    return kept
