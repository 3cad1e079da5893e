"""Checks of one option's value. Each returns it in its plain form, or raises a `ValueError` with advice."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf, isfinite, ulp
from typing import Any


def mapping(value: Any) -> dict[Any, Any]:
    if not hasattr(value, "items") or hasattr(value, "is_indexed"):
        raise ValueError(f"give a dict by tag, such as {{'T': ...}}, not a {type(value).__name__}.")
    return dict(value.items())


# Domains are no closures, because `clone()` drops one that does not pickle.
def number(wanted: str, least: float = -inf, most: float = inf) -> Callable[[Any], float]:
    """A domain for finite numbers in a range."""
    return partial(_number, wanted, least, most)


def _number(wanted: str, least: float, most: float, value: Any) -> float:
    with suppress(TypeError):
        if not isinstance(value, str | bool) and isfinite(value) and least <= value <= most:
            return float(value)
    raise ValueError(f"give {wanted}, not {value!r}.")


positive = number("a positive number", ulp(0))


def whole(least: int, most: float = inf) -> Callable[[Any], int]:
    """A domain for whole numbers in a range."""
    return partial(_whole, least, most)


def _whole(least: int, most: float, value: Any) -> int:
    wanted = f"a whole number from {least}" + (f" to {most:,}" if isfinite(most) else " up")
    if _number(wanted, least, most, value) % 1:
        raise ValueError(f"give {wanted}, not {value!r}.")
    return int(value)


def flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"give True or False, not {value!r}.")
    return bool(value)


def tag_list(value: Any) -> list[str]:
    tags = [value] if isinstance(value, str) else value
    if not isinstance(tags, list | tuple | set) or not all(isinstance(tag, str) for tag in tags):
        raise ValueError(f"give a list of tags, such as ['T'], not {value!r}.")
    return sorted(tags) if isinstance(tags, set) else list(dict.fromkeys(tags))


def one_of(*choices: str) -> Callable[[Any], str]:
    return partial(_one_of, choices)


def _one_of(choices: tuple[str, ...], value: Any) -> str:
    if value not in choices:
        raise ValueError(f"give one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
