"""What a controller is told, from an estimator or from the true plant, whose models may not be its own."""

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.control.offset_free import Situation
from idaes_estim.errors import EvaluationError, TagError, listing
from idaes_estim.estimators.base import Estimator
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.runtime.state import Record
from idaes_estim.uncertainty.priors_and_noise import complete, reach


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
        ours = own.select([own.names.index(name) for name in shared])
        jacobian = ours.linearize(target.nearby[-1])[2]
        jacobian /= np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-300
        if not len(shared) or np.linalg.matrix_rank(jacobian[:, : target.n_states], 1e-8) < target.n_states:
            raise TagError(
                "the controller's plant has states that the other plant does not give it. "
                "Give both plants tags "
                f"for {listing(names[: target.n_states])}, or use an estimator on the controller's plant."
            )
        # Whatever is not shared, such as time or a parameter of its own, is held.
        self._held = target.readout_of(complete(target, target.start, ours))
        self._coordinates = ours + self._held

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
        now.history = record.input_history if self.source is self._target else None
        now.fitted, now.sensor_variance, now.late = fitted, noise, late
        return now

    def situation(
        self, time: float, point: Point, cov: Matrix | None, u: Vector, residual: Vector
    ) -> Situation:
        if self.source is self._target:
            return Situation(time, point, cov, u, residual)
        _, wanted, jacobian = self._theirs.linearize(point)
        start = self._target.at_time(self._target.start, time)
        ours = self._target.with_inputs(start, point.u[self._inputs])
        values = np.append(wanted, self._held.values(ours)[1])
        if (found := reach(self._coordinates, ours, values, np.zeros(len(values)))) is None:
            raise EvaluationError("the controller's plant has no state that matches the other plant's")
        ours, change = found[0], found[1][:, : len(wanted)] @ jacobian
        cov = None if cov is None else change @ cov @ change.T
        return Situation(time, ours, cov, u[self._inputs], np.append(residual, np.nan)[self._sensors])
