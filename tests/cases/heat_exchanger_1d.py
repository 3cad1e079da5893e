"""A counter-current oil cooler, discretised in length (5 cells): HeatExchanger1D.

Ten states, one temperature a cell on each side. The sides flow in opposite directions, so their
inlet nodes, whose holdups are in no balance, lie at opposite ends.
"""

import pyomo.environ as pyo
from idaes.core import Component, FlowsheetBlock, LiquidPhase
from idaes.models.properties.modular_properties import GenericParameterBlock
from idaes.models.properties.modular_properties.eos.ideal import Ideal
from idaes.models.properties.modular_properties.pure.ConstantProperties import Constant
from idaes.models.properties.modular_properties.state_definitions import FpcTP
from idaes.models.unit_models import HeatExchanger1D, HeatExchangerFlowPattern

U = pyo.units
# Molar mass, heat capacity and molar density.
DATA = {"water": (0.018, 75.3, 55400.0), "oil": (0.17, 376.0, 4400.0)}


def liquid(*names):
    components = {
        name: {
            "type": Component,
            "enth_mol_liq_comp": Constant,
            "dens_mol_liq_comp": Constant,
            "parameter_data": {
                "mw": (DATA[name][0], U.kg / U.mol),
                "cp_mol_liq_comp_coeff": (DATA[name][1], U.J / U.mol / U.K),
                "dens_mol_liq_comp_coeff": (DATA[name][2], U.mol / U.m**3),
            },
        }
        for name in names
    }
    return GenericParameterBlock(
        components=components,
        phases={"Liq": {"type": LiquidPhase, "equation_of_state": Ideal}},
        base_units={"time": U.s, "length": U.m, "mass": U.kg, "amount": U.mol, "temperature": U.K},
        state_definition=FpcTP,
        state_bounds={"temperature": (273, 320, 450, U.K), "pressure": (5e4, 2e5, 1e6, U.Pa)},
        pressure_ref=(1e5, U.Pa),
        temperature_ref=(298.15, U.K),
        include_enthalpy_of_formation=False,
    )


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 100], time_units=U.s)
    fs.oil = liquid("oil")
    fs.water = liquid("water")
    fs.exchanger = hx = HeatExchanger1D(
        hot_side={
            "property_package": fs.oil,
            "has_holdup": True,
            "transformation_method": "dae.finite_difference",
            "transformation_scheme": "BACKWARD",
        },
        cold_side={
            "property_package": fs.water,
            "has_holdup": True,
            "transformation_method": "dae.finite_difference",
            "transformation_scheme": "FORWARD",
        },
        flow_type=HeatExchangerFlowPattern.countercurrent,
        finite_elements=5,
    )
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    hx.length.fix(4.0)
    hx.area.fix(2.0)
    hx.heat_transfer_coefficient.fix(400.0)
    hx.hot_side.area.fix(8e-3)
    hx.cold_side.area.fix(3e-3)
    for inlet, outlet, name, flow, entering, leaving in (
        (hx.hot_side_inlet, hx.hot_side_outlet, "oil", 3.0, 390.0, 350.0),
        (hx.cold_side_inlet, hx.cold_side_outlet, "water", 25.0, 295.0, 320.0),
    ):
        inlet.flow_mol_phase_comp[:, "Liq", name].fix(flow)
        inlet.temperature.fix(entering)
        inlet.pressure.fix(2e5)
        outlet.flow_mol_phase_comp[:, "Liq", name].set_value(flow)
        outlet.temperature[:].set_value(leaving)

    for side, inlet_position in ((hx.hot_side, 0), (hx.cold_side, 1)):
        for x in side.length_domain:
            if x != inlet_position:
                side.material_accumulation[0, x, :, :].fix(0.0)
                side.energy_accumulation[0, x, :].fix(0.0)
    return m


def spec(m):
    hx = m.fs.exchanger
    return {
        "flowsheet": m.fs,
        "inputs": {
            "oil_temperature": hx.hot_side_inlet.temperature[:],
            "water_flow": hx.cold_side_inlet.flow_mol_phase_comp[:, "Liq", "water"],
        },
        "measured": {
            "oil_out": hx.hot_side_outlet.temperature[:],
            "water_out": hx.cold_side_outlet.temperature[:],
            "mid_oil": hx.hot_side.properties[:, 0.4].temperature,
        },
        "sample_time": 10.0,
        "step": {"oil_temperature": 410.0, "water_flow": 18.0},
    }
