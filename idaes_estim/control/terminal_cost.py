"""Making an economic controller settle at the best steady state.

Left alone it would sell the plant's contents at the end of its horizon, and cycle wherever cycling pays.
The steady problem's multipliers price what is left at the end, after Zanon and Faulwasser's gradient
correction. A pull towards the steady input, just strong enough that no cycle pays, does the rest. Both
leave the best steady state as it is.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.control.problem import TERMINAL_RANK
from idaes_estim.horizon.problem import Problem
from idaes_estim.solvers.nlp import Iterate

# The least curvature to be left at any frequency, as a share of the greatest.
_MARGIN = 0.02


@dataclass(frozen=True)
class Convexity:
    pull: float
    curvature: Matrix


def closing_rows(steady: Problem) -> Indices:
    """The rows that make the steady problem's interval end where it began."""
    return np.flatnonzero([row.parent_component() is steady.model.begin for row in steady.program.rows])


def convexity(steady: Problem, solution: Iterate, moving: int, free: Mask) -> Convexity:
    """For a plant whose first `moving` entries are states, and the rest parameters. `free` inputs move."""
    A, B, W = _one_interval(steady, solution, moving)
    kept = np.append(np.ones(moving, dtype=bool), free)
    B, W, curvatures = B[:, free], W[np.ix_(kept, kept)], list[float]()
    for frequency in np.geomspace(2e-3, np.pi, 25):
        response = np.vstack(
            [np.linalg.solve(np.exp(1j * frequency) * np.eye(moving) - A, B), np.eye(B.shape[1])]
        )
        curvatures += np.linalg.eigvalsh(response.conj().T @ W @ response).tolist()
    pull = max(0.0, _MARGIN * np.abs(curvatures).max() - 1.5 * min(curvatures)) / 2
    # The cost of holding the steady input for ever after, discounted if the plant would not come to rest.
    shrink = min(1.0, 0.99 / np.abs(np.linalg.eigvals(A)).max(initial=1e-9))
    values, vectors = np.linalg.eigh(linalg.solve_discrete_lyapunov(shrink * A.T, W[:moving, :moving]))
    roots = (vectors * np.sqrt(np.maximum(values, 0) / 2)).T[::-1][:TERMINAL_RANK]
    curvature = np.zeros((TERMINAL_RANK, steady.places("start").size))
    curvature[: len(roots), :moving] = roots
    return Convexity(pull, curvature)


def _one_interval(steady: Problem, solution: Iterate, moving: int) -> tuple[Matrix, Matrix, Matrix]:
    """The next state's Jacobians in the state and the input, and the Lagrangian's Hessian in both."""
    program, n = steady.program, len(solution.x)
    matrix, states = steady.solver.matrix(solution), steady.places("state")
    chosen = np.append(states[0, :moving], steady.places("scaled_input"))
    slack = np.flatnonzero([v.parent_component().local_name.endswith("violation") for v in program.variables])
    implied = np.setdiff1d(np.arange(n), np.concatenate([chosen, states[0], slack]))
    jacobian = matrix[n + np.setdiff1d(np.flatnonzero(program.equalities), closing_rows(steady))]
    basis = np.zeros((n, len(chosen)))
    basis[chosen, np.arange(len(chosen))] = 1.0
    basis[implied] = -splu(jacobian[:, implied].tocsc()).solve(jacobian[:, chosen].toarray())
    following: Vector = basis[states[1, :moving]]
    return following[:, :moving], following[:, moving:], basis.T @ (matrix[:n][:, :n] @ basis)
