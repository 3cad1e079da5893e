"""The user's bounds and the flowsheet's, gathered so that each quantity is watched once."""

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.estimators.setting import Limits
from idaes_estim.model.compiled import CompiledModel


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
    slopes = every.linearize(model.nearby[-1])[2] @ np.cos(np.arange(len(model.start.x)))
    on_states, on_inputs = model.responds(every)
    for i in np.flatnonzero(on_states | (on_inputs & by_inputs)).tolist():
        first = first_of.setdefault(tuple(f"{number:.11g}" for number in (*values[i], slopes[i])), i)
        lower[first], upper[first] = max(lower[first], lower[i]), min(upper[first], upper[i])
    kept = list(first_of.values())
    return Limits(every.select(kept), lower[kept], upper[kept])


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
