"""A stirred tank on WaterTAP's ASM2d, with the feed of its aerobic test, made dynamic. Needs watertap."""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.unit_models import CSTR
from watertap.property_models.unit_specific.activated_sludge import asm2d_properties, asm2d_reactions

import idaes_estim as ie

TIMES = [0, 900, 1800]

# In g/m3. The test gives all the others a trace.
FEED = {
    "S_O2": 10,
    "S_NH4": 16,
    "S_PO4": 3.6,
    "S_F": 30,
    "S_A": 20,
    "S_I": 30,
    "X_I": 25,
    "X_S": 125,
    "X_H": 30,
}


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=TIMES, time_units=pyo.units.s)
    fs.props = asm2d_properties.ASM2dParameterBlock()
    fs.reactions = asm2d_reactions.ASM2dReactionParameterBlock(property_package=fs.props)
    fs.tank = tank = CSTR(property_package=fs.props, reaction_package=fs.reactions)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=len(TIMES) - 1)
    tank.inlet.flow_vol.fix(18446 / 86400)
    tank.inlet.temperature.fix(298.15)
    tank.inlet.pressure.fix(101325)
    tank.inlet.alkalinity.fix(61 / 12 * 1e-3)
    for (_, name), concentration in tank.inlet.conc_mass_comp.items():
        concentration.fix(1e-3 * FEED.get(name, 1e-8))
    tank.volume.fix(1333)
    fs.fix_initial_conditions()
    outlet = tank.outlet.conc_mass_comp
    m.plant = ie.PlantModel(
        inputs={"Q": tank.inlet.flow_vol},
        measured={"O2": outlet[:, "S_O2"], "NH4": outlet[:, "S_NH4"]},
        inferred={"biomass": outlet[:, "X_H"]},
        sample_time=900,
    )
    return m
