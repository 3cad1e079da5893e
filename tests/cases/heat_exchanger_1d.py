"""A counter-current oil cooler, discretised in length (5 cells): HeatExchanger1D.

Ten states, one temperature a cell on each side. The sides flow in opposite directions, so their
inlet nodes, whose holdups are in no balance, lie at opposite ends.
"""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.unit_models import HeatExchanger1D, HeatExchangerFlowPattern

from tests.cases.heat_exchanger import liquid

U = pyo.units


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
