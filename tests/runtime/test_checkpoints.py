import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import idaes_estim as ie
from idaes_estim.blocks.saving import KIND, VERSION
from idaes_estim.flowsheets import williams_otto
from idaes_estim.storage import read_archive, write_archive
from tests import stock
from tests.plants import Linear, ode, random_walk

METHODS = [name for name in ("EKF", "AGSEKF", "UKF", "GSF", "ParticleFilter", "MHE") if hasattr(ie, name)]
LOG = Linear.log(rows=50)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def linear_filter(method="EKF", **options):
    m = Linear.build()
    m.filter = getattr(ie, method)(plant=m.plant, **Linear.options(), **options)
    return m.filter


@pytest.fixture
def saved(tmp_path):
    estimator = linear_filter()
    estimator.run(LOG.iloc[:30])
    estimator.save(tmp_path / "state.npz")
    return tmp_path / "state.npz"


def rewrite(path, change):
    _, facts, arrays = read_archive(path, KIND, VERSION)
    write_archive(path, KIND, VERSION, json.loads(change(json.dumps(facts))), arrays)


@pytest.mark.parametrize("method", METHODS)
def test_a_restored_estimator_goes_on_exactly(method, tmp_path):
    log = LOG.assign(y1_age=np.nan)
    # The stop falls inside a run of wild readings, and a sample from before it comes after it.
    log.iloc[28:, 1] += 10
    log.iloc[35, [0, 3]] = LOG["y1"].iloc[:25].dropna().iloc[-1], LOG.index[35] - LOG.index[24]
    first, second = linear_filter(method), linear_filter(method)
    whole = first.run(log)
    first.run(log.iloc[:30])
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    rest = second.run(log, resume=True)
    assert whole.status.iloc[30:].str.contains("y2: lasting").any() and "y1: late" in whole.status.iloc[35]
    pd.testing.assert_frame_equal(rest.to_frame(), whole.to_frame().iloc[30:], check_exact=True)


def test_states_that_were_chosen_during_the_run_are_restored(tmp_path):
    def pendulum():
        _, plant, _ = stock.load("pendulum")
        plant.parent_block().filter = ie.EKF(
            plant=plant, measurement_noise=dict.fromkeys(plant.config.measured, 0.01)
        )
        return plant.parent_block().filter

    first, second = pendulum(), pendulum()
    log = ie.simulate(first.config.plant, inputs=stock.load("pendulum")[2], steps=60).log
    whole = first.run(log)
    first.run(log.iloc[:40])
    assert len(first.config.plant.compiled.charts) > 1
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    np.testing.assert_allclose(second.run(log, resume=True).mean, whole.mean.iloc[40:], atol=1e-9)


def test_the_first_released_format_still_loads():
    estimator = linear_filter()
    with pytest.warns(UserWarning, match="saved by UKF"):
        estimator.load(Path(__file__).parents[1] / "stored" / "linear_ukf_v1.npz")
    estimates = estimator.run(LOG, resume=True)
    np.testing.assert_allclose(estimates.mean[list(Linear.STATES)], Linear.kalman(LOG)[0][30:], atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"linearised"', '"renamed"'), ('"linearised"', '"subprocess.Popen"'), ('"extra"', '"more"')],
)
def test_a_belief_of_an_unknown_class_falls_back_on_its_moments(saved, old, new):
    rewrite(saved, lambda text: text.replace(old, new))
    estimator = linear_filter()
    with pytest.warns(UserWarning, match="another form, so only its mean and covariance"):
        estimator.load(saved)
    estimates = estimator.run(LOG, resume=True)
    np.testing.assert_allclose(estimates.mean[list(Linear.STATES)], Linear.kalman(LOG)[0][30:], atol=1e-4)


def decay():
    m = ode({"x": 1.0}, lambda v: {"x": -v["k"] * v["x"]}, constants={"k": 0.1}, measured=["x"])
    m.filter = ie.EKF(plant=m.plant, prior={"x": ie.Gaussian(1, 1)}, measurement_noise={"x": 0.1})
    return m


def test_a_changed_flowsheet_is_reported(tmp_path):
    m = decay()
    before = m.filter.step(u_prev={}, y={"x": 2.0})["x"]
    m.filter.save(tmp_path / "state")
    m.k = 0.5
    with pytest.warns(UserWarning, match="values have changed"):
        m.filter.load(tmp_path / "state")
    assert m.filter.step(u_prev={}, y={})["x"] == pytest.approx(before * np.exp(-0.5), rel=1e-5)


def test_a_checkpoint_of_another_plant_is_refused_and_costs_nothing(saved):
    m = decay()
    m.filter.step(u_prev={}, y={"x": 2.0})
    with pytest.raises(ie.StorageError, match=r"state\.npz does not fit plant: .* inputs it has u"):
        m.filter.load(saved)
    assert m.filter.step(u_prev={}, y={}).time == 2


def test_damaged_and_foreign_files(saved):
    estimator, whole = linear_filter(), saved.read_bytes()
    flipped = bytes(byte ^ (i == len(whole) // 2) for i, byte in enumerate(whole))
    for content in (b"", b"time,y1\n", whole[:-200], flipped):
        saved.write_bytes(content)
        with pytest.raises(ie.StorageError, match=r"state\.npz is damaged"):
            estimator.load(saved)
    for key in ("history", "clock", "present", "inputs"):
        saved.write_bytes(whole)
        rewrite(saved, lambda text, key=key: text.replace(f'"{key}"', '"lost"'))
        with pytest.raises(ie.StorageError, match=r"state\.npz is damaged"):
            estimator.load(saved)
    write_archive(saved, KIND, VERSION + 1, {}, {})
    with pytest.raises(ie.StorageError, match="newer"):
        estimator.load(saved)
    assert estimator.step(u_prev={"u": 0}, y={}).time == Linear.SAMPLE_TIME


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_kill_during_save_leaves_the_old_checkpoint_whole(saved):
    script = """
import os, signal, sys
from tests.runtime.test_checkpoints import LOG, linear_filter
estimator = linear_filter()
estimator.run(LOG)
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
estimator.save(sys.argv[1])
"""
    before = saved.read_bytes()
    done = subprocess.run([sys.executable, "-c", script, saved], cwd=Path(__file__).parents[2], timeout=120)
    assert done.returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


def test_dates_go_on_across_daylight_saving(tmp_path):
    def hourly():
        m = random_walk(time_unit="h")
        m.filter = ie.EKF(plant=m.plant, measurement_noise={"x": 0.1})
        return m.filter

    index = pd.date_range("2024-03-31", periods=5, freq="h", tz="Europe/Berlin")
    first, second = hourly(), hourly()
    first.run(pd.DataFrame({"u": 0.0, "x": 0.1}, index[:2]))
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert str(second.step(u_prev={}, y={}).time) == str(index[2])
    with pytest.raises(ie.LogError, match="same form"):
        second.run(pd.DataFrame({"u": 0.0, "x": 0.1}, [7.0]), resume=True)
    with pytest.raises(ie.LogError, match="already at"):
        second.run(pd.DataFrame({"u": 0.0, "x": 0.1}, index[:2]), resume=True)


def test_resuming_takes_in_a_result_that_was_added_to_an_old_row():
    estimator, without = linear_filter(), LOG.iloc[:30].copy()
    without.iloc[20:, 0] = np.nan
    expected = estimator.run(LOG).mean.iloc[30:]
    estimator.run(without)
    assert estimator.run(LOG, resume=True).mean.equals(expected)


@pytest.mark.parametrize("method", METHODS)
def test_a_clone_and_a_refreshed_plant_go_on_exactly(method):
    estimator = linear_filter(method)
    expected = estimator.run(LOG.iloc[:30]).mean.iloc[20:]
    estimator.run(LOG.iloc[:20])
    clone = estimator.model().clone().clone().filter
    estimator.config.plant.refresh()
    for block in (clone, estimator):
        assert block.run(LOG.iloc[:30], resume=True).mean.equals(expected)


def test_a_refused_run_keeps_the_running_state():
    m = decay()
    m.filter.step(u_prev={}, y={"x": 2.0})
    m.k = 0.2
    with pytest.raises(ie.LogError):
        m.filter.run(pd.DataFrame({"other": [1.0]}))
    assert m.filter.step(u_prev={}, y={}).time == 2
    m.filter.reset()
    assert m.filter.step(u_prev={}, y={}).time == 1


def test_the_state_survives_being_written_to_the_flowsheet():
    results = []
    for written in (False, True):
        m = williams_otto.build()
        m.fs.ekf = ie.EKF(plant=m.fs.plant, **williams_otto.estimator_options(m.fs.plant))
        log = ie.simulate(m.fs.plant, inputs={"F_B": 7, "T_R": 70}, steps=30).log
        m.fs.ekf.run(log)
        estimate = m.fs.ekf.step(u_prev={}, y={})
        if written:
            for t in m.fs.time:
                estimate.to_flowsheet(t)
            m.fs.plant.refresh()
        estimate = m.fs.ekf.step(u_prev={}, y={}, late={"X_P": (840.0, log["X_P"].iloc[28] + 0.003)})
        results.append([estimate.time, estimate["X_G"], estimate.std("X_G"), estimate["X_P"]])
    assert results[1] == pytest.approx(results[0], rel=1e-6)
