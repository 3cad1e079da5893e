"""Apply bounds lo ≤ c(x) ≤ hi to a Gaussian belief.

Truncation recovers from a bad guess, but it keeps the mean a standard deviation inside, which is wrong for
a state that rests on its bound. So only the share of the variance that is left over from the prior is
truncated. What process noise has added counts as clipped: for that part, a mean outside the bounds moves
to the most probable feasible point and the covariance stays. A filter thus starts by truncating, and
fades into projecting as it forgets its prior.

Besides (mean, cov), a filter carries one array, `share`, of shape (n,)::

    share = np.ones(n)
    mean, cov = truncate_prior(mean, cov, bounds_at(mean))
    for each sample:
        mean, cov = ...  # Predict, with the Jacobian F and this step's process noise covariance Q.
        share = fade_share(share, F, Q, cov)
        mean, cov = predicted = constrain_prediction(mean, cov, bounds_at(mean), share)
        mean, cov = ...  # Update.
        mean, cov = constrain_update(mean, cov, bounds_at(mean), share, predicted)

`bounds_at` gives the `LinearBounds` at a mean; where the model cannot be evaluated, use `shifted` on those
of a point nearby. For an update with no prediction before it, `predicted` is the truncated prior.

Each result meets the linearised bounds, unless they contradict each other. Where c is not linear, repeat
``mean = project(mean, cov, bounds_at(mean))`` a few times while ``bounds_at(mean).violated()``, and clip
the values reported. Arguments are never changed; if no bound is near, the same arrays come back.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.distributions import truncated_moments

# In standard deviations. A bound further away would move the mean by less than 2e-6 of one.
_REACH = 5.0
# A truncated Gaussian's mean is over one standard deviation inside; nearer than this, it is truncated anew.
_TRUNCATED_DEPTH = 1.1
_LEAST_SHARE = 1e-4
_ROUNDING = 1e-12
_PARALLEL = 1 - 1e-9
_MOST_SWEEPS = 20


class LinearBounds(NamedTuple):
    """lo ≤ values + rows @ (x − mean) ≤ hi, with `rows` of shape (m, n). `lo` and `hi` may be infinite."""

    values: Vector
    rows: Matrix
    lo: Vector
    hi: Vector

    def shifted(self, move: Vector) -> "LinearBounds":
        """The same bounds about the point ``mean + move``."""
        return LinearBounds(self.values + self.rows @ move, self.rows, self.lo, self.hi)

    def depths(self) -> Vector:
        """How far each value is inside its nearer bound; negative outside."""
        return np.minimum(self.values - self.lo, self.hi - self.values)

    def violated(self) -> bool:
        """Whether any value is outside its bounds by more than rounding."""
        return bool(_outside(self).any())


class _Interval(NamedTuple):
    """lo ≤ row @ (x − mean) ≤ hi, about the mean at which the bounds were linearised."""

    row: Vector
    lo: float
    hi: float


def truncate_prior(mean: Vector, cov: Matrix, bounds: LinearBounds) -> tuple[Vector, Matrix]:
    """The moments of N(mean, cov) within the bounds.

    They are exact for bounds on uncorrelated quantities, and otherwise from expectation propagation.
    """
    intervals = _near_intervals(cov, bounds)
    move = np.zeros_like(mean)
    sites = [(0.0, 0.0)] * len(intervals)
    for _ in range(_MOST_SWEEPS):
        settled = True
        for index, (row, lo, hi) in enumerate(intervals):
            center, variance = float(row @ move), float(row @ cov @ row)
            site_precision, site_shift = sites[index]
            # Dividing out a bound that holds nearly all the information would leave only rounding.
            if variance <= 0 or site_precision * variance > 1 - 1e-8:
                continue
            free_variance = 1 / (1 / variance - site_precision)
            free_center = free_variance * (center / variance - site_shift)
            new_center, new_variance = truncated_moments(free_center, math.sqrt(free_variance), lo, hi)
            move, cov = _with_marginal(move, cov, row, new_center, new_variance)
            if new_variance > 0:
                site_shift = new_center / new_variance - free_center / free_variance
                sites[index] = (1 / new_variance - 1 / free_variance, site_shift)
            else:
                sites[index] = (math.inf, 0.0)
            settled &= (new_center - center) ** 2 + abs(new_variance - variance) < 1e-8 * variance
        if settled:
            break
    return _feasible(mean, move, cov, bounds), cov


def fade_share(share: Vector, transition: Matrix, noise_cov: Matrix, predicted_cov: Matrix) -> Vector:
    """For each state, the share of its variance that is still owed to the prior after one more prediction."""
    if not share.any():
        return share
    variances = np.maximum(predicted_cov.diagonal(), 1e-300)
    # A state without noise of its own forgets its prior through the states that drive it.
    inherited = np.minimum(share, _share_of(transition, share, np.sqrt(variances)))
    # Squared, because in a settled filter the update discounts the past as much as the prediction does.
    faded = inherited * (1 - np.minimum(noise_cov.diagonal(), variances) / variances) ** 2
    return np.where(faded < _LEAST_SHARE, 0.0, faded)


def constrain_prediction(
    mean: Vector, cov: Matrix, bounds: LinearBounds, share: Vector
) -> tuple[Vector, Matrix]:
    """Bound a prediction. A belief that still looks truncated is not truncated again."""
    return _constrain(mean, cov, bounds, share, None)


def constrain_update(
    mean: Vector, cov: Matrix, bounds: LinearBounds, share: Vector, predicted: tuple[Vector, Matrix]
) -> tuple[Vector, Matrix]:
    """Bound the update of the belief `predicted`, whose own truncation is first divided out."""
    return _constrain(mean, cov, bounds, share, predicted)


def project(mean: Vector, cov: Matrix, bounds: LinearBounds) -> Vector:
    """The most probable point of N(mean, cov) within the bounds; the nearest, if `cov` allows none."""
    if not bounds.violated():
        return mean
    move = _shortest_move(cov, bounds)
    bounds = bounds.shifted(move)
    if bounds.violated():
        move = move + _shortest_move(np.eye(len(mean)), bounds)
    return mean + move


def _constrain(
    mean: Vector, cov: Matrix, bounds: LinearBounds, share: Vector, predicted: tuple[Vector, Matrix] | None
) -> tuple[Vector, Matrix]:
    stds = _stds(cov)
    if not _within_reach(stds, bounds).any():
        return mean, cov
    move = np.zeros_like(mean)
    for row, lo, hi in _near_intervals(cov, bounds):
        part = float(_share_of(row, share, stds))
        if part > _LEAST_SHARE:
            for inward, edge in ((row, lo), (-row, -hi)):
                before = None
                if predicted is not None:
                    before = float(inward @ (predicted[0] - mean)) - edge, float(row @ predicted[1] @ row)
                move, cov = _truncate_share(move, cov, inward, edge, part, before)
        # Clipped noise cannot spread a quantity further than its interval allows.
        if hi - lo < 2 * math.sqrt(max(row @ cov @ row, 0.0)):
            move, cov = _with_marginal(move, cov, row, float(row @ move), (hi - lo) ** 2 / 4)
    return _feasible(mean, move, cov, bounds), cov


def _truncate_share(
    move: Vector, cov: Matrix, row: Vector, edge: float, part: float, before: tuple[float, float] | None
) -> tuple[Vector, Matrix]:
    """Apply row @ move ≥ edge to `part` of the variance. `before` is the depth and variance predicted."""
    depth, whole = float(row @ move) - edge, float(row @ cov @ row)
    variance = part * whole
    if variance <= 0 or depth > (_REACH if before else _TRUNCATED_DEPTH) * math.sqrt(variance):
        return move, cov
    if before:
        depth, variance = _divide_out_truncation(depth, variance, before[0], part * before[1])
    depth, variance = truncated_moments(depth, math.sqrt(variance), 0.0, math.inf)
    return _with_marginal(move, cov, row, edge + depth, (1 - part) * whole + variance)


def _divide_out_truncation(
    depth: float, variance: float, depth_before: float, variance_before: float
) -> tuple[float, float]:
    """What an update would have given from the Gaussian whose truncation has the moments before it."""
    truncated_depths, free_depths, shrinkages = _truncation_table()
    std_before = math.sqrt(max(variance_before, 0.0))
    if not truncated_depths[0] * std_before < depth_before < truncated_depths[-1] * std_before:
        return depth, variance
    free_depth = float(np.interp(depth_before / std_before, truncated_depths, free_depths))
    shrinkage = float(np.interp(depth_before / std_before, truncated_depths, shrinkages))
    # An update with mixture noise can widen the belief, and the precision must stay positive.
    variance_before = max(variance_before, variance)
    precision = 1 / variance - (1 - shrinkage) / variance_before
    shift = (
        depth / variance - (depth_before - free_depth * math.sqrt(shrinkage) * std_before) / variance_before
    )
    return shift / precision, 1 / precision


@cache
def _truncation_table() -> tuple[Vector, Vector, Vector]:
    """For N(t, 1) truncated to positive values: its mean over its standard deviation, t, and its variance."""
    free_depths = np.linspace(-4.0, _REACH + 1, 2001)
    means, variances = np.array([truncated_moments(t, 1.0, 0.0, math.inf) for t in free_depths.tolist()]).T
    return means / np.sqrt(variances), free_depths, variances.copy()


def _with_marginal(
    move: Vector, cov: Matrix, row: Vector, center: float, variance: float
) -> tuple[Vector, Matrix]:
    """Give row @ move a new mean and variance, and keep the distribution of the rest given that quantity."""
    coupling = cov @ row
    gain = coupling / (row @ coupling)
    # In two terms, so that a variance far smaller than the old one is not lost to rounding.
    cov = (cov - np.outer(gain, coupling)) + variance * np.outer(gain, gain)
    np.fill_diagonal(cov, np.maximum(cov.diagonal(), 0.0))
    return move + gain * (center - row @ move), (cov + cov.T) / 2


def _near_intervals(cov: Matrix, bounds: LinearBounds) -> list[_Interval]:
    """The bounds within reach, nearest first, with those on one and the same quantity merged."""
    near = np.flatnonzero(_within_reach(_stds(cov), bounds))
    stds, depths = _row_stds(cov, bounds.rows[near], bounds.values[near]), bounds.depths()[near]
    kept = np.flatnonzero((stds > 0) & (depths < _REACH * stds))
    kept = kept[np.argsort(depths[kept] / stds[kept], kind="stable")]
    values, rows, lo, hi = (array[near[kept]] for array in bounds)
    rows, lo, hi = rows / stds[kept, None], (lo - values) / stds[kept], (hi - values) / stds[kept]
    correlations = rows @ cov @ rows.T
    intervals = []
    merged = np.zeros(len(rows), dtype=bool)
    for index, correlation in enumerate(correlations):
        if merged[index]:
            continue
        same = np.abs(correlation) > _PARALLEL
        same[index] = True
        merged |= same
        start = float(np.where(correlation > 0, lo, -hi)[same].max())
        end = float(np.where(correlation > 0, hi, -lo)[same].min())
        if start <= end:
            intervals.append(_Interval(rows[index], start, end))
    return intervals


def _shortest_move(metric: Matrix, bounds: LinearBounds) -> Vector:
    """The feasible move with the least moveᵀ metric⁻¹ move, from the dual problem on the bounds it meets."""
    from scipy.optimize import nnls

    move = np.zeros(len(metric))
    rows, needs = np.empty((0, len(metric))), np.empty(0)
    for _ in range(_MOST_SWEEPS):
        moved = bounds.shifted(move)
        outside = np.flatnonzero(_outside(moved))
        stds = _row_stds(metric, bounds.rows[outside], bounds.values[outside])
        outside, stds = outside[stds > 0], stds[stds > 0]
        if not len(outside):
            break
        below = moved.values[outside] < bounds.lo[outside]
        edges = np.where(below, bounds.lo[outside], bounds.hi[outside])
        scales = np.where(below, 1.0, -1.0) / stds
        rows = np.vstack([rows, bounds.rows[outside] * scales[:, None]])
        needs = np.append(needs, (edges - bounds.values[outside]) * scales)
        # The ridge admits repeated rows. The margin keeps rounding from leaving a value just below zero.
        values, vectors = np.linalg.eigh(rows @ metric @ rows.T)
        roots = np.sqrt(np.maximum(values, _ROUNDING))
        targets = needs + 1e-9 * needs.max()
        multipliers = nnls((vectors * roots).T, targets @ vectors / roots, maxiter=100 * len(needs))[0]
        if multipliers.max() > 1e9 * needs.max():  # The bounds contradict each other in this metric.
            break
        move = metric @ (multipliers @ rows)
    return move


def _feasible(mean: Vector, move: Vector, cov: Matrix, bounds: LinearBounds) -> Vector:
    return project(mean + move, cov, bounds.shifted(move)) if move.any() else project(mean, cov, bounds)


def _outside(bounds: LinearBounds) -> Mask:
    return bounds.depths() < -_ROUNDING * np.abs(bounds.values)


def _within_reach(stds: Vector, bounds: LinearBounds) -> Mask:
    """A cheap first test, from an upper limit on each standard deviation."""
    return bounds.depths() < _REACH * (np.abs(bounds.rows) @ stds)


def _stds(cov: Matrix) -> Vector:
    return np.sqrt(np.abs(cov.diagonal()))


def _row_stds(cov: Matrix, rows: Matrix, values: Vector) -> Vector:
    """Standard deviations, with zero for those that are mere rounding, as of a sum of mass fractions."""
    variances = ((rows @ cov) * rows).sum(axis=1)
    rounding = _ROUNDING * (np.abs(rows) @ _stds(cov)) ** 2 + (_ROUNDING * values) ** 2
    return np.sqrt(np.where(variances > rounding, variances, 0.0))


def _share_of(rows: Matrix, share: Vector, stds: Vector) -> Vector:
    """The share of each row @ x: that of its states, weighed by the spread that each contributes."""
    weights = np.abs(rows) * stds
    return weights @ share / np.maximum(weights.sum(axis=-1), 1e-300)
