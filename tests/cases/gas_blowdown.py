"""The gas receiver under perfect pressure control: its pressure is an input, and steps down.

Three accumulation terms but two states. Gas leaves at once, and what stays expands and cools, so the
temperature jumps along with the holdups.
"""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.unit_models import Heater, Valve
from pyomo.network import Arc

from tests.cases.gas_tank import flue_gas

U = pyo.units


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 20], time_units=U.s)
    fs.gas = flue_gas()
    fs.fill = Valve(property_package=fs.gas, dynamic=False, has_holdup=False)
    fs.tank = Heater(property_package=fs.gas, has_holdup=True)
    fs.to_tank = Arc(source=fs.fill.outlet, destination=fs.tank.inlet)
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    fs.fill.inlet.pressure.fix(5e5)
    fs.fill.inlet.temperature.fix(310.0)
    fs.fill.inlet.mole_frac_comp[:, "N2"].fix(0.7)
    fs.fill.inlet.mole_frac_comp[:, "CO2"].fix(0.3)
    fs.fill.Cv.fix(0.02)
    fs.fill.valve_opening.fix(0.5)
    fs.tank.outlet.pressure.fix(3e5)
    fs.tank.control_volume.volume.fix(0.5)
    fs.tank.heat_duty.fix(0.0)
    fs.fix_initial_conditions()
    return m


def spec(m):
    fs = m.fs
    return {
        "flowsheet": fs,
        "inputs": {
            "fill": fs.fill.valve_opening[:],
            "pressure": fs.tank.outlet.pressure[:],
            "feed_temperature": fs.fill.inlet.temperature[:],
        },
        "measured": {
            "temperature": fs.tank.outlet.temperature[:],
            "co2_held": fs.tank.control_volume.material_holdup[:, "Vap", "CO2"],
            "outflow": fs.tank.outlet.flow_mol[:],
        },
        "sample_time": 2.0,
        "step": {"pressure": 2.2e5},
    }
