"""Adaptive Dormand-Prince steps for a system with no algebraic unknowns.

One CasADi call tries a step, accepts or rejects it, and chooses the next size, so Python only counts calls.
"""

from typing import Any

import casadi as ca
import numpy as np
from scipy.integrate import RK45

from idaes_estim.estimators.fused.matrix_form import fold
from idaes_estim.model.dae import Dae
from idaes_estim.model.integrators.dormand_prince import SENSITIVITY_TOLERANCE
from idaes_estim.model.kernel import by_entry, column, jacobian, nonzeros, parts

# In states: where multiplying by a dense Jacobian stops being the fastest.
_LARGEST_DENSE_SLOPE = 8
_TABLEAU = np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B])
_STAGES = len(RK45.B)


class DormandPrince:
    """The two functions of an integration, on one vector of work, with so many tangent `directions`.

    The work starts with the time remaining, the step size, x and the tangents. With `keep_slopes`, `attempt`
    also gives the Jacobian's entries at each stage.

    The stages are combined by matrix products, where CasADi runs compiled loops. Entry by entry, its
    interpreter would take ten times as long.
    """

    def __init__(self, dae: Dae, directions: int, keep_slopes: bool = False) -> None:
        self._directions, self._keep_slopes = directions, keep_slopes
        self._n = n = dae.x.numel()
        slope = jacobian(dae.f, dae.x) if directions else ca.SX(n, n)
        slope = ca.densify(slope) if 1 < directions <= _LARGEST_DENSE_SLOPE else slope
        self.pattern = slope.sparsity()
        matrix, terms = fold(ca.vertcat(dae.f, nonzeros(slope)), dae.x, dae.u)
        self._matrix = ca.Function("matrix", [dae.u], [matrix])
        self._terms = ca.Function("terms", [dae.x, dae.u], [terms], {"cse": True})
        probing = n if directions else 0
        self._sizes = [1, 1, *[n * (1 + directions)] * 2, self.pattern.nnz() * keep_slopes]
        self._sizes += [dae.u.numel(), matrix.nnz(), n, probing, probing]

    def begin(self, span: ca.SX, step: ca.SX, x: ca.SX, u: ca.SX, tolerance: ca.SX, *probe: ca.SX) -> ca.SX:
        """The work at the start. With tangents, a `Probe` follows the tolerance."""
        n, matrix = self._n, self._matrix(u)
        f, slope = self._split(matrix @ self._terms(x, u))
        tangents = ca.SX.eye(n) if self._directions == n else probe[0] if probe else ca.SX(n, 0)
        moving = [span, step, x, tangents, f, slope @ tangents, nonzeros(slope)[: self._sizes[4], 0]]
        return column([ca.vec(part) for part in (*moving, u, nonzeros(matrix), tolerance, *probe)])

    def _split(self, rates: Any) -> tuple[Any, Any]:
        """f and its Jacobian."""
        f, entries = ca.vertsplit(ca.densify(rates), [0, self._n, rates.numel()])
        return f, ca.sparsity_cast(entries, self.pattern)

    def attempt(self) -> tuple[ca.MX, list[ca.MX]]:
        """A symbol for the work, and the work after one try at a step."""
        n, directions, work = self._n, self._directions, ca.MX.sym("work", sum(self._sizes))
        remaining, proposed, start, first, first_slope, *fixed = parts(work, self._sizes)
        u, entries, tolerance, probe, allowance = fixed
        matrix = ca.sparsity_cast(entries, self._matrix.sparsity_out(0))

        def split(entries: ca.MX) -> list[ca.MX]:
            return ca.horzsplit(ca.reshape(entries, n, -1), [0, 1, 1 + directions])

        h = remaining / ca.ceil(0.9 * remaining / proposed)
        stages, slopes = [first], [first_slope]
        for row in _TABLEAU[1:]:
            end = ca.mac(ca.hcat(stages), h * row[: len(stages)], start)
            x, tangents = split(end)
            f, slope = self._split(ca.mac(matrix, self._terms(x, u), ca.MX.zeros(matrix.size1())))
            stages.append(ca.vec(ca.horzcat(f, ca.densify(slope @ tangents))) if directions else f)
            slopes.append(nonzeros(slope) if self._keep_slopes else first_slope)
        error, drift = split(ca.hcat(stages) @ RK45.E)
        if directions == n:
            drift, tangents = drift @ probe, tangents @ probe
        probed = (drift, tangents, allowance) if directions else ()
        accepted, proposed = by_entry(_judge, h, error, x, tolerance, *probed)
        # The last stage of a step is the first of the next.
        changes = (
            (remaining - h, remaining),
            (end, start),
            (stages[-1], first),
            (slopes[-1], first_slope),
        )
        remaining, *moved = (ca.if_else(accepted, new, old) for new, old in changes)
        following = ca.vertcat(remaining, proposed, *moved, *fixed)
        return work, [following, ca.vcat(slopes[:_STAGES])] if self._keep_slopes else [following]


def _judge(h: ca.SX, error: ca.SX, x: ca.SX, tolerance: ca.SX, *probed: ca.SX) -> list[ca.SX]:
    """Whether a step is accepted, and the size of the next."""
    squares = ca.sumsqr(error / (tolerance * ca.fmax(1, ca.fabs(x))))
    if probed:
        drift, carried, allowance = probed
        squares += ca.sumsqr(drift / ca.fmax(allowance, SENSITIVITY_TOLERANCE * ca.fabs(carried)))
    size = h * ca.sqrt(squares)
    # NaN is not accepted, and fmax turns it into the smallest factor.
    factor = ca.fmin(5, ca.fmax(0.2, 0.85 * (size + 1e-10) ** -0.2))
    return [size <= 1, h * factor]
