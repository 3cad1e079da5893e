"""A flowsheet's inputs and sensors, for its estimators and controllers. `studies/report` adds `report`."""

from typing import Any

from idaes.core import FlowsheetBlockData
from pyomo.common.config import ConfigDict, ConfigValue
from pyomo.core import value
from pyomo.dae import ContinuousSet

from idaes_estim.blocks.base import CheckedBlockData, OptionError, unchanged
from idaes_estim.blocks.changes import FlowsheetWatch
from idaes_estim.blocks.components import address_of, elements_of, find, time_of
from idaes_estim.blocks.domains import mapping, number, one_of, positive, tag_list
from idaes_estim.compiler.addresses import Address, locate
from idaes_estim.compiler.declaration import BIAS, UNBIASED, Declaration
from idaes_estim.compiler.elements import bounds_of
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.compiler.units import conversion, seconds_in
from idaes_estim.errors import FlowsheetError, TagError, listing, suggestion
from idaes_estim.logs.schema import Schema
from idaes_estim.logs.units import RATIO
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dead_time import MOST_SAMPLES

ROLES = ("inputs", "measured", "inferred", "parameters")
_dead_time = number("a time from zero up, in the flowsheet's time unit", 0.0)


def _by_tag(description: str) -> ConfigValue:
    return ConfigValue(default={}, domain=mapping, description=description)


def _delays(config: ConfigDict) -> dict[str, float]:
    found, logged = {}, [*config.inputs, *config.measured]
    for tag, given in (config.delays or {}).items():
        if tag not in logged:
            raise OptionError(f"delays: {tag!r} is neither an input nor measured. {suggestion(tag, logged)}")
        try:
            found[tag] = _dead_time(given)
        except ValueError as error:
            raise OptionError(f"delays: {tag}: {error}") from None
        if found[tag] > MOST_SAMPLES * config.sample_time:
            raise OptionError(
                f"delays: {tag}: {found[tag]:g} is over {MOST_SAMPLES:,} samples, which is the limit. "
                "Give it in the flowsheet's time unit, as `sample_time` is."
            )
    return found


class PlantModelData(CheckedBlockData):
    """A flowsheet's inputs and sensors, named once for all its estimators and controllers.

    Each name is a tag: a column in logs and results, and a key in other blocks' options. Attach the block
    before or after discretisation. It changes nothing in the flowsheet.

    The flowsheet is compiled on first use. A changed fixed value, mutable Param, bound or equation takes
    effect at the next `step`, `run` or `simulate`, which compiles it again.

    `delays` (none by default) gives inputs and sensors a dead time of any length, in the flowsheet's time
    unit, as in `delays={"steam": 12, "X_P": 300}`.

    An input in `ramped` (none by default) moves in a straight line between samples. With
    `integration="flowsheet"` in the place of "adaptive", steps are the flowsheet's own finite elements.

    Example::

        m.fs.plant = ie.PlantModel(
            inputs={"duty": m.fs.tank.heat_duty},
            measured={"T": m.fs.tank.outlet.temperature},
            units={"T": "degC"},
            sample_time=5,
        )
    """

    CONFIG = CheckedBlockData.CONFIG()
    CONFIG.declare("inputs", _by_tag("Known or manipulated variables, held between samples."))
    CONFIG.declare("measured", _by_tag("What the sensors read."))
    CONFIG.declare("inferred", _by_tag("Not measured, but reported."))
    CONFIG.declare("parameters", _by_tag("Fixed Vars or mutable Params to estimate."))
    CONFIG.declare("biases", ConfigValue([], tag_list, "Measured tags that have a bias to estimate."))
    CONFIG.declare("delays", _by_tag("The dead time of inputs and sensors, in the flowsheet's time unit."))
    CONFIG.declare("ramped", ConfigValue([], tag_list, "Inputs that move in a line between samples."))
    CONFIG.declare(
        "integration",
        ConfigValue(
            "adaptive",
            one_of("adaptive", "flowsheet"),
            "'adaptive' controls the error, and 'flowsheet' takes its own elements.",
        ),
    )
    CONFIG.declare("units", _by_tag("A tag's unit, where the data's is not the flowsheet's."))
    CONFIG.declare("aliases", _by_tag("Other names that a tag's column may have in a log."))
    CONFIG.declare(
        "sample_time",
        ConfigValue(
            domain=positive, description="The time between samples, in the flowsheet's unit. Required."
        ),
    )
    CONFIG.declare("time", ConfigValue(description="The ContinuousSet that is time, if that is not clear."))
    CONFIG.declare(
        "time_unit", ConfigValue(description="That of a plain pyomo.dae model, for logs with dates.")
    )

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        if config.sample_time is None:
            raise OptionError(
                "give `sample_time`, the usual time between samples in the flowsheet's time unit."
            )
        roles: dict[str, str] = {}
        for role in ROLES:
            for tag, component in config[role].items():
                if not isinstance(tag, str) or not tag.strip() or tag in ("time", "status"):
                    raise OptionError(
                        f"{role}: {tag!r} cannot be a tag. Use text other than 'time' and 'status'."
                    )
                if roles.setdefault(tag, role) != role:
                    raise OptionError(f"{tag} is in both `{roles[tag]}` and `{role}`. Give each its own tag.")
                try:
                    if not isinstance(component, str):
                        elements_of(component)
                except TagError as error:
                    raise OptionError(f"{role}: {tag}: {error}") from None
        for tag in config.biases:
            if tag not in config.measured:
                raise OptionError(f"biases: {tag!r} is not measured. {suggestion(tag, config.measured)}")
            if taken := [name for name in (tag + BIAS, tag + UNBIASED) if name in roles]:
                raise OptionError(f"biases: {tag} needs the tag {taken[0]}, which is taken. Rename that one.")
        for tag in config.ramped:
            if tag not in config.inputs:
                raise OptionError(f"ramped: {tag!r} is not an input. {suggestion(tag, config.inputs)}")
        _delays(config)
        clashes = [tag for tag in roles if tag.endswith("_std") and tag.removesuffix("_std") in roles]
        if clashes:
            raise OptionError(f"{listing(clashes)} would be taken for an error bar in results. Rename it.")
        if not (config.measured or config.inferred):
            raise OptionError("list at least one variable in `measured` or `inferred`.")
        for option in ("units", "aliases"):
            for tag in config[option]:
                if tag not in roles:
                    raise OptionError(f"{option}: {tag!r} is not a tag. {suggestion(tag, roles)}")
        if config.time_unit is not None:
            seconds_in(config.time_unit)

    @property
    def tags(self) -> list[str]:
        added = [tag + suffix for tag in self.config.biases for suffix in (UNBIASED, BIAS)]
        return [tag for role in ROLES for tag in self.config[role]] + added

    @property
    def n_states(self) -> int:
        """The number of independent states, not counting estimated parameters."""
        return self.compiled.n_states

    @property
    def compiled(self) -> CompiledModel:
        """The model on arrays."""
        return self.compilation().model

    def refresh(self) -> None:
        """Compile again now. Estimators and controllers that are running carry their state over."""
        items, compilation = self._cache.items, self._compile()
        if "compilation" in items:
            items["compilation"].in_use = False
        items.update(compilation=compilation, watch=FlowsheetWatch(compilation), options=self.snapshot())

    def compilation(self, up_to_date: bool = False) -> Compilation:
        """Of the flowsheet as it is now. Only with `up_to_date` does that include where a run starts."""
        items = self._cache.items
        known = items.get("compilation")
        if (
            known is None
            or not (
                known.in_use or (unchanged(self.snapshot(), items["options"]) and items["watch"].is_current())
            )
            or (up_to_date and not (unchanged(self.snapshot(), items["options"]) and known.is_current()))
        ):
            self.refresh()
        return items["compilation"]

    def revision(self) -> int:
        """Rises with each edit to the flowsheet that `compilation` has seen and not had to compile."""
        return self._cache.items["watch"].revision

    def time_set(self) -> ContinuousSet:
        if self.parent_block() is None:
            raise OptionError(
                "attach the PlantModel to its flowsheet first, as in m.fs.plant = ie.PlantModel(...)."
            )
        if self.config.time is not None:
            return self.config.time
        return time_of(self.parent_block(), [item for role in ROLES for item in self.config[role].values()])

    def seconds_per_time_unit(self) -> float | None:
        """None if the model does not say what its time is counted in."""
        return seconds_in(unit) if (unit := self.time_unit()) else None

    def time_unit(self) -> str:
        """Empty if the model does not say."""
        owner, unit = self.time_set().parent_block(), self.config.time_unit
        if unit is None and isinstance(owner, FlowsheetBlockData):
            unit = owner.time_units
        return "" if unit is None else str(unit)

    def identify(self, name: object) -> str | Address:
        """The tag that `name` is or has, or else the address of the component that it names."""
        if isinstance(name, str):
            if name in self.tags:
                return next((tag for tag in self.config.biases if name == tag + UNBIASED), name)
            if self.parent_block() is None or find(self.parent_block(), name) is None:
                raise TagError(
                    f"{name!r} is neither a tag nor a component's name. {suggestion(name, self.tags)}"
                )
        address = address_of(name, self.parent_block(), self.time_set())
        declared = self._declaration()
        return next(
            (tag for tag, other in (declared.inputs | declared.outputs).items() if other == address), address
        )

    def own_bounds(self, name: str | Address) -> tuple[float, float]:
        """The flowsheet's bounds on a tag, in the tag's unit, or on another component."""
        if name in [tag + BIAS for tag in self.config.biases]:
            return -float("inf"), float("inf")
        address = self.address(name) if isinstance(name, str) else name
        element = locate(self.model(), address, self.time_set().at(2))
        lower, upper = bounds_of(element)
        if isinstance(name, str) and name in self.config.units:
            converted = conversion(name, element, self.config.units[name])
            return converted.to_tag(lower), converted.to_tag(upper)
        return lower, upper

    def units(self) -> dict[str, str]:
        """The unit of each tag, and of time."""
        return self.compiled.tags.units | {"time": self.time_unit()}

    def schema(self) -> Schema:
        """What the plant expects of a log."""
        config, conversions = self.config, self.compilation().slice.conversions
        units = self.units() | {tag: RATIO for tag, found in conversions.items() if found.is_ratio}
        aliases = {
            tag: [names] if isinstance(names, str) else list(names) for tag, names in config.aliases.items()
        }
        seconds = self.seconds_per_time_unit()
        tags, start = self.compiled.tags, self.compiled.start
        values = [*start.u.tolist(), *tags.readout.values(start)[1].tolist()]
        sizes = dict(zip([*tags.inputs, *tags.measured], values, strict=False))
        sizes |= {tag: self._size(tag) for tag in sizes if not units.get(tag)}
        if seconds is None:
            sizes["time"] = config.sample_time
        return Schema(
            config.sample_time, seconds, units, aliases, self.tags, list(config.measured), self.name, sizes
        )

    def _size(self, tag: str) -> float:
        """A tag's value at the start or, if that is zero, half its upper bound."""
        element = locate(self.model(), self.address(tag), self.time_set().first())
        return float(value(element, exception=False) or (getattr(element, "ub", None) or 0) / 2)

    def address(self, tag: str) -> Address:
        role = next(role for role in ROLES if tag in self.config[role])
        try:
            return address_of(self.config[role][tag], self.parent_block(), self.time_set())
        except TagError as error:
            raise TagError(f"{self.name}: {role}: {tag}: {error}") from None

    def _declaration(self) -> Declaration:
        roles: dict[str, Any] = {
            role: {tag: self.address(tag) for tag in self.config[role]} for role in ROLES
        }
        rest = {
            name: self.config[name] for name in ("sample_time", "units", "biases", "ramped", "integration")
        }
        return Declaration(**roles | rest, delays=_delays(self.config))

    def _compile(self) -> Compilation:
        try:
            time = self.time_set()
            # Tags come first, because reading one may build a property on demand.
            declared = self._declaration()
            return Compilation(self.parent_block(), time, declared)
        except FlowsheetError as error:
            raise FlowsheetError(f"{self.name}: {error}") from None


def plant_option(value: object) -> PlantModelData:
    """The domain of other blocks' `plant` option."""
    if not isinstance(value, PlantModelData):
        raise ValueError(f"give an ie.PlantModel, such as m.fs.plant, not a {type(value).__name__}.")
    return value
