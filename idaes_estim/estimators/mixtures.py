"""Gaussian mixtures in a filter: weighing the components of noise, and pruning and merging those of a belief.

For weighing, the update is made once, with the noise's overall moments. Another mean and covariance for some
of the noise changes that update by a term of low rank, so each component costs only a few small products.
Groups of noise are taken one after another, and the cost grows with the sum of their component counts.
"""

import math
from itertools import product as combine
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.distributions import Distribution, overall_moments
from idaes_estim.model.dense import duplicate, identity, multiply, product, solve, transposed, zeros
from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import Arena, Floats, Ints, Structure, copy, floats, new_arena, release
from idaes_estim.model.sparse_lu import add_scaled, dot
from idaes_estim.uncertainty.setting import JointDistribution

# Groups are weighed jointly, which is exact, while they have no more than this many combinations.
_MOST_COMBINATIONS = 32
# Each component is tried with this many of its nearest, since the cost of a merge takes a determinant.
_NEIGHBOURS = 5


class MixedNoise(Structure):
    """The entries of the noise that are mixtures, in batches whose components are weighed jointly."""

    size: int
    n_process: int  # So many of the first entries are process noise, and the rest are the sensors'.
    places: Ints  # Of each entry, in its own noise.
    n_batches: int
    by_surprise: bool  # Whether the batches go in the order of their surprise, and not as they stand.
    # For each batch: its first entry, its number of entries and of combinations, and its start in `terms`.
    batches: Ints
    # For each combination: the logarithm of its weight, and its mean and covariance less the overall ones.
    terms: Floats

    @classmethod
    def of(cls, process: JointDistribution, sensors: JointDistribution) -> Self:
        mixtures = [(places, d) for places, d in (process + sensors).groups if len(d.weights) > 1]
        entries = np.concatenate([np.arange(0), *(places for places, _ in mixtures)])
        together = math.prod(len(d.weights) for _, d in mixtures) <= _MOST_COMBINATIONS
        groups: list[list[Distribution]] = []
        apart = 0  # Groups of process noise are taken one by one, unless everything fits in one batch.
        for places, distribution in mixtures:
            count = math.prod(len(d.weights) for d in groups[-1]) if len(groups) > apart else math.inf
            if count * len(distribution.weights) > _MOST_COMBINATIONS:
                groups.append([])
            groups[-1].append(distribution)
            apart += not together and places[0] < process.size

        batches, terms, first = [], list[float](), 0
        for members in groups:
            choices = [
                [
                    (w, m - d.mean, c - d.cov)
                    for w, m, c in zip(d.weights, d.means, d.covs, strict=True)
                    if w > 0
                ]
                for d in members
            ]
            size = sum(d.dim for d in members)
            batches.append((first, size, math.prod(map(len, choices)), len(terms)))
            first += size
            for combination in combine(*choices):
                weights, shifts, excesses = zip(*combination, strict=True)
                terms += [np.log(weights).sum(), *np.concatenate(shifts), *block_diag(*excesses).ravel()]
        is_process = entries < process.size
        return cls(
            size=len(entries),
            n_process=is_process.sum(),
            places=np.where(is_process, entries, entries - process.size),
            n_batches=len(batches),
            by_surprise=len(batches) > apart + 1,
            batches=batches[apart:] + batches[:apart],  # Sensors go first, as they say the most.
            terms=terms,
        )


@compiled
def _collapse(
    arena: Arena,
    d: int,
    count: int,
    terms: Floats,
    score: Floats,
    information: Floats,
    mean: Floats,
    cov: Floats,
) -> bool:
    """Add to `mean` and `cov` what weighing changes in the moments of a batch of d entries.

    It is false if earlier batches have left so wide a belief that this one cannot be divided out of it.
    """
    shifts, covs, evidence = zeros(arena, count * d), floats(arena, count * d * d), floats(arena, count)
    unit, factor, left, best = identity(arena, d), floats(arena, d * d), floats(arena, d), -math.inf
    for k in range(count):
        term, shift, within = terms + k * (1 + d + d * d), shifts + k * d, covs + k * d * d
        offset, excess = term + 1, term + (1 + d)
        copy(d * d, unit, factor)
        multiply(d, d, d, 1.0, excess, information, factor)
        copy(d * d, excess, within)
        determinant = solve(d, d, factor, d, within)
        if not determinant > 0:
            return False
        copy(d, score, left)
        multiply(1, d, d, -1.0, offset, information, left)
        multiply(d, d, 1, 1.0, within, left, shift)
        fit = dot(d, score, offset) + dot(d, left, offset) + dot(d, left, shift)
        evidence[k] = term[0] + 0.5 * (fit - math.log(determinant))
        best = max(best, evidence[k])
        add_scaled(d, 1.0, offset, shift)
    total = 0.0
    for k in range(count):
        evidence[k] = math.exp(evidence[k] - best)
        total += evidence[k]
    multiply(1, count, d, 1 / total, evidence, shifts, mean)
    multiply(1, count, d * d, 1 / total, evidence, covs, cov)
    for k in range(count):
        add_scaled(d, -1.0, mean, shifts + k * d)
        multiply(d, 1, d, evidence[k] / total, shifts + k * d, shifts + k * d, cov)
    return True


@compiled
def weigh(
    arena: Arena,
    noise: MixedNoise,
    n: int,
    effect: Floats,
    score: Floats,
    information: Floats,
    move: Floats,
    cov: Floats,
) -> None:
    """Add what the mixtures change in an update's `move` and `cov`, unless a variance would be negative.

    With residual r of covariance S and gain K, let the mixed entries enter r by D and the state by G. Then
    `effect` is (G - K D)ᵀ, `score` is Dᵀ S⁻¹ r, and `information` is Dᵀ S⁻¹ D. All three are overwritten.
    """
    size, ranks = noise.size, zeros(arena, noise.n_batches)
    new_move, new_cov = duplicate(arena, n, move), duplicate(arena, n * n, cov)
    # An outlier goes first, so that it is not blamed on the sensors that it disagrees with.
    for b in range(noise.n_batches if noise.by_surprise else 0):
        for i in range(noise.batches[4 * b], noise.batches[4 * b] + noise.batches[4 * b + 1]):
            ranks[b] = max(ranks[b], score[i] * score[i] / max(information[i * size + i], 1e-300))
    for turn in range(noise.n_batches):
        b = 0
        for other in range(noise.n_batches):
            b = other if ranks[other] > ranks[b] else b
        ranks[b], batch, scratch = -1.0, noise.batches + 4 * b, new_arena()
        first, d = batch[0], batch[1]
        coupling, own = duplicate(scratch, d * size, information + first * size), floats(scratch, d * d)
        for i in range(d):
            copy(d, coupling + (i * size + first), own + i * d)
        shift, excess, rows = zeros(scratch, d), zeros(scratch, d * d), effect + first * n
        if _collapse(scratch, d, batch[2], noise.terms + batch[3], score + first, own, shift, excess):
            reach = product(scratch, d, d, n, excess, rows)
            multiply(1, d, n, 1.0, shift, rows, new_move)
            multiply(n, d, n, 1.0, transposed(scratch, d, n, rows), reach, new_cov)
            if turn < noise.n_batches - 1:
                columns = transposed(scratch, d, size, coupling)
                multiply(1, d, size, -1.0, shift, coupling, score)
                multiply(size, d, n, -1.0, columns, reach, effect)
                multiply(
                    size, d, size, -1.0, columns, product(scratch, d, d, size, excess, coupling), information
                )
        release(scratch)
    for i in range(n):
        if not new_cov[i * n + i] >= 0:
            return
    copy(n, new_move, move)
    copy(n * n, new_cov, cov)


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
