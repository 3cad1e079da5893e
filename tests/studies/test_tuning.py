import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import idaes_estim as ie
from idaes_estim.flowsheets import tclab
from idaes_estim.model.kernel import Kernel
from idaes_estim.studies.tuning.likelihood import Likelihood, Origin, Series, Unknowns
from tests import stock
from tests.plants import Linear, ode

TRUE = {"process_noise": {"x": 0.05}, "measurement_noise": {"x": 0.1}}


def lag(k=0.3, gain=2.0, parameters=(), **options):
    """dx/dt = gain u - k spare x."""
    m = ode(
        {"x": 0.0},
        lambda v: {"x": v["gain"] * v["u"] - v["k"] * v["spare"] * v["x"]},
        inputs={"u": 0.0},
        constants={"k": k, "gain": gain, "spare": 1.0},
        measured=["x"],
        parameters=parameters,
    )
    m.ekf = ie.EKF(plant=m.plant, **{"prior": {"x": ie.Gaussian(0, 1)}} | TRUE | options)
    return m.ekf


def lag_log(rows=600, seed=0):
    inputs = pd.DataFrame({"u": np.random.default_rng(1).normal(0, 0.3, rows // 20).repeat(20)})
    return ie.simulate(lag().config.plant, inputs=inputs, seed=seed, **TRUE).log


@pytest.fixture(scope="module")
def log():
    return lag_log()


def scalar_cost(log, sensor, process, k, gain):
    x, P, cost, decay = 0.0, 1.0, 0.0, np.exp(-k)
    for y, u in zip(log["x"].tolist(), log["u"].tolist(), strict=True):
        S = P + sensor**2
        cost += ((y - x) ** 2 / S + np.log(2 * np.pi * S)) / 2
        x, P = x + P / S * (y - x), P - P * P / S
        x, P = decay * x + gain * u * (1 - decay) / k, decay**2 * P + process**2
    return cost


def test_it_finds_the_maximum_and_curvature_of_an_independent_likelihood(log):
    guess = {"process_noise": {"x": 1.0}, "measurement_noise": {"x": 0.003}}
    tuning = ie.tune(lag(0.6, 1.0, ["k", "gain"], **guess), log)
    best = optimize.minimize(lambda p: scalar_cost(log, *np.exp(p)), np.log([0.1, 0.05, 0.3, 2]), tol=1e-3)
    slopes = lambda p: optimize.approx_fprime(p, lambda q: scalar_cost(log, *np.exp(q)), 1e-5)  # noqa: E731
    errors = np.sqrt(np.linalg.inv(optimize.approx_fprime(best.x, slopes, 1e-4)).diagonal())
    table = tuning.table
    assert tuning.converged
    assert tuning.log_likelihood == pytest.approx(-best.fun, abs=0.05)
    assert np.abs((np.log(table["value"]) - best.x) / errors).max() < 0.2
    np.testing.assert_allclose((table["high"] - table["low"]) / table["value"], 2 * 1.96 * errors, rtol=0.15)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_known_noise_is_recovered_from_far_off(factor):
    block = lag(process_noise={"x": 0.05 * factor}, measurement_noise={"x": 0.1 * factor})
    tuning = ie.tune(block, lag_log(1500))
    assert tuning.measurement_noise == pytest.approx(TRUE["measurement_noise"], rel=0.2)
    assert tuning.process_noise == pytest.approx(TRUE["process_noise"], rel=0.2)


def test_gaps_spikes_and_outages_change_little(log):
    clean = log.copy()
    clean.iloc[200:300, 1] = np.nan
    faulty = clean.copy()
    faulty.iloc[[0, 50, 90, 130, 170], 1] = 40.0, 9999.0, np.inf, -1e6, 25.0
    faulty.iloc[320::40, 1] += 2.0
    faulty.iloc[400:430, 1] = -999.0
    clean[faulty != clean] = np.nan
    expected, found = (
        ie.tune(lag(0.5, parameters=["k"]), data.drop(data.index[205:215])) for data in (clean, faulty)
    )
    np.testing.assert_allclose(found.table["value"], expected.table["value"], rtol=0.03)
    assert found.n_set_aside >= 40


def test_slopes_match_differences_with_correlated_sensors_and_gaps():
    m, log = Linear.build(), Linear.log()
    noise = {("y1", "y2"): ie.Gaussian(0.01, cov=[[0.01, 0.006], [0.006, 0.02]])}
    m.ekf = ie.EKF(plant=m.plant, **Linear.options() | {"measurement_noise": noise})
    series = Series(
        log.index.to_numpy(),
        log[["u"]].shift(fill_value=0).to_numpy(),
        log[["y1", "y2"]].to_numpy(),
        Origin(m.ekf.session().estimator.prior, np.arange(0), np.arange(0)),
    )
    unknowns = Unknowns([np.array([0]), np.array([1])], [np.array([0, 2]), np.array([1])], np.empty(0))
    likelihood, theta = (
        Likelihood(m.ekf.session().estimator, [series], unknowns),
        np.array([0.2, -0.3, 0.5, 0.1, 0.4]),
    )
    differences = optimize.approx_fprime(theta, lambda t: likelihood(t).cost, 1e-6)
    np.testing.assert_allclose(likelihood(theta).gradient, differences, rtol=1e-3, atol=1e-3)


def test_parameters_that_only_show_as_a_product_are_called_undetermined(log):
    tuning = ie.tune(lag(0.4, 1.5, ["k", "spare", "gain"]), log)
    assert tuning.undetermined == [("parameters", "k"), ("parameters", "spare")]
    assert tuning.interval("parameters", "k") == (-np.inf, np.inf)
    assert "cannot be told from spare" in str(tuning)
    assert tuning.parameters["k"] * tuning.parameters["spare"] == pytest.approx(0.3, rel=0.05)
    assert tuning.parameters["gain"] == pytest.approx(2.0, rel=0.05)


def test_a_gain_that_was_never_exercised_keeps_its_prior():
    still = ie.simulate(lag().config.plant, steps=200, seed=0, **TRUE).log
    tuning = ie.tune(lag(parameters=["gain"], prior={"gain": ie.Gaussian(1.7, 0.5)}), still)
    kept = tuning.options["prior"]["gain"]
    assert ("parameters", "gain") in tuning.undetermined
    assert (kept.mean[0], kept.std[0]) == pytest.approx((1.7, 0.5))


def test_a_prior_without_spread_holds_the_fitted_value(log):
    prior = ie.tune(lag(parameters=["k"], prior={"k": ie.Gaussian(0.5, 0)}), log.iloc[:300]).options["prior"][
        "k"
    ]
    assert (prior.mean[0], prior.std[0]) == pytest.approx((0.3, 0), rel=0.1)


def test_absent_process_noise_gets_the_profile_likelihoods_upper_limit(log):
    log = ie.simulate(lag().config.plant, inputs=log, measurement_noise={"x": 0.1}, seed=0).log
    tuning = ie.tune(lag(), log)
    low, high = tuning.interval("process_noise", "x")
    assert tuning.options["process_noise"]["x"] == pytest.approx(high)

    def profile(process):
        return optimize.minimize_scalar(
            lambda s: scalar_cost(log, s, process, 0.3, 2.0), bounds=(0.05, 0.2)
        ).fun

    best = optimize.minimize_scalar(profile, bounds=(0, 0.05))
    limit = optimize.brentq(lambda q: profile(q) - best.fun - stats.chi2.ppf(0.95, 1) / 2, best.x, 0.1)
    assert (low, high) == pytest.approx((0, limit), rel=0.15)


def test_a_coarse_sensor_keeps_its_rounding_error():
    slow = pd.DataFrame({"u": np.linspace(0, 0.6, 400)})
    log = ie.simulate(lag().config.plant, inputs=slow).log
    assert ie.tune(lag(), log.assign(x=(log["x"] * 4).round() / 4)).measurement_noise["x"] >= 0.2499 / 12**0.5


def test_options_go_into_blocks_and_files_and_the_estimator_is_left_alone(log, tmp_path):
    mixture = ie.GaussianMixture([0.8, 0.2], [0, 0], [0.3, 0.6])
    block = lag(0.5, 1.0, ["k", "gain"], measurement_noise={"x": mixture}, bounds={"k": (0, None)})
    before = block.run(log)
    tuning = ie.tune(block, [log.iloc[:300], log.iloc[300:]])
    assert block.step(u_prev={}, y={}).time == len(log)
    pd.testing.assert_frame_equal(block.run(log).mean, before.mean)
    tuning.save(tmp_path / "tuned.json")
    m, stored = block.model(), ie.read_options(tmp_path / "tuned.json")
    m.tuned, m.stored = (
        ie.AGSEKF(plant=m.plant, **tuning.options),
        ie.AGSEKF(plant=m.plant, bounds={"k": (0, None)}, **stored),
    )
    pd.testing.assert_frame_equal(m.tuned.run(log).mean, m.stored.run(log).mean)
    assert list(tuning.options["measurement_noise"]["x"].weights) == [0.8, 0.2]
    assert m.tuned.run(log).diagnose().ok


def test_a_stock_flowsheet_with_no_estimator_and_no_guesses():
    m, plant, step = stock.load("heat_exchanger")
    noise = {"oil_out": 0.2, "water_out": 0.05, "duty": 300.0}
    log = ie.simulate(plant, inputs=step, steps=250, measurement_noise=noise, seed=0).log
    tuning = ie.tune(plant, log)
    assert tuning.measurement_noise == pytest.approx(noise, rel=0.2)
    m.tuned = ie.EKF(plant=plant, **tuning.options)
    assert m.tuned.run(log).diagnose().ok


def test_trials_build_no_kernels(log, monkeypatch):
    built, counts, build = [], [], Kernel.__init__
    monkeypatch.setattr(Kernel, "__init__", lambda *args, **named: built.append(build(*args, **named)))
    ie.tune(lag(0.6, parameters=["k"]), log.iloc[:200], progress=lambda: counts.append(len(built)))
    assert counts[1] == counts[2] == counts[3]


def test_tuned_on_one_tclab_run_it_predicts_another_better(measured_data):
    first, second = (ie.read_log(measured_data("tclab") / f"nd_sin_5_50_run_{i}.csv") for i in (1, 2))
    m = tclab.build()
    m.fs.untuned = ie.AGSEKF(plant=m.fs.plant, measurement_noise={"T1": 0.12, "T2": 0.12})
    tuning = ie.tune(m.fs.untuned, first)
    m.fs.tuned = ie.AGSEKF(plant=m.fs.plant, **tuning.options)
    hidden = np.arange(len(second)) % 30 > 0
    sparse = second.assign(T1=second["T1"].mask(hidden), T2=second["T2"].mask(hidden))
    untuned, tuned = (
        ((block.run(sparse).mean - second)[["T1", "T2"]] ** 2).mean() for block in (m.fs.untuned, m.fs.tuned)
    )
    assert tuned.mean() < untuned.mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": ["gain"]}, "neither a tag|not in the plant's `parameters`"),
        ({"parameters": {"k": 1.0}}, "list the tags"),
        ({"measurement_noise": ["xx"]}, "Did you mean 'x'"),
        ({"measurement_noise": ["x", "x"]}, "twice"),
        ({"process_noise": {"x": 0}}, "from zero"),
        ({"process_noise": [], "measurement_noise": []}, "not 0"),
    ],
)
def test_bad_options(log, options, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.tune(lag(), log, **options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda log: log.iloc[:5], "longer log"),
        (lambda log: log.assign(x=np.nan), "0 usable samples"),
        (lambda log: log.assign(x=0.0, u=0.0), "never changes"),
        (lambda log: log.drop(columns="x"), "no column for x"),
        (lambda log: log.assign(u=np.inf), "most steps fail"),
        (lambda log: "log.csv", "read_log"),
    ],
)
def test_bad_logs(log, spoil, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.tune(lag(), spoil(log))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00\xfe",
        b"[1]",
        b'{"kind": "other"}',
        json.dumps({"kind": "idaes-estim options", "version": 9}).encode(),
    ],
)
def test_foreign_option_files(tmp_path, content):
    (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(ie.StorageError, match=r"x\.json"):
        ie.read_options(tmp_path / "x.json")
