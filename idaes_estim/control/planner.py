"""Solving the control problem from one sample to the next, in one choice of states."""

from dataclasses import dataclass

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.problem import ControlProblem, Goals, Scales
from idaes_estim.control.terminal_cost import Convexity, closing_rows, convexity
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.horizon.interval import Discretisation, choose_interval
from idaes_estim.horizon.problem import Problem, SolverChoice
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.kernel import Kernel
from idaes_estim.solvers.nlp import Iterate
from idaes_estim.uncertainty.flowsheet_bounds import gather_limits
from idaes_estim.uncertainty.setting import Limits

# Violations smaller than these, in units of a quantity's scale, are rounding or the scheme's own error.
_NOTICED, _BREACHED = 1e-6, 1e-3
# A best steady input this many times its usual size is held back only by the preference for the nearest.
_RUNAWAY = 1e5


@dataclass(frozen=True)
class Request:
    """The numbers of one solve. `inputs` and the set points have a row for each interval."""

    start: Point
    last_input: Vector
    inputs: Matrix
    setpoints: Matrix
    input_setpoints: Matrix
    drift: Vector
    offset: Vector
    margin: Vector


class Planner:
    def __init__(
        self,
        model: CompiledModel,
        chart: Chart,
        goals: Goals,
        scales: Scales,
        discretisation: Discretisation,
        solver: SolverChoice,
        length: int,
        moves: int,
        settle: bool,
    ) -> None:
        self._model, self._goals, self._scales, self._length = model, goals, scales, length
        self._interval = choose_interval(model, chart, discretisation)
        scheme = self._interval.scheme
        floors = model.variables.lower[chart.states] / chart.scale
        self.control = ControlProblem(chart, goals, scales, scheme, solver, length, moves, floors=floors)
        self._steady = None
        if settle and goals.gains.any():
            self._steady = ControlProblem(chart, goals, scales, scheme, SolverChoice(), steady=True)
        self._guard = _Guard(model, chart, length)
        self.forget()

    def forget(self) -> None:
        self._last: Iterate | None = None
        self._target: Iterate | None = None
        self._convexity: tuple[Vector, Convexity] | None = None

    def plan(self, request: Request) -> tuple[Matrix, Matrix, str]:
        """The inputs, the states at the samples, and a remark.

        Raises `EvaluationError` if the solve fails.
        """
        problem, goals = self.control.problem, self._goals
        problem.take_up_changes()
        last, self._last = self._last, None
        while True:
            notes = (
                []
                if self._steady is None or self._aim(self._steady.problem, request)
                else ["no steady state"]
            )
            self._set(problem, request, slice(None))
            problem.set(last_input=request.last_input[goals.manipulated])
            solution = self._solve(
                problem, request, None if last is None or not problem.fits(last) else problem.shifted(last)
            )
            states, inputs = solution.x[problem.places("state")], request.inputs.copy()
            inputs[:, goals.manipulated] = (
                solution.x[problem.places("scaled_input")] * self._scales.inputs[goals.manipulated]
            )
            breached = self._guard.newly_breached(request.start, states[1:], inputs)
            if breached is None:
                break
            for control in filter(None, (self.control, self._steady)):
                control.add_limits(breached[0].quantities, breached[0].lower, breached[0].upper, breached[1])
        self._last = solution
        violated = solution.x[problem.places("soft_violation")].max(axis=0) > _NOTICED
        if violated.any():
            notes.append(
                f"the bound on {listing(goals.quantities.names[i] for i in goals.bounded[violated])} "
                "cannot be kept"
            )
        return inputs, states, "; ".join(notes)

    def _set(self, problem: Problem, request: Request, rows: slice) -> None:
        problem.set(
            start=request.start.x,
            drift=request.drift,
            offset=request.offset,
            soft_margin=request.margin,
            given_input=np.vstack([request.start.u, request.inputs[rows]]),
            setpoint=request.setpoints[rows],
            input_setpoint=request.input_setpoints[rows],
        )

    def _solve(self, problem: Problem, request: Request, guess: Iterate | None) -> Iterate:
        """From the guess if there is one, and else or failing that from the plant left to itself."""
        if guess is not None:
            outcome = problem.solve(guess, warm=True)
            if not outcome.failure:
                return outcome.iterate
            if problem.choice.time_limit is not None:
                raise EvaluationError(outcome.failure)
        outcome = problem.solve(self._coasting(problem, request), warm=False)
        if outcome.failure:
            raise EvaluationError(outcome.failure)
        return outcome.iterate

    def _coasting(self, problem: Problem, request: Request) -> Iterate:
        guess, chosen = problem.program.stored(), self._goals.manipulated
        planned = problem.places("scaled_input")
        guess.x[planned] = (request.last_input / self._scales.inputs)[chosen]
        point, values = request.start, None
        for k, places in enumerate(self._interval.places_in(problem, len(planned))):
            u = request.inputs[k].copy()
            u[chosen] = request.last_input[chosen]
            try:
                values, end = self._interval.solve(point, u, 1.0)
                point = self._goals.quantities.values(Point(point.chart, end, point.z, u))[0]
            except EvaluationError:
                pass  # Left alone the plant may run away, where the controller could hold it.
            if values is not None:
                guess.x[places] = values
            problem.guess_unknowns(guess, k, point.z)
        return guess

    def _aim(self, steady: Problem, request: Request) -> bool:
        """Find the best steady state under the horizon's last conditions, and set the ending from it."""
        problem, target = self.control.problem, self._target
        self._set(steady, request, slice(-1, None))
        try:
            self._target = target = self._solve(
                steady, request, target if target and steady.fits(target) else None
            )
            state, inputs = target.x[steady.places("state")[0]], target.x[steady.places("scaled_input")[0]]
            if self._convexity is None or np.abs(self._convexity[0] - inputs).max() > 0.1:
                self._convexity = inputs, convexity(steady, target, self._model.n_states)
        except (EvaluationError, np.linalg.LinAlgError, RuntimeError):
            self._target = None
            problem.set(price=0.0, curvature=0.0, pull=0.0)
            return False
        if np.abs(inputs).max() > _RUNAWAY:
            goals = self._goals
            bound = np.where(
                inputs > 0, goals.input_upper[goals.manipulated], goals.input_lower[goals.manipulated]
            )
            if len(free := goals.manipulated[(np.abs(inputs) > _RUNAWAY) & np.isinf(bound)]):
                self._target = self._convexity = None
                names = listing(goals.inputs[j] for j in free)
                raise EvaluationError(f"the objective improves without end, so give `bounds` to {names}")
        shape = self._convexity[1]
        price = target.on_rows[closing_rows(steady)]
        problem.set(
            steady_state=state, steady_input=inputs, price=price, curvature=shape.curvature, pull=shape.pull
        )
        return True


class _Guard:
    """Watches the flowsheet's own bounds. There may be hundreds, so only those that bind join the problem."""

    def __init__(self, model: CompiledModel, chart: Chart, length: int) -> None:
        self._limits = limits = gather_limits(model, by_inputs=True)
        _, values, slopes = limits.quantities.linearize(chart.anchor)
        self._scale = np.abs(slopes).sum(axis=1) + 0.01 * np.abs(values) + 1e-12
        self._watched = np.ones(len(values), dtype=bool)
        x, z, u = chart.symbols
        y, self._kernel = chart.express(limits.quantities.quantities), None
        if not ca.depends_on(y, z):
            xs, us = ca.SX.sym("x", x.numel(), length), ca.SX.sym("u", u.numel(), length)
            explicit = ca.Function("limits", [x, u], [y])
            self._kernel = Kernel(
                [ca.vec(xs), ca.vec(us)], [ca.vcat([explicit(xs[:, k], us[:, k]) for k in range(length)])]
            )

    def newly_breached(self, start: Point, states: Matrix, inputs: Matrix) -> tuple[Limits, Vector] | None:
        limits = self._limits
        if not self._watched.any():
            return None
        if self._kernel is not None:
            values = self._kernel(states.ravel(), inputs.ravel())[0].reshape(len(states), -1)
        else:
            point, values = start, np.empty((len(states), len(self._scale)))
            for k, (x, u) in enumerate(zip(states, inputs, strict=True)):
                point, values[k] = limits.quantities.values(Point(start.chart, x, point.z, u))
        excess = np.maximum(limits.lower - values, values - limits.upper).max(axis=0) / self._scale
        rows = np.flatnonzero(self._watched & (excess > _BREACHED))
        if not len(rows):
            return None
        self._watched[rows] = False
        breached = Limits(limits.quantities.select(rows), limits.lower[rows], limits.upper[rows])
        return breached, self._scale[rows]
