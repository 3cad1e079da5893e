"""`fit="simulation"`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet
from scipy.optimize import approx_fprime, least_squares
from scipy.signal import lfilter

import idaes_estim as ie
from idaes_estim.identification.free_run import FreeRun
from idaes_estim.identification.structure import Structure

ORDERS = {"output": "y", "na": 1, "nb": 1}


def held_inputs(random, rows):
    return random.uniform(-1, 1, rows // 15).repeat(15)


def blended(rows=600, seed=0, size=1.0):
    """A plant that is quicker at high outputs, under white noise on its sensor."""
    random = np.random.default_rng(seed)
    u, x = size * held_inputs(random, rows), np.zeros(rows)
    for t in range(1, rows):
        high = 1 / (1 + np.exp(-3 * x[t - 1]))
        x[t] = (0.95 - 0.25 * high) * x[t - 1] + 0.2 * u[t - 1]
    return pd.DataFrame({"u": u, "y": x + 0.05 * random.normal(size=rows)}), x


@pytest.fixture(scope="module")
def found():
    return ie.identify_switched(blended()[0], fit="simulation", modes=(1, 2), starts=3, **ORDERS)


def test_the_jacobian_matches_differences_across_gaps():
    random = np.random.default_rng(0)
    signals = random.normal(size=(40, 3))
    signals[12, 1] = signals[25, 0] = np.nan
    run = FreeRun.of(Structure("y", ("a", "b"), 2, (2, 1), (1, 0)), signals, random.normal(size=5))
    parameters = 0.3 * random.normal(size=(3, 12))
    differences = approx_fprime(parameters.ravel(), lambda p: run(p.reshape(3, 12))[0][run.simulated], 1e-7)
    assert run(parameters, with_jacobian=True)[2][run.simulated] == pytest.approx(differences, abs=1e-5)
    assert np.flatnonzero(~run.simulated).tolist() == [0, 1, 13, 14]


def test_a_linear_plant_gets_one_mode_with_the_output_error_estimate():
    random = np.random.default_rng(0)
    u = held_inputs(random, 450)
    y = lfilter([0, 0.2], [1, -0.9], u) + 0.2 * random.normal(size=450)

    def errors(p):
        return y[1:] - lfilter([1], [1, -p[0]], p[1] * u[:-1] + p[2], zi=[p[0] * y[0]])[0]

    reference = least_squares(errors, [0.5, 0.1, 0.0])
    stds = np.sqrt(np.mean(reference.fun**2) * np.linalg.inv(reference.jac.T @ reference.jac).diagonal())
    linear = ie.identify_switched(pd.DataFrame({"u": u, "y": y}), fit="simulation", starts=2, **ORDERS)
    assert linear.n_modes == 1
    assert linear.parameters.iloc[0, :3].to_numpy() == pytest.approx(reference.x, abs=2e-4)
    assert linear.standard_errors.iloc[0, :3].to_numpy() == pytest.approx(stds, rel=0.25)


def test_a_gated_plant_is_followed_on_new_inputs_with_honest_intervals(found):
    log, truth = blended(seed=1)
    free, single = found.simulate(log), ie.identify_switched(blended()[0], modes=1, **ORDERS).simulate(log)
    assert found.n_modes == 2
    assert (free.mean - truth).std() < 0.03 < 0.2 < (single.mean - truth).std()
    assert 0.92 < free.coverage < 0.99
    assert 0.92 < found.predict(log).coverage < 0.99


def test_beyond_the_data_the_interval_widens_by_the_error_of_the_parameters(found):
    log, model = blended(150, seed=3, size=4.0)[0], found.model
    scaled = (log[["y", "u"]].to_numpy() - model.scaling.centre) / model.scaling.std
    gate, n = model.switching.gate, model.structure.n_plant
    parameters = np.column_stack([model.coefficients[:, :n], gate.linear, gate.constant])
    J = FreeRun.of(model.structure, scaled, model.typical)(parameters, with_jacobian=True)[2]
    excess = np.clip((J @ model.joint_covariance * J).sum(axis=1) - model.usual_variance, 0, 1)
    free, plain = (
        found.simulate(log),
        replace(found, model=replace(model, joint_covariance=None)).simulate(log),
    )
    assert (free.std**2 - plain.std**2).to_numpy()[1:] == pytest.approx(
        excess[1:] * model.scaling.std[0] ** 2
    )
    assert free.coverage > plain.coverage


def test_it_runs_free_by_the_equations_that_it_prints_and_is_saved_whole(found, tmp_path):
    log = blended(60, seed=2)[0]
    found.save(tmp_path / "model.npz")
    free = ie.Identification.load(tmp_path / "model.npz").simulate(log)
    by_mode = (
        np.column_stack([free.mean.shift(), log["u"].shift(), np.ones(60)]) @ found.parameters.iloc[:, :3].T
    )
    expected = (by_mode.to_numpy() * free.probabilities.to_numpy()).sum(axis=1)
    assert free.mean.to_numpy()[2:] == pytest.approx(expected[2:])
    assert free.to_frame().equals(found.simulate(log).to_frame())


def test_a_stored_blend_still_runs_free():
    log, truth = blended(seed=1)
    stored = ie.Identification.load(Path(__file__).parents[1] / "stored" / "switched_model_v2.npz")
    assert (stored.simulate(log).mean - truth).std() < 0.03


def test_it_joins_a_flowsheet(found):
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 2))
    m.block = ie.IdentifiedModel(model=found, time=m.t)
    assert m.block.mismatch < 0.05


def test_it_halves_the_free_run_error_of_one_arx_on_the_tanks(measured_data):
    log = ie.read_log(measured_data("cascaded-tanks") / "estimation.csv", interval=4)
    tanks = ie.identify_switched(log.iloc[:768], output="yEst", fit="simulation")
    assert tanks.simulate(log.tail(258)).rmse < 0.99 / 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"fit": "simulate"}, "Did you mean 'simulation'"),
        ({"method": "markov", "nd": 1}, "Leave out nd.* method"),
        ({"labels": np.zeros(600)}, "Leave out labels"),
        ({"inputs": []}, "needs at least one"),
    ],
)
def test_options_that_do_not_go_with_it_are_refused(options, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.identify_switched(blended()[0], **ORDERS | {"fit": "simulation"} | options)
