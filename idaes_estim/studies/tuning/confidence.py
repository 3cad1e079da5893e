"""The table of a tuning: each value with its 95% interval, and a note where the data leave it open."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Mask
from idaes_estim.blocks.options import label
from idaes_estim.errors import listing
from idaes_estim.studies.tuning.fisher_scoring import Fit, Search
from idaes_estim.studies.tuning.result import COLUMNS
from idaes_estim.studies.tuning.unknowns import Tunables

_Z = 1.96
# A noise level is determined if its interval is within a factor of two either way.
_LEVEL_ERROR = 0.35
# A parameter is determined if its standard error is below its prior's, or below this share of its value.
_PARAMETER_SHARE = 0.25

Row = tuple[tuple[str, str], list[Any]]


def undetermined_parameters(tunables: Tunables, search: Search, fit: Fit, confounded: Mask) -> Mask:
    first, stds = tunables.unknowns.n_levels, tunables.unknowns.stds
    errors = np.sqrt(search.covariance(fit).diagonal())[first:]
    # The second limit is for values such as temperatures, whose size says nothing of their spread.
    by_size = np.minimum(
        _PARAMETER_SHARE * np.abs(tunables.values(fit.theta)) / stds, 5 + np.abs(fit.theta[first:])
    )
    return confounded.diagonal() | (errors > np.maximum(1.0, by_size))


def tabulate(tunables: Tunables, search: Search, fit: Fit, confounded: Mask) -> pd.DataFrame:
    rows = dict([*_levels(tunables, search, fit), *_parameters(tunables, search, fit, confounded)])
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows, names=["kind", "name"]), COLUMNS)


def _levels(tunables: Tunables, search: Search, fit: Fit) -> Iterator[Row]:
    unknowns, units = tunables.unknowns, tunables.plant.units()
    errors = np.sqrt(search.covariance(fit).diagonal())
    groups = [("measurement_noise", *tunables.sensors, group) for group in unknowns.sensors]
    groups += [("process_noise", *tunables.disturbances, group) for group in unknowns.disturbances]
    for i, (kind, names, joint, group) in enumerate(groups):
        factor, determined = np.exp(fit.theta[i]), bool(errors[i] < _LEVEL_ERROR)
        low, high, note = factor * (1 - _Z * errors[i]), factor * np.exp(_Z * errors[i]), ""
        if search.upper[i] == 0:
            low, high, determined, note = 0.0, np.inf, False, "too few samples; left as it was"
        elif not determined:
            low, high, note = 0.0, np.exp(search.ceiling(fit, i, errors[i])), "not determined"
            note += "; an upper limit only" if np.isfinite(high) else ""
        if search.upper[i] > 0 and fit.theta[i] < search.lower[i] + 1e-3:
            note = "held at the rounding error of the sensor's steps"
        if len(group) > 1:
            note = "; ".join(filter(None, [note, f"one factor for {len(group)} variables"]))
        for place in group:
            numbers = np.sqrt(joint.cov[place, place]) * np.array([1.0, factor, low, high])
            yield (kind, names[place]), [*numbers, determined, units.get(names[place], ""), note]


def _parameters(tunables: Tunables, search: Search, fit: Fit, confounded: Mask) -> Iterator[Row]:
    first, shared, units = tunables.unknowns.n_levels, tunables.parameters, tunables.plant.units()
    own = {
        f"{label(start.name)} in log {run + 1}": label(start.name) for run, start in tunables.fitted_starts
    }
    tags = [*shared, *own]
    cov = search.covariance(fit)[first:, first:]
    errors, (lower, upper) = np.sqrt(cov.diagonal()), tunables.parameter_limits()
    alike = np.abs(cov) > 0.95 * np.outer(errors, errors)
    for i, (tag, value) in enumerate(zip(tags, tunables.values(fit.theta), strict=True)):
        reach = np.inf if confounded[i, i] else _Z * errors[i] * tunables.unknowns.stds[i]
        determined = not search.held[first + i]
        tied = confounded[i] if confounded[i, i] else alike[i]
        partners = listing([other for j, other in enumerate(tags) if j != i and tied[j]], 4)
        if confounded[i, i]:
            note = (
                f"not determined; cannot be told from {partners}"
                if partners
                else "not determined by these sensors and inputs"
            )
        elif not determined:
            note = "not determined" + (f"; trades off with {partners}" if partners else "")
        else:
            note = "at its bound" if min(value - lower[i], upper[i] - value) < 0.1 * reach else ""
        low, high = max(value - reach, lower[i]), min(value + reach, upper[i])
        kind, unit = "starts" if tag in own else "parameters", units.get(own.get(tag, tag), "")
        yield (kind, tag), [tunables.start[i], value, low, high, determined, unit, note]
