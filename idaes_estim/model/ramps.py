"""Inputs that move in a straight line to the value that they are given.

Two entries of x carry such an input: its present value, and its slope in a sample. The equations use those,
and not the input's entry of u, which says where the ramp is to end. It is then the slope that steps at the
start of an interval, and the chart's `jump` carries the states through that step like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from idaes_estim.arrays import Vector

# In samples. Over a span far shorter than this, such as the idle ones of a growing window, nothing turns.
_INSTANT = 1e-7
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Ramp:
    """A place in u, and the places in x of the value and the slope, with their scales."""

    input: int
    value: int
    slope: int
    value_scale: float
    slope_scale: float
    rough: bool = False  # Whether the equations need its third derivative, and so dislike sharp corners.


def jump_ends(
    ramps: Sequence[Ramp], x: Any, before: Any, after: Any, span: Any
) -> tuple[list[Any], list[Any]]:
    """The inputs of a chart's `jump` at the start of `span` samples. It takes numbers or Pyomo terms."""
    before, after = list(before), list(after)
    for ramp in ramps:
        coasting = ramp.value_scale * x[ramp.value] + span * ramp.slope_scale * x[ramp.slope]
        before[ramp.input] = 0.0
        after[ramp.input] = (after[ramp.input] - coasting) * span / (span**2 + _INSTANT**2)
    return before, after


def jump_vectors(
    ramps: Sequence[Ramp], x: Vector, before: Vector, after: Vector, span: float
) -> tuple[Vector, Vector]:
    """As `jump_ends`. The two are equal where nothing but rounding would jump."""
    if not ramps:
        return before, after
    before, after = map(np.array, jump_ends(ramps, x, before, after, span))
    for ramp in ramps:
        after[ramp.input] *= abs(after[ramp.input]) > _ROUNDING * ramp.value_scale
    return before, after
