"""Multi-stage NMPC, against least squares on the same tree."""

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.control import collocation
from idaes_estim.horizon.tree import Tree
from idaes_estim.solvers.nlp import Outcome
from tests.fault_plants import Loop, Plant

GAIN = Plant(lambda v, f: {"y": (v.gain * v.u - v.y) / 4}, {"y": 0.0}, {"u": 0.0}, {"gain": 1.0})
GAINS, KEPT = [1.0, 1.4, 0.7], np.exp(-1 / 4)


def controlled(**options):
    m = GAIN.flowsheet(parameters=["gain"])
    m.nmpc = ie.NMPC(plant=m.plant, **{"horizon": 4, "uncertain": {"gain": GAINS}} | options)
    return m


def best_first_move(robust_horizon, length=4, move_weight=0.3):
    """The expected cost is a sum of squares that are linear in the inputs."""
    rows, count = [], 0

    def grow(y, before, gain, chance, k):
        nonlocal count
        u, count = np.eye(40)[count], count + 1
        rows.append((np.sqrt(chance * move_weight) * (u - before), 0.0))
        gains = GAINS if k < robust_horizon else [gain]
        for gain in gains:
            after = KEPT * y + (1 - KEPT) * gain * u
            rows.append((np.sqrt(chance / len(gains)) * after, np.sqrt(chance / len(gains))))
            if k + 1 < length:
                grow(after, u, gain, chance / len(gains), k + 1)

    grow(np.zeros(40), 0.0, None, 1.0, 0)
    A, b = (np.array(part) for part in zip(*rows, strict=True))
    inputs = np.linalg.lstsq(A, b)[0]
    return inputs[0], np.sum((A @ inputs - b) ** 2)


@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3))
def test_scenarios_share_their_past(length, branches, splits):
    tree = Tree(length, branches, splits)
    assert len(tree.paths) == branches ** min(splits, length)
    assert (tree.parents[tree.paths[:, 1:] - 1] == tree.paths[:, :-1]).all()
    np.testing.assert_allclose(np.bincount(tree.depths, tree.probabilities), 1)
    assert (tree.parents[tree.successors - 1] == np.arange(tree.n_decisions)).all()


@pytest.mark.parametrize(("robust_horizon", "shooting"), [(1, False), (2, False), (2, True)])
def test_the_move_is_the_optimum_of_the_tree(robust_horizon, shooting, monkeypatch):
    if shooting:
        monkeypatch.setattr(
            collocation.Collocation, "_checked", lambda _, __, found: Outcome(found.iterate, "no")
        )
    m = controlled(setpoints={"y": 1}, move_weights={"u": 0.3}, robust_horizon=robust_horizon)
    move = m.nmpc.step({"y": 0})
    assert move.status == "ok"
    assert (move.u["u"], move.cost) == pytest.approx(best_first_move(robust_horizon), rel=2e-3)
    assert len(move.scenarios) == 3**robust_horizon
    assert {round(s["gain"].iloc[-1], 9) for s in move.scenarios} == set(GAINS)


def test_a_bound_holds_for_each_listed_value_and_for_added_constraints():
    m = controlled(maximize="y", bounds={"y": (None, 1), "u": (0, 5)}, settle=False)
    for gain in GAINS:
        m.nmpc.reset()
        rows = Loop(GAIN, m).run(12, gain=gain)
        assert rows["y"].max() <= 1 + 1e-5
        # It settles where the largest gain would just reach the bound in one sample.
        assert rows["y"].iloc[-1] == pytest.approx(1 / (KEPT + (1 - KEPT) * 1.4 / gain), abs=1e-3)
    problem = m.nmpc.problem()
    with pytest.raises(KeyError):
        problem.value["y", 1]
    problem.low = pyo.Constraint(range(3), rule=lambda p, s: p.value["y", 1, s] <= 0.5)
    assert m.nmpc.step({"y": 0}).u["u"] == pytest.approx(0.5 / (1.4 * (1 - KEPT)), rel=1e-4)


def test_it_grows_bolder_as_the_estimator_learns():
    m = controlled(maximize="y", bounds={"y": (None, 1), "u": (0, 5)}, settle=False, uncertain=["gain"])
    assert "gain has no error bar" in m.nmpc.step({"y": 0}).status
    prior = {"gain": ie.Gaussian(1, 0.2), "y": ie.Gaussian(0, 1e-3)}
    m.ekf = ie.EKF(plant=m.plant, prior=prior, measurement_noise={"y": 0.002}, process_noise={"y": 1e-4})
    real = GAIN.flowsheet(parameters=["gain"])
    real.gain.fix(1.4)
    run = ie.simulate(real.plant, steps=12, estimator=m.ekf, controller=m.nmpc)
    assert run.truth["u"].iloc[0] == pytest.approx(1 / (1.6 * (1 - KEPT)), rel=1e-3)
    assert 0.995 < run.truth["y"].iloc[-1] <= run.truth["y"].max() < 1.001


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"uncertain": {"gain": list(range(7))}, "robust_horizon": 3}, "limit of 250 scenarios"),
        ({"uncertain": {"y": [1, 2]}}, "y is not in the plant's `parameters`"),
        ({"uncertain": {"gain": 1.2}}, "gain: give a list"),
        ({"uncertain": {"gain": [1, np.nan]}}, "gain: give a finite number"),
        ({"robust_horizon": 5}, "longer than the horizon"),
    ],
)
def test_bad_scenarios_are_refused(options, message):
    with pytest.raises(ie.EstimationError, match=message):
        controlled(setpoints={"y": 1}, **options)
