"""What cannot be compiled is refused by name."""

import pyomo.environ as pyo
import pytest
from idaes.core import FlowsheetBlock
from pyomo.dae import ContinuousSet, DerivativeVar

import idaes_estim as ie
from tests import stock


def tank():
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 3))
    m.level, m.feed, m.out = (pyo.Var(m.t, initialize=1.0) for _ in range(3))
    m.rise = DerivativeVar(m.level)
    m.k = pyo.Var(initialize=0.5)
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.rise[t] == m.feed[t] - m.out[t])
    m.valve = pyo.Constraint(m.t, rule=lambda m, t: m.out[t] == m.k * m.level[t])
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=3)
    m.level[0].fix()
    m.feed.fix()
    m.k.fix()
    return m


def replace_valve(m, rule):
    m.valve.deactivate()
    m.odd = pyo.Constraint(m.t, rule=rule)


def integer(m):
    m.pumps = pyo.Var(m.t, within=pyo.Integers)
    m.count = pyo.Constraint(m.t, rule=lambda m, t: m.pumps[t] == m.level[t])


def singular(m):
    m.a, m.b = pyo.Var(m.t, initialize=0.5), pyo.Var(m.t, initialize=0.5)
    m.first = pyo.Constraint(m.t, rule=lambda m, t: m.a[t] + m.b[t] == m.level[t])
    m.again = pyo.Constraint(m.t, rule=lambda m, t: 2 * m.a[t] + 2 * m.b[t] == 2 * m.level[t])


def second_order(m):
    m.x = pyo.Var(m.t, initialize=0.0)
    m.acceleration = DerivativeVar(m.x, wrt=(m.t, m.t))
    m.spring = pyo.Constraint(m.t, rule=lambda m, t: m.acceleration[t] == -m.x[t])


def missing_library(m):
    m.steam = pyo.ExternalFunction(library="no_such_library.so", function="enthalpy")
    replace_valve(m, lambda m, t: m.out[t] == m.steam(m.level[t]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.k.unfix(), r"too few .* by 1: .*determine k, "),
        (lambda m: m.out.fix() or m.level.fix(), r"too many .*valve\[\*\].*level\[\*\]"),
        (lambda m: m.out[0].fix(7), r"too many initial conditions.*valve\[0\]"),
        (lambda m: m.out[2].fix(), r"out\[\*\] is fixed at some time points"),
        (lambda m: m.k.set_value(None), "k has no value"),
        (lambda m: m.feed[0].set_value(None), r"feed \(feed\[\*\]\) has no value at the start"),
        (lambda m: replace_valve(m, lambda m, t: m.out[t] == m.level[max(t - 1, 0)]), r"odd\[2.0\] couples"),
        (lambda m: m.add_component("end", pyo.Constraint(expr=m.level[3] == 2)), "end holds at only one"),
        (lambda m: replace_valve(m, lambda m, t: m.out[t] ** 2 == -m.level[t]), r"could not be solved.*odd"),
        (integer, r"pumps\[\*\] is an integer"),
        (singular, r"singular: (first|again).*(first|again).*determines [ab]\[\*\], [ab]\[\*\]"),
        (second_order, r"acceleration\[\*\] is a derivative of higher order"),
        (missing_library, "steam calls 'enthalpy'.*cannot be loaded"),
    ],
)
def test_refused_by_name(change, message):
    m = tank()
    change(m)
    m.plant = ie.PlantModel(inputs={"feed": m.feed}, measured={"level": m.level}, sample_time=1)
    with pytest.raises(ie.FlowsheetError, match=message):
        m.plant.refresh()


def test_a_parameter_of_the_start_alone():
    m = tank()
    m.charge = pyo.Param(initialize=2.0, mutable=True)
    m.level[0].unfix()
    m.start = pyo.Constraint(expr=m.level[0] == m.charge)
    m.plant = ie.PlantModel(measured={"level": m.level}, parameters={"h0": m.charge}, sample_time=1)
    with pytest.raises(ie.FlowsheetError, match=r"h0 \(charge\) is used at the first time point alone"):
        m.plant.refresh()


def test_a_start_beyond_a_bound_names_the_bound():
    m, plant, _ = stock.load("cstr_fixed_volume")
    m.fs.tank.heat_duty.fix(5e5)
    with pytest.raises(ie.FlowsheetError, match=r"stopped by the bound on .*temperature \(323.15\)"):
        plant.refresh()


def test_a_steady_state_flowsheet():
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=False)
    m.fs.x = pyo.Var(m.fs.time)
    m.fs.plant = ie.PlantModel(measured={"x": m.fs.x}, sample_time=1)
    with pytest.raises(ie.FlowsheetError, match=r"steady-state.*dynamic=True"):
        m.fs.plant.refresh()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fs: fs.tank.heat_duty.unfix(), r"too few.*control_volume.heat\[\*\]"),
        (lambda fs: fs.vent.Cv.unfix(), r"too few.*determine fs.vent.Cv"),
        (
            lambda fs: fs.vent.outlet.flow_mol.fix(3) or fs.tank.outlet.pressure.fix(3e5),
            r"too many.*properties_out\[\*\].pressure",
        ),
    ],
)
def test_degrees_of_freedom_of_a_stock_flowsheet(change, message):
    m, plant, _ = stock.load("gas_tank")
    change(m.fs)
    with pytest.raises(ie.FlowsheetError, match=message):
        plant.refresh()


def test_an_input_whose_derivative_is_limited():
    m = tank()
    m.kick = DerivativeVar(m.feed, wrt=m.t)
    replace_valve(m, lambda m, t: m.out[t] == m.level[t] + pyo.tanh(5 * m.kick[t]))
    m.plant = ie.PlantModel(inputs={"feed": m.feed}, measured={"level": m.level}, sample_time=1)
    with pytest.raises(ie.FlowsheetError, match=r"derivative of the input feed\[\*\] passes through a limit"):
        m.plant.refresh()
