"""What an operator changes while the loop runs, and the reasons that a move gives."""

import io
import shutil

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import idaes_estim as ie
from idaes_estim.control import collocation
from idaes_estim.solvers.nlp import Outcome
from tests.fault_plants import LAG, TANK, Loop, Plant

TWO = Plant(
    lambda v, f: {"a": (v.u + v.w - v.a) / 2, "b": (v.u**2 / 2 - v.w - v.b) / 3},
    {"a": 1.0, "b": 0.5},
    {"u": 1.0, "w": 0.0},
)


def controlled(plant=TWO, **options):
    m = plant.flowsheet()
    m.nmpc = ie.NMPC(plant=m.plant, **{"horizon": 5, "offset_free": False} | options)
    return m


def program(m):
    return m.nmpc.controller().planner(m.plant.compiled.start.chart).control.problem.program


@pytest.mark.parametrize(
    "change",
    [
        {"bounds": {"a": (None, 1.5), "u": (0, 1.2)}},
        {"weights": {"a": 1e5}, "move_weights": {"w": 3}},
        {"manipulated": ["w"]},
    ],
)
def test_a_change_at_a_step_gives_the_move_of_a_new_block_and_builds_nothing(change, tmp_path):
    options = {"setpoints": {"a": 2, "b": 0.3}, "manipulated": ["u"]}
    m, expected = controlled(**options), controlled(**options | change).nmpc.step(TWO.states | TWO.inputs)
    problem = m.nmpc.problem()
    problem.far = pyo.Constraint(expr=problem.value["a", 1] <= 50)
    m.nmpc.step(TWO.states)
    built = program(m)
    assert m.nmpc.step(TWO.states | TWO.inputs, **change).u == pytest.approx(expected.u, abs=5e-3)
    assert program(m) is built
    m.nmpc.save(tmp_path / "nmpc.npz")
    again = controlled(**options)
    again.nmpc.load(tmp_path / "nmpc.npz")
    assert again.nmpc.step(TWO.states | TWO.inputs).u == pytest.approx(expected.u, abs=5e-3)


def test_a_bound_on_another_tag_keeps_what_was_added_and_can_be_lifted():
    m = controlled(setpoints={"a": 3}, manipulated=["u"])
    problem = m.nmpc.problem()
    problem.cap = pyo.Constraint(range(5), rule=lambda p, k: p.value["u", k] <= 1.5)
    move = m.nmpc.step(TWO.states, bounds={"b": (None, 0.8)})
    assert (move.prediction["b"].max(), move.prediction["u"].max()) == pytest.approx((0.8, 1.5), abs=1e-5)
    assert set(move.limits.index) == {"b", "cap"}
    assert m.nmpc.step(TWO.states, bounds={"b": (None, None)}).prediction["b"].max() > 0.9


def test_an_input_out_of_service_follows_its_given_course():
    m = controlled(setpoints={"a": 2}, control_horizon=2)
    move = m.nmpc.step(TWO.states, manipulated=["u"], disturbances={"w": [0.1, 0.2, 0.3, 0.4]})
    assert move.u["w"] == 0.1
    assert move.prediction["w"].tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.4, 0.4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": {"a": (pd.Series({0: 0, 5: 3}), 2)}}, "from time 5.* the lower bound 3 is above"),
        ({"bounds": {"a": pd.Series([0, 1])}}, "give .lower, upper."),
        ({"weights": {"b": 1}}, "b had no set point"),
        ({"manipulated": []}, "no input to move"),
        ({"end_time": 9}, "built with none"),
    ],
)
def test_a_refused_change_changes_nothing(change, message):
    m = controlled(setpoints={"u": 1})
    with pytest.raises(ie.EstimationError, match=message):
        m.nmpc.step(TWO.states, setpoints={"u": 5}, **change)
    assert m.nmpc.controller().setpoints["u"].values.tolist() == [1]


def test_bounds_in_time_are_met_in_advance_and_plotted(tmp_path):
    m = controlled(
        LAG, setpoints={"y": (2, 2.5)}, bounds={"y": (None, pd.Series({0: 3, 8: 1.7})), "u": (0.5, 4)}
    )
    run = ie.simulate(m.plant, steps=12, controller=m.nmpc)
    assert run.truth["y"].iloc[8:].tolist() == pytest.approx([1.7] * 5, abs=1e-5)
    assert run.truth["y"].max() > 1.95
    assert set(run.control.status) == {"ok"}
    assert run.control.zones == {"y": (2, 2.5)}
    assert "y" not in run.control.setpoints
    lines = {line.get_label(): line for line in run.plot(tmp_path / "run.png").axes[0].lines}
    assert lines["bound"].get_ydata()[-1] == 1.7


def test_a_tightened_limit_is_approached_within_the_rate_limit():
    m = controlled(LAG, setpoints={"y": 1.5}, rate_limits={"u": 0.3})
    moves = [m.nmpc.step({"y": 1.5}, bounds={"u": (0, 0.5)}) for _ in range(5)]
    assert [move.u["u"] for move in moves] == pytest.approx([1.2, 0.9, 0.6, 0.5, 0.5])
    assert moves[0].status == "ok; u is 0.7 past its bound, and returns at its rate limit"
    assert moves[0].limits.loc["u", "violation"] == pytest.approx(0.7)
    assert moves[-1].status == "ok"
    move = m.nmpc.step({"y": 1.5}, bounds={"u": (pd.Series({0: 0, 7: 2}), 3)})
    assert move.prediction["u"].iloc[:5].tolist() == pytest.approx([0.8, 1.1, 1.4, 1.7, 2.0])


@pytest.mark.parametrize("kept", ["a", "b"])
@pytest.mark.parametrize("leverage", [1, 300])
def test_the_bound_with_the_higher_priority_is_kept(kept, leverage):
    """With `leverage`, a little of the kept quantity would buy much of the other."""
    other = "b" if kept == "a" else "a"
    plant = Plant(
        lambda v, f: {kept: v.u / leverage + v.w - getattr(v, kept), other: v.u - getattr(v, other)},
        {"a": 0.0, "b": 0.0},
        {"u": 0.0, "w": 0.0},
    )
    bounds = {kept: (None, 0.5 / leverage), other: (0.8, None), "w": (0, 1)}
    m = controlled(plant, setpoints={"u": 0}, bounds=bounds, priorities={kept: 2, other: 1})
    move = m.nmpc.step(plant.states)
    assert move.prediction[kept].max() == pytest.approx(0.5 / leverage, rel=1e-3)
    assert move.status == f"ok; the bound on {other} cannot be kept, by 0.3"
    assert move.limits.loc[other, "violation"] == pytest.approx(0.3, rel=1e-3)


def test_a_stuck_valve_is_named_and_a_noisy_one_is_not():
    m, random = controlled(LAG, setpoints={"y": 2}, move_weights={"u": 1}), np.random.default_rng(0)
    x, u, statuses = LAG.states, 1.5, []
    for k in range(70):
        move = m.nmpc.step(x | {"u": u + 0.005 * random.normal()}, setpoints={"y": 2 if k < 50 else 1})
        u = u if 50 <= k < 60 else move.u["u"]
        x = LAG.advance(x, {"u": u})
        statuses.append(move.status)
    assert [k for k, status in enumerate(statuses) if status != "ok"] == list(range(53, 61))
    assert "u does not follow its command" in statuses[53]


def test_a_harmful_input_is_not_held_when_there_is_never_time_for_a_plan():
    m = TANK.starting_at(inflow=4.0).flowsheet(bounds={"inflow": (0, 5)})
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"level": 2}, bounds={"level": (None, 4)}, time_limit=1e-9)
    rows = Loop(TANK, m).run(30)
    assert rows["move_status"].str.startswith("failed").all()
    assert rows["level"].max() < 4


@pytest.mark.parametrize("method", ["collocation", "shooting", "ipopt"])
def test_each_price_is_a_finite_difference_of_the_cost(method, monkeypatch):
    if method == "ipopt" and shutil.which("ipopt") is None:
        pytest.skip("needs the Ipopt executable")
    if method == "shooting":
        monkeypatch.setattr(
            collocation.Collocation, "_checked", lambda _, __, found: Outcome(found.iterate, "no")
        )
    limits = {"b": 0.9, "w": 0.2, "u": 0.6}

    def move(b, w, u):
        options = {"setpoints": {"a": 3}, "move_weights": {"u": 0.1, "w": 0.1}, "rate_limits": {"u": u}}
        solver = {"solver": "ipopt"} if method == "ipopt" else {}
        return controlled(bounds={"b": (None, b), "w": (-1, w)}, **options, **solver).nmpc.step(TWO.states)

    found = move(**limits)
    assert found.limits["kind"].to_dict() == {"b": "upper", "u": "rate", "w": "upper"}
    assert found.iterations > 0 or method == "ipopt"
    assert found.solve_time > 0
    monkeypatch.undo()
    method, exact = "collocation", method == "collocation"
    for name, value in limits.items():
        costs = [move(**limits | {name: value + step}).cost for step in (-1e-4, 1e-4)]
        assert found.limits.loc[name, "price"] == pytest.approx(
            (costs[0] - costs[1]) / 2e-4, rel=1e-4 if exact else 0.02
        )


def test_a_violation_within_the_error_bar_is_not_reported():
    m = controlled(LAG, setpoints={"y": 2}, bounds={"y": (None, 1.5), "u": (1.5, 4)}, back_off=2)
    m.ekf = ie.EKF(plant=m.plant, measurement_noise={"y": 0.005}, process_noise={"y": 0.005})
    assert m.nmpc.step(m.ekf.step(u_prev=LAG.inputs, y={"y": 1.501})).status == "ok"
    assert "cannot be kept, by 0.09" in m.nmpc.step({"y": 1.6}).status


def test_the_report_and_the_plots_show_the_limits(tmp_path):
    m, stream = controlled(LAG, setpoints={"y": 2}, bounds={"u": (0, 2.5)}), io.StringIO()
    m.nmpc.report(ostream=stream)
    Loop(LAG, m).run(3)
    move = m.nmpc.step({"y": 1.7})
    m.nmpc.report(ostream=stream)
    assert "no move yet" in stream.getvalue()
    assert f"u      upper  2.5    {move.limits.loc['u', 'price']:.3g}" in stream.getvalue()
    m.ekf = ie.EKF(plant=m.plant, measurement_noise={"y": 0.01})
    compared = ie.compare([m.ekf], controller=m.nmpc, runs=1, steps=4)
    for figure in (move.plot(tmp_path / "move.png"), compared.plot_run(tmp_path / "run.png")):
        output, valve = (
            {line.get_label(): line.get_ydata() for line in panel.lines} for panel in figure.axes
        )
        assert (output["set point"][-1], valve["bound"][-1]) == (2, 2.5)
    blind = m.nmpc.step({"y": np.nan})
    assert np.isnan(blind.cost)
    assert blind.limits.empty


def test_a_wild_reading_of_an_input_sends_nothing_past_its_bounds():
    m = controlled(LAG, setpoints={"y": 2}, bounds={"u": (0, 2)}, rate_limits={"u": 0.1})
    for reading in (9999, -9999, 2.5):
        assert 0 <= m.nmpc.step({"y": 1.5, "u": reading}).u["u"] <= 2
    m.nmpc.reset()
    assert m.nmpc.step({"y": 1.5, "u": 2.5}).u["u"] == pytest.approx(2.4)


def test_with_no_state_one_input_falls_back_and_the_other_is_planned():
    m = controlled(setpoints={"a": 2}, fallback={"w": -1}, rate_limits={"w": 0.5}, horizon=2)
    m.nmpc.step(TWO.states)
    moves = [m.nmpc.step({"a": np.nan, "b": np.nan}) for _ in range(12)]
    assert moves[-1].u == pytest.approx({"u": 3, "w": -1}, abs=0.02)


def test_a_priority_may_be_on_an_inequality_of_the_flowsheet():
    m = LAG.flowsheet()
    m.safe = pyo.Constraint(m.t, rule=lambda m, t: m.y[t] <= 1.6)
    for priority, kept in ((1, 1.6), (-1, 1.8)):
        options = {"bounds": {"y": (1.8, None)}, "priorities": {m.safe: priority}}
        m.add_component(
            f"nmpc_{kept}", block := ie.NMPC(plant=m.plant, setpoints={"y": 1}, horizon=3, **options)
        )
        assert block.step({"y": 1.5}).prediction["y"].iloc[-1] == pytest.approx(kept, abs=1e-4)


def test_lowering_all_weights_together_changes_neither_the_move_nor_the_prices():
    m = controlled(setpoints={"a": 2, "b": 2}, move_weights={"u": 1, "w": 1}, bounds={"b": (None, 0.6)})
    state, usual = TWO.states | TWO.inputs, m.nmpc.step(TWO.states)
    move = m.nmpc.step(state, weights={"a": 1e-8, "b": 1e-8}, move_weights={"u": 1e-8, "w": 1e-8})
    assert move.u == pytest.approx(usual.u, rel=1e-5)
    assert 1e8 * move.cost == pytest.approx(usual.cost, rel=1e-5)
    assert 1e8 * move.limits["price"]["b"] == pytest.approx(usual.limits["price"]["b"], rel=1e-4)


def test_a_bound_is_kept_however_much_the_objective_would_gain():
    """At the start the input hardly moves y, so the objective is far larger than it is scaled for."""
    cubic = Plant(lambda v, f: {"y": (v.u**3 - v.y) / 4, "z": (v.u - v.z) / 3}, {"y": 0, "z": 0}, {"u": 0.1})
    m = controlled(cubic, setpoints={"y": 100}, bounds={"z": (None, 3), "u": (0, 10)})
    rows = Loop(cubic, m).run(6)
    assert set(rows["move_status"]) == {"ok"}
    assert rows["z"].max() == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize("settle", [None, False])
def test_an_input_can_be_the_cost(settle):
    rows = Loop(LAG, controlled(LAG, minimize="u", bounds={"y": (1.4, 2), "u": (0, 3)}, settle=settle)).run(3)
    assert rows["y"].to_numpy() == pytest.approx(1.4, abs=1e-5)


def test_a_clone_does_not_move_without_the_constraints_that_were_added():
    m = controlled(LAG, setpoints={"y": 2})
    problem = m.nmpc.problem()
    problem.low = pyo.Constraint(expr=problem.value["u", 0] <= 1.6)
    clone = m.clone().clone()
    with pytest.raises(ie.EstimationError, match="this is a clone"):
        clone.nmpc.step(LAG.states)
    problem = clone.nmpc.problem()
    problem.low = pyo.Constraint(expr=problem.value["u", 0] <= 1.6)
    assert clone.nmpc.step(LAG.states).u["u"] == pytest.approx(1.6)
