"""Finding a plan at each sample, in one choice of states: which method to try when, and what to keep."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from idaes_estim.arrays import Matrix
from idaes_estim.control.collocation import Collocation
from idaes_estim.control.formulation import Formulation
from idaes_estim.control.integers import WholeNumbers
from idaes_estim.control.plateau import Plateaus, leave_plateau
from idaes_estim.control.request import Multipliers, Request, Solution, TerminalCost
from idaes_estim.control.setting import ControlSetting
from idaes_estim.control.shooting import (
    MOST_ITERATIONS,
    Rollout,
    Shooting,
    prepare_shooting,
)
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Chart
from idaes_estim.solvers.nlp import Iterate, Outcome

# Collocation gets this share of a time limit, and shooting ends at the second, which leaves time to return.
_COLLOCATION_SHARE, _SHOOTING_SHARE = 0.6, 0.95
# Shooting follows the true plant, which passes a bound by a little where the plan only touches it.
_NOTICED_BY_SHOOTING = 1e-4
# A scaled objective below this has too little to gain from passing a bound, against the penalty.
_MODEST_COST = 100.0
_MOST_RAISES, _LAST_RESORT_ITERATIONS = 4, 5

Standbys = Callable[[], list[Matrix]]


class Planner:
    """Solves by collocation, and by shooting where that fails."""

    def __init__(self, parts: Formulation, chart: Chart, setting: ControlSetting) -> None:
        model, goals, scales, limits = parts.model, parts.goals, parts.scales, parts.limits
        self._parts, self._setting, self._goals = parts, setting, goals
        self._soft, self._tree = parts.soft, parts.tree
        self._has_integers = bool(goals.integer[goals.manipulated].any())
        self._collocation = Collocation(parts, chart, setting)
        self.control = self._collocation.control
        if setting.solver.time_limit:
            prepare_shooting(model, chart.anchor, [goals.quantities, limits.quantities])
        self._plateaus = Plateaus(chart, goals, scales)
        self._searches: list[Shooting] = []
        self._iterations_before = 0
        self.forget()

    def forget(self) -> None:
        self._last: Iterate | None = None
        self._shot: Matrix | None = None  # The last plan, if it came from shooting.
        self._shots = 0  # The number of samples in a row that have needed it.
        self._in_step = True  # Whether the last plan's intervals were single samples, to be shifted by one.
        self._collocation.forget()

    def prepare(self, request: Request) -> None:
        """Do all building that is due, which is not held against the time limit."""
        self._collocation.prepare(request)
        self._searches, self._iterations_before = [], self.control.problem.iterations

    def iterations(self) -> int:
        """Of all solvers, since `prepare`."""
        by_shooting = sum(search.iterations for search in self._searches)
        return self.control.problem.iterations - self._iterations_before + by_shooting

    def plan(self, request: Request, started: float, standbys: Standbys) -> Solution:
        """Raises `EvaluationError` if there is no plan, or none that is safer than the first standby.

        `started` is a time of `perf_counter`. `standbys` gives the inputs that would otherwise be applied.
        """
        problem = self.control.problem
        if self._last is not None and not problem.fits(self._last):
            self._last = None
        if self._last is not None and self._in_step:
            self._last = problem.shifted(self._last)
        if self._shot is not None and self._in_step:
            later = self._tree.successors
            self._shot = self._shot[np.where(later < len(later), later, np.arange(len(later)))]
        self._in_step = request.aims.longest_span <= 1
        solution = self._solve(request, started, standbys)
        if np.count_nonzero(solution.excess > self._soft.tolerance):
            return self._insist(request, solution, started, standbys)
        return solution

    def _insist(self, request: Request, solution: Solution, started: float, standbys: Standbys) -> Solution:
        """Solve again with higher penalties, for as long as that keeps the broken bounds better."""
        soft = self._soft
        for _ in range(_MOST_RAISES):
            broken = solution.excess > soft.tolerance
            if solution.failure or not broken.any():
                break
            before = solution.penalised()
            may_be_outranked = soft.ranks[broken].any()
            if not may_be_outranked and abs(solution.cost() - request.penalties @ before) < _MODEST_COST:
                break
            penalties = soft.raised(request.penalties, broken)
            request, highest = replace(request, penalties=penalties), penalties > request.penalties
            kept = self._last, self._shot
            with suppress(EvaluationError):
                other = self._solve(request, started, standbys)
                if not other.failure and other.penalised()[highest].sum() < 0.99 * before[highest].sum():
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
        collocation = self._collocation
        ipopt = not self._ipopt_is_slow(request) or not collocation.is_plain()
        while True:
            terminal, notes = collocation.aim(request, deadline)
            self.control.set(request)
            shooting = partial(self._shooting, request, terminal, started + _SHOOTING_SHARE * limit)
            outcome = collocation.solve(request, last, deadline, ipopt) if shot is None else None
            if outcome is None or outcome.failure:
                failure = outcome.failure if outcome else ""
                rescued = self._rescue(shooting(), request, shot, standbys, failure, deadline)
                if isinstance(rescued, Solution):
                    return rescued
                outcome = rescued
            iterate = outcome.iterate
            inputs, states = collocation.read(request, iterate)
            if (better := self._plateaus.better_plan(shooting, request, inputs, states)) is not None:
                rescued = self._finish(shooting(), request, better, standbys, "", deadline)
                if isinstance(rescued, Solution):
                    return rescued
                iterate = rescued.iterate
                inputs, states = collocation.read(request, iterate)
            relaxed = iterate
            if self._has_integers:
                whole = collocation.branch(request, self._whole_numbers(request), relaxed, deadline)
                if whole is None:
                    return self._rounded_by_shooting(shooting(), request, inputs)
                iterate, (inputs, states) = whole, collocation.read(request, whole)
            passed, joining = collocation.passed_limits(request, inputs, states)
            if not joining.any():
                break
            if limit < np.inf and not problem.is_extended():
                search = shooting()
                best = search.best_of([inputs[:, chosen], *(plan[:, chosen] for plan in standbys())])
                if best is None:
                    raise EvaluationError(self._late())
                return self._from_shooting(search, request, *search.improve(best), "")
            collocation.join(joining)
            last = shot = None
        self._last, self._shots = relaxed, 0
        excess = self.control.excess(iterate)
        excess[self._soft.of_flowsheet] = passed
        cost = partial(problem.program.cost, iterate.x, problem.program.data.copy())
        multipliers: Callable[[], Multipliers | None] = self.control.multipliers(iterate)
        if self._setting.solver.solver is not None:  # An executable's are not read back.
            multipliers = partial(self._multipliers_by_shooting, request, terminal, inputs)
        return Solution(
            inputs, states, excess, partial(self.control.penalised, iterate), cost, multipliers, notes
        )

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

    def _rounded_by_shooting(self, search: Shooting, request: Request, inputs: Matrix) -> Solution:
        failure, search.deadline, deadline = "no plan with whole numbers was found", np.inf, search.deadline
        if self.control.problem.is_extended() or not (
            start := search.roll_out(inputs[:, self._goals.manipulated])
        ):
            raise EvaluationError(failure)
        search.deadline = deadline
        return self._from_shooting(search, request, start, self._collocation.is_plain(), failure)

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
        problem, may_shoot = self.control.problem, self._collocation.is_plain()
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
            ipopt = not (may_shoot and converged and self._ipopt_is_slow(request))
            outcome = self._collocation.solve_from(request, best.inputs, best.points, deadline, ipopt)
            failure = outcome.failure or failure
            if not outcome.failure:
                if not may_shoot:
                    return outcome
                polished = search.best_of(
                    [self._collocation.read(request, outcome.iterate)[0][:, self._goals.manipulated]]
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
        penalised, cost = partial(search.penalised, best), partial(float, best.cost)
        return Solution(best.inputs, best.states, excess, penalised, cost, multipliers, (), failure)

    def _late(self) -> str:
        return f"time limit of {self._setting.solver.time_limit or 0:g} s exceeded"

    def _ipopt_is_slow(self, request: Request) -> bool:
        """Beside shooting: on a large problem, and where it may search in vain across a saturation line."""
        return self.control.problem.solver.is_large or request.start.chart.can_change_phase


def _unknown() -> None:
    """The multipliers of a plan that is no optimum."""
