"""An edit to the flowsheet counts from an estimator's next step."""

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar

import idaes_estim as ie


def ramp():
    """dx/dt = u + rate + gain + table[0] + extra, which is 1 as built."""
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 1))
    m.x, m.u = pyo.Var(m.t, initialize=0), pyo.Var(m.t, initialize=0)
    m.dx, m.rate = DerivativeVar(m.x), pyo.Var(initialize=1)
    m.gain, m.table = pyo.Param(initialize=0, mutable=True), pyo.Param([0], initialize=0, mutable=True)
    m.extra = pyo.Expression(expr=0)
    m.balance = pyo.Constraint(
        m.t, rule=lambda m, t: m.dx[t] == m.u[t] + m.rate + m.gain + m.table[0] + m.extra
    )
    m.other = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[t] + 3)
    m.other.deactivate()
    for given in (m.x[0], m.u, m.rate):
        given.fix()
    m.plant = ie.PlantModel(inputs={"u": m.u}, measured={"x": m.x}, sample_time=1)
    m.ekf = ie.EKF(plant=m.plant, process_noise={"x": 0.1}, measurement_noise={"x": 0.1})
    return m


def coast(m):
    return m.ekf.step(u_prev={"u": 0}, y={})


EDITS = {
    "fix": lambda m: m.rate.fix(3),
    "value": lambda m: setattr(m.rate, "value", 3),
    "scalar Param": lambda m: setattr(m, "gain", 2),
    "indexed Param": lambda m: m.table.__setitem__(0, 2),
    "store_values": lambda m: m.table.store_values({0: 2}, check=False),
    "Expression": lambda m: m.extra.set_value(2),
    "swapped equations": lambda m: (m.balance.deactivate(), m.other.activate()),
    "rewritten equations": lambda m: [m.balance[t].set_value(m.dx[t] == m.u[t] + 3) for t in m.t],
    "sample time": lambda m: setattr(m.plant.config, "sample_time", 3),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_counts_from_the_next_step(edit):
    m = ramp()
    assert [coast(m)["x"] for _ in range(2)] == pytest.approx([1, 2])
    EDITS[edit](m)
    assert [coast(m)["x"] for _ in range(2)] == pytest.approx([5, 8])


@pytest.mark.parametrize(
    "edit",
    [lambda x: x.setub(7), lambda x: setattr(x[1], "ub", 7), lambda x: setattr(x[1], "bounds", (None, 7))],
)
def test_a_changed_bound_reaches_a_running_estimator(edit):
    m = ramp()
    coast(m)
    edit(m.x)
    assert coast(m).source.estimator.model.tags.bounds["x"] == (-np.inf, 7)


def test_a_changed_start_counts_only_before_the_first_step():
    m = ramp()
    assert m.plant.n_states == 1
    m.x[0].fix(10)
    estimate, compiled = coast(m), m.plant.compiled
    assert estimate["x"] == pytest.approx(11)
    estimate.to_flowsheet()
    m.u.fix(5)
    m.cap = pyo.Constraint(m.t, rule=lambda m, t: m.x[t] <= 100)
    assert coast(m)["x"] == pytest.approx(12)
    assert m.plant.compiled is compiled


def test_an_edit_that_cannot_be_compiled_is_refused_until_it_is_undone():
    m = ramp()
    coast(m)
    m.rate.unfix()
    for _ in range(2):
        with pytest.raises(ie.EstimationError, match="rate"):
            coast(m)
    m.rate.fix()
    assert coast(m)["x"] == pytest.approx(2)


def test_a_horizon_problems_own_changes_do_not_have_the_flowsheet_read_again():
    m = ramp()
    m.nmpc = ie.NMPC(plant=m.plant, horizon=3, setpoints={"x": 1}, bounds={"u": (-5, 5)})
    m.nmpc.problem()
    for _ in range(2):
        m.nmpc.step({"x": 0})
    compilation = m.plant.compilation()
    assert m.nmpc.step({"x": 0}, bounds={"u": (-4, 4)}).ok and compilation.in_use
    m.rate.fix(2)
    assert not compilation.in_use
