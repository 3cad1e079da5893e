"""Reading what NMPC takes both as options and at any step: set points, bounds, weights and the like."""

from collections.abc import Mapping
from math import inf
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.domains import number
from idaes_estim.blocks.options import Name, identify, label, parse_bounds
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.control.aims import ROUNDING, timed_bounds
from idaes_estim.control.setting import OPEN, OPTIONS, Schedule, Schedules
from idaes_estim.errors import LogError, suggestion
from idaes_estim.logs.clock import Clock

not_negative = number("a number that is not negative", 0)


def name_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | dict) else [value]


def by_name(plant: PlantModelData, option: str, given: Any, domain: Any = None) -> dict[Name, Any]:
    if not hasattr(given, "items"):
        raise OptionError(f"{option}: give a dict by tag, not a {type(given).__name__}.")
    found = {}
    for key, value in given.items():
        name = identify(plant, option, key)
        try:
            found[name] = value if domain is None else domain(value)
        except ValueError as error:
            raise OptionError(f"{option}: {label(name)}: {error}") from None
    return found


def require(option: str, names: Any, allowed: list[Any], problem: str) -> None:
    for name in names:
        if name not in allowed:
            raise OptionError(
                f"{option}: {label(name)} {problem}. {suggestion(label(name), map(label, allowed))}"
            )


def is_dated(value: Any) -> bool:
    return isinstance(value, pd.Series) and value.index.dtype.kind in "Mm"


def read_schedules(
    plant: PlantModelData,
    given: Mapping[str, Any],
    clock: Clock,
    now: float,
    lead: float = 0.0,
    in_future: bool = False,
) -> Schedules:
    """`given` is by option. A list starts `now`, but one of set points `lead` later.

    With `in_future`, an end time must be after `now`.
    """
    found: Schedules = {option: {} for option in OPTIONS}
    times = now + np.array([0.0, plant.config.sample_time])
    for option, first in (("setpoints", times + lead), ("disturbances", times)):
        for name, value in by_name(plant, option, given.get(option, {})).items():
            found[option][label(name)] = schedule(option, label(name), value, first, clock)
    for option in ("weights", "move_weights"):
        for name, value in by_name(plant, option, given.get(option, {}), not_negative).items():
            found[option][label(name)] = Schedule.constant(value)
    if "bounds" in given:
        widest_bounds(plant, given["bounds"])
        for name, pair in by_name(plant, "bounds", given["bounds"]).items():
            for option, side, open_end in zip(("lower", "upper"), pair, (-OPEN, OPEN), strict=True):
                side = (
                    np.clip(open_end if side is None else side, -OPEN, OPEN)
                    if not isinstance(side, str)
                    else side
                )
                found[option][label(name)] = schedule("bounds", label(name), side, times, clock)
        _check_order(found, clock)
    if "manipulated" in given:
        moved = manipulated_inputs(plant, given["manipulated"])
        found["manipulated"] = {tag: Schedule.constant(tag in moved) for tag in plant.config.inputs}
    if "end_time" in given:
        found["end_time"] = {
            "batch": _end(given["end_time"], clock, now, in_future * plant.config.sample_time)
        }
    return found


def manipulated_inputs(plant: PlantModelData, given: Any) -> list[str]:
    chosen = [label(identify(plant, "manipulated", key)) for key in name_list(given)]
    require("manipulated", chosen, list(plant.config.inputs), "is not one of the plant's inputs")
    if not chosen:
        raise OptionError(
            "there is no input to move. List at least one in the plant's `inputs` and in `manipulated`."
        )
    return chosen


def widest_bounds(plant: PlantModelData, given: Any) -> dict[Name, tuple[float, float]]:
    """Where a side is a Series, its widest value."""
    by_name(plant, "bounds", given)
    pairs = {}
    for key, pair in given.items():
        if isinstance(pair, pd.Series):
            raise OptionError(f"bounds: {key}: give (lower, upper), of which either may be a Series by time.")
        pairs[key] = pair
        if isinstance(pair, tuple | list) and len(pair) == 2:
            pairs[key] = tuple(
                widest(pd.to_numeric(side, errors="coerce")) if isinstance(side, pd.Series) else side
                for side, widest in zip(pair, (pd.Series.min, pd.Series.max), strict=True)
            )
    return parse_bounds(plant, "bounds", pairs)


def check_whole_numbers(schedules: Schedules, names: list[str]) -> None:
    """`names` are integer inputs."""
    bounds = timed_bounds(schedules, names)
    for _, i in np.argwhere(np.ceil(bounds.lower) > np.floor(bounds.upper))[:1]:
        raise OptionError(f"bounds: {names[i]} is an integer, and there is none between its bounds.")


def _check_order(schedules: Schedules, clock: Clock) -> None:
    names = list(schedules["lower"])
    bounds = timed_bounds(schedules, names)
    for row, i in np.argwhere(bounds.lower > bounds.upper)[:1]:
        raise OptionError(
            f"bounds: {names[i]}: from time {clock(bounds.times[row])} the lower bound "
            f"{bounds.lower[row, i]:g} is above the upper, {bounds.upper[row, i]:g}."
        )


def _end(value: Any, clock: Clock, now: float, margin: float) -> Schedule:
    try:
        time = float(clock.time_of(value, "end_time"))
    except LogError:
        raise OptionError(f"end_time: give a time like {clock(now)}, not {value!r}.") from None
    if margin and time - now <= ROUNDING * margin:
        raise OptionError(f"end_time: {value} is not after the present time, {clock(now)}. Give a later one.")
    # The value tells one end time from another on any clock.
    mark = float(value) if isinstance(value, Real) else float(clock(time).value)
    return Schedule(np.array([time]), np.array([mark]))


def schedule(option: str, name: str, value: Any, times: np.ndarray, clock: Clock) -> Schedule:
    """From a number, a Series indexed by time, or a sequence with a value for each of `times` and on.

    A set point may also be a pair, which is a zone.
    """
    if option == "setpoints" and isinstance(value, tuple) and len(value) == 2:
        return _zone(name, value, times[0])
    try:
        if isinstance(value, pd.Series):
            value = value.dropna().sort_index(kind="stable")
            times, values = (
                clock.time_of(value.index, f"{option}: the time of {name}"),
                value.to_numpy(dtype=float),
            )
        else:
            values = np.atleast_1d(np.asarray(value, dtype=float))
            times = times[0] + (times[1] - times[0]) * np.arange(len(values))
        if values.ndim == 1 and len(values) and np.isfinite(values).all():
            return Schedule(times, values)
    except (TypeError, ValueError):
        pass
    shown = repr(value) if isinstance(value, Real | str) else f"this {type(value).__name__}"
    raise OptionError(
        f"{option}: {name}: give a finite number, a list of them, or a Series by time, not {shown}."
    )


def _zone(name: str, pair: tuple[Any, Any], time: float) -> Schedule:
    ends = [open_end if end is None else end for end, open_end in zip(pair, (-inf, inf), strict=True)]
    in_order = all(isinstance(end, Real) for end in ends) and ends[0] <= ends[1]
    if in_order and any(abs(end) < inf for end in ends):
        low, high = np.clip(np.array(ends, dtype=float), -OPEN, OPEN).tolist()
        return Schedule(np.array([time]), np.array([low]), (low, high))
    raise OptionError(
        f"setpoints: {name}: a pair is a zone, (lower, upper), of which one may be None. {pair!r} is not. "
        "Give a list for the values at the coming samples."
    )
