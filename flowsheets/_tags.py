"""Choosing among the tags that a ready-made flowsheet offers."""

from collections.abc import Iterable, Mapping
from typing import Any

import idaes_estim as ie


def choose(option: str, names: Iterable[str], offered: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `offered` that the user's `option` names, in the user's order."""
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in offered:
            raise ie.TagError(f"`{option}` cannot hold {name!r}. Choose from {', '.join(offered)}.")
    return {name: offered[name] for name in names}


def divide(outputs: Mapping[str, Any], measured: Iterable[str]) -> dict[str, Any]:
    """The options `measured` and `inferred` of a plant that reports all of `outputs`."""
    sensors = choose("measured", measured, outputs)
    return {"measured": sensors, "inferred": {tag: outputs[tag] for tag in outputs if tag not in sensors}}
