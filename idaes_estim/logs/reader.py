"""Reading plant logs from files."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.errors import LogError, listing, suggestion
from idaes_estim.logs.columns import match_columns, split_unit
from idaes_estim.logs.contents import Contents, describe, read_contents
from idaes_estim.logs.date_order import settle_order
from idaes_estim.logs.dates import Stamps
from idaes_estim.logs.formats import open_table
from idaes_estim.logs.frame import with_attrs
from idaes_estim.logs.lost_units import remember
from idaes_estim.logs.merging import Samples, merge
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.zones import count_midnights, to_utc


def read_log(
    source: str | PathLike[str] | Iterable[str | PathLike[str]],
    *,
    columns: Mapping[str, str | None] | None = None,
    units: Mapping[str, str] | None = None,
    header: Sequence[str] = (),
    time: str | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    timezone: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    time_format: str | None = None,
    interval: float | None = None,
    missing: Sequence[str] = (),
    good_quality: Sequence[str | int] = (),
    repeated: str | None = None,
    row_column: str | None = None,
) -> pd.DataFrame:
    """Read delimited text, Excel or Parquet files, wide or long, or a service's history, as one log.

    The result has a float column for each tag, and a sorted, unique index named ``time`` that holds
    floats or dates. Status words such as ``Bad`` become NaN. Rows with the same time are merged, and
    where they disagree the later one counts. ``attrs`` holds ``units``, ``status_words``,
    ``overruled`` and ``text_columns``. What a file leaves ambiguous raises `LogError`.

    By default, every option after `source` is worked out from the file.

    Args:
        source: A path, or several.
        columns: Maps a name in the file to a tag, or to None to leave it out. Other columns keep their names.
        units: By column, tag or "time", a unit that the file lacks or states unclearly. "" is no unit.
        header: The name of each column, for a file that has no header or in place of its own.
        time: The time column, if neither its name nor its dates give it away.
        dayfirst: Whether 01/02/2024 is in February.
        decimal: The decimal mark, "." or ",".
        timezone: The zone of times that name none, and of the result, such as "Europe/Berlin".
        sheet: A worksheet's name, or its position from 0.
        encoding: That of text files, if not UTF-8, UTF-16 or Windows-1252.
        time_format: `strptime` codes, for dates in an unusual form.
        interval: The time between rows, for a file without a time column.
        missing: More words or codes that stand for a missing sample.
        good_quality: The quality flags of samples to keep.
        repeated: "last" or "mean", to accept any differing values at one time.
        row_column: Adds a column of this name with each time's last row in its file, for checks of your own.

    Example::

        log = ie.read_log("export.csv", columns={"TI-101": "T"}, units={"T": "degF"})
    """
    options = Options(
        columns=columns or {},
        units=units or {},
        header=header,
        time=time,
        dayfirst=dayfirst,
        decimal=decimal,
        timezone=timezone,
        sheet=sheet,
        encoding=encoding,
        time_format=time_format,
        interval=interval,
        missing=missing,
        good_quality=good_quality,
        repeated=repeated,
    )
    files = [read_contents(open_table(path, options), options) for path in _paths(source)]
    _check_names(files, options)
    _unify_case(files)
    times, zone = _place_times(files, options)
    dated = isinstance(files[0].times, Stamps)
    attrs = describe(files)

    tags: dict[str, list[Samples]] = {}
    for file, axis in zip(files, times, strict=True):
        while file.signals:
            signal = file.signals.pop(0)
            rows, at = (file.rows, axis) if signal.at is None else (file.rows[signal.at], axis[signal.at])
            tags.setdefault(signal.tag, []).append(Samples(file.source, rows, at, signal.values))
    names = list(tags)
    index, values, attrs["overruled"] = merge(files[0].source, tags, repeated, dated and zone is None)
    log = pd.DataFrame(values, index=_index(index, dated, zone), columns=names, copy=False)
    if row_column is not None:
        if row_column in names:
            raise LogError(f"{files[0].source} has a column {row_column!r}. Choose another row_column.")
        rows_read = pd.Series(np.concatenate([file.rows for file in files]))
        log[row_column] = rows_read.groupby(np.concatenate(times)).last().to_numpy()
    log = with_attrs(log, attrs)
    remember(log)
    return log


def _paths(source: Any) -> list[Path]:
    many = (
        isinstance(source, Iterable)
        and not isinstance(source, str | pd.DataFrame)
        and not hasattr(source, "read")
    )
    paths = list(source) if many else [source]
    if not paths:
        raise LogError("No log files were given. Check the folder and the pattern of their names.")
    for path in paths:
        if not isinstance(path, str | PathLike):
            raise LogError(f"read_log takes a path or a list of paths, not a {type(path).__name__}.")
    return [Path(path).expanduser() for path in paths]


def _check_names(files: list[Contents], options: Options) -> None:
    found = {name for file in files for name in match_columns(file.names, list(options.columns))}
    found |= {name for file in files for name in match_columns(file.names, list(options.units))}
    found |= {
        name for file in files for name in (*file.other_names, *(signal.tag for signal in file.signals))
    }
    if lost := [name for name in (*options.columns, *options.units) if name not in found and name != "time"]:
        known = [name for file in files for name in file.names]
        sources = listing(file.source for file in files)
        raise LogError(f"{sources}: there is no column {lost[0]!r}. {suggestion(lost[0], known)}")
    for file in files:
        if not file.signals and file.text_columns:
            raise LogError(
                f"{next(iter(file.text_columns.values()))} is not a number, and no column holds numbers."
            )
        if not file.signals:
            raise LogError(f"{file.source} has times but no other column. Export it with the tags' values.")
        owners: dict[str, str] = {}
        for signal in file.signals:
            if (other := owners.setdefault(signal.tag, signal.readings.name)) != signal.readings.name:
                raise LogError(
                    f"{file.source}: columns {other!r} and {signal.readings.name!r} would both be "
                    f"{signal.tag!r}. Give one another name with columns (--column)."
                )


def _unify_case(files: list[Contents]) -> None:
    """Join the columns of files whose headers differ only in letter case or in showing units."""
    spellings: dict[frozenset[str], dict[str, str]] = {}
    for file in files:
        keys = [split_unit(signal.tag)[0].casefold() for signal in file.signals]
        if len(set(keys)) == len(keys):
            known = spellings.setdefault(frozenset(keys), {})
            for key, signal in zip(keys, file.signals, strict=True):
                # One letter alone says too little: t and T are different things.
                if len(key) > 1 or len(keys) > 1:
                    signal.tag = known.setdefault(key, signal.tag)


def _place_times(files: list[Contents], options: Options) -> tuple[list[np.ndarray], str | None]:
    """Each file's times, as floats or as microseconds, and the zone to show them in."""
    numbers = [file.times for file in files if isinstance(file.times, np.ndarray)]
    stamps = [file.times for file in files if isinstance(file.times, Stamps)]
    forms = {
        "numbers"
        if isinstance(file.times, np.ndarray)
        else "dates"
        if file.times.dated
        else "clock times": file.source
        for file in files
    }
    if len(forms) > 1:
        (one, first), (other, second), *_ = forms.items()
        raise LogError(f"{first} gives time as {one}, but {second} as {other}. Export them the same way.")
    if numbers:
        return numbers, None
    zoned = {not np.isnan(each.offsets).all(): each.source for each in stamps}
    if len(zoned) > 1 and options.timezone is None:
        raise LogError(
            f"The times in {zoned[True]} have a zone, but those in {zoned[False]} do not. "
            f"Name theirs, as in {option('timezone', 'Europe/Berlin')}."
        )
    times = [
        to_utc(each, clock if each.dated else count_midnights(clock), options.timezone, file.tag_numbers)
        for file, each, clock in zip(files, stamps, settle_order(stamps), strict=True)
    ]
    return times, options.timezone or files[0].timezone or ("UTC" if True in zoned else None)


def _index(times: np.ndarray, dated: bool, zone: str | None) -> pd.Index:
    if not dated:
        return pd.Index(times, name="time")
    index = pd.DatetimeIndex(times.view("datetime64[us]"), name="time")
    return index.tz_localize("UTC").tz_convert(zone) if zone else index
