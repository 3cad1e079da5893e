import csv

import pyomo.environ as pyo
import pytest

import idaes_estim as ie
from idaes_estim.storage import replacing
from tests.plants import random_walk


def test_users_text_stays_text(tmp_path):
    m = random_walk()
    tags = {"=1+1": m.x, r"$\cost$": m.x}
    m.other = ie.PlantModel(
        inputs={"u": m.u}, measured=tags, units={"u": "kg/s"}, sample_time=1, time_unit=pyo.units.min
    )
    m.filter = ie.EKF(plant=m.other, measurement_noise=dict.fromkeys(tags, 0.1))
    run = ie.simulate(m.other, inputs={"u": 1}, steps=5, estimator=m.filter)
    run.estimates.to_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as stream:
        assert next(csv.reader(stream))[:3] == ["time", "'=1+1", "'=1+1_std"]
    figure = run.plot(tmp_path / "out.png")
    assert [axes.get_ylabel() for axes in figure.axes] == ["=1+1", r"\$\cost\$", "u (kg/s)"]
    assert figure.axes[-1].get_xlabel() == "time (min)"
    run.to_csv(tmp_path / "log.csv")
    assert m.filter.run(ie.read_log(tmp_path / "log.csv")).mean.equals(run.estimates.mean)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert [(item.name, item.read_text()) for item in tmp_path.iterdir()] == [("out.csv", "old")]
