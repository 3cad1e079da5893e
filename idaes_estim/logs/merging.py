"""Putting samples on one time axis: what unsorted and repeated times mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from idaes_estim.errors import LogError
from idaes_estim.logs.dates import DAY, HOUR
from idaes_estim.logs.options import option
from idaes_estim.logs.table import check_size


@dataclass
class Samples:
    """One tag's samples from one source, in the order they were written."""

    source: str
    rows: np.ndarray
    times: np.ndarray
    values: np.ndarray


def merge(
    source: str, tags: dict[str, list[Samples]], repeated: str | None, local_clock: bool
) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """Return the sorted times, a column of values for each tag, and how many values were overruled.

    Empties `tags`, to free memory. `local_clock` says that times are microseconds of no known zone.
    """
    axes = {id(part.times): part.times for parts in tags.values() for part in parts}
    index = np.unique(np.concatenate(list(axes.values())))
    check_size(source, len(index), len(tags))
    places = {key: np.searchsorted(index, times) for key, times in axes.items()}
    table = np.empty((len(index), len(tags)), order="F")
    overruled = {}
    for column, tag in zip(table.T, list(tags), strict=True):
        parts = tags.pop(tag)
        values = np.concatenate([part.values for part in parts])
        kept = np.flatnonzero(~np.isnan(values))
        at, values = np.concatenate([places[id(part.times)] for part in parts])[kept], values[kept]
        column[:] = np.nan
        if (np.diff(at) > 0).all():
            column[at] = values
            continue
        order = np.argsort(at, kind="stable")
        same_time = np.diff(at[order]) == 0
        last = order[np.append(~same_time, True)]
        column[at[last]] = values[last]
        differ = same_time & (values[order][1:] != values[order][:-1])
        if repeated is None:
            cite = _citer(tag, parts, kept)
            if local_clock:
                _refuse_repeated_hour(index[at], order[1:][same_time & ~differ], cite)
            _refuse_second_run(at, order[:-1][differ], order[1:][differ], cite)
        elif repeated == "mean":
            means = pd.Series(values).groupby(at).mean()
            column[means.index] = means
        if differ.any():
            overruled[tag] = int(differ.sum())
    return index, table, overruled


def _citer(tag: str, parts: Sequence[Samples], kept: np.ndarray) -> Callable[[int], str]:
    def cite(sample: int) -> str:
        starts = np.cumsum([0] + [len(part.rows) for part in parts])
        k = int(np.searchsorted(starts, kept[sample], side="right")) - 1
        return f"{parts[k].source}, row {parts[k].rows[kept[sample] - starts[k]]}, column {tag!r}"

    return cite


def _refuse_repeated_hour(times: np.ndarray, copies: np.ndarray, cite: Callable[[int], str]) -> None:
    """Raise where a clock that otherwise runs one way goes back as it does when daylight saving ends."""
    fresh = np.delete(np.arange(len(times)), copies)
    steps = np.diff(times[fresh])
    if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):
        fresh = fresh[::-1]
        steps = np.diff(times[fresh])
    back = np.flatnonzero(steps <= 0)
    for k in back if len(back) <= 10 else ():
        moment = pd.Timestamp(times[fresh[k + 1]], unit="us")
        in_season = moment.month in (10, 11) or (moment.month == 4 and moment.day <= 7)
        at_night = moment.day_of_week == 6 and 1 <= moment.hour <= 3
        # The clock lost an hour if adding one gives an ordinary step; one late row loses less.
        usual = min(np.median(np.abs(steps)), DAY)
        if in_season and at_night and 0 < steps[k] + HOUR <= max(2 * usual, HOUR // 2):
            raise LogError(
                f"{cite(fresh[k + 1])}: the clock goes back to {moment}, as when daylight saving ends. "
                f"Name the time zone, as in {option('timezone', 'Europe/Berlin')}."
            )


def _refuse_second_run(
    at: np.ndarray, earlier: np.ndarray, later: np.ndarray, cite: Callable[[int], str]
) -> None:
    """Raise where differing values are too regular to be corrections."""
    if len(later) >= 10 and len(later) > len(at) / 2:
        raise LogError(
            f"{cite(later[0])}: most times hold several different values. Export the times with more digits, "
            f"or keep one value with {option('repeated', 'last')} or {option('repeated', 'mean')}."
        )
    apart = np.abs(later - earlier) > 1
    stretch = apart[:-1] & (np.abs(np.diff(later)) == 1) & (np.diff(earlier) == np.diff(later))
    # A restarted clock may jitter, so that few times coincide, but it goes on from the start.
    restarts = [k for k in later[apart & (at[later] == at[0])][:10] if _rises_within(at, k)]
    if stretch.any() or restarts:
        k = restarts[0] if restarts else later[np.argmax(stretch)]
        raise LogError(
            f"{cite(k)}: the times from {cite(earlier[later == k][0])} come again with other values. "
            f"Read separate runs one at a time. "
            f"If the later rows are corrections, use {option('repeated', 'last')}."
        )


def _rises_within(at: np.ndarray, start: int) -> bool:
    run = at[start : start + 3]
    return len(run) == 3 and bool((np.diff(run) > 0).all() and run[-1] <= at[:start].max())
