"""Training material from records that hold the true states."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.distributions import Distribution, Gaussian
from idaes_estim.errors import LogError, TrainingError, listing, suggestion
from idaes_estim.logs import match_columns, tidy_log
from idaes_estim.logs.codes import error_codes
from idaes_estim.logs.frame import stated_units
from idaes_estim.logs.schema import BoundLog, Schema, no_column
from idaes_estim.logs.units import seconds_in
from idaes_estim.lox.observer import Names
from idaes_estim.lox.records import Records, moves
from idaes_estim.lox.spacing import JITTER
from idaes_estim.lox.training.data import (
    FEWEST_SAMPLES,
    NOISE_DRAWS,
    Material,
    check_records,
    check_size,
    follows_inputs,
)
from idaes_estim.results.simulation import Simulation

REMEDY = "Give more or longer records."
_SHORTEST_RUN = 20


def recorded(source: Any, roles: Mapping[str, Any], noise: Any, random: np.random.Generator) -> Material:
    """`roles` holds the user's `inputs`, `measured` and `inferred`, any of which may be None."""
    records = list(source) if isinstance(source, list | tuple) else [source]
    if not records or not all(isinstance(record, pd.DataFrame | Simulation) for record in records):
        wrong = next(
            (type(r).__name__ for r in records if not isinstance(r, pd.DataFrame | Simulation)), "empty list"
        )
        raise TrainingError(
            f"give an ie.PlantModel, or records: DataFrames or results of ie.simulate. This is a {wrong}."
        )
    names = _names(records[0], roles)
    terms = _schema(records[0], [*names.inputs, *names.tags])
    check_size(names, sum(len(_truth(record)) for record in records))
    runs, lacking = [], Counter[str]()
    for i, record in enumerate(records, 1):
        what = f"record {i}" if len(records) > 1 else "the record"
        truth = BoundLog(replace(terms, tags=[*names.inputs, *names.tags]), _truth(record), what)
        truth.require(truth.schema.tags)
        u, x = truth.held_inputs(names.inputs), truth.values(names.tags)
        logged = isinstance(record, Simulation) and noise is None and set(names.measured) <= set(record.log)
        y = (
            record.log[names.measured].to_numpy(dtype=float, copy=True)
            if logged
            else x[:, : len(names.measured)].copy()
        )
        for column in (*(u := u.copy()).T, *y.T, *x.T):
            column[error_codes(column)] = np.nan
        # A sensor's own gaps are bridged as targets. A gap in anything else ends a run.
        x[:, : y.shape[1]] = pd.DataFrame(x[:, : y.shape[1]]).interpolate(limit_direction="both").to_numpy()
        lacking.update(
            dict(zip([*names.inputs, *names.tags], np.isnan(np.hstack([u, x])).sum(axis=0), strict=True))
        )
        runs += _unbroken(np.vstack([u[:1], u[:-1]]), y, x, _steps(truth, terms, what))
    if (count := sum(len(run[0]) for run in runs)) < FEWEST_SAMPLES:
        gaps = (
            f" Values of {listing(+lacking)} are missing in some rows, and every row needs them."
            if +lacking
            else ""
        )
        raise TrainingError(
            f"too little data: {count} samples of {listing(names.tags)} in unbroken stretches of "
            f"{_SHORTEST_RUN} or more, where training needs at least {FEWEST_SAMPLES}.{gaps} {REMEDY}"
        )
    forced = Records.of(runs)
    check_records(names, forced, REMEDY)
    if still := [tag for tag, moving in zip(names.tags, moves(forced.x), strict=True) if not moving]:
        raise TrainingError(
            f"{listing(still)} never moves in the records, so nothing can be learned of it. Record runs in "
            "which it does, or list the tags to estimate in `inferred`."
        )
    sensors = len(names.measured)
    readings_are_targets = np.array_equal(
        forced.y[~np.isnan(forced.y)], forced.x[:, :sensors][~np.isnan(forced.y)]
    )
    logged_noise = (
        _roughness(forced) if readings_are_targets else np.nanstd(forced.y - forced.x[:, :sensors], axis=0)
    )
    return Material(
        names,
        names.tags,
        terms,
        forced,
        None,
        _nominal(forced),
        _draws(noise, names.measured, random),
        logged_noise,
        np.pad(logged_noise * readings_are_targets, (0, len(names.tags) - sensors)),
        follows_inputs(forced),
        np.array([[-np.inf], [np.inf]]).repeat(len(names.tags), axis=1),
        "records",
    )


def _truth(record: pd.DataFrame | Simulation) -> pd.DataFrame:
    return record.truth if isinstance(record, Simulation) else record


def _names(first: pd.DataFrame | Simulation, roles: Mapping[str, Any]) -> Names:
    lists = {role: [tags] if isinstance(tags, str) else tags for role, tags in roles.items()}
    if isinstance(first, Simulation):
        own = {"inputs": first.inputs, "measured": [tag for tag in first.log if tag not in first.inputs]}
        lists |= {role: tags for role, tags in own.items() if lists[role] is None}
    columns = list(tidy_log(_truth(first)).columns)
    for role, tags in lists.items():
        wrong = tags is not None and not (
            isinstance(tags, Sequence) and all(isinstance(t, str) for t in tags)
        )
        if wrong or (tags is None and role != "inferred"):
            raise TrainingError(
                f"give `{role}`, a list of the records' columns. They are {listing(columns, 20)}."
            )
    inputs, measured = list(lists["inputs"]), list(lists["measured"])
    found = match_columns(columns, [*inputs, *measured])
    if missing := [tag for tag in (*inputs, *measured) if tag not in found]:
        raise no_column(missing, columns, "the record")
    taken = found.values()
    inferred = (
        [column for column in columns if column not in taken]
        if lists["inferred"] is None
        else lists["inferred"]
    )
    if twice := [tag for tag, count in Counter([*inputs, *measured, *inferred]).items() if count > 1]:
        raise TrainingError(f"{listing(twice)} is listed twice. A tag is an input, measured or inferred.")
    if not inferred:
        raise TrainingError(
            "the records hold nothing to estimate. Besides the inputs and sensors, they need a column of "
            "true values for each hidden state, as `truth` from ie.simulate has."
        )
    return Names(inputs, measured, [*measured, *inferred])


def _schema(first: pd.DataFrame | Simulation, tags: list[str]) -> Schema:
    log = tidy_log(_truth(first))
    index, stated = log.index, first.units if isinstance(first, Simulation) else stated_units(log)
    columns = match_columns(list(log.columns), tags) | {"time": "time"}
    units = {tag: stated[column] for tag, column in columns.items() if column in stated}
    steps = index[1:] - index[:-1]
    if isinstance(steps, pd.TimedeltaIndex):
        steps, units["time"] = steps.total_seconds(), "s"
    steps = np.asarray(steps, dtype=float) if len(steps) else np.ones(1)
    usual = steps[np.abs(steps / np.quantile(steps, 0.5, method="lower") - 1) <= JITTER].mean()
    return Schema(float(f"{usual:.9g}"), seconds_in(units.get("time")), units, name="the first record")


def _steps(record: BoundLog, terms: Schema, what: str) -> Vector:
    steps = np.diff(record.times) / terms.sample_time
    if len(steps) > 2 and abs((usual := np.median(steps)) - 1) > JITTER / 2:
        raise LogError(
            f"the rows of {what} are {usual * terms.sample_time:.4g} apart, and those of the first "
            f"{terms.sample_time:g}. A network has one sample time, so resample the records to it."
        )
    return steps


def _unbroken(u: Matrix, y: Matrix, x: Matrix, steps: Vector) -> list[tuple[Matrix, Matrix, Matrix]]:
    whole = ~np.isnan(np.hstack([u, x]).sum(axis=1))
    cuts = np.flatnonzero((np.abs(steps - 1) > JITTER) | ~whole[1:] | ~whole[:-1]) + 1
    parts = zip(*(np.split(part, cuts) for part in (u, y, x)), strict=True)
    return [run for run in parts if len(run[0]) >= _SHORTEST_RUN]


def _roughness(records: Records) -> Vector:
    """Each sensor's white noise, from third differences, in which a smooth signal leaves little."""
    differences = [np.diff(y[~np.isnan(y)], 3) for y in records.y.T]
    return np.array([np.quantile(np.abs(part), 0.68) / 20**0.5 for part in differences])


def _nominal(records: Records) -> Vector:
    """The input of the unforced runs, if there are some, or else the middle of the range."""
    held = Counter[tuple[float, ...]]()
    for u, _, _ in records.runs():
        held[tuple(u[0])] += len(u) * (not np.ptp(u, axis=0).any())
    level, samples = held.most_common(1)[0]
    return (
        np.array(level)
        if samples > 0.15 * len(records)
        else (records.u.min(axis=0) + records.u.max(axis=0)) / 2
    )


def _draws(noise: Any, measured: list[str], random: np.random.Generator) -> Matrix:
    draws = np.zeros((NOISE_DRAWS, len(measured)))
    if noise is not None and not isinstance(noise, Mapping):
        raise TrainingError(f"measurement_noise: give a dict by tag, not a {type(noise).__name__}.")
    for key, value in (noise or {}).items():
        tags = key if isinstance(key, tuple) else (key,)
        for tag in tags:
            if tag not in measured:
                raise TrainingError(
                    f"measurement_noise: {tag!r} is not measured. {suggestion(tag, measured)}"
                )
        if isinstance(value, Real) and 0 <= float(value) < np.inf:
            value = Gaussian(np.zeros(len(tags)), np.full(len(tags), float(value)))
        if not isinstance(value, Distribution) or value.dim != len(tags):
            raise TrainingError(
                f"measurement_noise: {listing(tags)}: give a standard deviation or a distribution, not "
                f"{value!r}."
            )
        draws[:, [measured.index(tag) for tag in tags]] = value.sample(random, NOISE_DRAWS)
    return draws
