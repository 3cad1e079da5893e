"""Many rows in one loop, one row in one call, and `predict` with `correct` are all the same filter."""

import gc
import weakref

import numpy as np
import pytest

import idaes_estim as ie
from idaes_estim.estimators.ekf import ExtendedKalmanFilter
from idaes_estim.flowsheets import williams_otto
from idaes_estim.runtime.runner import Runner
from tests import stock
from tests.plants import Linear

OUTLIERS = ie.GaussianMixture([0.9, 0.1], [0, 0.004], [0.002, 0.01])
JUMPS = ie.GaussianMixture([0.95, 0.05], [0, 0.002], [3e-4, 2e-3])
SENSORS = ["X_B", "X_E", "X_P"]
CHANGES = {
    "ekf": {},
    "bounds": {"bounds": {"X_G": (None, 0.1076), "X_P": (0.1094, None), "profit": (None, 200)}},
    "sensors": {"measurement_noise": dict.fromkeys(SENSORS, OUTLIERS), "bounds": {"X_G": (None, 0.1076)}},
    "everything": {
        "measurement_noise": dict.fromkeys(SENSORS, OUTLIERS),
        "process_noise": {f"X_{j}": JUMPS for j in "ABCEGP"},
    },
}


def check_all_three_ways(block, log, monkeypatch):
    session, batched, run_batch = block.session(), [], Runner._run_batch

    def counted(*arguments):
        batched.append(run_batch(*arguments))
        return batched[-1]

    monkeypatch.setattr(Runner, "_run_batch", counted)
    at_once, state = session.run(log, None), session.runner.state
    assert sum(batched) > 0
    by_row = session.run(log, None, observer=lambda _: None)
    assert by_row.to_frame().equals(at_once.to_frame())
    assert by_row.innovations.equals(at_once.innovations)
    assert repr(session.runner.state[1:7]) == repr(state[1:7])
    monkeypatch.setattr(ExtendedKalmanFilter, "takes_whole_steps", False)
    by_halves = block.new_session().run(log, None)
    assert by_halves.status.equals(at_once.status)
    np.testing.assert_allclose(by_halves.mean, at_once.mean, rtol=1e-9)
    np.testing.assert_allclose(by_halves.std, at_once.std, rtol=1e-7)
    return at_once


@pytest.fixture(scope="module")
def reactor():
    plant = williams_otto.build(parameters=["a1"]).fs.plant
    log = ie.simulate(plant, steps=300, measurement_noise=dict.fromkeys(SENSORS, OUTLIERS), seed=1).log
    random = np.random.default_rng(1)
    log[SENSORS] = log[SENSORS].mask(random.random((301, 3)) < 0.2)
    return plant, log[random.random(301) < 0.9]


@pytest.mark.parametrize("name", CHANGES)
def test_with_gaps_bounds_and_mixtures(reactor, name, monkeypatch):
    plant, log = reactor
    kind = ie.EKF if name == "ekf" else ie.AGSEKF
    block = kind(plant=plant, **williams_otto.estimator_options(plant) | CHANGES[name])
    block.construct()
    check_all_three_ways(block, log, monkeypatch)


@pytest.mark.parametrize("case", ["gas_tank", "gas_blowdown"])
def test_with_algebraic_loops_curved_states_and_jumps(case, monkeypatch):
    m, plant, step = stock.load(case)
    response = stock.reference(case)[1]
    noise = (0.02 * (response.max() - response.min())).to_dict()
    log = ie.simulate(plant, inputs=step, steps=30, measurement_noise=noise, seed=0).log
    m.filter = ie.AGSEKF(plant=plant, measurement_noise=noise)
    monkeypatch.setattr("idaes_estim.runtime.runner._FEWEST_IN_A_BATCH", 0)
    check_all_three_ways(m.filter, log, monkeypatch)


def test_no_check_is_skipped(monkeypatch):
    m, log = Linear.build(), Linear.log(rows=900)
    log.iloc[200, 0], log.iloc[300, 0], log.iloc[400:430, 0] = 9999, 30.0, 0.123
    log.iloc[600:, 0] += np.tile([0.25, -0.25], 150)
    m.filter = ie.EKF(plant=m.plant, valid_range={"y1": (-50, 50)}, **Linear.options())
    status = check_all_three_ways(m.filter, log, monkeypatch).status
    assert "y1: out of range" in status.iloc[200] and "y1: wild" in status.iloc[300]
    assert "y1: frozen" in status.iloc[429]
    assert status.iloc[600:].str.contains("y1").any()


def test_a_subclass_keeps_its_own_correction():
    class Deaf(ExtendedKalmanFilter):
        def correct(self, belief, y):
            return belief

    m, log = Linear.build(), Linear.log(rows=250)
    m.deaf = ie.EstimatorBlock(method=Deaf, plant=m.plant, screening=False, **Linear.options())
    m.filter = ie.EKF(plant=m.plant, **Linear.options())
    unread = m.filter.run(log.assign(y1=np.nan, y2=np.nan))
    np.testing.assert_allclose(m.deaf.run(log).std, unread.std, rtol=1e-9)


def test_what_a_long_loop_keeps_of_a_row_does_not_hold_its_covariance():
    m = Linear.build()
    m.filter = ie.EKF(plant=m.plant, measurement_noise={"y1": 0.1, "y2": 0.1})
    record = m.filter.step(u_prev=dict.fromkeys(m.plant.config.inputs, 0.0), y={}).record
    packed, kept = weakref.ref(record.belief.cov.base), record.for_track()
    np.testing.assert_array_equal(kept.std, record.std)
    m.filter.reset()
    del record
    gc.collect()
    assert packed() is None
