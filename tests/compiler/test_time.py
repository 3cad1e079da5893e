"""Flowsheets that change with time, against integrations of the same laws written out."""

import math

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.integrate import solve_ivp

import idaes_estim as ie
from tests import stock

DIFFERENCES, COLLOCATION = ("dae.finite_difference", {}), ("dae.collocation", {"ncp": 2})


def lag(forcing, scheme=DIFFERENCES):
    """dx/dt = u - x + forcing(m, t), on four elements from time 1 to 5."""
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(1, 5))
    m.x, m.u = pyo.Var(m.t, initialize=1.0), pyo.Var(m.t, initialize=0.0)
    m.dx = DerivativeVar(m.x)
    m.constants = pyo.Param(m.t, initialize=lambda m, t: t - 2)
    m.table = pyo.Param(m.t, default=0.0, mutable=True)
    m.wave = pyo.Expression(m.t, rule=lambda m, t: pyo.sin(2 * math.pi * t))
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[t] - m.x[t] + forcing(m, t))
    if scheme:
        pyo.TransformationFactory(scheme[0]).apply_to(m, nfe=4, **scheme[1])
    m.x[1].fix()
    m.plant = ie.PlantModel(inputs={"u": m.u}, measured={"x": m.x}, sample_time=0.5)
    return m


def check(m, forcing):
    """Past the flowsheet's last time point, too."""
    found = ie.simulate(m.plant, steps=12).truth["x"]
    expected = solve_ivp(
        lambda t, x: forcing(t) - x, (1, 7), [1.0], t_eval=found.index, rtol=1e-10, atol=1e-10
    )
    assert m.plant.n_states == 1
    assert found.to_numpy() == pytest.approx(expected.y[0], abs=2e-5)


@pytest.mark.parametrize("scheme", [None, DIFFERENCES, COLLOCATION])
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (lambda m, t: t * pyo.cos(t), lambda t: t * math.cos(t)),
        (lambda m, t: 2 * m.wave[t], lambda t: 2 * math.sin(2 * math.pi * t)),
        (lambda m, t: 3 if 2.2 <= t < 3.7 else 0, lambda t: 3 * (2.2 <= t < 3.7)),
        (lambda m, t: pyo.Expr_if(t >= 3, 2, min(t, 2.5)), lambda t: 2 if t >= 3 else min(t, 2.5)),
    ],
)
def test_time_in_a_rule(written, meant, scheme):
    check(lag(written, scheme), meant)


def test_a_constant_param_is_joined_by_lines_and_then_held():
    check(lag(lambda m, t: m.constants[t]), lambda t: min(t, 5) - 2)


@pytest.mark.parametrize(
    ("scheme", "profile", "meant"),
    [
        (DIFFERENCES, lambda t: 2.0 * (t > 3), lambda t: 2 * (t > 3)),
        (COLLOCATION, lambda t: 2.0 * (t > 3), lambda t: 2 * (t > 3)),
        (COLLOCATION, lambda t: 2.0 * (t >= 3), lambda t: 2 * (t > 3)),
        (DIFFERENCES, lambda t: min(max(t, 2), 4), lambda t: min(max(t, 2), 4)),
    ],
)
def test_a_profile_set_after_a_first_run(scheme, profile, meant):
    m = lag(lambda m, t: m.table[t], scheme)
    check(m, lambda t: 0)
    for t in m.t:
        m.table[t] = profile(t)
    check(m, meant)
    assert m.plant.report().timed == ["table[*]"]


def test_time_in_a_tag_alone():
    m = lag(lambda m, t: m.x[t])
    m.drifting = pyo.Expression(m.t, rule=lambda m, t: m.x[t] + 0.1 * t)
    m.other = ie.PlantModel(inputs={"u": m.u}, measured={"y": m.drifting}, sample_time=1)
    assert ie.simulate(m.other, steps=2).truth["y"].tolist() == pytest.approx([1.1, 1.2, 1.3])


@pytest.mark.parametrize("method", [ie.EKF, ie.AGSEKF, ie.UKF, ie.GSF, ie.MHE])
def test_estimators_are_the_kalman_filter(method):
    m = lag(lambda m, t: t + 2 * (1 if t >= 3 else 0))
    run = ie.simulate(m.plant, steps=8, measurement_noise={"x": 0.1}, seed=0)
    options = {"prior": {"x": ie.Gaussian(2, 1)}, "process_noise": {"x": 0.05}}
    m.filter = method(plant=m.plant, measurement_noise={"x": 0.1}, **options)
    found, truth = m.filter.run(run.log), run.truth["x"]
    error, variance, decay = 1.0, 1.0, math.exp(-0.5)
    for t, noise in (run.log["x"] - truth).items():
        gain = variance / (variance + 0.01)
        error, variance = error + gain * (noise - error), (1 - gain) * variance
        assert found.mean["x"][t] == pytest.approx(truth[t] + error, abs=2e-3)
        assert found.std["x"][t] == pytest.approx(variance**0.5, rel=1e-2)
        error, variance = decay * error, decay**2 * variance + 0.05**2
    m.filter.step(u_prev={}, y={}).to_flowsheet(2)


def test_a_log_that_starts_late_and_has_a_failed_step():
    m = lag(lambda m, t: t + m.x[t] + pyo.sqrt(m.u[t]))
    log = pd.DataFrame({"u": 0.0, "x": np.nan}, [10.0, 11.0, 12.0, 13.0])
    assert ie.simulate(m.plant, inputs=log).truth["x"].tolist() == pytest.approx([1, 11.5, 23, 35.5])
    m.filter = ie.EKF(plant=m.plant, measurement_noise={"x": 1})
    found = m.filter.run(log.assign(u=[0, -1, 0, 0]))
    assert found.ok.tolist() == [True, True, False, True]
    assert found.mean["x"].tolist() == pytest.approx([1, 11.5, 11.5, 24])


def test_a_comparison_that_starts_late_has_the_plant_at_that_time():
    m = lag(lambda m, t: t)
    m.filter = ie.EKF(plant=m.plant, measurement_noise={"x": 0.1}, process_noise={"x": 0.01})
    inputs = pd.DataFrame({"u": 0.0}, 50 + 0.5 * np.arange(20))
    assert ie.compare([m.filter], runs=2, inputs=inputs).errors["rmse"].item() < 0.1


@pytest.mark.parametrize("own_model", [False, True])
def test_a_controller_sees_what_is_coming(own_model):
    m, other = (lag(lambda m, t: 2 if t >= 3 else 0) for _ in range(2))
    m.nmpc = ie.NMPC(plant=m.plant, horizon=4, setpoints={"x": 1}, move_weights={"u": 0})
    found = ie.simulate((other if own_model else m).plant, steps=8, controller=m.nmpc).truth["x"]
    assert found.to_numpy() == pytest.approx(1, abs=1e-3)


def test_a_network_is_not_trained_on_it():
    with pytest.raises(ie.EstimationError, match=r"balance\[\*\] changes with time"):
        ie.train_lox(lag(lambda m, t: t).plant, input_ranges={"u": (0, 1)})


def test_a_volume_may_ramp_but_not_step():
    m, plant, _ = stock.load("cstr_fixed_volume")
    for t in m.fs.time:
        m.fs.tank.volume[t].fix(0.04 + 2e-4 * t)
    assert ie.simulate(plant, steps=2).truth["outflow"].iloc[-1] == pytest.approx(1e-3 - 2e-4)
    for t in m.fs.time:
        m.fs.tank.volume[t].fix(0.05 if t > 20 else 0.04)
    with pytest.raises(ie.FlowsheetError, match=r"step at time 20 in .*volume\[\*\] would make .* jump"):
        plant.refresh()


@pytest.mark.parametrize("scheme", [None, DIFFERENCES])
def test_a_formula_that_cannot_be_found_is_refused(scheme):
    with pytest.raises(ie.FlowsheetError, match=r"balance\[\*\] .*not math.sin"):
        lag(lambda m, t: math.sin(t), scheme).plant.refresh()


def test_an_equation_set_by_hand_is_not_taken_from_its_rule():
    m = lag(lambda m, t: 0)
    m.balance[4].set_value(m.dx[4] == m.u[4] - np.pi * m.x[4])
    with pytest.raises(ie.FlowsheetError, match=r"balance\[\*\] changes with time"):
        m.plant.refresh()
