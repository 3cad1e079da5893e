"""Running any estimator on a plant with dead time.

The rows of the log are rewritten as the plant felt them: there is one more wherever a delayed input switches,
and a delayed reading goes in at the time that it tells of. An ordinary runner filters those rows as far as
all their readings are in. The present estimate is a copy of it, run through the remaining rows.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from math import isnan, nan
from typing import Any, Self

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.dae import HUGE
from idaes_estim.model.dead_time import InputHistory
from idaes_estim.runtime.late_samples import Late, Stretch
from idaes_estim.runtime.runner import Runner
from idaes_estim.runtime.screening import ERROR_CODE, GATE, SURPRISE
from idaes_estim.runtime.state import OK, Cover, InTransit, Record, State
from idaes_estim.runtime.stepper import RunnerOptions

# The inputs from before the first row are looked into for this many rows at most. A difference of so much in
# the sum of squared standardised innovations decides between the flowsheet's and the first row's.
_OPEN_START_ROWS, _DECISIVE = 200, 12.0

Pending = tuple[float, list[float]]  # A time, and the readings that tell of it.


def runner_for(estimator: Estimator, time: float = 0.0, options: RunnerOptions | None = None) -> Runner:
    return (Runner if estimator.model.dead_time is None else DelayedRunner)(estimator, time, options)


class DelayedRunner(Runner):
    """Its own state and history are those of the log's rows, so late samples and checkpoints work as usual.

    `on_settled` is called with the outcome and the readings of each row that `settled` takes. After a late
    sample it is called again from an earlier time.
    """

    def __init__(self, estimator: Estimator, time: float = 0.0, options: RunnerOptions | None = None) -> None:
        options, inputs = options or RunnerOptions(), estimator.model.tags.inputs
        assert estimator.model.dead_time is not None
        self._delays = estimator.model.dead_time
        self._doubts_start = np.array([options.screening and t not in options.trusted for t in inputs], bool)
        self.on_settled: Callable[[Record, list[float]], object] | None = None
        # Inputs are screened when they are given, and not again when they are felt.
        ranges = {tag: limits for tag, limits in options.valid_range.items() if tag not in inputs}
        self.settled = Runner(
            estimator, time, replace(options, valid_range=ranges, trusted=[*options.trusted, *inputs])
        )
        super().__init__(estimator, time, options)

    @property
    def state(self) -> State:
        in_transit = InTransit(self.settled.state, self._given, self._otherwise, tuple(self._pending))
        return super().state._replace(in_transit=in_transit)

    def restore(self, state: State, stretches: Sequence[Stretch]) -> None:
        if state.in_transit is None:
            rest = InputHistory.at_rest(
                state.time, np.where(np.isnan(state.applied), self.model.start.u, state.applied)
            )
            in_transit, earlier = InTransit(state, rest, rest, ()), []
        else:
            in_transit = state.in_transit
            earlier = self.settled.history.until(in_transit.settled.time) if stretches else []
        settled, self._given, self._otherwise, pending = in_transit
        self.settled.restore(settled, earlier)
        self._pending: list[Pending] = list(pending)
        self._front: Runner | None = None  # The copy of `settled` that has been run up to the present.
        self._arrived: list[Late] = []  # The present row's delayed readings, if they were used.
        super().restore(state, stretches)

    def fork(self) -> Self:
        other = copy(self)
        other.settled, other.on_settled = self.settled.fork(), None
        return Runner.fork(other)

    def step_to(
        self, time: float, dt: float, u: Vector, y: Vector, otherwise: Mapping[int, float] | None = None
    ) -> Record:
        state = self.state
        if len(self._rows) >= self.history.spacing:
            self._rows = self.history.open(state)
        try:
            return self._step(time, dt, u, y)
        except BaseException:
            # An interrupt must not leave a part of the step taken.
            held = self.u
            self.restore(state, self.history.until(state.time))
            self.u = held
            raise

    def _step(self, time: float, dt: float, u: Vector, y: Vector) -> Record:
        given, readings, before = self._with_waiting(u.tolist()), y.tolist(), self.time
        applied, verdicts, absences, unknown = self._applied, dict[int, str](), self._doubts.absences, {}
        if dt:
            applied, verdicts, absences = self._inputs.judge(given, applied, absences, self._count)
            for i in (i for i, value in enumerate(applied) if not abs(value) < HUGE):
                applied[i], verdicts[i] = float(self._given.values[-1, i]), ERROR_CODE
            unknown = self._alternatives(given, applied, verdicts)
            self._send(time, np.array(applied), unknown)
        else:
            self._add_row(time)
            if not self._count:  # A simulation knows the inputs before its first row.
                known = np.isfinite(u) & (self._delays.inputs > 0)
                known[self._delays.ramped] = False
                applied = np.where(known, u, applied).tolist()
                self._start_with(np.where(known, u, self._given.values[0]))
        read_at = self._place(time, readings)
        outcomes = self._catch_up(time)
        if self._start_is_open() and self._is_worth_a_look(outcomes, read_at) and self._decide_start():
            outcomes = self._catch_up(time)

        front = (self._front or self.settled).state
        doubts = front.doubts._replace(absences=absences)
        self._become(front._replace(time=time, applied=applied, rows=self._count + bool(dt), doubts=doubts))
        self._rows.append((time, dt, given, readings))
        self.u, self.started = np.array(applied) if dt else self.u, True
        record = self._as_logged(outcomes, before, read_at, readings)
        record.status += "".join(f"; {self.model.tags.inputs[i]}: {text}" for i, text in verdicts.items())
        if unknown or record.cover:
            stds = {i: abs(value - applied[i]) for i, value in unknown.items()}
            record.cover = replace(record.cover or Cover(), inputs=stds)
        return record

    def amend(self, late: Sequence[Late], latest: Record | None = None) -> Record:
        record = super().amend(late, latest)
        if latest is None or record is not latest:
            shifted = [s._replace(time=s.time - float(self._delays.sensors[s.sensor])) for s in record.late]
            record.late = list(dict.fromkeys([*shifted, *(self._arrived if latest else ())]))
        record.input_history = self._given
        return record

    def settle(self) -> None:
        """Take the remaining rows as they are, since the log has ended."""
        self._settle_until(np.inf)

    def _stops(
        self, times: Vector, inputs: Matrix, samples: Matrix, late: Mapping[int, Any]
    ) -> Sequence[int]:
        return range(len(times) + 1)

    def _send(self, time: float, u: Vector, unknown: Mapping[int, float]) -> None:
        """Add a step to the inputs on their way, and its pieces to the rows."""
        other = u.copy()
        other[list(unknown)] = list(unknown.values())
        if not self._count:
            # Before the first row, an input may have been as in the flowsheet or as in that row.
            doubted = self._doubts_start & (self._delays.inputs > 0) & np.isnan(self._applied)
            self._otherwise = self._otherwise.starting_with(np.where(doubted, u, self._given.values[0]))
        self._given, self._otherwise = (
            self._delays.needed_from(history, self.settled.time).extended(time, value)
            for history, value in ((self._given, u), (self._otherwise, other))
        )
        for piece in self._delays.pieces(self._given, self.time, time):
            self._pending.append((piece.end, [nan] * len(self._delays.sensors)))

    def _add_row(self, time: float) -> int:
        """The place of the row at that time, which is made if there is none."""
        slack = self._delays.slack(time)
        k = bisect_left(self._pending, time - slack, key=lambda row: row[0])
        if k == len(self._pending) or self._pending[k][0] > time + slack:
            self._pending.insert(k, (time, [nan] * len(self._delays.sensors)))
        return k

    def _place(self, time: float, readings: list[float]) -> dict[int, float]:
        """Put each reading in its row, and return those rows' times. One from before the start is dropped."""
        read_at = {}
        for i, (value, delay) in enumerate(zip(readings, self._delays.sensors.tolist(), strict=True)):
            if isnan(value) or time - delay < self.settled.time - self._delays.slack(time):
                continue
            k = self._add_row(time - delay) if delay else len(self._pending) - 1
            read_at[i], row = self._pending[k]
            self._pending[k] = read_at[i], [*row[:i], value, *row[i + 1 :]]
            if self._front is not None and read_at[i] <= self._front.time:
                self._front = None
        return read_at

    def _catch_up(self, time: float) -> dict[float, Record]:
        """Bring the estimate to the present, and return the outcome of each row that this took."""
        outcomes = self._settle_until(time - self._delays.sensors.max(initial=0.0) + self._delays.slack(time))
        if not self._pending:
            self._front = None
            return outcomes
        if self._front is None or self._front.time < self.settled.time:
            self._front, rows = self.settled.fork(), self._pending
        else:
            rows = [row for row in self._pending if row[0] > self._front.time]
        for row in rows or self._pending[-1:]:
            outcomes[row[0]] = self._take(self._front, row, self._given, self._otherwise)
        return outcomes

    def _settle_until(self, time: float) -> dict[float, Record]:
        outcomes = {}
        while self._pending and (row := self._pending[0])[0] <= time:
            outcomes[row[0]] = record = self._take(self.settled, row, self._given, self._otherwise)
            del self._pending[0]
            if self.on_settled is not None:
                self.on_settled(record, row[1])
        return outcomes

    def _take(self, runner: Runner, row: Pending, given: InputHistory, otherwise: InputHistory) -> Record:
        time, readings = row
        u, other = self._delays.felt(given, time), self._delays.felt(otherwise, time)
        unknown = {i: b for i, (a, b) in enumerate(zip(u.tolist(), other.tolist(), strict=True)) if a != b}
        return runner.step_to(time, max(time - runner.time, 0.0), u, np.array(readings), unknown)

    def _as_logged(
        self, outcomes: dict[float, Record], before: float, read_at: dict[int, float], readings: list[float]
    ) -> Record:
        """The present row's outcome, with what became of its readings in the rows that they tell of."""
        record, count = copy(outcomes[max(outcomes)]), len(readings)
        notes, self._arrived = record.status.split("; "), []
        innovation, std = np.full(count, record.innovation), np.full(count, record.innovation_std)
        for i, time in read_at.items():
            if not self._delays.sensors[i]:
                continue
            own, tag = outcomes[time], self.model.tags.measured[i]
            innovation[i], std[i] = (np.full(count, part)[i] for part in (own.innovation, own.innovation_std))
            notes += [note for note in own.status.split("; ") if note.startswith(f"{tag}: ")]
            if own.expected is None:
                notes.append(f"{tag}: the step at its time failed, set aside")
            elif not isnan(innovation[i]):
                self._arrived.append(Late(i, time, readings[i]))
        lost = [
            own for time, own in outcomes.items() if time > before and not own.ok and own.expected is None
        ]
        if lost and record.ok:
            record.ok, record.expected, notes[0] = False, None, lost[0].status.split("; ")[0]
        record.innovation, record.innovation_std = innovation, std
        record.late, record.input_history = self._arrived, self._given
        record.status = "; ".join(dict.fromkeys(notes)) or OK
        return record

    # The inputs from before the first row.

    def _start_is_open(self) -> bool:
        start = self.settled.history.stretches[0].start
        return (
            self._count < _OPEN_START_ROWS
            and not start.rows
            and start.time == self._given.times[0] == self._otherwise.times[0]
            and bool((self._given.values[0] != self._otherwise.values[0]).any())
        )

    def _is_worth_a_look(self, outcomes: dict[float, Record], read_at: dict[int, float]) -> bool:
        """A look takes all rows again, so after the first few it waits for a surprise, or for a tenth row."""
        if read_at and (self._count < 10 or not self._count % 10):
            return True
        return any(
            not abs(np.full(len(self._delays.sensors), own.innovation / own.innovation_std)[i]) < SURPRISE
            for i, own in ((i, outcomes[time]) for i, time in read_at.items())
        )

    def _decide_start(self) -> bool:
        """Whether the readings so far decide it. If so, all rows are to be taken again without that doubt."""
        start, stretches = self.settled.history.stretches[0].start, self.settled.history.stretches
        rows = [(row[0], list(row[3])) for stretch in stretches for row in stretch.rows] + self._pending
        other = self._given.starting_with(self._otherwise.values[0])
        gain = self._misfit(start, rows, self._given) - self._misfit(start, rows, other)
        if abs(gain) < _DECISIVE:
            return False
        self._start_with((other if gain > 0 else self._given).values[0])
        self._pending, self._front = rows, None
        self.settled.restore(start, [])
        return True

    def _start_with(self, u: Vector) -> None:
        self._given, self._otherwise = self._given.starting_with(u), self._otherwise.starting_with(u)

    def _misfit(self, start: State, rows: list[Pending], given: InputHistory) -> float:
        runner, total = self.settled.fork(), 0.0
        runner.restore(start, [])
        for row in rows:
            if (record := self._take(runner, row, given, given)).expected is not None:
                errors = (np.array(row[1]) - record.expected) / record.innovation_std
                total += float(np.nansum(np.minimum(np.abs(errors), 2 * GATE) ** 2))
        return total
