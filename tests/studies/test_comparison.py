import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy import stats

import idaes_estim as ie
from idaes_estim.estimators.ekf import ExtendedKalmanFilter
from idaes_estim.studies.comparison.scores import jackknife
from tests.plants import Linear, batch_reactor, ode, random_walk
from tests.studies.dying import die_once

OUTLIERS = ie.GaussianMixture([0.9, 0.1], [0, 0], [0.1, 1.0])


@pytest.fixture(scope="module")
def linear():
    m = Linear.build()
    m.ekf = ie.EKF(plant=m.plant, screening=False, **Linear.options())
    return m


@pytest.fixture(scope="module")
def walk():
    m = random_walk()
    options = {"prior": {"x": ie.Gaussian(0, 1)}, "process_noise": {"x": 0.05}}
    m.ags = ie.AGSEKF(plant=m.plant, measurement_noise={"x": OUTLIERS}, **options)
    m.naive = ie.EKF(plant=m.plant, measurement_noise={"x": 0.1}, screening=False, **options)
    return m


def test_a_kalman_filter_scores_what_its_covariance_promises(linear):
    result = ie.compare([linear.ekf], runs=40, steps=15, initial="prior")
    log = pd.DataFrame(0.0, 0.5 * np.arange(16), ["u", *Linear.SENSORS])
    promised = np.sqrt(Linear.kalman(log)[1].diagonal(axis1=1, axis2=2).mean(axis=0))
    errors = result.errors.loc["EKF"].loc[list(Linear.STATES)]
    # Twice the 95% interval, since there are three.
    assert (
        np.abs(np.log(errors["rmse"] / promised)) < 2 * np.log(errors["rmse_high"] / errors["rmse"])
    ).all()
    assert (errors["rmse_high"] < 1.3 * errors["rmse"]).all()
    assert result.summary.loc["EKF", "nees"] == pytest.approx(1, abs=0.12)
    assert result.summary.loc["EKF", "coverage"] == pytest.approx(0.95, abs=0.02)


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=20))
def test_the_jackknife_of_a_mean_is_students_interval(values):
    reach = stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values))
    found = jackknife(np.divide, np.array(values), np.ones(len(values)))
    assert found == pytest.approx(np.mean(values) + np.array([0, -reach, reach]), abs=1e-8)


def test_all_get_the_same_noise_and_the_blocks_are_left_alone(linear):
    linear.ekf.reset()
    linear.ekf.step(u_prev={"u": 1}, y={"y1": 1})
    first, other = (ie.compare([linear.ekf, "gsf", "ekf"], runs=2, steps=5, seed=seed) for seed in (0, 1))
    assert list(first.summary.index) == ["ekf", "GSF", "EKF"]
    assert first.summary["mse_ratio"].tolist() == pytest.approx([1, 1, 1], abs=1e-5)
    assert not first.errors.equals(other.errors)
    assert linear.ekf.step(u_prev={}, y={}).time == 1.0


def test_it_says_what_each_was_told(walk):
    summary = ie.compare({"a": walk.ags, "b": "ekf", "c": walk.naive}, runs=4, steps=100, skip=10).summary
    told = ["the true mixture", "moments of the true mixture", "Gaussian, not the truth"]
    assert summary["sensor_noise"].tolist() == told
    assert summary["screened"].tolist() == ["yes", "yes", "no"]
    assert summary["bounds"].tolist() == ["used", "ignored", "ignored"]
    assert summary.loc["b", "mse_ratio_low"] > 1
    assert summary.loc["c", "nees"] > 2 * summary.loc["a", "nees"]


def test_a_run_that_diverges_is_counted():
    m, noise, spread = batch_reactor()
    prior = {tag: ie.Gaussian(mean, spread) for tag, mean in zip("ABC", (1, 0, 4), strict=True)}
    # With inflation the EKF goes astray too, but its error bars then say so.
    textbook = ie.EKF(plant=m.plant, prior=prior, inflation=False, **noise)
    result = ie.compare([textbook, "ags-ekf"], runs=2, steps=120)
    assert result.summary["diverged"].tolist() == [2, 0]
    assert result.summary.loc["EKF", "bound_violations"] > 0.9
    assert result.summary.loc["AGS-EKF", "bound_violations"] == 0
    assert result.errors.loc[("EKF", "C"), "rmse"] > 0.3
    assert "standard deviations off" in str(result)


class Crashing(ExtendedKalmanFilter):
    def predict(self, belief, u, dt):
        raise ZeroDivisionError("no luck")


def test_a_crash_is_counted_and_spares_the_others(walk, monkeypatch):
    monkeypatch.setattr(walk.naive, "recipe", lambda: Crashing)
    result = ie.compare([walk.naive, walk.ags], runs=2, steps=5)
    assert result.baseline == "AGS-EKF"
    assert result.summary.loc["EKF", ["mse_ratio", "diverged", "failed_steps"]].tolist() == [np.inf, 2, 12]
    assert "ZeroDivisionError: no luck" in result.to_html()


def test_on_a_log_errors_are_against_the_hidden_sensor(linear):
    log = Linear.log()
    means, covs = Linear.kalman(log.assign(y2=np.nan))
    misses, variances = log["y2"] - means @ Linear.C[1], Linear.C[1] @ covs @ Linear.C[1] + 0.1**2
    log.loc[log["y2"].isna().idxmax(), "y2"] = -9999
    errors = ie.compare([linear.ekf], log=log, hide="y2").errors
    assert list(errors.index) == [("EKF", "y2")]
    expected = [(misses**2).mean() ** 0.5, (misses**2 / variances).mean()]
    assert errors[["rmse", "nees"]].iloc[0].tolist() == pytest.approx(expected, rel=1e-4)


def test_control_cost_is_the_controllers_objective_on_the_true_plant():
    m = random_walk()
    m.ekf = ie.EKF(plant=m.plant, process_noise={}, measurement_noise={"x": 1e-6})
    m.nmpc = ie.NMPC(
        plant=m.plant, horizon=3, setpoints={"x": 10}, move_weights={"u": 0.5}, bounds={"u": (0, 1)}
    )
    summary = ie.compare([m.ekf], controller=m.nmpc, runs=1, steps=4).summary
    # The input goes to its bound at once and stays there, so x is 1, 2, 3 and 4.
    assert summary.loc["EKF", "control_cost"] == pytest.approx((81 + 64 + 49 + 36 + 0.5) / 4, rel=1e-4)
    assert summary.loc["EKF", "failed_moves"] == 0


def test_what_was_added_to_a_horizon_problem_is_not_silently_lost():
    m = random_walk()
    m.mhe = ie.MHE(plant=m.plant, horizon=2, measurement_noise={"x": 0.1})
    m.nmpc = ie.NMPC(plant=m.plant, horizon=2, setpoints={"x": 1})
    assert not ie.compare([m.mhe], controller=m.nmpc, runs=1, steps=3).summary["failed_steps"].any()
    for block in (m.nmpc, m.mhe):
        problem = block.problem()
        problem.mine = pyo.Constraint(expr=problem.value["x", 1] <= 0.5)
        with pytest.raises(ie.EstimationError, match=f"{block.name}: each run builds its own"):
            ie.compare([m.mhe], controller=m.nmpc, runs=1, steps=3)


def test_the_true_plant_and_each_estimator_may_differ():
    def plant(rate, **more):
        rates = lambda v: {"x": 1 - v["k"] * v["x"]}  # noqa: E731
        return ode({"x": 1.0}, rates, constants={"k": rate}, measured=["x"], **more).plant

    noise = {"measurement_noise": {"x": 0.05}, "process_noise": {"x": 0.001}, "screening": False}
    field = {
        "learns": ie.EKF(plant=plant(0.5, parameters=["k"]), prior={"k": ie.Gaussian(0.5, 0.2)}, **noise),
        "wrong": ie.EKF(plant=plant(0.5), **noise),
    }
    summary = ie.compare(field, plant=plant(0.3), runs=2, steps=30).summary
    assert summary["diverged"].tolist() == [0, 2]
    assert summary.loc["wrong", "mse_ratio"] > 100


def test_plants_in_different_units_are_refused():
    def plant(unit):
        m = pyo.ConcreteModel()
        m.t = ContinuousSet(bounds=(0, 1))
        m.x = pyo.Var(m.t, initialize=1.0, units=pyo.units.m)
        m.dx = DerivativeVar(m.x, wrt=m.t)
        m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == -m.x[t])
        pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=2)
        m.x[0].fix()
        m.plant = ie.PlantModel(measured={"x": m.x}, units={"x": unit}, sample_time=1)
        return m.plant

    with pytest.raises(ie.EstimationError, match="EKF has x in cm, and plant has it in m"):
        ie.compare([ie.EKF(plant=plant("cm"), measurement_noise={"x": 1})], plant=plant("m"))


def test_a_tag_that_the_baseline_knows_exactly_stays_out_of_the_ratio():
    m = ode({"x": 0.0, "y": 1.0}, lambda v: {"x": -v["x"], "y": 0 * v["y"]}, measured=["x"])
    noise = {"plant": m.plant, "process_noise": {"x": 0.1}, "measurement_noise": {"x": 0.1}}
    field = [ie.EKF(prior={"y": ie.Gaussian(mean, 0), "x": ie.Gaussian(0, 1)}, **noise) for mean in (1, 1.01)]
    result = ie.compare(field, runs=2, steps=5)
    assert result.summary["mse_ratio"].tolist() == pytest.approx([1, 1])
    assert result.errors.loc[("EKF 2", "y"), "rmse"] == pytest.approx(0.01)


def test_the_report_stands_alone_and_text_stays_text(walk, tmp_path):
    result = ie.compare({"<script>a": walk.ags, "=1+$b_$": "ekf"}, runs=2, steps=5)
    result.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for html in (page, result._repr_html_()):
        assert "&lt;script&gt;a" in html
        assert "<script" not in html
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:", "data:"]
    assert result.to_csv().splitlines()[2].startswith("'=1+$b_$,")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runs": 0}, "runs: give a whole number from 1"),
        ({"steps": 10**9}, "steps: give a whole number from 2 to 1,000,000"),
        ({"skip": 101}, "leave none of the 101 rows"),
        ({"tags": ["y3"]}, "Did you mean"),
        ({"hide": "y1"}, "needs a log"),
        ({"initial": "guess"}, "or 'prior'"),
        ({"initial": {"a": "high"}}, "initial: a: give a number"),
        ({"executor": 4}, "concurrent.futures"),
        ({"controller": "nmpc"}, "ie.NMPC block"),
        ({"log": Linear.log()}, "Hide a sensor"),
        ({"log": Linear.log(), "hide": "y1", "runs": 3}, "runs: this is for simulated runs"),
        ({"estimators": ["ekf", "ukf"]}, "takes its prior and noise from a block"),
        ({"estimators": []}, "from 1 to 50 estimators"),
    ],
)
def test_mistakes_are_refused(linear, options, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.compare(**{"estimators": [linear.ekf]} | options)


def spread_over(walk, executor, **options):
    result = ie.compare([walk.naive, walk.ags, "pf"], runs=4, steps=6, executor=executor, **options)
    return result.errors


def test_threads_give_the_same_results(walk, capsys):
    with ThreadPoolExecutor(3) as pool:
        assert spread_over(walk, pool, progress=True).equals(spread_over(walk, None))
    shown = capsys.readouterr()
    assert (shown.out, shown.err.split()[-1]) == ("", "4/4")


def test_a_process_pool_gives_the_same_results_also_when_it_breaks(walk, monkeypatch, tmp_path):
    expected = spread_over(walk, None)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert spread_over(walk, pool).equals(expected)
        monkeypatch.setattr(walk.naive, "recipe", lambda: partial(die_once, tmp_path / "died", os.getpid()))
        with pytest.warns(UserWarning, match="lost a worker"):
            assert spread_over(walk, pool).equals(expected)


def test_a_dask_cluster_gives_the_same_results_after_losing_a_worker(walk, monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    expected = spread_over(walk, None)
    monkeypatch.setattr(walk.naive, "recipe", lambda: partial(die_once, tmp_path / "died", os.getpid()))
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        cluster.get_client() as client,
    ):
        assert spread_over(walk, client).equals(expected)
    assert (tmp_path / "died").exists()
