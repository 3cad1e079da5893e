"""The optimal control problem of NMPC, and the steady state that it should end near."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.horizon.problem import Problem, SolverChoice, sample_key
from idaes_estim.horizon.transcription import Scheme, Transcription, numbers
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.readout import Readout

# On a violation, in units of the quantity's scale, against an objective of about one. It is exact: a bound
# that can be kept is kept.
PENALTY = 2e3
TERMINAL_RANK = 6


@dataclass(frozen=True)
class Goals:
    """The objective and the bounds. `quantities` starts with the model's output tags.

    Weights are in the user's units, and are zero for what has no set point. Those of inputs have an entry for
    every input. `gains` multiply the quantities themselves, for an economic objective.
    """

    quantities: Readout
    inputs: list[str]
    manipulated: Indices
    weights: Vector
    gains: Vector
    lower: Vector
    upper: Vector
    input_weights: Vector
    move_weights: Vector
    rate_limits: Vector
    input_lower: Vector
    input_upper: Vector

    @property
    def bounded(self) -> Indices:
        return np.flatnonzero(np.isfinite(self.lower) | np.isfinite(self.upper))


@dataclass(frozen=True)
class Scales:
    """Typical changes of the inputs, of the quantities, and of the objective in one sample."""

    inputs: Vector
    quantities: Vector
    objective: float


@dataclass(frozen=True)
class Request:
    """The numbers of one solve. Each matrix has a row for each interval.

    Set points and bounds are two such matrices, stacked: the lower ends, and the upper.
    """

    start: Point
    last_input: Vector
    inputs: Matrix  # As they would be if the controller did nothing.
    setpoints: Matrix  # Of the quantities that have a weight.
    input_setpoints: Matrix
    input_bounds: Matrix  # Of the manipulated inputs, as are their set points.
    soft_bounds: Matrix  # Of the goals' bounded quantities.
    limits: Matrix  # Of the quantities that the flowsheet limits.
    drift: Vector
    offset: Vector


@dataclass(frozen=True)
class TerminalCost:
    """The numbers of an economic objective's terminal cost, and of its pull to the scaled `steady_input`."""

    steady_state: Vector
    steady_input: Vector
    price: Vector
    curvature: Matrix
    pull: float


class ControlProblem:
    """`model.value[name, k]` is a quantity at sample k from 1 on, or an input held from sample k, unscaled.

    With `steady`, the horizon is one interval that ends where it began. `floors` are the scaled states'
    lower bounds, which only guide the solver.
    """

    def __init__(
        self,
        chart: Chart,
        goals: Goals,
        scales: Scales,
        scheme: Scheme,
        choice: SolverChoice,
        length: int = 1,
        moves: int = 1,
        steady: bool = False,
        floors: Vector | None = None,
    ) -> None:
        self._goals, self._scales, self._moves, self._steady = goals, scales, moves, steady
        self._horizon = horizon = Transcription("steady state" if steady else "NMPC", chart, length, scheme)
        self._later = list(range(1, length + 1))
        m = horizon.model
        m.inputs = pyo.Set(initialize=range(len(goals.inputs)))
        m.manipulated = pyo.Set(initialize=goals.manipulated.tolist())
        m.quantities = pyo.Set(initialize=range(len(goals.quantities)))
        m.start, m.drift, m.offset = numbers(m.entries), numbers(m.entries), numbers(m.quantities)
        m.given_input = numbers(range(-1, length), m.inputs)
        m.scaled_input = pyo.Var(m.intervals, m.manipulated, bounds=self._input_bounds)
        horizon.collocate(self._held, lambda k: 1.0)
        m.link = pyo.Constraint(
            self._later, m.entries, rule=lambda m, k, i: m.state[k, i] == horizon.ends[k - 1][i] + m.drift[i]
        )
        parameters = set(m.entries) - set(m.path_entries)
        m.begin = pyo.Constraint(
            [0],
            m.entries,
            rule=lambda m, k, i: (
                (m.state[1, i] if steady and i not in parameters else m.start[i]) - m.state[0, i] == 0
            ),
        )
        self._add_values()
        bounded = goals.bounded
        values = {k: [m.value[goals.quantities.names[i], k] for i in bounded] for k in self._later}
        sides = np.isfinite([goals.lower[bounded], goals.upper[bounded]])
        violations = self._add_soft_bounds("soft", values, sides, scales.quantities[bounded])
        terminal = self._add_proximity() if steady else self._add_moves() + self._add_terminal_cost()
        m.objective = pyo.Objective(expr=self._add_cost() + terminal + violations)
        role = None if floors is None else partial(self._role, floors)
        self.problem = Problem(horizon, choice, role, scales.objective)

    def add_limits(self, name: str, quantities: Readout, sides: Mask, scale: Vector) -> None:
        """More soft bounds, on a problem that may have been solved already."""
        m = self.problem.model
        before = set(m.component_map())
        values = self._horizon.observe(name, quantities, self._later)
        m.objective.expr = m.objective.expr + self._add_soft_bounds(name, values, sides, scale)
        self.problem.adopt(
            [c for c in m.component_objects((pyo.Var, pyo.Param)) if c.local_name not in before]
        )

    def _role(self, floors: Vector, variable: Any) -> tuple[bool, float]:
        name, k, rest = sample_key(variable)
        chosen = k < self._moves if name == "scaled_input" else name.endswith("_violation")
        return chosen, floors[rest[-1]] if name in ("state", "path") else -np.inf

    def _input_bounds(self, m: Any, k: int, j: int) -> tuple[float | None, float | None]:
        goals, scale = self._goals, self._scales.inputs[j]
        return (
            (float(goals.input_lower[j] / scale), float(goals.input_upper[j] / scale))
            if k < self._moves
            else (None, None)
        )

    def _held(self, k: int) -> list[Any]:
        m, k = self._horizon.model, 0 if self._steady else k
        return [
            float(self._scales.inputs[j]) * m.scaled_input[k, j]
            if k >= 0 and j in m.manipulated
            else m.given_input[k, j]
            for j in m.inputs
        ]

    def _add_values(self) -> None:
        m, goals = self._horizon.model, self._goals
        m.value = pyo.Expression(pyo.Any)
        for k, values in self._horizon.observe("sample", goals.quantities, self._later).items():
            for name, value in zip(goals.inputs, self._held(k - 1), strict=True):
                m.value[name, k - 1] = value
            for i, (name, value) in enumerate(zip(goals.quantities.names, values, strict=True)):
                m.value[name, k] = value + m.offset[i]

    def _add_cost(self) -> Any:
        m, goals = self._horizon.model, self._goals
        m.tracked = pyo.Set(initialize=np.flatnonzero(goals.weights).tolist())
        # A set point is a zone whose two ends are equal.
        m.setpoint, m.input_setpoint = (
            numbers(range(2), self._later, m.tracked),
            numbers(range(2), m.intervals, m.manipulated),
        )
        names, terms = goals.quantities.names, []
        for k in self._later:
            terms += [
                float(goals.weights[i])
                * _outside(m.value[names[i], k], m.setpoint[0, k, i], m.setpoint[1, k, i]) ** 2
                for i in m.tracked
            ]
            terms += [float(goals.gains[i]) * m.value[names[i], k] for i in np.flatnonzero(goals.gains)]
            terms += [
                float(goals.input_weights[j])
                * _outside(
                    m.value[goals.inputs[j], k - 1], *(m.input_setpoint[end, k - 1, j] for end in (0, 1))
                )
                ** 2
                for j in m.manipulated
                if goals.input_weights[j]
            ]
        return sum(terms) / self._scales.objective

    def _add_soft_bounds(self, name: str, values: dict[int, list[Any]], sides: Mask, scale: Vector) -> Any:
        """`sides` says which quantities have a lower bound, and which an upper. The edges are data."""
        m, places = self._horizon.model, range(len(scale))
        violation = pyo.Var(self._later, places, bounds=(0, None), initialize=0.0)
        m.add_component(f"{name}_violation", violation)
        for side, sign, present in (("lower", -1.0, sides[0]), ("upper", 1.0, sides[1])):
            m.add_component(f"{name}_{side}_edge", edge := numbers(self._later, places))
            m.add_component(f"{name}_{side}", bound := pyo.Constraint(self._later, places))
            for k in self._later:
                for i in np.flatnonzero(present).tolist():
                    bound[k, i] = sign * (values[k][i] - edge[k, i]) / float(scale[i]) - violation[k, i] <= 0
        return PENALTY * sum(v + v**2 for v in violation.values())

    def _add_moves(self) -> Any:
        m, goals, scale = self._horizon.model, self._goals, self._scales.inputs
        m.last_input = numbers(m.manipulated)
        m.rate_limit, m.no_move = (
            pyo.Constraint(m.intervals, m.manipulated),
            pyo.Constraint(m.intervals, m.manipulated),
        )
        terms = []
        for k in m.intervals:
            for j in m.manipulated:
                move = m.scaled_input[k, j] - (
                    m.scaled_input[k - 1, j] if k else m.last_input[j] / float(scale[j])
                )
                if k >= self._moves:
                    m.no_move[k, j] = move == 0
                    continue
                terms.append(float(goals.move_weights[j] * scale[j] ** 2) * move**2)
                if np.isfinite(limit := float(goals.rate_limits[j] / scale[j])):
                    m.rate_limit[k, j] = pyo.inequality(-limit, move, limit)
        return sum(terms) / self._scales.objective

    def _add_terminal_cost(self) -> Any:
        """What the last state is worth, and a pull towards the best steady input, for economics only."""
        m, last = self._horizon.model, self._horizon.state(self._later[-1])
        if not self._goals.gains.any():
            return 0.0
        m.steady_state, m.steady_input, m.pull = numbers(m.entries), numbers(m.manipulated), numbers([0])
        m.price, m.curvature = numbers(m.entries), numbers(range(TERMINAL_RANK), m.entries)
        away = [last[i] - m.steady_state[i] for i in m.entries]
        return (
            sum(m.price[i] * away[i] for i in m.entries)
            + sum(sum(m.curvature[r, i] * away[i] for i in m.entries) ** 2 for r in range(TERMINAL_RANK))
            + m.pull[0] * sum((m.scaled_input[k, j] - m.steady_input[j]) ** 2 for k, j in m.scaled_input)
        )

    def _add_proximity(self) -> Any:
        """Where many steady states are equally good, as for a tank's level, the nearest is taken."""
        m = self._horizon.model
        return 1e-7 * sum((m.state[0, i] - m.start[i]) ** 2 for i in m.entries)


def _outside(value: Any, low: Any, high: Any) -> Any:
    """The signed distance from a zone."""
    return pyo.Expr_if(value - low <= 0, value - low, pyo.Expr_if(value - high <= 0, 0, value - high))
