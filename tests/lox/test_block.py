"""The NeuralLOX block, and what it gets from the code that all estimators share."""

import numpy as np
import pandas as pd
import pytest

import idaes_estim as ie
from idaes_estim.flowsheets import bioreactor
from idaes_estim.model.compiled import CompiledModel


@pytest.fixture
def block(reactor, stored):
    reactor.fs.lox = ie.NeuralLOX(plant=reactor.fs.plant, network=stored)
    yield reactor.fs.lox
    reactor.fs.del_component("lox")


def step(block, log, k, **options):
    return block.step(u_prev={"u": log["u"].iloc[k - 1]}, **{"y": {"x1": log["x1"].iloc[k]}} | options)


def test_it_gives_the_networks_estimates_and_never_integrates(block, network, run, monkeypatch):
    block.reset()
    block.session()
    monkeypatch.delattr(CompiledModel, "_advance")
    estimates, alone = block.run(run.log), network.run(run.log)
    pd.testing.assert_frame_equal(estimates.to_frame(), alone.to_frame())


def test_other_components_come_from_the_placed_state(block, run):
    block.run(run.log.iloc[:200])
    estimate = step(block, run.log, 200)
    x1, x2 = estimate["x1"], estimate["x2"]
    assert estimate["growth"] == pytest.approx(x1 * x2 / (x1 + x2), rel=1e-6)
    assert 0.2 < estimate.std("growth") / estimate.std("x2") < 1
    point, cov = block.session().estimator.to_gaussian(estimate.belief)
    stds = np.sqrt(cov.diagonal()) * point.chart.scale
    assert sorted(stds) == pytest.approx(sorted([estimate.std("x1"), estimate.std("x2")]), rel=1e-3)


def test_a_spike_is_screened_out_and_a_lasting_step_is_followed(block, run):
    log = run.log.iloc[:300].copy()
    log.iloc[150, 1] += 0.01
    log.iloc[250:, 1] += 0.005
    estimates = block.run(log)
    assert estimates.status.iloc[150] == "ok; x1: wild value, set aside"
    assert (estimates.mean - run.truth)["x2"].iloc[150:250].abs().max() < 4e-4
    assert estimates.innovations["x1"].iloc[260:].notna().all()
    assert (estimates.status.iloc[260:] != "ok").all()


def test_a_late_sample_gives_what_it_would_have_on_time(block, run):
    on_time = block.run(run.log.iloc[:131]).mean["x2"].iloc[-1]
    log = run.log.iloc[:130].copy()
    log.iloc[120, 1] = np.nan
    block.run(log)
    estimate = step(block, run.log, 130, late={"x1": (log.index[120], run.log["x1"].iloc[120])})
    assert estimate["x2"] == pytest.approx(on_time, rel=1e-12)


def test_a_checkpoint_goes_on_exactly(block, run, tmp_path):
    block.run(run.log.iloc[:100])
    block.save(tmp_path / "state.npz")
    expected = step(block, run.log, 100)
    block.reset()
    block.load(tmp_path / "state.npz")
    resumed = step(block, run.log, 100)
    assert (dict(resumed), resumed.std("x2"), resumed.status) == (dict(expected), expected.std("x2"), "ok")


def test_it_is_compared_with_other_estimators(block, reactor, run):
    comparison = ie.compare([reactor.fs.estimator, block], runs=2, inputs=run.log[["u"]].iloc[:200], skip=100)
    assert "Neural LOX" in repr(comparison)
    assert 0 < comparison.errors["rmse"].max() < 5e-4


def test_it_feeds_nmpc(block, reactor, network):
    reactor.fs.nmpc = ie.NMPC(
        plant=reactor.fs.plant,
        horizon=15,
        setpoints={"x2": 0.04},
        weights={"x2": 1e4},
        move_weights={"u": 0.5},
        bounds={"u": (0.05, 0.6)},
    )
    loop = ie.simulate(
        reactor.fs.plant,
        estimator=block,
        controller=reactor.fs.nmpc,
        steps=150,
        measurement_noise={"x1": 1e-4},
        seed=0,
    )
    assert loop.truth["x2"].iloc[-30:].to_numpy() == pytest.approx(0.04, abs=3e-4)
    with pytest.raises(ie.EstimationError, match="no flowsheet"):
        reactor.fs.nmpc.step(network.step(u_prev={"u": 0.3}, y={"x1": 0.07}))
    reactor.fs.del_component("nmpc")


def test_another_sample_time_is_refused_in_a_log_and_in_a_step(block, run):
    with pytest.raises(ie.LogError, match=r"rows are 0\.1 apart"):
        block.run(run.log.iloc[::2])
    with pytest.raises(ie.LogError, match=r"cannot step by 0\.075"):
        step(block, run.log, 1, dt=0.075)
    assert step(block, run.log, 1, dt=0.15).time == pytest.approx(0.15)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        ({"measured": ["x2"]}, {}, "other tags: it has measured x1, not x2"),
        ({"parameters": ["mu"]}, {}, "other tags: it has no mu"),
        ({}, {"measurement_noise": {"x1": 1e-4}}, "measurement_noise: a network has learned"),
        ({}, {"network": None}, "give `network`"),
        ({}, {"network": "absent.npz"}, "cannot be read"),
    ],
)
def test_options_that_do_not_fit_are_refused(network, build, options, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.NeuralLOX(plant=bioreactor.build(**build).fs.plant, **{"network": network} | options)


def test_a_plant_with_another_sample_time_or_unit_is_refused(network, run):
    fs = bioreactor.build_flowsheet().fs
    tags = {"inputs": {"u": fs.dilution}, "measured": {"x1": fs.biomass}}
    fs.slow = ie.PlantModel(**tags, sample_time=0.1)
    with pytest.raises(ie.EstimationError, match=r"sample time of 0\.05, and the plant's is 0\.1"):
        ie.NeuralLOX(plant=fs.slow, network=network)
    fs.daily = ie.PlantModel(**tags, sample_time=0.05, units={"u": "1/day"})
    fs.lox = ie.NeuralLOX(plant=fs.daily, network=network)
    with pytest.raises(ie.EstimationError, match="trained with u in"):
        fs.lox.run(run.log)
