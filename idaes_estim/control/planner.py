"""Solving the control problem from one sample to the next, in one choice of states."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

import casadi as ca
import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.control.integers import Node, WholeNumbers
from idaes_estim.control.plateau import leave_plateau, on_plateau
from idaes_estim.control.problem import ControlProblem, Layout
from idaes_estim.control.request import Goals, Multipliers, Request, Scales, TerminalCost
from idaes_estim.control.setting import ControlSetting
from idaes_estim.control.shooting import (
    MOST_ITERATIONS,
    Formulation,
    Rollout,
    Shooting,
    advance,
    prepare_shooting,
)
from idaes_estim.control.steady_target import SteadyTarget, conserved_inventories
from idaes_estim.errors import EvaluationError
from idaes_estim.horizon.interval import LARGEST_EXACTING, Discretisation, choose_interval
from idaes_estim.horizon.problem import Problem, SolverChoice
from idaes_estim.horizon.tree import Tree
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.kernel import jacobian, pick
from idaes_estim.model.machine.equations import BUILDING, MachineFunction
from idaes_estim.solvers.nlp import Iterate, Outcome

# Collocation gets this share of a time limit, and shooting ends at the second, which leaves time to return.
_COLLOCATION_SHARE, _SHOOTING_SHARE = 0.6, 0.95
# There is no time to build under a time limit, so up to this many limits times samples join from the start.
_MOST_JOINED_AT_ONCE = 200
# Collocation has lost the plant past this error in a scaled state, plus this share of its first change.
_LOST = 0.02
# A warm solve whose scaled states change by less than this in the first interval is not checked for that.
_CALM = 0.2
# An input whose scaled slopes add up to less than this has none, and is tried at these distances.
_FLAT, _PROBES = 1e-7, (0.03, -0.03, 0.3, -0.3, 1.0, -1.0)
# Shooting follows the true plant, which passes a bound by a little where the plan only touches it.
_NOTICED_BY_SHOOTING = 1e-4
# The search for whole numbers gets this many variables times solves, within these numbers of solves.
_BRANCHING_WORK, _FEWEST_BRANCHES, _MOST_BRANCHES = 3e5, 16, 240
_MOST_RAISES, _LAST_RESORT_ITERATIONS = 2, 5

Standbys = Callable[[], list[Matrix]]


@dataclass(frozen=True)
class Solution:
    """The inputs of each decision, and the states at each node. With a `failure` it is only the best found.

    `excess` is how far it passes each soft bound, in units of its scale. `cost` is scaled.
    """

    inputs: Matrix
    states: Matrix
    excess: Vector
    cost: Callable[[], float]
    multipliers: Callable[[], Multipliers | None]
    notes: Sequence[str] = ()
    failure: str = ""


class Planner:
    """Solves by collocation, and by shooting where that fails."""

    def __init__(self, parts: Formulation, chart: Chart, setting: ControlSetting) -> None:
        model, goals, scales, limits = parts.model, parts.goals, parts.scales, parts.limits
        self._parts, self._model, self._setting, self._goals = parts, model, setting, goals
        self._limits, self._soft, self._tree = limits, parts.soft, parts.tree
        self._unit, self._decided = (
            scales.inputs[goals.manipulated],
            parts.tree.depths[: parts.tree.n_decisions],
        )
        self._has_integers = bool(goals.integer[goals.manipulated].any())
        self._interval = choose_interval(model, chart, setting.discretisation, setting.longest_span, True)
        build = partial(ControlProblem, chart, goals, scales, parts.soft, self._interval.scheme)
        settles = setting.settle is not False and bool(goals.gains.any())
        layout = Layout(parts.tree, setting.moves, bool(setting.schedules["end_time"]), settles)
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
            self._join(self._waiting.copy())
        if setting.solver.time_limit:
            prepare_shooting(model, chart.anchor, [goals.quantities, limits.quantities])
        self._input_effects = _input_effects(chart, goals, scales)
        self._searches: list[Shooting] = []
        self._prepared_for: Matrix | None = None
        self._iterations_before = 0
        self.forget()

    def forget(self) -> None:
        self._last: Iterate | None = None
        self._shot: Matrix | None = None  # The last plan, if it came from shooting.
        self._shots = 0  # The number of samples in a row that have needed it.
        self._in_step = True  # Whether the last plan's intervals were single samples, to be shifted by one.
        if self._target is not None:
            self._target.forget()

    def prepare(self, request: Request) -> None:
        """Do all building that is due, which is not held against the time limit."""
        self.control.problem.take_up_changes()
        if (bounds := request.aims.bounds) is not self._prepared_for:
            self._prepared_for, missing = bounds, ~self.control.built
            missing[:, self._soft.of_flowsheet] = False
            missing[:, : bounds.shape[2]] &= np.isfinite(bounds).any(axis=1)
            for control in self._controls if missing.any() else ():
                control.add_bounds(missing)
        for control in self._controls:
            control.problem.prepare()
        self._searches, self._iterations_before = [], self.control.problem.iterations

    def iterations(self) -> int:
        """Of all solvers, since `prepare`."""
        by_shooting = sum(search.iterations for search in self._searches)
        return self.control.problem.iterations - self._iterations_before + by_shooting

    def plan(self, request: Request, started: float, standbys: Standbys) -> Solution:
        """Raises `EvaluationError` if there is no plan, or none that is safer than the first standby.

        `started` is a time of `perf_counter`. `standbys` gives the inputs that would otherwise be applied.
        """
        problem, soft = self.control.problem, self._soft
        if self._last is not None and not problem.fits(self._last):
            self._last = None
        if self._last is not None and self._in_step:
            self._last = problem.shifted(self._last)
        if self._shot is not None and self._in_step:
            later = self._tree.successors
            self._shot = self._shot[np.where(later < len(later), later, np.arange(len(later)))]
        self._in_step = request.aims.longest_span <= 1
        solution = self._solve(request, started, standbys)
        for _ in range(_MOST_RAISES if soft.is_ranked else 0):
            broken = solution.excess > soft.tolerance
            if solution.failure or not broken.any() or (multipliers := solution.multipliers()) is None:
                break
            binding = broken | (multipliers.soft.sum(axis=(0, 1)) * soft.scale > 1e-6)
            if (penalties := soft.raised(request.penalties, broken, binding)) is None:
                break
            request, highest = replace(request, penalties=penalties), penalties > request.penalties
            kept = self._last, self._shot
            with suppress(EvaluationError):
                other = self._solve(request, started, standbys)
                if not other.failure and other.excess[highest].sum() < 0.99 * solution.excess[highest].sum():
                    solution = other
                    continue
            self._last, self._shot = kept
            break
        return solution

    def instead_of_holding(self, request: Request, held: Matrix) -> Solution | None:
        """A safer plan, if these inputs would do harm. It heeds no deadline and no added constraint."""
        search = self._shooting(request, None, np.inf)
        standing = search.best_of([held[:, self._goals.manipulated]])
        other = search.best_of(search.extremes())
        if (start := min(filter(None, [standing, other]), key=lambda r: r.cost, default=None)) is None:
            return None
        best = search.improve(start, _LAST_RESORT_ITERATIONS)[0]
        # The scaled cost of a sample is about one where the plant is as far off as the inputs can reach.
        if (
            standing is None
            or standing.violation > 1.01 * best.violation + 1
            or standing.cost > best.cost + len(held)
        ):
            return self._from_shooting(search, request, best, False, "")
        return None

    def _shooting(self, request: Request, terminal: TerminalCost | None, deadline: float) -> Shooting:
        self._searches.append(Shooting(self._parts, request, terminal, deadline))
        return self._searches[-1]

    def _solve(self, request: Request, started: float, standbys: Standbys) -> Solution:
        problem, limit = self.control.problem, self._setting.solver.time_limit or np.inf
        deadline, chosen = started + _COLLOCATION_SHARE * limit, self._goals.manipulated
        last, shot, self._last, self._shot = self._last, self._shot, None, None
        while True:
            terminal, notes = self._aim(request, deadline)
            self.control.set(request)
            shooting = partial(self._shooting, request, terminal, started + _SHOOTING_SHARE * limit)
            outcome = self._collocate(request, last, deadline) if shot is None else None
            if outcome is None or outcome.failure:
                failure = outcome.failure if outcome else ""
                rescued = self._rescue(shooting(), request, shot, standbys, failure, deadline)
                if isinstance(rescued, Solution):
                    return rescued
                outcome = rescued
            iterate = outcome.iterate
            inputs, states = self._read(request, iterate)
            if (better := self._where_slopes_miss(shooting, request, inputs, states)) is not None:
                rescued = self._finish(shooting(), request, better, standbys, "", deadline)
                if isinstance(rescued, Solution):
                    return rescued
                iterate = rescued.iterate
                inputs, states = self._read(request, iterate)
            relaxed = iterate
            if self._has_integers:
                if (whole := self._branch(request, relaxed, deadline)) is None:
                    return self._rounded_by_shooting(shooting(), request, inputs)
                iterate, (inputs, states) = whole, self._read(request, whole)
            bounds = request.soft_bounds[:, :, self._soft.of_flowsheet]
            if self._tree.is_chain:
                passed = self._limits.excess(request.start, states[1:], inputs, bounds)
            else:
                by_interval = inputs[self._tree.parents], bounds[:, self._tree.depths[1:] - 1]
                passed = self._limits.excess(request.start, states[1:], *by_interval)
            if not (joining := (passed > self._limits.tolerance) & self._waiting).any():
                break
            if limit < np.inf and not problem.is_extended():
                search = shooting()
                best = search.best_of([inputs[:, chosen], *(plan[:, chosen] for plan in standbys())])
                if best is None:
                    raise EvaluationError(self._late())
                return self._from_shooting(search, request, *search.improve(best), "")
            self._join(joining)
            last = shot = None
        self._last, self._shots = relaxed, 0
        excess = self.control.excess(iterate)
        excess[self._soft.of_flowsheet] = passed
        cost = partial(problem.program.cost, iterate.x, problem.program.data.copy())
        multipliers: Callable[[], Multipliers | None] = self.control.multipliers(iterate)
        if self._setting.solver.solver is not None:  # An executable's are not read back.
            multipliers = partial(self._multipliers_by_shooting, request, terminal, inputs)
        return Solution(inputs, states, excess, cost, multipliers, notes)

    def _multipliers_by_shooting(
        self, request: Request, terminal: TerminalCost | None, inputs: Matrix
    ) -> Multipliers | None:
        if self.control.problem.is_extended():
            return None
        search, plan = Shooting(self._parts, request, terminal, np.inf), inputs[:, self._goals.manipulated]
        search.bounds = self._whole_numbers(request).rounded(plan, search.bounds)[1]
        return search.multipliers(plan)

    def _whole_numbers(self, request: Request) -> WholeNumbers:
        return WholeNumbers(self._goals, self._tree, self._setting.moves, request)

    def _branch(self, request: Request, relaxed: Iterate, deadline: float) -> Iterate | None:
        """The best plan that is found with whole numbers for the integer inputs."""
        problem, numbers = self.control.problem, self._whole_numbers(request)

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

    def _rounded_by_shooting(self, search: Shooting, request: Request, inputs: Matrix) -> Solution:
        failure, search.deadline, deadline = "no plan with whole numbers was found", np.inf, search.deadline
        if self.control.problem.is_extended() or not (
            start := search.roll_out(inputs[:, self._goals.manipulated])
        ):
            raise EvaluationError(failure)
        search.deadline = deadline
        return self._from_shooting(search, request, start, self._may_shoot(), failure)

    def _collocate(self, request: Request, last: Iterate | None, deadline: float) -> Outcome:
        """From the last solution if there is one, and else or failing that from the plant left to itself."""
        problem = self.control.problem
        ipopt = not self._ipopt_is_slow(request) or not self._may_shoot()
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

    def _held(self, request: Request) -> Matrix:
        held, chosen = request.inputs.copy(), self._goals.manipulated
        held[:, chosen] = held[:, chosen].clip(*request.input_bounds)
        return held

    def _checked(self, request: Request, outcome: Outcome) -> Outcome:
        """Collocation can converge on a path that the plant would not take, as when a reactor ignites."""
        if outcome.failure or self._setting.discretisation != Discretisation():
            return outcome
        inputs, states = self._read(request, outcome.iterate)
        with suppress(EvaluationError):
            span = float(request.aims.spans[0])
            for k in np.flatnonzero(self._tree.parents == 0).tolist():
                start, planned = request.branched(k, request.start), states[k + 1]
                end = advance(self._model, start, inputs[0], span).x + span * request.drift
                share = _LOST if len(end) <= LARGEST_EXACTING else 10 * _LOST
                if (np.abs(end - planned) > _LOST + share * np.abs(planned - start.x)).any():
                    return Outcome(outcome.iterate, "the discretised model does not follow the plant")
        return outcome

    def _may_shoot(self) -> bool:
        """Whether a plan from shooting solves the problem as the user has posed it."""
        solver = self._setting.solver
        return (
            solver.solver is None
            and "max_iter" not in solver.options
            and not self.control.problem.is_extended()
        )

    def _rescue(
        self,
        search: Shooting,
        request: Request,
        shot: Matrix | None,
        standbys: Standbys,
        failure: str,
        deadline: float,
    ) -> Outcome | Solution:
        chosen = self._goals.manipulated
        starts = [plan[:, chosen] for plan in standbys()]
        best = search.best_of(starts if shot is None else [shot[:, chosen]])
        if best is None or best.violation > 0:
            other = search.best_of([*(() if shot is None else starts), *search.extremes()])
            best = other if best is None or (other is not None and other.cost < best.cost) else best
        if best is None:
            raise EvaluationError(failure or "the model cannot be followed over the horizon")
        best = leave_plateau(search, self._goals, best) or best
        return self._finish(search, request, best, standbys, failure, deadline)

    def _finish(
        self,
        search: Shooting,
        request: Request,
        start: Rollout,
        standbys: Standbys,
        failure: str,
        deadline: float,
    ) -> Outcome | Solution:
        """Shoot from `start`, and hand the result back to collocation, whose later steps are far cheaper."""
        problem, may_shoot = self.control.problem, self._may_shoot()
        best, converged = search.improve(
            start, int(self._setting.solver.options.get("max_iter", MOST_ITERATIONS))
        )
        converged, self._shots = converged and search.is_exact, self._shots + 1
        # Where collocation has just failed it will often fail again, so it is tried less and less often.
        due = (
            self._shots in (2, 4)
            or self._shots % 8 == 0
            or (self._shots == 1 and not problem.solver.is_large)
        )
        if perf_counter() < deadline and (due or not (may_shoot and converged)):
            guess = self._guess(problem, request, best.inputs, deadline, best.points)
            ipopt = not (may_shoot and converged and self._ipopt_is_slow(request))
            outcome = self._checked(request, problem.solve(guess, False, deadline, ipopt))
            failure = outcome.failure or failure
            if not outcome.failure:
                if not may_shoot:
                    return outcome
                polished = search.best_of(
                    [self._read(request, outcome.iterate)[0][:, self._goals.manipulated]]
                )
                if polished is not None and polished.cost < best.cost + 0.05 * abs(best.cost) + 0.01:
                    return outcome
        if may_shoot:
            return self._from_shooting(search, request, best, converged, failure)
        standby = search.best_of([standbys()[0][:, self._goals.manipulated]])
        if problem.is_extended() and standby is not None and standby.violation <= 1.01 * best.violation + 1:
            raise EvaluationError(failure or self._late())
        solution = self._from_shooting(search, request, best, False, failure)
        self._shot = None
        return solution

    def _from_shooting(
        self, search: Shooting, request: Request, best: Rollout, converged: bool, failure: str
    ) -> Solution:
        self._shot, chosen = best.inputs, self._goals.manipulated
        if self._has_integers:
            plan, search.bounds = self._whole_numbers(request).rounded(best.inputs[:, chosen], search.bounds)
            deadline, search.deadline = search.deadline, np.inf  # A plan with fractions is of no use.
            if (rounded := search.roll_out(plan)) is None:
                raise EvaluationError("no plan with whole numbers was found")
            search.deadline = deadline
            best, settled = search.improve(rounded)
            converged = converged and settled
        if converged and search.is_exact:
            failure = ""
        else:
            failure = self._late() if self._setting.solver.time_limit else failure or "no convergence"
        excess = search.worst_excess(best)
        excess[excess <= _NOTICED_BY_SHOOTING] = 0.0
        multipliers = _unknown if failure else partial(search.multipliers, best.inputs[:, chosen])
        return Solution(best.inputs, best.states, excess, partial(float, best.cost), multipliers, (), failure)

    def _late(self) -> str:
        return f"time limit of {self._setting.solver.time_limit or 0:g} s exceeded"

    def _where_slopes_miss(
        self, shooting: Callable[[], Shooting], request: Request, inputs: Matrix, states: Matrix
    ) -> Rollout | None:
        """A better plan at some distance, if an input or a tracked quantity has no slope under this one."""
        if (flat := self._flat(request, inputs[0])) is not None:
            return self._off_the_flat(shooting(), inputs, flat)
        if request.start.chart.can_change_phase:
            with suppress(EvaluationError):
                end = Point(request.start.chart, states[-1], request.start.z, inputs[-1])
                if len(on_plateau(self._goals, end)):
                    here = (search := shooting()).best_of([inputs[:, self._goals.manipulated]])
                    return here and leave_plateau(search, self._goals, here)
        return None

    def _ipopt_is_slow(self, request: Request) -> bool:
        """Beside shooting: on a large problem, and where it may search in vain across a saturation line."""
        return self.control.problem.solver.is_large or request.start.chart.can_change_phase

    def _flat(self, request: Request, u: Vector) -> Mask | None:
        """The inputs that have no slope, as u**2 has none at zero, if there are any."""
        effects = self._input_effects(np.concatenate([request.start.x, request.start.z]), u)
        if not min(effects.tolist()) < _FLAT:
            return None
        flat = (effects < _FLAT) & request.aims.free
        return flat if flat.any() else None

    def _off_the_flat(self, search: Shooting, inputs: Matrix, flat: Mask) -> Rollout | None:
        """No solver that follows slopes can tell such a point from an optimum, so some distance is tried."""
        plan = inputs[:, self._goals.manipulated]
        here = search.best_of([plan])
        if here is None or (here.cost < 1e-9 and not len(self._goals.gained)):
            return None
        best = search.best_of(plan + distance * self._unit * flat for distance in _PROBES)
        return best if best is not None and best.cost < here.cost - 1e-6 * abs(here.cost) else None

    def _read(self, request: Request, iterate: Iterate) -> tuple[Matrix, Matrix]:
        problem, inputs = self.control.problem, request.inputs[self._decided]
        inputs[:, self._goals.manipulated] = iterate.x[problem.places("scaled_input")] * self._unit
        return inputs, iterate.x[problem.places("state")]

    def _join(self, joining: Mask) -> None:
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
        quick = deadline < np.inf or (request.start.chart.can_change_phase and self._may_shoot())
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

    def _aim(self, request: Request, deadline: float) -> tuple[TerminalCost | None, list[str]]:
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


def _unknown() -> None:
    """The multipliers of a plan that is no optimum."""


def _input_effects(chart: Chart, goals: Goals, scales: Scales) -> MachineFunction:
    """For each manipulated input, the sum of its scaled slopes in the equations and the goals."""
    x, z, u = chart.symbols
    f, g = chart.equations(x, z, u, ca.SX.zeros(u.numel()))
    counted = np.isin(np.arange(len(goals.quantities)), np.append(goals.tracked, goals.gained))
    y = chart.express(goals.quantities.quantities) * ca.DM(counted / scales.quantities)
    slopes = ca.sum1(ca.fabs(jacobian(ca.vertcat(f, g, y), u))).T * ca.DM(scales.inputs)
    # An input that moves the states by its change has an effect that these slopes do not show.
    return MachineFunction.of(
        ca.vertcat(x, z), u, ca.densify(pick(slopes + ca.DM(1.0 * chart.jumps), goals.manipulated))
    )
