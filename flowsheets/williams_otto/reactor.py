"""Unit model: a stirred tank that overflows, at a temperature set from outside."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import declare_process_block_class
from pyomo.dae import DerivativeVar
from pyomo.environ import units

from .._units import StirredTankData


@declare_process_block_class("ConstantMassReactor")
class ConstantMassReactorData(StirredTankData):
    """Fix `mass` and `temperature`, and in a dynamic flowsheet `mass_frac` at the first time point.

    The outflow equals the inflow. The balances then keep the sum of the mass fractions at one, so
    no equation says so and every mass fraction is a state, as in the benchmark.
    """

    def build(self) -> None:
        super().build()
        time, liquid, outlet = self.flowsheet().time, self.config.property_package, self.outlet_state
        self.mass = pyo.Var(initialize=1000.0, bounds=(0, None), units=units.kg, doc="Mass held")
        self.temperature = pyo.Reference(outlet[:].temperature)
        self.mass_frac = pyo.Var(
            time, liquid.component_list, initialize=0.1, bounds=(0, 1), units=units.dimensionless
        )
        if self.config.dynamic:
            self.mass_frac_rate = DerivativeVar(self.mass_frac, wrt=time, initialize=0.0, units=units.s**-1)

        @self.Constraint(time)
        def overflow(b: Any, t: float) -> Any:
            return outlet[t].flow_mass == sum(inlet.flow_mass for inlet in b.inlets(t))

        @self.Constraint(time, liquid.component_list)
        def well_mixed(b: Any, t: float, j: str) -> Any:
            return outlet[t].mass_frac_comp[j] == b.mass_frac[t, j]

        @self.Constraint(time, liquid.component_list)
        def material_balance(b: Any, t: float, j: str) -> Any:
            gain = b.net_gain(t, j, b.mass / outlet[t].dens_mass)
            return gain == (b.mass * b.mass_frac_rate[t, j] if b.config.dynamic else 0)


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class ConstantMassReactor(ConstantMassReactorData): ...
