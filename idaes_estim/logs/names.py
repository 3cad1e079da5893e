"""What historians, loggers and people call their columns. Patterns match `plain` names, best first."""

import re
from collections.abc import Iterable, Sequence

from idaes_estim.logs.columns import split_unit
from idaes_estim.logs.spellings import SECONDS


def _patterns(*texts: str) -> tuple[re.Pattern[str], ...]:
    """A space in a pattern is optional, so that "tag name" also finds TagName."""
    return tuple(re.compile(text.replace(" ", " ?")) for text in texts)


# What a vendor puts before the usual word: Aspen IP.21, WinCC, OPC and others.
_VENDOR = r"(?:ip (?:trend |input )?|trend |var |opc (?:ua |da )?|tag |data |item |point |sample |source )?"
_UNITS_OF_TIME = "|".join(SECONDS)

# A lab result belongs to the time of sampling, not of reporting.
TIME = _patterns(
    r"(sampled?|sampling|collect(ed|ion)) (date time|time|date|at|on)|sampled",
    rf"{_VENDOR}(time|time stamp|time string|date (and )?time)|t stamp|x value"
    r"|zeit|uhrzeit|zeitstempel|temps|horodatage|tiempo|tijd|时间",
    r"date|datum|fecha|ts|(elapsed|run|local|utc|unix|epoch|process|relative) time(stamp)?|elapsed|epoch"
    rf"|(t\b|time|timestamp|elapsed|(elapsed|run) time|zeit) (in )?({_UNITS_OF_TIME}|utc|local)",
    r"seconds?|secs|minutes?|mins|hours?|hrs|days?|milliseconds|millis",
)
# Columns that each hold a part of the time. FactoryTalk writes Date, Time, Millitm.
CALENDAR = _patterns(r"year|yyyy|jahr", r"month|monat", r"day|dd")
(MILLISECONDS,) = _patterns(r"msecs?|milli(s|tm|secs?|seconds?|sekunden?)?")
# By the seconds in each.
TIME_PARTS = dict(
    zip(
        (3600.0, 60.0, 1.0, 1e-3),
        _patterns(
            r"hour|hr|hh|stunde",
            r"minute|min|mm",
            r"second|sec|ss|sekunde",
            rf"(time )?ms|{MILLISECONDS.pattern}",
        ),
        strict=True,
    )
)
TAG = _patterns(
    r"tag (name|path|id|index)?",
    r"field",
    r"(point|variable|var|signal|sensor|ch|chan|channel|item|param(eter)?|node|metric|series|attribute|pen|instrument"
    r"|analyte|entity|display|browse) (name|id|path|no|number)?|name|path|dpe|key|topic|messstelle",
    r"measurement|(device|asset|equipment|host|location|station|site) (name|id)?",
)
(_EQUIPMENT,) = _patterns(
    r".*\bid|addr(ess)?|(reactor|tank|vessel|line|well|zone|probe|unit|meter|machine)"
    r" (no|nr|number)?"
)
# Several may stand side by side, one for each type of value.
TYPED_VALUE = _patterns(
    r"(float|real|double|numeric|analog) value|value (float|double)", r"(int|integer|long) value"
)
VALUE = (*_patterns(rf"{_VENDOR}(value|val)|(mess)?wert|valeur|valor"), *TYPED_VALUE)
VALUE += _patterns(r"reading|pv|(process|present|raw|measured) value", r"result|measurement")
UNIT = _patterns(
    r"(eng(ineering)? |ip eng )?units?( abbreviation| of measure(ment)?)?|uom|egu|eu|einheit|unité|unidad"
)
# Text that describes a row, and does not say which sensor it is of.
REMARK = re.compile(
    r"\b(comments?|notes?|remarks?|desc(ription)?|operator|user|analyst|batch|lot|message|event|run|shift|mode"
    r"|state|status|phase|step|grade|product|recipe|alarm|sample id"
    r"|bemerkung|kommentar|(string|date|v) ?value)\b"
)

# Cells that give the state of equipment, and name no sensor.
POSITION = re.compile(
    r"(?i)open(ed)?|closed?|auto(matic)?|man(ual)?|hand|cas(cade)?|run(ning)?|stop(ped)?|idle"
)

# What is meant to stay still.
SET_POINT = re.compile(r"\b(set ?point|sp|target|soll(wert)?)\d*\b")

# The kinds of quality column. A STATUS may also be a pump's.
OPC_DA, QUALITY, STATUS, IS_GOOD, IS_BAD = "opc da", "quality", "status", "is good", "is bad"
# Honeywell PHD's is 100 for a good sample, and 0 or -1 for a bad one.
CONFIDENCE = "confidence"
FLAGS = dict(
    zip(
        (OPC_DA, QUALITY, IS_GOOD, IS_BAD, STATUS, CONFIDENCE),
        _patterns(
            r"opc (da )?quality( code)?",
            rf"{_VENDOR}(quality( code| flag| id)?|qual|qlty|qc|q status|q level"
            r"|status code|integrity|qualität|güte|qualité|calidad)",
            r"(is )?(good|valid)|validity",
            r"(is )?(bad|invalid|questionable|suspect)",
            rf"{_VENDOR}(status( flag)?|flags?|sts|health)|q",
            r"confidence",
        ),
        strict=True,
    )
)
# What follows a tag in the name of its value, where its quality has a column too: TI101.PV, TI101.Quality.
VALUE_ENDING = re.compile(r" (pv|cv|v|val|value)$")

# Rows that a logger writes about itself: WinCC's $RT_OFF$ and $RT_COUNT$.
OWN_ROWS = ("$RT_",)
# LabVIEW's measurement files end each preamble with a mark, and give the channels' units in one row of it.
END_OF_PREAMBLE, UNITS_ROW = "***End_of_Header***", "Y_Unit_Label"


def words(name: str) -> str:
    """In lower case, with single spaces for all punctuation."""
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def plain(name: str) -> str:
    """The words of a name, without its unit."""
    return words(split_unit(name)[0])


def named(patterns: Iterable[re.Pattern[str]], header: Sequence[str], among: Iterable[int]) -> list[int]:
    """The columns whose names fit a pattern, best first."""
    names = {k: plain(header[k]) for k in among}
    return list(
        dict.fromkeys(k for pattern in patterns for k, name in names.items() if pattern.fullmatch(name))
    )


def may_number_sensors(name: str) -> bool:
    """Whether whole numbers under this name may say which sensor a row is of."""
    return bool(named((*TAG, _EQUIPMENT), [name], [0])) and not (
        REMARK.search(plain(name)) or split_unit(name)[1]
    )


def is_identifier(name: str) -> bool:
    """Whether numbers under this name are tags, and not readings."""
    return re.search(r"^tag|^ch(an(nel)?)?$|(id|index|no|number)$", plain(name)) is not None
