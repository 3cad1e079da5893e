"""An identified model. It works on signals of unit variance, since plant data sit far from zero."""

from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.identification.structure import Structure
from idaes_estim.identification.switching import Switching, softmax


@dataclass(frozen=True)
class Scaling:
    """The centre and standard deviation of the output, and then of each input."""

    centre: Vector
    std: Vector

    @classmethod
    def of(cls, signals: Matrix, centred: bool) -> "Scaling":
        return cls(np.nanmean(signals, axis=0) * centred, np.nanstd(signals, axis=0))

    def apply(self, signals: Matrix) -> Matrix:
        return (signals - self.centre) / self.std

    def output(self, scaled: Matrix) -> Matrix:
        return self.centre[0] + self.std[0] * scaled


@dataclass(frozen=True)
class SwitchedModel:
    """Every array has an entry for each mode, except `typical`: the mean of each lagged term.

    The modes of a `blended` model are not alternatives. Their weighted sum is the output, and runs free.
    It has the `joint_covariance` of its modes and gates, which gave the fitted run the `usual_variance`.
    """

    structure: Structure
    scaling: Scaling
    coefficients: Matrix
    covariances: Matrix
    variances: Vector
    switching: Switching
    typical: Vector
    blended: bool = False
    joint_covariance: Matrix | None = None
    usual_variance: float = 0.0

    @property
    def n_modes(self) -> int:
        return len(self.variances)

    def gate_weights(self, lags: Vector, smoothing: float = 1.0) -> Vector:
        """The modes' probabilities from the lagged terms alone."""
        if self.switching.gate is None:
            return self.switching.shares
        return softmax(self.switching.gate.scores((lags - self.typical)[None])[:, 0] / smoothing)[0]

    def in_own_units(self) -> tuple[Matrix, Matrix]:
        """The coefficients and their standard errors, for the signals as they were logged."""
        structure, (centre, std) = self.structure, (self.scaling.centre, self.scaling.std)
        lagged, signal = (
            structure.n_lagged,
            np.append(np.zeros(structure.na, int), structure.input_terms[1] + 1),
        )
        change, shift = np.eye(structure.n_coefficients), np.zeros(structure.n_coefficients)
        change[:lagged, :lagged] = np.diag(std[0] / std[signal])
        if structure.offset:
            change[lagged, : lagged + 1] = std[0] * np.append(-centre[signal] / std[signal], 1)
            shift[lagged] = centre[0]
        variances = np.einsum("ij,kjl,il->ki", change, self.covariances, change)
        return self.coefficients @ change.T + shift, np.sqrt(np.maximum(variances, 0))
