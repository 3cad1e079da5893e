"""What the corner of a ramp does to a flowsheet that needs the input's third derivative, or a higher one.

Those derivatives are zero between samples, and impulses at a corner. An impulse puts one of lower order into
the states, whose rates pass it down in turn until a plain jump is left: B1 + A B2 + A² B3 + ..., where Bk is
the effect on the rates of the slope's k-th derivative. Products of impulses have no meaning, so this is taken
from the linear model at the chart's anchor. Modes that die out well within a sample are left out. Their share
is enormous, and would throw a nonlinear model far off, but nothing is left of it at the next sample.
"""

from dataclasses import replace

import casadi as ca
import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Matrix
from idaes_estim.compiler.scaling import row_weights
from idaes_estim.compiler.system import System

# A mode that decays by more than so many factors of e in a sample is left out.
_FAST = 12.0


def with_corner_jumps(system: System, sample_time: float) -> System:
    """A system of index one, with `corner_jumps` in the place of the rates of the ramps that need them."""
    if not system.higher_rates:
        return system
    unknowns, states, scale = system.unknowns, system.states, system.scale
    rates = [system.rate_of[state] for state in states]
    jacobian = system.linearize(system.values)[1]
    in_unknowns = jacobian[:, unknowns] @ sparse.diags_array(scale[unknowns])
    weights = sparse.diags_array(row_weights(in_unknowns))
    solve = splu(sparse.csc_array(weights @ in_unknowns)).solve

    def effect_on_rates(places: list[int]) -> Matrix:
        """For the scaled states."""
        response = solve((weights @ jacobian[:, places]).toarray())[np.searchsorted(unknowns, rates)]
        return -response * (scale[rates] / scale[states])[:, None]

    A = effect_on_rates(states) * scale[states]
    slow = _slow_projector(A * sample_time)
    v = ca.SX.sym("v", len(system.names))
    between_corners, jumps = ca.SX(v), {}
    for j, higher in system.higher_rates.items():
        places, jump = [system.input_rates[j], *higher], np.zeros(len(states))
        for effect in effect_on_rates(places).T[::-1]:
            jump = slow @ (A @ jump + effect)
        jumps[j], between_corners[places] = jump * scale[states], 0
    residual = ca.Function("reduced", [v], [system.residual(between_corners)])
    return replace(system, residual=residual, corner_jumps=jumps)


def _slow_projector(A: Matrix) -> Matrix:
    """Onto the modes that outlast a sample, along the others."""
    form, basis, count = linalg.schur(A, sort=lambda real, imaginary: real > -_FAST)
    if count in (0, len(A)):
        return np.eye(len(A)) * bool(count)
    coupling = linalg.solve_sylvester(form[:count, :count], -form[count:, count:], form[:count, count:])
    return basis[:, :count] @ np.hstack([np.eye(count), coupling]) @ basis.T
