"""Judging a run against the truth, and against the normal run with the same noise."""

from collections.abc import Mapping
from math import inf, nan
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.blocks.options import Name, label
from idaes_estim.compiler.addresses import name_of
from idaes_estim.compiler.inequalities import read_limits
from idaes_estim.errors import EvaluationError, FlowsheetError
from idaes_estim.model.readout import Readout
from idaes_estim.results.simulation import Simulation
from idaes_estim.runtime.runner import LATE
from idaes_estim.runtime.state import OK
from idaes_estim.studies.commissioning.trial import Trial
from idaes_estim.studies.commissioning.true_plant import TruePlant
from idaes_estim.uncertainty.flowsheet_bounds import gather_limits
from idaes_estim.uncertainty.setting import Limits

# In standard deviations of the estimate.
COVERED, RECOVERED, FAR_OUT = 2.0, 4.0, 5.0
# A run has recovered only if it ends with this many good rows.
_SETTLED_ROWS = 5
# Where no noise says what is small, this share of a value is.
SMALL_SHARE = 1e-3
PASSED = "passed"


def watched_limits(plant: TruePlant, given: Mapping[Name, tuple[float, float]], times: Vector) -> Limits:
    """The `given` bounds, and the flowsheet's bounds and inequalities. `lower` and `upper` are by row."""
    original, bounds, names = plant.original.model, dict(given), plant.model.variables.names
    try:
        timed = read_limits(plant.compilation)
    except FlowsheetError as error:
        timed = None
        plant.notes.append(f"The flowsheet's inequalities were not watched: {error}")
    superseded = set() if timed is None else {names[place] for place in timed.superseded}
    tagged = {tag: name_of(address) for tag, address in plant.original.slice.declared.outputs.items()}
    moving = original.responds(original.tags.readout)[0]
    for tag, moves in zip(original.tags.outputs, moving, strict=True):
        (least, most), (low, high) = original.tags.bounds[tag], bounds.get(tag, (-inf, inf))
        if moves and np.isfinite([least, most]).any() and tagged.get(tag) not in superseded:
            bounds[tag] = max(least, low), min(most, high)
    own, untagged = gather_limits(original), set(names) - superseded - set(tagged.values())
    rest = [i for i, name in enumerate(own.quantities.names) if name in untagged]
    places = np.array([names.index(own.quantities.names[i]) for i in rest], dtype=int)
    quantities = plant.compilation.readout(list(bounds)) + plant.model.readout_of(places)
    pairs = np.reshape([*bounds.values(), *zip(own.lower[rest], own.upper[rest], strict=True)], (-1, 2))
    lower, upper = (np.tile(side, (len(times), 1)) for side in pairs.T)
    if timed is None or not len(timed.quantities):
        return Limits(quantities, lower, upper)
    floor, ceiling = (np.vstack([side[:1], side]) for side in timed.bounds.at_ends(times))
    return Limits(quantities + timed.quantities, np.hstack([lower, floor]), np.hstack([upper, ceiling]))


class Judge:
    """`aims` are the quantities that have set points."""

    def __init__(self, normal: Trial, run: Simulation, limits: Limits, aims: list[Name]) -> None:
        self._limits, self._times = limits, normal.conditions.times
        self._aims = [label(name) for name in aims]
        self._inputs = [tag for tag in self._aims if tag in run.inputs]
        self._aimed_at = normal.conditions.plant.compilation.readout(
            [n for n in aims if n not in self._inputs]
        )
        self._normal_distance = self._distances(normal, run)
        aimed = self._aimed_values(normal, run)
        settled = self._normal_distance.iloc[len(aimed) // 2 :]
        self._aim_noise = np.fmax(self._noise(run, aimed), 3 * np.sqrt((settled.diff() ** 2).mean()))
        self._limit_noise = self._noise(run, self._values(normal, limits.quantities)).to_numpy()
        # A plant that starts past a limit is given the time that the normal run needs to get inside.
        outside = np.logical_and.accumulate(self._excess(normal) > 0, axis=0)
        self._starting_outside = np.zeros(limits.lower.shape, dtype=bool)
        self._starting_outside[: len(outside)] = outside & ~outside[-1]

    def _excess(self, trial: Trial) -> Matrix:
        values = self._values(trial, self._limits.quantities).to_numpy()
        lower, upper = self._limits.lower[: len(values)], self._limits.upper[: len(values)]
        return np.fmax(np.fmax(lower - values, values - upper), 0.0)

    @staticmethod
    def _values(trial: Trial, readout: Readout) -> pd.DataFrame:
        values = np.full((len(trial.rows), len(readout)), nan)
        for k, row in enumerate(trial.rows if len(readout) else ()):
            try:
                values[k] = readout.values(row.point)[1]
            except EvaluationError:
                continue
        return pd.DataFrame(values, trial.conditions.index[: len(values)], readout.names)

    @staticmethod
    def _noise(run: Simulation, values: pd.DataFrame) -> pd.Series:
        """For each column, the change that is too small to tell from normal running."""
        noise = SMALL_SHARE * values.abs().max().fillna(0.0) + 1e-9
        if run.estimates is None:
            return noise
        std = run.estimates.std.iloc[len(values) // 2 :].median().reindex(noise.index).fillna(0.0)
        # The error bar of a tag that the sensors say little about must not excuse a real excursion.
        std = std.where(std.index.isin(run.estimates.samples.columns), np.minimum(std, 3 * noise))
        return (3 * std).where(std > 0, noise)

    def _aimed_values(self, trial: Trial, run: Simulation) -> pd.DataFrame:
        values = self._values(trial, self._aimed_at)
        values.columns = pd.Index([name for name in self._aims if name not in self._inputs])
        return values.join(run.truth[self._inputs])

    def _distances(self, trial: Trial, run: Simulation) -> pd.DataFrame:
        """From each set point, or from the nearer edge of a zone."""
        values = self._aimed_values(trial, run)
        return values if run.control is None else run.control.distances(values)

    def score(
        self, trial: Trial, run: Simulation, without: Simulation | None
    ) -> tuple[dict[str, Any], pd.DataFrame]:
        """The scenario's row of the table, and its figures by tag. `without` is the run without its upset."""
        start = trial.scenario.start
        first = min(start, max(len(trial.rows) - 1, 0))
        distance = self._distances(trial, run)
        excess = np.where(self._starting_outside[: len(trial.rows)], 0.0, self._excess(trial))
        broken = (excess > self._limit_noise).any(axis=1)
        violation = pd.Series(excess[first:].max(axis=0, initial=0.0), self._limits.quantities.names)
        deviation = distance.iloc[first:].max()
        errors, measured = _normalised_errors(run)
        astray = (errors[measured] > RECOVERED).any(axis=1).to_numpy()
        unsettled = self._off_target(distance, first, without is None) if self._aims else astray
        notes = _notes(run)
        # In the normal run, every warning is a false alarm.
        usual = [list(filter(_is_routine, row)) for row in notes] if without is None else _notes(without)
        told = [
            (k, note)
            for k in range(start, len(notes))
            for note in notes[k]
            if k >= len(usual) or note not in usual[k]
        ]
        row = {
            "kind": trial.scenario.kind,
            **_worst("violation", violation, self._limit_noise),
            **_worst("deviation", deviation, self._aim_noise.to_numpy()),
            "recovery_time": self._recovery_time(trial, unsettled | broken),
            "estimate_recovery_time": nan if run.estimates is None else self._recovery_time(trial, astray),
            **_error_bar_scores(run, errors, measured, first),
            "told": bool(told),
            "told_after": self._times[told[0][0]] - self._times[start] if told else nan,
            "first_status": told[0][1] if told else "",
            "failed_steps": 0 if run.estimates is None else int((~run.estimates.ok).sum()),
            "failed_moves": 0 if run.control is None else int((~run.control.ok).sum()),
            "rows": len(trial.rows) - first,
            "stopped": trial.stopped,
        }
        findings = {
            "stopped": trial.stopped,
            "limit broken": broken[first:].any(),
            "not recovered": row["recovery_time"] == inf and not trial.stopped,
            "wrong but ok": row["silent_measured"] > 0,
            "hidden wrong but ok": row["silent_hidden"] > 0,
            "failed steps": row["failed_steps"] or row["failed_moves"],
        }
        row["findings"] = ", ".join(name for name, found in findings.items() if found) or PASSED
        by_tag = {
            "violation": violation.groupby(level=0, sort=False).max(),
            "deviation": deviation,
            "coverage": (errors.iloc[first:] <= COVERED).mean(),
            "worst_error": errors.iloc[first:].max(),
        }
        return row, pd.DataFrame(by_tag)

    def _off_target(self, distance: pd.DataFrame, first: int, is_normal: bool) -> Mask:
        """The rows that are further from a set point than the normal run, by over a tenth of the peak."""
        extra = distance - self._normal_distance.reindex(distance.index).fillna(0.0)
        if is_normal:
            extra = distance  # The normal run itself can only be judged by its set points.
        # An input must move to take up a load, so its set point counts only where there is no other.
        judged = [name for name in extra if name not in self._inputs] or list(extra)
        band = np.fmax(self._aim_noise, 0.1 * extra.iloc[first:].max())
        return (extra[judged] > band[judged]).any(axis=1).to_numpy()

    def _recovery_time(self, trial: Trial, bad: Mask) -> float:
        start = trial.scenario.start
        rows = start + np.flatnonzero(bad[start:])
        if trial.stopped or (len(rows) and rows[-1] >= len(bad) - _SETTLED_ROWS):
            return inf
        return float(self._times[rows[-1] + 1] - self._times[start]) if len(rows) else 0.0


def _worst(column: str, values: pd.Series, noise: Vector) -> dict[str, Any]:
    """Tags have different units, so the worst is the one that stands furthest out of its noise."""
    if not (values > 0).any():
        return {column: 0.0 if len(values) else nan, f"{column}_tag": ""}
    place = int(np.nanargmax(values.to_numpy() / noise))
    return {column: float(values.iloc[place]), f"{column}_tag": values.index[place]}


def _normalised_errors(run: Simulation) -> tuple[pd.DataFrame, list[str]]:
    """Each estimate's distance from the truth in its own standard deviations, and the measured tags."""
    if run.estimates is None:
        return pd.DataFrame(index=run.truth.index), []
    tags = [tag for tag in run.estimates.mean if tag in run.truth and tag not in run.inputs]
    truth = run.truth[tags]
    # A tag that is known exactly still differs by the integrators' tolerance.
    std = run.estimates.std[tags] + 1e-6 * truth.abs() + 1e-12
    return ((run.estimates.mean[tags] - truth).abs() / std).fillna(inf), list(run.estimates.samples)


def _error_bar_scores(
    run: Simulation, errors: pd.DataFrame, measured: list[str], first: int
) -> dict[str, float]:
    statuses = [] if run.estimates is None else run.estimates.status.iloc[first:]
    plain = np.array([all(map(_is_routine, _remarks(s))) for s in statuses], dtype=bool)
    scores = {"warned": float(1 - plain.mean()) if len(plain) else nan}
    for group, tags in (("measured", measured), ("hidden", [tag for tag in errors if tag not in measured])):
        own = errors[tags].to_numpy()[first:]
        scores[f"coverage_{group}"] = float((own <= COVERED).mean()) if own.size else nan
        scores[f"silent_{group}"] = float(((own > FAR_OUT).any(axis=1) & plain).mean()) if own.size else nan
    return scores


def _is_routine(note: str) -> bool:
    return note.endswith(f": {LATE}")


def _remarks(status: str) -> list[str]:
    return [note for note in status.split("; ") if note != OK]


def _notes(run: Simulation) -> list[list[str]]:
    """For each row, all that the estimate's and the move's status say beyond "ok"."""
    statuses = [part.status for part in (run.estimates, run.control) if part is not None]
    return [[note for status in row for note in _remarks(status)] for row in zip(*statuses, strict=True)]
