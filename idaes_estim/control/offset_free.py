"""Offset-free control: what the estimator keeps having to correct is expected to go on.

At a steady state the estimate satisfies x = f(x, u) + drift and the sensors read h(x) + offset, exactly.
A controller that predicts with both is then right about the sensors, however wrong its model is.
"""

from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel

# A step within this share of the sample time counts as one sample.
_JITTER = 0.01


@dataclass(frozen=True)
class Situation:
    """What a controller is told at one sample."""

    time: float
    point: Point
    cov: Matrix | None  # None where the state is known.
    u: Vector  # The input until now.
    residual: Vector  # Each sensor's reading less its estimate; NaN if it was not sampled.


class Mismatch:
    """Averages the drift and the offsets over about `memory` samples."""

    def __init__(self, model: CompiledModel, memory: float) -> None:
        self._model, self._gain = model, 1 / memory if memory else 0.0
        self.drift, self.offset = np.zeros(len(model.start.x)), np.zeros(len(model.tags.measured))
        self._last: Situation | None = None
        self._spacing = 1.0
        self._least_variance = np.full(model.n_states, np.inf)

    def learn(self, now: Situation) -> None:
        model, n, last = self._model, self._model.n_states, self._last
        variance = np.ones(n) if now.cov is None else now.cov.diagonal()[:n] + 1e-300
        # While the estimator is still narrowing its prior, its corrections say little about the model.
        trust = np.minimum(variance / self._least_variance, 1.0) ** 2
        self._last, self._least_variance = now, np.minimum(variance, self._least_variance)
        if last is None or not self._gain or now.time <= last.time:
            return
        samples = (now.time - last.time) / model.sample_time
        # Over a pause, unlike a slow but regular step, the inputs may have been anything.
        paused, self._spacing = samples > 1.5 * max(self._spacing, 1.0), samples
        gain = self._gain * min(samples, 1.0)
        if last.point.chart is not now.point.chart:
            self.drift = 0 * self.drift
        elif not paused:
            # With the newest parameters, so that an error which they have taken up is not counted twice.
            start = last.point.moved_to(np.append(last.point.x[:n], now.point.x[n:]))
            start = model.at_time(start, model.time_at(now.point) - (now.time - last.time))
            try:
                expected = model.step(start, now.point.u, now.time - last.time, 1e-7)
                if expected.chart is now.point.chart:
                    miss = self._per_sample((now.point.x - expected.x)[:n], start, now.point.u, samples)
                    self.drift[:n] += gain * trust * (miss - self.drift[:n])
                else:
                    self.drift = 0 * self.drift
            except EvaluationError:
                return
        self.offset += gain * np.nan_to_num(now.residual - self.offset)

    def _per_sample(self, miss: Vector, start: Point, u: Vector, samples: float) -> Vector:
        """A steady push that gives `miss` over `samples` gives (I - F(1)) / (I - F(samples)) of it in one."""
        if abs(samples - 1) < _JITTER:
            return miss / samples
        model, n = self._model, len(miss)
        tolerance = np.full(len(start.x), 1e-7)
        one, all_ = (
            np.eye(n) - model.linearize_step(start, u, span * model.sample_time, tolerance)[1][:n, :n]
            for span in (1.0, samples)
        )
        # In this form it holds for an integrator too, where both are singular.
        return miss / samples + (one - all_ / samples) @ np.linalg.pinv(all_, 1e-5) @ miss
