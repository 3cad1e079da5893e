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
cannot be evaluated, use `shifted` on those of a point nearby.

Each result meets the linearised bounds, unless they contradict each other. Where c is not linear, replace
its mean by ``project(mean, cov, bounds_at(mean))`` a few times while ``bounds_at(mean).violated()``, and clip
the values reported. Arguments are never changed; while no bound is near, the same arrays come back.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.distributions import truncated_moments
from idaes_estim.records import stored_as

# In standard deviations. A bound further away would move the mean by less than 2e-6 of one.
REACH = 5.0
# A truncated Gaussian's mean is over one standard deviation inside; nearer than this, it is truncated anew.
TRUNCATED_DEPTH = 1.1
# In standard deviations. Of a longer projection the rest is for good: otherwise a model that drives a state
# through its bound would wind the belief up, and it would be late to leave.
MOST_TAKEN_BACK = 2.0
LEAST_SHARE = 1e-4
ROUNDING = 1e-12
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


@stored_as("bounded belief")
class BoundedBelief(NamedTuple):
    """A feasible estimate, and what keeps the bounds from being counted twice. All four are plain arrays."""

    mean: Vector
    cov: Matrix
    share: Vector
    """For each state, the share of its variance that is still owed to the prior."""
    pull: Vector
    """Before its projection the mean was ``mean - cov @ pull``. In this form it holds through an update."""


class _Interval(NamedTuple):
    """lo ≤ row @ (x − mean) ≤ hi, with the row scaled so that this quantity has unit variance."""

    row: Vector
    lo: float
    hi: float


def truncate_prior(mean: Vector, cov: Matrix, bounds: LinearBounds) -> BoundedBelief:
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
    mean = project(mean + move, cov, bounds.shifted(move))
    return BoundedBelief(mean, cov, np.ones(len(mean)), np.zeros(len(mean)))


def constrain_prediction(
    previous: BoundedBelief,
    mean: Vector,
    cov: Matrix,
    bounds: LinearBounds,
    transition: Matrix,
    noise_cov: Matrix,
) -> BoundedBelief:
    """Bound the prediction (mean, cov) made from `previous`. What still looks truncated is left alone."""
    if previous.pull.any():
        back = -transition @ (previous.cov @ previous.pull)
        mean, bounds = mean + back, bounds.shifted(back)
    return _constrain(mean, cov, bounds, _faded(previous.share, transition, noise_cov, cov), None)


def constrain_update(
    previous: BoundedBelief, mean: Vector, cov: Matrix, bounds: LinearBounds
) -> BoundedBelief:
    """Bound the update (mean, cov) of `previous`, whose own truncation is first divided out."""
    mean_before = previous.mean
    if previous.pull.any():
        back = -cov @ previous.pull
        mean, bounds = mean + back, bounds.shifted(back)
        mean_before = mean_before - previous.cov @ previous.pull
    return _constrain(mean, cov, bounds, previous.share, (mean_before, previous.cov))


def project(mean: Vector, cov: Matrix, bounds: LinearBounds) -> Vector:
    """The most probable point of N(mean, cov) within the bounds; the nearest, if `cov` allows none."""
    return _projection(mean, cov, bounds)[0]


def _faded(share: Vector, transition: Matrix, noise_cov: Matrix, predicted_cov: Matrix) -> Vector:
    """The prior's share after one more prediction."""
    if not share.any():
        return share
    variances = np.maximum(predicted_cov.diagonal(), 1e-300)
    # A state without noise of its own forgets its prior through the states that drive it.
    inherited = np.minimum(share, _share_of(transition, share, np.sqrt(variances)))
    # Squared, because in a settled filter the update discounts the past as much as the prediction does.
    faded = inherited * (1 - np.minimum(noise_cov.diagonal(), variances) / variances) ** 2
    return np.where(faded < LEAST_SHARE, 0.0, faded)


def _constrain(
    mean: Vector, cov: Matrix, bounds: LinearBounds, share: Vector, predicted: tuple[Vector, Matrix] | None
) -> BoundedBelief:
    stds = _stds(cov)
    move = np.zeros(len(mean))
    if not _within_reach(stds, bounds).any():
        return BoundedBelief(mean, cov, share, move)
    for row, lo, hi in _near_intervals(cov, bounds):
        part = float(_share_of(row, share, stds))
        if part > LEAST_SHARE:
            for inward, edge in ((row, lo), (-row, -hi)):
                before = None
                if predicted is not None:
                    before = float(inward @ (predicted[0] - mean)) - edge, float(row @ predicted[1] @ row)
                move, cov = _truncate_share(move, cov, inward, edge, part, before)
        # Nothing within an interval has a standard deviation of more than half its width.
        if hi - lo < 2 and hi - lo < 2 * math.sqrt(max(float(row @ cov @ row), 0.0)):
            move, cov = _with_marginal(move, cov, row, float(row @ move), (hi - lo) ** 2 / 4)
    mean, pull = _projection(mean + move, cov, bounds.shifted(move))
    return BoundedBelief(mean, cov, share, pull)


def _truncate_share(
    move: Vector, cov: Matrix, row: Vector, edge: float, part: float, before: tuple[float, float] | None
) -> tuple[Vector, Matrix]:
    """Apply row @ move ≥ edge to `part` of the variance. `before` is the depth and variance predicted."""
    depth, whole = float(row @ move) - edge, float(row @ cov @ row)
    variance = part * whole
    if variance <= 0 or depth > (REACH if before else TRUNCATED_DEPTH) * math.sqrt(variance):
        return move, cov
    # A model that leads far through a bound contradicts it. Truncating that would leave no variance at all.
    if not before and depth < -REACH * math.sqrt(whole):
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
    free_depths = np.linspace(-4.0, REACH + 1, 2001)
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
    kept = np.flatnonzero((stds > 0) & (depths < REACH * stds))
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


def _projection(mean: Vector, cov: Matrix, bounds: LinearBounds) -> tuple[Vector, Vector]:
    """The projected mean, and the pull to take back later."""
    if not bounds.violated():
        return mean, np.zeros(len(mean))
    pull, furthest = _least_pull(cov, bounds)
    move = cov @ pull
    bounds = bounds.shifted(move)
    if bounds.violated():
        move = move + _least_pull(np.eye(len(mean)), bounds)[0]
    return mean + move, pull * (MOST_TAKEN_BACK / max(furthest, MOST_TAKEN_BACK))


def _least_pull(metric: Matrix, bounds: LinearBounds) -> tuple[Vector, float]:
    """The pull for which ``metric @ pull`` is the shortest feasible move, and the worst violation in stds.

    It solves the dual problem, on those bounds only that the move runs into.
    """
    from scipy.optimize import nnls

    pull = np.zeros(len(metric))
    rows, needs = np.empty((0, len(metric))), np.empty(0)
    for _ in range(_MOST_SWEEPS):
        moved = bounds.shifted(metric @ pull)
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
        roots = np.sqrt(np.maximum(values, ROUNDING))
        targets = needs + 1e-9 * needs.max()
        multipliers = nnls((vectors * roots).T, targets @ vectors / roots, maxiter=100 * len(needs))[0]
        if multipliers.max() > 1e9 * needs.max():  # The bounds contradict each other in this metric.
            break
        pull = multipliers @ rows
    return pull, float(needs.max(initial=0.0))


def _outside(bounds: LinearBounds) -> Mask:
    return bounds.depths() < -ROUNDING * np.abs(bounds.values)


def _within_reach(stds: Vector, bounds: LinearBounds) -> Mask:
    """A cheap first test, from an upper limit on each standard deviation."""
    return bounds.depths() < REACH * (np.abs(bounds.rows) @ stds)


def _stds(cov: Matrix) -> Vector:
    return np.sqrt(np.abs(cov.diagonal()))


def _row_stds(cov: Matrix, rows: Matrix, values: Vector) -> Vector:
    """Standard deviations, with zero for those that are mere rounding, as of a sum of mass fractions."""
    variances = ((rows @ cov) * rows).sum(axis=1)
    rounding = ROUNDING * (np.abs(rows) @ _stds(cov)) ** 2 + (ROUNDING * values) ** 2
    return np.sqrt(np.where(variances > rounding, variances, 0.0))


def _share_of(rows: Matrix, share: Vector, stds: Vector) -> Vector:
    """The share of each row @ x: that of its states, weighed by the spread that each contributes."""
    weights = np.abs(rows) * stds
    return weights @ share / np.maximum(weights.sum(axis=-1), 1e-300)
