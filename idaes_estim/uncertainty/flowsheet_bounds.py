"""The user's bounds and the flowsheet's, gathered so that each quantity is watched once."""

from collections.abc import Collection
from dataclasses import dataclass

import casadi as ca
import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.model.chart import incidence
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.interval_arithmetic import enclose
from idaes_estim.uncertainty.setting import Limits

# A bound this near zero, as a share of the value, stands for zero.
_MARGIN = 1e-6
_ROUNDING = 1e-10


@dataclass(frozen=True)
class Bounds(Limits):
    """All that limit an estimate. `lowest` and `highest` are those of the output tags."""

    lowest: Vector
    highest: Vector

    def clip(self, tags: Vector) -> Vector:
        """For values that are within the bounds already, up to rounding."""
        return np.minimum(np.maximum(tags, self.lowest), self.highest)

    def without(self, quantities: Collection[int], tags: Collection[int]) -> "Bounds":
        lower, upper, lowest, highest = (
            a.copy() for a in (self.lower, self.upper, self.lowest, self.highest)
        )
        lower[list(quantities)], upper[list(quantities)] = -np.inf, np.inf
        lowest[list(tags)], highest[list(tags)] = -np.inf, np.inf
        return Bounds(self.quantities, lower, upper, lowest, highest)


def bounds_for(model: CompiledModel, given: Limits) -> Bounds:
    limits = gather_limits(model, given)
    return Bounds(limits.quantities, limits.lower, limits.upper, *output_limits(model, given))


def gather_limits(model: CompiledModel, given: Limits | None = None, by_inputs: bool = False) -> Limits:
    """Merges the copies of a variable in ports and streams.

    What the states cannot change is left out, unless the inputs can and `by_inputs` is set.
    """
    variables = model.variables
    given = given or Limits(model.readout_of(np.arange(0)), np.empty(0), np.empty(0))
    bounded = np.flatnonzero(np.isfinite(variables.lower) | np.isfinite(variables.upper))
    every = given.quantities + model.readout_of(bounded)
    lower, upper = (
        np.append(given.lower, variables.lower[bounded]),
        np.append(given.upper, variables.upper[bounded]),
    )
    values = np.array([every.values(point)[1] for point in model.nearby]).T
    first_of: dict[tuple[str, ...], int] = {}
    jacobian = every.linearize_sparsely(model.nearby[-1])[2] @ np.cos(np.arange(len(model.start.x)))
    on_states, on_inputs = model.responds(every)
    # With no feed, an outflow is zero but for rounding, which no change of state should be made to mend.
    rounding = _ROUNDING * on_inputs * np.append(np.zeros(len(given.lower)), variables.scale[bounded])
    lower, upper = lower - rounding, upper + rounding
    for i in np.flatnonzero(on_states | (on_inputs & by_inputs)).tolist():
        first = first_of.setdefault(tuple(f"{number:.11g}" for number in (*values[i], jacobian[i])), i)
        lower[first], upper[first] = max(lower[first], lower[i]), min(upper[first], upper[i])
    kept = list(first_of.values())
    return _without_idle(model, Limits(every.select(kept), lower[kept], upper[kept]))


def _without_idle(model: CompiledModel, limits: Limits) -> Limits:
    """Drops the bounds that those on single states imply, such as zero under an Arrhenius constant.

    Linearised, they would cut off states that are possible.
    """
    if not len(limits.lower):
        return limits
    chart, start = model.start.chart, model.start
    quantities, symbols = chart.express(limits.quantities.quantities), ca.vertcat(*chart.symbols)
    curved = np.array(ca.which_depends(quantities, symbols, 2, True))
    if not curved.any():
        return limits
    _, values, jacobian = limits.quantities.linearize_sparsely(start)
    bounds, box = (
        np.column_stack([limits.lower, limits.upper]),
        np.tile([-np.inf, np.inf], (symbols.numel(), 1)),
    )
    uses = incidence(quantities, symbols)
    for i in np.flatnonzero(~curved & (uses.sum(axis=1) == 1)):
        if (j := uses.indices[uses.indptr[i]]) < len(start.x) and jacobian[i, j]:
            low, high = np.sort(start.x[j] + (bounds[i] - values[i]) / jacobian[i, j])
            # Rounding must not take an edge at zero below it.
            box[j] = max(box[j, 0], 0.0 if abs(low) < _MARGIN else low), min(box[j, 1], high)
    low, high = enclose(quantities, symbols, box).T
    margin = _MARGIN * np.abs(values)
    lower = np.where(curved & (low >= limits.lower - margin), -np.inf, limits.lower)
    upper = np.where(curved & (high <= limits.upper + margin), np.inf, limits.upper)
    kept = np.flatnonzero(np.isfinite(lower) | np.isfinite(upper))
    return Limits(limits.quantities.select(kept), lower[kept], upper[kept])


def output_limits(model: CompiledModel, given: Limits) -> tuple[Vector, Vector]:
    """The lower and upper bound of each output tag that the state can move."""
    tags = model.tags
    lower, upper = np.array([tags.bounds[tag] for tag in tags.outputs]).T
    for name, low, high in zip(given.quantities.names, given.lower, given.upper, strict=True):
        if name in tags.outputs:
            i = tags.outputs.index(name)
            lower[i], upper[i] = max(lower[i], low), min(upper[i], high)
    moves = model.responds(tags.readout)[0]
    return np.where(moves, lower, -np.inf), np.where(moves, upper, np.inf)
