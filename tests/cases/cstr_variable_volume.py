"""Saponification CSTR whose volume is an input, and steps down.

Five states. Every holdup jumps with the volume, while the concentrations and the temperature do not.
"""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.properties.examples.saponification_reactions import (
    SaponificationReactionParameterBlock,
)
from idaes.models.properties.examples.saponification_thermo import (
    SaponificationParameterBlock,
)
from idaes.models.unit_models import CSTR

FEED = {"H2O": 55388.0, "NaOH": 60.0, "EthylAcetate": 50.0, "SodiumAcetate": 0.0, "Ethanol": 0.0}
GUESS = {"H2O": 55388.0, "NaOH": 10.0, "EthylAcetate": 1.0, "SodiumAcetate": 50.0, "Ethanol": 50.0}


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 50], time_units=pyo.units.s)
    fs.liquid = SaponificationParameterBlock()
    fs.kinetics = SaponificationReactionParameterBlock(property_package=fs.liquid)
    fs.tank = tank = CSTR(
        property_package=fs.liquid,
        reaction_package=fs.kinetics,
        has_holdup=True,
        has_heat_transfer=True,
        has_heat_of_reaction=True,
    )
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    tank.volume.fix(0.04)
    tank.heat_duty.fix(5e3)
    tank.inlet.flow_vol.fix(1e-3)
    tank.inlet.temperature.fix(303.0)
    tank.inlet.pressure.fix(1.2e5)
    for j, c in FEED.items():
        tank.inlet.conc_mol_comp[:, j].fix(c)
        tank.outlet.conc_mol_comp[:, j].set_value(GUESS[j])
    tank.outlet.flow_vol[:].set_value(1e-3)
    tank.outlet.temperature[:].set_value(305.0)
    fs.fix_initial_conditions()
    return m


def spec(m):
    tank = m.fs.tank
    return {
        "flowsheet": m.fs,
        "inputs": {
            "feed_flow": tank.inlet.flow_vol[:],
            "feed_naoh": tank.inlet.conc_mol_comp[:, "NaOH"],
            "volume": tank.volume[:],
        },
        "measured": {
            "temperature": tank.outlet.temperature[:],
            "naoh": tank.outlet.conc_mol_comp[:, "NaOH"],
            "ethanol": tank.outlet.conc_mol_comp[:, "Ethanol"],
            "outflow": tank.outlet.flow_vol[:],
        },
        "sample_time": 5.0,
        "step": {"feed_flow": 1.1e-3, "volume": 0.025},
    }
