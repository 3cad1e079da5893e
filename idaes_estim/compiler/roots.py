"""Finding a point that satisfies a system's equations."""

from collections.abc import Mapping

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.compiler.scaling import REMNANT, natural_scale, row_weights
from idaes_estim.compiler.structure import triangular_blocks
from idaes_estim.compiler.system import System
from idaes_estim.model.chart import reachable
from idaes_estim.model.kernel import pick
from idaes_estim.model.linear import Solve

SOLVED = 1e-9
_ROUNDING = 1e-15

QUIET_IPOPT = {
    "print_time": False,
    "show_eval_warnings": False,
    "error_on_fail": False,
    "calc_lam_p": False,
    "ipopt.print_level": 0,
    "ipopt.sb": "yes",
    "ipopt.honor_original_bounds": "yes",
}
_NEAR_GUESS = {"ipopt.max_iter": 300, "ipopt.bound_push": 1e-6, "ipopt.bound_relax_factor": 0.0}
_PATIENT = {"ipopt.max_iter": 1000, "ipopt.bound_relax_factor": 0.0}


def damped_inverse(matrix: sparse.sparray, damping: float) -> Solve:
    """Solves with [[d I, M], [M', -d I]], which is regular whatever the rank of M."""
    rows, columns = (damping * sparse.eye_array(size) for size in matrix.shape)
    return splu(sparse.block_array([[rows, matrix], [matrix.T, -columns]], format="csc")).solve


def misfit(system: System, values: Vector) -> Vector:
    """Each equation's residual, as a share of its largest term."""
    residual, jacobian = system.linearize(values)
    jacobian.data[~np.isfinite(jacobian.data)] = 0
    shares = np.abs(residual) * row_weights(
        jacobian @ sparse.diags_array(np.fmax(system.scale, np.abs(values)))
    )
    return np.nan_to_num(shares, nan=np.inf)


@np.errstate(over="ignore")  # A wild trial overflows, and is refused.
def project(system: System, values: Vector, mobility: Vector, rows: Indices | None = None) -> Vector | None:
    """The nearest solution by Gauss-Newton steps, each variable moving in proportion to its mobility."""
    rows = np.arange(len(system.equations)) if rows is None else rows
    absent = values == 0
    for _ in range(60):
        residual, jacobian = system.linearize(values)
        if not (np.isfinite(residual[rows]).all() and np.isfinite(jacobian[rows].data).all()):
            return None
        reach = np.fmax(system.scale, np.abs(values))
        jacobian = jacobian[rows] @ sparse.diags_array(reach)
        weights = row_weights(jacobian)
        error = np.abs(weights * residual[rows]).max(initial=0.0)
        if error < 1e-14:
            break
        solve = damped_inverse(sparse.diags_array(weights) @ jacobian @ sparse.diags_array(mobility), 1e-11)

        def correction(residual: Vector, solve: Solve = solve, weights: Vector = weights) -> Matrix:
            return solve(np.concatenate([weights * residual[rows], np.zeros(len(absent))]))[len(rows) :]

        step = correction(residual)
        for damping in 0.5 ** np.arange(14):
            trial = _kept_inside(system, values, values - damping * reach * mobility * step)
            if np.linalg.norm(correction(system.linearize(trial)[0])) < (1 - damping / 4) * np.linalg.norm(
                step
            ):
                values = trial
                break
        else:
            # Those that a bound stops must stay where they are, and leave the move to the others.
            whole = values - reach * mobility * step
            stopped = (mobility > 0) & (_kept_inside(system, values, whole) != whole)
            if not stopped.any():
                break
            mobility = np.where(stopped, 0.0, mobility)
    # Rounding left in an absent species would pass for its size.
    values = np.where(absent & (np.abs(values) < _ROUNDING * system.scale), 0.0, values)
    return values if misfit(system, values)[rows].max(initial=0.0) < SOLVED else None


def _kept_inside(system: System, values: Vector, trial: Vector) -> Vector:
    """Stop a little short of a bound, where logarithms and divisions tend to fail."""
    lower, upper = np.fmin(system.lower, values), np.fmax(system.upper, values)
    return np.clip(
        trial, lower + 1e-3 * np.fmin(values - lower, 1e30), upper - 1e-3 * np.fmin(upper - values, 1e30)
    )


def solve_square(system: System, rows: Indices, free: Indices) -> Vector:
    """Solve `rows` for `free` within the bounds, from the system's values. Returns the best point found."""
    best = system.values
    if misfit(system, best)[rows].max(initial=0.0) < 1e-7:
        solved = _newton(system, best, rows, free)
        if solved is not None:
            return solved
    for method in (_ipopt, _block_by_block):
        best = method(system, system.values, rows, free)
        for guess in (best, system.values) if method is _ipopt else (best,):
            solved = _newton(system, guess, rows, free)
            if solved is not None:
                return solved
    return best


def solve_patiently(system: System, rows: Indices, free: Indices, best: Vector, unvalued: Mask) -> Vector:
    """After `solve_square` has got only to `best`: Ipopt with its own defaults, and from other guesses."""
    guesses = [system.values]
    if unvalued[free].any():
        guesses.append(system.values.copy())
        guesses[1][free] *= ~unvalued[free]
    # A guess of zero, or of equal pressures, can be a point where the Jacobian is singular.
    for size in (0.1, -0.1):
        moved = system.values.copy()
        moved[free] += (
            size * np.fmax(np.abs(moved[free]), 1) * np.random.default_rng(0).uniform(0.1, 1, len(free))
        )
        guesses.append(np.clip(moved, system.lower, system.upper))
    for guess in guesses:
        found = _ipopt(system, guess, rows, free, _PATIENT)
        if (solved := _newton(system, found, rows, free)) is not None:
            return solved
    return best


def solve_open(system: System, rows: Indices, passive: Indices) -> Vector | None:
    """A solution near the system's values, of `rows` that may leave some variables open.

    A `passive` variable that is in one equation alone is solved for last. Its guess, often far off, would
    otherwise drag the others along.
    """
    pattern, free = system.pattern[rows], np.arange(len(system.names))
    last = passive[pattern[:, passive].sum(axis=0) == 1]
    later = pattern[:, last].sum(axis=1) > 0
    first_rows, first_free, guess = rows[~later], np.setdiff1d(free, last), system.values

    def collapsed(values: Vector | None) -> float:
        """The nearest solution may have no flow. Ipopt's keeps away from bounds where it can."""
        return (
            np.inf if values is None else int((values - system.lower < 1e-4 * (guess - system.lower)).sum())
        )

    solved = _newton(system, guess, first_rows, first_free) if len(first_rows) else guess
    if collapsed(solved):
        inner = _newton(system, _ipopt(system, guess, first_rows, first_free), first_rows, first_free)
        solved = min(solved, inner, key=collapsed)
    return _newton(system, solved, rows[later], last) if solved is not None and len(last) else solved


def _newton(system: System, values: Vector, rows: Indices, free: Indices) -> Vector | None:
    mobility = np.zeros(len(values))
    mobility[free] = 1.0
    solved = project(system.rescaled(natural_scale(system, values)), values, mobility, rows)
    return None if solved is None else _with_exact_zeros(system, solved, rows, free)


def _with_exact_zeros(system: System, values: Vector, rows: Indices, free: Indices) -> Vector:
    """An absent species only approaches its bound of zero, and what is left of it would pass for its size."""

    def errors(point: Vector) -> Vector:
        return misfit(system.rescaled(natural_scale(system, point)), point)[rows]

    tiny = free[(values[free] != 0) & (np.abs(values[free]) < REMNANT)]
    if not len(tiny):
        return values
    before, pattern = errors(values), system.pattern[rows][:, tiny]
    zeroed = values.copy()
    zeroed[tiny[reachable(pattern.T @ pattern, pattern.T @ (before > SOLVED) > 0)]] = 0.0
    return zeroed if errors(zeroed).max() < before.max() else values


def _ipopt(
    system: System, values: Vector, rows: Indices, free: Indices, options: Mapping[str, float] = _NEAR_GUESS
) -> Vector:
    v, held = ca.SX.sym("v", len(free)), ca.SX(values)
    held[free.tolist()] = v
    problem = {"x": v, "f": 0, "g": pick(system.residual(held), rows)}
    solver = ca.nlpsol("start", "ipopt", problem, QUIET_IPOPT | dict(options))
    found = values.copy()
    found[free] = solver(x0=values[free], lbx=system.lower[free], ubx=system.upper[free], lbg=0, ubg=0)[
        "x"
    ].full()[:, 0]
    return found


def _block_by_block(system: System, values: Vector, rows: Indices, free: Indices) -> Vector:
    """Solve in order of precedence, as IDAES's initialisers do. It stops at the first block that fails."""
    pattern = system.pattern[rows][:, free]
    depth_of = np.zeros(len(free), dtype=int)
    levels: dict[int, list[tuple[Indices, Indices]]] = {}
    for block_rows, block_columns in triangular_blocks(pattern):
        depth_of[block_columns] = depth = depth_of[pattern[block_rows].indices].max() + 1
        levels.setdefault(depth, []).append((rows[block_rows], free[block_columns]))
    for depth in sorted(levels):
        these_rows, these_free = (np.concatenate(part) for part in zip(*levels[depth], strict=True))
        solved = _newton(system, values, these_rows, these_free)
        if solved is None:
            values = _ipopt(system, values, these_rows, these_free)
            if misfit(system, values)[these_rows].max() > 1e-4:
                break
        else:
            values = solved
    return values
