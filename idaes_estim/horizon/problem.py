"""Solving a horizon's Pyomo model again and again with new data."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pyomo.common.errors import ApplicationError, PyomoException
from pyomo.common.log import LoggingIntercept
from pyomo.common.modeling import unique_component_name
from pyomo.core import Constraint, Objective, Param, Var
from pyomo.core.base.component import Component, ComponentData
from pyomo.opt import SolverFactory

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.compiler.edits import unwatched
from idaes_estim.horizon.transcription import Transcription
from idaes_estim.model.machine.equations import built_once
from idaes_estim.solvers.interfaces import failure_of, solve_arguments
from idaes_estim.solvers.ipopt import WARM_START, InProcessIpopt
from idaes_estim.solvers.nlp import Iterate, Outcome, Program, active
from idaes_estim.solvers.stages import UNKNOWN, Hints
from idaes_estim.solvers.stagewise import Stagewise

_STOPPED = "user requested stop"
_IPOPT_OPTIONS = {"tol": 1e-8, "max_iter": 300}
# MUMPS spends most of its time scaling a problem that is scaled already.
_IN_PROCESS_OPTIONS = {"mumps_permuting_scaling": 0, "mumps_scaling": 0, "bound_relax_factor": 1e-10}


@dataclass(frozen=True)
class SolverChoice:
    """`solver` is None for the in-process one, and otherwise a Pyomo solver or its name."""

    solver: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    time_limit: float | None = None
    real_time: bool = False


class Problem:
    """A Pyomo model whose components have the sample as their first index, and its translation.

    Numbers go in and out through arrays. The Pyomo model is kept up to date, and is searched for the user's
    changes, only once it is `exposed`. `role` says whether a variable is free to choose, and the least that
    it can really be. The model's `objective` is the user's cost divided by `cost_scale`.
    """

    program: Program
    _own_data: Indices
    _seen: list[Any]

    def __init__(
        self,
        horizon: Transcription,
        choice: SolverChoice,
        role: Callable[[Any], tuple[bool, float]] | None = None,
        cost_scale: float = 1.0,
    ) -> None:
        self._role, self._cost_scale = role, cost_scale
        self.model, self._definitions, self.choice = horizon.model, horizon.definitions, choice
        self._observed, self._implied = horizon.observed, horizon.implied
        self._own_rows = active(self.model, Constraint)
        self.tree, self._later = horizon.tree, horizon.later
        self.iterations = 0  # Of all solves so far.
        self.exposed = choice.solver is not None
        self._own: list[Any] = []
        self._latest: Iterate | None = None
        self._extended = False
        self.searched = False  # Whether the last solve needed more than Newton's method from its guess.
        self.adopt(list(self.model.component_objects((Var, Param))))

    def adopt(self, components: Sequence[Component]) -> None:
        """Translate the model again, with these components among those that are set and read as arrays."""
        if self._own:
            self.program.write(self.program.stored().x, self._own_data)
        defined = {id(variable) for variable, _ in self._definitions}
        # Derivatives at an interval's start are in no equation.
        elements = (
            e
            for component in components
            if not hasattr(component, "get_state_var")
            for e in component.values()
        )
        self._own += [element for element in elements if id(element) not in defined]
        self.program = program = Program(
            self.model, self._own, self._definitions, list(self.model.term.values()), self._cost()
        )
        self._own_data = program.places([element for element in self._own if not element.is_variable_type()])
        self._foreign_data = np.setdiff1d(np.arange(len(program.data)), self._own_data)
        self._signature, self._places = self._structure(), dict[str, Indices]()
        self._views: dict[str, Matrix] = {}
        self._signed = self._seen  # Keeps the signature's expressions alive, whatever is seen later.
        self._later_x, self._later_rows = (
            _successors(self._later, program.variables),
            _successors(self._later, program.rows, program.sides),
        )
        for name in ("solver", "_cold", "_warm"):
            self.__dict__.pop(name, None)

    @built_once
    def solver(self) -> Stagewise:
        roles = [self._role(v) if self._role else (True, -np.inf) for v in self.program.variables]
        chosen, floors = (np.array(part) for part in zip(*roles, strict=True))
        return Stagewise(self.program, self.hints(chosen), floors)

    def hints(self, chosen: Mask | bool = True) -> Hints:
        """The states, and the variables that are not `chosen`, are matched with the other equations."""
        program = self.program
        hints = Hints.none(len(program.variables), len(program.rows))
        rows = {id(row): i for i, row in enumerate(program.rows) if program.equalities[i]}
        hints.spare_rows[[rows[id(row)] for row in self._own_rows if id(row) in rows]] = True
        hints.candidates[:] = np.logical_not(chosen)
        states = self.places("state")
        hints.candidates[states], hints.stages[states] = True, np.arange(len(states))[:, None]
        places = program.places([variable for variable, _, _ in self._implied])
        hints.stages[places] = [node for _, _, node in self._implied]
        hints.defining[places] = [rows.get(id(row), UNKNOWN) for _, row, _ in self._implied]
        hints.candidates[places] = hints.spare_rows[hints.defining[hints.defining != UNKNOWN]] = False
        return hints

    def expose(self) -> Any:
        if not self.exposed and self._latest is not None and self.fits(self._latest):
            self.program.write(self._latest.x, self._own_data)
        self.exposed = True
        return self.model

    def is_extended(self) -> bool:
        """Whether the user has added an equation or changed one."""
        return self.exposed and (self._extended or self._structure() != self._signature)

    def take_up_changes(self) -> None:
        """Call before the data of a solve are set."""
        if self.exposed:
            if self._structure() != self._signature:
                self._extended = True
                self.adopt([])
            self.program.read_bounds()
            self.program.read_data(self._foreign_data)

    def places(self, name: str) -> Indices:
        """Where a component's members are in x or in the data, shaped like its index."""
        if name not in self._places:
            component = self.model.component(name)
            shape = [len(subset) for subset in component.index_set().subsets()]
            self._places[name] = self.program.places(list(component.values())).reshape(shape)
        return self._places[name]

    def set(self, **values: ArrayLike) -> None:
        views = self._views
        for name, value in values.items():
            if name not in views:
                # A component's members are one after another.
                places = self.places(name)
                first = places.min(initial=len(self.program.data))
                views[name] = self.program.data[first : first + places.size].reshape(places.shape)
            views[name][...] = value

    def set_bounds(self, name: str, lower: Matrix, upper: Matrix) -> None:
        """On the model too, from which they are read again whenever it is translated."""
        places, program = self.places(name), self.program
        changed = (program.lower[places] != lower) | (program.upper[places] != upper)
        program.lower[places], program.upper[places] = lower, upper
        with unwatched():
            for i in places[changed].tolist():
                program.variables[i].bounds = float(program.lower[i]), float(program.upper[i])

    def guess_unknowns(self, guess: Iterate, row: int, z: Vector) -> None:
        """Put a point's z at one sample. A poor guess there could end on another root."""
        for name, places in self._observed.items():
            guess.x[self.places(f"{name}_unknown")[row]] = z[places]

    def fits(self, iterate: Iterate) -> bool:
        return len(iterate.x) == len(self._later_x) and len(iterate.on_rows) == len(self._later_rows)

    def shifted(self, iterate: Iterate) -> Iterate:
        """One sample on. The last sample's values are repeated."""
        x, rows = self._later_x, self._later_rows
        return Iterate(iterate.x[x], iterate.on_rows[rows], iterate.on_bounds[x])

    def solve(self, guess: Iterate, warm: bool, deadline: float | None = None, ipopt: bool = True) -> Outcome:
        """`warm` says that the guess is near a solution, and has multipliers.

        `deadline` is a time of `perf_counter`, by default the time limit from now. Without `ipopt`, the
        stage-wise solver has none behind it.
        """
        limit, self.searched = self.choice.time_limit, False
        if deadline is None:
            self.prepare()
            deadline = perf_counter() + (limit or np.inf)
        if self.choice.solver is not None:
            outcome = self._solve_outside(guess, deadline)
        else:
            outcome = self._solve_inside(guess, warm, deadline, ipopt)
        if not outcome.failure and not math.isfinite(outcome.iterate.x.dot(outcome.iterate.x)):
            outcome = Outcome(guess, "the solution is not finite")
        if outcome.failure and (perf_counter() > deadline or outcome.failure == _STOPPED):
            outcome = Outcome(outcome.iterate, f"time limit of {limit:g} s exceeded")
        self.keep(outcome.iterate)
        return outcome

    def prepare(self) -> None:
        """Under a time limit, build the solvers now, so that no solve has to."""
        if self.choice.time_limit is not None and self.choice.solver is None:
            _ = self.solver, self._cold, self._warm

    def keep(self, iterate: Iterate) -> None:
        """Make it the solution that the Pyomo model shows."""
        self._latest = iterate
        if self.exposed:
            with unwatched():
                self.program.write(iterate.x, self._own_data)

    def _solve_inside(self, guess: Iterate, warm: bool, deadline: float, ipopt: bool) -> Outcome:
        solver, options = self.solver, self.choice.options
        before = solver.iterations
        try:
            quick = warm and "max_iter" not in options
            if quick and (found := solver.newton(guess, self.choice.real_time, deadline)) is not None:
                return Outcome(found)
            self.searched = True
            # Options are Ipopt's, so a user who gives any gets Ipopt.
            if not (options and ipopt) and (found := solver.interior(guess, deadline)) is not None:
                return self._polished(Outcome(found), deadline)
            if not ipopt or perf_counter() > deadline:
                return Outcome(guess, "no convergence")
            other = self._warm if warm else self._cold
            outcome = other(guess, deadline)
            self.iterations += other.iterations
            # Rounding can stall Ipopt at the solution of a badly scaled problem.
            usable = not outcome.failure or "too small" in outcome.failure
            return self._polished(outcome, deadline) if usable else outcome
        finally:
            self.iterations += solver.iterations - before

    def _polished(self, outcome: Outcome, deadline: float) -> Outcome:
        polished = self.solver.polish(outcome.iterate, deadline)
        return outcome if polished is None else Outcome(polished)

    @cached_property
    def _cold(self) -> InProcessIpopt:
        return self._ipopt({"bound_push": 1e-4, "bound_frac": 1e-4, "mu_init": 1e-2})

    @cached_property
    def _warm(self) -> InProcessIpopt:
        # On a large problem a fresh start costs less than a warm one that has stalled.
        return self._ipopt(WARM_START | ({"max_iter": 50} if self.solver.is_large else {}))

    def _ipopt(self, start: Mapping[str, Any]) -> InProcessIpopt:
        options = {**_IPOPT_OPTIONS, **_IN_PROCESS_OPTIONS, **start, **self.choice.options}
        timed = self.choice.time_limit is not None
        return InProcessIpopt(self.program, options, timed)

    def _solve_outside(self, guess: Iterate, deadline: float) -> Outcome:
        program, choice, left = self.program, self.choice, deadline - perf_counter()
        if left <= 0:
            return Outcome(guess, _STOPPED)
        program.write(np.clip(guess.x, program.lower, program.upper), self._own_data)
        solver = SolverFactory(choice.solver) if isinstance(choice.solver, str) else choice.solver
        ipopt = {**_IPOPT_OPTIONS, "tol": 1e-10, "bound_push": 1e-6, "mu_init": 1e-4}
        options = {**(ipopt if choice.solver == "ipopt" else {}), **choice.options}
        if choice.solver == "ipopt" and left < np.inf:
            options["max_cpu_time"] = left
        limit = left if left < np.inf else None
        try:
            with LoggingIntercept(module="pyomo"), self._one_objective():
                results = solver.solve(self.model, **solve_arguments(solver, options, limit))
        except (ApplicationError, PyomoException, ValueError, RuntimeError, OSError) as error:
            return Outcome(guess, " ".join(str(error).split())[:200])
        if failure := failure_of(results):
            return Outcome(guess, failure)
        return Outcome(program.stored())

    def added_objectives(self) -> list[Any]:
        return [
            each for each in active(self.model, Objective) if each is not self.model.component("objective")
        ]

    def _cost(self) -> Any:
        """The sum of the active objectives, with the user's own brought to the scale of ours."""
        own = self.model.component("objective")
        return sum(
            int(each.sense) * each.expr / (1.0 if each is own else self._cost_scale)
            for each in active(self.model, Objective)
        )

    @contextmanager
    def _one_objective(self) -> Iterator[None]:
        """An executable takes only one."""
        if not self.added_objectives():
            yield
            return
        parts, total = active(self.model, Objective), Objective(expr=self._cost())
        for part in parts:
            part.deactivate()
        self.model.add_component(unique_component_name(self.model, "total"), total)
        try:
            yield
        finally:
            self.model.del_component(total)
            for part in parts:
                part.activate()

    def _structure(self) -> list[Any]:
        """What changes when a user adds, replaces or deactivates an equation, or fixes their own variable."""
        items = active(self.model, Constraint) + active(self.model, Objective)
        program = self.program
        foreign = (
            program.variables[len(self._own) - len(self._own_data) :]
            + program.parameters[len(self._own_data) :]
        )
        self._seen = [item.expr for item in items]  # Held, so that their ids cannot be used again.
        return [*map(id, self._seen), *(e.is_variable_type() and e.fixed for e in foreign)]


def sample_key(element: ComponentData) -> tuple[str, Any, tuple[Any, ...]]:
    """An element's component, its first index, and the rest of its index."""
    index = element.index()
    first, *rest = index if isinstance(index, tuple) else (index,)
    return element.parent_component().local_name, first, tuple(rest)


def _successors(
    later_index: Callable[[str, int], int],
    elements: Sequence[ComponentData],
    sides: Sequence[int] | None = None,
) -> Indices:
    """For each element the place of the same one a sample later, or else its own."""
    keys: list[Any] = [(*sample_key(element), sides[i] if sides else 0) for i, element in enumerate(elements)]
    places = {key: i for i, key in enumerate(keys)}
    later = (
        places.get((name, later_index(name, k), *rest), i) if isinstance(k, int) else i
        for i, (name, k, *rest) in enumerate(keys)
    )
    return np.fromiter(later, dtype=int, count=len(keys))
