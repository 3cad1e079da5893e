"""The three functions of a fused step: begin, try a step of the integrator, and finish.

A row of data is (dt in samples, u, y). A frame is all that a step gives, and starts with what the next needs.
"""

from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.estimators.fused import algebra
from idaes_estim.estimators.setting import Limits
from idaes_estim.estimators.weighing import Weigher
from idaes_estim.model.chart import Chart
from idaes_estim.model.dae import HUGE, magnitude
from idaes_estim.model.explicit import SENSITIVITY_TOLERANCE, attempt, probe_direction, transition
from idaes_estim.model.kernel import jacobian
from idaes_estim.model.readout import Readout

# The integration error allowed in a scaled state: this share of its standard deviation, within these limits.
ERROR_SHARE, LEAST_ERROR, MOST_ERROR = 1e-3, 1e-9, 1e-5


def sensitivity_tolerance(stds: Any, noise: Any) -> tuple[Any, Any]:
    """A probe as wide as the belief, and the error allowed in it: more where noise will hide it."""
    n = stds.shape[0]
    # A state that is known exactly, and that the others disturb, must not ask for exact steps.
    least = 0.3 * (stds.T @ stds / n) ** 0.5 + 1e-30
    return stds * probe_direction(n), SENSITIVITY_TOLERANCE * (stds + least) + 2 * ERROR_SHARE * noise


@dataclass(frozen=True)
class Extension:
    """What AGS-EKF adds. The watched quantities end with those of `limits`."""

    limits: Limits
    lowest: Vector
    highest: Vector
    weigher: Weigher
    mixed_process: Indices
    mixed_sensors: Matrix


@dataclass(frozen=True)
class Design:
    """`process` is the noise's loading, and the mean and covariance that it gives the state in one sample."""

    chart: Chart
    watched: Readout
    outputs: int
    process: tuple[Matrix, Vector, Matrix]
    sensor_mean: Vector
    sensor_cov: Matrix
    extension: Extension | None = None


class Equations:
    """`places` gives each part of a frame. Its last entry is one if the step was a usual one."""

    def __init__(self, design: Design) -> None:
        self._design, dae = design, design.chart.dynamics[0]
        n, m = dae.x.numel(), len(design.sensor_mean)
        step, x, cov = ca.SX.sym("step"), ca.SX.sym("x", n), ca.SX.sym("cov", n, n)
        share, pull = (ca.SX.sym(name, n if design.extension else 0) for name in ("share", "pull"))
        span, y = ca.SX.sym("span"), ca.SX.sym("y", m)
        self.carried, self.row = ca.vertcat(step, x, ca.vec(cov), share, pull), ca.vertcat(span, dae.u, y)

        (self.work, _, *tolerances), tried, _ = attempt(dae, n)
        self.begun = ca.vertcat(span, step, x, ca.vec(ca.SX.eye(n)))
        stds, noise = ca.sqrt(ca.fabs(ca.diag(cov))), ca.sqrt(span * design.process[2].diagonal())
        allowed = ca.fmin(ERROR_SHARE * stds + LEAST_ERROR, MOST_ERROR)
        (self.tried,) = ca.substitute([tried], tolerances, [allowed, *sensitivity_tolerance(stds, noise)])

        watched = design.chart.express(design.watched.quantities)
        slopes = jacobian(watched, dae.x)
        size = magnitude(watched, dae.f, slopes)
        linearise = ca.Function("watched", [dae.x, dae.u], [watched, slopes, size < HUGE])
        self._linearise, self._usual = lambda x: linearise(x, dae.u), self.work[0] <= 0
        F = ca.sparsify(transition(dae, ca.reshape(self.work[2 + n :], n, n)))
        parts = {"step": self.work[1]} | self._step(
            self.work[2 : 2 + n], F, algebra.symmetric(cov), share, pull, span, y
        )
        ends = np.cumsum([part.numel() for part in parts.values()]).tolist()
        self.places = {
            name: slice(end - part.numel(), end)
            for (name, part), end in zip(parts.items(), ends, strict=True)
        }
        self.frame = ca.vertcat(*(ca.vec(ca.densify(part)) for part in parts.values()), self._usual)

    def _at(self, x: ca.SX) -> tuple[ca.SX, ca.SX]:
        values, slopes, finite = self._linearise(x)
        self._usual *= finite
        return values, slopes

    def _step(
        self, x: ca.SX, F: ca.SX, before: ca.SX, share: ca.SX, pull: ca.SX, span: ca.SX, y: ca.SX
    ) -> dict[str, ca.SX]:
        design, extension, m = self._design, self._design.extension, y.numel()
        G, drift, Q = (ca.sparsify(ca.DM(part)) for part in design.process)
        x, P = x + span * drift, algebra.symmetric(F @ before @ F.T + span * Q)
        values, slopes = self._at(x)
        bounded = extension is not None and len(extension.limits.lower) > 0
        if bounded:
            share = algebra.faded(share, F, ca.densify(span * Q), P)
            x, pull, values, slopes = self._bound(x, -F @ (before @ pull), P, share, values, slopes)

        seen, R = y == y, ca.sparsify(ca.DM(design.sensor_cov))
        expected = self._reported(values)[:m, 0] + design.sensor_mean
        spread = ca.sqrt(ca.fabs(ca.sum2((slopes[:m, :] @ P) * slopes[:m, :])) + design.sensor_cov.diagonal())
        residual, mask = ca.if_else(seen, y - values[:m, 0] - design.sensor_mean, 0), ca.diag(seen)
        H, R = mask @ slopes[:m, :], mask @ R @ mask + ca.diag(1 - seen)
        D = ca.SX(m, 0)
        if extension is not None and len(extension.weigher.places):
            G = (
                G[:, extension.mixed_process.tolist()] * ca.sqrt(span)
                if len(extension.mixed_process)
                else ca.SX(x.numel(), 0)
            )
            D = ca.horzcat(H @ G, mask @ ca.sparsify(ca.DM(extension.mixed_sensors)))
        HP = H @ P
        solved, pivots = algebra.solve(algebra.symmetric(HP @ H.T + R), ca.horzcat(HP, D))
        K, weighted = solved[:, : x.numel()].T, solved[:, x.numel() :]
        reduced = P - K @ HP
        move, P = K @ residual, algebra.symmetric(reduced - (reduced @ H.T - K @ R) @ K.T)
        self._usual *= algebra.all_of(pivots > 0)
        if extension is not None and D.size2():
            effect = ca.horzcat(G, ca.SX(x.numel(), D.size2() - G.size2())) - K @ D
            information = algebra.symmetric(D.T @ weighted)
            shift, widening, regular = algebra.weigh(
                extension.weigher, effect, weighted.T @ residual, information
            )
            move, P = move + shift, algebra.symmetric(P + widening)
            self._usual *= regular * algebra.all_of(ca.diag(P) >= 0)
        if bounded:
            x, pull, values, slopes = self._bound(x, move - P @ pull, P, share, values, slopes)
        else:
            x = x + move
            values, slopes = self._at(x)
        own = slopes[: design.outputs, :]
        std = ca.sqrt(ca.fabs(ca.sum2((own @ P) * own)))
        self._usual *= magnitude(std, x) < HUGE
        carried = {"x": x, "cov": P, "share": share, "pull": pull}
        reported = {
            "mean": self._reported(values),
            "std": std,
            "expected": expected,
            "misses": y - expected,
            "spread": spread,
        }
        return carried | reported | {"values": values, "slopes": slopes.T}

    def _reported(self, values: ca.SX) -> ca.SX:
        extension, outputs = self._design.extension, values[: self._design.outputs]
        return (
            outputs if extension is None else ca.fmin(ca.fmax(outputs, extension.lowest), extension.highest)
        )

    def _bound(
        self, x: ca.SX, move: ca.SX, P: ca.SX, share: ca.SX, values: ca.SX, slopes: ca.SX
    ) -> tuple[ca.SX, ...]:
        """Make the move, and go from there to within the bounds."""
        assert self._design.extension is not None
        limits, first = self._design.extension.limits, self._design.outputs
        rows = slopes[first:, :]
        back, pull, usual = algebra.project(
            P, share, values[first:] + rows @ move, rows, limits.lower, limits.upper
        )
        x = x + move + back
        values, slopes = self._at(x)
        self._usual *= usual * algebra.feasible(values[first:], limits.lower, limits.upper)
        return x, pull, values, slopes
