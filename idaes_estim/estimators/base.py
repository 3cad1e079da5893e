"""What every estimator offers. Beliefs go in and come out, and are never changed in place.

A belief holds all that an estimator carries from step to step, random state included, and is made only of
dataclasses, tuples, arrays, numbers and `Point`s. So a step can be repeated exactly, and a belief saved.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.estimators.fused.step import FusedStep
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.uncertainty.correction import Mover
from idaes_estim.uncertainty.priors_and_noise import ProcessNoise, place_prior
from idaes_estim.uncertainty.setting import Setting

Belief = TypeVar("Belief")


def spread_of(slopes: Matrix, cov: Matrix) -> Vector:
    """The standard deviation of each entry of `slopes @ x`."""
    return np.sqrt(np.abs((slopes.dot(cov) * slopes).sum(axis=1)))


class Estimator(ABC, Generic[Belief]):
    """`predict` and `correct` raise `EvaluationError` where the model cannot be evaluated."""

    def __init__(self, model: CompiledModel, setting: Setting) -> None:
        self.model, self.setting = model, setting
        self.prior = place_prior(model, setting.prior)
        self.process_noise = ProcessNoise(model, setting.process_noise)
        self.move = Mover(model)
        self.sensor_mean, self.sensor_cov = setting.sensor_noise.mean, setting.sensor_noise.cov

    def start(self) -> Belief:
        return self.from_gaussian(self.prior.point, self.prior.cov)

    def expected(self, belief: Belief) -> tuple[Vector, Vector]:
        """The mean and standard deviation of what each sensor will read, its noise included."""
        mean, std = (part[: len(self.sensor_mean)] for part in self.outputs(belief))
        return mean + self.sensor_mean, np.sqrt(std * std + self.sensor_cov.diagonal())

    @cached_property
    def fused(self) -> FusedStep | None:
        """A faster way to take the usual step, if there is one."""
        return None

    def remark(self, belief: Belief) -> tuple[bool, str] | None:
        """Whether the step that gave this belief counts as good, and what its status should add."""
        return None

    def widened(self, belief: Belief, misses: Mapping[int, float]) -> Belief | None:
        """The belief opened up to these sensors' misses, if the method has a way of its own to do that."""
        return None

    @abstractmethod
    def from_gaussian(self, point: Point, cov: Matrix) -> Belief:
        """A belief that starts afresh from these moments of x."""

    @abstractmethod
    def to_gaussian(self, belief: Belief) -> tuple[Point, Matrix]:
        """The mean and covariance of x."""

    @abstractmethod
    def predict(self, belief: Belief, u: Vector, dt: float) -> Belief:
        """x(k|k-1) from x(k-1|k-1), with `u` held for `dt`."""

    @abstractmethod
    def correct(self, belief: Belief, y: Vector) -> Belief:
        """x(k|k) from x(k|k-1). A NaN in `y` marks a sensor that was not sampled."""

    @abstractmethod
    def outputs(self, belief: Belief) -> tuple[Vector, Vector]:
        """The mean and standard deviation of each of the model's output tags."""
