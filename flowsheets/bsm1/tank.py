"""Unit model: a stirred tank of constant volume, with or without aeration."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import declare_process_block_class
from pyomo.environ import units

from .._units import StirredTankData
from .properties import COMPONENTS, CONCENTRATION, accumulation, add_contents, concentration


@declare_process_block_class("AerationTank")
class AerationTankData(StirredTankData):
    """Fix `volume` and `KLa`, which is zero in an anoxic tank. It holds `conc_mass_comp` and `alkalinity`."""

    def build(self) -> None:
        super().build()
        time, water, outlet = self.flowsheet().time, self.config.property_package, self.outlet_state
        self.volume = pyo.Var(initialize=1000.0, bounds=(0, None), units=units.m**3)
        self.KLa = pyo.Var(
            time, initialize=0.0, bounds=(0, 360), units=units.day**-1, doc="Oxygen transfer coefficient"
        )
        self.oxygen_saturation = pyo.Param(initialize=8.0, units=CONCENTRATION, mutable=True)
        add_contents(self, COMPONENTS)

        @self.Constraint(time)
        def overflow(b: Any, t: float) -> Any:
            return outlet[t].flow_vol == sum(inlet.flow_vol for inlet in b.inlets(t))

        @self.Constraint(time, COMPONENTS)
        def well_mixed(b: Any, t: float, j: str) -> Any:
            return concentration(outlet[t], j) == concentration(b, j, t)

        @self.Constraint(time, COMPONENTS)
        def material_balance(b: Any, t: float, j: str) -> Any:
            held = concentration(b, j, t)
            carried = sum(inlet.flow_vol * (concentration(inlet, j) - held) for inlet in b.inlets(t))
            gain = water.as_mass(j, carried / b.volume - accumulation(b, j, t)) + b.reactions[t].generation(j)
            if j == "S_O":
                gain += b.KLa[t] * (b.oxygen_saturation - held)
            return gain == 0


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class AerationTank(AerationTankData): ...
