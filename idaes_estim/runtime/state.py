"""What a runner carries from one row to the next, and what it reports of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.estimators.base import AnyBelief, Estimator
from idaes_estim.logs.schema import Late
from idaes_estim.model.blockwise import AnyMatrix
from idaes_estim.model.dead_time import InputHistory
from idaes_estim.model.readout import Readout
from idaes_estim.records import stored_as
from idaes_estim.runtime.idle import Rest
from idaes_estim.runtime.inflation import Inflation
from idaes_estim.runtime.innovation_tests import Statistics
from idaes_estim.runtime.inputs import Absence
from idaes_estim.runtime.screening import SensorState

OK = "ok"


@stored_as("rival")
class Rival(NamedTuple):
    """A second explanation of the data, filtered beside the estimate until the data tell the two apart.

    It differs in one of five ways. Its belief is None if the model has no such state, or if it is refuted.
    """

    belief: AnyBelief
    believes: tuple[int, ...] = ()  # Sensors whose doubted readings it takes for true.
    ignores: tuple[int, ...] = ()  # Sensors that it takes for stuck.
    inputs: tuple[tuple[int, float], ...] = ()  # Other values for inputs that are not known.
    releases: tuple[int, ...] = ()  # Bounds that it lets go.
    score: float = 0.0  # Positive if it has predicted the readings better than the estimate has.
    age: int = 0
    suspects_all: bool = False  # Whether it inflates every state, and not those that the sensors point to.
    is_over: bool = False  # Whether the doubted readings have ended, and only what they led to is in doubt.


class Doubts(NamedTuple):
    """What changes only when something unusual happens. No part of it is changed in place."""

    rivals: tuple[Rival, ...] = ()
    inflations: Mapping[int, Inflation] = {}  # By sensor.
    released: tuple[int, ...] = ()  # Bounds that have given way.
    absences: Mapping[int, Absence] = {}  # By input.
    next_bound_check: int = 0  # Both are rows.
    last_past_bound: int = 0
    rest: Rest | None = None

    @property
    def are_calm(self) -> bool:
        return not (self.rivals or self.inflations)

    @property
    def are_settled(self) -> bool:
        """Whether the estimator's own step is all that a row needs."""
        return (
            self.are_calm and not self.released and not any(absence.run for absence in self.absences.values())
        )


class State(NamedTuple):
    belief: AnyBelief
    time: float
    applied: list[float]  # The last input that was believed.
    sensors: list[SensorState]
    statistics: list[Statistics]
    trapped: bool = False
    rows: int = 0
    doubts: Doubts = Doubts()
    in_transit: "InTransit | None" = None


class InTransit(NamedTuple):
    """What a runner carries besides on a plant with dead time."""

    settled: State  # At the latest time of which every sensor has told.
    given: InputHistory
    otherwise: InputHistory  # The same, with another value wherever an input is not known.
    pending: tuple[tuple[float, list[float]], ...]  # The times since then, with the readings so far.


@dataclass(slots=True)
class Cover:
    """What a row's error bars must cover beyond the estimator's own belief, and what was added to that."""

    rivals: list[AnyBelief] = field(default_factory=list)
    from_sensor_noise: Matrix | None = None  # The loading of an error in the state.
    inputs: dict[int, float] = field(default_factory=dict)  # Standard deviations of unknown inputs.
    hedged: AnyBelief = None  # The belief to plan from, if a doubted reading should count a little in that.
    added_noise: AnyMatrix | None = None  # The loading of the process noise that inflation added.
    released: tuple[int, ...] = ()
    added_variance: Vector | None = None  # What all this adds to the tags' variances.

    def moments(self, estimator: Estimator, belief: AnyBelief, quantities: Readout) -> tuple[Vector, Vector]:
        mean, std = estimator.moments(belief, quantities)
        others = [estimator.moments(rival, quantities) for rival in self.rivals]
        return mean, self.widen(estimator, belief, quantities, mean, std, others)

    def widen(
        self,
        estimator: Estimator,
        belief: AnyBelief,
        quantities: Readout,
        mean: Vector,
        std: Vector,
        others: list[tuple[Vector, Vector]],
    ) -> Vector:
        """Error bars about `mean` that reach the `others`, which are the rivals' means and stds."""
        if self.from_sensor_noise is not None:
            jacobian = quantities.linearize(estimator.point(belief))[2]
            std = np.hypot(std, np.linalg.norm(jacobian @ self.from_sensor_noise, axis=1))
        for other_mean, other_std in others:
            std = np.fmax(std, np.hypot(other_mean - mean, other_std))
        return std


@dataclass(slots=True)
class Record:
    """The outcome of one sample. After a failure it holds the last good estimate."""

    belief: AnyBelief
    mean: Vector
    std: Vector
    ok: bool
    status: str
    innovation: Vector | float = math.nan  # Each sample used, less what was expected, and that one's std.
    innovation_std: Vector | float = math.nan
    expected: Vector | None = None  # What the sensors were expected to read; None if no step was made.
    cover: Cover | None = None
    late: Sequence[Late] = ()  # The late samples that this step applied, for offset-free control.
    input_history: InputHistory | None = None  # With dead time, the inputs that a controller predicts with.

    def for_track(self) -> "Record":
        """Copies of what a `Track` needs. Its own arrays may be views that keep the whole belief alive."""
        innovation, innovation_std = np.array(self.innovation), np.array(self.innovation_std)
        return Record(
            None, self.mean.copy(), self.std.copy(), self.ok, self.status, innovation, innovation_std
        )


@dataclass(frozen=True)
class Track:
    """The outcomes along a log, a row for each sample."""

    mean: Matrix
    std: Matrix
    ok: Mask
    status: list[str]
    innovation: Matrix
    innovation_std: Matrix
    # By row and input, where one was not known: the value that was held, and its standard deviation.
    unknown_inputs: dict[tuple[int, int], tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, records: Sequence[Record], n_sensors: int) -> "Track":
        return cls(
            np.array([record.mean for record in records]),
            np.array([record.std for record in records]),
            np.array([record.ok for record in records]),
            [record.status for record in records],
            np.array([np.full(n_sensors, record.innovation) for record in records]),
            np.array([np.full(n_sensors, record.innovation_std) for record in records]),
        )
