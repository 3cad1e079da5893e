"""The filters' algebra on symbols. Each function also returns whether its result is the general one's."""

import casadi as ca
import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.estimators.bounds import LEAST_SHARE, MOST_TAKEN_BACK, REACH, ROUNDING
from idaes_estim.estimators.weighing import Batch, Weigher

_MOST_ACTIVE_BOUNDS = 2


def symmetric(matrix: ca.SX) -> ca.SX:
    """From the upper triangle, so that the lower one is never computed."""
    return ca.densify(ca.triu2symm(ca.triu(ca.densify(matrix))))


def all_of(conditions: ca.SX) -> ca.SX:
    return ca.logic_all(ca.densify(ca.vertcat(1, ca.vec(conditions))))


def solve(matrix: ca.SX, rhs: ca.SX) -> tuple[ca.SX, ca.SX]:
    """By elimination without pivoting, which suits the matrices here. Also returns the pivots."""
    rows = ca.vertsplit(ca.horzcat(matrix, rhs))
    pivots = []
    for i in range(len(rows)):
        pivots.append(rows[i][i])
        rows[i] = rows[i] * (1 / pivots[-1])
        rows = [row if k == i else row - row[i] * rows[i] for k, row in enumerate(rows)]
    return ca.vcat(rows)[:, len(rows) :], ca.vcat(pivots)


def weigh(weigher: Weigher, effect: ca.SX, score: ca.SX, information: ca.SX) -> tuple[ca.SX, ca.SX, ca.SX]:
    """As `Weigher.__call__`."""
    move, widening, usual = 0, 0, ca.SX(1)
    for batch in weigher.batches:
        rows = batch.rows
        shift, spread, regular = _collapse(batch, score[rows], information[rows, rows])
        reach, coupling = effect[:, rows] @ spread, information[rows, :]
        move, widening = move + effect[:, rows] @ shift, widening + reach @ effect[:, rows].T
        score, effect = score - coupling.T @ shift, effect - reach @ coupling
        information, usual = symmetric(information - coupling.T @ spread @ coupling), usual * regular
    return move, widening, usual


def _collapse(batch: Batch, score: ca.SX, information: ca.SX) -> tuple[ca.SX, ca.SX, ca.SX]:
    evidence, shifts, spreads, pivots = [], [], [], []
    for log_weight, shift, widening in zip(batch.log_weights, batch.shifts, batch.widenings, strict=True):
        shift, widening = ca.sparsify(ca.DM(shift)), ca.sparsify(ca.DM(widening))
        spread, diagonal = solve(widening @ information + ca.DM.eye(score.numel()), ca.SX(widening))
        spread, left = symmetric(spread), score - information @ shift
        pull = spread @ left
        determinant = 1
        for pivot in ca.vertsplit(diagonal):
            determinant = determinant * pivot
        evidence.append(log_weight + ((score + left).T @ shift + left.T @ pull - ca.log(determinant)) / 2)
        shifts.append(shift + pull)
        spreads.append(spread)
        pivots.append(diagonal)
    weights = ca.exp(ca.vcat(evidence) - ca.mmax(ca.vcat(evidence)))
    weights /= ca.sum1(weights)
    mean = ca.hcat(shifts) @ weights
    spread = sum(
        weights[k] * (within + (shift - mean) @ (shift - mean).T)
        for k, (shift, within) in enumerate(zip(shifts, spreads, strict=True))
    )
    return mean, symmetric(spread), all_of(ca.vcat(pivots) > 0)


def faded(share: ca.SX, transition: ca.SX, noise_cov: ca.SX, cov: ca.SX) -> ca.SX:
    """As in `constrain_prediction`."""
    variances = ca.fmax(ca.diag(cov), 1e-300)
    inherited = ca.fmin(share, _share_of(transition, share, ca.sqrt(variances))[0])
    left = inherited * (1 - ca.fmin(ca.diag(noise_cov), variances) / variances) ** 2
    return left * (left >= LEAST_SHARE)


def _share_of(rows: ca.SX, share: ca.SX, stds: ca.SX) -> tuple[ca.SX, ca.SX]:
    """Also returns an upper limit on each row's standard deviation."""
    limit = ca.fabs(rows) @ stds
    return ca.fabs(rows) @ (stds * share) / ca.fmax(limit, 1e-300), limit


def depths(values: ca.SX, lower: Vector, upper: Vector) -> ca.SX:
    return ca.fmin(values - lower, upper - values)


def feasible(values: ca.SX, lower: Vector, upper: Vector) -> ca.SX:
    return all_of(depths(values, lower, upper) >= -ROUNDING * ca.fabs(values))


def project(
    cov: ca.SX, share: ca.SX, values: ca.SX, rows: ca.SX, lower: Vector, upper: Vector
) -> tuple[ca.SX, ca.SX, ca.SX]:
    """The move to within the bounds, and the pull to take back. Not for a belief that needs truncating."""
    part, limit = _share_of(rows, share, ca.sqrt(ca.fabs(ca.diag(cov))))
    depth = depths(values, lower, upper)
    usual = all_of(ca.logic_or(part <= LEAST_SHARE, depth > REACH * ca.sqrt(part) * limit))
    usual *= all_of(upper - lower >= 2 * limit)
    stds = ca.sqrt(ca.sum2((rows @ cov) * rows)) + 1e-300
    pull, move, furthest = ca.SX.zeros(cov.size1()), ca.SX.zeros(cov.size1()), ca.mmax(-depth / stds)
    # The worst violation is removed along a direction that keeps the earlier ones removed.
    earlier: list[tuple[ca.SX, ca.SX, ca.SX, ca.SX]] = []
    multipliers = ca.SX.zeros(_MOST_ACTIVE_BOUNDS)
    for turn in range(min(_MOST_ACTIVE_BOUNDS, len(lower))):
        moved = values + rows @ move
        needs = -depths(moved, lower, upper)
        chosen = ca.logic_and(needs / stds >= ca.mmax(needs / stds), needs > ROUNDING * ca.fabs(moved))
        chosen *= ca.cumsum(chosen) <= 1
        direction = rows.T @ (chosen * (2 * (moved < lower) - 1))
        mix = ca.SX(np.eye(_MOST_ACTIVE_BOUNDS)[turn])
        for other, its_move, its_variance, its_mix in earlier:
            overlap = ca.dot(direction, its_move) / its_variance
            direction, mix = direction - overlap * other, mix - overlap * its_mix
        step = cov @ direction
        variance = ca.dot(direction, step) + 1e-300
        size = (1 + 1e-9) * ca.dot(chosen, needs) / variance
        usual *= variance >= 1e-8 * ca.dot(chosen, limit) ** 2
        pull, move, multipliers = pull + size * direction, move + size * step, multipliers + size * mix
        earlier.append((direction, step, variance, mix))
    return (
        move,
        pull * (MOST_TAKEN_BACK / ca.fmax(furthest, MOST_TAKEN_BACK)),
        usual * all_of(multipliers >= 0),
    )
