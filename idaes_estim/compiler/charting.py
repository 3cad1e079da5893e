"""The passes that need no Pyomo, and so can run again while an estimator is running."""

from dataclasses import dataclass, replace

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.compiler.elimination import eliminate
from idaes_estim.compiler.reduction import reduce_index
from idaes_estim.compiler.roots import misfit, project, solve_square
from idaes_estim.compiler.scaling import natural_scale, response_scale
from idaes_estim.compiler.structure import match
from idaes_estim.compiler.system import System
from idaes_estim.errors import FlowsheetError, listing
from idaes_estim.model.chart import Chart


@dataclass
class ChartMaker:
    """Reduces the flowsheet's system around a point."""

    system: System
    given_scale: Vector
    sample_time: float

    def first(self, specified: list[int], unsettled: list[int]) -> Chart:
        """The chart at the start, where the `specified` states have initial conditions. It sets scales."""
        system = self._consistent(self.system, specified, unsettled)
        system = system.rescaled(natural_scale(system, system.values, self.given_scale, self.sample_time))
        reduced = self._consistent(reduce_index(system, self.sample_time), specified, unsettled)
        if not reduced.states:
            raise FlowsheetError(
                f"the equations leave no freedom to {listing(system.names[i] for i in system.states)}, "
                "so there is no state to estimate. Unfix the variables that pin them."
            )
        moved = [
            i for i in specified if abs(reduced.values[i] - self.system.values[i]) > 1e-3 * system.scale[i]
        ]
        if moved:
            raise FlowsheetError(
                f"the initial values of {listing(system.names[i] for i in moved)} contradict the equations "
                "that hold after the first time point. Give fewer initial conditions."
            )
        reduced = reduced.rescaled(response_scale(reduced, self.given_scale, self.sample_time))
        self._check_jumps(reduced)
        size = len(system.names)
        self.system = replace(system, values=reduced.values[:size], scale=reduced.scale[:size])
        return eliminate(reduced, size, self.sample_time)

    def __call__(self, values: Vector) -> Chart:
        """The best chart around other values of the variables."""
        reduced = reduce_index(replace(self.system, values=values), self.sample_time)
        return eliminate(self._consistent(reduced, self.system.states, []), len(values), self.sample_time)

    def _check_jumps(self, system: System) -> None:
        """A step has one outcome only if the states' rates are linear in the input's, at any speed."""
        rates = [system.rate_of[state] for state in system.states]
        mobility = np.zeros(len(system.names))
        mobility[system.unknowns] = 1.0
        unbounded = replace(system, lower=system.lower - np.inf, upper=system.upper + np.inf)
        for source, rate in zip(system.inputs, system.input_rates, strict=True):
            slopes = []
            for speed in (1e-3, 2.0, -2.0) if system.pattern[:, [rate]].nnz else ():
                values = system.values.copy()
                values[rate] = speed * system.scale[source] / self.sample_time
                if (moving := project(unbounded, values, mobility)) is not None:
                    slopes.append((moving - system.values)[rates] / system.scale[system.states] / speed)
            if slopes and np.ptp(slopes, axis=0).max() > 0.2 * np.abs(slopes).max() + 1e-6 / self.sample_time:
                raise FlowsheetError(
                    f"the derivative of the input {system.names[source]} passes through a limit or another "
                    "nonlinearity, so a step in it has no defined effect. Pass the input through a lag. "
                    "In a PIDController, set derivative_on_error=False."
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
        worst = [system.equations[i] for i in np.argsort(-misfit(scaled, values))[:3]]
        raise FlowsheetError(
            "the equations could not be solved at the initial state; "
            f"furthest off: {listing(dict.fromkeys(worst))}. "
            "Check the fixed values and bounds in them, or initialise the flowsheet for better guesses."
        )
