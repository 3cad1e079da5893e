"""A compiled model standing in for the real plant, with its disturbances and its sensors' noise."""

import math
from functools import cached_property

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout
from idaes_estim.uncertainty.flowsheet_bounds import gather_limits
from idaes_estim.uncertainty.priors_and_noise import ProcessNoise
from idaes_estim.uncertainty.projection import LinearBounds, project
from idaes_estim.uncertainty.setting import JointDistribution, Limits, Uncertain

_DRAWN_AT_ONCE = 256


class Draws:
    """Rows of noise from a stream of their own, so that one kind of noise does not change another."""

    def __init__(self, joint: JointDistribution, seed: np.random.SeedSequence) -> None:
        self._distribution, self._random = joint, np.random.default_rng(seed)
        self._waiting: list[Vector] = []

    def __call__(self) -> Vector:
        if not self._waiting:
            self._waiting = list(self._distribution.sample(self._random, _DRAWN_AT_ONCE))
        return self._waiting.pop()


class Process:
    """Process noise never carries the plant past the flowsheet's bounds: it is cut short there."""

    def __init__(
        self,
        model: CompiledModel,
        start: Point,
        time: float,
        process_noise: Uncertain,
        sensor_noise: JointDistribution,
        seed: int | None,
    ) -> None:
        self.model, self.point = model, model.at_time(start, time)
        seeds = np.random.SeedSequence(seed).spawn(2)
        self._noise = ProcessNoise(model, process_noise) if process_noise.distribution.size else None
        self._disturbances, self._errors = (
            Draws(process_noise.distribution, seeds[0]),
            Draws(sensor_noise, seeds[1]),
        )
        self._noise_mean = process_noise.distribution.mean

    def read(self) -> tuple[Vector, Vector]:
        """The true value of each output tag, and what the sensors read."""
        self.point, truth = self.model.tags.readout.values(self.point)
        return truth, truth[: len(self.model.tags.measured)] + self._errors()

    def advance(self, u: Vector, dt: float) -> None:
        point = self.model.step(self.point, u, dt)
        if self._noise is not None:
            samples, (loading, drift, cov) = dt / self.model.sample_time, self._noise.at(point)
            push = samples * drift + math.sqrt(samples) * loading.dot(self._disturbances() - self._noise_mean)
            point = self._disturbed(point, push, cov)
        self.point = point

    def jump(self, quantity: Readout, size: float) -> None:
        """Move one quantity at once, as process noise on it would."""
        noise = ProcessNoise(
            self.model, Uncertain(quantity, JointDistribution.independent([size], [abs(size) or 1.0]))
        )
        _, push, cov = noise.at(self.point)
        self.point = self._disturbed(self.point, push, cov)

    @cached_property
    def _limits(self) -> Limits:
        return gather_limits(self.model)

    def _disturbed(self, point: Point, push: Vector, cov: np.ndarray) -> Point:
        limits = self._limits
        if len(limits.lower):
            point, values, jacobian = limits.quantities.linearize(point)
            # Where the equations themselves have passed a bound, noise only may not carry them further.
            bounds = LinearBounds(
                values, jacobian, np.fmin(limits.lower, values), np.fmax(limits.upper, values)
            )
            push = project(push, cov, bounds.shifted(push))
        try:
            return self.model.tags.readout.values(point.moved_to(point.x + push))[0]
        except EvaluationError as error:
            raise EvaluationError(f"after process noise, {error}") from None
