"""Giving a hand-built DataFrame the guarantees of `read_log`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from idaes_estim.errors import LogError
from idaes_estim.logs.cells import Kind, is_number
from idaes_estim.logs.contents import Signal, refuse_no_time, settle_marks
from idaes_estim.logs.date_order import settle_order
from idaes_estim.logs.dates import read_stamps
from idaes_estim.logs.formats import as_cells
from idaes_estim.logs.layout import time_columns
from idaes_estim.logs.merging import Samples, merge
from idaes_estim.logs.options import Options
from idaes_estim.logs.readings import Readings
from idaes_estim.logs.zones import count_midnights, to_utc

_SOURCE = "The log"


def tidy_log(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with float columns and a sorted, unique index named ``time``, leaving it unchanged.

    The index holds floats, dates or durations. Where it only numbers the rows, a time column takes its
    place. Text, and unsorted or repeated times, mean what they do in `read_log`. Messages count rows from 0.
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
    if log.index.name in (None, "index") and log.index.dtype.kind in "iu" and (name := _time_column(log)):
        log = log.set_index(name)
    log.index = _time_index(log.index).rename("time")
    if not (log.dtypes == np.float64).all():
        log = _as_floats(log)
    return log if log.index.is_monotonic_increasing and log.index.is_unique else _merged(log)


def _time_column(log: pd.DataFrame) -> str | None:
    named = [log.columns[k] for k in time_columns(list(log.columns))]
    typed = [name for name, dtype in log.dtypes.items() if dtype.kind in "Mm"]
    return next(iter(named + typed), None)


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


def _as_floats(log: pd.DataFrame) -> pd.DataFrame:
    signals, texts, rows = [], {}, np.arange(len(log))
    for name, column in log.items():
        readings = Readings(_SOURCE, name)
        values, kinds = readings.add_column(as_cells(column), rows, ())
        if readings.is_text():
            texts[name] = readings.cite(Kind.TEXT)
        else:
            readings.refuse_text()
            signals.append(Signal(name, readings, values, kinds))
    settle_marks(signals, None)
    floats = pd.DataFrame({signal.tag: signal.values for signal in signals}, index=log.index)
    floats.attrs = log.attrs
    _note(floats, "text_columns", texts)
    _note(floats, "status_words", {s.tag: dict(s.readings.status) for s in signals if s.readings.status})
    return floats


def _merged(log: pd.DataFrame) -> pd.DataFrame:
    index = log.index.unique().sort_values()
    if not len(log.columns):
        return pd.DataFrame(index=index)
    local_clock = isinstance(index, pd.DatetimeIndex) and index.tz is None and index.unit != "ns"
    times = log.index.as_unit("us").asi8 if local_clock else index.get_indexer(log.index)
    rows = np.arange(len(log))
    tags = {name: [Samples(_SOURCE, rows, times, column.to_numpy())] for name, column in log.items()}
    _, values, overruled = merge(_SOURCE, tags, None, local_clock)
    merged = pd.DataFrame(values, index=index, columns=log.columns, copy=False)
    merged.attrs = log.attrs
    _note(merged, "overruled", overruled)
    return merged


def _note(log: pd.DataFrame, key: str, found: dict) -> None:
    if found:
        log.attrs = log.attrs | {key: log.attrs.get(key, {}) | found}
