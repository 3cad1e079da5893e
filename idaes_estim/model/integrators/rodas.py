"""Adaptive steps of Hairer and Wanner's Rodas, for the many points of a batch.

It is linearly implicit: a step takes one factorisation, of a third of the size of Radau's, and no iteration.
"""

import math

import numpy as np

from idaes_estim.arrays import Matrix
from idaes_estim.model.integrators.system import (
    GOING,
    STALLED,
    Path,
    at_least,
    next_length,
    status_after,
    step_factor,
)
from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Floats, copy, evaluate, floats
from idaes_estim.model.sparse_lu import Factors, add_scaled, factorise, new_factors, solve


def _triangle(*rows: tuple[float, ...]) -> Matrix:
    return np.array([row + (0.0,) * (len(rows) - len(row)) for row in rows])


_GAMMA = 0.25
_LAST_STAGES = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895)
_A = _triangle(
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _LAST_STAGES,
    (*_LAST_STAGES, 1.0),
)
_C = _triangle(
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
)
_LOOSEST_UNKNOWN = 1e-3
_MOST_TRIES = 3000


@compiled
def _try_step(
    path: Path, h: float, factors: Factors, linearised: Floats, stages: Floats, end: Floats
) -> float:
    """Write the w that the step leads to, and return its error over what is allowed."""
    system, n, size = path.system, path.system.n_states, path.system.size
    evaluate(system.linearised, path.w, path.u, linearised)
    matrix = linearised + size
    for p in range(system.jacobian.n_entries):
        matrix[p] = -matrix[p]
    for i in range(n):
        matrix[system.diagonal[i]] += 1 / (_GAMMA * h)
    if not factorise(factors, matrix):
        return math.inf
    copy(size, linearised, stages)
    solve(factors, stages)
    for i in range(5):
        stage = stages + (i + 1) * size
        copy(size, path.w, end)
        for j in range(i + 1):
            add_scaled(size, _A[i, j], stages + j * size, end)
        evaluate(system.rates, end, path.u, stage)
        for j in range(i + 1):
            add_scaled(n, _C[i, j] / h, stages + j * size, stage)
        solve(factors, stage)
    last, largest = stages + 5 * size, 0.0
    add_scaled(size, 1.0, last, end)
    for i in range(size):
        allowed = path.tolerance[i] if i < n else _LOOSEST_UNKNOWN
        error = abs(last[i]) / (allowed * at_least(abs(path.w[i]), 1.0))
        if not error <= largest:
            largest = error if error == error else math.inf
    return largest


@compiled
def rodas(path: Path) -> tuple[int, float]:
    """Carry a path with no tangents on to its end, or as far as it can go. Gives its first step too."""
    system, size = path.system, path.system.size
    factors, end = (
        new_factors(path.arena, system.jacobian),
        floats(path.arena, 8 * size + system.jacobian.n_entries),
    )
    path.step, first = at_least(path.step, 1e-6), math.inf
    for _ in range(_MOST_TRIES):
        h = next_length(path)
        error = _try_step(path, h, factors, end + 7 * size, end + size, end)
        path.step = h * step_factor(error, 0.25, 5.0)
        if error <= 1:
            path.remaining -= h
            first = h if first == math.inf else first
            copy(size, end, path.w)
        status = status_after(path, error <= 1)
        if status != GOING:
            return status, first
    return STALLED, first
