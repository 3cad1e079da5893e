"""The compiler's passes in order: read, slice, check, start, reduce, scale, eliminate."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core.base.block import BlockData
from pyomo.dae import ContinuousSet

from idaes_estim.arrays import Vector
from idaes_estim.compiler.addresses import Address, name_of
from idaes_estim.compiler.balance import check_balance
from idaes_estim.compiler.charting import ChartMaker, not_evaluated
from idaes_estim.compiler.declaration import BIAS, UNBIASED, Declaration
from idaes_estim.compiler.elements import bounds_of, is_free, stored_value
from idaes_estim.compiler.external import take_failures
from idaes_estim.compiler.own_grid import OwnGrid, has_implicit_scheme
from idaes_estim.compiler.physical import physical_variables
from idaes_estim.compiler.reading import Reading
from idaes_estim.compiler.slicing import Slice
from idaes_estim.compiler.start import InitialProblem, Start
from idaes_estim.errors import EstimationError, EvaluationError, FlowsheetError, listing
from idaes_estim.logs.units import Conversion
from idaes_estim.model.compiled import CompiledModel, Tags, Variables
from idaes_estim.model.dead_time import DeadTime
from idaes_estim.model.kernel import column
from idaes_estim.model.readout import Readout
from idaes_estim.progress import Bar

_PASSES, _QUIET_SECONDS = 7, 2.0
_OFFER_OWN_GRID = (
    ". If the flowsheet solves only as it is discretised, give the PlantModel integration='flowsheet'"
)


class Compilation:
    """A compiled `model`, with the links back to the flowsheet that it came from.

    Fixed values are compiled in, since zeros among them decide the model's structure.
    """

    def __init__(self, flowsheet: BlockData, time: ContinuousSet, declared: Declaration) -> None:
        self.derived: dict[Any, Any] = {}  # What others have worked out from it, and would not do twice.
        self.in_use = True  # Until a newer one takes its place.
        bar = Bar(_PASSES, shown=None, delay=_QUIET_SECONDS)
        take_failures()
        try:
            self._compile(flowsheet, time, declared, lambda step: bar.advance(f"compiling: {step}"))
            bar.advance("compiled")
        except FlowsheetError as error:
            raised = take_failures()
            raise FlowsheetError(f"{error} Note that {raised[0]}." if raised else str(error)) from None
        except (EstimationError, MemoryError):
            raise
        except Exception as error:  # From a rule or a component of the user's, or from a library.
            raise FlowsheetError(f"the flowsheet could not be compiled, because of {error!r}.") from error
        finally:
            bar.close()

    def _compile(
        self,
        flowsheet: BlockData,
        time: ContinuousSet,
        declared: Declaration,
        announce: Callable[[str], None],
    ) -> None:
        self.reading = Reading(flowsheet, time, declared)
        announce("taking one time point")
        self.slice = sliced = Slice(self.reading, declared)
        announce("checking the degrees of freedom")
        physical = physical_variables(sliced)
        problem = InitialProblem(sliced, [address for tier in physical for address in tier])
        timeless, set_at_start = problem.timeless()
        pinned = [place for address, place in sliced.places.items() if address in set_at_start]
        unstarted = sliced.system(timeless)
        check_balance(sliced, unstarted.pinned(pinned))
        self._size = len(unstarted.names)
        bias_places = unstarted.parameters[len(declared.parameters) :][: len(declared.biases)]
        self._biases = dict(zip((tag + BIAS for tag in declared.biases), bias_places, strict=True))

        announce("solving the start")
        start = problem.solve()
        self._stand_ins = {*sliced.known, *start.assumed}
        self._stand_ins |= start.open & set(self.reading.initial_values.values())
        self._settings: dict[tuple[Address, float | None], tuple[Any, ...]] = {}
        tags = self._tags()
        system = replace(unstarted, values=self._started(unstarted.values, start)).pinned(pinned)
        placeholders = [place for address, place in self._copies() if address in start.open]
        maker = ChartMaker(system, sliced.given_scales(self._size), declared.sample_time)
        chart = maker.first(placeholders, announce)
        if unvalued := set(problem.unvalued_states()) & {system.names[i] for i in chart.states}:
            raise FlowsheetError(
                f"there is no initial condition for {listing(sorted(unvalued))}. "
                "Fix it at the first time point."
            )
        self.assumed = [name_of(a) for a in start.assumed] if set(placeholders) & set(chart.states) else []
        self.system = maker.system
        self.model = CompiledModel(self._variables(physical), tags, declared.sample_time, [chart], maker)
        if any(declared.delays.values()):
            delays = [[declared.delays.get(t, 0.0) for t in names] for names in (tags.inputs, tags.measured)]
            self.model.dead_time = DeadTime(
                np.array(delays[0], float),
                np.array(delays[1], float),
                self.model.ramped,
                declared.sample_time,
            )
        if declared.integration == "flowsheet":
            self.model.grid = OwnGrid.of(time, self.system, declared.sample_time)
        elif has_implicit_scheme(time):
            self.model.advice = _OFFER_OWN_GRID
        announce("evaluating the tags")
        try:
            tags.readout.check(self.model.start)
        except EvaluationError as error:
            raise not_evaluated(error) from None
        if system.clock and self.model.grid is None:
            self._check_switches()

    def _copies(self) -> list[tuple[Address, int]]:
        """Each variable of the flowsheet with its place in the system. A derivative has two."""
        return [*self.slice.places.items(), *self.slice.own_rates.items()]

    def _started(self, guesses: Vector, start: Start) -> Vector:
        values = guesses.copy()
        for address, place in self._copies():
            if address in start.values:
                values[place] = self.slice.in_own_unit(address, start.values[address])
        for derivative in self.slice.derivatives:
            if derivative.rate in start.values:
                values[self.slice.own_rates[derivative.rate]] /= derivative.factor
        return values

    def _variables(self, physical: list[list[Address]]) -> Variables:
        system = self.system
        tiers = [np.array([self.slice.places[address] for address in tier], dtype=int) for tier in physical]
        return Variables(
            system.names,
            system.lower,
            system.upper,
            system.scale,
            physical=tiers,
            temperatures=tiers[0],
            parameters=np.array(system.parameters, dtype=int),
            timed=bool(system.clock),
            n_known=2 * len(system.ramps) + len(system.clock),
        )

    def _tags(self) -> Tags:
        sliced, declared = self.slice, self.slice.declared
        units = {tag: conversion.label for tag, conversion in sliced.conversions.items()}
        bounds = {
            tag: tuple(sliced.conversions[tag].to_tag(np.array(bounds_of(sliced.at(address)))))
            for tag, address in (declared.inputs | declared.outputs).items()
        }
        for tag in declared.biases:
            units.update(dict.fromkeys((tag + BIAS, tag + UNBIASED), units[tag]))
            bounds[tag + UNBIASED] = bounds[tag]
            bounds.update(dict.fromkeys((tag, tag + BIAS), (-np.inf, np.inf)))
        parameters = [*declared.parameters, *self._biases]
        return Tags(
            list(declared.inputs), list(declared.measured), parameters, self._outputs(), units, bounds
        )

    def _check_switches(self) -> None:
        """Holdups can follow a jump in an input, whose path is integrated, but not one in time."""
        model, clock = self.model, self.reading.clock
        places = model.start.chart.dependent
        dependent = model.readout_of(places)
        for t in sorted(clock.switches) if len(places) else ():
            with suppress(EvaluationError):
                before, after = (
                    dependent.values(model.at_time(model.start, t + k * clock.lag))[1] for k in (0, 2)
                )
                if (jumps := np.abs(after - before) > 1e-4 * model.variables.scale[places]).any():
                    raise FlowsheetError(
                        f"the step at time {t:g} in {listing(self.timed)} would make "
                        f"{listing(np.array(dependent.names)[jumps], 3)} jump. List what steps in `inputs`, "
                        "and give its values in the log."
                    )

    @property
    def timed(self) -> list[str]:
        """The given values, equations and tags that change with time."""
        return [name_of(address) for address in (*self.slice.profiles, *self.reading.restater.restated)]

    def readout(self, names: Sequence[str | Address]) -> Readout:
        """Tags, in their own units, and other components, in the flowsheet's.

        The tag of a sensor with a bias stands for the true value here, as it does in every option.
        """
        # Each new estimator asks for the same ones, and machine code is kept for each readout.
        if (key := (Readout, *names)) not in self.derived:
            self.derived[key] = (self._biased_readout if self._biases else self._flowsheet_readout)(names)
        return self.derived[key]

    def _biased_readout(self, names: Sequence[str | Address]) -> Readout:
        true = {tag + UNBIASED: tag for tag in self.slice.declared.biases}
        inside = [true.get(n, n) if isinstance(n, str) else n for n in names if n not in self._biases]
        found, w = self._flowsheet_readout(inside), ca.SX.sym("w", self._size)
        parts = iter(zip(found.names, ca.vertsplit(found.quantities(w)), strict=False))
        pairs = [(n, w[self._biases[n]]) if n in self._biases else next(parts) for n in names]
        labels = [f"{name}{UNBIASED}" if name in true.values() else str(name) for name, _ in pairs]
        return Readout(labels, ca.Function("quantities", [w], [column([value for _, value in pairs])]))

    def _outputs(self) -> Readout:
        """Every tag but the inputs. Here a sensor's tag is what it reads, with its bias."""
        declared = self.slice.declared
        if not self._biases:
            return self.readout(list(declared.outputs))
        unbiased = [tag + UNBIASED for tag in declared.biases]
        names = [*declared.measured, *declared.inferred, *unbiased, *declared.parameters, *self._biases]
        w = ca.SX.sym("w", self._size)
        values = self.readout(names).quantities(w)
        for tag in declared.biases:
            values[names.index(tag)] += w[self._biases[tag + BIAS]]
        return Readout(names, ca.Function("outputs", [w], [values]))

    def _flowsheet_readout(self, names: Sequence[str | Address]) -> Readout:
        sliced = self.slice
        tags = sliced.declared.inputs | sliced.declared.outputs
        addresses = [tags[name] if isinstance(name, str) else name for name in names]
        units = [sliced.conversions[name] if isinstance(name, str) else Conversion() for name in names]
        labels = [name if isinstance(name, str) else name_of(name) for name in names]
        readout = Readout(labels, sliced.quantities(addresses, units, self._size))
        self._watch_new_elements()
        return readout

    def is_current(self) -> bool:
        """Whether all that was compiled in, but for the equations themselves, is still as it was."""
        return all(self._setting(*key) == setting for key, setting in self._settings.items())

    def _watch_new_elements(self) -> None:
        for address, by_time in self.reading.elements.items():
            for t in by_time:
                if (address, t) not in self._settings:
                    self._settings[address, t] = self._setting(address, t)

    def _setting(self, address: Address, t: float | None) -> tuple[Any, ...]:
        element, reading = self.reading.elements[address][t], self.reading
        if address in self.slice.known and t not in (None, reading.first, reading.second):
            return ()
        # A value that is not fixed matters where it stands in for an input or an initial condition.
        valued = not is_free(element) or (t in (None, reading.first) and address in self._stand_ins)
        bounds = bounds_of(element) if t in (None, reading.second) else None
        return is_free(element), stored_value(element) if valued else None, bounds
