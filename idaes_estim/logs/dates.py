"""Reading dates and clock times from text, in every order of day and month that fits."""

import re
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from idaes_estim.errors import LogError
from idaes_estim.logs.cells import quoted
from idaes_estim.logs.options import Options, option
from idaes_estim.logs.readings import distinct

SECOND = 10**6
HOUR = 3600 * SECOND
DAY = 24 * HOUR
EPOCH = datetime(1899, 12, 30)
ORDERS = ("day", "month", "year")

_STAMP = (
    r"^(?P<date>.*?)[\s,T_]*(?:(?P<hour>[0-9]{1,4}):(?P<minute>[0-9]{2})"
    r"(?::(?P<second>[0-9]{2}(?:[.,][0-9]+|:[0-9]{3})?))?[\s\x{a0}\x{202f}]*(?P<half>[AaPp]\.?[Mm]\.?)?"
    r"\s*(?P<zone>[A-Za-z]{0,5} ?(?:[+-][0-9]{1,2}(?::?[0-9]{2})?)?))?$"
)
_COMPACT = r"^((?:19|20)[0-9]{2})([01][0-9])([0-3][0-9])[T_ ]?([0-2][0-9])([0-5][0-9])([0-5][0-9])"
_NUMERIC_DATE = re.compile(r"([0-9]{1,4}) ?[-/.年] ?([0-9]{1,2}) ?[-/.月] ?([0-9]{1,4})[.日]?")
# Only abbreviations with one meaning: CST, IST and BST each name several zones.
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2}
_ZONES |= {"EEST": 3, "EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "JST": 9}
_NO_DAY = np.iinfo(np.int32).min


@dataclass
class Stamps:
    """Clock readings in microseconds since 1970, and where they were written."""

    source: str
    name: str
    cells: pa.ChunkedArray
    rows: np.ndarray
    # By what is taken to come first in a date: "day", "month" or "year".
    candidates: dict[str, np.ndarray]
    # Ahead of UTC, in microseconds; NaN where the text names no zone.
    offsets: np.ndarray
    dated: bool = True

    def cite(self, at: int | np.integer) -> str:
        """The place and text of one stamp, to open a message."""
        text = self.cells[int(at)].as_py()
        return f"{self.source}, row {self.rows[at]}, column {self.name!r}: {quoted(text)}"

    def add(self, seconds: np.ndarray) -> None:
        """From columns of their own. A time that has its fraction of a second already is left as it is."""
        for order, times in self.candidates.items():
            self.candidates[order] = times + np.where(times % SECOND, 0, np.rint(SECOND * seconds)).astype(
                np.int64
            )


@lru_cache(maxsize=4096)
def _days(text: str) -> tuple[int, ...]:
    """Days since 1970 if day, month or year comes first."""
    text = text.strip("'\" ")
    if not text:
        return (0, 0, 0)
    if match := _NUMERIC_DATE.fullmatch(text) or re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)", text):
        a, b, c = match.groups()
        return (_day(a, b, c),) * 3 if len(a) == 4 else (_day(c, b, a), _day(c, a, b), _day(a, b, c))
    if len(text) < 40 and re.search(r"[A-Za-z]{3}", text):
        try:
            # Parts that the text lacks come from the default, so two defaults reveal them.
            one, other = (parser.parse(text, default=datetime(2000 + k, k, k), ignoretz=True) for k in (1, 3))
        except (ValueError, OverflowError):
            return (_NO_DAY,) * 3
        if one == other and one.time() == datetime.min.time():
            return (_day(str(one.year), str(one.month), str(one.day)),) * 3
    return (_NO_DAY,) * 3


def _day(year: str, month: str, day: str) -> int:
    if len(year) not in (2, 4):
        return _NO_DAY
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    try:
        return (date(century + int(year), int(month), int(day)) - date(1970, 1, 1)).days
    except ValueError:
        return _NO_DAY


def _offset(zone: str) -> float:
    match = re.fullmatch(r"(?:UTC|GMT)? ?([+-])(\d{1,2}):?(\d\d)?", zone.upper())
    if not match:
        return _ZONES.get(zone.upper().strip(), np.nan) * HOUR
    return int(f"{match[1]}1") * (60 * int(match[2]) + int(match[3] or 0)) * 60 * SECOND


def _split(cells: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    cells = pc.replace_substring_regex(cells, _COMPACT, r"\1-\2-\3 \4:\5:\6")
    parts = pc.extract_regex(pc.utf8_trim(cells, "'\"= "), _STAMP)
    return {part.name: pc.struct_field(parts, part.name).fill_null("?") for part in parts.type}


def _with_point(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), ":", ".")


def serial_dates(days: np.ndarray, epoch: datetime = EPOCH) -> list[str]:
    """Write out a spreadsheet's counts of days, to the coarsest part of a second that their digits allow."""
    seconds = days * 86_400
    decimals = next((k for k in range(12) if (days == days.round(k)).all()), 12)
    # A sum of many steps drifts, so even a count with all its digits is not exact.
    error = max(0.51 * 86_400 / 10**decimals, 4e-4)
    digits = next((k for k in range(3) if np.abs(seconds - seconds.round(k)).max() <= error), 3)
    return [
        str(epoch + timedelta(milliseconds=round(1000 * second))) if 0 < day < 10**6 else str(day)
        for day, second in zip(days.tolist(), seconds.round(digits).tolist(), strict=True)
    ]


def stamp_parts(text: str) -> tuple[bool, bool]:
    """Whether a cell has the form of a date, and of a clock time. Other text has neither."""
    if len(text) > 80 or not re.search(r"\d[-/.:年 ]|[-/ ]\d|\d{8}T|^(19|20)\d{12}$", text):
        return False, False
    parts = {name: cells[0].as_py() for name, cells in _split(pa.chunked_array([[text.strip()]])).items()}
    day = parts["date"]
    if day and not _NUMERIC_DATE.fullmatch(day) and max(_days(day)) == _NO_DAY:
        return False, False
    return bool(day), bool(parts["hour"])


def read_stamps(source: str, name: str, cells: pa.ChunkedArray, rows: np.ndarray, options: Options) -> Stamps:
    """Read a column of dates, clock times or both. Orders that some cell rules out are dropped."""
    stamps = Stamps(source, name, cells, rows, {}, np.empty(0))

    def refuse(wrong: np.ndarray, reason: str) -> None:
        if wrong.any():
            raise LogError(f"{stamps.cite(np.argmax(wrong))} {reason}")

    if options.time_format:
        try:
            times = pd.to_datetime(cells.to_pylist(), format=options.time_format, errors="coerce", utc=True)
        except (ValueError, re.error) as error:
            raise LogError(f"{option('time_format', options.time_format)} is not valid: {error}") from None
        refuse(times.isna(), f"does not fit {option('time_format', options.time_format)}.")
        stamps.candidates = {"year": times.as_unit("us").asi8}
        stamps.offsets = np.full(len(cells), 0.0 if "%z" in options.time_format.lower() else np.nan)
        return stamps

    minutes_first = re.search(r"(?i)(?<![h:])\b(mm?|min):(ss?|sec)\b", name) is not None
    if minutes_first:
        # They take the place of the hours, which may pass 59.
        cells = pc.replace_substring_regex(cells, r"^([0-9]+):", r"\1:00:")
    parts = _split(cells)
    dates, which_date = distinct(parts["date"])
    days = np.array([_days(text) for text in dates], dtype=np.int32)
    unreadable = (
        f"is not a date and time. Correct it, or give its form, as in {option('time_format', '%Y%m%d %H%M')}."
    )
    refuse((days == _NO_DAY).all(axis=1)[which_date], unreadable)
    hour, minute, second = (
        np.array(pc.cast(pc.utf8_lpad(_with_point(parts[part]), 1, "0"), pa.float64()))
        for part in ("hour", "minute", "second")
    )
    halves, which_half = distinct(parts["half"])
    half = np.array([{"a": 0, "p": 12}.get(text[:1].lower(), -1) for text in halves])[which_half]
    stamps.dated = bool(dates[0])
    wrong = (minute > 59) | (second >= 61) | ((half >= 0) & (hour > 12)) | (stamps.dated & (hour > 24))
    refuse(wrong | np.array([bool(text) != stamps.dated for text in dates])[which_date], unreadable)
    hour = np.where(half >= 0, hour % 12 + half, hour)
    clock = np.rint(((60 if minutes_first else 3600) * hour + 60 * minute + second) * SECOND).astype(np.int64)

    zones, which_zone = distinct(parts["zone"])
    stamps.offsets = np.array([_offset(zone) for zone in zones], dtype=float)[which_zone]
    if options.timezone is None:
        named = np.array([bool(zone) for zone in zones])[which_zone]
        refuse(
            named & np.isnan(stamps.offsets),
            f"has no clear time zone. Name it, as in {option('timezone', 'America/Chicago')}.",
        )

    allowed = {None: ORDERS, True: ORDERS[:1], False: ORDERS[1:2]}[options.dayfirst]
    fits = {order: days[:, ORDERS.index(order)] != _NO_DAY for order in allowed}
    stamps.candidates = {
        order: days[which_date, ORDERS.index(order)].astype(np.int64) * DAY + clock
        for order in allowed
        if fits[order].all()
    }
    if not stamps.candidates:
        best = max(allowed[:2], key=lambda order: int(np.argmin(fits[order])))
        refuse(
            ~fits[best][which_date],
            f"is not a date with the {best} first, as the rows before it or the options say. "
            "Write all dates one way, or check dayfirst (--dayfirst, --monthfirst).",
        )
    return stamps
