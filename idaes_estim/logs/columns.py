"""Finding the column that holds a tag."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from idaes_estim.errors import LogError, listing
from idaes_estim.logs.cells import NARROW
from idaes_estim.logs.spellings import AFTER_QUANTITY, ANY_CASE, BARE, SECONDS

# Ends a unit that is only a guess from a name, and must not convert anything.
MAYBE = "?"
_BRACKETS = re.compile(r"(.*?\S)[\s_]*(?:\(((?:[^()]|\([^()]*\))+)\)|\[([^\[\]]+)\]|\{([^{}]+)\})")
_BEFORE_UNIT = re.compile(r"(?: in | / |[,:] |[ _./-]|(?<=\w)(?=°)|(?<=[a-z])(?=[A-Z]))")
_INNER_BRACKETS = re.compile(r"(.*?\S) [(\[]([^()\[\]]+)[)\]]( .+)")
_AFTER_QUANTITY = re.compile(
    "|".join(rf"(?:.*[\W_])?(?:{name})[ _]?\d*[ _]?(?:{units})" for name, units in AFTER_QUANTITY.items()),
    re.IGNORECASE,
)
# A unit's own parts, which may follow one another as in kg_h or deg_C.
_COMPOUND = re.compile(
    r"(?:m[3³]|nm[3³]|kg|t|l|ml|lbs?|k?mol|gal|bbl|mg|g)(?: ?/ ?|_|_per_)(?:h|hr|s|min|d|day|l|m[3³])"
    r"|deg(?:rees?)?[ _.][cfk]|(?:wt|mol|vol)[ _]?(?:%|pct)|(?:bar|psi|kpa)[ _][ag]",
    re.IGNORECASE,
)


def _is_spelled(text: str) -> bool:
    """Whether this is made of the table's spellings, as kJ/h and kg/m3 are. C/N and in/out are not."""
    if _COMPOUND.fullmatch(text) or text.lower() in BARE:
        return True
    parts = text.split("/")
    is_known = all(part.lower().rstrip("23²³") in ANY_CASE for part in parts)
    return len(parts) > 1 and is_known and not re.fullmatch(r"[A-Z]/[A-Z]", text)


def is_plain_unit(text: str) -> bool:
    """Whether the tables of spellings show this to be a unit. Unlike `units.is_unit`, it needs no pint."""
    return text.lower() in ANY_CASE or _is_spelled(text)


def has_short_ending(name: str) -> bool:
    """Whether a name is like temp_F, which may also be a feed's temperature."""
    return _AFTER_QUANTITY.fullmatch(name) is not None


def possible_unit(name: str) -> str | None:
    """The ending of a name like T_F, which may be in Fahrenheit or be the feed's, marked with `MAYBE`."""
    found = re.fullmatch(r".+[ _.-]([^\W\d_]{1,3})", name)
    return found[1] + MAYBE if found and found[1].lower() in ANY_CASE else None


@lru_cache(maxsize=4096)
def split_unit(name: str) -> tuple[str, str | None]:
    """Split ``"T [degC]"`` or ``"flow_m3h"`` into name and unit. The brackets of ``x[1]`` hold an index."""
    name = " ".join(name.split())
    if match := _BRACKETS.fullmatch(name.translate(NARROW)):
        unit = (match[2] or match[3] or match[4]).strip()
        if re.fullmatch(r"[\d,.:* ]*", unit):
            return name, None
        # The brackets of "P bar(g)" belong to the unit, and those of "T degF (outlet)" to the name.
        stem, earlier = split_unit(match[1])
        if earlier and unit.lower() in ("g", "a"):
            return stem, f"{earlier}({unit})"
        if earlier and _is_spelled(earlier) and not is_plain_unit(unit):
            return stem + name[match.end(1) :], earlier
        return name[: match.end(1)], unit
    for gap in _BEFORE_UNIT.finditer(name, 1):
        unit = name[gap.end() :]
        announced = (gap[0] in (" in ", " / ", ", ") and unit.lower() in ANY_CASE) or name == "T/K"
        if announced or _is_spelled(unit) or (unit.isalnum() and has_short_ending(name)):
            return name[: gap.start()], unit
    inner = _INNER_BRACKETS.fullmatch(name)
    if inner and (_is_spelled(inner[2]) or has_short_ending(f"{inner[1]} {inner[2]}")):
        return inner[1] + inner[3], inner[2]
    return name, None


def time_unit_in(name: str) -> str | None:
    """The unit in the name of a time column, such as "Time (Min)", "time_min", "TimeSec" or "Minutes"."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    if stated := split_unit(name)[1]:
        return stated
    # One letter alone is a symbol; after another word it is a unit.
    units = [word for k, word in enumerate(words) if word.lower() in SECONDS and (k or len(word) > 2)]
    return units[-1] if units else None


def _spellings(column: str) -> set[str]:
    return {" ".join(column.split()), split_unit(column)[0]}


# From strict to loose. Case goes last, so that "t (s)" and "T (K)" find t and T.
_COMPARISONS: tuple[Callable[[str, str], bool], ...] = (
    lambda column, name: column == name,
    lambda column, name: " ".join(name.split()) in _spellings(column),
    lambda column, name: " ".join(name.casefold().split()) in _spellings(column.casefold()),
)


def match_columns(
    columns: Sequence[str], tags: Sequence[str], aliases: Mapping[str, Sequence[str]] | None = None
) -> dict[str, str]:
    """Map each tag that has a column to that column.

    An exact name wins. Next, outer spaces and a trailing unit are ignored, and then letter case.
    Aliases are tried last, in the same way. No column serves two tags.

    >>> match_columns(["Heater 1 (%)", "t1"], ["Q1", "T1", "T2"], {"Q1": ["Heater 1"]})
    {'Q1': 'Heater 1 (%)', 'T1': 't1'}
    """
    found: dict[str, str] = {}
    for names in ({tag: [tag] for tag in tags}, aliases or {}):
        for same in _COMPARISONS:
            taken = set(found.values())
            free = [column for column in columns if column not in taken]
            owners: dict[str, str] = {}
            for tag in dict.fromkeys(tag for tag in tags if tag not in found):
                fits = [c for c in free if any(same(str(c), name) for name in names.get(tag, ()))]
                if len(fits) > 1:
                    raise LogError(
                        f"Columns {listing(map(repr, fits))} could each be {tag!r}. "
                        f"Choose one with {_mapping(fits[0], tag)}."
                    )
                if fits and owners.setdefault(fits[0], tag) != tag:
                    raise LogError(
                        f"Column {fits[0]!r} could be {owners[fits[0]]!r} or {tag!r}. "
                        f"Say which with {_mapping(fits[0], tag)}."
                    )
            found |= {tag: column for column, tag in owners.items()}
    return {tag: found[tag] for tag in tags if tag in found}


def _mapping(column: str, tag: str) -> str:
    return f'columns={{{column!r}: {tag!r}}} (--column "{column}={tag}")'
