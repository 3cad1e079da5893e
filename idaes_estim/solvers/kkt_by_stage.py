"""Factorising a small plant's optimality conditions interval by interval.

The variables inside an interval follow from its own equations, so they are eliminated first, for all
intervals in one batched call. What is left has a fraction of the size and of the bandwidth.
"""

from typing import Any

import numpy as np

from idaes_estim.arrays import Indices, Vector
from idaes_estim.solvers.kkt_banded import Factors, Symmetric
from idaes_estim.solvers.stages import Stages

_LARGEST_INTERVAL, _FEWEST_INTERVALS = 300, 2
# Past this many neighbours of an interval, what is left is no longer narrow.
_WIDEST_BORDER = 50


def interiors(stages: Stages) -> Indices | None:
    """For each stage, its own variables and then its equations, as places in the matrix.

    None unless the stages are small and square, and all of one size.
    """
    owners = np.append(stages.of_variables, stages.of_rows)
    found = [np.flatnonzero(owners == stage) for stage in np.unique(owners[owners >= 0])]
    sizes = {len(places) for places in found}
    if len(found) < _FEWEST_INTERVALS or len(sizes) > 1 or max(sizes) > 2 * _LARGEST_INTERVAL:
        return None
    blocks = np.array(found)
    return blocks if 2 * (blocks < len(stages.of_variables)).sum() == blocks.size else None


class SchurByStage:
    """Called like `Symmetric`, and falls back on the `whole` one where an interval is singular."""

    banded = True

    def __init__(self, rows: Indices, columns: Indices, size: int, inside: Indices, whole: Symmetric) -> None:
        self._whole, self._inside, self._size = whole, inside, size
        count, width = inside.shape
        block_of, place_in = np.full(size, -1), np.zeros(size, dtype=int)
        block_of[inside], place_in[inside] = np.arange(count)[:, None], np.arange(width)
        self._outside = np.flatnonzero(block_of < 0)
        place_in[self._outside] = np.arange(len(self._outside))
        # Each entry off the diagonal stands for its mirror image too.
        entry, i, j = np.tile(np.arange(len(rows)), 2), np.append(rows, columns), np.append(columns, rows)
        own, edge = (block_of[i] >= 0) & (block_of[j] >= 0), (block_of[i] >= 0) & (block_of[j] < 0)

        borders = [np.unique(place_in[j[edge & (block_of[i] == k)]]) for k in range(count)]
        self._reach = reach = max(map(len, borders))
        self.fits = reach <= _WIDEST_BORDER and bool((block_of[i] == block_of[j])[own].all())
        if not self.fits:
            return
        # A short border is padded with its own last entry, whose extra columns stay zero.
        self._borders = np.array([np.pad(border, (0, reach - len(border)), "edge") for border in borders])
        across = (self._borders[block_of[i[edge]]] == place_in[j[edge], None]).argmax(axis=1)
        self._taken = np.append(entry[own], entry[edge])
        self._put = np.append(
            *(
                (block_of[i[m]] * width + place_in[i[m]]) * (width + reach) + c
                for m, c in ((own, place_in[j[own]]), (edge, width + across))
            )
        )

        rest, m = np.flatnonzero((block_of[rows] < 0) & (block_of[columns] < 0)), len(self._outside)
        a, b = np.broadcast_arrays(self._borders[:, :, None], self._borders[:, None, :])
        low, high = np.sort([place_in[rows[rest]], place_in[columns[rest]]], axis=0)
        self._rest, self._upper = rest, np.flatnonzero(a <= b)
        keys = np.concatenate([np.arange(m) * (m + 1), low * m + high, (a * m + b).ravel()[self._upper]])
        pattern, self._slots = np.unique(keys, return_inverse=True)
        self._on, self._off = np.flatnonzero(pattern % (m + 1) == 0), np.flatnonzero(pattern % (m + 1))
        self._reduced = Symmetric(pattern[self._off] // m, pattern[self._off] % m, m)

    def __call__(self, off_diagonal: Vector, diagonal: Vector) -> Factors | None:
        inside, outside, borders = self._inside, self._outside, self._borders
        (count, width), half = inside.shape, inside.shape[1] // 2
        blocks = np.zeros((count, width, width + self._reach))
        blocks.reshape(-1)[self._put] = off_diagonal[self._taken]
        curvature, coupling = blocks[:, :half, :half], blocks[:, :, width:]
        np.einsum("kii->ki", curvature)[:] = diagonal[inside[:, :half]]
        try:
            undo = np.linalg.inv(blocks[:, half:, :half])
        except np.linalg.LinAlgError:
            return self._whole(off_diagonal, diagonal)

        def within(rhs: np.ndarray) -> np.ndarray:
            """Solve with each interval's [[H, J'], [J, 0]]."""
            variables = undo @ rhs[:, half:]
            return np.concatenate([variables, undo.mT @ (rhs[:, :half] - curvature @ variables)], axis=1)

        response = within(coupling)
        added = -(coupling.mT @ response).reshape(-1)[self._upper]
        values: Any = np.bincount(
            self._slots, np.concatenate([diagonal[outside], off_diagonal[self._rest], added])
        )
        factors = self._reduced(values[self._off], values[self._on])
        if factors is None:
            return None

        def solve(rhs: Vector) -> Vector:
            own, solution = rhs[inside][:, :, None], np.empty(self._size)
            passed = np.bincount(borders.ravel(), (response.mT @ own).ravel(), len(outside))
            solution[outside] = outer = factors[0](rhs[outside] - passed)
            solution[inside] = (within(own) - response @ outer[borders][:, :, None])[:, :, 0]
            return solution

        return solve, factors[1] * (-1) ** (count * half)
