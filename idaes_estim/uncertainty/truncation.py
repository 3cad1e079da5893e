"""Apply bounds lo ≤ c(x) ≤ hi to a Gaussian belief.

Truncation recovers from a bad guess, but it keeps the mean a standard deviation inside, which is wrong for
a state that rests on its bound. So only the share of the variance that is left over from the prior is
truncated. Beyond that, a mean outside the bounds moves to the most probable feasible point, and the
covariance stays. That move is taken back before the next one, so that moves do not add up. A filter thus
starts by truncating and, as it forgets its prior, becomes a Kalman filter whose estimate is projected.

A filter carries a `BoundedBelief`, and predicts and updates from its `mean` and `cov` as usual::

    belief = truncate_prior(mean, cov, bounds_at(mean))
    for each sample:
        mean, cov = ...  # Predict from `belief`, with the Jacobian F and this step's noise covariance Q.
        belief = constrain_prediction(belief, mean, cov, bounds_at(mean), F, Q)
        mean, cov = ...  # Update `belief`.
        belief = constrain_update(belief, mean, cov, bounds_at(mean))

Either half of the loop may be left out. `bounds_at` gives the `LinearBounds` at a mean; where the model
cannot be evaluated, use `shifted` on those of a point nearby. Each result meets the linearised bounds, unless
they contradict each other. `Mover` projects it again where c is not linear. These three functions never
change their arguments. The compiled loops behind them work in place, and a filter's step calls those.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.model.dense import (
    duplicate,
    multiply,
    product,
    standard_deviations,
    symmetrise,
    transposed,
    zeros,
)
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import (
    Arena,
    Floats,
    Input,
    Output,
    Structure,
    cast,
    copy,
    data,
    floats,
    is_null,
    new,
    new_arena,
    release,
)
from idaes_estim.model.sparse_lu import add_scaled, dot
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.projection import (
    LinearBounds,
    Region,
    depth_of,
    project_move,
    row_std,
    std_limit,
    unpack_region,
    values_after,
)
from idaes_estim.uncertainty.truncated_normal import truncated_moments

# In standard deviations. A bound further away would move the mean by less than 2e-6 of one.
_REACH = 5.0
# A truncated Gaussian's mean is over one standard deviation inside; nearer than this, it is truncated anew.
_TRUNCATED_DEPTH = 1.1
_LEAST_SHARE = 1e-4
_PARALLEL = 1 - 1e-9
_MOST_SWEEPS = 20
_TABLE_ROWS = 2001


@stored_as("bounded belief")
class BoundedBelief(NamedTuple):
    """A feasible estimate, and what keeps the bounds from being counted twice. All four are plain arrays."""

    mean: Vector
    cov: Matrix
    share: Vector
    """For each state, the share of its variance that is still owed to the prior."""
    pull: Vector
    """Before its projection the mean was ``mean - cov @ pull``. In this form it holds through an update."""


class Bounded(Structure):
    """A `BoundedBelief` for compiled loops. Its mean is `move` away from where `region` is linearised."""

    region: Region
    move: Floats
    cov: Floats
    share: Floats
    pull: Floats
    table: Floats  # The `truncation_table`.


@cache
def truncation_table() -> Vector:
    """For N(t, 1) truncated to positive values: its mean over its standard deviation, t, and its variance."""
    free_depths = np.linspace(-4.0, _REACH + 1, _TABLE_ROWS)
    means, variances = np.array([truncated_moments(t, 1.0, 0.0, math.inf) for t in free_depths.tolist()]).T
    return np.column_stack([means / np.sqrt(variances), free_depths, variances]).ravel()


@compiled
def _near_intervals(arena: Arena, belief: Bounded, stds: Floats) -> Region:
    """The bounds within reach of the mean, nearest first, with those on one and the same quantity merged.

    Each is lo ≤ row @ (x − mean) ≤ hi, with the row scaled so that this quantity has unit variance.
    """
    region, near = belief.region, new(arena, Region)
    n, most, count = region.n, region.count, 0
    values, rows, couplings = (
        values_after(arena, region, belief.move),
        floats(arena, most * n),
        floats(arena, most * n),
    )
    lo, hi, depths = floats(arena, most), floats(arena, most), floats(arena, most)
    for i in range(most):
        row, depth = region.rows + i * n, depth_of(region, i, values[i])
        if depth < _REACH * std_limit(n, row, stds):
            std = row_std(n, row, values[i], belief.cov, stds, couplings + count * n)
            if std > 0 and depth < _REACH * std:
                for j in range(n):
                    rows[count * n + j] = row[j] / std
                    couplings[count * n + j] /= std
                lo[count], hi[count] = (region.lo[i] - values[i]) / std, (region.hi[i] - values[i]) / std
                depths[count] = depth / std
                count += 1
    if not count:
        return near
    correlations = product(arena, count, n, count, rows, transposed(arena, count, n, couplings))
    near.rows, near.lo, near.hi = couplings, floats(arena, count), floats(arena, count)
    while True:
        first = 0
        for i in range(count):
            first = i if depths[i] < depths[first] else first
        if depths[first] == math.inf:
            return near
        start, end = -math.inf, math.inf
        for i in range(count):
            correlation = 1.0 if i == first else correlations[first * count + i]
            if abs(correlation) > _PARALLEL:
                start = max(start, lo[i] if correlation > 0 else -hi[i])
                end, depths[i] = min(end, hi[i] if correlation > 0 else -lo[i]), math.inf
        if start <= end:
            copy(n, rows + first * n, near.rows + near.count * n)
            near.lo[near.count], near.hi[near.count] = start, end
            near.count += 1


@compiled
def _variance_of(arena: Arena, n: int, row: Floats, cov: Floats) -> float:
    return dot(n, row, product(arena, 1, n, n, row, cov))


@compiled
def _set_marginal(
    arena: Arena, n: int, move: Floats, cov: Floats, row: Floats, center: float, variance: float
) -> None:
    """Give row @ move a new mean and variance, and keep the distribution of the rest given that quantity."""
    coupling, gain = product(arena, 1, n, n, row, cov), zeros(arena, n)
    add_scaled(n, 1 / dot(n, row, coupling), coupling, gain)
    # In two terms, so that a variance far smaller than the old one is not lost to rounding.
    multiply(n, 1, n, -1.0, gain, coupling, cov)
    multiply(n, 1, n, variance, gain, gain, cov)
    for i in range(n):
        cov[i * n + i] = max(cov[i * n + i], 0.0)
    symmetrise(n, cov)
    add_scaled(n, center - dot(n, row, move), gain, move)


@compiled
def _share_of(n: int, row: Floats, share: Floats, stds: Floats) -> float:
    """The share of row @ x: that of its states, weighed by the spread that each contributes."""
    part = whole = 0.0
    for j in range(n):
        whole += abs(row[j]) * stds[j]
        part += abs(row[j]) * stds[j] * share[j]
    return part / max(whole, 1e-300)


@compiled
def _divide_out_truncation(
    table: Floats, depth: float, variance: float, depth_before: float, variance_before: float
) -> tuple[float, float]:
    """What an update would have given from the Gaussian whose truncation has the moments before it."""
    std_before, low, high = math.sqrt(max(variance_before, 0.0)), 0, _TABLE_ROWS - 1
    if not table[0] * std_before < depth_before < table[3 * high] * std_before:
        return depth, variance
    ratio = depth_before / std_before
    while high > low + 1:
        middle = (low + high) // 2
        low, high = (middle, high) if table[3 * middle] <= ratio else (low, middle)
    below, above = table + 3 * low, table + 3 * high
    way = (ratio - below[0]) / (above[0] - below[0])
    free_depth, shrinkage = below[1] + way * (above[1] - below[1]), below[2] + way * (above[2] - below[2])
    # An update with mixture noise can widen the belief, and the precision must stay positive.
    variance_before = max(variance_before, variance)
    precision = 1 / variance - (1 - shrinkage) / variance_before
    shift = (
        depth / variance - (depth_before - free_depth * math.sqrt(shrinkage) * std_before) / variance_before
    )
    return shift / precision, 1 / precision


@compiled
def _constrain(arena: Arena, belief: Bounded, mean_before: Floats, cov_before: Floats) -> None:
    """After an update, the prediction's moments are given, its mean as an offset from the present one."""
    n, cov, is_update = belief.region.n, belief.cov, not is_null(cov_before)
    stds, move = standard_deviations(arena, n, cov), zeros(arena, n)
    near = _near_intervals(arena, belief, stds)
    for i in range(near.count):
        row, width = near.rows + i * n, near.hi[i] - near.lo[i]
        part = _share_of(n, row, belief.share, stds)
        for side in range(2 if part > _LEAST_SHARE else 0):
            inward, edge = (-1.0, near.hi[i]) if side else (1.0, near.lo[i])
            depth, whole = inward * (dot(n, row, move) - edge), _variance_of(arena, n, row, cov)
            variance = part * whole
            if variance <= 0 or depth > (_REACH if is_update else _TRUNCATED_DEPTH) * math.sqrt(variance):
                continue
            if is_update:
                depth_before = inward * (dot(n, row, mean_before) - edge)
                before = part * _variance_of(arena, n, row, cov_before)
                depth, variance = _divide_out_truncation(belief.table, depth, variance, depth_before, before)
            elif depth < -_REACH * math.sqrt(whole):
                # A model that leads far through a bound contradicts it. Truncating would leave no variance.
                continue
            depth, variance = truncated_moments(depth, math.sqrt(variance), 0.0, math.inf)
            _set_marginal(arena, n, move, cov, row, edge + inward * depth, (1 - part) * whole + variance)
        # Nothing within an interval has a standard deviation of more than half its width.
        if width < 2 and width * width < 4 * _variance_of(arena, n, row, cov):
            _set_marginal(arena, n, move, cov, row, dot(n, row, move), width * width / 4)
    add_scaled(n, 1.0, move, belief.move)
    project_move(arena, belief.region, belief.move, cov, belief.pull)


@compiled
def bound_prediction(
    arena: Arena, belief: Bounded, cov_before: Floats, transition: Floats, noise_cov: Floats
) -> None:
    """`constrain_prediction` in place. The share and the pull are still those of the belief before."""
    n, share = belief.region.n, duplicate(arena, belief.region.n, belief.share)
    multiply(n, n, 1, -1.0, transition, product(arena, 1, n, n, belief.pull, cov_before), belief.move)
    stds = standard_deviations(arena, n, belief.cov)
    for i in range(n):
        if share[i]:
            # A state without noise of its own forgets its prior through the states that drive it.
            inherited = min(share[i], _share_of(n, transition + i * n, share, stds))
            kept = max(1 - noise_cov[i * n + i] / max(belief.cov[i * n + i], 1e-300), 0.0)
            # Squared, because in a settled filter the update discounts the past as much as the prediction.
            faded = inherited * kept * kept
            belief.share[i] = faded if faded >= _LEAST_SHARE else 0.0
    _constrain(arena, belief, cast(np.float64, 0), cast(np.float64, 0))


@compiled
def bound_update(arena: Arena, belief: Bounded, cov_before: Floats) -> None:
    """`constrain_update` in place. The bounds are linearised at the prediction; `move` is the update's."""
    n = belief.region.n
    multiply(1, n, n, -1.0, belief.pull, belief.cov, belief.move)
    mean_before = zeros(arena, n)
    multiply(1, n, n, -1.0, belief.pull, cov_before, mean_before)
    add_scaled(n, -1.0, belief.move, mean_before)
    _constrain(arena, belief, mean_before, cov_before)


@compiled
def _propagate_expectations(arena: Arena, belief: Bounded) -> None:
    n, move, cov = belief.region.n, belief.move, belief.cov
    near = _near_intervals(arena, belief, standard_deviations(arena, n, cov))
    precisions, shifts = zeros(arena, near.count), zeros(arena, near.count)
    for _ in range(_MOST_SWEEPS):
        settled, scratch = True, new_arena()
        for i in range(near.count):
            row = near.rows + i * n
            center, variance = dot(n, row, move), _variance_of(scratch, n, row, cov)
            # Dividing out a bound that holds nearly all the information would leave only rounding.
            if variance <= 0 or precisions[i] * variance > 1 - 1e-8:
                continue
            free_variance = 1 / (1 / variance - precisions[i])
            free_center = free_variance * (center / variance - shifts[i])
            mean, narrowed = truncated_moments(free_center, math.sqrt(free_variance), near.lo[i], near.hi[i])
            _set_marginal(scratch, n, move, cov, row, mean, narrowed)
            precisions[i] = 1 / narrowed - 1 / free_variance
            shifts[i] = mean / narrowed - free_center / free_variance
            settled &= (mean - center) * (mean - center) + abs(narrowed - variance) < 1e-8 * variance
        release(scratch)
        if settled:
            break
    project_move(arena, belief.region, move, cov, floats(arena, n))


@compiled
def _unpack(arena: Arena, n: int, length: int, bounds: Floats, numbers: Floats) -> Bounded:
    belief = new(arena, Bounded)
    belief.region = unpack_region(arena, n, length, bounds)
    belief.move, belief.share, belief.pull, belief.cov = (
        numbers,
        numbers + n,
        numbers + 2 * n,
        numbers + 3 * n,
    )
    return belief


@entry_point
def _truncate_prior(n: int, bounds: Input, numbers: Output) -> None:
    arena = new_arena()
    _propagate_expectations(arena, _unpack(arena, n, len(bounds), data(bounds), data(numbers)))
    release(arena)


@entry_point
def _constrain_step(n: int, bounds: Input, numbers: Output, table: Input) -> None:
    """After the belief, `numbers` has the covariance before, and for a prediction F and Q."""
    arena = new_arena()
    belief = _unpack(arena, n, len(bounds), data(bounds), data(numbers))
    belief.table, before = data(table), belief.cov + n * n
    if len(numbers) > 3 * n + 2 * n * n:
        bound_prediction(arena, belief, before, before + n * n, before + 2 * n * n)
    else:
        bound_update(arena, belief, before)
    release(arena)


def _packed(*arrays: Matrix) -> Vector:
    return np.concatenate(arrays, axis=None, dtype=float)


def _result(origin: Vector, cov: Matrix, numbers: Vector) -> BoundedBelief:
    """What has not changed comes back as the same array."""
    n = len(origin)
    (move, share, pull), narrowed = (
        numbers[: 3 * n].reshape(3, n).copy(),
        numbers[3 * n : (3 + n) * n].reshape(n, n),
    )
    return BoundedBelief(
        origin + move if move.any() else origin,
        cov if (narrowed == cov).all() else narrowed.copy(),
        share,
        pull,
    )


def truncate_prior(mean: Vector, cov: Matrix, bounds: LinearBounds) -> BoundedBelief:
    """The moments of N(mean, cov) within the bounds.

    They are exact for bounds on uncorrelated quantities, and otherwise from expectation propagation.
    """
    n = len(mean)
    numbers = _packed(np.zeros(n), np.ones(n), np.zeros(n), cov)
    _truncate_prior(n, bounds.packed(), numbers)
    return _result(mean, cov, numbers)


def constrain_prediction(
    previous: BoundedBelief,
    mean: Vector,
    cov: Matrix,
    bounds: LinearBounds,
    transition: Matrix,
    noise_cov: Matrix,
) -> BoundedBelief:
    """Bound the prediction (mean, cov) made from `previous`. What still looks truncated is left alone."""
    numbers = _packed(0 * mean, previous.share, previous.pull, cov, previous.cov, transition, noise_cov)
    _constrain_step(len(mean), bounds.packed(), numbers, truncation_table())
    return _result(mean, cov, numbers)


def constrain_update(
    previous: BoundedBelief, mean: Vector, cov: Matrix, bounds: LinearBounds
) -> BoundedBelief:
    """Bound the update (mean, cov) of `previous`, whose own truncation is first divided out."""
    move = mean - previous.mean
    numbers = _packed(move, previous.share, previous.pull, cov, previous.cov)
    _constrain_step(len(mean), bounds.shifted(-move).packed(), numbers, truncation_table())
    return _result(previous.mean, cov, numbers)
