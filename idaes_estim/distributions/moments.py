"""The mean and covariance of a mixture."""

import numpy as np
from numpy.typing import ArrayLike

from idaes_estim.arrays import Matrix, Vector


def overall_moments(weights: ArrayLike, means: ArrayLike, covs: ArrayLike) -> tuple[Vector, Matrix]:
    """Mean and covariance from `weights` (k,) that sum to one, `means` (k, d) and `covs` (k, d, d)."""
    weights, means = np.asarray(weights, dtype=float), np.asarray(means, dtype=float)
    # Measured from one component, so that a coordinate on which all agree gains no variance by rounding.
    origin = means[weights.argmax()]
    mean = origin + weights @ (means - origin)
    offsets = means - mean
    cov = np.einsum("k,kij->ij", weights, np.asarray(covs, dtype=float)) + (offsets.T * weights) @ offsets
    return mean, (cov + cov.T) / 2
