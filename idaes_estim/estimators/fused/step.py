"""Running the fused step, on one row or on many."""

from collections.abc import Callable
from operator import itemgetter

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.estimators.fused.equations import Design, Equations
from idaes_estim.estimators.fused.native import Loop, compile_loop
from idaes_estim.estimators.kalman import Extra, Linearised
from idaes_estim.model.chart import Point
from idaes_estim.model.integrators.dormand_prince import STABLE_SPAN
from idaes_estim.model.integrators.stepping import FEW_TANGENTS, MOST_EXPLICIT_TRIES
from idaes_estim.model.kernel import Kernel

_MOST_TRIES = 200
_LONGEST_STEP = 20  # In samples.
_MOST_WATCHED, _MOST_SENSORS, _MOST_JOINT_NOISE = 200, 12, 5
# Compiling takes a second or two, and saves about 25 microseconds on each of these rows and later ones.
_ROWS_WORTH_COMPILING = 20_000


def _longest_explicit(design: Design) -> float:
    return MOST_EXPLICIT_TRIES * STABLE_SPAN / design.fastest_rate


def can_fuse(design: Design) -> bool:
    chart, extension = design.chart, design.extension
    small = len(chart.states) <= FEW_TANGENTS and len(design.watched) <= _MOST_WATCHED
    if not (small and 0 < len(design.sensor_mean) <= _MOST_SENSORS) or chart.jumps.any():
        return False
    if extension is not None:
        sizes = [batch.shifts.shape[1] for batch in extension.weigher.batches]
        if not extension.weigher.in_fixed_order or max(sizes, default=0) > _MOST_JOINT_NOISE:
            return False
    unknowns = chart.subsystem(chart.express(design.watched.quantities))[1]
    return not len(unknowns) and _longest_explicit(design) > 3


class FusedStep:
    """A frame holds all that a step gives; `places` says where."""

    def __init__(self, design: Design, sample_time: float) -> None:
        equations = Equations(design)
        self.places, self._design, self._sample_time = equations.places, design, sample_time
        self._begin = begin = Kernel([equations.carried, equations.row], [equations.begun])
        self._carried: Vector = begin.inputs[0]
        self._row: Vector = begin.inputs[1]
        self._attempt = Kernel([equations.work], equations.tried, reading=begin.outputs)
        self._finish = Kernel(
            [equations.carried, equations.row, equations.work],
            [equations.frame],
            reading=begin.inputs + begin.outputs,
        )
        self._frame, self._step = self._finish.outputs[0], _chained(begin, self._attempt, self._finish)
        self._n = n = len(design.chart.states)
        self._views = [self._carried[self.places[name]] for name in ("x", "share", "pull")]
        self._views.append(self._carried[self.places["cov"]].reshape(n, n))
        self._u, self._y = np.split(self._row[1:], [len(design.chart.jumps)])
        self._x, self._cov, self._values, self._slopes, self._share, self._pull = (
            self.places[name] for name in ("x", "cov", "values", "slopes", "share", "pull")
        )

        self._rows_expected = 0
        self._longest = sample_time * min(_LONGEST_STEP, _longest_explicit(design) * 0.4)
        # From a frame: the tags' means and stds, and the sensors' misses, spreads and expected readings.
        self.report = itemgetter(
            *(self.places[name] for name in ("mean", "std", "misses", "spread", "expected"))
        )
        self._loop: Loop = self._interpret

    def __call__(self, belief: Linearised, u: Vector, y: Vector, dt: float) -> Vector | None:
        """The step's frame, or None if it was not a usual one."""
        if dt > self._longest or not self._load(belief):
            return None
        self._row[0], self._u[:], self._y[:] = dt / self._sample_time, u, y
        return self._frame.copy() if self._step() else None

    @property
    def is_native(self) -> bool:
        return self._loop != self._interpret

    def covers(self, dt: Vector) -> Mask:
        return (dt > 0) & (dt <= self._longest)

    def expect(self, rows: int) -> None:
        """Say how many rows are coming, so that the loop is compiled once that pays."""
        before, self._rows_expected = self._rows_expected, self._rows_expected + rows
        if before < _ROWS_WORTH_COMPILING <= self._rows_expected:
            functions = [kernel.function for kernel in (self._begin, self._attempt, self._finish)]
            self._loop = compile_loop(functions, _MOST_TRIES) or self._interpret

    def run(self, belief: Linearised, dt: Vector, inputs: Matrix, samples: Matrix) -> Matrix:
        """The frames of these rows, up to the first step that is not a usual one."""
        rows = np.column_stack([dt / self._sample_time, inputs, samples])
        frames = np.empty((len(rows), len(self._frame)))
        return frames[
            : self._loop(self._carried, np.ascontiguousarray(rows), frames) if self._load(belief) else 0
        ]

    def belief(self, frame: Vector, before: Linearised, u: Vector) -> Linearised:
        """It keeps views of `frame`."""
        n, point = self._n, before.point
        extra = before.extra and Extra(frame[self._share], frame[self._pull])
        return Linearised(
            Point(point.chart, frame[self._x], point.z, u, frame[0]),
            frame[self._cov].reshape(n, n),
            frame[self._values],
            frame[self._slopes].reshape(-1, n),
            extra,
        )

    def _load(self, belief: Linearised) -> bool:
        point, (x, share, pull, cov) = belief.point, self._views
        if point.chart is not self._design.chart:
            return False
        self._carried[0], x[:], cov[:] = point.step, point.x, belief.cov
        if belief.extra:
            share[:], pull[:] = belief.extra.share, belief.extra.pull
        return True

    def _interpret(self, carried: Vector, rows: Matrix, frames: Matrix) -> int:
        frame, row, step = self._frame.data, self._row.data, self._step
        into, following, source, target = (
            carried.data,
            frame[: len(carried)],
            rows.ravel().data,
            frames.ravel().data,
        )
        width, length = len(row), len(frame)
        for k in range(len(rows)):
            row[:] = source[k * width : (k + 1) * width]
            if not step():
                return k
            target[k * length : (k + 1) * length], into[:] = frame, following
        return len(rows)


def _chained(begin: Kernel, attempt: Kernel, finish: Kernel) -> Callable[[], bool]:
    """One step, which returns whether it was a usual one. Memory views cost less to index than arrays."""
    work, tried, frame = (kernel.outputs[0].data for kernel in (begin, attempt, finish))
    start, advance, end = begin.run, attempt.run, finish.run

    def step() -> bool:
        start()
        for _ in range(_MOST_TRIES):
            if not work[0] > 0:
                break
            advance()
            work[:] = tried
        end()
        return frame[-1] == 1

    return step
