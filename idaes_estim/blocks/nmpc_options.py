"""From NMPC's options, keyed by tag or component, to a `ControlSetting`."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from math import inf
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pyomo.core import Constraint

from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.domains import number, positive
from idaes_estim.blocks.horizon_options import MOST_SIZE, horizon_choices
from idaes_estim.blocks.nmpc_schedules import (
    by_name,
    check_whole_numbers,
    is_dated,
    manipulated_inputs,
    name_list,
    read_schedules,
    require,
    widest_bounds,
)
from idaes_estim.blocks.options import Name, identify, label, parse_bounds
from idaes_estim.compiler.addresses import name_of
from idaes_estim.compiler.elements import is_variable
from idaes_estim.compiler.inequalities import read_limits
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.control.aims import end_time, spans_to_end
from idaes_estim.control.request import Goals
from idaes_estim.control.scenarios import Uncertainty
from idaes_estim.control.setting import ControlSetting, Schedule, Schedules
from idaes_estim.errors import listing
from idaes_estim.horizon.tree import Tree
from idaes_estim.logs.clock import Clock
from idaes_estim.model.readout import Readout
from idaes_estim.model.timed_bounds import FlowsheetLimits

MOST_SCENARIOS = 250
# Up to this many other inputs are variables of the problem too, so that `step` can take them into service.
MOST_SPARE_INPUTS = 4

_finite = number("a finite number")


class ControlOptions:
    """NMPC's options, checked as far as they can be before the flowsheet is compiled.

    `bounds` holds the widest of those that change with time.
    """

    def __init__(self, config: Any) -> None:
        self._config, plant = config, config.plant
        self.inputs = list(plant.config.inputs)
        self.manipulated = manipulated_inputs(
            plant, self.inputs if config.manipulated is None else config.manipulated
        )
        others = [tag for tag in self.inputs if tag not in self.manipulated]
        self.movable = self.inputs if len(others) <= MOST_SPARE_INPUTS else self.manipulated
        self.disturbances, self.setpoints = self._by_name("disturbances"), self._by_name("setpoints")
        require(
            "disturbances", self.disturbances, others, "is not an input that is left out of `manipulated`"
        )
        require("weights", self._by_name("weights"), list(self.setpoints), "has no set point")
        self.rate_limits, self.fallback = (
            self._by_name("rate_limits", positive),
            self._by_name("fallback", _finite),
        )
        self.bounds = widest_bounds(plant, config.bounds)
        for option in ("move_weights", "rate_limits", "fallback"):
            require(option, self._by_name(option), self.movable, "is not a manipulated input")
        for name, value in self.fallback.items():
            low, high = self.bounds.get(name, (-inf, inf))
            if not low <= value <= high:
                raise OptionError(
                    f"fallback: {label(name)}: {value:g} is outside its bounds ({low:g}, {high:g})."
                )
        on_inputs = [name for name in self.setpoints if name in self.inputs]
        require("setpoints", on_inputs, self.manipulated, "is an input that is not manipulated")
        self.gains, self.final_gains = self._gains(""), self._gains("_final")
        self.terminal_bounds = parse_bounds(plant, "terminal_bounds", config.terminal_bounds)
        if not (self.gains or self.final_gains or self.setpoints):
            raise OptionError(
                "there is nothing to aim at. Give `setpoints`, `minimize`, `maximize`, or one of the last "
                "two with `_final`."
            )
        self.is_batch = config.end_time is not None or bool(self.final_gains)
        if self.is_batch and config.settle:
            raise OptionError("settle: a batch with an end has no steady state to aim at. Leave it out.")
        if (config.control_horizon or 0) > config.horizon:
            raise OptionError(
                f"control_horizon: {config.control_horizon} is longer than the horizon, {config.horizon}."
            )
        self.uncertainty, self.priorities = self._uncertainty(), self._priorities()
        # Until an estimate says what the time is, no date is in the past.
        self.schedules(self.own_clock(), float(plant.time_set().first()), in_future=not self._dates())

    def _by_name(self, option: str, domain: Any = None) -> dict[Name, Any]:
        return by_name(self._config.plant, option, self._config[option], domain)

    def _gains(self, suffix: str) -> dict[Name, float]:
        config, (least, most) = self._config, (f"minimize{suffix}", f"maximize{suffix}")
        given = [
            (option, sign) for option, sign in ((least, 1.0), (most, -1.0)) if config[option] is not None
        ]
        gains = {identify(config.plant, option, config[option]): sign for option, sign in given}
        if len(gains) < len(given):
            raise OptionError(f"{label(next(iter(gains)))} is given to both `{least}` and `{most}`.")
        return gains

    def _uncertainty(self) -> Uncertainty:
        config, plant, given = self._config, self._config.plant, self._config.uncertain
        if given is None:
            return Uncertainty()
        if isinstance(given, Mapping):
            listed = by_name(plant, "uncertain", given, _some_numbers)
            names, values = list(listed), list(listed.values())
        else:
            names, values = (
                list(dict.fromkeys(identify(plant, "uncertain", k) for k in name_list(given))),
                None,
            )
        parameters = list(plant.config.parameters)
        require("uncertain", names, parameters, "is not in the plant's `parameters`. List it there")
        for name, some in zip(names, values or (), strict=False):
            low, high = plant.own_bounds(name)
            if outside := [value for value in some if not low <= value <= high]:
                raise OptionError(
                    f"uncertain: {label(name)}: {outside[0]:g} is outside the flowsheet's bounds "
                    f"({low:g}, {high:g})."
                )
        if config.robust_horizon > config.horizon:
            raise OptionError(
                f"robust_horizon: {config.robust_horizon} is longer than the horizon, {config.horizon}."
            )
        found = Uncertainty(
            [label(name) for name in names], values, config.robust_horizon, config.scenario_stds
        )
        if found.n_branches**config.robust_horizon > MOST_SCENARIOS:
            raise OptionError(
                f"uncertain: {found.n_branches:,} branches to the power of `robust_horizon`, "
                f"{config.robust_horizon}, "
                f"are past the limit of {MOST_SCENARIOS} scenarios. Give fewer parameters or values, or a "
                "shorter `robust_horizon`."
            )
        return found

    def _priorities(self) -> dict[str, float]:
        """By the names that the bounds have, which for the flowsheet's own are those of its components."""
        plant, found = self._config.plant, dict[str, float]()
        for key, value in self._config.priorities.items():
            component = plant.parent_block().find_component(key) if isinstance(key, str) else key
            if getattr(component, "ctype", None) is Constraint and not (
                isinstance(key, str) and key in plant.tags
            ):
                names = [component.parent_component().name]
            else:
                name = identify(plant, "priorities", key)
                if name in self.manipulated:
                    raise OptionError(
                        f"priorities: {label(name)} is a manipulated input, whose bounds are hard."
                    )
                names = [label(name)]
                with suppress(StopIteration):  # A sensor's bias is a tag with no component.
                    names += [name_of(plant.address(name))] if isinstance(name, str) else []
            try:
                found |= dict.fromkeys(names, _finite(value))
            except ValueError as error:
                raise OptionError(f"priorities: {names[0]}: {error}") from None
        return found

    def _dates(self) -> list[Any]:
        config = self._config
        sides = [side for pair in config.bounds.values() for side in pair]
        given = (*self.setpoints.values(), *self.disturbances.values(), *sides)
        dates = [value.index.min() for value in given if is_dated(value)]
        if config.end_time is not None and not isinstance(config.end_time, Real):
            with suppress(TypeError, ValueError):
                end = config.end_time
                dates.append(pd.Timedelta(end) if isinstance(end, timedelta) else pd.Timestamp(end))
        return dates

    def own_clock(self) -> Clock:
        """One that fits the schedules, for as long as no estimate has brought its own."""
        dates = self._dates()
        return self._config.plant.schema().clock(dates[0]) if dates else Clock()

    def schedules(self, clock: Clock, start: float, in_future: bool = False) -> Schedules:
        """A list starts at the time `start`."""
        config = self._config
        options = ("setpoints", "disturbances", "bounds", "weights", "move_weights", "end_time")
        given = {option: config[option] for option in options if config[option] is not None}
        found = read_schedules(
            config.plant, given | {"manipulated": self.manipulated}, clock, start, 0.0, in_future
        )
        found["weights"] = dict.fromkeys(found["setpoints"], Schedule.constant(1.0)) | found["weights"]
        return found

    def integers(self, compilation: Compilation) -> list[str]:
        """The movable inputs that can only be whole numbers."""
        sliced, found = compilation.slice, []
        for tag in self.movable:
            element = sliced.at(sliced.declared.inputs[tag])
            if not is_variable(element) or element.is_continuous():
                continue
            if not element.is_integer() or tag in self._config.plant.config.ramped:
                if tag not in self.manipulated:
                    continue
                raise OptionError(
                    f"the input {tag} is neither continuous nor a whole number that is held for a sample. "
                    "Give it a domain such as Binary and no ramp, or leave it out of `manipulated`."
                )
            if self.rate_limits.get(tag, 1) < 1 or self.fallback.get(tag, 0) % 1:
                raise OptionError(
                    f"{tag} is an integer, so give it a whole `fallback` and a rate limit from 1 up."
                )
            found.append(tag)
        return found

    def setting(self, compilation: Compilation, clock: Clock) -> ControlSetting:
        config, model, first = self._config, compilation.model, float(compilation.reading.first)
        schedules, limits = self.schedules(clock, first), read_limits(compilation)
        choices, uncertainty = horizon_choices(config, model), self.uncertainty
        tree = Tree(config.horizon, uncertainty.n_branches, uncertainty.robust_horizon)
        if tree.n_intervals * len(model.start.x) > MOST_SIZE:
            raise OptionError(
                f"uncertain: {len(tree.paths)} scenarios of {config.horizon} samples and "
                f"{len(model.start.x)} states "
                f"are past the limit of {MOST_SIZE:,} for their product. "
                "Give fewer scenarios, or a shorter horizon."
            )
        end = end_time(schedules)
        spans = [1.0] if end is None else spans_to_end((end - first) / model.sample_time, config.horizon)
        # Listed scenarios stand for the model's error already, and a learnt offset would shift them all.
        offset_free = not uncertainty.values if config.offset_free is None else config.offset_free
        return ControlSetting(
            self._goals(compilation, schedules, limits),
            limits,
            config.horizon,
            config.control_horizon or config.horizon,
            schedules,
            config.back_off,
            config.offset_memory if offset_free else 0.0,
            False if self.is_batch else config.settle,
            *choices,
            {label(name): value for name, value in self.fallback.items()},
            self.priorities,
            uncertainty,
            max(1.0, *spans),
        )

    def _goals(self, compilation: Compilation, schedules: Schedules, limits: FlowsheetLimits) -> Goals:
        model, integers = compilation.model, self.integers(compilation)
        check_whole_numbers(schedules, integers)
        wanted = [name for name in (*self.setpoints, *self.bounds) if name not in self.inputs]
        wanted += [*self.gains, *self.final_gains, *self.terminal_bounds]
        names: list[Name] = list(dict.fromkeys([*model.tags.outputs, *wanted]))
        # Set points are found by these labels. The readout's own differ for a sensor with a bias.
        quantities = Readout([label(name) for name in names], compilation.readout(names).quantities)
        inert = ~np.logical_or(*model.responds(quantities))
        if stuck := [
            label(name) for name, still in zip(names, inert, strict=True) if still and name in wanted
        ]:
            raise OptionError(
                f"{listing(stuck)} depends on neither the states nor the inputs, so it cannot be controlled."
            )

        def along(order: list[Any], values: Mapping[Any, Any], default: Any) -> np.ndarray:
            return np.array([values.get(name, default) for name in order], dtype=float)

        # Naming a quantity with no bound on either side gives it rows for both, to be set later.
        sides = {
            name: np.isfinite(pair) | np.isinf(pair).all()
            for name, pair in self.bounds.items()
            if name not in self.inputs
        }
        widest = limits.input_bounds.lower.min(axis=0), limits.input_bounds.upper.max(axis=0)
        integer, rates = np.isin(self.inputs, integers), along(self.inputs, self.rate_limits, inf)
        return Goals(
            quantities,
            self.inputs,
            manipulated=np.flatnonzero(np.isin(self.inputs, self.movable)),
            tracked=np.flatnonzero([name in self.setpoints and name not in self.inputs for name in names]),
            tracked_inputs=np.array([tag in self.setpoints for tag in self.inputs]),
            gains=along(names, self.gains, 0.0),
            final_gains=along(names, self.final_gains, 0.0),
            sides=along(names, sides, (False, False)).T > 0,
            terminal_bounds=along(names, self.terminal_bounds, (-inf, inf)).T,
            rate_limits=np.where(integer, np.floor(rates), rates),
            integer=integer,
            input_range=along(self.inputs, self.bounds, (-inf, inf)).T.clip(*widest),
        )


def _some_numbers(values: Any) -> list[float]:
    if not isinstance(values, list | tuple | np.ndarray | pd.Series | range) or not len(values):
        raise ValueError(f"give a list of its values, the usual one first, not {values!r}.")
    return [_finite(value) for value in values]
