"""Sparse matrices in compiled loops: products, and LU factors after Gilbert and Peierls.

A block of right-hand sides is stored row by row, `width` numbers in each.
"""

from typing import Self

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from idaes_estim.model.linear import to_scipy
from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import (
    Arena,
    Floats,
    Ints,
    Structure,
    address_of,
    clear,
    copy,
    floats,
    ints,
    new,
)
from idaes_estim.model.machine.simd import add_any_row

# Beside the largest entry of its column: the least at which a diagonal pivot is chosen, and any is kept.
_PIVOT_CHOSEN, _PIVOT_KEPT = 0.1, 0.02
# Sensitivities die away along a tube. Left to become subnormal, they would make all arithmetic on them slow.
_NEGLIGIBLE = 1e-100


class Pattern(Structure):
    """Where a matrix has entries, column by column. A square one has an `order` of elimination too."""

    n_columns: int
    n_entries: int
    starts: Ints
    rows: Ints
    order: Ints

    @classmethod
    def of(cls, sparsity: ca.Sparsity) -> Self:
        return cls(
            n_columns=sparsity.size2(),
            n_entries=sparsity.nnz(),
            starts=sparsity.colind(),
            rows=sparsity.row(),
        )

    @classmethod
    def to_factorise(cls, sparsity: ca.Sparsity) -> Self:
        pattern, size = cls.of(sparsity), sparsity.size2()
        # SciPy gives its minimum degree order only with factors, so it gets a matrix that has some.
        dominant = to_scipy(sparsity, np.ones(sparsity.nnz())) + (size + 1) * sparse.eye_array(size)
        factors = splu(sparse.csc_array(dominant), "MMD_AT_PLUS_A", options={"SymmetricMode": True})
        pattern.order = np.argsort(factors.perm_c)  # type: ignore[assignment]
        return pattern


@compiled
def add_scaled(count: int, factor: float, source: Floats, target: Floats) -> None:
    for i in range(count):
        target[i] += factor * source[i]


@compiled
def dot(count: int, first: Floats, second: Floats) -> float:
    total = 0.0
    for i in range(count):
        total += first[i] * second[i]
    return total


@compiled
def add_product(pattern: Pattern, entries: Floats, width: int, block: Floats, target: Floats) -> None:
    """Add the matrix times `block` to `target`."""
    starts, rows = pattern.starts, pattern.rows
    for column in range(pattern.n_columns):
        source = block + column * width
        for p in range(starts[column], starts[column + 1]):
            add_any_row(width, entries[p], source, target + rows[p] * width)


class Factors(Structure):
    """Step k eliminates column `order[k]` with row `pivots[k]`, and leaves one column of each factor.

    Entries `starts[k]` to `middles[k]` are of U, by step. The rest up to `starts[k + 1]` are of L, by row.
    """

    pattern: Pattern
    arena: Arena
    known: int  # So many steps still have the pivots and the structure of the last factorisation.
    capacity: int
    starts: Ints
    middles: Ints
    places: Ints
    entries: Floats
    pivots: Ints
    inverse_pivots: Floats
    step_of_row: Ints  # The size of the matrix, for a row that is not yet a pivot.
    column: Floats  # All zero between steps.
    scratch: Floats
    search: Ints


@compiled
def new_factors(arena: Arena, pattern: Pattern) -> Factors:
    factors, size = new(arena, Factors), pattern.n_columns
    factors.pattern, factors.arena = pattern, arena
    whole, real = ints(arena, 8 * size + 1), floats(arena, 3 * size)
    factors.middles, factors.pivots, factors.step_of_row = whole, whole + size, whole + 2 * size
    factors.search, factors.starts = whole + 3 * size, whole + 7 * size
    factors.column, factors.inverse_pivots, factors.scratch = real, real + size, real + 2 * size
    clear(size, factors.column)
    factors.starts[0] = 0
    return factors


@compiled
def _forget_from(factors: Factors, step: int) -> None:
    """Pivots are chosen afresh from this step on."""
    size = factors.pattern.n_columns
    for row in range(size):
        factors.step_of_row[row], factors.search[row] = size, -1
    for k in range(step):
        factors.step_of_row[factors.pivots[k]] = k
    factors.known = step


@compiled
def _find_structure(factors: Factors, step: int) -> None:
    """List the rows that this step fills: earlier pivots, in an order fit for use, and then the others."""
    pattern, size, begin = factors.pattern, factors.pattern.n_columns, factors.starts[step]
    if begin + size > factors.capacity:
        factors.capacity = 2 * max(begin + size, pattern.n_entries)
        places, entries = ints(factors.arena, factors.capacity), floats(factors.arena, factors.capacity)
        copy(begin, factors.places, places)
        copy(begin, factors.entries, entries)
        factors.places, factors.entries = places, entries
    places, step_of_row, visited = factors.places, factors.step_of_row, factors.search
    stack, resume_at, found = visited + size, visited + 2 * size, visited + 3 * size
    first_pivot, n_others, column = size, 0, pattern.order[step]
    for p in range(pattern.starts[column], pattern.starts[column + 1]):
        row, depth = pattern.rows[p], 0
        while True:
            if visited[row] != step:
                visited[row] = step
                if step_of_row[row] == size:
                    found[n_others] = row
                    n_others += 1
                else:
                    stack[depth], resume_at[depth] = step_of_row[row], factors.middles[step_of_row[row]]
                    depth += 1
            while depth and resume_at[depth - 1] == factors.starts[stack[depth - 1] + 1]:
                depth -= 1
                first_pivot -= 1
                found[first_pivot] = stack[depth]
            if not depth:
                break
            row = places[resume_at[depth - 1]]
            resume_at[depth - 1] += 1
    middle = begin + size - first_pivot
    copy(size - first_pivot, found + first_pivot, places + begin)
    copy(n_others, found, places + middle)
    factors.middles[step], factors.starts[step + 1] = middle, middle + n_others


@compiled
def _choose_pivot(factors: Factors, step: int, largest: float) -> bool:
    """Take the pivot out of the rows of L. The diagonal is preferred, since the order assumes it."""
    places, end, chosen = factors.places, factors.starts[step + 1], -1
    for p in range(factors.middles[step], end):
        size = abs(factors.column[places[p]])
        if places[p] == factors.pattern.order[step] and size >= _PIVOT_CHOSEN * largest:
            chosen = p
            break
        if size == largest:
            chosen = p
    if chosen < 0 or largest == 0:
        return False
    factors.pivots[step], places[chosen] = places[chosen], places[end - 1]
    factors.step_of_row[factors.pivots[step]], factors.starts[step + 1] = step, end - 1
    factors.known = step + 1
    return True


@compiled
def factorise(factors: Factors, matrix: Floats) -> bool:
    """False if the matrix with these entries is singular. The last pivots are kept while they are large."""
    pattern, size, work = factors.pattern, factors.pattern.n_columns, factors.column
    starts, middles, pivots = factors.starts, factors.middles, factors.pivots
    if factors.known < size:
        _forget_from(factors, 0)
    step = 0
    while step < size:
        fresh, column = step >= factors.known, pattern.order[step]
        if fresh:
            _find_structure(factors, step)
        places, entries = factors.places, factors.entries
        for p in range(pattern.starts[column], pattern.starts[column + 1]):
            work[pattern.rows[p]] = matrix[p]
        for p in range(starts[step], middles[step]):
            k = places[p]
            entries[p] = above = work[pivots[k]]
            work[pivots[k]] = 0.0
            for q in range(middles[k], starts[k + 1]):
                work[places[q]] -= entries[q] * above
        largest = 0.0
        for p in range(middles[step], starts[step + 1]):
            if abs(work[places[p]]) > largest:
                largest = abs(work[places[p]])
        if fresh and not _choose_pivot(factors, step, largest):
            clear(size, work)
            return False
        if not fresh and not abs(work[pivots[step]]) > _PIVOT_KEPT * largest:
            clear(size, work)
            _forget_from(factors, step)
            continue
        factors.inverse_pivots[step] = inverse = 1 / work[pivots[step]]
        work[pivots[step]] = 0.0
        for p in range(middles[step], starts[step + 1]):
            entries[p] = work[places[p]] * inverse
            work[places[p]] = 0.0
        step += 1
    return True


@compiled
def factorise_like(factors: Factors, matrix: Floats, other: Factors) -> bool:
    """As `factorise`. New factors start from the pivots of `other`, if it has the same pattern."""
    size = factors.pattern.n_columns
    if not factors.known and other.known == size and address_of(other.pattern) == address_of(factors.pattern):
        count = other.starts[size]
        factors.known, factors.capacity = size, count
        factors.places, factors.entries = ints(factors.arena, count), floats(factors.arena, count)
        copy(count, other.places, factors.places)
        copy(2 * size, other.middles, factors.middles)  # And the pivots.
        copy(size + 1, other.starts, factors.starts)
    return factorise(factors, matrix)


@compiled
def solve_transposed(factors: Factors, right: Floats, solution: Floats) -> None:
    starts, middles, places, entries = factors.starts, factors.middles, factors.places, factors.entries
    size, order, by_step = factors.pattern.n_columns, factors.pattern.order, factors.scratch
    for k in range(size):
        total = right[order[k]]
        for p in range(starts[k], middles[k]):
            total -= entries[p] * by_step[places[p]]
        by_step[k] = total * factors.inverse_pivots[k]
    for k in range(size - 1, -1, -1):
        total = by_step[k]
        for p in range(middles[k], starts[k + 1]):
            total -= entries[p] * solution[places[p]]
        solution[factors.pivots[k]] = total


@compiled
def solve(factors: Factors, right: Floats) -> None:
    """Overwrite one right-hand side with its solution."""
    starts, middles, places, entries = factors.starts, factors.middles, factors.places, factors.entries
    size, order, by_step = factors.pattern.n_columns, factors.pattern.order, factors.scratch
    pivots, inverse_pivots = factors.pivots, factors.inverse_pivots
    for k in range(size):
        by_step[k] = value = right[pivots[k]]
        if abs(value) < _NEGLIGIBLE:
            continue
        for p in range(middles[k], starts[k + 1]):
            right[places[p]] -= entries[p] * value
    for k in range(size - 1, -1, -1):
        if abs(by_step[k]) < _NEGLIGIBLE:
            right[order[k]] = 0.0
            continue
        right[order[k]] = value = by_step[k] * inverse_pivots[k]
        for p in range(starts[k], middles[k]):
            by_step[places[p]] -= entries[p] * value


@compiled
def _eliminate(
    width: int,
    factor: float,
    source: Floats,
    row: Floats,
    count: int,
    places: Ints,
    entries: Floats,
    block: Floats,
) -> None:
    """Set `row` to a multiple of `source`, and subtract `entries` times it from those rows of `block`."""
    n_left = 0
    for i in range(width):
        negligible = abs(source[i]) < _NEGLIGIBLE
        row[i] = factor * (0.0 if negligible else source[i])
        n_left += not negligible
    for p in range(count if n_left else 0):
        entry, target = entries[p], block + places[p] * width
        for i in range(width):
            target[i] -= entry * row[i]


@compiled
def solve_block(factors: Factors, width: int, right: Floats, scratch: Floats) -> None:
    """As `solve`, for a block of right-hand sides. `scratch` is as large as the block."""
    if width == 1:
        solve(factors, right)
        return
    starts, middles, places, entries = factors.starts, factors.middles, factors.places, factors.entries
    size = factors.pattern.n_columns
    for k in range(size):
        p, source, row = middles[k], right + factors.pivots[k] * width, scratch + k * width
        _eliminate(width, 1.0, source, row, starts[k + 1] - p, places + p, entries + p, right)
    for k in range(size - 1, -1, -1):
        p, source, row = starts[k], scratch + k * width, right + factors.pattern.order[k] * width
        _eliminate(
            width, factors.inverse_pivots[k], source, row, middles[k] - p, places + p, entries + p, scratch
        )
