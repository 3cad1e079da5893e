"""NMPC on plants with dead time."""

import numpy as np
import pandas as pd
import pytest

import idaes_estim as ie
from idaes_estim.control import collocation
from idaes_estim.solvers.nlp import Outcome
from tests.plants import ode
from tests.runtime.test_dead_time import estimator, lag

AIMS = {"setpoints": {"y": 1.0}, "move_weights": {"u": 0.1}, "bounds": {"u": (-2, 2)}, "horizon": 12}


def controller(m, **options):
    m.del_component("nmpc")
    m.nmpc = ie.NMPC(plant=m.plant, **AIMS | options)
    return m.nmpc


@pytest.fixture(scope="module")
def delayed():
    return lag({"u": 4.4, "y": 1.3})


def test_the_moves_are_those_of_the_plant_without_dead_time(delayed):
    plain = lag({})
    ideal = ie.simulate(plain.plant, steps=20, controller=controller(plain))
    run = ie.simulate(delayed.plant, steps=20, controller=controller(delayed))
    assert run.log["u"].to_numpy() == pytest.approx(ideal.log["u"].to_numpy(), abs=1e-4)


def test_a_step_overshoots_by_under_three_percent_through_an_estimator(delayed):
    block, noise = estimator(delayed, process_noise={"x": 0.002}), {"y": 0.005}
    nmpc = controller(delayed, move_weights={})
    run = ie.simulate(
        delayed.plant, steps=40, estimator=block, controller=nmpc, measurement_noise=noise, seed=0
    )
    assert run.control.ok.all()
    assert run.truth["y"].max() < 1.03
    assert np.abs(run.truth["y"].loc[8:] - 1).max() < 0.02


@pytest.mark.parametrize("delays", [{"u": 4.4, "y": 1.3}, {"u": 2.5}, {"y": 3.5}])
def test_a_wrong_gain_leaves_no_offset(delays):
    m, true = lag(delays), lag(delays)
    true.gain = 2.5
    block = estimator(m, process_noise={"x": 0.03})
    run = ie.simulate(true.plant, steps=110, estimator=block, controller=controller(m))
    assert run.truth["y"].iloc[-10:].to_numpy() == pytest.approx(1, abs=2e-3)


def test_set_points_are_previewed_by_the_plants_time_and_input_bounds_by_the_moves(delayed):
    wanted, upper = pd.Series({0: 0.0, 15: 1.0}), pd.Series({0: 2.0, 25: 0.25})
    nmpc = controller(delayed, setpoints={"y": wanted}, bounds={"u": (-2, upper)})
    run = ie.simulate(delayed.plant, steps=27, controller=nmpc)
    assert run.truth["y"][13] < 0.3 < 0.9 < run.truth["y"][17]
    assert run.log["u"][24] > 0.45
    assert run.log["u"][25] == pytest.approx(0.25)


def two_inputs(delays, **options):
    return ode(
        {"a": 0.0, "b": 0.0},
        lambda v: {
            "a": (v["u"] + 0.5 * v["w"] - v["a"]) / 4,
            "b": (v["gain"] * v["w"] - 0.4 * v["u"] - v["b"]) / 6,
        },
        inputs={"u": 0.0, "w": 0.0},
        constants={"gain": 1.0},
        delays=delays,
        **options,
    )


@pytest.mark.parametrize("slow", [5.5, 5.2, 4.9])
def test_inputs_with_different_delays_reach_their_set_points_within_their_rates(slow):
    m = two_inputs({"u": 1.5, "w": slow})
    weights, rates = {"u": 0.1, "w": 0.1}, {"w": 0.6}
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"a": 1.0, "b": 0.5}, move_weights=weights, rate_limits=rates)
    first = m.nmpc.step({"a": 0.0, "b": 0.0})
    assert set(first.limits["kind"]) == {"rate"}
    run = ie.simulate(m.plant, steps=40, controller=m.nmpc)
    assert run.control.ok.all()
    assert np.abs(np.diff(run.log["w"], prepend=0)).max() < 0.6 + 1e-9
    assert run.truth[["a", "b"]].iloc[-1].tolist() == pytest.approx([1.0, 0.5], abs=1e-3)
    assert run.truth["b"].max() < 0.55


def test_a_delayed_disturbance_is_met_when_it_is_felt():
    m = two_inputs({"u": 1.5, "w": 6.5})
    m.nmpc = ie.NMPC(plant=m.plant, manipulated=["u"], setpoints={"a": 0.0}, move_weights={"u": 1e-7})
    load = pd.DataFrame({"w": [0.0] * 3 + [1.0] * 17}, pd.Index(np.arange(20.0), name="time"))
    run = ie.simulate(m.plant, inputs=load, controller=m.nmpc)
    assert run.log["u"].to_numpy() == pytest.approx([0] * 8 + [-0.5] * 12, abs=1e-3)


def test_a_horizon_that_an_input_cannot_reach_is_refused():
    m = two_inputs({"w": 30})
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"a": 1.0})
    with pytest.raises(ie.EstimationError, match=r"a move of w is felt 30 samples after.*horizon of 20"):
        m.nmpc.step({"a": 0.0, "b": 0.0})


def test_a_saved_or_cloned_controller_knows_the_moves_already_made(delayed, tmp_path):
    nmpc = controller(delayed)
    for _ in range(3):
        nmpc.step({"x": 0.0})
    nmpc.save(tmp_path / "nmpc.npz")
    clone = delayed.clone().nmpc
    expected = nmpc.step({"x": 0.0})
    controller(delayed).load(tmp_path / "nmpc.npz")
    assert expected.time == 3
    assert expected.prediction.index[0] == pytest.approx(7.4)
    assert expected.u["u"] < 1
    for block in (clone, delayed.nmpc):
        assert block.step({"x": 0.0}).u == pytest.approx(expected.u, abs=1e-6)


def test_in_commissioning_a_restart_changes_nothing(delayed):
    block = estimator(delayed, process_noise={"x": 0.01})
    report = ie.commission(
        delayed.plant, estimator=block, controller=controller(delayed), scenarios=["restart"], steps=40
    )
    assert report.table.loc["normal", "findings"] == "passed"
    assert "changed by the restart" not in report.table.loc["restart", "findings"]


PUSHING = {
    "setpoints": {"a": 1, "b": 2},
    "bounds": {"b": (None, 1), "u": (0, 0.5), "w": (0, 9)},
    "horizon": 7,
}


@pytest.mark.parametrize("shooting", [False, True])
def test_delays_that_differ_by_a_part_of_a_sample_are_exact(shooting, monkeypatch):
    if shooting:
        monkeypatch.setattr(
            collocation.Collocation, "_checked", lambda _, __, found: Outcome(found.iterate, "no")
        )
    m = two_inputs({"u": 0.5, "w": 2.75})
    m.nmpc = ie.NMPC(plant=m.plant, **PUSHING)
    run = ie.simulate(m.plant, steps=7, controller=m.nmpc)
    assert set(run.control.status) == {"ok"}
    assert (run.truth["b"][4], run.truth["b"].max()) == pytest.approx((1, 1), abs=1e-4)


@pytest.mark.parametrize("delays", [{"u": 2.5, "w": 2.5}, {"u": 1, "w": 3}])
def test_a_bound_holds_for_each_scenario_through_the_dead_time(delays):
    m, true = two_inputs(delays, parameters=["gain"]), two_inputs(delays)
    true.gain = 1.4
    m.nmpc = ie.NMPC(plant=m.plant, uncertain={"gain": [1, 1.4, 0.7]}, **PUSHING)
    run = ie.simulate(true.plant, steps=10, controller=m.nmpc)
    assert set(run.control.status) == {"ok"}
    assert run.truth["b"].max() == pytest.approx(1, abs=1e-4)


def test_a_listed_scenario_has_the_state_that_a_delayed_sensor_has_yet_to_show():
    m, true = lag({"u": 2.5, "y": 1.5}, parameters=["gain"]), lag({"u": 2.5, "y": 1.5})
    usual, true.gain = m.gain.value, 1.4 * m.gain.value
    prior = {"gain": ie.Gaussian(usual, 0.2 * usual), "x": ie.Gaussian(0, 1e-3)}
    m.ekf = ie.EKF(plant=m.plant, prior=prior, measurement_noise={"y": 0.002}, process_noise={"x": 1e-4})
    options = {"setpoints": {"y": 2}, "bounds": {"y": (None, 1), "u": (0, 5)}, "horizon": 6}
    nmpc = controller(m, uncertain={"gain": [usual, 1.4 * usual]}, **options)
    run = ie.simulate(true.plant, steps=10, estimator=m.ekf, controller=nmpc)
    assert run.truth["y"].max() == pytest.approx(1, abs=2e-3)


def test_a_bound_that_tightens_holds_from_its_own_sample(delayed):
    nmpc = controller(delayed, bounds={"y": (None, pd.Series({0: 2.0, 10: 0.5})), "u": (-9, 9)})
    assert ie.simulate(delayed.plant, steps=11, controller=nmpc).truth["y"][10] <= 0.5 + 1e-5


def test_moves_that_a_batch_will_not_feel_go_to_the_fallback(delayed):
    nmpc = controller(delayed, end_time=9, terminal_bounds={"y": (1.2, None)}, fallback={"u": 0})
    run = ie.simulate(delayed.plant, steps=9, controller=nmpc)
    assert run.truth["y"][9] == pytest.approx(1.2, abs=1e-5)
    assert run.control.ok.all()
    assert not run.log["u"].loc[5:].any()
