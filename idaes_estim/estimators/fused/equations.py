"""The three functions of a fused step: begin, try a step of the integrator, and finish.

A row of data is (dt in samples, u, y). A frame is all that a step gives, and starts with what the next needs.
Matrices are multiplied whole, and the work on single numbers is done `by_entry`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import casadi as ca
import numpy as np

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.estimators.fused import algebra
from idaes_estim.estimators.fused.dormand_prince import DormandPrince
from idaes_estim.estimators.mixtures import Weigher
from idaes_estim.estimators.tolerances import sensitivity_tolerance, state_tolerance
from idaes_estim.model.chart import Chart
from idaes_estim.model.dae import HUGE, magnitude
from idaes_estim.model.kernel import by_entry, jacobian, only_if, parts
from idaes_estim.model.readout import Readout
from idaes_estim.uncertainty.correction import are_long
from idaes_estim.uncertainty.setting import Limits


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
    curved: bool  # Whether a long move is not a straight one.
    extension: Extension | None
    fastest_rate: float


class Equations:
    """`places` gives each part of a frame. Its last entry is one if the step was a usual one."""

    def __init__(self, design: Design) -> None:
        self._design, dae = design, design.chart.dynamics[0]
        n, method = dae.x.numel(), DormandPrince(dae, dae.x.numel())
        extra = n if design.extension else 0
        carried_sizes, row_sizes = [1, n, n * n, extra, extra], [1, dae.u.numel(), len(design.sensor_mean)]
        self.work, self.tried = method.attempt()
        self.carried, self.row = ca.MX.sym("carried", sum(carried_sizes)), ca.MX.sym("row", sum(row_sizes))

        def begin(carried: ca.SX, row: ca.SX) -> list[ca.SX]:
            (step, x, cov, *_), (span, u, _) = parts(carried, carried_sizes), parts(row, row_sizes)
            stds, noise = ca.sqrt(ca.fabs(cov[:: n + 1])), ca.sqrt(span * design.process[2].diagonal())
            allowed = state_tolerance(stds)
            return [method.begin(span, step, x, u, allowed, *sensitivity_tolerance(stds, noise))]

        (self.begun,) = by_entry(begin, self.carried, self.row)

        watched = design.chart.express(design.watched.quantities)
        slopes = jacobian(watched, dae.x)
        finite = magnitude(watched, dae.f, slopes) < HUGE
        self._linearise = ca.Function("watched", [dae.x, dae.u], [watched, slopes, finite], {"cse": True})
        remaining, step, x, F, _ = parts(self.work, [1, 1, n, n * n, self.work.numel() - 2 - n - n * n])
        _, _, cov, share, pull = parts(self.carried, carried_sizes)
        span, self._u, y = parts(self.row, row_sizes)
        self._usual = [remaining <= 0]
        frame = {"step": step} | self._step(
            x, ca.reshape(F, n, n), ca.reshape(cov, n, n), share, pull, span, y
        )
        ends = np.cumsum([part.numel() for part in frame.values()]).tolist()
        self.places = {
            name: slice(end - part.numel(), end)
            for (name, part), end in zip(frame.items(), ends, strict=True)
        }
        self.frame = ca.veccat(*map(ca.densify, frame.values()), ca.mmin(ca.vcat(self._usual)))

    def _at(self, x: ca.MX) -> tuple[ca.MX, ca.MX]:
        values, slopes, finite = self._linearise(x, self._u)
        self._usual.append(finite)
        return values, slopes

    def _checked(self, function: Callable[..., Sequence[ca.SX]], *arguments: ca.MX) -> list[ca.MX]:
        """For a function whose last result says whether the step is still a usual one."""
        *results, usual = by_entry(function, *arguments)
        self._usual.append(usual)
        return results

    def _step(
        self, x: ca.MX, F: ca.MX, before: ca.MX, share: ca.MX, pull: ca.MX, span: ca.MX, y: ca.MX
    ) -> dict[str, ca.MX]:
        design, extension, m = self._design, self._design.extension, y.numel()
        _, drift, Q = design.process
        x, P = x + span * drift if drift.any() else x, ca.mac(F @ before, F.T, span * Q)
        values, slopes = self._at(x)
        bounded = extension is not None and len(extension.limits.lower) > 0
        if bounded:
            share = algebra.faded(share, F, span * Q.diagonal(), ca.diag(P))
            x, pull, values, slopes = self._bound(x, -(F @ (before @ pull)), P, share, values, slopes)

        H, R = slopes[:m, :], design.sensor_cov
        HP = H @ P
        expected, misses, spread, residual, whitener = self._checked(
            self._sense, y, values, ca.mac(HP, H.T, R)
        )
        K = (whitener @ HP).T @ whitener
        reduced = P - K @ HP
        move, P = K @ residual, reduced - (reduced @ H.T - K @ R) @ K.T
        if extension is not None and len(extension.weigher.places):
            shift, widening = self._weigh(extension, span, H, K, whitener, residual)
            move, P = move + shift, P + widening
            self._usual.append(ca.mmin(ca.diag(P)) >= 0)
        P = (P + P.T) * 0.5
        if bounded:
            x, pull, values, slopes = self._bound(x, move - P @ pull, P, share, values, slopes)
        else:
            x = self._moved(x, move, P)
            values, slopes = self._at(x)
        mean, std = self._checked(self._report, x, P, values, slopes)
        carried = {"x": x, "cov": P, "share": share, "pull": pull}
        reported = {"mean": mean, "std": std, "expected": expected, "misses": misses, "spread": spread}
        return carried | reported | {"values": values, "slopes": slopes.T}

    def _moved(self, x: ca.MX, move: ca.MX, P: ca.MX) -> ca.MX:
        if self._design.curved:
            self._usual.append(1 - ca.mmax(are_long(move, ca.diag(P))))
        return x + move

    def _sense(self, y: ca.SX, values: ca.SX, S: ca.SX) -> list[ca.SX]:
        """A sensor that was not sampled gets no residual, and a zero column in the whitener."""
        mean, seen = self._design.sensor_mean, ca.fabs(y) < ca.inf  # CasADi takes `y == y` for true.
        expected = self._clipped(values)[: len(mean), 0] + mean
        residual, mask = ca.if_else(seen, y - values[: len(mean), 0] - mean, 0), ca.diag(seen)
        whitener, pivots = algebra.whitener(mask @ S @ mask + ca.diag(1 - seen))
        spread = ca.sqrt(ca.fabs(ca.diag(S)))
        return [
            expected,
            y - expected,
            spread,
            residual,
            ca.densify(whitener @ mask),
            algebra.all_of(pivots > 0),
        ]

    def _weigh(
        self, extension: Extension, span: ca.MX, H: ca.MX, K: ca.MX, whitener: ca.MX, residual: ca.MX
    ) -> list[ca.MX]:
        """What the mixtures add to the move and to the covariance."""
        G = self._design.process[0][:, extension.mixed_process]
        sensors = np.hstack([np.zeros((H.size1(), G.shape[1])), extension.mixed_sensors])
        G = ca.sqrt(span) * np.pad(G, ((0, 0), (0, extension.mixed_sensors.shape[1])))
        D = ca.mac(H, G, sensors)
        white, effect = whitener @ D, G - K @ D
        score, information = white.T @ (whitener @ residual), white.T @ white
        shift, spread = self._checked(partial(algebra.weigh, extension.weigher), score, information)
        return [effect @ shift, effect @ spread @ effect.T]

    def _report(self, x: ca.SX, P: ca.SX, values: ca.SX, slopes: ca.SX) -> list[ca.SX]:
        own = slopes[: self._design.outputs, :]
        std = ca.sqrt(ca.fabs(algebra.variances(own, P)))
        return [self._clipped(values), std, magnitude(std, x) < HUGE]

    def _clipped(self, values: ca.SX) -> ca.SX:
        extension, outputs = self._design.extension, values[: self._design.outputs]
        return outputs if extension is None else algebra.clip(outputs, extension.lowest, extension.highest)

    def _bound(
        self, x: ca.MX, move: ca.MX, P: ca.MX, share: ca.MX, values: ca.MX, slopes: ca.MX
    ) -> tuple[ca.MX, ...]:
        """Make the move, and go from there to within the bounds."""
        assert self._design.extension is not None
        limits, first = self._design.extension.limits, self._design.outputs
        bounds = algebra.Bounds(limits.lower, limits.upper)
        rows = slopes[first:, :]
        moved = values[first:] + rows @ move
        limit, violated = self._checked(bounds.inspect, ca.diag(P), share, moved, rows)
        back, pull, spoilt = only_if(violated, bounds.project, P, moved, rows, limit)
        x = self._moved(x, move + back, P)
        values, slopes = self._at(x)
        self._checked(lambda values, spoilt: [bounds.hold(values[first:]) * (1 - spoilt)], values, spoilt)
        return x, pull, values, slopes
