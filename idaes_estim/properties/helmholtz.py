"""The functions of IDAES's Helmholtz library, by their names there."""

from dataclasses import dataclass
from functools import cache, partial

import casadi as ca
import numpy as np

from idaes_estim.properties.fluid import TRANSPORT, Fluid
from idaes_estim.properties.free_energy import ideal_part
from idaes_estim.properties.function import PropertyFunction
from idaes_estim.properties.nl_file import to_casadi
from idaes_estim.properties.phase import THERMODYNAMIC, Phase
from idaes_estim.properties.states import (
    ARGUMENTS,
    FLASHES,
    State,
    complaint,
    identifier,
    phases_kernel,
    state_kernel,
)
from idaes_estim.properties.taylor import forward_jacobian, jets, kernel, packed, polynomial

_CONSTANTS = {
    "mw": "MW",
    "sgc": "R",
    "t_star": "T_star",
    "rho_star": "rho_star",
    "pc": "Pc",
    "tc": "Tc",
    "rhoc": "rhoc",
    "pt": "Pt",
    "tt": "Tt",
    "rhot_l": "rhot_l",
    "rhot_v": "rhot_v",
    "pmin": "P_min",
    "tmin": "T_min",
    "pmax": "P_max",
    "tmax": "T_max",
}


@dataclass(frozen=True)
class _Recipe:
    """A `quantity` of the "liq", of the "vap" or of their "mix", at a state of some `kind`."""

    kind: str
    quantity: str
    phase: str


def _recipes() -> dict[str, _Recipe]:
    properties = (*THERMODYNAMIC, *TRANSPORT)
    energies = [f"phi{part}{order}" for part in "0r" for order in ("", "_d", "_dd", "_t", "_dt", "_tt")]
    recipes = {name: _Recipe("delta_tau", name, "liq") for name in (*properties, *energies)}
    for kind in FLASHES:
        recipes |= {f"{name}_{kind}": _Recipe(kind, name, "mix") for name in (*properties, "T", "tau", "vf")}
    for phase in "liq", "vap":
        for kind in (*FLASHES, "tp", "sat_t", "sat_p"):
            recipes |= {f"{name}_{phase}_{kind}": _Recipe(kind, name, phase) for name in properties}
        recipes |= {f"{name}{phase[0]}pt": _Recipe("p_tau", name, phase) for name in "hsu"}
        recipes[f"delta_{phase}"] = _Recipe("p_tau", "delta", phase)
        recipes[f"delta_sat_{phase[0]}"] = _Recipe("sat_tau", "delta", phase)
    return recipes | {
        "p_sat": _Recipe("sat_tau", "p_sat", "mix"),
        "p_sat_t": _Recipe("sat_t", "p_sat", "mix"),
        "T_sat": _Recipe("sat_p", "T", "mix"),
        "tau_sat": _Recipe("sat_p", "tau", "mix"),
    }


_RECIPES = _recipes()
NAMES = frozenset(_RECIPES) | frozenset(_CONSTANTS)


@cache
def helmholtz_function(fluid: Fluid, name: str) -> PropertyFunction:
    if name in _CONSTANTS:
        constant = kernel(name, ca.SX.sym("strict"), packed(ca.SX([fluid[_CONSTANTS[name]], 0])))
        return PropertyFunction(name, 0, (constant,), lambda _: f"{fluid.name} has no {name}.")
    recipe = _RECIPES[name]
    kernels = [state_kernel(fluid, recipe.kind)]
    if recipe.kind in FLASHES and recipe.phase != "mix":
        kernels.append(phases_kernel(fluid))
    # Every holdup needs u from h or h from u, and u = h - pv takes no further pass through the equation.
    from_other_energy = recipe.phase == "mix" and {recipe.quantity, recipe.kind[0]} == {"h", "u"}
    kernels.append(_quantity_kernel(fluid, recipe.quantity, "work" if from_other_energy else recipe.phase))
    size = len(ARGUMENTS[recipe.kind])
    return PropertyFunction(name, size, tuple(kernels), partial(complaint, fluid, recipe.kind))


@cache
def _quantity_kernel(fluid: Fluid, name: str, phase: str) -> ca.Function:
    state = State()
    jet = ca.if_else(state.exists, jets(_quantity(fluid, name, phase, state), state.offsets), np.nan)
    return kernel(identifier(fluid, f"{name} {phase}"), state.symbols, packed(jet))


def _quantity(fluid: Fluid, name: str, phase: str, state: State) -> ca.SX:
    if name in ("vf", "p_sat"):
        return state.fraction
    if name in ("T", "tau"):
        return fluid["T_star"] * ca.exp(-state.y) if name == "T" else ca.exp(state.y)
    if name.startswith("phi"):
        return _energy(fluid, name, state)
    if phase == "work":
        work = state.b * _quantity(fluid, "v", "mix", state)
        return state.a + work if name == "h" else state.a - work
    if phase != "mix" or name in ("g", "p"):  # These two are the same in both phases.
        return _of_phase(fluid, name, state.liquid_x if phase == "liq" else state.vapour_x, state)
    liquid, vapour = (_of_phase(fluid, name, x, state) for x in (state.liquid_x, state.vapour_x))
    return liquid + state.fraction * (vapour - liquid)


def _of_phase(fluid: Fluid, name: str, x: ca.SX, state: State) -> ca.SX:
    if name in ("delta", "v"):
        return ca.exp(x) if name == "delta" else ca.exp(-x) / fluid["rho_star"]
    point = ca.vec(jets(ca.vertcat(x, state.y), state.offsets))
    return polynomial(_phase_kernel(fluid, name)(point).T, state.offsets)


@cache
def _phase_kernel(fluid: Fluid, name: str) -> ca.Function:
    """From the jets of x and y to that of a property."""
    point, offsets = ca.SX.sym("point", 2, 6), ca.SX.sym("offsets", 2)
    x, y = ca.vertsplit(polynomial(point, offsets))
    phase = Phase(fluid, x, y, offsets)
    return kernel(identifier(fluid, f"{name} of phase"), ca.vec(point), jets(phase[name], offsets))


def _energy(fluid: Fluid, name: str, state: State) -> ca.SX:
    """The ideal or the residual part of the Helmholtz energy, or a derivative such as `phir_dt`."""
    variables = {"d": ca.SX.sym("delta"), "t": ca.SX.sym("tau")}
    part, _, orders = name.partition("_")
    delta, tau = variables.values()
    energy = ideal_part(fluid, delta, tau) if part == "phi0" else to_casadi(fluid.residual, delta, tau)
    for order in orders:
        energy = forward_jacobian(energy, variables[order])
    return ca.substitute(energy, ca.vertcat(delta, tau), ca.exp(ca.vertcat(state.liquid_x, state.y)))
