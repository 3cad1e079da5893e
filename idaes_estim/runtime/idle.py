"""Keeping parameters still while the plant is idle.

A filter linearises at its own noisy estimate, and so sees a parameter at work where nothing moves. Over hours
it drifts and grows sure. A plant at rest shows only the combinations of parameters that shift its steady
state. So every so often the others are put back to what was known when it came to rest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import null_space

from idaes_estim.arrays import Indices, Matrix, Vector
from idaes_estim.distributions.roots import square_root
from idaes_estim.estimators.base import AnyBelief, Estimator
from idaes_estim.model.chart import Point
from idaes_estim.records import stored_as

WINDOW = 100  # In rows.

# In standard deviations of a sensor's noise, and as a share of an input: what still counts as rest.
_SCATTER, _SHIFT, _INPUT_SHIFT = 2.0, 3.0, 0.02
# A sensitivity is real if it is this many times what the estimate's own error would give it.
_SIGNIFICANT, _PROBES = 4.0, 2
_NEGLIGIBLE = 0.05


@stored_as("rest")
class Rest(NamedTuple):
    """The readings and inputs at which the plant may have come to rest, and the parameters at that time."""

    time: float
    readings: Vector
    inputs: Vector
    mean: Vector
    cov: Matrix


class IdleGuard:
    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._model = estimator, estimator.model
        variables = self._model.variables
        self._parameters = variables.parameters[: len(variables.parameters) - variables.timed]
        self.is_needed = len(self._parameters) > 0 and estimator.has_covariance

    def __call__(
        self,
        estimator: Estimator,
        belief: AnyBelief,
        rest: Rest | None,
        time: float,
        inputs: Sequence[Any],
        readings: Sequence[Any],
    ) -> tuple[AnyBelief, Rest]:
        """The belief to go on from, given the last rows' inputs and readings."""
        point, cov = self._estimator.to_gaussian(belief)
        places = np.flatnonzero(np.isin(point.chart.states, self._parameters))
        scale, both = point.chart.scale[places], np.ix_(places, places)
        levels, scatter = _robust_moments(np.array(readings))
        moves = np.array(inputs).reshape(len(inputs), -1)
        if rest is None or not self._is_at(rest, levels, scatter, moves):
            return belief, Rest(
                time, levels, point.u, point.x[places] * scale, cov[both] * np.outer(scale, scale)
            )

        _, drift, noise = self._estimator.process_noise.at(point)
        samples = (time - rest.time) / self._model.sample_time
        mean = rest.mean / scale + samples * drift[places]
        then = rest.cov / np.outer(scale, scale) + samples * noise[both]
        seen = self._seen_at_rest(point, cov, noise, places, square_root(then))
        gain = then @ seen.T @ np.linalg.pinv(seen @ then @ seen.T, hermitian=True)
        shift = mean + gain @ seen @ (point.x[places] - mean) - point.x[places]
        change = then - gain @ seen @ (then - cov[both]) @ seen.T @ gain.T - cov[both]
        variances = cov[both].diagonal()
        if (shift**2 <= _NEGLIGIBLE**2 * variances).all() and (
            change.diagonal() <= _NEGLIGIBLE * variances
        ).all():
            return belief, rest
        # The states keep their distribution given the parameters.
        follow = cov[:, places] @ _inverse(cov[both])
        moved = point.moved_to(point.x + follow @ shift)
        return estimator.restated(belief, moved, cov + follow @ change @ follow.T), rest

    def _is_at(self, rest: Rest, levels: Vector, scatter: Vector, inputs: Matrix) -> bool:
        noise = self._estimator.sensor_std
        moved = (scatter > _SCATTER * noise) | (np.abs(levels - rest.readings) > _SHIFT * noise)
        return (
            not moved.any() and not (np.abs(inputs - rest.inputs) > _INPUT_SHIFT * np.abs(rest.inputs)).any()
        )

    def _seen_at_rest(
        self, point: Point, cov: Matrix, noise: Matrix, places: Indices, root: Matrix
    ) -> Matrix:
        """Rows of the combinations of parameters that the sensors of a plant at rest determine."""
        model, sensor_std = self._model, self._estimator.sensor_std
        states = np.flatnonzero(~np.isin(point.chart.states, model.variables.parameters))
        floor = 1e-3 * np.sqrt(np.abs(cov.diagonal())) + 1e-12
        weights = 1 / np.append((np.sqrt(noise.diagonal()) + floor)[states], sensor_std)

        def conditions(at: Point) -> Matrix:
            """How a change of x upsets the steady state, and what the sensors read."""
            transition = model.linearize_step(at, at.u, model.sample_time, np.full(len(at.x), 1e-7))[1]
            sensors = model.tags.readout.linearize(at)[2][: len(sensor_std)]
            return weights[:, None] * np.vstack([(transition - np.eye(len(at.x)))[states], sensors])

        here = conditions(point)
        # What no change of the states can make up for.
        telling = null_space(here[:, states].T).T
        effects = telling @ here[:, places] @ root
        _, strengths, directions = np.linalg.svd(effects, full_matrices=False)
        given = square_root(cov - cov[:, places] @ _inverse(cov[np.ix_(places, places)]) @ cov[places])
        errors = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, len(cov))) @ given.T
        wobble = [
            np.linalg.norm(
                telling
                @ (conditions(point.moved_to(point.x + error)) - here)[:, places]
                @ root
                @ directions.T,
                axis=0,
            )
            for error in errors
        ]
        real = strengths > _SIGNIFICANT * np.max(wobble, axis=0) + 1e-9 * strengths.max(initial=0.0)
        return (effects @ directions[real].T).T @ telling @ here[:, places] / strengths[real, None] ** 2


def _inverse(cov: Matrix) -> Matrix:
    stds = np.sqrt(np.abs(cov.diagonal())) + 1e-150
    return np.linalg.pinv(cov / np.outer(stds, stds), 1e-12, hermitian=True) / np.outer(stds, stds)


def _robust_moments(readings: Matrix) -> tuple[Vector, Vector]:
    """Each column's median, and a standard deviation that spikes do not move. NaN where there is none."""
    quantiles = [
        np.quantile(column[np.isfinite(column)], [0.07, 0.5, 0.93])
        if np.isfinite(column).any()
        else [np.nan] * 3
        for column in readings.T
    ]
    low, median, high = np.array(quantiles).reshape(-1, 3).T
    return median, (high - low) / 3
