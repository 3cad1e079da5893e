"""The part of the runner that takes one row. It owns the time, the held inputs and the belief."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from math import isfinite, isnan, nan
from typing import Self

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import LONGEST_STRIDE, AnyBelief, Estimator
from idaes_estim.estimators.ekf import ExtendedKalmanFilter, Packing
from idaes_estim.estimators.kalman_step import DONE, NOT_INTEGRATED, WHOLE_STEP
from idaes_estim.model.blockwise import MOST_DENSE
from idaes_estim.model.dae import HUGE
from idaes_estim.runtime import idle, screening
from idaes_estim.runtime.batch import Batch, packed_with_sensors, sensors_in, take_row
from idaes_estim.runtime.bounds import BoundJudge
from idaes_estim.runtime.evidence import Forecast, Services
from idaes_estim.runtime.inflator import Inflator
from idaes_estim.runtime.innovation_tests import NEUTRAL, InnovationTests, Statistics
from idaes_estim.runtime.inputs import AT_BOUND, InputScreen
from idaes_estim.runtime.late_samples import History, Stretch
from idaes_estim.runtime.prediction import predict
from idaes_estim.runtime.row import Row, status_of
from idaes_estim.runtime.screening import (
    LEAST_MOVEMENT,
    NEW_SENSOR,
    SURPRISE,
    SUSPECT,
    Screen,
    SensorState,
)
from idaes_estim.runtime.state import OK, Doubts, Record, Rival, State


@dataclass(frozen=True)
class RunnerOptions:
    """Infinities and readings outside `valid_range` are set aside even without `screening`."""

    screening: bool = True
    valid_range: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    trusted: Sequence[str] = ()  # Tags that are not screened.
    history: int = 5000  # The number of rows that a late sample can reach back.
    inflation: bool | None = None  # By default, as `screening`.


class Stepper:
    """`u` is the input that is held from now on, and NaN while that is unknown."""

    def __init__(self, estimator: Estimator, time: float = 0.0, options: RunnerOptions | None = None) -> None:
        self.estimator, self.model = estimator, estimator.model
        self.options = options = options or RunnerOptions()
        tags = self.model.tags
        self._prior = estimator.start()
        self._direct = self.model.responds(tags.readout)[1][: len(tags.measured)]
        trusted = options.trusted if options.screening else [*tags.measured, *tags.inputs]
        self._screen = Screen(estimator, options.valid_range, trusted)
        self._inputs = InputScreen(self.model, options.valid_range, trusted)
        inflates = options.screening if options.inflation is None else options.inflation
        self._tests = None
        if inflates and not estimator.inflates_itself:
            self._tests = InnovationTests(estimator.sensor_std.tolist(), self._screen.tail_ratios())
        self.bounds = BoundJudge(estimator)
        inflator = Inflator(estimator, self._inputs)
        self._services = Services(estimator, self._screen, self._tests, inflator, self.bounds)
        self._idle = idle.IdleGuard(estimator)
        self._batch = None
        if isinstance(estimator, ExtendedKalmanFilter) and estimator.takes_whole_steps:
            self._batch = Batch(estimator, self._screen, self._tests)
        self._longest_step = LONGEST_STRIDE * self.model.sample_time
        self._is_side_run = False
        size = MOST_DENSE if estimator.avoids_covariance else len(self.model.start.x)
        self.history = History(options.history, size, self.model.sample_time)
        self.reset(time)

    def reset(self, time: float) -> None:
        tags, estimator = self.model.tags, self.estimator
        if self.model.variables.timed:
            estimator.prior = replace(estimator.prior, point=self.model.at_time(estimator.prior.point, time))
            self._prior = estimator.start()
        count = len(tags.measured)
        self.restore(
            State(self._prior, time, [nan] * len(tags.inputs), [NEW_SENSOR] * count, [NEUTRAL] * count), []
        )
        self.started = False

    @property
    def state(self) -> State:
        sensors, statistics = self._judged()
        return State(
            self.belief,
            self.time,
            self._applied,
            sensors,
            statistics,
            self._trapped,
            self._count,
            self._doubts,
        )

    def _judged(self) -> tuple[list[SensorState], list[Statistics]]:
        if self._packed is None:
            return self._sensors, self._statistics
        return sensors_in(self._packed[1], self._sensors)

    def restore(self, state: State, stretches: Sequence[Stretch]) -> None:
        """Go on from `state`, to which the `stretches` of history lead."""
        self._become(state)
        self.u = np.array(state.applied, dtype=float)
        self.history.replace(stretches)
        self._rows, self.started = self.history.open(state), True

    def fork(self) -> Self:
        """A runner that goes on from here by itself, and keeps no history to speak of."""
        other = copy(self)
        other._is_side_run, other.history = True, History(idle.WINDOW, 0, self.model.sample_time)
        other.restore(self.state, [])
        other.u = self.u
        return other

    def _become(self, state: State) -> None:
        self.belief, self.time, self._applied, self._sensors, self._statistics = state[:5]
        self._trapped, self._count, self._doubts = state[5:8]
        self._settled = self._doubts.are_settled
        # Between usual rows the belief stays packed too, with the sensors' latest states and statistics.
        self._packed: tuple[Packing, Vector] | None = None

    def begin(self, y: Vector) -> Record:
        """Correct the prior, without the sensors that depend directly on the unknown input before."""
        return self.step_to(self.time, 0.0, self.u, y)

    def step_to(
        self, time: float, dt: float, u: Vector, y: Vector, otherwise: Mapping[int, float] | None = None
    ) -> Record:
        """Advance by `dt` to `time` under `u`, and correct with `y`. With `dt` zero, as `begin`.

        `otherwise` has another value that some inputs may have had, which the error bars then cover.
        """
        if len(self._rows) >= self.history.spacing:
            self._rows = self.history.open(self.state)
        given, readings = u.tolist(), y.tolist()
        record = None
        if dt and self._settled and not otherwise and self._inputs.are_usual(given):
            record = self._compiled_step(u, y, readings, dt) or self._plain_step(u, y, readings, dt)
        if isinstance(record, Record):
            self.u, self._applied, self._trapped = u, given, False
        elif dt:
            given = self._with_waiting(given)
            record = self._full_step(given, y, dt, time, record, otherwise or {})
        else:
            record = self._correct_only(y)
        self._rows.append((time, dt, tuple(given), tuple(readings)))
        self.time, self.started, self._count = time, True, self._count + bool(dt)
        if self._idle.is_needed and dt and not self._count % idle.WINDOW:
            self._keep_parameters_still()
        if record.cover is not None:
            self._look_into_unmoved_sensors()
        if 0.0 in readings:
            self._look_into_zeros()
        return record

    def _with_waiting(self, given: list[float]) -> list[float]:
        """An input that came with the last row, and has not been applied yet, is given too."""
        waiting = zip(given, self.u.tolist(), self._applied, strict=True)
        return [held if isnan(value) and held != last else value for value, held, last in waiting]

    def _compiled_step(self, u: Vector, y: Vector, readings: list[float], dt: float) -> Record | None:
        """As `_plain_step` in one call, if the estimator can do that and the row is a usual one."""
        if (batch := self._batch) is None or not 0 < dt <= self._longest_step:
            return None
        point, u, y = self.belief.point, np.ascontiguousarray(u, float), np.ascontiguousarray(y, float)
        if self._packed is None:
            packing = batch.estimator.packing(point.chart)
            packed = packed_with_sensors(packing, self.belief, self._sensors, self._statistics)
        else:
            packing, packed = self._packed[0], self._packed[1].copy()
        before, span = np.ascontiguousarray(point.u, float), dt / self.model.sample_time
        status, step, held_back, is_usual = take_row(
            packing.filter, batch.checks, packed, point.step, before, u, span, y
        )
        if status == NOT_INTEGRATED:
            with suppress(EvaluationError):
                status, packing, packed, step, held_back = batch.estimator.take(
                    WHOLE_STEP, self.belief, u, y, dt
                )
        if status != DONE:
            return None
        mean, std, innovation, innovation_std, expected = packing.report(packed)
        is_due = held_back and self._count >= self._doubts.next_bound_check
        if is_usual and not is_due and SUSPECT.isdisjoint(readings):
            self._packed = packing, packed
        elif judged := self._accepts(readings, innovation, innovation_std, held_back):
            (self._sensors, self._statistics), self._packed = judged, None
        else:
            return None
        self.belief = belief = packing.unpack(packed, u, step)
        return Record(belief, mean, std, True, OK, innovation, innovation_std, expected)

    def _plain_step(self, u: Vector, y: Vector, readings: list[float], dt: float) -> Record | Forecast | None:
        """The estimator's own step if the row is a usual one, and otherwise as much of it as can be used."""
        estimator, forecast = self.estimator, None
        with suppress(EvaluationError):
            predicted = predict(estimator, self.belief, u, dt)
            expected, innovation_std = estimator.expected(predicted)
            forecast = Forecast(predicted, expected, innovation_std, y - expected, None)
            held_back = estimator.keeps_bounds and estimator.is_held_back(predicted)
            if not (judged := self._accepts(readings, forecast.innovation, innovation_std, held_back)):
                return forecast
            belief = estimator.correct(predicted, y)
            mean, std = estimator.outputs(belief)
            if isfinite(mean.dot(std)):
                self.belief, (self._sensors, self._statistics), self._packed = belief, judged, None
                ok, status = status_of(estimator, belief, ())
                return Record(belief, mean, std, ok, status, forecast.innovation, innovation_std, expected)
        return forecast

    def _accepts(
        self, readings: list[float], innovation: Vector, innovation_std: Vector, held_back: bool
    ) -> tuple[list[SensorState], list[Statistics]] | None:
        """The sensors' new states and statistics, unless they or a bound call for a closer look."""
        innovations, stds = innovation.tolist(), innovation_std.tolist()
        if held_back and (
            self._count >= self._doubts.next_bound_check
            or any(abs(own) > SURPRISE * std for own, std in zip(innovations, stds, strict=True))
        ):
            return None
        sensors, statistics = self._judged()
        sensors, verdicts = self._screen.judge(sensors, readings, innovations, stds)
        if verdicts:
            return None
        if self._tests is None:
            return sensors, statistics
        statistics, alarms = self._tests(statistics, sensors, innovations, stds)
        return None if alarms else (sensors, statistics)

    def _full_step(
        self,
        given: list[float],
        y: Vector,
        dt: float,
        time: float,
        forecast: Forecast | None,
        otherwise: Mapping[int, float],
    ) -> Record:
        applied, verdicts, absences = self._inputs.judge(
            given, self._applied, self._doubts.absences, self._count
        )
        u = np.array(applied)
        # One that fails the step is not held.
        applied = [
            value if abs(value) < HUGE else last for value, last in zip(applied, self._applied, strict=True)
        ]
        state = self.state._replace(
            applied=applied, trapped=False, doubts=self._doubts._replace(absences=absences)
        )
        unknown = {**otherwise, **self._alternatives(given, applied, verdicts)}
        row = Row(self._services, state, u, y, dt, unknown)
        try:
            forecast = forecast or row.predict()
        except EvaluationError as error:
            state, record = self._recover(state, error, y, dt)
        else:
            try:
                state, record = row.correct(forecast)
            except EvaluationError as error:
                record = self._failed(error)
        self._become(state)
        self.u = np.array(applied)
        if not record.ok and self.model.variables.timed:
            record.belief = self.belief = self._caught_up(time)
        record.status += "".join(
            f"; {self.model.tags.inputs[i]}: {verdict}" for i, verdict in verdicts.items()
        )
        return record

    def _alternatives(
        self, given: list[float], applied: list[float], verdicts: Mapping[int, str]
    ) -> dict[int, float]:
        """Another value for each input that is not known. One that a rival already follows stays."""
        found = {}
        followed = dict(entry for rival in self._doubts.rivals for entry in rival.inputs)
        for i, verdict in verdicts.items():
            if verdict == AT_BOUND or isnan(applied[i]):
                continue
            if i in followed and not self._inputs.is_plausible(i, given[i], applied[i]):
                found[i] = followed[i]
            else:
                earlier = (row[2][i] for stretch in self.history.stretches for row in stretch.rows)
                found[i] = self._inputs.alternative(i, given[i], applied[i], earlier)
        return found

    def _correct_only(self, y: Vector) -> Record:
        row = Row(self._services, self.state, self.u, np.where(self._direct, nan, y), 0.0, {})
        try:
            state, record = row.correct(row.predict())
        except EvaluationError as error:
            return self._failed(error)
        self._become(state)
        return record

    def _keep_parameters_still(self) -> None:
        rows = self.history.latest(idle.WINDOW)
        with suppress(EvaluationError, np.linalg.LinAlgError):
            rest = self._doubts.rest if self._doubts.are_calm else None
            inputs, readings = [row[2] for row in rows], [row[3] for row in rows]
            estimator = self.bounds.without(self._doubts.released)
            belief, rest = self._idle(estimator, self.belief, rest, self.time, inputs, readings)
            self._become(self.state._replace(belief=belief, doubts=self._doubts._replace(rest=rest)))

    def _look_into_unmoved_sensors(self) -> None:
        """Run the model again without the sensors that have never moved, to see whether they should have."""
        unmoved = screening.unmoved_sensors(self._sensors)
        if self._is_side_run or not unmoved:
            return
        side, expected, std = self._side_run(unmoved)
        state, noise = self.state, self.estimator.sensor_std
        readings = np.array([sensor[0] for sensor in state.sensors])
        apart, moved = np.abs(readings - expected[-1]) / noise, np.abs(expected[-1] - expected[0]) / noise
        far = apart > np.maximum(LEAST_MOVEMENT, std / noise)
        at_odds = far | (apart > screening.AT_ODDS * std / noise)
        aside = [i for i in unmoved if far[i] and (moved[i] > LEAST_MOVEMENT or readings[i] == 0)]
        sensors = [
            screening.looked_into(own, i in aside) if i in unmoved else own
            for i, own in enumerate(state.sensors)
        ]
        rivals = tuple(rival for rival in state.doubts.rivals if not rival.ignores)
        if aside:
            rivals = (*side.doubts.rivals, Rival(state.belief, believes=tuple(aside)))
            state = state._replace(belief=side.belief, statistics=side.statistics, doubts=side.doubts)
        elif (at_odds | (np.abs(expected[-1] - expected[-min(len(expected), 10)]) > noise))[unmoved].any():
            # It is too early to tell, so the model goes on alone beside the estimate.
            rivals += (Rival(side.belief, ignores=tuple(unmoved), score=float((apart * far)[unmoved].max())),)
        self._become(state._replace(sensors=sensors, doubts=state.doubts._replace(rivals=rivals)))

    def _look_into_zeros(self) -> None:
        """A shut flow may rest at zero, but a noisy sensor that reads on both sides of it has died."""
        sensors = list(self._judged()[0])
        for i in [i for i, sensor in enumerate(sensors) if screening.has_settled_on_zero(sensor)]:
            if screening.reads_through_zero([row[3][i] for row in self.history.latest(idle.WINDOW)]):
                sensors[i] = screening.maybe_frozen(sensors[i])
                self._become(self.state._replace(sensors=sensors))

    def _side_run(self, without: list[int]) -> tuple[State, Matrix, Vector]:
        """The history without these sensors: its end, each row's expected readings, and the last stds."""
        side = self.fork()
        side.restore(self.history.stretches[0].start, [])
        expected, std = [], np.full(len(self._direct), nan)
        for stretch in self.history.stretches:
            for time, dt, u, readings in stretch.rows:
                y = np.array(readings)
                y[without] = nan
                record = side.step_to(time, dt, np.array(u), y)
                if record.expected is not None:
                    expected.append(record.expected.copy())
                    std[:] = record.innovation_std
        return side.state, np.array(expected or [std]), std

    def _caught_up(self, time: float) -> AnyBelief:
        """A failed step leaves the belief where it was, but the model's time must go on."""
        point = self.estimator.point(self.belief)
        if abs(self.model.time_at(point) - time) > 1e-4 * self.model.sample_time:
            with suppress(EvaluationError):
                return self.estimator.restarted(self.belief, self.model.at_time(point, time))
        return self.belief

    def _failed(self, error: EvaluationError) -> Record:
        estimator = self.bounds.without(self._doubts.released)
        return Record(self.belief, *estimator.outputs(self.belief), False, f"failed: {error}")

    def _recover(self, state: State, error: EvaluationError, y: Vector, dt: float) -> tuple[State, Record]:
        """A bad input leaves the belief as it was. One that no step can leave follows the sensors out."""
        point = self.estimator.point(self.belief)
        with suppress(EvaluationError):
            self.model.step(point, point.u, min(dt, self.model.sample_time), 1e-6)
            return state, self._failed(error)
        state = state._replace(trapped=True)
        if self._trapped and point.chart is self.estimator.prior.point.chart:
            with suppress(EvaluationError):
                afresh = state._replace(
                    belief=self.estimator.restarted(self.belief, point, with_prior=True),
                    doubts=Doubts(absences=state.doubts.absences),
                )
                row = Row(self._services, afresh, point.u, np.where(self._direct, nan, y), 0.0, {})
                after, record = row.correct(row.predict())
                if record.ok:
                    status = f"failed: {error}; following the sensors alone{record.status.removeprefix(OK)}"
                    return after, Record(record.belief, record.mean, record.std, False, status)
        return state, self._failed(error)
