"""What every estimator offers. Beliefs go in and come out, and are never changed in place.

A belief holds all that an estimator carries from step to step, random state included, and is made only of
dataclasses, tuples, arrays, numbers and `Point`s. So a step can be repeated exactly, and a belief saved.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property, wraps
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.distributions.roots import square_root
from idaes_estim.errors import EstimationError, EvaluationError
from idaes_estim.model.blockwise import MOST_DENSE, AnyMatrix, dense, side_by_side
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout
from idaes_estim.uncertainty.correction import Mover
from idaes_estim.uncertainty.flowsheet_bounds import Bounds, bounds_for
from idaes_estim.uncertainty.priors_and_noise import ProcessNoise, place_prior
from idaes_estim.uncertainty.setting import Setting

Belief = TypeVar("Belief")
# The belief of whichever estimator is at hand. Only that estimator may look inside it.
AnyBelief = Any


# Process noise is added at the end of a step, so a gap of more samples than this is crossed in parts.
LONGEST_STRIDE, _MOST_STRIDES = 100, 200


# An estimate rests on a bound if it is within so many standard deviations, since a truncated belief has its
# mean about one inside; or within this share of its value, since samples are put a little inside.
RESTING, NEARLY = 1.3, 1e-3
# A variance may be below zero by this share of its terms.
_ROUNDING = 1e-6


def strides(dt: float, sample_time: float) -> int:
    return min(math.ceil(dt / (LONGEST_STRIDE * sample_time)), _MOST_STRIDES)


def stds_of(jacobian: Matrix, cov: Matrix) -> Vector:
    """The standard deviation of each entry of `jacobian @ x`."""
    return np.sqrt(np.abs((jacobian.dot(cov) * jacobian).sum(axis=1)))


def _failing_plainly(method: Callable[..., Belief]) -> Callable[..., Belief]:
    @wraps(method)
    def guarded(*arguments: Any, **options: Any) -> Belief:
        try:
            return method(*arguments, **options)
        except np.linalg.LinAlgError as error:
            raise EvaluationError(f"{method.__qualname__} met NumPy's error '{error}'") from error

    return guarded


class Estimator(ABC, Generic[Belief]):
    """The base class of every estimator. Give your own subclass to `ie.EstimatorBlock`, or to `ie.compare`.

    Write `predict` and `correct`, and say what a belief means with one of two pairs: `to_gaussian` and
    `from_gaussian` for a covariance, or `to_factor` and `from_factor` for a root of one, which may have few
    columns or be sparse. All else has a default. Keyword arguments of `__init__` are the method's options.

    Raise `EvaluationError` where a step cannot be made. The runner then keeps the last good belief.
    The manual's page "Writing your own estimator" has a whole example.

    Example::

        class MyFilter(ie.Estimator):
            def from_gaussian(self, point, cov): ...
            def to_gaussian(self, belief): ...
            def predict(self, belief, u, dt): ...
            def correct(self, belief, y): ...
    """

    keeps_bounds: ClassVar[bool] = False  # Whether its estimates stay within `self.bounds`.
    uses_mixtures: ClassVar[bool] = False  # Whether it uses more of the noise than its mean and covariance.
    inflates_itself: ClassVar[bool] = False  # Whether its error bars follow the evidence in a way of its own.
    has_covariance: bool = True  # Whether `to_gaussian` is cheap, and loses little of a belief.

    def __init_subclass__(cls, **options: Any) -> None:
        """A singular matrix fails one step, and not the whole run."""
        super().__init_subclass__(**options)
        for name in {"predict", "correct"} & vars(cls).keys():
            setattr(cls, name, _failing_plainly(getattr(cls, name)))

    def __init__(self, model: CompiledModel, setting: Setting) -> None:
        kind = type(self)
        self.is_factored = kind.to_factor is not Estimator.to_factor
        for way in ("to", "from"):
            pair = f"{way}_gaussian", f"{way}_factor"
            if all(getattr(kind, name) is getattr(Estimator, name) for name in pair):
                raise EstimationError(f"{kind.__name__} must have a method {pair[0]} or {pair[1]}.")
        # Whether the runner and its checkpoints must do without any dense matrix of states by states.
        self.avoids_covariance = self.is_factored and len(model.start.x) > MOST_DENSE
        if self.avoids_covariance:
            self.has_covariance = False
        self.model, self.setting = model, setting
        self.prior = place_prior(model, setting.prior)
        self.process_noise = ProcessNoise(model, setting.process_noise)
        self.move = Mover(model)
        self.sensor_mean, self.sensor_cov = setting.sensor_noise.mean, setting.sensor_noise.cov
        self.sensor_std = np.sqrt(self.sensor_cov.diagonal())

    @cached_property
    def bounds(self) -> Bounds:
        return bounds_for(self.model, self.setting.limits)

    def within(self, bounds: Bounds) -> Self:
        """This estimator with other values for its bounds. It takes the same beliefs."""
        other = copy(self)
        other.bounds = bounds
        return other

    def is_held_back(self, belief: Belief) -> bool:
        """A quick test of whether a bound may be keeping the estimate from where it would go."""
        mean, std = self.outputs(belief)
        depths = np.minimum(mean - self.bounds.lowest, self.bounds.highest - mean)
        return bool((depths <= RESTING * std + NEARLY * np.abs(mean)).any())

    def point(self, belief: Belief) -> Point:
        """The mean."""
        return (self.to_factor if self.is_factored else self.to_gaussian)(belief)[0]

    def covariance_times(self, belief: Belief, vectors: Matrix) -> Matrix:
        """The covariance of x, times a vector or the columns of a matrix."""
        if self.is_factored:
            root = self.to_factor(belief)[1]
            return root @ (root.T @ vectors)
        return self.to_gaussian(belief)[1].dot(vectors)

    def moments(self, belief: Belief, quantities: Readout) -> tuple[Vector, Vector]:
        """The mean and standard deviation of any quantities."""
        if self.is_factored:
            point, root = self.to_factor(belief)
            _, values, sensitivity = quantities.linearize_sparsely(point)
            return values, np.sqrt(((sensitivity @ root) ** 2).sum(axis=1))
        point, cov = self.to_gaussian(belief)
        _, values, jacobian = quantities.linearize(point)
        variances = (jacobian.dot(cov) * jacobian).sum(axis=1)
        if (variances < -_ROUNDING * (jacobian**2).dot(np.abs(cov.diagonal()))).any():
            raise EvaluationError("the covariance gives a negative variance")
        return values, np.sqrt(np.abs(variances))

    def disturbed(self, belief: Belief, loading: AnyMatrix) -> Belief:
        """The belief after x gains `loading @ e`, with e standard normal. It may be sparse if factored."""
        if self.is_factored:
            point, root = self.to_factor(belief)
            return self.from_factor(point, side_by_side([root, loading]))
        point, cov = self.to_gaussian(belief)
        return self.restated(belief, point, cov + dense(loading @ loading.T))

    def restated(self, belief: Belief, point: Point, cov: Matrix) -> Belief:
        """The belief with other moments. Unlike `from_gaussian`, it may keep what else it has learnt."""
        return self.from_gaussian(point, cov)

    def restarted(self, belief: Belief, point: Point, with_prior: bool = False) -> Belief:
        """A fresh belief about `point`, as uncertain as this one, or as this one and the prior together."""
        if self.is_factored:
            roots = [self.to_factor(belief)[1], *([self.prior.root] if with_prior else [])]
            return self.from_factor(point, side_by_side(roots))
        cov = self.to_gaussian(belief)[1]
        return self.from_gaussian(point, cov + self.prior.cov if with_prior else cov)

    def start(self) -> Belief:
        """The belief before any sample."""
        if self.is_factored:
            return self.from_factor(self.prior.point, self.prior.root)
        return self.from_gaussian(self.prior.point, self.prior.cov)

    def expected(self, belief: Belief) -> tuple[Vector, Vector]:
        """The mean and standard deviation of what each sensor will read, its noise included."""
        mean, std = (part[: len(self.sensor_mean)] for part in self.outputs(belief))
        return mean + self.sensor_mean, np.sqrt(std * std + self.sensor_cov.diagonal())

    def remark(self, belief: Belief) -> tuple[bool, str] | None:
        """Whether the step that gave this belief counts as good, and what its status should add."""
        return None

    def inflated(self, belief: Belief, innovations: Mapping[int, float]) -> Belief | None:
        """The belief opened up to these sensors' innovations, if the method has its own way."""
        return None

    def from_gaussian(self, point: Point, cov: Matrix) -> Belief:
        """A belief that starts afresh from these moments of x."""
        return self.from_factor(point, square_root(cov))

    def to_gaussian(self, belief: Belief) -> tuple[Point, Matrix]:
        """The mean and covariance of x."""
        point, root = self.to_factor(belief)
        return point, dense(root @ root.T)

    def from_factor(self, point: Point, root: AnyMatrix) -> Belief:
        """As `from_gaussian`, for the covariance `root @ root.T`. The root has any number of columns."""
        return self.from_gaussian(point, dense(root @ root.T))

    def to_factor(self, belief: Belief) -> tuple[Point, AnyMatrix]:
        """The mean of x, and a root of its covariance with a row for each entry of x."""
        point, cov = self.to_gaussian(belief)
        return point, square_root(cov)

    @abstractmethod
    def predict(self, belief: Belief, u: Vector, dt: float) -> Belief:
        """x(k|k-1) from x(k-1|k-1), with `u` held for `dt`."""

    @abstractmethod
    def correct(self, belief: Belief, y: Vector) -> Belief:
        """x(k|k) from x(k|k-1). A NaN in `y` marks a sensor that was not sampled."""

    def outputs(self, belief: Belief) -> tuple[Vector, Vector]:
        """The mean and standard deviation of each of the model's output tags."""
        return self.moments(belief, self.model.tags.readout)
