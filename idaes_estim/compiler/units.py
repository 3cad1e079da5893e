"""The unit of a tag, and its conversion from the flowsheet's."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import pint
from pyomo.core.base.component import ComponentData
from pyomo.core.base.units_container import UnitsError, units
from pyomo.core.expr.visitor import identify_mutable_parameters, identify_variables

from idaes_estim.errors import FlowsheetError
from idaes_estim.logs import units as spelled
from idaes_estim.logs.units import RATIO, Conversion, UnitError, convert

_USUAL = ("Pa", "W", "J", "W/m", "J/mol", "J/kg", "W/K", "W/m²/K")


def conversion(tag: str, element: ComponentData, wanted: Any = None) -> Conversion:
    """From the element's unit to `wanted`. Of an element that has no unit, `wanted` says what it is in."""
    registry = units.pint_registry
    try:
        own = registry.Unit("" if (stated := units.get_units(element)) is None else str(stated))
    except (UnitsError, TypeError):  # Pyomo knows no unit for some expressions, such as a maximum.
        if wanted is None:
            return Conversion()
        raise FlowsheetError(
            f"units: {tag} cannot be given in {wanted}, because the terms of its Expression are not all in "
            "one unit. Give each number in it a unit, as in 0.5 * units.K, or leave "
            f"{tag} out of `units` if it is in {wanted} already."
        ) from None
    is_ratio = own == registry.dimensionless
    declared = not is_ratio or _has_units(element)
    if wanted is None:
        return Conversion(_label(own), is_ratio=is_ratio and declared)
    # Pyomo's registry is loaded already, and has the units that the model itself defines.
    for known in (registry, None):
        with suppress(UnitError):
            found = convert(RATIO if is_ratio else str(own), str(wanted), known)
            return replace(found, is_ratio=not found.label)
    if not declared:
        return Conversion(_plain_label(str(wanted)))
    try:
        return convert(RATIO if is_ratio else str(own), str(wanted))
    except UnitError as error:
        raise FlowsheetError(
            f"units: {tag} is {'a ratio' if is_ratio else 'in ' + _label(own)} in the flowsheet, which "
            f"cannot be given in {wanted}: {error}. Write its unit as in 'kg/h', 'degC' or 'barg'."
        ) from None


def _has_units(element: ComponentData) -> bool:
    leaves = [element]
    if element.is_expression_type():
        leaves = [*identify_variables(element), *identify_mutable_parameters(element)]
    return any(leaf.parent_component().get_units() is not None for leaf in leaves if leaf.is_component_type())


def _plain_label(text: str) -> str:
    with suppress(UnitError):
        return convert(text, text, units.pint_registry).label
    return text


def _label(unit: pint.Unit) -> str:
    """IDAES multiplies its units out, and nobody reads kg/m/s² as a pressure."""
    registry = units.pint_registry
    usual = (name for name in _USUAL if registry.get_base_units(name) == (1, unit))
    return next(usual, f"{unit:~P}")


def seconds_in(unit: Any) -> float:
    if (seconds := spelled.seconds_in(str(unit))) is None:
        raise FlowsheetError(f"'{unit}' is not a unit of time. Write it as 's', 'min', 'h' or 'day'.")
    return seconds
