"""The flowsheet at one time point, as a `System`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core import Suffix

from idaes_estim.arrays import Vector
from idaes_estim.compiler.addresses import Address, locate, name_of
from idaes_estim.compiler.clock import CLOCK
from idaes_estim.compiler.declaration import BIAS, Declaration
from idaes_estim.compiler.derivatives import Derivative
from idaes_estim.compiler.elements import bounds_of, guess_for, is_free, is_variable, stored_value
from idaes_estim.compiler.reading import Reading, Sides
from idaes_estim.compiler.system import System
from idaes_estim.compiler.translation import binary
from idaes_estim.compiler.units import conversion
from idaes_estim.errors import FlowsheetError
from idaes_estim.logs.units import Conversion
from idaes_estim.model.kernel import column

# About ten times the largest plant measured. Covariances grow with the square of the number of states.
MOST_EQUATIONS = 100_000
MOST_STATES = 20_000


class Slice:
    """The equations at the second time point, since the first has skipped, extra and fixed entries.

    `places` gives each variable's place in the system. An input's entry is in the unit of its tag.
    """

    def __init__(self, reading: Reading, declared: Declaration) -> None:
        self.reading, self.declared = reading, declared
        self.conversions = {
            tag: conversion(tag, self.at(address), declared.units.get(tag))
            for tag, address in (declared.inputs | declared.outputs).items()
        }
        self._input_units = {address: self.conversions[tag] for tag, address in declared.inputs.items()}
        self.known = self._known_addresses()
        self.equations = dict(reading.equations[reading.second])
        addresses = reading.leaves(self.equations)
        reported = (declared.measured | declared.inferred).values()
        in_tags = reading.graph.leaves([reading.add(self.at(a), reading.second)[0] for a in reported])
        self.derivatives = self._derivatives_among(addresses + in_tags)
        if not self.derivatives:
            raise FlowsheetError(
                "no active equation has a derivative in time, so the flowsheet has no states. Build it with "
                "FlowsheetBlock(dynamic=True), and give at least one unit has_holdup=True."
            )
        if len(self.equations) > MOST_EQUATIONS or len(self.derivatives) > MOST_STATES:
            raise FlowsheetError(
                f"{len(self.equations)} equations and {len(self.derivatives)} derivatives at each time "
                f"point are past the limits of {MOST_EQUATIONS} and {MOST_STATES}. "
                "Estimate a part of the plant."
            )
        addresses += [address for found in self.derivatives for address in (found.state, found.rate)]
        addresses += [address for address in in_tags if address in reading.initial_values]
        addresses += reading.leaves(reading.equations[None])
        # The node of each given value that changes with time.
        self.profiles: dict[Address, int] = {}
        self.own_rates: dict[Address, int] = {}  # For each derivative, the place of the system's copy of it.
        self._simulator_profiles = _simulator_profiles(reading)
        free = [address for address in addresses if address not in self.known and self._is_unknown(address)]
        self.places = {address: i for i, address in enumerate(dict.fromkeys([*self.known, *free]))}
        self.in_tags = set(reading.graph.leaves([self._node(address) for address in reported]))
        if self.profiles or CLOCK in addresses or CLOCK in self.in_tags:
            self.places[CLOCK] = len(self.places)

    def at(self, address: Address, t: float | None = None) -> Any:
        """The flowsheet's element at time `t`, by default that of the slice."""
        return locate(self.reading.model, address, self.reading.second if t is None else t)

    def _derivatives_among(self, addresses: list[Address]) -> list[Derivative]:
        """With those of which they are derivatives in turn."""
        found: dict[Address, Derivative] = {}
        for address in addresses:
            while address not in found and (derivative := self.reading.derivative(address)):
                found[address], address = derivative, derivative.state
        return list(found.values())

    def _known_addresses(self) -> dict[Address, str]:
        known: dict[Address, str] = {}
        for role, tags in (("inputs", self.declared.inputs), ("parameters", self.declared.parameters)):
            for tag, address in tags.items():
                element = self.at(address)
                if element.is_expression_type():
                    raise FlowsheetError(
                        f"{role}: {tag} is the Expression {name_of(address)}. Give a Var or a mutable Param."
                    )
                if role == "parameters" and is_free(element):
                    raise FlowsheetError(
                        f"parameters: {tag} ({name_of(address)}) is not fixed. Fix it at your best guess, or "
                        "list it in `inferred` if the equations determine it."
                    )
                if known.setdefault(address, tag) != tag:
                    raise FlowsheetError(f"{known[address]} and {tag} are both {name_of(address)}. Keep one.")
                self.reading.identify(element)
                self.reading.identify(self.at(address, self.reading.first))
        return known

    def _is_unknown(self, address: Address) -> bool:
        """Whether the equations are to determine it. If not, and its value changes, it gets a profile."""
        element = self.reading.element(address)
        later = [e for t, e in self.reading.elements[address].items() if t != self.reading.first] or [element]
        free = {is_free(other) for other in later}
        if free == {True}:
            if not element.is_continuous():
                raise FlowsheetError(
                    f"{name_of(address)} is an integer variable, which cannot be estimated. "
                    "Fix it, or list it in `inputs`."
                )
            return True
        if len(free) > 1:
            raise FlowsheetError(
                f"{name_of(address)} is fixed at some time points after the first and free at others. "
                "Fix it at all of them (after discretising), or at none, or list it in `inputs`."
            )
        if address not in self.profiles:
            self._note_profile(address, later)
        return False

    def _note_profile(self, address: Address, later: list[Any]) -> None:
        reading, elements = self.reading, self.reading.elements[address]
        if len(reading.time) == 2 and not is_variable(later[0]):
            differs = len({stored_value(element) for element in elements.values()}) > 1
            if differs and address not in self._simulator_profiles:
                raise FlowsheetError(
                    f"{name_of(address)} differs between the only two time points, and nothing says what it "
                    "is in between. Discretise time, or list it in `inputs`."
                )
        elif len({stored_value(element) for element in later}) > 1:
            times = [t for t in reading.time if t in elements and not is_free(elements[t])]
            values = [stored_value(elements[t]) for t in times]
            if None in values:
                raise FlowsheetError(f"{elements[times[values.index(None)]].name} has no value. Set one.")
            self.profiles[address] = reading.graph.add(reading.clock.profile(times, values, values))[0]
        if address not in self.profiles and address in self._simulator_profiles:
            self.profiles[address] = reading.graph.add(
                reading.clock.steps(self._simulator_profiles[address])
            )[0]

    def _node(self, address: Address) -> int:
        """A variable, parameter or Expression in the graph, with the profiles below it noted."""
        reading, element = self.reading, self.at(address)
        node, times = reading.add(element, reading.second)
        if times - {reading.second}:
            raise FlowsheetError(f"{name_of(address)} refers to other time points than its own.")
        if element.is_named_expression_type():
            refers_back = reading.first in reading.graph.add(element)[1]
            node = reading.add(reading.restater.named(element), reading.second if refers_back else None)[0]
        elif address not in self.places:
            for t in reading.time:
                with suppress(KeyError):
                    reading.identify(self.at(address, t))
        for leaf in reading.graph.leaves([node]):
            if leaf not in self.places and not is_free(reading.element(leaf)):
                self._is_unknown(leaf)
        return node

    def _leaf(self, symbols: Any) -> Callable[[Address], ca.SX]:
        """What stands for each variable and parameter, given the system's `symbols`."""

        def leaf(address: Address) -> ca.SX:
            if address in self.places:
                return self.in_flowsheet_unit(address, symbols[self.places[address]])
            if address in self.profiles:
                return self.reading.graph.build([self.profiles[address]], leaf)[0]
            if is_free(self.reading.element(address)):
                raise FlowsheetError(
                    f"{name_of(address)} is in no active equation and is not fixed, so it has no value. "
                    "Fix it, or add the equation that defines it."
                )
            return ca.SX(self.constant(address))

        return leaf

    def constant(self, address: Address, t: float | None = None) -> float:
        value = stored_value(self.reading.element(address, t))
        if value is None:
            name = (
                f"{self.known[address]} ({name_of(address)})" if address in self.known else name_of(address)
            )
            raise FlowsheetError(f"{name} has no value at the start. Fix it, or set a value.")
        return value

    def in_own_unit(self, address: Address, value: Any) -> Any:
        """A flowsheet value as the system holds it."""
        return self._input_units[address].to_tag(value) if address in self._input_units else value

    def in_flowsheet_unit(self, address: Address, value: Any) -> Any:
        return self._input_units[address].to_flowsheet(value) if address in self._input_units else value

    def system(self, timeless: Mapping[Sides, Any]) -> System:
        """The system, with `timeless` among its equations, and the stored guesses as its values.

        Each differentiated variable gets a rate of its own, and one that is given gets a state too.
        Index reduction then needs no special case for a fixed holdup or the derivative of an input.
        """
        names = [name_of(address) for address in self.places]
        elements = [self.reading.element(address, self.reading.first) for address in self.places]
        rate_addresses = {derivative.rate for derivative in self.derivatives}
        values = [
            self.in_own_unit(address, guess_for(element, float(address not in rate_addresses)))
            for address, element in zip(self.places, elements, strict=True)
        ]
        bounds = [self.in_own_unit(a, np.array(bounds_of(self.reading.element(a)))) for a in self.places]
        symbols = [ca.SX.sym("v") for _ in names]
        equations = {**self.equations, **timeless}
        labels = [name_of(self.reading.addresses.split(constraint)[0]) for constraint in equations.values()]

        leaf = self._leaf(symbols)

        def add_variable(name: str, value: float) -> int:
            names.append(name)
            values.append(value)
            symbols.append(ca.SX.sym("v"))
            bounds.append(np.array([-np.inf, np.inf]))
            return len(names) - 1

        residuals = self.reading.residuals(equations, leaf)
        state_of: dict[Address, int] = {}
        rate_of: dict[int, int] = {}
        for derivative in self.derivatives:
            state = derivative.state
            if state not in state_of:
                if state in self.places and state not in self.known:
                    state_of[state] = self.places[state]
                else:
                    state_of[state] = add_variable(name_of(state), self.constant(state, self.reading.first))
                    residuals.append(binary(ca.OP_SUB, symbols[-1], leaf(state)))
                    labels.append(f"the value given to {name_of(state)}")
                rate_of[state_of[state]] = add_variable(name_of(derivative.rate), 0.0)
            self.own_rates[derivative.rate] = rate = rate_of[state_of[state]]
            residuals.append(
                binary(ca.OP_SUB, binary(ca.OP_MUL, derivative.factor, symbols[rate]), leaf(derivative.rate))
            )
            labels.append(f"the definition of {name_of(derivative.rate)}")
        inputs = [self.places[address] for address in self.declared.inputs.values()]
        ramps = {}
        for j, tag in enumerate(self.declared.inputs):
            if tag in self.declared.ramped:
                value, inputs[j] = inputs[j], add_variable(f"the slope of {tag}", 0.0)
                ramps[inputs[j]] = value
        input_rates = [add_variable(f"d({tag})/dt", 0.0) for tag in self.declared.inputs]
        biases = [add_variable(tag + BIAS, 0.0) for tag in self.declared.biases]
        clock = [self.places[CLOCK]] if CLOCK in self.places else []
        lower, upper = np.array(bounds).T
        return System(
            ca.Function("slice", [column(symbols)], [column(residuals)]),
            labels,
            names,
            np.array(values, dtype=float),
            np.ones(len(names)),
            lower,
            upper,
            inputs=inputs,
            input_rates=input_rates,
            input_tags=list(self.declared.inputs),
            ramps=ramps,
            parameters=[self.places[address] for address in self.declared.parameters.values()]
            + biases
            + [*ramps.values(), *ramps]
            + clock,
            clock=clock,
            states=list(rate_of),
            rate_of=rate_of,
        )

    def quantities(self, addresses: Sequence[Address], units: Sequence[Conversion], size: int) -> ca.Function:
        """Variables, parameters or Expressions as a function of the system's `size` variables."""
        v, graph = ca.SX.sym("v", size), self.reading.graph
        nodes = [self._node(address) for address in addresses]
        for address, node in zip(addresses, nodes, strict=True) if CLOCK not in self.places else ():
            if any(leaf == CLOCK or leaf in self.profiles for leaf in graph.leaves([node])):
                raise FlowsheetError(f"{name_of(address)} changes with time. List it in `inferred`.")
        values = graph.build(nodes, self._leaf(v))
        return ca.Function(
            "quantities", [v], [column([u.to_tag(x) for u, x in zip(units, values, strict=True)])]
        )

    def given_scales(self, size: int) -> Vector:
        """One over each variable's IDAES scaling factor, and zero where it has none."""
        scales = np.zeros(size)
        for address, place in self.places.items():
            if address == CLOCK:
                scales[place] = self.declared.sample_time
                continue
            for t in (self.reading.second, self.reading.first):
                element = self.reading.element(address, t)
                for item in (element, element.parent_component()):
                    factors = item.parent_block().component("scaling_factor")
                    if not scales[place] and _is_in_force(factors) and address not in self._input_units:
                        scales[place] = 1 / abs(factors.get(item) or np.inf)
        return scales


def _is_in_force(suffix: Any) -> bool:
    return isinstance(suffix, Suffix) and suffix.active


def _simulator_profiles(reading: Reading) -> dict[Address, Mapping[float, float]]:
    """The `varying_inputs` of pyomo.dae's Simulator: a Suffix from a component to its values by time."""
    profiles: dict[Address, Mapping[float, float]] = {}
    for suffix in reading.model.component_objects(Suffix, active=True):
        for key, values in suffix.items():
            if not (isinstance(values, dict) and values and hasattr(key, "is_indexed")):
                continue
            if all(isinstance(number, Real) for pair in values.items() for number in pair):
                for element in key.values() if key.is_indexed() else [key]:
                    address, t = reading.addresses.split(element)
                    if t is not None and profiles.setdefault(address, values) != values:
                        raise FlowsheetError(
                            f"{suffix.name} and another Suffix give different profiles for "
                            f"{name_of(address)}. Deactivate one of them."
                        )
    return profiles
