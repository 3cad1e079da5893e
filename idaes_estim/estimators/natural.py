"""Making a filter's large corrections in the physical variables, whatever states the compiler chose.

A gas's temperature is a curved function of its holdups. A straight move of the holdups misses the
temperature that it aims at, by far more than the error bar that it leaves.
"""

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.estimators.coordinates import complete, reach
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout

# Scaled states curve by about the square of a move. Below this share of an error bar, that does not matter.
_NEGLIGIBLE = 0.003


class NaturalMoves:
    def __init__(self, model: CompiledModel) -> None:
        self._model = model
        self._curved: dict[Chart, Readout | None] = {}

    def __call__(self, point: Point, move: Vector, cov: Matrix) -> tuple[Point, Matrix]:
        """Where `move` leads, and `cov` carried there. Both are stated in the states at `point`."""
        if (move**4 > _NEGLIGIBLE**2 * cov.diagonal()).any() and (physical := self._physical(point.chart)):
            point, values, slopes = physical.linearize(point)
            if found := reach(physical, point, values + slopes.dot(move), np.zeros(len(values))):
                change = found[1].dot(slopes)
                return found[0], change.dot(cov).dot(change.T)
        return point.moved_to(point.x + move), cov

    def _physical(self, chart: Chart) -> Readout | None:
        """None if they are linear in the states."""
        if chart not in self._curved:
            model = self._model
            physical = model.readout_of(complete(model, chart.anchor, model.readout_of(np.arange(0))))
            self._curved[chart] = None if physical.is_linear(chart) else physical
        return self._curved[chart]
