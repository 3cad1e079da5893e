"""One row of values, given as a dict by tag."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from idaes_estim.arrays import Vector
from idaes_estim.errors import LogError, TagError, suggestion


def to_vector(what: str, given: Mapping[str, Any], places: Mapping[str, int], default: Vector) -> Vector:
    """Values by tag, in the order of `places`. An absent tag, None or NaN leaves the default."""
    vector = default.copy()
    try:
        items = given.items()
    except AttributeError:
        raise LogError(f"{what}: give a dict by tag, not a {type(given).__name__}.") from None
    for tag, value in items:
        try:
            place = places[tag]
            if value is not None and value is not pd.NA and value == value:
                vector[place] = value
        except KeyError:
            raise TagError(f"{what}: {tag!r} is not one of its tags. {suggestion(tag, places)}") from None
        except (TypeError, ValueError):
            raise LogError(f"{what}: {tag} is {value!r}, which is not a number.") from None
    return vector
