import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from idaes.core.util.model_statistics import degrees_of_freedom, large_residuals_set
from pyomo.util.check_units import assert_units_consistent
from scipy.integrate import solve_ivp
from scipy.special import hyp2f1

import idaes_estim as ie
from idaes_estim.flowsheets import bioreactor

OBSERVER = bioreactor.AnalyticalObserver()
STATES = st.tuples(st.floats(0.01, 0.15), st.floats(0.005, 0.15)).map(np.array)


def rates(x, u):
    growth = x[0] * x[1] / (x[0] + x[1])
    return np.array([growth - u * x[0], u * (0.1 - x[1]) - growth])


def test_is_square_solved_and_consistent_in_units():
    m = bioreactor.build_flowsheet(samples=2)
    assert degrees_of_freedom(m) == 0
    assert not large_residuals_set(m, tol=1e-13)
    assert_units_consistent(m)


def test_follows_the_published_equations():
    run = ie.simulate(bioreactor.build().fs.plant, inputs={"u": 0.5}, steps=100, initial={"x1": 0.02})
    exact = solve_ivp(lambda t, x: rates(x, 0.5), (0, 5), [0.02, 0.03], rtol=1e-11, atol=1e-13).y[:, -1]
    assert run.truth[["x1", "x2"]].iloc[-1].to_numpy() == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("x", "transform", "input_term"),
    [
        ((0.05, 0.05), (0.0140186, 0.0076481), (-0.0158883, -0.0082234)),
        ((0.08, 0.02), (0.0245686, 0.0128453), (-0.0314712, -0.0146415)),
    ],
)
def test_analytical_observer_has_the_tabulated_values(x, transform, input_term):
    assert OBSERVER.transform(x) == pytest.approx(transform, abs=5e-8)
    assert OBSERVER.input_term(x) == pytest.approx(input_term, abs=5e-8)


@given(STATES)
def test_transform_is_the_hypergeometric_function_and_inverts(x):
    closed = x[0] / (OBSERVER.rates + 1) * hyp2f1(1, 1, OBSERVER.rates + 2, x[0] / x.sum())
    assert OBSERVER.transform(x) == pytest.approx(closed, rel=1e-9)
    assert OBSERVER.invert(closed) == pytest.approx(x, rel=1e-5)


@given(STATES, st.floats(0, 1))
def test_transform_and_input_term_solve_the_kkl_equation(x, u):
    step = 1e-5 * rates(x, u)
    change = (OBSERVER.transform(x + step) - OBSERVER.transform(x - step)) / 2e-5
    expected = -OBSERVER.rates * OBSERVER.transform(x) + x[0] + OBSERVER.input_term(x) * u
    assert change == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("dilution", "error_at_2", "settled", "without_term"),
    [
        (lambda t: 0.02 if 10 <= t < 20 else 0.08, 5e-4, 2e-9, 6e-3),
        (lambda t: 0.4 + 0.3 * np.sin(t / 2), 5e-5, 1e-9, 4e-2),
    ],
)
def test_continuous_observer_has_the_tabulated_errors(dilution, error_at_2, settled, without_term):
    def errors(weight):
        def both(t, s):
            term = weight * OBSERVER.input_term(OBSERVER.invert(s[2:])) * dilution(t)
            return np.append(rates(s[:2], dilution(t)), s[0] - OBSERVER.rates * s[2:] + term)

        times = np.append(2, np.linspace(5, 30, 251))
        path = solve_ivp(both, (0, 30), [0.05, 0.05, 0, 0], "DOP853", times, rtol=1e-10, atol=1e-13).y.T
        return np.array([OBSERVER.invert(s[2:]) - s[:2] for s in path])

    with_term = errors(1)
    assert np.linalg.norm(with_term[0]) == pytest.approx(error_at_2, rel=0.2)
    assert np.sqrt(np.mean(with_term[1:, 1] ** 2)) < settled
    assert np.sqrt(np.mean(errors(0)[1:, 1] ** 2)) == pytest.approx(without_term, rel=0.15)


def test_sampled_observer_tracks_the_substrate():
    times = 0.05 * np.arange(401)
    run = ie.simulate(
        bioreactor.build().fs.plant, inputs=pd.DataFrame({"u": 0.4 + 0.3 * np.sin(times / 2)}, times)
    )
    errors = [(OBSERVER.run(run.log, term) - run.truth)["x2"].loc[5:].abs().max() for term in (True, False)]
    assert errors[0] < 3e-5
    assert errors[1] > 1e-2
