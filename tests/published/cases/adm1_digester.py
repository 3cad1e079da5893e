"""WaterTAP's anaerobic digester on ADM1, as in its test, made dynamic. Needs watertap and pytest."""

from unittest.mock import patch

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.core.base.control_volume0d import ControlVolume0DBlockData
from idaes.core.util.dyn_utils import copy_values_at_time
from idaes.logger import CRITICAL
from watertap.property_models.unit_specific.anaerobic_digestion import (
    adm1_properties,
    adm1_properties_vapor,
    adm1_reactions,
)
from watertap.unit_models.anaerobic_digester import AD
from watertap.unit_models.tests import test_anaerobic_digester

import idaes_estim as ie

DAY = 86400
TIMES = [0, DAY / 4, DAY / 2]


def build():
    steady = test_anaerobic_digester.build()
    steady.fs.unit.initialize()

    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=TIMES, time_units=pyo.units.s)
    fs.props = adm1_properties.ADM1ParameterBlock()
    fs.props_vap = adm1_properties_vapor.ADM1_vaporParameterBlock()
    fs.rxn_props = adm1_reactions.ADM1ReactionParameterBlock(property_package=fs.props)
    # The unit adds its volume only after the balances that need it, so here that comes first.
    volume = ControlVolume0DBlockData
    add_geometry, add_state_blocks = volume.add_geometry, volume.add_state_blocks
    with patch.multiple(
        volume,
        add_geometry=lambda block: None,
        add_state_blocks=lambda block, **options: (add_geometry(block), add_state_blocks(block, **options)),
    ):
        fs.unit = digester = AD(
            liquid_property_package=fs.props,
            vapor_property_package=fs.props_vap,
            reaction_package=fs.rxn_props,
            has_heat_transfer=True,
        )
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=len(TIMES) - 1)
    for t in fs.time:
        copy_values_at_time(fs, steady.fs, t, 0.0, outlvl=CRITICAL)
    for variable in digester.inlet, digester.volume_liquid, digester.volume_vapor:
        variable.fix()
    digester.liquid_outlet.temperature.fix()
    fs.fix_initial_conditions()
    m.plant = ie.PlantModel(
        inputs={"Q": digester.inlet.flow_vol},
        measured={"gas": digester.vapor_outlet.flow_vol, "pH": digester.liquid_phase.reactions[:].pH},
        inferred={"acetate": digester.liquid_outlet.conc_mass_comp[:, "S_ac"]},
        sample_time=DAY / 4,
    )
    return m
