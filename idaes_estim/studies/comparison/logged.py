"""Comparing estimators along a real log, against readings that none of them sees."""

from dataclasses import replace

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix
from idaes_estim.blocks.base import OptionError
from idaes_estim.errors import listing, suggestion
from idaes_estim.logs.codes import error_codes
from idaes_estim.logs.schema import BoundLog
from idaes_estim.studies.comparison.candidates import Entry
from idaes_estim.studies.comparison.ranking import Lineup
from idaes_estim.studies.comparison.result import Comparison
from idaes_estim.studies.comparison.runs import Data, Logged, logged_trial

# A log is one run, so its intervals come from this many stretches of it.
_STRETCHES = 10


def compare_on_log(lineup: Lineup, log: pd.DataFrame, hidden: list[str]) -> Comparison:
    first, skip = lineup.first, lineup.skip
    bound, tags = BoundLog(first.plant.schema(), log), first.spec.model.tags
    lineup.check_units(first.plant)
    for tag in hidden:
        if tag not in tags.outputs:
            raise OptionError(f"hide: {tag!r} is not a measured tag. {suggestion(tag, tags.measured)}")
    bound.require(hidden)
    lineup.check_rows(len(bound.times))
    seen = {tag for spec in lineup.specs for tag in spec.model.tags.measured} - set(hidden)
    unseen = [tag for tag in tags.outputs if tag in bound.columns and tag not in seen]
    readings = pd.DataFrame(_reference(bound, unseen, first), columns=unseen)
    if not (unseen := [tag for tag in unseen if readings[tag].iloc[skip:].notna().any()]):
        raise OptionError(
            "there are no unseen readings to score the estimators on. "
            f"Hide a sensor that has some, from {listing(tags.measured)}."
        )
    scorer, noise = lineup.scorer(unseen), first.spec.setting.sensor_noise
    scored, stretches = scorer.tags, min(_STRETCHES, len(readings) - skip)
    bias, variance = (
        pd.Series(part, tags.measured).reindex(scored, fill_value=0.0).to_numpy()
        for part in (noise.mean, noise.cov.diagonal())
    )
    study = Logged(
        lineup.specs,
        [_data(entry, log, hidden) for entry in lineup.field.values()],
        readings[scored].to_numpy(),
        replace(scorer, stretches=stretches, bias=bias, variance=variance),
    )
    results = lineup.run(logged_trial, study, len(lineup.field))
    setup = (
        f"A log of {len(readings)} rows. Errors are taken against the readings of {listing(scored)}, which "
        f"no estimator saw, and so include their noise. Intervals come from {stretches} stretches of the log."
    )
    outcomes = {label: [outcome] for label, outcome in zip(lineup.field, results, strict=True)}
    return lineup.result(outcomes, scored, bound.frame.index, "log", setup)


def _reference(bound: BoundLog, tags: list[str], first: Entry) -> Matrix:
    """Each reading at the row nearest to when it was sampled, without error codes and those out of range."""
    values = bound.values(tags)
    for some in bound.take_late(tags, bound.times, values, np.zeros(len(tags))).values():
        for sample in some:
            if sample.time >= bound.times[0]:
                values[np.abs(bound.times - sample.time).argmin(), sample.sensor] = sample.value
    for tag, column in zip(tags, values.T, strict=True):
        low, high = first.spec.options.valid_range.get(tag, (-np.inf, np.inf))
        column[(column < low) | (column > high) | error_codes(column)] = np.nan
    return values


def _data(entry: Entry, log: pd.DataFrame, hidden: list[str]) -> Data:
    bound, tags = BoundLog(entry.plant.schema(), log), entry.spec.model.tags
    bound.require([*tags.inputs, *tags.measured])
    entry.block.check_times(bound.times)
    samples = bound.values(tags.measured)
    samples[:, [tag in hidden for tag in tags.measured]] = np.nan
    late = bound.take_late(tags.measured, bound.times, samples, np.zeros(len(tags.measured)))
    return Data(bound.times, bound.held_inputs(tags.inputs), samples, late)
