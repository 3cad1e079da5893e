"""Running a model one sample at a time.

The lags of x, w and v are the state of a Kalman filter for each mode, and the modes' beliefs are merged
after every sample. So a missing output is replaced by its forecast, and the next interval is wider.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.identification.extrapolation import Extrapolation
from idaes_estim.identification.gels import Recursion
from idaes_estim.identification.model import SwitchedModel

OK, WARMING_UP, INPUT_MISSING, DIVERGED = "ok", "warming up", "input missing", "diverged"
# In standard deviations of the training output.
_FARTHEST = 1e6
# Only a sample whose mode is this sure changes that mode's coefficients.
_SURE = 0.9


class Outlook(NamedTuple):
    """The forecast of one sample: a Gaussian for each mode, in scaled units."""

    status: str
    weights: Vector
    means: Vector
    variances: Vector
    regressor: Vector


class Forecaster:
    """`outlook` takes no output, so a forecast cannot see the value that it predicts. `absorb` does."""

    def __init__(self, model: SwitchedModel, forgetting: float | None = None) -> None:
        """With `forgetting`, the coefficients adapt."""
        structure = self._structure = model.structure
        self._model, self._recursion = model, None
        self._coefficients, self._covariances, self._variances = (
            model.coefficients,
            model.covariances,
            model.variances.copy(),
        )
        if forgetting is not None:
            P = model.covariances / model.variances[:, None, None]
            self._recursion = Recursion(structure, model.coefficients, P, 1, forgetting)
            self._coefficients, self._covariances = self._recursion.coefficients, model.covariances.copy()
            self._noise_rate = max(1 - forgetting, 0.002)

        na, nc, nd = structure.na, structure.nc, structure.nd
        self._places = np.r_[:na, structure.n_plant : structure.n_coefficients]
        newest = [first for first, count in ((0, na), (na, nc), (na + nc, nd)) if count]
        self._shift = np.eye(na + nc + nd, k=-1)
        self._shift[newest] = 0
        self._noise_entry = np.zeros(na + nc + nd)
        self._noise_entry[newest] = 1
        self._noise_entry[:na] *= not structure.box_jenkins
        self._weights = model.switching.shares
        self._cold = self._measured = self._age = 0
        # Readings never correct the x of a blend, which runs free from its start as it did in the fit.
        self._uncertain_start = 0.0 if model.blended else 1.0
        self._restart()

    @property
    def model(self) -> SwitchedModel:
        """With the coefficients as they are now."""
        if self._recursion is None:
            return self._model
        return replace(
            self._model,
            coefficients=self._coefficients.copy(),
            covariances=self._covariances.copy(),
            variances=self._variances.copy(),
        )

    def outlook(self, inputs: Vector, mode: int = -1) -> Outlook:
        """The next sample's forecast from its input terms, in the given mode if that is known."""
        structure, model = self._structure, self._model
        regressor = np.ones(structure.n_coefficients)
        regressor[self._places], regressor[structure.na : structure.n_lagged] = self._state, inputs
        if mode >= 0:
            weights = np.eye(model.n_modes)[mode]
        elif model.switching.transition is not None:
            weights = self._weights.dot(model.switching.transition)
        elif model.blended:
            weights = model.gate_weights(regressor[: structure.n_lagged])
        else:
            weights = model.gate_weights(np.concatenate([self._outputs, inputs]))
        if model.blended:
            # Each mode stands for the blend, whose disturbance covers the usual errors of its coefficients.
            self._coefficients = np.tile(weights.dot(model.coefficients), (model.n_modes, 1))
            variances = self._variances.copy()
            if self._extrapolation is not None:
                variances += self._extrapolation.variance(regressor, weights)
        else:
            variances = self._variances + np.abs(self._covariances.dot(regressor).dot(regressor))
        means = self._coefficients.dot(regressor)
        if self._cov is not None:
            H = self._coefficients[:, self._places]
            variances += np.maximum((H.dot(self._cov) * H).sum(axis=1), 0)
        status = WARMING_UP if self._cold else OK
        if not abs(means.dot(weights)) < _FARTHEST:
            lacking = WARMING_UP if self._age < structure.memory else INPUT_MISSING
            status = lacking if np.isnan(inputs).any() else DIVERGED
        return Outlook(status, weights, means, variances, regressor)

    def absorb(self, outlook: Outlook, y: float) -> Vector:
        """Move on by one sample, whose output may be NaN. Returns the modes' probabilities at that sample."""
        seen, weights, usable = not math.isnan(y), outlook.weights, outlook.status == OK
        if outlook.status == DIVERGED:
            self._restart()
        self._age += 1
        self._cold = max(self._cold - 1, 0)
        if usable and seen:
            scores = -0.5 * (np.square(y - outlook.means) / outlook.variances + np.log(outlook.variances))
            scores += np.log(weights + 1e-300)
            weights = np.exp(scores - scores.max())
            weights /= weights.sum()
        if usable or (not seen and outlook.status == WARMING_UP and not math.isnan(outlook.means[0])):
            self._advance(outlook, weights, y)
            if seen and self._recursion is not None:
                self._adapt(self._recursion, outlook, weights, y)
        else:
            self._advance_blind(y)
        if self._model.switching.transition is not None:
            self._weights = weights
        self._measured = self._measured + 1 if seen else 0
        return weights

    def sweep(self, scaled: Matrix, known: Indices, free: bool = False) -> tuple[np.ndarray, Matrix]:
        """Each sample's status, and its weights, means, variances and posterior weights.

        `scaled` holds the output and the inputs. A `free` run takes outputs only where it has no forecast.
        """
        structure = self._structure
        terms = structure.regressors(scaled[:, 0], scaled[:, 1:])[:, structure.na : structure.n_lagged]
        statuses = np.full(len(scaled), DIVERGED, dtype=object)
        kept = np.full((len(scaled), 4, self._model.n_modes), np.nan)
        for t, (y, mode) in enumerate(zip(scaled[:, 0].tolist(), known.tolist(), strict=True)):
            outlook = self.outlook(terms[t], mode)
            if free and outlook.status == DIVERGED:
                break
            statuses[t], usable = outlook.status, outlook.status == OK
            current = self.absorb(outlook, np.nan if free and usable else y)
            if usable:
                kept[t] = outlook.weights, outlook.means, outlook.variances, current
        return statuses, kept.transpose(1, 0, 2)

    def _restart(self) -> None:
        na = self._structure.na
        self._outputs = self._model.typical[:na].copy()
        self._state = np.append(self._outputs, np.zeros(len(self._places) - na))
        self._cov: Matrix | None = np.diag(
            np.where(np.arange(len(self._places)) < na, self._uncertain_start, 0.0)
        )
        self._cold, self._measured, self._age = na, 0, 0
        self._extrapolation = Extrapolation.at_start(self._model)

    def _remember(self, y: float) -> None:
        self._outputs[1:] = self._outputs[:-1]
        self._outputs[:1] = y

    def _advance_blind(self, y: float) -> None:
        """Without a forecast, the state is rebuilt from measured outputs."""
        structure, shift = self._structure, self._shift
        self._extrapolation = Extrapolation.at_start(self._model)
        cov = np.zeros_like(shift) if self._cov is None else shift @ self._cov @ shift.T
        noise = self._variances.mean()
        fresh = noise * (~shift.any(axis=1) & structure.box_jenkins)
        if structure.na and math.isnan(y):
            y, fresh[0], self._cold = self._outputs[0], 1.0, structure.na
        self._remember(y)
        fresh[: structure.na] *= self._uncertain_start
        self._state, self._cov = shift @ self._state, cov + np.diag(fresh)
        self._state[: min(structure.na, 1)] = y

    def _advance(self, outlook: Outlook, weights: Vector, y: float) -> None:
        structure, seen = self._structure, not math.isnan(y)
        na, plant = structure.na, structure.n_plant
        self._remember(y if seen else weights.dot(outlook.means))
        if self._extrapolation is not None:
            self._extrapolation = self._extrapolation.advanced(outlook.regressor, outlook.weights, seen)
        if not structure.box_jenkins and seen and self._measured >= na - 1:
            self._state, self._cov = self._outputs.copy(), None
            return
        H, entry = self._coefficients[:, self._places], self._noise_entry
        F = np.repeat(self._shift[None], len(weights), axis=0)
        if na:
            F[:, 0, :na] = H[:, :na]
        if structure.nc:
            F[:, na, na:] = H[:, na:]
        states = F @ self._state
        if na:
            states[:, 0] += self._coefficients[:, na:plant] @ outlook.regressor[na:plant]
        P = np.zeros_like(self._shift) if self._cov is None else self._cov
        FP, noise = F @ P, self._variances[:, None] * entry
        covs = FP @ F.transpose(0, 2, 1) + noise[:, :, None] * entry
        if seen:
            cross = (FP @ H[:, :, None])[:, :, 0] + noise
            gains = cross / (self._variances + np.maximum((H @ P * H).sum(axis=1), 0))[:, None]
            states += gains * (y - outlook.means)[:, None]
            covs -= gains[:, :, None] * cross[:, None]
        self._state = weights @ states
        apart = states - self._state
        cov = (covs.T @ weights) + (apart.T * weights) @ apart
        # A gate can keep the mean bounded while an unstable mode makes the spread overflow.
        self._cov = (cov + cov.T) / (2 * max(1.0, cov.trace() / _FARTHEST**2))

    def _adapt(self, recursion: Recursion, outlook: Outlook, weights: Vector, y: float) -> None:
        mode = int(weights.argmax())
        if weights[mode] < _SURE or self._measured < self._structure.na:
            return
        recursion.update(mode, outlook.regressor, y)
        surprise = (y - outlook.means[mode]) ** 2 / outlook.variances[mode]
        self._variances[mode] *= 1 + self._noise_rate * (min(surprise, 25) - 1)
        self._covariances[mode] = self._variances[mode] * recursion.P[mode]


def summarise(weights: Matrix, means: Matrix, variances: Matrix, level: float) -> Matrix:
    """The mean, standard deviation and central interval of the Gaussian mixture in each row."""
    mean, stds = (weights * means).sum(axis=1), np.sqrt(variances)
    std = np.sqrt((weights * (variances + np.square(means - mean[:, None]))).sum(axis=1))
    tails = np.array([(1 - level) / 2, (1 + level) / 2])[:, None]
    # The mixture's quantile lies between those of its components.
    each = means + stds * ndtri(tails)[:, :, None]
    low, high = each.min(axis=2), each.max(axis=2)
    for _ in range(30 if means.shape[1] > 1 else 0):
        middle = (low + high) / 2
        below = (weights * ndtr((middle[:, :, None] - means) / stds)).sum(axis=2) < tails
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return np.vstack([mean, std, (low + high) / 2])
