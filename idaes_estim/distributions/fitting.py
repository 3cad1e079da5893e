"""Fit the components of a Gaussian mixture to samples."""

import warnings
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.distributions.checks import numbers
from idaes_estim.errors import DistributionError

# Gaussian dither of this many steps smooths a lattice to a ripple of 0.2%.
_DITHER = 0.6
# Keeps a component that holds a single outlier from collapsing; relative to the bulk's variance.
_LEAST_VARIANCE = 1e-6
_SAMPLES_PER_PARAMETER = 5


def fit_components(
    samples: ArrayLike, max_components: int, seed: int | None
) -> tuple[Vector, Matrix, Matrix]:
    """Weights, means and covariances of the mixture with the best BIC, heaviest component first."""
    if not isinstance(max_components, Integral) or max_components < 1:
        raise DistributionError(
            f"`max_components` must be a whole number, 1 or more; got {max_components!r}."
        )
    data = _complete_rows(samples)
    center = np.median(data, axis=0)
    scale = np.array([_robust_std(column) for column in (data - center).T])
    data = (data - center) / np.where(scale > 0, scale, 1.0)
    steps = np.array([_quantisation_step(column) for column in data.T])

    # Undithered, EM would put a spike on each level of a quantised sensor.
    # The stream is spawned because simulated samples may come from the very same seed.
    rng = np.random.default_rng(seed).spawn(1)[0]
    memberships = _memberships(data + _DITHER * steps * rng.standard_normal(data.shape), max_components, rng)

    # The last M step uses the true samples, so that the dither does not widen the result.
    totals = memberships.sum(axis=1)
    means = memberships @ data / totals[:, None]
    covs = np.array([np.atleast_2d(np.cov(data.T, aweights=shares, ddof=0)) for shares in memberships])
    for cov in covs:
        np.fill_diagonal(cov, np.maximum(np.diag(cov), steps**2 / 12) + _LEAST_VARIANCE)
    order = np.argsort(-totals)
    return totals[order] / totals.sum(), center + scale * means[order], np.outer(scale, scale) * covs[order]


def _complete_rows(samples: ArrayLike) -> Matrix:
    data = numbers("samples", samples)
    if data.ndim == 1:
        data = data[:, None]
    if data.ndim != 2 or data.shape[1] == 0:
        raise DistributionError(f"`samples` must have shape (n,) or (n, variables), not {data.shape}.")
    data = data[~np.isnan(data).any(axis=1)]
    if np.isinf(data).any():
        raise DistributionError("`samples` holds infinite values. Remove them, or replace them by NaN.")
    if len(data) <= data.shape[1]:
        raise DistributionError(
            f"Fitting {data.shape[1]} variable(s) needs at least {data.shape[1] + 1} samples without NaN, "
            f"one a row; got {len(data)}."
        )
    return data


def _robust_std(offsets: Vector) -> float:
    """A scale that outliers do not inflate; zero only for a constant."""
    return float(np.quantile(np.abs(offsets), 0.68) or np.abs(offsets).mean())


def _quantisation_step(column: Vector) -> float:
    """The spacing of the levels on which most samples lie, or zero if they do not."""
    # Differences of quantised readings repeat only up to rounding.
    levels, counts = np.unique(column.round(7), return_counts=True)
    if len(levels) < 2 or counts[counts > 1].sum() < len(column) / 2:
        return 0.0
    # The gaps beside well-filled levels count most: those between outliers span many steps.
    return float(np.median(np.repeat(np.diff(levels), np.minimum(counts[1:], counts[:-1]))))


def _memberships(data: Matrix, max_components: int, rng: np.random.Generator) -> Matrix:
    """The share of each sample (columns) in each component (rows)."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    count, dim = data.shape
    parameters = (dim + 1) * (dim + 2) // 2
    most = min(max_components, count // (_SAMPLES_PER_PARAMETER * parameters), len(np.unique(data, axis=0)))
    if most < 2:
        return np.ones((1, count))
    seed = int(rng.integers(2**32))
    with warnings.catch_warnings():
        # EM creeps when it has components to spare; such a fit is valid and loses on BIC.
        warnings.simplefilter("ignore", ConvergenceWarning)
        fits = [
            GaussianMixture(
                size, tol=1e-4, max_iter=300, n_init=2, reg_covar=_LEAST_VARIANCE, random_state=seed
            ).fit(data)
            for size in range(1, most + 1)
        ]
    memberships = min(fits, key=lambda fit: fit.bic(data)).predict_proba(data).T
    return memberships[memberships.sum(axis=1) > 0]
