"""Adaptive Dormand-Prince steps, for a system with no algebraic unknowns."""

import numpy as np
from scipy.integrate import RK45

from idaes_estim.arrays import Vector
from idaes_estim.model.integrators.system import (
    GOING,
    Path,
    System,
    at_least,
    log_step,
    next_length,
    probe_direction,
    status_after,
    step_factor,
)
from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Floats, clear, copy, evaluate, floats
from idaes_estim.model.machine.simd import LANES, load, plus, store, zeros
from idaes_estim.model.sparse_lu import add_product, add_scaled

__all__ = ["SENSITIVITY_TOLERANCE", "STABLE_SPAN", "Probe", "dormand_prince", "probe_direction"]

SENSITIVITY_TOLERANCE = 1e-4
# How far along the negative real axis a step is stable, less a margin for those that are rejected.
STABLE_SPAN = 0.7 * 3.3

# A change of the state, and the error allowed in the change that it leads to.
Probe = tuple[Vector, Vector]

# Seven stages, of which the last is the first of the next step. The tableau has six weights for each.
_TABLEAU = np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B]).ravel()
_ERROR = np.array(RK45.E)


@compiled
def _tangent_rates(system: System, entries: Floats, width: int, tangents: Floats, rates: Floats) -> None:
    """The Jacobian times the tangents. Sums stay in registers, and a row's last lanes may overlap."""
    starts, columns, places = system.by_rows.starts, system.by_rows.rows, system.row_entries
    for row in range(system.n_states):
        for start in range(0, width, LANES):
            lane, total = min(start, width - LANES), zeros()
            for p in range(starts[row], starts[row + 1]):
                total = plus(total, entries[places[p]], load(tangents + (columns[p] * width + lane)))
            store(rates + (row * width + lane), total)


@compiled
def _stage(path: Path, point: Floats, linearised: Floats, rates: Floats) -> None:
    """The rates of x and of the tangents, which follow x in both `point` and `rates`."""
    system, n = path.system, path.system.n_states
    if not path.width:
        evaluate(system.rates, point, path.u, rates)
        return
    evaluate(system.linearised, point, path.u, linearised)
    copy(n, linearised, rates)
    if path.width < LANES:
        clear(n * path.width, rates + n)
        add_product(system.jacobian, linearised + n, path.width, point + n, rates + n)
    else:
        _tangent_rates(system, linearised + n, path.width, point + n, rates + n)


@compiled
def _error(path: Path, end: Floats, stages: Floats) -> float:
    """Of a step of unit length with these stages, over what is allowed."""
    n, width, squares = path.system.n_states, path.width, 0.0
    for i in range(2 * n if width else n):
        if i < n:
            place, allowed = i, path.tolerance[i] * at_least(abs(end[i]), 1.0)
        else:
            place = n + (i - n) * width
            allowed = at_least(SENSITIVITY_TOLERANCE * abs(end[place]), path.allowance[i - n])
        error = 0.0
        for stage in range(7):
            error += _ERROR[stage] * stages[stage * n * (1 + width) + place]
        squares += (error / allowed) * (error / allowed)
    return np.sqrt(squares)


@compiled
def dormand_prince(path: Path, most_tries: int) -> int:
    """Carry the path on. It is still `GOING` if the tries run out."""
    n, n_entries = path.system.n_states, path.system.jacobian.n_entries
    count, record = n * (1 + path.width), (n + n_entries if path.width else 0)
    end = floats(path.arena, 8 * count + 7 * record)
    stages, linearised, status = end + count, end + 8 * count, GOING
    _stage(path, path.w, linearised, stages)
    for _ in range(most_tries):
        h = next_length(path)
        for i in range(1, 7):
            copy(count, path.w, end)
            for j in range(i):
                add_scaled(count, h * _TABLEAU[6 * i + j], stages + j * count, end)
            _stage(path, end, linearised + i * record, stages + i * count)
        error = h * _error(path, end, stages)
        path.step = h * step_factor(error, 0.2, 5.0)
        if error <= 1:
            if path.logging:
                mean = log_step(path, h)
                for j in range(6):
                    add_scaled(n_entries, _TABLEAU[36 + j], linearised + (j * record + n), mean)
            path.remaining -= h
            copy(count, end, path.w)
            copy(count, stages + 6 * count, stages)
            copy(record, linearised + 6 * record, linearised)
        status = status_after(path, error <= 1)
        if status != GOING:
            break
    return status
