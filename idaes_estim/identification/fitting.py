"""From signals to a model: find the modes, then the parameters of each."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.errors import LogError
from idaes_estim.identification.auxiliary import AuxiliaryModel
from idaes_estim.identification.box_jenkins import fit_box_jenkins
from idaes_estim.identification.detection import RIDGE, Detection, Method, maximise, one_hot, regress
from idaes_estim.identification.excitation import check_signals, excitation_notes, unexcited_terms
from idaes_estim.identification.model import Scaling, SwitchedModel
from idaes_estim.identification.rows import Rows
from idaes_estim.identification.search import fewest_rows
from idaes_estim.identification.selection import Candidate, select
from idaes_estim.identification.structure import Structure
from idaes_estim.logs.codes import are_codes

# An output this many times the span of the central 98% beyond it is a code for a fault, not a reading.
_WILD = 20


@dataclass(frozen=True)
class Settings:
    methods: list[Method]
    counts: list[int]
    criterion: str
    starts: int
    innovations: int
    seed: int
    fit: str = "one-step"


@dataclass(frozen=True)
class Fit:
    """`probabilities` has a row for each sample, which is NaN where a lag is missing."""

    model: SwitchedModel
    probabilities: Matrix
    unexcited: Mask
    notes: list[str]
    chosen: Candidate | None
    tried: list[Candidate]


def fit_model(
    structure: Structure,
    signals: Matrix,
    settings: Settings,
    known_labels: Indices | None = None,
    progress: Callable[[], None] = lambda: None,
) -> Fit:
    """`signals` holds the output and then the inputs, evenly spaced. A known label of -1 is missing."""
    check_signals(structure, signals)
    signals, notes = _without_wild_values(structure, signals)
    scaling = Scaling.of(signals, structure.offset)
    scaled = scaling.apply(signals)
    y, u = scaled[:, 0], scaled[:, 1:]
    rows = Rows.of(structure, y, u)
    if settings.fit == "simulation":
        return _fit_free_run(structure, scaling, scaled, rows, settings, notes, progress)
    chosen: Candidate | None = None
    tried: list[Candidate] = []
    if known_labels is None:
        found, chosen, tried = select(
            rows,
            settings.methods,
            settings.counts,
            criterion=settings.criterion,
            starts=settings.starts,
            random=np.random.default_rng(settings.seed),
            progress=progress,
        )
    else:
        rows = rows.take(known_labels[rows.times] >= 0)
        found = _from_labels(settings.methods[0], rows, known_labels[rows.times], known_labels.max() + 1)

    labels = found.probabilities.argmax(axis=0)
    # Clustering, as published, hands on its labels. The other methods' weights are part of their fit.
    clustered = chosen is not None and chosen.method.name == "gmm"
    weights = one_hot(labels, found.n_modes) if clustered else found.probabilities
    coefficients, covariances, variances = _least_squares(rows, weights)
    arx = replace(structure, box_jenkins=False, nc=0, nd=0)
    model = SwitchedModel(arx, scaling, coefficients, covariances, variances, found.switching, rows.centre)
    if structure.box_jenkins:
        by_sample = np.full(len(y), -1)
        by_sample[rows.times] = labels
        record = AuxiliaryModel(structure, y, u, by_sample, rows.least_std / 2)
        model, remarks = fit_box_jenkins(record, model, settings.innovations, scaled)
        notes += remarks

    probabilities = np.full((len(y), found.n_modes), np.nan)
    probabilities[rows.times] = found.probabilities.T
    unexcited = unexcited_terms(structure, rows, labels, found.n_modes)
    notes += excitation_notes(structure, rows, labels, unexcited, u)
    return Fit(model, probabilities, unexcited, notes, chosen, tried)


def _fit_free_run(
    structure: Structure,
    scaling: Scaling,
    scaled: Matrix,
    rows: Rows,
    settings: Settings,
    notes: list[str],
    progress: Callable[[], None],
) -> Fit:
    from idaes_estim.identification.output_error import fit_output_error  # It needs numba.

    random = np.random.default_rng(settings.seed)
    model, weights, chosen, tried = fit_output_error(
        structure, scaling, scaled, rows, settings.counts, settings.starts, random, progress
    )
    # Every row bears on every mode, so the excitation is that of the whole log.
    unexcited = np.zeros((model.n_modes, structure.n_lagged), dtype=bool)
    notes = notes + excitation_notes(structure, rows, np.zeros(len(rows), int), unexcited[:1], scaled[:, 1:])
    return Fit(model, weights, unexcited, notes, chosen, tried)


def _without_wild_values(structure: Structure, signals: Matrix) -> tuple[Matrix, list[str]]:
    """An input may truly make a rare, large move, so of the inputs only error codes go."""
    coded = are_codes(signals)
    usual = np.where(coded & ~(coded | np.isnan(signals)).all(axis=0), np.nan, signals)
    low, high = np.nanquantile(usual, (0.01, 0.99), axis=0)
    low, high = low - _WILD * (high - low), high + _WILD * (high - low)
    wild = ((signals < low) | (signals > high)) & (high > low)
    wild[:, 1:] &= are_codes(signals, low, high)[:, 1:]
    if not wild.any():
        return signals, []
    notes = [
        f"{name!r} is far outside its range in {rows.sum()} rows (first {values[rows][0]:g}). "
        "They were left out."
        for name, values, rows in zip((structure.output, *structure.inputs), signals.T, wild.T, strict=True)
        if rows.any()
    ]
    signals = np.where(wild, np.nan, signals)
    check_signals(structure, signals)
    return signals, notes


def _from_labels(method: Method, rows: Rows, labels: Indices, modes: int) -> Detection:
    sizes = np.bincount(labels, minlength=modes)
    if sizes.min() < fewest_rows(rows):
        raise LogError(
            f"Mode {sizes.argmin()} has {sizes.min()} complete rows, and needs {fewest_rows(rows)}. "
            "Merge it with another, or lower the orders."
        )
    weights = one_hot(labels, modes)
    fit = maximise(method, rows, weights)
    for _ in range(30 if method.name == "regions" else 0):
        fit = maximise(method, rows, weights, fit)
    return fit


def _least_squares(rows: Rows, weights: Matrix) -> tuple[Matrix, Matrix, Vector]:
    X = rows.regressors
    coefficients, mean_squares = regress(rows, weights)
    totals = weights.sum(axis=1)
    variances = np.maximum(mean_squares * totals / np.maximum(totals - X.shape[1], 1), rows.least_std**2 / 4)
    squares = np.square(rows.y - coefficients @ X.T)
    covariances = []
    for w, square, variance in zip(weights, squares, variances, strict=True):
        # A row whose mode is in doubt tells less (Louis's identity). A coefficient that the rows leave
        # open keeps a spread of one, which is the size of any likely effect.
        prior = max(variance, RIDGE) * np.eye(X.shape[1])
        whitening = np.linalg.inv(np.linalg.cholesky((X.T * w) @ X + prior))
        lost, directions = np.linalg.eigh(
            whitening @ (X.T * (w * (1 - w) * square / variance)) @ X @ whitening.T
        )
        root = whitening.T @ directions / np.sqrt(np.maximum(1 - lost, 0.05))
        covariances.append(root @ root.T)
    return coefficients, np.array(covariances) * variances[:, None, None], variances
