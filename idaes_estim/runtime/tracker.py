"""Runs any estimator along a log, many rows at a time where it has a fused step."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.runtime.late_samples import Late
from idaes_estim.runtime.runner import OK, Stepper

_MOST_AT_ONCE = 512


@dataclass(frozen=True)
class Track:
    """The outcomes along a log, a row for each sample."""

    mean: Matrix
    std: Matrix
    ok: Mask
    status: list[str]
    innovation: Matrix
    innovation_std: Matrix


class Tracker(Stepper):
    row_by_row = False  # Whether `run` must hold each row's own belief and time when it calls `tick`.

    def run(
        self,
        times: Vector,
        inputs: Matrix,
        samples: Matrix,
        tick: Callable[[], Any] | None = None,
        late: Mapping[int, Sequence[Late]] | None = None,
        resume: bool = False,
    ) -> Track:
        """From the prior through every row. Row k holds y(k) and the input applied from then on.

        `late` gives the samples that arrive at a row. With `resume`, row 0 is a step from the present state.
        """
        count, late = len(times), late or {}
        mean, std = np.empty((2, count, len(self.model.tags.outputs)))
        ok, status = np.empty(count, dtype=bool), list[str]()
        innovation, innovation_std = np.empty((2, *samples.shape))
        if not resume:
            self.reset(float(times[0]))
        track = Track(mean, std, ok, status, innovation, innovation_std)
        stops, k, reach = self._stops(times, inputs, late), 0, 1
        # Rows taken at once keep no belief between them, and history is dropped in whole stretches.
        most = min(_MOST_AT_ONCE, max(self.history.spacing, self.history.length // 8))
        while k < count:
            if k and (end := min(k + reach, stops[bisect_left(stops, k)])) > k:
                done = self._gallop(track, slice(k, end), times, inputs, samples, tick)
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
            k += 1
            if tick is not None:
                tick()
        self.u = inputs[-1].copy()
        return track

    def _stops(self, times: Vector, inputs: Matrix, late: Mapping[int, Any]) -> Sequence[int]:
        """The rows that `_gallop` cannot take, and the end."""
        if self.row_by_row or self.estimator.fused is None:
            return range(len(times) + 1)
        self.estimator.fused.expect(len(times))
        odd = self._screen.doubts_inputs(inputs[:-1]) | ~self.estimator.fused.covers(np.diff(times))
        return sorted({*(1 + np.flatnonzero(odd)).tolist(), *late, len(times)})

    def _gallop(
        self,
        track: Track,
        rows: slice,
        times: Vector,
        inputs: Matrix,
        samples: Matrix,
        tick: Callable[[], Any] | None,
    ) -> int:
        """As `_leap`, on rows that are filtered in one call and screened after. Returns how many it took."""
        fused, first = self.estimator.fused, rows.start
        assert fused is not None
        steps, applied = np.diff(times[first - 1 : rows.stop]), inputs[first - 1 : rows.stop - 1]
        frames = fused.run(self.belief, steps, applied, samples[rows])
        mean, std, misses, spread, _ = (part.T for part in fused.report(frames.T))
        usual = slice(first, first + len(frames))
        done, habits = self._screen.judge_rows(self._habits, samples[usual], misses, spread, times[usual])
        if not done:
            return 0
        if len(self._rows) >= self.history.spacing:
            self._rows = self.history.open(self.state)
        parts = times[usual], steps, applied, samples[usual]
        self._rows += zip(*(part[:done].tolist() for part in parts), strict=True)
        self.u, self._habits, self._trapped = applied[done - 1], habits, False
        self.time, _, self._applied, _ = self._rows[-1]
        self.belief = fused.belief(frames[done - 1].copy(), self.belief, self.u)
        taken = slice(first, first + done)
        track.mean[taken], track.std[taken], track.ok[taken] = mean[:done], std[:done], True
        track.innovation[taken], track.innovation_std[taken] = misses[:done], spread[:done]
        track.status.extend([OK] * done)
        for _ in range(done if tick else 0):
            tick()  # type: ignore[misc]
        return done
