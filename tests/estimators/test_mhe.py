import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.linalg import block_diag
from scipy.optimize import minimize_scalar

import idaes_estim as ie
from tests import stock
from tests.plants import Linear, batch_reactor, random_walk


@pytest.mark.parametrize(("horizon", "arrival"), [(1, "ags-ekf"), (3, "ekf"), (10, "ags-ekf")])
def test_matches_the_kalman_filter(horizon, arrival):
    m, log = Linear.build(), Linear.log(seed=horizon)
    m.mhe = ie.MHE(plant=m.plant, horizon=horizon, arrival=arrival, **Linear.options())
    estimates = m.mhe.run(log)
    assert estimates.ok.all()
    assert Linear.distance_from_kalman(estimates, log) < 0.01


def test_window_matches_the_smoother():
    m, log = Linear.build(), Linear.log(rows=12)
    m.mhe = ie.MHE(plant=m.plant, horizon=4, **Linear.options())
    m.mhe.run(log)
    means, covs = Linear.kalman(log)
    for k in range(len(log) - 2, -1, -1):
        F, G, Q = Linear.discretise(log.index[k + 1] - log.index[k])
        predicted = F @ covs[k] @ F.T + Q
        gain = covs[k] @ F.T @ np.linalg.inv(predicted)
        means[k] += gain @ (means[k + 1] - F @ means[k] - G * log["u"].iloc[k])
        covs[k] += gain @ (covs[k + 1] - predicted) @ gain.T
    window, stds = m.mhe.window(), np.sqrt(block_diag(*covs[-5:]).diagonal()).reshape(5, 3)
    np.testing.assert_allclose(window.mean.index, log.index[-5:])
    assert np.abs((window.mean[list(Linear.STATES)] - means[-5:]) / stds).max().max() < 0.01
    np.testing.assert_allclose(window.std[list(Linear.STATES)], stds, rtol=1e-3)


@pytest.mark.parametrize("arrival", ["ags-ekf", "ekf"])
def test_batch_reactor(arrival):
    m, noise, spread = batch_reactor()
    prior = {name: ie.Gaussian(mean, spread) for name, mean in zip("ABC", (1, 0, 4), strict=True)}
    m.ekf = ie.EKF(plant=m.plant, prior=prior, **noise)
    m.mhe = ie.MHE(plant=m.plant, prior=prior, arrival=arrival, **noise)
    errors = np.zeros(2)
    for seed in range(3):
        run = ie.simulate(m.plant, steps=120, seed=seed, **noise)
        ekf, mhe = m.ekf.run(run.log), m.mhe.run(run.log)
        errors += [((e.mean - run.truth)[list("ABC")] ** 2).mean().mean() for e in (ekf, mhe)]
        assert mhe.ok.all()
        assert (mhe.mean >= 0).all().all()
    assert errors[1] < errors[0] / 10


def test_mixture_noise_gives_the_posterior_mode():
    noise = ie.GaussianMixture([0.7, 0.3], [0.1, -0.5], [0.2, 0.6])
    m = random_walk()
    m.mhe = ie.MHE(
        plant=m.plant,
        prior={"x": ie.Gaussian(0, 0.3)},
        process_noise={"x": 0.4},
        measurement_noise={"x": noise},
    )
    mode = minimize_scalar(
        lambda x: x**2 / (2 * 0.25) - noise.logpdf([0.6 - x]).item(), bounds=(0, 1), options={"xatol": 1e-9}
    )
    assert m.mhe.step(u_prev={"u": 0}, y={"x": 0.6})["x"] == pytest.approx(mode.x, abs=1e-5)


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_a_robust_loss_resists_an_outlier(loss):
    m, worst = random_walk(), {}
    for name in ("squared", loss):
        block = ie.MHE(
            plant=m.plant,
            horizon=3,
            loss=name,
            screening=False,
            process_noise={"x": 0.02},
            measurement_noise={"x": 0.1},
        )
        m.add_component(name, block)
        worst[name] = max(abs(block.step(u_prev={"u": 0}, y={"x": 5.0 * (k == 10)})["x"]) for k in range(20))
    assert worst[loss] < worst["squared"] / 10


def test_a_failed_solve_gives_the_filter_estimate_and_recovers():
    m, log = Linear.build(), Linear.log(uneven=False)
    m.mhe, m.filter = (
        ie.MHE(plant=m.plant, horizon=3, **Linear.options()),
        ie.AGSEKF(plant=m.plant, **Linear.options()),
    )
    problem = m.mhe.problem()
    problem.impossible = pyo.Constraint(expr=problem.value["a", 3] ** 2 == -1)
    failed, filtered = m.mhe.run(log.iloc[:4]), m.filter.run(log.iloc[:4])
    assert not failed.ok.any()
    assert "filter's estimate" in failed.status.iloc[-1]
    np.testing.assert_allclose(failed.mean, filtered.mean)
    problem.impossible.deactivate()
    assert m.mhe.step(u_prev={"u": 0}, y={}).ok


@pytest.mark.parametrize("name", stock.KINDS)
def test_runs_on_stock_flowsheets(name):
    _, plant, step = stock.load(name)
    expected = stock.reference(name)[1]
    ranges = expected.max() - expected.min()
    noise = (0.02 * ranges).to_dict()
    plant.parent_block().mhe = mhe = ie.MHE(plant=plant, horizon=2, measurement_noise=noise)
    run = ie.simulate(plant, inputs=step, steps=10, measurement_noise=noise, seed=0, estimator=mhe)
    assert run.estimates.ok.all(), run.estimates.status.tolist()
    assert ((run.estimates.mean - run.truth)[expected.columns].abs().iloc[3:].mean() < 0.03 * ranges).all()


def test_a_jump_that_the_process_noise_allows_is_followed_at_once():
    m, jumps = random_walk(), ie.GaussianMixture([0.95, 0.05], [0, 0], [0.01, 1.0])
    m.mhe = ie.MHE(plant=m.plant, screening=False, process_noise={"x": jumps}, measurement_noise={"x": 0.1})
    found = [m.mhe.step(u_prev={"u": 0}, y={"x": 0.6 * (k >= 15)})["x"] for k in range(18)]
    assert found[15:] == pytest.approx([0.6] * 3, abs=0.02)
