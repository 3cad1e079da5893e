"""Expectation-maximisation of a regression for each mode, and of the rule that switches between them.

The four methods differ only in that rule. A Gaussian mixture over lags and output is written here as a
Gaussian over the lags times a regression on them, which is the same density.
"""

from dataclasses import dataclass, replace

import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.identification import chain
from idaes_estim.identification.rows import Rows
from idaes_estim.identification.switching import (
    Switching,
    gaussian_gate,
    improve_linear_gate,
    softmax,
    transition_from,
)

# From the simplest rule to the most elaborate, which is the order of preference in a tie.
METHODS = ("mixture", "markov", "regions", "gmm")
# Pulls what a mode's data leave open towards the single regression.
RIDGE = 1e-9
_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Method:
    """`hard` rounds the posteriors to 0 or 1 in every iteration, and `naive_bayes` relabels at the end."""

    name: str
    hard: bool = False
    naive_bayes: bool = False


@dataclass(frozen=True)
class Detection:
    """`probabilities` has a row for each mode. The likelihood of "gmm" covers the lags too."""

    coefficients: Matrix
    variances: Vector
    switching: Switching
    probabilities: Matrix
    log_likelihood: float = -np.inf
    counts: Matrix | None = None

    @property
    def n_modes(self) -> int:
        return len(self.variances)

    @property
    def sizes(self) -> Indices:
        return np.bincount(self.probabilities.argmax(axis=0), minlength=self.n_modes)

    def residuals(self, rows: Rows) -> Matrix:
        return rows.y - self.coefficients @ rows.regressors.T

    def log_densities(self, rows: Rows) -> Matrix:
        variances = self.variances[:, None]
        return np.square(self.residuals(rows)) * (-0.5 / variances) - 0.5 * np.log(2 * np.pi * variances)

    def in_order_of_appearance(self) -> "Detection":
        labels = np.append(self.probabilities.argmax(axis=0), np.arange(self.n_modes))
        order = np.argsort(np.unique(labels, return_index=True)[1])
        return Detection(
            self.coefficients[order],
            self.variances[order],
            self.switching.reordered(order),
            self.probabilities[order],
            self.log_likelihood,
        )


def one_hot(labels: Indices, modes: int) -> Matrix:
    return (labels == np.arange(modes)[:, None]).astype(float)


def regress(rows: Rows, weights: Matrix) -> tuple[Matrix, Vector]:
    """Weighted least squares for each mode, and the mean squared residuals."""
    X, left = rows.regressors, rows.y - rows.regressors @ rows.pooled
    normal = np.array([(X.T * w) @ X for w in weights]) + RIDGE * np.eye(X.shape[1])
    shifts = np.linalg.solve(normal, ((weights * left) @ X)[..., None])[..., 0]
    squares = np.einsum("kn,kn->k", weights, np.square(left - shifts @ X.T))
    return rows.pooled + shifts, squares / weights.sum(axis=1)


def maximise(method: Method, rows: Rows, weights: Matrix, last: Detection | None = None) -> Detection:
    """The parameters that suit the given probabilities."""
    padded = weights + 1e-10  # An emptied mode stays solvable, and is refused later for its size.
    coefficients, variances = regress(rows, padded)
    switching = Switching(padded.sum(axis=1) / padded.sum())
    if method.name == "markov":
        counts = None if last is None else last.counts
        if counts is None:
            counts = weights[:, :-1] @ weights[:, 1:].T
        switching = replace(switching, transition=transition_from(counts))
    elif method.name == "gmm":
        switching = replace(switching, gate=gaussian_gate(rows.features, padded))
    elif method.name == "regions":
        gate = None if last is None else last.switching.gate
        for _ in range(3 if gate is None else 1):
            gate = improve_linear_gate(gate, rows.features, weights)
        switching = replace(switching, gate=gate)
    return Detection(coefficients, np.maximum(variances, rows.least_std**2), switching, weights)


def expect(method: Method, rows: Rows, fit: Detection) -> Detection:
    """The probabilities and the likelihood under the given parameters."""
    densities, switching, counts = fit.log_densities(rows), fit.switching, None
    if switching.transition is not None:
        likelihood, scale = along_chain(rows, densities)
        probabilities, counts, total = chain.smooth(switching.shares, switching.transition, likelihood)
        probabilities, total = probabilities[:, rows.steps], total + scale.sum()
    else:
        prior = np.log(switching.shares)[:, None]
        if switching.gate is not None:
            prior = switching.gate.scores(rows.features)
            if method.name != "gmm":
                prior = prior - softmax(prior)[1]
        probabilities, by_row = softmax(prior + densities)
        total = by_row.sum()
    if method.hard:
        probabilities, counts = one_hot(probabilities.argmax(axis=0), fit.n_modes), None
    return replace(fit, probabilities=probabilities, log_likelihood=float(total), counts=counts)


def along_chain(rows: Rows, log_densities: Matrix) -> tuple[Matrix, Vector]:
    """Scaled densities at every step of the chain, flat where there is no row, and each row's log scale."""
    likelihood = np.ones((len(log_densities), rows.steps[-1] + 1))
    likelihood[:, rows.steps], scale = softmax(log_densities)
    return likelihood, scale


def iterate(method: Method, rows: Rows, fit: Detection, most: int) -> Detection:
    """Improve `fit`, which may come from other rows, until the likelihood settles."""
    fit = expect(method, rows, fit)
    for _ in range(most):
        before = fit.log_likelihood
        fit = expect(method, rows, maximise(method, rows, fit.probabilities, fit))
        if abs(fit.log_likelihood - before) < _TOLERANCE * len(rows):
            break
    return fit


def relabel_by_naive_bayes(method: Method, rows: Rows, fit: Detection) -> Detection:
    from sklearn.naive_bayes import GaussianNB

    classifier = GaussianNB().fit(rows.joint, fit.probabilities.argmax(axis=0))
    probabilities = np.zeros_like(fit.probabilities)
    probabilities[classifier.classes_] = classifier.predict_proba(rows.joint).T
    refitted = maximise(method, rows, one_hot(probabilities.argmax(axis=0), fit.n_modes))
    return replace(refitted, probabilities=probabilities, log_likelihood=fit.log_likelihood)


def count_parameters(method: Method, rows: Rows, modes: int) -> int:
    lags = rows.features.shape[1]
    rule = {
        "mixture": modes - 1,
        "markov": modes * (modes - 1),
        "regions": (modes - 1) * (lags + 1),
        "gmm": modes - 1 + modes * (lags + lags * (lags + 1) // 2),
    }
    return modes * (rows.regressors.shape[1] + 1) + rule[method.name]
