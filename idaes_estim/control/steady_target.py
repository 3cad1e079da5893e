"""The best steady state of an economic objective, and whether the plant has one worth aiming at."""

from collections.abc import Callable

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.intervals import advance, step_jacobians
from idaes_estim.control.problem import ControlProblem
from idaes_estim.control.request import Goals, Request, Scales, TerminalCost
from idaes_estim.control.terminal_cost import Convexity, closing_rows, convexity
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.solvers.nlp import Iterate

# A best steady input this many times its usual size is held back only by the preference for the nearest.
_RUNAWAY = 1e5
# In scaled units: the least singular value of [I - F, G], and the inputs' effect on the objective.
_SINGULAR, _NO_EFFECT = 1e-7, 1e-3
_CONSERVED = 1e-9


class Unbounded(EvaluationError):
    """The objective has no optimum, so no solver can help."""


def conserved_inventories(model: CompiledModel, chart: Chart) -> Matrix:
    """Orthonormal columns, each a sum of the states that nothing changes, like a closed circuit's water."""
    n, changes = model.n_states, []
    try:
        for point in model.nearby:
            point = point if point.chart is chart else model.in_chart(point, chart)[0]
            end = advance(model, point, point.u).x
            F, G = step_jacobians(model, point, point.u, np.diag(np.fmax(np.abs(point.u), 1e-3)), end)
            changes += [(F - np.eye(len(F)))[:n], G[:n], (end - point.x)[:n, None]]
    except EvaluationError:
        return np.empty((n, 0))
    vectors, values, _ = np.linalg.svd(np.hstack(changes), full_matrices=False)
    inventories = vectors[:, values < _CONSERVED]
    return np.where(np.abs(inventories) > _CONSERVED, inventories, 0.0)


class SteadyTarget:
    """With `always`, it aims at a steady state even where the plant looks like a batch."""

    def __init__(
        self, model: CompiledModel, goals: Goals, scales: Scales, control: ControlProblem, always: bool
    ) -> None:
        self._model, self._goals, self._scales, self._always = model, goals, scales, always
        self.control = control
        self.forget()

    def forget(self) -> None:
        self._solution: Iterate | None = None
        self._convexity: tuple[Vector, Convexity] | None = None
        self._aimed_for: list[float] = []
        self._resting = 0  # Samples until a batch is looked at again.

    def terminal_cost(
        self, request: Request, solve: Callable[[Iterate | None], Iterate]
    ) -> tuple[TerminalCost | None, str]:
        """And a remark. `solve` solves the steady problem, from a guess if it is given one."""
        aims = request.aims
        if (asked := [*aims.free, *aims.weights[-1], *aims.input_weights[-1]]) != self._aimed_for:
            self._aimed_for, self._convexity, self._resting = asked, None, 0
        if self._resting:
            self._resting -= 1
            return None, ""
        steady, last, self._solution = self.control.problem, self._solution, None
        try:
            found = solve(last if last is not None and steady.fits(last) else None)
            state, inputs = found.x[steady.places("state")[0]], found.x[steady.places("scaled_input")[0]]
            self._refuse_runaway(inputs, request.input_bounds[:, -1])
            if self._convexity is None or np.abs(self._convexity[0] - inputs).max() > 0.1:
                if not self._always and self._is_batch(request, state, inputs):
                    self._resting, self._convexity = len(request.inputs), None
                    return None, ""
                self._convexity = inputs, convexity(steady, found, self._model.n_states, aims.free)
        except Unbounded:
            raise
        except (EvaluationError, np.linalg.LinAlgError, RuntimeError):
            return None, "no steady state"
        self._solution, shape = found, self._convexity[1]
        return TerminalCost(
            state, inputs, found.on_rows[closing_rows(steady)], shape.curvature, shape.pull
        ), ""

    def _refuse_runaway(self, inputs: Vector, bounds: Matrix) -> None:
        goals, chosen = self._goals, self._goals.manipulated
        if np.abs(inputs).max() > _RUNAWAY:
            bound = np.where(inputs > 0, bounds[1], bounds[0])
            if len(free := chosen[(np.abs(inputs) > _RUNAWAY) & np.isinf(bound)]):
                self._convexity = None
                names = listing(goals.inputs[j] for j in free)
                raise Unbounded(f"the objective improves without end, so give `bounds` to {names}")

    def _is_batch(self, request: Request, state: Vector, inputs: Vector) -> bool:
        """A batch comes to rest only when it is over.

        Then either the inputs no longer change the objective, or the state of rest depends on the way there,
        which is the Hautus test for a mode at one that the inputs cannot move. An inventory that is
        conserved everywhere is such a mode too, but the steady problem holds it at its present value.
        """
        model, goals, chosen, n = self._model, self._goals, self._goals.manipulated, self._model.n_states
        u, unit = request.inputs[-1].copy(), self._scales.inputs[chosen]
        u[chosen] = inputs * unit
        point, _, by_state = goals.quantities.linearize(Point(request.start.chart, state, request.start.z, u))
        inwards = np.where(u[chosen] + 1e-3 * unit > request.input_bounds[1, -1], -unit, unit)
        directions = (np.eye(len(u))[chosen] * inwards[:, None])[request.aims.free]
        F, G = step_jacobians(model, point, u, directions)
        hautus = np.hstack([np.eye(n) - F[:n, :n], G[:n], self.control.inventories])
        if np.linalg.svd(hautus, compute_uv=False)[-1] < _SINGULAR:
            return True
        effect, response = np.abs(goals.gains @ goals.quantities.input_jacobian(point) @ directions.T), G
        for _ in request.inputs:
            effect, response = effect + np.abs(goals.gains @ by_state @ response), F @ response
        return bool(effect.max() < _NO_EFFECT * np.abs(goals.gains) @ self._scales.quantities)
