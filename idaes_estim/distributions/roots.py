"""Square roots of covariances that may be singular or badly scaled."""

import numpy as np
from scipy.linalg.lapack import dpotrf

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError


def square_root(cov: Matrix) -> Matrix:
    """The correlations' symmetric root, rescaled. It is unique, so any LAPACK gives the same draws."""
    stds, values, vectors = principal_axes(cov)
    return stds[:, None] * (vectors * np.sqrt(values)).dot(vectors.T)


def any_root(cov: Matrix) -> Matrix:
    """Cholesky's, which is the cheapest, or else `square_root`, since a singular `cov` has none."""
    root, singular = dpotrf(cov, lower=True)
    return square_root(cov) if singular else root


def principal_axes(cov: Matrix) -> tuple[Vector, Vector, Matrix]:
    """The standard deviations, and those eigenvalues and vectors of the correlations that are no rounding."""
    stds = np.sqrt(np.maximum(cov.diagonal(), 0.0))
    divisors = np.where(stds > 0, stds, 1.0)
    correlations = cov / divisors / divisors[:, None]
    if not np.isfinite(correlations).all():
        raise EvaluationError("the covariance is not finite")
    values, vectors = np.linalg.eigh(correlations)
    return stds, values[values > 1e-14], vectors[:, values > 1e-14]
