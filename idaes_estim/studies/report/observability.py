"""What exact sensors could determine, from the rank of their sensitivity to the start along a trial run.

A change of the start that no sensor feels is hidden. A quantity that no hidden change moves is determined.
Otherwise either the plant washes the change out, or the quantity stays unknown for good.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.eigenvalues import eigenvalues, rate_jacobian
from idaes_estim.model.readout import Readout
from idaes_estim.studies.report.trial_run import Visit, probe

# Singular values of the balanced sensitivities below this are errors of integration.
_RANK_TOLERANCE = 1e-7
# Balancing raises no column by more than this, since it may hold nothing but rounding.
_MOST_BALANCING = 1e4
# The share of a quantity's spread that may stay hidden, and the share left when it counts as forgotten.
_HIDDEN_SHARE, _FORGOTTEN_SHARE = 1e-3, 0.05
_SPANS, _LONGEST_RUN, _MOST_RADIANS, _LONGEST_MEMORY = 80, 1e5, 100.0, 1e8


@dataclass(frozen=True)
class Observability:
    """For each quantity watched. Times are in samples."""

    determined: Mask
    memory: Vector  # How long the hidden part takes to fade; infinite if it never does.
    hidden: Matrix  # How each hidden change moves it at the start, as a share of its spread.
    rank: int


def observe(model: CompiledModel, watched: Readout, loading: Matrix, ranges: Matrix) -> Observability:
    """The sensors come first in `watched`. `loading` has a column for each usual change of the start."""
    spans, changes, responses = _spans(model), loading, []
    for visit in probe(model, watched, spans, ranges, hold=4, tolerance=1e-9):
        changes = visit.transition @ changes
        responses.append(visit.jacobian @ changes)
        if np.abs(changes).max() > 1e3 * np.abs(loading).max() and len(responses) > _SPANS // 2:
            break  # A growing mode would soon drown the others.
    response = np.array(responses) * model.responds(watched)[0][:, None]
    hidden = _hidden_changes(response[:, : len(model.tags.measured)])
    std = np.maximum(np.linalg.norm(response, axis=2).max(axis=0), 1e-300)
    shares = np.linalg.norm(response @ hidden, axis=2) / std
    determined = shares.max(axis=0) < _HIDDEN_SHARE
    times = np.append(0.0, np.cumsum(spans))[: len(shares)]
    if not determined.all():
        later, moves = _afterwards(visit, changes @ hidden, max(times[-1], 1.0))
        times, shares = np.append(times, times[-1] + later), np.vstack([shares, moves / std])
    memory = np.array([_memory(times, share) for share in shares.T])
    rank = loading.shape[1] - hidden.shape[1]
    return Observability(
        determined, np.where(determined, 0.0, memory), response[0] @ hidden / std[:, None], rank
    )


def _spans(model: CompiledModel) -> Vector:
    """Steps that grow from the fastest mode's time to the slowest one's."""
    modes = eigenvalues(model.start, model.n_states)
    moving = modes[modes != 0]
    first = min([1.0, *(0.2 / np.abs(moving))])
    last = min(max([100.0, *(8 / np.abs(moving))]), _LONGEST_RUN)
    ringing = moving[np.abs(moving.imag) > 10 * np.abs(moving.real)]
    last = min([last, *(_MOST_RADIANS / np.abs(ringing))])
    return np.diff(np.geomspace(max(first, 1e-6 * last), last, _SPANS), prepend=0.0)


def _hidden_changes(response: Matrix) -> Matrix:
    """An orthonormal basis of the changes that no sensor feels. `response` is by time, sensor and change."""
    size = response.shape[2]
    strongest = np.linalg.norm(response, axis=2).max(axis=0, initial=0.0)
    rows = (response[:, strongest > 0] / strongest[strongest > 0, None]).reshape(-1, size)
    if not len(rows):
        return np.eye(size)
    norms = np.linalg.norm(rows, axis=0)
    norms = np.maximum(norms, norms.max() / _MOST_BALANCING)
    _, strengths, directions = np.linalg.svd(np.linalg.qr(rows / norms, mode="r"))
    rank = int((strengths > _RANK_TOLERANCE).sum())
    return np.linalg.qr((directions[rank:] / norms).T)[0]


def _afterwards(last: Visit, hidden: Matrix, span: float) -> tuple[Vector, Matrix]:
    """Times after the run, and the size of the hidden part then, by the last linearisation."""
    times, sizes = [], []
    with np.errstate(all="ignore"):
        try:
            rates = rate_jacobian(last.point)
            transition = expm(rates * span)
            # A stable plant can magnify a change for a while, as from a main species to a trace.
            grows = not np.isfinite(rates).all() or eigenvalues(last.point, len(rates)).real.max() > 0
        except EvaluationError:
            span = np.inf
        while span < _LONGEST_MEMORY:
            times.append(span)
            sizes.append(np.linalg.norm(last.jacobian @ (transition @ hidden), axis=1))
            # Past this, rounding in a growing mode would leak into quantities that it does not move.
            if not np.abs(transition).max() < (1e4 if grows else np.inf):
                break
            span, transition = 2 * span, transition @ transition
    return np.array(times), np.reshape(sizes, (len(times), len(last.jacobian)))


def _memory(times: Vector, shares: Vector) -> float:
    level = _FORGOTTEN_SHARE * np.nanmax(shares)
    if not shares[-4:].max() < max(0.2 * level, 1e-3 * _HIDDEN_SHARE):
        return np.inf
    k = np.flatnonzero(shares >= level)[-1]
    if k + 1 == len(times) or not level:
        return float(times[k])
    before, after = np.log(shares[k]), np.log(max(shares[k + 1], 1e-300))
    return float(times[k] + (times[k + 1] - times[k]) * (before - np.log(level)) / (before - after))
