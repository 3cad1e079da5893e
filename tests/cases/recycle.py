"""Two saponification CSTRs in series, with a Mixer, a Separator and a recycle.

Twelve accumulation terms but ten states. Both tanks are full, so the recycle makes an algebraic
loop in the flow that runs through both of their hidden constraints.
"""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.properties.examples.saponification_reactions import (
    SaponificationReactionParameterBlock,
)
from idaes.models.properties.examples.saponification_thermo import (
    SaponificationParameterBlock,
)
from idaes.models.unit_models import CSTR, Mixer, MomentumMixingType, Separator
from pyomo.network import Arc, Port

FEED = {"H2O": 55388.0, "NaOH": 60.0, "EthylAcetate": 50.0, "SodiumAcetate": 0.0, "Ethanol": 0.0}
GUESS = {"H2O": 55388.0, "NaOH": 10.0, "EthylAcetate": 1.0, "SodiumAcetate": 50.0, "Ethanol": 50.0}


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 100], time_units=pyo.units.s)
    fs.liquid = SaponificationParameterBlock()
    fs.kinetics = SaponificationReactionParameterBlock(property_package=fs.liquid)
    fs.mixer = Mixer(
        property_package=fs.liquid,
        dynamic=False,
        inlet_list=["feed", "recycle"],
        momentum_mixing_type=MomentumMixingType.none,
    )
    fs.tank = CSTR(
        [1, 2],
        property_package=fs.liquid,
        reaction_package=fs.kinetics,
        has_holdup=True,
        has_heat_transfer=True,
        has_heat_of_reaction=True,
    )
    fs.splitter = Separator(property_package=fs.liquid, dynamic=False, outlet_list=["product", "recycle"])
    fs.to_first = Arc(source=fs.mixer.outlet, destination=fs.tank[1].inlet)
    fs.to_second = Arc(source=fs.tank[1].outlet, destination=fs.tank[2].inlet)
    fs.to_splitter = Arc(source=fs.tank[2].outlet, destination=fs.splitter.inlet)
    fs.to_mixer = Arc(source=fs.splitter.recycle, destination=fs.mixer.recycle)
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    for port in m.component_data_objects(Port):
        port.flow_vol[:].set_value(1e-3)
        port.temperature[:].set_value(304.0)
        for j, c in GUESS.items():
            port.conc_mol_comp[:, j].set_value(c)
    fs.mixer.feed.flow_vol.fix(1e-3)
    fs.mixer.feed.temperature.fix(303.0)
    fs.mixer.feed.pressure.fix(1.2e5)
    for j, c in FEED.items():
        fs.mixer.feed.conc_mol_comp[:, j].fix(c)
    fs.mixer.outlet.pressure.fix(1.2e5)
    fs.tank[1].volume.fix(0.02)
    fs.tank[2].volume.fix(0.04)
    fs.tank[1].heat_duty.fix(5e3)
    fs.tank[2].heat_duty.fix(0.0)
    fs.splitter.split_fraction[:, "recycle"].fix(0.4)
    fs.fix_initial_conditions()
    return m


def spec(m):
    fs = m.fs
    return {
        "flowsheet": fs,
        "inputs": {
            "feed_naoh": fs.mixer.feed.conc_mol_comp[:, "NaOH"],
            "recycled": fs.splitter.split_fraction[:, "recycle"],
            "duty": fs.tank[1].heat_duty[:],
        },
        "measured": {
            "temperature": fs.splitter.product.temperature[:],
            "naoh": fs.splitter.product.conc_mol_comp[:, "NaOH"],
            "first_ester": fs.tank[1].outlet.conc_mol_comp[:, "EthylAcetate"],
            "loop_flow": fs.mixer.outlet.flow_vol[:],
        },
        "sample_time": 10.0,
        "step": {"feed_naoh": 70.0, "recycled": 0.6, "duty": 2e4},
    }
