"""Refusing inputs that break the flowsheet's bounds on themselves, or on what follows from them alone."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from idaes_estim.arrays import Matrix
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.compiler.addresses import name_of
from idaes_estim.errors import EvaluationError, LogError
from idaes_estim.model.chart import Point
from idaes_estim.uncertainty.flowsheet_bounds import gather_limits


def check_inputs(
    plant: PlantModelData, index: pd.Index, applied: Matrix, overridden: Collection[str] = ()
) -> None:
    """`applied` has a row for each label of `index`. Its columns for `overridden` tags do not count."""
    model, derived = plant.compiled, plant.compilation().derived
    if "input limits" not in derived:
        limits = gather_limits(model, by_inputs=True)
        rows = np.flatnonzero(~model.responds(limits.quantities)[0])
        derived["input limits"] = limits.quantities.select(rows), limits.lower[rows], limits.upper[rows]
    (quantities, lower, upper), start = derived["input limits"], model.start
    applied = np.where([tag in overridden for tag in model.tags.inputs], start.u, applied)
    for k in np.sort(np.unique(applied, axis=0, return_index=True)[1]) if len(lower) else ():
        try:
            values = quantities.values(Point(start.chart, start.x, start.z, applied[k]))[1]
        except EvaluationError:
            continue  # The simulation says so itself, if it is still true of the state at that time.
        slack = 1e-6 * (1 + np.abs(values))
        if len(outside := np.flatnonzero((values < lower - slack) | (values > upper + slack))):
            i, name = outside[0], quantities.names[outside[0]]
            tag = next((tag for tag in plant.tags if name_of(plant.address(tag)) == name), name)
            # A bound at zero has been given room for rounding.
            low, high = (0.0 if abs(bound) < slack[i] else bound for bound in (lower[i], upper[i]))
            raise LogError(
                f"inputs: at time {index[k]}, {tag} would be {values[i]:g}, outside the flowsheet's bounds "
                f"({low:g}, {high:g}). Change the inputs there, or widen the bounds."
            )
