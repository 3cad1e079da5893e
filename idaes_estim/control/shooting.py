"""The control problem solved on the inputs alone, with the accurate integrator: single shooting.

Collocation has no solution where a reactor ignites within one element, or a tank runs dry. The integrator
follows both. Each iterate here is a plan that the plant can really follow and is better than the one before,
so the search can also stop at a deadline. The method is Gauss-Newton with Levenberg-Marquardt damping.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.limits import Limits
from idaes_estim.control.problem import PENALTY, Goals, Request, Scales, TerminalCost
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout

MOST_ITERATIONS = 60
_TOLERANCE, _SENSITIVITY_TOLERANCE, _NUDGE = 1e-7, 1e-4, 1e-4
# The search has converged when a step gains less than this share of the cost.
_CONVERGED = 1e-4
_LEAST_DAMPING, _MOST_DAMPING = 1e-7, 1e9
_MOST_SOFT_ROWS = 150


class OutOfTime(Exception):
    """The deadline has passed."""


@dataclass(frozen=True)
class Rollout:
    """Where `inputs` lead. `points` start with the present, and `values` are those at the later samples."""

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


def advance(model: CompiledModel, point: Point, u: Vector) -> Point:
    """One sample on, in the same states."""
    end = model.step(point, u, model.sample_time, _TOLERANCE)
    return end if end.chart is point.chart else model.in_chart(end, point.chart)[0]


def step_jacobians(
    model: CompiledModel, point: Point, u: Vector, directions: Matrix, reached: Vector | None = None
) -> tuple[Matrix, Matrix]:
    """Of the next state: in the state, and along each of the `directions` in which the input may move.

    `reached` is that state as `advance` gives it, if it is known.
    """
    end, F = model.linearize_step(point, u, model.sample_time, np.full(len(point.x), _SENSITIVITY_TOLERANCE))
    if end.chart is not point.chart:
        F = model.in_chart(end, point.chart)[1] @ F
    x = advance(model, point, u).x if reached is None else reached
    return F, np.array([advance(model, point, u + _NUDGE * d).x - x for d in directions]).T / _NUDGE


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
    """One request's problem. It has the collocation problem's cost, but not what a user has added to that."""

    def __init__(
        self,
        model: CompiledModel,
        goals: Goals,
        scales: Scales,
        limits: Limits,
        moves: int,
        request: Request,
        terminal: TerminalCost | None,
        deadline: float,
    ) -> None:
        self._model, self._goals, self._scales, self._limits = model, goals, scales, limits
        self._moves, self._request, self._terminal, self._deadline = moves, request, terminal, deadline
        self._chosen, self._unit = goals.manipulated, scales.inputs[goals.manipulated]
        self._tracked = np.flatnonzero(goals.weights)
        self._soft = np.append(goals.bounded, len(goals.quantities) + np.arange(len(limits.scale)))
        self._soft_scale = np.append(scales.quantities[goals.bounded], limits.scale)
        self._soft_bounds = np.concatenate([request.soft_bounds, request.limits], axis=2)
        self._root_weights = [
            np.sqrt(weights / scales.objective)
            for weights in (
                goals.weights[self._tracked],
                goals.input_weights[self._chosen],
                goals.move_weights[self._chosen],
            )
        ]
        # The planned inputs' Jacobian in the free choices, which are the scaled inputs of the first `moves`.
        length, count = len(request.inputs), len(self._chosen)
        held = np.eye(moves)[np.minimum(np.arange(length), moves - 1)]
        self._input_jacobian = np.kron(held, np.diag(self._unit)).reshape(length, count, -1)
        self._move_jacobian = np.diff(self._input_jacobian, axis=0, prepend=0)

    def best_of(self, plans: Iterable[Matrix]) -> Rollout | None:
        """Each plan has a column for each manipulated input. Those that there is no time for are left out."""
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
        for j in range(len(self._chosen)):
            for side, sign in enumerate((-1, 1)):
                plan, edge = held.copy(), bounds[side, :, j]
                plan[:, j] = np.where(np.isfinite(edge), edge, held[:, j] + sign * self._unit[j])
                yield plan

    def roll_out(self, plan: Matrix) -> Rollout | None:
        """Of the nearest plan within the bounds and rate limits. None if the model cannot follow it."""
        request, goals = self._request, self._goals
        inputs, points, rows = request.inputs.copy(), [request.start], []
        inputs[:, self._chosen] = plan = self._admissible(plan)
        try:
            for u in inputs:
                self._check_time()
                end = advance(self._model, points[-1], u)
                end, own = goals.quantities.values(end.moved_to(end.x + request.drift))
                end, limited = self._limits.quantities.values(end)
                points.append(end)
                rows.append(np.append(own + request.offset, limited))
        except EvaluationError:
            return None
        values = np.array(rows)
        soft, (lower, upper) = values[:, self._soft], self._soft_bounds
        excess = np.maximum(lower - soft, soft - upper) / self._soft_scale
        tracked = values[:, self._tracked]
        errors = (
            tracked - np.clip(tracked, *request.setpoints),
            plan - np.clip(plan, *request.input_setpoints),
            np.diff(plan, axis=0, prepend=request.last_input[None, self._chosen]),
        )
        residuals = [(root * error).ravel() for root, error in zip(self._root_weights, errors, strict=True)]
        linear = float((values[:, : len(goals.gains)] @ goals.gains).sum()) / self._scales.objective
        if (terminal := self._terminal) is not None:
            away = points[-1].x - terminal.steady_state
            pulled = np.sqrt(terminal.pull) * (plan / self._unit - terminal.steady_input)
            residuals += [terminal.curvature @ away, pulled.ravel()]
            linear += float(terminal.price @ away)
        residual, violation = np.concatenate(residuals), _penalty(excess)
        cost = float(residual @ residual) + linear + violation
        return (
            Rollout(inputs, points, values, excess, residual, violation, cost) if np.isfinite(cost) else None
        )

    def improve(self, best: Rollout, iterations: int = MOST_ITERATIONS) -> tuple[Rollout, bool]:
        """The best plan that the iterations and the time allow, and whether it is a local optimum."""
        damping = 1e-3
        try:
            for _ in range(iterations):
                model = self._linearise(best)
                while True:
                    self._check_time()
                    step, promised = self._step(best, *model, damping)
                    enough = _CONVERGED * (abs(best.cost - best.violation) + 1e-2 * best.violation + 1e-6)
                    if step is not None and promised < enough:
                        return best, True
                    trial = None
                    if step is not None:
                        trial = self.roll_out(best.inputs[:, self._chosen] + self._input_jacobian @ step)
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

    def _check_time(self) -> None:
        if perf_counter() > self._deadline:
            raise OutOfTime

    def _admissible(self, plan: Matrix) -> Matrix:
        plan, before = plan.copy(), self._request.last_input[self._chosen]
        rate, (lower, upper) = self._goals.rate_limits[self._chosen], self._request.input_bounds
        for k in range(len(plan)):
            wanted = np.clip(plan[k], before - rate, before + rate) if k < self._moves else before
            plan[k] = before = np.clip(wanted, lower[k], upper[k])
        return plan

    def _linearise(self, at: Rollout) -> tuple[Matrix, Vector, np.ndarray]:
        """In the free choices: the residuals' Jacobian, the linear cost's gradient, and the excess's."""
        goals, chosen, request = self._goals, self._chosen, self._request
        by_input, size = self._input_jacobian, self._input_jacobian.shape[2]
        sensitivity, rows = np.zeros((len(request.start.x), size)), []
        for k, (u, point, end) in enumerate(zip(at.inputs, at.points, at.points[1:], strict=False)):
            self._check_time()
            # Differences are taken inwards, since the model may have no value past an input's bound.
            signed = (
                np.where(u[chosen] + _NUDGE * self._unit > request.input_bounds[1, k], -1, 1) * self._unit
            )
            directions = np.eye(len(u))[chosen] * signed[:, None]
            F, G = step_jacobians(self._model, point, u, directions, end.x - request.drift)
            sensitivity = F @ sensitivity + (G / signed) @ by_input[k]
            if k and point.chart.jumps.any():
                x = advance(self._model, point, u).x
                befores = (Point(point.chart, point.x, point.z, point.u + _NUDGE * d) for d in directions)
                G = np.array([advance(self._model, before, u).x - x for before in befores]).T / _NUDGE
                sensitivity += (G / signed) @ by_input[k - 1]
            rows.append(
                np.vstack(
                    [
                        part.linearize(end)[2] @ sensitivity
                        + part.input_jacobian(end)[:, chosen] @ by_input[k]
                        for part in (goals.quantities, self._limits.quantities)
                    ]
                )
            )
        by_value, plan = np.array(rows), at.inputs[:, chosen]
        errors = (
            by_value[:, self._tracked] * _counts(at.values[:, self._tracked], request.setpoints),
            by_input * _counts(plan, request.input_setpoints),
            self._move_jacobian,
        )
        parts = [
            (root[:, None] * e).reshape(-1, size) for root, e in zip(self._root_weights, errors, strict=True)
        ]
        gradient = goals.gains @ by_value[:, : len(goals.gains)].sum(axis=0) / self._scales.objective
        if (terminal := self._terminal) is not None:
            pulled = np.sqrt(terminal.pull) * by_input / self._unit[:, None]
            parts += [terminal.curvature @ sensitivity, pulled.reshape(-1, size)]
            gradient = gradient + terminal.price @ sensitivity
        soft, (lower, upper) = at.values[:, self._soft], self._soft_bounds
        side = np.where(soft - upper > lower - soft, 1.0, -1.0) / self._soft_scale
        return np.vstack(parts), gradient, (by_value[:, self._soft] * side[:, :, None]).reshape(-1, size)

    def _step(
        self, at: Rollout, J: Matrix, linear: Vector, by_excess: Matrix, damping: float
    ) -> tuple[Vector | None, float]:
        """The damped quadratic programme's step, and the fall in cost that it promises."""
        request, chosen, size = self._request, self._chosen, J.shape[1]
        excess, reach = at.excess.ravel(), np.abs(by_excess).sum(axis=1) + 1e-12
        nearest = np.argsort(-excess / reach)[:_MOST_SOFT_ROWS]
        near = nearest[excess[nearest] + reach[nearest] > 0]
        count, plan = len(near), at.inputs[:, chosen]
        # Violations are counted in units that give them a curvature of one.
        root = np.sqrt(2 * PENALTY)
        H = np.eye(size + count)
        H[:size, :size] = 2 * J.T @ J + damping * np.eye(size)
        gradient = 2 * J.T @ at.residuals + linear
        room = (request.input_bounds - plan) / self._unit
        room[:, self._moves - 1] = (
            room[0, self._moves - 1 :].max(axis=0),
            room[1, self._moves - 1 :].min(axis=0),
        )
        lower, upper = np.minimum(room[0, : self._moves], 0), np.maximum(room[1, : self._moves], 0)
        rate = np.tile(self._goals.rate_limits[chosen], self._moves)
        limited = np.flatnonzero(np.isfinite(rate))
        moved = np.diff(plan, axis=0, prepend=request.last_input[None, chosen]).ravel()[limited]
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
            g=np.append(gradient, np.full(count, PENALTY / root)),
            a=A,
            lba=np.append(np.full(count, -np.inf), np.minimum(-rate[limited] - moved, 0)),
            uba=np.append(-excess[near], np.maximum(rate[limited] - moved, 0)),
            lbx=np.append(np.maximum(lower, -1), np.zeros(count)),
            ubx=np.append(np.minimum(upper, 1), np.full(count, np.inf)),
        )
        if not solver.stats()["success"]:
            return None, 0.0
        step = np.array(found["x"].nonzeros()[:size])
        after = _penalty(excess[near] + by_excess[near] @ step)
        return step, _penalty(excess[near]) - after - gradient @ step - float(np.sum((J @ step) ** 2))


def _penalty(excess: np.ndarray) -> float:
    violation = np.maximum(excess, 0.0)
    return PENALTY * float((violation + violation**2).sum())


def _counts(values: Matrix, zones: Matrix) -> np.ndarray:
    """Where a distance from the zone has a slope, shaped to multiply a Jacobian."""
    return ((values <= zones[0]) | (values >= zones[1]))[:, :, None]
