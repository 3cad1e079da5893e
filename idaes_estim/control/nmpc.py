"""Nonlinear model predictive control."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.aims import ROUNDING, aims_at, end_time, until_sample, within_reach
from idaes_estim.control.formulation import Formulation
from idaes_estim.control.intervals import Stagger
from idaes_estim.control.limits import Limits
from idaes_estim.control.offset_free import Learnt, OffsetFree, Situation
from idaes_estim.control.plan import Plan
from idaes_estim.control.planner import Planner
from idaes_estim.control.request import Aims, Request
from idaes_estim.control.scales import find_scales
from idaes_estim.control.scenarios import Scenarios
from idaes_estim.control.setting import ControlSetting, Schedule
from idaes_estim.control.soft_bounds import SoftBounds
from idaes_estim.control.state_transfer import Feedback
from idaes_estim.control.valves import ValveWatch
from idaes_estim.control.violations import bound_notes, violations_that_matter
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dae import usable
from idaes_estim.model.dead_time import InputHistory
from idaes_estim.model.machine.equations import BUILDING
from idaes_estim.model.timed_bounds import FlowsheetLimits
from idaes_estim.runtime.runner import LATE
from idaes_estim.runtime.state import Record
from idaes_estim.solvers.interrupts import Interruptible

__all__ = ["ControlSetting", "Controller", "Decision", "Memory", "Plan", "Schedule"]

# The samples that a move's plot looks back over.
_REMEMBERED = 40
# An input that is taken over outside its bounds is believed to be there up to this many of its scales.
_NEAR = 5.0


@dataclass(frozen=True)
class Decision:
    """`u` has every input. `plan` is the last one made, if there has been one, and `is_new` if made now.

    `past` has each of the last few requests, with the inputs that were then commanded.
    """

    time: float
    u: Vector
    ok: bool
    status: str
    plan: Plan | None
    is_new: bool = False
    solve_time: float = 0.0
    iterations: int = 0
    past: tuple[tuple[Request, Vector], ...] = ()


@dataclass(frozen=True)
class Memory:
    """What a controller carries from step to step, free of any compiled model."""

    inputs: list[str]
    applied: Vector
    to_come: Matrix  # The last plan's inputs that have not been applied yet.
    learnt: Learnt | None
    history: InputHistory | None = None  # With dead time, the inputs that are still on their way.


class Controller:
    """`setpoints` and `disturbances` may be changed between steps, and all other schedules by `change`."""

    def __init__(self, model: CompiledModel, setting: ControlSetting, stagger: Stagger | None = None) -> None:
        self.model, self.setting, self.goals = model, setting, setting.goals
        goals = self.goals
        self._scales = scales = find_scales(model, goals, setting.schedules, setting.horizon)
        self._limits = Limits(model, setting.limits)
        self.soft = SoftBounds(goals, scales, self._limits, setting.priorities)
        self._scenarios = Scenarios(model, setting.uncertainty, setting.horizon)
        self._parts = Formulation(
            model,
            goals,
            scales,
            self._limits,
            self.soft,
            self._scenarios.tree,
            setting.moves,
            stagger or Stagger(),
        )
        self._planners: dict[Chart, Planner] = {}
        self._tracked = [goals.quantities.names[i] for i in goals.tracked]
        self._movable = [goals.inputs[j] for j in goals.manipulated]
        self._known_soft: tuple[Aims, Matrix, Matrix, Vector] | None = None
        self._whole = np.flatnonzero(goals.integer[goals.manipulated])
        self.reset()

    def reset(self) -> None:
        self.restore_schedules()
        self._offset_free, self._applied = OffsetFree(self.model, self.setting.memory), self.model.start.u
        self._plan: Plan | None = None
        self._to_come = np.empty((0, len(self.goals.inputs)))
        self._valves, self._times_held = ValveWatch(self._scales.inputs), 0
        self._cov: Matrix | None = None
        self._past: deque[tuple[Request, Vector]] = deque(maxlen=_REMEMBERED)
        self.last: Decision | None = None
        for planner in self._planners.values():
            planner.forget()

    def restore_schedules(self) -> None:
        """Go back to those of the setting."""
        self.schedules = {option: dict(given) for option, given in self.setting.schedules.items()}
        self.setpoints, self.disturbances = self.schedules["setpoints"], self.schedules["disturbances"]
        self._aims: Aims | None = None

    def change(self, option: str, name: str, schedule: Schedule) -> None:
        self.schedules[option][name] = schedule
        if option not in ("setpoints", "disturbances"):
            self._aims = None

    @property
    def manipulated(self) -> list[str]:
        """The inputs that are being moved."""
        return [name for name, moved in self.schedules["manipulated"].items() if moved.values[0]]

    @property
    def lead(self) -> float:
        """The time from a move to the start of its plan, which is at most the shortest dead time."""
        return 0.0

    def planner(self, chart: Chart) -> Planner:
        if chart not in self._planners:
            with BUILDING:
                self._planners[chart] = Planner(self._parts, chart, self.setting)
        return self._planners[chart]

    def accepts(self, limits: FlowsheetLimits) -> bool:
        """Take over the flowsheet's limits, if that needs no new problem."""
        if not self._limits.accepts(limits):
            return False
        self.setting, self._aims = replace(self.setting, limits=limits), None
        return True

    def is_extended(self) -> bool:
        """Whether the user has added to the horizon problem."""
        return any(planner.control.problem.is_extended() for planner in self._planners.values())

    def _exposed(self) -> list[Planner]:
        return [planner for planner in self._planners.values() if planner.control.problem.exposed]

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
        doubts = [note for note in record.status.split("; ") if note != "ok" and not note.endswith(LATE)]
        status = "; ".join([decision.status, *(f"estimate: {note}" for note in doubts)])
        self.last = replace(decision, status=status)
        return self.last

    def step(self, now: Situation) -> Decision:
        """The input to hold until the next sample.

        Whatever happens it is within its rate limits, and within its bounds or on its way there.
        """
        notes, self._cov = self._valve_notes(now.time, now.u), now.cov
        if (decision := self._after_end(now.time, now.u)) is None:
            try:
                with Interruptible():
                    decision = self._decide(self._request(now.time, self._offset_free.update(now), now.u))
            except EvaluationError as error:
                decision = self._fall_back(now.time, now.u, str(error))
        self.last = replace(decision, status="; ".join([decision.status, *notes])) if notes else decision
        return self.last

    def step_blind(self, time: float, u: Vector, cause: str) -> Decision:
        """The step with no state to plan from.

        Once the last plan is spent, inputs with no `fallback` follow a new one from where it was to end.
        """
        decision, plan = self._after_end(time, u), self._plan
        if decision is None and plan is not None and self._would_hold():
            _, inputs, states = plan.path(0)
            end = Point(plan.request.start.chart, states[-1], plan.request.start.z, inputs[-1])
            with suppress(EvaluationError), Interruptible():
                status = f"failed: {cause}; planning from the model's prediction"
                decision = replace(
                    self._decide(self._with_fallback(self._request(time, self.model.at_time(end, time), u))),
                    ok=False,
                    status=status,
                )
        self.last = decision or self._fall_back(time, u, cause)
        return self.last

    def _would_hold(self) -> bool:
        return not len(self._to_come) and not self.setting.fallback.keys() >= set(self.manipulated)

    def _after_end(self, time: float, u: Vector) -> Decision | None:
        """At its end a batch is done, and a step after that is a mistake."""
        end, dt = end_time(self.schedules), self.model.sample_time
        if end is None or (left := (end - time) / dt) > ROUNDING + self.lead / dt:
            return None
        self._to_come = self._to_come[:0]
        decision = self._fall_back(time, u, "the batch's end time has passed")
        if left <= -1 + ROUNDING:
            return decision
        cause = "the batch has ended" if left <= ROUNDING else "the batch ends before a move can be felt"
        return replace(decision, ok=True, status=f"ok; {cause}; {decision.status.split('; ')[-1]}")

    def _decide(self, request: Request) -> Decision:
        time, planner = request.now, self.planner(request.start.chart)
        planner.prepare(request)
        started = perf_counter()
        try:
            solution = planner.plan(request, started, lambda: self._standbys(request.inputs, request.aims))
        except EvaluationError as error:
            if not self._times_held or not self._would_hold():
                raise
            request = self._with_fallback(request)
            safer = planner.instead_of_holding(request, self._standbys(request.inputs, request.aims)[0])
            if safer is None:
                raise
            solution = replace(safer, failure=f"{error}, and holding the inputs would do harm")
        spent, violations = (
            perf_counter() - started,
            violations_that_matter(self._parts, request, solution, self._cov),
        )
        self._plan = plan = Plan(self._parts, request, solution, violations)
        commands = self._commands(plan)
        self._to_come, self._times_held = commands[1:], 0
        applied = self._admissible(time, commands[0].copy(), request.last_input, request.aims)
        self._past.append((request, applied))
        verdict = f"failed: {solution.failure}; following the safest plan found" if solution.failure else "ok"
        notes = [verdict, *solution.notes, *bound_notes(self._parts, request, violations, applied)]
        if self._scenarios.certain:
            notes.append(f"{listing(self._scenarios.certain)} has no error bar to draw scenarios from")
        return Decision(
            time,
            applied,
            not solution.failure,
            "; ".join(notes),
            plan,
            True,
            spent,
            planner.iterations(),
            tuple(self._past),
        )

    def _commands(self, plan: Plan) -> Matrix:
        """The inputs to give at each sample from now on."""
        return plan.inputs_by_sample()

    def _valve_notes(self, time: float, u: Vector) -> list[str]:
        if (lagging := self._valves.lagging(time, u)) is None:
            return []
        return [
            f"{name} does not follow its command: it is at {u[j]:.4g}, not {self._applied[j]:.4g}"
            for j, name in enumerate(self.goals.inputs)
            if lagging[j] and name in self.manipulated
        ]

    def _fall_back(self, time: float, u: Vector, cause: str) -> Decision:
        """Apply the rest of the last plan, and then the fallback. Inputs that have none are held."""
        aims = self._aims_at(time)
        u = self._last_input(u, aims)
        wanted = self._standbys(self._given_inputs(time + aims.ahead, u, aims), aims)[0][0]
        if len(self._to_come):
            action = "following the last good plan"
        else:
            action = "going to the fallback" if self.setting.fallback else "holding the inputs"
            self._times_held += 1
        self._to_come = self._to_come[1:]
        applied = self._admissible(time, wanted, u, aims)
        return Decision(
            time, applied, False, f"failed: {cause}; {action}", self._plan, past=tuple(self._past)
        )

    def _standbys(self, held: Matrix, aims: Aims) -> list[Matrix]:
        """Plans that need no solve. The first is what `_fall_back` would do from now on."""
        chosen = self.goals.manipulated[aims.free]
        starts = np.round(aims.ahead[:-1] / self.model.sample_time).astype(int)
        rest = self._to_come[starts[starts < len(self._to_come)]]
        fallback, following = held.copy(), held.copy()
        if len(rest):
            following[:, chosen] = rest[-1, chosen]
        for name, value in self.setting.fallback.items():
            if (j := self.goals.inputs.index(name)) in chosen:
                fallback[:, j] = following[:, j] = value
        following[: len(rest), chosen] = rest[:, chosen]
        return list({plan.tobytes(): plan for plan in (following, held, fallback)}.values())

    def _aims_at(self, time: float) -> Aims:
        if self._aims is None or self._aims.varies or (self._aims.magnification > 1 and self._exposed()):
            dt, lead = self.model.sample_time, self.lead
            # An added objective would not be magnified with the rest.
            magnifies = not any(planner.control.problem.added_objectives() for planner in self._exposed())
            self._aims = aims_at(time + lead, dt, self.setting, self.schedules, self._scales, lead, magnifies)
        return self._aims

    def _request(self, time: float, point: Point, u: Vector) -> Request:
        goals, aims, chosen = self.goals, self._aims_at(time), self.goals.manipulated
        lead = self.lead
        times, drift = time + lead + aims.ahead, self._offset_free.drift
        if not (usable(u) and usable(point.x)):
            names = [name for j, name in enumerate(goals.inputs) if not usable(u[j : j + 1])]
            if set(names) - set(self.disturbances) or not usable(point.x):
                raise EvaluationError(f"{listing(names) or 'the state'} is not a usable number")
        u = self._last_input(u, aims)
        inputs, offset = self._given_inputs(times, u, aims), np.zeros(len(goals.quantities))
        offset[: len(self._offset_free.offset)] = self._offset_free.offset
        # A problem that the user has added to must stay the one that is solved.
        for chart, planner in self._planners.items():
            if planner.control.problem.exposed and chart is not point.chart:
                point, change = self.model.in_chart(point, chart)
                drift, self._cov = 0 * drift, None if self._cov is None else change @ self._cov @ change.T
        stated, penalties = self._soft_data(
            aims, self._limits.bounds(times, len(inputs), until_sample(lead, self.model.sample_time))
        )
        soft_bounds, margins = stated, np.zeros(stated.shape[2])
        if self._limits.is_sensed and self.setting.memory:
            soft_bounds = stated.copy()
            soft_bounds[:, :, self.soft.of_flowsheet] -= self._limits.by_sensor.dot(self._offset_free.offset)
        if self.setting.back_off and self._cov is not None:
            own = slice(aims.bounds.shape[2])
            H = goals.quantities.linearize(point)[2][self.soft.sources[own]]
            std = np.sqrt(np.abs((H @ self._cov * H).sum(axis=1)))
            margins[own] = np.minimum(
                self.setting.back_off * std, (aims.bounds[1] - aims.bounds[0]).min(axis=0) / 2
            )
            soft_bounds = soft_bounds + np.array([margins, -margins])[:, None]
        input_bounds, rate_limits = within_reach(aims, u[chosen], self.setting.moves)
        if not aims.all_free:
            input_bounds = np.where(aims.free, input_bounds, inputs[:, chosen])
        return Request(
            now=time,
            time=time + lead,
            start=point,
            aims=aims,
            last_input=u,
            inputs=inputs,
            setpoints=self._targets(self._tracked, times[1:]),
            input_setpoints=self._targets(self._movable, times[:-1]),
            input_bounds=input_bounds,
            rate_limits=rate_limits,
            stated_bounds=stated,
            soft_bounds=soft_bounds,
            margins=margins,
            penalties=penalties,
            shifts=self._scenarios.shifts(point, self._cov),
            drift=drift,
            offset=offset,
        )

    def _soft_data(self, aims: Aims, limits: Matrix) -> tuple[Matrix, Vector]:
        """The soft bounds as stated, and their penalties. Most steps have those of the step before."""
        known = self._known_soft
        if known is None or known[0] is not aims or known[1] is not limits:
            stated = np.concatenate([aims.bounds, limits], axis=2)
            self._known_soft = known = aims, limits, stated, aims.emphasis * self.soft.penalties
        return known[2:]

    def _last_input(self, u: Vector, aims: Aims) -> Vector:
        """What moves start from. A reading outside the bounds must not lead to a command out there.

        So it counts only as far as the last command, or at a handover if it is not far out.
        """
        if u.tolist() == self._applied.tolist():
            return u
        u, (lower, upper) = np.where(np.abs(u) < np.inf, u, self._applied), self.goals.input_range
        believed = self._applied
        if self.last is None:
            own, near = (
                self.setting.limits.input_bounds,
                np.abs(u - u.clip(lower, upper)) <= _NEAR * self._scales.inputs,
            )
            believed = np.where(near, u.clip(own.lower.min(axis=0), own.upper.max(axis=0)), believed)
        moved, now = self.goals.manipulated[aims.free], aims.input_bounds[:, 0, aims.free]
        ends = np.array([lower[moved], upper[moved], believed[moved], *now])
        u[moved] = u[moved].clip(ends.min(axis=0), ends.max(axis=0))
        return u

    def _with_fallback(self, request: Request) -> Request:
        """The inputs that have a fallback go there, and only the others are planned."""
        bounds, rates = request.input_bounds.copy(), request.rate_limits.copy()
        for j, name in enumerate(self._movable):
            if name in self.setting.fallback and request.aims.free[j]:
                last, reach = (
                    request.last_input[self.goals.manipulated[j]],
                    request.aims.rate_limits[:, j].cumsum(),
                )
                wanted = np.clip(self.setting.fallback[name], *request.aims.input_bounds[:, :, j])
                bounds[:, :, j], rates[:, j] = wanted.clip(last - reach, last + reach), np.inf
        return replace(request, input_bounds=bounds, rate_limits=rates)

    def _targets(self, names: list[str], times: Vector) -> Matrix:
        targets = np.zeros((2, self.setting.horizon, len(names)))
        for i, name in enumerate(names):
            if name in self.setpoints:
                targets[:, : len(times), i] = self.setpoints[name].ends(times)
        return targets

    def _given_inputs(self, times: Vector, u: Vector, aims: Aims) -> Matrix:
        """Each input over the horizon if the controller did nothing."""
        inputs = u[None].repeat(self.setting.horizon, axis=0)
        for name, schedule in self.disturbances.items():
            if not self.schedules["manipulated"][name].values[0]:
                rows = np.minimum(np.arange(len(inputs)), aims.n_active - 1)
                inputs[:, self.goals.inputs.index(name)] = schedule.at(times[rows])
        return inputs

    def _admissible(self, time: float, wanted: Vector, u: Vector, aims: Aims) -> Vector:
        chosen, whole = self.goals.manipulated, self._whole
        wanted = np.where(np.isfinite(wanted), wanted, u)
        last, rate, bounds = u[chosen], aims.rate_limits[0], aims.input_bounds
        moved = np.minimum(np.maximum(wanted[chosen], bounds[0, 0]), bounds[1, 0])
        moved = np.minimum(np.maximum(moved, last - rate), last + rate)
        if len(whole):
            moved[whole] = np.round(moved[whole]) + 0.0  # Never -0.
        if not aims.all_free:  # Exactly as given, without the rounding of their scales.
            moved = np.where(aims.free, moved, self._given_inputs(time + aims.ahead, u, aims)[0, chosen])
        wanted[chosen] = moved
        self._applied = wanted
        self._valves.commanded(time, u, wanted)
        return wanted
