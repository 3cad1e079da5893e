"""Why a differentiated variable is not a state, and the counts behind the degrees of freedom."""

from typing import Any

import numpy as np
from pyomo.core import Var
from pyomo.dae import DerivativeVar

from idaes_estim.compiler.addresses import name_of
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.errors import listing


def not_states(compilation: Compilation) -> dict[str, str]:
    return _dependent(compilation) | _unused(compilation)


def counts(compilation: Compilation) -> dict[str, Any]:
    """Of the flowsheet's own variables and equations, without the pairs that the compiler adds."""
    sliced, system = compilation.slice, compilation.system
    added = len(system.names) - len(sliced.places) - len(system.input_rates) - len(system.ramps)
    return {
        "n_variables": len(sliced.places) - len(system.clock),
        "n_equations": len(system.equations) - added,
        "n_derivatives": len(system.rate_of),
    }


def _dependent(compilation: Compilation) -> dict[str, str]:
    model = compilation.model
    chart, point = model.start.chart, model.nearby[-1]
    if not len(chart.dependent):
        return {}
    dependent = model.readout_of(chart.dependent)
    on_inputs = dependent.input_jacobian(point) * np.maximum(np.abs(point.u), 1e-3)
    jacobian = np.abs(np.hstack([dependent.linearize(point)[2], on_inputs]))
    jacobian /= model.variables.scale[chart.dependent, None]
    causes = [
        *model.state_names(chart)[: model.n_states],
        *(f"the parameter {tag}" for tag in model.tags.parameters),
        *(f"the input {model.tags.inputs[j]}" for j in model.ramped),
        *(f"the slope of {model.tags.inputs[j]}" for j in model.ramped),
        *(["time"] if model.variables.timed else []),
        *(f"the input {tag}" for tag in model.tags.inputs),
    ]
    reasons = {}
    for name, row in zip(dependent.names, jacobian, strict=True):
        found = [causes[i] for i in np.argsort(-row, kind="stable") if row[i] > max(1e-9, 1e-6 * row.max())]
        reasons[name] = (
            f"is tied by the algebraic equations to {listing(found, 3)}."
            if found
            else "is held constant by fixed values."
        )
    return reasons


def _unused(compilation: Compilation) -> dict[str, str]:
    reading = compilation.reading
    used = {derivative.state for derivative in compilation.slice.derivatives}
    reasons = {}
    for rate in reading.model.component_objects(Var, active=True):
        if isinstance(rate, DerivativeVar) and any(s is reading.time for s in rate.get_continuousset_list()):
            for element in rate.get_state_var().values():
                address, t = reading.addresses.split(element)
                if t == reading.second and address not in used:
                    reasons[name_of(address)] = "has a derivative that is in no active equation."
    return reasons
