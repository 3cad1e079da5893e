"""From clock readings to instants: time zones, daylight saving and midnight."""

import numpy as np
import pandas as pd

from idaes_estim.errors import LogError
from idaes_estim.logs.dates import DAY, HOUR, Stamps
from idaes_estim.logs.options import option


def instants(stamps: Stamps, clock: np.ndarray, timezone: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The earliest and latest instant that each reading can mean. They differ in a repeated hour."""
    local = np.isnan(stamps.offsets)
    early = clock - np.nan_to_num(stamps.offsets).astype(np.int64)
    if timezone is None or not local.any():
        if local.any() and not local.all():
            raise LogError(
                f"{stamps.cite(np.argmax(local))} has no time zone, but other rows do. "
                f"Name its zone, as in {option('timezone', 'Europe/Berlin')}."
            )
        return early, early
    index = pd.DatetimeIndex(clock.view("datetime64[us]"))
    summer, winter = (
        index.tz_localize(timezone, ambiguous=np.full(len(index), flag), nonexistent="NaT")
        for flag in (True, False)
    )
    if (skipped := summer.isna() & local).any():
        raise LogError(
            f"{stamps.cite(np.argmax(skipped))} does not exist in {timezone}, where clocks went forward. "
            "If the logger ignores daylight saving, leave out timezone (--timezone)."
        )
    return (
        np.where(local, np.minimum(summer.asi8, winter.asi8), early),
        np.where(local, np.maximum(summer.asi8, winter.asi8), early),
    )


def to_utc(stamps: Stamps, clock: np.ndarray, timezone: str | None, tags: np.ndarray | None) -> np.ndarray:
    """Place each reading in time. In the hour that comes twice, the order of the rows says which pass it is.

    `tags` numbers each row's tag in a long log, which may run through the hour once for each tag.
    """
    early, late = instants(stamps, clock, timezone)
    steps = np.diff(clock)
    direction = -1 if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0) + 1 else 1
    twice = np.flatnonzero(early != late)[::direction]
    times = early.copy()
    nights = (early[twice] + 12 * HOUR) // DAY
    for night in np.unique(nights):
        rows = twice[nights == night]
        groups = [rows]
        if tags is not None and not _in_time_order(clock, rows, direction):
            groups = [rows[tags[rows] == tag] for tag in np.unique(tags[rows])]
        for group in groups:
            second = group[_second_pass(stamps, clock, group) :]
            times[second] = late[second]
    return times


def _in_time_order(clock: np.ndarray, rows: np.ndarray, direction: int) -> bool:
    """Whether the hour's rows stand together, and the clock goes back once among them."""
    return bool((np.diff(rows) == direction).all() and np.count_nonzero(np.diff(clock[rows]) < 0) == 1)


def _second_pass(stamps: Stamps, clock: np.ndarray, rows: np.ndarray) -> int:
    """How many of `rows` come before the clocks go back."""
    steps = np.diff(clock[rows])
    back = np.flatnonzero(steps < 0)
    if len(back) == 1:
        return int(back[0]) + 1
    if len(rows) == 2 and steps[0] == 0:
        return 1
    if len(back) == 0:
        before, after = clock.min() < clock[rows[0]] - HOUR // 2, clock.max() > clock[rows[-1]] + HOUR // 2
        if before != after:
            return len(rows) if before else 0
    raise LogError(
        f"{stamps.cite(rows[0])} came twice, as daylight saving ended, and the order of the rows does not "
        "show which is meant. Add the UTC offset to that hour's times, as in 02:30+02:00."
    )


def count_midnights(clock: np.ndarray) -> np.ndarray:
    """Let times of day without a date run on past midnight."""
    if clock.max() >= DAY:
        return clock
    steps = np.diff(clock, prepend=clock[0])
    # A long step forward is a gap, unless the rows run newest first.
    newest_first = np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0)
    days = -np.cumsum(steps > DAY // 2, dtype=np.int64) if newest_first else np.cumsum(steps < -DAY // 2)
    return clock + (days - days.min()) * DAY
