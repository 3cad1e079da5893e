"""The passes that need no Pyomo, and so can run again while an estimator is running."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import pairwise

import casadi as ca
import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.compiler.diagnosis import why_unsolved
from idaes_estim.compiler.elimination import eliminate
from idaes_estim.compiler.impulses import with_corner_jumps
from idaes_estim.compiler.reduction import reduce_index
from idaes_estim.compiler.roots import misfit, project, solve_square
from idaes_estim.compiler.scaling import REMNANT, natural_scale, response_scale
from idaes_estim.compiler.structure import match
from idaes_estim.compiler.system import System
from idaes_estim.errors import EvaluationError, FlowsheetError, listing
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.newton import STOPPED
from idaes_estim.model.readout import Readout

_SHORT_STEP, _LONG_STEP = 1e-3, 30.0  # In samples.


def not_evaluated(error: EvaluationError) -> FlowsheetError:
    return FlowsheetError(f"at the initial state, {error}. Check the values that they depend on.")


@dataclass
class ChartMaker:
    """Reduces the flowsheet's system around a point."""

    system: System
    given_scale: Vector
    sample_time: float

    def first(self, placeholders: list[int], announce: Callable[[str], None]) -> Chart:
        """The chart at the start. It sets scales.

        The initial conditions left the values at `placeholders` open. Each pass is named to `announce`.
        """
        unsettled = sorted(set(placeholders) & set(self.system.states))
        specified = sorted(set(self.system.states) - set(placeholders))
        system = self._consistent(self.system, specified, unsettled)
        if unknown := sorted(set(placeholders) - set(unsettled)):
            # A full vessel's outflow is open at the first point, and a guess would set the scales wrong.
            values = system.values.copy()
            values[unknown] = self._after(system, _SHORT_STEP)[unknown]
            system = replace(system, values=values)
        try:
            announce("finding the states")
            reduced = self._reduced(system, specified, unsettled, self.system.values)
            announce("solving for formulas")
            chart = self._chart(reduced)
            self._everything().check(chart.anchor)
        except (FlowsheetError, EvaluationError) as error:
            # Where nothing flows, the equations leave streams open. They are then reduced where it does.
            try:
                flowing = self._flowing(system)
                reduced = self._reduced(flowing, [], flowing.states, flowing.values)
                chart = self._started(self._chart(reduced), system.values)
            except (FlowsheetError, EvaluationError):
                raise (error if isinstance(error, FlowsheetError) else not_evaluated(error)) from None
        self._check_jumps(reduced)
        return chart

    def _chart(self, reduced: System) -> Chart:
        return eliminate(
            with_corner_jumps(reduced, self.sample_time), len(self.system.names), self.sample_time
        )

    def _flowing(self, system: System) -> System:
        """One sample later, with the inputs that were zero opened."""
        values, inputs = system.values.copy(), system.input_values
        values[inputs] = np.where(values[inputs] == 0, 0.5 * np.fmin(system.upper[inputs], 1), values[inputs])
        # Flows are guessed afresh, since zero is a root that Newton's method cannot leave.
        stopped = system.unknowns[(system.lower[system.unknowns] == 0) & (values[system.unknowns] < STOPPED)]
        if not len(stopped):
            raise FlowsheetError("nothing has stopped flowing.")
        values[stopped] = 0.5 * np.fmin(system.upper[stopped], 1)
        return replace(system, values=self._after(replace(system, values=values), 1.0))

    def _started(self, chart: Chart, values: Vector) -> Chart:
        """The chart with its anchor at these values of the states and inputs."""
        anchor, system = chart.anchor, self.system
        start = Point(chart, values[chart.states] / chart.scale, anchor.z, values[system.input_values])
        start, reached, _ = self._everything().linearize(start)
        if (np.abs(reached - values) > 1e-3 * system.scale)[system.states].any():
            raise FlowsheetError("the initial values contradict the equations.")
        return replace(chart, unknowns=replace(chart.unknowns, anchor=(start.x, start.z, start.u)), cache={})

    def _everything(self) -> Readout:
        return Readout.of_variables(self.system.names, np.arange(len(self.system.names)))

    def _reduced(self, system: System, specified: list[int], unsettled: list[int], given: Vector) -> System:
        """Reduces and scales the system at its values. The `specified` states must keep the `given` ones."""
        sizes = self.given_scale.copy()
        if absent := [state for state in system.states if abs(system.values[state]) < REMNANT]:
            # What is absent at the start shows its size once it has washed in.
            later = np.abs(self._after(system, _LONG_STEP)[absent])
            sizes[absent] = np.fmax(sizes[absent], later * (later > REMNANT))
        system = system.rescaled(natural_scale(system, system.values, sizes, self.sample_time))
        reduced = self._consistent(reduce_index(system, self.sample_time), specified, unsettled)
        if not reduced.states:
            raise FlowsheetError(
                f"the equations leave no freedom to {listing(system.names[i] for i in system.states)}, "
                "so there is no state to estimate. Unfix the variables that pin them."
            )
        moved = [i for i in specified if abs(reduced.values[i] - given[i]) > 1e-3 * system.scale[i]]
        if moved:
            raise FlowsheetError(
                f"the initial values of {listing(system.names[i] for i in moved)} contradict the equations "
                "that hold after the first time point. Give fewer initial conditions."
            )
        reduced = reduced.rescaled(response_scale(reduced, self.given_scale, self.sample_time))
        size = len(system.names)
        self.system = replace(system, values=reduced.values[:size], scale=reduced.scale[:size])
        return reduced

    def __call__(self, values: Vector, avoided: Collection[int] = ()) -> Chart:
        """The best chart around other values of the variables, with few of the `avoided` as its states."""
        reduced = reduce_index(replace(self.system, values=values), self.sample_time, avoided)
        return self._chart(self._consistent(reduced, self.system.states, []))

    def _after(self, system: System, samples: float) -> Vector:
        """The values after one implicit Euler step, which obeys hidden constraints; unchanged if it fails."""
        v, residual = system.symbolic()
        states, rates = system.states, [system.rate_of[state] for state in system.states]
        step = v[states] - system.values[states] - samples * self.sample_time * v[rates]
        stepped = replace(
            system,
            residual=ca.Function("stepped", [v], [ca.vertcat(residual, step)]),
            equations=system.equations + [system.names[i] for i in states],
        )
        free = np.union1d(system.unknowns, states)
        values = solve_square(stepped, np.arange(len(free)), free)
        solved = misfit(stepped.rescaled(natural_scale(stepped, values)), values).max() < 1e-6
        return values if solved else system.values

    def _check_jumps(self, system: System) -> None:
        """A step has one outcome only if the states' rates are linear in the input's, at any speed."""
        rates = [system.rate_of[state] for state in system.states]
        mobility = np.zeros(len(system.names))
        mobility[system.unknowns] = 1.0
        unbounded = replace(system, lower=system.lower - np.inf, upper=system.upper + np.inf)
        for tag, source, rate in zip(system.input_tags, system.inputs, system.input_rates, strict=True):
            if system.inputs.index(source) in system.higher_rates:
                continue
            reached = {}
            for speed in (-2.0, -1e-3, 1e-3, 2.0) if system.pattern[:, [rate]].nnz else ():
                values = system.values.copy()
                values[rate] = speed * system.scale[source] / self.sample_time
                if (moving := project(unbounded, values, mobility)) is not None:
                    reached[speed] = moving[rates] / system.scale[system.states]
            gains = [(reached[b] - reached[a]) / (b - a) for a, b in pairwise(reached)]
            if gains and np.ptp(gains, axis=0).max() > 0.2 * np.abs(gains).max() + 1e-6 / self.sample_time:
                offer = "" if source in system.ramps else f", or give the PlantModel ramped={[tag]}"
                raise FlowsheetError(
                    f"the derivative of the input {system.names[source]} passes through a limit or another "
                    f"nonlinearity, so a step in it has no defined effect. Pass the input through a "
                    f"lag{offer}. In a PIDController, set derivative_on_error=False."
                )

    def _consistent(self, system: System, specified: list[int], unsettled: list[int]) -> System:
        """Solve for the unknowns, moving the states as little as their hidden constraints allow."""
        scaled = system.rescaled(natural_scale(system, system.values, None, self.sample_time))
        mobility = system.mobility()
        mobility[unsettled] = 1e-2
        held = mobility.copy()
        held[specified], mobility[specified] = 0.0, 1e-5
        # States with no initial condition keep their stored values too, if the equations allow it.
        still = held.copy()
        still[unsettled] = 0.0
        values = system.values
        for attempt in range(2):
            for freedom in (still, held, mobility) if unsettled else (held, mobility):
                solved = project(scaled, values, freedom)
                if solved is not None:
                    return replace(system, values=solved)
            if not attempt:
                # The guesses were poor, as they are for equations that the first time point skips.
                column_of = match(system.pattern[:, system.unknowns])
                rows = np.flatnonzero(column_of >= 0)
                values = solve_square(system, rows, system.unknowns[column_of[rows]])
        cause = why_unsolved(
            system, values, np.arange(len(system.equations)), np.flatnonzero(system.mobility())
        )
        raise FlowsheetError(f"the equations could not be solved at the initial state; {cause}")
