import numpy as np
import pytest
from scipy.integrate import solve_ivp

import idaes_estim as ie
from idaes_estim.flowsheets import activated_sludge

STATES = ["x", "s", "c", "x_d", "x_b", "x_r"]
NOMINAL = [2051.21, 73.619, 1.6488, 41.948, 442.28, 5065.10]


def textbook_rates(_, state, q_i, s_i, x_i, q_r, q_p, f_k):
    x, s, c, x_d, x_b, x_r = state
    q, growth, death = q_i + q_r, 0.1824 * s * x / (300 + s), 5e-5 * x**2 / s + 1.3333e-4 * x
    J_d, J_b = (3.1563 * z * np.exp(-7.8567e-4 * z) for z in (x_d, x_b))
    return [
        0.5948 * growth - death + (q_i * x_i + q_r * x_r - q * x) / 2000,
        -growth + 0.2 * death + q_i * (s_i - s) / 2000,
        0.7 * f_k * (8 - c) - 1e-4 * growth - q * c / 2000,
        ((q_i - q_p) * (x_b - x_d) / 1500 - J_d) / 2,
        (q * (x - x_b) / 1500 + J_d - J_b) / 1.5,
        ((q_r + q_p) * (x_b - x_r) / 1500 + J_b) / 0.5,
    ]


@pytest.fixture(scope="module")
def m():
    return activated_sludge.build()


@pytest.mark.parametrize(
    ("inputs", "steps", "expected"),
    [
        ({}, 0, NOMINAL),
        ({"s_i": 402.6}, 2000, [2195.67, 77.260, 1.6471, 46.576, 489.47, 5419.30]),
        ({"q_i": 550}, 2000, [2026.93, 81.322, 1.5700, 49.352, 473.44, 5302.29]),
    ],
)
def test_steady_states(m, inputs, steps, expected):
    truth = ie.simulate(m.fs.plant, inputs=inputs, steps=steps).truth
    assert truth[STATES].iloc[-1].to_numpy() == pytest.approx(expected, rel=4e-5)


def test_a_step_in_every_input_follows_the_textbook_equations(m):
    inputs = {"q_i": 600, "s_i": 300, "x_i": 120, "q_r": 420, "q_p": 35, "f_k": 0.6}
    truth = ie.simulate(m.fs.plant, inputs=inputs, steps=20).truth[STATES]
    expected = solve_ivp(
        textbook_rates, (0, 10), truth.iloc[0], t_eval=truth.index, args=tuple(inputs.values()), rtol=1e-10
    )
    assert truth.to_numpy() == pytest.approx(expected.y.T, rel=1e-5)


def test_finds_an_unknown_influent(m):
    noise = m.fs.estimator.config.measurement_noise
    run = ie.simulate(m.fs.plant, inputs={"s_i": 440}, steps=100, measurement_noise=noise, seed=0)
    estimates = activated_sludge.build(parameters=["s_i"]).fs.estimator.run(run.log.drop(columns="s_i"))
    assert estimates.mean["s_i"].iloc[50:].mean() == pytest.approx(440, rel=0.04)
