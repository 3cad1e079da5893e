"""The free run of softly gated modes, and its Jacobian in their parameters.

The output is x(t) = Σ w_k θ_k·φ(t), with w = softmax(g_k·[φ(t) - typical, 1]), where φ holds the model's own
past outputs. A row of the parameters holds θ_k and then g_k.
"""

import math
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.identification.structure import Structure
from idaes_estim.model.machine.loops import entry_point
from idaes_estim.model.machine.memory import Input, InputRows, Output, OutputMask, OutputRows

# In standard deviations of the output. A run that gets this far has diverged.
_FARTHEST = 1e3


@dataclass(frozen=True)
class FreeRun:
    """Rows that are not `simulated` take the measured output: at the start, and after a missing input."""

    structure: Structure
    regressors: Matrix
    y: Vector
    simulated: Mask
    typical: Vector

    @classmethod
    def of(cls, structure: Structure, signals: Matrix, typical: Vector) -> "FreeRun":
        y = np.ascontiguousarray(signals[:, 0])
        regressors = np.ascontiguousarray(structure.regressors(y, signals[:, 1:]))
        simulated, known = np.asarray(np.isfinite(regressors[:, structure.na :]).all(axis=1)), 0
        for t, is_measured in enumerate(np.isfinite(y).tolist()):
            simulated[t] &= known >= structure.na
            known = known + 1 if simulated[t] or is_measured else 0
        return cls(structure, regressors, y, simulated, typical)

    @property
    def scored(self) -> Mask:
        return self.simulated & np.isfinite(self.y)

    def __call__(self, parameters: Matrix, with_jacobian: bool = False) -> tuple[Vector, Matrix, Matrix]:
        """The output, which is infinite if it diverges, the modes' weights, and the output's Jacobian."""
        x, weights = self.y.copy(), np.full((len(self.y), len(parameters)), np.nan)
        jacobian = np.zeros((len(x), parameters.size * with_jacobian))
        terms, own = np.empty(self.structure.n_plant), np.empty(len(parameters))
        given = self.structure.na, self.regressors, self.simulated, self.typical, parameters
        if not _run(*given, x, weights, jacobian, terms, own):
            x[:] = np.inf
        return x, weights, jacobian


@entry_point
def _run(
    na: int,
    regressors: InputRows,
    simulated: OutputMask,
    typical: Input,
    parameters: InputRows,
    x: Output,
    weights: OutputRows,
    jacobian: OutputRows,
    terms: Output,
    own: Output,
) -> bool:
    """False if it diverges. `terms` and `own` are room for one regressor, and for each mode's output."""
    n_plant, n_lagged, (modes, width) = len(terms), len(typical), parameters.shape
    for t in range(len(x)):
        if not simulated[t]:
            continue
        for i in range(n_plant):
            terms[i] = x[t - 1 - i] if i < na else regressors[t, i]
        top = -math.inf
        for k in range(modes):
            own[k], weights[t, k] = 0.0, parameters[k, width - 1]
            for i in range(n_plant):
                own[k] += parameters[k, i] * terms[i]
            for i in range(n_lagged):
                weights[t, k] += parameters[k, n_plant + i] * (terms[i] - typical[i])
            top = max(top, weights[t, k])
        total = x[t] = 0.0
        for k in range(modes):
            weights[t, k] = math.exp(weights[t, k] - top)
            total += weights[t, k]
        for k in range(modes):
            weights[t, k] /= total
            x[t] += weights[t, k] * own[k]
        if not abs(x[t]) < _FARTHEST:
            return False
        if not jacobian.shape[1]:
            continue
        for k in range(modes):
            by_score = weights[t, k] * (own[k] - x[t])
            for i in range(n_plant):
                jacobian[t, k * width + i] = weights[t, k] * terms[i]
            for i in range(n_lagged):
                jacobian[t, k * width + n_plant + i] = by_score * (terms[i] - typical[i])
            jacobian[t, (k + 1) * width - 1] = by_score
        for i in range(na):
            by_lag = 0.0
            for k in range(modes):
                by_lag += weights[t, k] * (parameters[k, i] + (own[k] - x[t]) * parameters[k, n_plant + i])
            for j in range(modes * width):
                jacobian[t, j] += by_lag * jacobian[t - 1 - i, j]
    return True
