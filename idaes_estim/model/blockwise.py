"""Matrices that are dense for a small plant and sparse for a large one, and work on them block by block."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from idaes_estim.arrays import Indices, Matrix

MOST_DENSE = 200  # States.
_BLOCK = 64  # Smaller blocks are joined, since each has an overhead.

AnyMatrix: TypeAlias = Matrix | sparse.sparray


def dense(matrix: AnyMatrix) -> Matrix:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def side_by_side(parts: Sequence[AnyMatrix]) -> AnyMatrix:
    """The columns of all parts. A vector counts as one column."""
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.column_stack(parts)
    columns = [sparse.csr_array(part.reshape(part.shape[0], -1)) for part in parts]
    return sparse.hstack(columns, format="csr")


def blocks(matrix: sparse.csr_array) -> Iterator[tuple[Indices, Indices]]:
    """The rows and columns of blocks that between them hold every entry, and share no row or column."""
    n_rows, pattern = matrix.shape[0], matrix != 0
    _, labels = connected_components(sparse.block_array([[None, pattern], [pattern.T, None]]), directed=False)
    widths = np.bincount(labels[n_rows:], minlength=labels.max() + 1)
    # A row with no entry goes with the first block.
    groups = np.where(widths > 0, (np.cumsum(widths) - widths) // _BLOCK, 0)[labels]
    for group in np.unique(groups):
        yield np.flatnonzero(groups[:n_rows] == group), np.flatnonzero(groups[n_rows:] == group)
