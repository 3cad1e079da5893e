"""NMPC on a plant with dead time.

The moves already made decide the plant's course until a new one can be felt. So the state is predicted that
far ahead, and the plan starts there, in the inputs as the plant feels them. An input with a longer delay is
committed for its first intervals.
"""

from dataclasses import replace
from math import ceil

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.aims import ROUNDING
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
        slowest = max(moved, key=lambda j: self._delays.inputs[j])
        waiting = ceil(np.ptp(self._delays.inputs[moved]) / model.sample_time - 0.5)
        if waiting >= setting.horizon:
            raise EstimationError(
                f"a move of {inputs[slowest]} is felt {waiting} samples after one of the quickest input, "
                f"which is past the horizon of {setting.horizon}. Give a `horizon` well above {waiting}."
            )
        super().__init__(model, replace(setting, moves=min(setting.moves + waiting, setting.horizon)))

    def reset(self) -> None:
        super().reset()
        self._history: InputHistory | None = None
        self._is_predicted = False  # Whether the point to plan from is at the start of the plan already.

    @property
    def lead(self) -> float:
        return min(
            (float(self._delays.inputs[self.goals.inputs.index(n)]) for n in self.manipulated), default=0
        )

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
            point = self.model.at_time(point, time + self.lead)
        else:
            point = self._predicted(point, course, time)
        request = super()._request(time, point, u)
        edges, committed = request.time + aims.ahead, self._committed(aims)
        rows = np.minimum(np.arange(self.setting.horizon), aims.n_active - 1)
        inputs = self._mean_felt(course, edges)[rows]
        bounds, rates = request.input_bounds.copy(), request.rate_limits.copy()
        for place, (j, count) in enumerate(zip(chosen.tolist(), committed.tolist(), strict=True)):
            if not aims.free[place]:
                bounds[:, :, place] = inputs[:, j]
                continue
            inputs[:, j] = request.inputs[:, j]
            if count:
                inputs[:count, j] = [self._felt_at_middle(course, edges, k)[j] for k in range(count)]
                bounds[:, count:, place] = request.input_bounds[:, :-count, place]
                bounds[:, :count, place] = inputs[:count, j]
                rates[count:, place], rates[:count, place] = request.rate_limits[:-count, place], np.inf
        return replace(request, inputs=inputs, input_bounds=bounds, rate_limits=rates, committed=committed)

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
        later = self._delays.inputs[self.goals.manipulated] - self.lead - ROUNDING * self.model.sample_time
        return ((aims.ahead[:-1] + aims.ahead[1:]) / 2).searchsorted(later) * aims.free

    def _felt_at_middle(self, course: InputHistory, edges: Vector, k: int) -> Vector:
        return self._delays.felt(course, (edges[k] + edges[k + 1]) / 2)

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
        if point.chart is not chart and self._cov is not None:
            change = np.linalg.inv(self.model.in_chart(point, chart)[1])
            self._cov = change @ self._cov @ change.T
        return point

    def _mean_felt(self, course: InputHistory, edges: Vector) -> Matrix:
        """Each input's mean between the edges, or for a ramp its value at the later one."""
        inputs = np.empty((len(edges) - 1, len(self._delays.inputs)))
        for j, (delay, values) in enumerate(zip(self._delays.inputs, course.values.T, strict=True)):
            if j in self._delays.ramped:
                inputs[:, j] = np.interp(edges[1:] - delay, course.times, values)
            else:
                totals = np.append(0.0, np.cumsum(np.diff(course.times) * (values[1:] - values[0])))
                inputs[:, j] = values[0] + np.diff(np.interp(edges - delay, course.times, totals)) / np.diff(
                    edges
                )
        return inputs
