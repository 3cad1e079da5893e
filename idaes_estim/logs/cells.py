"""What one cell holds: a number, a status word or other text."""

import math
import re
from collections.abc import Sequence
from enum import IntEnum


class Kind(IntEnum):
    """What a cell holds, and what it shows about the decimal mark."""

    BLANK = 0
    STATUS = 1
    TEXT = 2
    PLAIN = 3
    POINT = 4
    COMMA = 5
    # 1.234 and 1,234, where the mark may also separate thousands.
    DOUBTFUL_POINT = 6
    DOUBTFUL_COMMA = 7


# Full-width characters, as Chinese and Japanese keyboards type them, and the minus sign.
NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
DOUBTFUL = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_BLANK = re.compile(r"|[+-]?nan|na|n/a|n\.a\.|null|none|nil|nat|<na>|\\n|[-–—?*.]+")
_STATUS = re.compile(
    r"(bad|uncertain)([ _:(,-].*|[a-z]{5,})?|#[a-z/0!?]+|-?1\.#(ind|qnan)0*|(\[-?\d+\] )?no good data.*"
    r"|err(or)?|fail(ed|ure)?|fault|invalid|missing|questionable|suspect|stale|offline|unavailable|unknown|n\.?d\.?"
    r"|no ?(data|value|result|sample|signal)|not connect(ed)?|disconnected|(i/o )?time ?out|timed out"
    r"|(comm|calc|sensor|device|equip) ?(fail(ed|ure)?|error|fault|off)|(scan|intf) (off|shut|timeout)"
    r"|shutdown|pt created|configure|arc off-line|unit down|out of serv(ice)?|out of range"
    r"|(over|under) ?(range|flow)|calibrat(ing|ion)|maintenance"
)
_SWITCH = {"true": 1.0, "on": 1.0, "false": 0.0, "off": 0.0}
_INFINITY = re.compile(r"[+-]?(inf|infinity|∞|1\.#inf0*)")
_SIMPLE = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([ed][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,' ’])(?:[0-9]{2,3}\1)*[0-9]{3}(?:(?!\1)([.,])[0-9]*)?")
_MARKS = {".": Kind.POINT, ",": Kind.COMMA}


def read_cell(text: str, missing: Sequence[str] = ()) -> tuple[float, Kind]:
    """Read a cell. A doubtful mark is taken as decimal here; `Readings.settle` has the last word."""
    text = " ".join(text.casefold().split()).translate(NARROW)
    if text in missing:
        return math.nan, Kind.STATUS
    # Spreadsheets wrap a number as ="1.5" or '1.5 to keep it as text.
    number = text.removeprefix("=").strip("\"'").removesuffix("%").rstrip()
    if re.fullmatch(DOUBTFUL, number):
        return float(number.replace(",", ".")), Kind.DOUBTFUL_COMMA if "," in number else Kind.DOUBTFUL_POINT
    if _SIMPLE.fullmatch(number):
        kind = Kind.COMMA if "," in number else Kind.POINT if "." in number else Kind.PLAIN
        return float(number.replace(",", ".").replace("d", "e")), kind
    if grouped := _GROUPED.fullmatch(number):
        mark = grouped[2] or {".": ",", ",": "."}.get(grouped[1], "")
        return float(number.replace(grouped[1], "").replace(",", ".")), _MARKS.get(mark, Kind.PLAIN)
    if _INFINITY.fullmatch(number):
        return -math.inf if number.startswith("-") else math.inf, Kind.PLAIN
    if text in _SWITCH:
        return _SWITCH[text], Kind.PLAIN
    if _BLANK.fullmatch(text):
        return math.nan, Kind.BLANK
    return math.nan, Kind.STATUS if _STATUS.fullmatch(text) else Kind.TEXT


def is_number(text: str) -> bool:
    """Whether the cell is a number written in digits."""
    return read_cell(text)[1] >= Kind.PLAIN and any(character.isdigit() for character in text)


def quoted(text: object) -> str:
    """A cell as a message shows it."""
    text = str(text).strip()
    return repr(text if len(text) <= 40 else text[:37] + "...")
