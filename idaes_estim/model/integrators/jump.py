"""The jump of the states when an input changes that a holdup must follow at once."""

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.integrators.stepping import integrate_point, integrate_rows
from idaes_estim.model.integrators.system import ARRIVED, GOING, INCONSISTENT, STALLED, System

_PROGRESS_TOLERANCE = 1e-6


def _system(chart: Chart) -> System:
    dae = chart.jump[0]
    return chart.built("jump", lambda: System.of(dae, np.arange(dae.z.numel()), dae.z.numel()))


def jump(point: Point, u: Vector, tolerance: Vector, with_sensitivity: bool) -> tuple[Point, Matrix | None]:
    """The point just after the inputs change to `u`, and its Jacobian in the point before."""
    (dae, places), none = point.chart.jump, np.empty(0)
    x, z, both = (
        np.append(point.x, 0.0),
        np.append(point.z[places], np.zeros(len(places))),
        np.append(point.u, u),
    )
    jacobian = np.empty((len(x) * with_sensitivity, len(x)))
    tolerance = np.append(tolerance, _PROGRESS_TOLERANCE)
    status = integrate_point(
        _system(point.chart), x, z, both.astype(float), 1.0, 1.0, tolerance, none, none, jacobian
    )[0]
    if status == INCONSISTENT:
        raise dae.no_solution(x, z, both)
    if status != ARRIVED:
        raise EvaluationError("the holdups cannot follow so large a change of input")
    after = Point(point.chart, x[:-1], point.z, u, point.step).with_unknowns(places, z[: len(places)])
    return after, jacobian[:-1, :-1] if with_sensitivity else None


def jump_rows(
    chart: Chart, x: Matrix, z: Matrix, ok: Mask, before: Vector, after: Vector, tolerance: Vector
) -> tuple[Matrix, Matrix, Mask]:
    """As `jump` for each row that is `ok`: the new x and z, and which rows got there."""
    places, count = chart.jump[1], len(x)
    states, unknowns = np.zeros((count, x.shape[1] + 1)), np.zeros((count, 2 * len(places)))
    states[:, :-1], unknowns[:, : len(places)] = x, z[:, places]
    both, statuses = np.append(before, after).astype(float), np.where(ok, GOING, STALLED)
    tolerance = np.append(tolerance, _PROGRESS_TOLERANCE)
    integrate_rows(
        _system(chart), states, unknowns, both, np.ones(count), np.ones(count), tolerance, statuses
    )
    z = z.copy()
    z[:, places] = unknowns[:, : len(places)]
    return states[:, :-1], z, statuses == ARRIVED
