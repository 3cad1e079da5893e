"""What the pattern of a system says: matchings, surplus and shortfall, and the order of solution."""

from dataclasses import dataclass
from graphlib import TopologicalSorter

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from idaes_estim.arrays import Indices, Mask, Vector
from idaes_estim.model.chart import reachable


def _csr(matrix: sparse.sparray) -> sparse.csr_array:
    """SciPy's graph routines take only 32-bit indices."""
    rows = sparse.csr_array(matrix)
    return sparse.csr_array(
        (rows.data, rows.indices.astype(np.int32), rows.indptr.astype(np.int32)), rows.shape
    )


def match(pattern: sparse.sparray) -> Indices:
    """For each row, the column that a maximum matching gives it, or -1."""
    if 0 in pattern.shape:
        return np.full(pattern.shape[0], -1)
    return csgraph.maximum_bipartite_matching(_csr(pattern), perm_type="column").astype(int)


@dataclass(frozen=True)
class Imbalance:
    """The coarse Dulmage-Mendelsohn parts, which do not depend on the matching."""

    spare_rows: Mask  # One choice of equations too many.
    overdetermined_rows: Mask
    underdetermined_rows: Mask
    underdetermined_columns: Mask


def imbalance(pattern: sparse.sparray) -> Imbalance:
    pattern, column_of = sparse.csr_array(pattern), match(pattern)
    matched = np.flatnonzero(column_of >= 0)
    pairs = sparse.csr_array((np.ones(len(matched)), (matched, column_of[matched])), pattern.shape)
    free = reachable(pattern.T @ pairs, pairs.sum(axis=0) == 0)
    surplus = reachable(pattern @ pairs.T, column_of < 0)
    return Imbalance(column_of < 0, surplus, pairs @ free > 0, free)


def left_over(pattern: sparse.sparray, reluctance: Vector) -> Mask:
    """Columns to hold so that the rows can determine the rest. Those of most `reluctance` are held first."""
    held = np.ones(pattern.shape[1], dtype=bool)
    if pattern.shape[0]:
        weights = _csr(pattern @ sparse.diags_array(reluctance))
        held[csgraph.min_weight_full_bipartite_matching(weights)[1]] = False
    return held


def triangular_blocks(pattern: sparse.sparray) -> list[tuple[Indices, Indices]]:
    """The rows and columns of a square system's blocks, each needing only those before it."""
    column_of = match(pattern)
    needs = sparse.coo_array(sparse.csc_array(pattern)[:, column_of])
    count, block_of = csgraph.connected_components(_csr(needs), connection="strong")
    before: dict[int, set[int]] = {block: set() for block in range(count)}
    for block, other in zip(block_of[needs.row].tolist(), block_of[needs.col].tolist(), strict=True):
        if block != other:
            before[block].add(other)
    members = np.split(np.argsort(block_of, kind="stable"), np.cumsum(np.bincount(block_of))[:-1])
    return [(members[block], column_of[members[block]]) for block in TopologicalSorter(before).static_order()]
