"""Second explanations of the data, filtered beside the estimate until the data tell them apart.

A surprising reading may be a spike or a runaway, a zero an outage or a trip. A bound may be wrong, and so may
a part of the model that no sensor points to. The estimate follows one explanation, and a `Rival` follows the
other. The error bars cover both, until the rival takes the estimate's place or is dropped.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import AnyBelief, Estimator
from idaes_estim.runtime import screening
from idaes_estim.runtime.bounds import HELD
from idaes_estim.runtime.evidence import Evidence, Forecast
from idaes_estim.runtime.innovation_tests import NEUTRAL
from idaes_estim.runtime.screening import (
    DOUBTFUL,
    FOLLOWED,
    GATE,
    IMPOSSIBLE,
    OUTAGE,
    SURPRISE,
    UNMOVED,
    WILD,
)
from idaes_estim.runtime.state import Rival

EARLIER_READING = "an earlier reading is still in doubt"

# A rival's score is like a log-likelihood ratio. No single row decides.
_DECISIVE, _MOST_A_ROW = 6.0, 3.0
# In rows: between looks at a bound on which the estimate rests, and the time that a rival gets to pass one.
_BOUND_INTERVAL, _BOUND_PATIENCE = 10, 20
_PATIENCE = 200  # For a rival that nothing has refuted or borne out.
_MERGED = 0.3  # In standard deviations.

Contender = tuple[Rival, Forecast | None]  # It has no forecast where the model has no such state.


def so_far(row: Evidence) -> list[Rival]:
    """Those of the row before, with one for each input that is unknown."""
    rivals, waiting = [], dict(row.unknown_inputs)
    for rival in row.before.doubts.rivals:
        inputs = tuple((i, waiting.pop(i)) for i, _ in rival.inputs if i in waiting)
        rivals.append(_past_crossed_bounds(row, rival._replace(inputs=inputs, age=rival.age + 1)))
    if row.inflations and len(row.estimator.model.start.x) > 1 and not any(r.suspects_all for r in rivals):
        rivals.append(Rival(row.start, suspects_all=True))
    return rivals + [Rival(row.start, inputs=(entry,)) for entry in waiting.items()]


def _past_crossed_bounds(row: Evidence, rival: Rival) -> Rival:
    """One that lets bounds go must not be held back by the next that the model leads it through."""
    if not (rival.releases and row.dt):
        return rival
    others = set(range(len(row.estimator.bounds.lower))) - set(row.released)
    crossed = row.services.bounds.crossed_by_model(rival.belief, row.u, row.dt, others)
    return rival._replace(releases=tuple(sorted({*rival.releases, *crossed})))


def _estimator_of(row: Evidence, rival: Rival) -> Estimator:
    return row.services.bounds.without(tuple(sorted({*row.released, *rival.releases})))


def forecast(row: Evidence, rival: Rival) -> Forecast | None:
    u = row.u.copy()
    for i, value in rival.inputs:
        u[i] = value
    with suppress(EvaluationError):
        if rival.belief is not None:
            return row.forecast(_estimator_of(row, rival), rival.belief, u, rival)
    return None


def borne_out(row: Evidence, main: Forecast, rivals: list[Contender]) -> set[int]:
    """The sensors whose reading is nearer to what their doubted one before would lead to."""
    return {
        i
        for rival, its in rivals
        if its is not None
        for i in rival.believes
        if max(abs(its.innovation[i]), GATE / 2 * row.gate_stds(main)[i]) < abs(main.innovation[i])
    }


def scored(
    row: Evidence, rival: Rival, its: Forecast | None, main: Forecast, verdicts: Mapping[int, str]
) -> Rival:
    """After the evidence of the sensors that are not in dispute."""
    if its is None or not (rival.believes or rival.releases or rival.is_over):
        return rival
    gain = 0.0
    for i in np.flatnonzero(np.isfinite(row.y)).tolist():
        if i not in rival.believes and verdicts.get(i) not in IMPOSSIBLE | (DOUBTFUL - {WILD}):
            own, other = abs(its.innovation[i]), abs(main.innovation[i])
            # Neither gets credit for a reading that it did not expect itself.
            if min(own / its.std[i], other / main.std[i]) < GATE or rival.releases:
                ratio = (other**2 - own**2) / (2 * (row.noise[i] ** 2 + min(own, other) ** 2))
                gain += math.copysign(max(abs(ratio) - 1, 0.0), ratio)
    score = rival.score + min(max(gain, -_MOST_A_ROW), _MOST_A_ROW)
    return rival._replace(score=min(score, 2 * _DECISIVE))


def winner(
    row: Evidence, rivals: list[Contender], verdicts: Mapping[int, str]
) -> tuple[Rival, Forecast] | None:
    for entry in sorted(rivals, key=lambda entry: not entry[0].releases):
        rival, its = entry
        if its is None:
            continue
        if rival.releases:
            if rival.score >= _DECISIVE and _model_crosses(row, rival, its):
                return entry  # type: ignore[return-value]
        elif rival.believes:
            read = [i for i in rival.believes if verdicts.get(i) == FOLLOWED or not np.isnan(row.y[i])]
            if rival.score >= _DECISIVE or (read and all(verdicts.get(i) == FOLLOWED for i in read)):
                return entry  # type: ignore[return-value]
    return None


def _model_crosses(row: Evidence, rival: Rival, its: Forecast) -> bool:
    """Whether the model itself leads past the bounds that the rival has passed."""
    bounds = row.services.bounds
    depths = bounds.depths(its.belief)
    passed = [i for i in rival.releases if depths[i] < 0]
    return bool(bounds.crossed_by_model(row.start, row.u, row.dt, passed))


def adopt(row: Evidence, rival: Rival, its: Forecast) -> Forecast:
    row.start, row.sensors = rival.belief, list(row.sensors)
    row.released = tuple(sorted({*row.released, *rival.releases}))
    if rival.releases:
        row.last_past_bound = row.before.rows
        # The surprises were the bound's doing.
        row.inflations, row.statistics = {}, [NEUTRAL] * len(row.sensors)
    elif rival.score >= _DECISIVE:
        for i in rival.believes:
            row.sensors[i] = screening.believed(row.sensors[i], float(row.y[i]))
    return its


def remaining(row: Evidence, rivals: list[Contender], verdicts: Mapping[int, str]) -> list[Contender]:
    """Those that go on. A sensor that comes back does not say whether the plant had really tripped."""
    found = []
    for rival, its in rivals:
        if _still_stands(row, rival, verdicts):
            found.append((rival, its))
        elif any(_last_verdict(row, i) == OUTAGE for i in rival.believes):
            found.append((rival._replace(believes=(), is_over=True, age=0), its))
    return found


def _last_verdict(row: Evidence, sensor: int) -> str:
    return doubt.verdict if (doubt := row.before.sensors[sensor][5]) else ""


def _still_stands(row: Evidence, rival: Rival, verdicts: Mapping[int, str]) -> bool:
    """Whether the doubt that it was made for remains."""
    if rival.is_over:
        return rival.age <= _PATIENCE
    if rival.suspects_all:
        return bool(row.inflations)
    if rival.ignores:
        return all(screening.has_never_moved(row.sensors[i]) for i in rival.ignores)
    if rival.believes and rival.belief is None and (row.inflations or FOLLOWED in verdicts.values()):
        return False  # It was refuted on the word of a model that has since proved wrong.
    unread = np.isnan(row.y)
    return all(
        unread[i] or verdicts.get(i) in (DOUBTFUL - {WILD}) | (IMPOSSIBLE - {screening.FROZEN})
        for i in rival.believes
    )


def raised(
    row: Evidence,
    main: Forecast,
    belief: AnyBelief,
    rivals: list[Contender],
    verdicts: Mapping[int, str],
) -> list[Contender]:
    found: list[Contender] = []
    taken = {i for rival, _ in rivals for i in rival.believes}
    doubted = {i: verdict for i, verdict in verdicts.items() if verdict in DOUBTFUL and i not in taken}
    for is_wild in (True, False):
        if group := tuple(i for i, verdict in doubted.items() if (verdict == WILD) == is_wild):
            found.append((Rival(None, believes=group), main))
    if not any(rival.releases for rival, _ in rivals) and (releases := _suspect_bounds(row, main, belief)):
        rival = _past_crossed_bounds(row, Rival(row.start, releases=releases))
        its = forecast(row, rival)
        found.append((scored(row, rival, its, main, verdicts), its))
    return found


def _suspect_bounds(row: Evidence, main: Forecast, belief: AnyBelief) -> tuple[int, ...]:
    """The bounds on which the estimate rests, if the model or the readings press against them."""
    estimator, bounds = row.estimator, row.services.bounds
    if not (row.dt and estimator.keeps_bounds):
        return ()
    surprised = bool((np.abs(main.innovation) > SURPRISE * np.array(row.gate_stds(main))).any())
    if row.before.rows < row.next_bound_check and not surprised:
        return ()
    if not (estimator.is_held_back(main.belief) or estimator.is_held_back(belief)):
        return ()
    row.next_bound_check = row.before.rows + _BOUND_INTERVAL
    resting = (bounds.resting(main.belief) | bounds.resting(belief)) - set(row.released)
    if surprised or row.inflations:
        return tuple(sorted(resting))
    crossed = bounds.crossed_by_model(row.start, row.u, row.dt, resting)
    if (
        resting
        and not crossed
        and bounds.crossed_by_model(row.start, row.u, _BOUND_INTERVAL * row.dt, resting)
    ):
        row.next_bound_check = row.before.rows + 1  # It is about to cross.
    return tuple(sorted(crossed))


def updated(
    row: Evidence,
    rivals: list[Contender],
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
        if refuted and not (rival.believes and row.inflations):
            if doubted and WILD not in map(verdicts.get, doubted):
                kept.append(rival._replace(belief=None))
            continue
        for i in doubted:
            row.at_least[i] = abs(row.y[i] - mean[i])
        belief, outputs = _rival_update(row, rival, its, used, verdicts, doubted)
        rival = rival._replace(belief=belief)
        if outputs is None:
            continue
        if rival.releases:
            rival, matters = _test_bounds(row, rival)
            if not rival.releases:
                continue
            # No error bar may collapse on a bound, unless nothing but one prediction speaks against that.
            if rival.age or np.isfinite(used).any():
                matters = matters or bool((std < outputs[1] / 2).any())
        elif rival.ignores:
            matters = _test_stillness(row, rival, *outputs)
            if not matters and rival.age > _PATIENCE:
                continue
        elif not (matters := rival.suspects_all):
            matters = bool((np.abs(outputs[0] - mean) > _MERGED * std).any())
            if not (matters or doubted or rival.inputs):
                continue
            row.notes += [
                f"{row.tags.measured[i]}: {EARLIER_READING}" for i in rival.believes if i not in verdicts
            ]
        kept.append(rival)
        if matters:
            row.cover.rivals.append(belief)
            others.append(outputs)
    return kept, others


def _rival_update(
    row: Evidence,
    rival: Rival,
    its: Forecast | None,
    used: Vector,
    verdicts: Mapping[int, str],
    doubted: list[int],
) -> tuple[AnyBelief, tuple[Vector, Vector] | None]:
    """Its new belief, with the tags' means and stds; None for both where the model has no such state."""
    if its is None:
        return None, None
    readings, estimator = used.copy(), _estimator_of(row, rival)
    jumps = doubted + [i for i, verdict in verdicts.items() if verdict == FOLLOWED]
    if rival.releases:
        # It may have expected a reading that the bound made look wild.
        doubted = [i for i, v in verdicts.items() if v == WILD and abs(its.innovation[i]) < GATE * its.std[i]]
    if rival.releases or rival.is_over:
        jumps += np.flatnonzero(np.abs(used - its.expected) > GATE * its.std).tolist()
    readings[doubted], readings[list(rival.ignores)] = row.y[doubted], np.nan
    with suppress(EvaluationError), np.errstate(all="ignore"):
        if row.dt and (tripped := {i: its.innovation[i] for i in doubted if verdicts[i] == OUTAGE}):
            its = row.with_trip(estimator, its, tripped)
        belief = row.corrected(estimator, its, readings, set(jumps) - set(rival.ignores))
        outputs = estimator.outputs(belief)
        if math.isfinite(outputs[0].dot(outputs[1])):
            return belief, outputs
    return None, None


def _test_stillness(row: Evidence, rival: Rival, mean: Vector, std: Vector) -> bool:
    """Whether a sensor that has never moved is far from where the model alone would have it.

    The rival's score is that distance when it was last looked into.
    """
    ignored = list(rival.ignores)
    apart = np.abs(mean[ignored] - [row.sensors[i][0] for i in ignored])
    far = apart > np.maximum(screening.LEAST_MOVEMENT * row.noise[ignored], std[ignored])
    if far.any() and abs((apart / row.noise[ignored]).max() - rival.score) > GATE:
        for i in ignored:
            row.sensors[i] = screening.to_look_into(row.sensors[i])
    doubted = np.flatnonzero(apart > screening.AT_ODDS * np.maximum(row.noise[ignored], std[ignored]))
    row.notes += [f"{row.tags.measured[ignored[j]]}: {UNMOVED}" for j in doubted]
    return bool(len(doubted))


def _test_bounds(row: Evidence, rival: Rival) -> tuple[Rival, bool]:
    """The rival with the bounds that it should let go next, and whether it is well past one."""
    bounds = row.services.bounds
    depths = bounds.depths(rival.belief)
    passed = [i for i in rival.releases if depths[i] < (0 if rival.score >= _DECISIVE else -SURPRISE)]
    if not passed and (depths[list(rival.releases)] > (-1 if rival.age > _BOUND_PATIENCE else 1)).all():
        return rival._replace(releases=()), False
    releases = rival.releases
    if passed:
        releases = tuple(sorted({*releases, *bounds.resting(rival.belief)} - set(row.released)))
    matters = bool(passed) and (rival.score > 0 or rival.age > 2)
    if matters:
        row.notes += [bounds.note(HELD, i, rival.belief) for i in passed]
    return rival._replace(releases=releases), matters
