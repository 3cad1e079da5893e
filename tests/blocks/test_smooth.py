import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.blocks import smooth
from idaes_estim.distributions.roots import square_root
from idaes_estim.estimators.smoother import combine
from tests import stock
from tests.plants import Linear, batch_reactor, ode, random_walk

STATES = list(Linear.STATES)


def rauch_tung_striebel(log):
    means, covs = Linear.kalman(log)
    for k in reversed(range(len(log) - 1)):
        F, G, Q = Linear.discretise(log.index[k + 1] - log.index[k])
        predicted = F @ covs[k] @ F.T + Q
        gain = covs[k] @ F.T @ np.linalg.inv(predicted)
        means[k] += gain @ (means[k + 1] - F @ means[k] - G * log["u"].iloc[k])
        covs[k] += gain @ (covs[k + 1] - predicted) @ gain.T
    return means, np.sqrt(covs.diagonal(axis1=1, axis2=2))


def distance(smoothed, means, stds):
    return np.max(np.abs([smoothed.mean[STATES] - means, smoothed.std[STATES] - stds]) / stds)


def linear(kind="EKF", **changes):
    m = Linear.build()
    m.estimator = getattr(ie, kind)(plant=m.plant, **Linear.options() | changes)
    return m.estimator


@pytest.mark.parametrize("kind", ["EKF", "AGSEKF", "UKF", "GSF"])
def test_matches_rauch_tung_striebel(kind):
    log = Linear.log()
    assert distance(linear(kind).smooth(log), *rauch_tung_striebel(log)) < 1e-3


def test_mhe_is_as_near_as_its_collocation_allows():
    log, mhe = Linear.log(rows=20), linear("MHE")
    own_error = Linear.distance_from_kalman(mhe.run(log), log)
    assert distance(mhe.smooth(log), *rauch_tung_striebel(log)) < 2 * own_error


def test_particles_come_within_their_sampling_error():
    log = Linear.log(rows=25)
    smoothed = linear("ParticleFilter", n_particles=5000, seed=0).smooth(log)
    assert distance(smoothed, *rauch_tung_striebel(log)) < 0.5


def test_singular_covariances_give_least_squares():
    """With no process noise and one uncertain start, the whole path hangs on one number."""
    log = Linear.log(uneven=False)
    F, G, _ = Linear.discretise(Linear.SAMPLE_TIME)
    path, slope = [Linear.MEAN], [np.array([0.0, 1.0, 0.0])]
    for u in log["u"].iloc[:-1]:
        path.append(F @ path[-1] + G * u)
        slope.append(F @ slope[-1])
    path, slope = np.array(path), np.array(slope)
    misses = (log[["y1", "y2"]].to_numpy() - path @ Linear.C.T) / Linear.SENSOR
    rows = (slope @ Linear.C.T / Linear.SENSOR)[np.isfinite(misses)]
    variance = 1 / (1 + rows @ rows)
    prior = {n: ie.Gaussian(m, float(n == "b")) for n, m in zip(STATES, Linear.MEAN, strict=True)}
    smoothed = linear(prior=prior, process_noise={}, screening=False).smooth(log)
    shift = variance * rows @ misses[np.isfinite(misses)]
    np.testing.assert_allclose(smoothed.mean[STATES], path + shift * slope, atol=1e-5)
    np.testing.assert_allclose(smoothed.std[STATES], variance**0.5 * np.abs(slope), atol=1e-5)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(0, 5), st.integers(0, 5))
def test_combining_is_a_kalman_update_at_any_rank_and_scale(seed, size, rank, count):
    random = np.random.default_rng(seed)
    scale, factor = 10.0 ** random.uniform(-6, 6, size), random.normal(size=(size, rank))
    P, A, b = factor @ factor.T, random.normal(size=(count, size)), random.normal(size=count)
    gain = P @ A.T @ np.linalg.inv(A @ P @ A.T + np.eye(count))
    move, root = combine(square_root(P * np.outer(scale, scale)), np.column_stack([A / scale, b]))
    np.testing.assert_allclose(move / scale, gain @ b, atol=1e-8)
    np.testing.assert_allclose(root @ root.T / np.outer(scale, scale), P - gain @ A @ P, atol=1e-8)


def test_a_constant_parameter_is_constant_in_hindsight():
    m = ode(
        {"x": 1.0},
        lambda v: {"x": 1 - v["k"] * v["x"] ** 2},
        constants={"k": 0.3},
        measured=["x"],
        parameters=["k"],
    )
    noise = {"process_noise": {"x": 0.01}, "measurement_noise": {"x": 0.02}}
    m.ekf = ie.EKF(plant=m.plant, prior={"k": ie.Gaussian(0.4, 0.1)}, **noise)
    log = ie.simulate(m.plant, steps=40, seed=0, **noise).log
    np.testing.assert_allclose(m.ekf.smooth(log).mean["k"], m.ekf.run(log).mean["k"].iloc[-1], rtol=1e-4)


def test_bounds_are_kept_by_estimators_that_keep_them():
    m = random_walk()
    options = {
        "prior": {"x": ie.Gaussian(0.1, 0.2)},
        "process_noise": {"x": 0.05},
        "measurement_noise": {"x": 0.2},
        "bounds": {"x": (0, None)},
    }
    m.ekf, m.ags = ie.EKF(plant=m.plant, **options), ie.AGSEKF(plant=m.plant, **options)
    log = pd.DataFrame({"x": np.random.default_rng(0).normal(-0.05, 0.2, 80), "u": 0.0})
    assert m.ekf.smooth(log).mean["x"].min() < -0.02
    assert m.ags.smooth(log).mean["x"].min() >= 0


def test_it_mends_the_start_of_a_bad_guess_within_the_bounds():
    m, noise, spread = batch_reactor()
    prior = {name: ie.Gaussian(mean, spread) for name, mean in zip("ABC", (0.1, 0.1, 0.5), strict=True)}
    m.ags = ie.AGSEKF(plant=m.plant, prior=prior, **noise)
    run = ie.simulate(m.plant, steps=80, seed=0, measurement_noise=noise["measurement_noise"])
    filtered, smoothed = (
        estimates.mean[list("ABC")] for estimates in (m.ags.run(run.log), m.ags.smooth(run.log))
    )
    assert smoothed.min().min() >= 0
    errors = [np.sqrt(((mean - run.truth[list("ABC")]) ** 2).mean().mean()) for mean in (filtered, smoothed)]
    assert errors[1] < 0.5 * errors[0]


def test_the_running_state_is_left_alone():
    log, used, untouched = Linear.log(), linear(), linear()
    for block in (used, untouched):
        block.run(log.iloc[:20])
    used.smooth(log)
    first, second = (block.step(u_prev={}, y={"y1": 0.1}) for block in (used, untouched))
    assert (dict(first), first.time) == (dict(second), second.time)


def test_what_the_screen_set_aside_stays_out():
    log = Linear.log()
    spiked, log.iloc[30, 0] = log.copy(), np.nan
    spiked.iloc[30, 0] = 9999.0
    smoothed = linear().smooth(spiked)
    assert "set aside" in smoothed.status.iloc[30]
    assert distance(smoothed, *rauch_tung_striebel(log)) < 1e-3


def test_an_outlier_that_the_mixture_explains_does_not_leak_backwards():
    m = random_walk()
    noise = ie.GaussianMixture([0.99, 0.01], [0, 0], [0.1, 3.0])
    m.ags = ie.AGSEKF(plant=m.plant, process_noise={"x": 0.05}, measurement_noise={"x": noise})
    log = pd.DataFrame({"x": np.random.default_rng(0).normal(0, 0.1, 40), "u": 0.0})
    log.loc[20, "x"] = 5.0
    smoothed = m.ags.smooth(log)
    assert smoothed.status[20] == "ok"
    assert smoothed.mean["x"].abs().max() < 0.15


def test_late_samples_count_at_their_own_time():
    log = Linear.log(uneven=False).assign(y2=np.nan)
    on_time = pd.concat([log, pd.DataFrame({"y2": [0.0]}, [4.2])]).sort_index()
    on_time["u"] = on_time["u"].ffill()
    on_time.loc[[4.2, 10.0], "y2"] = linear().run(on_time).mean.loc[[4.2, 10.0], "y2"] + 0.1
    log.loc[[8.0, 12.0], "y2"] = on_time.loc[[4.2, 10.0], "y2"].to_numpy()
    log.loc[[8.0, 12.0], "y2_age"] = 3.8, 2.0
    own = on_time.index != 4.2
    assert distance(linear().smooth(log), *(part[own] for part in rauch_tung_striebel(on_time))) < 1e-3


def test_a_failed_row_stays_failed():
    log = Linear.log()
    log.iloc[30, 2] = np.inf
    smoothed = linear().smooth(log)
    assert np.flatnonzero(~smoothed.ok).tolist() == [31]
    pd.testing.assert_frame_equal(smoothed.mean.iloc[:31], linear().smooth(log.iloc[:31]).mean)


@pytest.mark.parametrize("name", ["cstr_variable_volume", "pendulum", "gas_blowdown"])
def test_stock_flowsheets_with_jumps_and_changing_states(name):
    m, plant, step = stock.load(name)
    clean = ie.simulate(plant, inputs=step, steps=30).truth[list(plant.config.measured)]
    noise = {tag: 0.02 * np.ptp(clean[tag]) or 1e-3 for tag in clean}
    run = ie.simulate(plant, inputs=step, steps=30, measurement_noise=noise, seed=0)
    m.ekf = ie.EKF(plant=plant, measurement_noise=noise)
    filtered, smoothed = m.ekf.run(run.log), m.ekf.smooth(run.log)
    errors = [
        (((e.mean - run.truth)[list(noise)] / pd.Series(noise))[1:] ** 2).mean().mean()
        for e in (filtered, smoothed)
    ]
    assert smoothed.ok.all()
    assert errors[1] < errors[0]


def test_too_long_a_log_is_refused(monkeypatch):
    monkeypatch.setattr(smooth, "MOST_BYTES", 10_000)
    with pytest.raises(ie.LogError, match="overlapping parts"):
        linear().smooth(Linear.log())
