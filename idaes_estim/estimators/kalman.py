"""The Kalman algebra, and the belief of the filters that linearise.

Each part is one compiled loop, which a filter's whole step calls (`kalman_step.py`), with a function for
Python beside it. A correction is applied by `uncertainty/correction.py`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.dense import (
    congruence,
    duplicate,
    identity,
    multiply,
    product,
    standard_deviations,
    symmetrise,
    transposed,
)
from idaes_estim.model.machine.loops import compiled, entry_point
from idaes_estim.model.machine.memory import Arena, Floats, Input, Output, copy, data, new_arena, release
from idaes_estim.model.sparse_lu import add_scaled
from idaes_estim.records import stored_as
from idaes_estim.uncertainty.projection import std_limit

INDEFINITE = "the covariance of the sensors is not positive definite"

# The error allowed in a scaled state is this share of its standard deviation, within these limits.
TOLERANCE_SHARE, LEAST_TOLERANCE, MOST_TOLERANCE = 1e-3, 1e-9, 1e-5
_MANY_STATES = 64


@stored_as("linearised", renamed={"slopes": "jacobian"})
@dataclass(slots=True)
class Linearised:
    """A Gaussian belief, with the values and Jacobian at its mean of what the filter watches."""

    point: Point
    cov: Matrix
    values: Vector
    jacobian: Matrix
    extra: Any = None


@stored_as("ags-ekf extra")
class Extra(NamedTuple):
    """`share` and `pull` are those of `BoundedBelief`.

    `loading` is that of process noise yet to be weighed.
    """

    share: Vector
    pull: Vector
    loading: Matrix | None = None


def state_tolerance(stds: Vector, most: float = MOST_TOLERANCE, share: float = TOLERANCE_SHARE) -> Vector:
    """How exactly a filter integrates: the error allowed follows its own error bars."""
    return np.minimum(share * stds + LEAST_TOLERANCE, most)


@compiled
def propagate(arena: Arena, n: int, cov: Floats, transition: Floats, noise_cov: Floats) -> None:
    """P becomes F P Fᵀ + Q."""
    if n > _MANY_STATES:
        # In one step a state feels only its neighbours. The rest of its row is far below rounding.
        transition, stds = duplicate(arena, n * n, transition), standard_deviations(arena, n, cov)
        for i in range(n):
            row = transition + i * n
            negligible = 1e-17 * std_limit(n, row, stds)
            for j in range(n):
                row[j] = 0.0 if abs(row[j]) * stds[j] < negligible else row[j]
    copy(n * n, congruence(arena, n, n, transition, cov), cov)
    add_scaled(n * n, 1.0, noise_cov, cov)


@compiled
def update(
    arena: Arena, n: int, m: int, cov: Floats, H: Floats, R: Floats, gain: Floats, whitener: Floats
) -> bool:
    """Condition `cov` on m sensors. It is false, and nothing changes, unless S = H P Hᵀ + R is positive.

    `gain` gets Kᵀ, and `whitener` the inverse of the Cholesky factor of S.
    """
    HP, Ht, S = product(arena, m, n, n, H, cov), transposed(arena, m, n, H), duplicate(arena, m * m, R)
    multiply(m, n, m, 1.0, HP, Ht, S)
    copy(m * m, identity(arena, m), whitener)
    for i in range(m):
        pivot, row = S[i * m + i], whitener + i * m
        if not pivot > 0:
            return False
        for k in range(i + 1, m):
            factor = -S[i * m + k] / pivot
            add_scaled(m - k, factor, S + (i * m + k), S + (k * m + k))
            add_scaled(i + 1, factor, row, whitener + k * m)
        for k in range(i + 1):
            row[k] /= math.sqrt(pivot)
    whitened = product(arena, m, m, n, whitener, HP)
    copy(m * n, product(arena, m, m, n, transposed(arena, m, m, whitener), whitened), gain)
    # Joseph's form, multiplied out, because rounding can make (I - KH)P indefinite for a precise sensor.
    K = transposed(arena, m, n, gain)
    multiply(n, m, n, -1.0, K, HP, cov)
    rest = product(arena, n, n, m, cov, Ht)
    multiply(n, m, m, -1.0, K, R, rest)
    multiply(n, m, n, -1.0, rest, gain, cov)
    symmetrise(n, cov)
    return True


@entry_point
def _propagate_each(n: int, covs: Output, transitions: Input, noise_covs: Input) -> None:
    for k in range(len(covs) // (n * n)):
        arena, start = new_arena(), k * n * n
        propagate(arena, n, data(covs) + start, data(transitions) + start, data(noise_covs) + start)
        release(arena)


@entry_point
def _update_each(n: int, m: int, covs: Output, H: Input, R: Input, gains: Output, whiteners: Output) -> bool:
    positive = True
    for k in range(len(covs) // (n * n)):
        arena, wide, square = new_arena(), k * m * n, k * m * m
        cov, gain, whitener = data(covs) + k * n * n, data(gains) + wide, data(whiteners) + square
        positive &= update(arena, n, m, cov, data(H) + wide, data(R) + square, gain, whitener)
        release(arena)
    return positive


def _filled(shape: tuple[int, ...], values: Matrix | float) -> Matrix:
    """A new array of that very shape, since compiled loops check no index."""
    array = np.empty(shape)
    array[...] = values
    return array


def predict_covariance(P: Matrix, F: Matrix, Q: Matrix | float = 0.0) -> Matrix:
    """F P Fᵀ + Q. `P` may be a stack, against which the others are broadcast."""
    cov = _filled(P.shape, P)
    _propagate_each(P.shape[-1], cov.ravel(), _filled(P.shape, F).ravel(), _filled(P.shape, Q).ravel())
    return cov


class Conditioned(NamedTuple):
    """The whitener is lower triangular, and turns the innovations into independent ones of unit variance."""

    gain: Matrix
    cov: Matrix
    whitener: Matrix


def condition(P: Matrix, H: Matrix, R: Matrix) -> Conditioned:
    """The Kalman update. `P` may be a stack, against which the others are broadcast."""
    stack, (m, n) = P.shape[:-2], H.shape[-2:]
    cov, gain, whitener = _filled((*stack, n, n), P), np.empty((*stack, m, n)), np.empty((*stack, m, m))
    H, R = _filled(gain.shape, H), _filled(whitener.shape, R)
    if not _update_each(n, m, cov.ravel(), H.ravel(), R.ravel(), gain.ravel(), whitener.ravel()):
        raise EvaluationError(INDEFINITE)
    return Conditioned(gain.swapaxes(-1, -2), cov, whitener)
