"""Names for Pyomo components that leave time out, and hold no reference to the model."""

from typing import Any

from pyomo.core.base.block import BlockData
from pyomo.core.base.component import Component, ComponentData
from pyomo.core.base.component_namer import name_repr
from pyomo.dae import ContinuousSet

from idaes_estim.errors import FlowsheetError

# A component's name and index at each level down from the model, with `...` in the place of time.
Address = tuple[tuple[str, tuple[Any, ...]], ...]


def name_of(address: Address) -> str:
    """Such as ``fs.tank.holdup[*,Liq]``, which `find_component` understands."""
    return ".".join(
        name_repr(name) + (f"[{','.join('*' if i is ... else name_repr(i) for i in index)}]" if index else "")
        for name, index in address
    )


def at_time(address: Address, t: float) -> Address:
    """The address of the one element at time `t`, which then counts as having no time."""
    return tuple((name, tuple(t if i is ... else i for i in index)) for name, index in address)


def locate(model: BlockData, address: Address, t: float) -> ComponentData:
    """The element at time `t`. Raises KeyError if there is none."""
    found = model
    for name, index in address:
        found = found.component(name)
        if found is None:
            raise KeyError(name)
        if index:
            found = found[tuple(t if i is ... else i for i in index)]
    return found


class Addresses:
    """Splits elements of one model into an address and a time."""

    def __init__(self, time: ContinuousSet) -> None:
        self._time = time
        self._blocks: dict[int, tuple[Address, float | None]] = {}
        self._positions: dict[int, int | None] = {}

    def split(self, element: ComponentData) -> tuple[Address, float | None]:
        """The time is None for an element that has none."""
        block = element.parent_block()
        if block is None:
            if element.ctype.__name__ != "Block" and element is not self._time.model():
                raise FlowsheetError(f"{element.name} is not part of the model. Attach it to the flowsheet.")
            return (), None
        if id(block) not in self._blocks:
            self._blocks[id(block)] = self.split(block)
        path, t = self._blocks[id(block)]
        component = element.parent_component()
        if not component.is_indexed():
            return (*path, (component.local_name, ())), t
        index = element.index()
        index = index if isinstance(index, tuple) else (index,)
        if id(component) not in self._positions:
            self._positions[id(component)] = self._time_position(component)
        position = self._positions[id(component)]
        if position is not None and (t is None or t == index[position]):
            position %= len(index)
            t, index = index[position], (*index[:position], ..., *index[position + 1 :])
        return (*path, (component.local_name, index)), t

    def _time_position(self, component: Component) -> int | None:
        sets = list(component.index_set().subsets())
        for i, candidate in enumerate(sets):
            if candidate is self._time:
                before = [other.dimen for other in sets[:i]]
                if all(isinstance(size, int) for size in before):
                    return sum(before)
                return -1 - sum(other.dimen for other in sets[i + 1 :])
        return None
