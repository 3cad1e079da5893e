"""Taking in a row that is not a usual one: screening, inflation, rivals, and error bars that cover them."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import AnyBelief, Estimator
from idaes_estim.runtime import inflation, rivals, screening
from idaes_estim.runtime.bounds import GAVE_WAY, HELD
from idaes_estim.runtime.evidence import Evidence, Forecast
from idaes_estim.runtime.innovation_tests import bias_in, size_in
from idaes_estim.runtime.screening import FOLLOWED, GATE, SURPRISE, UNMOVED, WILD
from idaes_estim.runtime.state import OK, Record, State

_BOUND_MEMORY = 200  # The rows for which a bound that proved wrong stays away.
# In standard deviations: the most that a controller heeds of a wild reading whose upset would grow.
_RUNAWAY_GATE, _GROWTH = 4 * GATE, 1.01


class Row(Evidence):
    def predict(self) -> Forecast:
        return self.forecast(self.estimator, self.start, self.u)

    def correct(self, main: Forecast) -> tuple[State, Record]:
        contenders = [(rival, rivals.forecast(self, rival)) for rival in rivals.so_far(self)]
        sensors, verdicts = self._judge(main, rivals.borne_out(self, main, contenders))
        contenders = [(rivals.scored(self, rival, its, main, verdicts), its) for rival, its in contenders]
        adopted: Collection[int] = ()
        superseded = main
        if winner := rivals.winner(self, contenders, verdicts):
            main, adopted = rivals.adopt(self, *winner), winner[0].believes
            contenders = [entry for entry in contenders if entry is not winner]
            sensors, verdicts = self._judge(main, adopted)
        belief, used = self._update(main, verdicts)
        self.cover.hedged = self._hedged(main, used, verdicts)
        self.sensors = sensors
        self._learn(main, used, verdicts, adopted, superseded)
        self.notes[:0] = [
            f"{self.tags.measured[i]}: {screening.note_on(verdict)}"
            for i, verdict in sorted((dict.fromkeys(adopted, FOLLOWED) | verdicts).items())
            if verdict != UNMOVED
        ]
        mean, std = self.estimator.outputs(belief)
        if not math.isfinite(mean.dot(std)):
            raise EvaluationError("the estimate is not finite")

        contenders = rivals.remaining(self, contenders, verdicts)
        contenders += rivals.raised(self, main, belief, contenders, verdicts)
        kept, others = rivals.updated(self, contenders, used, verdicts, mean, std)
        self._note_bounds(belief, used, mean, any(rival.releases for rival in kept))
        std = self._covering_std(belief, mean, std, others)
        doubts = self.before.doubts._replace(
            rivals=tuple(kept),
            inflations=self.inflations,
            released=self.released,
            next_bound_check=self.next_bound_check,
            last_past_bound=self.last_past_bound,
        )
        state = self.before._replace(
            belief=belief, sensors=sensors, statistics=self.statistics, doubts=doubts
        )
        innovation = np.where(np.isnan(used), np.nan, main.innovation)
        self.cover.added_noise, self.cover.released = main.added_noise, self.released
        ok, status = status_of(self.estimator, belief, self.notes)
        return state, Record(belief, mean, std, ok, status, innovation, main.std, main.expected, self.cover)

    def _judge(self, main: Forecast, borne_out: Collection[int]) -> tuple[list[Any], dict[int, str]]:
        readings, innovations = self.y.tolist(), main.innovation.tolist()
        return self.services.screen.judge(
            self.sensors, readings, innovations, self.gate_stds(main), borne_out
        )

    def _update(self, main: Forecast, verdicts: dict[int, str]) -> tuple[AnyBelief, Vector]:
        """The estimate's new belief, and the readings that it used."""
        used = self.y.copy()
        used[[i for i, verdict in verdicts.items() if verdict not in (FOLLOWED, UNMOVED)]] = np.nan
        followed = [i for i, verdict in verdicts.items() if verdict == FOLLOWED]
        try:
            return self.corrected(self.estimator, main, used, followed), used
        except EvaluationError:
            if not followed:
                raise
        # The model has no state that would give such a reading.
        verdicts.update(dict.fromkeys(followed, WILD))
        return self._update(main, verdicts)

    def _hedged(self, main: Forecast, used: Vector, verdicts: Mapping[int, str]) -> AnyBelief:
        """The update with each wild reading cut to the gate, so that a controller loses no time on it.

        Where such an upset would grow by itself, a lost sample costs more than a needless move, and more of
        the reading counts.
        """
        if not (wild := [i for i, verdict in verdicts.items() if verdict == WILD]):
            return None
        readings, stds, hedged = used.copy(), np.array(self.gate_stds(main)), None
        with suppress(EvaluationError):
            for gates in (GATE * stds, _RUNAWAY_GATE * stds):
                readings[wild] = (main.expected + np.clip(main.innovation, -gates, gates))[wild]
                if hedged is None or self._grows(main.belief, hedged, wild):
                    hedged = self.estimator.correct(main.belief, readings)
        return hedged

    def _grows(self, belief: AnyBelief, other: Any, sensors: list[int]) -> bool:
        """Whether the model leads the two further apart at these sensors, with the inputs held."""
        model, points = self.estimator.model, [self.estimator.point(one) for one in (belief, other)]
        now, later = (
            np.abs(np.subtract(*(model.tags.readout.values(point)[1][sensors] for point in pair)))
            for pair in (points, [model.step(point, point.u, model.sample_time, 1e-6) for point in points])
        )
        return bool((later > _GROWTH * now).any())

    def _learn(
        self,
        main: Forecast,
        used: Vector,
        verdicts: Mapping[int, str],
        adopted: Collection[int],
        superseded: Forecast,
    ) -> None:
        """Raise or lower the inflation, by the innovations of the readings that were used."""
        if self.services.tests is None:
            return
        innovations, stds = np.where(np.isnan(used), np.nan, main.innovation).tolist(), main.std.tolist()
        tested, scales, noise = list(innovations), list(stds), self.noise.tolist()
        for i, item in self.inflations.items():
            scales[i] = item.innovation_std(stds[i], noise[i])
        followed = [i for i, verdict in verdicts.items() if verdict == FOLLOWED]
        for i in followed:
            # It counts as one large innovation, so that a change that keeps coming raises an alarm.
            tested[i] = math.copysign(GATE * scales[i], superseded.innovation[i])
        self.statistics, alarms = self.services.tests(self.statistics, self.sensors, tested, scales)
        evidence = {
            i: (bias_in(alarm) * scales[i], size_in(alarm) * scales[i]) for i, alarm in alarms.items()
        }
        for i in followed:
            size = abs(innovations[i])
            # One step needs no inflation. A change that goes on, even from the first reading of it, does.
            doubt = self.sensors[i][5]
            goes_on = i in adopted or i in self.inflations or (doubt is not None and doubt.wild > 2)
            if goes_on and size > SURPRISE * stds[i]:
                evidence[i] = 2 * size, size
        for i, (bias, scatter) in evidence.items():
            if i in alarms:
                self.at_least[i] = bias  # The inflation acts only from the next row on.
            stated = min(stds[i], float(superseded.std[i]))
            self.inflations[i] = inflation.raised(self.inflations.get(i), bias, scatter, stated, noise[i])
        for i, item in list(self.inflations.items()):
            if not math.isnan(innovations[i]):
                if (after := inflation.after_reading(item, innovations[i], stds[i], noise[i])) is None:
                    del self.inflations[i]
                else:
                    self.inflations[i] = after

    def _note_bounds(self, belief: AnyBelief, used: Vector, mean: Vector, has_rival: bool) -> None:
        estimator, bounds = self.estimator, self.services.bounds
        if not estimator.keeps_bounds:
            return
        lowest, highest = (part[: len(used)] for part in (estimator.bounds.lowest, estimator.bounds.highest))
        readings = np.array([used - estimator.sensor_mean, [state[0] for state in self.before.sensors]])
        excess = np.maximum(lowest - readings, readings - highest)
        for i in np.flatnonzero(excess[0] > 0).tolist():
            beyond_noise = excess[:, i] > SURPRISE / GATE * self.services.screen.reach(i, self.noise[i])
            if beyond_noise[0] or has_rival or self.inflations:
                self.at_least[i] = abs(used[i] - mean[i])
            # Both this reading and the one before, so that noise alone does not do it.
            if beyond_noise.all():
                bound = lowest[i] if used[i] < lowest[i] else highest[i]
                self.notes.append(f"{self.tags.measured[i]}: {HELD.format(bound)}")
        if self.released:
            depths = bounds.depths(belief)
            if passed := [i for i in self.released if depths[i] < 0]:
                self.notes += [bounds.note(GAVE_WAY, i, belief) for i in passed]
                self.last_past_bound = self.before.rows
            elif self.before.rows > self.last_past_bound + _BOUND_MEMORY:
                self.released = tuple(i for i in self.released if depths[i] < SURPRISE)

    def _covering_std(
        self, belief: AnyBelief, mean: Vector, std: Vector, others: list[tuple[Vector, Vector]]
    ) -> Vector:
        ratios = {i: item.sensor_variance / self.noise[i] ** 2 for i, item in self.inflations.items()}
        for i, item in sorted(self.inflations.items()):
            is_noise = ratios[i] > 2 and 4 * item.added**2 < item.sensor_variance
            self.notes.append(f"{self.tags.measured[i]}: {inflation.NOISY if is_noise else inflation.BIASED}")
        if noisy := [(i, ratio) for i, ratio in ratios.items() if ratio > 1.01]:
            self.cover.from_sensor_noise = self.services.inflator.from_sensor_noise(belief, noisy)
        wide = self.cover.widen(self.services.estimator, belief, self.tags.readout, mean, std, others).copy()
        for i, least in self.at_least.items():
            wide[i] = max(wide[i], least)
        self.cover.added_variance = wide**2 - std**2
        return wide


def status_of(estimator: Estimator, belief: AnyBelief, notes: Collection[str]) -> tuple[bool, str]:
    """Whether the step counts as good, and its status."""
    ok, remark = estimator.remark(belief) or (True, "")
    if not (remark or notes):
        return ok, OK
    parts = [OK, *notes, remark] if ok else [f"failed: {remark}", *notes]
    return ok, "; ".join(filter(None, dict.fromkeys(parts)))
