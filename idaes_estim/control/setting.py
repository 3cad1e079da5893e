"""All that a controller is told when it is built."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.request import Goals
from idaes_estim.control.scenarios import Uncertainty
from idaes_estim.horizon.interval import Discretisation
from idaes_estim.horizon.problem import SolverChoice
from idaes_estim.model.timed_bounds import FlowsheetLimits

# Stands for the open end of a zone or a bound.
OPEN = 1e30


@dataclass(frozen=True)
class Schedule:
    """Values that each hold from their time on. The first also holds before its time.

    A `zone` holds at all times.
    """

    times: Vector
    values: Vector
    zone: tuple[float, float] | None = None

    @classmethod
    def constant(cls, value: float) -> "Schedule":
        return cls(np.zeros(1), np.array([value], dtype=float))

    def at(self, times: Vector) -> Vector:
        nudged = times + 1e-9 * (np.abs(times) + 1)
        return self.values[np.maximum(np.searchsorted(self.times, nudged, side="right") - 1, 0)]

    def ends(self, times: Vector) -> Matrix | Vector | float:
        """The lower and the upper end at those times, in a shape that broadcasts to (2, times)."""
        if self.zone is not None:
            return np.array(self.zone)[:, None]
        return self.values[0] if len(self.values) == 1 else self.at(times)

    def nearest(self, times: Vector, values: Vector) -> Vector:
        """The set point, or the point of the zone that is nearest to each of `values`."""
        return self.at(times) if self.zone is None else np.clip(values, *self.zone)


# By option and then by name, all that may change between steps. "manipulated" is one for an input that is
# moved and zero for another, and the only schedule of "end_time" has that time as its own.
Schedules = dict[str, dict[str, Schedule]]
OPTIONS = (
    "setpoints",
    "disturbances",
    "lower",
    "upper",
    "weights",
    "move_weights",
    "manipulated",
    "end_time",
)


def constants(schedules: Mapping[str, Schedule], names: list[str], default: float) -> Vector:
    return np.array([schedules[name].values[0] if name in schedules else default for name in names])


@dataclass(frozen=True)
class ControlSetting:
    """It pickles, like the model. With `settle` None, a plant that is not a batch settles."""

    goals: Goals
    limits: FlowsheetLimits
    horizon: int
    moves: int
    schedules: Schedules
    back_off: float = 0.0
    memory: float = 0.0
    settle: bool | None = None
    discretisation: Discretisation = field(default_factory=Discretisation)
    solver: SolverChoice = field(default_factory=SolverChoice)
    fallback: dict[str, float] = field(default_factory=dict)
    priorities: dict[str, float] = field(default_factory=dict)
    uncertainty: Uncertainty = field(default_factory=Uncertainty)
    longest_span: float = (
        1.0  # In samples. A long batch has longer intervals, so that the plan reaches its end.
    )
