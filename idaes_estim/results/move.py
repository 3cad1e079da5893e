"""A controller's move at one sample, and its record over a closed loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Move:
    """`u` has every input, to hold from `time` until the next sample.

    If `ok` is false the solve failed, `status` says why, and `u` comes from the safest plan that
    could be had, or else from `fallback`. The notes that start with "estimate:" are the estimator's doubts.
    """

    time: Any
    u: dict[str, float]
    ok: bool
    status: str
    _predict: Callable[[], pd.DataFrame] = field(repr=False)

    @cached_property
    def prediction(self) -> pd.DataFrame:
        """The last good plan as a log of every tag, from its start to the end of its horizon."""
        return self._predict()


@dataclass(frozen=True)
class Control:
    """What the controller aimed at in a closed loop, and how each of its steps went."""

    setpoints: pd.DataFrame
    bounds: Mapping[str, tuple[float, float]]
    status: pd.Series
    ok: pd.Series
    zones: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # Set points that are pairs.

    def distances(self, values: pd.DataFrame) -> pd.DataFrame:
        """How far each column is from its set point, or from the nearer end of its zone, at each row."""
        nearest = self.setpoints[list(values)].copy()
        for name in self.zones.keys() & set(values):
            nearest[name] = values[name].clip(*self.zones[name])
        return (values - nearest).abs()
