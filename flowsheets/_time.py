"""Discretising a ready-made flowsheet in time."""

from typing import Any

import pyomo.environ as pyo
from pyomo.core.expr import replace_expressions
from pyomo.dae import DerivativeVar


def discretise(fs: Any, elements: int) -> None:
    """Apply backward differences to `fs`, keeping its units consistent."""
    rates = list(fs.component_objects(DerivativeVar))
    pyo.TransformationFactory("dae.finite_difference").apply_to(fs.model(), wrt=fs.time, nfe=elements)
    # pyomo.dae divides by a bare number for the time step, which `assert_units_consistent` rejects.
    for rate in rates:
        for index, equation in rate.parent_block().component(f"{rate.local_name}_disc_eq").items():
            equation.set_value(
                replace_expressions(equation.expr, {id(rate[index]): rate[index] * fs.time_units})
            )
