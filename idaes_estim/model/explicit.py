"""Adaptive Dormand-Prince steps for a system with no algebraic unknowns.

One CasADi call tries a step, accepts or rejects it, and chooses the next size, so Python only counts calls.
"""

from dataclasses import dataclass

import casadi as ca
import numpy as np
from scipy.integrate import RK45

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.model.chart import incidence, reachable
from idaes_estim.model.dae import Dae
from idaes_estim.model.kernel import Kernel, jacobian, nonzeros
from idaes_estim.model.linear import to_scipy

# A plant at rest shows no error in its state, whatever the step. So the error of the sensitivities is
# controlled too, along one direction that has a share of every mode.
SENSITIVITY_TOLERANCE = 1e-4

LARGEST_FUSED = 12
_LARGEST_DENSE = 80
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


def transition(dae: Dae, entries: ca.SX) -> ca.SX:
    """`entries`, with the zeros and ones that the Jacobian of any step has by the system's pattern."""
    links, known = incidence(dae.f, dae.x), ca.SX(entries)
    for i, start in enumerate(np.eye(dae.x.numel(), dtype=bool)):
        for j in np.flatnonzero(~reachable(links, start)).tolist():
            known[i, j] = 0
        if not links[[i]].nnz:
            known[i, i] = 1
    return known


def attempt(dae: Dae, directions: int) -> tuple[list[ca.SX], ca.SX, ca.SX]:
    """One try at a step: its arguments (work, u, tolerance, ...), the next work, and the stages' Jacobians.

    The work vector is [time remaining, step size, x, tangents], with that many tangent `directions`.
    With any, the last arguments are a probe, and the error allowed in where it leads.
    """
    n = dae.x.numel()
    slope = jacobian(dae.f, dae.x) if directions else ca.SX(n, n)
    rates = ca.Function("rates", [dae.x, dae.u], [dae.f, slope], {"cse": True})
    remaining, proposed, tolerance = ca.SX.sym("remaining"), ca.SX.sym("h"), ca.SX.sym("tolerance", n)
    given = ca.SX.sym("start", n, 1 + directions)
    start = ca.horzcat(given[:, 0], transition(dae, given[:, 1:])) if directions == n > 1 else given
    h = remaining / ca.ceil(0.9 * remaining / proposed)
    stages: list[ca.SX] = []
    slopes = []
    for row in _TABLEAU:
        end = sum(((h * a) * stage for a, stage in zip(row, stages, strict=False) if a), start)
        f, f_x = rates(end[:, 0], dae.u)
        stages.append(ca.densify(ca.horzcat(f, f_x @ end[:, 1:]) if directions else f))
        slopes.append(nonzeros(f_x))
    error = sum(e * stage[:, 0] for e, stage in zip(RK45.E, stages, strict=True) if e)
    squares = ca.sumsqr(error / (tolerance * ca.fmax(1, ca.fabs(start[:, 0]))))
    arguments = [dae.u, tolerance]
    if directions:
        probe, allowance = ca.SX.sym("probe", n), ca.SX.sym("allowance", n)
        along = probe if directions == n else ca.DM(1)
        drift = sum(e * (stage[:, 1:] @ along) for e, stage in zip(RK45.E[:-1], stages, strict=False) if e)
        drift += RK45.E[-1] * (f_x @ (end[:, 1:] @ along))
        squares += ca.sumsqr(drift / ca.fmax(allowance, SENSITIVITY_TOLERANCE * ca.fabs(end[:, 1:] @ along)))
        arguments += [probe, allowance]
    size = h * ca.sqrt(squares)
    accepted = size <= 1  # False for NaN, which fmax below also turns into the smallest factor.
    factor = ca.fmin(5, ca.fmax(0.2, 0.85 * (size + 1e-10) ** -0.2))
    work = ca.vertcat(remaining, proposed, ca.vec(given))
    following = ca.vertcat(
        ca.if_else(accepted, remaining - h, remaining), h * factor, ca.vec(ca.if_else(accepted, end, start))
    )
    return [work, *arguments], following, ca.vcat(slopes[:_STAGES])


class Explicit:
    """Integrates the state, and its sensitivity if asked, until done or until `budget` tries are spent."""

    def __init__(self, dae: Dae, with_sensitivity: bool) -> None:
        self._n = n = dae.x.numel()
        # Small sensitivities ride along in the same call. Large ones are faster in BLAS, stage by stage.
        self._fused = with_sensitivity and n <= LARGEST_FUSED
        self._replayed = with_sensitivity and not self._fused
        # About as many as an implicit integration costs, whose sensitivities are dear in a large plant.
        self.budget = 100 if self._replayed and n <= _LARGEST_DENSE else 500
        arguments, following, slopes = attempt(dae, n if self._fused else int(with_sensitivity))
        self._attempt = Kernel(arguments, [following, slopes] if self._replayed else [following])
        self._identity = np.eye(n * self._fused).ravel()
        self._usual_probe = probe_direction(n), np.full(n, SENSITIVITY_TOLERANCE)
        if self._replayed:
            pattern = ca.jacobian_sparsity(dae.f, dae.x)
            self._slope = to_scipy(pattern, np.zeros(pattern.nnz()))
            self._places = np.array(pattern.find(), dtype=int)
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
        n, run = self._n, self._attempt.run
        work, inputs, tolerances, *probing = self._attempt.inputs
        following = self._attempt.outputs[0]
        work[0], work[1], work[2 : 2 + n] = span, step, x
        if probing:
            probing[0][:], probing[1][:] = probe or self._usual_probe
            work[2 + n :] = self._identity if self._fused else probing[0]
        inputs[:], tolerances[:] = u, tolerance
        sensitivity = np.eye(n) if self._replayed else None
        for _ in range(self.budget):
            run()
            if sensitivity is not None and following[0] < work[0]:
                sensitivity = self._replay(sensitivity, work[0] - following[0])
            work[:] = following
            if not work[0] > 0:
                break
        if self._fused:
            sensitivity = work[2 + n :].reshape(n, n).T.copy()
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
