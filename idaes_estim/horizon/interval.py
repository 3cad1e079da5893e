"""One interval of a horizon on its own: it gives first guesses, and shows how fine the scheme must be."""

from dataclasses import dataclass

import numpy as np
import pyomo.environ as pyo

from idaes_estim.arrays import Indices, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.horizon.problem import Problem, SolverChoice, sample_key
from idaes_estim.horizon.transcription import Scheme, Transcription, numbers
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.integrators.dormand_prince import probe_direction
from idaes_estim.solvers.nlp import Iterate
from idaes_estim.solvers.stagewise import Stagewise

# The error allowed in one interval's response to a change of state, as a share of that change.
_TOLERANCE = 2e-3
# In a larger plant each element is dear, and what dies out within a sample is allowed far more error.
LARGEST_EXACTING = 12
_ELEMENTS = (1, 2, 3, 4, 6, 8)
_DIFFERENCE_ELEMENTS = 4


@dataclass(frozen=True)
class Discretisation:
    """The user's choice. With `elements` None, collocation gets as many a sample as the plant needs."""

    method: str = "collocation"
    points: int = 3
    elements: int | None = None


class Interval:
    def __init__(self, chart: Chart, scheme: Scheme) -> None:
        self.chart, self.scheme = chart, scheme
        horizon = Transcription("interval", chart, 1, scheme)
        m, inputs = horizon.model, range(len(chart.jumps))
        m.input, m.start, m.span = numbers([-1, 0], inputs), numbers(m.entries), numbers([0])
        horizon.collocate(lambda k: [m.input[k, j] for j in inputs], lambda k: m.span[0])
        m.begin = pyo.Constraint(m.entries, rule=lambda m, i: m.state[0, i] == m.start[i])
        m.end = pyo.Constraint(m.entries, rule=lambda m, i: m.state[1, i] == horizon.ends[0][i])
        self._problem = problem = Problem(horizon, SolverChoice())
        self._blank, program = problem.program.stored(), problem.program
        self._equations = Stagewise(program, problem.hints(), square=True)
        self._keys = [sample_key(variable) for variable in problem.program.variables]
        # Where in the point's x and z, or else in the blank guess, each variable finds its first value.
        n, offsets = len(chart.states), {"path_unknown": chart.dynamics[1]}
        if chart.jumps.any():
            offsets["jump_unknown"] = chart.jump[1]
        source = []
        for place, (name, _, rest) in enumerate(self._keys):
            entries = n + offsets[name] if name in offsets else np.arange(n)
            source.append(entries[rest[-1]] if rest[-1] < len(entries) else place - len(self._keys))
        self._source, self._end = np.array(source), problem.places("state")[1]

    def solve(self, start: Point, u: Vector, span: float, quick: bool = False) -> tuple[Vector, Vector]:
        """Every variable of the interval, and the state at its end. `span` is in samples.

        A `quick` solve gives up where plain Newton steps do not converge.
        """
        problem, blank = self._problem, self._blank
        problem.set(input=(start.u, u), start=start.x, span=span)
        x = np.concatenate([start.x, start.z, blank.x])[self._source]
        if (found := self._equations.root(x)) is None:
            if quick:
                raise EvaluationError("the discretised model was not solved")
            outcome = problem.solve(Iterate(x, blank.on_rows, blank.on_bounds), warm=True)
            if outcome.failure:
                raise EvaluationError(f"the discretised model has no solution ({outcome.failure})")
            found = outcome.iterate.x
        return found, found[self._end]

    def places_in(self, problem: Problem, length: int) -> Indices:
        """For each interval of another problem, where this one's variables are among its own."""
        places = {sample_key(variable): i for i, variable in enumerate(problem.program.variables)}
        return np.array(
            [[places[name, k + first, rest] for name, first, rest in self._keys] for k in range(length)]
        )


def choose_interval(
    model: CompiledModel, chart: Chart, wanted: Discretisation, span: float = 1.0, rounds_roots: bool = False
) -> Interval:
    """The coarsest scheme that is accurate over `span` samples."""
    if model.grid is not None:
        return Interval(chart, Scheme(model.grid.points, wanted.elements or model.grid.elements_in(span)))
    if wanted.method != "collocation":
        return Interval(chart, Scheme(0, wanted.elements or _DIFFERENCE_ELEMENTS, rounds_roots))
    if wanted.elements is not None:
        return Interval(chart, Scheme(wanted.points, wanted.elements, rounds_roots))
    start, n = chart.anchor, len(chart.states)
    move = 1e-5 * model.without_time(probe_direction(n)[None])[0]
    for elements in _ELEMENTS:
        interval = Interval(chart, Scheme(wanted.points, elements, rounds_roots))
        try:
            end, jacobian = model.linearize_step(start, start.u, span * model.sample_time, np.full(n, 1e-7))
            ends = [
                interval.solve(point, start.u, span)[1] for point in (start, start.moved_to(start.x + move))
            ]
        except EvaluationError:
            continue
        error = np.abs(missed := ends[1] - ends[0] - jacobian @ move)
        if n > LARGEST_EXACTING:
            error = np.fmax(0.1 * np.abs(jacobian @ missed), 0.02 * error)
        if end.chart is not chart or error.max() < 1e-5 * _TOLERANCE / span:
            break
    return interval
