"""What the property and reaction packages of the ready-made flowsheets have in common."""

from typing import Any

from idaes.core import (
    EnergyBalanceType,
    MaterialBalanceType,
    MaterialFlowBasis,
    ReactionBlockDataBase,
    StateBlockData,
)


class MassBasisStateData(StateBlockData):
    """A stream that takes a mass balance for each component, and no energy balance."""

    STATE_VARIABLES: tuple[str, ...]

    def define_state_vars(self) -> dict[str, Any]:
        return {name: self.component(name) for name in self.STATE_VARIABLES}

    def get_material_flow_basis(self) -> MaterialFlowBasis:
        return MaterialFlowBasis.mass

    def default_material_balance_type(self) -> MaterialBalanceType:
        return MaterialBalanceType.componentTotal

    def default_energy_balance_type(self) -> EnergyBalanceType:
        return EnergyBalanceType.none


class MassBasisRatesData(ReactionBlockDataBase):
    """The rates of a liquid's reactions, as mass per volume and time."""

    def get_reaction_rate_basis(self) -> MaterialFlowBasis:
        return MaterialFlowBasis.mass

    def generation(self, j: str) -> Any:
        """What all of the reactions make of component `j`."""
        terms = (
            (self.params.rate_reaction_stoichiometry[r, "Liq", j], rate)
            for r, rate in self.reaction_rate.items()
        )
        # A coefficient may be an expression, which has no truth value.
        return sum(made * rate for made, rate in terms if not (isinstance(made, int) and made == 0))
