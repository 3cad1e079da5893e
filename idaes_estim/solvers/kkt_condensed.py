"""Solving a large control problem's optimality conditions through the few variables that are free to choose.

The equations determine the states once the inputs are given. Factorising those equations alone costs a small
part of factorising everything, and a change of active set then touches only a small dense matrix.
"""

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dgetrf, dgetrs
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.solvers.kkt_banded import Factors, determinant_sign

# In a problem that has been made convex, as a share of the most negative curvature that it had.
_LEAST_CURVATURE = 0.5


class Condensed:
    """The symmetric `matrix` with the variables `implied` and the multipliers `defining` eliminated.

    The two are equal in number, and the matrix has its `variables` before its multipliers.
    Raises `RuntimeError` if those equations do not determine those variables.
    """

    def __init__(self, matrix: sparse.csr_array, implied: Indices, defining: Indices, variables: int) -> None:
        self._implied, self._defining = implied, defining
        kept = np.ones(matrix.shape[0], dtype=bool)
        kept[implied] = kept[defining] = False
        self._kept = rest = np.flatnonzero(kept)
        equations, conditions = matrix[defining], matrix[implied]
        self._lu = splu(equations[:, implied].tocsc(), relax=1, panel_size=1)
        self._curvature, self._coupling = conditions[:, implied], conditions[:, rest]
        direct = equations[:, rest]
        moving = np.unique(direct.indices)
        self._response: Matrix = np.zeros((len(implied), len(rest)))
        self._response[:, moving] = -self._lu.solve(direct[:, moving].toarray())
        self._force = self._curvature @ self._response + self._coupling.toarray()
        self._reduced = (
            matrix[rest][:, rest].toarray()
            + self._coupling.T @ self._response
            + self._response.T @ self._force
        )
        self._choices = np.count_nonzero(rest < variables)
        self._added: Matrix | None = None

    @property
    def convexified(self) -> bool:
        return self._added is not None

    def convexify_if_needed(self, held: Mask) -> None:
        """Mirror negative curvature if the step would lead to a saddle, around which active sets cycle."""
        free, c = ~held[self._kept], self._choices
        if self.convexified or not free.any():
            return
        negative = np.count_nonzero(np.linalg.eigvalsh(self._reduced[np.ix_(free, free)]) < 0)
        if negative > np.count_nonzero(free[c:]):
            values, vectors = np.linalg.eigh(self._reduced[:c, :c])
            self._added = (
                vectors * (np.maximum(np.abs(values), _LEAST_CURVATURE * -values[0]) - values)
            ) @ vectors.T
            self._reduced[:c, :c] += self._added

    def added_times(self, v: Vector) -> Vector:
        """What making it convex has added to the matrix's product with `v`."""
        product, choices = np.zeros(len(v)), self._kept[: self._choices]
        if self._added is not None:
            product[choices] = self._added @ v[choices]
        return product

    def can_hold(self, held: Mask) -> bool:
        return not held[self._implied].any()

    def holding(self, held: Mask) -> Factors | None:
        """With the rows and columns of `held` replaced by the identity's."""
        free = ~held[self._kept]
        reduced = np.where(np.outer(free, free), self._reduced, np.diag(1.0 * ~free))
        factors, pivots, singular = dgetrf(reduced)
        if singular:
            return None

        def solve(rhs: Vector) -> Vector:
            implied, kept, step = self._implied, self._kept, np.empty(len(rhs))
            drift = self._lu.solve(rhs[self._defining])
            unmet = rhs[implied] - self._curvature @ drift
            pull = self._response.T @ unmet - self._coupling.T @ drift
            step[kept] = dgetrs(factors, pivots, rhs[kept] + free * pull)[0]
            chosen = free * step[kept]
            step[implied] = drift + self._response @ chosen
            step[self._defining] = self._lu.solve(unmet - self._force @ chosen, trans="T")
            return step

        return solve, determinant_sign(factors.diagonal(), pivots) * (-1) ** len(self._defining)
