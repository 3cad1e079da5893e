"""The density of the stable phase at a given temperature and pressure."""

from functools import cache

import casadi as ca
import numpy as np

from idaes_estim.properties.fluid import Fluid
from idaes_estim.properties.phase import Phase
from idaes_estim.properties.saturation import Saturation
from idaes_estim.properties.taylor import ImplicitSolution, at_zero, clip, jets, kernel, polynomial

_STEPS = 14  # Nine would do, but for the flat isotherms just above the critical point.
# One more Newton step, which comes with the derivatives, squares an error of this size.
CONVERGED = 1e-5


class Densities:
    """x = ln(delta) of each phase, in terms of `offsets`. An absent phase is held saturated.

    Where the density would pass `rho_max`, `solved` is false and the last iterate is kept.
    """

    def __init__(self, fluid: Fluid, y: ca.SX, p: ca.SX, offsets: ca.SX) -> None:
        saturation = Saturation(fluid, "y", y, offsets)
        y0, p0, liquid_x, vapour_x, log_p = ca.vertsplit(
            at_zero(ca.vertcat(y, p, saturation.liquid_x, saturation.vapour_x, saturation.log_p), offsets)
        )
        liquid = ca.logic_and(saturation.subcritical, ca.log(p0) >= log_p)
        vapour = ca.logic_and(saturation.subcritical, ca.log(p0) < log_p)
        ideal = p0 * ca.exp(y0) / (fluid["rho_star"] * fluid["R"] * fluid["T_star"])
        lower = ca.if_else(liquid, ca.exp(liquid_x) * (1 - 1e-9), 0)
        upper = ca.if_else(vapour, ca.exp(vapour_x) * (1 + 1e-9), fluid["rho_max"] / fluid["rho_star"])
        search = ca.vertcat(clip(ca.fmin(ideal, 2), lower, upper), lower, upper)
        for _ in range(_STEPS):
            search = _step(fluid)(ca.vertcat(search, y0, ideal))

        unknown = ca.SX.sym("unknown")
        x = ca.log(search[0]) + unknown
        phase = Phase(fluid, x, y, ca.vertcat(unknown, offsets))
        residual = phase.phi_x - p / (phase.density * phase.rt)
        solution = ImplicitSolution(residual, unknown, offsets)
        converged = ca.fabs(solution.correction) < CONVERGED
        # At the critical point itself, no pressure fixes the density any better than this.
        self.solved = ca.logic_or(converged, ca.fabs(at_zero(residual, ca.vertcat(unknown, offsets))) < 1e-9)
        solution.correction = ca.if_else(converged, solution.correction, 0)
        stable = solution.expand(x)
        self.liquid_x, self.vapour_x = held_phases(fluid, stable, liquid, vapour, p0, saturation, offsets)


def held_phases(
    fluid: Fluid,
    stable: ca.SX,
    liquid: ca.SX,
    vapour: ca.SX,
    p: ca.SX,
    saturation: Saturation,
    offsets: ca.SX,
) -> tuple[ca.SX, ca.SX]:
    """IDAES's convention: there are no metastable states, and at or above Pc the vapour is the liquid."""
    own, liquid_x, vapour_x = ca.vertsplit(
        jets(ca.vertcat(stable, saturation.liquid_x, saturation.vapour_x), offsets)
    )
    return (
        polynomial(ca.if_else(vapour, liquid_x, own), offsets),
        polynomial(ca.if_else(ca.logic_and(liquid, p < fluid["Pc"]), vapour_x, own), offsets),
    )


@cache
def _step(fluid: Fluid) -> ca.Function:
    """Moves delta to the root of the isotherm's parabola, or else halves the bracket around the root."""
    inputs, offset = ca.SX.sym("search", 5), ca.SX.sym("offset")
    delta, lower, upper, y, ideal = ca.vertsplit(inputs)
    phase = Phase(fluid, ca.log(delta + offset), y, offset)
    excess, slope, curvature = ca.horzsplit(jets((delta + offset) * phase.phi_x - ideal, offset))
    lower, upper = ca.if_else(excess < 0, delta, lower), ca.if_else(excess < 0, upper, delta)
    moved = delta - 2 * excess / (slope + ca.sqrt(ca.fmax(slope**2 - 4 * excess * curvature, 0)))
    slack = 8 * np.finfo(float).eps * delta
    inside = ca.logic_and(moved >= lower - slack, moved <= upper + slack)
    outputs = ca.vertcat(ca.if_else(inside, moved, (lower + upper) / 2), lower, upper)
    return kernel("density_step", inputs, outputs)
