"""Telling whether a bound hides the plant: which bounds hold an estimate back, and letting them go."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.estimators.base import NEARLY, RESTING, AnyBelief, Estimator
from idaes_estim.model.blockwise import dense
from idaes_estim.model.chart import Point

GAVE_WAY = "past its bound of {:.6g}, which gave way"
HELD = "held at its bound of {:.6g}, against the evidence"

_CROSSING = 0.05  # In standard deviations.
_ROUNDING = 1e-6
_MOST_KEPT = 16


class BoundJudge:
    """Bounds are known by their places in `estimator.bounds`."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._model = estimator, estimator.model
        self._without: dict[tuple[int, ...], Estimator] = {}

    def without(self, released: tuple[int, ...]) -> Estimator:
        """The estimator with these bounds let go. It takes the same beliefs."""
        if not released:
            return self._estimator
        if released not in self._without:
            if len(self._without) > _MOST_KEPT:
                self._without.clear()
            tags = [tag for i in released for tag in self._tags[i]]
            self._without[released] = self._estimator.within(self._estimator.bounds.without(released, tags))
        return self._without[released]

    def depths(self, belief: AnyBelief) -> Vector:
        """How far each bounded quantity is inside its bounds, in standard deviations; negative outside."""
        values, stds = self._estimator.moments(belief, self._estimator.bounds.quantities)
        return self._depths(values) / (stds + self._rounding(values))

    def resting(self, belief: AnyBelief) -> set[int]:
        values, stds = self._estimator.moments(belief, self._estimator.bounds.quantities)
        near = RESTING * stds + NEARLY * np.abs(values) + self._rounding(values)
        return set(np.flatnonzero(self._depths(values) < near).tolist())

    def crossed_by_model(self, before: AnyBelief, u: Vector, dt: float, among: Collection[int]) -> set[int]:
        """The bounds that the model passes in a step from the belief `before`, with no noise or reading."""
        estimator = self._estimator
        try:
            values = estimator.bounds.quantities.values(self._model.step(estimator.point(before), u, dt))[1]
        except EvaluationError:
            return set()
        stds = estimator.moments(before, estimator.bounds.quantities)[1]
        # A wide belief, such as one that is inflated, must not hide the crossing.
        least = np.minimum(_CROSSING * stds, 1e3 * self._rounding(values)) + self._rounding(values)
        return {i for i in among if self._depths(values)[i] < -least[i]}

    def note(self, text: str, i: int, belief: AnyBelief) -> str:
        """For a status: the bound on the side where `belief` lies, in a tag's name if there is one."""
        bounds, point = self._estimator.bounds, self._estimator.point(belief)
        name, value = bounds.quantities.names[i], bounds.quantities.values(point)[1][i]
        ends = bounds.lower[i], bounds.upper[i]
        for tag in self._tags[i][:1]:
            name, value = self._model.tags.outputs[tag], self._model.tags.readout.values(point)[1][tag]
            ends = bounds.lowest[tag], bounds.highest[tag]
        return f"{name}: {text.format(min(ends, key=lambda end: abs(end - value)))}"

    def _depths(self, values: Vector) -> Vector:
        return np.minimum(values - self._estimator.bounds.lower, self._estimator.bounds.upper - values)

    def _rounding(self, values: Vector) -> Vector:
        return _ROUNDING * (np.abs(values) + self._sizes)

    @cached_property
    def _somewhere(self) -> Point:
        return self._model.nearby[-1]

    @cached_property
    def _sizes(self) -> Vector:
        return (
            abs(self._estimator.bounds.quantities.linearize_sparsely(self._somewhere)[2]).sum(axis=1) + 1e-300
        )

    @cached_property
    def _tags(self) -> list[list[int]]:
        """For each bounded quantity, the tags with a bound that are the same but for their unit."""
        bounds, tags = self._estimator.bounds, self._model.tags.readout
        _, values, jacobian = bounds.quantities.linearize_sparsely(self._somewhere)
        _, tag_values, tag_rows = tags.linearize(self._somewhere)
        found: list[list[int]] = [[] for _ in values]
        for tag in np.flatnonzero(np.isfinite(bounds.lowest) | np.isfinite(bounds.highest)).tolist():
            near = np.flatnonzero(jacobian @ tag_rows[tag])
            rows = dense(jacobian[near])
            factors = rows @ tag_rows[tag] / np.maximum(np.square(rows).sum(axis=1), 1e-300)
            apart = np.abs(factors[:, None] * rows - tag_rows[tag]).sum(axis=1)
            same = apart < _ROUNDING * np.abs(tag_rows[tag]).sum()
            for i, factor in zip(near[same].tolist(), factors[same], strict=True):
                ends = tag_values[tag] + factor * (np.array([bounds.lower[i], bounds.upper[i]]) - values[i])
                own = np.array([bounds.lowest[tag], bounds.highest[tag]])
                slack = _ROUNDING * np.abs(tag_rows[tag]).sum()
                if np.isclose(ends[np.isfinite(ends), None], own, _ROUNDING, slack).any():
                    found[i].append(tag)
        return found
