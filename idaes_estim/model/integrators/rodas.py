"""Integrating many points at once, each with a step size of its own.

A point is a row of work: [time remaining, step size, x, z]. Dormand-Prince steps are taken while they are
cheap. The rest are steps of Hairer and Wanner's Rodas, which needs no iteration, so all rows keep in step.
"""

from collections.abc import Callable
from functools import cached_property

import casadi as ca
import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.model.batch_algebra import RowAlgebra, RowKernel, inverses, times
from idaes_estim.model.dae import Dae
from idaes_estim.model.integrators.dormand_prince import DormandPrince
from idaes_estim.model.kernel import jacobian

Stop = Callable[[Matrix], Mask]

_GAMMA = 0.25
_LAST_STAGES = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895)
_A = (
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _LAST_STAGES,
    (*_LAST_STAGES, 1.0),
)
_C = (
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054),
)
_LOOSEST_UNKNOWN = 1e-3
_MOST_EXPLICIT_TRIES, _MOST_IMPLICIT_TRIES = 500, 1000
_SMALLEST_STEP = 1e-10


class RowIntegrator:
    """`longest_explicit` is the longest span for which explicit steps are worth trying."""

    def __init__(self, dae: Dae, longest_explicit: float) -> None:
        self._dae, self._longest_explicit, self._n = dae, longest_explicit, dae.x.numel()
        self._algebra = RowAlgebra(dae) if dae.z.numel() else None

    def __call__(self, work: Matrix, u: Vector, tolerance: Vector, stop: Stop | None = None) -> Matrix:
        """Each row at its end, or where `stop` held for it, or as far as it could go."""
        work, first_unknown = work.copy(), 2 + self._n
        work[:, 1] = np.maximum(work[:, 1], 1e-6)
        if self._algebra is not None:
            work[:, first_unknown:] = self._algebra.solve(
                work[:, 2:first_unknown], work[:, first_unknown:], u
            )
        rows = np.flatnonzero((work[:, 0] > 0) & np.isfinite(work).all(axis=1))
        methods = [(self._implicit_try, _MOST_IMPLICIT_TRIES)]
        if self._algebra is None and work[:, 0].max() <= self._longest_explicit:
            methods.insert(0, (self._explicit_try, _MOST_EXPLICIT_TRIES))
        for method, tries in methods:
            for _ in range(tries):
                if not len(rows):
                    return work
                work[rows] = tried = method(work[rows], u, tolerance)
                going = (tried[:, 0] > 0) & (tried[:, 1] > _SMALLEST_STEP)
                rows = rows[going if stop is None else going & ~stop(tried)]
        return work

    @cached_property
    def _explicit(self) -> RowKernel:
        method, n = DormandPrince(self._dae, 0), self._n
        row, tolerance, (work, results) = ca.SX.sym("row", 2 + n), ca.SX.sym("tolerance", n), method.attempt()
        tried = ca.Function("attempt", [work], results)(
            method.begin(row[0], row[1], row[2:], self._dae.u, tolerance)
        )
        return RowKernel([row, self._dae.u, tolerance], [tried[: 2 + n]])

    @cached_property
    def _rates(self) -> tuple[RowKernel, RowKernel]:
        dae = self._dae
        w, right = ca.vertcat(dae.x, dae.z), ca.vertcat(dae.f, dae.g)
        return RowKernel([w, dae.u], [right]), RowKernel([w, dae.u], [right], [-jacobian(right, w)])

    def _explicit_try(self, work: Matrix, u: Vector, tolerance: Vector) -> Matrix:
        return self._explicit(work, u, tolerance)[0]

    def _implicit_try(self, work: Matrix, u: Vector, tolerance: Vector) -> Matrix:
        (rates, linearised), n = self._rates, self._n
        remaining, w, states = work[:, :1], work[:, 2:], np.arange(self._n)
        h = remaining / np.ceil(0.9 * remaining / work[:, 1:2])
        right, matrix = linearised(w, u)
        matrix[:, states, states] += 1 / (_GAMMA * h)
        inverse, stages = inverses(matrix), np.empty((len(_A) + 1, *w.shape))
        stages[0], flat = times(inverse, right), stages.reshape(len(stages), -1)
        for i, (a, c) in enumerate(zip(_A, _C, strict=True), 1):
            end = w + np.dot(a, flat[:i]).reshape(w.shape)
            right = rates(end, u)[0]
            right[:, :n] += np.dot(c, flat[:i]).reshape(w.shape)[:, :n] / h
            stages[i] = times(inverse, right)
        allowed = np.append(tolerance, np.full(w.shape[1] - n, _LOOSEST_UNKNOWN))
        size = (np.abs(stages[-1]) / (allowed * np.maximum(1, np.abs(w)))).max(axis=1, keepdims=True)
        # A size of NaN is rejected, and fmax gives it the smallest factor.
        accepted, factor = size <= 1, np.fmin(5, np.fmax(0.2, 0.85 * (size + 1e-10) ** -0.25))
        return np.hstack([remaining - h * accepted, h * factor, np.where(accepted, end + stages[-1], w)])
