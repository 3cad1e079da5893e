"""The observer's equations, written once for NumPy (to run) and for jax (to train).

Everything is scaled: the sensors y and the estimates x to unit variance, and the inputs v to [-1, 1] about
their nominal value. Each function takes one sample, or any stack of them, and the array module `xp`.
"""

from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from idaes_estim.arrays import Matrix

Array = Any

_ONE = np.ones(1)


class Weights(NamedTuple):
    """A tuple, so that jax sees through it. A matrix multiplies from the right."""

    decay: Array  # The linear filter: z' = decay * z + y' @ gain + the input term.
    gain: Array
    start: Array  # The first z, from [y, 1].
    centre: Array  # w = (z - centre) @ whitening.
    whitening: Array
    box: Array  # w is clipped to these two rows before anything nonlinear.
    factors: Array  # Each monomial is the product over i of [w, 1] @ factors[i].
    inverse_first: Array  # The inverse map's network, which has no units if that map is a polynomial.
    inverse_block: Array
    inverse: Array
    feedthrough: Array  # For tags that answer an input within the sample.
    first: Array  # The residual network, and its two heads.
    block: Array
    input_term: Array
    input_scale: Array
    forecast: Array


def monomial_factors(size: int, degree: int) -> Matrix:
    """For the monomials of degree 2 to `degree` in `size` variables."""
    terms = [
        term
        for term in combinations_with_replacement(range(size + 1), degree)
        if term.count(size) < degree - 1
    ]
    return np.eye(size + 1)[np.array(terms, dtype=int).reshape(-1, degree)].transpose(1, 2, 0)


def with_one(xp: Any, values: Array) -> Array:
    ones = _ONE if values.ndim == 1 else xp.ones((*values.shape[:-1], 1), values.dtype)
    return xp.concatenate([values, ones], axis=-1)


def outer(left: Array, right: Array) -> Array:
    size = left.shape[-1] * right.shape[-1]
    return (left[..., :, None] * right[..., None, :]).reshape(*left.shape[:-1], size)


def whiten(xp: Any, weights: Weights, z: Array) -> tuple[Array, Array]:
    """w, and [w clipped, 1]."""
    w = (z - weights.centre) @ weights.whitening
    return w, with_one(xp, xp.minimum(xp.maximum(w, weights.box[0]), weights.box[1]))


def residual_network(xp: Any, first: Array, block: Array, arguments: Array) -> Array:
    hidden = xp.tanh(arguments @ first)
    return hidden + xp.tanh(hidden @ block)


def inverse_features(xp: Any, weights: Weights, w: Array, clipped: Array) -> Array:
    if weights.inverse_first.size:
        curved = residual_network(xp, weights.inverse_first, weights.inverse_block, clipped)
    else:
        curved = clipped @ weights.factors[0]
        for i in range(1, len(weights.factors)):
            curved = curved * (clipped @ weights.factors[i])
    return xp.concatenate([w, clipped[..., -1:], curved], axis=-1)


def estimate(xp: Any, weights: Weights, w: Array, clipped: Array, v: Array) -> Array:
    """The inverse map. `v` is the input that was held up to this sample."""
    x = inverse_features(xp, weights, w, clipped) @ weights.inverse
    if weights.feedthrough.size:
        x = x + outer(v, xp.concatenate([clipped, v], axis=-1)) @ weights.feedthrough
    return x


def step_features(xp: Any, weights: Weights, clipped: Array, v: Array) -> Array:
    arguments = xp.concatenate([clipped, v], axis=-1)
    return xp.concatenate([residual_network(xp, weights.first, weights.block, arguments), arguments], axis=-1)


def advance(xp: Any, weights: Weights, z: Array, clipped: Array, v: Array) -> tuple[Array, Array]:
    """The next z but for its sample's share, `y @ gain`, and the forecast of that sample.

    The input term is a matrix of (z, v) times v: it vanishes at the nominal input, and need not be affine.
    """
    features = step_features(xp, weights, clipped, v)
    term = outer(v, features) @ weights.input_term @ weights.input_scale
    return weights.decay * z + term, features @ weights.forecast
