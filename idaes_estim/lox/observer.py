"""A trained observer at work, sample by sample, on NumPy alone. Values are in the tags' units."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import listing
from idaes_estim.lox import maps
from idaes_estim.lox.calibration import RECENT, Calibration
from idaes_estim.lox.maps import Weights
from idaes_estim.lox.records import Scaling
from idaes_estim.records import stored_as

WARMING_UP = "warming up"
OUTSIDE = "outside the training range"
SILENT = "unsampled for longer than was validated"
MISFIT = "the sensors stray further from the forecasts than in validation"
FILTER = "filter state"

# How far a value may pass its range in training, as a share of that range.
_INPUT_MARGIN, _SENSOR_MARGIN, _FILTER_MARGIN = 0.02, 0.1, 0.3
# The sensors misfit past this mean square innovation, or this multiple of the largest drift in validation.
_SURPRISE_LIMIT, _DRIFT_LIMIT = 4.0, 1.3


@dataclass(frozen=True)
class Names:
    """`tags` starts with the sensors."""

    inputs: list[str]
    measured: list[str]
    tags: list[str]


@stored_as("lox fit")
class Fit(NamedTuple):
    """Running means of the innovations."""

    surprise: float  # Of the squares, over their variances.
    drift: tuple[float, ...]  # Of each sensor's innovation.
    inflation: float = 1.0  # What variances are multiplied by. It is one while both are as in validation.
    offset: float = 0.0  # The square of the largest drift since then, fading as `inflation` does.


@stored_as("lox state")
class State(NamedTuple):
    """Never changed in place. All but `u` is scaled."""

    z: Vector
    w: Vector
    clipped: Vector
    u: Vector  # The input last held, and the same scaled.
    v: Vector
    y: Vector  # The samples that z holds, with forecasts for those that are missing.
    age: int  # Samples since the first reading, or -1 before it.
    silent: tuple[int, ...]  # For each sensor, the samples since its last reading,
    stale: tuple[float, ...]  # and how many of those before still weigh on z.
    doubt: float  # One or more outside the trained range, and fading afterwards.
    fit: Fit
    outside: tuple[str, ...]
    owed: float  # The part of a sample by which time is ahead of z.


def _with_margin(extent: Matrix, margin: float) -> list[list[float]]:
    """The middle of each range, and half of its width with the margin."""
    return np.array([extent.mean(axis=0), (0.5 + margin) * (extent[1] - extent[0]) + 1e-12]).T.tolist()


def _beyond(
    names: list[str], values: list[float], ranges: list[list[float]]
) -> tuple[tuple[str, ...], float]:
    """Those outside their ranges, and the furthest one's distance from the middle, in half widths."""
    found: tuple[str, ...] = ()
    furthest = 0.0
    for name, value, (middle, half) in zip(names, values, ranges, strict=True):
        if abs(value - middle) > half:
            found, furthest = (*found, name), max(furthest, min(abs(value - middle) / half, 10.0))
    return found, furthest


def _table(knots: Vector, rows: Matrix, first: Vector) -> Matrix:
    """A row for each whole number from 0 to the last knot."""
    points, columns = np.arange(knots[-1] + 1), np.vstack([first, rows]).T
    return np.array([np.interp(points, np.append(0, knots), column) for column in columns]).T


class Observer:
    """`bounds` are rows of the lowest and highest value that each tag can have."""

    def __init__(
        self, names: Names, weights: Weights, scaling: Scaling, calibration: Calibration, bounds: Matrix
    ) -> None:
        self.names, self.weights, self.scaling = names, weights, scaling
        self.calibration, self.bounds = calibration, bounds
        self.warm_up, self.longest_silence = int(calibration.warm_up[0]), int(calibration.silences[-1])
        self._count = count = len(names.tags)
        self._u_centre, self._u_size = scaling.u
        self._y_centre, self._y_size = scaling.y
        self._x_centre, self._x_size = scaling.x
        self._inputs = _with_margin(calibration.u_range, _INPUT_MARGIN)
        self._sensors = _with_margin(calibration.y_range, _SENSOR_MARGIN)
        self._filter = _with_margin(calibration.w_range, _FILTER_MARGIN)
        self._filter_names = [FILTER] * len(self._filter)
        self._drift = np.vstack([np.sqrt(calibration.by_age[-1, count:]), calibration.drift]).T.tolist()
        self._by_age = _table(calibration.ages, calibration.by_age, calibration.by_age[0])
        self._by_silence = [
            _table(calibration.silences, rows, 0 * rows[0]) for rows in calibration.by_silence
        ]
        # With nothing to go by, an error bar is half of the range that the tag covered in training.
        self._unknown = np.ptp(np.hstack([calibration.x_range, calibration.y_range]), axis=0) ** 2 / 4
        self._fade = max(float(weights.decay.max()), math.exp(-3 / self.warm_up))
        low, high = calibration.x_range * self._x_size + self._x_centre
        self._lowest, self._highest = (
            np.maximum(2 * low - high, bounds[0]),
            np.minimum(2 * high - low, bounds[1]),
        )
        self.settled_std = np.sqrt(self._by_age[-1, :count]) * self._x_size

    def start(self, y: Vector | None = None, u: Vector | None = None) -> State:
        """Before any reading. `y` and `u` are guesses, by default the middle of training."""
        sensors = len(self._y_centre)
        scaled = np.zeros(sensors) if y is None else np.clip(self._scaled(y), *self.calibration.y_range)
        u = self._u_centre if u is None else u
        z = np.append(scaled, 1.0) @ self.weights.start
        v = np.clip((u - self._u_centre) / self._u_size, -1, 1)
        w, clipped = maps.whiten(np, self.weights, z)
        zeros = (0.0,) * sensors
        return State(z, w, clipped, u, v, scaled, -1, (1,) * sensors, zeros, 0.0, Fit(1.0, zeros), (), 0.0)

    def predict(self, state: State, u: Vector, samples: float) -> State:
        """After `u` has been held for that many samples, to the nearest whole one, with no readings."""
        owed = state.owed + samples
        steps = round(owed)
        v = (u - self._u_centre) / self._u_size
        outside, floor = _beyond(self.names.inputs, v.tolist(), self._inputs)
        if outside:
            v = np.clip(v, -2.0, 2.0)
        if state.age < 0 or not steps:
            return state._replace(u=u, owed=owed - steps, outside=outside, doubt=max(state.doubt, floor))
        z, clipped, y, w, weights = state.z, state.clipped, state.y, state.w, self.weights
        # Past the longest silence the result is in full doubt, so more steps would add nothing.
        for _ in range(min(steps, 2 * self.longest_silence)):
            z, y = maps.advance(np, weights, z, clipped, v)
            z += y @ weights.gain
            w, clipped = maps.whiten(np, weights, z)
        silent, stale = tuple([count + steps for count in state.silent]), state.stale
        if max(stale):
            # Where a sensor was read, the weight of its earlier silence has faded by a sample.
            stale = tuple(
                weight if count else weight * self._fade * (weight > 0.5)
                for weight, count in zip(stale, state.silent, strict=True)
            )
        doubt = max(state.doubt * self._fade**steps if state.doubt > 1e-4 else 0.0, floor)
        age = state.age + steps
        return State(z, w, clipped, u, v, y, age, silent, stale, doubt, state.fit, outside, owed - steps)

    def expected(self, state: State) -> tuple[Vector, Vector]:
        """What each sensor will read, and the standard deviation of that, its noise included."""
        variance = self._variance(state, 1)[self._count :]
        if state.fit.inflation > 1:
            variance = variance * max(state.fit.surprise, 1.0)
        return state.y * self._y_size + self._y_centre, np.sqrt(variance) * self._y_size

    def correct(self, state: State, readings: Vector) -> State:
        """Put readings in the place of their forecasts. A NaN leaves the forecast there."""
        y, fit = self._scaled(readings), state.fit
        values = y.tolist()
        seen = [value == value for value in values]
        outside, floor = _beyond(self.names.measured, values, self._sensors)
        if outside:
            # One absurd reading would otherwise take the filter hundreds of samples to forget.
            middle, half = np.array(self._sensors).T
            y = np.clip(y, middle - 3 * half, middle + 3 * half)
        if not all(seen):
            y = np.where(seen, y, state.y)
        outside, doubt = state.outside + outside, max(state.doubt, floor)
        if state.age < 0:
            if not any(seen):
                return state
            z, age = np.append(y, 1.0) @ self.weights.start, 0
            # The start was learned with every sensor read.
            doubt = doubt if all(seen) else max(doubt, 1.0)
        else:
            innovation = y - state.y
            z, age = state.z + innovation @ self.weights.gain, state.age
            if any(seen):
                fit = self._fit(
                    fit, (innovation / np.sqrt(self._variance(state, 1)[self._count :])).tolist(), seen
                )
        w, clipped = maps.whiten(np, self.weights, z)
        if not outside and _beyond(self._filter_names, w.tolist(), self._filter)[0]:
            outside, doubt = (FILTER,), max(doubt, 1.0)
        silent, stale, longest = state.silent, state.stale, self.longest_silence
        if max(silent) > 1:
            stale = tuple(
                min(weight + max(count - 1, 0), longest) if read else weight
                for weight, count, read in zip(stale, silent, seen, strict=True)
            )
            doubt = max(doubt, 1.0) if max(silent) > longest + 1 else doubt
        silent = tuple([0 if read else count for count, read in zip(silent, seen, strict=True)])
        return State(z, w, clipped, state.u, state.v, y, age, silent, stale, doubt, fit, outside, state.owed)

    def conceding(self, state: State, innovations: dict[int, float]) -> State:
        """The same estimate, with error bars wide enough for these innovations."""
        variance = self._variance(state, 1)[self._count :]
        surprise = max(
            (innovation / self._y_size[i]) ** 2 / variance[i] for i, innovation in innovations.items()
        )
        return state._replace(
            fit=state.fit._replace(surprise=max(state.fit.surprise, min(surprise / 4, 1e12)))
        )

    def outputs(self, state: State) -> tuple[Vector, Vector]:
        """The mean and standard deviation of each tag."""
        x = maps.estimate(np, self.weights, state.w, state.clipped, state.v) * self._x_size + self._x_centre
        variance = self._variance(state, 0)[: self._count]
        if state.fit.inflation > 1:
            # The plant is not the one trained on. Any tag may be as far off as the sensors are, and further.
            doubtful = np.maximum(variance * state.fit.inflation, 4 * state.fit.offset)
            variance = np.maximum(variance, np.minimum(doubtful, self._unknown[: self._count]))
        return np.minimum(np.maximum(x, self._lowest), self._highest), np.sqrt(variance) * self._x_size

    def notes(self, state: State) -> str:
        """What a status should add, each part led by a semicolon."""
        notes = ""
        if state.outside:
            notes += f"; {OUTSIDE}: {listing(state.outside)}"
        elif state.age < self.warm_up or state.doubt > 0.05:
            notes += f"; {WARMING_UP}"
        if max(state.silent) > self.longest_silence:
            silent = zip(self.names.measured, state.silent, strict=True)
            notes += f"; {SILENT}: {listing(tag for tag, count in silent if count > self.longest_silence)}"
        return f"{notes}; {MISFIT}" if state.fit.inflation > 1 else notes

    def _scaled(self, y: Vector) -> Vector:
        return (y - self._y_centre) / self._y_size

    def _fit(self, fit: Fit, innovations: list[float], seen: list[bool]) -> Fit:
        """`innovations` are in standard deviations. Each is capped, so one spike is no misfit."""
        limit = 5 * math.sqrt(max(fit.surprise, 1.0))
        total, inflation, drifts = 0.0, 1.0, []
        for innovation, read, drift, (std, usual, largest) in zip(
            innovations, seen, fit.drift, self._drift, strict=True
        ):
            if read:
                innovation = min(max(innovation, -limit), limit)
                total += innovation * innovation
                drift += RECENT * (innovation * std - drift)
            if abs(drift) > _DRIFT_LIMIT * largest:
                inflation = max(inflation, (drift / usual) ** 2)
            drifts.append(drift)
        surprise = fit.surprise + RECENT * (total / sum(seen) - fit.surprise)
        inflation = max(inflation, surprise) if surprise > _SURPRISE_LIMIT else inflation
        if inflation == 1 and fit.inflation < _SURPRISE_LIMIT:
            return Fit(surprise, tuple(drifts))
        # A plant that differs agrees with the forecasts now and then, so the verdict is slow to lift.
        fade = max(1 - RECENT, math.exp(-1 / self.warm_up))
        offset = max(fit.offset * fade, *(drift * drift for drift in drifts))
        return Fit(surprise, tuple(drifts), max(inflation, fit.inflation * fade), offset)

    def _variance(self, state: State, excused: int) -> Vector:
        """Of the tags and the forecasts. A forecast is `excused` the one sample that it is for."""
        if state.age < 0:
            return self._unknown
        variance = self._by_age[min(state.age, len(self._by_age) - 1)]
        if max(state.silent) > excused or max(state.stale):
            longest = self.longest_silence
            lacks = [
                min(round(weight) + (count if count > excused else 0), longest)
                for weight, count in zip(state.stale, state.silent, strict=True)
            ]
            alone = sum(table[lack] for table, lack in zip(self._by_silence, lacks, strict=False))
            # Two silent sensors may cost more than the sum of each, but no more than all of them.
            together = self._by_silence[-1][sorted(lacks)[-2] if len(lacks) > 1 else 0]
            variance = variance + np.maximum(alone, together)
            if max(state.silent) > longest:
                variance = np.maximum(variance, self._unknown)
        return variance + state.doubt**2 * self._unknown if state.doubt else variance
