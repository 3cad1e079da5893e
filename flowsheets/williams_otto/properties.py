"""Property package: one liquid of six species and constant density, on a mass basis."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import (
    Component,
    LiquidPhase,
    PhysicalParameterBlock,
    StateBlock,
    declare_process_block_class,
)
from idaes.core.util.initialization import fix_state_vars
from pyomo.environ import units

from .._packages import MassBasisStateData

SPECIES = ("A", "B", "C", "E", "G", "P")
BASE_UNITS = {
    "time": units.s,
    "length": units.m,
    "mass": units.kg,
    "amount": units.mol,
    "temperature": units.K,
}


@declare_process_block_class("WilliamsOttoProperties")
class WilliamsOttoPropertiesData(PhysicalParameterBlock):
    """The benchmark defines no enthalpy or pressure, so units on it take no energy or momentum balance."""

    def build(self) -> None:
        super().build()
        self._state_block_class = WilliamsOttoState
        self.Liq = LiquidPhase()
        for name in SPECIES:
            self.add_component(name, Component())
        self.dens_mass = pyo.Param(
            initialize=800.9, units=units.kg / units.m**3, mutable=True, doc="Density (50 lb/ft³)"
        )

    @classmethod
    def define_metadata(cls, obj: Any) -> None:
        obj.add_default_units(BASE_UNITS)
        obj.add_properties(
            {name: {"method": None} for name in ("flow_mass", "mass_frac_comp", "temperature", "dens_mass")}
        )


class _WilliamsOttoState(StateBlock):
    def fix_initialization_states(self) -> None:
        fix_state_vars(self)
        for state in self.values():
            if not state.config.defined_state:
                state.sum_mass_frac.deactivate()


@declare_process_block_class("WilliamsOttoState", block_class=_WilliamsOttoState)
class WilliamsOttoStateData(MassBasisStateData):
    """A stream, given by its mass flow, mass fractions and temperature."""

    STATE_VARIABLES = ("flow_mass", "mass_frac_comp", "temperature")

    def build(self) -> None:
        super().build()
        self.flow_mass = pyo.Var(initialize=1.0, bounds=(0, None), units=units.kg / units.s)
        # Unbounded, because a pure feed would sit on its bounds. Vessels bound their own contents.
        self.mass_frac_comp = pyo.Var(
            self.component_list, initialize=1 / len(self.component_list), units=units.dimensionless
        )
        self.temperature = pyo.Var(initialize=298.15, bounds=(0, None), units=units.K)
        self.dens_mass = pyo.Expression(expr=self.params.dens_mass)
        if not self.config.defined_state:
            self.sum_mass_frac = pyo.Constraint(expr=sum(self.mass_frac_comp.values()) == 1)

    def get_material_flow_terms(self, p: str, j: str) -> Any:
        return self.flow_mass * self.mass_frac_comp[j]

    def get_material_density_terms(self, p: str, j: str) -> Any:
        return self.dens_mass * self.mass_frac_comp[j]


if TYPE_CHECKING:  # The decorator creates these names at import, where type checkers cannot see them.

    class WilliamsOttoProperties(WilliamsOttoPropertiesData): ...

    class WilliamsOttoState(WilliamsOttoStateData): ...
