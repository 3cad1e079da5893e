"""Nonlinear model predictive control."""

from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.limits import Limits
from idaes_estim.control.offset_free import Learnt, OffsetFree, Situation
from idaes_estim.control.planner import Planner
from idaes_estim.control.problem import Request
from idaes_estim.control.scales import scale_goals
from idaes_estim.control.setting import ControlSetting, Schedule
from idaes_estim.control.state_transfer import Feedback
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dae import usable
from idaes_estim.model.timed_bounds import FlowsheetLimits
from idaes_estim.runtime.state import Record
from idaes_estim.solvers.interrupts import Interruptible

__all__ = ["ControlSetting", "Controller", "Decision", "Memory", "Plan", "Schedule"]

_NO_DOUBT = "late sample applied"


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
    """`u` has every input. `plan` is the last one made, if there has been one."""

    u: Vector
    ok: bool
    status: str
    plan: Plan | None


@dataclass(frozen=True)
class Memory:
    """What a controller carries from step to step, free of any compiled model."""

    inputs: list[str]
    applied: Vector
    to_come: Matrix  # The last plan's inputs that have not been applied yet.
    learnt: Learnt | None


class Controller:
    """`setpoints` and `disturbances` may be changed between steps."""

    def __init__(self, model: CompiledModel, setting: ControlSetting) -> None:
        self.model, self.setting = model, setting
        self.goals, self._scales = scale_goals(model, setting.goals, setting.horizon)
        self._limits = Limits(model, setting.limits)
        self._planners: dict[Chart, Planner] = {}
        self._ahead = model.sample_time * np.arange(setting.horizon + 1)
        goals = self.goals
        self._bounded = bounded = goals.bounded
        self._soft_bounds = np.array([goals.lower[bounded], goals.upper[bounded]])[:, None].repeat(
            setting.horizon, 1
        )
        self._tracked = [goals.quantities.names[i] for i in np.flatnonzero(goals.weights)]
        self._manipulated = [goals.inputs[j] for j in goals.manipulated]
        self._constant_input_bounds: Matrix | None = None
        self.reset()

    def reset(self) -> None:
        self.setpoints, self.disturbances = dict(self.setting.setpoints), dict(self.setting.disturbances)
        self._offset_free, self._applied = OffsetFree(self.model, self.setting.memory), self.model.start.u
        self._plan: Plan | None = None
        self._to_come = np.empty((0, len(self.goals.inputs)))
        for planner in self._planners.values():
            planner.forget()

    def planner(self, chart: Chart) -> Planner:
        if chart not in self._planners:
            parts = self.setting, self.goals, self._scales, self._limits
            self._planners[chart] = Planner(self.model, chart, *parts)
        return self._planners[chart]

    def accepts(self, limits: FlowsheetLimits) -> bool:
        """Take over the flowsheet's limits, if that needs no new problem."""
        if not self._limits.accepts(limits):
            return False
        self.setting, self._constant_input_bounds = replace(self.setting, limits=limits), None
        return True

    def is_extended(self) -> bool:
        """Whether the user has added to the horizon problem."""
        return any(planner.control.problem.is_extended() for planner in self._planners.values())

    def memory(self) -> Memory:
        return Memory(self.goals.inputs, self._applied, self._to_come, self._offset_free.learnt())

    def go_on_from(self, memory: Memory) -> None:
        self._offset_free = OffsetFree(self.model, self.setting.memory, memory.learnt)
        if memory.inputs == self.goals.inputs:
            self._applied, self._to_come = memory.applied, memory.to_come

    def respond(
        self, feedback: Feedback, estimator: Estimator, record: Record, time: float, u: Vector
    ) -> Decision:
        """The step for an estimator's record. One that only repeats an old estimate counts as a failure."""
        try:
            now = feedback.from_record(estimator, record, time, u)
        except EvaluationError as error:
            decision = self.step_blind(time, self._applied, str(error))
        else:
            if not record.ok and record.expected is None:
                decision = self.step_blind(time, now.u, "there is no estimate")
            else:
                decision = self.step(now)
        if record.status == "ok":
            return decision
        doubts = [note for note in record.status.split("; ") if note != "ok" and not note.endswith(_NO_DOUBT)]
        return replace(
            decision, status="; ".join([decision.status, *(f"estimate: {note}" for note in doubts)])
        )

    def step(self, now: Situation) -> Decision:
        """The input to hold until the next sample.

        It is within its bounds and rate limits, whatever happens.
        """
        try:
            with Interruptible():
                return self._decide(now.time, self._offset_free.update(now), now.cov, now.u)
        except EvaluationError as error:
            return self._fall_back(now.time, now.u, str(error))

    def step_blind(self, time: float, u: Vector, cause: str) -> Decision:
        """The step with no state to plan from.

        Once the last plan is spent, inputs with no `fallback` follow a new one from where it was to end.
        """
        plan = self._plan
        if plan is not None and not len(self._to_come) and not self.setting.fallback:
            end = Point(plan.start.chart, plan.states[-1], plan.start.z, plan.inputs[-1])
            with suppress(EvaluationError), Interruptible():
                decision = self._decide(time, self.model.at_time(end, time), None, u)
                return replace(
                    decision, ok=False, status=f"failed: {cause}; planning from the model's prediction"
                )
        return self._fall_back(time, u, cause)

    def _decide(self, time: float, point: Point, cov: Matrix | None, u: Vector) -> Decision:
        request = self._request(time, point, cov, u)
        planner = self.planner(request.start.chart)
        planner.prepare()
        solution = planner.plan(request, perf_counter(), lambda: self._standbys(request.inputs))
        self._plan = Plan(time + self._ahead, solution.inputs, solution.states, request.start, request.offset)
        self._to_come = solution.inputs[1:]
        verdict = f"failed: {solution.failure}; following the safest plan found" if solution.failure else "ok"
        applied = self._admissible(solution.inputs[0].copy(), u, request.input_bounds[:, 0])
        return Decision(applied, not solution.failure, "; ".join([verdict, *solution.notes]), self._plan)

    def _fall_back(self, time: float, u: Vector, cause: str) -> Decision:
        """Apply the rest of the last plan, and then the fallback. Inputs that have none are held."""
        wanted = self._standbys(self._given_inputs(time, u))[0][0]
        if len(self._to_come):
            action = "following the last good plan"
        else:
            action = "going to the fallback" if self.setting.fallback else "holding the inputs"
        self._to_come = self._to_come[1:]
        applied = self._admissible(wanted, u, self._input_bounds(time + self._ahead)[:, 0])
        return Decision(applied, False, f"failed: {cause}; {action}", self._plan)

    def _standbys(self, held: Matrix) -> list[Matrix]:
        """Plans that need no solve. The first is what `_fall_back` would do from now on."""
        chosen, rest = self.goals.manipulated, self._to_come[: len(held)]
        fallback, following = held.copy(), held.copy()
        if len(rest):
            following[:, chosen] = rest[-1, chosen]
        for name, value in self.setting.fallback.items():
            fallback[:, self.goals.inputs.index(name)] = following[:, self.goals.inputs.index(name)] = value
        following[: len(rest), chosen] = rest[:, chosen]
        return list({plan.tobytes(): plan for plan in (following, held, fallback)}.values())

    def _request(self, time: float, point: Point, cov: Matrix | None, u: Vector) -> Request:
        goals, times, bounded = self.goals, time + self._ahead, self._bounded
        inputs, drift = self._given_inputs(time, u), self._offset_free.drift
        if not (usable(inputs) and usable(point.x)):
            names = [name for name, column in zip(goals.inputs, inputs.T, strict=True) if not usable(column)]
            raise EvaluationError(f"{listing(names) or 'the state'} is not a usable number")
        offset, soft_bounds = np.zeros(len(goals.quantities)), self._soft_bounds
        offset[: len(self._offset_free.offset)] = self._offset_free.offset
        if self.setting.back_off and cov is not None:
            H = goals.quantities.linearize(point)[2][bounded]
            std = np.sqrt(np.abs((H @ cov * H).sum(axis=1)))
            margin = np.minimum(self.setting.back_off * std, (goals.upper - goals.lower)[bounded] / 2)
            soft_bounds = soft_bounds + np.array([margin, -margin])[:, None]
        # A problem that the user has added to must stay the one that is solved.
        for chart, planner in self._planners.items():
            if planner.control.problem.exposed and chart is not point.chart:
                point, drift = self.model.in_chart(point, chart)[0], 0 * drift
        input_bounds, last_input = self._input_bounds(times), u.copy()
        last_input[goals.manipulated] = u[goals.manipulated].clip(*input_bounds[:, 0])
        return Request(
            start=point,
            last_input=last_input,
            inputs=inputs,
            setpoints=self._targets(self._tracked, times[1:]),
            input_setpoints=self._targets(self._manipulated, times[:-1]),
            input_bounds=input_bounds,
            soft_bounds=soft_bounds,
            limits=self._limits.bounds(times, self._offset_free.offset),
            drift=drift,
            offset=offset,
        )

    def _input_bounds(self, times: Vector) -> Matrix:
        """Of the manipulated inputs, over each interval. In a conflict the flowsheet's count."""
        if self._constant_input_bounds is not None:
            return self._constant_input_bounds
        goals, timed = self.goals, self.setting.limits.input_bounds
        lower, upper = timed.while_held(times)
        bounds = np.array([goals.input_lower.clip(lower, upper), goals.input_upper.clip(lower, upper)])
        bounds = bounds[:, :, goals.manipulated]
        self._constant_input_bounds = None if timed.varies else bounds
        return bounds

    def _targets(self, names: list[str], times: Vector) -> Matrix:
        targets = np.zeros((2, len(times), len(names)))
        for i, name in enumerate(names):
            if name in self.setpoints:
                targets[:, :, i] = self.setpoints[name].ends(times)
        return targets

    def _given_inputs(self, time: float, u: Vector) -> Matrix:
        """Each input over the horizon if the controller did nothing."""
        inputs = u[None].repeat(self.setting.horizon, axis=0)
        for name, schedule in self.disturbances.items():
            inputs[:, self.goals.inputs.index(name)] = schedule.at(time + self._ahead[:-1])
        return inputs

    def _admissible(self, wanted: Vector, u: Vector, bounds: Matrix) -> Vector:
        chosen, rate = self.goals.manipulated, self.goals.rate_limits
        u = np.where(np.isfinite(u), u, self._applied)
        wanted = np.where(np.isfinite(wanted), wanted, u)
        wanted[chosen] = wanted.clip(u - rate, u + rate)[chosen].clip(*bounds)
        self._applied = wanted
        return wanted
