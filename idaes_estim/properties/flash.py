"""The state at a given pressure and enthalpy, entropy or internal energy."""

from functools import cache

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.properties.density import CONVERGED, Densities
from idaes_estim.properties.fluid import Fluid
from idaes_estim.properties.phase import Phase
from idaes_estim.properties.saturation import Saturation
from idaes_estim.properties.taylor import (
    ImplicitSolution,
    all_of,
    at_zero,
    clip,
    forward_jacobian,
    jets,
    kernel,
    polynomial,
)

_STEPS = 4
# First guesses are interpolated in a table of isobars. Below Pc, these boil at shares of the way from Tc to
# the lowest temperature. Above it, they lie at multiples of Pc.
_BOILING = np.array([1, 0.8, 0.6, 0.42, 0.26, 0.13, 0.05, 0.012])
_SUPERCRITICAL = np.array([1, 1.06, 1.25, 1.7, 2.8, 5.5, 12, 25, 50, 110, 330])
# Along an isobar, points lie at shares of the way in ln(T) from boiling, or from Tc, to the fluid's limit.
_SHARES = {
    "liquid": np.array([0, 0.02, 0.08, 0.25, 0.55, 1]),
    "vapour": np.array([0, 0.015, 0.06, 0.18, 0.45, 1]),
}


class Flash:
    """x = ln(delta) of each phase, y = ln(tau) and the vapour fraction, as polynomials in `offsets`.

    With one phase, both densities are its own. Where `solved` is false, the state is the first guess.
    """

    def __init__(self, fluid: Fluid, name: str, given: ca.SX, p: ca.SX, offsets: ca.SX) -> None:
        saturation = Saturation(fluid, "log_p", ca.log(p), offsets, also=name)
        fraction = (given - saturation.of_liquid) / (saturation.of_vapour - saturation.of_liquid)
        two_phases = ca.vertcat(saturation.liquid_x, saturation.vapour_x, saturation.y, fraction)
        liquid_x, vapour_x, boiling_y, share = ca.vertsplit(at_zero(two_phases, offsets))
        given0, p0 = at_zero(given, offsets), at_zero(p, offsets)
        can_boil = ca.logic_and(saturation.subcritical, saturation.in_range)
        boils = all_of(can_boil, share > 0, share < 1)
        vapour = ca.logic_and(
            saturation.subcritical, ca.logic_or(share >= 1, ca.logic_not(saturation.in_range))
        )

        guess = _first_guess(fluid, name, given0, p0, boiling_y, saturation.subcritical, vapour)
        point = guess
        for _ in range(_STEPS):
            point = _step(fluid, name)(ca.vertcat(point, given0, p0))
        unknowns = ca.SX.sym("unknowns", 2)
        phase = Phase(fluid, point[0] + unknowns[0], point[1] + unknowns[1], unknowns)
        solution = ImplicitSolution(_residual(phase, name, given, p), unknowns, offsets)
        found = solution.expand(point + unknowns)

        x, y = ca.vertsplit(at_zero(found, offsets))
        # Inside the dome the equation has roots that mean nothing. Water near freezing expands a little.
        as_liquid = ca.logic_and(x > liquid_x - 0.1, y > boiling_y - 1e-6)
        as_vapour = ca.logic_and(x < vapour_x + 1e-3, y < boiling_y + 1e-6)
        single = all_of(
            ca.norm_1(solution.correction) < CONVERGED,
            at_zero(phase.stiffness, unknowns) > -1e-4,
            ca.logic_or(ca.logic_not(saturation.subcritical), ca.if_else(vapour, as_vapour, as_liquid)),
            x < np.log(fluid["rho_max"] / fluid["rho_star"]) + 1e-9,
            within_temperatures(fluid, y),
        )
        one_phase = ca.if_else(single, jets(found, offsets), jets(guess, offsets))
        one_phase = ca.vertcat(one_phase[0, :], one_phase, jets(vapour, offsets))
        self.solved = ca.logic_or(boils, single)
        self.state = polynomial(ca.if_else(boils, jets(two_phases, offsets), one_phase), offsets)


def within_temperatures(fluid: Fluid, y: ca.SX) -> ca.SX:
    hottest, coldest = _limits_of_y(fluid)
    return ca.logic_and(y >= hottest - 1e-9, y <= coldest + 1e-9)


def _limits_of_y(fluid: Fluid) -> Vector:
    return np.log(fluid["T_star"] / np.array([fluid["T_max"], fluid.lowest_temperature]))


def _residual(phase: Phase, name: str, given: ca.SX, p: ca.SX) -> ca.SX:
    return ca.vertcat(phase.phi_x - p / (phase.density * phase.rt), phase[name] - given)


@cache
def _step(fluid: Fluid, name: str) -> ca.Function:
    """Newton's method in both x and y, which unlike one in T alone is regular at the critical point."""
    inputs, unknowns = ca.SX.sym("inputs", 4), ca.SX.sym("unknowns", 2)
    point, given, p = inputs[:2], inputs[2], inputs[3]
    residual = _residual(
        Phase(fluid, point[0] + unknowns[0], point[1] + unknowns[1], unknowns), name, given, p
    )
    step = ca.inv_minor(at_zero(forward_jacobian(residual, unknowns), unknowns)) @ at_zero(residual, unknowns)
    return kernel("flash_step", inputs, point - step)


def _first_guess(
    fluid: Fluid, name: str, given: ca.SX, p: ca.SX, boiling_y: ca.SX, subcritical: ca.SX, vapour: ca.SX
) -> ca.SX:
    """x and y. On the vapour's side, an ideal gas's dependence on pressure is not interpolated."""
    levels, log_p, table = _isobars(fluid)
    level = -boiling_y + ca.fmax(ca.log(p / fluid["Pc"]), 0)
    passed = ca.vertcat(1, clip((level - levels[:-1]) / np.diff(levels), 0, 1), 0)
    weights = passed[:-1] - passed[1:]
    guesses = {}
    for side, limit in zip(("vapour", "liquid"), _limits_of_y(fluid), strict=True):
        in_x = float(side == "vapour")
        in_given = -fluid["R"] * in_x * (name == "s")
        xs = ca.DM(table[side]["x"] - in_x * log_p) @ weights + in_x * ca.log(p)
        values = ca.DM(table[side][name] - in_given * log_p) @ weights + in_given * ca.log(p)
        ys = boiling_y + _SHARES[side] * (limit - boiling_y)
        direction = 1 if side == "vapour" else -1
        along = clip(direction * (given - values[:-1]) / ca.fmax(direction * ca.diff(values), 1e-12), 0, 1)
        guesses[side] = ca.vertcat(xs[0] + ca.dot(along, ca.diff(xs)), ys[0] + ca.dot(along, ca.diff(ys)))
    colder_than_tc = given < values[0]
    return ca.if_else(
        ca.if_else(subcritical, vapour, ca.logic_not(colder_than_tc)), guesses["vapour"], guesses["liquid"]
    )


@cache
def _isobars(fluid: Fluid) -> tuple[Vector, Vector, dict[str, dict[str, Matrix]]]:
    """The level that orders the isobars, their ln(p), and by side x, h, s and u with a column for each."""
    y, p, offset = ca.SX.sym("y"), ca.SX.sym("p"), ca.SX.sym("offset")
    hottest, coldest = _limits_of_y(fluid)
    boiling = fluid["Tc"] - _BOILING * (fluid["Tc"] - fluid.lowest_temperature)
    multiples = _SUPERCRITICAL[: np.searchsorted(_SUPERCRITICAL, fluid["P_max"] / fluid["Pc"]) + 1]
    boiling_y = np.log(fluid["T_star"] / np.append(boiling, np.full(len(multiples), fluid["Tc"])))
    saturated = ca.Function("saturated", [y], [at_zero(Saturation(fluid, "y", y, offset).log_p, offset)])
    above = np.append(np.zeros(len(boiling)), np.log(multiples))
    log_p = saturated(boiling_y[None, :]).full().ravel() + above

    densities = Densities(fluid, y, p, offset)
    table = {}
    for side, x, limit in ("liquid", densities.liquid_x, coldest), ("vapour", densities.vapour_x, hottest):
        phase = Phase(fluid, at_zero(x, offset), y, offset)
        columns = at_zero(ca.vertcat(x, phase["h"], phase["s"], phase["u"]), offset)
        ys = boiling_y + np.outer(_SHARES[side], limit - boiling_y)
        pressures = np.broadcast_to(np.exp(log_p), ys.shape)
        found = ca.Function("isobars", [y, p], [columns])(ys.reshape(1, -1), pressures.reshape(1, -1)).full()
        table[side] = dict(zip("xhsu", found.reshape(4, *ys.shape), strict=True))
    return above - boiling_y, log_p, table
