"""Solving the control problem from one sample to the next, in one choice of states."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import casadi as ca
import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix
from idaes_estim.control.limits import NOTICED, Limits
from idaes_estim.control.problem import ControlProblem, Goals, Request, Scales, TerminalCost
from idaes_estim.control.setting import ControlSetting
from idaes_estim.control.shooting import MOST_ITERATIONS, Rollout, Shooting, advance, prepare_shooting
from idaes_estim.control.steady_target import SteadyTarget
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.horizon.interval import LARGEST_EXACTING, Discretisation, choose_interval
from idaes_estim.horizon.problem import Problem, SolverChoice
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.kernel import Kernel, jacobian, pick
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

Standbys = Callable[[], list[Matrix]]


@dataclass(frozen=True)
class Solution:
    """The inputs, and the states at the samples. With a `failure` it is only the best that was found."""

    inputs: Matrix
    states: Matrix
    notes: list[str]
    failure: str = ""


class Planner:
    """Solves by collocation, and by shooting where that fails."""

    def __init__(
        self,
        model: CompiledModel,
        chart: Chart,
        setting: ControlSetting,
        goals: Goals,
        scales: Scales,
        limits: Limits,
    ) -> None:
        self._model, self._setting, self._goals = model, setting, goals
        self._scales, self._limits, self._unit = scales, limits, scales.inputs[goals.manipulated]
        self._interval = choose_interval(model, chart, setting.discretisation, rounds_roots=True)
        build = partial(ControlProblem, chart, goals, scales, self._interval.scheme)
        floors = model.variables.lower[chart.states] / chart.scale
        self.control = build(setting.solver, setting.horizon, setting.moves, floors=floors)
        self._target = None
        if setting.settle is not False and goals.gains.any():
            steady = build(SolverChoice(time_limit=setting.solver.time_limit), steady=True)
            self._target = SteadyTarget(model, goals, scales, steady, always=bool(setting.settle))
        # There may be hundreds of limits, so each joins the problem only once a plan has broken it.
        self._joined: dict[str, Indices] = {}
        self._waiting = np.ones(len(limits.scale), dtype=bool)
        if setting.solver.time_limit and 0 < len(limits.scale) * setting.horizon <= _MOST_JOINED_AT_ONCE:
            self._join(self._waiting.copy())
        if setting.solver.time_limit:
            prepare_shooting(model, chart.anchor, [goals.quantities, limits.quantities])
        self._input_effects = _input_effects(chart, goals, scales)
        self._bounds_set: dict[int, Matrix] = {}
        self.forget()

    def forget(self) -> None:
        self._last: Iterate | None = None
        self._shot: Matrix | None = None  # The last plan, if it came from shooting.
        self._shots = 0  # The number of samples in a row that have needed it.
        if self._target is not None:
            self._target.forget()

    def prepare(self) -> None:
        """Do all building that is due, which is not held against the time limit."""
        self.control.problem.take_up_changes()
        self.control.problem.prepare()
        if self._target is not None:
            self._target.control.problem.prepare()

    def plan(self, request: Request, started: float, standbys: Standbys) -> Solution:
        """Raises `EvaluationError` if there is no plan, or none that is safer than the first standby.

        `started` is a time of `perf_counter`. `standbys` gives the inputs that would otherwise be applied.
        """
        problem, limit = self.control.problem, self._setting.solver.time_limit or np.inf
        deadline = started + _COLLOCATION_SHARE * limit
        last, shot, self._last, self._shot = self._last, self._shot, None, None
        while True:
            terminal, notes = self._aim(request, deadline)
            self._set(problem, request, slice(None))
            problem.set(last_input=request.last_input[self._goals.manipulated])
            shooting = partial(
                Shooting,
                *(self._model, self._goals, self._scales, self._limits, self._setting.moves),
                *(request, terminal, started + _SHOOTING_SHARE * limit),
            )
            outcome = self._collocate(request, last, deadline) if shot is None else None
            if outcome is None or outcome.failure:
                failure = outcome.failure if outcome else ""
                rescued = self._rescue(shooting(), request, shot, standbys, failure, deadline)
                if isinstance(rescued, Solution):
                    return rescued
                outcome = rescued
            iterate = outcome.iterate
            inputs, states = self._read(request, iterate)
            if (flat := self._flat(request.start, inputs[0])) is not None:
                better = self._off_the_flat(shooting(), inputs, flat)
                if better is not None:
                    rescued = self._finish(shooting(), request, better, standbys, "", deadline)
                    if isinstance(rescued, Solution):
                        return rescued
                    iterate = rescued.iterate
                    inputs, states = self._read(request, iterate)
            excess = self._limits.excess(request.start, states[1:], inputs, request.limits)
            broken = excess > self._limits.tolerance
            if not (joining := broken & self._waiting).any():
                break
            if limit < np.inf and not problem.is_extended():
                chosen, search = self._goals.manipulated, shooting()
                best = search.best_of([inputs[:, chosen], *(plan[:, chosen] for plan in standbys())])
                if best is None:
                    raise EvaluationError(self._late())
                return self._from_shooting(*search.improve(best), "")
            self._join(joining)
            last = shot = None
        self._last, self._shots = iterate, 0
        violated = iterate.x[problem.places("soft_violation")].max(axis=0) > NOTICED
        return Solution(inputs, states, notes + self._not_kept(violated, broken))

    def _collocate(self, request: Request, last: Iterate | None, deadline: float) -> Outcome:
        """From the last solution if there is one, and else or failing that from the plant left to itself."""
        problem = self.control.problem
        # On a large problem Ipopt is far slower than shooting.
        ipopt = not problem.newton.condenses or not self._may_shoot()
        outcome = None
        if last is not None and problem.fits(last):
            outcome = problem.solve(problem.shifted(last), True, deadline, ipopt)
            if not outcome.failure and not problem.used_ipopt:
                first_change = outcome.iterate.x[problem.places("state")[1]] - request.start.x
                if np.abs(first_change).max() < _CALM:
                    return outcome
        if outcome is None or (outcome.failure and ipopt):
            held = request.inputs.copy()
            held[:, self._goals.manipulated] = request.last_input[self._goals.manipulated]
            outcome = problem.solve(self._guess(problem, request, held, deadline), False, deadline, ipopt)
        return self._checked(request, outcome)

    def _checked(self, request: Request, outcome: Outcome) -> Outcome:
        """Collocation can converge on a path that the plant would not take, as when a reactor ignites."""
        if outcome.failure or self._setting.discretisation != Discretisation():
            return outcome
        inputs, states = self._read(request, outcome.iterate)
        with suppress(EvaluationError):
            end = advance(self._model, request.start, inputs[0]).x + request.drift
            share = _LOST if len(end) <= LARGEST_EXACTING else 10 * _LOST
            if (np.abs(end - states[1]) > _LOST + share * np.abs(states[1] - states[0])).any():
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
        best = search.best_of(starts if shot is None else [np.vstack([shot[1:], shot[-1:]])[:, chosen]])
        if best is None or best.violation > 0:
            other = search.best_of([*(() if shot is None else starts), *search.extremes()])
            best = other if best is None or (other is not None and other.cost < best.cost) else best
        if best is None:
            raise EvaluationError(failure or "the model cannot be followed over the horizon")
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
        self._shots += 1
        # Where collocation has just failed it will often fail again, so it is tried less and less often.
        due = (
            self._shots in (2, 4)
            or self._shots % 8 == 0
            or (self._shots == 1 and not problem.newton.condenses)
        )
        if perf_counter() < deadline and (due or not (may_shoot and converged)):
            guess = self._guess(problem, request, best.inputs, deadline, best.points)
            ipopt = not (may_shoot and converged and problem.newton.condenses)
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
            return self._from_shooting(best, converged, failure)
        standby = search.best_of([standbys()[0][:, self._goals.manipulated]])
        if problem.is_extended() and standby is not None and standby.violation <= 1.01 * best.violation + 1:
            raise EvaluationError(failure or self._late())
        solution = self._from_shooting(best, False, failure)
        self._shot = None
        return solution

    def _from_shooting(self, best: Rollout, converged: bool, failure: str) -> Solution:
        self._shot, count = best.inputs, len(self._goals.bounded)
        broken = best.excess.max(axis=0) > _NOTICED_BY_SHOOTING
        failure = (
            ""
            if converged
            else self._late()
            if self._setting.solver.time_limit
            else failure or "no convergence"
        )
        return Solution(best.inputs, best.states, self._not_kept(broken[:count], broken[count:]), failure)

    def _late(self) -> str:
        return f"time limit of {self._setting.solver.time_limit or 0:g} s exceeded"

    def _not_kept(self, bounds: Mask, limits: Mask) -> list[str]:
        if not (bounds.any() or limits.any()):
            return []
        names = [self._goals.quantities.names[i] for i in self._goals.bounded[bounds]]
        names += [self._limits.quantities.names[i] for i in np.flatnonzero(limits)]
        return [f"the bound on {listing(dict.fromkeys(names))} cannot be kept"]

    def _flat(self, start: Point, u: np.ndarray) -> Mask | None:
        """The inputs that have no slope, as u**2 has none at zero, if there are any."""
        effects = self._input_effects(start.x, start.z, u)[0]
        return effects < _FLAT if min(effects.tolist()) < _FLAT else None

    def _off_the_flat(self, search: Shooting, inputs: Matrix, flat: Mask) -> Rollout | None:
        """No solver that follows slopes can tell such a point from an optimum, so some distance is tried."""
        plan = inputs[:, self._goals.manipulated]
        here = search.best_of([plan])
        if here is None or (here.cost < 1e-9 and not self._goals.gains.any()):
            return None
        best = search.best_of(plan + distance * self._unit * flat for distance in _PROBES)
        return best if best is not None and best.cost < here.cost - 1e-6 * abs(here.cost) else None

    def _read(self, request: Request, iterate: Iterate) -> tuple[Matrix, Matrix]:
        problem, inputs = self.control.problem, request.inputs.copy()
        inputs[:, self._goals.manipulated] = iterate.x[problem.places("scaled_input")] * self._unit
        return inputs, iterate.x[problem.places("state")]

    def _join(self, joining: Mask) -> None:
        limits, rows, name = self._limits, np.flatnonzero(joining), f"limit_{len(self._joined) + 1}"
        for control in (self.control, *([self._target.control] if self._target else [])):
            control.add_limits(
                name, limits.quantities.select(rows), limits.sides[:, rows], limits.scale[rows]
            )
        self._joined[name], self._waiting[rows] = rows, False

    def _set(self, problem: Problem, request: Request, rows: slice) -> None:
        problem.set(
            start=request.start.x,
            drift=request.drift,
            offset=request.offset,
            given_input=np.concatenate([request.start.u[None], request.inputs[rows]]),
            setpoint=request.setpoints[:, rows],
            input_setpoint=request.input_setpoints[:, rows],
        )
        edges = {name: request.limits[:, rows][:, :, joined] for name, joined in self._joined.items()}
        if request.soft_bounds.size:
            edges["soft"] = request.soft_bounds[:, rows]
        for name, both in edges.items():
            lower, upper = np.where(np.isfinite(both), both, 0.0)
            problem.set(**{f"{name}_lower_edge": lower, f"{name}_upper_edge": upper})
        if self._bounds_set.get(id(problem)) is not request.input_bounds:
            self._bounds_set[id(problem)] = request.input_bounds
            lower, upper = request.input_bounds[:, rows] / self._unit
            # Inputs past the control horizon repeat the last move, which therefore takes their bounds.
            last = min(self._setting.moves, len(lower)) - 1
            lower[last], upper[last] = lower[last:].max(axis=0), upper[last:].min(axis=0)
            lower[last + 1 :], upper[last + 1 :] = -np.inf, np.inf
            problem.set_bounds("scaled_input", np.minimum(lower, upper), upper)

    def _guess(
        self, problem: Problem, request: Request, inputs: Matrix, deadline: float, path: Sequence[Point] = ()
    ) -> Iterate:
        """The variables under these inputs. Intervals start on the `path`, if there is one."""
        guess, planned = problem.program.stored(), problem.places("scaled_input")
        guess.x[planned] = inputs[: len(planned), self._goals.manipulated] / self._unit
        point, values, stuck = request.start, None, False
        for k, places in enumerate(self._interval.places_in(problem, len(planned))):
            point = path[k] if path else point
            try:
                if perf_counter() < deadline and not stuck:
                    values, end = self._interval.solve(point, inputs[k], 1.0, quick=deadline < np.inf)
                    point = self._goals.quantities.values(Point(point.chart, end, point.z, inputs[k]))[0]
            except EvaluationError:
                stuck = not path  # Left alone the plant may run away, where the controller could hold it.
            if values is not None:
                guess.x[places] = values
            problem.guess_unknowns(guess, k, point.z)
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
            self._set(steady, request, slice(-1, None))
            outcome = None if guess is None else steady.solve(guess, True, deadline)
            if outcome is None or outcome.failure:
                held = request.inputs[-1:].copy()
                held[:, self._goals.manipulated] = request.last_input[self._goals.manipulated]
                outcome = steady.solve(self._guess(steady, request, held, deadline), False, deadline)
            if outcome.failure:
                raise EvaluationError(outcome.failure)
            return outcome.iterate

        # The steady problem does not know of an added objective, and would pull against it.
        added = problem.exposed and problem.added_objectives()
        terminal, note = (None, "") if added else self._target.terminal_cost(request, solve)
        problem.set(**(vars(terminal) if terminal else {"price": 0.0, "curvature": 0.0, "pull": 0.0}))
        return terminal, [note] if note else []


def _input_effects(chart: Chart, goals: Goals, scales: Scales) -> Kernel:
    """For each manipulated input, the sum of its scaled slopes in the equations and the goals."""
    x, z, u = chart.symbols
    f, g = chart.equations(x, z, u, ca.SX.zeros(u.numel()))
    counted = (goals.weights != 0) | (goals.gains != 0)
    y = chart.express(goals.quantities.quantities) * ca.DM(counted / scales.quantities)
    slopes = ca.sum1(ca.fabs(jacobian(ca.vertcat(f, g, y), u))).T * ca.DM(scales.inputs)
    # An input that moves the states by its change has an effect that these slopes do not show.
    return Kernel([x, z, u], [pick(slopes + ca.DM(1.0 * chart.jumps), goals.manipulated)])
