"""The control problem solved on the inputs alone, with the accurate integrator: single shooting.

Collocation has no solution where a reactor ignites within one element, or a tank runs dry. The integrator
follows both. Each iterate here is a plan that the plant can really follow and is better than the one before,
so the search can also stop at a deadline. The method is Gauss-Newton with Levenberg-Marquardt damping.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.formulation import Formulation
from idaes_estim.control.intervals import NUDGE, advance, step_jacobians
from idaes_estim.control.request import Multipliers, Request, TerminalCost
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout

MOST_ITERATIONS = 60
# The search has converged when a step gains less than this share of the cost.
_CONVERGED = 1e-4
_LEAST_DAMPING, _MOST_DAMPING = 1e-7, 1e9
_MOST_SOFT_ROWS, _MOST_CORRECTIONS = 150, 4
# Past this many choices the scenarios share their inputs, which is safe but no longer the optimum.
_MOST_CHOICES = 600


class OutOfTime(Exception):
    """The deadline has passed."""


@dataclass(frozen=True)
class Rollout:
    """Where the `inputs` of each decision lead. `points` are at every node, `values` at all but the first."""

    inputs: Matrix
    points: list[Point]
    values: Matrix
    excess: Matrix  # Past each soft bound, in units of its scale; negative if it is kept.
    residuals: Vector  # Their squares are the quadratic part of the cost.
    violation: float
    cost: float

    @property
    def states(self) -> Matrix:
        return np.array([point.x for point in self.points])


def prepare_shooting(model: CompiledModel, point: Point, readouts: Iterable[Readout]) -> None:
    """Build what is otherwise built on first use, so that the first search can keep its deadline too."""
    ca.has_conic("daqp")
    with suppress(EvaluationError):
        step_jacobians(model, point, point.u, np.zeros((1, len(point.u))))
        for readout in readouts:
            readout.values(point)
            readout.linearize(point)
            readout.input_jacobian(point)


class Shooting:
    """One request's problem. It has the collocation problem's cost, but not what a user has added to that.

    A plan has a row for each decision of the tree, or for each sample, and a column for each movable input.
    """

    def __init__(
        self, parts: Formulation, request: Request, terminal: TerminalCost | None, deadline: float
    ) -> None:
        goals, scales, tree, aims = parts.goals, parts.scales, parts.tree, request.aims
        self._model, self._goals, self._limits, self._tree = parts.model, goals, parts.limits, tree
        self._request, self._terminal, self.deadline = request, terminal, deadline
        self._chosen, self._unit = goals.manipulated, scales.inputs[goals.manipulated]
        self.iterations = 0
        # The sample at which each decision is made, and that at which each interval starts.
        decided, started = tree.depths[: tree.n_decisions], tree.depths[1:] - 1
        self._decided, self._spans, self._before = (
            decided,
            aims.spans[started],
            tree.parents[: len(decided) - 1],
        )
        self.bounds, self._rates = request.input_bounds[:, decided], request.rate_limits[decided]
        self._moving = (decided < parts.moves)[:, None] | ~aims.free
        self._setpoints, self._input_setpoints = (
            request.setpoints[:, started],
            request.input_setpoints[:, decided],
        )
        self._columns = columns = np.flatnonzero(np.isfinite(request.soft_bounds).any(axis=(0, 1)))
        self._soft, self._soft_scale = parts.soft.sources[columns], parts.soft.scale[columns]
        self._soft_bounds = request.soft_bounds[:, :, columns][:, started]
        self._penalties = np.tile(request.penalties[columns], tree.n_intervals)
        chance = tree.probabilities[:, None]
        self._chances, self._leaves = chance[: len(decided)], tree.paths[:, -1]
        self._gains = chance[1:] * aims.gains[started] / scales.objective
        self._root_weights = [
            np.sqrt(weights / scales.objective)
            for weights in (
                chance[1:] * aims.weights[started],
                self._chances * aims.input_weights[decided],
                self._chances * aims.move_weights[decided],
            )
        ]
        # The free choices are the scaled inputs of the decisions within the control horizon.
        self._choice_of = np.arange(len(decided))
        for d in np.flatnonzero(decided >= parts.moves):
            self._choice_of[d] = self._choice_of[self._before[d - 1]]
        # A slow input's present move is felt after the tree has branched, and must not branch with it.
        waits = request.committed is not None and request.committed.any()
        is_small = (self._choice_of.max() + 1) * len(self._unit) <= _MOST_CHOICES
        self.is_exact = tree.is_chain or (is_small and not waits)
        if not self.is_exact:
            self._choice_of = np.minimum(decided, parts.moves - 1)
        self._deciding = np.unique(self._choice_of, return_index=True)[1]
        held = np.eye(len(self._deciding))[self._choice_of]
        self._input_jacobian = np.kron(held, np.diag(self._unit)).reshape(len(decided), len(self._unit), -1)
        self._move_jacobian = self._moves(self._input_jacobian, 0 * self._input_jacobian[0])

    def best_of(self, plans: Iterable[Matrix]) -> Rollout | None:
        """Plans that there is no time for are left out."""
        found = []
        try:
            for plan in plans:
                if (rollout := self.roll_out(plan)) is not None:
                    found.append(rollout)
        except OutOfTime:
            pass
        return min(found, key=lambda rollout: rollout.cost, default=None)

    def extremes(self) -> Iterator[Matrix]:
        """Each input in turn at either end of its range, with the others held."""
        held, bounds = self._request.inputs[:, self._chosen], self._request.input_bounds
        for j in np.flatnonzero(self._request.aims.free):
            for side, sign in enumerate((-1, 1)):
                plan, edge = held.copy(), bounds[side, :, j]
                plan[:, j] = np.where(np.isfinite(edge), edge, held[:, j] + sign * self._unit[j])
                yield plan

    def roll_out(self, plan: Matrix) -> Rollout | None:
        """Of the nearest plan within the bounds and rate limits. None if the model cannot follow it."""
        request, goals, tree = self._request, self._goals, self._tree
        inputs, points, rows = request.inputs[self._decided], [request.start], []
        inputs[:, self._chosen] = plan = self._admissible(plan)
        try:
            for k, (parent, span) in enumerate(zip(tree.parents.tolist(), self._spans.tolist(), strict=True)):
                self._check_time()
                end = advance(
                    self._model, request.branched(k, points[parent]), inputs[parent], span, request.lags
                )
                end, own = goals.quantities.values(end.moved_to(end.x + span * request.drift))
                end, limited = self._limits.quantities.values(end)
                points.append(end)
                rows.append(np.append(own + request.offset, limited))
        except EvaluationError:
            return None
        values = np.array(rows)
        soft, (lower, upper) = values[:, self._soft], self._soft_bounds
        excess = np.maximum(lower - soft, soft - upper) / self._soft_scale
        tracked = values[:, goals.tracked]
        errors = (
            tracked - np.clip(tracked, *self._setpoints),
            plan - np.clip(plan, *self._input_setpoints),
            self._moves(plan, request.last_input[self._chosen]),
        )
        residuals = [(root * error).ravel() for root, error in zip(self._root_weights, errors, strict=True)]
        linear = float((values[:, goals.gained] * self._gains).sum())
        if (terminal := self._terminal) is not None:
            ends = np.array([points[leaf].x for leaf in self._leaves])
            away = (ends - terminal.steady_state) / np.sqrt(len(ends))
            pulled = np.sqrt(terminal.pull * self._chances) * (plan / self._unit - terminal.steady_input)
            residuals += [(away @ terminal.curvature.T).ravel(), pulled.ravel()]
            linear += float(terminal.price @ (ends.mean(axis=0) - request.start.x))
        residual, violation = np.concatenate(residuals), _penalty(excess.ravel(), self._penalties)
        cost = float(residual @ residual) + linear + violation
        return (
            Rollout(inputs, points, values, excess, residual, violation, cost) if np.isfinite(cost) else None
        )

    def worst_excess(self, rollout: Rollout) -> Vector:
        """For every column of the soft bounds."""
        worst = np.zeros(len(self._request.penalties))
        worst[self._columns] = rollout.excess.max(axis=0).clip(0)
        return worst

    def penalised(self, rollout: Rollout) -> Vector:
        """What the penalty of each of those columns multiplies."""
        total, violations = np.zeros(len(self._request.penalties)), rollout.excess.clip(0)
        total[self._columns] = (violations + violations**2).sum(axis=0)
        return total

    def multipliers(self, plan: Matrix) -> Multipliers | None:
        """Of a plan that is an optimum, from the quadratic programme there. None if that has no solution."""
        self.deadline = np.inf
        with suppress(EvaluationError):
            if (at := self.roll_out(plan)) is not None:
                return self._step(at, *self._linearise(at), damping=0.1)[2]
        return None

    def improve(self, best: Rollout, iterations: int = MOST_ITERATIONS) -> tuple[Rollout, bool]:
        """The best plan that the iterations and the time allow, and whether it is a local optimum."""
        damping = 1e-3
        try:
            for _ in range(iterations):
                model, self.iterations = self._linearise(best), self.iterations + 1
                while True:
                    self._check_time()
                    step, promised, _ = self._step(best, *model, damping)
                    enough = _CONVERGED * (abs(best.cost - best.violation) + 1e-2 * best.violation + 1e-6)
                    if step is not None and promised < enough:
                        return best, True
                    trial = None if step is None else self._try(best, model, damping, step, promised)
                    if trial is not None and best.cost - trial.cost > 0.05 * promised:
                        break
                    if (damping := 10 * damping) > _MOST_DAMPING:
                        return best, False
                if best.cost - trial.cost > 0.5 * promised:
                    damping = max(damping / 10, _LEAST_DAMPING)
                best = trial
        except (OutOfTime, EvaluationError):
            pass
        return best, False

    def _try(
        self, at: Rollout, model: tuple[Matrix, Vector, Matrix], damping: float, step: Vector, promised: float
    ) -> Rollout | None:
        """The step's rollout, with second-order corrections.

        A step along a curved bound passes it a little, and the penalty would otherwise allow only tiny steps.
        """
        trial = self.roll_out(at.inputs[:, self._chosen] + self._input_jacobian @ step)
        for _ in range(_MOST_CORRECTIONS):
            if trial is None or at.cost - trial.cost > 0.5 * promised or trial.violation <= at.violation:
                break
            bent = replace(at, excess=trial.excess - (model[2] @ step).reshape(at.excess.shape))
            if (corrected := self._step(bent, *model, damping)[0]) is None:
                break
            other = self.roll_out(at.inputs[:, self._chosen] + self._input_jacobian @ corrected)
            if other is None or other.cost >= trial.cost:
                break
            step, trial = corrected, other
        return trial

    def _check_time(self) -> None:
        if perf_counter() > self.deadline:
            raise OutOfTime

    def _moves(self, plan: np.ndarray, last: np.ndarray) -> np.ndarray:
        return plan - np.concatenate([last[None], plan[self._before]])

    def _admissible(self, plan: Matrix) -> Matrix:
        plan = plan.copy() if len(plan) == len(self._decided) else plan[self._decided]
        if not self.is_exact:
            plan = plan[self._tree.paths[0, self._decided]]
        for d in range(len(plan)):
            before = plan[self._before[d - 1]] if d else self._request.last_input[self._chosen]
            wanted = np.clip(plan[d], before - self._rates[d], before + self._rates[d])
            plan[d] = np.clip(np.where(self._moving[d], wanted, before), *self.bounds[:, d])
        return plan

    def _linearise(self, at: Rollout) -> tuple[Matrix, Vector, np.ndarray]:
        """In the free choices: the residuals' Jacobian, the linear cost's gradient, and the excess's."""
        goals, chosen, request, parents = self._goals, self._chosen, self._request, self._tree.parents
        by_input, size, free = self._input_jacobian, self._input_jacobian.shape[2], request.aims.free
        counted = np.unique(np.concatenate([goals.tracked, goals.gained, self._soft]))
        sensitivities, rows = [np.zeros((len(request.start.x), size))], []
        for k, (d, span, end) in enumerate(zip(parents, self._spans.tolist(), at.points[1:], strict=True)):
            self._check_time()
            u, point = at.inputs[d], request.branched(k, at.points[d])
            # Differences are taken inwards, since the model may have no value past an input's bound.
            upper = request.input_bounds[1, self._decided[d]]
            signed = (np.where(u[chosen] + NUDGE * self._unit > upper, -1, 1) * self._unit)[free]
            directions, x = np.eye(len(u))[chosen[free]] * signed[:, None], end.x - span * request.drift
            F, G = step_jacobians(self._model, point, u, directions, x, span, request.lags)
            sensitivity = F @ sensitivities[d] + (G / signed) @ by_input[d, free]
            if d and (point.chart.jumps.any() or request.lags is not None):
                befores = (Point(point.chart, point.x, point.z, point.u + NUDGE * way) for way in directions)
                G = (
                    np.array(
                        [advance(self._model, before, u, span, request.lags).x - x for before in befores]
                    ).T
                    / NUDGE
                )
                sensitivity += (G / signed) @ by_input[parents[d - 1], free]
            sensitivities.append(sensitivity)
            readouts = goals.quantities, self._limits.quantities
            on_state = np.vstack([part.linearize(end)[2] for part in readouts])[counted]
            on_input = np.vstack([part.input_jacobian(end) for part in readouts])[counted]
            rows.append(on_state @ sensitivity + on_input[:, chosen] @ by_input[d])
        by_value, plan = np.array(rows), at.inputs[:, chosen]
        by_tracked, by_gained, by_soft = (
            by_value[:, np.searchsorted(counted, places)]
            for places in (goals.tracked, goals.gained, self._soft)
        )
        errors = (
            by_tracked * _counts(at.values[:, goals.tracked], self._setpoints),
            by_input * _counts(plan, self._input_setpoints),
            self._move_jacobian,
        )
        parts = [
            (root[:, :, None] * e).reshape(-1, size)
            for root, e in zip(self._root_weights, errors, strict=True)
        ]
        gradient = np.einsum("ki,kij->j", self._gains, by_gained)
        if (terminal := self._terminal) is not None:
            ends = np.array([sensitivities[leaf] for leaf in self._leaves])
            pulled = (np.sqrt(terminal.pull * self._chances) / self._unit)[:, :, None] * by_input
            parts += [
                (terminal.curvature @ ends).reshape(-1, size) / np.sqrt(len(ends)),
                pulled.reshape(-1, size),
            ]
            gradient = gradient + terminal.price @ ends.mean(axis=0)
        side = np.where(self._is_nearer_upper(at), 1.0, -1.0) / self._soft_scale
        return np.vstack(parts), gradient, (by_soft * side[:, :, None]).reshape(-1, size)

    def _is_nearer_upper(self, at: Rollout) -> np.ndarray:
        soft, (lower, upper) = at.values[:, self._soft], self._soft_bounds
        return np.asarray(soft - upper > lower - soft)

    def _step(
        self, at: Rollout, J: Matrix, linear: Vector, by_excess: Matrix, damping: float
    ) -> tuple[Vector | None, float, Multipliers | None]:
        """The damped quadratic programme's step, the fall in cost that it promises, and its multipliers."""
        request, chosen, size = self._request, self._chosen, J.shape[1]
        excess, reach = at.excess.ravel(), np.abs(by_excess).sum(axis=1) + 1e-12
        nearest = np.argsort(-excess / reach)[: _MOST_SOFT_ROWS * min(len(self._leaves), 3)]
        near = nearest[excess[nearest] + reach[nearest] > 0]
        count, plan, penalties = len(near), at.inputs[:, chosen], self._penalties[near]
        # Violations are counted in units that give them a curvature of one.
        root = np.sqrt(2 * penalties)
        H = np.eye(size + count)
        H[:size, :size] = 2 * J.T @ J + damping * np.eye(size)
        gradient = 2 * J.T @ at.residuals + linear
        room = ((self.bounds - plan) / self._unit)[:, self._deciding]
        lower, upper = np.minimum(room[0], 0), np.maximum(room[1], 0)
        rate = self._rates.ravel()
        limited = np.flatnonzero(
            np.isfinite(rate) & np.isin(np.arange(len(rate)) // len(chosen), self._deciding)
        )
        moved = self._moves(plan, request.last_input[chosen]).ravel()[limited]
        A = np.block(
            [
                [by_excess[near], -np.eye(count) / root],
                [self._move_jacobian.reshape(-1, size)[limited], np.zeros((len(limited), count))],
            ]
        )
        shapes = {"h": ca.Sparsity.dense(*H.shape), "a": ca.Sparsity.dense(*A.shape)}
        solver = ca.conic("step", "daqp", shapes, {"error_on_fail": False, "daqp": {"primal_tol": 1e-9}})
        found = solver(
            h=H,
            g=np.append(gradient, penalties / root),
            a=A,
            lba=np.append(np.full(count, -np.inf), np.minimum(-rate[limited] - moved, 0)),
            uba=np.append(-excess[near], np.maximum(rate[limited] - moved, 0)),
            lbx=np.append(np.maximum(lower, -1), np.zeros(count)),
            ubx=np.append(np.minimum(upper, 1), np.full(count, np.inf)),
        )
        if not solver.stats()["success"]:
            return None, 0.0, None
        step, on_bounds, on_rows = (np.array(found[key].nonzeros()) for key in ("x", "lam_x", "lam_a"))
        step, on_inputs, on_rates, on_excess = (
            step[:size],
            0 * plan,
            np.zeros(len(rate)),
            np.zeros(len(excess)),
        )
        on_inputs[self._deciding] = (on_bounds[:size] * (np.abs(step) < 0.999)).reshape(
            lower.shape
        ) / self._unit
        on_excess[near], on_rates[limited] = on_rows[:count], np.abs(on_rows[count:])
        on_soft, above = np.zeros((2, len(at.excess), len(request.penalties))), self._is_nearer_upper(at)
        on_soft[:, :, self._columns] = on_excess.reshape(above.shape) / self._soft_scale * [~above, above]
        gained = _penalty(excess[near], penalties) - _penalty(
            excess[near] + by_excess[near] @ step, penalties
        )
        promised = gained - gradient @ step - float(np.sum((J @ step) ** 2))
        return step, promised, Multipliers(on_inputs, on_rates.reshape(plan.shape), on_soft, {})


def _penalty(excess: Vector, penalties: Vector) -> float:
    violation = np.maximum(excess, 0.0)
    return float(penalties @ (violation + violation**2))


def _counts(values: Matrix, zones: Matrix) -> np.ndarray:
    """Where a distance from the zone has a slope, shaped to multiply a Jacobian."""
    return ((values <= zones[0]) | (values >= zones[1]))[:, :, None]
