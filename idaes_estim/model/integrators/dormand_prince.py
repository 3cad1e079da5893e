"""Adaptive Dormand-Prince steps for a system with no algebraic unknowns.

One CasADi call tries a step, accepts or rejects it, and chooses the next size, so Python only counts calls.
"""

from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np
from scipy.integrate import RK45

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.model.dae import Dae
from idaes_estim.model.integrators.matrix_form import fold
from idaes_estim.model.kernel import Kernel, by_entry, column, jacobian, nonzeros, parts
from idaes_estim.model.linear import to_scipy

# A plant at rest shows no error in its state, whatever the step. So the error of the sensitivities is
# controlled too, along one direction that has a share of every mode.
SENSITIVITY_TOLERANCE = 1e-4

# In states: where each way of multiplying by the Jacobian stops being the fastest.
_LARGEST_DENSE_SLOPE, LARGEST_CARRIED, _LARGEST_DENSE = 8, 24, 80
_TABLEAU = np.vstack([np.pad(RK45.A, ((0, 0), (0, 1))), RK45.B])
_STAGES = len(RK45.B)


# A change of the state, and the error allowed in the change that it leads to.
Probe = tuple[Vector, Vector]


def probe_direction(size: int) -> Vector:
    return np.cos(1.0 + 2.4 * np.arange(size) ** 1.5)


@dataclass(slots=True)
class Progress:
    """How far an integration has come. `sensitivity` is that of x to the x at which it began."""

    x: Vector
    z: Vector
    sensitivity: Matrix | None
    remaining: float
    step: float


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


class Explicit:
    """Integrates the state, and its sensitivity if asked, until done or until `budget` tries are spent."""

    def __init__(self, dae: Dae, with_sensitivity: bool) -> None:
        self._n = n = dae.x.numel()
        # Small sensitivities ride along in the same call. Large ones are faster in BLAS, stage by stage.
        self._carried = with_sensitivity and n <= LARGEST_CARRIED
        self._replayed = with_sensitivity and not self._carried
        # About as many as an implicit integration costs, whose sensitivities are dear in a large plant.
        self.budget = 100 if self._replayed and n <= _LARGEST_DENSE else 500
        method = DormandPrince(dae, n if self._carried else int(with_sensitivity), self._replayed)
        times, vectors = ca.SX.sym("time", 1, 1, 2), ca.SX.sym("vector", n, 1, 3 if with_sensitivity else 1)
        self._begin = Kernel([dae.u, *times, dae.x, *vectors], [method.begin(*times, dae.x, dae.u, *vectors)])
        work, results = method.attempt()
        self._attempt = Kernel([work], results, reading=self._begin.outputs)
        self._usual_probe = probe_direction(n), np.full(n, SENSITIVITY_TOLERANCE)
        if self._replayed:
            self._slope = to_scipy(method.pattern, np.zeros(method.pattern.nnz()))
            self._places = np.array(method.pattern.find(), dtype=int)
            self._dense_slopes = np.zeros((_STAGES, n * n)) if n <= _LARGEST_DENSE else None
            self._stages = np.zeros((_STAGES + 1, n, n))

    def __call__(
        self,
        x: Vector,
        z: Vector,
        u: Vector,
        span: float,
        step: float,
        tolerance: Vector,
        probe: Probe | None = None,
    ) -> Progress:
        n, run, following = self._n, self._attempt.run, self._attempt.outputs[0]
        (work,) = self._begin(u, span, step, x, tolerance, *(probe or self._usual_probe))
        sensitivity = np.eye(n) if self._replayed else None
        for _ in range(self.budget):
            run()
            if sensitivity is not None and following[0] < work[0]:
                sensitivity = self._replay(sensitivity, work[0] - following[0])
            work[:] = following
            if not work[0] > 0:
                break
        if self._carried:
            sensitivity = work[2 + n : 2 + n + n * n].reshape(n, n).T.copy()
        return Progress(work[2 : 2 + n].copy(), z, sensitivity, float(work[0]), float(work[1]))

    def _replay(self, sensitivity: Matrix, h: float) -> Matrix:
        n, stages = self._n, self._stages
        slopes = self._attempt.outputs[1].reshape(_STAGES, -1)
        if self._dense_slopes is not None:
            self._dense_slopes[:, self._places] = slopes
        stages[0] = sensitivity
        flat = stages.reshape(_STAGES + 1, -1)
        weights = np.ones((_STAGES + 1, _STAGES + 1))
        weights[:, 1:] = h * _TABLEAU
        for i in range(_STAGES):
            at_stage = weights[i, : i + 1].dot(flat[: i + 1]).reshape(n, n)
            if self._dense_slopes is None:
                self._slope.data[:] = slopes[i]
                stages[i + 1] = self._slope @ at_stage
            else:
                self._dense_slopes[i].reshape(n, n).T.dot(at_stage, out=stages[i + 1])
        return weights[-1].dot(flat).reshape(n, n)
