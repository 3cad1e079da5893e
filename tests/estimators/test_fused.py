"""The fused step against the filters' own methods."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto
from tests import stock
from tests.plants import Linear

OUTLIERS = ie.GaussianMixture([0.9, 0.1], [0, 0.004], [0.002, 0.01])
JUMPS = ie.GaussianMixture([0.95, 0.05], [0, 0.002], [3e-4, 2e-3])
SENSORS = ("X_B", "X_E", "X_P")
CHANGES = {
    "plain": {},
    "bounds": {"bounds": {"X_G": (None, 0.1076), "X_P": (0.1094, None), "profit": (None, 200)}},
    "sensors": {"measurement_noise": dict.fromkeys(SENSORS, OUTLIERS), "bounds": {"X_G": (None, 0.1076)}},
    "everything": {
        "measurement_noise": dict.fromkeys(SENSORS, OUTLIERS),
        "process_noise": {f"X_{j}": JUMPS for j in "ABCEGP"},
    },
}


@pytest.fixture(scope="module", params=["ekf", *CHANGES])
def pair(request):
    m = williams_otto.build(parameters=["a1"])
    options = williams_otto.estimator_options(m.fs.plant) | CHANGES.get(request.param, {})
    m.fs.fast, m.fs.general = (
        (ie.EKF if request.param == "ekf" else ie.AGSEKF)(plant=m.fs.plant, **options) for _ in "ab"
    )
    m.fs.general.session().estimator.fused = None
    return m.fs.fast, m.fs.general


@settings(max_examples=2)
@given(seed=st.integers(1, 1000))
def test_gives_the_general_result(pair, seed):
    fast, general = pair
    log = ie.simulate(
        fast.config.plant, steps=150, measurement_noise=dict.fromkeys(SENSORS, OUTLIERS), seed=seed
    ).log
    random = np.random.default_rng(seed)
    log[list(SENSORS)] = log[list(SENSORS)].mask(random.random((151, 3)) < 0.2)
    log = log[random.random(151) < 0.9]
    ours, theirs = fast.run(log), general.run(log)
    outputs = list(fast.session().places)
    assert ours.status.tolist() == theirs.status.tolist()
    assert ((ours.mean - theirs.mean) / theirs.std)[outputs].abs().max().max() < 1e-5
    np.testing.assert_allclose(ours.std, theirs.std, rtol=1e-5)
    assert not ours.std.equals(theirs.std), "the fused step was never taken"


def test_takes_rows_with_gaps_too(monkeypatch):
    m, log = Linear.build(), Linear.log(rows=100)
    assert log.isna().any(axis=1).sum() > 10
    m.filter = ie.EKF(plant=m.plant, **Linear.options())
    monkeypatch.delattr(type(m.filter.session().estimator), "propagate")
    assert m.filter.run(log).ok.all()


@pytest.mark.parametrize(
    ("case", "sizes", "options"),
    [("pfr", {"cells": 4}, {}), ("gravity_tank", {}, {"process_noise": {}})],
    ids=["twenty states", "curved states"],
)
def test_gives_the_general_result_on_a_stock_plant(case, sizes, options):
    m, plant, step = stock.load(case, **sizes)
    noise = {tag: 1e-4 if tag == "volume" else 0.05 for tag in plant.config.measured}
    log = ie.simulate(plant, inputs=step, steps=60, measurement_noise=noise, seed=0).log
    options = options | {"measurement_noise": noise}
    m.fs.fast, m.fs.general = (ie.AGSEKF(plant=plant, **options) for _ in "ab")
    m.fs.general.session().estimator.fused = None
    ours, theirs = m.fs.fast.run(log), m.fs.general.run(log)
    assert ((ours.mean - theirs.mean) / theirs.std)[list(noise)].abs().max().max() < 1e-5
    np.testing.assert_allclose(ours.std, theirs.std, rtol=1e-5)
    assert not ours.std.equals(theirs.std), "the fused step was never taken"


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_machine_code_gives_the_very_same_result():
    m, log = Linear.build(), Linear.log(rows=400)
    m.filter = ie.AGSEKF(plant=m.plant, bounds={"c": (-0.4, None)}, **Linear.options())
    interpreted = m.filter.run(log)
    fused = m.filter.session().estimator.fused
    fused.expect(10**6)
    assert fused.is_native
    assert m.filter.run(log).to_frame().equals(interpreted.to_frame())


def test_many_rows_at_once_leave_the_same_state_as_one_by_one():
    m, log = Linear.build(), Linear.log(rows=700)
    log.iloc[400, 0] = 9999
    m.filter = ie.EKF(plant=m.plant, **Linear.options())
    at_once, runner = m.filter.run(log), m.filter.session().runner
    state = runner.state
    assert m.filter.session().run(log, None, observer=lambda _: None).to_frame().equals(at_once.to_frame())
    assert runner.state[3:] == state[3:]
    assert "y1" in at_once.status.iloc[400]
