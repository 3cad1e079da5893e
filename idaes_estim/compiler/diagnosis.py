"""Why a square system was not solved: a poor guess, a bound, or the equations themselves."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from idaes_estim.arrays import Indices, Vector
from idaes_estim.compiler.reduction import left_null_space
from idaes_estim.compiler.roots import SOLVED, misfit
from idaes_estim.compiler.scaling import equilibrate, natural_scale
from idaes_estim.compiler.system import System
from idaes_estim.errors import listing

# A variable that ends this many times its guess has run away.
_RUNAWAY = 1e6


def why_unsolved(
    system: System, reached: Vector, rows: Indices, free: Indices, unvalued: Sequence[str] = ()
) -> str:
    """The system's values were the guesses, and the solver stopped at `reached`."""
    errors = misfit(system.rescaled(natural_scale(system, reached)), reached)[rows]
    worst = [system.equations[rows[i]] for i in np.argsort(-errors)[:3] if errors[i] > 100 * SOLVED]
    unset = f" These have no value to start from: {listing(unvalued, 4)}." if unvalued else ""
    if not np.isfinite(system.linearize(reached)[0][rows]).all():
        return (
            f"{listing(dict.fromkeys(worst))} cannot be evaluated at the stored values, as with the "
            "logarithm of zero. This is a poor guess or a wrong fixed value, and no fault of structure: "
            f"check the values in it.{unset}"
        )
    if dependent := _dependent_equations(system, rows, free):
        return (
            f"{listing(dependent, 4)} repeat or contradict each other at any values. This is a fault of "
            "structure, which no guess will cure: deactivate one of them, or unfix a variable in them."
        )
    pressed = [
        f"{system.names[i]} ({bound:g})"
        for i in free
        for bound in (system.lower[i], system.upper[i])
        # Absent species rest on a bound at zero in any case.
        if 1e-6 < abs(bound) < np.inf and abs(reached[i] - bound) < 1e-5 * abs(bound)
    ]
    growth = np.abs(reached) / np.fmax(np.abs(system.values), 1)
    away = [f"{system.names[i]} ({reached[i]:.3g})" for i in np.argsort(-growth) if growth[i] > _RUNAWAY]
    return (
        (f"stopped by the bound on {listing(pressed, 3)}; " if pressed else "")
        + (f"{listing(away, 3)} ran away; " if away else "")
        + f"furthest off: {listing(dict.fromkeys(worst))}. No fault of structure was found, so either the "
        "guesses are poor, or the fixed values allow no solution within the bounds. Initialise the "
        f"flowsheet, or check the initial conditions and fixed values.{unset}"
    )


def _dependent_equations(system: System, rows: Indices, free: Indices) -> list[str]:
    """Those that depend on each other at each of a few points around the guesses."""
    random, shared = np.random.default_rng(0), np.zeros(0, dtype=bool)
    for _ in range(3):
        values = system.values.copy()
        values[free] += 0.1 * np.where(values[free], values[free], 1) * random.uniform(0.1, 1, len(free))
        jacobian = sparse.csr_array(system.linearize(values)[1])[rows][:, free]
        if not np.isfinite(jacobian.data).all():
            return []
        jacobian = jacobian @ sparse.diags_array(np.abs(values[free]))
        by_row, by_column = map(sparse.diags_array, equilibrate(jacobian))
        balanced = by_row @ jacobian @ by_column
        null = left_null_space(balanced)
        # Poor guesses can make a system ill-conditioned, but not singular to the last digit.
        exact = null[:, np.linalg.norm(balanced.T @ null, axis=0) < 1e-13]
        involved = np.linalg.norm(exact, axis=1) > 1e-3
        shared = shared & involved if len(shared) else involved
    return list(dict.fromkeys(system.equations[i] for i in rows[shared]))
