"""Deciding which readings to believe, from what the estimator expected and how each sensor has behaved."""

from collections.abc import Collection, Mapping
from math import inf, isinf, nan, sqrt
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.estimators.base import Estimator
from idaes_estim.logs.codes import ERROR_CODES, OVERFLOW, are_codes
from idaes_estim.model.dae import HUGE
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.setting import Spread

INFINITE = "infinite, set aside"
OUT_OF_RANGE = "out of range, set aside"
ERROR_CODE = "error code, set aside"
OUTAGE = "outage at zero, set aside"
FROZEN = "frozen, set aside"
WILD = "wild value, set aside"
FOLLOWED = "lasting change, followed"

# In standard deviations. Gaussian noise passes it once in 1.7 million samples.
GATE = 5.0
# So many readings in a row may be wild. The next shows that the estimate is at fault, if it is like them.
_PATIENCE = 3
# A slow sensor gets one more reading, once this many sample times have passed.
_LONGEST_WAIT = 10
# Until a sensor has agreed with the estimate this often, the prior may be at fault, and the gate is wider.
_SETTLING, _SETTLING_GATE = 3, 3 * GATE
# A noisy sensor is frozen after `_STILLNESS / lively` repeats, and no fewer than `_FEWEST_REPEATS`.
_LIVELY, _MOST_LIVELY, _STILLNESS, _FEWEST_REPEATS = 3, 40, 60, 4
# A coarse one must have moved this often, and rested this long, before the model may overrule it.
_COARSE_MOVES, _COARSE_REST = 20, 10

_FEWEST_AT_ONCE = 64
_SUSPECT = ERROR_CODES | {0.0}


@stored_as("doubt")
class Doubt(NamedTuple):
    """What is unusual in a sensor's latest readings. A miss is a reading less what was expected."""

    repeats: int = 0
    resting_miss: float = 0.0  # Early in the present run of repeats.
    verdict: str = ""  # One that stands for as long as the reading does.
    wild: int = 0  # Readings in a row beyond the gate.
    wild_since: float = 0.0
    usual_miss: float = 0.0  # The size of recent misses that were believed.
    followed: bool = False
    settling: int = 0


# For one sensor: its last reading and miss, the smallest change seen, a count of changes that looked like
# noise, a count of all changes, and any doubt. A plain tuple, because one is made for every reading.
Habit = tuple[float, float, float, float, int, Doubt | None]
NEW_SENSOR: Habit = (nan, 0.0, inf, 0.0, 0, Doubt(settling=_SETTLING))


class Screen:
    """Holds no running state: habits go in and come out, so that a step can be repeated."""

    def __init__(
        self, estimator: Estimator, ranges: Mapping[str, tuple[float, float]], trusted: Collection[str]
    ) -> None:
        model, noise = estimator.model, estimator.setting.sensor_noise
        tags = model.tags
        self._sample_time = model.sample_time
        self._noise = np.sqrt(noise.cov.diagonal()).tolist()
        self._components = _components(noise)
        self._jumps = _tail_ratio(estimator.process_noise.spread)
        self._prior_tail = _tail_ratio(estimator.prior.spread)
        self._bounds = [tags.bounds[tag] for tag in tags.measured]
        self._trusted = [tag in trusted for tag in tags.measured]
        # Misses far below the stated noise are the integrator's rounding, and no sign of life.
        self._limits = [
            (*ranges.get(tag, (-inf, inf)), -((0.02 * std) ** 2))
            for tag, std in zip(tags.measured, self._noise, strict=True)
        ]
        self._inputs = [
            (*ranges.get(tag, (-inf, inf)), tag in trusted, abs(nominal))
            for tag, nominal in zip(tags.inputs, model.start.u.tolist(), strict=True)
        ]
        self.inputs_have_ranges = any(tag in ranges for tag in tags.inputs)

    def judge(
        self, habits: list[Habit], readings: list[float], misses: list[float], stds: list[float], time: float
    ) -> tuple[list[Habit], dict[int, str]]:
        """The new habits, and a verdict on each sensor whose reading is not simply believed."""
        updated: list[Habit] = []
        verdicts = {}
        # `strict` would double the cost of this loop on a small plant.
        for habit, y, miss, std, (low, high, flip) in zip(habits, readings, misses, stds, self._limits):  # noqa: B905
            last, before, finest, lively, moves, doubt = habit
            if doubt or y == last or y in _SUSPECT or not (abs(miss) < GATE * std and low <= y <= high):
                if y != y:
                    updated.append(habit)
                    continue
                sensor = len(updated)
                verdict, doubt = self._examine(sensor, habit, y, miss, std, time)
                if verdict:
                    verdicts[sensor] = verdict
                if verdict in (INFINITE, OUT_OF_RANGE, ERROR_CODE, OUTAGE):
                    updated.append((last, before, finest, lively, moves, doubt))
                    continue
                if y != last:
                    lively = _after_rest(habit, y)
                if y == last or verdict:
                    updated.append((y, miss, finest, lively, moves, doubt))
                    continue
            change = abs(y - last)
            if change < finest:
                finest = change
            elif miss * before < flip and abs(miss - before) > 2.5 * finest:
                lively += 1.0
            updated.append((y, miss, finest, lively, moves + 1, doubt))
        return updated, verdicts

    def judge_rows(
        self, habits: list[Habit], readings: Matrix, misses: Matrix, stds: Matrix, times: Vector
    ) -> tuple[int, list[Habit]]:
        """The number of rows before the first that `judge` has a verdict on, and the habits after them."""
        if len(times) >= _FEWEST_AT_ONCE:
            plain = [*map(_after_plain_run, habits, readings.T, misses.T, stds.T, self._limits)]
            if all(plain):
                return len(times), plain  # type: ignore[return-value]
        for k, row in enumerate(
            zip(readings.tolist(), misses.tolist(), stds.tolist(), times.tolist(), strict=True)
        ):
            judged, verdicts = self.judge(habits, *row)
            if verdicts:
                return k, habits
            habits = judged
        return len(times), habits

    def judge_inputs(self, given: list[float], held: list[float]) -> dict[int, str]:
        """A verdict on each input that is not to be believed. An infinite one is left to fail the step."""
        verdicts = {}
        for i, (value, last, (low, high, trusted, nominal)) in enumerate(
            zip(given, held, self._inputs, strict=True)
        ):
            if value < low or value > high:
                verdicts[i] = OUT_OF_RANGE
            elif (
                (value in ERROR_CODES or OVERFLOW <= abs(value) < HUGE)
                and not trusted
                and abs(value) > 5 * nominal
                and not 0 < value / 5 < last
            ):
                verdicts[i] = ERROR_CODE
        return verdicts

    def doubts_inputs(self, rows: Matrix) -> Mask:
        """The rows of inputs that `judge_inputs` might not believe."""
        low, high = np.reshape([limits[:2] for limits in self._inputs], (-1, 2)).T
        return (are_codes(rows) | (rows < low) | (rows > high)).any(axis=1)

    def _examine(
        self, sensor: int, habit: Habit, y: float, miss: float, std: float, time: float
    ) -> tuple[str, Doubt | None]:
        last, before, finest, _, moves, known = habit
        doubt = known or Doubt(usual_miss=min(abs(before), GATE * std) / 2)
        low, high, _ = self._limits[sensor]
        if isinf(y):
            return INFINITE, known
        if not low <= y <= high:
            return OUT_OF_RANGE, known
        if self._trusted[sensor]:
            return "", None
        noise, expected = self._noise[sensor], y - miss
        beyond = abs(miss) > self._reach(sensor, std, settling=bool(doubt.settling))
        if abs(y) >= OVERFLOW and not 0.1 < expected / y < 10:
            return ERROR_CODE, known
        if y in ERROR_CODES and (beyond or abs(miss) > 0.02 * abs(y)):
            return ERROR_CODE, known
        if beyond and self._impossible(sensor, y, expected):
            return OUTAGE if y == 0 else OUT_OF_RANGE, known
        if y == 0 and abs(expected) > 3 * noise:
            dropped = abs(last) > max(GATE * noise, 1.5 * finest if moves > _SETTLING else 0.0)
            if doubt.verdict == OUTAGE or (dropped and abs(miss) > 3 * std):
                return OUTAGE, doubt._replace(verdict=OUTAGE)

        if y == last:
            doubt = doubt._replace(repeats=doubt.repeats + 1)
            if doubt.repeats == _COARSE_REST // 2:
                doubt = doubt._replace(resting_miss=miss)
            if y != 0 and (doubt.verdict == FROZEN or _frozen(habit, doubt, miss, std, noise, beyond)):
                return FROZEN, doubt._replace(verdict=FROZEN)
        else:
            doubt = doubt._replace(repeats=0)
        return self._weigh(habit, doubt._replace(verdict=""), y, miss, std, beyond, time)

    def _weigh(
        self, habit: Habit, doubt: Doubt, y: float, miss: float, std: float, beyond: bool, time: float
    ) -> tuple[str, Doubt | None]:
        """Tell a spike from a drift or a step."""
        last, before, finest, _, moves, known = habit
        size, usual = abs(miss), doubt.usual_miss
        believed = doubt._replace(usual_miss=(usual + size) / 2)
        # No estimate can expect a coarse sensor's reading to better than one of its steps.
        rests = moves > 1 and (y == last or (known is not None and known.repeats > 0))
        within_a_step = rests and size < 1.5 * finest and abs(y - last) < 1.5 * finest
        if not beyond or within_a_step:
            settling = max(doubt.settling - 1, 0)
            shaken = 4 * believed.usual_miss > GATE * std
            if not (shaken or settling or doubt.repeats):
                return "", None
            # Just after a change was followed, the next one that is like it needs no new proof.
            wild = _PATIENCE if shaken and doubt.followed else 0
            return "", believed._replace(wild=wild, followed=bool(wild), settling=settling)

        since = doubt.wild_since if doubt.wild else time
        wild = doubt.wild + 1
        familiar = size < 4 * usual or (doubt.settling > 0 and size < _SETTLING_GATE * std)
        overdue = wild > _PATIENCE or time - since >= _LONGEST_WAIT * self._sample_time
        like_the_last = abs(miss - before) < max(2 * GATE * std, 0.5 * max(size, abs(before)))
        if overdue and (familiar or like_the_last or wild % (3 * _PATIENCE) == 0):
            # A drift has gathered over all the readings that were set aside.
            usual = believed.usual_miss if familiar else size / min(wild, _PATIENCE + 1)
            return FOLLOWED, doubt._replace(
                wild=wild, wild_since=since, usual_miss=usual, followed=True, settling=0
            )
        if familiar:
            return "", believed._replace(wild=wild, wild_since=since)
        return WILD, doubt._replace(wild=wild, wild_since=since)

    def _reach(self, sensor: int, std: float, settling: bool) -> float:
        """The largest miss that any component of the stated distributions explains."""
        tail = max(self._jumps, self._prior_tail) if settling else self._jumps
        of_state = max(std * std - self._noise[sensor] ** 2, 0.0) * tail * tail
        widest = max(shift + GATE * sqrt(of_state + variance) for shift, variance in self._components[sensor])
        return max(GATE * std, widest)

    def _impossible(self, sensor: int, y: float, expected: float) -> bool:
        """Whether it lies further outside the flowsheet's bounds than noise or a poor calibration explain."""
        (lower, upper), margin = self._bounds[sensor], GATE * self._noise[sensor] + 0.1 * abs(expected)
        return not min(lower, expected) - margin <= y <= max(upper, expected) + margin


def _after_plain_run(
    habit: Habit, y: Vector, miss: Vector, std: Vector, limits: tuple[float, float, float]
) -> Habit | None:
    """What `judge` makes of many readings, none of which it would examine; None if it would."""
    (last, before, finest, lively, moves, doubt), (low, high, flip), seen = habit, limits, y == y
    if not seen.any():
        return habit
    y, miss, std = y[seen], miss[seen], std[seen]
    changes, earlier = np.abs(np.diff(y, prepend=last)), np.append(before, miss[:-1])
    if doubt or not ((changes > 0) & (np.abs(miss) < GATE * std) & (low <= y) & (y <= high)).all():
        return None
    if not _SUSPECT.isdisjoint(y.tolist()):
        return None
    least = np.minimum.accumulate(np.append(finest, changes))
    noisy = (changes >= least[:-1]) & (miss * earlier < flip) & (np.abs(miss - earlier) > 2.5 * least[:-1])
    return float(y[-1]), float(miss[-1]), float(least[-1]), lively + int(noisy.sum()), moves + len(y), None


def _frozen(habit: Habit, doubt: Doubt, miss: float, std: float, noise: float, beyond: bool) -> bool:
    _, _, finest, lively, moves, _ = habit
    if finest < noise:
        # Its noise would have moved it by now.
        return lively >= _LIVELY and (beyond or doubt.repeats >= max(_STILLNESS / lively, _FEWEST_REPEATS))
    # It may rest for ever, but not while the plant moves away by more than a step.
    left_behind = abs(miss) - abs(doubt.resting_miss) > finest + 2 * std
    return moves >= _COARSE_MOVES and doubt.repeats >= _COARSE_REST and left_behind


def _after_rest(habit: Habit, y: float) -> float:
    """Each repeat that was no fault halves the evidence that the sensor is too noisy to repeat."""
    last, _, finest, lively, _, doubt = habit
    if doubt is None or not doubt.repeats or (doubt.verdict == FROZEN and abs(y - last) > 2.5 * finest):
        return lively
    return min(lively, _MOST_LIVELY) * 0.5**doubt.repeats


def _components(spread: Spread) -> list[list[tuple[float, float]]]:
    """For each quantity, each component's distance from the overall mean, and its variance."""
    found: list[list[tuple[float, float]]] = [[(0.0, 0.0)] for _ in range(spread.size)]
    for places, distribution in spread.groups:
        used = distribution.weights > 0
        for j, place in enumerate(places):
            shifts = np.abs(distribution.means[used, j] - distribution.mean[j])
            found[place] = list(zip(shifts.tolist(), distribution.covs[used, j, j].tolist(), strict=True))
    return found


def _tail_ratio(spread: Spread) -> float:
    """How much further mixtures reach than Gaussians of the same variance."""
    ratios = [
        (shift / GATE + sqrt(variance)) / sqrt(overall)
        for components, overall in zip(_components(spread), spread.cov.diagonal(), strict=True)
        for shift, variance in components
        if overall > 0
    ]
    return max([1.0, *ratios])
