"""An estimator written from public names alone, which holds a root and never a covariance."""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from idaes.core.util.exceptions import ConfigurationError
from scipy import sparse

import idaes_estim as ie
from tests.plants import Linear


@ie.stored_as("test root")
@dataclass(frozen=True)
class Root:
    point: ie.Point
    root: np.ndarray


class Potter(ie.Estimator):
    def __init__(self, model, setting, tolerance=1e-8):
        super().__init__(model, setting)
        self.tolerance = np.full(len(model.start.x), tolerance)

    def from_factor(self, point, root):
        return Root(point, np.linalg.qr(sparse.csr_array(root).toarray().T, mode="r").T)

    def to_factor(self, belief):
        return belief.point, belief.root

    def predict(self, belief, u, dt):
        point, F = self.model.linearize_step(belief.point, u, dt, self.tolerance)
        noise = self.process_noise.loading(point) @ self.process_noise.distribution.root
        return self.from_factor(
            point, np.hstack([F @ belief.root, noise * (dt / self.model.sample_time) ** 0.5])
        )

    def correct(self, belief, y):
        point, root = belief.point, belief.root
        for i in np.flatnonzero(~np.isnan(y)):
            point, values, H = self.model.tags.readout.linearize(point)
            a, r = H[i] @ root, self.sensor_std[i] ** 2
            gain = root @ a / (a @ a + r)
            point = point.moved_to(point.x + gain * (y[i] - values[i]))
            root = root - np.outer(gain, a) / (1 + (r / (a @ a + r)) ** 0.5)
        return Root(point, root)


@pytest.fixture
def m():
    m = Linear.build()
    m.own = ie.EstimatorBlock(plant=m.plant, method=Potter, **Linear.options())
    m.ekf = ie.EKF(plant=m.plant, **Linear.options())
    return m


def test_it_is_screened_inflated_and_smoothed_as_the_ekf_is(m):
    log = Linear.log(rows=70)
    log.loc[log.index[10], "y1"] = 50.0
    log.loc[log.index[35:], "u"] += 0.5
    log = log.assign(y2_age=np.where(np.arange(70) == 20, log.index[20] - log.index[17], 0.0))
    log.loc[log.index[[17, 20]], "y2"] = np.nan, Linear.log(rows=70)["y2"].ffill().iloc[17]
    for action in ("smooth", "run"):
        own, ekf = (getattr(block, action)(log) for block in (m.own, m.ekf))
        assert own.status.tolist() == ekf.status.tolist()
        assert np.allclose(own.mean, ekf.mean, atol=2e-3) and np.allclose(own.std, ekf.std, rtol=0.02)
    assert all(own.status.str.contains(word).any() for word in ("set aside", "inflated", "late"))


def test_it_is_saved_and_cloned(m, tmp_path):
    log = Linear.log(rows=20)
    whole = m.own.run(log).mean.iloc[10:]
    m.own.run(log.iloc[:10])
    m.own.save(tmp_path / "state.npz")
    twin = m.clone()
    m.own.reset()
    m.own.load(tmp_path / "state.npz")
    for block in (m.own, twin.own):
        pd.testing.assert_frame_equal(block.run(log, resume=True).mean, whole, check_exact=True)
    with pytest.warns(UserWarning, match="saved by Potter"):
        m.ekf.load(tmp_path / "state.npz")
    assert np.allclose(m.ekf.run(log, resume=True).mean, whole, atol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_is_compared_in_a_worker(m):
    inputs = pd.DataFrame({"u": [1.0]}, [0.0])
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        result = ie.compare([m.ekf, Potter, "enkf"], inputs=inputs, steps=15, runs=2, executor=pool)
    assert np.allclose(result.summary["mse_ratio"][["Potter", "EnKF"]], 1.0, atol=0.01)
    assert result.summary["bounds"].tolist() == ["ignored", "ignored", "used"]


def test_it_feeds_a_controller(m):
    m.nmpc = ie.NMPC(plant=m.plant, horizon=8, setpoints={"a": 0.5}, manipulated={"u": (-3, 3)})
    loop = ie.simulate(m.plant, steps=25, estimator=m.own, controller=m.nmpc)
    assert loop.control.ok.all() and loop.truth["a"].iloc[-1] == pytest.approx(0.5, abs=0.02)


class InPlace(Potter):
    def correct(self, belief, y):
        belief.root[:] *= 0.5
        return belief


class Random(Potter):
    def correct(self, belief, y):
        return Root(belief.point, belief.root * np.random.default_rng().random())


class Unstored(Potter):
    def from_factor(self, point, root):
        return type("Plain", (Root,), {})(point, root)


class Meaningless(ie.Estimator):
    predict = correct = Potter.correct


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": InPlace}, "InPlace.correct must leave its belief"),
        ({"method": Random}, "two results for one belief"),
        ({"method": Unstored}, "stored_as"),
        ({"method": Meaningless}, "to_gaussian or to_factor"),
        ({"method": ie.Estimator}, "must have a method correct"),
        ({"method": "ekf"}, "subclass of ie.Estimator"),
        ({"method": Potter, "options": {"gain": 1}}, "gain"),
    ],
)
def test_a_broken_contract_is_refused_by_name(m, options, message):
    with pytest.raises((ie.EstimationError, ConfigurationError), match=message):
        m.broken = ie.EstimatorBlock(plant=m.plant, **Linear.options(), **options)
        m.broken.step(u_prev={"u": 0.0}, y={})


class Fragile(ie.Estimator):
    """It spoils its covariance while the input is above 5."""

    def __init__(self, model, setting, spoil=np.negative):
        super().__init__(model, setting)
        self.spoil = spoil

    def from_gaussian(self, point, cov):
        return point, cov

    def to_gaussian(self, belief):
        return belief

    def predict(self, belief, u, dt):
        return self.model.step(belief[0], u, dt), self.spoil(belief[1]) if u[0] > 5 else belief[1]

    def correct(self, belief, y):
        return belief


@pytest.mark.parametrize(
    ("spoil", "reason"), [(np.negative, "negative variance"), (lambda P: np.linalg.inv(0 * P), "Singular")]
)
def test_broken_algebra_fails_its_step_alone(m, spoil, reason):
    m.fragile = ie.EstimatorBlock(plant=m.plant, method=Fragile, options={"spoil": spoil}, **Linear.options())
    steps = [m.fragile.step(u_prev=dict.fromkeys(m.plant.config.inputs, u), y={}) for u in (0, 6, 0)]
    assert [step.ok for step in steps] == [True, False, True]
    assert reason in steps[1].status
