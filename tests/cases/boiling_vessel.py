"""A heated vessel of water on IAPWS-95, whose contents can cross the saturation line."""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.properties.iapws95 import Iapws95ParameterBlock
from idaes.models.unit_models import Heater

import idaes_estim as ie

FEED, PRESSURE = 10.0, 5e5  # mol/s and Pa


def build(feed_enthalpy, duty, volume, outlet_valve):
    """With the valve, the outflow is in proportion to the pressure. Without, the pressure is the feed's."""
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 1], time_units=pyo.units.s)
    fs.water = Iapws95ParameterBlock()
    fs.vessel = vessel = Heater(property_package=fs.water, has_pressure_change=outlet_valve)
    fs.opening = pyo.Var(fs.time, initialize=1)
    if outlet_valve:
        fs.outflow = pyo.Constraint(
            fs.time,
            rule=lambda _, t: (
                vessel.outlet.flow_mol[t] == FEED * fs.opening[t] * vessel.outlet.pressure[t] / PRESSURE
            ),
        )
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=2, wrt=fs.time)

    vessel.control_volume.volume.fix(volume)
    vessel.heat_duty.fix(duty)
    fs.opening.fix(1)
    vessel.inlet.flow_mol.fix(FEED)
    vessel.inlet.enth_mol.fix(feed_enthalpy)
    vessel.inlet.pressure.fix(PRESSURE)
    fs.fix_initial_conditions()
    water = vessel.control_volume.properties_out
    m.plant = ie.PlantModel(
        inputs={"Q": vessel.heat_duty},
        measured={"T": water[:].temperature, "F": vessel.outlet.flow_mol},
        inferred={"h": vessel.outlet.enth_mol, "vapour": water[:].vapor_frac},
        sample_time=1,
    )
    return m
