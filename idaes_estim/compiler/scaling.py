"""Scales for variables and equations, found from the model itself."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Mask, Vector
from idaes_estim.compiler.system import System

REMNANT = 1e-11  # What a solver leaves of a value that should be zero is below this.
_NOTHING = 1e-25  # Not even a trace is as small.
_USUAL_SLOPE = 0.1  # Of a ramped input, as a share of its size in a sample.


def _largest(matrix: sparse.sparray, axis: int) -> Vector:
    if 0 in matrix.shape:
        return np.ones(matrix.shape[1 - axis])
    largest = abs(matrix).max(axis=axis).toarray().ravel()
    return np.where(largest > 0, largest, 1.0)


def row_weights(matrix: sparse.sparray) -> Vector:
    """Factors that make each row's largest entry one."""
    return 1 / _largest(matrix, axis=1)


def equilibrate(matrix: sparse.sparray) -> tuple[Vector, Vector]:
    """Row and column factors that bring the largest entry of each near one (Ruiz)."""
    rows, columns = row_weights(matrix), np.ones(matrix.shape[1])
    for _ in range(12):
        scaled = sparse.diags_array(rows) @ matrix @ sparse.diags_array(columns)
        rows, columns = rows / np.sqrt(_largest(scaled, 1)), columns / np.sqrt(_largest(scaled, 0))
    return rows, columns


def _constants(system: System) -> Mask:
    """Variables that follow, one by one, from equations with nothing else in them."""
    constant = np.zeros(len(system.names), dtype=bool)
    while (fresh := (system.pattern.T @ (system.pattern @ ~constant == 1) > 0) & ~constant).any():
        constant |= fresh
    return constant


def natural_scale(
    system: System, values: Vector, given: Vector | None = None, sample_time: float = 0.0
) -> Vector:
    """Each variable's size, or, where that is about zero, the size at which it would matter in an equation.

    `given` holds the user's own scales, and zero where there is none.
    """
    # A remnant as its coefficient would make a flow seem to need an enormous size.
    jacobian = sparse.coo_array(abs(system.linearize(values * (np.abs(values) >= REMNANT))[1]))
    usable = np.isfinite(jacobian.data) & (jacobian.data > 0)
    rows, columns, entries = jacobian.row[usable], jacobian.col[usable], jacobian.data[usable]
    scale = np.fmax(np.abs(values) * (np.abs(values) > _NOTHING), 0.0 if given is None else given)
    for slope, value in system.ramps.items():
        scale[slope] = max(scale[slope], _USUAL_SLOPE * scale[value])
    states, rates = list(system.rate_of), list(system.rate_of.values())
    # A constant, such as a pipe's area in square kilometres, is small in its own right.
    settled = _constants(system) & (np.abs(values) >= REMNANT) if sample_time else np.zeros(len(scale), bool)
    first_totals = None
    for _ in range(12):
        if sample_time:
            scale[rates] = np.fmax(scale[rates], scale[states] / sample_time)
        terms = entries * scale[columns]
        totals = np.bincount(rows, terms, len(system.equations))[rows]
        first_totals = totals if first_totals is None else first_totals
        small = scale[columns] < 1e-4
        # Raising the fraction of a trace species swamps its holdup and flows, which must follow however large
        # they are, or its balance looks singular.
        idle = np.bincount(columns, terms > 0.01 * totals, len(scale))[columns] == 0
        swamped = (totals > 1e4 * first_totals) & (terms < 1e-3 * totals)
        lost = (small & (terms < 1e-5 * totals)) | (swamped & (small | idle))
        implied = np.full(len(scale), np.inf)
        np.minimum.at(implied, columns[lost], totals[lost] / entries[lost])
        # A vanishing coefficient would imply any size at all.
        raised = (implied < 1e12) & ~settled
        if not raised.any():
            break
        scale[raised] = np.fmin(implied, np.fmax(scale, system.upper - system.lower))[raised]
    return np.where(scale > 1e-100, scale, 1.0)


def response_scale(system: System, given: Vector, sample_time: float) -> Vector:
    """Scales for tolerances, in a system of index one: a variable's value, or how far it is apt to move.

    They are powers of two, so that scaling loses no digit.
    """
    values, unknowns, states = system.values, system.unknowns, system.states
    jacobian, random = system.linearize(values)[1], np.random.default_rng(0)
    scale = np.abs(values)
    scale[: len(given)] = np.fmax(scale[: len(given)], given)
    drivers = system.inputs + system.parameters
    width = (system.upper - system.lower)[drivers]
    scale[drivers] = np.where(scale[drivers] > 0, scale[drivers], np.where(np.isfinite(width), width, 1.0))

    for slope, value in system.ramps.items():
        scale[slope] = _USUAL_SLOPE * scale[value]

    def response(matrix: sparse.sparray, moved: list[int], offset: Vector | float = 0.0) -> Vector:
        pushes = jacobian[:, moved] @ (scale[moved, None] * random.uniform(-1, 1, (len(moved), 4)))
        weights = sparse.diags_array(row_weights(matrix))
        try:
            moves = splu(sparse.csc_array(weights @ matrix)).solve(weights @ (pushes.T + offset).T)
        except RuntimeError:
            return np.zeros(matrix.shape[1])
        return np.nan_to_num(np.abs(moves).max(axis=1), posinf=0.0)

    # One implicit Euler step of a few samples, from the start, with the inputs moved.
    span, rates = 3 * sample_time, [system.rate_of[state] for state in states]
    places = np.searchsorted(unknowns, rates)
    follow = sparse.csc_array(
        (np.full(len(states), span), (range(len(states)), places)), (len(states), len(unknowns))
    )
    drift = jacobian[:, states] @ (span * values[rates])
    change = response(jacobian[:, unknowns] + jacobian[:, states] @ follow, drivers, drift)[places]
    scale[states] = np.fmax(scale[states], 0.1 * span * np.fmax(change, 0.1 * np.abs(values[rates])))
    idle = [state for state in states if scale[state] < 1e-12 * system.scale[state]]
    scale[idle] = system.scale[idle]
    scale[unknowns] = np.fmax(scale[unknowns], 0.01 * response(jacobian[:, unknowns], states + drivers))
    scale = np.where(scale > 1e-9 * system.scale, scale, system.scale)
    return np.exp2(np.round(np.log2(scale)))
