"""Designing and simulating the runs on which an observer is trained."""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.lox.records import Records
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout
from idaes_estim.studies.simulated_plant import Process
from idaes_estim.uncertainty.flowsheet_bounds import gather_limits
from idaes_estim.uncertainty.priors_and_noise import Prior
from idaes_estim.uncertainty.setting import JointDistribution, Uncertain

Run = tuple[Matrix, Matrix, Matrix]

_LONGEST_RESPONSE = 4096
_SCALE_IF_UNSETTLED = 20.0
_MOST_RUNS = 40_000
_SECONDS_BETWEEN_REPORTS = 15


class Experiments:
    """`readout` starts with the sensors. A run ends early where the model fails or passes its own bounds.

    Half of the runs start with states up to `furthest` times as far out as the prior would have them.
    """

    def __init__(
        self,
        model: CompiledModel,
        readout: Readout,
        prior: Prior,
        process_noise: Uncertain,
        ranges: Matrix,
        furthest: float,
        random: np.random.Generator,
    ) -> None:
        self._model, self._prior, self._ranges, self._random = model, prior, ranges, random
        self._furthest = furthest
        self._limits = gather_limits(model)
        self._watched, self._size = readout + self._limits.quantities, len(readout)
        start = self._watched.values(prior.point)[1][self._size :]
        slack = 1e-6 * (1 + np.abs(start))
        self._lower = np.fmin(self._limits.lower, start) - slack
        self._upper = np.fmax(self._limits.upper, start) + slack
        sensors = JointDistribution(len(model.tags.measured), [])
        self._process = Process(model, prior.point, 0.0, process_noise, sensors, int(random.integers(2**62)))
        self._visited: list[Point] = []
        self.last_failure, self.cut_short = "", 0.0  # The share of the forced runs.

    def response_time(self) -> float:
        """The samples that the slowest tag takes to make most of its response to a change."""
        times = np.unique(np.geomspace(1, _LONGEST_RESPONSE, 40).astype(int))
        responses = []
        for trial in range(6):
            u = self._ranges[
                self._random.integers(2, size=self._ranges.shape[1]), range(self._ranges.shape[1])
            ]
            u = self._ranges[trial] if trial < 2 else u
            with suppress(EvaluationError):
                # The first sample takes up what follows the inputs at once.
                point, path = self._prior.point if len(u) else self._displaced(self._prior.point), []
                for dt in np.diff(times, prepend=0) * self._model.sample_time:
                    point, values = self._read(self._model.step(point, u, dt, 1e-6))
                    path.append(values)
                away = np.abs(np.array(path) - path[-1])
                reach = away.max(axis=0)
                settles = (reach > 1e-4 * np.abs(path).max(axis=0)) & (away[-4] < 0.2 * reach)
                responses += [times[np.flatnonzero(far)[-1] + 1] for far in (away > 0.37 * reach).T[settles]]
        return max(float(np.quantile(responses, 0.75)), 2.0) if responses else _SCALE_IF_UNSETTLED

    def forced(self, samples: int, time_scale: float, say: Callable[[str], None]) -> Records:
        """Runs under random inputs, from states that they can reach, displaced by the prior's spread."""
        length = int(min(max(9 * time_scale, 60), max(samples // 12, 60)))
        bases = [self._prior.point]
        for _ in range(3):
            bases += self._run(self._prior.point, self._inputs(length, time_scale))[1][:: length // 20]
        bases = [point for point in bases if point.chart is self._prior.point.chart]
        runs: list[Run] = []
        done, told = 0, time.monotonic()
        for attempt in range(_MOST_RUNS):
            base = bases[self._random.integers(len(bases)) if attempt % 3 else 0]
            run, points = self._run(self._displaced(base), self._inputs(length, time_scale))
            if len(points) >= 20:
                runs.append(run)
                self._visited += points[:: max(1, int(time_scale / 8))]
                done += len(points)
            self.cut_short += ((len(points) < length) - self.cut_short) / (attempt + 1)
            if time.monotonic() > told + _SECONDS_BETWEEN_REPORTS:
                say(f"Simulated {done:,} of {samples:,} samples.")
                told = time.monotonic()
            if done >= samples or (attempt >= 30 and not runs):
                break
        if not runs:
            raise EvaluationError(f"no run could be simulated: {self.last_failure}")
        return Records.of(runs)

    def unforced(self, samples: int, nominal: Vector, time_scale: float) -> Records:
        """Short runs at the nominal input, from states that the forced runs passed through."""
        length = int(np.clip(time_scale / 3, 4, 16))
        runs = []
        for i in self._random.integers(len(self._visited), size=max(samples // length, 30)):
            start = self._visited[i]
            start = Point(start.chart, start.x, start.z, start.u if start.chart.jumps.any() else nominal)
            run, points = self._run(start, np.tile(nominal, (length, 1)), disturbed=False)
            runs += [run] * (len(points) > 1)
        if len(runs) < 10:
            raise EvaluationError(f"no run could be simulated at the nominal inputs: {self.last_failure}")
        return Records.of(runs)

    def _inputs(self, length: int, time_scale: float) -> Matrix:
        """Steps, or in one run in five ramps, with holds from brief to long enough to settle."""
        random, columns = self._random, []
        hold, ramps = time_scale * np.exp(random.uniform(np.log(0.15), np.log(2.5))), random.random() < 0.2
        for low, high in self._ranges.T:
            changes = np.cumsum(np.append(0, np.maximum(random.exponential(hold, length), 1)))
            # The ends of a range get more than their share, since a controller often rests there.
            levels = np.clip(random.uniform(-0.08, 1.08, length + 1), 0, 1) * (high - low) + low
            rows = np.arange(length)
            steps = levels[np.searchsorted(changes, rows, side="right") - 1]
            columns.append(np.interp(rows, changes, levels) if ramps else steps)
        return np.array(columns).reshape(-1, length).T

    def _displaced(self, point: Point) -> Point:
        prior = self._prior
        reach = np.ones(len(point.x))
        reach[: self._model.n_states] = max(1.0, self._random.uniform(2 - self._furthest, self._furthest))
        for shrink in np.outer(0.9 ** np.arange(40), reach):
            push = prior.loading @ (prior.distribution.sample(self._random, 1)[0] - prior.distribution.mean)
            with suppress(EvaluationError):
                return self._read(point.moved_to(point.x + shrink * push))[0]
        return point

    def _read(self, point: Point) -> tuple[Point, Vector]:
        point, values = self._watched.values(point)
        bounded = values[self._size :]
        if (outside := (bounded < self._lower) | (bounded > self._upper)).any():
            raise EvaluationError(f"{self._limits.quantities.names[outside.argmax()]} passed its bounds")
        return point, values[: self._size]

    def _run(self, point: Point, u: Matrix, disturbed: bool = True) -> tuple[Run, list[Point]]:
        points, rows, process, dt = [], [], self._process, self._model.sample_time
        try:
            for k, held in enumerate(u):
                if k and disturbed:
                    process.point = point
                    process.advance(held, dt)
                    point = process.point
                elif k:
                    point = self._model.step(point, held, dt)
                point, values = self._read(point)
                points.append(point)
                rows.append(values)
        except EvaluationError as error:
            self.last_failure = str(error)
        x = np.array(rows).reshape(-1, self._size)
        return (u[: len(x)], x[:, : len(self._model.tags.measured)], x), points
