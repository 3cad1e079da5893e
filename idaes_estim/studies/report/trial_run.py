"""A trial run with moving inputs, linearised at each step. At rest, much that sensors can see is hidden."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Point
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.readout import Readout

USUAL_MOVE = 0.05


@dataclass(frozen=True)
class Visit:
    """The Jacobians at one point of the trial run: of the step to it, and of the watched quantities."""

    point: Point
    transition: Matrix
    jacobian: Matrix


def input_ranges(model: CompiledModel, given: Mapping[str, tuple[float, float]]) -> Matrix:
    """A row of lows and a row of highs: those given, or else either side of the flowsheet's values."""
    ranges = np.empty((2, len(model.tags.inputs)))
    for i, (tag, value) in enumerate(zip(model.tags.inputs, model.start.u.tolist(), strict=True)):
        lower, upper = model.tags.bounds[tag]
        size = abs(value) or (10 * (upper - lower) if np.isfinite(upper - lower) else 1.0)
        ranges[:, i] = given.get(
            tag, (max(lower, value - USUAL_MOVE * size), min(upper, value + USUAL_MOVE * size))
        )
    return ranges


def probe(
    model: CompiledModel, watched: Readout, spans: Vector, ranges: Matrix, hold: int, tolerance: float
) -> Iterator[Visit]:
    """The start, and the end of each span of samples, for as long as the model can be followed.

    The inputs take new levels every `hold` spans.
    """
    rest = model.start.u
    shares = np.random.default_rng(0).uniform(size=(2 * len(spans), len(rest)))
    # Each second level mirrors the one before, so that a tank is neither drained nor flooded.
    shares[1::2] = 1 - shares[::2]
    point, _, jacobian = watched.linearize(model.start)
    yield Visit(point, np.eye(len(point.x)), jacobian)
    for k, span in enumerate(spans):
        level = ranges[0] + shares[k // hold] * (ranges[1] - ranges[0])
        for u in (level, rest + 0.1 * (level - rest), rest):
            try:
                reached, transition = model.linearize_step(
                    point, u, span * model.sample_time, np.full(len(point.x), tolerance)
                )
                point, _, jacobian = watched.linearize(reached)
                break
            except EvaluationError:
                continue
        else:
            return
        yield Visit(point, transition, jacobian)
