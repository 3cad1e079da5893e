"""One interval of a plan on the accurate integrator, and its Jacobians."""

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel

_TOLERANCE, _SENSITIVITY_TOLERANCE = 1e-7, 1e-4
# The share of an input's scale by which it is moved for a finite difference.
NUDGE = 1e-4


def advance(model: CompiledModel, point: Point, u: Vector, span: float = 1.0) -> Point:
    """`span` samples on, in the same states."""
    if not span:
        return point
    end = model.step(point, u, span * model.sample_time, _TOLERANCE)
    return end if end.chart is point.chart else model.in_chart(end, point.chart)[0]


def step_jacobians(
    model: CompiledModel,
    point: Point,
    u: Vector,
    directions: Matrix,
    reached: Vector | None = None,
    span: float = 1.0,
) -> tuple[Matrix, Matrix]:
    """Of the next state: in the state, and along each of the `directions` in which the input may move.

    `reached` is that state as `advance` gives it, if it is known.
    """
    if not span:
        return np.eye(len(point.x)), np.zeros((len(point.x), len(directions)))
    tolerance = np.full(len(point.x), _SENSITIVITY_TOLERANCE)
    end, F = model.linearize_step(point, u, span * model.sample_time, tolerance)
    if end.chart is not point.chart:
        F = model.in_chart(end, point.chart)[1] @ F
    x = advance(model, point, u, span).x if reached is None else reached
    return F, np.array([advance(model, point, u + NUDGE * d, span).x - x for d in directions]).T / NUDGE
