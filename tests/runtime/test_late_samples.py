import functools
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.runtime.late_samples import Late
from idaes_estim.runtime.runner import Runner
from idaes_estim.runtime.stepper import RunnerOptions
from tests.plants import Linear, random_walk

METHODS = [name for name in ("EKF", "AGSEKF", "UKF", "GSF", "ParticleFilter", "MHE") if hasattr(ie, name)]


@functools.cache
def linear_filter(method="EKF", **options):
    m = Linear.build()
    m.filter = getattr(ie, method)(plant=m.plant, **Linear.options(), **options)
    return m.filter


def last(estimates):
    return [table[tag].iloc[-1] for tag in Linear.STATES for table in (estimates.mean, estimates.std)]


def moments(estimate):
    return [value for tag in Linear.STATES for value in (estimate[tag], estimate.std(tag))]


def step_to_last_row(estimator, log, late):
    estimator.run(log.iloc[:-1])
    y, dt = log[list(Linear.SENSORS)].iloc[-1].to_dict(), log.index[-1] - log.index[-2]
    return estimator.step(u_prev={"u": log["u"].iloc[-2]}, y=y, dt=dt, late=late)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("row", [0, 10, 23, 29])
def test_a_late_sample_leaves_the_same_estimate_as_one_on_time(method, row):
    estimator, log = linear_filter(method), Linear.log(rows=30).interpolate(limit_direction="both")
    log["y2"] = Linear.log(rows=30)["y2"]
    expected, withheld = last(estimator.run(log)), log.copy()
    withheld.iloc[row, 0] = np.nan
    assert last(estimator.run(withheld)) != expected
    estimate = step_to_last_row(estimator, withheld, {"y1": (log.index[row], log["y1"].iloc[row])})
    assert moments(estimate) == expected
    assert "y1: late" in estimate.status


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), share=st.floats(0.01, 0.99), row=st.integers(0, 28))
def test_a_sample_from_between_two_rows_matches_the_kalman_filter(seed, share, row):
    log = Linear.log(seed, rows=30)
    time = log.index[row] + share * (log.index[row + 1] - log.index[row])
    whole = log.reindex(log.index.insert(row + 1, time)).assign(u=lambda frame: frame["u"].ffill())
    whole.loc[time, "y1"] = Linear.kalman(whole)[0][row + 1, 0] + 0.05
    means, covs = Linear.kalman(whole)
    estimate = step_to_last_row(linear_filter(), log, {"y1": (time, whole.loc[time, "y1"])})
    assert moments(estimate) == pytest.approx(
        np.c_[means[-1], np.sqrt(covs[-1].diagonal())].ravel(), abs=1e-5
    )


@settings(max_examples=8)
@given(seed=st.integers(0, 1000))
def test_faulty_samples_in_any_order_are_screened_as_on_time(seed):
    estimator, log, random = linear_filter(), Linear.log(seed, rows=50), np.random.default_rng(seed)
    log.iloc[random.choice(50, 3), 0] = [9999, 40, np.inf]
    log.iloc[30:, 0] += 20
    expected = last(estimator.run(log))
    rows = [(time, values) for time, values in log.drop(columns="y1").to_dict("index").items()]
    for time, value in log["y1"].items():
        after = next(k for k, row in enumerate(rows) if row[0] == time)
        rows.insert(random.integers(after + 1, len(rows) + 1), (time, {"y1": value}))
    rows[0][1]["y1"] = np.nan
    estimator.reset()
    assert moments(list(estimator.follow(rows))[-1]) == expected


def test_ages_in_a_log_give_what_was_known_at_each_row():
    estimator, log = linear_filter(), Linear.log(rows=40, uneven=False)
    log.iloc[-4:, 0] = np.nan
    delayed = log.assign(y1=log["y1"].shift(4))
    on_time = estimator.run(log)
    for estimates in (estimator.run(delayed.assign(y1_age=2.0)), estimator.run(delayed, ages={"y1": 2.0})):
        assert last(estimates) == last(on_time)
        assert estimates.innovations["y1"].count() == log["y1"].count()
        then = log.iloc[:21].copy()
        then.iloc[17:, 0] = np.nan
        assert estimates.mean["a"].iloc[20] == estimator.run(then).mean["a"].iloc[-1]


def test_dates_and_an_age_in_its_own_unit():
    m = random_walk(time_unit="h")
    m.filter = ie.EKF(plant=m.plant, prior={"x": ie.Gaussian(0, 1)}, measurement_noise={"x": 0.1})
    index = pd.date_range("2024-03-31", periods=6, freq="h", tz="Europe/Berlin")
    log = pd.DataFrame({"u": 1.0, "x": [np.nan, np.nan, 2.5, np.nan, np.nan, np.nan]}, index)
    expected = m.filter.run(log).mean["x"].iloc[-1]
    aged = log.assign(x=log["x"].shift(3), x_age=180.0)
    aged.attrs["units"] = {"x_age": "min"}
    assert m.filter.run(aged).mean["x"].iloc[-1] == expected
    m.filter.run(log.assign(x=np.nan).iloc[:-1])
    with pytest.raises(ie.LogError, match="same form"):
        m.filter.step(u_prev={}, y={}, late={"x": (2.0, 2.5)})
    assert m.filter.step(u_prev={}, y={}, late={"x": (index[2], 2.5)})["x"] == expected


def test_history_is_bounded_and_says_when_it_does_not_reach():
    estimator, log = linear_filter(history=20), Linear.log(rows=200)
    expected = last(estimator.run(log))
    assert 20 <= sum(len(rows) for _, rows in estimator.session().runner.history.stretches) <= 40
    estimate = step_to_last_row(estimator, log, {"y1": (log.index[100], 0.3)})
    assert (estimate.ok, estimate.status) == (True, "ok; y1: too late, set aside")
    assert moments(estimate) == expected


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"y1": (99.0, 1.0)}, "after this step's time"),
        ({"y1": 1.0}, r"give \(time sampled, value\)"),
        ({"y1": (0.0, "high")}, "not a number"),
        ({"y1": (np.nan, 1.0)}, "same form"),
        ({"y3": (0.0, 1.0)}, "Did you mean"),
        ([1], "give a dict"),
    ],
)
def test_a_bad_late_sample_leaves_the_state_alone(late, message):
    estimator = linear_filter()
    estimator.reset()
    with pytest.raises(ie.EstimationError, match=message):
        estimator.step(u_prev={"u": 0}, y={}, late=late)
    assert estimator.step(u_prev={"u": 0}, y={}).time == Linear.SAMPLE_TIME


def test_a_negative_age_is_refused():
    with pytest.raises(ie.LogError, match="y1_age is -1 at time"):
        linear_filter().run(Linear.log().assign(y1_age=-1.0))


def test_inputs_logged_on_change_slow_sensors_and_a_long_gap():
    log = Linear.log(rows=60)
    log["u"] = log["u"].where(np.arange(60) % 9 == 0)
    log["y2"] = log["y2"].where(np.arange(60) % 7 == 0)
    log.index = log.index + 40.0 * (np.arange(60) >= 30)
    estimates = linear_filter(screening=False).run(log)
    assert Linear.distance_from_kalman(estimates, log.assign(u=log["u"].ffill())) < 1e-3


def test_a_runner_needs_only_what_pickles():
    session = linear_filter().session()
    parts = session.estimator.model, session.estimator.setting, RunnerOptions(valid_range={"y1": (0, 2)})
    model, setting, options = pickle.loads(pickle.dumps(parts))
    runner = Runner(type(session.estimator)(model, setting), 0.0, options)
    assert runner.begin(np.array([3.0, np.nan])).status == "ok; y1: out of range, set aside"
    record = runner.step(np.zeros(1), np.full(2, np.nan), 0.5, [Late(0, 0.0, 1.1)])
    assert record.status == "ok; y1: late sample applied"
