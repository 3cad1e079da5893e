"""Linear algebra: LU factors for a fixed pattern, and choosing independent rows."""

from collections.abc import Callable, Iterable

import casadi as ca
import numpy as np
from scipy import linalg, sparse
from scipy.linalg.lapack import dgetrf, dgetrs
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Indices, Matrix, Vector

Solve = Callable[[Matrix], Matrix]

_LARGEST_DENSE = 200


def to_scipy(pattern: ca.Sparsity, values: Vector) -> sparse.csc_array:
    """A SciPy matrix from a CasADi pattern and its entries."""
    rows, starts = np.array(pattern.row(), dtype=np.int32), np.array(pattern.colind(), dtype=np.int32)
    return sparse.csc_array((values, rows, starts), shape=pattern.shape)


def independent_rows(matrix: Matrix, tiers: Iterable[Indices], span: Matrix, threshold: float) -> Indices:
    """Rows that extend the orthonormal rows of `span` as far as they can, from the earliest tiers first."""
    chosen: list[int] = []
    for tier in tiers:
        if len(tier) and (missing := matrix.shape[1] - len(span)):
            rows = matrix[tier] - matrix[tier] @ span.T @ span
            directions, sizes, order = linalg.qr(rows.T, mode="economic", pivoting=True)
            count = min(int((np.abs(sizes.diagonal()) > threshold).sum()), missing)
            chosen += tier[order[:count]].tolist()
            span = np.vstack([span, directions.T[:count]])
    return np.array(chosen, dtype=int)


class Factoriser:
    """Factorises square matrices that share one pattern."""

    def __init__(self, pattern: ca.Sparsity) -> None:
        self._size = pattern.size1()
        self._places = np.array(pattern.find(), dtype=int)
        self._sparse = to_scipy(pattern, np.zeros(pattern.nnz()))

    def __call__(self, values: Vector) -> Solve | None:
        """A function that solves with the matrix, or None if it is singular."""
        if self._size > _LARGEST_DENSE:
            self._sparse.data[:] = values
            try:
                return splu(self._sparse).solve
            except RuntimeError:
                return None
        dense = np.zeros(self._size**2)
        dense[self._places] = values
        factors, pivots, singular = dgetrf(dense.reshape(self._size, self._size).T, overwrite_a=True)
        return None if singular else lambda rhs: dgetrs(factors, pivots, rhs)[0]
