"""Starts with absent species, open outflows and stored values, against closed forms."""

import numpy as np
import pyomo.environ as pyo
import pytest
from idaes.core import Component, FlowsheetBlock, LiquidPhase
from idaes.models.properties.examples.saponification_thermo import SaponificationParameterBlock
from idaes.models.properties.modular_properties import GenericParameterBlock
from idaes.models.properties.modular_properties.eos.ideal import Ideal
from idaes.models.properties.modular_properties.pure.ConstantProperties import Constant
from idaes.models.properties.modular_properties.state_definitions import FcPh, FcTP, FTPx
from idaes.models.unit_models import Heater
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.stats import gamma

import idaes_estim as ie
from tests import stock
from tests.cases.gas_tank import flue_gas

U = pyo.units


def vessel(package, volume):
    """A full vessel, not discretised, that starts at its steady state."""
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 50], time_units=U.s)
    fs.liquid = package
    fs.tank = tank = Heater(property_package=fs.liquid)
    tank.control_volume.volume.fix(volume)
    tank.heat_duty.fix(0)
    tank.inlet.temperature.fix(300)
    tank.inlet.pressure.fix(2e5)
    fs.fix_initial_conditions()
    return m, tank


def check_washing_in(m, feed, outlet, start, end, fed=None):
    """The residence time is 20 s."""
    m.fs.plant = ie.PlantModel(inputs={"feed": feed}, measured={"outlet": outlet}, sample_time=10)
    found = ie.simulate(m.fs.plant, inputs={"feed": end if fed is None else fed}, steps=3).truth["outlet"]
    assert found.to_numpy() == pytest.approx(end + (start - end) * np.exp(-found.index.to_numpy() / 20))


def test_species_that_are_absent():
    m, tank = vessel(SaponificationParameterBlock(), 0.02)
    tank.inlet.flow_vol.fix(1e-3)
    for j, c in {"H2O": 55388, "NaOH": 60, "EthylAcetate": 50, "SodiumAcetate": 0, "Ethanol": 0}.items():
        tank.inlet.conc_mol_comp[:, j].fix(c)
    check_washing_in(m, tank.inlet.conc_mol_comp[:, "Ethanol"], tank.outlet.conc_mol_comp[:, "Ethanol"], 0, 5)


@pytest.mark.parametrize("trace", [1e-5, 1e-6, 1e-8])
def test_a_trace_species_in_a_large_vessel(trace):
    species = {
        "type": Component,
        "enth_mol_liq_comp": Constant,
        "dens_mol_liq_comp": Constant,
        "parameter_data": {
            "mw": (0.05, U.kg / U.mol),
            "cp_mol_liq_comp_coeff": (100, U.J / U.mol / U.K),
            "dens_mol_liq_comp_coeff": (2e4, U.mol / U.m**3),
        },
    }
    package = GenericParameterBlock(
        components={name: dict(species) for name in "ABC"},
        phases={"Liq": {"type": LiquidPhase, "equation_of_state": Ideal}},
        base_units={"time": U.s, "length": U.m, "mass": U.kg, "amount": U.mol, "temperature": U.K},
        state_definition=FTPx,
        state_bounds={"temperature": (273, 320, 450, U.K), "pressure": (5e4, 2e5, 1e6, U.Pa)},
        pressure_ref=(1e5, U.Pa),
        temperature_ref=(298.15, U.K),
        include_enthalpy_of_formation=False,
    )
    m, tank = vessel(package, 5.0)
    tank.inlet.flow_mol.fix(5e3)
    for j, x in {"A": 0.3, "B": 0.7 - trace, "C": trace}.items():
        tank.inlet.mole_frac_comp[:, j].fix(x)
    check_washing_in(m, tank.inlet.temperature, tank.outlet.temperature, 300, 310)
    assert m.fs.plant.n_states == 3


def leave_rest(cv):
    """Without zero accumulation, the first time point leaves a full vessel's outflow open."""
    cv.material_accumulation[...].unfix()
    cv.energy_accumulation[...].unfix()


def test_a_tube_that_starts_clean():
    m, plant, _ = stock.load("pfr", cells=4)
    cv = m.fs.tube.control_volume
    leave_rest(cv)
    m.fs.tube.inlet.conc_mol_comp[:, "EthylAcetate"].fix(0)
    for x in list(cv.length_domain)[1:]:
        state = cv.properties[0, x]
        state.flow_vol.set_value(1.0)
        state.temperature.fix(300)
        for j in ("NaOH", "EthylAcetate", "SodiumAcetate", "Ethanol"):
            state.conc_mol_comp[j].fix(0)
    found = ie.simulate(plant, steps=6).truth["naoh"]
    assert found.to_numpy() == pytest.approx(12 * gamma.cdf(found.index, 4, scale=1.5), abs=1e-5)


def test_a_batch_reactor():
    m, plant, _ = stock.load("cstr_fixed_volume")
    tank, cv = m.fs.tank, m.fs.tank.control_volume
    leave_rest(cv)
    tank.inlet.flow_vol.fix(0)
    tank.outlet.flow_vol[:].set_value(1.0)
    tank.outlet.temperature[0].fix(303)
    for j, c in {"NaOH": 0.5, "EthylAcetate": 0.5, "SodiumAcetate": 0, "Ethanol": 0}.items():
        tank.outlet.conc_mol_comp[0, j].fix(c)
    tank.heat_duty.fix(0)
    found = ie.simulate(plant, steps=3).truth["naoh"]
    k = 3.132e6 * np.exp(-43000 / 8.31446 / 303)
    assert found.to_numpy() == pytest.approx(1 / (2 + k * found.index.to_numpy()), rel=1e-3)


@pytest.mark.parametrize("definition", [FTPx, FcTP, FcPh])
def test_a_gas_of_given_composition_keeps_its_outflow(definition):
    """With no flow at all, component flows would allow any composition, and a state too many."""
    bounds = {"temperature": (200, 300, 600, U.K), "pressure": (5e4, 3e5, 2e6, U.Pa)}
    bounds["flow_mol" if definition is FTPx else "flow_mol_comp"] = 0, 5, 100, U.mol / U.s
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 50], time_units=U.s)
    fs.gas = flue_gas(state_definition=definition, state_bounds=bounds)
    fs.tank = tank = Heater(property_package=fs.gas)
    feed, contents = tank.control_volume.properties_in, tank.control_volume.properties_out
    for state in feed.values():
        state.pressure.fix(3e5)
        state.temperature.fix(310)
        state.flow_mol_phase.fix(10)
        state.mole_frac_comp["CO2"].fix(0.5)
        if definition is FTPx:
            state.mole_frac_comp["N2"].fix(0.5)
    tank.heat_duty.fix(0)
    tank.control_volume.volume.fix(200 * 8.314462618 * 310 / 3e5)
    contents[0].temperature.fix(310)
    contents[0].mole_frac_comp["CO2"].fix(0.1)
    check_washing_in(m, tank.heat_duty, contents[:].mole_frac_comp["CO2"], 0.1, 0.5, 0)
    assert fs.plant.n_states == 2


@pytest.mark.parametrize("guessed", [True, False])
def test_a_drum_started_by_its_temperature(guessed):
    m, plant, step = stock.load("flash_drum")
    cv, expected = m.fs.drum.control_volume, stock.reference("flash_drum")[1]["temperature"]
    leave_rest(cv)
    for variable in () if guessed else cv.properties_out[0].component_data_objects(pyo.Var):
        variable.set_value(0.5 if "frac" in variable.local_name else 300, skip_validation=True)
    cv.properties_out[0].temperature.fix(expected.iloc[3])
    found = ie.simulate(plant, inputs=step, steps=7).truth["temperature"]
    assert plant.n_states == 1
    assert found.to_numpy() == pytest.approx(expected.iloc[3:].to_numpy(), abs=1e-3)


@pytest.mark.parametrize("valves", [["fill"], ["vent"], ["fill", "vent"]])
def test_valves_that_start_shut(valves):
    m, plant, step = stock.load("gas_tank")
    for valve in valves:
        m.fs.component(valve).valve_opening.fix(0)
    expected = stock.reference("gas_tank")[1][["pressure", "temperature", "co2"]]
    found = ie.simulate(plant, inputs=step, steps=10).truth[expected.columns]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_tank_that_starts_at_the_pressure_that_it_vents_to():
    found = []
    for pressure in (1e5, 1.001e5):
        m, plant, step = stock.load("gas_tank")
        m.fs.tank.outlet.pressure[0].fix(pressure)
        found.append(ie.simulate(plant, inputs=step, steps=3).truth.iloc[1:])
    np.testing.assert_allclose(*found, rtol=1e-3)


def undiscretised(rule):
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 4))
    m.x = pyo.Var(m.t, initialize=2.0)
    m.dx = DerivativeVar(m.x)
    m.balance = pyo.Constraint(m.t, rule=rule)
    m.plant = ie.PlantModel(measured={"x": m.x}, sample_time=1)
    return m


def test_a_stored_value_is_the_start_where_the_first_point_has_no_equation():
    m = undiscretised(lambda m, t: m.dx[t] == -m.x[t] if t else pyo.Constraint.Skip)
    assert ie.simulate(m.plant, steps=1).truth["x"].tolist() == pytest.approx([2, 2 / np.e])


def test_an_equation_too_many_with_nothing_to_unfix():
    m = undiscretised(lambda m, t: m.dx[t] == -m.x[t])
    m.y = pyo.Var(m.t)
    m.twice = pyo.Constraint(m.t, [1, 2], rule=lambda m, t, i: i * m.y[t] == 1)
    with pytest.raises(ie.FlowsheetError, match=r"too many equations, by 1. Deactivate one of twice"):
        m.plant.refresh()
