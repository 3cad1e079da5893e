"""On/off and integer inputs, against enumeration."""

from itertools import product

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.linalg import expm

import idaes_estim as ie
from idaes_estim.control import collocation
from idaes_estim.solvers.nlp import Outcome
from tests.fault_plants import Loop, Plant

ROOM = Plant(
    lambda v, f: {"a": (2 * v.heater + v.trim - v.a) / 2, "y": (v.a - v.y) / 3},
    {"a": 0.0, "y": 0.0},
    {"heater": 0, "trim": 0.0},
)
STEP = expm(np.array([[-1 / 2, 0, 1], [1 / 3, -1 / 3, 0], [0, 0, 0]]))[:2]


def room(domain=pyo.Binary, **options):
    m = ROOM.equations()
    m.heater.domain = domain
    ROOM.attach(m)
    usual = {"setpoints": {"y": 1.3}, "horizon": 8, "manipulated": ["heater"], "offset_free": False}
    m.nmpc = ie.NMPC(plant=m.plant, **usual | options)
    return m


def costs(plans, start, before, move_weight):
    x, total = (
        np.tile(start, (len(plans), 1)),
        move_weight * (np.diff(plans, prepend=before) ** 2).sum(axis=1),
    )
    for u in plans.T:
        x = np.column_stack([x, u]) @ STEP.T
        total = total + (x[:, 1] - 1.3) ** 2
    return total


@pytest.mark.parametrize(
    ("domain", "values", "horizon"), [(pyo.Binary, (0, 1), 8), (pyo.Integers, (0, 1, 2, 3), 6)]
)
def test_plans_cost_within_two_percent_of_the_best(domain, values, horizon):
    m, random = room(domain, horizon=horizon, bounds={"heater": (0, values[-1])}), np.random.default_rng(0)
    every = np.array(list(product(values, repeat=horizon)))
    for weight in (0.0, 0.0, 0.003, 0.003, 0.03, 0.3):
        start, before = random.uniform(0.8, 1.8, 2), int(random.integers(2))
        move = m.nmpc.step({"a": start[0], "y": start[1], "heater": before}, move_weights={"heater": weight})
        plan = move.prediction["heater"].to_numpy()[None, :-1]
        assert move.u["heater"] in values
        np.testing.assert_allclose(plan, plan.round(), atol=1e-6)
        assert costs(plan, start, before, weight)[0] <= 1.02 * costs(every, start, before, weight).min()
        assert move.cost == pytest.approx(costs(plan, start, before, weight)[0], rel=0.01)


@pytest.mark.parametrize("shooting", [False, True])
def test_a_continuous_input_trims_what_the_switch_leaves(shooting, monkeypatch):
    if shooting:
        monkeypatch.setattr(
            collocation.Collocation, "_checked", lambda _, __, found: Outcome(found.iterate, "no")
        )
    m = room(manipulated=None, bounds={"trim": (-0.8, 0.8)}, move_weights={"heater": 1}, horizon=5)
    rows = Loop(ROOM, m).run(15)
    assert set(rows["heater"]) <= {0, 1}
    assert rows["y"].iloc[-1] == pytest.approx(1.3, abs=0.1 if shooting else 0.02)


def test_rate_limits_and_added_constraints_hold():
    m = room(pyo.NonNegativeIntegers, setpoints={"y": 9}, rate_limits={"heater": 1.5}, horizon=4)
    problem = m.nmpc.problem()
    problem.cap = pyo.Constraint(range(4), rule=lambda p, k: p.value["heater", k] <= 3.6)
    assert Loop(ROOM, m).run(5)["heater"].tolist() == [1, 2, 3, 3, 3]


@pytest.mark.parametrize(
    "options",
    [{"fallback": {"heater": 0.5}}, {"rate_limits": {"heater": 0.5}}, {"bounds": {"heater": (0.2, 0.8)}}],
)
def test_options_that_need_a_fraction_are_refused(options):
    with pytest.raises(ie.EstimationError, match="heater is an integer"):
        room(**options).nmpc.step(ROOM.states)
