"""Inputs are data too."""

import numpy as np
import pandas as pd
import pytest

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto
from tests.fault_plants import TANK, misses, open_loop

FRACTIONS = ["X_A", "X_B", "X_C", "X_E", "X_G", "X_P"]


def tank_filter(**options):
    m = TANK.flowsheet(bounds={"inflow": (0, 5)})
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"level": 0.01}, **options)
    return m.estimator


@pytest.mark.parametrize("value", [600.0, -3.0])
@pytest.mark.parametrize("row", [0, 20])
def test_an_input_outside_the_flowsheets_bounds_is_named_and_set_aside(value, row):
    log, truth = open_loop(TANK, [{"inflow": 1.0}] * 40, {"level": 0.01})
    log.loc[row, "inflow"] = value
    estimates = tank_filter().run(log)
    assert estimates.status[row + 1] == "ok; inflow: outside the flowsheet's bounds, set aside"
    assert misses(estimates, truth, ["level"]).max().max() < 4
    assert estimates.mean["inflow"][row] == 1 and estimates.std["inflow"][row] > 0
    assert tank_filter(trusted=["inflow"], screening=False).run(log).mean["inflow"][row] == value


def test_a_shut_valve_whose_meter_reads_just_below_zero_is_shut():
    log, truth = open_loop(TANK, [{"inflow": 1.0}] * 10 + [{"inflow": 0.0}] * 20, {"level": 0.01})
    estimates = tank_filter().run(log.replace({"inflow": {0.0: -0.02}}))
    assert "inflow: just outside" in estimates.status.iloc[-1]
    assert misses(estimates, truth, ["level"]).max().max() < 4


def test_an_input_that_is_truly_past_its_bound_is_covered():
    log, truth = open_loop(TANK, [{"inflow": 4.0}] * 10 + [{"inflow": 6.0}] * 20, {"level": 0.01})
    log.loc[10:, "level"] = np.nan
    assert misses(tank_filter().run(log), truth, ["level"]).max().max() < 4


def test_an_input_that_goes_missing_becomes_uncertain():
    m = williams_otto.build()
    inputs = pd.DataFrame({"F_B": 5.0, "T_R": [85.0] * 100 + [82.0] * 101}, index=30.0 * np.arange(201))
    noise = dict.fromkeys(["X_B", "X_E", "X_P"], 0.002)
    run = ie.simulate(m.fs.plant, inputs=inputs, measurement_noise=noise, seed=0)
    estimates = m.fs.estimator.run(run.log.assign(T_R=run.log["T_R"].loc[:2670]))
    assert misses(estimates, run.truth, FRACTIONS).max().max() < 5
    assert estimates.status.loc[2760:].str.contains("T_R: missing").all()
    assert estimates.std["T_R"].loc[3000] > 3


def test_steps_and_feeds_notice_it_too():
    log, _ = open_loop(TANK, [{"inflow": 1.0}] * 30, {"level": 0.01})
    log.loc[20:, "inflow"] = np.nan
    estimator = tank_filter()
    expected = estimator.run(log).status.tolist()
    assert "inflow: missing" in expected[-1]
    estimator.reset()
    assert [estimate.status for estimate in estimator.follow(log.to_dict("index").items())] == expected
    estimator.run(log.iloc[:20])
    estimates = [estimator.step(u_prev={}, y={"level": level}) for level in log["level"].iloc[20:]]
    assert "inflow: missing" in estimates[-1].status and estimates[-1].std("inflow") > 0


def test_an_input_that_is_logged_only_on_change_stays_exact():
    log, _ = open_loop(TANK, [{"inflow": 1.0 + k // 25} for k in range(70)], {"level": 0.01})
    estimates = tank_filter().run(log.assign(inflow=log["inflow"].mask(log["inflow"].diff() == 0)))
    assert estimates.to_frame().equals(tank_filter().run(log).to_frame())
