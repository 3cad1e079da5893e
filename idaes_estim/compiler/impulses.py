"""What the corner of a ramp does to a flowsheet that needs the input's third derivative, or a higher one.

Those derivatives are zero between samples, and impulses at a corner. An impulse in the k-th derivative puts
one of lower order into the states, which their rates pass down in turn, until a plain jump is left. That
chain is linear in the change of slope, and is taken with the Jacobian at the corner. So it is exact for a
linear flowsheet. In any other, products of impulses have no meaning, and are left out.
"""

from dataclasses import replace

import casadi as ca
import numpy as np

from idaes_estim.compiler.roots import project
from idaes_estim.compiler.system import System
from idaes_estim.model.kernel import column, jacobian, pick


def with_impulses(system: System, sample_time: float) -> System:
    """A system of index one without its `higher_rates`, whose effect the input's first rate now has."""
    if not system.higher_rates:
        return system
    v, residual = system.symbolic()
    unknowns, states = system.unknowns.tolist(), system.states
    rates = np.searchsorted(unknowns, [system.rate_of[state] for state in states])
    in_all = jacobian(residual, v)
    added, equations, scales = [], [], []
    for j, places in system.higher_rates.items():
        in_states = ca.SX.zeros(len(states))
        for order, place in reversed(list(enumerate(places, start=2))):
            added.append(in_unknowns := ca.SX.sym("impulse", len(unknowns)))
            equations.append(
                in_all[:, unknowns + states] @ ca.vertcat(in_unknowns, in_states) + in_all[:, place]
            )
            scales.append(system.scale[unknowns] * sample_time**order / system.scale[system.inputs[j]])
            in_states = pick(in_unknowns, rates)
        residual = residual + in_all[:, states] @ in_states * v[system.input_rates[j]]
    higher = [place for places in system.higher_rates.values() for place in places]
    residual = ca.substitute(column([residual, *equations]), v[higher], ca.SX.zeros(len(higher)))
    scale = np.concatenate(scales)
    extended = replace(
        system,
        residual=ca.Function("impulses", [column([v, *added])], [residual]),
        equations=system.equations * (1 + len(added)),
        names=system.names + [f"the impulse in {system.names[i]}" for i in unknowns] * len(added),
        values=np.append(system.values, 0 * scale),
        scale=np.append(system.scale, scale),
        lower=np.append(system.lower, -np.inf * scale),
        upper=np.append(system.upper, np.inf * scale),
    )
    solved = project(extended, extended.values, 1.0 * (np.arange(len(extended.names)) >= len(system.names)))
    return extended if solved is None else replace(extended, values=solved)
