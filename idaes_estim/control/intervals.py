"""One interval of a plan on the accurate integrator, and its Jacobians."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel

_TOLERANCE, _SENSITIVITY_TOLERANCE = 1e-7, 1e-4
# The share of an input's scale by which it is moved for a finite difference.
NUDGE = 1e-4


@dataclass(frozen=True)
class Stagger:
    """What different dead times on the movable inputs ask of a problem's structure."""

    n_parts: int = 1  # Of each interval, one from each time within it at which some input switches.
    late: tuple[int, ...] = ()  # The inputs whose moves may be felt in a later interval than another's.


def parts_of(spans: Vector, lags: Vector) -> tuple[Matrix, Mask]:
    """The lengths of each interval's parts, and for each part the inputs that have yet to switch."""
    starts = np.union1d([0.0], lags)
    return np.diff(np.minimum(np.append(starts, np.inf), spans[:, None])), lags > starts[:, None]


def _course(before: Vector, u: Vector, span: float, lags: Vector | None) -> list[tuple[Vector, float]]:
    if lags is None:
        return [(u, span)] if span else []
    (spans,), waiting = parts_of(np.array([span]), lags)
    return [
        (np.where(old, before, u), length)
        for old, length in zip(waiting, spans.tolist(), strict=True)
        if length
    ]


def advance(
    model: CompiledModel, point: Point, u: Vector, span: float = 1.0, lags: Vector | None = None
) -> Point:
    """`span` samples on, in the same states. Each input keeps the point's value for its share in `lags`."""
    end = point
    for held, length in _course(point.u, u, span, lags):
        end = model.step(end, held, length * model.sample_time, _TOLERANCE)
    return end if end.chart is point.chart else model.in_chart(end, point.chart)[0]


def step_jacobians(
    model: CompiledModel,
    point: Point,
    u: Vector,
    directions: Matrix,
    reached: Vector | None = None,
    span: float = 1.0,
    lags: Vector | None = None,
) -> tuple[Matrix, Matrix]:
    """Of the next state: in the state, and along each of the `directions` in which the input may move.

    `reached` is that state as `advance` gives it, if it is known.
    """
    if not span:
        return np.eye(len(point.x)), np.zeros((len(point.x), len(directions)))
    tolerance, end, factors = np.full(len(point.x), _SENSITIVITY_TOLERANCE), point, []
    for held, length in _course(point.u, u, span, lags):
        end, F = model.linearize_step(end, held, length * model.sample_time, tolerance)
        factors.append(F)
    if end.chart is not point.chart:
        factors.append(model.in_chart(end, point.chart)[1])
    x = advance(model, point, u, span, lags).x if reached is None else reached
    G = np.array([advance(model, point, u + NUDGE * d, span, lags).x - x for d in directions]).T / NUDGE
    return reduce(np.matmul, reversed(factors)), G
