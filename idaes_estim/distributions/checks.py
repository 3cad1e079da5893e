"""Turn the numbers a user gives for a distribution into checked arrays."""

import reprlib

import numpy as np
from numpy.typing import ArrayLike

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import DistributionError

# In units of correlation. It admits a singular matrix that was computed or printed with rounding.
_ROUNDING = 1e-8
_WEIGHT_ROUNDING = 1e-6


def numbers(name: str, values: ArrayLike) -> Vector:
    """A copy of `values` as floats."""
    try:
        return np.array(values, dtype=float)
    except (TypeError, ValueError):
        raise DistributionError(
            f"`{name}` must hold plain numbers, in rows of equal length; got {reprlib.repr(values)}."
        ) from None


def finite_numbers(name: str, values: ArrayLike) -> Vector:
    """A copy of `values` as floats, of which there is at least one and none is NaN or infinite."""
    array = numbers(name, values)
    if array.size == 0 or not np.isfinite(array).all():
        raise DistributionError(f"`{name}` must hold finite numbers; got {reprlib.repr(values)}.")
    return array


def checked_weights(values: ArrayLike) -> Vector:
    """Weights that sum to one, with rounding removed."""
    weights = np.atleast_1d(finite_numbers("weights", values))
    if weights.ndim != 1 or (weights < 0).any():
        raise DistributionError(
            f"`weights` must list one number of zero or more for each component; got {reprlib.repr(values)}."
        )
    if abs(weights.sum() - 1) > _WEIGHT_ROUNDING:
        raise DistributionError(
            f"`weights` must sum to 1, not {weights.sum():.8g}. Divide them by their sum."
        )
    return weights / weights.sum()


def checked_variances(name: str, values: ArrayLike) -> Vector:
    """The squares of standard deviations."""
    stds = finite_numbers(name, values)
    if (stds < 0).any() or (stds > 1e150).any():
        raise DistributionError(
            f"`{name}` must be between 0 (exactly known) and 1e150; got {reprlib.repr(values)}."
        )
    return stds**2


def checked_covariance(name: str, cov: Matrix) -> Matrix:
    """`cov` made exactly symmetric. It is judged by its correlations, so that units do not matter."""
    variances = np.diag(cov)
    if (variances < 0).any():
        raise DistributionError(
            f"`{name}` is not positive semi-definite: it has the variance {variances.min():g} on its "
            "diagonal. Give variances of zero or more."
        )
    scale = np.outer(np.sqrt(variances), np.sqrt(variances))
    if (np.abs(cov - cov.T) > _ROUNDING * scale).any():
        raise DistributionError(f"`{name}` is not symmetric. Make each entry [i][j] equal to [j][i].")
    cov = (cov + cov.T) / 2
    if (np.abs(cov) > (1 + _ROUNDING) * scale).any() or np.linalg.eigvalsh(correlation(cov))[0] < -_ROUNDING:
        raise DistributionError(
            f"`{name}` is not positive semi-definite: no variables can have these correlations. "
            "Reduce the entries off the diagonal, and check that the diagonal holds variances."
        )
    return cov


def correlation(cov: Matrix) -> Matrix:
    """The correlation matrix, with a row of zeros for a variable that is exactly known."""
    std = np.sqrt(np.diag(cov))
    std[std == 0] = 1.0
    return cov / std / std[:, None]
