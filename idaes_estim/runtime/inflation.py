"""Opening up a belief that a sensor has shown to be wrong, so that the next correction can reach it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from idaes_estim.distributions import Gaussian
from idaes_estim.estimators.base import Estimator
from idaes_estim.uncertainty.priors_and_noise import ProcessNoise
from idaes_estim.uncertainty.setting import Spread, Uncertain

_UNIT = Spread(1, [(np.array([0]), Gaussian(0.0, 1.0))])


class Widener:
    """A miss may come from the measured variable alone, or from the states that are correlated with it.

    Both are allowed for. The second gets no more of the blame than the filter's own gain would give it,
    since a step of a hundred standard deviations would otherwise throw every parameter as far.
    """

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._alone: dict[int, ProcessNoise] = {}

    def __call__(self, belief: Any, misses: Mapping[int, float]) -> Any:
        estimator, model = self._estimator, self._estimator.model
        if (own := estimator.widened(belief, misses)) is not None:
            return own
        point, cov = estimator.to_gaussian(belief)
        point, _, slopes = model.tags.readout.linearize(point)
        widened = cov.copy()
        for sensor, miss in misses.items():
            h = slopes[sensor]
            if not h.any():
                continue
            if sensor not in self._alone:
                self._alone[sensor] = ProcessNoise(
                    model, Uncertain(model.tags.readout.select([sensor]), _UNIT)
                )
            alone, along = self._alone[sensor].at(point)[0][:, 0], cov.dot(h)
            variance = h.dot(along)
            share = min(variance / (variance + estimator.sensor_cov[sensor, sensor]), 0.5)
            widened += (1 - share) * miss**2 * np.outer(alone, alone)
            if variance > 0:
                widened += share * np.outer(miss * along / variance, miss * along / variance)
        return estimator.from_gaussian(point, widened)
