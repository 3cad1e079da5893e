"""The filters' algebra on symbols. Each function also returns whether its result is the general one's."""

from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.estimators.mixtures import Batch, Weigher
from idaes_estim.uncertainty.truncation import LEAST_SHARE, MOST_TAKEN_BACK, REACH, ROUNDING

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


def whitener(cov: ca.SX) -> tuple[ca.SX, ca.SX]:
    """The inverse of the Cholesky factor, and the pivots."""
    size = cov.size1()
    rows, pivots = ca.vertsplit(ca.horzcat(symmetric(cov), ca.SX.eye(size))), []
    for i in range(size):
        pivots.append(rows[i][i])
        rows[i] = rows[i] * (1 / ca.sqrt(pivots[-1]))
        rows[i + 1 :] = [rows[k] - rows[i][k] * rows[i] for k in range(i + 1, size)]
    return ca.vcat(rows)[:, size:], ca.vcat(pivots)


def variances(rows: ca.SX, cov: ca.SX) -> ca.SX:
    return ca.densify(ca.sum2((rows @ symmetric(cov)) * rows))


def clip(values: ca.SX, lower: Vector, upper: Vector) -> ca.SX:
    return ca.fmin(ca.fmax(values, lower), upper)


def weigh(weigher: Weigher, score: ca.SX, information: ca.SX) -> tuple[ca.SX, ca.SX, ca.SX]:
    """As `Weigher.__call__`, for the noise itself."""
    move, widening, usual = 0, 0, ca.SX(1)
    effect, information = ca.SX.eye(score.numel()), symmetric(information)
    for batch in weigher.batches:
        rows = batch.rows
        shift, spread, regular = _collapse(batch, score[rows], information[rows, rows])
        reach, coupling = effect[:, rows] @ spread, information[rows, :]
        move, widening = move + effect[:, rows] @ shift, widening + reach @ effect[:, rows].T
        score, effect = score - coupling.T @ shift, effect - reach @ coupling
        information, usual = symmetric(information - coupling.T @ spread @ coupling), usual * regular
    return ca.densify(move), symmetric(widening), usual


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


def faded(share: ca.MX, transition: ca.MX, noise_variances: ca.MX, variances: ca.MX) -> ca.MX:
    """As in `constrain_prediction`."""
    variances = ca.fmax(variances, 1e-300)
    inherited = ca.fmin(share, _share_of(transition, share, ca.sqrt(variances))[0])
    left = inherited * (1 - ca.fmin(noise_variances, variances) / variances) ** 2
    return left * (left >= LEAST_SHARE)


def _share_of(rows: Any, share: Any, stds: Any) -> tuple[Any, Any]:
    """Also returns an upper limit on each row's standard deviation."""
    sizes = ca.fabs(rows)
    limit = ca.densify(sizes @ stds)
    return sizes @ (stds * share) / ca.fmax(limit, 1e-300), limit


@dataclass(frozen=True)
class Bounds:
    """On quantities with the given `values`, whose slopes are `rows`."""

    lower: Vector
    upper: Vector

    def hold(self, values: ca.SX) -> ca.SX:
        return all_of(self._depths(values) >= -ROUNDING * ca.fabs(values))

    def inspect(self, variances: ca.SX, share: ca.SX, values: ca.SX, rows: ca.SX) -> list[ca.SX]:
        """A limit on each one's spread, whether to project, and whether truncating can be left out."""
        part, limit = _share_of(rows, share, ca.sqrt(ca.fabs(variances)))
        clear = ca.logic_or(part <= LEAST_SHARE, self._depths(values) > REACH * ca.sqrt(part) * limit)
        return [limit, 1 - self.hold(values), all_of(clear) * all_of(self.upper - self.lower >= 2 * limit)]

    def project(self, cov: ca.SX, values: ca.SX, rows: ca.SX, limit: ca.SX) -> list[ca.SX]:
        """The move to within the bounds, the pull to take back, and whether that failed."""
        cov = symmetric(cov)
        stds, usual = ca.sqrt(variances(rows, cov)) + 1e-300, ca.SX(1)
        pull, move = ca.SX.zeros(cov.size1()), ca.SX.zeros(cov.size1())
        # The worst violation is removed along a direction that keeps the earlier ones removed.
        earlier: list[tuple[ca.SX, ca.SX, ca.SX, ca.SX]] = []
        multipliers = ca.SX.zeros(_MOST_ACTIVE_BOUNDS)
        for turn in range(min(_MOST_ACTIVE_BOUNDS, len(self.lower))):
            moved = values + rows @ move
            needs = -self._depths(moved)
            chosen = ca.logic_and(needs / stds >= ca.mmax(needs / stds), needs > ROUNDING * ca.fabs(moved))
            chosen *= ca.cumsum(chosen) <= 1
            direction = rows.T @ (chosen * (2 * (moved < self.lower) - 1))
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
        kept = MOST_TAKEN_BACK / ca.fmax(ca.mmax(-self._depths(values) / stds), MOST_TAKEN_BACK)
        return [move, pull * kept, 1 - usual * all_of(multipliers >= 0)]

    def _depths(self, values: ca.SX) -> ca.SX:
        return ca.fmin(values - self.lower, self.upper - values)
