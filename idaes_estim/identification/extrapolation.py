"""The error that a blend's uncertain parameters add to its forecast, where it runs beyond its data.

The forecast's sensitivity to the parameters is carried along the run. A reading passes that of the free run x
on to the disturbance w with the other sign, so it counts only while the model runs without readings.
"""

from dataclasses import dataclass, replace

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.identification.model import SwitchedModel

# The variance of the scaled output. Past it, a linear estimate of the error means nothing.
_MOST_VARIANCE = 1.0


@dataclass(frozen=True)
class Extrapolation:
    """`lags` has the sensitivities of the past x, and then those of the past w."""

    model: SwitchedModel
    covariance: Matrix
    lags: Matrix

    @classmethod
    def at_start(cls, model: SwitchedModel) -> "Extrapolation | None":
        if model.joint_covariance is None:
            return None
        return cls(
            model,
            model.joint_covariance,
            np.zeros((model.structure.na + model.structure.nc, len(model.joint_covariance))),
        )

    def variance(self, regressor: Vector, weights: Vector) -> float:
        """Beyond what is usual within the data, which the disturbance covers."""
        total = np.add(*self._next(regressor, weights))
        excess = total.dot(self.covariance).dot(total) - self.model.usual_variance
        return max(excess, 0.0) if excess < _MOST_VARIANCE else _MOST_VARIANCE

    def advanced(self, regressor: Vector, weights: Vector, seen: bool) -> "Extrapolation":
        (x, w), na = self._next(regressor, weights), self.model.structure.na
        lags = np.roll(self.lags, 1, axis=0)
        lags[na : na + 1], lags[: min(na, 1)] = -x if seen else w, x
        return replace(self, lags=lags.clip(-1e100, 1e100))

    def _next(self, regressor: Vector, weights: Vector) -> tuple[Vector, Vector]:
        """In the order of `FreeRun`'s parameters."""
        model, structure, gate = self.model, self.model.structure, self.model.switching.gate
        na, terms, plant = (
            structure.na,
            regressor[: structure.n_plant],
            model.coefficients[:, : structure.n_plant],
        )
        outputs = plant.dot(terms)
        by_score = weights * (outputs - weights.dot(outputs))
        gating = np.append(terms[: structure.n_lagged] - model.typical, 1.0)
        direct = np.hstack([np.outer(weights, terms), np.outer(by_score, gating)]).ravel()
        by_lag = weights.dot(plant[:, :na]) + (0.0 if gate is None else by_score.dot(gate.linear[:, :na]))
        return direct + by_lag.dot(self.lags[:na]), model.coefficients[0, structure.n_plant :].dot(
            self.lags[na:]
        )
