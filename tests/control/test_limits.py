"""A controller keeps what the user wrote: inequalities, bounds by time, zones, and edits between steps."""

import pyomo.environ as pyo
import pytest

import idaes_estim as ie
from tests.fault_plants import LAG, TANK, Loop


def filling_tank(**options):
    m = TANK.flowsheet(bounds={"inflow": (0, 5)})
    m.nmpc = ie.NMPC(plant=m.plant, maximize="level", horizon=8, **options)
    return m


def on_a_grid():
    m = LAG.equations(end=10)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=10)
    m.u.fix(1.5)
    return m


INEQUALITIES = {
    "plain": lambda m, t: m.level[t] <= 3,
    "ranged": lambda m, t: (1, m.level[t], 3),
    "nonlinear": lambda m, t: 10 - m.level[t] ** 2 >= 1,
    "not at the start": lambda m, t: m.level[t] <= 3 if t else pyo.Constraint.Skip,
}


@pytest.mark.parametrize("form", INEQUALITIES)
def test_an_inequality_is_kept(form):
    m = filling_tank()
    m.safe = pyo.Constraint(m.t, rule=INEQUALITIES[form])
    assert Loop(TANK, m).run(12)["level"].max() == pytest.approx(3, abs=1e-3)


def test_an_inequality_may_be_added_moved_and_deactivated_between_steps():
    m = filling_tank()
    loop = Loop(TANK, m)
    loop.run(1)
    m.cap = pyo.Param(initialize=3, mutable=True)
    m.safe = pyo.Constraint(m.t, rule=lambda m, t: m.level[t] <= m.cap)
    assert loop.run(6)["level"].max() == pytest.approx(3, abs=1e-3)
    controller, m.cap = m.nmpc.controller(), 2.5
    rows = loop.run(6)
    assert "safe[*] cannot be kept" in rows["move_status"].iloc[0]
    assert rows["level"].iloc[-1] == pytest.approx(2.5, abs=1e-3)
    assert m.nmpc.controller() is controller
    m.safe.deactivate()
    assert loop.run(6)["level"].iloc[-1] > 4


def test_an_inequality_holds_for_the_readings_of_a_wrong_model():
    m = filling_tank()
    m.safe = pyo.Constraint(m.t, rule=lambda m, t: m.level[t] <= 3)
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"level": 0.02}, process_noise={"level": 0.01})
    rows = Loop(TANK, m, noise={"level": 0.0}).run(90, leak_in=0.2)
    assert rows["level"].iloc[-1] == pytest.approx(3, abs=1e-3)


def test_a_scalar_inequality_counts_at_its_own_time():
    m = on_a_grid()
    m.dip = pyo.Constraint(expr=m.y[6] <= 1.0)
    LAG.attach(m)
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"y": 1.5}, horizon=8)
    y = Loop(LAG, m).run(10)["y"]
    assert y.iloc[5] == pytest.approx(1.0, abs=1e-4)
    assert y.iloc[[2, 9]].tolist() == pytest.approx([1.5, 1.5], abs=0.02)


def test_an_inequality_across_time_is_refused_by_name():
    m = filling_tank()
    m.gentle = pyo.Constraint(expr=m.level[1] - m.level[0] <= 1)
    with pytest.raises(ie.EstimationError, match="gentle couples"):
        m.nmpc.step({"level": 2})


def test_a_bound_or_a_fixed_value_changed_between_steps_counts():
    m = filling_tank(offset_free=False)
    assert m.nmpc.step({"level": 2}).u["inflow"] == pytest.approx(5)
    m.inflow.setub(1.5)
    assert m.nmpc.step({"level": 2}).u["inflow"] == pytest.approx(1.5)
    m.leak_in.fix(0.5)
    m.level.setub(2)
    assert m.nmpc.step({"level": 2}).u["inflow"] == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(("before", "after"), [(4, 0.2), (0.2, 4)])
def test_an_input_follows_bounds_that_differ_by_time_point(before, after):
    m = on_a_grid()
    for t in m.t:
        m.u[t].bounds = 0, before if t < 5 else after
    LAG.attach(m)
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"y": 9}, horizon=8)
    assert Loop(LAG, m).run(12)["u"].tolist() == pytest.approx([before] * 5 + [after] * 7)


def test_a_state_follows_bounds_that_differ_by_time_point():
    m = on_a_grid()
    for t in m.t:
        m.y[t].setub(1.6 if t < 5 else 1.9)
    LAG.attach(m)
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"y": 2}, horizon=4)
    assert Loop(LAG, m).run(8)["y"].tolist() == pytest.approx([1.6] * 4 + [1.9] * 4, abs=1e-4)


def test_a_changed_parameter_counts_where_the_state_is_given():
    m = LAG.flowsheet(parameters=["upset"])
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"y": 1.5}, horizon=5, offset_free=False)
    assert m.nmpc.step({"y": 1.5}).u["u"] == pytest.approx(1.5)
    m.upset.fix(0.5)
    assert m.nmpc.step({"y": 1.5, "u": 1.0}).u["u"] == pytest.approx(1.0, abs=1e-4)
