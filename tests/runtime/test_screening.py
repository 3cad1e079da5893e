import functools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.blocks.methods import sibling
from idaes_estim.flowsheets import tclab, williams_otto
from tests.plants import Linear, ode, random_walk

METHODS = ["ekf", "ags-ekf", "ukf", "gsf"]


@functools.cache
def reactor():
    m = williams_otto.build()
    inputs = pd.DataFrame({"F_B": 4.8, "T_R": 89.7}, index=30.0 * np.arange(160))
    inputs.iloc[70:] = [6.0, 80.0]
    noise = {name: m.fs.estimator.config[name] for name in ("process_noise", "measurement_noise")}
    return m, ie.simulate(m.fs.plant, inputs=inputs, seed=0, **noise)


@functools.cache
def reactor_filter(method):
    estimator = sibling(reactor()[0].fs.estimator, method)
    return estimator, estimator.run(reactor()[1].log)


def spoiled(rows, value, tag="X_P"):
    log = reactor()[1].log.copy()
    log.iloc[rows, log.columns.get_loc(tag)] = value
    return log


def walk_filter(prior=(0.0, 1.0), process=0.01, noise=0.1, method=ie.EKF, **options):
    m = random_walk()
    m.filter = method(
        plant=m.plant,
        prior={"x": ie.Gaussian(*prior)},
        process_noise={"x": process},
        measurement_noise={"x": noise},
        **options,
    )
    return m.filter


def walk_log(x, u=0.0):
    return pd.DataFrame({"x": x, "u": u}, index=np.arange(len(x), dtype=float))


def noisy(truth, std=0.1):
    return truth + np.random.default_rng(0).normal(0, std, len(truth))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [9999.0, -999.25, np.inf, -np.inf, 3.4e38, 1e300, 57.0])
@pytest.mark.parametrize("rows", [slice(0, 1), slice(40, 41), slice(0, 30), slice(60, 120)])
def test_a_wild_value_counts_as_a_missing_one(method, value, rows):
    estimator = reactor_filter(method)[0]
    estimates, without = estimator.run(spoiled(rows, value)), estimator.run(spoiled(rows, np.nan))
    assert estimates.ok.all()
    assert estimates.status.iloc[rows].str.fullmatch("ok; X_P: .*set aside").all()
    assert (estimates.status.drop(estimates.status.index[rows]) == "ok").all()
    pd.testing.assert_frame_equal(estimates.mean, without.mean, check_exact=True)
    assert estimates.innovations["X_P"].iloc[rows].isna().all()


@given(row=st.integers(5, 159), size=st.floats(0.03, 1e6), sign=st.sampled_from([-1, 1]))
def test_no_spike_moves_an_estimate_by_three_standard_deviations(row, size, sign):
    estimator, clean = reactor_filter("ekf")
    estimates = estimator.run(spoiled(row, reactor()[1].log["X_P"].iloc[row] + sign * size))
    assert ((estimates.mean - clean.mean).abs() <= 3 * clean.std).all().all()
    assert "X_P" in estimates.status.iloc[row]


def test_an_error_code_is_not_believed_under_a_wide_prior_but_a_true_reading_of_it_is():
    estimates = walk_filter(prior=(0, 1e5)).run(walk_log([9999.0] * 20 + [3.0]))
    assert estimates.mean["x"].tolist() == pytest.approx([0] * 20 + [3])
    near = walk_filter(prior=(9990, 20), noise=1.0).run(walk_log([9998.0, 9999.0, 10000.0, 9999.0]))
    assert (near.status == "ok").all()


def test_an_error_code_in_an_input_holds_the_value_before():
    estimator, clean = reactor_filter("ekf")
    estimates = estimator.run(spoiled(slice(30, 33), 9999.0, "F_B"))
    assert estimates.status.iloc[31:34].tolist() == ["ok; F_B: error code, set aside"] * 3
    assert estimates.mean["X_G"].equals(clean.mean["X_G"])


def test_clean_data_gives_the_unscreened_result():
    m, log = Linear.build(), Linear.log(rows=3000)
    m.on, m.off = (ie.EKF(plant=m.plant, screening=on, **Linear.options()) for on in (True, False))
    on, off = m.on.run(log), m.off.run(log)
    assert (on.screened, off.screened) == (True, False)
    assert (on.status == "ok").all()
    assert on.mean.equals(off.mean)


def test_without_screening_only_infinities_and_the_valid_range_count():
    log = walk_log([0.1, 9999.0, np.inf, -5.0])
    for options in ({"screening": False}, {"trusted": ["x"]}):
        estimates = walk_filter(valid_range={"x": (-1, None)}, **options).run(log)
        notes = ["ok", "ok", "ok; x: infinite, set aside", "ok; x: out of range, set aside"]
        assert estimates.status.tolist() == notes
        assert estimates.mean["x"].iloc[1] > 4000


def test_an_input_outside_its_valid_range_is_held():
    estimates = walk_filter(valid_range={"u": (0, 2)}).run(walk_log([np.nan] * 4, u=[1.0, 50.0, 2.0, 2.0]))
    assert estimates.mean["x"].tolist() == pytest.approx([0, 1, 2, 4])
    assert estimates.status.iloc[2] == "ok; u: out of range, set aside"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"valid_range": {"X": (0, 1)}}, "Did you mean 'x'"),
        ({"valid_range": {"x": (1, 0)}}, "above the upper"),
        ({"valid_range": {"x": 3}}, r"give \(lower, upper\)"),
        ({"trusted": 3}, "list of tags"),
        ({"screening": "off"}, "True or False"),
        ({"screening": None}, "cannot be None"),
        ({"history": 0}, "whole number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ie.EstimationError, match=message):
        walk_filter(**options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fault", ["frozen", "outage at zero"])
def test_a_dead_sensor_is_set_aside_until_it_is_back(method, fault):
    (_, run), rows = reactor(), slice(50, 130)
    estimates = reactor_filter(method)[0].run(spoiled(rows, run.log["X_P"].iloc[49] * (fault == "frozen")))
    assert (estimates.status.iloc[55:130] == f"ok; X_P: {fault}, set aside").all()
    assert (estimates.status.iloc[130:] == "ok").all()
    assert ((estimates.mean - run.truth).abs() < 4 * estimates.std)["X_P"].all()


def test_an_outage_lasts_although_the_error_bar_grows_to_cover_zero():
    x = np.concatenate([noisy(np.full(30, 5.0)), np.zeros(500)])
    estimates = walk_filter(prior=(5, 1), process=0.5).run(walk_log(x))
    assert estimates.std["x"].iloc[-1] > 5
    assert estimates.mean["x"].iloc[-1] == pytest.approx(5, abs=0.5)


def test_a_sensor_that_sinks_to_zero_and_rests_there_is_believed():
    truth = np.maximum(5 - 0.1 * np.arange(200), 0)
    log = walk_log(np.where(truth > 0, noisy(truth), 0.0), u=np.append(np.diff(truth), 0))
    assert (walk_filter(prior=(5, 1)).run(log).status == "ok").all()


def test_noise_free_data_at_steady_state_is_believed():
    m = reactor()[0]
    for inputs in ({}, {"F_B": 6.0, "T_R": 80.0}):
        log = ie.simulate(m.fs.plant, inputs=inputs, steps=700).log
        assert (m.fs.estimator.run(log).status == "ok").all()


@pytest.mark.parametrize("reading", [0.0, 0.7])
def test_the_same_reading_by_hand_is_believed(reading):
    estimator = walk_filter()
    assert {estimator.step(u_prev={"u": 0}, y={"x": reading}).status for _ in range(200)} == {"ok"}


@pytest.mark.parametrize("step", [0.01, 0.05, 0.1, 0.3, 1.0])
@pytest.mark.parametrize("jitter", [0.0, 0.03, 0.1])
def test_a_coarse_sensor_may_rest(step, jitter):
    truth = 20 + 8 * np.sin(np.minimum(np.arange(1500), 400) / 40)
    log = walk_log(np.round(noisy(truth, jitter) / step) * step, u=np.append(np.diff(truth), 0))
    estimates = walk_filter(prior=(20, 1), noise=max(0.1, step / 3)).run(log)
    assert (estimates.status == "ok").all()


def test_a_coarse_sensor_that_stays_behind_a_moving_plant_is_frozen():
    u = np.where((np.arange(300) < 100) | (np.arange(300) >= 150), 0.2, 0.0)
    truth = 10 + np.append(0, np.cumsum(u[:-1]))
    x = np.round(truth / 0.5) * 0.5
    x[120:] = x[120]
    estimates = walk_filter(prior=(10, 1), noise=0.15).run(walk_log(x, u))
    assert (estimates.status.iloc[:150] == "ok").all()
    assert (estimates.status.iloc[160:] == "ok; x: frozen, set aside").all()
    assert estimates.mean["x"].iloc[-1] == pytest.approx(truth[-1], abs=0.5)


def test_measured_tclab_runs_lose_no_sample(measured_data):
    estimator = tclab.build().fs.estimator
    files = [path for path in measured_data("tclab").iterdir() if path.name.startswith(("nd_", "apm_"))]
    assert len(files) == 8
    for path in files:
        assert (estimator.run(ie.read_log(path)).status == "ok").all(), path.name


@pytest.mark.parametrize("method", [ie.EKF, ie.AGSEKF, ie.UKF, ie.GSF, ie.ParticleFilter])
@pytest.mark.parametrize("size", [1.0, -30.0, 2000.0])
def test_a_real_step_is_followed(method, size):
    truth = np.where(np.arange(90) < 50, 1.0, 1 + size)
    estimates = walk_filter(prior=(1, 1), method=method).run(walk_log(noisy(truth)))
    assert estimates.status.iloc[51] == "ok; x: lasting change, followed"
    assert (estimates.status.iloc[52:] == "ok").all()
    errors = np.abs(estimates.mean["x"] - truth)
    assert errors.iloc[51:].max() < 0.3
    assert errors.iloc[50] < 2 * estimates.std["x"].iloc[50]
    # Both readings count.
    assert estimates.std["x"].iloc[51] < 0.08


@pytest.mark.parametrize("jitter", [0.0, 0.1])
@pytest.mark.parametrize("truth", [0.0, 4.0, 300.0])
def test_a_confident_bad_guess_is_given_up(truth, jitter):
    estimates = walk_filter(prior=(5, 0.001), process=0.001).run(walk_log(noisy(np.full(30, truth), jitter)))
    assert np.abs(estimates.mean["x"] - truth).iloc[4:].max() < 0.3


def test_a_wrong_model_does_not_lock_the_sensor_out():
    truth = 2.0 * np.arange(100)
    estimates = walk_filter().run(walk_log(noisy(truth)))
    assert not estimates.status.iloc[5:].str.contains("set aside").any()
    assert np.abs(estimates.mean["x"] - truth).iloc[5:].max() < 0.5


def test_understated_noise_does_not_lock_the_sensor_out():
    estimates = walk_filter(noise=0.01).run(walk_log(noisy(np.ones(500))))
    assert estimates.status.str.contains("set aside").mean() < 0.1


def test_a_step_does_not_throw_a_parameter():
    m = ode(
        {"x": 2.0},
        lambda v: {"x": 0.1 * (1 - v["k"] * v["x"])},
        constants={"k": 0.5},
        measured=["x"],
        parameters=["k"],
    )
    truth = 2 + np.where(np.arange(200) < 100, 0, 5 * np.exp(-0.05 * (np.arange(200) - 100)))
    m.filter = ie.EKF(plant=m.plant, process_noise={"x": 0.003}, measurement_noise={"x": 0.02})
    estimates = m.filter.run(walk_log(noisy(truth, 0.02)))
    assert np.abs(estimates.mean["x"] - truth).iloc[104:].max() < 0.1
    assert estimates.mean["k"].iloc[-1] == pytest.approx(0.5, abs=0.02)


def test_a_slow_sensor_is_followed_at_its_second_reading():
    x = np.full(400, np.nan)
    x[::40] = noisy(np.repeat([1.0, 9.0], 5))
    estimates = walk_filter(prior=(1, 1)).run(walk_log(x))
    assert estimates.mean["x"].iloc[[200, 240]].tolist() == pytest.approx([1, 9], abs=0.3)


@pytest.mark.parametrize("heavy", ["process_noise", "measurement_noise"])
def test_declared_heavy_tails_are_left_to_the_estimator(heavy):
    m = random_walk()
    noise = {"process_noise": {"x": 0.02}, "measurement_noise": {"x": 0.05}}
    noise[heavy] = {"x": ie.GaussianMixture([0.99, 0.01], [0, 0.5], [0.03, 2.0])}
    m.filter = ie.AGSEKF(plant=m.plant, prior={"x": ie.Gaussian(0, 1)}, **noise)
    estimates = m.filter.run(ie.simulate(m.plant, steps=1500, seed=0, **noise).log)
    assert (estimates.innovations.abs() > 5 * estimates.innovation_std)["x"].sum() > 3
    assert (estimates.status == "ok").all()
