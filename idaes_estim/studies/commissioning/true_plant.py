"""The plant that a campaign runs against: the flowsheet, compiled so that its constants can be changed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import isclose

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.options import Name, label
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.compiler.addresses import Address, name_of
from idaes_estim.compiler.elements import bounds_of, is_free, is_variable, stored_value
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.errors import EstimationError, listing
from idaes_estim.model.chart import Point

# Each costs a short simulation to rank, and a state in the true plant.
MOST_CONSTANTS = 60
_MOST_ATTEMPTS = 9


@dataclass(frozen=True)
class Constant:
    """A fixed value of the flowsheet. `value` and `bounds` are in its tag's unit, if it has a tag."""

    place: int  # In x.
    value: float
    bounds: tuple[float, float]
    factor: float  # From that unit to the flowsheet's.
    is_load: bool  # Whether it looks like a condition of operation, such as a feed, and not like a property.


class TruePlant:
    """The user's plant is not changed. `notes` say which constants a campaign cannot reach."""

    def __init__(self, plant: PlantModelData, named: Iterable[Name]) -> None:
        self.plant, self.original = plant, plant.compilation(up_to_date=True)
        self.notes: list[str] = []
        fixed = self._fixed_values()
        required = [name for name in map(self._address, named) if name is not None]
        if wrong := [name_of(address) for address in required if address not in fixed]:
            raise OptionError(
                f"scenarios: {listing(wrong)} is neither an input nor a fixed value of the flowsheet's "
                "equations that is constant in time. To move a state, use a 'jump'."
            )
        self.compilation = self._with_most(required, fixed)
        self.model = self.compilation.model
        self.constants = self._constants()

    def _address(self, name: Name) -> Address | None:
        """None for what can be changed already."""
        if not isinstance(name, str):
            return name
        declared = self.original.slice.declared
        if name in declared.inputs or name in declared.parameters:
            return None
        if name not in declared.outputs:
            raise OptionError(f"scenarios: {name} is not in the flowsheet. A lasting 'spike' is a bias.")
        return declared.outputs[name]

    def _fixed_values(self) -> list[Address]:
        """Those that vary with time in a real plant first, then other Vars, then Params."""
        reading, sliced = self.original.reading, self.original.slice
        held = {address for d in sliced.derivatives for address in (d.state, d.rate)}
        found = [
            address
            for address in dict.fromkeys(reading.leaves([*sliced.equations, *reading.equations[None]]))
            if not (address in sliced.places or address in sliced.profiles or address in held)
            and not is_free(reading.element(address))
            and len({stored_value(element) for element in reading.elements[address].values()}) == 1
        ]
        return sorted(found, key=lambda a: (not _is_time_indexed(a), not is_variable(reading.element(a))))

    def _with_most(self, required: list[Address], fixed: list[Address]) -> Compilation:
        """A zero or an exponent can decide the model's structure, so a group that does not fit is halved."""
        element = self.original.reading.element
        # A zero in a table, such as a stoichiometry, is mostly a gap.
        others = [
            address
            for address in fixed
            if address not in required
            and (stored_value(element(address)) or not address[-1][1] or _is_time_indexed(address))
        ]
        taken, compilation = list(required), None
        groups = [sorted(others[:MOST_CONSTANTS], key=lambda address: not stored_value(element(address)))]
        for _ in range(_MOST_ATTEMPTS):
            if not groups:
                break
            group = groups.pop(0)
            try:
                compilation = self._compile(taken + group)
                taken += group
            except EstimationError:
                half = len(group) // 2
                groups += [group[:half], group[half:]] if half else []
        if left := [name_of(address) for address in others if address not in taken]:
            self.notes.append(f"These fixed values were not varied: {listing(left, 4)}.")
        try:
            return compilation or self._compile(required)
        except EstimationError as error:
            raise OptionError(
                f"scenarios: {listing(map(name_of, required))} cannot be changed in a running plant: {error}"
            ) from None

    def _compile(self, constants: list[Address]) -> Compilation:
        if not constants:
            return self.original
        declared = self.original.slice.declared
        # Their tags must not be taken for the user's.
        added = {f"constant {name_of(address)}": address for address in constants}
        declared = replace(declared, parameters=declared.parameters | added)
        compilation = Compilation(self.plant.parent_block(), self.plant.time_set(), declared)
        if compilation.model.n_states != self.original.model.n_states:
            raise EstimationError("its value decides how many states the flowsheet has.")
        expected = _after_one_sample(self.original)
        found = _after_one_sample(compilation)
        if not all(isclose(found[tag], value, rel_tol=1e-4, abs_tol=1e-7) for tag, value in expected.items()):
            raise EstimationError("the flowsheet behaves differently once that is a parameter.")
        return compilation

    def _constants(self) -> dict[str, Constant]:
        model, sliced, found = self.model, self.compilation.slice, {}
        states = model.start.chart.states.tolist()
        tags = {address: tag for tag, address in self.original.slice.declared.outputs.items()}
        for address in sliced.declared.parameters.values():
            name, element = tags.get(address, address), sliced.at(address)
            value, (lower, upper), factor = sliced.constant(address), bounds_of(element), 1.0
            if isinstance(name, str):
                to_tag = sliced.conversions[name].to_tag
                factor = 1 / (to_tag(1.0) - to_tag(0.0))
                value, lower, upper = to_tag(value), to_tag(lower), to_tag(upper)
            is_load = _is_time_indexed(address) or value == 0
            place = states.index(sliced.places[address])
            found[label(name)] = Constant(place, value, (lower, upper), factor, is_load)
        return found

    def shifted(self, point: Point, changes: Mapping[str, float]) -> Point:
        """The point with these amounts added to constants."""
        x: Vector = point.x.copy()
        for name, change in changes.items():
            constant = self.constants[name]
            x[constant.place] += change * constant.factor / point.chart.scale[constant.place]
        return point.moved_to(x) if np.any(x != point.x) else point


def _after_one_sample(compilation: Compilation) -> dict[str, float]:
    model = compilation.model
    values = model.tags.readout.values(model.step(model.start, model.start.u, model.sample_time))[1]
    return dict(zip(model.tags.outputs, values.tolist(), strict=True))


def _is_time_indexed(address: Address) -> bool:
    return any(index is ... for _, indices in address for index in indices)
