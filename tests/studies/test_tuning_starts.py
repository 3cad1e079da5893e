"""`tune` over several batches, against SciPy's least squares on the closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

import idaes_estim as ie
from tests.plants import ode

CHARGES, RATE, TIMES = np.array([1.0, 0.5, 2.0, 3.0]), 0.3, np.arange(25.0)


def second_order(rate, charges):
    return np.asarray(charges)[:, None] / (1 + rate * np.outer(charges, TIMES))


READINGS = second_order(RATE, CHARGES) + 0.01 * np.random.default_rng(0).normal(size=(4, len(TIMES)))
LOGS = [pd.DataFrame({"A": row}, pd.Index(TIMES, name="time")) for row in READINGS]


@pytest.fixture(scope="module")
def ekf():
    m = ode(
        {"A": 1.0, "B": 0.0},
        lambda v: {"A": -v["k"] * v["A"] ** 2, "B": v["k"] * v["A"] ** 2},
        constants={"k": 0.15},
        bounds=(0, 10),
        measured=["A"],
        parameters=["k"],
    )
    m.ekf = ie.EKF(plant=m.plant, measurement_noise={"A": 0.03}, process_noise={})
    return m.ekf


def test_known_charges_give_the_least_squares_rate_and_its_interval(ekf):
    tuning = ie.tune(ekf, LOGS, starts=[{"A": charge} for charge in CHARGES])
    reference = least_squares(lambda p: (second_order(p[0], CHARGES) - READINGS).ravel(), [0.15])
    error = np.sqrt(np.mean(reference.fun**2) / (reference.jac.T @ reference.jac)[0, 0])
    assert tuning.parameters["k"] == pytest.approx(reference.x[0], abs=0.15 * error)
    assert np.ptp(tuning.interval("parameters", "k")) == pytest.approx(2 * 1.96 * error, rel=0.05)
    assert tuning.n_set_aside == 0


def test_unknown_charges_are_fitted_with_the_rate(ekf):
    tuning = ie.tune(ekf, LOGS, starts=[{"A": 1.0}, {"A": None}, {"A": ie.Gaussian(1.5, 0.5)}, {"A": None}])
    reference = least_squares(lambda p: (second_order(p[0], [1, *p[1:]]) - READINGS).ravel(), [0.15, 1, 1, 1])
    assert tuning.parameters["k"] == pytest.approx(reference.x[0], rel=1e-3)
    assert [start["A"] for start in tuning.starts] == pytest.approx([1, *reference.x[1:]], rel=2e-3)
    low, high = tuning.interval("starts", "A in log 4")
    assert low < reference.x[3] < high < low + 0.05


def test_a_parameter_may_be_each_runs_own(ekf):
    tuning = ie.tune(ekf, LOGS[2:], starts=[{"A": charge, "k": None} for charge in CHARGES[2:]])
    assert not tuning.parameters
    assert [start["k"] for start in tuning.starts] == pytest.approx([RATE] * 2, rel=0.02)


@pytest.mark.parametrize(
    "starts, message",
    [
        ([{"A": 1}], "each of the 2 logs, not 1"),
        ({"A": 1}, "each of the 2 logs, not a dict"),
        ([{}, {"C": 1}], "log 2: 'C' is neither"),
        ([{"A": -1}, {}], "log 1: A is -1, outside"),
        ([{"A": np.nan}, {}], "log 1: A: give a number"),
    ],
)
def test_bad_starts_are_refused(ekf, starts, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.tune(ekf, LOGS[:2], starts=starts)
