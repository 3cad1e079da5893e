"""Deciding whether day or month comes first, from evidence only."""

from collections.abc import Sequence

import numpy as np

from idaes_estim.errors import LogError
from idaes_estim.logs.dates import DAY, HOUR, ORDERS, Stamps


def _runs_through_midnight(times: np.ndarray) -> bool:
    """Whether sampling goes on from one date to the next. Read in the wrong order, it jumps a month there."""
    times = np.unique(times)
    steps, new_day = np.diff(times), np.diff(times // DAY) > 0
    if new_day.all() or not new_day.any():
        return False
    return bool(steps[new_day].min() <= min(12 * HOUR, 3 * steps[~new_day].max()))


def _usual(stamps: Stamps) -> dict[str, np.ndarray]:
    """A two-digit year comes last, unless the log shows otherwise."""
    return {
        order: times for order, times in stamps.candidates.items() if order != "year"
    } or stamps.candidates


def sole_reading(stamps: Stamps) -> np.ndarray | None:
    """The times, if the order makes no difference or only one fits."""
    first, *others = _usual(stamps).values()
    return first if all(np.array_equal(first, other) for other in others) else None


def _continuous_order(group: Sequence[Stamps]) -> str | None:
    orders = [
        order
        for order in ORDERS
        if all(order in stamps.candidates for stamps in group)
        and _runs_through_midnight(np.concatenate([stamps.candidates[order] for stamps in group]))
    ]
    return orders[0] if len(orders) == 1 else None


def _own_reading(stamps: Stamps) -> np.ndarray | None:
    first, *others = stamps.candidates.values()
    if all(np.array_equal(first, other) for other in others):
        return first
    order = _continuous_order([stamps])
    return stamps.candidates[order] if order else sole_reading(stamps)


def settle_order(files: Sequence[Stamps]) -> list[np.ndarray]:
    """Each file's times. A file that cannot tell by itself may do so by how it joins the others."""
    own = [_own_reading(stamps) for stamps in files]
    known = [times for times in own if times is not None]
    undecided = [stamps for stamps, times in zip(files, own, strict=True) if times is None]
    shared = _continuous_order(files) or _continuous_order(undecided) if undecided else None

    def by_company(stamps: Stamps) -> np.ndarray:
        if shared:
            return stamps.candidates[shared]
        if known:
            start, end = min(t.min() for t in known) - DAY, max(t.max() for t in known) + DAY
            inside = [t for t in _usual(stamps).values() if start <= t.min() and t.max() <= end]
            if len(inside) == 1:
                return inside[0]
        raise ambiguous_date(stamps)

    return [by_company(stamps) if times is None else times for stamps, times in zip(files, own, strict=True)]


def ambiguous_date(stamps: Stamps) -> LogError:
    """The error for dates that fit both orders."""
    by_day, by_month = stamps.candidates["day"], stamps.candidates["month"]
    at = np.argmax(by_day != by_month)
    one, other = (np.datetime64(int(times[at]), "us").item() for times in (by_day, by_month))
    return LogError(
        f"{stamps.cite(at)} is ambiguous: it could be {one.day} {one:%B} or {other.day} {other:%B}. "
        "Say which with dayfirst=True (--dayfirst) or dayfirst=False (--monthfirst)."
    )
