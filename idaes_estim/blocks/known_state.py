"""The point of a compiled model at which named variables take given values."""

from collections.abc import Mapping
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.options import identify, label
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import EstimationError, listing
from idaes_estim.model.chart import Point
from idaes_estim.uncertainty import priors_and_noise


def point_at(
    plant: PlantModelData, option: str, given: Mapping[Any, Any], u: Vector, complete: bool = False
) -> Point | None:
    """None if a value is not finite. Inputs among the values replace those of `u`.

    What the values leave open stays at the flowsheet's start, unless they are to be `complete`.
    """
    compilation = plant.compilation()
    model, known = compilation.model, compilation.derived.setdefault("identified", {})
    # Looking up 40 tags would take a tenth of a controller's step.
    values = {}
    for given_key, value in given.items():
        if not isinstance(given_key, str):
            values[identify(plant, option, given_key)] = value
            continue
        if given_key not in known:
            known[given_key] = identify(plant, option, given_key)
        values[known[given_key]] = value
    for name, value in values.items():
        if not isinstance(value, Real):
            raise OptionError(f"{option}: {label(name)}: give a number, not {value!r}.")
    if not all(map(isfinite, values.values())):
        return None
    u = np.array([values.pop(tag, held) for tag, held in zip(model.tags.inputs, u, strict=True)], dtype=float)
    key = "point_at", *values
    if key not in compilation.derived:
        named = compilation.readout(list(values))
        moving = np.flatnonzero(model.responds(named)[0])
        named = named.select(moving)
        rest = priors_and_noise.complete(model, model.start, named)
        compilation.derived[key] = moving, named, rest, named + model.readout_of(rest)
    moving, named, rest, every = compilation.derived[key]
    missing = [model.variables.names[i] for i in rest if i not in model.variables.parameters]
    if complete and missing:
        raise OptionError(f"{option}: these values do not determine the state. Give {listing(missing)} too.")
    start, left_open = model.with_inputs(model.start, u), model.everything.values(model.start)[1]
    for ramp in start.chart.ramps:
        left_open[start.chart.states[ramp.value]] = u[ramp.input]
    target = np.append(np.array(list(values.values()))[moving], left_open[rest])
    found = priors_and_noise.reach(every, start, target, np.zeros(len(target)))
    if found is None:
        raise EstimationError(
            f"{option}: the model has no state at which {listing(named.names)} take these values."
        )
    return found[0]
