"""The Jacobian of a large plant's step, as a product of a few matrix exponentials.

Carrying every column through the integrator's own steps costs far more than a filter gains by it. So the
integrator carries the probe alone, and logs the Jacobian of the rates. The span is then cut into the fewest
pieces for which the exponentials of the mean Jacobians take the probe to where the integrator took it.
"""

import numpy as np
from scipy.special import binom, factorial, roots_laguerre

from idaes_estim.model.integrators.dormand_prince import SENSITIVITY_TOLERANCE
from idaes_estim.model.integrators.system import Path, at_least
from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Floats, clear, copy, floats
from idaes_estim.model.sparse_lu import Factors, add_scaled, factorise, new_factors, solve_block

# exp(z) is taken as a polynomial in 1 / (1 - _POLE z), so one factorisation serves. With this pole it is of
# fifth order, and L-stable (Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.6).
_DEGREE = 5
_POLE = float(1 / roots_laguerre(_DEGREE)[0][2])
_ORDERS = np.arange(_DEGREE)[:, None]
_WEIGHTS = np.linalg.solve(binom(_ORDERS + _ORDERS.T, _ORDERS) * _POLE**_ORDERS, 1 / factorial(_ORDERS[:, 0]))

# The error allowed over the whole span, in units of what the probe is allowed in one step.
_SLACK = 10.0
_PANEL = 32  # Columns that are taken together, so that they stay in the processor's cache.


@compiled
def _factorise_piece(path: Path, begin: float, end: float, factors: Factors, matrix: Floats) -> bool:
    """The identity over `_POLE`, less the integral of the Jacobian between those times."""
    system, n_entries, time = path.system, path.system.jacobian.n_entries, 0.0
    clear(n_entries, matrix)
    for k in range(path.n_logged):
        entry = path.log + k * (1 + n_entries)
        overlap = -at_least(-end, -time - entry[0]) - at_least(begin, time)
        if overlap > 0:
            add_scaled(n_entries, -overlap, entry + 1, matrix)
        time += entry[0]
    for i in range(system.n_states):
        matrix[system.diagonal[i]] += 1 / _POLE
    return factorise(factors, matrix)


@compiled
def _multiply(path: Path, factors: Factors, width: int, panel: Floats, scratch: Floats) -> None:
    """Multiply a panel of columns by the exponential, by Horner's rule."""
    count, whole = path.system.n_states * width, path.system.size * width
    clear(count, scratch)
    for power in range(_DEGREE - 1, -1, -1):
        weight = _WEIGHTS[power]
        for i in range(count):
            scratch[i] = (scratch[i] + weight * panel[i]) * (1 / _POLE)
        clear(whole - count, scratch + count)
        solve_block(factors, width, scratch, scratch + whole)
    copy(count, scratch, panel)


@compiled
def _carry(path: Path, pieces: int, factors: Factors, scratch: Floats, width: int, columns: Floats) -> bool:
    """Carry a matrix, stored by rows, over the span of the log."""
    n, n_entries, span = path.system.n_states, path.system.jacobian.n_entries, 0.0
    for k in range(path.n_logged):
        span += path.log[k * (1 + n_entries)]
    begin, panel = 0.0, scratch + n_entries
    for piece in range(pieces):
        # The pieces shorten towards the end, where fast modes follow the Jacobian of the moment.
        end = span * (1 - (1 - (piece + 1) / pieces) ** 1.5)
        if not _factorise_piece(path, begin, end, factors, scratch):
            return False
        for first in range(0, width, _PANEL):
            count = width - first if width - first < _PANEL else _PANEL
            for i in range(n):
                copy(count, columns + (i * width + first), panel + i * count)
            _multiply(path, factors, count, panel, panel + n * count)
            for i in range(n):
                copy(count, panel + i * count, columns + (i * width + first))
        begin = end
    return True


@compiled
def _agrees(path: Path, carried: Floats) -> bool:
    for i in range(path.system.n_states):
        allowed = _SLACK * at_least(SENSITIVITY_TOLERANCE * abs(path.tangents[i]), path.allowance[i])
        if not abs(carried[i] - path.tangents[i]) <= allowed:
            return False
    return True


@compiled
def jacobian_from_log(path: Path, probe: Floats, jacobian: Floats) -> bool:
    """Write the Jacobian of a path that carried `probe` alone. False if no few pieces are accurate enough."""
    system, n = path.system, path.system.n_states
    factors, carried = new_factors(path.arena, system.jacobian), floats(path.arena, n)
    scratch, pieces = floats(path.arena, system.jacobian.n_entries + 3 * system.size * _PANEL), 1
    while pieces <= 2 * path.n_logged:
        copy(n, probe, carried)
        if _carry(path, pieces, factors, scratch, 1, carried) and _agrees(path, carried):
            clear(n * n, jacobian)
            for i in range(n):
                jacobian[i * n + i] = 1.0
            return _carry(path, pieces, factors, scratch, n, jacobian)
        pieces += 1 + pieces // 4
    return False
