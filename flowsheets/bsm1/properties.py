"""Property package: water that carries the thirteen components of Activated Sludge Model no. 1."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import (
    LiquidPhase,
    PhysicalParameterBlock,
    Solute,
    Solvent,
    StateBlock,
    declare_process_block_class,
)
from idaes.core.util.initialization import fix_state_vars
from pyomo.dae import DerivativeVar
from pyomo.environ import units

from .._packages import MassBasisStateData

COMPONENTS = (
    "S_I", "S_S", "X_I", "X_S", "X_BH", "X_BA", "X_P", "S_O", "S_NO", "S_NH", "S_ND", "X_ND", "S_ALK"
)  # fmt: skip
SOLUBLES = tuple(j for j in COMPONENTS if j.startswith("S"))
PARTICULATES = tuple(j for j in COMPONENTS if j.startswith("X"))
SOLIDS = ("X_I", "X_S", "X_BH", "X_BA", "X_P")
# The benchmark's published state of the last tank, rounded: the first guess for every stream and vessel.
MIXED_LIQUOR = dict(
    zip(COMPONENTS, (30, 0.89, 1149, 49.3, 2559, 150, 452, 0.49, 10.4, 1.73, 0.69, 3.53, 4.13), strict=True)
)

CONCENTRATION = units.g / units.m**3
ALKALINITY = units.mol / units.m**3
FLOW = units.m**3 / units.day
BASE_UNITS = {
    "time": units.day,
    "length": units.m,
    "mass": units.g,
    "amount": units.mol,
    "temperature": units.K,
}


def concentration(holder: Any, j: str, *index: Any) -> Any:
    """Component `j` of a stream, or of a vessel at `index`, which may hold slices."""
    return holder.alkalinity[index or None] if j == "S_ALK" else holder.conc_mass_comp[(*index, j)]


def add_contents(vessel: Any, components: Iterable[str], *sets: Any) -> None:
    """Give a vessel `conc_mass_comp` and `alkalinity` over time and `sets`, with rates if dynamic."""
    time = vessel.flowsheet().time
    vessel.conc_mass_comp = pyo.Var(
        time,
        *sets,
        [j for j in components if j != "S_ALK"],
        initialize=lambda _, *index: MIXED_LIQUOR[index[-1]],
        bounds=(0, None),
        units=CONCENTRATION,
    )
    vessel.alkalinity = pyo.Var(
        time, *sets, initialize=MIXED_LIQUOR["S_ALK"], bounds=(0, None), units=ALKALINITY
    )
    if vessel.config.dynamic:
        vessel.conc_mass_rate = DerivativeVar(
            vessel.conc_mass_comp, wrt=time, initialize=0.0, units=CONCENTRATION / units.day
        )
        vessel.alkalinity_rate = DerivativeVar(
            vessel.alkalinity, wrt=time, initialize=0.0, units=ALKALINITY / units.day
        )


def accumulation(vessel: Any, j: str, *index: Any) -> Any:
    """The rate of change of `concentration(vessel, j, *index)`."""
    if not vessel.config.dynamic:
        return 0
    return vessel.alkalinity_rate[index] if j == "S_ALK" else vessel.conc_mass_rate[(*index, j)]


@declare_process_block_class("ASM1Properties")
class ASM1PropertiesData(PhysicalParameterBlock):
    """ASM1 has no enthalpy or pressure, so units on it take no energy or momentum balance."""

    def build(self) -> None:
        super().build()
        self._state_block_class = ASM1State
        self.Liq = LiquidPhase()
        self.H2O = Solvent()
        for name in COMPONENTS:
            self.add_component(name, Solute())
        # One set for every stream, since ports are indexed by time only if their members share their sets.
        self.measured_by_mass = pyo.Set(initialize=[j for j in COMPONENTS if j != "S_ALK"])
        self.dens_mass = pyo.Param(initialize=1e6, units=CONCENTRATION, mutable=True)
        self.mw_alkalinity = pyo.Param(
            initialize=61.0, units=units.g / units.mol, mutable=True, doc="Balances count it as bicarbonate"
        )
        constants: Mapping[str, tuple[float, str]] = {
            "f_P": (0.08, "Share of decaying biomass that is left inert"),
            "i_XB": (0.08, "Nitrogen in biomass, per COD"),
            "i_XP": (0.06, "Nitrogen in inert particles, per COD"),
            "solids_per_cod": (0.75, "Suspended solids per particulate COD"),
        }
        for name, (value, doc) in constants.items():
            self.add_component(name, pyo.Param(initialize=value, mutable=True, doc=doc))

    def as_mass(self, j: str, amount: Any) -> Any:
        """An amount of component `j` on the mass basis of the balances."""
        return self.mw_alkalinity * amount if j == "S_ALK" else amount

    @classmethod
    def define_metadata(cls, obj: Any) -> None:
        obj.add_default_units(BASE_UNITS)
        obj.add_properties({name: {"method": None} for name in ("flow_vol", "conc_mass_comp")})
        obj.define_custom_properties(
            {name: {"method": None} for name in ("alkalinity", "TSS", "COD", "TKN", "N_tot")}
        )


class _ASM1State(StateBlock):
    def fix_initialization_states(self) -> None:
        fix_state_vars(self)


@declare_process_block_class("ASM1State", block_class=_ASM1State)
class ASM1StateData(MassBasisStateData):
    """A stream, given by its volume flow, its concentrations (as COD, O₂ or N) and its alkalinity."""

    STATE_VARIABLES = ("flow_vol", "conc_mass_comp", "alkalinity")

    def build(self) -> None:
        super().build()
        params, by_mass = self.params, self.params.measured_by_mass
        self.flow_vol = pyo.Var(initialize=2e4, bounds=(0, None), units=FLOW)
        # Unbounded, because they only repeat or mix what vessels hold, and vessels bound their contents.
        self.conc_mass_comp = z = pyo.Var(
            by_mass, initialize={j: MIXED_LIQUOR[j] for j in by_mass}, units=CONCENTRATION
        )
        self.alkalinity = pyo.Var(initialize=MIXED_LIQUOR["S_ALK"], units=ALKALINITY)

        solids, biomass = sum(z[j] for j in SOLIDS), z["X_BH"] + z["X_BA"]
        bound_nitrogen = params.i_XB * biomass + params.i_XP * (z["X_P"] + z["X_I"])
        self.TSS = pyo.Expression(expr=params.solids_per_cod * solids, doc="Total suspended solids")
        self.COD = pyo.Expression(expr=z["S_I"] + z["S_S"] + solids, doc="Chemical oxygen demand")
        self.TKN = pyo.Expression(
            expr=z["S_NH"] + z["S_ND"] + z["X_ND"] + bound_nitrogen, doc="Kjeldahl nitrogen"
        )
        self.N_tot = pyo.Expression(expr=self.TKN + z["S_NO"], doc="Total nitrogen")
        self.biodegradable_cod = pyo.Expression(expr=z["S_S"] + z["X_S"] + (1 - params.f_P) * biomass)

    def get_material_flow_terms(self, p: str, j: str) -> Any:
        return self.flow_vol * self.get_material_density_terms(p, j)

    def get_material_density_terms(self, p: str, j: str) -> Any:
        return self.params.dens_mass if j == "H2O" else self.params.as_mass(j, concentration(self, j))


if TYPE_CHECKING:  # The decorator creates these names at import, where type checkers cannot see them.

    class ASM1Properties(ASM1PropertiesData): ...

    class ASM1State(ASM1StateData): ...
