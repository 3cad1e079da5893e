"""Influent: reading the benchmark's files, a synthetic stand-in, and holding either between rows."""

import re
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

import idaes_estim as ie

from .properties import COMPONENTS

SAMPLE_TIME = 1 / 96
WASTE_FLOW = 385.0
CONSTANT_INFLUENT = {
    f"{j}_0": value
    for j, value in zip(
        (*COMPONENTS, "Q"),
        (30.0, 69.5, 51.2, 202.32, 28.17, 0.0, 0.0, 0.0, 0.0, 31.56, 6.95, 10.59, 7.0, 18446.0),
        strict=True,
    )
}
MOST_ROWS = 5_000_000
# The benchmark defines these as constants, so files may leave them out.
_OPTIONAL = ("X_BA_0", "X_P_0", "S_O_0", "S_NO_0", "S_ALK_0")
_ROW = "row in the file"


def read_influent(
    path: str | PathLike[str], *, waste_flow: float = WASTE_FLOW, **options: Any
) -> pd.DataFrame:
    """Read an influent file as a log of `Q_0`, `S_NH_0` and so on, indexed by time in days.

    The header names `t`, `Q` and the components, in any order and case, with or without underscores.
    A column `Q_w` is kept as the waste flow; others are left out. Dates count from the first.

    Args:
        waste_flow: What the influent must not fall below (m³/d), if the file has no `Q_w`.
        options: Those of `ie.read_log`, such as `header=` for a file that has none.
    """
    log = ie.read_log(path, row_column=_ROW, **options)
    names = _find_columns(path, list(log))
    for name in filter(None, ("time", names["Q_0"], names.get("Q_w"))):
        unit = log.attrs["units"].get(name)
        wanted, spellings = ("days", r"d(ays?)?") if name == "time" else ("m³/d", r"m\W*[3³]\W*d(ay)?(\W*1)?")
        if unit not in (None, "-") and not re.fullmatch(spellings, unit, re.IGNORECASE):
            raise ie.LogError(f"{path}: {name} is in {unit}. Convert it to {wanted}.")
    days = log.index
    if isinstance(days, pd.DatetimeIndex):
        days = (days - days[0]) / pd.Timedelta(days=1)
    influent = pd.DataFrame({tag: log[name].to_numpy() for tag, name in names.items()}, days)
    _check(influent, waste_flow, names, [f"{path}, row {row}" for row in log[_ROW]])
    absent = {tag: CONSTANT_INFLUENT[tag] for tag in _OPTIONAL if tag not in influent}
    return influent.assign(**absent)[[*CONSTANT_INFLUENT, *(["Q_w"] if "Q_w" in influent else [])]]


def _find_columns(path: Any, columns: Sequence[str]) -> dict[str, str]:
    def folded(name: str) -> str:
        return re.sub(r"[\s_,]|[(\[].*", "", name).casefold()

    known = {folded(name): tag for tag in CONSTANT_INFLUENT for name in (tag, tag.removesuffix("_0"))}
    known["qw"] = "Q_w"
    names: dict[str, str] = {}
    for name in columns:
        if (tag := known.get(folded(name))) and names.setdefault(tag, name) != name:
            raise ie.LogError(f"{path}: {names[tag]} and {name} are both {tag}. Keep one.")
    if missing := [tag for tag in CONSTANT_INFLUENT if tag not in names and tag not in _OPTIONAL]:
        raise ie.LogError(
            f"{path} has no column of numbers for {', '.join(tag.removesuffix('_0') for tag in missing)}. "
            "Add each one, or map your names to these with `columns=`."
        )
    return names


def check_influent(influent: pd.DataFrame, waste_flow: float = WASTE_FLOW) -> None:
    """Raise `LogError`, naming the row, for a value that is negative or absent, or too large a waste flow."""
    if not isinstance(influent, pd.DataFrame) or "Q_0" not in influent or influent.empty:
        raise ie.LogError("an influent is a DataFrame with a column Q_0, such as `read_influent` returns.")
    if not pd.api.types.is_numeric_dtype(influent.index):
        raise ie.LogError("the influent's index must be the time in days, as a number.")
    rows = [f"influent, row {i} (time {time:g})" for i, time in enumerate(influent.index)]
    _check(influent.apply(pd.to_numeric, errors="coerce"), waste_flow, {}, rows)


def _check(influent: pd.DataFrame, waste_flow: float, names: dict[str, str], rows: Sequence[str]) -> None:
    times = influent.index.to_numpy(dtype=float)
    tags, values = ["time", *influent], np.column_stack([times, influent.to_numpy(dtype=float)])
    signed = [tag == "time" or str(tag).endswith("_noise") for tag in tags]
    for i, j in np.argwhere(~np.isfinite(values) | (np.where(signed, 0, values) < 0))[:1]:
        fault = f"is negative ({values[i, j]:g})" if values[i, j] < 0 else "is not a finite number"
        raise ie.LogError(f"{rows[i]}: {names.get(tags[j], tags[j])} {fault}. Correct it, or drop the row.")
    for i in np.flatnonzero(np.diff(times) <= 0)[:1] + 1:
        raise ie.LogError(f"{rows[i]}: the time {times[i]:g} is not after {times[i - 1]:g}. Sort the rows.")
    flow = influent["Q_0"].to_numpy()
    waste = np.broadcast_to(influent.get("Q_w", waste_flow), flow.shape)
    for i in np.flatnonzero(waste > flow)[:1]:
        raise ie.LogError(
            f"{rows[i]}: the waste flow Q_w, {waste[i]:g} m³/d, is above the influent, {flow[i]:g} m³/d. "
            "Lower the waste flow, or check that the influent is in m³/d."
        )


def synthetic_influent(days: float = 14.0) -> pd.DataFrame:
    """A made-up dry-weather influent for examples. It is not the benchmark's, so indices do not compare.

    Flow and strength peak around noon and again in the evening. The mean loads are the constant influent's.
    """
    if not 0 < days <= MOST_ROWS * SAMPLE_TIME:
        raise ie.EstimationError(f"`days` must be above 0 and at most {MOST_ROWS // 96}, not {days}.")
    times = np.arange(max(round(days / SAMPLE_TIME), 1) + 1) * SAMPLE_TIME

    def daily(size: float, peak: float, t: np.ndarray) -> np.ndarray:
        angle = 2 * np.pi * (t - peak)
        return 1 + size * (np.cos(angle - 0.8) + 0.6 * np.cos(2 * angle))

    one_day = np.arange(96) * SAMPLE_TIME
    columns = {}
    for tag, mean in CONSTANT_INFLUENT.items():
        size = 0.0 if tag in ("S_I_0", "S_ALK_0") else 0.2
        peak = 0.45 if tag.startswith("S") else 0.5
        weighted = np.average(daily(size, peak, one_day), weights=daily(0.28, 0.48, one_day))
        columns[tag] = mean * (
            daily(0.28, 0.48, times) if tag == "Q_0" else daily(size, peak, times) / weighted
        )
    influent = pd.DataFrame(columns, pd.Index(times, name="time"))
    influent.attrs["source"] = "synthetic"
    return influent


def as_inputs(
    influent: pd.DataFrame, step: float = SAMPLE_TIME, *, waste_flow: float = WASTE_FLOW
) -> pd.DataFrame:
    """The influent as a log for `ie.simulate`, with a row every `step` days.

    The benchmark interpolates between an influent's rows, whereas a log's inputs are held. So each row here
    has the interpolated influent at the middle of its step, which removes the delay of half a step.
    Columns other than the influent's are held, as in any log.
    """
    check_influent(influent, waste_flow)
    known = influent.index.to_numpy(dtype=float)
    if not (step > 0 and (known[-1] - known[0]) / step <= MOST_ROWS):
        raise ie.EstimationError(f"`step` must be positive and give at most {MOST_ROWS} rows, not {step}.")
    times = known[0] + step * np.arange(int((known[-1] - known[0]) / step + 1e-3) + 1)
    latest = np.searchsorted(known, times + 1e-3 * step, side="right") - 1
    inputs = influent.iloc[latest].set_axis(pd.Index(times, name="time"))
    for tag in CONSTANT_INFLUENT.keys() & set(influent):
        inputs[tag] = np.interp(times + step / 2, known, influent[tag])
    return inputs


def in_sequence(*influents: pd.DataFrame) -> pd.DataFrame:
    """One influent after another, as with the dry run-in. Each takes over at the last row before it."""
    joined = influents[0]
    for following in influents[1:]:
        shifted = following.set_axis(following.index - following.index[0] + joined.index[-1])
        joined = pd.concat([joined.iloc[:-1], shifted])
    return joined
