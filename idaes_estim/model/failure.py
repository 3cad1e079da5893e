"""Why an integration could not go on, in the flowsheet's own names."""

from typing import TYPE_CHECKING

import numpy as np

from idaes_estim.errors import EvaluationError, listing
from idaes_estim.model.chart import Point

if TYPE_CHECKING:
    from idaes_estim.model.compiled import CompiledModel

LEFT_REGION = "the model has left the region that it was reduced for"
# A variable this many times its usual size has run away.
_RUNAWAY = 1e3


def why_stuck(model: "CompiledModel", point: Point) -> str:
    try:
        values = model.everything.values(point)[1]
    except EvaluationError as error:
        return str(error) + model.advice
    if cause := point.chart.blame_fluid(point.x, point.z, point.u):
        return f"the step cannot be finished{cause}"
    variables, start = model.variables, model.everything.values(model.start)[1]
    with np.errstate(invalid="ignore", divide="ignore"):
        room = np.fmin(
            (values - variables.lower) / (start - variables.lower),
            (variables.upper - values) / (variables.upper - start),
        )
    growth = np.abs(values) / np.fmax(np.abs(start), variables.scale)
    # The rates run away with the states, and the states say more.
    order = np.lexsort((-growth, ~np.isin(np.arange(len(values)), point.chart.states)))
    away = {variables.names[i]: values[i] for i in order[::-1] if growth[i] > _RUNAWAY}
    ranked = dict.fromkeys(variables.names[i] for i in order if growth[i] > _RUNAWAY)
    causes = []
    if ranked:
        causes.append(f"{listing((f'{name} ({away[name]:.3g})' for name in ranked), 3)} ran away")
    if spent := [variables.names[i] for i in np.argsort(room) if room[i] < 1e-2]:
        causes.append(f"{listing(spent, 3)} reached a bound")
    what = "the equations have no solution part of the way through the step"
    cause = f", as {', and '.join(causes)}" if causes else ""
    return (LEFT_REGION if len(point.chart.dependent) and not ranked else what) + cause + model.advice
