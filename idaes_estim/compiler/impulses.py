"""What the corner of a ramp does to a flowsheet that needs the input's third derivative, or a higher one.

Those derivatives are zero between samples, and impulses at a corner. An impulse puts one of lower order into
the states, whose rates pass it down in turn until a plain jump is left: B1 + A B2 + A² B3 + ..., where Bk is
the effect on the rates of the slope's k-th derivative. Products of impulses have no meaning, so this is taken
from the linear model at the chart's anchor. A mode that dies out within a sample can have an enormous share,
which would throw a nonlinear model far off. Such modes are then put straight where they settle.
"""

from dataclasses import replace

import casadi as ca
import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.compiler.scaling import row_weights
from idaes_estim.compiler.system import System

# Modes that decay by so many factors of e in a sample are settled at once, until a usual corner is gentle.
_FAST = (np.inf, 12.0, 3.0)
# A usual corner as a share of the input's scale, and a gentle jump as a share of a state's.
_USUAL_CORNER, _GENTLE = 0.01, 0.3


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
    v = ca.SX.sym("v", len(system.names))
    between_corners, jumps = ca.SX(v), {}
    for j, higher in system.higher_rates.items():
        places = [system.inputs[j], system.input_rates[j], *higher]
        effects, corner = effect_on_rates(places), _USUAL_CORNER * scale[system.input_values[j]]
        for fast in _FAST:
            jump = _jump(A, effects, _slow_projector(A * sample_time, fast))
            if np.abs(jump).max() * corner < _GENTLE:
                break
        jumps[j], between_corners[places[1:]] = jump * scale[states], 0
    residual = ca.Function("reduced", [v], [system.residual(between_corners)])
    return replace(system, residual=residual, corner_jumps=jumps)


def _jump(A: Matrix, effects: Matrix, slow: Matrix) -> Vector:
    """`effects` has a column for the slope, and one for each of its derivatives."""
    jump, fast = np.zeros(len(A)), np.eye(len(A)) - slow
    for effect in effects.T[:0:-1]:
        jump = slow @ (A @ jump + effect)
    return jump - np.linalg.solve(A @ fast + slow, fast @ effects[:, 0])


def _slow_projector(A: Matrix, fast: float) -> Matrix:
    """Onto the modes that outlast a sample, along the others."""
    form, basis, count = linalg.schur(A, sort=lambda real, imaginary: real > -fast)
    if count in (0, len(A)):
        return np.eye(len(A)) * bool(count)
    coupling = linalg.solve_sylvester(form[:count, :count], -form[count:, count:], form[:count, count:])
    return basis[:, :count] @ np.hstack([np.eye(count), coupling]) @ basis.T
