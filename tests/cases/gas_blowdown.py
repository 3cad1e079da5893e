"""The gas receiver under perfect pressure control: its pressure is an input, and steps down.

Three accumulation terms but two states. Gas leaves at once, and what stays expands and cools, so the
temperature jumps along with the holdups.
"""

import pyomo.environ as pyo
from idaes.core import Component, FlowsheetBlock, VaporPhase
from idaes.models.properties.modular_properties import GenericParameterBlock
from idaes.models.properties.modular_properties.eos.ideal import Ideal
from idaes.models.properties.modular_properties.pure.ConstantProperties import Constant
from idaes.models.properties.modular_properties.state_definitions import FTPx
from idaes.models.unit_models import Heater, Valve
from pyomo.network import Arc

U = pyo.units


def gas(mw, cp):
    return {
        "type": Component,
        "enth_mol_ig_comp": Constant,
        "parameter_data": {
            "mw": (mw, U.kg / U.mol),
            "cp_mol_ig_comp_coeff": (cp, U.J / U.mol / U.K),
        },
    }


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 20], time_units=U.s)
    fs.gas = GenericParameterBlock(
        components={"N2": gas(0.028, 29.1), "CO2": gas(0.044, 37.1)},
        phases={"Vap": {"type": VaporPhase, "equation_of_state": Ideal}},
        base_units={"time": U.s, "length": U.m, "mass": U.kg, "amount": U.mol, "temperature": U.K},
        state_definition=FTPx,
        state_bounds={
            "flow_mol": (0, 5, 100, U.mol / U.s),
            "temperature": (200, 300, 600, U.K),
            "pressure": (5e4, 3e5, 2e6, U.Pa),
        },
        pressure_ref=(1e5, U.Pa),
        temperature_ref=(298.15, U.K),
        include_enthalpy_of_formation=False,
    )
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
