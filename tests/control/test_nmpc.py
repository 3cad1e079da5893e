import shutil

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.optimize import minimize

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto
from tests import stock
from tests.plants import Linear, ode, random_walk

RANGES = {"F_B": (4, 7), "T_R": (70, 100)}
SENSOR_NOISE = dict.fromkeys(("X_B", "X_E", "X_P"), 0.002)
TRACKING = {
    "setpoints": {"X_P": 0.105, "X_E": 0.27},
    "weights": {"X_P": 1e4, "X_E": 1e4},
    "move_weights": {"F_B": 0.1, "T_R": 0.01},
    "bounds": RANGES,
}


def least_squares_plan(x, u_before, targets, weight, move_weight, moves):
    """The finite-horizon LQ solution for y1 of the linear plant."""
    F, G, _ = Linear.discretise(Linear.SAMPLE_TIME)
    n, powers = len(targets), [np.linalg.matrix_power(F, k) for k in range(len(targets) + 1)]
    forced = np.array([[(powers[k - j] @ G)[0] if j <= k else 0 for j in range(n)] for k in range(n)])
    hold = np.tril(np.ones((n, moves)))
    free = np.array([(power @ x)[0] for power in powers[1:]]) + forced.sum(axis=1) * u_before
    matrix = np.vstack([np.sqrt(weight) * forced @ hold, np.sqrt(move_weight) * np.eye(moves)])
    wanted = np.append(np.sqrt(weight) * (targets - free), np.zeros(moves))
    return u_before + hold @ np.linalg.lstsq(matrix, wanted)[0]


@pytest.mark.parametrize("moves", [8, 3])
def test_matches_the_lq_solution_over_a_closed_loop(moves):
    m, wanted = Linear.build(), pd.Series({0.0: 2.0, 3.0: -1.0})
    m.nmpc = ie.NMPC(
        plant=m.plant,
        horizon=8,
        control_horizon=moves,
        setpoints={"y1": wanted},
        weights={"y1": 3},
        move_weights={"u": 0.5},
    )
    run = ie.simulate(m.plant, steps=12, controller=m.nmpc)
    before = run.truth["u"].shift(fill_value=0.0)
    for time, row in run.truth.iterrows():
        targets = np.where(time + 0.5 * np.arange(1, 9) >= 3, -1.0, 2.0)
        plan = least_squares_plan(row[list(Linear.STATES)].to_numpy(), before[time], targets, 3, 0.5, moves)
        assert row["u"] == pytest.approx(plan[0], abs=1e-4)


def test_step_takes_a_known_state_and_a_preview():
    m = Linear.build()
    m.nmpc = ie.NMPC(plant=m.plant, horizon=4, setpoints={"y1": 0}, move_weights={"u": 0.1})
    move = m.nmpc.step({"a": 0.3, "b": 0.1, "c": 0.0, "u": 0.7}, setpoints={"y1": [0, 0.5, 1]})
    plan = least_squares_plan(np.array([0.3, 0.1, 0]), 0.7, np.array([0, 0.5, 1, 1]), 1, 0.1, 4)
    assert move.ok
    assert move.u["u"] == move.prediction["u"].iloc[0]
    np.testing.assert_allclose(move.prediction["u"].iloc[:4], plan, atol=1e-4)
    with pytest.raises(ie.EstimationError, match="do not determine the state"):
        m.nmpc.step({"a": 0.3})


def test_finite_differences_converge_to_the_same_move():
    m, errors = Linear.build(), []
    plan = least_squares_plan(Linear.MEAN, 0.0, np.full(5, 2.0), 1, 0.5, 5)
    for elements in (4, 16):
        options = {"discretisation": "finite-difference", "elements": elements, "move_weights": {"u": 0.5}}
        m.add_component(
            f"nmpc{elements}", block := ie.NMPC(plant=m.plant, horizon=5, setpoints={"y1": 2}, **options)
        )
        errors.append(abs(ie.simulate(m.plant, steps=0, controller=block).log["u"].iloc[0] - plan[0]))
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.25)


def test_bounds_and_rate_limits_are_hard():
    m = random_walk()
    m.nmpc = ie.NMPC(
        plant=m.plant, horizon=10, setpoints={"x": 5}, bounds={"u": (-0.7, 0.7)}, rate_limits={"u": 0.25}
    )
    run = ie.simulate(m.plant, steps=20, controller=m.nmpc)
    u = np.append(0, run.log["u"])
    assert u.max() == 0.7
    assert np.abs(np.diff(u)).max() <= 0.25 + 1e-15
    assert run.truth["x"].iloc[-1] == pytest.approx(5, abs=1e-3)


def test_a_soft_bound_that_cannot_be_kept_is_regained_as_fast_as_possible():
    m = random_walk()
    m.nmpc = ie.NMPC(plant=m.plant, horizon=6, setpoints={"x": 5}, bounds={"u": (-1, 1), "x": (None, -2.5)})
    run = ie.simulate(m.plant, steps=6, controller=m.nmpc)
    assert run.control.ok.all()
    assert "cannot be kept" in run.control.status.iloc[0]
    np.testing.assert_allclose(run.truth["x"], [0, -1, -2, -2.5, -2.5, -2.5, -2.5], atol=1e-6)


def test_the_flowsheets_own_bounds_are_kept_and_may_be_started_outside():
    m = random_walk(bounds=(None, 2))
    m.nmpc = ie.NMPC(plant=m.plant, horizon=5, setpoints={"x": 5}, bounds={"u": (-1, 1)})
    assert ie.simulate(m.plant, steps=6, controller=m.nmpc).truth["x"].max() == pytest.approx(2, abs=1e-6)
    move = m.nmpc.step({"x": 2.01})
    assert move.ok
    assert move.u["u"] == pytest.approx(-0.01, abs=1e-6)


def test_backs_off_by_the_error_bar():
    m = random_walk()
    m.ekf = ie.EKF(plant=m.plant, process_noise={"x": 0.1}, measurement_noise={"x": 0.2})
    m.nmpc = ie.NMPC(plant=m.plant, horizon=4, setpoints={"x": 5}, bounds={"x": (None, 1)}, back_off=2)
    run = ie.simulate(m.plant, steps=30, estimator=m.ekf, controller=m.nmpc)
    assert run.truth["x"].iloc[-1] == pytest.approx(1 - 2 * run.estimates.std["x"].iloc[-1], abs=1e-5)


def test_a_previewed_disturbance_is_met_in_advance():
    m = ode({"x": 0.0}, lambda v: {"x": v["u"] + v["draw"]}, inputs={"u": 0.0, "draw": 0.0}, measured=["x"])
    m.nmpc = ie.NMPC(plant=m.plant, manipulated=["u"], horizon=8, setpoints={"x": 0}, rate_limits={"u": 0.3})
    load = pd.DataFrame({"draw": 1.0 * (np.arange(20) >= 8)}, np.arange(20.0))
    peaks = [
        ie.simulate(m.plant, inputs=load, controller=m.nmpc, preview=p).truth["x"].abs().max()
        for p in (False, True)
    ]
    assert peaks[0] == pytest.approx(0.7 + 0.4 + 0.1, abs=1e-3)
    assert peaks[1] < peaks[0] / 3


def test_a_constraint_of_the_users_is_kept_and_a_failure_falls_back_on_the_plan():
    m = random_walk()
    m.nmpc = ie.NMPC(plant=m.plant, horizon=3, setpoints={"x": 3}, move_weights={"u": 2})
    problem = m.nmpc.problem()
    problem.cap = pyo.Param(initialize=0.4, mutable=True)
    problem.gentle = pyo.Constraint(expr=problem.value["u", 0] <= problem.cap)
    assert m.nmpc.step({"x": 0}).u["u"] == pytest.approx(0.4)
    problem.cap = 0.3
    good = m.nmpc.step({"x": 0})
    assert good.u["u"] == pyo.value(problem.value["u", 0]) == pytest.approx(0.3)
    problem.impossible = pyo.Constraint(expr=problem.value["u", 0] >= 1)
    moves = [m.nmpc.step({"x": 0}) for _ in range(4)]
    assert not any(move.ok for move in moves)
    assert [move.u["u"] for move in moves] == good.prediction["u"].iloc[[1, 2, 2, 2]].tolist()
    assert "last good plan" in moves[0].status
    assert "holding" in moves[-1].status
    problem.del_component(problem.impossible)
    assert m.nmpc.step({"x": 0}).ok


def test_a_timeout_or_a_state_that_is_not_a_number_holds_the_inputs():
    m = random_walk()
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"x": 3}, time_limit=1e-7, bounds={"u": (0.5, 1)})
    for state in (0.0, np.nan):
        move = m.nmpc.step({"x": state})
        assert (move.ok, move.u) == (False, {"u": 0.5})


def best_steady_state(tag=None, limit=None):
    """From the balances in the literature, written out here."""

    def fractions(u):
        from scipy.optimize import fsolve

        k = np.array([1.6599e6, 7.2117e8, 2.6745e12]) * np.exp(
            -np.array([6666.7, 8333.3, 11111]) / (u[1] + 273.15)
        )
        stoichiometry = np.array([[-1, 0, 0], [-1, -1, 0], [2, -2, -1], [0, 2, 0], [0, 0, 1.5], [0, 1, -0.5]])
        feed = np.array([1.8275, u[0], 0, 0, 0, 0])

        def balances(x):
            return feed - feed.sum() * x + 2105.2 * stoichiometry @ (k * x[[0, 1, 2]] * x[[1, 2, 5]])

        return dict(
            zip("ABCEGP", fsolve(balances, [0.09, 0.39, 0.02, 0.29, 0.1, 0.11], xtol=1e-12), strict=True)
        )

    def loss(u):
        x = fractions(u)
        return 76.23 * 1.8275 + 114.34 * u[0] - (1.8275 + u[0]) * (1143.38 * x["P"] + 25.92 * x["E"])

    bound = [{"type": "ineq", "fun": lambda u: 100 * (limit - fractions(u)[tag[-1]])}] if tag else []
    return -minimize(
        loss, [5, 85], bounds=list(RANGES.values()), constraints=bound, method="SLSQP", tol=1e-9
    ).fun


def test_economic_control_settles_at_the_published_optimum():
    m = williams_otto.build()
    m.fs.nmpc = ie.NMPC(plant=m.fs.plant, horizon=10, maximize="profit", bounds=RANGES)
    away = {"X_A": 0.16332, "X_B": 0.42016, "X_C": 0.03731, "X_E": 0.23193, "X_G": 0.04699, "X_P": 0.1003}
    run = ie.simulate(m.fs.plant, steps=150, initial=away, estimator=m.fs.estimator, controller=m.fs.nmpc)
    assert run.control.ok.all()
    late = run.truth.iloc[-20:]
    assert (np.abs(late[["F_B", "T_R", "profit"]] - [4.7875, 89.703, 190.99]) < [0.01, 0.1, 0.1]).all().all()
    plan = m.fs.nmpc.step(m.fs.estimator.step(u_prev={}, y={})).prediction
    assert np.ptp(plan["F_B"]) < 0.01


@pytest.mark.parametrize(("tag", "limit"), [("X_G", 0.08), ("X_A", 0.08)])
def test_economic_control_earns_the_constrained_optimum(tag, limit):
    m = williams_otto.build()
    m.fs.nmpc = ie.NMPC(plant=m.fs.plant, maximize=m.fs.profit, bounds=RANGES | {tag: (None, limit)})
    run = ie.simulate(
        m.fs.plant,
        steps=200,
        measurement_noise=SENSOR_NOISE,
        seed=0,
        estimator=m.fs.estimator,
        controller=m.fs.nmpc,
    )
    late = run.truth.iloc[100:]
    assert late["profit"].mean() >= 0.99 * best_steady_state(tag, limit)
    assert late[tag].max() < limit + 1e-3


def test_no_offset_under_a_wrong_rate_constant():
    m, real = williams_otto.build(), williams_otto.build()
    real.fs.reactions.factor[1].fix(0.8 * real.fs.reactions.factor[1].value)
    offsets = {}
    for offset_free in (True, False):
        m.fs.del_component("nmpc")
        m.fs.nmpc = ie.NMPC(plant=m.fs.plant, offset_free=offset_free, **TRACKING)
        run = ie.simulate(real.fs.plant, steps=200, estimator=m.fs.estimator, controller=m.fs.nmpc)
        offsets[offset_free] = (run.truth.iloc[-1][["X_P", "X_E"]] - [0.105, 0.27]).abs().max()
    assert offsets[True] < 1e-6 < 1e-3 < offsets[False]


@pytest.mark.skipif(shutil.which("ipopt") is None, reason="needs the Ipopt executable")
def test_the_executable_agrees_over_a_closed_loop():
    m, logs = williams_otto.build(), []
    for name, solver in (("inside", None), ("outside", "ipopt")):
        options = williams_otto.estimator_options(m.fs.plant)
        m.fs.add_component(
            f"{name}_mhe", mhe := ie.MHE(plant=m.fs.plant, horizon=3, solver=solver, **options)
        )
        m.fs.add_component(name, nmpc := ie.NMPC(plant=m.fs.plant, horizon=6, solver=solver, **TRACKING))
        run = ie.simulate(
            m.fs.plant, steps=15, measurement_noise=SENSOR_NOISE, seed=0, estimator=mhe, controller=nmpc
        )
        assert run.control.ok.all()
        assert run.estimates.ok.all()
        logs.append(run.log)
    assert np.ptp(logs[0]["T_R"]) > 1
    np.testing.assert_allclose(*logs, rtol=1e-4)


def test_real_time_iterations_lose_little():
    m, costs = williams_otto.build(), []
    for real_time in (False, True):
        m.fs.del_component("nmpc")
        m.fs.nmpc = ie.NMPC(plant=m.fs.plant, real_time=real_time, **TRACKING)
        run = ie.simulate(m.fs.plant, steps=60, process_noise=SENSOR_NOISE, seed=0, controller=m.fs.nmpc)
        costs.append(((run.truth[["X_P", "X_E"]] - [0.105, 0.27]) ** 2).sum().sum())
    assert costs[1] != costs[0]
    assert costs[1] == pytest.approx(costs[0], rel=0.01)


@pytest.mark.parametrize("name", [name for name in stock.KINDS if name != "pendulum"])
def test_controls_stock_flowsheets(name):
    _, plant, step = stock.load(name)
    expected, start = (
        stock.reference(name)[1],
        dict(zip(plant.config.inputs, plant.compiled.start.u, strict=True)),
    )
    tag = expected.columns[0]
    target = (expected[tag].iloc[0] + expected[tag].iloc[-1]) / 2
    bounds = {key: sorted((start[key] - (value - start[key]) / 2, value)) for key, value in step.items()}
    plant.parent_block().nmpc = nmpc = ie.NMPC(
        plant=plant, manipulated=list(step), horizon=4, setpoints={tag: target}, bounds=bounds
    )
    run = ie.simulate(plant, steps=14, controller=nmpc)
    assert run.control.ok.all(), run.control.status.tolist()
    assert abs(run.truth[tag].iloc[-1] - target) < 0.05 * np.ptp(expected[tag])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setpoints": {"xx": 1}}, "Did you mean 'x'"),
        ({"setpoints": {"x": np.nan}}, "setpoints: x"),
        ({"weights": {"x": -1}}, "weights: x.*not negative"),
        ({"bounds": {"u": (2, 1)}}, "lower bound 2 is above"),
        ({"solver": "no_such_solver"}, "not installed"),
        ({"move_weights": {"x": 1}}, "not a manipulated input"),
        ({"control_horizon": 50}, "longer than the horizon"),
        ({"setpoints": {}}, "nothing to aim at"),
    ],
)
def test_bad_options_are_refused_when_the_block_is_built(options, message, capfd):
    m = random_walk()
    with pytest.raises(ie.EstimationError, match=message):
        m.nmpc = ie.NMPC(plant=m.plant, **{"setpoints": {"x": 1}} | options)
    assert m.component("nmpc") is None
    assert capfd.readouterr().out == ""
