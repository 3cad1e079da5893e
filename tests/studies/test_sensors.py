import numpy as np
import pandas as pd
import pytest

import idaes_estim as ie
from tests.fault_plants import LAG

NOISE = {"measurement_noise": {"y": 0.01}, "process_noise": {"y": 0.01}}


@pytest.fixture(scope="module")
def m():
    m = LAG.starting_at(y=1.0).flowsheet()
    m.plant.config.time_unit = "s"
    m.estimator = ie.EKF(plant=m.plant, **NOISE)
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"y": 2}, move_weights={"u": 1})
    return m


@pytest.mark.parametrize(("every", "delay"), [(1, 0), (3, 0), (1, 2), (4, 6), (50, 0), (2, 50)])
def test_log_holds_each_result_where_it_arrives(m, every, delay):
    log = ie.simulate(m.plant, steps=20, sensors={"y": ie.Sensor(every=every, delay=delay)}).log
    taken = np.arange(0, 21 - delay, every)
    assert list(log["y"].dropna().index) == list(taken + delay)
    assert log["y"].dropna().to_numpy() == pytest.approx(1.5 - 0.5 * np.exp(-taken / 10), abs=1e-6)
    if delay:
        assert log["y_age"].dropna().to_dict() == dict.fromkeys(taken + delay, delay)
    else:
        assert "y_age" not in log


@pytest.mark.parametrize("clock", ["numbers", "minutes", "dates"])
def test_closed_loop_gives_the_estimates_that_its_log_does(m, clock):
    inputs = pd.DataFrame({"u": 1.5}, pd.Index(np.arange(31.0), name="time"))
    if clock == "minutes":
        inputs.index = inputs.index / 60
        inputs.attrs["units"] = {"time": "min"}
    elif clock == "dates":
        inputs.index = pd.date_range("2024-01-01", periods=31, freq="s", name="time")
    sensors = {"y": ie.Sensor(every=4, delay=3)}
    run = ie.simulate(
        m.plant, inputs=inputs, estimator=m.estimator, controller=m.nmpc, sensors=sensors, seed=0, **NOISE
    )
    again = m.estimator.run(run.log)
    assert run.estimates.status.str.contains("late sample applied").sum() == 7
    assert run.estimates.mean["y"].to_numpy() == pytest.approx(again.mean["y"].to_numpy(), abs=1e-7)
    assert run.estimates.std["y"].to_numpy() == pytest.approx(again.std["y"].to_numpy(), abs=1e-7)


def test_bad_sensors_are_named(m):
    with pytest.raises(ie.EstimationError, match="every is counted in samples"):
        ie.Sensor(every=0.5)
    with pytest.raises(ie.EstimationError, match="u is not measured"):
        ie.simulate(m.plant, steps=3, sensors={"u": ie.Sensor(2)})
    with pytest.raises(ie.EstimationError, match=r"y: give ie\.Sensor"):
        ie.simulate(m.plant, steps=3, sensors={"y": 10})
