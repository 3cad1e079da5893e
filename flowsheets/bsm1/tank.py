"""Unit model: a stirred tank of constant volume, with or without aeration."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import declare_process_block_class
from idaes.core.util.config import is_reaction_parameter_block
from pyomo.common.config import ConfigValue
from pyomo.environ import units

from .._units import StreamUnitData
from .properties import COMPONENTS, CONCENTRATION, accumulation, add_contents, concentration


@declare_process_block_class("AerationTank")
class AerationTankData(StreamUnitData):
    """Fix `volume` and `KLa`, which is zero in an anoxic tank. It holds `conc_mass_comp` and `alkalinity`."""

    CONFIG = StreamUnitData.CONFIG()
    CONFIG.declare("reaction_package", ConfigValue(domain=is_reaction_parameter_block))

    def build(self) -> None:
        super().build()
        time, water, kinetics = (
            self.flowsheet().time,
            self.config.property_package,
            self.config.reaction_package,
        )
        inlet, outlet = self.add_stream("inlet"), self.add_stream("outlet")
        self.reactions = kinetics.build_reaction_block(time, state_block=outlet, has_equilibrium=False)
        self.volume = pyo.Var(initialize=1000.0, bounds=(0, None), units=units.m**3)
        self.KLa = pyo.Var(
            time, initialize=0.0, bounds=(0, 360), units=units.day**-1, doc="Oxygen transfer coefficient"
        )
        self.oxygen_saturation = pyo.Param(initialize=8.0, units=CONCENTRATION, mutable=True)
        add_contents(self, COMPONENTS)

        @self.Constraint(time)
        def overflow(b: Any, t: float) -> Any:
            return outlet[t].flow_vol == inlet[t].flow_vol

        @self.Constraint(time, COMPONENTS)
        def well_mixed(b: Any, t: float, j: str) -> Any:
            return concentration(outlet[t], j) == concentration(b, j, t)

        @self.Constraint(time, COMPONENTS)
        def material_balance(b: Any, t: float, j: str) -> Any:
            carried = inlet[t].flow_vol * (concentration(inlet[t], j) - concentration(b, j, t)) / b.volume
            gain = water.as_mass(j, carried - accumulation(b, j, t))
            for r, rate in b.reactions[t].reaction_rate.items():
                coefficient = kinetics.rate_reaction_stoichiometry[r, "Liq", j]
                if not (isinstance(coefficient, int) and coefficient == 0):
                    gain += coefficient * rate
            if j == "S_O":
                gain += b.KLa[t] * (b.oxygen_saturation - b.conc_mass_comp[t, j])
            return gain == 0


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class AerationTank(AerationTankData): ...
