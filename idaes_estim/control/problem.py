"""The optimal control problem of NMPC, and the steady state that it should end near.

All that may change between steps is data, with a row for each sample. Variables and equations belong to the
nodes of the scenario tree, which are the samples if there is one scenario.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.base.var import VarData

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.compiler.elements import Term
from idaes_estim.control.intervals import Stagger, parts_of
from idaes_estim.control.request import Aims, Goals, Multipliers, Request, Scales
from idaes_estim.control.soft_bounds import SoftBounds
from idaes_estim.horizon.problem import Problem, SolverChoice, sample_key
from idaes_estim.horizon.transcription import Part, Scheme, Transcription, numbers
from idaes_estim.horizon.tree import Tree
from idaes_estim.model.chart import Chart
from idaes_estim.model.readout import Readout
from idaes_estim.solvers.nlp import Iterate, Program

TERMINAL_RANK = 6
# Stands for no limit on a scaled move.
_ANY_MOVE = 1e6
_INTERIOR = 1e-5
# Up to this many samples times states, unused rows cost so little that each goal gets both bounds.
_SMALL = 400


@dataclass(frozen=True)
class Layout:
    """With `inventories`, the horizon is one interval that ends where it began, with as much of each."""

    tree: Tree
    moves: int = 1
    has_end: bool = False  # Whether the intervals' lengths are data.
    settles: bool = False  # Whether there is a terminal cost from the best steady state.
    inventories: Matrix | None = None
    stagger: Stagger = field(default_factory=Stagger)


class ControlProblem:
    """`model.value[name, k]` is a quantity at sample k from 1 on, or an input held from sample k, unscaled.

    On a tree it has the scenario as a third index. `floors` are the scaled states' lower bounds, which only
    guide the solver.
    """

    def __init__(
        self,
        chart: Chart,
        goals: Goals,
        scales: Scales,
        soft: SoftBounds,
        scheme: Scheme,
        choice: SolverChoice,
        layout: Layout,
        floors: Vector | None = None,
    ) -> None:
        self._goals, self._scales, self._soft, self._layout = goals, scales, soft, layout
        self._steady, tree = layout.inventories is not None, layout.tree
        self.inventories = np.empty((0, 0)) if layout.inventories is None else layout.inventories
        self._horizon = horizon = Transcription(
            "steady state" if self._steady else "NMPC", chart, tree, scheme
        )
        self._parents, self._depths = tree.parents.tolist(), tree.depths.tolist()
        self._later, self._rows = list(range(1, tree.n_intervals + 1)), range(tree.length)
        self._unit, self._sample_of = scales.inputs[goals.manipulated], tree.depths[: tree.n_decisions]
        self._groups: dict[str, Indices] = {}
        self.built = np.zeros((2, len(soft.names)), dtype=bool)  # The soft bounds that have rows.
        self._aims: Aims | None = None
        self._soft_data: tuple[bytes, bytes, Program] | None = None
        self._input_limits: tuple[Matrix | None, Matrix | None] = None, None
        m = horizon.model
        m.inputs = pyo.Set(initialize=range(len(goals.inputs)))
        m.manipulated = pyo.Set(initialize=goals.manipulated.tolist())
        m.decisions = pyo.RangeSet(0, tree.n_decisions - 1)
        m.quantities = pyo.Set(initialize=range(len(goals.quantities)))
        m.start, m.drift, m.offset = numbers(m.entries), numbers(m.entries), numbers(m.quantities)
        m.given_input = numbers(range(-1, tree.length), m.inputs)
        m.scaled_input = pyo.Var(m.decisions, m.manipulated)
        self._add_dynamics()
        self._add_values()
        self._late = [] if tree.is_chain else list(layout.stagger.late)
        if self._late:
            self._add_first_moves()
        violations = self._add_own_bounds("soft", self._first_sides(tree.n_intervals * len(chart.states)))
        terminal = self._add_proximity() if self._steady else self._add_moves() + self._add_terminal_cost()
        m.objective = pyo.Objective(expr=self._add_cost() + terminal + violations)
        role = None if floors is None else partial(self._role, floors)
        self.problem = Problem(horizon, choice, role, scales.objective)

    def add_bounds(self, sides: Mask, limits: Readout | None = None) -> None:
        """Rows for more soft bounds, on a problem that may have been solved or added to already.

        They are either the goals', or else the flowsheet's, whose quantities are `limits`.
        """
        m, name = self.problem.model, f"soft_{len(self._groups) + 1}"
        before = set(m.component_map())
        if limits is None:
            penalty = self._add_own_bounds(name, sides)
        else:
            penalty = self._add_soft_bounds(name, self._horizon.observe(name, limits, self._later), sides)
        m.objective.expr = m.objective.expr + penalty
        self.problem.adopt(
            [c for c in m.component_objects((pyo.Var, pyo.Param)) if c.local_name not in before]
        )

    def set(self, request: Request) -> None:
        """A steady problem takes the conditions of the horizon's last interval."""
        problem, aims, rows = self.problem, request.aims, slice(-1 if self._steady else 0, None)
        problem.set(
            start=request.start.x,
            drift=request.drift,
            offset=request.offset,
            given_input=np.concatenate([request.start.u[None], request.inputs[rows]]),
            setpoint=request.setpoints[:, rows],
            input_setpoint=request.input_setpoints[:, rows],
        )
        if aims is not self._aims:
            self._aims = aims
            problem.set(
                weight=aims.weights[rows], gain=aims.gains[rows], input_weight=aims.input_weights[rows]
            )
            if not self._steady:
                problem.set(move_weight=aims.move_weights, span=aims.spans)
        soft = request.soft_bounds.tobytes(), request.penalties.tobytes(), problem.program
        changed, self._soft_data = soft != self._soft_data, soft
        for name, columns in self._groups.items() if changed else ():
            bounds = request.soft_bounds[:, rows][:, :, columns]
            finite = np.isfinite(bounds)
            factor = _SIGNS / self._soft.scale[columns]
            data = factor * finite, np.where(finite, factor * bounds, 1.0), request.penalties[columns]
            problem.set(**dict(zip((f"{name}_factor", f"{name}_edge", f"{name}_penalty"), data, strict=True)))
        if not self._steady:
            problem.set(last_input=request.last_input[self._goals.manipulated])
            if len(request.shifts):
                problem.set(shift=request.shifts)
            if request.committed is not None:
                self._set_stagger(request, request.committed)
        bounds_set, rates_set = self._input_limits
        if bounds_set is not request.input_bounds:
            self.bound_inputs(request.input_bounds[:, rows][:, self._sample_of])
        if rates_set is not request.rate_limits and not self._steady:
            problem.set(largest_move=np.minimum(request.rate_limits / self._unit, _ANY_MOVE))
        self._input_limits = request.input_bounds, request.rate_limits

    def _set_stagger(self, request: Request, committed: Indices) -> None:
        if request.lags is not None:
            spans, waiting = parts_of(request.aims.spans, request.lags)
            self.problem.set(part_span=spans, waiting=waiting)
        if self._late:
            first = committed[self._goals.manipulated.searchsorted(self._late)].clip(max=self._rows[-1])
            room = np.where(self._sample_of[:, None] == first, 0.0, np.inf)
            self.problem.set_bounds("from_first_move", -room, room)

    def bound_inputs(self, bounds: Matrix) -> None:
        """For each decision. Past the control horizon an equation holds the inputs, so they have none."""
        scaled = np.where(
            (self._sample_of < self._layout.moves)[:, None], bounds / self._unit, _SIGNS * np.inf
        )
        self.problem.set_bounds("scaled_input", *scaled)
        self._input_limits = None, self._input_limits[1]

    def excess(self, iterate: Iterate) -> Vector:
        """How far past each soft bound that has rows, at worst, in units of its scale."""
        worst = np.zeros(len(self._soft.names))
        for name, columns in self._groups.items():
            violations = iterate.x[self.problem.places(f"{name}_violation")].max(axis=0)
            worst[columns] = np.maximum(worst[columns], violations)
        return worst

    def penalised(self, iterate: Iterate) -> Vector:
        """What the penalty of each soft bound multiplies."""
        total = np.zeros(len(self._soft.names))
        for name, columns in self._groups.items():
            violations = iterate.x[self.problem.places(f"{name}_violation")]
            total[columns] += (violations + violations**2).sum(axis=0)
        return total

    def multipliers(self, iterate: Iterate) -> Callable[[], Multipliers]:
        """They are read on request, whatever has become of the problem by then."""
        return partial(self._multipliers, self.problem.program, self.problem.places("scaled_input"), iterate)

    def _multipliers(self, program: Program, inputs: Indices, iterate: Iterate) -> Multipliers:
        movable, m = self._goals.manipulated.tolist(), self.problem.model
        rates, soft = np.zeros(inputs.shape), np.zeros((2, len(self._later), len(self._soft.names)))
        added: dict[str, float] = {}
        # An interior point has a small multiplier on every limit, however far away.
        least = _INTERIOR if iterate.on_rows[~program.equalities].all() else 1e-8
        for place in np.flatnonzero(~program.equalities & (iterate.on_rows > least)).tolist():
            row, force = program.rows[place], float(iterate.on_rows[place])
            component = row.parent_component()
            if component is m.rate_limit:
                d, j = row.index()
                rates[d, movable.index(j)] += force / self._scales.inputs[j]
            elif (
                component is not None
                and (name := component.local_name.removesuffix("_bound")) in self._groups
            ):
                node, side, i = row.index()
                column = self._groups[name][i]
                soft[side, node - 1, column] += force / self._soft.scale[column]
            elif component is not None:
                added[component.name] = added.get(component.name, 0.0) + force
        on_inputs = iterate.on_bounds[inputs]
        return Multipliers(on_inputs * (np.abs(on_inputs) > least) / self._unit, rates, soft, added)

    def _role(self, floors: Vector, variable: VarData) -> tuple[bool, float]:
        name, k, rest = sample_key(variable)
        if name == "scaled_input":
            return self._depths[k] < self._layout.moves, -np.inf
        chosen = name == "first_move" or name.endswith("_violation")
        return chosen, floors[rest[-1]] if name in ("state", "path") else -np.inf

    def _held(self, k: int) -> list[Term]:
        """The inputs over interval k, or before the first if k is -1."""
        m, k = self._horizon.model, 0 if self._steady else k
        if k < 0:
            return [m.given_input[-1, j] for j in m.inputs]
        decision = self._parents[k]
        return [
            float(self._scales.inputs[j]) * m.scaled_input[decision, j]
            if j in m.manipulated
            else m.given_input[self._depths[decision], j]
            for j in m.inputs
        ]

    def _add_dynamics(self) -> None:
        horizon, m, depths = self._horizon, self._horizon.model, self._depths
        m.span = numbers(self._rows, value=1.0)
        branching = range(sum(0 < depth <= horizon.tree.splits for depth in depths))
        m.shift = numbers(branching, m.entries)

        def span(k: int) -> Term:
            return m.span[depths[k + 1] - 1] if self._layout.has_end else 1.0

        def start(k: int) -> list[Term]:
            state = horizon.state(self._parents[k])
            return [x + m.shift[k, i] for i, x in enumerate(state)] if k in branching else state

        horizon.collocate(
            self._held, span, start, self._add_parts() if self._layout.stagger.n_parts > 1 else None
        )
        m.link = pyo.Constraint(
            self._later,
            m.entries,
            rule=lambda m, k, i: m.state[k, i] == horizon.ends[k - 1][i] + span(k - 1) * m.drift[i],
        )
        # An inventory comes back to where it began whatever that is, so it is held at its present value.
        held = self.inventories @ self.inventories.T

        def begin(m: BlockData, k: int, i: int) -> Term:
            if not self._steady or i not in m.path_entries:
                return m.start[i] - m.state[0, i] == 0
            members = np.flatnonzero(held[i]).tolist() if i < len(held) else []
            missing = sum(float(held[i, j]) * (m.start[j] - m.state[0, j]) for j in members)
            return m.state[1, i] - m.state[0, i] + missing == 0

        m.begin = pyo.Constraint([0], m.entries, rule=begin)

    def _add_parts(self) -> Callable[[int], list[Part]]:
        """Inputs with different dead times switch at different times within an interval."""
        m, parts = self._horizon.model, range(self._layout.stagger.n_parts)
        m.part_span, m.waiting = numbers(self._rows, parts), numbers(parts, m.inputs)

        def split(k: int) -> list[Part]:
            old, new = self._held(self._parents[k] - 1), self._held(k)
            inputs = [[u + m.waiting[p, j] * (old[j] - u) for j, u in enumerate(new)] for p in parts[:-1]]
            return [(u, m.part_span[self._depths[k + 1] - 1, p]) for p, u in enumerate([*inputs, new])]

        return split

    def _add_first_moves(self) -> None:
        """A slow input's present move is felt after the tree has branched, but is one for all scenarios."""
        m = self._horizon.model
        m.first_move = pyo.Var([0], self._late, initialize=0.0)
        m.from_first_move = pyo.Var(m.decisions, self._late, initialize=0.0)
        m.shared_move = pyo.Constraint(
            m.decisions,
            self._late,
            rule=lambda m, d, j: m.from_first_move[d, j] == m.scaled_input[d, j] - m.first_move[0, j],
        )

    def _add_values(self) -> None:
        m, goals, tree = self._horizon.model, self._goals, self._horizon.tree
        observed = self._horizon.observe("sample", goals.quantities, self._later)
        # On a tree an index without a scenario must be refused, or a constraint on it would hold nowhere.
        names = list(dict.fromkeys(goals.inputs + goals.quantities.names))
        index = (pyo.Any,) if tree.is_chain else (names, range(tree.length + 1), range(len(tree.paths)))
        m.value = pyo.Expression(*index)
        self._values: dict[int, list[Term]] = {}
        for scenario, path in enumerate(tree.paths.tolist()):
            rest = () if tree.is_chain else (scenario,)
            for k, node in enumerate(path[1:], 1):
                for name, value in zip(goals.inputs, self._held(node - 1), strict=True):
                    m.value[name, k - 1, *rest] = value
                read = [value + m.offset[i] for i, value in enumerate(observed[node])]
                for i, name in enumerate(goals.quantities.names):
                    # An input has the index of the sample that it is held from, and is read at the next.
                    if name not in goals.inputs:
                        m.value[name, k, *rest] = read[i]
                        read[i] = m.value[name, k, *rest]
                self._values.setdefault(node, read)

    def _add_cost(self) -> Term:
        m, goals, rows = self._horizon.model, self._goals, self._rows
        tracked, gained = goals.tracked.tolist(), goals.gained.tolist()
        m.setpoint, m.input_setpoint = (
            numbers(range(2), rows, tracked),
            numbers(range(2), rows, m.manipulated),
        )
        m.weight, m.gain = numbers(rows, tracked), numbers(rows, gained)
        m.input_weight, total = numbers(rows, m.manipulated), []
        for node, values in self._values.items():
            k, inputs = self._depths[node] - 1, self._held(node - 1)
            terms = [m.gain[k, i] * values[i] for i in gained]
            terms += [m.weight[k, i] * _outside(values[i], m.setpoint, k, i) ** 2 for i in tracked]
            terms += [
                m.input_weight[k, j] * _outside(inputs[j], m.input_setpoint, k, j) ** 2
                for j in np.flatnonzero(goals.tracked_inputs).tolist()
            ]
            total.append(self._probability(node) * sum(terms))
        return sum(total) / self._scales.objective

    def _probability(self, node: int) -> float:
        return float(self._horizon.tree.probabilities[node])

    def _first_sides(self, size: int) -> Mask:
        goals, sides = self._goals, np.zeros_like(self.built)
        count = len(goals.quantities)
        sides[:, :count] = goals.sides
        sides[:, self._soft.terminal] = np.isfinite(goals.terminal_bounds[:, goals.terminal])
        if size <= _SMALL:
            sides[:, np.concatenate([goals.tracked, goals.gained, np.nonzero(goals.sides)[1]])] = True
        return sides

    def _add_own_bounds(self, name: str, sides: Mask) -> Term:
        sources = self._soft.sources[sides.any(axis=0)].tolist()
        values = {node: [every[i] for i in sources] for node, every in self._values.items()}
        return self._add_soft_bounds(name, values, sides)

    def _add_soft_bounds(self, name: str, values: dict[int, list[Term]], sides: Mask) -> Term:
        """A side that is open at some sample has the factor zero there."""
        m, columns = self._horizon.model, np.flatnonzero(sides.any(axis=0))
        if not len(columns):
            return 0.0
        places, self._groups[name], self.built = range(len(columns)), columns, self.built | sides
        violation = pyo.Var(self._later, places, bounds=(0, None), initialize=0.0)
        factor, edge = (numbers(range(2), self._rows, places) for _ in range(2))
        penalty, bound = numbers(places), pyo.Constraint(self._later, range(2), places)
        parts = {"violation": violation, "factor": factor, "edge": edge, "penalty": penalty, "bound": bound}
        for suffix, component in parts.items():
            m.add_component(f"{name}_{suffix}", component)
        for node in self._later:
            k = self._depths[node] - 1
            for side, i in np.argwhere(sides[:, columns]).tolist():
                passed = factor[side, k, i] * values[node][i] - edge[side, k, i]
                bound[node, side, i] = passed - violation[node, i] <= 0
        return sum(penalty[i] * (v + v**2) for (_, i), v in violation.items())

    def _add_moves(self) -> Term:
        m, goals, scale = self._horizon.model, self._goals, self._scales.inputs.tolist()
        m.last_input = numbers(m.manipulated)
        m.move_weight, m.largest_move = (numbers(self._rows, m.manipulated) for _ in range(2))
        m.rate_limit, m.no_move = (pyo.Constraint(m.decisions, m.manipulated) for _ in range(2))
        terms = []
        for d in m.decisions:
            k = self._depths[d]
            for j in m.manipulated:
                before = m.scaled_input[self._parents[d - 1], j] if d else m.last_input[j] / scale[j]
                move = m.scaled_input[d, j] - before
                if k >= self._layout.moves:
                    # An input that is not being moved goes on along its given course.
                    m.no_move[d, j] = move - (m.given_input[k, j] - m.given_input[k - 1, j]) / scale[j] == 0
                    continue
                terms.append(self._probability(d) * scale[j] ** 2 * m.move_weight[k, j] * move**2)
                if np.isfinite(goals.rate_limits[j]):
                    m.rate_limit[d, j] = pyo.inequality(-m.largest_move[k, j], move, m.largest_move[k, j])
        return sum(terms) / self._scales.objective

    def _add_terminal_cost(self) -> Term:
        """What the last state is worth, and a pull towards the best steady input, for economics only."""
        if not self._layout.settles:
            return 0.0
        m, terms = self._horizon.model, []
        m.steady_state, m.steady_input, m.pull = numbers(m.entries), numbers(m.manipulated), numbers([0])
        m.price, m.curvature = numbers(m.entries), numbers(range(TERMINAL_RANK), m.entries)
        for leaf in self._horizon.tree.paths[:, -1].tolist():
            worth = sum(m.price[i] * (m.state[leaf, i] - m.start[i]) for i in m.entries)
            away = [m.state[leaf, i] - m.steady_state[i] for i in m.entries]
            bowl = sum(sum(m.curvature[r, i] * away[i] for i in m.entries) ** 2 for r in range(TERMINAL_RANK))
            terms.append(self._probability(leaf) * (worth + bowl))
        pulls = (self._probability(d) * (u - m.steady_input[j]) ** 2 for (d, j), u in m.scaled_input.items())
        return sum(terms) + m.pull[0] * sum(pulls)

    def _add_proximity(self) -> Term:
        """Where many steady states are equally good, as for a tank's level, the nearest is taken."""
        m = self._horizon.model
        return 1e-7 * sum((m.state[0, i] - m.start[i]) ** 2 for i in m.entries)


_SIGNS = np.array([-1.0, 1.0])[:, None, None]


def _outside(value: Any, zones: Any, k: int, i: int) -> Term:
    """The signed distance from a zone."""
    low, high = zones[0, k, i], zones[1, k, i]
    return pyo.Expr_if(value - low <= 0, value - low, pyo.Expr_if(value - high <= 0, 0, value - high))
