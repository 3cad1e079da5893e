"""Scales for the control problem, from how far the inputs can move each quantity over the horizon."""

from dataclasses import replace

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.problem import Goals, Scales
from idaes_estim.errors import EvaluationError
from idaes_estim.model.compiled import CompiledModel

# An input with no weight of any kind gets this one on its scaled moves, so that the plan is unique.
_DEFAULT_MOVE_WEIGHT = 1e-3
# Cheap moves of an input whose third derivative counts would let the plan zigzag out of the model's range.
_ROUGH_MOVE_WEIGHT = 3.0
_NUDGE = 1e-3


def scale_goals(model: CompiledModel, goals: Goals, length: int) -> tuple[Goals, Scales]:
    """Also fills in the move weights that are NaN."""
    start = model.start
    width = goals.input_upper - goals.input_lower
    size = np.where(np.abs(start.u) > 1e-3 * np.where(np.isfinite(width), width, 0), np.abs(start.u), width)
    inputs = np.fmin(size, np.where(width > 0, width, np.inf))
    inputs = np.where(np.isfinite(inputs) & (inputs > 0), inputs, 1.0)

    def response(u: Vector) -> Matrix:
        point, rows = start, []
        for _ in range(length):
            point, values = goals.quantities.values(model.step(point, u, model.sample_time))
            rows.append(values)
        return np.array(rows)

    _, values, slopes = goals.quantities.linearize(start)
    by_state, reach = np.abs(slopes).sum(axis=1), np.zeros(len(values))
    try:
        still = response(start.u)
        for j in goals.manipulated:
            nudge = _NUDGE * inputs[j] * (1 if start.u[j] < goals.input_upper[j] else -1)
            reach += np.abs(response(start.u + nudge * np.eye(len(inputs))[j]) - still).max(axis=0) / _NUDGE
    except EvaluationError:
        pass
    fallback = np.where(by_state + np.abs(values) > 0, by_state + np.abs(values), 1.0)
    quantities = np.where(reach > 1e-4 * by_state + 1e-12 * fallback, reach, fallback)
    unweighted = np.isnan(goals.move_weights)
    costs = np.append(
        goals.weights * quantities**2 + np.abs(goals.gains) * quantities,
        (goals.input_weights + np.nan_to_num(goals.move_weights)) * inputs**2,
    )
    objective = float(costs.max()) or 1.0
    default = np.where(goals.input_weights > 0, 0.0, _DEFAULT_MOVE_WEIGHT * objective / inputs**2)
    for ramp in start.chart.ramps:
        if ramp.rough:
            default[ramp.input] = _ROUGH_MOVE_WEIGHT * objective / inputs[ramp.input] ** 2
    filled = replace(goals, move_weights=np.where(unweighted, default, goals.move_weights))
    return filled, Scales(inputs, quantities, objective)
