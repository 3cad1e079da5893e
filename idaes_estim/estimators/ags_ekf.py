"""AGS-EKF in closed form, after Valipour and Ricardez-Sandoval: bounds and mixture noise in one EKF."""

from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.ekf import ExtendedKalmanFilter
from idaes_estim.estimators.kalman import Extra, Linearised
from idaes_estim.estimators.kalman_step import Filter
from idaes_estim.estimators.mixtures import MixedNoise
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.uncertainty.correction import Mover
from idaes_estim.uncertainty.flowsheet_bounds import Bounds
from idaes_estim.uncertainty.projection import LinearBounds, project
from idaes_estim.uncertainty.setting import Setting
from idaes_estim.uncertainty.truncation import truncate_prior, truncation_table


class AbridgedGaussianSumFilter(ExtendedKalmanFilter):
    """An EKF whose belief stays within the bounds, and that weighs each component of the noise."""

    keeps_bounds = uses_mixtures = True

    def __init__(self, model: CompiledModel, setting: Setting) -> None:
        super().__init__(model, setting)
        self.move = Mover(model, self.bounds)

    def within(self, bounds: Bounds) -> Self:
        other = super().within(bounds)
        other.move, other._packings = self.move.within(bounds), {}
        return other

    def from_gaussian(self, point: Point, cov: Matrix) -> Linearised:
        near = self.linearised(point, cov)
        mean, cov, share, pull = truncate_prior(point.x, cov, self._bounds(near))
        return self._settled(near, mean, cov, Extra(share, pull))

    def outputs(self, belief: Linearised) -> tuple[Vector, Vector]:
        mean, std = super().outputs(belief)
        return self.bounds.clip(mean), std

    def is_held_back(self, belief: Linearised) -> bool:
        return any(belief.extra.pull.tolist())

    def restated(self, belief: Linearised, point: Point, cov: Matrix) -> Linearised:
        near = self.linearised(point, cov)
        # What was added is no part of the prior, and so is not truncated.
        share = belief.extra.share * np.minimum(belief.cov.diagonal() / (cov.diagonal() + 1e-300), 1.0)
        extra = Extra(share, np.zeros(len(cov)), belief.extra.loading)
        return self._settled(near, project(point.x, cov, self._bounds(near)), cov, extra)

    def _filter(self, chart: Chart) -> Filter:
        filter = super()._filter(chart)
        filter.mixed = MixedNoise.of(self.process_noise.distribution, self.setting.sensor_noise)
        filter.lowest, filter.highest = self.bounds.lowest, self.bounds.highest  # type: ignore[assignment]
        filter.truncation_table = truncation_table()  # type: ignore[assignment]
        return filter

    def _bounds(self, belief: Linearised) -> LinearBounds:
        n = self._outputs
        return LinearBounds(belief.values[n:], belief.jacobian[n:], self.bounds.lower, self.bounds.upper)

    def _settled(self, near: Linearised, mean: Vector, cov: Matrix, extra: Extra) -> Linearised:
        """The belief at that mean, or as far towards it as the model has a value."""
        if mean is near.point.x:
            return replace(near, cov=cov, extra=extra)
        with suppress(EvaluationError):
            return Linearised(*self.move(near.point, mean - near.point.x, cov, near.cov)[:4], extra)
        return replace(near, extra=extra)
