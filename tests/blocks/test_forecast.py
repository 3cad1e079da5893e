"""`forecast`, against the closed form of a first-order plant."""

import numpy as np
import pandas as pd
import pytest

import idaes_estim as ie
from tests.plants import ode
from tests.runtime.test_dead_time import GAIN, LAG, NOISE, estimator, lag

DECAY, PUSH = np.exp(-1 / LAG), 0.03


@pytest.fixture(scope="module")
def case():
    m, noise = lag({}), {"process_noise": {"x": PUSH}, "measurement_noise": {"y": NOISE}}
    return m, ie.simulate(m.plant, inputs={"u": 1.0}, steps=40, seed=0, **noise).log


def started(m, log, kind=ie.EKF):
    return estimator(m, kind, process_noise={"x": PUSH}).run(log)


@pytest.mark.parametrize(
    "kind, tolerance", [(ie.EKF, 1e-4), (ie.UKF, 1e-4), (ie.MHE, 1e-3), (ie.ParticleFilter, 0.015)]
)
def test_it_is_the_closed_form_and_the_running_state_is_kept(case, kind, tolerance):
    m, log = case
    whole, past = started(m, log, kind), m.estimator.run(log.iloc[:31])
    ahead = m.estimator.forecast(inputs={"u": 3.0}, steps=12)
    decay = DECAY ** np.arange(13)
    variance = (past.std["x"][30] * decay) ** 2 + PUSH**2 * (1 - decay**2) / (1 - DECAY**2)
    assert ahead.mean.index.tolist() == list(range(30, 43))
    assert ahead.mean["x"].to_numpy() == pytest.approx(
        3 * GAIN + (past.mean["x"][30] - 3 * GAIN) * decay, abs=tolerance
    )
    assert ahead.std["x"].to_numpy() == pytest.approx(np.sqrt(variance), abs=tolerance)
    pd.testing.assert_frame_equal(m.estimator.run(log, resume=True).mean, whole.mean.iloc[31:], atol=1e-8)


def test_inputs_are_held_or_listed_or_logged(case):
    m, log = case
    started(m, log)
    assert (m.estimator.forecast(steps=3).mean["u"] == 1).all()
    listed = m.estimator.forecast(inputs={"u": [1, 2, 2, 0]})
    logged = m.estimator.forecast(
        inputs=pd.DataFrame({"u": [2.0, 0.0]}, pd.Index([41, 43], name="time")), steps=3
    )
    assert listed.mean["u"].tolist() == [1, 2, 2, 0, 0]
    assert logged.mean["x"].to_numpy() == pytest.approx(
        listed.mean["x"][[40, 41, 43, 44]].to_numpy(), abs=1e-5
    )


def test_it_keeps_the_dates_of_the_log():
    m = lag({"u": 0.5}, time_unit="min")
    dates = pd.date_range("2024-03-01", periods=8, freq="min", name="time")
    started(m, pd.DataFrame({"u": 0.0, "y": [0.01, -0.02, 0.0, 0.03]}, dates[:4]))
    ahead = m.estimator.forecast(inputs=pd.DataFrame({"u": 1.0}, dates[5:]))
    assert ahead.mean.index.tolist() == dates[[3, 5, 6, 7]].tolist()
    assert ahead.mean["x"].iloc[-1] == pytest.approx(GAIN * (1 - DECAY**1.5), abs=0.02)


def test_it_covers_a_reading_that_is_in_doubt_and_the_inflation(case):
    m, log = case
    started(m, log)
    calm = m.estimator.forecast(steps=20)
    assert "wild" in m.estimator.step(u_prev={"u": 1}, y={"y": 4.0}).status
    doubted = m.estimator.forecast(steps=20)
    assert doubted.std["x"].iloc[3] > 0.8 * (4 - GAIN) * DECAY**3
    started(m, log.assign(y=log["y"] + 0.08 * np.maximum(log.index - 15, 0)))
    assert m.estimator.forecast(steps=20).std["x"].iloc[-1] > 3 * calm.std["x"].iloc[-1]


def test_nothing_after_a_runaway_passes_for_a_forecast():
    m = ode({"x": 1.0}, lambda v: {"x": v["x"] ** 2 / 2.5}, measured=["x"])
    ahead = estimator(m, prior={}).forecast(steps=5)
    assert ahead.ok.tolist() == [True] * 3 + [False] * 3
    assert ahead.mean["x"].iloc[3:].isna().all()


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "give `steps`"),
        ({"steps": -1}, "steps: "),
        ({"steps": 2, "inputs": {"v": 1}}, "'v'"),
        ({"steps": 2, "inputs": {"u": np.inf}}, "u is infinite"),
        ({"inputs": pd.DataFrame({"u": [1.0, 2.0]}, pd.Index([0, 1], name="time"))}, "already at 40"),
    ],
)
def test_bad_input_is_refused(case, options, message):
    started(*case)
    with pytest.raises(ie.EstimationError, match=message):
        case[0].estimator.forecast(**options)
