"""The control problem solved by collocation: its guesses, its solves, and the check on their results."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.control.formulation import Formulation
from idaes_estim.control.integers import Node, WholeNumbers
from idaes_estim.control.intervals import advance
from idaes_estim.control.problem import ControlProblem, Layout
from idaes_estim.control.request import Request, TerminalCost
from idaes_estim.control.setting import ControlSetting
from idaes_estim.control.steady_target import SteadyTarget, conserved_inventories
from idaes_estim.errors import EvaluationError
from idaes_estim.horizon.interval import LARGEST_EXACTING, Discretisation, Interval, choose_interval
from idaes_estim.horizon.problem import Problem, SolverChoice
from idaes_estim.horizon.tree import Tree
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.machine.equations import BUILDING
from idaes_estim.solvers.nlp import Iterate, Outcome

# There is no time to build under a time limit, so up to this many limits times samples join from the start.
_MOST_JOINED_AT_ONCE = 200
# Collocation has lost the plant past this error in a scaled state, plus this share of its first change.
_LOST = 0.02
# A warm solve whose scaled states change by less than this in the first interval is not checked for that.
_CALM = 0.2
# The search for whole numbers gets this many variables times solves, within these numbers of solves.
_BRANCHING_WORK, _FEWEST_BRANCHES, _MOST_BRANCHES = 3e5, 16, 240


class Collocation:
    """In one choice of states. With an economic objective it also has the steady problem."""

    def __init__(self, parts: Formulation, chart: Chart, setting: ControlSetting) -> None:
        model, goals, scales, limits = parts.model, parts.goals, parts.scales, parts.limits
        self._model, self._setting, self._goals = model, setting, goals
        self._limits, self._soft, self._tree = limits, parts.soft, parts.tree
        self._unit = scales.inputs[goals.manipulated]
        self._decided = parts.tree.depths[: parts.tree.n_decisions]
        self._interval = choose_interval(model, chart, setting.discretisation, setting.longest_span, True)
        if parts.stagger.n_parts > 1:
            scheme = self._interval.scheme
            self._interval = Interval(
                chart, replace(scheme, elements=scheme.elements * parts.stagger.n_parts)
            )
        build = partial(ControlProblem, chart, goals, scales, parts.soft, self._interval.scheme)
        settles = setting.settle is not False and bool(goals.gains.any())
        layout = Layout(
            parts.tree, setting.moves, bool(setting.schedules["end_time"]), settles, stagger=parts.stagger
        )
        self.control = build(setting.solver, layout, model.variables.lower[chart.states] / chart.scale)
        self._controls, self._target = [self.control], None
        if settles:
            layout = Layout(Tree(1), inventories=conserved_inventories(model, chart))
            self._controls.append(steady := build(SolverChoice(time_limit=setting.solver.time_limit), layout))
            self._target = SteadyTarget(model, goals, scales, steady, always=bool(setting.settle))
        # There may be hundreds of limits, so each joins the problem only once a plan has broken it.
        self._waiting = np.ones(len(limits.scale), dtype=bool)
        if (
            setting.solver.time_limit
            and 0 < len(limits.scale) * parts.tree.n_intervals <= _MOST_JOINED_AT_ONCE
        ):
            self.join(self._waiting.copy())
        self._prepared_for: Matrix | None = None

    def forget(self) -> None:
        if self._target is not None:
            self._target.forget()

    def prepare(self, request: Request) -> None:
        """Do all building that is due."""
        self.control.problem.take_up_changes()
        if (bounds := request.aims.bounds) is not self._prepared_for:
            self._prepared_for, missing = bounds, ~self.control.built
            missing[:, self._soft.of_flowsheet] = False
            missing[:, : bounds.shape[2]] &= np.isfinite(bounds).any(axis=1)
            for control in self._controls if missing.any() else ():
                control.add_bounds(missing)
        for control in self._controls:
            control.problem.prepare()

    def is_plain(self) -> bool:
        """Whether the user has left it so that a plan from shooting solves it too."""
        solver = self._setting.solver
        return (
            solver.solver is None
            and "max_iter" not in solver.options
            and not self.control.problem.is_extended()
        )

    def solve(self, request: Request, last: Iterate | None, deadline: float, ipopt: bool) -> Outcome:
        """From the last solution if there is one, and else or failing that from the plant left to itself."""
        problem = self.control.problem
        outcome = None
        if last is not None:
            outcome = problem.solve(last, True, deadline, ipopt)
            if not outcome.failure and not problem.searched:
                first_change = (
                    outcome.iterate.x[problem.places("state")[1]] - request.branched(0, request.start).x
                )
                if np.abs(first_change).max() < _CALM:
                    return outcome
        if outcome is None or (outcome.failure and ipopt):
            held = self._held(request)[self._decided]
            outcome = problem.solve(self._guess(problem, request, held, deadline), False, deadline, ipopt)
        return self._checked(request, outcome)

    def solve_from(
        self, request: Request, inputs: Matrix, path: Sequence[Point], deadline: float, ipopt: bool
    ) -> Outcome:
        """From a plan that the plant can follow, with its points."""
        guess = self._guess(self.control.problem, request, inputs, deadline, path)
        return self._checked(request, self.control.problem.solve(guess, False, deadline, ipopt))

    def passed_limits(self, request: Request, inputs: Matrix, states: Matrix) -> tuple[Vector, Mask]:
        """How far a plan passes each of the flowsheet's limits, and those that must therefore `join`."""
        bounds = request.soft_bounds[:, :, self._soft.of_flowsheet]
        if not self._tree.is_chain:
            inputs, bounds = inputs[self._tree.parents], bounds[:, self._tree.depths[1:] - 1]
        passed = self._limits.excess(request.start, states[1:], inputs, bounds)
        return passed, (passed > self._limits.tolerance) & self._waiting

    def _held(self, request: Request) -> Matrix:
        held, chosen = request.inputs.copy(), self._goals.manipulated
        held[:, chosen] = held[:, chosen].clip(*request.input_bounds)
        return held

    def _checked(self, request: Request, outcome: Outcome) -> Outcome:
        """Collocation can converge on a path that the plant would not take, as when a reactor ignites."""
        if outcome.failure or self._setting.discretisation != Discretisation():
            return outcome
        inputs, states = self.read(request, outcome.iterate)
        with suppress(EvaluationError):
            span = float(request.aims.spans[0])
            for k in np.flatnonzero(self._tree.parents == 0).tolist():
                start, planned = request.branched(k, request.start), states[k + 1]
                end = advance(self._model, start, inputs[0], span, request.lags).x + span * request.drift
                share = _LOST if len(end) <= LARGEST_EXACTING else 10 * _LOST
                if (np.abs(end - planned) > _LOST + share * np.abs(planned - start.x)).any():
                    return Outcome(outcome.iterate, "the discretised model does not follow the plant")
        return outcome

    def branch(
        self, request: Request, numbers: WholeNumbers, relaxed: Iterate, deadline: float
    ) -> Iterate | None:
        """The best plan that is found with whole numbers for the integer inputs."""
        problem = self.control.problem

        def node(bounds: Matrix, iterate: Iterate) -> Node:
            plan = iterate.x[problem.places("scaled_input")] * self._unit
            return Node(bounds, plan, problem.program.cost(iterate.x), iterate)

        def solve(bounds: Matrix, parent: Node) -> Node | None:
            if ((bounds[0] <= parent.plan + 1e-9) & (parent.plan - 1e-9 <= bounds[1])).all():
                return replace(parent, bounds=bounds)
            if perf_counter() > deadline:
                return None
            self.control.bound_inputs(bounds)
            outcome = problem.solve(parent.iterate, True, deadline)
            return None if outcome.failure else node(bounds, outcome.iterate)

        work = _BRANCHING_WORK / len(relaxed.x) if self._setting.solver.solver is None else 0
        budget = int(np.clip(work, _FEWEST_BRANCHES, _MOST_BRANCHES))
        best = numbers.search(node(numbers.bounds, relaxed), solve, budget)
        if best is None or self._checked(request, Outcome(best.iterate)).failure:
            return None
        problem.keep(best.iterate)
        return best.iterate

    def read(self, request: Request, iterate: Iterate) -> tuple[Matrix, Matrix]:
        problem, inputs = self.control.problem, request.inputs[self._decided]
        inputs[:, self._goals.manipulated] = iterate.x[problem.places("scaled_input")] * self._unit
        return inputs, iterate.x[problem.places("state")]

    def join(self, joining: Mask) -> None:
        sides = np.zeros_like(self.control.built)
        sides[:, self._soft.of_flowsheet] = self._limits.sides & joining
        with BUILDING:
            for control in self._controls:
                control.add_bounds(sides, self._limits.quantities.select(np.flatnonzero(joining)))
        self._waiting[joining] = False

    def _guess(
        self, problem: Problem, request: Request, inputs: Matrix, deadline: float, path: Sequence[Point] = ()
    ) -> Iterate:
        """The variables under each decision's inputs. Intervals start on the `path`, if there is one."""
        guess, tree, steady = problem.program.stored(), problem.tree, problem is not self.control.problem
        guess.x[problem.places("scaled_input")] = inputs[:, self._goals.manipulated] / self._unit
        points, values, stuck = [request.start], None, False
        quick = deadline < np.inf or (request.start.chart.can_change_phase and self.is_plain())
        for k, places in enumerate(self._interval.places_in(problem, tree.n_intervals)):
            parent = tree.parents[k]
            point, u = (path or points)[parent], inputs[parent]
            point = point if steady else request.branched(k, point)
            try:
                if perf_counter() < deadline and not stuck:
                    span = float(request.aims.spans[tree.depths[parent]])
                    values, end = self._interval.solve(point, u, span, quick)
                    point = self._goals.quantities.values(Point(point.chart, end, point.z, u))[0]
            except EvaluationError:
                stuck = not path  # Left alone the plant may run away, where the controller could hold it.
            if values is not None:
                guess.x[places] = values
            problem.guess_unknowns(guess, k, point.z)
            points.append(point)
        guess.x[problem.places("state")] = [point.x for point in path or points]
        if path:
            lower, upper = problem.program.lower, problem.program.upper
            guess.on_bounds[:] = 1.0 * (guess.x >= upper - 1e-7) - 1.0 * (guess.x <= lower + 1e-7)
        return guess

    def aim(self, request: Request, deadline: float) -> tuple[TerminalCost | None, list[str]]:
        """Set the terminal cost from the best steady state under the horizon's last conditions."""
        if self._target is None:
            return None, []
        problem, steady = self.control.problem, self._target.control.problem

        def solve(guess: Iterate | None) -> Iterate:
            self._controls[1].set(request)
            outcome = None if guess is None else steady.solve(guess, True, deadline)
            if outcome is None or outcome.failure:
                held = self._held(request)[-1:]
                outcome = steady.solve(self._guess(steady, request, held, deadline), False, deadline)
            if outcome.failure:
                raise EvaluationError(outcome.failure)
            return outcome.iterate

        # The steady problem does not know of an added objective, and would pull against it.
        added = problem.exposed and problem.added_objectives()
        terminal, note = (None, "") if added else self._target.terminal_cost(request, solve)
        problem.set(**(vars(terminal) if terminal else {"price": 0.0, "curvature": 0.0, "pull": 0.0}))
        return terminal, [note] if note else []
