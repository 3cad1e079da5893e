"""The variables in which people think of a plant's state: a temperature, not an energy holdup."""

from typing import Any

from idaes.core import StateBlockData
from pyomo.core import Block, Var
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import Component

from idaes_estim.compiler.addresses import Address
from idaes_estim.compiler.slicing import Slice

_COMPOSITIONS = ("conc_mol_comp", "conc_mass_comp", "mole_frac_comp", "mass_frac_comp")
_SIZES = ("volume", "phase_fraction")


def physical_variables(sliced: Slice) -> list[list[Address]]:
    """Temperatures, pressures, compositions and sizes of the vessels that have holdups, in that order."""
    reading = sliced.reading
    temperatures, pressures, compositions, sizes = tiers = [], [], [], []  # type: ignore[var-annotated]
    vessels = {
        id(block): block for d in sliced.derivatives if (block := reading.element(d.rate).parent_block())
    }

    def collect(tier: list[Address], components: list[Component]) -> None:
        for component in components:
            if isinstance(component, Var):
                tier += [reading.addresses.split(element)[0] for element in component.values()]

    for vessel in vessels.values():
        for state in _contents(vessel):
            if reading.addresses.split(state)[1] != reading.second:
                continue
            # `component` finds only what exists; an attribute would build a property on demand.
            collect(temperatures, [state.component("temperature")])
            collect(pressures, [state.component("pressure")])
            own = [v for name, v in state.define_state_vars().items() if not name.startswith("flow")]
            collect(compositions, [*own, *map(state.component, _COMPOSITIONS)])
        collect(sizes, [vessel.component(name) for name in _SIZES])
    for derivative in sliced.derivatives:
        unit = reading.element(derivative.state).parent_component().get_units()
        if str(unit) == "K" or derivative.state[-1][0].lower().startswith("temp"):
            temperatures.append(derivative.state)
    unknown = sliced.places.keys() - sliced.known.keys()
    return [[address for address in dict.fromkeys(tier) if address in unknown] for tier in tiers]


def _contents(vessel: BlockData) -> list[Any]:
    """The state blocks of what a vessel holds, which leaves out what flows into it."""
    return [
        block
        for block in vessel.component_data_objects(Block, active=True, descend_into=False)
        if isinstance(block, StateBlockData) and not block.config.defined_state
    ]
