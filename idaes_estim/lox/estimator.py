"""The observer as an `Estimator`. The model is evaluated only on request, to place the tags in it."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import Estimator
from idaes_estim.lox.observer import Observer, State
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.uncertainty.setting import Setting


class LearnedObserver(Estimator[State]):
    """The model's tags are among the observer's, in any order."""

    has_covariance = False
    inflates_itself = True

    def __init__(self, model: CompiledModel, setting: Setting, observer: Observer) -> None:
        super().__init__(model, setting)
        self._observer, tags, names = observer, model.tags, observer.names
        self._inputs = np.array([tags.inputs.index(tag) for tag in names.inputs], dtype=int)
        self._sensors = np.array([tags.measured.index(tag) for tag in names.measured])
        self._sensors_back = np.argsort(self._sensors)
        self._outputs = np.array([names.tags.index(tag) for tag in tags.outputs])
        # States that the tags leave open were learned too, under the flowsheet's own names.
        variables = model.variables.names
        extras = [name for name in names.tags if name in variables and name not in tags.outputs]
        self._placed = tags.readout + model.readout_of(
            np.array([variables.index(n) for n in extras], dtype=int)
        )
        self._learned = np.array([names.tags.index(name) for name in self._placed.names])

    def from_gaussian(self, point: Point, cov: Matrix) -> State:
        """A cold start, since the filter's state cannot be told from the plant's."""
        sensors = self.model.tags.readout.values(point)[1][self._sensors]
        return self._observer.start(sensors, point.u[self._inputs])

    def predict(self, belief: State, u: Vector, dt: float) -> State:
        return self._observer.predict(belief, u[self._inputs], dt / self.model.sample_time)

    def expected(self, belief: State) -> tuple[Vector, Vector]:
        mean, std = self._observer.expected(belief)
        return mean[self._sensors_back], std[self._sensors_back]

    def correct(self, belief: State, y: Vector) -> State:
        return self._observer.correct(belief, y[self._sensors])

    def outputs(self, belief: State) -> tuple[Vector, Vector]:
        mean, std = self._observer.outputs(belief)
        return mean[self._outputs], std[self._outputs]

    def remark(self, belief: State) -> tuple[bool, str] | None:
        notes = self._observer.notes(belief)
        return (True, notes.removeprefix("; ")) if notes else None

    def inflated(self, belief: State, innovations: Mapping[int, float]) -> State:
        return self._observer.conceding(
            belief, {int(self._sensors_back[i]): innovation for i, innovation in innovations.items()}
        )

    def to_gaussian(self, belief: State) -> tuple[Point, Matrix]:
        """The state that fits the learned tags best, by their error bars. The prior settles the rest."""
        target, std = (part[self._learned] for part in self._observer.outputs(belief))
        std = np.maximum(std, 1e-9 * np.abs(target) + 1e-30)
        start, root = (
            self.prior.point,
            np.linalg.cholesky(self.prior.cov + 1e-12 * np.eye(len(self.prior.cov))),
        )
        # So weak a pull that it moves nothing which the tags determine.
        pull = 1e-3 * np.linalg.inv(root)

        def misfit(point: Point) -> tuple[Point, Vector, Matrix]:
            point, values, jacobian = self._placed.linearize(point)
            residual = np.append((target - values) / std, pull @ (start.x - point.x))
            return point, residual, np.vstack([jacobian / std[:, None], pull])

        u = np.empty(len(self._inputs))
        u[self._inputs] = belief.u
        try:
            point, residual, jacobian = misfit(Point(start.chart, start.x, start.z, u))
        except EvaluationError:
            point, residual, jacobian = misfit(start)
        for _ in range(50):
            step = np.linalg.lstsq(jacobian, residual)[0]
            if np.linalg.norm(jacobian @ step) < 1e-3:
                break
            for damping in 0.5 ** np.arange(12):
                with suppress(EvaluationError):
                    trial = misfit(point.moved_to(point.x + damping * step))
                    if trial[1] @ trial[1] < residual @ residual:
                        point, residual, jacobian = trial
                        break
            else:
                break
        by_tags, by_prior = np.hsplit(np.linalg.pinv(jacobian), [len(target)])
        correlation = self._observer.calibration.correlation[np.ix_(self._learned, self._learned)]
        return point, by_tags @ correlation @ by_tags.T + 1e-6 * by_prior @ by_prior.T
