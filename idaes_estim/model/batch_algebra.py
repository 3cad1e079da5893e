"""Evaluating a system, and solving its algebraic part, at many points at once. Each point is a row."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import casadi as ca
import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.model.chart import Chart
from idaes_estim.model.dae import HUGE, Dae
from idaes_estim.model.kernel import jacobian, nonzeros
from idaes_estim.model.readout import Readout

_CONVERGED = 1e-9
_BOUND_SLACK = 1e-6
_MOST_NEWTON_TRIES = 40
_STAGES_FROM_ANCHOR = 6


class RowKernel:
    """Maps a function over rows in one CasADi call. An argument that all rows share is given as a vector."""

    def __init__(
        self, inputs: Sequence[ca.SX], vectors: Sequence[ca.SX], matrices: Sequence[ca.SX] = ()
    ) -> None:
        outputs = [*map(ca.densify, vectors), *map(nonzeros, matrices)]
        function = ca.Function("rows", list(inputs), outputs, {"cse": True})
        self._widths = [symbol.numel() for symbol in inputs], [output.numel() for output in outputs]
        self._patterns = [(matrix.shape, *matrix.sparsity().get_triplet()) for matrix in matrices]

        @lru_cache(maxsize=128)
        def mapped(count: int) -> tuple[Any, ...]:
            over_rows = function.map(count)
            return over_rows, *over_rows.buffer()

        self._mapped = mapped

    def __call__(self, *arguments: Matrix) -> list[Matrix]:
        count = len(arguments[0])
        given, results = ([np.empty((count, width)) for width in widths] for widths in self._widths)
        if count:
            _, buffer, evaluate = self._mapped(count)
            for i, (array, argument) in enumerate(zip(given, arguments, strict=True)):
                array[:] = argument
                buffer.set_arg(i, array.reshape(-1).data)
            for i, array in enumerate(results):
                buffer.set_res(i, array.reshape(-1).data)
            evaluate()
        for i, (shape, rows, columns) in enumerate(self._patterns, len(results) - len(self._patterns)):
            dense = np.zeros((count, *shape))
            dense[:, rows, columns] = results[i]
            results[i] = dense
        return results


def inverses(matrices: Matrix) -> Matrix:
    """NaN for each matrix that has none."""
    try:
        return np.asarray(np.linalg.inv(matrices), dtype=float)
    except np.linalg.LinAlgError:
        regular = np.isfinite(np.linalg.slogdet(matrices)[1])
        found = np.full(matrices.shape, np.nan)
        found[regular] = np.linalg.inv(matrices[regular])
        return found


def times(matrices: Matrix, vectors: Matrix) -> Matrix:
    return (matrices @ vectors[:, :, None])[:, :, 0]


class RowAlgebra:
    """Damped Newton's method on g(x, z, u) = 0, with the same care for the root as `Algebra` takes."""

    def __init__(self, dae: Dae) -> None:
        self._residual = RowKernel([dae.x, dae.z, dae.u], [dae.g])
        self._linearised = RowKernel([dae.x, dae.z, dae.u], [dae.g], [jacobian(dae.g, dae.z)])
        self._unknowns = dae.unknowns

    def solve(self, x: Matrix, z: Matrix, u: Vector) -> Matrix:
        """z from the guesses given; NaN in each row that has no solution."""
        z, unknowns = self._newton(x, z, u), self._unknowns
        inside = ((z >= unknowns.lower - _BOUND_SLACK) & (z <= unknowns.upper + _BOUND_SLACK)).all(axis=1)
        if not inside.all():
            rows, (x0, z0, u0) = np.flatnonzero(~inside), unknowns.anchor
            followed = np.tile(z0, (len(rows), 1))
            for share in np.linspace(0, 1, _STAGES_FROM_ANCHOR + 1)[1:]:
                followed = self._newton(x0 + share * (x[rows] - x0), followed, u0 + share * (u - u0))
            z[rows] = np.where(np.isnan(followed), z[rows], followed)
        return z

    def _newton(self, x: Matrix, z: Matrix, u: Vector) -> Matrix:
        found, rows, damping = np.full(z.shape, np.nan), np.arange(len(z)), np.ones(len(z))
        for _ in range(_MOST_NEWTON_TRIES):
            g, g_z = self._linearised(x, z, u)
            inverse = inverses(g_z)
            step = times(inverse, g)
            size = (step * step).sum(axis=1)
            trial = z - damping[:, None] * step
            following = times(inverse, self._residual(x, trial, u)[0])
            left = (following * following).sum(axis=1)
            done = left < _CONVERGED**2 * (1 + (z * z).sum(axis=1))
            found[rows[done]] = (trial - following)[done]
            better = left < (1 - damping / 4) * size
            z = np.where(better[:, None], trial, z)
            damping = np.where(better, np.minimum(3 * damping, 1.0), damping / 3)
            going = ~done & (size < HUGE) & (damping > 1e-3)
            if not going.any():
                break
            rows, x, z, damping = rows[going], x[going], z[going], damping[going]
        return found


class RowReadout:
    """A `Readout` in one chart. `places` are those of the unknowns that it needs."""

    def __init__(self, readout: Readout, chart: Chart, with_slopes: bool) -> None:
        y = chart.express(readout.quantities)
        dae, self.places = chart.subsystem(y)
        self._algebra = RowAlgebra(dae) if len(self.places) else None
        parts = [(y, dae.x), (y, dae.z), (dae.g, dae.x), (dae.g, dae.z)]
        matrices = [jacobian(*part) for part in parts[: 4 if len(self.places) else 1]] if with_slopes else []
        # The rates count too: from a point where they have no value, no later step could succeed.
        # Not squares, since CasADi takes the square of a root for its argument, also where that is negative.
        size = ca.norm_1(ca.vertcat(y, dae.f, dae.x, dae.z))
        self._kernel = RowKernel([dae.x, dae.z, dae.u], [size, y], matrices)

    def __call__(self, x: Matrix, z: Matrix, u: Vector) -> tuple[Matrix, Mask, Matrix, Matrix]:
        """The solved unknowns, which rows have values, the values, and their Jacobians in x if asked for."""
        if self._algebra is not None:
            z = self._algebra.solve(x, z, u)
        size, y, *matrices = self._kernel(x, z, u)
        slopes = matrices[0] if matrices else np.empty((len(x), 0, 0))
        if len(matrices) > 1:
            slopes = slopes - matrices[1] @ inverses(matrices[3]) @ matrices[2]
        return z, size[:, 0] < HUGE, y, slopes
