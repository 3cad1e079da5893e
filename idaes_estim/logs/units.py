"""Converting between units as plants spell them: for files, DataFrames, feeds and the option `units`."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice, product
from tokenize import TokenError
from typing import TYPE_CHECKING, Any

from idaes_estim.logs.spellings import ALONE, ANY_CASE, BASES, DEFINITIONS, EXACT, PHRASES, SECONDS

if TYPE_CHECKING:
    from pint import UnitRegistry

# The unit of a ratio, as opposed to no stated unit.
RATIO = "1"
_WORD = re.compile(r"(°?[^\W\d]\w*|[%‰])")
# pint reads almost any first letter as a prefix, so that a plant's own word could pass for attometres.
_FAR_PREFIX = re.compile(r"\b(femto|atto|zepto|yocto|ronto|quecto|peta|exa|zetta|yotta|ronna|quetta)")
_ADDED = {definition.split()[0] for definition in DEFINITIONS}
_LONGEST, _MOST_READINGS = 120, 64


class UnitError(ValueError):
    """Says why one unit cannot be converted to another. Callers add where, and the remedy."""


@dataclass(frozen=True)
class Conversion:
    """tag = factor * value + offset. `is_ratio` tells a tag declared dimensionless from one with no unit."""

    label: str = ""
    factor: float = 1.0
    offset: float = 0.0
    is_ratio: bool = False

    @property
    def changes(self) -> bool:
        return (self.factor, self.offset) != (1.0, 0.0)

    def to_tag(self, value: Any) -> Any:
        return self.factor * value + self.offset

    def to_flowsheet(self, value: Any) -> Any:
        return (value - self.offset) / self.factor


@cache
def plant_registry() -> "UnitRegistry":
    """Our own, since definitions added to Pyomo's would reach the user's models."""
    import pint

    registry: UnitRegistry = pint.UnitRegistry()
    for definition in DEFINITIONS:
        registry.define(definition)
    return registry


def _meanings(word: str) -> list[str]:
    if names := EXACT.get(word) or ANY_CASE.get(word.lower()):
        return [name if name.isidentifier() else f"({name})" for name in names]
    if power := re.fullmatch(r"(\D*[^\d_])([2-9])", word):
        return [f"{name}**{power[2]}" for name in _meanings(power[1])]
    if len(word) == 1 or not (word.isupper() or word.istitle()):
        return [word]
    # Capitals do not tell milli from mega.
    return list(dict.fromkeys([word, word.lower(), *([word.title()] if word[0] == "M" else [])]))


@lru_cache(maxsize=1024)
def _readings(text: str) -> tuple[str, ...]:
    """Everything that a spelling may mean, in pint's terms."""
    text = unicodedata.normalize("NFKC", re.sub("[º˚]", "°", text)).replace("−", "-").replace("–", "-")
    text = " ".join(text.split()).removesuffix(".")
    if len(text) > _LONGEST or re.search(r"(\*\*|\^)[\W\d]*(\*\*|\^)", text):
        return ()
    if text in ALONE:
        return tuple(ALONE[text])
    for pattern, replacement in PHRASES:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)  # type: ignore[call-overload]
    text = re.sub(r"(?<=[^\W\d])-(?=\d)", "**-", text)
    text = re.sub(r"(?<=\w)[-.·⋅× ](?=[^\W\d])", "*", text)
    # In kJ/kg K, all that follows the stroke divides.
    forms = dict.fromkeys([text, re.sub(r"/([^/()]+\w\*\w[^/()]*)$", r"/(\1)", text)])
    found = []
    for form in forms:
        parts = [_meanings(part) if k % 2 else [part] for k, part in enumerate(_WORD.split(form))]
        found += ["".join(choice) for choice in islice(product(*parts), _MOST_READINGS)]
    return tuple(found)


def _units(text: str, registry: "UnitRegistry", angular: bool = False) -> list[Any]:
    import pint

    found = []
    for reading in _readings(text):
        try:
            # pint counts a revolution as 2π, which is right only beside radians.
            found.append(registry.Unit(reading if angular else re.sub(r"\brpm\b", "(1/minute)", reading)))
        except (pint.PintError, ValueError, TypeError, AssertionError, TokenError, ArithmeticError):
            continue
    return [unit for unit in found if not _FAR_PREFIX.search(str(unit))]


def _basis(unit: Any, text: str) -> str | None:
    """Whether a share is by mass, mole or volume, if it says."""
    same = {"kg/kg": "mass", "g/g": "mass", "mg/kg": "mass", "g/kg": "mass", "mol/mol": "mole"}
    named = str(unit).partition("_")[0]
    return named if named in (*BASES, "gas") else same.get(text.lower())


def is_unit(text: str) -> bool:
    """Whether this is a unit that can be converted, if perhaps an ambiguous one."""
    return bool(_units(text, plant_registry()))


@lru_cache(maxsize=1024)
def convert(source: str, target: str, registry: "UnitRegistry | None" = None) -> Conversion:
    """The one conversion that the two spellings allow. Otherwise `UnitError` says why there is none."""
    if registry is None and (source == target or (_readings(source) or None) == _readings(target)):
        return Conversion(target)
    if registry and _ADDED.intersection(_WORD.findall(" ".join(_readings(source) + _readings(target)))):
        raise UnitError("the registry lacks the plants' own units")
    registry, angular = registry or plant_registry(), "rad" in (source + target).lower()
    sources, targets = _units(source, registry, angular), _units(target, registry, angular)
    if not (sources and targets):
        raise UnitError(f"{target if sources else source!r} is not a known unit")
    found: dict[tuple[float, float], tuple[Any, Any]] = {}
    for one, other in product(sources, targets):
        bases = {_basis(one, source), _basis(other, target)} - {None}
        if len(bases) > 1 and bases not in ({"gas", "mole"}, {"gas", "volume"}):
            raise UnitError(f"converting {source!r} to {target!r} needs the mixture's composition")
        try:
            offset, large = (registry.Quantity(value, one).to(other).magnitude for value in (0.0, 2.0**20))
        except TypeError:  # pint's error for another dimension, or for a difference of temperatures.
            continue
        found.setdefault((float(f"{(large - offset) / 2.0**20:.15g}"), offset), (one, other))
    if not found:
        raise UnitError(f"{source!r} and {target!r} measure different things")
    if len(found) > 1:
        ones, others = ({str(pair[k]) for pair in found.values()} for k in (0, 1))
        text, meanings = (source, ones) if len(ones) > 1 else (target, others)
        raise UnitError(f"{text!r} is ambiguous: it could be {' or '.join(map(repr, sorted(meanings)))}")
    ((factor, offset), (_, unit)), *_ = found.items()
    # The label must mean the same when it is read again.
    label = f"{unit:~P}"
    alike = {other for other in _units(label, registry) if other.dimensionality == unit.dimensionality}
    is_faithful = alike == {unit} and "_" not in label and "rpm" not in target.lower()
    return Conversion(label if is_faithful or not label else target, factor, offset)


def between(source: str, target: str) -> Conversion | None:
    """As `convert`, with None where there is no conversion."""
    try:
        return convert(source, target)
    except UnitError:
        return None


def differ(one: str | None, other: str | None) -> bool:
    """Whether two units are both stated, and are not spellings of the same one."""
    if not one or not other:
        return False
    found = between(one, other)
    return found.changes if found else one.casefold() != other.casefold()


def seconds_in(unit: str | None) -> float | None:
    """None unless this is a unit of time."""
    if not unit:
        return None
    if unit.lower() in SECONDS:
        return SECONDS[unit.lower()]
    found = between(unit, "second")
    return found.factor if found else None
