"""The optimiser: Adam in the eigenbasis of each matrix's gradients, after the SOAP method.

The entries of z are nearly collinear, which leaves plain Adam crawling along a narrow valley.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from idaes_estim.lox.maps import Array

_MEMORY = 0.98
_LARGEST_ROTATED = 300


class Rotated(NamedTuple):
    """For each matrix: the covariances of its gradient's two sides, their eigenvectors, and Adam's state."""

    covariances: dict[str, list[Array]]
    bases: dict[str, list[Array]]
    adam: Any


_ADAM = optax.scale_by_adam(b1=0.9, b2=_MEMORY, eps=1e-10)


def begin(matrices: dict[str, Array]) -> Rotated:
    """`matrices` are zeros of the shapes to be trained."""

    def sides(scale: float) -> dict[str, list[Array]]:
        return {
            name: [scale * np.eye(size) if size <= _LARGEST_ROTATED else None for size in matrix.shape]
            for name, matrix in matrices.items()
        }

    return Rotated(sides(1e-12), sides(1.0), optax.ScaleByAdamState(np.int32(0), matrices, matrices))


def _turned(
    matrices: dict[str, Array], bases: dict[str, list[Array]], back: bool = False
) -> dict[str, Array]:
    turned = {}
    for name, matrix in matrices.items():
        left, right = bases[name]
        matrix = matrix if left is None else (left if back else left.T) @ matrix
        turned[name] = matrix if right is None else matrix @ (right.T if back else right)
    return turned


def direction(gradients: dict[str, Array], state: Rotated) -> tuple[dict[str, Array], Rotated]:
    """The step for a learning rate of one, to be subtracted."""
    gradients = jax.tree.map(jnp.nan_to_num, gradients)
    gradients, _ = optax.clip_by_global_norm(1.0).update(gradients, optax.EmptyState())
    covariances = {
        name: [
            None if old is None else _MEMORY * old + side @ side.T
            for old, side in zip(state.covariances[name], (gradient, gradient.T), strict=True)
        ]
        for name, gradient in gradients.items()
    }
    step, adam = _ADAM.update(_turned(gradients, state.bases), state.adam)
    return _turned(step, state.bases, back=True), Rotated(covariances, state.bases, adam)


def realign(state: Rotated) -> Rotated:
    """Bring the bases up to date by one step of orthogonal iteration, which keeps their order.

    In NumPy, since compiling the factorisations takes longer than all their runs.
    """

    def closer(covariance: Array, basis: Array) -> Array:
        return np.linalg.qr(covariance @ basis / (np.trace(covariance) + 1e-30) + 1e-7 * basis)[0]

    state = jax.tree.map(np.asarray, state)
    bases = jax.tree.map(closer, state.covariances, state.bases)
    momentum = _turned(_turned(state.adam.mu, state.bases, back=True), bases)
    return Rotated(state.covariances, bases, state.adam._replace(mu=momentum))
