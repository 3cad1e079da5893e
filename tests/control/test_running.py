"""What a controller keeps, and what it must not keep, while it runs."""

import numpy as np
import pandas as pd
import pytest

import idaes_estim as ie
from tests.plants import ode

AT_REST = {"u": 1.0, "d": 0.0}


def lag(**options):
    """dx/dt = (u + d - x) / 2, at rest at one."""
    m = ode(
        {"x": 1.0},
        lambda v: {"x": (v["u"] + v["d"] - v["x"]) / 2},
        inputs=AT_REST,
        measured=["x"],
        time_unit="s",
    )
    m.ekf = ie.EKF(plant=m.plant, process_noise={"x": 0.1}, measurement_noise={"x": 0.02})
    usual = {"manipulated": ["u"], "setpoints": {"x": 2.0}, "move_weights": {"u": 0.1}}
    m.nmpc = ie.NMPC(plant=m.plant, horizon=4, **usual | options)
    return m


def move(m, **changes):
    return m.nmpc.step(m.ekf.step(u_prev=AT_REST, y={"x": 1.0}), **changes).u


def test_a_changed_set_point_outlives_a_clone_and_other_options():
    m = lag()
    assert move(m, setpoints={"x": 1.0}) == pytest.approx(AT_REST)
    assert move(m.clone()) == pytest.approx(AT_REST)
    m.nmpc.config.move_weights = {"u": 0.2}
    assert move(m) == pytest.approx(AT_REST)
    m.nmpc.config.setpoints = {"x": 0.0}
    assert move(m)["u"] < 0.5


def test_dated_set_points_keep_their_dates_from_log_to_log():
    start, hour = pd.Timestamp("2024-01-01"), pd.Timedelta("1h")
    wanted = pd.Series({start: 1.0, start + hour: 2.0})
    in_options, in_step = lag(setpoints={"x": wanted}), lag()
    in_options.nmpc.problem()

    def log(first):
        return pd.DataFrame(AT_REST | {"x": 1.0}, pd.date_range(first, periods=5, freq="s"))

    for m, changes in ((in_options, None), (in_step, {"x": wanted})):
        m.ekf.run(log(start))
        assert move(m, setpoints=changes) == pytest.approx(AT_REST)
        m.ekf.run(log(start + 2 * hour))
        assert move(m)["u"] > 1.5
    m = in_options
    early = ie.compare([m.ekf], controller=m.nmpc, inputs=log(start), runs=2)
    assert early.summary["control_cost"].iloc[0] < 0.1
    assert move(m)["u"] > 1.5


def test_a_simulation_leaves_no_disturbance_behind():
    m = lag()
    ie.simulate(m.plant, inputs={"d": 3.0}, steps=2, estimator=m.ekf, controller=m.nmpc)
    assert move(m)["d"] == 0.0


@pytest.mark.parametrize("dt", [0.5, 2.0])
def test_no_offset_at_another_step_than_the_sample_time(dt):
    m, x, u = lag(), 1.0, 1.0
    for _ in range(int(80 / min(dt, 1))):
        x = 0.8 * u + (x - 0.8 * u) * np.exp(-dt / 2)
        u = m.nmpc.step(m.ekf.step(u_prev={"u": u, "d": 0.0}, y={"x": x}, dt=dt)).u["u"]
    assert x == pytest.approx(2.0, abs=1e-3)


def test_an_objective_without_an_optimum_is_a_failure_that_names_the_input():
    result = lag(setpoints={}, move_weights={}, maximize="x").nmpc.step({"x": 1.0})
    assert not result.ok and result.u == AT_REST
    assert "give `bounds` to u" in result.status


def test_a_clone_still_checks_its_options():
    with pytest.raises(ValueError, match="whole number"):
        lag().clone().nmpc.config.horizon = 0
    with pytest.raises(ValueError, match="not negative"):
        lag().clone().nmpc.config.back_off = -1


@pytest.mark.parametrize("tag", ["x", "x_unbiased"])
def test_a_set_point_on_a_biased_sensor_is_for_the_true_value(tag):
    m = ode({"x": 1.0}, lambda v: {"x": v["u"] - v["x"]}, inputs={"u": 1.0}, measured=["x"], biases=["x"])
    m.ekf = ie.EKF(plant=m.plant, prior={"x_bias": ie.Gaussian(0.3, 1e-3)}, measurement_noise={"x": 0.02})
    m.nmpc = ie.NMPC(plant=m.plant, horizon=4, setpoints={tag: 2.0})
    loop = {"initial": {"x_bias": 0.3}, "steps": 10, "controller": m.nmpc}
    last = ie.simulate(m.plant, estimator=m.ekf, **loop).truth.iloc[-1]
    assert (last["x_unbiased"], last["x"]) == pytest.approx((2.0, 2.3), abs=1e-3)
    assert ie.compare([m.ekf], runs=2, skip=4, **loop).summary["control_cost"].iloc[0] < 0.01
