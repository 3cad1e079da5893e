"""A full vessel that heats water and glycol, on modular properties with component flows as the state.

Three accumulation terms but two states. The density depends on the composition, so the outflow
does not equal the inflow, and the holdups set only the ratio of the outlet's state variables.
"""

import pyomo.environ as pyo
from idaes.core import Component, FlowsheetBlock, LiquidPhase
from idaes.models.properties.modular_properties import GenericParameterBlock
from idaes.models.properties.modular_properties.eos.ideal import Ideal
from idaes.models.properties.modular_properties.pure.ConstantProperties import Constant
from idaes.models.properties.modular_properties.state_definitions import FcTP
from idaes.models.unit_models import Heater

U = pyo.units
# Molar mass, heat capacity and molar density.
DATA = {"water": (0.018, 75.3, 55400.0), "glycol": (0.062, 149.5, 17900.0)}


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
        state_definition=FcTP,
        state_bounds={"temperature": (273, 320, 450, U.K), "pressure": (5e4, 2e5, 1e6, U.Pa)},
        pressure_ref=(1e5, U.Pa),
        temperature_ref=(298.15, U.K),
        include_enthalpy_of_formation=False,
    )


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 100], time_units=U.s)
    fs.coolant = liquid("water", "glycol")
    fs.heater = heater = Heater(property_package=fs.coolant, has_holdup=True)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    heater.control_volume.volume.fix(0.02)
    heater.heat_duty.fix(3e4)
    heater.inlet.temperature.fix(300.0)
    heater.inlet.pressure.fix(2e5)
    for j, flow in (("water", 16.0), ("glycol", 4.0)):
        heater.inlet.flow_mol_comp[:, j].fix(flow)
        heater.outlet.flow_mol_comp[:, j].set_value(flow)
    fs.fix_initial_conditions()
    return m


def spec(m):
    heater = m.fs.heater
    out = heater.control_volume.properties_out
    return {
        "flowsheet": m.fs,
        "inputs": {"duty": heater.heat_duty[:], "feed_glycol": heater.inlet.flow_mol_comp[:, "glycol"]},
        "measured": {
            "temperature": out[:].temperature,
            "glycol": out[:].mole_frac_comp["glycol"],
            "water_flow": heater.outlet.flow_mol_comp[:, "water"],
        },
        "sample_time": 10.0,
        "step": {"duty": 6e4, "feed_glycol": 8.0},
    }
