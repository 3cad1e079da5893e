"""Priors and bounds on variables that are not states."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.stats import truncnorm

import idaes_estim as ie
from tests import stock
from tests.plants import ode


def before_any_sample(plant, method, **options):
    block = method(plant=plant, measurement_noise=dict.fromkeys(plant.config.measured, 1.0), **options)
    block.construct()
    inputs = dict(zip(plant.config.inputs, plant.compiled.start.u, strict=True))
    found = block.run(pd.DataFrame(dict.fromkeys(plant.config.measured, np.nan) | inputs, [0.0]))
    return found.mean.iloc[0], found.std.iloc[0]


def test_a_prior_on_a_flow_that_the_state_barely_moves():
    """The vapour flow is 3.55 mol/s, and falls by 0.0295 for a kelvin. It counts as one more reading."""
    _, plant, _ = stock.load("flash_drum")
    mean, std = before_any_sample(plant, ie.EKF, prior={"vapour_flow": ie.Gaussian(4.5, 1)})
    gain = -0.0295 * 3.677**2 / (1 + (0.0295 * 3.677) ** 2)
    assert mean["temperature"] - 367.71 == pytest.approx(gain * (4.5 - 3.55), rel=0.1)
    assert std["temperature"] == pytest.approx(3.66, rel=0.01)
    with pytest.raises(ie.EstimationError, match=r"no state at which vapour_flow .* inputs"):
        before_any_sample(plant, ie.EKF, prior={"vapour_flow": ie.Gaussian(50, 1)})


@pytest.mark.parametrize(
    ("law", "bounds", "real"),
    [
        (lambda x: 1e6 * pyo.exp(-50 / x), (0, None), False),
        (lambda x: x**3, (0, None), False),
        (lambda x: 1 / (1 + pyo.exp(12 - 3 * x)), (0, 1), False),
        (lambda x: x**2, (None, 25), True),
    ],
)
def test_a_bound_that_always_holds_cuts_nothing_off(law, bounds, real):
    m = ode({"x": 4.0}, lambda v: {"x": -v["x"]}, measured=["x"], bounds=(0, None))
    m.rate = pyo.Var(m.t, bounds=bounds, initialize=0.5)
    m.law = pyo.Constraint(m.t, rule=lambda m, t: m.rate[t] == law(m.x[t]))
    mean, std = before_any_sample(m.plant, ie.AGSEKF, prior={"x": ie.Gaussian(4, 2)})
    exact = truncnorm(-2, np.inf, 4, 2)
    if real:
        assert mean["x"] < 3.5
    else:
        assert (mean["x"], std["x"]) == pytest.approx((exact.mean(), exact.std()), rel=1e-6)


@pytest.mark.parametrize("method", [ie.EKF, ie.AGSEKF, ie.GSF, ie.UKF])
def test_error_bars_hold_from_the_first_row_under_a_wide_prior(method):
    m, plant, step = stock.load("gas_tank")
    noise = {"pressure": 500, "temperature": 0.2, "co2": 0.002, "vent_flow": 0.02}
    run = ie.simulate(plant, inputs=step, steps=8, measurement_noise=noise, seed=0)
    prior = {"pressure": (4e5, 1e5), "temperature": (330, 30), "co2": (0.3, 0.2)}
    m.fs.filter = method(
        plant=plant, prior={tag: ie.Gaussian(*pair) for tag, pair in prior.items()}, measurement_noise=noise
    )
    found = m.fs.filter.run(run.log)
    assert ((found.mean - run.truth) / found.std)[list(noise)].abs().max().max() < 3.5
