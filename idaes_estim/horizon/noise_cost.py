"""The negative log-likelihood of noise, as a formula whose numbers are set anew for each sample."""

from functools import reduce

import casadi as ca
import numpy as np
from scipy.linalg import solve_triangular

from idaes_estim.arrays import Indices, Matrix, Vector

# Where the robust losses leave the parabola, in standard deviations.
ROBUST_WIDTH = 2.0

_LOSSES = {
    "squared": lambda square: square / 2,
    "huber": lambda square: ROBUST_WIDTH**2 * (ca.sqrt(1 + square / ROBUST_WIDTH**2) - 1),
    "cauchy": lambda square: ROBUST_WIDTH**2 * ca.log(1 + square / (2 * ROBUST_WIDTH**2)),
}
LOSSES = tuple(_LOSSES)

# Some entries of a vector, and their mixture's weights, means and covariances.
Group = tuple[Indices, Vector, Matrix, Matrix]


def _either(a: ca.SX, b: ca.SX) -> ca.SX:
    """-log(exp(-a) + exp(-b)), in a form that neither overflows nor underflows."""
    least = ca.if_else(a <= b, a, b)
    return least - ca.log(1 + ca.exp(2 * least - a - b))


class Likelihood:
    """`cost` is that of the noise `observed - values`. Its `numbers` hold the observation.

    A `loss` other than "squared" applies to Gaussian groups; a mixture has its own tails.
    """

    def __init__(self, size: int, groups: list[Group], loss: str = "squared") -> None:
        self._groups, self.values = groups, ca.SX.sym("values", size)
        self._maps: dict[bytes, tuple[Matrix, Vector]] = {}
        symbols, self.cost = [], ca.SX(0)
        for places, weights, _, _ in groups:
            costs = []
            for _ in weights:
                level, shift = ca.SX.sym("level"), ca.SX.sym("shift", len(places))
                whitener = ca.SX.sym("whitener", len(places), len(places))
                symbols += [level, shift, ca.vec(whitener)]
                square = ca.sumsqr(shift - whitener @ self.values[places.tolist()])
                costs.append(level + square / 2 if len(weights) > 1 else _LOSSES[loss](square))
            self.cost += reduce(_either, costs)
        self.numbers = ca.vcat([ca.SX(0, 1), *symbols])

    def numbers_for(self, observed: Vector) -> Vector:
        """An entry that is NaN was not observed, and is marginalised out."""
        seen = observed == observed
        jacobian, constant = self._map_for(seen)
        return jacobian.dot(np.where(seen, observed, 0.0)) + constant

    def numbers_for_rows(self, observed: Matrix) -> Matrix:
        """The same for several samples, in one product if none has a gap."""
        seen = observed == observed
        if np.count_nonzero(seen) < seen.size:
            return np.array([self.numbers_for(row) for row in observed])
        jacobian, constant = self._map_for(seen[0])
        return observed.dot(jacobian.T) + constant

    def _map_for(self, seen: np.ndarray) -> tuple[Matrix, Vector]:
        if (key := seen.tobytes()) not in self._maps:
            if len(self._maps) > 1000:
                self._maps.clear()
            self._maps[key] = self._affine_map(seen)
        return self._maps[key]

    def _affine_map(self, seen: np.ndarray) -> tuple[Matrix, Vector]:
        jacobian, constant = np.zeros((self.numbers.numel(), len(seen))), np.zeros(self.numbers.numel())
        at = 0
        for places, weights, means, covs in self._groups:
            size, both = len(places), np.ix_(seen[places], seen[places])
            for weight, mean, cov in zip(weights, means, covs, strict=True):
                whitener, root = np.zeros((size, size)), np.linalg.cholesky(cov[both])
                whitener[both] = solve_triangular(root, np.eye(len(root)), lower=True)
                level = np.log(root.diagonal()).sum() - np.log(max(weight, 1e-300))
                jacobian[at + 1 : at + 1 + size, places] = whitener
                constant[at : at + 1 + size + size**2] = [level, *(-whitener @ mean), *whitener.ravel("F")]
                at += 1 + size + size**2
        return jacobian, constant
