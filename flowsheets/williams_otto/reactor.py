"""Unit model: a stirred tank that overflows, at a temperature set from outside."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import UnitModelBlockData, declare_process_block_class
from idaes.core.util.config import is_physical_parameter_block, is_reaction_parameter_block
from pyomo.common.config import ConfigValue, ListOf
from pyomo.dae import DerivativeVar
from pyomo.environ import units


@declare_process_block_class("ConstantMassReactor")
class ConstantMassReactorData(UnitModelBlockData):
    """Fix `mass` and `temperature`, and in a dynamic flowsheet `mass_frac` at the first time point.

    The outflow equals the inflow. The balances then keep the sum of the mass fractions at one, so
    no equation says so and every mass fraction is a state, as in the benchmark.
    """

    CONFIG = UnitModelBlockData.CONFIG()
    CONFIG.declare("property_package", ConfigValue(domain=is_physical_parameter_block))
    CONFIG.declare("reaction_package", ConfigValue(domain=is_reaction_parameter_block))
    CONFIG.declare(
        "inlet_list",
        ConfigValue(default=["inlet"], domain=ListOf(str), description="The names of the inlet ports."),
    )

    def build(self) -> None:
        super().build()
        time, liquid = self.flowsheet().time, self.config.property_package
        inlets = [self._add_stream(name) for name in self.config.inlet_list]
        outlet = self._add_stream("outlet")
        self.reactions = self.config.reaction_package.build_reaction_block(
            time, state_block=outlet, has_equilibrium=False
        )

        self.mass = pyo.Var(initialize=1000.0, bounds=(0, None), units=units.kg, doc="Mass held")
        self.temperature = pyo.Reference(outlet[:].temperature)
        self.mass_frac = pyo.Var(
            time, liquid.component_list, initialize=0.1, bounds=(0, 1), units=units.dimensionless
        )
        if self.config.dynamic:
            self.mass_frac_rate = DerivativeVar(self.mass_frac, wrt=time, initialize=0.0, units=units.s**-1)

        @self.Constraint(time)
        def overflow(b: Any, t: float) -> Any:
            return outlet[t].flow_mass == sum(inlet[t].flow_mass for inlet in inlets)

        @self.Constraint(time, liquid.component_list)
        def well_mixed(b: Any, t: float, j: str) -> Any:
            return outlet[t].mass_frac_comp[j] == b.mass_frac[t, j]

        @self.Expression(time, liquid.component_list, doc="Inflow less outflow, plus what the reactions make")
        def net_gain(b: Any, t: float, j: str) -> Any:
            stoichiometry = b.config.reaction_package.rate_reaction_stoichiometry
            made = sum(
                stoichiometry[r, "Liq", j] * rate
                for r, rate in b.reactions[t].reaction_rate.items()
                if stoichiometry[r, "Liq", j]
            )
            inflow = sum(inlet[t].get_material_flow_terms("Liq", j) for inlet in inlets)
            return inflow - outlet[t].get_material_flow_terms("Liq", j) + b.mass / outlet[t].dens_mass * made

        @self.Constraint(time, liquid.component_list)
        def material_balance(b: Any, t: float, j: str) -> Any:
            return b.net_gain[t, j] == (b.mass * b.mass_frac_rate[t, j] if b.config.dynamic else 0)

    def _add_stream(self, port: str) -> Any:
        # Arcs and the equations above set every state variable, so the state needs no sum of its own.
        state = self.config.property_package.build_state_block(self.flowsheet().time, defined_state=True)
        self.add_component(f"{port}_state", state)
        self.add_port(port, state)
        return state


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class ConstantMassReactor(ConstantMassReactorData): ...
