"""A controller has a good move where collocation or its solver fails."""

import os
import signal
import sys
import threading
from itertools import count

import numpy as np
import pytest

import idaes_estim as ie
from idaes_estim.control import collocation
from idaes_estim.solvers.nlp import Outcome
from tests.fault_plants import (
    BATCH,
    FOUR_TANKS,
    LAG,
    POLYMERISATION,
    REACTOR,
    REACTOR_BOUNDS,
    TANK,
    Loop,
    Plant,
    controlled_column,
)


def test_a_hot_reactor_gets_full_cooling():
    m = REACTOR.flowsheet(measured=["T"], bounds=REACTOR_BOUNDS)
    limits = {"T": (None, 345), "Tc": (280, 320)}
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"T": 330}, move_weights={"Tc": 0.1}, bounds=limits)
    m.nmpc.config.offset_free = False  # These states do not follow from one another.
    m.nmpc.step({"T": 330, "C": 0.82})
    for state in ({"T": 360, "C": 0.78}, {"T": 370, "C": 0.7}):
        move = m.nmpc.step(state)
        assert move.u["Tc"] < 281
        assert "cannot be kept" in move.status
        assert move.prediction["T"].iloc[1] == pytest.approx(REACTOR.advance(state, move.u)["T"], rel=0.02)


def test_no_tank_overflows_while_another_runs_dry():
    levels = list(FOUR_TANKS.states)
    m = FOUR_TANKS.flowsheet(bounds=dict.fromkeys(levels, (0, 20)))
    m.nmpc = ie.NMPC(
        plant=m.plant,
        horizon=10,
        setpoints={"h1": 13.44, "h2": 13.17},
        move_weights={"v1": 0.1, "v2": 0.1},
        bounds={"v1": (0, 10), "v2": (0, 10)},
    )
    rows = Loop(FOUR_TANKS, m).run(60)
    assert rows["h3"].min() < 0.1
    assert rows[levels].max().max() <= 20.05
    assert rows["move_status"].str.startswith("ok").all()


def test_a_large_set_point_change_on_the_column():
    """With the reflux at its least and the distillate at its least, as do-mpc finds too."""
    plant, m = controlled_column({"x1": 0.01, "x41": 0.99})
    state = plant.states
    m.nmpc.step(state)
    move = m.nmpc.step(state, setpoints={"x1": 0.1, "x41": 0.999})
    assert move.ok
    assert move.u == pytest.approx({"L": 1.0, "V": 1.1}, abs=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"setpoints": {"y": 2}, "rate_limits": {"u": 0.8}, "control_horizon": 4},
        {"setpoints": {"y": (1.8, 2.2), "u": 1.0}, "weights": {"u": 0.01}, "move_weights": {"u": 0.1}},
        {"maximize": "y", "bounds": {"u": (0, 4), "y": (None, 1.9)}},
    ],
)
def test_shooting_finds_the_plan_that_collocation_does(options, monkeypatch):
    def plan():
        m = LAG.flowsheet()
        m.nmpc = ie.NMPC(plant=m.plant, horizon=6, **options)
        move = m.nmpc.step({"y": 1.5})
        assert move.status == "ok"
        return move.prediction["y"]

    expected = plan()
    monkeypatch.setattr(
        collocation.Collocation, "_checked", lambda _, __, found: Outcome(found.iterate, "no")
    )
    np.testing.assert_allclose(plan(), expected, atol=2e-3)


@pytest.mark.parametrize("effect", [lambda u: u**2 / 30, abs], ids=["square", "abs"])
def test_moves_off_a_start_with_no_slope(effect):
    plant = Plant(lambda v, f: {"y": (effect(v.u) - v.y) / 5}, {"y": 0.0}, {"u": 0.0})
    m = plant.flowsheet()
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"y": 0}, bounds={"u": (-30, 30)}, horizon=10)
    assert m.nmpc.step({"y": 0}).u["u"] == pytest.approx(0, abs=1e-3)
    m.nmpc.config.setpoints = {"y": 20}
    assert Loop(plant, m).run(25)["y"].iloc[-1] == pytest.approx(20, abs=0.1)


FIRST_ORDER = Plant(
    lambda v, f: {"A": -(v.T + v.T**2 / 2) * v.A, "B": v.T * v.A - 0.1 * v.B},
    {"A": 1.0, "B": 0.0},
    {"T": 1.0},
    sample_time=0.05,
)
POLYMER_OPTIONS = {
    "bounds": {"T_R": (361.15, 365.15), "T_ad": (None, 382.15), "feed": (0, 3e4)}
    | dict.fromkeys(("Tin_M", "Tin_EK"), (333.15, 373.15)),
    "move_weights": {"feed": 2e-7, "Tin_M": 0.004, "Tin_EK": 0.002},
}


@pytest.mark.parametrize(
    ("plant", "product", "options"),
    [
        (BATCH, "B", {"bounds": {"T": (298, 398)}}),
        (FIRST_ORDER, "B", {"bounds": {"T": (0.1, 5)}}),
        (POLYMERISATION, "m_P", POLYMER_OPTIONS),
    ],
    ids=["Ray's", "first order", "polymerisation"],
)
def test_a_batch_is_not_steered_to_a_steady_state(plant, product, options):
    made = []
    for settle in ({}, {"settle": False}):
        m = plant.flowsheet()
        m.nmpc = ie.NMPC(plant=m.plant, maximize=product, horizon=10, **options, **settle)
        made.append(Loop(plant, m).run(6)[product].iloc[-1])
    assert made[0] == pytest.approx(made[1], rel=1e-3)


def test_without_a_state_it_follows_the_plan_and_then_the_fallback():
    m = TANK.flowsheet(bounds={"inflow": (0, 5)})
    options = {"fallback": {"inflow": 0}, "rate_limits": {"inflow": 2}}
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"level": 9}, horizon=3, **options)
    assert m.nmpc.step({"level": 2}).u["inflow"] == pytest.approx(3)
    moves = [m.nmpc.step({"level": np.nan}) for _ in range(5)]
    assert [move.u["inflow"] for move in moves] == pytest.approx([5, 5, 3, 1, 0])
    assert not any(move.ok for move in moves)
    assert "fallback" in moves[-1].status


def test_without_a_state_or_a_fallback_a_harmful_input_is_not_held():
    m = TANK.flowsheet(bounds={"inflow": (0, 5), "level": (0, 4)})
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"level": 4}, horizon=3)
    x, move = {"level": 2.0}, m.nmpc.step({"level": 2})
    for _ in range(30):
        x, move = TANK.advance(x, move.u), m.nmpc.step({"level": np.nan})
        assert not move.ok
        assert x["level"] < 4.001


def test_the_deadline_stops_the_search_with_a_better_plan_than_holding(monkeypatch):
    """On a clock that ticks at each look, so that the test does not depend on the machine."""
    m = REACTOR.flowsheet(bounds=REACTOR_BOUNDS)
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"T": 330}, bounds={"T": (None, 345)}, horizon=5, time_limit=60)
    ticks = count()
    for module in (
        "control.nmpc",
        "control.planner",
        "control.collocation",
        "control.shooting",
        "horizon.problem",
        "solvers.ipopt",
    ):
        monkeypatch.setattr(f"idaes_estim.{module}.perf_counter", lambda: next(ticks))
    monkeypatch.setattr("idaes_estim.solvers.stagewise.perf_counter", lambda: next(ticks))
    move = m.nmpc.step({"T": 360, "C": 0.78})
    assert next(ticks) <= 63
    assert "time limit" in move.status
    assert not move.ok
    assert move.u["Tc"] < 281


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_is_not_taken_for_a_failed_solve():
    m = REACTOR.flowsheet(bounds=REACTOR_BOUNDS)
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"T": 330})
    m.nmpc.step({"T": 330, "C": 0.82})

    def solve_until_interrupted(delay):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(300):
            m.nmpc.reset()
            m.nmpc.step({"T": 330, "C": 0.82})

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in (0.02, 0.033, 0.047, 0.061):
            with pytest.raises(KeyboardInterrupt):
                solve_until_interrupted(delay)
    finally:
        signal.signal(signal.SIGINT, before)
    assert m.nmpc.step({"T": 330, "C": 0.82}).ok
