"""The extended Kalman filter."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator, stds_of
from idaes_estim.estimators.kalman import INDEFINITE, Extra, Linearised
from idaes_estim.estimators.kalman_step import (
    CORRECT,
    DONE,
    INTEGRATE,
    NOT_INTEGRATED,
    NOT_POSITIVE,
    PREDICT,
    Filter,
    Noise,
    enable_loops,
    step_belief,
    write_tolerances,
)
from idaes_estim.estimators.mixtures import MixedNoise
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.integrators.system import probe_direction
from idaes_estim.uncertainty.setting import Setting


class Packing:
    """A `Filter`, and the one array in which its loops take a belief and give it back with their report."""

    def __init__(self, chart: Chart, filter: Filter, has_extra: bool) -> None:
        enable_loops(filter)
        self.chart, self.filter, self._has_extra = chart, filter, has_extra
        n, count, outputs, m = len(chart.states), filter.watched.n_values, filter.n_outputs, filter.n_sensors
        own = [n, filter.watched.n_guesses, n * n, n, n, count, count * n, n * filter.mixed.n_process]
        ends = np.cumsum([0, *own, outputs, outputs, m, m, m]).tolist()
        x, z, cov, share, pull, values, jacobian, self._loading, *report = map(slice, ends, ends[1:])
        self._gaussian, self._extra = itemgetter(x, z, cov, values, jacobian), itemgetter(share, pull)
        # The tags' means and stds, and the sensors' innovations, their stds and their expected readings.
        self.report = itemgetter(*report)
        self._blank = np.zeros(ends[-1] - (values if has_extra else share).start)
        self._values, self._jacobian, self._square, self._rows = values, jacobian, (n, n), (count, n)

    def pack(self, belief: Linearised) -> Vector:
        """With all that a prediction needs."""
        point = belief.point
        if self._has_extra:
            share, pull, _ = belief.extra
            return np.concatenate((point.x, point.z, belief.cov.ravel(), share, pull, self._blank))
        return np.concatenate((point.x, point.z, belief.cov.ravel(), self._blank))

    def pack_whole(self, belief: Linearised) -> Vector:
        packed = self.pack(belief)
        packed[self._values], packed[self._jacobian] = belief.values, belief.jacobian.ravel()
        if self._has_extra and belief.extra.loading is not None:
            packed[self._loading] = belief.extra.loading.ravel()
        return packed

    def unpack(self, packed: Vector, u: Vector, step: float, is_prediction: bool = False) -> Linearised:
        """The belief keeps views of `packed`."""
        x, z, cov, values, jacobian = self._gaussian(packed)
        extra = Extra(*self._extra(packed)) if self._has_extra else None
        if is_prediction and extra and self.filter.mixed.n_process:
            extra = extra._replace(loading=packed[self._loading].reshape(len(x), -1))
        point = Point(self.chart, x, z, u, step)
        return Linearised(point, cov.reshape(self._square), values, jacobian.reshape(self._rows), extra)


class ExtendedKalmanFilter(Estimator[Linearised]):
    """First-order filter. Of each noise it uses the overall mean and covariance, and it ignores bounds."""

    def __init__(self, model: CompiledModel, setting: Setting) -> None:
        super().__init__(model, setting)
        self._outputs, self._unsampled = len(model.tags.outputs), np.full(len(model.tags.measured), np.nan)
        self._packings: dict[Chart, Packing] = {}

    @property
    def takes_whole_steps(self) -> bool:
        """Whether `take` does what its methods do. A subclass may have changed them."""
        methods = "predict", "correct", "expected", "outputs", "is_held_back", "remark"
        return all(getattr(type(self), name).__module__.startswith(f"{__package__}.") for name in methods)

    def from_gaussian(self, point: Point, cov: Matrix) -> Linearised:
        return self.linearised(point, cov)

    def to_gaussian(self, belief: Linearised) -> tuple[Point, Matrix]:
        return belief.point, belief.cov

    def outputs(self, belief: Linearised) -> tuple[Vector, Vector]:
        return belief.values[: self._outputs], stds_of(belief.jacobian[: self._outputs], belief.cov)

    def predict(self, belief: Linearised, u: Vector, dt: float) -> Linearised:
        status, packing, packed, step, _ = self.take(INTEGRATE + PREDICT, belief, u, self._unsampled, dt)
        predicted = packing.unpack(packed, u, step, is_prediction=True)
        if status != DONE:
            # One of these two raises, and says why.
            self.process_noise.at(predicted.point)
            self.move.watched.linearize(predicted.point)
            raise EvaluationError("the variables given process noise do not determine the state here")
        return predicted

    def correct(self, belief: Linearised, y: Vector) -> Linearised:
        if np.isnan(y).all():
            return belief
        status, packing, packed, step, _ = self.take(CORRECT, belief, belief.point.u, y, 0.0)
        if status == NOT_POSITIVE:
            raise EvaluationError(INDEFINITE)
        return packing.unpack(packed, belief.point.u, step)

    def linearised(self, point: Point, cov: Matrix) -> Linearised:
        point, values, jacobian = self.move.watched.linearize(point)
        return Linearised(point, cov, values, jacobian)

    def take(
        self, stages: int, belief: Linearised, u: Vector, y: Vector, dt: float
    ) -> tuple[int, Packing, Vector, float, bool]:
        """Take some stages of a step. It returns what `step_belief` does, and the packed result."""
        point, span = belief.point, dt / self.model.sample_time
        packing = self.packing(point.chart)
        packed = packing.pack(belief) if stages & PREDICT else packing.pack_whole(belief)
        before, u, y = (
            np.ascontiguousarray(point.u, float),
            np.ascontiguousarray(u, float),
            np.ascontiguousarray(y, float),
        )
        status, step, held = step_belief(packing.filter, stages, packed, point.step, before, u, span, y)
        if status == NOT_INTEGRATED:
            # A jump, another chart, or a failure that needs its reason.
            tolerances = np.empty((3, len(point.x)))
            write_tolerances(packing.filter, belief.cov.ravel(), span, tolerances)
            probe = (tolerances[1], tolerances[2]) if self.process_noise.is_constant(point.chart) else None
            point, F = self.model.linearize_step(point, u, dt, tolerances[0], probe)
            packing = self.packing(point.chart)
            packed = np.append(packing.pack(replace(belief, point=point)), F)
            status, step, held = step_belief(
                packing.filter, stages - INTEGRATE, packed, point.step, u, u, span, y
            )
        return status, packing, packed, step, held

    def packing(self, chart: Chart) -> Packing:
        if (packing := self._packings.get(chart)) is None:
            packing = self._packings[chart] = Packing(chart, self._filter(chart), self.keeps_bounds)
        return packing

    def _filter(self, chart: Chart) -> Filter:
        model, process = self.model, self.process_noise
        given = process.distribution
        if process.is_constant(chart):
            loading, drift, state_cov = process.at(chart.anchor)
            noise = Noise(size=given.size, loading=loading, drift=drift, state_cov=state_cov)
        else:
            coordinates, stds = process.coordinates(chart)
            reading = coordinates.reading(chart)
            noise = Noise(size=given.size, mean=given.mean, cov=given.cov, coordinates=reading, stds=stds)
        return Filter(
            system=None if model.grid is not None or chart.ramps else model.system(chart),
            jumps=chart.jumps & bool(len(chart.dependent)),
            probe_direction=probe_direction(len(chart.states)),
            watched=self.move.watched.reading(chart),
            route=self.move.route(chart),
            noise=noise,
            n_sensors=len(self.sensor_mean),
            sensor_mean=self.sensor_mean,
            sensor_cov=self.sensor_cov,
            n_outputs=self._outputs,
            lowest=np.full(self._outputs, -np.inf),
            highest=np.full(self._outputs, np.inf),
            mixed=MixedNoise(size=0, n_process=0),
        )
