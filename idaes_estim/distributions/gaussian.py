"""The distributions in which users state priors and noise."""

import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.distributions.checks import (
    checked_covariance,
    checked_variances,
    checked_weights,
    correlation,
    finite_numbers,
    numbers,
)
from idaes_estim.distributions.fitting import fit_components
from idaes_estim.distributions.moments import overall_moments
from idaes_estim.distributions.roots import square_root
from idaes_estim.errors import DistributionError


class Distribution:
    """What `Gaussian` and `GaussianMixture` share: k Gaussian components in `dim` = d variables.

    `weights` (k,), `means` (k, d) and `covs` (k, d, d) are the components; `mean` (d,), `cov` (d, d) and
    `std` (d,) are the overall moments. All are read-only.
    """

    weights: Vector
    means: Matrix
    covs: Matrix
    mean: Vector
    cov: Matrix
    std: Vector

    def __init__(self, weights: Vector, means: Matrix, covs: Matrix) -> None:
        self.__setstate__((weights, means, covs))

    def __getstate__(self) -> tuple[Vector, Matrix, Matrix]:
        return self.weights, self.means, self.covs

    def __setstate__(self, components: tuple[Vector, Matrix, Matrix]) -> None:
        mean, cov = overall_moments(*components)
        arrays = (*components, mean, cov, np.sqrt(np.diag(cov)))
        for name, array in zip(("weights", "means", "covs", "mean", "cov", "std"), arrays, strict=True):
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"A {type(self).__name__} cannot be changed. Make a new one instead.")

    __delattr__ = __setattr__

    def __eq__(self, other: Any) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(map(np.array_equal, self.__getstate__(), other.__getstate__()))

    def __hash__(self) -> int:
        return hash(tuple(self.mean.tolist()))

    @property
    def dim(self) -> int:
        """The number of variables."""
        return len(self.mean)

    def sample(self, rng: np.random.Generator, n: int) -> Matrix:
        """Draw `n` samples, one a row."""
        draws = rng.standard_normal((n, self.dim))
        if len(self.weights) == 1:
            return self.mean + draws @ square_root(self.cov).T
        chosen = rng.choice(len(self.weights), size=n, p=self.weights)
        for index, (mean, cov) in enumerate(zip(self.means, self.covs, strict=True)):
            draws[chosen == index] = mean + draws[chosen == index] @ square_root(cov).T
        return draws

    def logpdf(self, x: ArrayLike) -> Any:
        """The log density: a float for one point, an array for several.

        The last axis of `x` runs over the variables; for a scalar distribution it may be left out.
        """
        points = numbers("x", x)
        if self.dim == 1 and (points.ndim < 2 or points.shape[-1] != 1):
            points = points[..., None]
        if points.shape[-1:] != (self.dim,):
            raise DistributionError(f"Each point in `x` needs {self.dim} values; got shape {points.shape}.")
        terms = [
            math.log(weight) + _gaussian_logpdf(points - mean, cov)
            for weight, mean, cov in zip(self.weights, self.means, self.covs, strict=True)
            if weight > 0
        ]
        with np.errstate(invalid="ignore"):  # A missing point gives NaN.
            return np.logaddexp.reduce(terms, axis=0)


class Gaussian(Distribution):
    """A normal distribution of one variable, or of several with a list of `std` or a matrix `cov`.

    A single `mean` or `std` applies to every variable. A `std` of 0 means exactly known.

    >>> Gaussian(mean=0.1, std=0.05)
    Gaussian(mean=0.1, std=0.05)
    """

    def __init__(
        self, mean: ArrayLike = 0.0, std: ArrayLike | None = None, *, cov: ArrayLike | None = None
    ) -> None:
        if (std is None) == (cov is None):
            raise DistributionError(
                "Give a Gaussian exactly one of `std` and `cov`, as in Gaussian(std=0.1)."
            )
        center = np.atleast_1d(finite_numbers("mean", mean))
        if std is not None:
            name, dispersion = "std", np.atleast_1d(checked_variances("std", std))
            dim = max(len(center), len(dispersion))
            fits = dispersion.shape in ((1,), (dim,))
        elif cov is not None:
            name, dispersion = "cov", np.atleast_2d(finite_numbers("cov", cov))
            dim = len(dispersion)
            fits = dispersion.shape == (dim, dim)
        if not fits or center.shape not in ((1,), (dim,)):
            raise DistributionError(
                f"`mean` of shape {center.shape} does not go with `{name}` of shape {dispersion.shape}. "
                "For d variables give d means, and d stds or a d by d covariance."
            )
        matrix = dispersion * np.eye(dim) if cov is None else checked_covariance("cov", dispersion)
        super().__init__(np.ones(1), np.full((1, dim), center), matrix[None])

    def __repr__(self) -> str:
        if self.dim == 1:
            return f"Gaussian(mean={_shown(self.mean[0])}, std={_shown(self.std[0])})"
        return f"Gaussian(mean={_shown(self.mean)}, cov={_shown(self.cov)})"


class GaussianMixture(Distribution):
    """A weighted sum of Gaussians, for noise that is skewed, biased or prone to outliers.

    `means` and `stds` have one entry for each component: a number, or for a joint distribution a list
    with a number for each variable. `covs` has one matrix for each component.

    >>> GaussianMixture(weights=[0.75, 0.25], means=[0, 4], stds=[1, 1]).std
    array([2.])
    """

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        stds: ArrayLike | None = None,
        *,
        covs: ArrayLike | None = None,
    ) -> None:
        if (stds is None) == (covs is None):
            raise DistributionError("Give a GaussianMixture exactly one of `stds` and `covs`.")
        shares = checked_weights(weights)
        count = len(shares)
        centers = np.atleast_1d(finite_numbers("means", means))
        if len(centers) != count or centers.ndim > 2:
            raise DistributionError(
                f"There are {count} weights, but `means` has shape {centers.shape}. "
                "Give one mean for each component."
            )
        centers = centers.reshape(count, -1)
        dim = centers.shape[1]
        if stds is not None:
            matrices = _shaped("stds", checked_variances("stds", stds), (count, dim))[:, None] * np.eye(dim)
        elif covs is not None:
            given = _shaped("covs", finite_numbers("covs", covs), (count, dim, dim))
            matrices = np.array([checked_covariance(f"covs[{i}]", cov) for i, cov in enumerate(given)])
        super().__init__(shares, centers, matrices)

    @classmethod
    def fit(cls, samples: ArrayLike, max_components: int = 5, seed: int | None = 0) -> "GaussianMixture":
        """Fit to `samples`, of shape (n,) or (n, d), with the number of components that has the best BIC.

        Rows with a NaN are ignored. The heaviest component comes first. The steps of a quantised sensor
        are not taken for modes, and no component is narrower than the error of rounding to one step.
        """
        weights, means, covs = fit_components(samples, max_components, seed)
        return cls(weights, means, covs=covs)

    def __repr__(self) -> str:
        if self.dim == 1:
            components = f"means={_shown(self.means[:, 0])}, stds={_shown(np.sqrt(self.covs[:, 0, 0]))}"
        else:
            components = f"means={_shown(self.means)}, covs={_shown(self.covs)}"
        return f"GaussianMixture(weights={_shown(self.weights)}, {components})"


def _shaped(name: str, array: Matrix, shape: tuple[int, ...]) -> Matrix:
    count, dim = shape[:2]
    if array.shape != shape and not (dim == 1 and np.atleast_1d(array).shape == (count,)):
        raise DistributionError(
            f"`{name}` has shape {array.shape}, but `means` describes {count} component(s) of {dim} "
            f"variable(s). Give it shape {(count,) if dim == 1 else shape}."
        )
    return array.reshape(shape)


def _shown(values: Any) -> str:
    return f"[{', '.join(map(_shown, values))}]" if np.ndim(values) else f"{values:.12g}"


def _gaussian_logpdf(offsets: Matrix, cov: Matrix) -> Vector:
    values, vectors = np.linalg.eigh(correlation(cov))
    if values[0] < 1e-14:
        raise DistributionError(
            "A distribution with a zero std or a singular covariance has no density. "
            "Give every variable some spread of its own."
        )
    std = np.sqrt(np.diag(cov))
    distance = ((offsets / std @ vectors) ** 2 / values).sum(axis=-1)
    return -(distance + np.log(2 * math.pi * values).sum()) / 2 - np.log(std).sum()
