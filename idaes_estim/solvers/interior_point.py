"""A primal-dual interior-point method.

It takes Mehrotra's predictor-corrector steps for as long as they lower the error, and then goes on with a
falling barrier and a filter line search, after Wächter and Biegler (2006). It has no restoration phase: where
the line search fails it gives up, and Ipopt can take over.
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
_TOLERANCE, _FIRST_MU, _LEAST_MU = 1e-8, 0.1, 1e-10
# How far from its bounds a scaled variable starts.
_PUSH = 0.01
# After so many steps that have not lowered the error, `mu` is no longer adaptive.
_MOST_IDLE_STEPS = 6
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
    targets: Floats  # What the step aims at for each product of a slack and its multiplier.
    mu: float
    adaptive: bool  # Whether each step chooses `mu` anew. Otherwise it falls only once its problem is solved.
    last_shift: float
    start: Floats  # The variables before a line search.
    filter: Floats  # Pairs of an infeasibility and a cost, of which a trial point must better one.
    n_filter: int
    first_infeasibility: float


@compiled
def _new_barrier(search: Search) -> Barrier:
    """Moves the variables off their bounds."""
    barrier, values, lower, upper = new(search.arena, Barrier), search.values, search.lower, search.upper
    n, v, y, count = values.layout.n, values.x, values.y, 0
    most = 2 * n + values.layout.m
    block = floats(search.arena, 7 * most + n + 2 * _MOST_ITERATIONS)
    barrier.places, barrier.signs, barrier.edges = ints(search.arena, most), block, block + most
    barrier.slacks, barrier.multipliers = block + 2 * most, block + 3 * most
    barrier.slack_steps, barrier.multiplier_steps = block + 4 * most, block + 5 * most
    barrier.targets, barrier.start, barrier.filter = (
        block + 6 * most,
        block + 7 * most,
        block + (7 * most + n),
    )
    for i in range(n):
        margin = _PUSH * min(max(1.0, abs(min(max(v[i], lower[i]), upper[i]))), upper[i] - lower[i])
        v[i] = min(max(v[i], lower[i] + margin), upper[i] - margin)
    linearise(values)
    for i in range(n + values.layout.m):
        for sign in range(-1, 2, 2):
            edge = upper[i] if sign > 0 else lower[i]
            if abs(edge) < np.inf and lower[i] != upper[i]:
                slack = sign * (edge - v[i])
                # A row that is violated starts as far from its edge, which leaves room for a long step.
                slack = slack if i < n else max(abs(slack), _PUSH)
                barrier.places[count], barrier.signs[count], barrier.edges[count] = i, sign, edge
                barrier.slacks[count], barrier.multipliers[count] = slack, max(sign * y[i], _FIRST_MU / slack)
                count += 1
        if i < n and lower[i] != upper[i]:
            y[i] = 0.0
    barrier.count, barrier.adaptive, barrier.mu = count, count > 0, _FIRST_MU
    clear(2 * most, barrier.slack_steps)  # And the multipliers' steps.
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
def _barrier_term(barrier: Barrier, length: float) -> float:
    total = 0.0
    for j in range(barrier.count):
        total += math.log(barrier.slacks[j] + length * barrier.slack_steps[j])
    return -barrier.mu * total


@compiled
def _error(search: Search, barrier: Barrier, infeasibility: float) -> float:
    """Of the optimality conditions. Unless it is adaptive, `mu` falls while its own problem is solved."""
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
    while not barrier.adaptive and barrier.mu > _LEAST_MU:
        if max(error, max(most - barrier.mu, barrier.mu - least) / scale) > 10 * barrier.mu:
            break
        barrier.mu, barrier.n_filter = max(_LEAST_MU, barrier.mu * min(0.2, math.sqrt(barrier.mu))), 0
    return max(error, most)


@compiled
def _factorise_convex(search: Search, barrier: Barrier, weight: float) -> bool:
    """Set the weights, and factorise with the Hessian shifted until it is convex."""
    riccati, layout = search.riccati, search.values.layout
    for i in range(layout.n + layout.m):
        riccati.weights[i] = weight if search.lower[i] == search.upper[i] else 0.0
    for j in range(barrier.count):
        riccati.weights[barrier.places[j]] += barrier.multipliers[j] / barrier.slacks[j]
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
def _find_step(search: Search, barrier: Barrier) -> float:
    """Towards the `targets`. Returns the largest move of a variable."""
    riccati, v, layout = search.riccati, search.values.x, search.values.layout
    places, signs, edges, slacks = barrier.places, barrier.signs, barrier.edges, barrier.slacks
    forces, targets, multipliers = riccati.forces, barrier.targets, barrier.multipliers
    for i in range(layout.n + layout.m):
        forces[i] = (
            riccati.weights[i] * (v[i] - search.upper[i]) if search.lower[i] == search.upper[i] else 0.0
        )
    for j in range(barrier.count):
        forces[places[j]] += (signs[j] * targets[j] + multipliers[j] * (v[places[j]] - edges[j])) / slacks[j]
    size = solve(riccati)
    for j in range(barrier.count):
        reached = signs[j] * (edges[j] - v[places[j]] - riccati.step[places[j]])
        barrier.slack_steps[j] = reached - slacks[j]
        barrier.multiplier_steps[j] = (targets[j] - multipliers[j] * reached) / slacks[j]
    return size


@compiled
def _longest_step(count: int, positive: Floats, steps: Floats, share: float) -> float:
    length = 1.0
    for j in range(count):
        if length * steps[j] < -share * positive[j]:
            length = -share * positive[j] / steps[j]
    return length


@compiled
def _mean_product(barrier: Barrier, length: float, dual_length: float) -> float:
    total = 0.0
    for j in range(barrier.count):
        slack = barrier.slacks[j] + length * barrier.slack_steps[j]
        total += slack * (barrier.multipliers[j] + dual_length * barrier.multiplier_steps[j])
    return max(total / max(barrier.count, 1), _LEAST_MU)


@compiled
def _predict(search: Search, barrier: Barrier) -> None:
    """Mehrotra's predictor: a step with no barrier shows how far `mu` can fall, and what to correct for."""
    count, slack_steps, multiplier_steps = barrier.count, barrier.slack_steps, barrier.multiplier_steps
    clear(count, barrier.targets)
    _find_step(search, barrier)
    length = _longest_step(count, barrier.slacks, slack_steps, 1.0)
    dual_length = _longest_step(count, barrier.multipliers, multiplier_steps, 1.0)
    now, reached = _mean_product(barrier, 0.0, 0.0), _mean_product(barrier, length, dual_length)
    barrier.mu, barrier.n_filter = max(now * min(reached / now, 1.0) ** 3, _LEAST_MU), 0
    # A predictor that is blocked early says little of the step's end.
    share = min(1.0, 3 * min(length, dual_length))
    for j in range(count):
        barrier.targets[j] = barrier.mu - share * slack_steps[j] * multiplier_steps[j]


@compiled
def _slope(search: Search, barrier: Barrier) -> float:
    """Of the barrier's cost along the step."""
    values, layout, slope = search.values, search.values.layout, 0.0
    for p in range(layout.starts[layout.m], layout.starts[layout.m + 1]):
        slope += values.jacobian[p] * search.riccati.step[layout.columns[p]]
    for j in range(barrier.count):
        slope -= barrier.mu * barrier.slack_steps[j] / barrier.slacks[j]
    return slope


@compiled
def _line_search(search: Search, barrier: Barrier, size: float, infeasibility: float) -> float:
    """Move the variables, and return the share of the step that was taken: zero if none would do."""
    values, step, start, floors = search.values, search.riccati.step, barrier.start, search.floors
    first_cost = values.x[values.layout.n + values.layout.m]
    slope, cost = _slope(search, barrier), np.nan
    length = _longest_step(barrier.count, barrier.slacks, barrier.slack_steps, max(0.99, 1 - barrier.mu))
    copy(values.layout.n, values.x, start)
    for _ in range(_MOST_HALVINGS):
        for i in range(values.layout.n):
            values.x[i] = start[i] + length * step[i]
            # Past a floor, such as no substrate, the slopes would point nowhere.
            if length * size > _LONG_STEP and start[i] > floors[i]:
                values.x[i] = max(values.x[i], _ROOM_KEPT * start[i] + (1 - _ROOM_KEPT) * floors[i])
        linearise(values)
        new_infeasibility = _infeasibility(search, barrier, length)
        new_cost = values.x[values.layout.n + values.layout.m]
        allowed = new_infeasibility < 1e4 * barrier.first_infeasibility and abs(new_cost) < np.inf
        tolerable = barrier.adaptive and new_infeasibility < max(
            2 * infeasibility, barrier.first_infeasibility
        )
        if allowed and (tolerable or size < 1e-7):
            return length
        if math.isnan(cost):
            cost = first_cost + _barrier_term(barrier, 0.0)
        new_cost, rounding = new_cost + _barrier_term(barrier, length), 1e-13 * (1 + abs(cost))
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
def interior_point(search: Search) -> int:
    barrier, layout = _new_barrier(search), search.values.layout
    barrier.first_infeasibility = max(1.0, _infeasibility(search, barrier, 0.0))
    n_short, n_idle, least_error = 0, 0, np.inf
    for _ in range(_MOST_ITERATIONS):
        infeasibility = _infeasibility(search, barrier, 0.0)
        if not infeasibility + abs(search.values.x[layout.n + layout.m]) < np.inf:
            return FAILED
        error = _error(search, barrier, infeasibility)
        if error < _TOLERANCE:
            return SOLVED
        n_idle, least_error = 0 if error < 0.99 * least_error else n_idle + 1, min(error, least_error)
        if barrier.adaptive and n_idle > _MOST_IDLE_STEPS:
            barrier.adaptive, barrier.mu = (
                False,
                max(_mean_product(barrier, 0.0, 0.0), min(_FIRST_MU, 0.1 * error)),
            )
        if must_stop(search):
            return STOPPED
        search.iterations += 1
        find_hessian(search.values)
        if not (eliminate(search.riccati) and _factorise_convex(search, barrier, stiffness(search.values))):
            return FAILED
        if barrier.adaptive:
            _predict(search, barrier)
        else:
            for j in range(barrier.count):
                barrier.targets[j] = barrier.mu
        size = _find_step(search, barrier)
        length = _line_search(search, barrier, size, infeasibility) if size < _DIVERGED else 0.0
        n_short = n_short + 1 if length < _SHORT else 0
        if length == 0 or n_short > _MOST_SHORT_STEPS:
            return FAILED
        _take_rest_of_step(search, barrier, length)
    return FAILED
