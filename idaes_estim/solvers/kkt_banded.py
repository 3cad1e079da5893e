"""LU factors of the optimality conditions' matrix, banded where it is narrow and sparse otherwise."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dgbtrf, dgbtrs
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Indices, Vector

_MOST_BAND_WORK = 1.5e7
_NARROWING_SWEEPS = 30

# A solver for a matrix, and the sign of its determinant.
Factors = tuple[Callable[[Vector], Vector], float]


class Symmetric:
    """LU factors, and the determinant's sign, of a symmetric matrix given by its diagonal and the rest."""

    def __init__(self, rows: Indices, columns: Indices, size: int) -> None:
        everything = np.arange(size)
        rows, columns = (
            np.concatenate([rows, columns, everything]),
            np.concatenate([columns, rows, everything]),
        )
        numbered = sparse.csc_array((np.arange(1.0, len(rows) + 1), (rows, columns)), (size, size))
        self._order = _narrow_order(sparse.csr_matrix(numbered))
        self._rank = np.argsort(self._order)
        rows, columns = self._rank[rows], self._rank[columns]
        self._size, self._width = size, int(np.abs(rows - columns).max())
        self.banded = size * self._width**2 < _MOST_BAND_WORK
        self._places = columns * (3 * self._width + 1) + 2 * self._width + rows - columns
        self._sparse, self._source = numbered, numbered.data.astype(int) - 1

    def __call__(self, off_diagonal: Vector, diagonal: Vector) -> Factors | None:
        values, width = np.concatenate([off_diagonal, off_diagonal, diagonal]), self._width
        if not self.banded:
            self._sparse.data[:] = values[self._source]
            try:
                lu = splu(self._sparse, diag_pivot_thresh=0.01)
            except RuntimeError:
                return None
            return lu.solve, np.prod(np.sign(lu.U.diagonal())) * _parity(lu.perm_r) * _parity(lu.perm_c)
        band = np.zeros(self._size * (3 * width + 1))
        band[self._places] = values
        factors, pivots, singular = dgbtrf(band.reshape(self._size, -1).T, width, width, overwrite_ab=True)
        if singular:
            return None
        sign = determinant_sign(factors[2 * width], pivots)
        return lambda rhs: dgbtrs(factors, width, width, rhs[self._order], pivots)[0][self._rank], sign


def determinant_sign(diagonal: Vector, pivots: Indices) -> float:
    """From the diagonal of U and the row swaps, as LAPACK gives them."""
    flips = np.count_nonzero(diagonal < 0) + np.count_nonzero(pivots != np.arange(len(pivots)))
    return -1.0 if flips % 2 else 1.0


def _narrow_order(matrix: sparse.csr_matrix) -> Indices:
    """Cuthill and McKee's, improved by moving each row towards the middle of its neighbours."""
    order, tried = reverse_cuthill_mckee(matrix, symmetric_mode=True).astype(int), []
    for _ in range(_NARROWING_SWEEPS):
        rank = np.argsort(order)
        first, last = (
            end.reduceat(rank[matrix.indices], matrix.indptr[:-1]) for end in (np.minimum, np.maximum)
        )
        tried.append(((last - rank).max(), order))
        order = np.argsort(first + last + rank / 2, kind="stable")
    return min(tried, key=lambda pair: pair[0])[1]


def _parity(permutation: Indices) -> int:
    size = len(permutation)
    links = sparse.csr_matrix((np.ones(size), (np.arange(size), permutation)), (size, size))
    return (-1) ** (size - sparse.csgraph.connected_components(links, return_labels=False))
