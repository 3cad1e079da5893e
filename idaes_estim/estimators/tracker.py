"""Runs any estimator from sample to sample, and keeps its state whole when a step fails."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.dae import usable

OK = "ok"

# Process noise is added at the end of a step, so a gap of more samples than this is crossed in parts.
_LONGEST_STRIDE = 100
_MOST_STRIDES = 200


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


@dataclass(frozen=True)
class Track:
    """The outcomes along a log, a row for each sample."""

    mean: Matrix
    std: Matrix
    ok: Mask
    status: list[str]
    innovation: Matrix
    innovation_std: Matrix


class Tracker:
    """Holds the running belief, the time, and the input last applied (NaN while that is unknown)."""

    def __init__(self, estimator: Estimator, time: float = 0.0) -> None:
        self.estimator, self.model = estimator, estimator.model
        self._prior = estimator.start()
        self._direct = self.model.responds(self.model.tags.readout)[1][: len(self.model.tags.measured)]
        self.reset(time)

    def reset(self, time: float) -> None:
        self.belief, self.time, self._trapped = self._prior, time, False
        self.u = np.full(len(self.model.tags.inputs), np.nan)

    def begin(self, y: Vector) -> Record:
        """Correct the prior. The input before is unknown, so sensors that depend on it directly are left out."""
        return self._finish(self.belief, np.where(self._direct, np.nan, y))

    def step(self, u: Vector, y: Vector, dt: float) -> Record:
        """Advance by `dt` under `u`, and correct with `y`, in which NaN means not sampled."""
        self.time += dt
        self.u = u
        try:
            predicted = self._predict(self.belief, u, dt)
        except EvaluationError as error:
            return self._recover(error, y, dt)
        self._trapped = False
        return self._finish(predicted, y)

    def run(
        self, times: Vector, inputs: Matrix, samples: Matrix, tick: Callable[[], Any] | None = None
    ) -> Track:
        """From the prior through every row. Row k holds y(k) and the input applied from then on."""
        count = len(times)
        mean, std = np.empty((2, count, len(self.model.tags.outputs)))
        ok, status = np.empty(count, dtype=bool), []
        innovation, innovation_std = np.empty((2, *samples.shape))
        self.reset(float(times[0]))
        for k, dt in enumerate([0.0, *np.diff(times).tolist()]):
            record = self.step(inputs[k - 1], samples[k], dt) if k else self.begin(samples[0])
            mean[k], std[k], ok[k] = record.mean, record.std, record.ok
            innovation[k], innovation_std[k] = record.innovation, record.innovation_std
            status.append(record.status)
            if tick is not None:
                tick()
        self.time, self.u = float(times[-1]), inputs[-1].copy()
        return Track(mean, std, ok, status, innovation, innovation_std)

    def _predict(self, belief: Any, u: Vector, dt: float) -> Any:
        if not usable(u):
            names = [tag for tag, value in zip(self.model.tags.inputs, u, strict=True) if not usable(value)]
            raise EvaluationError(f"the input {listing(names)} is not a usable number")
        strides = min(math.ceil(dt / (_LONGEST_STRIDE * self.model.sample_time)), _MOST_STRIDES)
        for _ in range(strides):
            belief = self.estimator.predict(belief, u, dt / strides)
        return belief

    def _finish(self, predicted: Any, y: Vector) -> Record:
        status = OK
        if np.isinf(y).any():
            wild = [tag for tag, value in zip(self.model.tags.measured, y, strict=True) if np.isinf(value)]
            y, status = (
                np.where(np.isinf(y), np.nan, y),
                "; ".join([OK, *(f"{tag}: infinite" for tag in wild)]),
            )
        try:
            expected, spread = self.estimator.expected(predicted)
            record = self._accept(self.estimator.correct(predicted, y), True, status)
            record.innovation, record.innovation_std = y - expected, spread
            return record
        except EvaluationError as error:
            return self._failed(error)

    def _accept(self, belief: Any, ok: bool, status: str) -> Record:
        mean, std = self.estimator.outputs(belief)
        if not math.isfinite(mean.dot(std)):
            raise EvaluationError("the estimate is not finite")
        self.belief = belief
        return Record(belief, mean, std, ok, status)

    def _failed(self, error: EvaluationError) -> Record:
        return Record(self.belief, *self.estimator.outputs(self.belief), False, f"failed: {error}")

    def _recover(self, error: EvaluationError, y: Vector, dt: float) -> Record:
        """A bad input leaves the belief as it was. A belief that no step can leave follows the sensors out."""
        point, cov = self.estimator.to_gaussian(self.belief)
        try:
            self.model.step(point, point.u, min(dt, self.model.sample_time), 1e-6)
            self._trapped = False
        except EvaluationError:
            was_trapped, self._trapped = self._trapped, True
            if was_trapped and point.chart is self.estimator.prior.point.chart:
                try:
                    widened = self.estimator.from_gaussian(point, cov + self.estimator.prior.cov)
                    corrected = self.estimator.correct(
                        widened, np.where(np.isinf(y) | self._direct, np.nan, y)
                    )
                    return self._accept(corrected, False, f"failed: {error}; following the sensors alone")
                except EvaluationError:
                    pass
        return self._failed(error)
