"""Maximum likelihood by damped Fisher scoring, and how well the result is determined.

A step d in a noise level multiplies its variance by 1 + 2d, since a filter is nearly linear in variances.
A faint pull towards the first guess holds whatever the data leave open.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import lsq_linear

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.studies.tuning.likelihood import Innovations, Likelihood

# The reach of that pull: in the logarithms of a noise level and the prior's, and in a parameter's stds.
_LEVEL_REACH, _PRIOR_SCALE_REACH, _PARAMETER_REACH = 4.0, 1.0, 30.0
_LEAST_STEP, _MOST_STEP = -0.48, 50.0
# In log-likelihood. One standard error is worth 0.5.
_CONVERGED, _NEARLY, _MOST_ITERATIONS = 0.01, 1.0, 60
_HALF_CHI_SQUARE_95 = 1.92


@dataclass(frozen=True)
class Fit:
    theta: Vector
    innovations: Innovations
    converged: bool


@dataclass(frozen=True)
class Search:
    """`lower` and `upper` bound θ. A parameter that is `held` is pulled by its whole prior."""

    likelihood: Likelihood
    lower: Vector
    upper: Vector
    held: Mask
    tick: Callable[[], object] | None = None

    def maximise(self, theta: Vector, refine: bool) -> Fit:
        """With `refine`, each iteration takes one more pass for each parameter."""
        innovations, damping = self.likelihood(theta), 0.0
        for _ in range(_MOST_ITERATIONS):
            if refine:
                innovations = self.likelihood.refined(theta, innovations)
            if self.tick is not None:
                self.tick()
            promised = self._step(theta, innovations, 0.0)[1]
            if promised < _CONVERGED:
                return Fit(theta, innovations, True)
            while True:
                moved, gain = self._step(theta, innovations, damping)
                if gain < _CONVERGED / 10:
                    return Fit(theta, innovations, promised < _NEARLY)
                try:
                    trial = self.likelihood(moved)
                    achieved = innovations.cost + self._pull(theta)[0] - trial.cost - self._pull(moved)[0]
                except EvaluationError:
                    achieved = -np.inf
                if achieved < gain / 4:
                    damping = max(8 * damping, 1e-3)
                elif achieved > gain / 2:
                    damping = damping / 8 if damping > 1e-6 else 0.0
                if achieved > 0:
                    theta, innovations = moved, trial
                    break
        return Fit(theta, innovations, promised < _NEARLY)

    def covariance(self, fit: Fit) -> Matrix:
        """That of θ. For the parameters it comes from the data alone."""
        precision = self._pull(fit.theta)[2]
        precision[self.likelihood.unknowns.n_levels :] *= 1e-6
        information = fit.innovations.information + np.diag(precision)
        scale = np.sqrt(information.diagonal())
        values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
        root = vectors / np.sqrt(np.maximum(values, 1e-15)) / scale[:, None]
        return root @ root.T

    def confounded(self, theta: Vector) -> Mask:
        """The pairs of parameters that take part in one change of no effect. The diagonal marks each."""
        jacobian = self.likelihood(theta).z_jacobian[:, self.likelihood.unknowns.n_levels :]
        norms = np.linalg.norm(jacobian, axis=0)
        _, strengths, directions = np.linalg.svd(np.linalg.qr(jacobian / np.maximum(norms, 1e-6), mode="r"))
        null = directions[(strengths > 1e-6).sum() :]
        return np.abs(null.T @ null) > 1e-6

    def ceiling(self, fit: Fit, i: int, error: float) -> float:
        """The upper 95% limit of a level that may be zero, from the likelihood with the others refitted.

        They are refitted by one scoring step on paper, so each trial takes one pass.
        """
        theta, best = fit.theta.copy(), fit.innovations.cost + self._pull(fit.theta)[0]
        below, below_loss = theta[i], 0.0
        theta[i] += np.log1p(4 * error) / 2
        for _ in range(14):
            lower, upper = self.lower.copy(), self.upper.copy()
            lower[i], upper[i] = theta[i] - 1e-9, theta[i] + 1e-9
            try:
                innovations = self.likelihood(theta)
            except EvaluationError:
                return np.inf
            regained = replace(self, lower=lower, upper=upper)._step(theta, innovations, 0.0)[1]
            own_pull = (theta[i] ** 2 - fit.theta[i] ** 2) / (2 * _LEVEL_REACH**2)
            loss = max(innovations.cost + self._pull(theta)[0] - own_pull - regained - best, 0.0)
            if loss > _HALF_CHI_SQUARE_95:
                share = (_HALF_CHI_SQUARE_95**0.5 - below_loss**0.5) / (loss**0.5 - below_loss**0.5)
                return float(np.log(np.exp(below) + share * (np.exp(theta[i]) - np.exp(below))))
            below, below_loss = theta[i], loss
            theta[i] += 0.5 if loss > 0.1 else 1.0
        return np.inf

    def _pull(self, theta: Vector) -> tuple[float, Vector, Vector]:
        """Its cost, gradient and curvature. On a free parameter it fades with distance."""
        unknowns = self.likelihood.unknowns
        reach = np.full(len(theta), _LEVEL_REACH)
        reach[unknowns.prior_scale], reach[unknowns.n_levels :] = _PRIOR_SCALE_REACH, _PARAMETER_REACH
        reach[self.held] = 1.0
        fading = (np.arange(len(theta)) >= unknowns.n_levels) & ~self.held
        squares, curvature = (theta / reach) ** 2, 1 / (reach**2 + fading * theta**2)
        return float(np.where(fading, np.log1p(squares), squares).sum() / 2), curvature * theta, curvature

    def _step(self, theta: Vector, innovations: Innovations, damping: float) -> tuple[Vector, float]:
        """The next θ, and the gain that the quadratic model promises there."""
        levels = self.likelihood.unknowns.n_levels
        _, pull, curvature = self._pull(theta)
        gradient, information = innovations.gradient + pull, innovations.information + np.diag(curvature)
        # A parameter goes only most of the way to a bound, where the model may have no value.
        far = 10 + 2 * np.abs(theta)
        least, most = (
            np.maximum(0.9 * (self.lower - theta), -far),
            np.minimum(0.9 * (self.upper - theta), far),
        )
        least[:levels] = np.maximum(np.expm1(2 * (self.lower - theta)[:levels]) / 2, _LEAST_STEP)
        most[:levels] = np.minimum(np.expm1(2 * (self.upper - theta)[:levels]) / 2, _MOST_STEP)
        scale = np.sqrt(information.diagonal())
        # Levels that the data hardly bear on would otherwise not be damped at all.
        damped = damping * np.maximum(1.0, (np.arange(len(theta)) < levels) * 100 / scale**2) + 1e-12
        root = np.linalg.cholesky(information / np.outer(scale, scale) + np.diag(damped))
        box = least * scale, np.maximum(most, least + 1e-12) * scale
        step = lsq_linear(root.T, -np.linalg.solve(root, gradient / scale), box, method="bvls").x / scale
        gain = -(gradient @ step + step @ information @ step / 2)
        step[:levels] = np.log1p(2 * step[:levels]) / 2
        return theta + step, float(gain)
