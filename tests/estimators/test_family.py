"""The published AGS-EKF, the GSF, the UKF and the particle filter."""

import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.integrate import solve_ivp

import idaes_estim as ie
from idaes_estim.blocks.methods import sibling
from idaes_estim.distributions import overall_moments
from idaes_estim.estimators.ags_ekf_published import fit_mixture
from idaes_estim.estimators.mixtures import Terms, reduce
from idaes_estim.estimators.particle_filter import systematic
from tests import stock
from tests.plants import Linear, batch_reactor, gas_reactor, ode, random_walk

METHODS = ["ags-ekf-published", "gsf", "ukf", "particle-filter"]
BOUNDED = ["ags-ekf-published", "gsf", "particle-filter"]
PRIOR = ie.GaussianMixture([0.5, 0.5], [-0.6, 0.7], [0.2, 0.3])
JUMPS = ie.GaussianMixture([0.8, 0.2], [0.0, 0.9], [0.05, 0.3])
BIASED = ie.GaussianMixture([0.7, 0.3], [0.1, -0.4], [0.1, 0.5])


def make(method, plant, options, **own):
    first = ie.EKF(plant=plant, **options)
    first.construct()
    return sibling(first, method, **own)


def walk_log(readings):
    return pd.DataFrame(
        {"u": 0.0, "x": readings}, pd.Index(np.arange(len(readings), dtype=float), name="time")
    )


@functools.cache
def on_linear_plant(method, **own):
    return make(method, Linear.build().plant, Linear.options(), **own)


@pytest.mark.parametrize("method", METHODS[:3])
@settings(max_examples=5)
@given(seed=st.integers(0, 10_000))
def test_matches_the_kalman_filter(method, seed):
    log = Linear.log(seed, rows=30)
    assert Linear.distance_from_kalman(on_linear_plant(method).run(log), log) < 1e-3


def test_particle_filter_approaches_the_kalman_filter():
    log = Linear.log(rows=15)
    few, many = (
        Linear.distance_from_kalman(on_linear_plant("particle-filter", n_particles=count).run(log), log)
        for count in (200, 20_000)
    )
    assert many < min(0.1, few / 3)


def enumerate_walk(readings):
    """The exact mean and standard deviation at the last reading, from every history of components."""
    stages = [(PRIOR, None)]
    for k, y in enumerate(readings):
        stages += [(JUMPS, None)] * (k > 0) + [(BIASED, y)] * (not np.isnan(y))
    found = []
    for history in itertools.product(range(2), repeat=len(stages)):
        weight, mean, variance = 1.0, 0.0, 0.0
        for (noise, y), i in zip(stages, history, strict=True):
            weight, shift, spread = weight * noise.weights[i], noise.means[i, 0], noise.covs[i, 0, 0]
            if y is None:
                mean, variance = mean + shift, variance + spread
            else:
                miss, total = y - mean - shift, variance + spread
                weight *= np.exp(-0.5 * miss**2 / total) / np.sqrt(total)
                mean, variance = mean + variance / total * miss, variance * spread / total
        found.append((weight, mean, variance))
    weights, means, variances = np.array(found).T
    mean = np.average(means, weights=weights)
    return mean, np.sqrt(np.average(variances + (means - mean) ** 2, weights=weights))


@functools.cache
def on_mixed_walk(method, **own):
    options = {"prior": {"x": PRIOR}, "process_noise": {"x": JUMPS}, "measurement_noise": {"x": BIASED}}
    return make(method, random_walk().plant, options | {"screening": False}, **own)


@settings(max_examples=10)
@given(readings=st.lists(st.floats(-1, 2) | st.just(np.nan), min_size=4, max_size=4))
def test_unpruned_gsf_matches_exact_enumeration(readings):
    estimates = on_mixed_walk("gsf", max_components=256, min_weight=0).run(walk_log(readings))
    found = estimates.mean["x"].iloc[-1], estimates.std["x"].iloc[-1]
    assert found == pytest.approx(enumerate_walk(readings), abs=1e-9)


@pytest.mark.parametrize(("method", "own"), [("gsf", {}), ("particle-filter", {"n_particles": 50_000})])
def test_capped_gsf_and_particles_stay_near_exact_enumeration(method, own):
    readings = [0.3, 0.9, np.nan, 1.2, 0.6, 1.9]
    estimates, (mean, std) = on_mixed_walk(method, **own).run(walk_log(readings)), enumerate_walk(readings)
    found = estimates.mean["x"].iloc[-1], estimates.std["x"].iloc[-1]
    assert found == pytest.approx((mean, std), abs=0.05 * std)


def test_gsf_keeps_to_its_cap_also_without_readings():
    estimator = on_mixed_walk("gsf", max_components=3)
    counts = [len(estimator.step(u_prev={"u": 0}, y=y).belief.weights) for y in [{}] * 6 + [{"x": 1.0}]]
    assert max(counts) <= 6
    assert counts[-1] == 3


@given(seed=st.integers(0, 1000), count=st.integers(2, 40), most=st.integers(1, 8))
def test_merging_keeps_the_overall_moments(seed, count, most):
    random = np.random.default_rng(seed)
    roots = random.normal(size=(count, 3, 2))  # Singular, as where mass fractions sum to one.
    terms = Terms(
        random.dirichlet(np.ones(count)), random.normal(size=(count, 3)), roots @ roots.mT, np.arange(count)
    )
    merged = reduce(terms, most, 0.0)
    assert len(merged.weights) == min(count, most)
    for after, before in zip(overall_moments(*merged[:3]), overall_moments(*terms[:3]), strict=True):
        assert after == pytest.approx(before, abs=1e-10)


def test_merging_keeps_distant_modes_apart():
    means = np.array([[0.0], [10.0], [0.1], [10.1], [-0.1], [9.9]])
    merged = reduce(Terms(np.full(6, 1 / 6), means, np.ones((6, 1, 1)), np.arange(6)), 2, 0.0)
    assert sorted(merged.means[:, 0]) == pytest.approx([0, 10])


@pytest.mark.parametrize(("alpha", "beta", "kappa"), [(1.0, 0.0, 1.0), (0.3, 2.0, 0.0)])
def test_ukf_agrees_with_filterpy(alpha, beta, kappa):
    kalman = pytest.importorskip("filterpy.kalman")

    def rates(v):
        return {"a": v["b"], "b": (1 - v["a"] ** 2) * v["b"] - v["a"]}

    def step(x, dt):
        def slope(_, x):
            return list(rates({"a": x[0], "b": x[1]}).values())

        return solve_ivp(slope, (0, dt), x, rtol=1e-10, atol=1e-12).y[:, -1]

    outputs = {"y": lambda v: v["a"] ** 2 + v["b"]}
    m = ode({"a": 1.0, "b": 1.0}, rates, outputs=outputs, measured=["y"], sample_time=0.3)
    noise = {"process_noise": {"a": 0.02, "b": 0.05}, "measurement_noise": {"y": 0.2}}
    prior = {"a": ie.Gaussian(1.2, 0.4), "b": ie.Gaussian(0.7, 0.5)}
    m.ukf = ie.UKF(plant=m.plant, prior=prior, alpha=alpha, beta=beta, kappa=kappa, **noise)
    points = kalman.MerweScaledSigmaPoints(2, alpha, beta, kappa)
    peer = kalman.UnscentedKalmanFilter(2, 1, 0.3, lambda x: np.array([x[0] ** 2 + x[1]]), step, points)
    peer.x, peer.P = np.array([1.2, 0.7]), np.diag([0.4, 0.5]) ** 2
    peer.Q, peer.R = np.diag([0.02, 0.05]) ** 2, np.array([[0.2**2]])
    for y in ie.simulate(m.plant, steps=15, seed=0, **noise).log["y"].iloc[1:]:
        peer.predict()
        peer.sigmas_f = points.sigma_points(peer.x, peer.P)  # Not every release draws them anew itself.
        peer.update(np.array([y]))
        estimate = m.ukf.step(u_prev={}, y={"y": y})
        assert [estimate["a"], estimate["b"]] == pytest.approx(peer.x, abs=1e-5)
        assert [estimate.std("a"), estimate.std("b")] == pytest.approx(peer.P.diagonal() ** 0.5, abs=1e-5)


def test_ukf_draws_its_points_in_where_the_model_has_no_value():
    m = ode({"level": 0.1}, lambda v: {"level": 0.3 - v["level"] ** 0.5}, measured=["level"])
    m.ukf = ie.UKF(plant=m.plant, prior={"level": ie.Gaussian(0.1, 0.2)}, measurement_noise={"level": 0.01})
    estimates = m.ukf.run(ie.simulate(m.plant, steps=10, measurement_noise={"level": 0.01}, seed=0).log)
    assert estimates.ok.all()
    assert estimates.mean["level"].iloc[-1] == pytest.approx(0.09, abs=0.002)


@given(seed=st.integers(0, 1000), offset=st.floats(0, 1, exclude_max=True))
def test_systematic_resampling_copies_each_particle_within_one_of_its_share(seed, offset):
    random = np.random.default_rng(seed)
    weights = random.dirichlet(np.ones(50)) * (random.random(50) < 0.6)
    counts = np.bincount(systematic(weights / weights.sum(), offset), minlength=50)
    assert (np.abs(counts - 50 * weights / weights.sum()) <= 1).all()
    assert not counts[weights == 0].any()


def test_em_finds_two_modes_and_keeps_the_samples_moments():
    samples = ie.GaussianMixture([0.3, 0.7], [[-3, 1], [2, 0]], [[0.5, 1]] * 2).sample(
        np.random.default_rng(0), 2000
    )
    weights, means, covs = fit_mixture(samples)
    assert weights[0] < 0.45
    assert means[:, 0] == pytest.approx([-3, 2], abs=1.5)
    mean, cov = overall_moments(weights, means, covs)
    assert mean == pytest.approx(samples.mean(axis=0))
    assert cov == pytest.approx(np.cov(samples.T, ddof=0))


@pytest.mark.parametrize(
    ("method", "own"),
    [("ags-ekf-published", {"n_samples": 20_000}), ("gsf", {}), ("particle-filter", {"n_particles": 20_000})],
)
def test_the_prior_is_truncated_at_a_bound(method, own):
    options = {"prior": {"x": ie.Gaussian(0.2, 1)}, "measurement_noise": {"x": 1}, "bounds": {"x": (0, None)}}
    estimates, exact = (
        make(method, random_walk().plant, options, **own).run(walk_log([np.nan])),
        stats.truncnorm(-0.2, np.inf, 0.2),
    )
    found = estimates.mean["x"].iloc[0], estimates.std["x"].iloc[0]
    assert found == pytest.approx((exact.mean(), exact.std()), abs=0.02)


def test_published_variant_samples_a_prediction_far_outside_its_bound():
    options = {"prior": {"x": ie.Gaussian(10, 1)}, "process_noise": {}, "bounds": {"x": (0, None)}}
    options |= {"measurement_noise": {"x": 1}}
    estimator = make("ags-ekf-published", random_walk().plant, options, n_samples=5000)
    estimate, exact = estimator.step(u_prev={"u": -16}, y={}), stats.truncnorm(6, np.inf, -6)
    assert (estimate["x"], estimate.std("x")) == pytest.approx((exact.mean(), exact.std()), rel=0.2)


def test_gsf_weighs_each_mode_of_the_prior_by_its_share_within_the_bounds():
    options = {"prior": {"x": PRIOR}, "measurement_noise": {"x": 1}, "bounds": {"x": (-0.5, None)}}
    grid = np.linspace(-0.5, 4, 100_001)
    exact = np.average(grid, weights=np.exp(PRIOR.logpdf(grid)))
    estimates = make("gsf", random_walk().plant, options).run(walk_log([np.nan]))
    assert estimates.mean["x"].iloc[0] == pytest.approx(exact, abs=1e-4)


def test_published_variant_uses_only_the_overall_moments_of_the_noise():
    log = walk_log([0.3, 2.9, 0.4])
    published, ekf = (on_mixed_walk(method).run(log).mean["x"] for method in ("ags-ekf-published", "ekf"))
    assert published.to_numpy() == pytest.approx(ekf.to_numpy())


@pytest.mark.parametrize("method", BOUNDED)
def test_bounds_recover_from_a_bad_guess(method):
    m, noise, spread = gas_reactor()
    options = noise | {"prior": {"A": ie.Gaussian(0.1, spread), "B": ie.Gaussian(4.5, spread)}}
    run = ie.simulate(m.plant, steps=60, seed=0, **noise)
    ours, ekf = (make(name, m.plant, options).run(run.log) for name in (method, "ekf"))
    assert ours.ok.all()
    errors = [((estimates.mean - run.truth)[["A", "B"]] ** 2).to_numpy().mean() for estimates in (ours, ekf)]
    assert errors[0] < errors[1] / 30


@pytest.mark.parametrize("method", ["gsf", "particle-filter"])
def test_a_bound_on_an_algebraic_variable_holds(method):
    m = ode({"x": 1.0}, lambda v: {"x": 0 * v["x"]}, outputs={"area": lambda v: v["x"] ** 2}, measured=["x"])
    options = {"process_noise": {"x": 0.1}, "measurement_noise": {"x": 0.1}, "bounds": {"area": (None, 1.44)}}
    estimator = make(method, m.plant, options | {"screening": False})
    values = [estimator.step(u_prev={}, y={"x": 1.3})["x"] for _ in range(15)]
    assert 1.17 < values[-1] <= max(values) <= 1.2 + 1e-9


def test_particles_reach_a_reading_far_sharper_than_the_prior():
    options = {"prior": {"x": ie.Gaussian(0, 100)}, "measurement_noise": {"x": 0.001}}
    estimates = make("particle-filter", random_walk().plant, options).run(walk_log([130.0]))
    assert estimates.mean["x"].iloc[0] == pytest.approx(130, abs=3e-4)
    assert estimates.std["x"].iloc[0] == pytest.approx(0.001, rel=0.15)


def test_particles_travel_to_a_reading_far_out_in_the_priors_tail():
    options = {"prior": {"x": ie.Gaussian(0, 1)}, "measurement_noise": {"x": 0.01}}
    estimates = make("particle-filter", random_walk().plant, options).run(walk_log([8.0]))
    assert estimates.mean["x"].iloc[0] == pytest.approx(8 / 1.0001, abs=0.003)
    assert estimates.std["x"].iloc[0] == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_particles_find_the_corner_into_which_a_bad_guess_and_the_bounds_press_them(seed):
    m, noise, spread = batch_reactor()
    guess, total = np.array([1, 0, 4]), 0.55
    prior = {tag: ie.Gaussian(mean, spread) for tag, mean in zip("ABC", guess, strict=True)}
    particles = make("particle-filter", m.plant, noise | {"prior": prior, "screening": False}, seed=seed)
    estimates = particles.run(pd.DataFrame({"P": [32.84 * total]}))
    # The reading all but fixes the sum, which leaves the prior on a triangle.
    points = total * np.random.default_rng(0).dirichlet([1, 1, 1], 100_000)
    weights = stats.norm.pdf(points, guess, spread).prod(axis=1)
    mean = np.average(points, axis=0, weights=weights)
    std = np.sqrt(np.average((points - mean) ** 2, axis=0, weights=weights))
    assert (np.abs(estimates.mean.iloc[0][list("ABC")] - mean) < 0.6 * std).all()


@pytest.mark.parametrize(
    ("method", "reading", "status"),
    [
        ("particle-filter", 1e6, "particles collapsed"),
        ("particle-filter", 1e200, "impossible for every particle"),
        ("gsf", 1e200, "impossible for every component"),
    ],
)
def test_a_hopeless_reading_fails_the_step_and_spoils_nothing(method, reading, status):
    estimates = on_mixed_walk(method).run(walk_log([0.3, reading, 0.4]))
    assert estimates.ok.tolist() == [True, False, True]
    assert status in estimates.status.iloc[1]
    assert (estimates.mean["x"].abs() < 1).all()


def test_a_likelihood_that_underflows_still_weighs_the_components():
    estimates = on_mixed_walk("gsf").run(walk_log([60.0]))
    assert estimates.mean["x"].iloc[0] == pytest.approx(0.7 + 0.09 / 0.34 * (60 + 0.4 - 0.7))


@pytest.mark.parametrize("method", ["ags-ekf-published", "particle-filter"])
def test_a_seed_fixes_the_run_and_another_changes_it(method):
    options = {"prior": {"x": ie.Gaussian(0.2, 1)}, "measurement_noise": {"x": 1}, "bounds": {"x": (0, None)}}
    plant, log = random_walk().plant, walk_log([0.3, 0.1, 0.2])
    first, again, other = (make(method, plant, options, seed=seed).run(log).mean for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_goes_on_exactly(method, tmp_path):
    options = {"prior": {"x": PRIOR}, "process_noise": {"x": JUMPS}, "measurement_noise": {"x": BIASED}}
    plant = random_walk().plant
    first, second = (make(method, plant, options | {"bounds": {"x": (-0.1, 1)}}) for _ in range(2))
    first.run(walk_log([0.3, 0.5, 0.2]))
    first.save(tmp_path / "state.npz")
    second.load(tmp_path / "state.npz")
    for y in (0.7, 0.4):
        assert dict(first.step(u_prev={}, y={"x": y})) == dict(second.step(u_prev={}, y={"x": y}))


@pytest.mark.parametrize(
    ("block", "own", "message"),
    [
        (ie.AGSEKF, {"variant": "paper"}, "variant: .*give one of 'closed-form', 'published'"),
        (ie.GSF, {"max_components": 0}, "max_components: .*give a whole number from 1 to 1,000"),
        (ie.GSF, {"min_weight": 1}, "min_weight"),
        (ie.UKF, {"alpha": 0}, "alpha"),
        (ie.ParticleFilter, {"n_particles": 10**9}, "to 1,000,000"),
        (ie.ParticleFilter, {"n_particles": None}, "n_particles cannot be None"),
    ],
)
def test_bad_options_are_refused(block, own, message):
    with pytest.raises(ie.EstimationError, match=message):
        block(plant=random_walk().plant, measurement_noise={"x": 1}, **own)


@pytest.mark.parametrize("name", stock.NAMES)
def test_all_follow_a_stock_flowsheet_from_a_wrong_prior(name):
    _, plant, step = stock.load(name)
    expected = stock.reference(name)[1]
    ranges, first = expected.max() - expected.min(), expected.columns[0]
    noise = (0.02 * ranges).to_dict()
    run = ie.simulate(plant, inputs=step, steps=6, measurement_noise=noise, seed=0)
    guess = expected[first].iloc[0] + 0.15 * (expected[first].iloc[-1] - expected[first].iloc[0])
    options = {"prior": {first: ie.Gaussian(guess, 0.2 * ranges[first])}, "measurement_noise": noise}
    for method, own in zip(METHODS, [{"n_samples": 50}, {}, {}, {"n_particles": 150}], strict=True):
        estimates = make(method, plant, options, **own).run(run.log)
        assert estimates.ok.all(), method
        errors = (estimates.mean - run.truth)[expected.columns].abs().iloc[3:]
        assert (errors.mean() < 0.03 * ranges).all(), method
