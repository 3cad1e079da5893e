"""Weighing the components of mixture noise by their likelihood, and then collapsing them.

The update is made once, with the noise's overall moments. Another mean and covariance for some of the noise
changes that update by a term of low rank, so each component costs only a few operations on small arrays.
Groups of noise are taken one after another, and the cost grows with the sum of their component counts.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import block_diag

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.uncertainty.setting import JointDistribution

# Groups are weighed jointly, which is exact, while they have no more than this many combinations.
_MOST_COMBINATIONS = 32


@dataclass(frozen=True)
class Batch:
    """Combinations of components, each by how its mean and covariance differ from the overall ones."""

    rows: slice
    log_weights: Vector
    shifts: Matrix
    widenings: Matrix


class Weigher:
    """`places` lists the entries that are mixtures, among the process noise and then the sensors'."""

    def __init__(self, process: JointDistribution, sensors: JointDistribution) -> None:
        mixtures = [(places, d) for places, d in (process + sensors).groups if len(d.weights) > 1]
        self.places: Indices = np.concatenate([np.arange(0), *(places for places, _ in mixtures)])
        together = math.prod(len(d.weights) for _, d in mixtures) <= _MOST_COMBINATIONS
        batches: list[list] = []
        apart = 0  # Groups of process noise are taken one by one, unless everything fits in one batch.
        for places, distribution in mixtures:
            count = math.prod(len(d.weights) for d in batches[-1]) if len(batches) > apart else math.inf
            if count * len(distribution.weights) > _MOST_COMBINATIONS:
                batches.append([])
            batches[-1].append(distribution)
            apart += not together and places[0] < process.size

        made, start = [], 0
        for members in batches:
            choices = [
                [
                    (w, m - d.mean, c - d.cov)
                    for w, m, c in zip(d.weights, d.means, d.covs, strict=True)
                    if w > 0
                ]
                for d in members
            ]
            combinations = [list(zip(*combination, strict=True)) for combination in product(*choices)]
            size = sum(d.dim for d in members)
            made.append(
                Batch(
                    slice(start, start + size),
                    np.array([np.log(weights).sum() for weights, _, _ in combinations]),
                    np.array([np.concatenate(shifts) for _, shifts, _ in combinations]),
                    np.array([block_diag(*widenings) for _, _, widenings in combinations]),
                )
            )
            start += size
        # Sensors go first, as they say the most.
        self.batches, self.in_fixed_order = made[apart:] + made[:apart], len(made) <= apart + 1

    def __call__(self, effect: Matrix, score: Vector, information: Matrix) -> tuple[Vector, Matrix]:
        """What to add to the updated mean and covariance.

        With residual r of covariance S and gain K, let the mixture entries enter r by D and the state by G.
        Then `effect` is G - K D, `score` is D' S^-1 r, and `information` is D' S^-1 D.
        """
        move, widening = np.zeros(len(effect)), np.zeros((len(effect), len(effect)))
        batches = self.batches
        if not self.in_fixed_order:
            # An outlier goes first, so that it is not blamed on the sensors that it disagrees with.
            surprise = score**2 / np.maximum(information.diagonal(), 1e-300)
            batches = sorted(batches, key=lambda batch: -surprise[batch.rows].max())
        for batch in batches:
            rows = batch.rows
            collapsed = _collapse(batch, score[rows], information[rows, rows])
            if collapsed is None:
                continue
            shift, spread = collapsed
            reach = effect[:, rows].dot(spread)
            move += effect[:, rows].dot(shift)
            widening += reach.dot(effect[:, rows].T)
            if batch is not batches[-1]:
                coupling = information[rows]
                score, effect = score - shift.dot(coupling), effect - reach.dot(coupling)
                information = information - coupling.T.dot(spread).dot(coupling)
        return move, widening


def _collapse(batch: Batch, score: Vector, information: Matrix) -> tuple[Vector, Matrix] | None:
    """None if earlier groups have left so wide a belief that this one cannot be divided out of it."""
    factors = batch.widenings @ information + np.eye(len(score))
    determinants = np.linalg.det(factors)
    if not determinants.min() > 0:
        return None
    spreads = np.linalg.solve(factors, batch.widenings)
    left = score - batch.shifts.dot(information)
    pulls = (spreads @ left[:, :, None])[:, :, 0]
    evidence = batch.log_weights + 0.5 * (
        ((score + left) * batch.shifts + left * pulls).sum(axis=1) - np.log(determinants)
    )
    weights = np.exp(evidence - evidence.max())
    weights /= weights.sum()
    shifts = batch.shifts + pulls
    shift = weights.dot(shifts)
    shifts -= shift
    within = weights.dot(spreads.reshape(len(weights), -1)).reshape(information.shape)
    return shift, within + (shifts.T * weights).dot(shifts)
