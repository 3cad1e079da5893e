"""With default settings, estimates stay honest and loops stay safe under real upsets."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import idaes_estim as ie
from idaes_estim.flowsheets import tclab
from tests.fault_plants import (
    BOARD,
    DRAINING_TANK,
    LAG,
    REACTOR,
    REACTOR_BOUNDS,
    TANK,
    UNSTABLE_REACTOR,
    Loop,
    Plant,
    misses,
    open_loop,
)


def peak_after_hot_feed(**options):
    m = REACTOR.flowsheet(measured=["T"], bounds=REACTOR_BOUNDS)
    m.estimator = ie.AGSEKF(plant=m.plant, measurement_noise={"T": 0.2}, **options)
    limits = {"T": (None, 345), "Tc": (280, 320)}
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"T": 330}, move_weights={"Tc": 0.1}, bounds=limits)
    loop = Loop(REACTOR, m, noise={"T": 0.2})
    loop.run(40)
    return loop.run(30, T_feed=380, until=lambda x: x["T"] > 360)["T"].max()


def test_a_hot_feed_does_not_ignite_the_reactor():
    assert peak_after_hot_feed() < peak_after_hot_feed(screening=False) + 3


@pytest.mark.parametrize("method", [ie.EKF, ie.MHE])
def test_small_process_noise_does_not_let_an_unstable_reactor_run_away(method):
    peaks = []
    for screening in (True, False):
        m = UNSTABLE_REACTOR.flowsheet(measured=["T"], bounds={"C": (0, None)})
        noise = {"measurement_noise": {"T": 0.05}, "process_noise": {"T": 0.045, "C": 1.1e-3}}
        m.estimator = method(plant=m.plant, screening=screening, **noise)
        m.nmpc = ie.NMPC(
            plant=m.plant, setpoints={"T": 350}, move_weights={"Tc": 0.05}, bounds={"Tc": (280, 320)}
        )
        loop = Loop(UNSTABLE_REACTOR, m, noise={"T": 0.05})
        loop.run(60)
        peaks.append(loop.run(40, T_feed=370, until=lambda x: x["T"] > 365)["T"].max())
    assert peaks[0] < peaks[1] + 3


def test_a_doubted_reading_widens_hidden_states_and_other_components_too():
    plant = Plant(lambda v, f: {"x": v.speed, "speed": -v.speed / 20}, {"x": 1.0, "speed": 0.0}, {})
    m = plant.flowsheet(measured=["x"])
    m.twice = pyo.Expression(m.t, rule=lambda m, t: 2 * m.x[t])
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"x": 0.2}, process_noise={"speed": 0.02})
    before = m.estimator.run(open_loop(plant, [{}] * 30, {"x": 0.2})[0]).std.iloc[-1]
    doubted = m.estimator.step(u_prev={}, y={"x": 11})
    assert doubted.status == "ok; x: wild value, set aside"
    assert (doubted.std("x"), doubted.std("twice")) == pytest.approx((10, 20), rel=0.05)
    assert doubted.std("speed") > 5 * before["speed"]
    after = m.estimator.step(u_prev={}, y={"x": 1})
    assert after.status == "ok"
    assert after.std("x") < 2 * before["x"]


def test_a_sensor_stuck_from_the_first_row_does_not_overheat_the_board():
    m = tclab.build()
    m.fs.nmpc = ie.NMPC(plant=m.fs.plant, **tclab.controller_options(m.fs.plant))
    rows = Loop(BOARD, m.fs, noise={"T2": 0.1}).run(120, readings={"T1": 22.0})
    assert rows["T1"].max() < 50
    assert rows["status"].iloc[60:].str.contains("T1: stuck since the first row").all()


@pytest.mark.parametrize("reading", [0.0, 0.7])
def test_a_reading_that_never_moves_and_fits_no_model_is_covered_both_ways(reading):
    m = LAG.flowsheet()
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"y": 0.01})
    estimates = m.estimator.run(pd.DataFrame({"u": 1.5, "y": [reading] * 60}))
    for truth in (reading, 1.5):
        assert ((estimates.mean["y"] - truth).abs() < 2 * estimates.std["y"]).iloc[20:].all()
    assert estimates.status.iloc[20:].str.contains("y: .*stuck").all()


def metered_tank(measured):
    m = TANK.equations()
    m.outflow = pyo.Expression(m.t, rule=lambda m, t: 0.5 * m.level[t])
    TANK.attach(m, measured=measured)
    return ie.AGSEKF(plant=m.plant, measurement_noise=dict.fromkeys(measured, 0.01))


@pytest.mark.parametrize("is_true", [None, True, False], ids=["alone", "trip", "outage"])
def test_a_drop_to_zero_is_covered_until_another_sensor_tells(is_true):
    noise = 0.01 * np.random.default_rng(0).normal(size=(2, 200))
    flowing = np.arange(200) < 50
    log = pd.DataFrame({"inflow": 1.0, "outflow": (1 + noise[0]) * flowing})
    log["level"] = 2.0 * (flowing | (is_true is False)) + noise[1]
    estimator = metered_tank(["outflow"] if is_true is None else ["outflow", "level"])
    estimator.construct()
    estimates = estimator.run(log)
    mean, std = estimates.mean["outflow"].iloc[-1], estimates.std["outflow"].iloc[-1]
    if is_true is None:
        assert max(abs(mean), abs(mean - 1)) < 2 * std
    else:
        assert abs(mean - (not is_true)) < 4 * std < 0.1


def test_the_ukf_follows_a_tank_that_empties():
    log, truth = open_loop(DRAINING_TANK, [{"inflow": 0.0}] * 25, {"level": 0.02})
    m = DRAINING_TANK.flowsheet(bounds={"level": (0, None)})
    m.estimator = ie.UKF(plant=m.plant, process_noise={"level": 0.005}, measurement_noise={"level": 0.02})
    estimates = m.estimator.run(log)
    assert estimates.ok.all()
    assert misses(estimates, truth, ["level"]).max().max() < 4


@pytest.mark.parametrize("in_place", [False, True])
def test_noise_changed_between_steps_counts_at_once(in_place):
    m = LAG.flowsheet()
    m.estimator = ie.EKF(plant=m.plant, process_noise={"y": 0.1}, measurement_noise={"y": 0.1})
    first = m.estimator.step(u_prev={"u": 1.5}, y={"y": 1.5})
    if in_place:
        m.estimator.config.measurement_noise["y"] = 10
    else:
        m.estimator.config.measurement_noise = {"y": 10}
    second = m.estimator.step(u_prev={"u": 1.5}, y={"y": 1.5})
    predicted = first.std("y") ** 2 * np.exp(-0.2) + 0.1**2
    assert second.std("y") == pytest.approx((1 / predicted + 1 / 10**2) ** -0.5, rel=0.01)


def test_a_stuck_sensor_stays_out_when_the_plant_passes_its_value():
    log, truth = open_loop(LAG, [{"u": 1.5 + np.sin(k / 10)} for k in range(100)], {"y": 0.01})
    m = LAG.flowsheet()
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"y": 0.01})
    estimates = m.estimator.run(log.assign(y=1.5))
    assert estimates.status.iloc[15:].str.contains("stuck since the first row").all()
    assert (estimates.mean["y"] - truth["y"]).abs().iloc[15:].max() < 0.01


def test_a_sensor_that_reads_through_zero_cannot_die_there_unseen():
    log, _ = open_loop(LAG.starting_at(y=0.0), [{"u": 0.0}] * 60, {"y": 0.01})
    log.loc[40:54, "y"] = 0.0
    m = LAG.starting_at(y=0.0, u=0.0).flowsheet()
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"y": 0.01})
    status = m.estimator.run(log).status
    assert (status.loc[45:54] == "ok; y: frozen, set aside").all()
    assert (status.drop(status.index[45:55]) == "ok").all()
    # A meter that reads nothing below zero may rest there.
    assert (m.estimator.run(log.clip(lower=0)).status == "ok").all()


@pytest.mark.parametrize("rate", [0.2, -0.2], ids=["unstable", "stable"])
def test_a_controller_heeds_a_wild_reading_in_full_only_where_it_would_grow(rate):
    plant = Plant(lambda v, f: {"x": rate * v.x + v.u}, {"x": 0.0}, {"u": 0.0})
    m, moves = plant.flowsheet(), []
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"x": 0}, horizon=5, offset_free=False)
    noise = {"measurement_noise": {"x": 0.01}, "process_noise": {"x": 0.01}}
    m.on, m.off = (ie.EKF(plant=m.plant, screening=on, **noise) for on in (True, False))
    for estimator in (m.on, m.off):
        estimator.run(open_loop(plant, [{"u": 0.0}] * 20, {"x": 0.01})[0])
        m.nmpc.reset()
        moves.append(m.nmpc.step(estimator.step(u_prev={"u": 0}, y={"x": 0.25})).u["u"])
    assert moves[0] / moves[1] == pytest.approx(1 if rate > 0 else 0.3, abs=0.05)


def test_a_pump_that_may_have_tripped_leaves_the_level_in_doubt_until_it_has_settled():
    def rates(v, f):
        return {"flow": 20 * (v.pump - v.flow), "level": (v.flow - 0.5 * v.level) / 20}

    plant = Plant(rates, {"flow": 1.0, "level": 2.0}, {"pump": 1.0})
    log, truth = open_loop(plant, [{"pump": float(not 40 <= k < 90)} for k in range(350)], {"flow": 0.01})
    m = plant.flowsheet(measured=["flow"])
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"flow": 0.01})
    estimates = m.estimator.run(log.assign(pump=1.0, flow=log["flow"].where(truth["flow"] > 1e-3, 0.0)))
    assert misses(estimates, truth, ["flow", "level"]).max().max() < 4
    assert (estimates.mean["level"] - 2).abs().max() < 0.05  # It may as well have been an outage.
    assert estimates.std["level"].iloc[-1] < 0.02
