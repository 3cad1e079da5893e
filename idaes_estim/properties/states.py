"""Kernels that solve for a fluid's state. All the properties at one state share one of these.

Each takes IDAES's arguments a and b, and `strict`. It returns them, followed by the jets in (a, b) of the
liquid's x = ln(delta), the vapour's x, y = ln(tau) and the vapour fraction. Outside the fluid's range the
jets are NaN if `strict` is 1, and otherwise those of a state at the edge, which lets a solver get past.
"""

import re
from collections.abc import Sequence
from functools import cache

import casadi as ca
import numpy as np

from idaes_estim.properties.density import Densities, held_phases
from idaes_estim.properties.flash import Flash, within_temperatures
from idaes_estim.properties.fluid import Fluid
from idaes_estim.properties.saturation import Saturation
from idaes_estim.properties.taylor import all_of, at_zero, is_finite, jets, kernel, polynomial

# What a and b are, for each kind of state.
ARGUMENTS = {
    "hp": ("h", "p"),
    "sp": ("s", "p"),
    "up": ("u", "p"),
    "tp": ("T", "p"),
    "p_tau": ("p", "tau"),
    "sat_t": ("T",),
    "sat_tau": ("tau",),
    "sat_p": ("p",),
    "delta_tau": ("delta", "tau"),
}
FLASHES = ("hp", "sp", "up")
_SMALLEST_DELTA, _SMALLEST_PRESSURE = 1e-14, 1e-30
_HEADER, _JET = 3, 6
FRACTION = _HEADER + 3 * _JET  # The place of the vapour fraction in a flash's result.
_UNITS = {"h": " kJ/kg", "u": " kJ/kg", "s": " kJ/kg/K", "p": " kPa", "T": " K", "tau": "", "delta": ""}
# The fluid and the kind of state of each kernel that this process has built, by its name.
SUBJECTS: dict[str, tuple[Fluid, str]] = {}


class State:
    """A state kernel's result as symbols, for the kernel that follows it."""

    def __init__(self) -> None:
        self.symbols, self.offsets = ca.SX.sym("state", _HEADER + 4 * _JET), ca.SX.sym("offsets", 2)
        self.header = self.symbols[:_HEADER]
        self.a, self.b = ca.vertsplit(self.symbols[:2] + self.offsets)
        self.jets = ca.reshape(self.symbols[_HEADER:], _JET, 4).T
        self.liquid_x, self.vapour_x, self.y, self.fraction = ca.vertsplit(
            polynomial(self.jets, self.offsets)
        )
        self.exists = is_finite(self.jets[2, 0])


def identifier(fluid: Fluid, purpose: str) -> str:
    """A name that CasADi accepts."""
    return "_".join(re.findall("[A-Za-z0-9]+", f"fluid {fluid.name} {purpose}"))


def is_state_kernel(function: ca.Function) -> bool:
    return function.name().startswith("fluid_") and function.nnz_in() == _HEADER


@cache
def state_kernel(fluid: Fluid, kind: str) -> ca.Function:
    header, offsets = ca.SX.sym("arguments", _HEADER), ca.SX.sym("offsets", 2)
    given = dict(zip(ARGUMENTS[kind], ca.vertsplit(header[:2] + offsets), strict=False))
    state, valid = _solve(fluid, kind, given, offsets)
    usable = ca.logic_or(at_zero(valid, offsets), ca.logic_not(header[2]))
    SUBJECTS[identifier(fluid, kind)] = fluid, kind
    return kernel(identifier(fluid, kind), header, _result(header, jets(state, offsets), usable))


def complaint(fluid: Fluid, kind: str, numbers: Sequence[float]) -> str:
    pairs = zip(ARGUMENTS[kind], numbers, strict=False)
    state = " and ".join(f"{name} = {number:.6g}{_UNITS[name]}" for name, number in pairs)
    if kind == "delta_tau":
        return f"{fluid.name} has no stable state at {state}."
    subject = f"saturated {fluid.name}" if kind.startswith("sat") else fluid.name
    return (
        f"{subject} at {state} is outside the fluid's range ({fluid.lowest_temperature:g} to "
        f"{fluid['T_max']:g} K, 0 to {fluid['P_max']:g} kPa, up to {fluid['rho_max']:g} kg/m3)."
    )


def _result(header: ca.SX, state: ca.SX, usable: ca.SX) -> ca.SX:
    return ca.vertcat(header, ca.if_else(usable, ca.vec(state.T), np.nan))


def _held(value: ca.SX, lower: float, upper: float) -> ca.SX:
    """Unlike with fmin and fmax, the slope is whole at a limit, and a NaN stays one."""
    return ca.if_else(value < lower, lower, ca.if_else(value > upper, upper, value))


def _solve(fluid: Fluid, kind: str, given: dict[str, ca.SX], offsets: ca.SX) -> tuple[ca.SX, ca.SX]:
    """The state as polynomials in the offsets, and whether it is within the fluid's range."""
    if kind == "delta_tau":
        x = ca.log(_held(given["delta"], _SMALLEST_DELTA, np.inf))
        return ca.vertcat(x, x, ca.log(given["tau"]), 0), ca.logic_and(given["delta"] >= 0, given["tau"] > 0)

    checks = []
    if "p" in given:
        highest = fluid["P_max"] * (1 + 1e-9)
        checks += [given["p"] > 0, given["p"] <= highest]
        p = _held(given["p"], _SMALLEST_PRESSURE, highest)
    if "T" in given or "tau" in given:
        tau = given["tau"] if "tau" in given else fluid["T_star"] / given["T"]
        checks.append(within_temperatures(fluid, ca.log(tau)))
        limits = fluid["T_star"] / np.array(
            [fluid["T_max"] * (1 + 1e-9), fluid.lowest_temperature * (1 - 1e-10)]
        )
        y = ca.log(_held(tau, *limits))

    if kind in FLASHES:
        flash = Flash(fluid, kind[0], given[kind[0]], p, offsets)
        return flash.state, all_of(flash.solved, *checks)
    if kind in ("tp", "p_tau"):
        densities = Densities(fluid, y, p, offsets)
        # IDAES bounds its variables by the state at T_max and P_max, where the density may stop at rho_max.
        corner = ca.logic_and(p > fluid["P_max"] * (1 - 1e-9), tau < limits[0] * (1 + 1e-8))
        state = ca.vertcat(densities.liquid_x, densities.vapour_x, y, 0)
        return state, all_of(ca.logic_or(densities.solved, corner), *checks)
    saturation = Saturation(fluid, *(("log_p", ca.log(p)) if kind == "sat_p" else ("y", y)), offsets)
    # There is no vapour fraction here, so its place holds the pressure.
    state = ca.vertcat(saturation.liquid_x, saturation.vapour_x, saturation.y, ca.exp(saturation.log_p))
    return state, all_of(saturation.in_range, *checks)


@cache
def phases_kernel(fluid: Fluid) -> ca.Function:
    """Follows a flash. Outside the dome it gives the absent phase its saturated density at the same T."""
    state = State()
    saturation = Saturation(fluid, "y", state.y, state.offsets)
    fraction, p = state.jets[3, 0], state.header[1]
    liquid, vapour = (ca.logic_and(saturation.subcritical, fraction == end) for end in (0, 1))
    held = ca.vertcat(*held_phases(fluid, state.liquid_x, liquid, vapour, p, saturation, state.offsets))
    densities = ca.if_else(ca.logic_or(liquid, vapour), jets(held, state.offsets), state.jets[:2, :])
    result = _result(state.header, ca.vertcat(densities, state.jets[2:, :]), state.exists)
    return kernel(identifier(fluid, "phases"), state.symbols, result)
