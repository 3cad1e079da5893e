"""Adaptive three-stage Radau IIA steps, for stiff systems and those with algebraic unknowns.

The error estimate is that of Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.8.
Sensitivities are those of the discrete step, by the implicit function theorem.
"""

import math

import numpy as np

from idaes_estim.model.integrators.dormand_prince import SENSITIVITY_TOLERANCE
from idaes_estim.model.integrators.system import (
    GOING,
    STALLED,
    Path,
    at_least,
    is_kinked,
    log_step,
    next_length,
    status_after,
    step_factor,
)
from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Floats, Structure, clear, copy, evaluate, floats, new
from idaes_estim.model.sparse_lu import Factors, add_scaled, factorise, new_factors, solve, solve_block

_ROOT6 = math.sqrt(6)
NODES = np.array([(4 - _ROOT6) / 10, (4 + _ROOT6) / 10, 1.0])
_POWERS = np.arange(1, 4)
# From the changes at the nodes to the collocation polynomial's coefficients, and to its rates at the nodes.
_COEFFICIENTS = np.linalg.inv(NODES[:, None] ** _POWERS)
_DERIVATIVES = (_POWERS * NODES[:, None] ** (_POWERS - 1)) @ _COEFFICIENTS
_FORCING = _DERIVATIVES.sum(axis=1)
_QUADRATURE = np.linalg.inv(_DERIVATIVES)[2].copy()
_GAMMA = 3 + 3 ** (2 / 3) - 3 ** (1 / 3)
_ERROR_WEIGHTS = np.array([-13 - 7 * _ROOT6, -13 + 7 * _ROOT6, -1]) / 3

# Rounding in a poorly conditioned loop keeps its unknowns from converging as far as the states can.
_LOOSEST_UNKNOWN = 1e-5
_MOST_TRIES = 3000


class _Step(Structure):
    """The work of a try at a step of length `h`. What belongs to the three nodes is stored node by node."""

    path: Path
    h: float
    weights: Floats
    changes: Floats  # Of w.
    linearised: Floats  # The rates and the entries of their Jacobian.
    tangents: Floats
    stage_factors: Factors
    damping_factors: Factors
    matrix: Floats
    vector: Floats


@compiled
def _linearise_nodes(step: _Step) -> None:
    """The residual of the collocation equations into `vector`, and their Jacobian into `matrix`."""
    path, system, matrix = step.path, step.path.system, step.matrix
    n, size, starts = system.n_states, system.size, system.jacobian.starts
    for node in range(3):
        rates, residual = (
            step.linearised + node * (size + system.jacobian.n_entries),
            step.vector + node * size,
        )
        copy(size, path.w, residual)
        add_scaled(size, 1.0, step.changes + node * size, residual)
        evaluate(system.linearised, residual, path.u, rates)
        for i in range(size):
            residual[i] = -rates[i]
            shift = system.stages.starts[node * size + i] - starts[i]
            for p in range(starts[i], starts[i + 1]):
                matrix[p + shift] = -rates[size + p]
            if i < n:
                matrix[system.diagonal[i] + shift] += _DERIVATIVES[node, node] / step.h
                matrix[starts[i + 1] + shift] = _DERIVATIVES[(node + 1) % 3, node] / step.h
                matrix[starts[i + 1] + shift + 1] = _DERIVATIVES[(node + 2) % 3, node] / step.h
        for other in range(3):
            add_scaled(n, _DERIVATIVES[node, other] / step.h, step.changes + other * size, residual)


@compiled
def _collocate(step: _Step) -> bool:
    """Newton's method on the changes at the nodes."""
    size, previous = step.path.system.size, math.inf
    kinked = is_kinked(step.path.system)
    setbacks_allowed = 3 if kinked else 0
    for _ in range(30 if kinked else 12):
        _linearise_nodes(step)
        if not factorise(step.stage_factors, step.matrix):
            return False
        solve(step.stage_factors, step.vector)
        squares = 0.0
        for node in range(3):
            for i in range(size):
                weighted = step.vector[node * size + i] * step.weights[i]
                squares += weighted * weighted
        # However short `h` is, a step onto the steep side of a kink overshoots, and a whole step back
        # crosses it again. Half steps stay on that side.
        share = 0.5 if kinked and squares > 0.1 * previous else 1.0
        add_scaled(3 * size, -share, step.vector, step.changes)
        if squares < 1e-2:
            return True
        if not squares < previous:
            setbacks_allowed -= 1
            if setbacks_allowed < 0 or not squares < math.inf:
                return False
        previous = squares
    return False


@compiled
def _extrapolate(step: _Step, last_changes: Floats, last_h: float) -> None:
    """Guess the changes from the last step's polynomial; or zero, if `last_h` is."""
    size = step.path.system.size
    clear(3 * size, step.changes)
    for node in range(3 if last_h else 0):
        time = 1 + NODES[node] * step.h / last_h
        for j in range(3):
            weight = time * (_COEFFICIENTS[0, j] + time * (_COEFFICIENTS[1, j] + time * _COEFFICIENTS[2, j]))
            add_scaled(size, weight - (j == 2), last_changes + j * size, step.changes + node * size)


@compiled
def _largest(count: int, values: Floats, weights: Floats) -> float:
    """Infinite if any is a NaN."""
    largest = 0.0
    for i in range(count):
        size = abs(values[i] * weights[i])
        if not size <= largest:
            largest = size if size == size else math.inf
    return largest


@compiled
def _measure(step: _Step, error: Floats) -> float:
    n = step.path.system.n_states
    largest = _largest(n, error, step.weights)
    if largest <= 1:
        return largest
    # Modes much faster than the step die out in it, but the first estimate does not see that.
    for i in range(step.path.system.size):
        error[i] = error[i] * (_GAMMA / step.h) if i < n else 0.0
    solve(step.damping_factors, error)
    return _largest(n, error, step.weights)


@compiled
def _state_error(step: _Step) -> float:
    """The step's error over what is allowed."""
    path, system, error = step.path, step.path.system, step.matrix
    n, size = system.n_states, system.size
    evaluate(system.linearised, path.w, path.u, error)
    damping = error + size
    for p in range(system.jacobian.n_entries):
        damping[p] = -damping[p]
    for i in range(n):
        damping[system.diagonal[i]] += _GAMMA / step.h
    if not factorise(step.damping_factors, damping):
        return math.inf
    for node in range(3):
        add_scaled(n, _ERROR_WEIGHTS[node] / step.h, step.changes + node * size, error)
    solve(step.damping_factors, error)
    return _measure(step, error)


@compiled
def _carry_tangents(step: _Step) -> float:
    """Find the tangents at the nodes, and return the probe's error over what is allowed."""
    path, width, drift = step.path, step.path.width, step.vector
    n, size, at_nodes = path.system.n_states, path.system.size, step.tangents
    clear(3 * size * width, at_nodes)
    for node in range(3):
        add_scaled(n * width, _FORCING[node] / step.h, path.tangents, at_nodes + node * size * width)
    solve_block(step.stage_factors, width, at_nodes, at_nodes + 3 * size * width)
    clear(size, drift)
    for i in range(n):
        before = path.tangents[i * width]
        drift[i] = _GAMMA * before / step.h
        for node in range(3):
            drift[i] += _ERROR_WEIGHTS[node] * (at_nodes[(node * size + i) * width] - before) / step.h
        step.weights[i] = 0.1 / at_least(SENSITIVITY_TOLERANCE * abs(before), path.allowance[i])
    solve(step.damping_factors, drift)
    for i in range(n):
        drift[i] -= path.tangents[i * width]
    return _measure(step, drift)


@compiled
def _accept(step: _Step) -> None:
    path, size, n_entries = step.path, step.path.system.size, step.path.system.jacobian.n_entries
    add_scaled(size, 1.0, step.changes + 2 * size, path.w)
    copy(path.system.n_states * path.width, step.tangents + 2 * size * path.width, path.tangents)
    path.remaining -= step.h
    if path.logging:
        mean = log_step(path, step.h)
        for node in range(3):
            add_scaled(
                n_entries, _QUADRATURE[node], step.linearised + (node * (size + n_entries) + size), mean
            )


@compiled
def radau(path: Path) -> int:
    """Carry the path on to its end, or as far as it can go. Its unknowns must be consistent."""
    system, arena = path.system, path.arena
    n, size, step = system.n_states, system.size, new(arena, _Step)
    step.path, step.weights, step.changes = path, floats(arena, size), floats(arena, 3 * size)
    step.linearised = floats(arena, 3 * (size + system.jacobian.n_entries))
    step.tangents, step.vector = floats(arena, 6 * size * path.width), floats(arena, 3 * size)
    step.matrix = floats(arena, size + system.stages.n_entries)
    step.stage_factors, step.damping_factors = (
        new_factors(arena, system.stages),
        new_factors(arena, system.jacobian),
    )
    allowed, loosest = floats(arena, n), _LOOSEST_UNKNOWN
    for i in range(n):
        # The estimate is of third order and the step of fifth, so the estimate may be this much larger.
        allowed[i] = 0.3 * path.tolerance[i] ** (2 / 3)
        loosest = at_least(allowed[i], loosest)
    last_changes, last_h = floats(arena, 3 * size), 0.0
    path.step = at_least(path.step, 1e-6)
    for _ in range(_MOST_TRIES):
        step.h, error = next_length(path), math.inf
        for i in range(size):
            step.weights[i] = 1 / at_least(abs(path.w[i]), 1.0) / (allowed[i] if i < n else loosest)
        _extrapolate(step, last_changes, last_h)
        if _collocate(step):
            error = _state_error(step)
            if path.width and error <= 1:
                error = at_least(_carry_tangents(step), error)
            path.step = step.h * step_factor(error, 0.25, 6.0)
        else:
            path.step, last_h = step.h / 4, 0.0
        if error <= 1:
            _accept(step)
            copy(3 * size, step.changes, last_changes)
            last_h = step.h
        status = status_after(path, error <= 1)
        if status != GOING:
            return status
    return STALLED
