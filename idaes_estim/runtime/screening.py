"""Deciding which readings to believe, from what the estimator expected and how each sensor has behaved."""

from collections.abc import Collection, Mapping
from math import inf, isinf, nan, sqrt
from typing import NamedTuple

from idaes_estim.estimators.base import Estimator
from idaes_estim.logs.codes import ERROR_CODES, is_code
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.setting import JointDistribution

# Readings that cannot be true.
INFINITE = "infinite, set aside"
OUT_OF_RANGE = "out of range, set aside"
ERROR_CODE = "error code, set aside"
FROZEN = "frozen, set aside"
# Readings that could be true.
WILD = "wild value, set aside"
OUTAGE = "outage at zero, set aside"
MAYBE_FROZEN = "frozen, or right"
STUCK = "stuck since the first row, set aside"
# Readings that are believed.
FOLLOWED = "lasting change, followed"
UNMOVED = "has never moved, and may be stuck"

IMPOSSIBLE = frozenset([INFINITE, OUT_OF_RANGE, ERROR_CODE, FROZEN])
DOUBTFUL = frozenset([WILD, OUTAGE, MAYBE_FROZEN, STUCK])

# In standard deviations. Gaussian noise passes it once in 1.7 million samples.
GATE = 5.0
SURPRISE = 3.0
# Until a sensor has agreed with the estimate this often, the prior may be at fault, and the gate is wider.
_SETTLING, _SETTLING_GATE = 3, 3 * GATE
# A noisy sensor is frozen after `_STILLNESS / lively` repeats, and no fewer than `_FEWEST_REPEATS`.
_LIVELY, _MOST_LIVELY, _STILLNESS, _FEWEST_REPEATS = 3, 40, 60, 4
# A coarse one must have moved this often, and rested this long, before the model may overrule it.
_COARSE_MOVES, _COARSE_REST = 20, 10
# In standard deviations of the noise: what the model must ask of a sensor that has never moved.
LEAST_MOVEMENT = 10.0
# The error bars cover the model's value too from this many on, which is more than rounding would explain.
AT_ODDS = 2.0
# In repeats: how long the word of other sensors stands for one that is too still to be measuring.
_VOUCHED = 20
# A reading cannot be true if it is past a bound by this many times the size of the quantity.
_ABSURD = 3.0

SUSPECT = ERROR_CODES | {0.0}


@stored_as("doubt", renamed={"resting_miss": "resting_innovation"})
class Doubt(NamedTuple):
    """What is unusual in a sensor's latest readings."""

    repeats: int = 0
    resting_innovation: float = 0.0  # Early in the present run of repeats.
    verdict: str = ""  # On the last reading.
    wild: int = 0  # Readings in a row beyond the gate.
    settling: int = 0
    vouched: bool = False  # Whether other sensors have borne out the reading on which it rests.
    # While it has never moved: the sum of its innovations' sizes, and the sum at which to look into that.
    strain: float = 0.0
    strain_limit: float = SURPRISE


# For one sensor: its last reading and innovation, the smallest change seen, a count of changes that looked
# like noise, a count of all changes, and any doubt. A plain tuple, because one is made for every reading.
SensorState = tuple[float, float, float, float, int, Doubt | None]
NEW_SENSOR: SensorState = (nan, 0.0, inf, 0.0, 0, Doubt(settling=_SETTLING))


# These two are all that a usual reading meets. They are compiled too, in `batch.py`.
def is_ordinary(y: float, last: float, innovation: float, std: float, low: float, high: float) -> bool:
    return y != last and abs(innovation) < GATE * std and low <= y <= high


def liveliness_after(
    change: float, innovation: float, before: float, finest: float, lively: float, flip: float
) -> tuple[float, float]:
    """The smallest change seen, and the count of changes that looked like noise."""
    if abs(change) < finest:
        return abs(change), lively
    if innovation * before < flip and abs(innovation - before) > 2.5 * finest:
        return finest, lively + 1.0
    return finest, lively


class Screen:
    """Holds no running state: the sensors' states go in and come out, so that a step can be repeated."""

    def __init__(
        self, estimator: Estimator, ranges: Mapping[str, tuple[float, float]], trusted: Collection[str]
    ) -> None:
        tags, noise = estimator.model.tags, estimator.setting.sensor_noise
        self._noise = estimator.sensor_std.tolist()
        self._components = _components(noise)
        self._jumps = _tail_ratio(estimator.process_noise.distribution)
        self._prior_tail = _tail_ratio(estimator.prior.distribution)
        self._bounds = [tags.bounds[tag] for tag in tags.measured]
        self._trusted = [tag in trusted for tag in tags.measured]
        # Innovations far below the stated noise are the integrator's rounding, and no sign of life.
        self.limits = [
            (*ranges.get(tag, (-inf, inf)), -((0.02 * std) ** 2))
            for tag, std in zip(tags.measured, self._noise, strict=True)
        ]

    def judge(
        self,
        sensors: list[SensorState],
        readings: list[float],
        innovations: list[float],
        stds: list[float],
        borne_out: Collection[int] = (),
    ) -> tuple[list[SensorState], dict[int, str]]:
        """The sensors' new states, and a verdict on each reading that is not simply believed.

        The readings of those that are `borne_out` fit better if their doubted reading before was true.
        """
        updated: list[SensorState] = []
        verdicts = {}
        # `strict` would double the cost of this loop on a small plant.
        for state, y, innovation, std, (low, high, flip) in zip(  # noqa: B905
            sensors, readings, innovations, stds, self.limits
        ):
            last, before, finest, lively, moves, doubt = state
            if doubt or y in SUSPECT or not is_ordinary(y, last, innovation, std, low, high):
                if y != y:
                    updated.append(state)
                    continue
                i = len(updated)
                verdict, doubt = self._examine(i, state, y, innovation, std, i in borne_out)
                if verdict:
                    verdicts[i] = verdict
                if verdict in (INFINITE, OUT_OF_RANGE, ERROR_CODE, OUTAGE):
                    updated.append((last, before, finest, lively, moves, doubt))
                    continue
                if y != last:
                    lively = _after_rest(state, y)
                if y == last or verdict:
                    updated.append((y, innovation, finest, lively, moves + (moves == 1 and y != last), doubt))
                    continue
            finest, lively = liveliness_after(y - last, innovation, before, finest, lively, flip)
            updated.append((y, innovation, finest, lively, moves + 1, doubt))
        return updated, verdicts

    def reach(self, sensor: int, std: float, settling: bool = False) -> float:
        """The largest innovation that any component of the stated distributions explains."""
        tail = max(self._jumps, self._prior_tail) if settling else self._jumps
        of_state = max(std * std - self._noise[sensor] ** 2, 0.0) * tail * tail
        widest = max(shift + GATE * sqrt(of_state + variance) for shift, variance in self._components[sensor])
        return max(GATE * std, widest)

    def tail_ratios(self) -> list[float]:
        """For each sensor, how much further its innovations may reach than Gaussian ones."""
        return [max(self._jumps, self.reach(i, std) / (GATE * std)) for i, std in enumerate(self._noise)]

    def _examine(
        self, sensor: int, state: SensorState, y: float, innovation: float, std: float, borne_out: bool
    ) -> tuple[str, Doubt | None]:
        last, known, (low, high, _) = state[0], state[5], self.limits[sensor]
        if isinf(y):
            return INFINITE, known
        if not low <= y <= high:
            return OUT_OF_RANGE, known
        if self._trusted[sensor]:
            return "", None
        doubt, expected = known or Doubt(), y - innovation
        beyond = abs(innovation) > self.reach(sensor, std, settling=bool(doubt.settling))
        # A true reading of a code is near to what was expected, and within the gate.
        if is_code(y) if beyond else is_code(y, expected, expected):
            return ERROR_CODE, known
        if self._is_absurd(sensor, y, expected) and (beyond or abs(innovation) > GATE * self._noise[sensor]):
            return OUT_OF_RANGE, known

        doubt = doubt._replace(repeats=doubt.repeats + 1 if y == last else 0)
        if doubt.repeats == _COARSE_REST // 2:
            doubt = doubt._replace(resting_innovation=innovation)
        if doubt.vouched and y == last:
            if y and state[2] < self._noise[sensor] and not doubt.repeats % _VOUCHED:
                return MAYBE_FROZEN, doubt._replace(verdict=MAYBE_FROZEN, vouched=False)
            return FOLLOWED if beyond else "", doubt
        doubt = doubt._replace(vouched=False)
        if verdict := self._standstill(sensor, state, doubt, y, innovation, std, beyond):
            return verdict, doubt._replace(verdict=verdict, wild=0)
        verdict, doubt = _weigh(state, doubt, y, innovation, std, beyond, borne_out)
        if has_never_moved(state) and doubt.repeats >= _FEWEST_REPEATS:
            doubt = doubt._replace(strain=doubt.strain + abs(innovation) / self._noise[sensor])
            if not verdict and doubt.strain > doubt.strain_limit:
                verdict = UNMOVED
        return verdict, doubt if doubt.repeats or doubt.settling or verdict else None

    def _standstill(
        self,
        sensor: int,
        state: SensorState,
        doubt: Doubt,
        y: float,
        innovation: float,
        std: float,
        beyond: bool,
    ) -> str:
        """The verdict on a sensor that has dropped to zero or repeats itself, if that is suspicious."""
        last, _, finest, _, moves, _ = state
        noise = self._noise[sensor]
        if y == 0 and abs(innovation) > SURPRISE * noise and doubt.verdict != STUCK:
            dropped = abs(last) > max(GATE * noise, 1.5 * finest if moves > _SETTLING else 0.0)
            dropped = dropped or (beyond and self._bounds[sensor][0] > 0)
            # Inflation must not open the gate to an outage, so a drop by far more than was expected counts.
            sudden = abs(innovation) > SURPRISE * std or abs(innovation) > max(
                abs(last) / 2, LEAST_MOVEMENT * noise
            )
            if doubt.verdict == OUTAGE or (dropped and sudden):
                return OUTAGE
        if y != last:
            return ""
        if doubt.verdict == STUCK:
            # A plant that comes to rest at zero agrees with the sensor. Any other value is only passed.
            return STUCK if y or abs(innovation) > SURPRISE * noise else ""
        if doubt.verdict in (FROZEN, MAYBE_FROZEN):
            return doubt.verdict
        if y == 0:
            return ""
        was_changing = doubt.verdict in (WILD, FOLLOWED)
        if finest < noise and _is_too_quiet(state, doubt, noise, beyond):
            # After a change, the plant may have left the sensor's range.
            return MAYBE_FROZEN if was_changing or std > SURPRISE * noise else FROZEN
        # A coarse sensor may rest for ever, but not while the plant moves away by more than a step.
        moved_away = abs(innovation) - abs(doubt.resting_innovation) > finest + 2 * std
        left_behind = doubt.repeats >= _COARSE_REST and moved_away
        left_behind |= beyond and not was_changing and abs(innovation) > 1.5 * finest
        return MAYBE_FROZEN if left_behind and finest >= noise and moves >= _COARSE_MOVES else ""

    def _is_absurd(self, sensor: int, y: float, expected: float) -> bool:
        """Whether it lies further outside the flowsheet's bounds than any upset could take the plant."""
        lower, upper = self._bounds[sensor]
        if lower <= y <= upper:
            return False
        if y < 0 < lower and y < -GATE * self._noise[sensor] and expected > GATE * self._noise[sensor]:
            return True
        size = max(
            abs(expected), GATE * self._noise[sensor], *(abs(b) for b in (lower, upper) if not isinf(b))
        )
        return max(lower - y, y - upper) > _ABSURD * size


def note_on(verdict: str) -> str:
    """What a status says of it."""
    return FROZEN if verdict == MAYBE_FROZEN else verdict


def has_never_moved(state: SensorState) -> bool:
    return state[4] <= 1 and state[2] == inf


def unmoved_sensors(sensors: list[SensorState]) -> list[int]:
    """Those that are believed and have never moved, once one of them is at odds with the model."""
    doubts = {
        i: doubt
        for i, state in enumerate(sensors)
        if (doubt := state[5])
        and has_never_moved(state)
        and doubt.repeats >= _FEWEST_REPEATS
        and doubt.verdict != STUCK
        and not doubt.vouched
    }
    return list(doubts) if any(doubt.strain > doubt.strain_limit for doubt in doubts.values()) else []


def believed(state: SensorState, reading: float) -> SensorState:
    """The state of a sensor whose doubted reading the others have borne out. That stands while it rests."""
    last, *middle, doubt = state
    doubt = (doubt or Doubt())._replace(verdict=FOLLOWED, wild=0, vouched=True)
    return (reading if reading == reading else last, *middle, doubt)  # type: ignore[return-value]


def has_settled_on_zero(state: SensorState) -> bool:
    """Whether it has just repeated zero so often that its noise should have moved it."""
    last, _, _, lively, _, doubt = state
    if last or doubt is None or doubt.verdict or doubt.vouched:
        return False
    return lively >= _LIVELY and doubt.repeats == _FEWEST_REPEATS


def reads_through_zero(readings: Collection[float]) -> bool:
    """Whether these show that zero is neither the end of the sensor's range nor a cut-off for low values."""
    both_sides = min(sum(y > 0 for y in readings), sum(y < 0 for y in readings)) > _SETTLING
    return both_sides and sum(y == 0 for y in readings) == _FEWEST_REPEATS + 1


def maybe_frozen(state: SensorState) -> SensorState:
    return (*state[:5], (state[5] or Doubt())._replace(verdict=MAYBE_FROZEN))


def to_look_into(state: SensorState) -> SensorState:
    return (*state[:5], (state[5] or Doubt())._replace(strain_limit=-1.0))


def looked_into(state: SensorState, stuck: bool) -> SensorState:
    """The state of a sensor that has never moved, once the model has been run without it."""
    doubt = state[5] or Doubt()
    limit = max(1.5 * doubt.strain, doubt.strain + SURPRISE)
    return (*state[:5], doubt._replace(verdict=STUCK if stuck else "", strain_limit=limit))


def _weigh(
    state: SensorState, doubt: Doubt, y: float, innovation: float, std: float, beyond: bool, borne_out: bool
) -> tuple[str, Doubt]:
    """Tell a spike from a step or a runaway. A reading that could be true waits for the next one only."""
    last, before, finest, _, moves, known = state
    size, wild = abs(innovation), doubt.wild
    # No estimate can expect a coarse sensor's reading to better than one of its steps.
    rests = moves > 1 and (y == last or (known is not None and known.repeats > 0))
    if rests and size < 1.5 * finest and abs(y - last) < 1.5 * finest and doubt.verdict not in DOUBTFUL:
        beyond = False
    # The reading before bears this one out if it was doubted, or was already half as far off.
    is_alike = size > abs(before) / 2 if wild else abs(before) > size / 2 and not doubt.settling
    goes_on = beyond and innovation * before > 0 and is_alike
    if (borne_out and doubt.verdict in DOUBTFUL) or goes_on or (beyond and wild > 1):
        return FOLLOWED, doubt._replace(verdict=FOLLOWED, wild=wild + 1 if beyond else 0, settling=0)
    if not beyond:
        return "", doubt._replace(verdict="", wild=0, settling=max(doubt.settling - 1, 0))
    if doubt.settling and size < _SETTLING_GATE * std:
        return "", doubt._replace(verdict="", wild=wild + 1)
    return WILD, doubt._replace(verdict=WILD, wild=wild + 1)


def _is_too_quiet(state: SensorState, doubt: Doubt, noise: float, beyond: bool) -> bool:
    """Whether its noise would have moved it by now."""
    _, _, finest, lively, moves, _ = state
    # Any repeat takes half of `lively` away, so one that has kept this much has hardly ever repeated.
    is_fine = lively > moves / 5 and finest < noise / 5
    needed = _FEWEST_REPEATS if is_fine else max(_STILLNESS / max(lively, 1.0), _FEWEST_REPEATS)
    return lively >= _LIVELY and (beyond or doubt.repeats >= needed)


def _after_rest(state: SensorState, y: float) -> float:
    """Each repeat that was no fault halves the evidence that the sensor is too noisy to repeat."""
    last, _, finest, lively, _, doubt = state
    if doubt is None or not doubt.repeats:
        return lively
    if (doubt.vouched or doubt.verdict in (FROZEN, MAYBE_FROZEN)) and abs(y - last) > 2.5 * finest:
        return lively
    return min(lively, _MOST_LIVELY) * 0.5**doubt.repeats


def _components(joint: JointDistribution) -> list[list[tuple[float, float]]]:
    """For each quantity, each component's distance from the overall mean, and its variance."""
    found: list[list[tuple[float, float]]] = [[(0.0, 0.0)] for _ in range(joint.size)]
    for places, distribution in joint.groups:
        used = distribution.weights > 0
        for j, place in enumerate(places):
            shifts = abs(distribution.means[used, j] - distribution.mean[j])
            found[place] = list(zip(shifts.tolist(), distribution.covs[used, j, j].tolist(), strict=True))
    return found


def _tail_ratio(joint: JointDistribution) -> float:
    """How much further mixtures reach than Gaussians of the same variance."""
    ratios = [
        (shift / GATE + sqrt(variance)) / sqrt(overall)
        for components, overall in zip(_components(joint), joint.std**2, strict=True)
        for shift, variance in components
        if overall > 0
    ]
    return max([1.0, *ratios])
