"""From NMPC's options, keyed by tag or component, to a `ControlSetting`."""

from collections.abc import Mapping
from math import inf
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.blocks.base import OptionError, number, positive
from idaes_estim.blocks.horizon_options import horizon_choices
from idaes_estim.blocks.options import Name, identify, label, parse_bounds
from idaes_estim.compiler.elements import is_variable
from idaes_estim.compiler.inequalities import read_limits
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.control.problem import Goals
from idaes_estim.control.setting import OPEN, ControlSetting, Schedule
from idaes_estim.errors import listing, suggestion
from idaes_estim.logs.schema import Clock
from idaes_estim.model.readout import Readout
from idaes_estim.model.timed_bounds import FlowsheetLimits

not_negative = number("a number that is not negative", 0)


def schedule(option: str, name: str, value: Any, times: np.ndarray, clock: Clock) -> Schedule:
    """From a number, a Series indexed by time, or a sequence with a value for each of `times` and on.

    A set point may also be a pair, which is a zone.
    """
    if option == "setpoints" and isinstance(value, tuple) and len(value) == 2:
        return _zone(name, value, times[0])
    try:
        if isinstance(value, pd.Series):
            value = value.dropna().sort_index(kind="stable")
            times, values = (
                clock.time_of(value.index, f"{option}: the time of {name}"),
                value.to_numpy(dtype=float),
            )
        else:
            values = np.atleast_1d(np.asarray(value, dtype=float))
            times = times[0] + (times[1] - times[0]) * np.arange(len(values))
        if values.ndim == 1 and len(values) and np.isfinite(values).all():
            return Schedule(times, values)
    except (TypeError, ValueError):
        pass
    shown = repr(value) if isinstance(value, Real | str) else f"this {type(value).__name__}"
    raise OptionError(
        f"{option}: {name}: give a finite number, a list of them, or a Series by time, not {shown}."
    )


def _zone(name: str, pair: tuple[Any, Any], time: float) -> Schedule:
    ends = [open_end if end is None else end for end, open_end in zip(pair, (-inf, inf), strict=True)]
    in_order = all(isinstance(end, Real) for end in ends) and ends[0] <= ends[1]
    if in_order and (finite := [float(end) for end in ends if abs(end) < inf]):
        low, high = np.clip(np.array(ends, dtype=float), -OPEN, OPEN).tolist()
        return Schedule(np.array([time]), np.array([np.mean(finite)]), (low, high))
    raise OptionError(
        f"setpoints: {name}: a pair is a zone, (lower, upper), of which one may be None. {pair!r} is not. "
        "Give a list for the values at the coming samples."
    )


class ControlOptions:
    """NMPC's options, checked as far as they can be before the flowsheet is compiled."""

    def __init__(self, config: Any) -> None:
        self._config, plant = config, config.plant
        self.inputs = list(plant.config.inputs)
        chosen = self.inputs if config.manipulated is None else config.manipulated
        self.manipulated = [label(identify(plant, "manipulated", key)) for key in chosen]
        self._require("manipulated", self.manipulated, self.inputs, "is not one of the plant's inputs")
        if not self.manipulated:
            raise OptionError(
                "there is no input to move. List at least one in the plant's `inputs` and in `manipulated`."
            )
        self.disturbances = self._by_name("disturbances")
        others = [tag for tag in self.inputs if tag not in self.manipulated]
        self._require(
            "disturbances", self.disturbances, others, "is not an input that is left out of `manipulated`"
        )
        self.setpoints, self.weights = self._by_name("setpoints"), self._by_name("weights", not_negative)
        self._require("weights", self.weights, list(self.setpoints), "has no set point")
        self.move_weights = self._by_name("move_weights", not_negative)
        self.rate_limits = self._by_name("rate_limits", positive)
        self.bounds = parse_bounds(plant, "bounds", config.bounds)
        self.fallback = self._by_name("fallback", number("a finite number"))
        for option in ("move_weights", "rate_limits", "fallback"):
            self._require(option, getattr(self, option), self.manipulated, "is not a manipulated input")
        for name, value in self.fallback.items():
            low, high = self.bounds.get(name, (-inf, inf))
            if not low <= value <= high:
                raise OptionError(
                    f"fallback: {label(name)}: {value:g} is outside its bounds ({low:g}, {high:g})."
                )
        on_inputs = [name for name in self.setpoints if name in self.inputs]
        self._require("setpoints", on_inputs, self.manipulated, "is an input that is not manipulated")
        self.gains = {
            identify(plant, option, config[option]): sign
            for option, sign in (("minimize", 1.0), ("maximize", -1.0))
            if config[option] is not None
        }
        if len(self.gains) == 1 and config.minimize is not None and config.maximize is not None:
            raise OptionError(f"{label(next(iter(self.gains)))} is given to both `minimize` and `maximize`.")
        if not (self.gains or self.setpoints):
            raise OptionError("there is nothing to aim at. Give `setpoints`, `minimize` or `maximize`.")
        if (config.control_horizon or 0) > config.horizon:
            raise OptionError(
                f"control_horizon: {config.control_horizon} is longer than the horizon, {config.horizon}."
            )
        for option, given in (("setpoints", self.setpoints), ("disturbances", self.disturbances)):
            for name, value in given.items():
                schedule(
                    option,
                    label(name),
                    value.reset_index(drop=True) if _is_dated(value) else value,
                    np.arange(2.0),
                    Clock(),
                )

    def _by_name(self, option: str, domain: Any = None) -> dict[Name, Any]:
        found = {}
        for key, value in self._config[option].items():
            name = identify(self._config.plant, option, key)
            try:
                found[name] = value if domain is None else domain(value)
            except ValueError as error:
                raise OptionError(f"{option}: {label(name)}: {error}") from None
        return found

    def _require(self, option: str, names: Any, allowed: list[Any], problem: str) -> None:
        for name in names:
            if name not in allowed:
                raise OptionError(
                    f"{option}: {label(name)} {problem}. {suggestion(label(name), map(label, allowed))}"
                )

    def own_clock(self) -> Clock:
        """One that fits the schedules, for as long as no estimate has brought its own."""
        for value in (*self.setpoints.values(), *self.disturbances.values()):
            if _is_dated(value):
                return self._config.plant.schema().clock(value.index.min())
        return Clock()

    def schedules(self, clock: Clock, start: float) -> tuple[dict[str, Schedule], dict[str, Schedule]]:
        """The set points and the disturbances. A list starts at the time `start`."""
        times = start + np.array([0.0, self._config.plant.config.sample_time])
        setpoints, disturbances = (
            {label(name): schedule(option, label(name), value, times, clock) for name, value in given.items()}
            for option, given in (("setpoints", self.setpoints), ("disturbances", self.disturbances))
        )
        return setpoints, disturbances

    def limits(self, compilation: Compilation) -> FlowsheetLimits:
        """The flowsheet's limits as they are now. It refuses an input that can only be a whole number."""
        sliced = compilation.slice
        for tag in self.manipulated:
            element = sliced.at(sliced.declared.inputs[tag])
            if is_variable(element) and not element.is_continuous():
                raise OptionError(
                    f"the input {tag} is an integer variable, and NMPC would give it fractions. "
                    "Leave it out of `manipulated`, or give it a continuous domain."
                )
        return read_limits(compilation)

    def setting(self, compilation: Compilation, clock: Clock) -> ControlSetting:
        config, model = self._config, compilation.model
        wanted = [name for name in (*self.setpoints, *self.bounds) if name not in self.inputs] + list(
            self.gains
        )
        names: list[Name] = list(dict.fromkeys([*model.tags.outputs, *wanted]))
        # Set points are found by these labels. The readout's own differ for a sensor with a bias.
        quantities = Readout([label(name) for name in names], compilation.readout(names).quantities)
        weights = {name: self.weights.get(name, 1.0) for name in self.setpoints}
        inert = ~np.logical_or(*model.responds(quantities))
        if stuck := [
            label(name) for name, still in zip(names, inert, strict=True) if still and name in wanted
        ]:
            raise OptionError(
                f"{listing(stuck)} depends on neither the states nor the inputs, so it cannot be controlled."
            )
        flat = ~np.logical_or(*model.responds(quantities, in_any_phase=False))
        if stuck := [label(name) for name in self.setpoints if name in names and flat[names.index(name)]]:
            raise OptionError(
                f"{listing(stuck)} does not move until the fluid changes its phase, so there is no slope to "
                "follow to the set point. Give one for the enthalpy instead."
            )

        def along(order: list[Any], values: Mapping[Any, Any], default: Any) -> np.ndarray:
            return np.array([values.get(name, default) for name in order], dtype=float)

        on_outputs = {name: value for name, value in weights.items() if name not in self.inputs}
        lower, upper = along(
            names, {n: b for n, b in self.bounds.items() if n not in self.inputs}, (-inf, inf)
        ).T
        given, limits = along(self.inputs, self.bounds, (-inf, inf)), self.limits(compilation)
        widest = limits.input_bounds.lower.min(axis=0), limits.input_bounds.upper.max(axis=0)
        goals = Goals(
            quantities,
            self.inputs,
            manipulated=np.array(sorted({self.inputs.index(tag) for tag in self.manipulated})),
            weights=along(names, on_outputs, 0.0),
            gains=along(names, self.gains, 0.0),
            lower=lower,
            upper=upper,
            input_weights=along(self.inputs, weights, 0.0),
            move_weights=along(self.inputs, self.move_weights, np.nan),
            rate_limits=along(self.inputs, self.rate_limits, inf),
            input_lower=given[:, 0].clip(*widest),
            input_upper=given[:, 1].clip(*widest),
        )
        return ControlSetting(
            goals,
            limits,
            config.horizon,
            config.control_horizon or config.horizon,
            *self.schedules(clock, float(compilation.reading.first)),
            config.back_off,
            config.offset_memory if config.offset_free else 0.0,
            config.settle,
            *horizon_choices(config, model),
            {label(name): value for name, value in self.fallback.items()},
        )


def _is_dated(value: Any) -> bool:
    return isinstance(value, pd.Series) and value.index.dtype.kind in "Mm"
