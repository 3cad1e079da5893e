import numpy as np
import pytest
from scipy.integrate import solve_ivp

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto_plant

MASSES = ["m_A", "m_B", "m_C", "m_E", "m_P", "m_G"]
PUBLISHED = [3.27, 7.47, 1.12, 9.81, 1.69, 0.22]


def textbook_rates(_, masses, F_A, F_B, mu, T, eta):
    A, B, C, E, P, G = masses / masses.sum()
    k = np.array([5.9755e9, 2.5962e12, 9.6283e15]) * np.exp(-np.array([12000, 15000, 20000]) / T)
    R1, R2, R3 = k * masses.sum() * [A * B, B * C, C * P]
    return [
        F_A - eta * mu * A - R1,
        F_B - eta * mu * B - R1 - R2,
        -eta * mu * C + 2 * R1 - 2 * R2 - R3,
        -eta * mu * E + 2 * R2,
        0.1 * (1 - eta) * mu * E - mu * P + R2 - 0.5 * R3,
        -mu * G + 1.5 * R3,
    ]


@pytest.fixture(scope="module")
def m():
    return williams_otto_plant.build()


def test_starts_at_the_published_steady_state(m):
    truth = ie.simulate(m.fs.plant, steps=10).truth.iloc[-1]
    assert truth[MASSES].to_numpy() == pytest.approx(PUBLISHED, abs=0.01)
    assert truth[["F_P", "F_G"]].to_numpy() == pytest.approx([3.9016, 1.2234], abs=1e-4)
    assert truth[["F_P", "F_G", "F_purge"]].sum() == pytest.approx(30)


def test_start_up_reaches_the_published_state_in_100_hours(m):
    start = dict(zip(MASSES, [10, 1, 0, 0, 0, 0], strict=True))
    truth = ie.simulate(m.fs.plant, initial=start, steps=1000).truth
    assert truth[MASSES].iloc[-1].round(2).tolist() == PUBLISHED


def test_a_step_in_every_input_follows_the_textbook_equations(m):
    inputs = {"F_A": 11, "F_B": 19, "mu": 110, "T": 590, "eta": 0.25}
    truth = ie.simulate(m.fs.plant, inputs=inputs, steps=20).truth[MASSES]
    expected = solve_ivp(
        textbook_rates,
        (0, 2),
        truth.iloc[0],
        "LSODA",
        truth.index,
        args=tuple(inputs.values()),
        rtol=1e-10,
        atol=1e-10,
    )
    assert truth.to_numpy() == pytest.approx(expected.y.T, rel=1e-5)


def test_finds_a_wrong_rate_constant():
    actual = williams_otto_plant.build()
    factor = actual.fs.reactions.factor[3]
    factor.fix(1.25 * factor.value)
    noise = actual.fs.estimator.config.measurement_noise
    run = ie.simulate(actual.fs.plant, steps=100, measurement_noise=noise, seed=0)
    estimates = williams_otto_plant.build(parameters=["a3"]).fs.estimator.run(run.log)
    assert estimates.mean["a3"].iloc[-1] == pytest.approx(1.25 * 9.6283e15, rel=0.05)
