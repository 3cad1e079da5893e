"""Starts with absent species, trace species and stored values, against closed forms."""

import numpy as np
import pyomo.environ as pyo
import pytest
from idaes.core import Component, FlowsheetBlock, LiquidPhase
from idaes.models.properties.examples.saponification_thermo import SaponificationParameterBlock
from idaes.models.properties.modular_properties import GenericParameterBlock
from idaes.models.properties.modular_properties.eos.ideal import Ideal
from idaes.models.properties.modular_properties.pure.ConstantProperties import Constant
from idaes.models.properties.modular_properties.state_definitions import FTPx
from idaes.models.unit_models import Heater
from pyomo.dae import ContinuousSet, DerivativeVar

import idaes_estim as ie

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


def check_washing_in(m, feed, outlet, start, end):
    """The residence time is 20 s."""
    m.fs.plant = ie.PlantModel(inputs={"feed": feed}, measured={"outlet": outlet}, sample_time=10)
    found = ie.simulate(m.fs.plant, inputs={"feed": end}, steps=3).truth["outlet"]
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
