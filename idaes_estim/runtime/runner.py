"""Runs any estimator: row by row, through a whole log, and back in time for a late sample."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from math import nan
from typing import Any

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.logs.codes import are_codes
from idaes_estim.runtime import idle
from idaes_estim.runtime.late_samples import BatchRows, Late, Stretch
from idaes_estim.runtime.row import Row
from idaes_estim.runtime.screening import (
    FOLLOWED,
)
from idaes_estim.runtime.state import OK, Record, Track
from idaes_estim.runtime.stepper import Stepper

LATE = "late sample applied"
TOO_LATE = "too late, set aside"
_MOST_AT_ONCE = 512
# A shorter log does not repay loading the loop, and on a first run compiling it.
_FEWEST_IN_A_BATCH = 200
_LONGEST_PAUSE = 32  # In rows, between tries at a batch.


class Runner(Stepper):
    def step(self, u: Vector, y: Vector, dt: float, late: Sequence[Late] = ()) -> Record:
        """Advance by `dt` under `u`, and correct with `y`. In both, NaN means that nothing was given."""
        record = self.step_to(self.time + dt, dt, u, y)
        return self.amend(late, record) if late else record

    def run(
        self,
        times: Vector,
        inputs: Matrix,
        samples: Matrix,
        tick: Callable[[], object] | None = None,
        late: Mapping[int, Sequence[Late]] | None = None,
        resume: bool = False,
        observer: Callable[[Record], object] | None = None,
    ) -> Track:
        """From the prior through every row. Row k holds y(k) and the input applied from then on, or NaN.

        `late` gives the samples that arrive at a row. With `resume`, row 0 is a step from the present state.
        `tick` is called after each row, and so is `observer`, with its outcome.
        """
        count, late = len(times), late or {}
        mean, std = np.empty((2, count, len(self.model.tags.outputs)))
        ok, status = np.empty(count, dtype=bool), list[str]()
        innovation, innovation_std = np.empty((2, *samples.shape))
        if not resume:
            self.reset(float(times[0]))
        track = Track(mean, std, ok, status, innovation, innovation_std)
        stops = range(count + 1) if observer else self._stops(times, inputs, samples, late)
        # Rows taken at once keep no belief between them, and history is dropped in whole stretches.
        most = min(_MOST_AT_ONCE, max(self.history.spacing, self.history.length // 8))
        k, next_try, pause = 0, 1, 1
        while k < count:
            if k >= next_try and self._settled:
                end = min(k + most, stops[bisect_left(stops, k)])
                if self._idle.is_needed:
                    end = min(end, k + idle.WINDOW - 1 - self._count % idle.WINDOW)
                if end > k:
                    done = self._run_batch(track, slice(k, end), times, inputs, samples, tick)
                    # A coarse sensor repeats itself on most rows, and each try would then be in vain.
                    k, pause = k + done, 1 if done > 2 else min(2 * pause, _LONGEST_PAUSE)
                    if k == end:
                        continue
                    next_try = k + pause
            time, u = float(times[k]), self.model.input_between(inputs[k - 1] if k else self.u, inputs[k])
            record = self.step_to(time, time - self.time, u, samples[k])
            if k in late:
                record = self.amend(late[k], record)
            mean[k], std[k], ok[k] = record.mean, record.std, record.ok
            innovation[k], innovation_std[k] = record.innovation, record.innovation_std
            status.append(record.status)
            for i, input_std in record.cover.inputs.items() if record.cover and k else ():
                track.unknown_inputs[k - 1, i] = self._applied[i], input_std
            k += 1
            if observer is not None:
                observer(record)
            if tick is not None:
                tick()
        self.u = np.where(np.isnan(inputs[-1]), self.u, inputs[-1])
        return track

    def amend(self, late: Sequence[Late], latest: Record | None = None) -> Record:
        """The present estimate as if these samples, none of them from the future, had come on time.

        `latest` is the present row's outcome, if that has not been reported yet.
        """
        measured = self.model.tags.measured
        reached = [sample for sample in late if self.history.reaches(sample.time)]
        notes = [f"{measured[s.sensor]}: {TOO_LATE}" for s in late if not self.history.reaches(s.time)]
        if not reached:
            record = latest or self._present()
        else:
            record, outcomes = self._replay(reached)
            innovations = [
                np.full(len(measured), part) for part in (record.innovation, record.innovation_std)
            ]
            for sample, outcome in outcomes:
                i, tag = sample.sensor, measured[sample.sensor]
                notes += [f"{tag}: late, {verdict}" for verdict in _verdicts_on(tag, outcome)] or [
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

    def _present(self) -> Record:
        """The estimate as it stands, with error bars that cover its rivals."""
        row = Row(self._services, self.state, self.u, np.full(len(self._direct), nan), 0.0, {})
        try:
            return row.correct(row.predict())[1]
        except EvaluationError as error:
            return self._failed(error)

    def _stops(
        self, times: Vector, inputs: Matrix, samples: Matrix, late: Mapping[int, Any]
    ) -> Sequence[int]:
        """The rows that `_run_batch` cannot take, and the end."""
        if self._batch is None or len(times) < _FEWEST_IN_A_BATCH:
            return range(len(times) + 1)
        steps = np.diff(times)
        odd = self._inputs.unusual_rows(inputs[:-1]) | ~((steps > 0) & (steps <= self._longest_step))
        odd |= ((samples[1:] == 0) | are_codes(samples[1:])).any(axis=1)
        return sorted({*(1 + np.flatnonzero(odd)).tolist(), *late, len(times)})

    def _run_batch(
        self,
        track: Track,
        rows: slice,
        times: Vector,
        inputs: Matrix,
        samples: Matrix,
        tick: Callable[[], object] | None,
    ) -> int:
        """Take as many of these rows as are usual, and return their number."""
        assert self._batch is not None
        first, before = rows.start, self.state
        steps, applied = np.diff(times[first - 1 : rows.stop]), inputs[first - 1 : rows.stop - 1]
        after, report = self._batch(before, steps, applied, samples[rows])
        if not (done := after.rows - before.rows):
            return 0
        taken = slice(first, first + done)
        added = BatchRows(times[taken], steps[:done], applied[:done], samples[taken])
        self._become(after._replace(time=float(times[first + done - 1])))
        if len(self._rows) + done < 2 * self.history.spacing:
            self._rows += added
        else:
            self.history.add(Stretch(before, added))
            self._rows = self.history.open(self.state)
        self.u = self.belief.point.u
        track.mean[taken], track.std[taken], track.innovation[taken], track.innovation_std[taken] = report
        track.ok[taken] = True
        track.status.extend([OK] * done)
        for _ in range(done if tick else 0):
            tick()  # type: ignore[misc]
        return done

    def _replay(self, late: Sequence[Late]) -> tuple[Record, list[tuple[Late, Record]]]:
        """The present row's new outcome, and that of each late sample's own row."""
        present, stretches, held = self.state, list(self.history.stretches), self.u
        waiting, outcomes = sorted(late, key=lambda sample: sample.time, reverse=True), []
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


def _verdicts_on(tag: str, outcome: Record) -> list[str]:
    """What a row's status says of one sensor's reading."""
    if not outcome.ok:
        return ["the step at its time failed, set aside"]
    notes = [
        note.removeprefix(f"{tag}: ") for note in outcome.status.split("; ") if note.startswith(f"{tag}: ")
    ]
    return [note for note in notes if note.endswith("set aside") or note == FOLLOWED]
