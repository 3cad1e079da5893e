"""Nonlinear model predictive control."""

from dataclasses import dataclass, field

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.offset_free import Mismatch, Situation
from idaes_estim.control.planner import Planner, Request
from idaes_estim.control.problem import Goals
from idaes_estim.control.scales import scale_goals
from idaes_estim.control.state_transfer import Feedback
from idaes_estim.errors import EstimationError, EvaluationError, listing
from idaes_estim.estimators.base import Estimator
from idaes_estim.horizon.interval import Discretisation
from idaes_estim.horizon.problem import SolverChoice
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dae import usable
from idaes_estim.runtime.runner import Record


@dataclass(frozen=True)
class Schedule:
    """Values that each hold from their time on. The first also holds before its time."""

    times: Vector
    values: Vector

    def at(self, times: Vector) -> Vector:
        nudged = times + 1e-9 * (np.abs(times) + 1)
        return self.values[np.maximum(np.searchsorted(self.times, nudged, side="right") - 1, 0)]


@dataclass(frozen=True)
class ControlSetting:
    """All that a controller is told. It pickles, like the model."""

    goals: Goals
    horizon: int
    moves: int
    setpoints: dict[str, Schedule]
    disturbances: dict[str, Schedule] = field(default_factory=dict)
    back_off: float = 0.0
    memory: float = 0.0
    settle: bool = True
    discretisation: Discretisation = field(default_factory=Discretisation)
    solver: SolverChoice = field(default_factory=SolverChoice)


@dataclass(frozen=True)
class Plan:
    """Inputs held from each of `times` but the last, and the states that they are expected to lead to."""

    times: Vector
    inputs: Matrix
    states: Matrix
    start: Point
    offset: Vector


@dataclass(frozen=True)
class Decision:
    """`u` has every input. `plan` is the last good one, if there has been one."""

    u: Vector
    ok: bool
    status: str
    plan: Plan | None


class Controller:
    """`setpoints` and `disturbances` may be changed between steps."""

    def __init__(self, model: CompiledModel, setting: ControlSetting) -> None:
        self.model, self.setting = model, setting
        self.goals, self._scales = scale_goals(model, setting.goals, setting.horizon)
        self._planners: dict[Chart, Planner] = {}
        self._ahead = model.sample_time * np.arange(setting.horizon + 1)
        self.reset()

    def reset(self) -> None:
        self.setpoints, self.disturbances = dict(self.setting.setpoints), dict(self.setting.disturbances)
        self._mismatch, self._applied = Mismatch(self.model, self.setting.memory), self.model.start.u
        self._plan: Plan | None = None
        self._spent = 0  # Samples since that plan was made.
        for planner in self._planners.values():
            planner.forget()

    def planner(self, chart: Chart) -> Planner:
        if chart not in self._planners:
            setting = self.setting
            self._planners[chart] = Planner(
                self.model,
                chart,
                self.goals,
                self._scales,
                setting.discretisation,
                setting.solver,
                setting.horizon,
                setting.moves,
                setting.settle,
            )
        return self._planners[chart]

    def take_over(self, old: "Controller") -> None:
        """Go on from a controller of an earlier compilation, with its plan to fall back on."""
        if old.goals.inputs == self.goals.inputs:
            self._plan, self._spent = old._plan, old._spent
        if old.model is self.model and self.setting.memory:
            self._mismatch.drift, self._mismatch.offset = old._mismatch.drift, old._mismatch.offset
        if any(planner.control.problem.is_extended() for planner in old._planners.values()):
            raise EstimationError(
                "the horizon problem must be built again, since the flowsheet or an option has changed, "
                "and what you added to it would be lost. Build a new block, and add it there."
            )

    def respond(
        self, feedback: Feedback, estimator: Estimator, record: Record, time: float, u: Vector
    ) -> Decision:
        """The step for an estimator's record. One that only repeats an old estimate counts as a failure."""
        try:
            now = feedback.from_record(estimator, record, time, u)
        except EvaluationError as error:
            return self.fall_back(time, self._applied, str(error))
        if not record.ok and record.expected is None:
            return self.fall_back(time, now.u, "there is no estimate")
        return self.step(now)

    def step(self, now: Situation) -> Decision:
        """The input to hold until the next sample.

        It is within its bounds and rate limits, whatever happens.
        """
        try:
            self._mismatch.learn(now)
            request = self._request(now)
            inputs, states, note = self.planner(request.start.chart).plan(request)
        except EvaluationError as error:
            return self.fall_back(now.time, now.u, str(error))
        self._plan, self._spent = (
            Plan(now.time + self._ahead, inputs, states, request.start, request.offset),
            0,
        )
        return Decision(self._admissible(inputs[0], now.u), True, f"ok; {note}" if note else "ok", self._plan)

    def fall_back(self, time: float, u: Vector, cause: str) -> Decision:
        """Apply the rest of the last good plan, and then hold."""
        self._spent += 1
        plan, wanted = self._plan, self._given_inputs(time, u)[0]
        following = plan is not None and self._spent < len(plan.inputs)
        if plan is not None and following:
            wanted[self.goals.manipulated] = plan.inputs[self._spent, self.goals.manipulated]
        action = "following the last good plan" if following else "holding the inputs"
        return Decision(self._admissible(wanted, u), False, f"failed: {cause}; {action}", plan)

    def _request(self, now: Situation) -> Request:
        goals, times, point = self.goals, now.time + self._ahead, now.point
        inputs = self._given_inputs(now.time, now.u)
        if not (usable(inputs) and usable(point.x)):
            names = [name for name, column in zip(goals.inputs, inputs.T, strict=True) if not usable(column)]
            raise EvaluationError(f"{listing(names) or 'the state'} is not a usable number")
        # A problem that the user has added to must stay the one that is solved.
        for chart, planner in self._planners.items():
            if planner.control.problem.exposed and chart is not point.chart:
                point = self.model.in_chart(point, chart)[0]
        offset, margin = np.zeros(len(goals.quantities)), np.zeros(len(goals.bounded))
        offset[: len(self._mismatch.offset)] = self._mismatch.offset
        if self.setting.back_off and now.cov is not None:
            slopes = goals.quantities.linearize(now.point)[2][goals.bounded]
            spread = np.sqrt(np.abs((slopes @ now.cov * slopes).sum(axis=1)))
            margin = np.minimum(
                self.setting.back_off * spread, (goals.upper - goals.lower)[goals.bounded] / 2
            )
        tracked = [goals.quantities.names[i] for i in np.flatnonzero(goals.weights)]
        return Request(
            start=point,
            last_input=np.clip(now.u, goals.input_lower, goals.input_upper),
            inputs=inputs,
            setpoints=self._targets(tracked, times[1:]),
            input_setpoints=self._targets([goals.inputs[j] for j in goals.manipulated], times[:-1]),
            drift=self._mismatch.drift if point is now.point else np.zeros(len(point.x)),
            offset=offset,
            margin=margin,
        )

    def _targets(self, names: list[str], times: Vector) -> Matrix:
        targets = np.zeros((len(times), len(names)))
        for i, name in enumerate(names):
            if name in self.setpoints:
                targets[:, i] = self.setpoints[name].at(times)
        return targets

    def _given_inputs(self, time: float, u: Vector) -> Matrix:
        """Each input over the horizon if the controller did nothing."""
        inputs = np.tile(u, (self.setting.horizon, 1))
        for name, schedule in self.disturbances.items():
            inputs[:, self.goals.inputs.index(name)] = schedule.at(time + self._ahead[:-1])
        return inputs

    def _admissible(self, wanted: Vector, u: Vector) -> Vector:
        goals, chosen = self.goals, self.goals.manipulated
        u = np.where(np.isfinite(u), u, self._applied)
        wanted = np.where(np.isfinite(wanted), wanted, u)
        limited = np.clip(
            np.clip(wanted, u - goals.rate_limits, u + goals.rate_limits),
            goals.input_lower,
            goals.input_upper,
        )
        wanted[chosen] = limited[chosen]
        self._applied = wanted
        return wanted
