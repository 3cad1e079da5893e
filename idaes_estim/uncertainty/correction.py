"""Moving a belief: in the physical variables if it goes far, and only as far as the model has a value.

A gas's temperature is a curved function of its holdups. A straight move of the holdups misses the
temperature that it aims at, by far more than the error bar that it leaves.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout
from idaes_estim.uncertainty.priors_and_noise import complete, reach

# Scaled states curve by about the square of a move. Below this share of an error bar, that does not matter.
_NEGLIGIBLE = 0.003
_MANY_UNKNOWNS = 50  # With more, each solve that fails takes longer than a usual step.
_CUT_BACKS = (0.5 ** np.arange(1, 14)).tolist()

Belief = TypeVar("Belief")


def are_long(move: Any, variances: Any) -> Any:
    """For each state, whether curvature would matter. It takes arrays or symbols."""
    return move**4 > _NEGLIGIBLE**2 * variances


class Mover:
    def __init__(self, model: CompiledModel) -> None:
        self._model = model
        self._physical: dict[Chart, Readout] = {}

    def __call__(
        self, make: Callable[[Point, Matrix], Belief], point: Point, move: Vector, cov: Matrix, before: Matrix
    ) -> Belief:
        """The belief that `make` gives after the move. A cut in it takes `cov` back towards `before`."""
        with suppress(EvaluationError):
            return make(*self._along_curve(point, move, cov))
        for share in _CUT_BACKS:
            with suppress(EvaluationError):
                return make(point.moved_to(point.x + share * move), cov + (1 - share) ** 2 * (before - cov))
        raise EvaluationError("the model cannot be evaluated where the estimate would move")

    def is_curved(self, chart: Chart) -> bool:
        """Whether the physical variables are other than linear in the states."""
        if chart not in self._physical:
            model = self._model
            physical = model.readout_of(complete(model, chart.anchor, model.readout_of(np.arange(0))))
            self._physical[chart] = physical.select([]) if physical.is_linear(chart) else physical
        return len(self._physical[chart]) > 0

    def _along_curve(self, point: Point, move: Vector, cov: Matrix) -> tuple[Point, Matrix]:
        """Where `move` leads, and `cov` carried there. Both are stated in the states at `point`."""
        if self.is_curved(point.chart) and are_long(move, cov.diagonal()).any():
            physical = self._physical[point.chart]
            point, values, jacobian = physical.linearize(point)
            # Towards a target that the model cannot take, the search would creep along the edge for long.
            patience = 1 if len(point.z) > _MANY_UNKNOWNS else 40
            if found := reach(physical, point, values + jacobian.dot(move), np.zeros(len(values)), patience):
                change = found[1].dot(jacobian)
                return found[0], change.dot(cov).dot(change.T)
        return point.moved_to(point.x + move), cov
