"""A batch with an end: the shrinking horizon, and what is asked of its last state."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.control.aims import spans_to_end
from tests.fault_plants import BATCH, Loop, Plant

FILLING = Plant(lambda v, f: {"level": v.u}, {"level": 0.0}, {"u": 0.0})


def filling(**options):
    """The least sum of squared inputs that reaches a level is a constant input."""
    m = FILLING.flowsheet()
    usual = {"setpoints": {"u": 0}, "terminal_bounds": {"level": (3, None)}, "horizon": 6, "end_time": 4}
    m.nmpc = ie.NMPC(plant=m.plant, **usual | options)
    return m


@given(st.floats(0.01, 500), st.integers(1, 30))
def test_the_intervals_end_with_the_batch(left, length):
    spans = spans_to_end(left, length)
    assert spans.sum() == pytest.approx(left, abs=2e-6)
    assert (spans >= 0).all()
    assert length == 1 or spans[0] == pytest.approx(min(left, 1), abs=2e-6)


def test_rays_batch_reaches_the_known_optimum():
    m = BATCH.flowsheet()
    m.nmpc = ie.NMPC(plant=m.plant, end_time=1.0, maximize_final="B", bounds={"T": (298, 398)})
    program = m.nmpc.controller().planner(m.plant.compiled.start.chart).control.problem.program
    run = ie.simulate(m.plant, steps=20, controller=m.nmpc)
    assert 0.610 <= run.truth["B"].iloc[-1] < 0.6108
    assert run.control.ok.all()
    assert "the batch has ended" in run.control.status.iloc[-1]
    assert m.nmpc.controller().planner(m.plant.compiled.start.chart).control.problem.program is program


@pytest.mark.parametrize("end", [4, 3.5, 15])
def test_the_plan_reaches_an_end_that_is_near_between_samples_or_far(end):
    loop = Loop(FILLING, filling(end_time=end))
    assert loop.run(3)["u"].tolist() == pytest.approx([3 / end] * 3)
    move = loop.m.nmpc.step(loop.x)
    assert (move.prediction.index[-1], move.prediction["level"].iloc[-1]) == pytest.approx((end, 3))
    assert move.limits.loc["level", ["kind", "price"]].tolist() == ["terminal lower", pytest.approx(6 / end)]


def test_an_end_point_out_of_reach_is_named_and_breaks_no_bound_on_the_way():
    move = filling(bounds={"level": (None, 2)}).nmpc.step({"level": 0})
    assert "the terminal bound on level cannot be reached, by 1" in move.status
    assert move.prediction["level"].max() == pytest.approx(2, abs=1e-5)


def test_after_the_end_it_falls_back_until_it_is_given_the_next():
    m = filling(fallback={"u": 0})
    loop = Loop(FILLING, m)
    rows = loop.run(6)
    assert rows["u"].tolist() == pytest.approx([0.75] * 4 + [0, 0])
    assert rows["move_status"].iloc[-1] == "failed: the batch's end time has passed; going to the fallback"
    with pytest.raises(ie.EstimationError, match="end_time: 5 is not after the present time, 6"):
        m.nmpc.step({"level": 0}, end_time=5)
    assert m.nmpc.step({"level": 0}, end_time=8).u["u"] == pytest.approx(1.5)


def test_an_end_may_be_a_date():
    start = pd.Timestamp("2024-01-01")
    m = FILLING.equations()
    m.plant = ie.PlantModel(inputs={"u": m.u}, measured={"level": m.level}, sample_time=1, time_unit="s")
    m.ekf = ie.EKF(plant=m.plant, measurement_noise={"level": 0.01})
    options = {"setpoints": {"u": 0}, "terminal_bounds": {"level": (3, None)}, "horizon": 4}
    m.nmpc = ie.NMPC(plant=m.plant, end_time=start + pd.Timedelta("8s"), **options)
    m.ekf.run(pd.DataFrame({"u": 0.0, "level": 0.0}, pd.date_range(start, periods=2, freq="s")))
    assert m.nmpc.step(m.ekf.step(u_prev={"u": 0}, y={"level": 0})).u["u"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end_time": -1}, "not after"),
        ({"end_time": np.nan}, "give a time"),
        ({"settle": True}, "no steady state"),
    ],
)
def test_bad_ends_are_refused(options, message):
    with pytest.raises(ie.EstimationError, match=message):
        filling(**options)


def test_a_conserved_inventory_does_not_make_a_batch():
    """The water that is not in the upper tank is in the lower, and pumping costs."""
    circuit = Plant(
        lambda v, f: {"upper": (v.u * v.lower - v.upper) / 10, "lower": (v.upper - v.u * v.lower) / 10},
        {"upper": 1.0, "lower": 3.0},
        {"u": 0.3},
    )
    m = circuit.equations()
    m.profit = pyo.Expression(m.t, rule=lambda m, t: m.upper[t] - m.u[t])
    circuit.attach(m, inferred=["profit"])
    m.nmpc = ie.NMPC(plant=m.plant, maximize="profit", bounds={"u": (0, 3)}, horizon=4)
    last = Loop(circuit, m).run(60).iloc[-1]
    assert (last["u"], last["upper"]) == pytest.approx((1, 2), abs=0.01)


def test_an_end_that_is_very_far_takes_no_memory():
    assert filling(end_time=1e12).nmpc.step({"level": 3}).u["u"] == pytest.approx(0, abs=1e-6)
