"""Taking in one row of readings when the data allow more than one explanation.

A surprising reading may be a spike or a runaway, a zero an outage or a trip, and a bound may be wrong. The
estimate follows the cautious explanation, and a `Rival` follows the other. The error bars cover both until
the data tell them apart, and the rival then takes the estimate's place or is dropped.
"""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator
from idaes_estim.runtime import inflation, screening
from idaes_estim.runtime.bounds import GAVE_WAY, HELD, BoundJudge
from idaes_estim.runtime.inflation import Inflator
from idaes_estim.runtime.innovation_tests import NEUTRAL, InnovationTests, bias_in, size_in
from idaes_estim.runtime.prediction import predict
from idaes_estim.runtime.screening import (
    DOUBTFUL,
    FOLLOWED,
    GATE,
    IMPOSSIBLE,
    SURPRISE,
    UNMOVED,
    WILD,
    Screen,
)
from idaes_estim.runtime.state import OK, Cover, Record, Rival, State

EARLIER_READING = "an earlier reading is still in doubt"

# A rival's score is like a log-likelihood ratio. No single row decides.
_DECISIVE, _MOST_A_ROW = 6.0, 3.0
# In rows: between looks at a bound on which the estimate rests, and the time that a rival gets to pass one.
_BOUND_INTERVAL, _BOUND_PATIENCE = 10, 20
_BOUND_MEMORY = 200  # The rows for which a bound that proved wrong stays away.
_STILLNESS_PATIENCE = 200
_MERGED = 0.3  # In standard deviations.


@dataclass(frozen=True)
class Services:
    """The parts that a row is judged with. None of them holds running state."""

    estimator: Estimator
    screen: Screen
    tests: InnovationTests | None  # None if nothing is inflated.
    inflator: Inflator
    bounds: BoundJudge


@dataclass(slots=True)
class Forecast:
    """One explanation's prediction, and how the row's readings compare with it."""

    belief: Any
    expected: Vector
    std: Vector
    innovation: Vector
    added_noise: Matrix | None


class Row:
    """The work of one row. `unknown_inputs` has another value that each could have had."""

    def __init__(
        self,
        services: Services,
        state: State,
        u: Vector,
        y: Vector,
        dt: float,
        unknown_inputs: Mapping[int, float],
    ) -> None:
        self._services, self._before, self._u, self._y, self._dt = services, state, u, y, dt
        self._unknown_inputs, self._noise = unknown_inputs, services.estimator.sensor_std
        self._tags = services.estimator.model.tags
        self._samples = dt / services.estimator.model.sample_time
        self._start, self._sensors, self._statistics = state.belief, state.sensors, state.statistics
        self._released, self._next_bound_check = state.doubts.released, state.doubts.next_bound_check
        self._inflations = {
            i: item._replace(since_reading=item.since_reading + self._samples)
            for i, item in state.doubts.inflations.items()
        }
        self._last_past_bound = state.doubts.last_past_bound
        self._notes: list[str] = []
        self._cover = Cover(inputs={i: abs(value - u[i]) for i, value in unknown_inputs.items()})
        self._at_least: dict[int, float] = {}  # Standard deviations of measured tags.

    @property
    def _estimator(self) -> Estimator:
        return self._services.bounds.without(self._released)

    def predict(self) -> Forecast:
        return self._forecast(self._estimator, self._start, self._u)

    def correct(self, main: Forecast) -> tuple[State, Record]:
        rivals = [(rival, self._rival_forecast(rival)) for rival in self._rivals_so_far()]
        sensors, verdicts = self._judge(main, self._borne_out(main, rivals))
        rivals = [(self._scored(rival, its, main, verdicts), its) for rival, its in rivals]
        adopted: Collection[int] = ()
        superseded = main
        if winner := self._winner(rivals, verdicts):
            main, adopted = self._adopt(*winner), winner[0].believes
            rivals = [entry for entry in rivals if entry is not winner]
            sensors, verdicts = self._judge(main, adopted)
        belief, used = self._update(main, verdicts)
        self._cover.hedged = self._hedged(main, used, verdicts)
        self._sensors = sensors
        self._learn(main, used, verdicts, adopted, superseded)
        self._notes[:0] = [
            f"{self._tags.measured[i]}: {screening.note_on(verdict)}"
            for i, verdict in sorted((dict.fromkeys(adopted, FOLLOWED) | verdicts).items())
            if verdict != UNMOVED
        ]
        mean, std = self._estimator.outputs(belief)
        if not math.isfinite(mean.dot(std)):
            raise EvaluationError("the estimate is not finite")

        rivals = [entry for entry in rivals if self._still_stands(entry[0], verdicts)]
        rivals += self._new_rivals(main, belief, rivals, verdicts)
        kept, others = self._update_rivals(rivals, used, verdicts, mean, std)
        self._note_bounds(belief, used, mean, any(rival.releases for rival in kept))
        std = self._widened(belief, mean, std, others)
        doubts = self._before.doubts._replace(
            rivals=tuple(kept),
            inflations=self._inflations,
            released=self._released,
            next_bound_check=self._next_bound_check,
            last_past_bound=self._last_past_bound,
        )
        state = self._before._replace(
            belief=belief, sensors=sensors, statistics=self._statistics, doubts=doubts
        )
        innovation = np.where(np.isnan(used), np.nan, main.innovation)
        self._cover.added_noise, self._cover.released = main.added_noise, self._released
        ok, status = status_of(self._estimator, belief, self._notes)
        return state, Record(belief, mean, std, ok, status, innovation, main.std, main.expected, self._cover)

    def _forecast(self, estimator: Estimator, belief: Any, u: Vector) -> Forecast:
        belief, noise = predict(estimator, belief, u, self._dt), None
        if self._inflations and self._dt:
            # Where the model has no value for a wider belief, the step is still a good one.
            with suppress(EvaluationError):
                loading = self._services.inflator.process_noise(belief, self._inflations, self._samples)
                belief, noise = estimator.disturbed(belief, loading), loading
        expected, std = estimator.expected(belief)
        return Forecast(belief, expected, std, self._y - expected, noise)

    def _gate_stds(self, forecast: Forecast) -> list[float]:
        stds = forecast.std.tolist()
        for i, item in self._inflations.items():
            stds[i] = item.gate_std(stds[i], self._noise[i])
        return stds

    def _judge(self, main: Forecast, borne_out: Collection[int]) -> tuple[list[Any], dict[int, str]]:
        readings, innovations = self._y.tolist(), main.innovation.tolist()
        return self._services.screen.judge(
            self._sensors, readings, innovations, self._gate_stds(main), borne_out
        )

    def _corrected(
        self, estimator: Estimator, forecast: Forecast, used: Vector, jumps: Collection[int]
    ) -> Any:
        """The update, with room made for those of the `jumps` that lie beyond the gate."""
        far = {
            i: float(forecast.innovation[i])
            for i in jumps
            if abs(forecast.innovation[i]) > SURPRISE * forecast.std[i]
        }
        belief = self._services.inflator.opened(estimator, forecast.belief, far) if far else forecast.belief
        return estimator.correct(belief, used)

    def _update(self, main: Forecast, verdicts: dict[int, str]) -> tuple[Any, Vector]:
        """The estimate's new belief, and the readings that it used."""
        used = self._y.copy()
        used[[i for i, verdict in verdicts.items() if verdict not in (FOLLOWED, UNMOVED)]] = np.nan
        followed = [i for i, verdict in verdicts.items() if verdict == FOLLOWED]
        try:
            return self._corrected(self._estimator, main, used, followed), used
        except EvaluationError:
            if not followed:
                raise
        # The model has no state that would give such a reading.
        verdicts.update(dict.fromkeys(followed, WILD))
        return self._update(main, verdicts)

    def _hedged(self, main: Forecast, used: Vector, verdicts: Mapping[int, str]) -> Any:
        """The update with each wild reading taken at the gate, so that a controller loses no time on it."""
        if not (wild := [i for i, verdict in verdicts.items() if verdict == WILD]):
            return None
        readings, gates = used.copy(), GATE * np.array(self._gate_stds(main))
        readings[wild] = (main.expected + np.clip(main.innovation, -gates, gates))[wild]
        with suppress(EvaluationError):
            return self._estimator.correct(main.belief, readings)
        return None

    def _learn(
        self,
        main: Forecast,
        used: Vector,
        verdicts: Mapping[int, str],
        adopted: Collection[int],
        superseded: Forecast,
    ) -> None:
        """Raise or lower the inflation, by the innovations of the readings that were used."""
        if self._services.tests is None:
            return
        innovations, stds = np.where(np.isnan(used), np.nan, main.innovation).tolist(), main.std.tolist()
        tested, scales, noise = list(innovations), list(stds), self._noise.tolist()
        for i, item in self._inflations.items():
            scales[i] = item.innovation_std(stds[i], noise[i])
        followed = [i for i, verdict in verdicts.items() if verdict == FOLLOWED]
        for i in followed:
            # It counts as one large innovation, so that a change that keeps coming raises an alarm.
            tested[i] = math.copysign(GATE * scales[i], superseded.innovation[i])
        self._statistics, alarms = self._services.tests(self._statistics, self._sensors, tested, scales)
        evidence = {
            i: (bias_in(alarm) * scales[i], size_in(alarm) * scales[i]) for i, alarm in alarms.items()
        }
        for i in followed:
            size = abs(innovations[i])
            # One step needs no inflation. A change that goes on, even from the first reading of it, does.
            goes_on = i in adopted or i in self._inflations or self._sensors[i][5].wild > 2
            if goes_on and size > SURPRISE * stds[i]:
                evidence[i] = 2 * size, size
        for i, (bias, scatter) in evidence.items():
            if i in alarms:
                self._at_least[i] = bias  # The inflation acts only from the next row on.
            stated = min(stds[i], float(superseded.std[i]))
            self._inflations[i] = inflation.raised(self._inflations.get(i), bias, scatter, stated, noise[i])
        for i, item in list(self._inflations.items()):
            if not math.isnan(innovations[i]):
                if (item := inflation.after_reading(item, innovations[i], stds[i], noise[i])) is None:
                    del self._inflations[i]
                else:
                    self._inflations[i] = item

    # Rivals.

    def _rivals_so_far(self) -> list[Rival]:
        """Those of the row before, with one for each input that is unknown."""
        rivals, waiting = [], dict(self._unknown_inputs)
        for rival in self._before.doubts.rivals:
            inputs = tuple((i, waiting.pop(i)) for i, _ in rival.inputs if i in waiting)
            rivals.append(self._past_crossed_bounds(rival._replace(inputs=inputs, age=rival.age + 1)))
        return rivals + [Rival(self._start, inputs=(entry,)) for entry in waiting.items()]

    def _past_crossed_bounds(self, rival: Rival) -> Rival:
        """One that lets bounds go must not be held back by the next that the model leads it through."""
        if not (rival.releases and self._dt):
            return rival
        others = set(range(len(self._estimator.bounds.lower))) - set(self._released)
        crossed = self._services.bounds.crossed_by_model(rival.belief, self._u, self._dt, others)
        return rival._replace(releases=tuple(sorted({*rival.releases, *crossed})))

    def _estimator_of(self, rival: Rival) -> Estimator:
        return self._services.bounds.without(tuple(sorted({*self._released, *rival.releases})))

    def _rival_forecast(self, rival: Rival) -> Forecast | None:
        u = self._u.copy()
        for i, value in rival.inputs:
            u[i] = value
        with suppress(EvaluationError):
            return (
                None if rival.belief is None else self._forecast(self._estimator_of(rival), rival.belief, u)
            )
        return None

    def _borne_out(self, main: Forecast, rivals: list[tuple[Rival, Forecast | None]]) -> set[int]:
        """The sensors whose reading is nearer to what their doubted one before would lead to."""
        return {
            i
            for rival, its in rivals
            if its is not None
            for i in rival.believes
            if max(abs(its.innovation[i]), GATE / 2 * self._gate_stds(main)[i]) < abs(main.innovation[i])
        }

    def _scored(
        self, rival: Rival, its: Forecast | None, main: Forecast, verdicts: Mapping[int, str]
    ) -> Rival:
        """After the evidence of the sensors that are not in dispute."""
        if its is None or not (rival.believes or rival.releases):
            return rival
        gain = 0.0
        for i in np.flatnonzero(np.isfinite(self._y)).tolist():
            if i not in rival.believes and verdicts.get(i) not in IMPOSSIBLE | (DOUBTFUL - {WILD}):
                own, other = abs(its.innovation[i]), abs(main.innovation[i])
                # Neither gets credit for a reading that it did not expect itself.
                if min(own / its.std[i], other / main.std[i]) < GATE or rival.releases:
                    ratio = (other**2 - own**2) / (2 * (self._noise[i] ** 2 + min(own, other) ** 2))
                    gain += math.copysign(max(abs(ratio) - 1, 0.0), ratio)
        score = rival.score + min(max(gain, -_MOST_A_ROW), _MOST_A_ROW)
        return rival._replace(score=min(score, 2 * _DECISIVE))

    def _winner(
        self, rivals: list[tuple[Rival, Forecast | None]], verdicts: Mapping[int, str]
    ) -> tuple[Rival, Forecast] | None:
        for entry in sorted(rivals, key=lambda entry: not entry[0].releases):
            rival, its = entry
            if its is None:
                continue
            if rival.releases:
                if rival.score >= _DECISIVE and self._model_crosses(rival, its):
                    return entry  # type: ignore[return-value]
            elif rival.believes:
                read = [i for i in rival.believes if verdicts.get(i) == FOLLOWED or not np.isnan(self._y[i])]
                if rival.score >= _DECISIVE or (read and all(verdicts.get(i) == FOLLOWED for i in read)):
                    return entry  # type: ignore[return-value]
        return None

    def _model_crosses(self, rival: Rival, its: Forecast) -> bool:
        """Whether the model itself leads past the bounds that the rival has passed."""
        bounds = self._services.bounds
        depths = bounds.depths(its.belief)
        passed = [i for i in rival.releases if depths[i] < 0]
        return bool(bounds.crossed_by_model(self._start, self._u, self._dt, passed))

    def _adopt(self, rival: Rival, its: Forecast) -> Forecast:
        self._start, self._sensors = rival.belief, list(self._sensors)
        self._released = tuple(sorted({*self._released, *rival.releases}))
        if rival.releases:
            self._last_past_bound = self._before.rows
            # The surprises were the bound's doing.
            self._inflations, self._statistics = {}, [NEUTRAL] * len(self._sensors)
        elif rival.score >= _DECISIVE:
            for i in rival.believes:
                self._sensors[i] = screening.believed(self._sensors[i], float(self._y[i]))
        return its

    def _still_stands(self, rival: Rival, verdicts: Mapping[int, str]) -> bool:
        """Whether the doubt that it was made for remains."""
        if rival.ignores:
            return all(screening.has_never_moved(self._sensors[i]) for i in rival.ignores)
        if rival.believes and rival.belief is None and (self._inflations or FOLLOWED in verdicts.values()):
            return False  # It was refuted on the word of a model that has since proved wrong.
        unread = np.isnan(self._y)
        return all(
            unread[i] or verdicts.get(i) in (DOUBTFUL - {WILD}) | (IMPOSSIBLE - {screening.FROZEN})
            for i in rival.believes
        )

    def _new_rivals(
        self,
        main: Forecast,
        belief: Any,
        rivals: list[tuple[Rival, Forecast | None]],
        verdicts: Mapping[int, str],
    ) -> list[tuple[Rival, Forecast | None]]:
        found: list[tuple[Rival, Forecast | None]] = []
        taken = {i for rival, _ in rivals for i in rival.believes}
        doubted = {i: verdict for i, verdict in verdicts.items() if verdict in DOUBTFUL and i not in taken}
        for is_wild in (True, False):
            if group := tuple(i for i, verdict in doubted.items() if (verdict == WILD) == is_wild):
                found.append((Rival(None, believes=group), main))
        if not any(rival.releases for rival, _ in rivals) and (
            releases := self._suspect_bounds(main, belief)
        ):
            rival = self._past_crossed_bounds(Rival(self._start, releases=releases))
            its = self._rival_forecast(rival)
            found.append((self._scored(rival, its, main, verdicts), its))
        return found

    def _suspect_bounds(self, main: Forecast, belief: Any) -> tuple[int, ...]:
        """The bounds on which the estimate rests, if the model or the readings press against them."""
        estimator, bounds = self._estimator, self._services.bounds
        if not (self._dt and estimator.keeps_bounds):
            return ()
        surprised = bool((np.abs(main.innovation) > SURPRISE * np.array(self._gate_stds(main))).any())
        if self._before.rows < self._next_bound_check and not surprised:
            return ()
        if not (estimator.is_held_back(main.belief) or estimator.is_held_back(belief)):
            return ()
        self._next_bound_check = self._before.rows + _BOUND_INTERVAL
        resting = (bounds.resting(main.belief) | bounds.resting(belief)) - set(self._released)
        if not (surprised or self._inflations):
            resting = bounds.crossed_by_model(self._start, self._u, self._dt, resting)
        return tuple(sorted(resting))

    def _update_rivals(
        self,
        rivals: list[tuple[Rival, Forecast | None]],
        used: Vector,
        verdicts: Mapping[int, str],
        mean: Vector,
        std: Vector,
    ) -> tuple[list[Rival], list[tuple[Vector, Vector]]]:
        """The rivals that go on, and the means and stds of those that the error bars must cover."""
        kept, others = [], []
        for rival, its in rivals:
            refuted = rival.score <= -_DECISIVE
            doubted = [i for i in rival.believes if verdicts.get(i) in DOUBTFUL]
            if refuted and not (rival.believes and self._inflations):
                if doubted and WILD not in map(verdicts.get, doubted):
                    kept.append(rival._replace(belief=None))
                continue
            for i in doubted:
                self._at_least[i] = abs(self._y[i] - mean[i])
            belief, outputs = self._rival_update(rival, its, used, verdicts, doubted)
            rival = rival._replace(belief=belief)
            if outputs is None:
                continue
            if rival.releases:
                rival, matters = self._contest_bounds(rival)
                if not rival.releases:
                    continue
            elif rival.ignores:
                matters = self._contest_stillness(rival, *outputs)
                if not matters and rival.age > _STILLNESS_PATIENCE:
                    continue
            else:
                matters = bool((np.abs(outputs[0] - mean) > _MERGED * std).any())
                if not (matters or doubted or rival.inputs):
                    continue
                self._notes += [
                    f"{self._tags.measured[i]}: {EARLIER_READING}"
                    for i in rival.believes
                    if i not in verdicts
                ]
            kept.append(rival)
            if matters:
                self._cover.rivals.append(belief)
                others.append(outputs)
        return kept, others

    def _rival_update(
        self,
        rival: Rival,
        its: Forecast | None,
        used: Vector,
        verdicts: Mapping[int, str],
        doubted: list[int],
    ) -> tuple[Any, tuple[Vector, Vector] | None]:
        """Its new belief, with the tags' means and stds; None for both where the model has no such state."""
        if its is None:
            return None, None
        readings, estimator = used.copy(), self._estimator_of(rival)
        jumps = doubted + [i for i, verdict in verdicts.items() if verdict == FOLLOWED]
        if rival.releases:
            # It may have expected a reading that the bound made look wild.
            doubted = [
                i for i, v in verdicts.items() if v == WILD and abs(its.innovation[i]) < GATE * its.std[i]
            ]
            jumps += np.flatnonzero(np.abs(used - its.expected) > GATE * its.std).tolist()
        readings[doubted], readings[list(rival.ignores)] = self._y[doubted], np.nan
        with suppress(EvaluationError), np.errstate(all="ignore"):
            belief = self._corrected(estimator, its, readings, set(jumps) - set(rival.ignores))
            outputs = estimator.outputs(belief)
            if math.isfinite(outputs[0].dot(outputs[1])):
                return belief, outputs
        return None, None

    def _contest_stillness(self, rival: Rival, mean: Vector, std: Vector) -> bool:
        """Whether a sensor that has never moved is far from where the model alone would have it.

        The rival's score is that distance when it was last looked into.
        """
        ignored = list(rival.ignores)
        apart = np.abs(mean[ignored] - [self._sensors[i][0] for i in ignored])
        far = apart > np.maximum(screening.LEAST_MOVEMENT * self._noise[ignored], std[ignored])
        if far.any() and abs((apart / self._noise[ignored]).max() - rival.score) > GATE:
            for i in ignored:
                self._sensors[i] = screening.to_look_into(self._sensors[i])
        doubted = np.flatnonzero(far & (apart > SURPRISE * std[ignored]))
        self._notes += [f"{self._tags.measured[ignored[j]]}: {UNMOVED}" for j in doubted]
        return bool(len(doubted))

    def _contest_bounds(self, rival: Rival) -> tuple[Rival, bool]:
        """The rival with the bounds that it should let go next, and whether it is well past one."""
        bounds = self._services.bounds
        depths = bounds.depths(rival.belief)
        passed = [i for i in rival.releases if depths[i] < (0 if rival.score >= _DECISIVE else -SURPRISE)]
        if not passed and (rival.age > _BOUND_PATIENCE or (depths[list(rival.releases)] > 1).all()):
            return rival._replace(releases=()), False
        releases = rival.releases
        if passed:
            releases = tuple(sorted({*releases, *bounds.resting(rival.belief)} - set(self._released)))
        matters = bool(passed) and (rival.score > 0 or rival.age > 2)
        if matters:
            self._notes += [bounds.note(HELD, i, rival.belief) for i in passed]
        return rival._replace(releases=releases), matters

    # The report.

    def _note_bounds(self, belief: Any, used: Vector, mean: Vector, is_contested: bool) -> None:
        estimator, bounds = self._estimator, self._services.bounds
        if not estimator.keeps_bounds:
            return
        lowest, highest = (part[: len(used)] for part in (estimator.bounds.lowest, estimator.bounds.highest))
        readings = np.array([used - estimator.sensor_mean, [state[0] for state in self._before.sensors]])
        excess = np.maximum(lowest - readings, readings - highest)
        for i in np.flatnonzero(excess[0] > 0).tolist():
            beyond_noise = excess[:, i] > SURPRISE / GATE * self._services.screen.reach(i, self._noise[i])
            if beyond_noise[0] or is_contested or self._inflations:
                self._at_least[i] = abs(used[i] - mean[i])
            # Both this reading and the one before, so that noise alone does not do it.
            if beyond_noise.all():
                bound = lowest[i] if used[i] < lowest[i] else highest[i]
                self._notes.append(f"{self._tags.measured[i]}: {HELD.format(bound)}")
        if self._released:
            depths = bounds.depths(belief)
            if passed := [i for i in self._released if depths[i] < 0]:
                self._notes += [bounds.note(GAVE_WAY, i, belief) for i in passed]
                self._last_past_bound = self._before.rows
            elif self._before.rows > self._last_past_bound + _BOUND_MEMORY:
                self._released = tuple(i for i in self._released if depths[i] < SURPRISE)

    def _widened(self, belief: Any, mean: Vector, std: Vector, others: list[tuple[Vector, Vector]]) -> Vector:
        ratios = {i: item.sensor_variance / self._noise[i] ** 2 for i, item in self._inflations.items()}
        for i, item in sorted(self._inflations.items()):
            is_noise = ratios[i] > 2 and 4 * item.added**2 < item.sensor_variance
            self._notes.append(
                f"{self._tags.measured[i]}: {inflation.NOISY if is_noise else inflation.BIASED}"
            )
        if noisy := [(i, ratio) for i, ratio in ratios.items() if ratio > 1.01]:
            self._cover.from_sensor_noise = self._services.inflator.from_sensor_noise(belief, noisy)
        wide = self._cover.widen(
            self._services.estimator, belief, self._tags.readout, mean, std, others
        ).copy()
        for i, least in self._at_least.items():
            wide[i] = max(wide[i], least)
        self._cover.added_variance = wide**2 - std**2
        return wide


def status_of(estimator: Estimator, belief: Any, notes: Collection[str]) -> tuple[bool, str]:
    """Whether the step counts as good, and its status."""
    ok, remark = estimator.remark(belief) or (True, "")
    if not (remark or notes):
        return ok, OK
    parts = [OK, *notes, remark] if ok else [f"failed: {remark}", *notes]
    return ok, "; ".join(filter(None, dict.fromkeys(parts)))
