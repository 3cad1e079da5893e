"""Reaction package: three second-order reactions with Arrhenius rate constants."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import ReactionBlockBase, ReactionParameterBlock, declare_process_block_class
from pyomo.environ import units

from .._packages import MassBasisRatesData
from .properties import BASE_UNITS

# Kilograms made per kilogram of extent. Each rate is first order in both of its reactants.
STOICHIOMETRY: dict[int, dict[str, float]] = {
    1: {"A": -1, "B": -1, "C": 2},
    2: {"B": -1, "C": -2, "E": 2, "P": 1},
    3: {"C": -1, "P": -0.5, "G": 1.5},
}


@declare_process_block_class("WilliamsOttoReactions")
class WilliamsOttoReactionsData(ReactionParameterBlock):
    """Rate constant ``factor[r] * exp(-activation_temperature[r] / T)`` for reactions 1, 2 and 3."""

    def build(self) -> None:
        super().build()
        self._reaction_block_class = WilliamsOttoRates
        self.rate_reaction_idx = pyo.Set(initialize=list(STOICHIOMETRY))
        self.rate_reaction_stoichiometry = {
            (r, "Liq", j): made.get(j, 0)
            for r, made in STOICHIOMETRY.items()
            for j in self.config.property_package.component_list
        }
        self.factor = pyo.Var(
            self.rate_reaction_idx, initialize={1: 1.6599e6, 2: 7.2117e8, 3: 2.6745e12}, units=units.s**-1
        )
        self.activation_temperature = pyo.Var(
            self.rate_reaction_idx, initialize={1: 6666.7, 2: 8333.3, 3: 11111.0}, units=units.K
        )
        self.factor.fix()
        self.activation_temperature.fix()

    @classmethod
    def define_metadata(cls, obj: Any) -> None:
        obj.add_default_units(BASE_UNITS)
        obj.add_properties({"k_rxn": {"method": None}, "reaction_rate": {"method": None}})


@declare_process_block_class("WilliamsOttoRates", block_class=ReactionBlockBase)
class WilliamsOttoRatesData(MassBasisRatesData):
    """The rates at one state, in kg/(m³ s)."""

    def build(self) -> None:
        super().build()
        kinetics, state = self.params, self.state_ref

        @self.Expression(kinetics.rate_reaction_idx)
        def k_rxn(b: Any, r: int) -> Any:
            return kinetics.factor[r] * pyo.exp(-kinetics.activation_temperature[r] / state.temperature)

        @self.Expression(kinetics.rate_reaction_idx)
        def reaction_rate(b: Any, r: int) -> Any:
            reactants = [state.mass_frac_comp[j] for j, made in STOICHIOMETRY[r].items() if made < 0]
            return state.dens_mass * b.k_rxn[r] * pyo.prod(reactants)


if TYPE_CHECKING:  # The decorator creates these names at import, where type checkers cannot see them.

    class WilliamsOttoReactions(WilliamsOttoReactionsData): ...

    class WilliamsOttoRates(WilliamsOttoRatesData): ...
