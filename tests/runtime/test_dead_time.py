"""Dead time in the simulated plant and the estimators, against closed forms and a batch solution."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import idaes_estim as ie
from tests.plants import ode

GAIN, LAG, NOISE = 2.0, 5.0, 0.05
DELAYS = {"u": 2.6, "y": 3.3}
STORED = Path(__file__).parents[1] / "stored"


def lag(delays, **options):
    """x is read without delay and y with, where the plant has sensors for them."""
    return ode(
        {"x": 0.0},
        lambda v: {"x": (v["gain"] * v["u"] - v["x"]) / LAG},
        inputs={"u": 0.0},
        outputs={"y": lambda v: 1.0 * v["x"]},
        constants={"gain": GAIN},
        delays=delays,
        **{"measured": ["y"]} | options,
    )


def response(inputs, times, delay):
    """A sum of step responses, from rest at zero."""
    since = np.maximum(np.asarray(times)[:, None] - inputs.index.to_numpy() - delay, 0)
    return GAIN * -np.expm1(-since / LAG) @ np.diff(inputs["u"], prepend=0.0)


def moves(rows=25, even=False, seed=0):
    random = np.random.default_rng(seed)
    times = (
        np.arange(rows, dtype=float) if even else np.append(0, random.uniform(0.4, 1.6, rows - 1).cumsum())
    )
    return pd.DataFrame({"u": np.append(0, random.normal(size=rows - 1))}, pd.Index(times, name="time"))


def estimator(m, kind=ie.EKF, **options):
    noise = dict.fromkeys(m.plant.config.measured, NOISE)
    usual = {"prior": {"x": ie.Gaussian(0.0, 0.3)}, "process_noise": {"x": 0.0}, "measurement_noise": noise}
    m.del_component("estimator")
    m.estimator = kind(plant=m.plant, **usual | options)
    return m.estimator


@pytest.fixture(scope="module")
def both():
    m = lag(DELAYS, measured=["x", "y"])
    noise = {"x": NOISE, "y": NOISE}
    return m, ie.simulate(m.plant, inputs=moves(), initial={"x": 0.2}, measurement_noise=noise, seed=0).log


def regression(log, until):
    """With no process noise the one unknown is x(0). Its mean and std, from the rows up to `until`."""
    rows, precision, total = log.loc[:until], 1 / 0.3**2, 0.0
    for tag, delay in (("x", 0.0), ("y", DELAYS["y"])):
        read = rows[tag][rows.index >= delay].dropna()
        decay = np.exp(-(read.index.to_numpy() - delay) / LAG)
        precision += decay @ decay / NOISE**2
        total += decay @ (read - response(log, read.index - delay, DELAYS["u"])) / NOISE**2
    return total / precision, precision**-0.5


def exact(log, smoothed=False):
    mean, std = np.array([regression(log, np.inf if smoothed else time) for time in log.index]).T
    decay = np.exp(-log.index.to_numpy() / LAG)
    return response(log, log.index, DELAYS["u"]) + mean * decay, std * decay


@settings(max_examples=8, deadline=None, derandomize=True)
@given(*[st.one_of(st.floats(0, 6), st.integers(0, 4))] * 2, st.booleans())
def test_a_first_order_plant_matches_its_closed_form(on_input, on_sensor, even):
    inputs = moves(even=even) + 1
    run = ie.simulate(lag({"u": on_input, "y": on_sensor}).plant, inputs=inputs)
    assert run.truth["y"].to_numpy() == pytest.approx(response(inputs, inputs.index, on_input), abs=1e-6)
    expected = response(inputs, inputs.index, on_input + on_sensor)
    assert run.log["y"].to_numpy() == pytest.approx(expected, abs=1e-6)
    assert run.log["u"].equals(inputs["u"])


def test_a_ramped_input_is_delayed_as_a_ramp():
    m = lag({"u": 1.4, "y": 0.3}, ramped=["u"])
    times = np.arange(12.0)
    run = ie.simulate(m.plant, inputs=pd.DataFrame({"u": np.minimum(times, 4)}, pd.Index(times, name="time")))

    def ramp(since):
        return GAIN * (np.maximum(since, 0) + LAG * np.expm1(-np.maximum(since, 0) / LAG))

    assert run.log["y"].to_numpy() == pytest.approx(ramp(times - 1.7) - ramp(times - 5.7), abs=1e-6)
    found = estimator(m).run(run.log)
    assert found.mean["x"].to_numpy() == pytest.approx(run.truth["x"].to_numpy(), abs=1e-4)


@pytest.mark.parametrize(
    "kind, tolerance",
    [
        (ie.EKF, 0.0001),
        (ie.UKF, 0.0001),
        (ie.AGSEKF, 0.0001),
        (ie.GSF, 0.0001),
        (ie.MHE, 0.001),
        (ie.ParticleFilter, 0.02),
        (ie.EnKF, 0.02),
    ],
)
def test_every_estimator_gives_the_exact_posterior(both, kind, tolerance):
    m, log = both
    found, (mean, std) = estimator(m, kind).run(log), exact(log)
    assert (found.status == "ok").all()
    assert found.mean["x"].to_numpy() == pytest.approx(mean, abs=tolerance)
    assert found.std["x"].to_numpy() == pytest.approx(std, abs=tolerance)
    assert found.innovations["y"].notna().tolist() == list(log.index >= DELAYS["y"])


def test_the_smoother_gives_the_exact_posterior(both):
    m, log = both
    found, (mean, std) = estimator(m).smooth(log), exact(log, smoothed=True)
    assert found.mean["x"].to_numpy() == pytest.approx(mean, abs=1e-4)
    assert found.std["x"].to_numpy() == pytest.approx(std, abs=1e-5)
    assert found.mean["u"].equals(log["u"])
    assert found.samples.equals(log[["x", "y"]])


def test_a_late_reading_of_a_delayed_sensor_gives_the_same_in_the_end(both):
    m, log = both
    late = log.assign(y_age=np.nan)
    late.iloc[[8, 20], late.columns.get_loc("y")] = np.nan, log["y"].iloc[8]
    late.iloc[20, -1] = log.index[20] - log.index[8]
    on_time = log.copy()
    on_time.iloc[20, on_time.columns.get_loc("y")] = np.nan
    assert estimator(m).run(late).mean["x"].iloc[-1] == pytest.approx(exact(on_time)[0][-1], abs=1e-5)
    assert m.estimator.smooth(late).mean["x"].to_numpy() == pytest.approx(exact(on_time, True)[0], abs=1e-4)


def test_checkpoints_and_clones_keep_what_is_on_its_way(both, tmp_path):
    m, log = both
    whole = estimator(m, process_noise={"x": 0.02}).run(log)
    m.estimator.run(log.iloc[:13])
    m.estimator.save(tmp_path / "state.npz")
    clone = m.clone().estimator
    estimator(m, process_noise={"x": 0.02}).load(tmp_path / "state.npz")
    for block in (m.estimator, clone):
        pd.testing.assert_frame_equal(block.run(log, resume=True).mean, whole.mean.iloc[13:], atol=1e-12)
    with pytest.warns(UserWarning, match="mean and covariance"):
        estimator(m, ie.UKF, process_noise={"x": 0.02}).load(tmp_path / "state.npz")
    pd.testing.assert_frame_equal(m.estimator.run(log, resume=True).mean, whole.mean.iloc[13:], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*mean and covariance")
def test_a_stored_checkpoint_with_dead_time_goes_on(both):
    m, log = both
    estimator(m).load(STORED / "dead_time_v2.npz")
    assert m.estimator.run(log, resume=True).mean["x"].to_numpy() == pytest.approx(
        exact(log)[0][13:], abs=1e-4
    )


def test_error_bars_are_honest_under_process_noise():
    m, noises = lag(DELAYS), {"process_noise": {"x": 0.1}, "measurement_noise": {"y": 0.02}}
    run = ie.simulate(m.plant, inputs=moves(1500), seed=0, estimator=estimator(m, **noises), **noises)
    found = run.estimates
    assert ((found.mean["x"] - run.truth["x"]) / found.std["x"]).std() == pytest.approx(1, abs=0.12)
    assert (found.innovations["y"] / found.innovation_std["y"]).std() == pytest.approx(1, abs=0.08)


def test_a_log_that_starts_away_from_the_flowsheets_inputs_is_followed():
    m, times = lag({"u": 8.5}), pd.Index(np.arange(20.0), name="time")
    found = estimator(m, prior={"x": ie.Gaussian(6.0, 0.1)}, process_noise={"x": 0.01}).run(
        pd.DataFrame({"u": 3.0, "y": 6 + NOISE * np.random.default_rng(0).normal(size=20)}, times)
    )
    assert (found.status == "ok").all()
    assert np.abs(found.mean["x"] - 6).max() < 0.1


def test_error_bars_cover_both_starts_only_until_the_readings_decide():
    m = lag({"u": 6.5, "y": 2.5})
    run = ie.simulate(m.plant, inputs={"u": 1.0}, steps=12, measurement_noise={"y": NOISE}, seed=0)
    found = estimator(m, prior={"x": ie.Gaussian(0.0, 0.01)}).run(run.log)
    assert found.std["x"][2] == pytest.approx(GAIN * (1 - np.exp(-2 / LAG)), rel=0.01)
    assert found.std["x"].loc[5:].max() < 0.01
    assert found.mean["x"].to_numpy() == pytest.approx(run.truth["x"].to_numpy(), abs=0.01)


def test_faults_are_named_when_they_come(both):
    m, log = both
    faulty = log.copy()
    faulty.loc[log.index[10], "u"], faulty.loc[log.index[20], "y"] = 9999, 50.0
    found = estimator(m, process_noise={"x": 0.05}).run(faulty)
    assert "u: error code" in found.status.iloc[11]
    assert "y: wild" in found.status.iloc[20]
    assert (np.abs(found.mean["x"] - exact(log)[0]) < 4 * found.std["x"] + 0.3).all()


def test_an_interrupt_leaves_the_state_as_it_was(both, monkeypatch):
    m, log = both
    estimator(m).run(log.iloc[:13])
    runner = m.estimator.session().runner
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "on_settled", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        m.estimator.step(u_prev={"u": 5.0}, y={"x": 0.0, "y": 0.0})
    assert m.estimator.run(log, resume=True).mean["x"].to_numpy() == pytest.approx(
        exact(log)[0][13:], abs=1e-4
    )


def test_a_forecast_feels_the_moves_already_made(both):
    m, log = both
    estimator(m).run(log)
    ahead = m.estimator.forecast(inputs={"u": 2.0}, steps=6)
    inputs = log[["u"]].copy()
    inputs.iloc[-1] = 2.0
    start = regression(log, np.inf)[0] * np.exp(-ahead.mean.index.to_numpy() / LAG)
    expected = response(inputs, ahead.mean.index, DELAYS["u"]) + start
    assert ahead.mean["x"].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_tune_finds_the_gain_through_the_dead_time():
    m = lag(DELAYS, parameters=["gain"])
    log = ie.simulate(
        m.plant, inputs=moves(80), initial={"gain": 3}, measurement_noise={"y": NOISE}, seed=0
    ).log
    tuning = ie.tune(estimator(m), log, starts={"x": 0.0})
    unit = response(log, log.index, sum(DELAYS.values())) / GAIN
    assert tuning.parameters["gain"] == pytest.approx(unit @ log["y"] / (unit @ unit), rel=2e-3)


@pytest.mark.parametrize(
    "delays, message",
    [
        ({"u": -1}, "delays: u: .*from zero up"),
        ({"u": np.nan}, "delays: u: "),
        ({"u": "long"}, "delays: u: "),
        ({"x": 1}, "'x' is neither an input nor measured"),
        ({"y": 1e6}, "over 10,000 samples"),
    ],
)
def test_a_bad_delay_is_refused(delays, message):
    with pytest.raises(ie.EstimationError, match=message):
        lag(delays)


def test_a_delay_in_the_equations_is_offered_the_option():
    m = lag({})
    m.balance.deactivate()
    m.late = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[max(t - 1, 0)] - m.x[t])
    with pytest.raises(ie.FlowsheetError, match="delays="):
        ie.simulate(m.plant, steps=1)
