"""Error bars follow the evidence."""

import numpy as np
import pandas as pd
import pytest

import idaes_estim as ie
from idaes_estim.blocks.methods import block_class
from idaes_estim.flowsheets import tclab, williams_otto
from tests.fault_plants import LAG, Plant, misses, open_loop
from tests.plants import Linear, random_walk

ANALYSERS = dict.fromkeys(["X_B", "X_E", "X_P"], 0.002)
FRACTIONS = ["X_A", "X_B", "X_C", "X_E", "X_G", "X_P"]


@pytest.mark.parametrize(("reaction", "factor"), [(1, 0.9), (2, 1.1), (3, 0.7)])
def test_hidden_states_are_covered_when_a_rate_constant_is_off(reaction, factor):
    real, m = williams_otto.build(), williams_otto.build()
    real.fs.reactions.factor[reaction].fix(factor * real.fs.reactions.factor[reaction].value)
    run = ie.simulate(
        real.fs.plant, inputs={"F_B": 5, "T_R": 85}, steps=300, measurement_noise=ANALYSERS, seed=0
    )
    m.fs.default = ie.AGSEKF(plant=m.fs.plant, measurement_noise=ANALYSERS)
    estimates = m.fs.default.run(run.log)
    assert misses(estimates, run.truth, FRACTIONS).iloc[50:].median().max() <= 3
    assert estimates.status.iloc[60:].str.contains("process noise inflated").all()
    assert not estimates.diagnose().ok
    assert misses(m.fs.default.smooth(run.log), run.truth, FRACTIONS).iloc[50:].median().max() <= 4


@pytest.mark.parametrize("method", ["ekf", "ukf", "gsf", "particle-filter"])
@pytest.mark.parametrize("load", [0.1, 2.0])
def test_it_inflates_under_a_load_and_deflates_after(method, load):
    plant = Plant(lambda v, f: {"y": (v.u + v.load - v.y) / 10}, {"y": 1.5}, {"u": 1.5, "load": 0.0})
    loads = [0.0] * 40 + [load] * 60 + [0.0] * 150
    log, truth = open_loop(plant, [{"u": 1.5, "load": value} for value in loads], {"y": 0.01})
    (kind, own), m = block_class(method), LAG.flowsheet()
    m.estimator = kind(plant=m.plant, measurement_noise={"y": 0.01}, **own)
    estimates = m.estimator.run(log)
    assert estimates.status.iloc[55:100].str.contains("inflated").all()
    assert misses(estimates, truth, ["y"]).iloc[50:].max().max() < 4
    assert estimates.status.iloc[-1] == "ok"
    assert estimates.std["y"].iloc[-1] < 1.5 * estimates.std["y"].iloc[39]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_large_load_is_forgotten_within_150_rows(seed):
    log, _ = open_loop(LAG, [{"u": 1.5 + 2 * (40 <= k < 100)} for k in range(250)], {"y": 0.01}, seed)
    m = LAG.flowsheet()
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"y": 0.01})
    assert m.estimator.run(log.assign(u=1.5)).status.iloc[-1] == "ok"


def test_a_valve_that_is_off_is_covered_in_hidden_states_and_spares_other_loops():
    def rates(v, f):
        return {"a": (v.u - v.a) / 10, "hidden": (3 * v.u - v.hidden) / 10, "b": (1 - v.b) / 10}

    plant, noise = Plant(rates, {"a": 1.0, "hidden": 3.0, "b": 1.0}, {"u": 1.0}), {"a": 0.01, "b": 0.01}
    log, truth = open_loop(plant, [{"u": 1.0 + 0.05 * (k >= 40)} for k in range(120)], noise)
    m = plant.flowsheet(measured=noise)
    m.estimator = ie.EKF(plant=m.plant, measurement_noise=noise)
    estimates = m.estimator.run(log.assign(u=1.0))
    errors = (estimates.mean - truth).iloc[60:]
    assert misses(estimates, truth, ["a", "hidden", "b"]).iloc[60:].max().max() < 4
    assert errors["hidden"].abs().mean() < 0.125  # The model alone is 0.15 off.
    assert errors["b"].std() < 0.003  # A filter that followed every reading would have 0.01.


def test_a_spike_is_still_set_aside_while_inflated():
    log, truth = open_loop(LAG, [{"u": 1.5}] * 80, {"y": 0.01}, upset=1.0)
    log.loc[60, "y"] += 1.0
    m = LAG.flowsheet()
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"y": 0.01})
    estimates = m.estimator.run(log)
    assert "wild value" in estimates.status[60]
    assert (estimates.mean["y"] - truth["y"]).abs().iloc[50:].max() < 0.2


@pytest.mark.parametrize(("process", "sensor"), [(10, 1), (1, 3), (1, 10), (5, 5)])
def test_understated_noise_is_covered(process, sensor):
    m = random_walk()
    true_noise = {"process_noise": {"x": 0.02 * process}, "measurement_noise": {"x": 0.1 * sensor}}
    run = ie.simulate(m.plant, steps=600, seed=0, **true_noise)
    m.filter = ie.EKF(plant=m.plant, process_noise={"x": 0.02}, measurement_noise={"x": 0.1})
    errors = misses(m.filter.run(run.log), run.truth, ["x"])["x"].iloc[50:]
    assert 0.3 < np.sqrt(np.mean(errors**2)) < 1.5


def test_a_parameter_that_changes_is_learnt_again():
    plant = Plant(lambda v, f: {"y": (v.gain * v.u - v.y) / 5}, {"y": 1.0}, {"u": 1.0}, {"gain": 1.0})
    moved = Plant(plant.rates, plant.states, {"u": 1.0, "gain": 1.0})
    inputs = [{"u": 1.0 + k // 20 % 2, "gain": 1.0 if k < 100 else 1.2} for k in range(400)]
    m = plant.flowsheet(parameters=["gain"])
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"y": 0.01})
    estimates = m.estimator.run(open_loop(moved, inputs, {"y": 0.01})[0].drop(columns="gain"))
    assert abs(estimates.mean["gain"].iloc[-1] - 1.2) < 4 * estimates.std["gain"].iloc[-1] < 0.05


def test_with_the_right_model_nothing_changes():
    m, log = Linear.build(), Linear.log(rows=6000, uneven=False)
    m.on, m.off = (ie.EKF(plant=m.plant, inflation=on, **Linear.options()) for on in (True, False))
    assert m.on.run(log).to_frame().equals(m.off.run(log).to_frame())


def test_inflation_and_rivals_go_through_a_checkpoint(tmp_path):
    log, _ = open_loop(LAG, [{"u": 1.5}] * 60, {"y": 0.01}, upset=1.0)
    log.loc[39:, "y"] += 2.0
    m = LAG.flowsheet()
    m.first, m.second = (ie.EKF(plant=m.plant, measurement_noise={"y": 0.01}) for _ in range(2))
    assert "wild value" in m.first.run(log.iloc[:40]).status.iloc[-1]
    m.first.save(tmp_path / "state.npz")
    m.second.load(tmp_path / "state.npz")
    assert m.second.run(log, resume=True).to_frame().equals(m.first.run(log).to_frame().iloc[40:])


def test_parameters_neither_drift_nor_grow_sure_while_the_plant_is_idle():
    m = tclab.build()
    m.fs.ekf = ie.EKF(plant=m.fs.plant, **tclab.estimator_options(m.fs.plant))
    inputs = pd.DataFrame({"Q1": [0.0] * 14400 + [60.0] * 300, "Q2": 0.0}, index=np.arange(14700.0))
    run = ie.simulate(m.fs.plant, inputs=inputs, measurement_noise={"T1": 0.1, "T2": 0.1}, seed=0)
    estimates, unseen = m.fs.ekf.run(run.log), ["b1", "b2", "U_a", "U_h", "U_s"]
    assert misses(estimates, run.truth, ["TH1", "TH2", "T1", "T2"]).max().max() < 5
    assert misses(estimates, run.truth, unseen).iloc[14399].max() < 0.3
    assert (estimates.std[unseen].iloc[14399] > 0.9 * estimates.std[unseen].iloc[0]).all()
    # What a plant at rest does show is still learnt.
    assert estimates.std["T_amb"].iloc[14399] < 0.25 * estimates.std["T_amb"].iloc[0]
