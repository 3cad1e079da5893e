"""Pruning and merging the components of a Gaussian mixture."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.distributions import overall_moments

# Each component is tried with this many of its nearest, since the cost of a merge takes a determinant.
_NEIGHBOURS = 5


class Terms(NamedTuple):
    """A mixture on arrays. `origins` says which earlier component each one mostly stems from."""

    weights: Vector
    means: Matrix
    covs: Matrix
    origins: Indices

    def take(self, rows: Indices | Mask) -> "Terms":
        return Terms(self.weights[rows], self.means[rows], self.covs[rows], self.origins[rows])


def reduce(terms: Terms, most: int, least_weight: float) -> Terms:
    """Drop what is lighter than `least_weight`, and merge down to `most`, which keeps the moments."""
    terms = terms.take((terms.weights > least_weight) | (terms.weights == terms.weights.max()))
    terms = terms._replace(weights=terms.weights / terms.weights.sum())
    if len(terms.weights) <= most:
        return terms
    variances = overall_moments(*terms[:3])[1].diagonal()
    variances = np.where(variances > 0, variances, 1.0)
    while (count := len(terms.weights)) > most:
        terms = _merge_cheapest(terms, min((count - most + 1) // 2, max(count // 3, 1)), variances)
    return terms


def _merge_cheapest(terms: Terms, wanted: int, variances: Vector) -> Terms:
    """Merge up to `wanted` separate pairs, by Runnalls' bound on the information that a merge loses."""
    count, ridge = len(terms.weights), np.diag(1e-10 * variances)
    widths = np.log(np.abs(terms.covs.diagonal(0, 1, 2)) + ridge.diagonal())
    features = np.hstack([terms.means / np.sqrt(variances), widths / 2])
    distances = cdist(features, features, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    second = distances.argsort(axis=1, kind="stable")[:, : min(_NEIGHBOURS, count - 1)]
    first, second = np.repeat(np.arange(count), second.shape[1]), second.ravel()
    merged = _merged(terms.take(first), terms.take(second))
    own = terms.weights * np.linalg.slogdet(terms.covs + ridge)[1]
    costs = merged.weights * np.linalg.slogdet(merged.covs + ridge)[1] - own[first] - own[second]
    free, chosen = [True] * count, []
    order = costs.argsort(kind="stable")
    for pair, i, j in zip(order.tolist(), first[order].tolist(), second[order].tolist(), strict=True):
        if free[i] and free[j]:
            free[i] = free[j] = False
            chosen.append(pair)
            if len(chosen) == wanted:
                break
    parts = zip(terms.take(np.array(free)), merged.take(np.array(chosen)), strict=True)
    return Terms(*(np.concatenate(part) for part in parts))


def _merged(a: Terms, b: Terms) -> Terms:
    weights = a.weights + b.weights
    share, gap = (b.weights / weights)[:, None, None], b.means - a.means
    covs = a.covs + share * (b.covs - a.covs + (1 - share) * gap[:, :, None] * gap[:, None])
    return Terms(
        weights, a.means + share[:, 0] * gap, covs, np.where(b.weights > a.weights, b.origins, a.origins)
    )
