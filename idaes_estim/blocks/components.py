"""From whatever a Pyomo user writes for a variable to its address, and finding the set that is time."""

from typing import Any

from idaes.core import FlowsheetBlockData
from pyomo.core import Block, Expression, Param, Var
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import ComponentData
from pyomo.core.base.componentuid import ComponentUID
from pyomo.core.base.indexed_component_slice import IndexedComponent_slice
from pyomo.dae import ContinuousSet, DerivativeVar

from idaes_estim.compiler.addresses import Address, Addresses, name_of
from idaes_estim.errors import FlowsheetError, TagError, listing, suggestion


def elements_of(component: Any) -> list[ComponentData]:
    """The elements of a Var, mutable Param, Expression, Reference or slice."""
    if isinstance(component, IndexedComponent_slice):
        try:
            found = list(component)
        except (KeyError, AttributeError, IndexError) as error:
            raise TagError(f"the slice cannot be followed: {' '.join(str(error).split())}") from None
    else:
        found = [component]
    elements = []
    for item in found:
        if getattr(item, "ctype", None) not in (Var, DerivativeVar, Param, Expression):
            raise TagError(
                f"give a Var, a mutable Param or a named Expression, not a {type(item).__name__}. "
                "For a formula, add an Expression to the flowsheet; give a Param mutable=True."
            )
        # A name with a wildcard gives a Reference, which does not say that its members are mutable.
        if item.ctype is Param and not (item.parent_component().mutable or item.is_reference()):
            raise TagError(f"{item.name} is a Param that cannot change. Declare it with mutable=True.")
        elements += list(item.values()) if item.is_indexed() else [item]
    if not elements:
        raise TagError("the slice selects nothing. Check its indices.")
    return elements


def find(flowsheet: BlockData, name: str) -> Any:
    """The component of that name, counted from the flowsheet or from the model; None if there is none."""
    try:
        uid = ComponentUID(name.replace(":", "*"))
    except (OSError, ValueError, RuntimeError, AssertionError, IndexError, TypeError):
        return None
    for block in (flowsheet, flowsheet.model()):
        found = uid.find_component_on(block)
        if found is not None:
            return found
    return None


def address_of(component: Any, flowsheet: BlockData, time: ContinuousSet) -> Address:
    """The one quantity that `component` stands for."""
    if isinstance(component, str):
        name, component = component, find(flowsheet, component)
        if component is None:
            known = [item.name for item in flowsheet.component_objects((Var, Param, Expression))]
            raise TagError(f"the flowsheet has no component {name!r}. {suggestion(name, known)}")
    elements, addresses = elements_of(component), Addresses(time)
    if elements[0].model() is not flowsheet.model():
        raise TagError(f"{elements[0].name} belongs to another model.")
    found = list(dict.fromkeys(addresses.split(element)[0] for element in elements))
    if len(found) > 1:
        raise TagError(
            f"it stands for several quantities ({listing(map(name_of, found), 3)}). "
            "Choose one, with a slice over time alone such as x[:, 'A']."
        )
    return found[0]


def time_of(block: BlockData, tagged: list[Any]) -> ContinuousSet:
    """The ContinuousSet that is time: an IDAES flowsheet's own, or else the one that the tags run over."""
    flowsheets = [block] if isinstance(block, FlowsheetBlockData) else []
    flowsheets += [
        b
        for b in block.component_data_objects(Block, descend_into=False)
        if isinstance(b, FlowsheetBlockData)
    ]
    sets = [flowsheet.time for flowsheet in flowsheets] or list(
        block.model().component_objects(ContinuousSet)
    )
    sets = list(
        {id(candidate): candidate for candidate in sets if isinstance(candidate, ContinuousSet)}.values()
    )
    if not sets:
        raise FlowsheetError(
            f"{block.name} is a steady-state model, with no states to estimate. Build it with "
            "FlowsheetBlock(dynamic=True, time_set=..., time_units=...), "
            "or give it a pyomo.dae ContinuousSet."
        )
    if len(sets) > 1:
        components = [find(block, item) if isinstance(item, str) else item for item in tagged]
        groups = [elements_of(component) for component in components if component is not None]
        candidates = sets
        sets = [
            s for s in sets if any(len({Addresses(s).split(e)[1] for e in group}) > 1 for group in groups)
        ]
        if len(sets) != 1:
            raise FlowsheetError(
                f"it is not clear which of {listing(candidates)} is time. Give it as `time=`."
            )
    return sets[0]
