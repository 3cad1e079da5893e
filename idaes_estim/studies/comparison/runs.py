"""One run of a comparison, on arrays. It needs no flowsheet, so any worker can do it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EstimationError, EvaluationError
from idaes_estim.estimators.base import Estimator
from idaes_estim.estimators.particle_filter import BootstrapFilter
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout
from idaes_estim.runtime.dead_time import runner_for
from idaes_estim.runtime.late_samples import Late
from idaes_estim.runtime.runner import Runner
from idaes_estim.runtime.state import Track
from idaes_estim.runtime.stepper import RunnerOptions
from idaes_estim.studies.comparison.scores import Outcome, Scorer
from idaes_estim.studies.simulated_plant import Process
from idaes_estim.uncertainty.setting import JointDistribution, Setting, Uncertain

if TYPE_CHECKING:
    from idaes_estim.control.nmpc import ControlSetting
    from idaes_estim.studies.closed_loop import Loop

# The first rows also build the kernels, so they are not timed.
_UNTIMED_ROWS = 2


@dataclass(frozen=True)
class EstimatorSpec:
    """All that it takes to make an estimator."""

    recipe: Callable[[CompiledModel, Setting], Estimator]
    model: CompiledModel
    setting: Setting
    options: RunnerOptions

    def runner(self, run: int) -> Runner:
        recipe = self.recipe
        if isinstance(recipe, partial) and "seed" in recipe.keywords:
            # Other draws in each run, so that the intervals cover a sampling filter's own luck too.
            recipe = partial(recipe, seed=(recipe.keywords["seed"] or 0) + run)
        return runner_for(recipe(self.model, self.setting), options=self.options)


@dataclass(frozen=True)
class Data:
    """What an estimator runs along, in the order of its own tags."""

    times: Vector
    inputs: Matrix
    samples: Matrix
    late: Mapping[int, Sequence[Late]] = field(default_factory=dict)


@dataclass(frozen=True)
class World:
    """The simulated plant. Where `start` is a setting, each run starts from a draw of its prior."""

    model: CompiledModel
    start: Point | Setting
    process_noise: Uncertain
    sensor_noise: JointDistribution
    times: Vector
    inputs: Matrix
    seed: int

    def process(self, run: int) -> Process:
        first, second = np.random.SeedSequence([self.seed, run]).generate_state(2, np.uint64).tolist()
        start = self.start
        if isinstance(start, Setting):
            draws = BootstrapFilter(self.model, start, 10, first).start().cloud
            start = draws.point(int(draws.ok.argmax()))
        return Process(self.model, start, self.times[0], self.process_noise, self.sensor_noise, second)


@dataclass(frozen=True)
class Control:
    """`aims` reads the controller's quantities that count on the true plant. `rows` are their places."""

    model: CompiledModel
    setting: "ControlSetting"
    given: list[str]  # The inputs whose course is prescribed.
    aims: Readout
    rows: list[int]


@dataclass(frozen=True)
class Simulated:
    specs: list[EstimatorSpec]
    world: World
    scorer: Scorer
    control: Control | None


@dataclass(frozen=True)
class Logged:
    specs: list[EstimatorSpec]
    data: list[Data]
    reference: Matrix
    scorer: Scorer


def simulated_trial(study: Simulated, run: int) -> list[Outcome]:
    """Every estimator, on the same noise."""
    if study.control is not None:
        return _closed_loops(study, study.control, run)
    world, tags = study.world, study.world.model.tags
    process, rows = world.process(run), []
    for k in range(len(world.times)):
        try:
            if k:
                u = world.model.input_between(world.inputs[k - 1], world.inputs[k])
                process.advance(u, world.times[k] - world.times[k - 1])
            rows.append(process.read())
        except EvaluationError as error:
            raise EvaluationError(
                f"the plant could not be simulated up to time {world.times[k]:g} in run {run}: {error}. "
                "Check the inputs, or give less `process_noise`."
            ) from None
    truth, samples = (np.array(part) for part in zip(*rows, strict=True))
    truth, outcomes = _columns(truth, tags.outputs, study.scorer.tags), []
    for spec in study.specs:
        own = spec.model.tags
        inputs = _columns(world.inputs, tags.inputs, own.inputs)
        data = Data(world.times, inputs, _columns(samples, tags.measured, own.measured))
        outcomes.append(_open_loop(spec, data, truth, study.scorer, run))
    return outcomes


def logged_trial(study: Logged, which: int) -> Outcome:
    return _open_loop(study.specs[which], study.data[which], study.reference, study.scorer, 0)


def _columns(table: Matrix, names: list[str], wanted: list[str]) -> Matrix:
    return np.ascontiguousarray(table[:, [names.index(name) for name in wanted]])


def _open_loop(spec: EstimatorSpec, data: Data, truth: Matrix, scorer: Scorer, run: int) -> Outcome:
    try:
        runner = spec.runner(run)
        # This thread's processor time, which other jobs on the machine do not inflate.
        clock = [time.thread_time()]
        track = runner.run(
            data.times,
            data.inputs,
            data.samples,
            late=data.late,
            observer=lambda _: clock.append(time.thread_time()),
        )
    except Exception as error:  # One estimator's crash must not cost the others their results.
        return scorer.lost(truth, _cause(error))
    return _judged(runner, track, np.diff(clock), truth, scorer, run)


def _judged(
    runner: Runner, track: Track, seconds: Vector, truth: Matrix, scorer: Scorer, run: int
) -> Outcome:
    outcome = scorer.judge(track, runner.model.tags.outputs, truth, keep_trace=run == 0)
    return replace(outcome, seconds=float(seconds[_UNTIMED_ROWS:].mean()))


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, EstimationError) else f"{type(error).__name__}: {error}"


def _closed_loops(study: Simulated, control: Control, run: int) -> list[Outcome]:
    # Only here is Pyomo needed, and it takes a worker seconds to load.
    from idaes_estim.control.dead_time import controller_for
    from idaes_estim.studies.closed_loop import PlantFailure, run_loop

    world, scorer, tags = study.world, study.scorer, study.world.model.tags
    controller = controller_for(control.model, control.setting)
    given = {tag: world.inputs[:, tags.inputs.index(tag)] for tag in control.given}

    def one(spec: EstimatorSpec) -> Outcome:
        process, aims = world.process(run), []
        before = process.point.u
        try:
            runner = spec.runner(run)
            loop = run_loop(
                process,
                runner,
                controller,
                world.times,
                given,
                watch=lambda *_: aims.append(control.aims.values(process.point)[1]),
            )
        except Exception as error:  # As in open loop. Here the estimator may also have wrecked the plant.
            cause = f"the plant failed: {error}" if isinstance(error, PlantFailure) else _cause(error)
            unknown = np.zeros((len(world.times), len(scorer.tags)))
            return replace(scorer.lost(unknown, cause), cost=math.inf, broken=math.nan)
        assert loop.track is not None
        outcome = _judged(
            runner,
            loop.track,
            loop.seconds,
            _columns(loop.truth, tags.outputs, scorer.tags),
            scorer,
            run,
        )
        costs, broken = _control_scores(control, world, loop, np.array(aims), before)
        scored = slice(max(scorer.skip - 1, 0), None)
        return replace(
            outcome,
            cost=float(costs[scored].mean()),
            broken=float(broken[scored].mean()),
            failed_moves=int((~loop.ok).sum()),
            loop=np.hstack([loop.truth, loop.inputs]) if run == 0 else None,
        )

    return [one(spec) for spec in study.specs]


def _control_scores(
    control: Control, world: World, loop: "Loop", aims: Matrix, before: Vector
) -> tuple[Vector, np.ndarray]:
    """For each interval, the controller's objective on the true plant, and whether a soft bound broke."""
    from idaes_estim.control.aims import end_time, timed_bounds
    from idaes_estim.control.setting import constants

    goals, rows, schedules = control.setting.goals, control.rows, control.setting.schedules
    setpoints = schedules["setpoints"]

    def targets(names: list[str], times: Vector, values: Matrix) -> Matrix:
        columns = [
            setpoints[name].nearest(times, column) if name in setpoints else 0 * times
            for name, column in zip(names, values.T, strict=True)
        ]
        return np.reshape(columns, (len(names), len(times))).T

    aims, inputs = (
        aims[1:],
        _columns(np.vstack([before, loop.inputs[:-1]]), world.model.tags.inputs, goals.inputs),
    )
    names = [goals.quantities.names[i] for i in rows]
    weights, input_weights = (constants(schedules["weights"], some, 0.0) for some in (names, goals.inputs))
    costs = (aims - targets(names, world.times[1:], aims)) ** 2 @ weights + aims @ goals.gains[rows]
    costs += (inputs[1:] - targets(goals.inputs, world.times[:-1], inputs[1:])) ** 2 @ input_weights
    costs += np.diff(inputs, axis=0) ** 2 @ constants(schedules["move_weights"], goals.inputs, 0.0)
    lower, upper = timed_bounds(schedules, names).at_ends(world.times)
    end = end_time(schedules)
    last = len(aims) - 1 if end is None else int(np.abs(world.times[1:] - end).argmin())
    costs[last] += aims[last] @ goals.final_gains[rows]
    if end is not None:
        low, high = goals.terminal_bounds[:, rows]
        lower[last], upper[last] = np.maximum(lower[last], low), np.minimum(upper[last], high)
    slack = 1e-6 * np.abs(aims).max(axis=0)
    return costs, ((aims < lower - slack) | (aims > upper + slack)).any(axis=1)
