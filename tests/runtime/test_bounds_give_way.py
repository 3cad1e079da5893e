"""A bound never hides the plant."""

import numpy as np
import pytest

import idaes_estim as ie
from idaes_estim.blocks.methods import block_class
from tests.fault_plants import DISCS, TANK, Loop, Plant, misses, open_loop

BOUNDS = {"level": (0, 3), "inflow": (0, 5)}
METHODS = ["ags-ekf", "mhe", "gsf", "particle-filter", "ags-ekf-published", "enkf"]


def estimator_for(m, method, noise, **options):
    kind, own = block_class(method)
    m.estimator = kind(plant=m.plant, measurement_noise=noise, **own, **options)
    return m.estimator


@pytest.mark.parametrize(
    ("method", "screening"), [*((method, True) for method in METHODS), ("ags-ekf", False)]
)
def test_a_bound_that_model_and_sensor_pass_gives_way_and_comes_back(method, screening):
    log, truth = open_loop(TANK, [{"inflow": 3.0}] * 20 + [{"inflow": 0.0}] * 25, {"level": 0.01})
    estimates = estimator_for(
        TANK.flowsheet(bounds=BOUNDS), method, {"level": 0.01}, screening=screening
    ).run(log)
    assert misses(estimates, truth, ["level"]).max().max() < 4
    assert estimates.status[20] == "ok; level: past its bound of 3, which gave way"
    assert estimates.std["level"][20] < 0.02
    assert estimates.status.iloc[-1] == "ok"


@pytest.mark.parametrize("method", METHODS[:4])
def test_a_bound_that_only_the_sensor_passes_holds_with_error_bars_that_reach(method):
    log, truth = open_loop(TANK, [{"inflow": 1.0}] * 60, {"level": 0.01}, leak_in=1.2)
    estimates = estimator_for(TANK.flowsheet(bounds=BOUNDS), method, {"level": 0.01}).run(log)
    assert truth["level"].iloc[-1] > 4
    assert estimates.mean["level"].iloc[-1] == pytest.approx(3, abs=0.05)
    assert misses(estimates, truth, ["level"]).iloc[10:].max().max() < 4
    assert "level: held at its bound of 3" in estimates.status.iloc[-1]


def test_a_plant_that_really_stops_at_its_bound_keeps_it():
    log, _ = open_loop(TANK, [{"inflow": 3.0}] * 80, {"level": 0.0})
    log["level"] = np.minimum(log["level"], 3) + 0.01 * np.random.default_rng(0).normal(size=80)
    estimates = estimator_for(TANK.flowsheet(bounds=BOUNDS), "ags-ekf", {"level": 0.01}).run(log)
    assert (estimates.status == "ok").all()
    assert estimates.mean["level"].iloc[10:].between(2.98, 3).all()


@pytest.mark.parametrize("method", ["ags-ekf", "enkf"])
def test_a_hidden_state_that_the_model_leads_past_its_bound_is_covered(method):
    plant = Plant(
        lambda v, f: {"a": (v.u - v.a) / 5, "b": (v.a - v.b) / 10}, {"a": 1.0, "b": 1.0}, {"u": 1.0}
    )
    log, truth = open_loop(plant, [{"u": 1.0}] * 20 + [{"u": 4.0}] * 50, {"a": 0.01})
    m = plant.flowsheet(measured=["a"], bounds={"b": (0, 2)})
    estimates = estimator_for(m, method, {"a": 0.01}).run(log)
    assert estimates.std["b"].min() > 3e-4
    assert misses(estimates, truth, ["b"]).iloc[35:].max().max() < 4
    assert estimates.status.iloc[35:].str.contains("b: .* its bound of 2").all()


@pytest.mark.parametrize(
    "goal", [{"setpoints": {"level": 2.8}}, {"maximize": "level"}], ids=["set point", "most"]
)
def test_a_loop_brings_back_a_level_past_its_bound(goal):
    m = TANK.flowsheet(bounds=BOUNDS)
    estimator_for(m, "ags-ekf", {"level": 0.01})
    m.nmpc = ie.NMPC(plant=m.plant, move_weights={"inflow": 0.1}, **goal)
    loop = Loop(TANK, m, noise={"level": 0.01})
    loop.run(40)
    loop.run(3, leak_in=3.3)
    final = loop.run(140, leak_in=1.3)["level"].iloc[-1]
    assert final == pytest.approx(2.8 if "setpoints" in goal else 3, abs=0.1)


@pytest.mark.parametrize("method", ["ags-ekf", "mhe"])
def test_a_wrong_bound_does_not_collapse_a_parameter(method):
    random = np.random.default_rng(99)
    real = DISCS.starting_at(**dict(zip(DISCS.states, random.random(8) - 0.5, strict=True)))
    moves = (dict(zip(DISCS.inputs, random.uniform(-1, 1, 2), strict=True)) for _ in range(20))
    noise = dict.fromkeys(["p1", "p2", "p3"], 0.01)
    log, _ = open_loop(real, (move for move in moves for _ in range(5)), noise, seed=random, J1=2.25e-4)
    estimates = estimator_for(
        DISCS.flowsheet(measured=noise, parameters=["J1"]),
        method,
        noise,
        prior=dict.fromkeys(DISCS.states, ie.Gaussian(0, 0.5)) | {"J1": ie.Gaussian(1e-4, 1e-4)},
        process_noise={},
        bounds={"J1": (1e-5, 1e-3)} | dict.fromkeys(["w1", "w2", "w3"], (-6, 6)),
    ).run(log)
    assert abs(estimates.mean["J1"].iloc[-1] - 2.25e-4) < 4 * estimates.std["J1"].iloc[-1]
    assert estimates.status.str.contains("w[123]: past its bound of -?6").any()
