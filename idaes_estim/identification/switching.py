"""What makes a mode likely before its output is seen: chance, the mode before, or the lagged values."""

from dataclasses import dataclass, replace

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector

# Counted for every pair of modes, so that a switch not yet seen is unlikely and not impossible.
_PRIOR_COUNT = 0.1
# Keeps the boundary between regions that the data separate perfectly from becoming a step.
_GATE_RIDGE = 0.003
_COVARIANCE_RIDGE = 1e-6


@dataclass(frozen=True)
class Gate:
    """Scores `constant + linear z - |whitening z|² / 2` of the features z, whose softmax weighs the modes."""

    constant: Vector
    linear: Matrix
    whitening: Matrix | None = None

    def scores(self, features: Matrix) -> Matrix:
        scores = self.constant[:, None] + self.linear @ features.T
        if self.whitening is not None:
            scores -= 0.5 * np.square(self.whitening @ features.T).sum(axis=1)
        return scores


@dataclass(frozen=True)
class Switching:
    """With neither a transition matrix nor a gate, the mode is drawn afresh at each sample."""

    shares: Vector
    transition: Matrix | None = None
    gate: Gate | None = None

    def reordered(self, order: Indices) -> "Switching":
        transition = None if self.transition is None else self.transition[np.ix_(order, order)]
        gate = self.gate
        if gate is not None:
            whitening = None if gate.whitening is None else gate.whitening[order]
            gate = Gate(gate.constant[order], gate.linear[order], whitening)
        return replace(self, shares=self.shares[order], transition=transition, gate=gate)


def softmax(scores: Matrix) -> tuple[Matrix, Vector]:
    """Down the first axis. Also returns the logarithm of the sum."""
    top = scores.max(axis=0)
    weights = np.exp(np.maximum(scores - top, -200.0))
    total = weights.sum(axis=0)
    return weights / total, top + np.log(total)


def transition_from(counts: Matrix) -> Matrix:
    counts = counts + _PRIOR_COUNT
    return counts / counts.sum(axis=1, keepdims=True)


def gaussian_gate(features: Matrix, weights: Matrix) -> Gate:
    """Scores that are the log density of a Gaussian for each mode, times the mode's share."""
    totals, size = weights.sum(axis=1), features.shape[1]
    means = weights @ features / totals[:, None]
    covariances = np.array([(features.T * w) @ features for w in weights]) / totals[:, None, None]
    covariances += _COVARIANCE_RIDGE * np.eye(size) - means[:, :, None] * means[:, None]
    whitening = np.linalg.inv(np.linalg.cholesky(covariances))
    white_means = np.einsum("kij,kj->ki", whitening, means)
    constant = np.log(totals / totals.sum()) + np.log(whitening.diagonal(axis1=1, axis2=2)).sum(axis=1)
    constant -= 0.5 * (np.square(white_means).sum(axis=1) + size * np.log(2 * np.pi))
    return Gate(constant, np.einsum("kij,ki->kj", whitening, white_means), whitening)


def improve_linear_gate(gate: Gate | None, features: Matrix, weights: Matrix) -> Gate:
    """One damped Newton step of multinomial logistic regression of `weights` on the features."""
    terms = np.vstack([np.ones(len(features)), features.T])
    modes, size = len(weights), len(terms)
    coefficients = np.zeros((modes, size)) if gate is None else np.column_stack([gate.constant, gate.linear])
    moments = weights @ terms.T

    def evaluate(coefficients: Matrix) -> tuple[Matrix, float]:
        fitted, normaliser = softmax(coefficients @ terms)
        return fitted, normaliser.sum() + np.vdot(coefficients, 0.5 * _GATE_RIDGE * coefficients - moments)

    fitted, loss = evaluate(coefficients)
    unsure = fitted.max(axis=0) < 1 - 1e-6  # The other rows add nothing to the curvature.
    weighted = fitted[:, None, unsure] * terms[:, unsure]
    flat = weighted.reshape(modes * size, -1)
    hessian = _GATE_RIDGE * np.eye(modes * size) - flat @ flat.T
    for k, block in enumerate(weighted @ terms[:, unsure].T):
        hessian[k * size : (k + 1) * size, k * size : (k + 1) * size] += block
    gradient = fitted @ terms.T - moments + _GATE_RIDGE * coefficients
    step = np.linalg.solve(hessian, gradient.ravel()).reshape(modes, size)
    for length in 0.25 ** np.arange(6):
        if evaluate(coefficients - length * step)[1] <= loss:
            coefficients = coefficients - length * step
            break
    return Gate(coefficients[:, 0], coefficients[:, 1:])
