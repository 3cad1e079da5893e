import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.signal import lfilter

import idaes_estim as ie
from idaes_estim.identification import gels
from idaes_estim.identification.auxiliary import AuxiliaryModel, is_stable
from idaes_estim.identification.structure import Structure
from idaes_estim.studies.switched_examples import BOX_JENKINS, box_jenkins

STRUCTURE = Structure("y", ("u",), 2, (2,), (1,), offset=False, box_jenkins=True, nc=1, nd=1)


def record_of(log, truth):
    labels = np.where(np.arange(len(log)) < 2, -1, truth)
    return AuxiliaryModel(STRUCTURE, log["y"].to_numpy(), log[["u"]].to_numpy(), labels)


def errors(seeds, **options):
    found = [gels.estimate(record_of(*box_jenkins(seed=seed, **options)))[0] for seed in range(seeds)]
    return 100 * np.linalg.norm(found - BOX_JENKINS[0], axis=1) / np.linalg.norm(BOX_JENKINS[0])


@given(st.lists(st.floats(-2, 2), max_size=5))
def test_stability_is_that_of_the_roots(coefficients):
    radius = np.abs(np.roots([1, *(-c for c in coefficients)])).max(initial=0)
    assume(abs(radius - 1) > 1e-3)
    assert is_stable(coefficients) == (radius < 1)


def test_an_update_equals_the_stacked_formula():
    random = np.random.default_rng(0)
    columns, targets = random.normal(size=(9, 4)), random.normal(size=9)
    theta, P = np.zeros(4), 10 * np.eye(4)
    recursion = gels.Recursion(Structure("y", ("u",), 2, (2,), (1,), offset=False), theta[None], P[None], 3)
    for t in range(9):
        recursion.update(0, columns[t], targets[t])
        Phi, Y = columns[max(t - 2, 0) : t + 1].T, targets[max(t - 2, 0) : t + 1]
        L = P @ Phi @ np.linalg.inv(np.eye(len(Y)) + Phi.T @ P @ Phi)
        theta, P = theta + L @ (Y - Phi.T @ theta), P - L @ Phi.T @ P
        np.testing.assert_allclose(recursion.coefficients[0], theta, atol=1e-10)


@pytest.mark.parametrize(("noise", "median", "worst"), [(0.2, 1.1, 2.6), (1.0, 2.7, 4.4)])
def test_accuracy_on_coloured_noise(noise, median, worst):
    found = errors(20, noise=noise)
    assert np.median(found) < 1.5 * median
    assert found.max() < 1.5 * worst


def test_the_error_falls_as_the_record_grows():
    assert np.median(errors(5, rows=4800, noise=1.0)) < np.median(errors(5, rows=300, noise=1.0)) / 2


def test_slopes_are_the_derivatives_of_the_forecast():
    record = record_of(*box_jenkins(200, dwell=20))
    regressors, innovations = record.sweep(BOX_JENKINS)
    nudged = [record.sweep(BOX_JENKINS + 1e-7 * step.reshape(2, 6))[1] for step in np.eye(12)]
    np.testing.assert_allclose(
        record.jacobian(BOX_JENKINS, regressors).T, (innovations - nudged) / 1e-7, atol=1e-3
    )


def test_fast_switching_with_offsets_and_gaps():
    log, truth = box_jenkins(4000, dwell=20)
    log.iloc[1000:1010] = np.nan
    log = (log * [10, 1] + [50, 0]).drop(log.index[2000:2100])
    found = ie.identify_switched(log, output="y", nc=1, nd=1, modes=2, method="markov")
    wanted = BOX_JENKINS * [1, 1, 0.1, 0.1, 1, 1]
    wanted = np.insert(wanted, 4, -50 * wanted[:, 2:4].sum(axis=1), axis=1)
    assert np.abs((found.parameters - wanted) / found.standard_errors).max(axis=None) < 4
    np.testing.assert_allclose(found.parameters.iloc[:, :4], wanted[:, :4], atol=0.015)
    assert (found.labels == truth.loc[log.index]).mean() > 0.98
    assert not found.notes


def test_a_slow_plant_on_which_the_recursion_stalls_is_still_identified():
    random = np.random.default_rng(0)
    u = np.repeat(random.normal(size=20), 50)
    y = lfilter([0, 0.001], np.poly([0.98, 0.95]), u) + random.normal(0, 0.1, 1000)
    with pytest.warns(UserWarning, match="Gauss-Newton"):
        found = ie.identify_switched(pd.DataFrame({"u": u, "y": y}), output="y", nb=1, modes=1, nc=0)
    # The true plant, started like the fit from the first two noisy outputs.
    x = list(y[:2])
    for t in range(2, 1000):
        x.append(1.93 * x[-1] - 0.931 * x[-2] + 0.001 * u[t - 1])
    assert found.noise_std[0] < np.std(y - x)
