"""Reaction package: the eight processes of Activated Sludge Model no. 1, with BSM1's constants for 15 °C."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import ReactionBlockBase, ReactionParameterBlock, declare_process_block_class
from pyomo.environ import units

from .._packages import MassBasisRatesData
from .properties import BASE_UNITS, CONCENTRATION
from .smooth import positive

_PER_DAY, _RATIO = units.day**-1, units.dimensionless
CONSTANTS = {
    "Y_A": (0.24, _RATIO),
    "Y_H": (0.67, _RATIO),
    "mu_H": (4.0, _PER_DAY),
    "K_S": (10.0, CONCENTRATION),
    "K_OH": (0.2, CONCENTRATION),
    "K_NO": (0.5, CONCENTRATION),
    "b_H": (0.3, _PER_DAY),
    "eta_g": (0.8, _RATIO),
    "eta_h": (0.8, _RATIO),
    "k_h": (3.0, _PER_DAY),
    "K_X": (0.1, _RATIO),
    "mu_A": (0.5, _PER_DAY),
    "K_NH": (1.0, CONCENTRATION),
    "b_A": (0.05, _PER_DAY),
    "K_OA": (0.4, CONCENTRATION),
    "k_a": (0.05, _PER_DAY / CONCENTRATION),
}
# Oxygen equivalents of nitrogen, rounded as in the benchmark. The exact 20/7 and 32/7 shift its results.
_NITRATE_TO_GAS, _AMMONIA_TO_NITRATE = 2.86, 4.57
_TRACE = 1e-10 * CONCENTRATION


@declare_process_block_class("ASM1Reactions")
class ASM1ReactionsData(ReactionParameterBlock):
    """Each of `CONSTANTS` is a fixed Var of that name."""

    def build(self) -> None:
        super().build()
        self._reaction_block_class = ASM1Rates
        for name, (value, unit) in CONSTANTS.items():
            self.add_component(name, pyo.Var(initialize=value, units=unit))
            self.component(name).fix()
        water, processes = self.config.property_package, self._stoichiometry()
        for made in processes.values():
            if "S_NH" in made:
                charge = (made["S_NH"] - made.get("S_NO", 0)) / (14 * units.g / units.mol)
                made["S_ALK"] = water.as_mass("S_ALK", charge)
        self.rate_reaction_idx = pyo.Set(initialize=list(processes))
        self.rate_reaction_stoichiometry = {
            (r, "Liq", j): made.get(j, 0) for r, made in processes.items() for j in water.component_list
        }

    def _stoichiometry(self) -> dict[str, dict[str, Any]]:
        water, Y_H, Y_A = self.config.property_package, self.Y_H, self.Y_A
        growth = {"S_S": -1 / Y_H, "X_BH": 1, "S_NH": -water.i_XB}
        decay = {"X_S": 1 - water.f_P, "X_P": water.f_P, "X_ND": water.i_XB - water.f_P * water.i_XP}
        return {
            "aerobic_growth": growth | {"S_O": -(1 - Y_H) / Y_H},
            "anoxic_growth": growth | {"S_NO": -(1 - Y_H) / (_NITRATE_TO_GAS * Y_H)},
            "nitrification": {
                "X_BA": 1,
                "S_O": -(_AMMONIA_TO_NITRATE - Y_A) / Y_A,
                "S_NO": 1 / Y_A,
                "S_NH": -water.i_XB - 1 / Y_A,
            },
            "heterotroph_decay": decay | {"X_BH": -1},
            "autotroph_decay": decay | {"X_BA": -1},
            "ammonification": {"S_ND": -1, "S_NH": 1},
            "hydrolysis": {"X_S": -1, "S_S": 1},
            "nitrogen_hydrolysis": {"X_ND": -1, "S_ND": 1},
        }

    @classmethod
    def define_metadata(cls, obj: Any) -> None:
        obj.add_default_units(BASE_UNITS)
        obj.add_properties({"reaction_rate": {"method": None}})


@declare_process_block_class("ASM1Rates", block_class=ReactionBlockBase)
class ASM1RatesData(MassBasisRatesData):
    """The rates at one state, in g/(m³ d)."""

    def build(self) -> None:
        super().build()
        k, held = self.params, self.state_ref.conc_mass_comp
        # As in the benchmark, a negative concentration counts as zero. Monod terms have a pole below it.
        self.available = z = pyo.Expression(list(held), rule=lambda _, j: positive(held[j], _TRACE))

        def monod(j: str, half_saturation: Any) -> Any:
            return z[j] / (half_saturation + z[j])

        aerobic = monod("S_O", k.K_OH)
        anoxic = (1 - aerobic) * monod("S_NO", k.K_NO)
        growth = k.mu_H * monod("S_S", k.K_S) * z["X_BH"]
        hydrolysis = (
            k.k_h * (aerobic + k.eta_h * anoxic) * z["X_BH"] / (k.K_X * z["X_BH"] + z["X_S"] + _TRACE)
        )
        rates = {
            "aerobic_growth": growth * aerobic,
            "anoxic_growth": growth * k.eta_g * anoxic,
            "nitrification": k.mu_A * monod("S_NH", k.K_NH) * monod("S_O", k.K_OA) * z["X_BA"],
            "heterotroph_decay": k.b_H * z["X_BH"],
            "autotroph_decay": k.b_A * z["X_BA"],
            "ammonification": k.k_a * z["S_ND"] * z["X_BH"],
            "hydrolysis": hydrolysis * z["X_S"],
            "nitrogen_hydrolysis": hydrolysis * z["X_ND"],
        }
        self.reaction_rate = pyo.Expression(k.rate_reaction_idx, initialize=rates)


if TYPE_CHECKING:  # The decorator creates these names at import, where type checkers cannot see them.

    class ASM1Reactions(ASM1ReactionsData): ...

    class ASM1Rates(ASM1RatesData): ...
