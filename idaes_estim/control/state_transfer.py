"""What a controller is told, from an estimator or from the true plant, whose models may not be its own."""

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.offset_free import Situation
from idaes_estim.errors import TagError, listing
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.runtime.state import Record


def places_of(wanted: list[str], known: list[str], problem: str) -> np.ndarray:
    """`problem` ends the message for names that are not known."""
    missing = [name for name in wanted if name not in known]
    if missing:
        raise TagError(f"{listing(missing)} {problem}")
    return np.array([known.index(name) for name in wanted], dtype=int)


class Feedback:
    """States are matched by their names in the flowsheets, or else by the tags that they have."""

    def __init__(self, source: CompiledModel, target: CompiledModel, with_parameters: bool = True) -> None:
        self.source, self._target = source, target
        if source is target:
            return
        self._inputs = places_of(
            target.tags.inputs, source.tags.inputs, "is an input for the controller alone."
        )
        self._sensors = [
            source.tags.measured.index(t) if t in source.tags.measured else -1 for t in target.tags.measured
        ]
        known = source.everything + source.tags.readout
        names = target.state_names(target.start.chart)
        shared = [tag for tag in target.tags.outputs if tag in source.tags.outputs]
        if set(names[: target.n_states]) <= set(source.variables.names):
            shared = names[: target.n_states] + [tag for tag in target.tags.parameters if tag in shared]
        if not with_parameters:
            shared = [name for name in shared if name not in target.tags.parameters]
        own = target.everything + target.tags.readout
        self._theirs = known.select([known.names.index(name) for name in shared])
        self._ours = own.select([own.names.index(name) for name in shared])
        self._norms = np.linalg.norm(self._ours.linearize(target.start)[2], axis=1) + 1e-300
        slopes = self._ours.linearize(target.nearby[-1])[2] / self._norms[:, None]
        if not len(shared) or np.linalg.matrix_rank(slopes[:, : target.n_states], 1e-8) < target.n_states:
            raise TagError(
                "the controller's plant has states that the other plant does not give it. "
                "Give both plants tags "
                f"for {listing(names[: target.n_states])}, or use an estimator on the controller's plant."
            )

    def from_record(self, estimator: Estimator, record: Record, time: float, u: Vector) -> Situation:
        hedged = record.cover and record.cover.hedged
        point, cov = estimator.to_gaussian(record.belief if hedged is None else hedged)
        count = len(estimator.sensor_mean)
        residual = np.full(count, np.nan)
        if record.expected is not None:
            residual = record.innovation + record.expected - estimator.sensor_mean - record.mean[:count]
        for sample in record.late:
            residual[sample.sensor] = np.nan
        now = self.situation(time, point, cov, np.where(np.isnan(u), point.u, u), residual)
        fitted, noise, late = (
            record.mean[:count] + estimator.sensor_mean,
            estimator.sensor_cov.diagonal(),
            record.late,
        )
        if self.source is not self._target:
            fitted, noise = (np.append(part, np.nan)[self._sensors] for part in (fitted, noise))
            late = [
                s._replace(sensor=self._sensors.index(s.sensor)) for s in late if s.sensor in self._sensors
            ]
        now.fitted, now.sensor_variance, now.late = fitted, noise, late
        return now

    def situation(
        self, time: float, point: Point, cov: Matrix | None, u: Vector, residual: Vector
    ) -> Situation:
        if self.source is self._target:
            return Situation(time, point, cov, u, residual)
        _, wanted, their_slopes = self._theirs.linearize(point)
        start = self._target.at_time(self._target.start, time)
        ours = self._target.with_inputs(start, point.u[self._inputs])
        for _ in range(20):
            ours, values, slopes = self._ours.linearize(ours)
            slopes = self._target.without_time(slopes)
            inverse = np.linalg.pinv(slopes / self._norms[:, None], 1e-10) / self._norms
            step = inverse @ (wanted - values)
            if np.abs(step).max() < 1e-12:
                break
            ours = ours.moved_to(ours.x + step)
        change = inverse @ their_slopes
        cov = None if cov is None else change @ cov @ change.T
        return Situation(time, ours, cov, u[self._inputs], np.append(residual, np.nan)[self._sensors])
