"""What an estimator is told, in terms of the compiled model. It pickles, like the model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.distributions import Distribution, Gaussian
from idaes_estim.model.blockwise import MOST_DENSE
from idaes_estim.model.readout import Readout


@dataclass(frozen=True)
class JointDistribution:
    """Independent distributions, each on some of `size` quantities."""

    size: int
    groups: list[tuple[Indices, Distribution]]

    @classmethod
    def independent(cls, means: Iterable[float], stds: Iterable[float]) -> "JointDistribution":
        """A Gaussian on each quantity."""
        groups = [(np.array([i]), Gaussian(*pair)) for i, pair in enumerate(zip(means, stds, strict=True))]
        return cls(len(groups), [*groups])

    @property
    def mean(self) -> Vector:
        mean = np.zeros(self.size)
        for places, distribution in self.groups:
            mean[places] = distribution.mean
        return mean

    @property
    def cov(self) -> Matrix:
        cov = np.zeros((self.size, self.size))
        for places, distribution in self.groups:
            cov[np.ix_(places, places)] = distribution.cov
        return cov

    @cached_property
    def std(self) -> Vector:
        std = np.zeros(self.size)
        for places, distribution in self.groups:
            std[places] = distribution.std
        std.flags.writeable = False
        return std

    @property
    def root(self) -> sparse.csr_array:
        """R with R Rᵀ = `cov`."""
        root = sparse.diags_array(self.std).tolil()
        for places, distribution in self.groups:
            if len(places) > 1:
                values, vectors = np.linalg.eigh(distribution.cov)
                root[np.ix_(places, places)] = vectors * np.sqrt(np.maximum(values, 0.0))
        return root.tocsr()

    def sample(self, random: np.random.Generator, count: int) -> Matrix:
        """One row for each draw."""
        if self.size > MOST_DENSE and all(part.means.size == 1 for _, part in self.groups):
            return self.mean + self.std * random.standard_normal((count, self.size))
        draws = np.zeros((count, self.size))
        for places, distribution in self.groups:
            draws[:, places] = distribution.sample(random, count)
        return draws

    def __add__(self, other: "JointDistribution") -> "JointDistribution":
        shifted = [(places + self.size, distribution) for places, distribution in other.groups]
        return JointDistribution(self.size + other.size, self.groups + shifted)


@dataclass(frozen=True)
class Uncertain:
    """A distribution of named quantities of the model."""

    quantities: Readout
    distribution: JointDistribution


@dataclass(frozen=True)
class Limits:
    """Bounds on named quantities of the model."""

    quantities: Readout
    lower: Vector
    upper: Vector


@dataclass(frozen=True)
class Setting:
    """`process_noise` is per sample time, and None asks for the default. `limits` are the user's alone."""

    prior: Uncertain
    process_noise: Uncertain | None
    sensor_noise: JointDistribution
    limits: Limits
