import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import idaes_estim as ie
from tests.plants import Linear, batch_reactor, gas_reactor, ode, random_walk

FILTERS = [ie.EKF, ie.AGSEKF]


@pytest.fixture(scope="module", params=FILTERS)
def linear_filter(request):
    m = Linear.build()
    m.estimator = request.param(plant=m.plant, **Linear.options())
    return m.estimator


@settings(max_examples=10)
@given(seed=st.integers(0, 10_000))
def test_matches_the_kalman_filter(linear_filter, seed):
    log = Linear.log(seed)
    assert Linear.distance_from_kalman(linear_filter.run(log), log) < 1e-3


def test_step_goes_on_from_a_run(linear_filter):
    log = Linear.log()
    whole = linear_filter.run(log)
    linear_filter.run(log.iloc[:30])
    for k in range(30, len(log)):
        y, dt = log[list(Linear.SENSORS)].iloc[k].dropna().to_dict(), log.index[k] - log.index[k - 1]
        estimate = linear_filter.step(u_prev={"u": log["u"].iloc[k - 1]}, y=y, dt=dt)
    assert estimate.time == pytest.approx(log.index[-1])
    assert [estimate["b"], estimate.std("b")] == [whole.mean["b"].iloc[-1], whole.std["b"].iloc[-1]]


@pytest.mark.parametrize("method", FILTERS)
def test_sensor_is_linearised_at_the_prediction(method):
    m = ode(
        {"x": 1.0},
        lambda v: {"x": v["u"]},
        inputs={"u": 0.0},
        outputs={"y": lambda v: v["x"] ** 2},
        measured=["y"],
    )
    m.filter = method(
        plant=m.plant, prior={"x": ie.Gaussian(1, 1)}, process_noise={}, measurement_noise={"y": 0.1}
    )
    assert m.filter.step(u_prev={"u": 4}, y={"y": 26})["x"] == pytest.approx(5.1, abs=5e-5)


@pytest.mark.parametrize("method", FILTERS)
def test_error_bars_are_right_for_a_plant_at_rest_far_from_zero(method):
    m = ode({"x": 300.0}, lambda v: {"x": 4 * (300 - v["x"])}, measured=["x"])
    m.filter = method(
        plant=m.plant, prior={"x": ie.Gaussian(300, 1)}, process_noise={}, measurement_noise={"x": 1}
    )
    assert m.filter.step(u_prev={}, y={}).std("x") == pytest.approx(np.exp(-4), rel=1e-3)


@pytest.mark.parametrize("method", FILTERS)
def test_estimates_a_parameter(method):
    m = ode(
        {"x": 1.0},
        lambda v: {"x": v["u"] - v["k"] * v["x"]},
        inputs={"u": 1.0},
        constants={"k": 0.3},
        measured=["x"],
        parameters=["k"],
    )
    log = ie.simulate(m.plant, steps=80, measurement_noise={"x": 0.02}, seed=0).log
    m.filter = method(plant=m.plant, prior={"k": ie.Gaussian(0.5, 0.3)}, measurement_noise={"x": 0.02})
    estimates = m.filter.run(log)
    assert abs(estimates.mean["k"].iloc[-1] - 0.3) < 3 * estimates.std["k"].iloc[-1] < 0.003


@pytest.mark.parametrize(
    ("reactor", "steps", "guesses"),
    [
        (batch_reactor, 120, [(1, 0, 4), (0, 0, 4), (0.5, 0, 3)]),
        (gas_reactor, 100, [(0.1, 4.5), (0, 6), (0.2, 3)]),
    ],
)
def test_bounds_recover_from_bad_guesses(reactor, steps, guesses):
    m, noise, spread = reactor()
    logs = [ie.simulate(m.plant, steps=steps, seed=seed, **noise) for seed in range(6)]
    states = list(noise["process_noise"])
    totals = dict.fromkeys(FILTERS, 0.0)
    for guess in guesses:
        prior = {name: ie.Gaussian(mean, spread) for name, mean in zip(states, guess, strict=True)}
        errors = {}
        for method in FILTERS:
            m.del_component("filter")
            m.filter = method(plant=m.plant, prior=prior, **noise)
            runs = [m.filter.run(run.log) for run in logs]
            errors[method] = np.mean(
                [(e.mean[states] - run.truth[states]) ** 2 for e, run in zip(runs, logs, strict=True)]
            )
        assert all(run.ok.all() and (run.mean[states] >= 0).all().all() for run in runs)
        assert errors[ie.AGSEKF] < errors[ie.EKF]
        totals = {method: totals[method] + errors[method] for method in FILTERS}
    # Over all guesses, since from (0.2, 3) the EKF finds its way too.
    assert totals[ie.AGSEKF] < totals[ie.EKF] / 30


def test_bound_on_an_algebraic_variable():
    outputs = {"area": lambda v: v["x"] ** 2}
    m = ode({"x": 1.0}, lambda v: {"x": 0 * v["x"]}, outputs=outputs, measured=["x"])
    m.filter = ie.AGSEKF(
        plant=m.plant, process_noise={"x": 0.1}, measurement_noise={"x": 0.1}, bounds={"area": (None, 1.44)}
    )
    values = [m.filter.step(u_prev={}, y={"x": 1.3})["x"] for _ in range(30)]
    assert 1.19 < values[-1] <= max(values) <= 1.2 + 1e-9


def enumerate_update(prior, process, sensors, readings):
    """The exact posterior moments of a random walk seen by several sensors."""
    found = []
    for choice in itertools.product(*(range(len(d.weights)) for d in (process, *sensors))):
        parts = [
            (d.weights[i], d.means[i, 0], d.covs[i, 0, 0])
            for d, i in zip((process, *sensors), choice, strict=True)
        ]
        weight, mean, variance = parts[0][0], prior.mean[0] + parts[0][1], prior.cov[0, 0] + parts[0][2]
        for (share, bias, noise), y in zip(parts[1:], readings, strict=True):
            weight *= share * stats.norm.pdf(y, mean + bias, np.sqrt(variance + noise))
            gain = variance / (variance + noise)
            mean, variance = mean + gain * (y - mean - bias), (1 - gain) * variance
        found.append((weight, mean, variance))
    weights, means, variances = np.array(found).T
    mean = weights @ means / weights.sum()
    return mean, np.sqrt(weights @ (variances + (means - mean) ** 2) / weights.sum())


PRIOR = ie.Gaussian(0.2, 0.3)
JUMPS = ie.GaussianMixture([0.8, 0.2], [0.0, 0.9], [0.05, 0.3])
BIASED = ie.GaussianMixture([0.6, 0.3, 0.1], [0.1, -0.4, 0.0], [0.1, 0.15, 1.0])


@pytest.fixture(scope="module")
def mixture_filter():
    m = random_walk()
    m.filter = ie.AGSEKF(
        plant=m.plant, prior={"x": PRIOR}, process_noise={"x": JUMPS}, measurement_noise={"x": BIASED}
    )
    return m.filter


@settings(max_examples=15)
@given(y=st.floats(-1.5, 2.5))
def test_mixtures_are_weighed_as_by_exact_enumeration(mixture_filter, y):
    mixture_filter.reset()
    estimate = mixture_filter.step(u_prev={"u": 0}, y={"x": y})
    assert (estimate["x"], estimate.std("x")) == pytest.approx(
        enumerate_update(PRIOR, JUMPS, [BIASED], [y]), abs=1e-9
    )


def test_many_mixtures_are_weighed_in_turn_and_stay_near_the_exact_answer():
    outliers = ie.GaussianMixture([0.9, 0.1], [0.0, 0.3], [0.1, 1.0])
    readings = {f"y{i}": y for i, y in enumerate([0.5, 0.45, 0.62, 0.55, 0.4, 0.58, 2.4])}
    m = ode(
        {"x": 0.0},
        lambda v: {"x": 0 * v["x"]},
        outputs=dict.fromkeys(readings, lambda v: v["x"]),
        measured=list(readings),
    )
    m.filter = ie.AGSEKF(
        plant=m.plant,
        prior={"x": PRIOR},
        process_noise={"x": JUMPS},
        measurement_noise=dict.fromkeys(readings, outliers),
    )
    mean, std = enumerate_update(PRIOR, JUMPS, [outliers] * 7, list(readings.values()))
    estimate = m.filter.step(u_prev={}, y=readings)
    assert estimate["x"] == pytest.approx(mean, abs=0.3 * std)
    assert estimate.std("x") == pytest.approx(std, rel=0.2)


@pytest.mark.parametrize("method", FILTERS)
def test_process_noise_scales_with_the_step(method):
    m = random_walk(sample_time=2.0)
    m.filter = method(
        plant=m.plant, prior={"x": PRIOR}, process_noise={"x": JUMPS}, measurement_noise={"x": 1}
    )
    estimate = m.filter.step(u_prev={"u": 0}, y={}, dt=5.0)
    assert estimate["x"] == pytest.approx(0.2 + 2.5 * JUMPS.mean[0])
    assert estimate.std("x") ** 2 == pytest.approx(0.09 + 2.5 * JUMPS.cov[0, 0])


def test_joint_prior():
    m = Linear.build()
    prior = {("a", "b"): ie.Gaussian([0, 0], cov=[[1.0, 0.9], [0.9, 1.0]])}
    m.filter = ie.EKF(plant=m.plant, prior=prior, measurement_noise={"y1": 1.0, "y2": 1.0})
    first = m.filter.run(Linear.log().iloc[:1].assign(y1=1.0, y2=np.nan))
    assert first.mean.iloc[0][["a", "b"]].tolist() == pytest.approx([0.5, 0.45])
