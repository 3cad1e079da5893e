"""Runs any estimator from sample to sample, on screened data, and keeps its state whole on failure."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.estimators.base import Estimator
from idaes_estim.logs.codes import ERROR_CODES, OVERFLOW
from idaes_estim.model.dae import HUGE, usable
from idaes_estim.runtime.inflation import Widener
from idaes_estim.runtime.late_samples import History, Late, Row, State, Stretch
from idaes_estim.runtime.screening import FOLLOWED, NEW_SENSOR, WILD, Screen

OK = "ok"
LATE = "late sample applied"
TOO_LATE = "too late, set aside"

# Process noise is added at the end of a step, so a gap of more samples than this is crossed in parts.
_LONGEST_STRIDE = 100
_MOST_STRIDES = 200


def strides(dt: float, sample_time: float) -> int:
    return min(math.ceil(dt / (_LONGEST_STRIDE * sample_time)), _MOST_STRIDES)


@dataclass(frozen=True)
class TrackerOptions:
    """Infinities and readings outside `valid_range` are set aside even without `screening`."""

    screening: bool = True
    valid_range: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    trusted: Sequence[str] = ()  # Tags that are not screened.
    history: int = 5000  # The number of rows that a late sample can reach back.


@dataclass(slots=True)
class Record:
    """The outcome of one sample. After a failure it holds the last good estimate."""

    belief: Any
    mean: Vector
    std: Vector
    ok: bool
    status: str
    innovation: Vector | float = math.nan  # Each sample used, less what was expected, and that one's std.
    innovation_std: Vector | float = math.nan
    expected: Vector | None = None  # What the sensors were expected to read; None if no step was made.
    late: Sequence[Late] = ()  # The late samples that this step applied, for offset-free control.


class Stepper:
    """Holds the running belief, the time, and the input last applied (NaN while that is unknown)."""

    def __init__(
        self, estimator: Estimator, time: float = 0.0, options: TrackerOptions | None = None
    ) -> None:
        self.estimator, self.model = estimator, estimator.model
        self.options = options = options or TrackerOptions()
        tags = self.model.tags
        self._prior = estimator.start()
        self._direct = self.model.responds(tags.readout)[1][: len(tags.measured)]
        trusted = options.trusted if options.screening else [*tags.measured, *tags.inputs]
        self._screen, self._widen = Screen(estimator, options.valid_range, trusted), Widener(estimator)
        self.history = History(options.history, len(self.model.start.x), self.model.sample_time)
        self.reset(time)

    def reset(self, time: float) -> None:
        tags, estimator = self.model.tags, self.estimator
        if self.model.variables.timed:
            estimator.prior = replace(estimator.prior, point=self.model.at_time(estimator.prior.point, time))
            self._prior = estimator.start()
        self.u = np.full(len(tags.inputs), np.nan)
        self.restore(State(self._prior, time, self.u.tolist(), [NEW_SENSOR] * len(tags.measured), False), [])
        self.started = False

    @property
    def state(self) -> State:
        return State(self.belief, self.time, self._applied, self._habits, self._trapped)

    def restore(self, state: State, stretches: Sequence[Stretch]) -> None:
        """Go on from `state`, to which the `stretches` of history lead."""
        self.belief, self.time, self._applied, self._habits, self._trapped = state
        self.history.replace(stretches)
        self._rows, self.started = self.history.open(state), True

    def begin(self, y: Vector) -> Record:
        """Correct the prior, without the sensors that depend directly on the unknown input before."""
        return self.step_to(self.time, 0.0, self.u, y)

    def step(self, u: Vector, y: Vector, dt: float, late: Sequence[Late] = ()) -> Record:
        """Advance by `dt` under `u`, and correct with `y`, in which NaN means not sampled."""
        record = self.step_to(self.time + dt, dt, u, y)
        return self.amend(late, record) if late else record

    def step_to(self, time: float, dt: float, u: Vector, y: Vector) -> Record:
        """As `step`, for a caller who knows the new time without rounding. With `dt` zero, as `begin`."""
        if len(self._rows) >= self.history.spacing:
            self._rows = self.history.open(self.state)
        given, readings = u.tolist(), y.tolist()
        self._rows.append((time, dt, given, readings))
        self.time, self.started = time, True
        if not dt:
            y = np.where(self._direct, np.nan, y)
            return self._finish(self.belief, y, y.tolist())
        notes = ""
        if (
            self._screen.inputs_have_ranges
            or not ERROR_CODES.isdisjoint(given)
            or math.hypot(*given) >= OVERFLOW
        ):
            u, notes = self._screen_inputs(given)
            given = u.tolist()
        self.u, self._applied = u, given
        record = self._leap(u, y, readings, dt)
        if record is None:
            try:
                predicted = self._predict(self.belief, u, given, dt)
            except EvaluationError as error:
                record = self._recover(error, y, dt)
            else:
                self._trapped = False
                record = self._finish(predicted, y, readings)
        if not record.ok and self.model.variables.timed:
            record.belief = self.belief = self._caught_up()
        if notes:
            record.status += notes
        return record

    def amend(self, late: Sequence[Late], latest: Record | None = None) -> Record:
        """The present estimate as if these samples, none of them from the future, had come on time.

        `latest` is the present row's outcome, if that has not been reported yet.
        """
        measured = self.model.tags.measured
        reached = [sample for sample in late if self.history.reaches(sample.time)]
        notes = [f"{measured[s.sensor]}: {TOO_LATE}" for s in late if not self.history.reaches(s.time)]
        record = latest or Record(self.belief, *self.estimator.outputs(self.belief), True, OK)
        if reached:
            record, outcomes = self._replay(reached)
            innovations = [
                np.full(len(measured), part) for part in (record.innovation, record.innovation_std)
            ]
            for sample, outcome in outcomes:
                i, tag = sample.sensor, measured[sample.sensor]
                verdicts = [note for note in outcome.status.split("; ") if note.startswith(f"{tag}: ")]
                if not outcome.ok:
                    verdicts = [f"{tag}: the step at its time failed, set aside"]
                notes += [note.replace(f"{tag}: ", f"{tag}: late, ", 1) for note in verdicts] or [
                    f"{tag}: {LATE}"
                ]
                if outcome.ok and np.isnan(innovations[0][i]):
                    for part, own in zip(
                        innovations, (outcome.innovation, outcome.innovation_std), strict=True
                    ):
                        part[i] = np.asarray(own)[i]
            record.innovation, record.innovation_std = innovations
            record.late = [
                sample
                for sample, outcome in outcomes
                if outcome.ok and np.isfinite(np.asarray(outcome.innovation)[sample.sensor])
            ]
        record.status = "; ".join([record.status, *dict.fromkeys(notes)])
        return record

    def _caught_up(self) -> Any:
        """A failed step leaves the belief where it was, but the model's time must go on."""
        point, cov = self.estimator.to_gaussian(self.belief)
        if abs(self.model.time_at(point) - self.time) > 1e-4 * self.model.sample_time:
            with suppress(EvaluationError):
                return self.estimator.from_gaussian(self.model.at_time(point, self.time), cov)
        return self.belief

    def _leap(self, u: Vector, y: Vector, readings: list[float], dt: float) -> Record | None:
        """The fused step, if there is one and nothing unusual turns up in it."""
        fused, before, status = self.estimator.fused, self.belief, OK
        if fused is None:
            return None
        frame = fused(before, u, y, dt)
        # A wild reading may be what made the step unusual. One without readings can still judge it.
        if (judged := fused(before, u, np.nan * y, dt) if frame is None else frame) is None:
            return None
        mean, std, misses, spread, expected = fused.report(judged)
        if frame is None:
            misses = y - expected
        habits, verdicts = self._screen.judge(
            self._habits, readings, misses.tolist(), spread.tolist(), self.time
        )
        if verdicts:
            y, status = y.copy(), self._status(verdicts)
            y[list(verdicts)] = np.nan
            if FOLLOWED in verdicts.values() or (frame := fused(before, u, y, dt)) is None:
                return None
            mean, std, misses, *_ = fused.report(frame)
        elif frame is None:
            return None
        self._habits, self._trapped = habits, False
        self.belief = belief = fused.belief(frame, before, u)
        return Record(belief, mean, std, True, status, misses, spread, expected)

    def _status(self, verdicts: Mapping[int, str]) -> str:
        return "; ".join([OK, *(f"{self.model.tags.measured[i]}: {v}" for i, v in verdicts.items())])

    def _replay(self, late: Sequence[Late]) -> tuple[Record, list[tuple[Late, Record]]]:
        """The present row's new outcome, and that of each late sample's own row."""
        present, stretches, held = self.state, list(self.history.stretches), self.u
        waiting, outcomes = sorted(late, key=lambda sample: sample.time, reverse=True), []
        rows: list[Row]
        try:
            start, rows = self.history.rewind(late, len(self._direct))
            self.restore(start, self.history.stretches)
            for time, dt, u, readings in rows:
                record = self.step_to(time, dt, np.array(u), np.array(readings))
                while waiting and waiting[-1].time <= time + self.history.slack(time):
                    outcomes.append((waiting.pop(), record))
        except BaseException:
            # An interrupt must not leave the estimator in the past.
            self.restore(present, stretches)
            raise
        finally:
            self.u = held
        return record, outcomes

    def _screen_inputs(self, given: list[float]) -> tuple[Vector, str]:
        u, notes = np.array(given), ""
        for i, verdict in self._screen.judge_inputs(given, self._applied).items():
            u[i] = self._applied[i]
            notes += f"; {self.model.tags.inputs[i]}: {verdict}"
        return u, notes

    def _predict(self, belief: Any, u: Vector, given: list[float], dt: float) -> Any:
        if not math.hypot(*given) < HUGE:
            names = [tag for tag, value in zip(self.model.tags.inputs, u, strict=True) if not usable(value)]
            raise EvaluationError(f"the input {listing(names)} is not a usable number")
        if dt <= _LONGEST_STRIDE * self.model.sample_time:
            return self.estimator.predict(belief, u, dt)
        count, before = strides(dt, self.model.sample_time), self.estimator.to_gaussian(belief)[0].u
        for part in self.model.inputs_by_stride(before, u, count):
            belief = self.estimator.predict(belief, part, dt / count)
        return belief

    def _finish(self, predicted: Any, y: Vector, readings: list[float]) -> Record:
        try:
            expected, spread = self.estimator.expected(predicted)
            misses = y - expected
            habits, verdicts = self._screen.judge(
                self._habits, readings, misses.tolist(), spread.tolist(), self.time
            )
            if verdicts:
                record = self._correct_screened(predicted, y, misses, verdicts)
            else:
                record = self._accept(self.estimator.correct(predicted, y), True, OK)
        except EvaluationError as error:
            return self._failed(error)
        self._habits = habits
        record.innovation, record.innovation_std, record.expected = misses, spread, expected
        return record

    def _correct_screened(
        self, predicted: Any, y: Vector, misses: Vector, verdicts: dict[int, str]
    ) -> Record:
        """Blanks the `misses` of the readings that it sets aside."""
        followed = {i: float(misses[i]) for i, verdict in verdicts.items() if verdict == FOLLOWED}
        aside = [i for i in verdicts if i not in followed]
        y = y.copy()
        y[aside] = misses[aside] = np.nan
        try:
            opened = self._widen(predicted, followed) if followed else predicted
            return self._accept(self.estimator.correct(opened, y), True, self._status(verdicts))
        except EvaluationError:
            if not followed:
                raise
        # The model has no state that would give such a reading.
        return self._correct_screened(predicted, y, misses, verdicts | dict.fromkeys(followed, WILD))

    def _accept(self, belief: Any, ok: bool, status: str) -> Record:
        mean, std = self.estimator.outputs(belief)
        if not math.isfinite(mean.dot(std)):
            raise EvaluationError("the estimate is not finite")
        self.belief = belief
        if (remark := self.estimator.remark(belief)) is not None:
            ok = ok and remark[0]
            status = (
                f"{status}; {remark[1]}" if remark[0] else f"failed: {remark[1]}{status.removeprefix(OK)}"
            )
        return Record(belief, mean, std, ok, status)

    def _failed(self, error: EvaluationError) -> Record:
        return Record(self.belief, *self.estimator.outputs(self.belief), False, f"failed: {error}")

    def _recover(self, error: EvaluationError, y: Vector, dt: float) -> Record:
        """A bad input leaves the belief as it was. One that no step can leave follows the sensors out."""
        point, cov = self.estimator.to_gaussian(self.belief)
        try:
            self.model.step(point, point.u, min(dt, self.model.sample_time), 1e-6)
            self._trapped = False
        except EvaluationError:
            was_trapped, self._trapped = self._trapped, True
            if was_trapped and point.chart is self.estimator.prior.point.chart:
                try:
                    widened = self.estimator.from_gaussian(point, cov + self.estimator.prior.cov)
                    y = np.where(self._direct, np.nan, y)
                    record = self._finish(widened, y, y.tolist())
                    if record.ok:
                        notes = record.status.removeprefix(OK)
                        status = f"failed: {error}; following the sensors alone{notes}"
                        return Record(record.belief, record.mean, record.std, False, status)
                except EvaluationError:
                    pass
        return self._failed(error)
