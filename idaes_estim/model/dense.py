"""Dense matrices in compiled loops. They are stored by rows, and results come from the caller's arena."""

import math

import llvmlite.binding as llvm
import numba
from numba.extending import get_cython_function_address

from idaes_estim.model.machine.loops import compiled
from idaes_estim.model.machine.memory import (
    Arena,
    Floats,
    Ints,
    clear,
    copy,
    floats,
    ints,
    new_arena,
    numba_type,
    release,
)
from idaes_estim.model.machine.simd import add_any_row
from idaes_estim.model.sparse_lu import add_scaled, dot

# BLAS takes a product of more multiplications than this, unless most of them are by zero.
_MOST_BY_HAND, _SPARSE = 4000, 0.1

llvm.add_symbol("idaes_estim.dgemm", get_cython_function_address("scipy.linalg.cython_blas", "dgemm"))
_dgemm = numba.types.ExternalFunction(
    "idaes_estim.dgemm",
    numba.types.void(*(numba_type(Ints if kind == "i" else Floats) for kind in "iiiiiffififfi")),
)


@compiled
def count_nonzero(count: int, values: Floats) -> int:
    found = 0
    for i in range(count):
        found += values[i] != 0
    return found


@compiled
def multiply(rows: int, inner: int, columns: int, factor: float, a: Floats, b: Floats, total: Floats) -> None:
    """Add `factor * a @ b` to `total`. The zeros of `a` cost next to nothing."""
    size = rows * inner
    if columns == 1:
        for i in range(rows):
            total[i] += factor * dot(inner, a + i * inner, b)
    elif size * columns > _MOST_BY_HAND and count_nonzero(size, a) > _SPARSE * size:
        # Fortran takes addresses, and reads a character or a 32-bit integer from the low end of each word.
        arena = new_arena()
        words, factors = ints(arena, 4), floats(arena, 2)
        words[0], words[1], words[2], words[3], factors[0], factors[1] = 78, columns, rows, inner, factor, 1.0
        plain, m, n, k = words, words + 1, words + 2, words + 3
        _dgemm(plain, plain, m, n, k, factors, b, m, a, k, factors + 1, total, m)
        release(arena)
    else:
        for i in range(rows):
            row = total + i * columns
            for p in range(inner):
                entry, source = factor * a[i * inner + p], b + p * columns
                if entry != 0:
                    add_any_row(columns, entry, source, row)


@compiled
def zeros(arena: Arena, count: int) -> Floats:
    result = floats(arena, count)
    clear(count, result)
    return result


@compiled
def duplicate(arena: Arena, count: int, values: Floats) -> Floats:
    result = floats(arena, count)
    copy(count, values, result)
    return result


@compiled
def identity(arena: Arena, n: int) -> Floats:
    result = zeros(arena, n * n)
    for i in range(n):
        result[i * n + i] = 1.0
    return result


@compiled
def product(arena: Arena, rows: int, inner: int, columns: int, a: Floats, b: Floats) -> Floats:
    result = zeros(arena, rows * columns)
    multiply(rows, inner, columns, 1.0, a, b, result)
    return result


@compiled
def transposed(arena: Arena, rows: int, columns: int, matrix: Floats) -> Floats:
    result = floats(arena, rows * columns)
    for i in range(rows):
        for j in range(columns):
            result[j * rows + i] = matrix[i * columns + j]
    return result


@compiled
def congruence(arena: Arena, rows: int, n: int, matrix: Floats, cov: Floats) -> Floats:
    """`matrix @ cov @ matrix.T`, with `matrix` on the left of both products, where its zeros are skipped."""
    half = transposed(arena, rows, n, product(arena, rows, n, n, matrix, cov))
    return product(arena, rows, n, rows, matrix, half)


@compiled
def symmetrise(n: int, matrix: Floats) -> None:
    for i in range(n):
        for j in range(i):
            matrix[i * n + j] = matrix[j * n + i] = 0.5 * (matrix[i * n + j] + matrix[j * n + i])


@compiled
def standard_deviations(arena: Arena, n: int, cov: Floats) -> Floats:
    stds = floats(arena, n)
    for i in range(n):
        stds[i] = math.sqrt(abs(cov[i * n + i]))
    return stds


@compiled
def _rotate(count: int, cosine: float, sine: float, upper: Floats, lower: Floats) -> None:
    for j in range(count):
        upper[j], lower[j] = cosine * upper[j] + sine * lower[j], cosine * lower[j] - sine * upper[j]


@compiled
def solve(rows: int, n: int, matrix: Floats, width: int, sides: Floats) -> float:
    """Put the least-squares solution in the first n rows of `sides`, and return the determinant.

    It overwrites `matrix`. Givens rotations need no pivoting, bear rows of any scale, and skip zeros.
    """
    determinant = 1.0
    for j in range(n):
        pivot = matrix + (j * n + j)
        for i in range(j + 1, rows):
            below = matrix + (i * n + j)
            if below[0] != 0:
                length = math.sqrt(pivot[0] * pivot[0] + below[0] * below[0]) + 1e-300
                cosine, sine = pivot[0] / length, below[0] / length
                _rotate(n - j, cosine, sine, pivot, below)
                _rotate(width, cosine, sine, sides + j * width, sides + i * width)
        determinant *= pivot[0]
    for done in range(n):
        j = n - 1 - done
        row = sides + j * width
        for i in range(j + 1, n):
            if matrix[j * n + i] != 0:
                add_scaled(width, -matrix[j * n + i], sides + i * width, row)
        for k in range(width):
            row[k] /= matrix[j * n + j]
    return determinant
