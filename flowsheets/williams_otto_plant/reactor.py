"""Unit model: a stirred tank whose outflow and temperature are set from outside, so that its mass is free."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import declare_process_block_class
from pyomo.dae import DerivativeVar
from pyomo.environ import units

from .._units import StirredTankData


@declare_process_block_class("VariableMassReactor")
class VariableMassReactorData(StirredTankData):
    """Fix `temperature`, the outlet's flow, and each species' mass, `holdup`, at the first time point."""

    def build(self) -> None:
        super().build()
        time, species = self.flowsheet().time, self.config.property_package.component_list
        outlet = self.outlet_state
        self.temperature = pyo.Reference(outlet[:].temperature)
        self.holdup = pyo.Var(time, species, initialize=1000.0, bounds=(0, None), units=units.kg)
        self.holdup_rate = DerivativeVar(
            self.holdup, wrt=time, initialize=0.0, units=units.kg / self.flowsheet().time_units
        )

        @self.Expression(time)
        def mass(b: Any, t: float) -> Any:
            return sum(b.holdup[t, j] for j in species)

        @self.Constraint(time, species)
        def well_mixed(b: Any, t: float, j: str) -> Any:
            return outlet[t].mass_frac_comp[j] == b.holdup[t, j] / b.mass[t]

        @self.Constraint(time, species)
        def material_balance(b: Any, t: float, j: str) -> Any:
            gain = b.net_gain(t, j, b.mass[t] / outlet[t].dens_mass)
            return units.convert(b.holdup_rate[t, j], units.kg / units.s) == gain


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class VariableMassReactor(VariableMassReactorData): ...
