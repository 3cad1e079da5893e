"""An oil cooler whose only holdup is the heat in its wall: HeatExchangerLumpedCapacitance.

One state. The wall temperature is given by an algebraic equation and also differentiated, and its
derivative enters the overall energy balance. Both outlets jump with the inputs.
"""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.unit_models import HeatExchangerLumpedCapacitance

from tests.cases.heat_exchanger import liquid

U = pyo.units


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 100], time_units=U.s)
    fs.oil = liquid("oil")
    fs.water = liquid("water")
    fs.exchanger = hx = HeatExchangerLumpedCapacitance(
        hot_side={"property_package": fs.oil},
        cold_side={"property_package": fs.water},
        dynamic=False,
        dynamic_heat_balance=True,
    )
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    hx.area.fix(2.0)
    hx.ua_hot_side.fix(1200.0)
    hx.ua_cold_side.fix(2400.0)
    hx.heat_capacity_wall = 4e4
    hx.temperature_wall[:].set_value(330.0)
    hx.delta_temperature_in[:].set_value(70.0)
    hx.delta_temperature_out[:].set_value(55.0)
    for inlet, outlet, name, flow, entering, leaving in (
        (hx.hot_side_inlet, hx.hot_side_outlet, "oil", 3.0, 390.0, 350.0),
        (hx.cold_side_inlet, hx.cold_side_outlet, "water", 25.0, 295.0, 320.0),
    ):
        inlet.flow_mol_phase_comp[:, "Liq", name].fix(flow)
        inlet.temperature.fix(entering)
        inlet.pressure.fix(2e5)
        outlet.flow_mol_phase_comp[:, "Liq", name].set_value(flow)
        outlet.temperature[:].set_value(leaving)
    hx.dT_wall_dt[0].fix(0.0)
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
            "wall": hx.temperature_wall[:],
        },
        "sample_time": 10.0,
        "step": {"oil_temperature": 410.0, "water_flow": 18.0},
    }
