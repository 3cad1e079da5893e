"""Unit model: a stirred tank whose outflow and temperature are set from outside, so that its mass is free."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import declare_process_block_class
from idaes.core.util.config import is_reaction_parameter_block
from pyomo.common.config import ConfigValue, ListOf
from pyomo.dae import DerivativeVar
from pyomo.environ import units

from .._units import StreamUnitData


@declare_process_block_class("VariableMassReactor")
class VariableMassReactorData(StreamUnitData):
    """Fix `temperature`, the outlet's flow, and each species' mass, `holdup`, at the first time point."""

    CONFIG = StreamUnitData.CONFIG()
    CONFIG.declare("reaction_package", ConfigValue(domain=is_reaction_parameter_block))
    CONFIG.declare(
        "inlet_list",
        ConfigValue(default=["inlet"], domain=ListOf(str), description="The names of the inlet ports."),
    )

    def build(self) -> None:
        super().build()
        time, species = self.flowsheet().time, self.config.property_package.component_list
        kinetics = self.config.reaction_package
        inlets, outlet = [self.add_stream(name) for name in self.config.inlet_list], self.add_stream("outlet")
        self.reactions = kinetics.build_reaction_block(time, state_block=outlet, has_equilibrium=False)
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
            stoichiometry = kinetics.rate_reaction_stoichiometry
            made = sum(
                stoichiometry[r, "Liq", j] * rate
                for r, rate in b.reactions[t].reaction_rate.items()
                if stoichiometry[r, "Liq", j]
            )
            inflow = sum(inlet[t].get_material_flow_terms("Liq", j) for inlet in inlets)
            gain = (
                inflow - outlet[t].get_material_flow_terms("Liq", j) + b.mass[t] / outlet[t].dens_mass * made
            )
            return units.convert(b.holdup_rate[t, j], units.kg / units.s) == gain


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class VariableMassReactor(VariableMassReactorData): ...
