"""One row of readings, and the working state that all explanations of it share."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import AnyBelief, Estimator
from idaes_estim.runtime.bounds import BoundJudge
from idaes_estim.runtime.inflator import Inflator, Suspects
from idaes_estim.runtime.innovation_tests import InnovationTests
from idaes_estim.runtime.prediction import predict
from idaes_estim.runtime.screening import (
    SURPRISE,
    Screen,
)
from idaes_estim.runtime.state import Cover, Rival, State


@dataclass(frozen=True)
class Services:
    """The parts that a row is judged with. None of them holds running state."""

    estimator: Estimator
    screen: Screen
    tests: InnovationTests | None  # None if nothing is inflated.
    inflator: Inflator
    bounds: BoundJudge


@dataclass(slots=True)
class Forecast:
    """One explanation's prediction, and how the row's readings compare with it."""

    belief: AnyBelief
    expected: Vector
    std: Vector
    innovation: Vector
    added_noise: Matrix | None


class Evidence:
    """It starts as a copy of the state before the row. `unknown_inputs` has another value for each."""

    def __init__(
        self,
        services: Services,
        state: State,
        u: Vector,
        y: Vector,
        dt: float,
        unknown_inputs: Mapping[int, float],
    ) -> None:
        self.services, self.before, self.u, self.y, self.dt = services, state, u, y, dt
        self.unknown_inputs, self.noise = unknown_inputs, services.estimator.sensor_std
        self.tags = services.estimator.model.tags
        self.samples = dt / services.estimator.model.sample_time
        self.start, self.sensors, self.statistics = state.belief, state.sensors, state.statistics
        self.released, self.next_bound_check = state.doubts.released, state.doubts.next_bound_check
        self.inflations = {
            i: item._replace(since_reading=item.since_reading + self.samples)
            for i, item in state.doubts.inflations.items()
        }
        self.last_past_bound = state.doubts.last_past_bound
        self.notes: list[str] = []
        self.cover = Cover(inputs={i: abs(value - u[i]) for i, value in unknown_inputs.items()})
        self.at_least: dict[int, float] = {}  # Standard deviations of measured tags.

    @property
    def estimator(self) -> Estimator:
        return self.services.bounds.without(self.released)

    def forecast(self, estimator: Estimator, start: Any, u: Vector, rival: Rival | None = None) -> Forecast:
        belief, noise, inflator = predict(estimator, start, u, self.dt), None, self.services.inflator
        # If a sensor is stuck, it is the cause of the inflation.
        if self.inflations and self.dt and not (rival and rival.ignores):
            # Where the model has no value for a wider belief, the step is still a good one.
            with suppress(EvaluationError):
                suspects = None
                if not (rival and rival.suspects_all):
                    suspects = Suspects(self._witnesses(), inflator.input_effects(start, belief, u, self.dt))
                loading = inflator.process_noise(belief, self.inflations, self.samples, suspects)
                belief, noise = estimator.disturbed(belief, loading), loading
        expected, std = estimator.expected(belief)
        return Forecast(belief, expected, std, self.y - expected, noise)

    def _witnesses(self) -> list[int]:
        """The sensors that are read in this row, are in no doubt, and have nothing against the model."""
        return [
            i
            for i, (state, reading) in enumerate(zip(self.before.sensors, self.y.tolist(), strict=True))
            if reading == reading and reading != state[0] and state[5] is None and i not in self.inflations
        ]

    def with_trip(
        self, estimator: Estimator, forecast: Forecast, innovations: Mapping[int, float]
    ) -> Forecast:
        """With room for an input to have failed by as much as would give these innovations."""
        inflator = self.services.inflator
        effects = inflator.input_effects(self.start, forecast.belief, self.u, self.dt)
        loading = inflator.scaled_to(forecast.belief, effects, innovations)
        return (
            replace(forecast, belief=estimator.disturbed(forecast.belief, loading))
            if loading.any()
            else forecast
        )

    def gate_stds(self, forecast: Forecast) -> list[float]:
        stds = forecast.std.tolist()
        for i, item in self.inflations.items():
            stds[i] = item.gate_std(stds[i], self.noise[i])
        return stds

    def corrected(
        self, estimator: Estimator, forecast: Forecast, used: Vector, jumps: Collection[int]
    ) -> Any:
        """The update, with room made for those of the `jumps` that lie beyond the gate."""
        far = {
            i: float(forecast.innovation[i])
            for i in jumps
            if abs(forecast.innovation[i]) > SURPRISE * forecast.std[i]
        }
        belief = self.services.inflator.opened(estimator, forecast.belief, far) if far else forecast.belief
        return estimator.correct(belief, used)
