"""Error codes in the places where no sensor's screening looks."""

import numpy as np
import pytest

import idaes_estim as ie
from idaes_estim.studies.switched_examples import three_regimes
from tests.plants import random_walk


@pytest.mark.parametrize("code", [1e30, -3.4e38])
def test_an_overflow_in_an_input_is_set_aside(code):
    m = random_walk()
    m.ekf = ie.EKF(plant=m.plant, process_noise={"x": 0.01}, measurement_noise={"x": 0.1})
    log = ie.simulate(m.plant, inputs={"u": 0.1}, steps=20, measurement_noise={"x": 0.1}, seed=0).log
    clean = m.ekf.run(log)
    log.loc[5, "u"] = code
    spoilt = m.ekf.run(log)
    assert spoilt.status[6] == "ok; u: error code, set aside"
    assert np.allclose(spoilt.mean["x"], clean.mean["x"])


@pytest.mark.parametrize("tag", ["y", "u"])
def test_identification_takes_a_code_as_missing(tag):
    coded, missing = three_regimes(rows=300)[0], three_regimes(rows=300)[0]
    coded.loc[coded.index[100], tag], missing.loc[coded.index[100], tag] = 9999, np.nan
    found = ie.identify_switched(missing, output="y", modes=1)
    with pytest.warns(UserWarning, match=f"'{tag}' is far outside"):
        assert np.allclose(ie.identify_switched(coded, output="y", modes=1).parameters, found.parameters)
    with pytest.warns(UserWarning, match=f"{tag}: error codes"):
        assert found.predict(coded).mean.equals(found.predict(missing).mean)

    sensors = found.soft_sensor(adapt=True), found.soft_sensor(adapt=True)
    with pytest.warns(UserWarning, match="error codes"):
        for sensor, log in zip(sensors, (coded, missing), strict=True):
            for u, y in zip(log["u"], log["y"].iloc[1:], strict=False):
                sensor.step(u_prev={"u": u}, y={"y": y})
    assert sensors[0].identified.parameters.equals(sensors[1].identified.parameters)
