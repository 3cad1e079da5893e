"""Finding the column that holds a tag."""

import re
from collections.abc import Callable, Mapping, Sequence

from idaes_estim.errors import LogError, listing

_UNIT = re.compile(r"(.*?\S)\s*(?:\(((?:[^()]|\([^()]*\))+)\)|\[([^\[\]]+)\])")


def split_unit(name: str) -> tuple[str, str | None]:
    """Split ``"T [degC]"`` into name and unit. The brackets of ``x[1]`` hold an index, and stay."""
    name = " ".join(name.split())
    match = _UNIT.fullmatch(name)
    unit = (match[2] or match[3]).strip() if match else ""
    if not match or re.fullmatch(r"[\d,.:* ]*", unit):
        return name, None
    return match[1], unit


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
