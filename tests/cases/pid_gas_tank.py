"""The gas receiver with its vent under the stock PID pressure controller.

Five accumulation terms but four states: the derivative term differentiates the pressure, which the
holdups already set, and it closes an algebraic loop through the vent. The output meets its upper
bound during the step and leaves it again.
"""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.control.controller import (
    ControllerAntiwindupType,
    ControllerMVBoundType,
    ControllerType,
    PIDController,
)
from idaes.models.unit_models import Heater, Valve
from pyomo.network import Arc

from tests.cases.gas_tank import flue_gas

U = pyo.units


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 30], time_units=U.s)
    fs.gas = flue_gas()
    fs.fill = Valve(property_package=fs.gas, dynamic=False, has_holdup=False)
    fs.tank = Heater(property_package=fs.gas, has_holdup=True)
    fs.vent = Valve(property_package=fs.gas, dynamic=False, has_holdup=False)
    fs.pid = pid = PIDController(
        process_var=fs.tank.control_volume.properties_out[:].pressure,
        manipulated_var=fs.vent.valve_opening,
        controller_type=ControllerType.PID,
        mv_bound_type=ControllerMVBoundType.SMOOTH_BOUND,
        antiwindup_type=ControllerAntiwindupType.BACK_CALCULATION,
        calculate_initial_integral=False,
    )
    fs.to_tank = Arc(source=fs.fill.outlet, destination=fs.tank.inlet)
    fs.to_vent = Arc(source=fs.tank.outlet, destination=fs.vent.inlet)
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    fs.fill.inlet.pressure.fix(5e5)
    fs.fill.inlet.temperature.fix(310.0)
    fs.fill.inlet.mole_frac_comp[:, "N2"].fix(0.7)
    fs.fill.inlet.mole_frac_comp[:, "CO2"].fix(0.3)
    fs.vent.outlet.pressure.fix(1e5)
    fs.fill.Cv.fix(0.02)
    fs.fill.valve_opening.fix(0.5)
    fs.vent.Cv.fix(0.02)
    fs.vent.valve_opening.unfix()
    fs.vent.valve_opening[:].set_value(0.5)
    fs.tank.control_volume.volume.fix(0.5)
    fs.tank.heat_duty.fix(0.0)

    pid.setpoint.fix(3e5)
    pid.gain_p.fix(-1e-5)
    pid.gain_i.fix(-4e-6)
    pid.gain_d.fix(-5e-6)
    pid.gain_b.fix(0.5)
    pid.mv_ref.fix(0.5)
    pid.mv_lb = 0.1
    pid.mv_ub = 0.69
    pid.smooth_eps = 3e-3

    pid.mv_integral_component[0].fix(0.0)
    pid.derivative_term[0].fix(0.0)
    fs.tank.outlet.pressure[0].fix(3e5)
    fs.tank.outlet.temperature[0].fix(310.0)
    fs.tank.outlet.mole_frac_comp[0, "CO2"].fix(0.1)
    return m


def spec(m):
    fs = m.fs
    return {
        "flowsheet": fs,
        "inputs": {"fill": fs.fill.valve_opening[:], "setpoint": fs.pid.setpoint[:]},
        "measured": {
            "pressure": fs.tank.outlet.pressure[:],
            "temperature": fs.tank.outlet.temperature[:],
            "co2": fs.tank.outlet.mole_frac_comp[:, "CO2"],
            "vent": fs.vent.valve_opening[:],
        },
        "sample_time": 3.0,
        "step": {"fill": 0.65, "setpoint": 2.9e5},
    }
