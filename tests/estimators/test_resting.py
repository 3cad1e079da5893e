"""A state that comes to rest on its bound, as oxygen does in an anoxic tank."""

import numpy as np
import pytest

import idaes_estim as ie
from tests.plants import ode


@pytest.mark.parametrize("true_noise", [{"x": 0.01}, {}], ids=["clipped noise", "no noise"])
def test_ags_ekf_is_no_worse_than_the_ekf(true_noise):
    m = ode({"x": 1.0}, lambda v: {"x": -v["x"] / 2}, measured=["x"], bounds=(0, None), sample_time=0.1)
    sensor = {"measurement_noise": {"x": 0.1}}
    options = {"plant": m.plant, "prior": {"x": ie.Gaussian(1, 0.3)}, "process_noise": {"x": 0.01}} | sensor
    m.ekf, m.ags = ie.EKF(**options), ie.AGSEKF(**options)
    runs = [
        ie.simulate(m.plant, steps=400, process_noise=true_noise, seed=seed, **sensor) for seed in range(6)
    ]
    ekf, ags = (np.array([block.run(run.log).mean["x"] for run in runs]) for block in (m.ekf, m.ags))
    truth = np.array([run.truth["x"] for run in runs])
    assert ekf.min() < 0 <= ags.min()
    assert np.mean((ags - truth) ** 2) <= np.mean((ekf - truth) ** 2)
