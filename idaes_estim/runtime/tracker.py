"""Runs any estimator along a log, many rows at a time where it has a fused step."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.runtime import idle
from idaes_estim.runtime.late_samples import Late
from idaes_estim.runtime.runner import Stepper
from idaes_estim.runtime.state import OK, Record, Track

_MOST_AT_ONCE = 512


class Tracker(Stepper):
    def run(
        self,
        times: Vector,
        inputs: Matrix,
        samples: Matrix,
        tick: Callable[[], Any] | None = None,
        late: Mapping[int, Sequence[Late]] | None = None,
        resume: bool = False,
        observer: Callable[[Record], Any] | None = None,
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
        stops = range(count + 1) if observer or self.row_by_row else self._stops(times, inputs, late)
        # Rows taken at once keep no belief between them, and history is dropped in whole stretches.
        most = min(_MOST_AT_ONCE, max(self.history.spacing, self.history.length // 8))
        k, reach = 0, 1
        while k < count:
            end = min(k + reach, stops[bisect_left(stops, k)])
            if self._idle.is_needed:
                end = min(end, k + idle.WINDOW - 1 - self._count % idle.WINDOW)
            if k and end > k and self._settled:
                done = self._run_batch(track, slice(k, end), times, inputs, samples, tick)
                # Rows past a surprise were worked out in vain, so after one the stride starts short again.
                k, reach = k + done, min(2 * reach, most) if k + done == end else 1
                if k == end:
                    continue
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

    row_by_row = False  # Whether every row must go through `step_to`.

    def _stops(self, times: Vector, inputs: Matrix, late: Mapping[int, Any]) -> Sequence[int]:
        """The rows that `_run_batch` cannot take, and the end."""
        if self.estimator.fused is None:
            return range(len(times) + 1)
        self.estimator.fused.expect(len(times))
        odd = self._inputs.unusual_rows(inputs[:-1]) | ~self.estimator.fused.covers(np.diff(times))
        return sorted({*(1 + np.flatnonzero(odd)).tolist(), *late, len(times)})

    def _run_batch(
        self,
        track: Track,
        rows: slice,
        times: Vector,
        inputs: Matrix,
        samples: Matrix,
        tick: Callable[[], Any] | None,
    ) -> int:
        """As `_fused_step`, on rows that are filtered in one call and then judged. Returns their number."""
        fused, first = self.estimator.fused, rows.start
        assert fused is not None
        steps, applied = np.diff(times[first - 1 : rows.stop]), inputs[first - 1 : rows.stop - 1]
        frames = fused.run(self.belief, steps, applied, samples[rows])
        mean, std, innovation, innovation_std, _ = (part.T for part in fused.report(frames.T))
        usual = slice(first, first + len(frames))
        held_back = frames[:, fused.places["pull"]].any(axis=1)
        sensors, statistics, done = self._sensors, self._statistics, 0
        for readings, innovations, stds, held in zip(
            *(part.tolist() for part in (samples[usual], innovation, innovation_std, held_back)), strict=True
        ):
            judged, verdicts = self._screen.judge(sensors, readings, innovations, stds)
            tested = self._if_unremarkable(statistics, judged, innovations, stds, held, self._count + done)
            if verdicts or tested is None:
                break
            sensors, statistics, done = judged, tested, done + 1
        if not done:
            return 0
        if len(self._rows) >= self.history.spacing:
            self._rows = self.history.open(self.state)
        parts = times[usual], steps, applied, samples[usual]
        self._rows += zip(*(part[:done].tolist() for part in parts), strict=True)
        self.u, self._sensors, self._statistics, self._trapped = applied[done - 1], sensors, statistics, False
        self.time, _, self._applied, _ = self._rows[-1]
        self._count += done
        self.belief = fused.belief(frames[done - 1].copy(), self.belief, self.u)
        taken = slice(first, first + done)
        track.mean[taken], track.std[taken], track.ok[taken] = mean[:done], std[:done], True
        track.innovation[taken], track.innovation_std[taken] = innovation[:done], innovation_std[:done]
        track.status.extend([OK] * done)
        for _ in range(done if tick else 0):
            tick()  # type: ignore[misc]
        return done
