"""Unit models that serve more than one ready-made flowsheet."""

from typing import TYPE_CHECKING, Any

from idaes.core import UnitModelBlockData, declare_process_block_class
from idaes.core.util.config import is_physical_parameter_block, is_reaction_parameter_block
from pyomo.common.config import ConfigValue, ListOf


class StreamUnitData(UnitModelBlockData):
    """A unit that writes its own balances over the streams of a property package."""

    CONFIG = UnitModelBlockData.CONFIG()
    CONFIG.declare("property_package", ConfigValue(domain=is_physical_parameter_block))

    def add_stream(self, port: str) -> Any:
        """Add the port and its state block, `<port>_state`."""
        # Arcs and the unit's equations set every state variable, so the state needs no sum of its own.
        state = self.config.property_package.build_state_block(self.flowsheet().time, defined_state=True)
        self.add_component(f"{port}_state", state)
        self.add_port(port, state)
        return state


class StirredTankData(StreamUnitData):
    """A unit whose inlets mix and react at the state of its one outlet."""

    CONFIG = StreamUnitData.CONFIG()
    CONFIG.declare("reaction_package", ConfigValue(domain=is_reaction_parameter_block))
    CONFIG.declare(
        "inlet_list",
        ConfigValue(default=["inlet"], domain=ListOf(str), description="The names of the inlet ports."),
    )

    def build(self) -> None:
        super().build()
        for name in (*self.config.inlet_list, "outlet"):
            self.add_stream(name)
        self.reactions = self.config.reaction_package.build_reaction_block(
            self.flowsheet().time, state_block=self.outlet_state, has_equilibrium=False
        )

    def inlets(self, t: float) -> list[Any]:
        return [self.component(f"{name}_state")[t] for name in self.config.inlet_list]

    def net_gain(self, t: float, j: str, volume: Any) -> Any:
        """The inflow of component `j` less its outflow, plus what the reactions make in `volume`."""
        inflow = sum(inlet.get_material_flow_terms("Liq", j) for inlet in self.inlets(t))
        outflow = self.outlet_state[t].get_material_flow_terms("Liq", j)
        return inflow - outflow + volume * self.reactions[t].generation(j)


@declare_process_block_class("FlowSplitter")
class FlowSplitterData(StreamUnitData):
    """Divides a stream whose one extensive variable is its total flow. Set all of the flows but one.

    IDAES's Separator splits each component's flow, which leaves the composition of a shut outlet open.
    """

    CONFIG = StreamUnitData.CONFIG()
    CONFIG.declare("outlet_list", ConfigValue(domain=ListOf(str), description="The outlet ports' names."))

    def build(self) -> None:
        super().build()
        time, inlet = self.flowsheet().time, self.add_stream("inlet")
        outlets = {name: self.add_stream(name) for name in self.config.outlet_list}
        variables = inlet[time.first()].define_state_vars()
        (flow,) = (name for name in variables if name.startswith("flow"))

        @self.Constraint(time)
        def flow_balance(b: Any, t: float) -> Any:
            return inlet[t].component(flow) == sum(outlet[t].component(flow) for outlet in outlets.values())

        copied = [v.local_name for name in variables if name != flow for v in variables[name].values()]

        @self.Constraint(time, list(outlets), copied)
        def same_composition(b: Any, t: float, outlet: str, name: str) -> Any:
            return outlets[outlet][t].find_component(name) == inlet[t].find_component(name)


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class FlowSplitter(FlowSplitterData): ...
