"""Giving a hand-built DataFrame the guarantees of `read_log`."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError
from idaes_estim.logs import names
from idaes_estim.logs.cells import is_number
from idaes_estim.logs.contents import Signal, describe, read_contents, refuse_no_time, settle_marks
from idaes_estim.logs.date_order import settle_order
from idaes_estim.logs.dates import read_stamps
from idaes_estim.logs.formats import as_cells, frame_cells
from idaes_estim.logs.frame import stated_units, with_attrs
from idaes_estim.logs.merging import Samples, merge
from idaes_estim.logs.options import Options
from idaes_estim.logs.readings import Readings
from idaes_estim.logs.roles import Layout, assign_roles, flag_name
from idaes_estim.logs.spellings import SECONDS
from idaes_estim.logs.table import Table
from idaes_estim.logs.time_column import time_columns, unit_of_times
from idaes_estim.logs.time_parts import DAY, calendar_columns, finer_parts
from idaes_estim.logs.zones import count_midnights, to_utc

_SOURCE = "The log"


def tidy_log(frame: pd.DataFrame, *, good_quality: Sequence[str | int] = ()) -> pd.DataFrame:
    """Return `frame` with float columns and a sorted, unique index named ``time``, leaving it unchanged.

    The index holds floats, dates or durations. Where it only numbers the rows, a time column takes its
    place. Units, text, quality flags, long tables, and unsorted or repeated times mean what they do in
    `read_log`, as does `good_quality`. Messages count rows from 0.
    """
    if not isinstance(frame, pd.DataFrame):
        raise LogError(
            f"A log is a pandas DataFrame, not a {type(frame).__name__}. Read files with read_log."
        )
    if not len(frame):
        raise LogError("The log has no rows.")
    if frame.index.nlevels > 1 or frame.columns.nlevels > 1:
        raise LogError("The log has a MultiIndex. Index it by time alone, with one column for each tag.")
    log = frame.set_axis([str(name) for name in frame.columns], axis="columns")
    if log.columns.has_duplicates:
        twice = log.columns[log.columns.duplicated()][0]
        raise LogError(f"The log has two columns named {twice!r}. Rename or remove one.")
    log, after = _indexed_by_time(log)
    name, log.index = str(log.index.name), _time_index(log.index).rename("time")
    if log.index.dtype.kind == "f" and (unit := unit_of_times(name, log.index[0])):
        # The bare name says nothing, so a unit that is on record stands.
        recorded = log.attrs.get("units", {})
        units = {"time": unit} | recorded if name == "time" else recorded | {"time": unit}
        log.attrs = log.attrs | {"units": units}
    log = _with_finer_parts(log, after, log.attrs.get("units", {}).get("time"))
    is_plain = (log.dtypes == np.float64).all() and not any(map(_has_role, log.columns))
    if is_plain and log.index.is_monotonic_increasing and log.index.is_unique:
        return log
    return _read(log, Options(good_quality=good_quality))


@lru_cache(maxsize=4096)
def _has_role(name: str) -> bool:
    return bool(flag_name(name) or names.may_number_sensors(name))


def _time_column(log: pd.DataFrame) -> str | None:
    named = [log.columns[k] for k in time_columns(list(log.columns))]
    typed = [name for name, dtype in log.dtypes.items() if dtype.kind in "Mm"]
    return next(iter(named + typed), None)


def _indexed_by_time(log: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Also the place of the column that followed the times."""
    if (
        log.index.name not in (None, "index")
        or log.index.dtype.kind not in "iu"
        or not (name := _time_column(log))
    ):
        return log, 0
    if calendar := calendar_columns(list(log.columns), name):
        year, month, day = (log.iloc[:, k].astype(str) for k in calendar)
        dates = pd.Index(year + "-" + month + "-" + day, name="date")
        return log.drop(columns=log.columns[calendar]).set_axis(dates), max(calendar) - 2
    return log.set_index(name), list(log.columns).index(name)


def _with_finer_parts(log: pd.DataFrame, after: int, unit: str | None) -> pd.DataFrame:
    index, header = log.index, list(log.columns)
    if not any(part.fullmatch(names.words(name)) for name in header for part in names.TIME_PARTS.values()):
        return log
    if isinstance(index, pd.DatetimeIndex):
        step = DAY if (index == index.normalize()).all() else None if index.microsecond.any() else 1.0
    else:
        step = (
            SECONDS.get((unit or "").lower()) if index.dtype.kind == "f" and not (index % 1).any() else None
        )
    if not (parts := finer_parts(header, after, step, lambda k: set(map(str, log.iloc[:, k].unique())))):
        return log
    past = sum(seconds * log.iloc[:, k].to_numpy(dtype=float) for k, seconds in parts.items())
    index += past / step if step and index.dtype.kind == "f" else pd.to_timedelta(past, unit="s").round("us")
    return log.drop(columns=[header[k] for k in parts]).set_axis(index.rename("time"))


def _time_index(index: pd.Index) -> pd.Index:
    name, rows = str(index.name or "time"), np.arange(len(index))
    refuse_no_time(_SOURCE, name, rows, np.asarray(index.isna()))
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.dtype.kind in "Mm":
        return pd.DatetimeIndex(index) if index.dtype.kind == "M" else pd.TimedeltaIndex(index)
    if index.dtype.kind in "iuf":
        index = index.astype(float)
        refuse_no_time(_SOURCE, name, rows, ~np.isfinite(index.to_numpy()))
        return index
    cells = pc.cast(as_cells(index), pa.string())
    if is_number(cells[0].as_py()):
        readings = Readings(_SOURCE, name)
        clock = Signal(name, readings, *readings.add_column(cells, rows, ()))
        refuse_no_time(_SOURCE, name, rows, ~np.isfinite(clock.values), readings)
        settle_marks([clock], None)
        return pd.Index(clock.values)
    stamps = read_stamps(_SOURCE, name, cells, rows, Options())
    (times,) = settle_order([stamps])
    if not stamps.dated:
        return pd.TimedeltaIndex(count_midnights(times).view("timedelta64[us]"))
    dates = pd.DatetimeIndex(to_utc(stamps, times, None, None).view("datetime64[us]"))
    return dates if np.isnan(stamps.offsets).all() else dates.tz_localize("UTC")


def _read(log: pd.DataFrame, options: Options) -> pd.DataFrame:
    """Read the columns as a file's are read."""
    header, rows, index = list(log.columns), np.arange(len(log)), log.index.unique().sort_values()
    stated = stated_units(log)
    layout = Layout(header, 0, {k: stated[name] for k, name in enumerate(header) if name in stated}, [])
    columns, body = frame_cells(log)
    assign_roles(layout, body)
    times = index.get_indexer(log.index)
    local_clock = isinstance(index, pd.DatetimeIndex) and index.tz is None
    if local_clock:
        # The hour that comes twice is sought in microseconds.
        times, first = log.index.as_unit("us").asi8, np.unique(index.as_unit("us").asi8, return_index=True)[1]
        index = index[first]
    contents = read_contents(Table(_SOURCE, layout, rows, columns), options, times)
    found = describe([contents])
    tags = {}
    for signal in contents.signals:
        at = slice(None) if signal.at is None else signal.at
        tags[signal.tag] = [
            Samples(_SOURCE, rows[at], times if signal.at is None else times[at], signal.values)
        ]
    tidy = pd.DataFrame(index=index)
    if names_read := list(tags):
        _, values, found["overruled"] = merge(_SOURCE, tags, None, local_clock)
        tidy = pd.DataFrame(values, index=index, columns=names_read, copy=False)
    notes = {key: note | log.attrs.get(key, {}) for key, note in found.items() if note}
    return with_attrs(tidy, log.attrs | notes)
