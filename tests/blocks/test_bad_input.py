import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from idaes.core.util.exceptions import ConfigurationError

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto
from tests.plants import Linear, ode


@pytest.fixture(scope="module")
def fs():
    m = williams_otto.build()
    m.fs.plant.refresh()
    yield m.fs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": {"X_g": ie.Gaussian(0.1, 0.1)}}, "prior: 'X_g'.*Did you mean 'X_G'"),
        ({"prior": {"X_G": 0.1}}, "prior: X_G: give ie.Gaussian"),
        ({"prior": {"X_G": ie.Gaussian(-0.1, 0.1)}}, "mean of X_G, -0.1, is outside its bounds"),
        ({"prior": {"X_G": ie.Gaussian(0.1, 0.1)}, "bounds": {"X_G": (0, 0.08)}}, "outside its bounds"),
        ({"prior": {("X_A", "X_G"): ie.Gaussian(0.1, 0.1)}}, "1 dimensions, for 2 names"),
        ({"process_noise": {"X_A": -1}}, "process_noise: X_A.*not negative"),
        ({"process_noise": {"F_B": 1}}, "F_B is an input"),
        ({"measurement_noise": {"X_B": 0.1}}, "nothing is given for X_E, X_P"),
        ({"measurement_noise": {"X_B": 0.1, "X_E": 0.1, "X_P": 0}}, "variance of X_P must be positive"),
        ({"bounds": {"X_A": (0.5, 0.2)}}, "X_A: the lower bound"),
        ({"proces_noise": {}}, "Did you mean 'process_noise'"),
        ({"plant": 3}, "plant: give an ie.PlantModel"),
    ],
)
def test_options_are_refused_before_anything_is_attached(fs, options, message, capfd):
    with pytest.raises(ConfigurationError, match=message):
        fs.bad = ie.AGSEKF(**{"plant": fs.plant} | williams_otto.estimator_options(fs.plant) | options)
    assert fs.component("bad") is None
    assert capfd.readouterr().out == ""


def test_tags_are_checked():
    m = Linear.build()
    with pytest.raises(ie.EstimationError, match="measured: y: give a Var"):
        ie.PlantModel(measured={"y": 2 * m.a[0]}, sample_time=1)
    with pytest.raises(ie.EstimationError, match="sample_time: give a positive number"):
        ie.PlantModel(measured={"y": m.a}, sample_time=0)
    for component, message in (("aa", "no component 'aa'.*'a'"), ("balance", "give a Var")):
        m.del_component("other")
        m.other = ie.PlantModel(measured={"y": component}, sample_time=1)
        with pytest.raises(ie.TagError, match=message):
            m.other.refresh()


def test_logs_and_steps_are_checked(fs):
    log = ie.simulate(fs.plant, steps=3).log
    with pytest.raises(ie.LogError, match="no column for X_P"):
        fs.estimator.run(log.drop(columns="X_P"))
    with pytest.raises(ie.LogError, match="column 'X_P': 'high' is not a number"):
        fs.estimator.run(log.assign(X_P="high"))
    with pytest.raises(ie.LogError, match="input T_R has no value at the start"):
        fs.estimator.run(log.assign(T_R=[np.nan, 90, 90, 90]))
    fs.estimator.reset()
    with pytest.raises(ie.LogError, match="T_R has no value yet"):
        fs.estimator.step(u_prev={"F_B": 5}, y={})
    with pytest.raises(ie.TagError, match="Did you mean 'X_P'"):
        fs.estimator.step(u_prev={"F_B": 5, "T_R": 90}, y={"XP": 0.1})


def test_columns_in_other_units_and_letter_case(fs):
    log = ie.simulate(fs.plant, inputs={"T_R": 80}, steps=5).log
    other = log.assign(T_R=log["T_R"] + 273.15).rename(columns={"T_R": "t_r (K)"}).set_axis(log.index / 60)
    other.attrs["units"] = {"t_r (K)": "K", "time": "min"}
    np.testing.assert_allclose(fs.estimator.run(other).mean, fs.estimator.run(log).mean)
    dated = log.set_axis(pd.Timestamp("2026-01-01") + pd.to_timedelta(log.index, "s"))
    np.testing.assert_allclose(fs.estimator.run(log).mean, fs.estimator.run(dated).mean)
    assert fs.estimator.step(u_prev={}, y={}).time == pd.Timestamp("2026-01-01 00:03")


@pytest.mark.parametrize("method", [ie.EKF, ie.AGSEKF, ie.MHE])
def test_a_failed_step_says_so_and_leaves_the_state_whole(method):
    m = ode({"x": 1.0}, lambda v: {"x": pyo.log(v["u"]) - v["x"]}, inputs={"u": 2.0}, measured=["x"])
    m.hit, m.spared = (method(plant=m.plant, measurement_noise={"x": 0.1}) for _ in range(2))
    for u in (-1.0, np.inf):
        failed = m.hit.step(u_prev={"u": u}, y={"x": 0.9})
        assert not failed.ok
        assert failed.status.startswith("failed")
    after, expected = (block.step(u_prev={"u": 2}, y={"x": 0.8}) for block in (m.hit, m.spared))
    assert after.ok
    assert (after["x"], after.std("x")) == (expected["x"], expected.std("x"))


def test_to_flowsheet_writes_in_the_flowsheets_units():
    m = williams_otto.build()
    estimate = m.fs.estimator.step(u_prev={"F_B": 6, "T_R": 80}, y={"X_P": 0.1})
    estimate.to_flowsheet(30)
    assert m.fs.reactor.temperature[30].value == pytest.approx(353.15)
    assert (
        m.fs.reactor.mass_frac[30, "G"].value == estimate["X_G"] == estimate[m.fs.reactor.mass_frac[:, "G"]]
    )
    assert pyo.value(m.fs.profit[30]) == pytest.approx(estimate["profit"])
