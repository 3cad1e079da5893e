"""No steady offset under a load that the model lacks: with any sensors, and through restarts."""

from pathlib import Path

import numpy as np
import pytest

import idaes_estim as ie
from tests.fault_plants import LAG, TANK, Loop, Plant

STORED = Path(__file__).parents[1] / "stored" / "controller_v1.npz"
CHAIN = Plant(
    lambda v, f: {"a": (v.u + v.upset - v.a) / 3, "y": (v.a + v.upset - v.y) / 8},
    {"a": 1.5, "y": 1.5},
    {"u": 1.5},
    {"upset": 0.0},
)


def controlled(plant=LAG, method=ie.EKF):
    m, noise = plant.flowsheet(), dict.fromkeys(plant.states, 0.01)
    m.estimator = method(plant=m.plant, measurement_noise=noise, process_noise=noise)
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"y": 2}, move_weights={"u": 1}, horizon=10)
    return m


def settled():
    loop = Loop(LAG, controlled(), noise={"y": 0.0})
    loop.run(150, upset=0.3)
    return loop


@pytest.mark.parametrize(
    ("plant", "method", "every", "delay"),
    [
        (LAG, ie.EKF, 3, 0),
        (LAG, ie.EKF, 30, 0),
        (LAG, ie.EKF, 1, 10),
        (LAG, ie.EKF, 10, 10),
        (LAG, ie.MHE, 7, 0),
        (LAG, ie.AGSEKF, 7, 3),
        (CHAIN, ie.EKF, 12, 0),
        (CHAIN, ie.EKF, 12, 5),
    ],
)
def test_no_offset_with_a_slow_or_late_sensor(plant, method, every, delay):
    """Any other sensor is read at every sample."""
    m, path, u = controlled(plant, method), [plant.states], plant.inputs
    for k in range(1, 200 + 8 * every):
        path.append(plant.advance(path[-1], u, upset=0.3))
        sampled = k % every == 0 and k > delay
        y = {tag: value for tag, value in path[k].items() if tag != "y" or (sampled and not delay)}
        late = {"y": (k - delay, path[k - delay]["y"])} if sampled and delay else {}
        u = m.nmpc.step(m.estimator.step(u_prev=u, y=y, late=late)).u
    assert max(abs(x["y"] - 2) for x in path[-40:]) < 0.01


def test_missing_samples_do_not_bump_the_plant():
    loop, random = settled(), np.random.default_rng(0)
    for missing in random.random(60) < 0.5:
        row = loop.run(1, readings={"y": np.nan} if missing else None, upset=0.3)
        assert row["y"].iloc[0] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("restart", ["refresh", "clone", "option", "bound", "file", "stored file"])
def test_a_restart_does_not_bump_the_plant(restart, tmp_path):
    loop = settled()
    if restart == "refresh":
        loop.m.plant.refresh()
    elif restart == "clone":
        loop.m = loop.m.clone().clone()
    elif restart == "option":
        loop.m.nmpc.config.horizon = 6
    elif restart == "bound":
        loop.m.u.setub(10)
    else:
        loop.m.estimator.save(tmp_path / "estimator.npz")
        loop.m.nmpc.save(tmp_path / "nmpc.npz")
        loop.m = controlled()
        loop.m.estimator.load(tmp_path / "estimator.npz")
        loop.m.nmpc.load(tmp_path / "nmpc.npz" if restart == "file" else STORED)
    assert (loop.run(30, upset=0.3)["y"] - 2).abs().max() < 0.005


def test_a_file_keeps_set_points_and_is_refused_by_another_plant(tmp_path):
    m, fresh, other = controlled(), controlled(), TANK.flowsheet()
    m.nmpc.step({"y": 1.5}, setpoints={"y": (1.4, None)})
    m.nmpc.save(tmp_path / "nmpc.npz")
    fresh.nmpc.load(tmp_path / "nmpc.npz")
    move = fresh.nmpc.step({"y": 1.5})
    assert (move.time, move.u["u"]) == pytest.approx((1, 1.5))
    other.nmpc = ie.NMPC(plant=other.plant, setpoints={"level": 2})
    with pytest.raises(ie.EstimationError, match="another plant"):
        other.nmpc.load(tmp_path / "nmpc.npz")


def test_one_jump_in_the_state_is_not_taken_for_a_lasting_load():
    peaks = []
    for offset_free in (False, True):
        loop = Loop(
            LAG.starting_at(y=2.0, u=2.0), controlled(LAG.starting_at(y=2.0, u=2.0)), noise={"y": 0.0}
        )
        loop.m.nmpc.config.offset_free = offset_free
        loop.run(30)
        loop.x["y"] += 1.0
        peaks.append(2 - loop.run(40)["y"].min())
    assert peaks[1] < peaks[0] + 0.1


def test_a_move_carries_the_estimators_doubts():
    loop = Loop(LAG, controlled(), noise={"y": 0.01})
    assert set(loop.run(30)["move_status"].iloc[-5:]) == {"ok"}
    assert loop.run(5, readings={"y": 9999.0})["move_status"].str.contains("estimate: y: .*set aside").all()
