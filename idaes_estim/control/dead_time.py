"""NMPC on a plant with dead time.

The moves already made decide the plant's course until a new one can be felt. So the state is predicted that
far ahead, and the plan starts there, in the inputs as the plant feels them. An input with a longer delay is
committed for its first intervals. Where the delays differ by a part of a sample, no one time suits all:
the plan then keeps to the plant's samples, and each input switches within the intervals.
"""

from dataclasses import replace
from math import ceil

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.aims import ROUNDING
from idaes_estim.control.intervals import Stagger
from idaes_estim.control.nmpc import Controller, Decision, Memory
from idaes_estim.control.offset_free import Situation
from idaes_estim.control.plan import Plan
from idaes_estim.control.request import Aims, Request
from idaes_estim.control.setting import ControlSetting
from idaes_estim.errors import EstimationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dae import HUGE
from idaes_estim.model.dead_time import InputHistory


def controller_for(model: CompiledModel, setting: ControlSetting) -> Controller:
    has_delayed_inputs = model.dead_time is not None and model.dead_time.inputs.any()
    return (DelayedController if has_delayed_inputs else Controller)(model, setting)


class DelayedController(Controller):
    def __init__(self, model: CompiledModel, setting: ControlSetting) -> None:
        assert model.dead_time is not None
        self._delays, inputs = model.dead_time, setting.goals.inputs
        moved = [inputs.index(name) for name, on in setting.schedules["manipulated"].items() if on.values[0]]
        movable, in_samples = setting.goals.manipulated, self._delays.inputs / model.sample_time
        # A state that jumps with an input, and the flowsheet's own grid, let inputs switch only all at once.
        can_split = model.grid is None and not model.start.chart.jumps.any()
        self._phases = np.round(in_samples % 1, 6) % 1 * can_split
        self._keeps_to_samples = len(set(self._phases[moved])) > 1
        starts = in_samples - self._phases * self._keeps_to_samples
        self._leads = self._delays.inputs - self._phases * self._keeps_to_samples * model.sample_time
        slowest, waiting = max(moved, key=lambda j: starts[j]), ceil(np.ptp(starts[moved]) - 0.5)
        if waiting >= setting.horizon:
            raise EstimationError(
                f"a move of {inputs[slowest]} is felt {waiting} samples after one of the quickest input, "
                f"which is past the horizon of {setting.horizon}. Give a `horizon` well above {waiting}."
            )
        switches = {*self._phases[movable], *[0.0] * self._keeps_to_samples}
        late = movable[starts[movable] > starts[movable].min() + 0.5]
        super().__init__(
            model,
            replace(setting, moves=min(setting.moves + waiting, setting.horizon)),
            Stagger(len(switches), tuple(late.tolist())),
        )

    def reset(self) -> None:
        super().reset()
        self._history: InputHistory | None = None
        self._is_predicted = False  # Whether the point to plan from is at the start of the plan already.

    @property
    def lead(self) -> float:
        return min((float(self._leads[self.goals.inputs.index(n)]) for n in self.manipulated), default=0)

    def memory(self) -> Memory:
        return replace(super().memory(), history=self._history)

    def go_on_from(self, memory: Memory) -> None:
        super().go_on_from(memory)
        if memory.inputs == self.goals.inputs:
            self._history = memory.history

    def step(self, now: Situation) -> Decision:
        # The estimator also knows the inputs from before the controller was switched on.
        self._history = history = now.history or self._history_until(now.time, now.u)
        point, self._is_predicted = now.point, False
        if now.history is None:
            point = self.model.with_inputs(point, self._delays.felt(history, now.time))
        return super().step(replace(now, point=point, history=history))

    def step_blind(self, time: float, u: Vector, cause: str) -> Decision:
        self._history, self._is_predicted = self._history_until(time, u), True
        return super().step_blind(time, u, cause)

    def _history_until(self, time: float, u: Vector) -> InputHistory:
        history, u = self._history, np.where(np.abs(u) < HUGE, u, self._applied)
        if history is None or time < history.times[-1] - self._delays.slack(time):
            return InputHistory.at_rest(time, u)
        if time <= history.times[-1] + self._delays.slack(time):
            return history
        return self._delays.needed_from(history, history.times[-1]).extended(time, u)

    def _request(self, time: float, point: Point, u: Vector) -> Request:
        aims, chosen = self._aims_at(time), self.goals.manipulated
        course = self._course(time, self._last_input(u, aims), aims)
        if self._is_predicted:
            request = super()._request(time, self.model.at_time(point, time + self.lead), u)
        else:
            cov, ahead = self._cov, self._predicted(point, course, time)
            if ahead.chart is not point.chart and cov is not None:
                change = np.linalg.inv(self.model.in_chart(ahead, point.chart)[1])
                self._cov = change @ cov @ change.T
            request = self._branched_now(super()._request(time, ahead, u), point, cov, course)
        edges, committed, lags = request.time + aims.ahead, self._committed(aims), self._lags()
        rows = np.minimum(np.arange(self.setting.horizon), aims.n_active - 1)
        inputs = self._mean_felt(course, edges, lags * self.model.sample_time)[rows]
        bounds, rates = request.input_bounds.copy(), request.rate_limits.copy()
        for place, (j, count) in enumerate(zip(chosen.tolist(), committed.tolist(), strict=True)):
            if not aims.free[place]:
                bounds[:, :, place] = inputs[:, j]
                continue
            inputs[:, j] = request.inputs[:, j]
            if count:
                middles = (edges[:count] + edges[1 : count + 1]) / 2 + lags[j] * self.model.sample_time
                inputs[:count, j] = [self._delays.felt(course, middle)[j] for middle in middles.tolist()]
                bounds[:, count:, place] = request.input_bounds[:, :-count, place]
                bounds[:, :count, place] = inputs[:count, j]
                rates[count:, place], rates[:count, place] = request.rate_limits[:-count, place], np.inf
        return replace(
            request,
            inputs=inputs,
            input_bounds=bounds,
            rate_limits=rates,
            committed=committed,
            lags=lags if lags.any() else None,
        )

    def _branched_now(
        self, request: Request, now: Point, cov: Matrix | None, course: InputHistory
    ) -> Request:
        """The scenarios part at the present, so each goes its own way through the dead time."""
        if not len(request.shifts) or not self.lead:
            return request
        shifts, start = request.shifts.copy(), request.start
        for k, shift in enumerate(self._scenarios.shifts(now, cov)[: self.setting.uncertainty.n_branches]):
            end = self._predicted(now.moved_to(now.x + shift), course, request.now)
            shifts[k] = (
                end if end.chart is start.chart else self.model.in_chart(end, start.chart)[0]
            ).x - start.x
        return replace(request, shifts=shifts)

    def _lags(self) -> Vector:
        """For every input, the share of a sample into each interval at which it switches."""
        movable, lags = self.goals.manipulated, np.zeros(len(self._phases))
        first = 0.0 if self._keeps_to_samples else self._phases[np.abs(self._leads - self.lead).argmin()]
        lags[movable] = (self._phases[movable] - first) % 1
        return lags

    def _commands(self, plan: Plan) -> Matrix:
        request, felt = plan.request, plan.inputs_by_sample()
        aims, samples = request.aims, np.arange(len(felt))
        commands = self._without_moves(request.now + self.model.sample_time * samples, request.last_input)
        for place in np.flatnonzero(aims.free).tolist():
            j, skipped = (
                self.goals.manipulated[place],
                np.ceil(aims.spans[: self._committed(aims)[place]]).sum(),
            )
            if skipped < len(felt):
                commands[:, j] = felt[np.minimum(samples + int(skipped), len(felt) - 1), j]
        return commands

    def _committed(self, aims: Aims) -> np.ndarray:
        """For each movable input, the intervals that are mostly over before a move of it is felt."""
        later = self._delays.inputs - self.lead - (self._lags() + ROUNDING) * self.model.sample_time
        middles = (aims.ahead[:-1] + aims.ahead[1:]) / 2
        return middles.searchsorted(later[self.goals.manipulated]) * aims.free

    def _without_moves(self, times: Vector, u: Vector) -> Matrix:
        """The inputs that would be given at these times if the controller did nothing."""
        inputs = np.tile(u, (len(times), 1))
        for name, schedule in self.disturbances.items():
            if name not in self.manipulated:
                inputs[:, self.goals.inputs.index(name)] = schedule.at(times)
        return inputs

    def _course(self, time: float, u: Vector, aims: Aims) -> InputHistory:
        """The inputs given so far, and those to come if the controller did nothing."""
        assert self._history is not None
        count = ceil((self.lead + aims.ahead[-1]) / self.model.sample_time) + 1
        times = time + self.model.sample_time * np.arange(count + 1)
        coming = self._without_moves(times[:-1], u)
        return InputHistory(
            np.append(self._history.times, times[1:]), np.vstack([self._history.values, coming])
        )

    def _predicted(self, point: Point, course: InputHistory, time: float) -> Point:
        """The point at which a move made now is first felt, with the drift that the model's error causes."""
        dt, end = self.model.sample_time, time + self.lead
        chart, samples = point.chart, self.lead / dt
        for k in range(ceil(samples - ROUNDING)):
            share, before = min(samples - k, 1.0), point
            for piece in self._delays.pieces(course, time + k * dt, min(time + (k + 1) * dt, end)):
                point = self.model.step(point, piece.u, piece.dt)
            if point.chart is chart:
                point = point.moved_to(point.x + self._offset_free.drift_over(before, point.u, share))
        return point

    def _mean_felt(self, course: InputHistory, edges: Vector, lags: Vector) -> Matrix:
        """Each input's mean between the edges, moved on by its lag. A ramp has its value at the later one."""
        inputs = np.empty((len(edges) - 1, len(self._delays.inputs)))
        for j, (delay, values) in enumerate(zip(self._delays.inputs - lags, course.values.T, strict=True)):
            if j in self._delays.ramped:
                inputs[:, j] = np.interp(edges[1:] - delay, course.times, values)
            else:
                totals = np.append(0.0, np.cumsum(np.diff(course.times) * (values[1:] - values[0])))
                inputs[:, j] = values[0] + np.diff(np.interp(edges - delay, course.times, totals)) / np.diff(
                    edges
                )
        return inputs
