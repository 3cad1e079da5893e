"""The first step of training: the linear filter, and the map from its state back to the plant's.

A filter's state equals T(x) only after a transient, by which time an unforced plant has left the region of
interest. So T is first fitted to the KKL equation itself, and each run's filter starts from T(x).
"""

from dataclasses import dataclass
from math import comb

import numpy as np
from scipy import linalg

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.lox import maps
from idaes_estim.lox.maps import Weights
from idaes_estim.lox.records import Records

MOST_TERMS = 250
_MOST_ROWS = 8000
_MOST_COORDINATES = 60
_MOST_MOVE = 0.3
# A closer fit, one step at a time, tends to be unstable in the rollout.
_RIDGE = 0.1


@dataclass(frozen=True)
class Design:
    """`rates` are minus the filter's eigenvalues, per sample; each sensor drives one state for each.

    `slack` sets the scaling. It is the share of the inputs' effect on z that the input term is expected to
    miss, and directions in which z varies less than that are neither magnified nor relied on.
    """

    rates: tuple[float, ...]
    slack: float
    degree: int


def regress(features: Matrix, targets: Matrix, ridge: float = 1e-9) -> Matrix:
    """Least squares, with a ridge relative to each feature's size."""
    gram = features.T @ features
    size = np.sqrt(gram.diagonal()) + 1e-30
    gram = gram / size / size[:, None] + ridge * np.eye(len(gram))
    return np.linalg.solve(gram, features.T @ targets / size[:, None]) / size[:, None]


def highest_degree(size: int, terms: float, most: int) -> int:
    return max([1] + [degree for degree in range(2, most + 1) if comb(size + degree, degree) <= terms])


def polynomial(values: Matrix, degree: int) -> Matrix:
    linear = maps.with_one(np, values)
    factors = maps.monomial_factors(values.shape[1], degree)
    curved = linear @ factors[0]
    for factor in factors[1:]:
        curved *= linear @ factor
    return np.hstack([linear, curved])


def some(rows: Indices, most: int = _MOST_ROWS) -> Indices:
    return rows[np.unique(np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int))]


def held(records: Records) -> Matrix:
    """The sensors, with a straight line drawn through each gap."""
    rows = np.arange(len(records))
    return np.array([np.interp(rows, rows[~np.isnan(y)], y[~np.isnan(y)]) for y in records.y.T]).T


class Immersion:
    """Polynomial solutions of T(x') = decay * T(x) + (1 - decay) * y' at the nominal input.

    Where the runs are not unforced, a term in v is fitted alongside, and takes up what the inputs do.
    """

    def __init__(self, runs: Records, forced: Records) -> None:
        _, sizes, directions = np.linalg.svd(forced.x[some(np.arange(len(forced)))], full_matrices=False)
        sizes = sizes / np.sqrt(min(len(forced), _MOST_ROWS))
        count = min(int((sizes > 1e-3 * sizes[0]).sum()), _MOST_COORDINATES)
        self.dimension, self._axes = count, directions[:count].T / sizes[:count]
        self._terms = min(MOST_TERMS / 2, len(runs) / 30)
        self._degree = highest_degree(count, self._terms, 5)
        rows = some(np.flatnonzero(runs.age > 0))
        after, before = self.features(runs.x[rows]), self.features(runs.x[rows - 1])
        self._is_forced = bool(runs.u[rows].any())
        both, y = np.hstack([after, before]), held(runs)[rows]
        if self._is_forced:
            driven = self._driven(runs, rows)
            self._explained = regress(driven, np.hstack([both, y]), 1e-7)
            both, y = np.hsplit(np.hstack([both, y]) - driven @ self._explained, [both.shape[1]])
        self._gram, self._moment = both.T @ both / len(rows), both.T @ y / len(rows)
        at_forced = self.features(forced.x[some(np.arange(len(forced)))])
        self._size = at_forced.T @ at_forced / len(at_forced) + 1e-6 * np.eye(after.shape[1])

    def features(self, x: Matrix) -> Matrix:
        return polynomial(x @ self._axes, self._degree)

    def _driven(self, runs: Records, rows: Indices) -> Matrix:
        v, x = runs.u[rows], runs.x[rows - 1] @ self._axes
        degree = highest_degree(x.shape[1] + v.shape[1], 2 * self._terms / v.shape[1], 4)
        return maps.outer(v, polynomial(np.hstack([x, v]), degree))

    def solve(self, decays: Vector) -> Matrix:
        """The coefficients of T. Its entries are ordered by decay, and then by sensor."""
        one, columns = np.eye(len(self._size)), []
        for decay in decays:
            combine = np.vstack([one, -decay * one])
            # Where the plant has a mode at this rate, the equation leaves T open. The ridge keeps it small.
            gram = combine.T @ self._gram @ combine + 1e-5 * (1 - decay) ** 2 * self._size
            columns.append(np.linalg.solve(gram, (1 - decay) * combine.T @ self._moment))
        return np.hstack(columns)

    def input_effects(self, runs: Records, coefficients: Matrix, decay: Vector, gain: Matrix) -> Matrix:
        """What the inputs add to z at each row, as far as the fit tells."""
        if not self._is_forced:
            return np.zeros((len(runs), len(decay)))
        weights = self._explained @ np.vstack([coefficients, -decay * coefficients, -gain])
        parts = np.array_split(np.arange(len(runs)), len(runs) // _MOST_ROWS + 1)
        return np.vstack([self._driven(runs, rows) @ weights for rows in parts])


def filtered(decay: Vector, drive: Matrix, first: Matrix, age: Indices) -> Matrix:
    """z' = decay * z + drive', started from `first` at each row whose age is zero."""
    z, order = np.empty_like(drive), np.argsort(age, kind="stable")
    starts, *later = np.split(order, np.cumsum(np.bincount(age))[:-1])
    z[starts] = first
    for rows in later:
        z[rows] = decay * z[rows - 1] + drive[rows]
    return z


class Filtering:
    """One linear filter, with pairs (z, x) from the unforced runs for training and for validation."""

    def __init__(
        self,
        rates: tuple[float, ...],
        immersion: Immersion,
        runs: tuple[Records, Records],
        forced: Records,
        span: int,
    ) -> None:
        sensors, decays = forced.y.shape[1], np.exp(-np.array(rates))
        self.decay = np.repeat(decays, sensors)
        self.gain = np.tile(np.eye(sensors), len(rates)) * (1 - self.decay)
        coefficients = immersion.solve(decays)
        self.pairs = []
        for part in runs:
            age = part.age % span
            drive = held(part) @ self.gain + immersion.input_effects(
                part, coefficients, self.decay, self.gain
            )
            z = filtered(self.decay, drive, immersion.features(part.x[age == 0]) @ coefficients, age)
            rows = some(np.flatnonzero(age > 0), _MOST_ROWS // 2)
            self.pairs.append((z[rows], part.x[rows]))
        # Along the forced runs, the input term that would keep z on T(x).
        rows = some(np.flatnonzero(forced.age > 0))
        self.before, after = (immersion.features(forced.x[at]) @ coefficients for at in (rows - 1, rows))
        self.v, self.y = forced.u[rows], held(forced)[rows]
        self.term = after - self.decay * self.before - self.y @ self.gain
        self.start = regress(maps.with_one(np, self.y), after)

    def scatter(self, noise: Matrix, slack: float) -> Matrix:
        """A square root of the covariance of z about T(x), from the sensors' noise and the slack."""
        lasting = self.term / (1 - self.decay)
        cov = self.gain.T @ noise @ self.gain / (1 - np.outer(self.decay, self.decay))
        return root(cov + slack**2 * (lasting.T @ lasting / len(lasting)))

    def fit(
        self, noise: Matrix, slack: float, degree: int, random: np.random.Generator
    ) -> tuple[Weights, list[tuple[Matrix, Matrix]], Vector]:
        """Weights with no input term yet, the noisy pairs, and each tag's mean square error on validation."""
        scatter, size = self.scatter(noise, slack), len(self.decay)
        pairs = [(z + random.standard_normal(z.shape) @ scatter, x) for z, x in self.pairs]
        (z, x), (z_check, x_check) = pairs
        seen = np.vstack([z, self.before + random.standard_normal(self.before.shape) @ scatter])
        centre, whitening = seen.mean(axis=0), np.linalg.inv(root(np.atleast_2d(np.cov(seen.T))))
        box = np.quantile((seen - centre) @ whitening, [0.0005, 0.9995], axis=0)
        none = np.zeros((0, 0))
        weights = Weights(
            self.decay, self.gain, self.start, centre, whitening, 1.1 * box,
            maps.monomial_factors(size, degree), *[none] * 9,
        )  # fmt: skip

        def features(z: Matrix) -> Matrix:
            return maps.inverse_features(np, weights, *maps.whiten(np, weights, z))

        weights = weights._replace(inverse=regress(features(z), x, 1e-6))
        return weights, pairs, np.mean((features(z_check) @ weights.inverse - x_check) ** 2, axis=0)

    def with_input_term(
        self, weights: Weights, scatter: Matrix, width: int, random: np.random.Generator
    ) -> Weights:
        """A residual network with random hidden layers, and heads fitted one step at a time."""
        size = len(self.decay) + 1 + self.v.shape[1]
        weights = weights._replace(**dict(zip(("first", "block"), layers(size, width, random), strict=True)))
        z = self.before + random.standard_normal(self.before.shape) @ scatter
        features = maps.step_features(np, weights, maps.whiten(np, weights, z)[1], self.v)
        # A step of descent moves w in proportion to what the inputs do, but within limits: too little leaves
        # a direction unused, and too much makes the rollout chaotic.
        unwhitening, term = np.linalg.inv(weights.whitening), self.term @ weights.whitening
        leak = unwhitening * (1 - self.decay) @ weights.whitening
        sizes, axes = linalg.eigh(term.T @ term / len(z) + 0.1 * leak.T @ leak)
        scale = (axes * np.sqrt(np.clip(sizes, 1e-6, _MOST_MOVE**2))).T @ unwhitening
        return weights._replace(
            input_term=regress(maps.outer(self.v, features), self.term @ np.linalg.inv(scale), _RIDGE),
            input_scale=scale,
            forecast=regress(features, self.y, 1e-5),
        )


def layers(size: int, width: int, random: np.random.Generator) -> tuple[Matrix, Matrix]:
    first = random.normal(0, 0.5 / size**0.5, (size, width))
    return first, random.normal(0, 0.7 / width**0.5, (width, width))


def root(cov: Matrix) -> Matrix:
    """R with R' R = cov, whose rows lie along the principal axes. It can always be inverted."""
    variances, axes = linalg.eigh(cov)
    return (axes * np.sqrt(np.maximum(variances, 1e-9 * variances[-1] + 1e-14))).T
