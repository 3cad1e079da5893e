"""Stable names for the classes that a checkpoint holds, so that classes can move and their fields change."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

Kind = TypeVar("Kind", bound=type)


class Registered(NamedTuple):
    kind: Any
    name: str
    fields: list[str]
    renamed: Mapping[str, str]


BY_NAME: dict[str, Registered] = {}
BY_CLASS: dict[type, Registered] = {}


def stored_as(name: str, renamed: Mapping[str, str] | None = None) -> Callable[[Kind], Kind]:
    """Let a dataclass or named tuple be part of a saved belief, under a `name` that must never change.

    Fields are stored by name. One that is added later needs a default, and `renamed` maps the earlier name
    of a field to its present one. By default none is renamed.

    Example::

        @ie.stored_as("my belief")
        class Belief(NamedTuple):
            point: ie.Point
            cov: np.ndarray
    """

    def register(kind: Kind) -> Kind:
        if is_dataclass(kind):
            names = [item.name for item in fields(kind)]
        elif hasattr(kind, "_fields"):
            names = list(kind._fields)
        else:
            raise TypeError(f"{kind.__name__} must be a dataclass or a named tuple to be stored.")
        BY_NAME[name] = BY_CLASS[kind] = Registered(kind, name, names, renamed or {})
        return kind

    return register
