"""MHE and NMPC by the stage-wise solver alone, against Ipopt alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyomo.environ as pyo
import pytest

import idaes_estim as ie
from idaes_estim.control.planner import Planner
from idaes_estim.solvers.ipopt import InProcessIpopt
from tests.fault_plants import REACTOR, REACTOR_BOUNDS, TANK, Loop, open_loop

# With a limit on its iterations, Ipopt makes every solve.
BY_IPOPT = {"solver_options": {"max_iter": 500}}


@pytest.fixture
def forbid_fallbacks(monkeypatch):
    def refuse(*_):
        raise AssertionError("the stage-wise solver gave up")

    def forbid():
        monkeypatch.setattr(InProcessIpopt, "__call__", refuse)
        monkeypatch.setattr(Planner, "_rescue", refuse)

    return forbid


def reactor(**options):
    m = REACTOR.flowsheet(bounds=REACTOR_BOUNDS, parameters=list(options.get("uncertain", ())))
    usual = {"horizon": 6, "setpoints": {"T": 332}, "move_weights": {"Tc": 0.1}, "rate_limits": {"Tc": 4}}
    m.nmpc = ie.NMPC(plant=m.plant, bounds={"T": (None, 329), "Tc": (280, 305)}, **usual | options)
    m.plant.compiled  # noqa: B018
    return m


def add_budget(problem):
    problem.budget = pyo.Constraint(expr=sum(problem.value["Tc", k] for k in range(6)) <= 6 * 301)
    problem.ends = pyo.Constraint(expr=problem.value["T", 6] == problem.value["T", 4] + 0.2)


@pytest.mark.parametrize(
    ("options", "add"),
    [({"control_horizon": 3}, None), ({}, add_budget), ({"uncertain": {"T_feed": [350, 351, 349]}}, None)],
    ids=["soft bound", "added constraints", "tree"],
)
def test_nmpc_moves_as_with_ipopt(options, add, forbid_fallbacks):
    models = reactor(**options, **BY_IPOPT), reactor(**options)
    for m in models if add else ():
        add(m.nmpc.problem())
    expected = Loop(REACTOR, models[0]).run(6)
    forbid_fallbacks()
    found = Loop(REACTOR, models[1]).run(6)
    assert found["move_status"].str.startswith("ok").all()
    np.testing.assert_allclose(found["Tc"], expected["Tc"], atol=1e-4)


def test_mhe_keeps_a_bound_as_with_ipopt(forbid_fallbacks):
    log, _ = open_loop(TANK, [{"inflow": 1.2}] * 12, {"level": 0.05})
    m = TANK.flowsheet()
    options = {"measurement_noise": {"level": 0.05}, "process_noise": {"level": 0.05}, "horizon": 4}
    m.by_ipopt, m.alone = (
        ie.MHE(plant=m.plant, bounds={"level": (None, 2.08)}, **options, **solver)
        for solver in (BY_IPOPT, {})
    )
    expected = m.by_ipopt.run(log).mean["level"]
    forbid_fallbacks()
    assert expected.max() == pytest.approx(2.08, abs=1e-8)
    np.testing.assert_allclose(m.alone.run(log).mean["level"], expected, atol=1e-7)


def test_the_compiled_code_does_not_grow_with_the_horizon_or_the_tree():
    def size(**options):
        controller = reactor(**options).nmpc.controller()
        functions = controller.planner(controller.model.start.chart).control.problem.program.functions
        return sum(each.template.first.function.n_instructions() for each in functions.repeats)

    assert size(horizon=4) == size(horizon=16)
    assert size(uncertain={"T_feed": [350, 351]}) == size(uncertain={"T_feed": [350, 351, 349, 352]})


def test_two_controllers_of_one_plant_in_two_threads():
    def controllers():
        m = REACTOR.flowsheet(bounds=REACTOR_BOUNDS)
        m.cool, m.warm = (ie.NMPC(plant=m.plant, horizon=5, setpoints={"T": T}) for T in (320, 328))
        m.cool.controller(), m.warm.controller()
        return m.cool, m.warm

    def moves(controller):
        return [controller.step({"T": 324 + np.sin(k), "C": 0.87}).u["Tc"] for k in range(60)]

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(moves, controllers()))
    np.testing.assert_allclose(together, [moves(controller) for controller in controllers()], atol=1e-9)
