"""Linear algebra: CasADi's matrices in SciPy, and choosing independent rows."""

from collections.abc import Callable, Iterable

import casadi as ca
import numpy as np
from scipy import linalg, sparse

from idaes_estim.arrays import Indices, Matrix, Vector

Solve = Callable[[Matrix], Matrix]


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
