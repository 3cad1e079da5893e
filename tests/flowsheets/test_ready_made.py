"""The flowsheets with their plant model and estimator attached."""

import numpy as np
import pytest

import idaes_estim as ie
from idaes_estim.flowsheets import tclab, williams_otto


def test_williams_otto_keeps_six_states_and_stays_at_its_optimum():
    m = williams_otto.build()
    truth = ie.simulate(m.fs.plant, inputs={"F_B": 4.7875, "T_R": 89.703}, steps=5).truth
    assert m.fs.plant.n_states == 6
    assert truth["X_G"].to_numpy() == pytest.approx(0.10754, abs=6e-6)
    assert truth["profit"].to_numpy() == pytest.approx(190.99, abs=0.01)


def test_williams_otto_finds_a_wrong_rate_constant():
    actual = williams_otto.build()
    actual.fs.reactions.factor[1].fix(1.25 * 1.6599e6)
    noise = dict.fromkeys(actual.fs.plant.config.measured, 0.002)
    run = ie.simulate(
        actual.fs.plant, inputs={"F_B": 6, "T_R": 80}, steps=100, measurement_noise=noise, seed=0
    )
    estimates = williams_otto.build(parameters=["a1"]).fs.estimator.run(run.log)
    assert estimates.mean["a1"].iloc[-1] == pytest.approx(1.25 * 1.6599e6, rel=0.08)


@pytest.mark.parametrize("name", ["nd_sin_2_50_run_1", "nd_sin_5_50_run_1", "nd_sin_5_50_run_2"])
def test_tclab_bridges_gaps_in_a_measured_run(measured_data, name):
    log = ie.read_log(measured_data("tclab") / f"{name}.csv")
    readings, hidden = log["T1"].copy(), log.index.to_numpy() % 90 >= 60
    log.loc[hidden, "T1"] = np.nan
    estimates = tclab.build().fs.estimator.run(log)

    error = (estimates.mean["T1"] - readings)[hidden]
    error_of_holding = (log["T1"].ffill() - readings)[hidden]
    assert np.linalg.norm(error) < 0.5 * np.linalg.norm(error_of_holding)
    assert (error.abs() < 2 * estimates.std["T1"][hidden]).mean() >= 0.85
