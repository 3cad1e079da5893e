"""Stock flowsheets, against step responses of their own unreduced equations."""

import functools
import pickle

import numpy as np
import pyomo.environ as pyo
import pytest
from idaes.core.util.model_statistics import degrees_of_freedom

import idaes_estim as ie
from tests import stock

load = functools.cache(stock.load)


def snapshot(m):
    variables = {v.name: (v.value, v.fixed, v.bounds) for v in m.component_data_objects(pyo.Var)}
    active = {c.name for c in m.component_data_objects((pyo.Constraint, pyo.Objective), active=True)}
    return variables, active, degrees_of_freedom(m)


@pytest.mark.parametrize("name", stock.NAMES)
def test_states_and_step_response(name):
    _, plant, step = load(name)
    n_states, expected = stock.reference(name)
    truth = ie.simulate(plant, inputs=step, steps=len(expected) - 1).truth
    assert plant.n_states == n_states
    errors = np.abs(truth[expected.columns].to_numpy() - expected.to_numpy()).max(axis=0)
    assert (errors <= 1e-3 * np.ptp(expected.to_numpy(), axis=0)).all()


@pytest.mark.parametrize("name", stock.NAMES)
def test_jacobian_matches_differences_after_pickling(name):
    _, plant, step = load(name)
    model = pickle.loads(pickle.dumps(plant.compiled))
    start, dt = model.start, model.sample_time
    u = np.array([step.get(tag, value) for tag, value in zip(model.tags.inputs, start.u, strict=True)])
    move = 1e-5 * np.cos(np.arange(len(start.x)))
    ends = [model.step(start.moved_to(start.x + sign * move), u, dt, 1e-11).x for sign in (1, -1)]
    jacobian = model.linearize_step(start, u, dt, np.full(len(move), 1e-8))[1]
    assert jacobian @ move == pytest.approx((ends[0] - ends[1]) / 2, abs=2e-8)


@pytest.mark.parametrize("method", [ie.EKF, ie.AGSEKF])
@pytest.mark.parametrize("name", stock.NAMES)
def test_filters_converge_from_a_wrong_prior(name, method):
    _, plant, step = load(name)
    expected = stock.reference(name)[1]
    ranges = expected.max() - expected.min()
    noise = (0.02 * ranges).to_dict()
    run = ie.simulate(plant, inputs=step, steps=30, measurement_noise=noise, seed=0)
    first = expected.columns[0]
    # Off towards where the plant is going, which is sure to be a state that it can have.
    guess = expected[first].iloc[0] + 0.15 * (expected[first].iloc[-1] - expected[first].iloc[0])
    estimator = method(
        plant=plant, prior={first: ie.Gaussian(guess, 0.2 * ranges[first])}, measurement_noise=noise
    )
    estimator.construct()
    estimates = estimator.run(run.log)
    assert estimates.ok.all()
    errors = (estimates.mean - run.truth)[expected.columns].abs().iloc[10:]
    assert (errors <= 3 * estimates.std[expected.columns].iloc[10:] + 1e-5 * ranges).mean().min() >= 0.9
    assert (errors.mean() < 0.02 * ranges).all()


@pytest.mark.parametrize("name", ["gas_tank", "flash_drum", "plain_tanks"])
def test_the_model_is_left_as_it_was_and_a_clone_works_alone(name):
    m, plant, step = stock.load(name)
    before = snapshot(m)
    noise = (0.02 * stock.reference(name)[1].std()).to_dict()
    plant.parent_block().filter = ie.AGSEKF(plant=plant, measurement_noise=noise)
    log = ie.simulate(plant, inputs=step, steps=3).log
    original = plant.parent_block().filter.run(log).mean
    assert snapshot(m) == before
    clone = m.clone()
    copied = clone.find_component(plant.parent_block().filter.name)
    assert copied.config.plant.model() is clone
    np.testing.assert_allclose(copied.run(log).mean, original, rtol=1e-9)
