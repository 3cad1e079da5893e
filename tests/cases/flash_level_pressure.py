"""The benzene-toluene drum with its level and pressure as inputs, both stepping down.

One state. The holdups jump with either input, and the composition too, as liquid flashes off.
The two steps are sized so that neither outflow has to reverse during the jump. Both outflows do pass
the property package's upper bound on flows then, as they must in any true step.
"""

import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models.properties.modular_properties import GenericParameterBlock
from idaes.models.properties.modular_properties.examples.BT_ideal import configuration
from idaes.models.unit_models import Heater


def guess(state, temperature, vapour):
    state.temperature.set_value(temperature)
    state.flow_mol.set_value(10.0)
    state.flow_mol_phase["Vap"].set_value(10.0 * vapour)
    state.flow_mol_phase["Liq"].set_value(10.0 * (1 - vapour))
    state.temperature_bubble["Vap", "Liq"].set_value(365.0)
    state.temperature_dew["Vap", "Liq"].set_value(372.0)
    state._teq["Vap", "Liq"].set_value(max(temperature, 365.0))
    state._t1_Vap_Liq.set_value(max(temperature, 365.0))
    for phase, benzene in (("Liq", 0.4), ("Vap", 0.62)):
        state.mole_frac_phase_comp[phase, "benzene"].set_value(benzene)
        state.mole_frac_phase_comp[phase, "toluene"].set_value(1 - benzene)


def build():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 200], time_units=pyo.units.s)
    fs.aromatics = GenericParameterBlock(**configuration)
    fs.drum = drum = Heater(property_package=fs.aromatics, has_holdup=True, has_phase_equilibrium=True)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=10)

    cv = drum.control_volume
    for t in fs.time:
        guess(cv.properties_in[t], 360.0, 0.01)
        guess(cv.properties_out[t], 368.0, 0.4)
    cv.volume.fix(0.15)
    cv.phase_fraction[:, "Liq"].fix(0.4)
    drum.heat_duty.fix(1.5e5)
    drum.inlet.flow_mol.fix(10.0)
    drum.inlet.temperature.fix(360.0)
    drum.inlet.pressure.fix(101325.0)
    drum.inlet.mole_frac_comp[:, "benzene"].fix(0.5)
    drum.inlet.mole_frac_comp[:, "toluene"].fix(0.5)

    cv.material_accumulation[0, :, :].fix(0.0)
    cv.energy_accumulation[0, :].fix(0.0)
    return m


def spec(m):
    drum = m.fs.drum
    out = drum.control_volume.properties_out
    return {
        "flowsheet": m.fs,
        "inputs": {
            "duty": drum.heat_duty[:],
            "level": drum.control_volume.phase_fraction[:, "Liq"],
            "pressure": drum.inlet.pressure[:],
        },
        "measured": {
            "temperature": out[:].temperature,
            "liquid_benzene": out[:].mole_frac_phase_comp["Liq", "benzene"],
            "vapour_flow": out[:].flow_mol_phase["Vap"],
        },
        "sample_time": 20.0,
        "step": {"level": 0.3984, "pressure": 9.5e4},
    }
