"""Two gas vessels joined by a pipe with no resistance, between two valves.

Six accumulation terms but five states: the vessels share one pressure, so the constraint runs
through an Arc, and the flow between them follows only from its derivative.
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
    fs.buffer = Heater(property_package=fs.gas, has_holdup=True)
    fs.vent = Valve(property_package=fs.gas, dynamic=False, has_holdup=False)
    fs.to_tank = Arc(source=fs.fill.outlet, destination=fs.tank.inlet)
    fs.to_buffer = Arc(source=fs.tank.outlet, destination=fs.buffer.inlet)
    fs.to_vent = Arc(source=fs.buffer.outlet, destination=fs.vent.inlet)
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    fs.fill.inlet.pressure.fix(5e5)
    fs.fill.inlet.temperature.fix(310.0)
    fs.fill.inlet.mole_frac_comp[:, "N2"].fix(0.7)
    fs.fill.inlet.mole_frac_comp[:, "CO2"].fix(0.3)
    fs.vent.outlet.pressure.fix(1e5)
    for valve in (fs.fill, fs.vent):
        valve.Cv.fix(0.02)
        valve.valve_opening.fix(0.5)
    fs.tank.control_volume.volume.fix(0.5)
    fs.tank.heat_duty.fix(0.0)
    fs.buffer.control_volume.volume.fix(0.2)
    fs.buffer.heat_duty.fix(-1e3)
    fs.fix_initial_conditions()
    return m


def spec(m):
    fs = m.fs
    return {
        "flowsheet": fs,
        "inputs": {
            "fill": fs.fill.valve_opening[:],
            "duty": fs.tank.heat_duty[:],
            "feed_pressure": fs.fill.inlet.pressure[:],
        },
        "measured": {
            "pressure": fs.tank.outlet.pressure[:],
            "temperature": fs.tank.outlet.temperature[:],
            "buffer_temperature": fs.buffer.outlet.temperature[:],
            "pipe_flow": fs.tank.outlet.flow_mol[:],
            "vent_flow": fs.vent.outlet.flow_mol[:],
        },
        "sample_time": 2.0,
        "step": {"fill": 0.7, "duty": 3e3},
    }
