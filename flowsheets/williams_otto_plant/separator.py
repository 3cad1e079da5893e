"""Unit model: a decanter or column with no holdup, that takes off one species pure."""

from typing import TYPE_CHECKING, Any

import pyomo.environ as pyo
from idaes.core import declare_process_block_class
from pyomo.common.config import ConfigValue

from .._units import StreamUnitData


@declare_process_block_class("SharpSeparator")
class SharpSeparatorData(StreamUnitData):
    """All of `species` leaves by `taken`, but for what is `retained`. The rest leaves by `rest`."""

    CONFIG = StreamUnitData.CONFIG()
    CONFIG.declare("species", ConfigValue(domain=str, description="What is taken off."))
    CONFIG.declare(
        "retained",
        ConfigValue({}, dict, "The mass of it that stays behind with a unit mass of another species."),
    )

    def build(self) -> None:
        super().build()
        time, species = self.flowsheet().time, self.config.property_package.component_list
        inlet, taken, rest = (self.add_stream(port) for port in ("inlet", "taken", "rest"))
        outlets = {"taken": taken, "rest": rest}
        self.retained = pyo.Param(list(self.config.retained), initialize=self.config.retained, mutable=True)

        def flow(stream: Any, j: str) -> Any:
            return stream.get_material_flow_terms("Liq", j)

        @self.Constraint(time)
        def recovery(b: Any, t: float) -> Any:
            kept = sum(ratio * flow(inlet[t], j) for j, ratio in b.retained.items())
            return taken[t].flow_mass == flow(inlet[t], b.config.species) - kept

        @self.Constraint(time, species)
        def purity(b: Any, t: float, j: str) -> Any:
            return taken[t].mass_frac_comp[j] == float(j == b.config.species)

        @self.Constraint(time)
        def flow_balance(b: Any, t: float) -> Any:
            return inlet[t].flow_mass == taken[t].flow_mass + rest[t].flow_mass

        @self.Constraint(time, species)
        def material_balance(b: Any, t: float, j: str) -> Any:
            return flow(inlet[t], j) == flow(taken[t], j) + flow(rest[t], j)

        @self.Constraint(time, list(outlets))
        def isothermal(b: Any, t: float, outlet: str) -> Any:
            return outlets[outlet][t].temperature == inlet[t].temperature


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class SharpSeparator(SharpSeparatorData): ...
