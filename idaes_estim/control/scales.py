"""Scales for the control problem, from how far the inputs can move each quantity over the horizon."""

from contextlib import suppress

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.request import Goals, Scales
from idaes_estim.control.setting import Schedules, constants
from idaes_estim.errors import EvaluationError
from idaes_estim.model.compiled import CompiledModel

# An input with no weight of any kind gets this one on its scaled moves, so that the plan is unique.
# An integer input moves by its whole scale at once, and so gets less.
_DEFAULT_MOVE_WEIGHT, _DEFAULT_SWITCH_WEIGHT = 1e-3, 1e-7
# Cheap moves of an input whose third derivative counts would let the plan zigzag out of the model's range.
_ROUGH_MOVE_WEIGHT = 3.0
_NUDGE, _STRIDES = 1e-3, 0.4 ** np.arange(6)


def find_scales(model: CompiledModel, goals: Goals, schedules: Schedules, length: int) -> Scales:
    start = model.start
    width = goals.input_range[1] - goals.input_range[0]
    size = np.where(np.abs(start.u) > 1e-3 * np.where(np.isfinite(width), width, 0), np.abs(start.u), width)
    inputs = np.fmin(size, np.where(width > 0, width, np.inf))
    inputs = np.where(np.isfinite(inputs) & (inputs > 0), inputs, 1.0)

    def response(u: Vector) -> Matrix:
        point, rows = start, []
        for _ in range(length):
            point, values = goals.quantities.values(model.step(point, u, model.sample_time))
            rows.append(values)
        return np.array(rows)

    _, values, jacobian = goals.quantities.linearize(start)
    by_state, reach = np.abs(jacobian).sum(axis=1), np.zeros(len(values))
    fallback = np.where(by_state + np.abs(values) > 0, by_state + np.abs(values), 1.0)
    least_reach = 1e-4 * by_state + 1e-12 * fallback
    try:
        still = response(start.u)
        manipulated = np.flatnonzero(constants(schedules["manipulated"], goals.inputs, 0.0)).tolist()
        for j in manipulated:
            nudge = _NUDGE * inputs[j] * (1 if start.u[j] < goals.input_range[1, j] else -1)
            reach += np.abs(response(start.u + nudge * np.eye(len(inputs))[j]) - still).max(axis=0) / _NUDGE
        if (
            start.chart.can_change_phase
            and (flat := reach <= np.fmax(least_reach, 1e-9 * np.abs(values)))[goals.tracked].any()
        ):
            # These move only once a fluid has changed its phase, which takes more than a nudge.
            for j, edges in zip(manipulated, goals.input_range.T[manipulated], strict=True):
                for move in (edges - start.u[j])[np.isfinite(edges) & (edges != start.u[j])]:
                    # A wide bound can lie outside the fluid's range.
                    for tried in move * _STRIDES:
                        with suppress(EvaluationError):
                            far = response(start.u + tried * np.eye(len(inputs))[j])
                            moved = np.abs(far - still).max(axis=0) * inputs[j] / abs(tried)
                            reach[flat] = np.fmax(reach, moved)[flat]
                            break
    except EvaluationError:
        pass
    quantities = np.where(reach > least_reach, reach, fallback)
    least = np.where(goals.integer, _DEFAULT_SWITCH_WEIGHT, _DEFAULT_MOVE_WEIGHT)
    least[[ramp.input for ramp in start.chart.ramps if ramp.rough]] = _ROUGH_MOVE_WEIGHT
    objective = weights_in_force(goals, schedules, Scales(inputs, quantities, 1.0, least))[3]
    return Scales(inputs, quantities, objective, least)


def weights_in_force(
    goals: Goals, schedules: Schedules, scales: Scales
) -> tuple[Vector, Vector, Vector, float]:
    """On the quantities, on the inputs and on their moves, and the size that these give the objective."""
    weights = constants(schedules["weights"], goals.quantities.names, 0.0)
    input_weights = constants(schedules["weights"], goals.inputs, 0.0)
    move_weights = constants(schedules["move_weights"], goals.inputs, np.nan)
    gains, inputs = np.abs(goals.gains) + np.abs(goals.final_gains), scales.inputs
    costs = np.append(
        weights * scales.quantities**2 + gains * scales.quantities,
        (input_weights + np.nan_to_num(move_weights)) * inputs**2,
    )
    objective = float(costs.max()) or scales.objective
    default = np.where(input_weights > 0, 0.0, scales.least_move_weights * objective / inputs**2)
    return weights, input_weights, np.where(np.isnan(move_weights), default, move_weights), objective
