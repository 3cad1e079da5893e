"""Adaptive three-stage Radau IIA steps, for stiff systems and those with algebraic unknowns.

The error estimate is that of Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.8.
Sensitivities are those of the discrete step, by the implicit function theorem.
"""

import math
from collections.abc import Callable

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.model.dae import Dae
from idaes_estim.model.integrators.dormand_prince import SENSITIVITY_TOLERANCE, Progress, probe_direction
from idaes_estim.model.kernel import Kernel, jacobian, nonzeros
from idaes_estim.model.linear import Factoriser, Solve

_ROOT6 = math.sqrt(6)
NODES = np.array([(4 - _ROOT6) / 10, (4 + _ROOT6) / 10, 1.0])
_POWERS = np.arange(1, 4)
# From the changes at the nodes to the collocation polynomial's coefficients, and to its slopes at the nodes.
_COEFFICIENTS = np.linalg.inv(NODES[:, None] ** _POWERS)
_SLOPES = (_POWERS * NODES[:, None] ** (_POWERS - 1)) @ _COEFFICIENTS
_GAMMA = 3 + 3 ** (2 / 3) - 3 ** (1 / 3)
_ERROR_WEIGHTS = np.array([-13 - 7 * _ROOT6, -13 + 7 * _ROOT6, -1]) / 3

# Rounding in a poorly conditioned loop keeps its unknowns from converging as far as the states can.
_LOOSEST_UNKNOWN = 1e-5
_MOST_TRIES = 3000
_SMALLEST_STEP = 1e-11


def _loosened(tolerance: Vector) -> Vector:
    """The estimate is of third order and the step of fifth, so the estimate may be this much larger."""
    return 0.3 * tolerance ** (2 / 3)


class Radau:
    """Carries a `Progress` on to its end, or as far as it can go."""

    def __init__(self, dae: Dae) -> None:
        self._n = n = dae.x.numel()
        self._size = size = n + dae.z.numel()
        w, h = ca.vertcat(dae.x, dae.z), ca.SX.sym("h")
        right = ca.vertcat(dae.f, dae.g)
        slope = jacobian(right, w)
        rates = ca.Function("rates", [w, dae.u], [right, slope], {"cse": True})
        mass = ca.diagcat(ca.DM.eye(n), ca.DM(size - n, size - n))
        changes = ca.SX.sym("changes", size, 3)
        at_nodes = [rates(w + changes[:, i], dae.u) for i in range(3)]
        residual = mass @ changes @ _SLOPES.T / h - ca.hcat([value for value, _ in at_nodes])
        matrix = ca.kron(ca.DM(_SLOPES), mass) / h - ca.diagcat(*[value for _, value in at_nodes])
        self._stages = Kernel([w, dae.u, h, ca.vec(changes)], [ca.vec(residual), nonzeros(matrix)])
        self._factorise_stages = Factoriser(matrix.sparsity())
        damping = _GAMMA / h * mass - slope
        raw_error = right + mass @ changes @ _ERROR_WEIGHTS / h
        self._error = Kernel([w, dae.u, h, ca.vec(changes)], [raw_error, nonzeros(damping)])
        self._factorise_damping = Factoriser(damping.sparsity())
        self._probe = probe_direction(n)

    @np.errstate(over="ignore", invalid="ignore")  # A step that diverges is caught by its size.
    def __call__(
        self,
        progress: Progress,
        u: Vector,
        tolerance: Vector,
        stop: Callable[[Vector, Vector], bool] | None = None,
    ) -> Progress:
        """Integrate on. `stop(x, z)` is asked after each step whether to return early."""
        n, remaining, sensitivity = self._n, progress.remaining, progress.sensitivity
        w, proposed = np.concatenate([progress.x, progress.z]), max(progress.step, 1e-6)
        allowed = _loosened(tolerance)
        last: tuple[Matrix, float] | None = None
        for _ in range(_MOST_TRIES):
            if remaining <= 0 or proposed < _SMALLEST_STEP:
                break
            h = remaining / math.ceil(0.9 * remaining / proposed)
            weights = 1 / np.maximum(1, np.abs(w))
            weights[:n] /= allowed
            weights[n:] /= max(allowed.max(), _LOOSEST_UNKNOWN)
            solved = self._collocate(w, u, h, last, weights)
            if solved is None:
                proposed, last = h / 4, None
                continue
            changes, solve = solved
            size, carried = self._judge(w, u, h, changes, solve, sensitivity, weights)
            proposed = h * (min(6.0, max(0.2, 0.85 * (size + 1e-10) ** -0.25)) if size < math.inf else 0.2)
            if size <= 1:
                w, sensitivity, remaining, last = w + changes[2], carried, remaining - h, (changes, h)
                if stop is not None and stop(w[:n], w[n:]):
                    break
        return Progress(w[:n], w[n:], sensitivity, remaining, proposed)

    def _collocate(
        self, w: Vector, u: Vector, h: float, last: tuple[Matrix, float] | None, weights: Vector
    ) -> tuple[Matrix, Solve] | None:
        """The changes at the three nodes, and a solver for their Jacobian; None if Newton's method fails."""
        guess = np.zeros((3, self._size))
        if last is not None:
            guess = ((1 + NODES[:, None] * h / last[1]) ** _POWERS) @ _COEFFICIENTS @ last[0] - last[0][2]
        residual, matrix = self._stages(w, u, h, guess.ravel())
        changes = self._stages.inputs[3].reshape(3, -1)
        previous = math.inf
        for _ in range(12):
            solve = self._factorise_stages(matrix)
            if solve is None:
                return None
            step = solve(residual).reshape(3, -1)
            changes -= step
            step *= weights
            size = float(np.vdot(step, step))
            if size < 1e-2:
                return changes.copy(), solve
            if not size < previous:
                return None
            previous = size
            self._stages.run()
        return None

    def _judge(
        self,
        w: Vector,
        u: Vector,
        h: float,
        changes: Matrix,
        solve: Solve,
        sensitivity: Matrix | None,
        weights: Vector,
    ) -> tuple[float, Matrix | None]:
        """The step's error over what is allowed, and the sensitivity at its end."""
        n = self._n
        raw_error, damping = self._error(w, u, h, changes.ravel())
        damp = self._factorise_damping(damping)
        if damp is None:
            return math.inf, None

        def measure(error: Vector, weight: Vector | float) -> float:
            size = float(np.abs(error[:n] * weight).max())
            if size <= 1:
                return size
            # Modes much faster than the step die out in it, but the first estimate does not see that.
            error[n:] = 0
            return float(np.abs(damp(error * (_GAMMA / h))[:n] * weight).max())

        size = measure(damp(raw_error), weights[:n])
        if sensitivity is None or not size <= 1:
            return size, None
        forcing = np.zeros((3, self._size, n))
        forcing[:, :n] = np.multiply.outer(_SLOPES.sum(axis=1) / h, sensitivity)
        at_nodes = solve(forcing.reshape(-1, n)).reshape(3, self._size, n)[:, :n]
        before = sensitivity.dot(self._probe)
        drift = np.zeros(self._size)
        drift[:n] = (_GAMMA * before + _ERROR_WEIGHTS.dot(at_nodes.dot(self._probe) - before)) / h
        drift = damp(drift)
        drift[:n] -= before
        weight = 1 / (10 * SENSITIVITY_TOLERANCE * np.maximum(1, np.abs(before)))
        return float(np.maximum(size, measure(drift, weight))), at_nodes[2].copy()
