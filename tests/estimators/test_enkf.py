import tracemalloc

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.linalg import expm

import idaes_estim as ie
from idaes_estim.blocks.base import OptionError
from idaes_estim.uncertainty.localisation import EquationGraph
from idaes_estim.uncertainty.priors_and_noise import ProcessNoise, complete
from idaes_estim.uncertainty.setting import JointDistribution, Uncertain
from tests import stock
from tests.plants import Linear, ode


def chain(cells, every, lower=None):
    """Linear flow, dispersion and decay, with a sensor on every so many cells."""
    m = pyo.ConcreteModel()
    m.t, m.cells = ContinuousSet(bounds=(0, 1)), pyo.RangeSet(0, cells - 1)
    m.c = pyo.Var(m.t, m.cells, initialize=1.0, bounds=(lower, None))
    m.feed, m.rate = pyo.Var(m.t, initialize=1.0), DerivativeVar(m.c, wrt=m.t)

    def balance(m, t, i):
        left, right = m.c[t, i - 1] if i else m.feed[t], m.c[t, min(i + 1, cells - 1)]
        return m.rate[t, i] == 1.5 * left + right - 2.52 * m.c[t, i] + 0.02

    m.balance = pyo.Constraint(m.t, m.cells, rule=balance)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, nfe=2)
    m.feed.fix()
    m.c[0, :].fix()
    sensed = range(every // 2, cells, every)
    m.plant = ie.PlantModel(
        inputs={"feed": m.feed},
        measured={f"c{i}": m.c[:, i] for i in sensed},
        inferred={f"c{i}": m.c[:, i] for i in range(0, cells, max(cells // 100, 1)) if i not in sensed},
        sample_time=1.0,
    )
    return m


def noise_of(m, std):
    return dict.fromkeys(m.plant.config.measured, std)


@pytest.mark.parametrize(("members", "within"), [(4000, 0.01), (20, 0.01)])
def test_it_is_the_kalman_filter_on_a_linear_plant(members, within):
    m, log = Linear.build(), Linear.log(rows=25)
    m.enkf = ie.EnKF(plant=m.plant, n_members=members, screening=False, **Linear.options())
    found, (means, covs) = m.enkf.run(log), Linear.kalman(log)[:2]
    stds, states = np.sqrt(np.diagonal(covs, axis1=1, axis2=2)), list(Linear.STATES)
    assert np.abs((found.mean[states] - means) / stds).max().max() < within
    assert np.allclose(found.std[states], stds, rtol=within)


def test_correlated_sensor_noise_is_honoured():
    m, log = Linear.build(), Linear.log(rows=15)
    noise = {("y1", "y2"): ie.Gaussian([0.1, 0], cov=[[0.01, 0.016], [0.016, 0.04]])}
    options = Linear.options() | {"measurement_noise": noise, "screening": False, "plant": m.plant}
    m.ekf, m.enkf = ie.EKF(**options), ie.EnKF(**options)
    exact, found = m.ekf.run(log), m.enkf.run(log)
    assert np.allclose(found.mean, exact.mean, atol=1e-3) and np.allclose(found.std, exact.std, rtol=0.01)


def test_it_resumes_exactly(tmp_path):
    m, log = Linear.build(), Linear.log(rows=20)
    m.first, m.second = (ie.EnKF(plant=m.plant, **Linear.options()) for _ in range(2))
    whole = m.first.run(log)
    m.first.run(log.iloc[:12])
    m.first.save(tmp_path / "state.npz")
    m.second.load(tmp_path / "state.npz")
    for block in (m.second, m.clone().first):
        pd.testing.assert_frame_equal(
            block.run(log, resume=True).mean, whole.mean.iloc[12:], check_exact=True
        )


def test_every_member_keeps_the_bounds_after_a_bad_guess():
    def rates(v):
        return {"A": -0.32 * v["A"] ** 2, "B": 0.16 * v["A"] ** 2}

    total = {"P": lambda v: v["A"] + v["B"]}
    m = ode({"A": 3.0, "B": 1.0}, rates, outputs=total, measured=["P"], bounds=(0, None), sample_time=0.1)
    run = ie.simulate(m.plant, steps=60, measurement_noise={"P": 0.1}, seed=0)
    m.enkf = ie.EnKF(
        plant=m.plant,
        prior={"A": ie.Gaussian(0.1, 6), "B": ie.Gaussian(4.5, 6)},
        process_noise={"A": 1e-3, "B": 1e-3},
        measurement_noise={"P": 0.1},
    )
    for reading in run.log["P"].iloc[1:]:
        estimate = m.enkf.step(u_prev={}, y={"P": reading})
        assert estimate.ok and estimate.belief.members.x.min() >= 0
    for tag in "AB":
        assert abs(estimate[tag] - run.truth[tag].iloc[-1]) < 3 * estimate.std(tag) < 0.3


def test_localisation_keeps_a_small_ensemble_near_the_kalman_filter(tmp_path):
    cells, every, rows, random = 240, 8, 30, np.random.default_rng(0)
    m, sensed = chain(cells, every), np.arange(every // 2, cells, every)
    A = 1.5 * np.eye(cells, k=-1) + np.eye(cells, k=1) - 2.52 * np.eye(cells)
    A[-1, -1] += 1
    F, H = expm(A), np.eye(cells)[sensed]
    # In deviations from the steady state of one, with the default prior and noise.
    truth, P, truths, means, samples = random.normal(0, 0.1, cells), 0.01 * np.eye(cells), [], [], []
    x = np.zeros(cells)
    for k in range(rows):
        if k:
            truth, x, P = F @ truth + random.normal(0, 1e-3, cells), F @ x, F @ P @ F.T + 1e-6 * np.eye(cells)
        samples.append(H @ truth + random.normal(0, 0.005, len(H)))
        K = np.linalg.solve(H @ P @ H.T + 0.005**2 * np.eye(len(H)), H @ P).T
        x, P = x + K @ (samples[-1] - H @ x), P - K @ H @ P
        truths.append(truth)
        means.append(x)
    log = pd.DataFrame(1 + np.array(samples), columns=[f"c{i}" for i in sensed]).assign(feed=1.0)
    tags, truths = [f"c{i}" for i in range(0, cells, 2)], np.array(truths)[10:, ::2]
    best, ratios, nees = np.square(np.array(means)[10:, ::2] - truths).mean(), {}, {}
    m.enkf = ie.EnKF(plant=m.plant, n_members=40, screening=False, measurement_noise=noise_of(m, 0.005))
    for localisation in (True, False):
        m.enkf.config.localisation = localisation
        found = m.enkf.run(log.rename_axis("time"))
        errors = found.mean[tags].to_numpy()[10:] - 1 - truths
        ratios[localisation] = np.square(errors).mean() / best
        nees[localisation] = np.square(errors / found.std[tags].to_numpy()[10:]).mean()
    m.ekf = ie.EKF(plant=m.plant, measurement_noise=noise_of(m, 0.005))
    m.enkf.save(tmp_path / "state.npz")
    with pytest.warns(UserWarning, match="saved by EnKF"):
        m.ekf.load(tmp_path / "state.npz")
    session = m.ekf.session()
    assert np.linalg.matrix_rank(session.estimator.to_gaussian(session.runner.belief)[1]) == cells
    assert ratios[True] < 1.5 and 0.6 < nees[True] < 1.5 and ratios[False] > 2 * ratios[True]


def test_a_shared_parameter_does_not_make_neighbours():
    def rates(v):
        return {
            "a": -v["k"] * v["a"],
            "b": v["a"] - v["b"],
            "c": v["b"] - v["c"],
            "d": v["c"] - v["k"] * v["d"],
        }

    m = ode(dict.fromkeys("abcd", 1.0), rates, constants={"k": 1.0}, measured=["a"], parameters=["k"])
    model = m.plant.compiled
    distances = EquationGraph(model, model.start.chart).from_sensors[0]
    assert dict(zip(model.state_names(model.start.chart), distances.tolist(), strict=False)) == {
        **{f"{name}[*]": distance for distance, name in enumerate("abcd")},
        "k": 1,
    }


def test_sparse_coordinates_are_the_dense_ones(monkeypatch):
    for name in ("pfr", "flash_drum"):
        model, found = stock.load(name)[1].compiled, []
        named = model.tags.readout.select([0])
        for most in (200, 0):
            monkeypatch.setattr("idaes_estim.model.readout.MOST_DENSE", most)
            noise = ProcessNoise(model, Uncertain(named, JointDistribution.independent([0.0], [1.0])))
            jacobian = model.everything.linearize_sparsely(model.nearby[-1])[2]
            moved = named.linearize(model.start)[2] @ noise.at(model.start)[0]
            found.append((jacobian, len(complete(model, model.start, named)), moved))
        assert np.allclose(found[1][0].toarray(), found[0][0], atol=1e-8 * np.abs(found[0][0]).max())
        assert found[0][1] == found[1][1] and np.allclose(found[1][2], 1.0)


def test_a_large_plant_never_gets_a_dense_matrix(tmp_path):
    cells = 1000
    m = chain(cells, 300, lower=0.0)
    options = {"plant": m.plant, "n_members": 12, "measurement_noise": noise_of(m, 0.01)}
    m.enkf, m.other = ie.EnKF(**options), ie.EnKF(**options, seed=1)
    # The plant drifts off the model, and one sensor spikes and then jumps.
    readings = [dict.fromkeys(m.plant.config.measured, 1 - 0.015 * k) for k in range(22)]
    for k in (3, 17, 18, 19, 20, 21):
        readings[k]["c450"] += 1.0
    assert m.plant.n_states == cells
    tracemalloc.start()
    statuses = [m.enkf.step(u_prev={"feed": 1.0}, y=y).status for y in readings]
    m.enkf.save(tmp_path / "state.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * cells**2
    assert all(status.startswith("ok") for status in statuses)
    assert "set aside" in statuses[3] and "inflated" in statuses[-1]
    with pytest.warns(UserWarning, match="only its mean and covariance"):
        m.other.load(tmp_path / "state.npz")
    own, other = (block.step(u_prev={"feed": 1.0}, y=readings[-1]) for block in (m.enkf, m.other))
    assert other["c150"] == pytest.approx(own["c150"], abs=0.02)


@pytest.mark.parametrize("option", [{"n_members": 2}, {"localisation": -1}, {"localisation": "yes"}])
def test_bad_options_are_named(option):
    with pytest.raises(OptionError, match=next(iter(option))):
        ie.EnKF(plant=Linear.build().plant, **Linear.options(), **option)
