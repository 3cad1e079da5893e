"""Offset-free control: what the estimator keeps having to correct is expected to go on.

At a steady state the estimate satisfies x = f(x, u) + drift and the sensors read h(x) + offset, exactly.
A controller that predicts with both is then right about the sensors, however wrong its model is.

Between the readings of a slow sensor the estimator does not know of the drift, so its estimate is a sawtooth.
Each sensor therefore has a share of the drift, and what that share has built up since the sensor's last
reading is added to the estimate before the controller plans from it.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dead_time import InputHistory, Piece
from idaes_estim.runtime.late_samples import Late

# A step within this share of the sample time counts as one sample.
_JITTER = 0.01
# The most that one reading of a slow sensor counts, so that its noise is still averaged.
_MOST_GAIN = 0.5
# A correction counts up to this many standard deviations, plus twice the one before it if that agrees.
_USUAL_STDS = 4.0
# Keeps the drift finite in a mode whose response cancels over the time between two readings.
_RIDGE = 0.05
_HISTORY = 5000


@dataclass(slots=True)
class Situation:
    """What a controller is told at one sample."""

    time: float
    point: Point
    cov: Matrix | None  # None where the state is known.
    u: Vector  # The input until now.
    residual: Vector  # Each sensor's reading less its estimate; NaN if it was not sampled.
    fitted: Vector | None = None  # What the estimate says that each sensor reads.
    sensor_variance: Vector | None = None
    late: Sequence[Late] = ()
    history: InputHistory | None = None  # With dead time, the inputs that have been given.


@dataclass(frozen=True)
class Learnt:
    """What has been learnt, in the flowsheet's units, so that it can go to another compilation or a file."""

    states: list[str]
    sensors: list[str]
    arrays: dict[str, np.ndarray]


class OffsetFree:
    """Averages the drift and the offsets over about `memory` samples."""

    def __init__(self, model: CompiledModel, memory: float, learnt: Learnt | None = None) -> None:
        self._model, self._gain = model, 1 / memory if memory else 0.0
        n, m = model.n_states, len(model.tags.measured)
        self.drift, self.offset = np.zeros(len(model.start.x)), np.zeros(m)
        self._waiting = learnt if memory else None  # Until the first situation says which states are in use.
        self._last: Situation | None = None
        self._spacing = 1.0
        self._least_variance = np.full(n, np.inf)
        self._shares = np.zeros((m, n))
        # By sensor, the estimate's error for a unit of its share. None while all are read at every sample.
        self._responses: np.ndarray | None = None
        self._ages = np.zeros(m)  # In samples, since each sensor's last reading.
        self._last_surprises, self._last_residuals = np.zeros((max(m, 1), n)), np.zeros(m)
        self._fitted: deque[tuple[float, Vector]] = deque(maxlen=_HISTORY)

    def update(self, now: Situation) -> Point:
        """Learn from this sample, and return the point to plan from."""
        if not self._gain:
            return now.point
        if self._waiting is not None:
            self._restore(self._waiting, now)
        n, last = self._model.n_states, self._last
        variance = np.ones(n) if now.cov is None else now.cov.diagonal()[:n] + 1e-300
        # While the estimator is still narrowing its prior, its corrections say little about the model.
        trust = np.minimum(variance / self._least_variance, 1.0) ** 2
        self._last, self._least_variance = now, np.minimum(variance, self._least_variance)
        if last is None or now.time < last.time:
            self._responses = None
            self._fitted.clear()
            return now.point
        read = np.isfinite(now.residual)
        for sample in now.late:
            read[sample.sensor] = True
        samples = (now.time - last.time) / self._model.sample_time
        self._ages += samples
        gains = np.minimum(self._gain * self._ages, max(_MOST_GAIN, self._gain))
        # Over a pause, unlike a slow but regular step, the inputs may have been anything.
        paused, self._spacing = samples > 1.5 * max(self._spacing, 1.0), samples or self._spacing
        try:
            if last.point.chart is not now.point.chart:
                self._forget_drift()
            elif paused:
                self._responses = None
            elif now.cov is None or (self._responses is None and read.all()):
                self._learn_from_all(last, now, samples, trust)
                gains = np.minimum(gains, self._gain)
            elif samples or now.late:
                self._learn_by_sensor(last, now, samples, read, gains[:, None] * trust)
            self._ages[read] = 0.0
            return self._learn_offsets(now, gains)
        except EvaluationError:
            self._responses = None
            return now.point

    def drift_over(self, start: Point, u: Vector, samples: float) -> Vector:
        """What the drift adds up to in a step of one sample or less."""
        n, drift = self._model.n_states, self.drift * samples
        if samples < 1 - _JITTER and drift.any():
            drift[:n] = np.linalg.lstsq(self._per_sample(start, u, samples), self.drift[:n])[0]
        return drift

    def learnt(self) -> Learnt | None:
        if self._last is None:
            return self._waiting
        model, n, point = self._model, self._model.n_states, self._last.point
        scale = point.chart.scale[:n]
        arrays = {
            "drift": self.drift[:n] * scale,
            "offset": self.offset.copy(),
            "shares": self._shares * scale,
            "ages": self._ages.copy(),
            "least_variance": self._least_variance * scale**2,
            "state": point.x[:n] * scale,
            "input": point.u.copy(),
            "timing": np.array([self._last.time, self._spacing]),
        }
        if model.dead_time is not None:  # The readings on their way will be set against these.
            since = self._last.time - model.dead_time.sensors.max(initial=0.0) - model.sample_time
            arrays["fitted"] = np.array([[time, *fitted] for time, fitted in self._fitted if time >= since])
        if self._responses is not None:
            arrays["responses"] = self._responses * scale[:, None] / scale
        return Learnt(model.state_names(point.chart)[:n], list(model.tags.measured), arrays)

    def _restore(self, learnt: Learnt, now: Situation) -> None:
        model, n, arrays, point = self._model, self._model.n_states, learnt.arrays, now.point
        self._waiting, states, scale = None, model.state_names(point.chart)[:n], point.chart.scale[:n]
        offsets = dict(zip(learnt.sensors, arrays["offset"].tolist(), strict=True))
        self.offset = np.array([offsets.get(tag, 0.0) for tag in model.tags.measured])
        if sorted(states) != sorted(learnt.states):
            return
        order = [learnt.states.index(name) for name in states]
        self.drift[:n] = arrays["drift"][order] / scale
        self._least_variance = arrays["least_variance"][order] / scale**2
        if learnt.sensors != model.tags.measured or len(arrays["input"]) != len(point.u):
            return
        self._shares, self._ages = arrays["shares"][:, order] / scale, arrays["ages"].copy()
        self._fitted.extend((float(row[0]), row[1:]) for row in arrays.get("fitted", ()))
        if "responses" in arrays:
            self._responses = arrays["responses"][:, order][:, :, order] / scale[:, None] * scale
        time, self._spacing = arrays["timing"].tolist()
        x = np.append(arrays["state"][order] / scale, point.x[n:])
        before = Point(point.chart, x, point.z, arrays["input"])
        self._last = Situation(time, before, None, before.u, np.nan * self.offset)

    def _forget_drift(self) -> None:
        self.drift, self._shares, self._responses = 0 * self.drift, 0 * self._shares, None

    def _start_of_step(self, last: Situation, now: Situation) -> Point:
        """With the newest parameters, so that an error which they have taken up is not counted twice."""
        model, n = self._model, self._model.n_states
        start = last.point
        if n < (end := len(start.x) - model.variables.n_known):
            start = start.moved_to(np.concatenate([start.x[:n], now.point.x[n:end], start.x[end:]]))
        return model.at_time(start, model.time_at(now.point) - (now.time - last.time))

    def _pieces(self, last: Situation, now: Situation) -> list[Piece]:
        if now.history is None or self._model.dead_time is None:
            return [Piece(now.time, now.time - last.time, now.point.u)]
        return self._model.dead_time.pieces(now.history, last.time, now.time)

    def _learn_from_all(self, last: Situation, now: Situation, samples: float, trust: Vector) -> None:
        """The usual case, in which every sensor has been read, or the state is known."""
        if not samples:
            return
        n, start = self._model.n_states, self._start_of_step(last, now)
        expected = start
        for _, dt, u in self._pieces(last, now):
            expected = self._model.step(expected, u, dt, 1e-7)
        if expected.chart is not now.point.chart:
            return self._forget_drift()
        correction = (now.point.x - expected.x)[:n]
        if abs(samples - 1) < _JITTER:
            surprise = correction / samples - self.drift[:n]
        else:
            surprise = self._per_sample(start, now.point.u, samples) @ correction - self.drift[:n]
        variance = np.zeros(n) if now.cov is None else self._least_variance
        believed = _believed(surprise, self._last_surprises[0], variance)
        self._last_surprises[:] = surprise
        self.drift[:n] += self._gain * min(samples, 1.0) * trust * believed

    def _learn_by_sensor(
        self, last: Situation, now: Situation, samples: float, read: Mask, gains: Matrix
    ) -> None:
        """Some sensors have been silent. A correction is set against the shares of those that caused it."""
        assert now.cov is not None and now.sensor_variance is not None
        model, n, start = self._model, self._model.n_states, self._start_of_step(last, now)
        identity, m = np.eye(n), len(read)
        F: Matrix = identity
        push: Matrix = 0 * identity
        expected = start
        if samples:
            tolerance = np.full(len(start.x), 1e-7)
            for _, dt, u in self._pieces(last, now):
                expected, jacobian = model.linearize_step(expected, u, dt, tolerance)
                F = jacobian[:n, :n] @ F
            usual = abs(samples - 1) < _JITTER
            push = samples * identity
            if not usual:
                push = np.linalg.pinv(self._per_sample(start, now.point.u, samples)).astype(float)
        if expected.chart is not now.point.chart:
            return self._forget_drift()
        H = model.tags.readout.linearize(now.point)[2][:m]
        PH = now.cov @ H.T
        K = np.nan_to_num(PH[:n] / (now.sensor_variance + 1e-300))
        # How much of each state's correction is owed to each sensor.
        influence = np.abs(K * PH[:n]).T + 1e-300
        if self._responses is None:
            self._responses = np.zeros((m, n, n))
            self._shares += influence / influence.sum(axis=0) * (self.drift[:n] - self._shares.sum(axis=0))
        responses = F[:n, :n] @ self._responses + push
        on_time = np.isfinite(now.residual)
        after = (identity - K[:, on_time] @ H[on_time, :n]) @ responses
        after[read] = 0.0
        foreseen = np.einsum("sij,sj->i", responses - after, self._shares)
        surprise = (now.point.x - expected.x)[:n] - foreseen
        for i in np.flatnonzero(read):
            own = _believed(surprise, self._last_surprises[i], self._least_variance)
            own, V = own * influence[i] / influence[read].sum(axis=0), responses[i]
            self._shares[i] += gains[i] * np.linalg.solve(V.T @ V + _RIDGE * identity, V.T @ own)
        self._last_surprises[read] = surprise
        self.drift[:n] = self._shares.sum(axis=0)
        self._responses = None if read.all() else after

    def _learn_offsets(self, now: Situation, gains: Vector) -> Point:
        point, residual, fitted = now.point, now.residual, now.fitted
        if fitted is None or now.sensor_variance is None:
            return point
        if self._responses is not None:
            x, readout = point.x.copy(), self._model.tags.readout
            x[: self._model.n_states] += np.einsum("sij,sj->i", self._responses, self._shares)
            point, values = readout.values(point.moved_to(x))
            shift = (values - readout.values(now.point)[1])[: len(fitted)]
            residual, fitted = residual - shift, fitted + shift
        self._fitted.append((now.time, fitted))
        if now.late:
            residual = residual.copy()
            for sample in now.late:
                residual[sample.sensor] = sample.value - self._fitted_at(sample.time)[sample.sensor]
        surprise = residual - self.offset
        seen = surprise == surprise
        change = gains * _believed(surprise, self._last_residuals, now.sensor_variance)
        np.add(self.offset, change, out=self.offset, where=seen)
        np.copyto(self._last_residuals, surprise, where=seen)
        return point

    def _fitted_at(self, time: float) -> Vector:
        """What the controller took the sensors' values to be at that time; NaN if it was not running."""
        later = None
        for then, fitted in reversed(self._fitted):
            if then <= time + 1e-6 * self._model.sample_time:
                if later is None or later[0] == then:
                    return fitted
                return fitted + (later[1] - fitted) * (time - then) / (later[0] - then)
            later = then, fitted
        return np.nan * self.offset

    def _per_sample(self, start: Point, u: Vector, samples: float) -> Matrix:
        """A steady push that adds up to c over `samples` gives (I - F(1)) / (I - F(samples)) c in one."""
        model, n = self._model, self._model.n_states
        tolerance = np.full(len(start.x), 1e-7)
        one, all_ = (
            np.eye(n) - model.linearize_step(start, u, span * model.sample_time, tolerance)[1][:n, :n]
            for span in (1.0, samples)
        )
        # In this form it holds for an integrator too, where both are singular.
        return np.eye(n) / samples + (one - all_ / samples) @ np.linalg.pinv(all_, 1e-5)


def _believed(surprise: Vector, before: Vector, variance: Vector) -> Vector:
    """A lone jump is a spike or a step in the state. Only what comes again is an error of the model."""
    usual, again = _USUAL_STDS * np.sqrt(variance), 2 * before
    return np.minimum(np.maximum(surprise, np.minimum(again, 0.0) - usual), np.maximum(again, 0.0) + usual)
