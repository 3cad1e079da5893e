"""The bounds that a plan passes: which of them matter, and how a move's status names them."""

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.formulation import Formulation
from idaes_estim.control.request import Request, Solution
from idaes_estim.errors import listing

# A violation within the estimate's error bar does not matter, up to this share of the quantity's scale.
_MOST_OVERLOOKED = 0.01


def violations_that_matter(
    parts: Formulation, request: Request, solution: Solution, cov: Matrix | None
) -> dict[int, float]:
    """By column, how far the plan passes each soft bound, in the user's units, where that matters."""
    soft = parts.soft
    excess = solution.excess - request.margins / soft.scale
    if not len(columns := (excess > soft.tolerance).nonzero()[0]):
        return {}
    if cov is not None:
        readouts = parts.goals.quantities, parts.limits.quantities
        H = np.vstack([readout.linearize(request.start)[2] for readout in readouts])[soft.sources[columns]]
        std = np.sqrt(np.abs((H @ cov * H).sum(axis=1)))
        columns = columns[excess[columns] > np.minimum(std / soft.scale[columns], _MOST_OVERLOOKED)]
    return {i: float(excess[i] * soft.scale[i]) for i in columns.tolist()}


def bound_notes(
    parts: Formulation, request: Request, violations: dict[int, float], applied: Vector
) -> list[str]:
    """For a move's status."""
    soft, goals, notes = parts.soft, parts.goals, []
    worst = sorted(violations, key=lambda i: -violations[i] / soft.scale[i])
    for i in worst[:3]:
        what = (
            "the terminal bound on {} cannot be reached"
            if soft.terminal[i]
            else "the bound on {} cannot be kept"
        )
        notes.append(f"{what.format(soft.names[i])}, by {violations[i]:.3g}")
    if len(worst) > 3:
        notes.append(f"nor can those on {listing(soft.names[i] for i in worst[3:])}")
    if request.rate_limits is not request.aims.rate_limits:
        moved = applied[goals.manipulated]
        away = np.abs(moved.clip(*request.aims.input_bounds[:, 0]) - moved) * request.aims.free
        names = [goals.inputs[j] for j in goals.manipulated]
        notes += [
            f"{names[j]} is {away[j]:.3g} past its bound, and returns at its rate limit"
            for j in np.flatnonzero(away > 1e-9 * np.abs(moved))
        ]
    return notes
