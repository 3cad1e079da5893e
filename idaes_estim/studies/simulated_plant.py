"""A compiled model standing in for the real plant, with its disturbances and its sensors' noise."""

import math
from bisect import bisect_right
from collections import deque
from functools import cached_property
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dead_time import DeadTime, InputHistory, Piece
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


class _Step(NamedTuple):
    """A step that a sensor with dead time has yet to tell of."""

    start: float
    before: Point
    piece: Piece
    push: Vector | None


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
        self.given, self._time = start.u, time  # The inputs as they were last given, before any dead time.
        self._history, self._steps = InputHistory.at_rest(time, start.u), deque[_Step]()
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
        sensed = truth[: len(self.model.tags.measured)]
        if (delays := self.model.dead_time) is not None and self._steps:
            for delay in np.unique(delays.sensors[delays.sensors > 0]).tolist():
                then = self.model.tags.readout.values(self._point_at(self._time - delay, delays))[1]
                sensed = np.where(delays.sensors == delay, then[: len(sensed)], sensed)
        return truth, sensed + self._errors()

    def advance(self, u: Vector, dt: float) -> None:
        start, self._time, self.given = self._time, self._time + dt, u
        if (delays := self.model.dead_time) is None:
            self._step(u, dt)
            return
        self._history = delays.needed_from(self._history, start).extended(self._time, u)
        for piece in delays.pieces(self._history, start, self._time):
            before = self.point
            self._steps.append(_Step(piece.end - piece.dt, before, piece, self._step(piece.u, piece.dt)))
        while len(self._steps) > 1 and self._steps[1].start <= start - delays.sensors.max(initial=0.0):
            self._steps.popleft()

    def _point_at(self, time: float, delays: DeadTime) -> Point:
        """Where the plant was. Before its start it was at rest there."""
        slack = delays.slack(self._time)
        start, before, piece, push = self._steps[
            max(bisect_right(self._steps, time + slack, key=lambda step: step.start) - 1, 0)
        ]
        if time <= start + slack:
            return before
        share, u = (time - start) / piece.dt, piece.u.copy()
        u[delays.ramped] = (before.u + share * (u - before.u))[delays.ramped]
        point = self.model.step(before, u, time - start)
        if self._noise is None or push is None or point.chart is not before.chart:
            return point
        # The noise so far, given what it came to in the whole step: a Brownian bridge.
        loading, _, cov = self._noise.at(point)
        size = math.sqrt(share * (1 - share) * piece.dt / self.model.sample_time)
        return self._disturbed(
            point, share * push + size * loading.dot(self._disturbances() - self._noise_mean), cov
        )

    def _step(self, u: Vector, dt: float) -> Vector | None:
        """Returns what noise added to the state."""
        point, push = self.model.step(self.point, u, dt), None
        if self._noise is not None:
            samples, (loading, drift, cov) = dt / self.model.sample_time, self._noise.at(point)
            push = samples * drift + math.sqrt(samples) * loading.dot(self._disturbances() - self._noise_mean)
            point = self._disturbed(point, push, cov)
        self.point = point
        return push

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
