"""Whether the data can tell the coefficients apart, said in the user's own names."""

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix
from idaes_estim.errors import LogError, listing
from idaes_estim.identification.rows import Rows, complete_rows
from idaes_estim.identification.structure import Structure

_DEPENDENT = 1e-7
# A term is unexcited in a mode if what is its own there is this small beside the whole log's.
_FAINT = 0.01
_FEWEST_MOVES = 5


def check_signals(structure: Structure, signals: Matrix) -> None:
    """Refuse a log from which not even one mode can be identified. The output is the first column."""
    names = [structure.output, *structure.inputs]
    for name, values in zip(names, signals.T, strict=True):
        if np.isnan(values).all():
            raise LogError(f"{name!r} has no values in the log. Check the column.")
    y, needed = signals[:, 0], 3 * structure.n_coefficients + 10
    regressors = structure.regressors(y, signals[:, 1:])
    times = complete_rows(regressors, y)
    if len(times) < needed:
        raise LogError(_too_few_rows(structure, signals, len(times), needed))
    used = np.column_stack([y[times], regressors[times, : structure.n_lagged]])
    for name, values in zip([structure.output, *structure.signals], used.T, strict=True):
        if np.ptp(values) <= 1e-12 * np.abs(values).max():
            advice = "Choose another output" if name == structure.output else "Leave it out of the inputs"
            raise LogError(f"{name!r} is constant at {values[0]:g}. {advice}, or give a log where it moves.")
    _check_independence(structure, used)


def _too_few_rows(structure: Structure, signals: Matrix, usable: int, needed: int) -> str:
    message = (
        f"{usable} rows have the output and all its lags, but {structure.n_coefficients} coefficients "
        f"need at least {needed}. "
    )
    missing = np.isnan(signals).mean(axis=0)
    if missing.max() < 0.2:
        return message + "Give a longer log, lower orders or fewer inputs."
    name = [structure.output, *structure.inputs][missing.argmax()]
    return message + (
        f"{name!r} is missing from {missing.max():.0%} of the samples. "
        "Keep only the rows that have it, or resample the log at its rate."
    )


def _check_independence(structure: Structure, used: Matrix) -> None:
    columns = used - used.mean(axis=0) * structure.offset
    columns /= np.linalg.norm(columns, axis=0)
    # Inputs first, so that a copied input is named as such, and the output itself last.
    order = np.r_[structure.na + 1 : used.shape[1], 1 : structure.na + 1, 0]
    terms = np.array([f"{structure.output}(t)", *structure.terms])[order]
    signals = np.array([structure.output, *structure.signals])[order]
    R = np.asarray(np.linalg.qr(columns[:, order], mode="r"))
    dependent = np.flatnonzero(np.abs(R.diagonal()) < _DEPENDENT)
    if not len(dependent):
        return
    i = dependent[0]
    partners = np.flatnonzero(np.abs(np.linalg.solve(R[:i, :i], R[:i, i])) > 1e-4)
    name, others = str(signals[i]), list(dict.fromkeys(map(str, signals[partners])))
    if i == len(terms) - 1 and (len(partners) > 1 or not terms[partners[0]].endswith("(t)")):
        return  # A log without noise.
    if others == [name]:
        advice = "Lower na" if name == structure.output else "Lower its nb, leave it out, or vary it more"
    elif name == structure.output and len(partners) > 1:
        advice = "Lower na or nb, or leave out an input that was worked out from the output"
    else:
        advice = f"Leave {others[0] if name == structure.output else name!r} out of the inputs"
    relation = "duplicates" if len(partners) == 1 else "is a fixed combination of"
    raise LogError(
        f"{terms[i]} {relation} {listing(terms[partners])}, so their effects cannot be told apart. {advice}."
    )


def unexcited_terms(structure: Structure, rows: Rows, labels: Indices, modes: int) -> Mask:
    """For each mode, the lagged terms that its rows do not move independently of the others."""
    lagged = structure.n_lagged
    overall = _own_std(rows.regressors)[:lagged]
    return np.array(
        [_own_std(rows.regressors[labels == k])[:lagged] < _FAINT * overall for k in range(modes)]
    )


def _own_std(regressors: Matrix) -> Matrix:
    """The root mean square of each column, less what the other columns explain."""
    _, sizes, directions = np.linalg.svd(regressors / np.sqrt(len(regressors)), full_matrices=False)
    return 1 / np.linalg.norm(directions / np.maximum(sizes, 1e-12)[:, None], axis=0)


def excitation_notes(
    structure: Structure, rows: Rows, labels: Indices, unexcited: Mask, u: Matrix
) -> list[str]:
    notes = []
    for mode, flags in enumerate(unexcited):
        if flags.any():
            terms = listing(np.array(structure.terms[: len(flags)])[flags])
            notes.append(
                f"Mode {mode} has too little excitation: {terms} hardly varies there apart from the other "
                "terms, so its effect in that mode is unknown."
            )
        times = rows.times[labels == mode]
        for j, name in enumerate(structure.inputs):
            felt = times[times > structure.delay[j]] - structure.delay[j]
            moves = np.count_nonzero(np.abs(u[felt, j] - u[felt - 1, j]) > 0)
            if moves < _FEWEST_MOVES and name not in np.array(structure.signals)[flags]:
                notes.append(
                    f"Mode {mode} has too little excitation: {name!r} moves in only {moves} of its rows. "
                    "Check the model on a log with more moves."
                )
    return notes
