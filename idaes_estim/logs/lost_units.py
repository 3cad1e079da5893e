"""Noticing a column that was read with a unit, and comes back without it.

A plain DataFrame drops the units of whatever is joined onto it or assigned to it. pandas asks the log nothing
then, and keeps only names and numbers, so these are all that a column can be known by. What is noticed here
only ever leads to a refusal, never to a conversion.
"""

from collections import deque

import numpy as np
import pandas as pd

from idaes_estim.logs.frame import stated_units

# The first rows of the logs that were read last, newest first, with their units.
_RECENT: deque[tuple[pd.DataFrame, dict[str, str]]] = deque(maxlen=16)
_CELLS_KEPT = 100_000


def remember(log: pd.DataFrame) -> None:
    """Keep the start of a log. One without units is kept only to overrule an earlier reading of its file."""
    units = dict(log.attrs["units"])
    if units or any(not start.columns.intersection(log.columns).empty for start, _ in list(_RECENT)):
        _RECENT.appendleft((pd.DataFrame(log.iloc[: _CELLS_KEPT // log.shape[1] + 1], copy=True), units))


def lost_units(log: pd.DataFrame) -> dict[str, str]:
    """The units that the columns and times of a tidy log were read with, and that it no longer states.

    A column is known again by its name, and by having the same varied values at the same times.
    """
    stated = {*stated_units(log), *log.attrs.get("units", {})}
    lost: dict[str, str] = {}
    recent, unknown = list(_RECENT), set(log.columns)
    while recent and recent[-1][1].keys() <= stated:
        recent.pop()
    for start, units in recent:
        shared = unknown.intersection(start.columns)
        if not shared or start.index.dtype.kind != log.index.dtype.kind:
            continue
        rows = log.index.get_indexer(start.index)
        same = set()
        for name in shared:
            old, new = start[name].to_numpy()[rows >= 0], log[name].to_numpy()[rows[rows >= 0]]
            if np.array_equal(new[~np.isnan(old)], old[~np.isnan(old)]):
                same.add(name)
        if any(start.loc[rows >= 0, name].nunique() >= 3 for name in same):
            lost |= {name: units[name] for name in (*same, "time") if name in units and name not in stated}
            unknown -= same
    return lost
