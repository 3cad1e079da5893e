"""A semi-batch polymerisation, after Lucia, Andersson, Brandt, Diehl and Engell (2014).

Monomer is fed into a jacketed reactor with an external heat exchanger. The batch should make its polymer as
soon as it can, within 2 K of 363.15 K, and never hold so much monomer that a loss of cooling would take it
past 382.15 K. The heat of reaction and the rate constant are known only to 30%. The constants are those of
do-mpc's example of this reactor. Units are hours, kilograms, kilojoules and kelvin.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import pyomo.environ as pyo
from pyomo.dae import ContinuousSet, DerivativeVar

import idaes_estim as ie

SAMPLE_TIME = 50 / 3600
# The batch is done at this mass of polymer.
TARGET = 20_680.0
PARAMETERS = {"dH": 950.0, "k0": 7.0}
START = {"m_W": 1e4, "m_A": 853.0, "m_P": 26.5, "T_R": 363.15, "T_S": 363.15, "T_M": 363.15}
START |= {"T_EK": 308.15, "T_AWT": 308.15}
INPUTS = {"feed": 0.0, "Tin_M": 363.15, "Tin_EK": 333.15}
BOUNDS = {
    "T_R": (361.15, 365.15),
    "T_ad": (None, 382.15),
    "m_W": (None, 1e4 + 0.333 * 3e4),  # There are 30 t of feed, of which a third is water.
    "feed": (0, 3e4),
    "Tin_M": (333.15, 373.15),
    "Tin_EK": (333.15, 373.15),
}
MOVE_WEIGHTS = {"feed": 2e-7, "Tin_M": 0.004, "Tin_EK": 0.002}
SCENARIOS = {tag: [value, 1.3 * value, 0.7 * value] for tag, value in PARAMETERS.items()}
SENSOR_NOISE = {"m_W": 5.0, "T_R": 0.02, "T_M": 0.02, "T_EK": 0.02, "T_AWT": 0.02}


def rates(v: Any, exp: Any = pyo.exp) -> dict[str, Any]:
    """Each state's derivative. `v` has the states, inputs and parameters as attributes."""
    mass, conversion = v.m_W + v.m_A + v.m_P, v.m_P / (v.m_A + v.m_P)
    factor = v.k0 * (4 * (1 - conversion) + 32 * conversion)
    inside = factor * exp(-8500 / (8.314 * v.T_R)) * v.m_A * (1 - 200 / mass)
    outside = factor * exp(-8500 / (8.314 * v.T_EK)) * v.m_A * 200 / mass
    wall = 65 * (17280 * v.m_W + 3600 * v.m_A + 360 * v.m_P) / mass
    exchanged, circulated = 3.6e6 * (v.T_EK - v.T_AWT), 1e5 * (v.T_R - v.T_EK)
    heat = 3 * v.feed * (298.15 - v.T_R) - wall * (v.T_R - v.T_S) - circulated + v.dH * inside
    return {
        "m_W": 0.333 * v.feed,
        "m_A": 0.667 * v.feed - inside - outside,
        "m_P": inside + outside,
        "T_R": heat / (5 * mass),
        "T_S": wall * (v.T_R - 2 * v.T_S + v.T_M) / (0.47 * 39000),
        "T_M": (1.26e6 * (v.Tin_M - v.T_M) + wall * (v.T_S - v.T_M)) / 21000,
        "T_EK": (circulated - exchanged + v.dH * outside) / 1000,
        "T_AWT": (4.2e5 * (v.Tin_EK - v.T_AWT) + exchanged) / 4200,
    }


def adiabatic_temperature(v: Any) -> Any:
    """What the reactor would reach if all its monomer reacted with no cooling."""
    return v.T_R + v.dH * v.m_A / (5 * (v.m_W + v.m_A + v.m_P))


def build(parameters: Mapping[str, float] | None = None) -> Any:
    """The reactor as `m.plant`, with `m.estimator`, which learns the parameters `dH` and `k0`.

    `parameters` replaces their usual values, as for a plant that differs from the model.

    >>> m, real = build(), build({"dH": 1235, "k0": 9.1})
    """
    m = pyo.ConcreteModel(name="Polymerisation")
    m.time = ContinuousSet(bounds=(0, SAMPLE_TIME))
    for name, value in (START | INPUTS).items():
        m.add_component(name, pyo.Var(m.time, initialize=value))
    for name, value in (PARAMETERS | dict(parameters or {})).items():
        m.add_component(name, pyo.Var(initialize=value, bounds=(0, None)))
    for name in INPUTS | PARAMETERS:
        m.component(name).fix()
    for name in START:
        m.add_component(f"d_{name}", DerivativeVar(m.component(name), wrt=m.time))
        m.component(name)[0].fix()

    def at(t: float) -> SimpleNamespace:
        return SimpleNamespace(**{name: m.component(name)[t] for name in START | INPUTS}, dH=m.dH, k0=m.k0)

    def tags(names: Any) -> dict[str, Any]:
        return {name: m.component(name) for name in names}

    m.balance = pyo.Constraint(
        m.time, list(START), rule=lambda m, t, name: m.component(f"d_{name}")[t] == rates(at(t))[name]
    )
    m.T_ad = pyo.Expression(m.time, rule=lambda m, t: adiabatic_temperature(at(t)))
    m.plant = ie.PlantModel(
        inputs=tags(INPUTS),
        measured=tags(SENSOR_NOISE),
        inferred=tags(["m_A", "m_P", "T_S", "T_ad"]),
        parameters=tags(PARAMETERS),
        sample_time=SAMPLE_TIME,
    )
    m.estimator = ie.EKF(
        plant=m.plant,
        prior={tag: ie.Gaussian(value, 0.15 * value) for tag, value in PARAMETERS.items()}
        | {tag: ie.Gaussian(value, 1.0 if tag.startswith("m") else 0.05) for tag, value in START.items()},
        measurement_noise=SENSOR_NOISE,
        # With none on the constants, the filter would grow sure of what it found while still far off.
        process_noise={"m_A": 2.0, "T_R": 0.005, "T_M": 0.005, "T_EK": 0.005, "dH": 2.0, "k0": 0.02},
    )
    return m


def controller_options() -> dict[str, Any]:
    """For `ie.NMPC`. Add `uncertain=SCENARIOS` for a robust controller, or its tags for one that learns."""
    return {"maximize": "m_P", "bounds": BOUNDS, "move_weights": MOVE_WEIGHTS, "settle": False}
