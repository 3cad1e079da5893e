"""Newton's method on the optimality conditions, with the active set guessed from the multipliers.

From a shifted solution it needs one or two factorisations, where an interior-point method needs ten. It has
no line search, and gives up on whatever it cannot do quickly and surely.
"""

import numpy as np

from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Ints, ints
from idaes_estim.solvers.functions import find_gradient, find_hessian, linearise
from idaes_estim.solvers.riccati import eliminate, factorise, solve
from idaes_estim.solvers.search import FAILED, SOLVED, STOPPED, Search, must_stop, stiffness

# Lets a variable that has no effect stay where it is. It does not move the solution.
_REGULARISATION = 1e-11
_CONVERGED, _PREDICTED_ERROR = 1e-6, 3e-8
# The least violation that makes a constraint active, and the least pull that frees one.
_VIOLATION, _PULL = 1e-9, 1e-7
_FAST = 0.15
_MOST_STEPS, _MOST_FACTORISATIONS = 40, 12


@compiled
def _first_sides(search: Search, sides: Ints, caution: float) -> None:
    """A side is -1 at a lower bound, 1 at an upper, and otherwise 0."""
    values, lower, upper = search.values, search.lower, search.upper
    v, y, n = values.x, values.y, values.layout.n
    for i in range(n):
        v[i] = min(max(v[i], lower[i]), upper[i])
        pushed_up, pushed_down = y[i] > caution * (upper[i] - v[i]), -y[i] > caution * (v[i] - lower[i])
        sides[i] = 1 if pushed_up or lower[i] == upper[i] else -1 if pushed_down else 0
        if sides[i]:
            v[i] = upper[i] if sides[i] > 0 else lower[i]
        else:
            y[i] = 0.0
    linearise(values)
    for i in range(n, n + values.layout.m):
        sides[i] = lower[i] == upper[i] or y[i] > max(caution * (upper[i] - v[i]), _PULL)
        if not sides[i] and upper[i] < np.inf:
            y[i] = 0.0


@compiled
def _set_springs(search: Search, sides: Ints, weight: float) -> None:
    values, weights, forces = search.values, search.riccati.weights, search.riccati.forces
    v, y, lower, upper, n = values.x, values.y, search.lower, search.upper, values.layout.n
    for i in range(n + values.layout.m):
        if sides[i]:
            weights[i], forces[i] = weight, weight * (v[i] - (upper[i] if sides[i] > 0 else lower[i]))
        elif i < n or upper[i] < np.inf:
            weights[i], forces[i] = 0.0, -y[i]


@compiled
def _change_sides(search: Search, sides: Ints) -> bool:
    """Hold what the step would violate, and free what it would pull on. False if there is neither."""
    values, step, change, changed = search.values, search.riccati.step, search.riccati.change, False
    v, y, lower, upper = values.x, values.y, search.lower, search.upper
    for i in range(values.layout.n + values.layout.m):
        if sides[i]:
            if sides[i] * (y[i] + change[i]) < -_PULL and lower[i] != upper[i]:
                sides[i], changed = 0, True
        elif v[i] + step[i] > upper[i] + _VIOLATION:
            sides[i], changed = 1, True
        elif v[i] + step[i] < lower[i] - _VIOLATION:
            sides[i], changed = -1, True
    return changed


@compiled
def _take_multipliers(search: Search, sides: Ints) -> float:
    """Returns the largest change in the force of a spring."""
    y, change, largest = search.values.y, search.riccati.change, 0.0
    for i in range(search.values.layout.n + search.values.layout.m):
        y[i] += change[i]
        if sides[i]:
            largest = max(largest, abs(change[i]))
    return largest


@compiled
def _take_step(search: Search, sides: Ints, last: bool) -> None:
    x, step, lower, upper = search.values.x, search.riccati.step, search.lower, search.upper
    for i in range(search.values.layout.n):
        x[i] = min(max(x[i] + step[i], lower[i]), upper[i])
        if last and sides[i]:
            x[i] = upper[i] if sides[i] > 0 else lower[i]


@compiled
def active_set(search: Search, once: bool, longest_step: float, caution: float) -> int:
    """With `once`, solve only the quadratic programme at the guess: a real-time iteration.

    A constraint starts active if its multiplier is more than `caution` times its distance from the guess.
    """
    values, riccati = search.values, search.riccati
    sides = ints(search.arena, values.layout.n + values.layout.m)
    _first_sides(search, sides, caution)
    riccati.shift = _REGULARISATION
    linearised, factorised, n_factorisations, previous, weight = False, False, 0, np.inf, 0.0
    find_gradient(values, riccati.gradient)
    for _ in range(_MOST_STEPS):
        if must_stop(search):
            return STOPPED
        if not linearised:
            find_hessian(values)
            weight = stiffness(values)
            if not eliminate(riccati):
                return FAILED
        _set_springs(search, sides, weight)
        if not (linearised and factorised):
            n_factorisations += 1
            if n_factorisations > _MOST_FACTORISATIONS or not factorise(riccati):
                return FAILED
            linearised, factorised, previous = True, True, np.inf
        search.iterations += 1
        size = solve(riccati)
        # Old factors serve for as long as the steps shrink fast.
        if previous < np.inf and not size < max(_FAST * previous, 1e-3 * _CONVERGED):
            linearised = False
            continue
        if not size < longest_step:
            return FAILED
        if _change_sides(search, sides):
            factorised = False
            continue
        stretch = _take_multipliers(search, sides) / weight
        small = size < _CONVERGED or (
            size < 100 * _CONVERGED and size * size < _PREDICTED_ERROR * previous < np.inf
        )
        if (once or small) and stretch < 10 * _VIOLATION:
            _take_step(search, sides, True)
            return SOLVED
        if not once:
            _take_step(search, sides, False)
            linearise(values)
            previous = size
        find_gradient(values, riccati.gradient)
    return FAILED
