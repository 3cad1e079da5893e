"""The unit of a tag, and its conversion from the flowsheet's."""

from dataclasses import dataclass
from tokenize import TokenError
from typing import Any

import pint
from pyomo.core.base.units_container import UnitsError, units

from idaes_estim.errors import FlowsheetError

# What pint's parser raises for text that is not a unit.
_UNREADABLE = (pint.PintError, ValueError, TypeError, AssertionError, TokenError, ArithmeticError)
_USUAL = ("Pa", "W", "J", "W/m", "J/mol", "J/kg", "W/K", "W/m²/K")


@dataclass(frozen=True)
class Conversion:
    """tag = factor * flowsheet value + offset."""

    label: str = ""
    factor: float = 1.0
    offset: float = 0.0

    def to_tag(self, value: Any) -> Any:
        return self.factor * value + self.offset

    def to_flowsheet(self, value: Any) -> Any:
        return (value - self.offset) / self.factor


def conversion(tag: str, element: Any, wanted: Any = None) -> Conversion:
    """From the element's unit to `wanted`. With no unit in the flowsheet, `wanted` is only a label."""
    registry = units.pint_registry
    try:
        declared = units.get_units(element)
        own = None if declared is None else registry.Unit(str(declared))
    except UnitsError:
        own = None
    if wanted is None:
        return Conversion("" if own is None else _label(own))
    try:
        target = registry.Unit(str(wanted))
    except _UNREADABLE:
        if own is None or own == registry.dimensionless:
            return Conversion(str(wanted))
        raise FlowsheetError(
            f"units: '{wanted}' for {tag} is not a known unit. Write it as in 'kg/h' or 'degC'."
        ) from None
    if own is None or (own == registry.dimensionless and not target.dimensionless):
        return Conversion(f"{target:~P}")
    found = between(str(own), str(target))
    if found is None:
        raise FlowsheetError(
            f"units: {tag} is in {own:~P} in the flowsheet, which cannot be given in {wanted}."
        )
    return found


def _label(unit: pint.Unit) -> str:
    """IDAES multiplies its units out, and nobody reads kg/m/s² as a pressure."""
    registry = units.pint_registry
    usual = (name for name in _USUAL if registry.get_base_units(name) == (1, unit))
    return next(usual, f"{unit:~P}")


def seconds_in(unit: Any) -> float:
    found = between(str(unit), "s")
    if found is None:
        raise FlowsheetError(f"'{unit}' is not a unit of time. Write it as 's', 'min', 'h' or 'day'.")
    return found.factor


def between(source: str, target: str) -> Conversion | None:
    """None if either unit is unknown, or if they measure different things."""
    registry = units.pint_registry
    try:
        offset, large = (registry.Quantity(value, source).to(target).magnitude for value in (0.0, 2.0**20))
    except _UNREADABLE:
        return None
    return Conversion(f"{registry.Unit(target):~P}", float(f"{(large - offset) / 2.0**20:.15g}"), offset)
