"""The optimal control problem of NMPC, and the steady state that it should end near."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo

from idaes_estim.arrays import Indices, Vector
from idaes_estim.horizon.problem import Problem, SolverChoice, sample_key
from idaes_estim.horizon.transcription import Scheme, Transcription, numbers
from idaes_estim.model.chart import Chart
from idaes_estim.model.readout import Readout

# On a violation, in units of the quantity's scale, against an objective of about one. It is exact: a bound
# that can be kept is kept.
_PENALTY = 2e3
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
        self._violations = self._add_soft_bounds(
            "soft", values, goals.lower[bounded], goals.upper[bounded], scales.quantities[bounded]
        )
        ending = self._add_proximity() if steady else self._add_moves() + self._add_ending()
        m.objective = pyo.Objective(expr=self._add_cost() + ending + self._violations)
        self.problem = Problem(horizon, choice, None if floors is None else partial(self._role, floors))
        self._additions = 0

    def add_limits(self, quantities: Readout, lower: Vector, upper: Vector, scale: Vector) -> None:
        """More soft bounds, on a problem that has been solved already."""
        self._additions += 1
        m, name = self.problem.model, f"limit_{self._additions}"
        before = set(m.component_map())
        values = self._horizon.observe(name, quantities, self._later)
        m.objective.expr = m.objective.expr + self._add_soft_bounds(name, values, lower, upper, scale)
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
        m.setpoint, m.input_setpoint = numbers(self._later, m.tracked), numbers(m.intervals, m.manipulated)
        names, terms = goals.quantities.names, []
        for k in self._later:
            terms += [
                float(goals.weights[i]) * (m.value[names[i], k] - m.setpoint[k, i]) ** 2 for i in m.tracked
            ]
            terms += [float(goals.gains[i]) * m.value[names[i], k] for i in np.flatnonzero(goals.gains)]
            terms += [
                float(goals.input_weights[j])
                * (m.value[goals.inputs[j], k - 1] - m.input_setpoint[k - 1, j]) ** 2
                for j in m.manipulated
            ]
        return sum(terms) / self._scales.objective

    def _add_soft_bounds(
        self, name: str, values: dict[int, list[Any]], lower: Vector, upper: Vector, scale: Vector
    ) -> Any:
        m, places = self._horizon.model, range(len(lower))
        violation, margin = pyo.Var(self._later, places, bounds=(0, None), initialize=0.0), numbers(places)
        m.add_component(f"{name}_violation", violation)
        m.add_component(f"{name}_margin", margin)
        for side, sign, edges in (("lower", -1.0, lower), ("upper", 1.0, upper)):
            m.add_component(f"{name}_{side}", bound := pyo.Constraint(self._later, places))
            for k in self._later:
                for i in np.flatnonzero(np.isfinite(edges)).tolist():
                    excess = sign * (values[k][i] - float(edges[i])) + margin[i]
                    bound[k, i] = excess / float(scale[i]) - violation[k, i] <= 0
        return _PENALTY * sum(v + v**2 for v in violation.values())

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

    def _add_ending(self) -> Any:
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
