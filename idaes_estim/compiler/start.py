"""The flowsheet's own initial conditions, solved."""

from dataclasses import dataclass, replace
from typing import Any

import casadi as ca
import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices, Mask, Vector
from idaes_estim.compiler.addresses import Address, name_of
from idaes_estim.compiler.diagnosis import why_unsolved
from idaes_estim.compiler.elements import bounds_of, guess_for, is_free, stored_value
from idaes_estim.compiler.reading import Sides
from idaes_estim.compiler.reduction import left_null_space
from idaes_estim.compiler.roots import SOLVED, misfit, solve_open, solve_patiently, solve_square
from idaes_estim.compiler.scaling import natural_scale, row_weights
from idaes_estim.compiler.slicing import Slice
from idaes_estim.compiler.structure import imbalance, left_over
from idaes_estim.compiler.system import System
from idaes_estim.errors import FlowsheetError, listing
from idaes_estim.model.kernel import column
from idaes_estim.model.linear import independent_rows
from idaes_estim.properties.ranges import states_out_of_range

# A variable that the open directions move by less than this share is settled, whatever the pattern says.
_RESPONSIVE = 1e-4


@dataclass(frozen=True)
class Start:
    values: dict[Address, float]
    open: set[Address]  # Those that the initial conditions do not settle.
    assumed: list[Address]  # Those among them that were held at their stored values.


def _refuse_parameters_of_the_start(sliced: Slice) -> None:
    """A parameter is a state, so no sensor could tell of one that has no effect after the first point."""
    reading = sliced.reading
    first = set(reading.leaves(reading.equations[reading.first]))
    later = set(reading.leaves(sliced.equations)) | sliced.in_tags
    timeless = [set(reading.leaves([sides])) for sides in reading.equations[None]]
    for tag, address in sliced.declared.parameters.items():
        reached = {address}
        while not reached & later and (
            more := {a for e in timeless if e & reached for a in e - reached if is_free(reading.element(a))}
        ):
            reached |= more
        if reached & first and not reached & later:
            raise FlowsheetError(
                f"parameters: {tag} ({name_of(address)}) is used at the first time point alone. Take it out "
                "of `parameters`, and give the estimator a `prior` on the variable that it starts. "
                "Row 0 of the estimator's `smooth` then estimates that start."
            )


class InitialProblem:
    """The equations at the first time point, together with those that have no time."""

    def __init__(self, sliced: Slice, physical: list[Address]) -> None:
        self._sliced, reading = sliced, sliced.reading
        _refuse_parameters_of_the_start(sliced)
        self._equations = reading.equations[reading.first] | reading.equations[None]
        leaves = reading.leaves(self._equations)
        states = [derivative.state for derivative in sliced.derivatives]
        for state in states:
            reading.identify(sliced.at(state, reading.first))
        wanted = [*leaves, *states, *sliced.known, *reading.initial_values.values()]
        elements = {a: reading.element(a, reading.first) for a in wanted}
        # An input that has a value is given, whether or not it is fixed.
        self._free = [
            address
            for address, element in elements.items()
            if is_free(element) and (address not in sliced.known or stored_value(element) is None)
        ]
        self._given = {a: sliced.constant(a, reading.first) for a in elements.keys() - set(self._free)}
        symbols = {address: ca.SX.sym("v") for address in self._free}
        residuals = reading.residuals(
            self._equations, lambda a: symbols[a] if a in symbols else ca.SX(self._given[a]), strict=False
        )
        rates = {derivative.rate for derivative in sliced.derivatives}
        lower, upper = np.reshape([bounds_of(elements[a]) for a in self._free], (-1, 2)).T
        self._system = System(
            ca.Function("start", [column(list(symbols.values()))], [column(residuals)]),
            [constraint.name for constraint in self._equations.values()],
            [elements[address].name for address in self._free],
            np.array([guess_for(elements[a], float(a not in rates)) for a in self._free]),
            np.ones(len(self._free)),
            lower,
            upper,
        )
        self._parts = imbalance(self._system.pattern)
        self._open = {self._free[i] for i in np.flatnonzero(self._parts.underdetermined_columns)}
        self._holdups_and_rates = rates | set(states)
        self._telling = dict.fromkeys(states, 100.0) | dict.fromkeys(physical, 1e4)
        self._unvalued = {address for address in self._free if stored_value(elements[address]) is None}
        for address in self._open & sliced.known.keys():
            sliced.constant(address, reading.first)

    def timeless(self) -> tuple[dict[Sides, Any], set[Address]]:
        """Equations with no time that the slice keeps, and variables with none that only the start sets.

        The first are those that settle their variables without help, so that these can follow a parameter.
        """
        reading = self._sliced.reading
        equations = list(reading.equations[None])
        rows = [i for i, sides in enumerate(self._equations) if sides in reading.equations[None]]
        columns = [i for i, address in enumerate(self._free) if None in reading.elements[address]]
        parts = imbalance(self._system.pattern[rows][:, columns])
        dropped = parts.spare_rows | parts.underdetermined_rows
        kept = {
            sides: reading.equations[None][sides]
            for sides, drop in zip(equations, dropped, strict=True)
            if not drop
        }
        unsettled = {self._free[i] for i in np.array(columns, dtype=int)[parts.underdetermined_columns]}
        return kept, (unsettled - self._open) | reading.initial_values.keys()

    def solve(self) -> Start:
        held, loose, guesses = self._held()
        system, parts = replace(self._system, values=guesses), self._parts
        assumed = [self._free[i] for i in held if self._free[i] in self._telling]
        free = np.setdiff1d(np.arange(len(self._free)), held)
        values = solve_square(system, np.flatnonzero(~parts.spare_rows), free) if len(free) else system.values
        if len(free) and not self._is_solved(values):
            values = solve_patiently(
                system, np.flatnonzero(~parts.spare_rows), free, values, self._zero_guesses()
            )
        self._check(values, free)
        known = self._given | dict(zip(self._free, values.tolist(), strict=True))
        known |= {
            constant: known[address] for constant, address in self._sliced.reading.initial_values.items()
        }
        return Start(known, {self._free[i] for i in loose}, assumed)

    def _held(self) -> tuple[Indices, Indices, Vector]:
        """The variables to hold, all those that are open, and values to hold and to start from.

        The pattern may call one open that is not, such as the last of some mole fractions. Holding that
        would leave only a root with no flow, so the numbers at a trial solution decide where there is one.
        """
        system, parts = self._system, self._parts
        rows, columns = map(np.flatnonzero, (parts.underdetermined_rows, parts.underdetermined_columns))
        reluctance = np.array(
            [
                1.0 if self._free[i] in self._unvalued else self._telling.get(self._free[i], 2.0)
                for i in columns
            ]
        )
        by_pattern = columns[left_over(system.pattern[rows][:, columns], reluctance)]
        passive = np.flatnonzero([address in self._holdups_and_rates for address in self._free])
        trial = solve_open(system, np.flatnonzero(~parts.spare_rows), passive) if len(rows) else None
        if trial is None:
            return by_pattern, columns, system.values
        jacobian = system.linearize(trial)[1] @ sparse.diags_array(natural_scale(system, trial))
        jacobian = sparse.csr_array(jacobian)[rows][:, columns]
        freedom = left_null_space((sparse.diags_array(row_weights(jacobian)) @ jacobian).T)
        tiers = [np.flatnonzero(reluctance == level) for level in np.unique(reluctance)[::-1]]
        chosen = independent_rows(freedom, tiers, np.empty((0, freedom.shape[1])), _RESPONSIVE)
        if len(chosen) != len(by_pattern):
            return by_pattern, columns, system.values
        stored = [i for i in columns[chosen] if self._free[i] in self._telling]
        trial = trial.copy()
        trial[stored] = system.values[stored]
        return columns[chosen], columns[np.linalg.norm(freedom, axis=1) > _RESPONSIVE], trial

    def _zero_guesses(self) -> Mask:
        """The variables with no stored value, which an Ipopt executable would start from zero."""
        return np.array([address in self._unvalued for address in self._free])

    def _is_solved(self, values: Vector) -> bool:
        errors = misfit(self._system.rescaled(natural_scale(self._system, values)), values)
        return not (errors[~self._parts.spare_rows] > 100 * SOLVED).any()

    def _check(self, values: Vector, free: Indices) -> None:
        system, parts, reading = self._system, self._parts, self._sliced.reading
        if outside := states_out_of_range(system.residual, [values]):
            raise FlowsheetError(
                f"at the first time point, {outside[0]} Check the fixed values and the guesses."
            )
        errors = misfit(system.rescaled(natural_scale(system, values)), values)
        if not self._is_solved(values):
            unvalued = [system.names[i] for i in free if self._free[i] in self._unvalued]
            cause = why_unsolved(system, values, np.flatnonzero(~parts.spare_rows), free, unvalued)
            raise FlowsheetError(f"the equations at the first time point could not be solved; {cause}")
        if (errors > 1e-5).any():
            surplus = [
                sides for sides, over in zip(self._equations, parts.overdetermined_rows, strict=True) if over
            ]
            fixed = [
                reading.element(address, reading.first).name
                for address in reading.leaves(surplus)
                if address in self._given
                and address in self._sliced.places
                and address not in self._sliced.known
            ]
            raise FlowsheetError(
                "too many initial conditions: they contradict "
                f"{listing(system.equations[i] for i in np.flatnonzero(errors > 1e-5))}. "
                + (
                    f"Unfix one of {listing(fixed)}."
                    if fixed
                    else "Deactivate it, or unfix a variable in it."
                )
            )

    def unvalued_states(self) -> list[str]:
        """States that have neither an initial condition nor a stored value."""
        alone = set(np.flatnonzero(self._system.pattern.sum(axis=0) == 0))
        return [name_of(a) for i, a in enumerate(self._free) if i in alone and a in self._unvalued]
