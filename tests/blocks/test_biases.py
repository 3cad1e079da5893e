import numpy as np
import pytest

import idaes_estim as ie
from tests.plants import ode, random_walk


def tank(**plant):
    return ode(
        {"x": 2.0}, lambda v: {"x": 0.2 * (v["u"] - v["x"])}, inputs={"u": 2.0}, measured=["x"], **plant
    )


def biased_log(bias=0.7):
    run = ie.simulate(tank().plant, inputs={"u": 3.0}, steps=80, measurement_noise={"x": 0.1}, seed=0)
    return run.log.assign(x=run.log["x"] + bias), run.truth


@pytest.mark.parametrize("method", [ie.EKF, ie.AGSEKF, ie.UKF, ie.GSF])
def test_matches_the_kalman_filter_with_the_bias_as_a_state(method):
    m, (log, truth) = tank(biases=["x"]), biased_log()
    m.filter = method(
        plant=m.plant,
        prior={"x": ie.Gaussian(2, 0.5)},
        process_noise={"x": 0.01, "x_bias": 0.002},
        measurement_noise={"x": 0.1},
    )
    estimates = m.filter.run(log)
    mean, cov, F = np.array([2.0, 0.0]), np.diag([0.25, 1.0]), np.diag([np.exp(-0.2), 1.0])
    for k, y in enumerate(log["x"]):
        if k:
            mean, cov = F @ mean + [3 * (1 - F[0, 0]), 0], F @ cov @ F.T + np.diag([0.01, 0.002]) ** 2
        gain = cov.sum(axis=1) / (cov.sum() + 0.01)
        mean, cov = mean + gain * (y - mean.sum()), cov - np.outer(gain, cov.sum(axis=0))
    tags = ["x_unbiased", "x_bias", "x"]
    assert estimates.mean[tags].iloc[-1].tolist() == pytest.approx([*mean, mean.sum()], abs=1e-4)
    assert estimates.std[tags].iloc[-1].tolist() == pytest.approx(
        np.sqrt([*cov.diagonal(), cov.sum()]), rel=1e-3
    )
    assert mean == pytest.approx([truth["x"].iloc[-1], 0.7], abs=0.05)
    assert m.plant.n_states == 1


def test_bounds_and_the_flowsheet_get_the_true_value():
    m = tank(biases="x", bounds=(0, 3.2))
    m.filter = ie.AGSEKF(
        plant=m.plant, measurement_noise={"x": 0.1}, bounds={"x": (None, 3.1), "x_bias": (0, 2)}
    )
    m.filter.run(biased_log()[0])
    estimate = m.filter.step(u_prev={}, y={})
    estimate.to_flowsheet()
    assert [estimate["x"], estimate["x_unbiased"]] == pytest.approx([3.7, 3.0], abs=0.05)
    assert [m.x[0].value, estimate[m.x]] == pytest.approx([estimate["x_unbiased"]] * 2)


def test_a_bias_can_be_simulated():
    run = ie.simulate(tank(biases=["x"]).plant, steps=3, initial={"x_bias": 0.5})
    assert run.truth[["x", "x_unbiased"]].iloc[-1].tolist() == pytest.approx([2.5, 2.0])


def test_only_a_sensor_has_a_bias():
    with pytest.raises(ie.EstimationError, match="biases: 'u' is not measured"):
        random_walk(biases=["u"])
