"""How well a fit forecasts rows that it was not fitted to."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.identification import chain
from idaes_estim.identification.detection import Detection, along_chain
from idaes_estim.identification.rows import Rows
from idaes_estim.identification.switching import softmax

_EDGES = np.linspace(-10, 10, 1001)
_WIDTH = _EDGES[1] - _EDGES[0]
_TAIL_SHARE = 0.01
_BANDWIDTHS = (0.05, 0.1, 0.2, 0.4)


def forecast_losses(fit: Detection, training: Rows, rows: Rows) -> tuple[Vector, Vector]:
    """For each row, minus the log density of its output given the past, and the squared forecast error."""
    residuals, stds = fit.residuals(rows), np.sqrt(fit.variances)[:, None]
    densities = np.log(_noise_density(fit, training, residuals / stds) / stds)
    switching = fit.switching
    if switching.transition is not None:
        likelihood = along_chain(rows, densities)[0]
        prior = chain.predicted(switching.shares, switching.transition, likelihood)[:, rows.steps]
    elif switching.gate is not None:
        # No boundary is known so well that one row on its wrong side should decide the choice.
        prior = softmax(switching.gate.scores(rows.features))[0] + 1 / len(training)
        prior /= prior.sum(axis=0)
    else:
        prior = switching.shares[:, None]
    return -softmax(np.log(prior) + densities)[1], np.square((prior * residuals).sum(axis=0))


def _noise_density(fit: Detection, training: Rows, at: Matrix) -> Matrix:
    """A kernel estimate from the standardised training residuals, with Cauchy tails.

    Scored as Gaussian, noise of any other shape would be mistaken for more modes.
    """
    stds = np.sqrt(fit.variances)
    standard = fit.residuals(training) / stds[:, None]
    histogram = np.histogram(standard, _EDGES, weights=fit.probabilities)[0] / (len(training) * _WIDTH)
    centres = _EDGES[1:] - _WIDTH / 2

    def left_out_fit(bandwidth: float) -> float:
        own = 1 / (len(training) * bandwidth * np.sqrt(2 * np.pi))
        return float(histogram @ np.log(_with_tails(np.maximum(smoothed(bandwidth) - own, 0), centres)))

    def smoothed(bandwidth: float) -> Vector:
        return gaussian_filter1d(histogram, bandwidth / _WIDTH, mode="constant")

    least = fit.switching.shares @ (training.least_std / stds)
    bandwidth = max(np.maximum(_BANDWIDTHS, least), key=left_out_fit)
    return _with_tails(np.interp(at, centres, smoothed(bandwidth), left=0, right=0), at)


def _with_tails(body: Matrix, at: Matrix) -> Matrix:
    return (1 - _TAIL_SHARE) * body + _TAIL_SHARE / (np.pi * (1 + np.square(at)))
