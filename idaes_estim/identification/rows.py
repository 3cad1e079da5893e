"""The regression problem that mode detection works on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.identification.structure import Structure

# A mode chain is run through at most this many missing samples, so that long gaps cost nothing.
_LONGEST_GAP = 25


@dataclass(frozen=True)
class Rows:
    """The samples with every lag known, in time order.

    `features` are the lagged terms less `centre`. No mode's noise is taken to be below `least_std`.
    """

    regressors: Matrix
    features: Matrix
    y: Vector
    times: Indices
    centre: Vector
    pooled: Vector
    least_std: float

    @classmethod
    def of(cls, structure: Structure, y: Vector, u: Matrix) -> "Rows":
        """From signals of about unit variance."""
        regressors = structure.regressors(y, u)
        times = complete_rows(regressors, y)
        regressors, y = regressors[times], y[times]
        lags = regressors[:, : structure.n_lagged]
        pooled = np.linalg.lstsq(regressors, y)[0].astype(float)
        least_std = max(0.003 * float(np.std(y - regressors @ pooled)), 0.5 * _resolution(y), 1e-7)
        return cls(regressors, lags - lags.mean(axis=0), y, times, lags.mean(axis=0), pooled, least_std)

    def __len__(self) -> int:
        return len(self.y)

    def take(self, keep: Mask) -> "Rows":
        parts = {name: getattr(self, name)[keep] for name in ("regressors", "features", "y", "times")}
        return replace(self, **parts)

    @cached_property
    def steps(self) -> Indices:
        """Each row's place in the mode chain."""
        return np.append(0, np.cumsum(np.minimum(np.diff(self.times), _LONGEST_GAP)))

    @cached_property
    def joint(self) -> Matrix:
        """The standardised lags and output, which clustering works on."""
        both = np.column_stack([self.features, self.y])
        return (both - both.mean(axis=0)) / np.maximum(both.std(axis=0), 1e-12)


def complete_rows(regressors: Matrix, y: Vector) -> Indices:
    return np.flatnonzero(np.isfinite(regressors).all(axis=1) & np.isfinite(y))


def _resolution(y: Vector) -> float:
    """The step of a quantised sensor, whose repeated readings would otherwise pass for a noiseless mode."""
    levels, counts = np.unique(y, return_counts=True)
    common = levels[counts >= max(2, np.median(np.repeat(counts, counts)) / 4)]
    return float(np.median(np.diff(common))) if len(levels) < len(y) / 2 and len(common) > 1 else 0.0
