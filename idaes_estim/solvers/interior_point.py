"""A primal-dual interior-point method with a filter line search, after Wächter and Biegler (2006).

It has no restoration phase: where the line search fails it gives up, and Ipopt can take over.
"""

import math

import numpy as np

from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Floats, Ints, Structure, clear, copy, floats, ints, new
from idaes_estim.solvers.functions import find_gradient, find_hessian, linearise
from idaes_estim.solvers.riccati import eliminate, factorise, solve
from idaes_estim.solvers.search import FAILED, SOLVED, STOPPED, Search, must_stop, stiffness

_MOST_ITERATIONS, _MOST_HALVINGS = 200, 20
# It has stalled after so many steps in a row that are each less than this share of a whole one.
_MOST_SHORT_STEPS, _SHORT = 15, 1e-3
_FIRST_SHIFT, _LARGEST_SHIFT = 1e-4, 1e12
_DIVERGED = 1e10
# In a step longer than this, a variable keeps this share of its distance to its floor.
_LONG_STEP, _ROOM_KEPT = 0.1, 0.2


class Barrier(Structure):
    """Inequality j is `signs[j] * (v[places[j]] - edges[j]) + slacks[j] = 0`, on a variable or a row v."""

    count: int
    places: Ints
    signs: Floats
    edges: Floats
    slacks: Floats
    multipliers: Floats
    slack_steps: Floats
    multiplier_steps: Floats
    mu: float
    last_shift: float
    start: Floats  # The variables before a line search.
    filter: Floats  # Pairs of an infeasibility and a cost, of which a trial point must better one.
    n_filter: int
    first_infeasibility: float


@compiled
def _new_barrier(search: Search, mu: float) -> Barrier:
    """Moves the variables off their bounds by about `mu` squared."""
    barrier, values, lower, upper = new(search.arena, Barrier), search.values, search.lower, search.upper
    n, v, y, push, count = values.layout.n, values.x, values.y, max(0.01 * mu, 1e-6), 0
    most = 2 * n + values.layout.m
    block = floats(search.arena, 6 * most + n + 2 * _MOST_ITERATIONS)
    barrier.places, barrier.signs, barrier.edges = ints(search.arena, most), block, block + most
    barrier.slacks, barrier.multipliers = block + 2 * most, block + 3 * most
    barrier.slack_steps, barrier.multiplier_steps = block + 4 * most, block + 5 * most
    barrier.start, barrier.filter, barrier.mu = block + 6 * most, block + (6 * most + n), mu
    for i in range(n):
        margin = push * min(max(1.0, abs(min(max(v[i], lower[i]), upper[i]))), upper[i] - lower[i])
        v[i] = min(max(v[i], lower[i] + margin), upper[i] - margin)
    linearise(values)
    for i in range(n + values.layout.m):
        for sign in range(-1, 2, 2):
            edge = upper[i] if sign > 0 else lower[i]
            if abs(edge) < np.inf and lower[i] != upper[i]:
                slack = sign * (edge - v[i])
                # A row that is violated starts as far from its edge, which leaves room for a long step.
                slack = slack if i < n else max(abs(slack), push)
                barrier.places[count], barrier.signs[count], barrier.edges[count] = i, sign, edge
                barrier.slacks[count], barrier.multipliers[count] = slack, max(sign * y[i], mu / slack)
                count += 1
        if i < n and lower[i] != upper[i]:
            y[i] = 0.0
    barrier.count = count
    return barrier


@compiled
def _infeasibility(search: Search, barrier: Barrier, length: float) -> float:
    """With the slacks moved by that share of their steps."""
    v, n, total = search.values.x, search.values.layout.n, 0.0
    for i in range(n + search.values.layout.m):
        if search.lower[i] == search.upper[i]:
            total += abs(v[i] - search.upper[i])
        elif i >= n and search.upper[i] == np.inf:
            total += abs(v[i])
    for j in range(barrier.count):
        slack = barrier.slacks[j] + length * barrier.slack_steps[j]
        total += abs(barrier.signs[j] * (v[barrier.places[j]] - barrier.edges[j]) + slack)
    return total


@compiled
def _barrier_cost(search: Search, barrier: Barrier, length: float) -> float:
    total = 0.0
    for j in range(barrier.count):
        total += math.log(barrier.slacks[j] + length * barrier.slack_steps[j])
    return search.values.x[search.values.layout.n + search.values.layout.m] - barrier.mu * total


@compiled
def _converged(search: Search, barrier: Barrier, infeasibility: float, tolerance: float) -> bool:
    """Find the Lagrangian's gradient, and lower `mu` for as long as its own problem is solved well enough."""
    values, gradient, y = search.values, search.riccati.gradient, search.values.y
    for j in range(barrier.count):
        y[barrier.places[j]] = 0.0
    scale, least, most, error = 1.0, np.inf, 0.0, 0.0
    for j in range(barrier.count):
        y[barrier.places[j]] += barrier.signs[j] * barrier.multipliers[j]
        product = barrier.slacks[j] * barrier.multipliers[j]
        least, most = min(least, product), max(most, product)
    find_gradient(values, gradient)
    for i in range(values.layout.n + values.layout.m):
        scale = max(scale, 0.01 * abs(y[i]))
    for i in range(values.layout.n):
        error = max(error, abs(gradient[i]))
    error = max(error / scale, infeasibility / math.sqrt(1.0 + values.layout.m))
    while (
        barrier.mu > tolerance / 10
        and max(error, max(most - barrier.mu, barrier.mu - least) / scale) < 10 * barrier.mu
    ):
        barrier.mu, barrier.n_filter = max(tolerance / 11, barrier.mu * min(0.2, math.sqrt(barrier.mu))), 0
    return max(error, most) < tolerance


@compiled
def _factorise_convex(search: Search, barrier: Barrier) -> bool:
    """Set the weights and the forces, and factorise with the Hessian shifted until it is convex."""
    values, riccati = search.values, search.riccati
    v, weights, forces, weight = values.x, riccati.weights, riccati.forces, stiffness(values)
    for i in range(values.layout.n + values.layout.m):
        held = search.lower[i] == search.upper[i]
        weights[i], forces[i] = (weight, weight * (v[i] - search.upper[i])) if held else (0.0, 0.0)
    for j in range(barrier.count):
        i, sign, multiplier = barrier.places[j], barrier.signs[j], barrier.multipliers[j]
        weights[i] += multiplier / barrier.slacks[j]
        forces[i] += (sign * barrier.mu + multiplier * (v[i] - barrier.edges[j])) / barrier.slacks[j]
    riccati.shift = 0.0
    while not factorise(riccati):
        if riccati.shift:
            riccati.shift *= 8.0 if barrier.last_shift else 100.0
        else:
            riccati.shift = max(barrier.last_shift / 3, 1e-12) if barrier.last_shift else _FIRST_SHIFT
        if riccati.shift > _LARGEST_SHIFT or must_stop(search):
            return False
    if riccati.shift:
        barrier.last_shift = riccati.shift
    return True


@compiled
def _longest_step(count: int, positive: Floats, steps: Floats, share: float) -> float:
    length = 1.0
    for j in range(count):
        if length * steps[j] < -share * positive[j]:
            length = -share * positive[j] / steps[j]
    return length


@compiled
def _slope(search: Search, barrier: Barrier) -> float:
    """Find the steps of the slacks and their multipliers, and return the barrier cost's slope."""
    values, step, slope = search.values, search.riccati.step, 0.0
    layout = values.layout
    for p in range(layout.starts[layout.m], layout.starts[layout.m + 1]):
        slope += values.jacobian[p] * step[layout.columns[p]]
    for j in range(barrier.count):
        i, slack = barrier.places[j], barrier.slacks[j]
        reached = barrier.signs[j] * (barrier.edges[j] - values.x[i] - step[i])
        barrier.slack_steps[j] = reached - slack
        barrier.multiplier_steps[j] = (barrier.mu - barrier.multipliers[j] * reached) / slack
        slope -= barrier.mu * barrier.slack_steps[j] / slack
    return slope


@compiled
def _line_search(search: Search, barrier: Barrier, size: float, infeasibility: float) -> float:
    """Move the variables, and return the share of the step that was taken: zero if none would do."""
    values, step, start, floors = search.values, search.riccati.step, barrier.start, search.floors
    slope, cost = _slope(search, barrier), _barrier_cost(search, barrier, 0.0)
    length = _longest_step(barrier.count, barrier.slacks, barrier.slack_steps, max(0.99, 1 - barrier.mu))
    rounding = 1e-13 * (1 + abs(cost))
    copy(values.layout.n, values.x, start)
    for _ in range(_MOST_HALVINGS):
        for i in range(values.layout.n):
            values.x[i] = start[i] + length * step[i]
            # Past a floor, such as no substrate, the slopes would point nowhere.
            if length * size > _LONG_STEP and start[i] > floors[i]:
                values.x[i] = max(values.x[i], _ROOM_KEPT * start[i] + (1 - _ROOM_KEPT) * floors[i])
        linearise(values)
        new_infeasibility, new_cost = (
            _infeasibility(search, barrier, length),
            _barrier_cost(search, barrier, length),
        )
        allowed = new_infeasibility < 1e4 * barrier.first_infeasibility and abs(new_cost) < np.inf
        if allowed and size < 1e-7:
            return length
        for k in range(0, 2 * barrier.n_filter, 2):
            allowed &= new_infeasibility < barrier.filter[k] or new_cost < barrier.filter[k + 1] + rounding
        nearly_feasible = infeasibility < 1e-4 * barrier.first_infeasibility
        if nearly_feasible and slope < 0 and length * (-slope) ** 2.3 > infeasibility**1.1:
            if allowed and new_cost < cost + 1e-8 * length * slope + rounding:
                return length
        elif allowed and (
            new_infeasibility < 0.99999 * infeasibility or new_cost < cost - 1e-8 * infeasibility + rounding
        ):
            k = 2 * barrier.n_filter
            barrier.filter[k], barrier.filter[k + 1] = 0.99999 * infeasibility, cost - 1e-8 * infeasibility
            barrier.n_filter += 1
            return length
        length /= 2
    return 0.0


@compiled
def _take_rest_of_step(search: Search, barrier: Barrier, length: float) -> None:
    y, change, mu = search.values.y, search.riccati.change, barrier.mu
    dual_length = _longest_step(
        barrier.count, barrier.multipliers, barrier.multiplier_steps, max(0.99, 1 - mu)
    )
    for i in range(search.values.layout.n + search.values.layout.m):
        y[i] += length * change[i]
    for j in range(barrier.count):
        barrier.slacks[j] = slack = barrier.slacks[j] + length * barrier.slack_steps[j]
        multiplier = barrier.multipliers[j] + dual_length * barrier.multiplier_steps[j]
        barrier.multipliers[j] = min(max(multiplier, 1e-10 * mu / slack), 1e10 * mu / slack)


@compiled
def interior_point(search: Search, mu: float, tolerance: float) -> int:
    """`mu` is the first weight of the barrier: the smaller, the more the guess is trusted."""
    barrier, n_short = _new_barrier(search, mu), 0
    clear(barrier.count, barrier.slack_steps)
    barrier.first_infeasibility = max(1.0, _infeasibility(search, barrier, 0.0))
    for _ in range(_MOST_ITERATIONS):
        infeasibility = _infeasibility(search, barrier, 0.0)
        if not infeasibility + abs(search.values.x[search.values.layout.n + search.values.layout.m]) < np.inf:
            return FAILED
        if _converged(search, barrier, infeasibility, tolerance):
            return SOLVED
        if must_stop(search):
            return STOPPED
        search.iterations += 1
        find_hessian(search.values)
        if not (eliminate(search.riccati) and _factorise_convex(search, barrier)):
            return FAILED
        size = solve(search.riccati)
        length = _line_search(search, barrier, size, infeasibility) if size < _DIVERGED else 0.0
        n_short = n_short + 1 if length < _SHORT else 0
        if length == 0 or n_short > _MOST_SHORT_STEPS:
            return FAILED
        _take_rest_of_step(search, barrier, length)
    return FAILED
