"""What flowsheets contain, against closed forms."""

import gc
import math

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto
from tests import stock
from tests.plants import ode


def decay(transformation=None, law=lambda m, x: m.k * x, **options):
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 2))
    m.k = pyo.Param(initialize=0.5, mutable=True)
    m.f = pyo.ExternalFunction(lambda x: 0.5 * x**2, lambda args, fixed: [args[0]], lambda args, fixed: [1.0])
    m.g = pyo.ExternalFunction(lambda x: 0.5 * x**2)
    m.x = pyo.Var(m.t, initialize=2.0)
    m.dx = DerivativeVar(m.x)
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == -law(m, m.x[t]))
    m.unused = pyo.Constraint(m.t, rule=lambda m, t: m.x[t] == 99)
    m.unused.deactivate()
    m.x[0].fix()
    m.plant = ie.PlantModel(measured={"x": "x[*]"}, sample_time=1)
    if transformation:
        pyo.TransformationFactory(transformation).apply_to(m, nfe=3, **options)
    return m


def final(m, **options):
    return ie.simulate(m.plant, steps=2, **options).truth["x"].iloc[-1]


@pytest.mark.parametrize(
    ("transformation", "options"),
    [
        (None, {}),
        ("dae.finite_difference", {"scheme": "FORWARD"}),
        ("dae.finite_difference", {"scheme": "CENTRAL"}),
        ("dae.collocation", {"scheme": "LAGRANGE-LEGENDRE", "ncp": 2}),
    ],
)
def test_any_discretisation_or_none(transformation, options):
    assert final(decay(transformation, **options)) == pytest.approx(2 / math.e, rel=1e-7)


def test_changes_take_effect():
    m = decay("dae.collocation")
    compiled = m.plant.compiled
    assert final(m) == pytest.approx(2 / math.e)
    assert m.plant.compiled is compiled
    m.k = 1.0
    assert final(m) == pytest.approx(2 * math.exp(-2))
    m.x[0].fix(3)
    assert final(m) == pytest.approx(3 * math.exp(-2))
    m.balance.deactivate()
    m.growth = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == 1)
    m.plant.refresh()
    assert final(m) == pytest.approx(5)


def test_a_plant_keeps_its_flowsheet_alive():
    plant = decay().plant
    gc.collect()
    assert plant.n_states == 1


@pytest.mark.parametrize("name", ["f", "g"])
def test_external_function_with_and_without_derivatives(name):
    m = decay("dae.finite_difference", law=lambda m, x: m.component(name)(x))
    assert final(m) == pytest.approx(2 / 3, rel=1e-7)
    m.ekf = ie.EKF(
        plant=m.plant, prior={"x": ie.Gaussian(2, 0.1)}, process_noise={}, measurement_noise={"x": 1}
    )
    assert m.ekf.step(u_prev={}, y={}).std("x") == pytest.approx(0.1 / 4, rel=1e-4)
    m.mhe = ie.MHE(plant=m.plant, horizon=2, measurement_noise={"x": 1})
    assert m.mhe.step(u_prev={}, y={})["x"] == pytest.approx(1, rel=1e-5)


def test_external_function_in_a_hidden_constraint():
    m = decay()
    m.stored, m.supply = pyo.Var(m.t, initialize=1.0), pyo.Var(m.t, initialize=0.0)
    m.gain = DerivativeVar(m.stored)
    m.tie = pyo.Constraint(m.t, rule=lambda m, t: m.stored[t] == m.f(m.x[t]))
    m.store = pyo.Constraint(m.t, rule=lambda m, t: m.gain[t] == m.supply[t])
    m.del_component("plant")
    m.plant = ie.PlantModel(measured={"supply": m.supply}, sample_time=1)
    assert ie.simulate(m.plant, steps=1).truth["supply"].iloc[-1] == pytest.approx(-2 / math.e, rel=1e-6)


@settings(max_examples=15)
@given(exponents=st.lists(st.integers(-9, 9), min_size=2, max_size=2), stiffness=st.integers(0, 6))
def test_any_scale_and_stiffness(exponents, stiffness):
    (a, b), k = 10.0 ** np.array(exponents), 10.0**stiffness
    m = ode(
        {"a": a, "b": 0.0}, lambda v: {"a": -0.3 * v["a"], "b": k * (v["a"] * b / a - v["b"])}, measured=["b"]
    )
    expected = expm(np.array([[-0.3, 0], [k, -k]]) * 3) @ [1, 0]
    found = ie.simulate(m.plant, steps=3).truth[["a", "b"]].iloc[-1] / [a, b]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_tank_runs_dry_and_fills_again():
    m = ode(
        {"h": 1.0},
        lambda v: {"h": v["u"] - pyo.sqrt(v["h"])},
        inputs={"u": 0.0},
        measured=["h"],
        bounds=(0, None),
    )
    inputs = pd.DataFrame({"u": [0.0] * 4 + [0.5] * 30}, np.arange(34.0))
    run = ie.simulate(m.plant, inputs=inputs, measurement_noise={"h": 0.01}, seed=0)
    np.testing.assert_allclose(run.truth["h"].iloc[[1, 2, 3, 4, -1]], [0.25, 0, 0, 0, 0.25], atol=1e-6)
    for method in (ie.EKF, ie.AGSEKF):
        m.add_component(method.__name__, block := method(plant=m.plant, measurement_noise={"h": 0.01}))
        estimates = block.run(run.log)
        assert estimates.ok.all()
        assert (estimates.mean["h"] - run.truth["h"]).abs().max() < 0.03


@pytest.mark.parametrize("valve", ["fill", "vent"])
def test_a_valve_shuts_and_opens_again(valve):
    _, plant, _ = stock.load("gas_tank")
    inputs = pd.DataFrame({valve: [0.0] * 60 + [0.5] * 100}, 2.0 * np.arange(160))
    noise = {"pressure": 500, "temperature": 0.2, "co2": 0.002, "vent_flow": 0.02}
    run = ie.simulate(plant, inputs=inputs, measurement_noise=noise, seed=0)
    assert run.truth["pressure"].iloc[60] == pytest.approx(1e5 if valve == "fill" else 5e5, rel=1e-5)
    # Between equal valves the pressure falls in equal steps.
    assert run.truth["pressure"].iloc[-1] == pytest.approx(3e5, rel=1e-4)
    plant.parent_block().filter = block = ie.AGSEKF(plant=plant, measurement_noise=noise)
    estimates = block.run(run.log)
    assert estimates.ok.all()
    assert (estimates.mean - run.truth)["pressure"].abs().max() < 2500


def test_a_pressure_is_labelled_in_pascals():
    assert stock.load("gas_tank")[1].units().items() >= {"pressure": "Pa", "vent_flow": "mol/s"}.items()


def test_a_drum_that_loses_its_vapour_says_so():
    _, plant, _ = stock.load("flash_drum")
    with pytest.raises(ie.EvaluationError, match="left the region"):
        ie.simulate(plant, inputs={"duty": 0.0}, steps=30)


def test_noise_on_a_temperature_leaves_the_pressure_alone():
    m, plant, _ = stock.load("gas_tank")
    noise = dict.fromkeys(plant.config.measured, 1.0)
    exact = {
        "pressure": ie.Gaussian(3.2e5, 0),
        "co2": ie.Gaussian(0.2, 0),
        "temperature": ie.Gaussian(305, 0),
    }
    m.fs.ekf = ie.EKF(plant=plant, prior=exact, process_noise={"temperature": 1.0}, measurement_noise=noise)
    estimate = m.fs.ekf.step(u_prev={"fill": 0.5, "vent": 0.5}, y={})
    assert estimate.std("temperature") == pytest.approx(1)
    assert max(estimate.std(tag) / estimate[tag] for tag in ("pressure", "co2")) < 1e-9
    holdup = "fs.tank.control_volume.material_holdup[*,Vap,CO2]"
    assert estimate.std(holdup) == pytest.approx(estimate[holdup] / estimate["temperature"], rel=1e-6)
    m.fs.default = ie.EKF(plant=plant, prior={"temperature": ie.Gaussian(320, 2)}, measurement_noise=noise)
    first = m.fs.default.run(pd.DataFrame(dict.fromkeys(noise, np.nan) | {"fill": 0.5, "vent": 0.5}, [0.0]))
    assert first.mean.iloc[0][["temperature", "pressure", "co2"]].tolist() == pytest.approx([320, 3e5, 0.1])
    assert first.std.iloc[0][["temperature", "pressure", "co2"]].tolist() == pytest.approx([2, 3e4, 0.01])


def test_a_variable_without_time_follows_an_estimated_parameter():
    m, plant, _ = stock.load("pfr", cells=2)
    m.fs.sized = ie.PlantModel(
        measured=plant.config.measured,
        inferred={"area": m.fs.tube.area},
        parameters={"V": m.fs.tube.volume},
        sample_time=1,
    )
    truth = ie.simulate(m.fs.sized, steps=0, initial={"V": 9e-3}).truth
    assert truth["area"].iloc[0] == pytest.approx(3e-3)


def test_williams_otto_follows_a_tight_integration():
    corners = [(4, 70), (7, 100), (4, 100), (7, 70), (4.7875, 89.703)]
    inputs = pd.DataFrame(np.repeat(corners, 12, axis=0), 30.0 * np.arange(60), ["F_B", "T_R"])
    truth = (
        ie.simulate(williams_otto.build().fs.plant, inputs=inputs)
        .truth[[f"X_{j}" for j in "ABCEGP"]]
        .to_numpy()
    )
    stoichiometry = np.array([[-1, 0, 0], [-1, -1, 0], [2, -2, -1], [0, 2, 0], [0, 0, 1.5], [0, 1, -0.5]])

    def rates(_, x, flow, temperature):
        k = np.array([1.6599e6, 7.2117e8, 2.6745e12]) * np.exp(
            -np.array([6666.7, 8333.3, 11111]) / (temperature + 273.15)
        )
        feed = np.array([1.8275, flow, 0, 0, 0, 0])
        return (feed - feed.sum() * x) / 2105.2 + stoichiometry @ (k * x[[0, 1, 2]] * x[[1, 2, 5]])

    x = truth[0]
    for u, reached in zip(inputs.to_numpy(), truth[1:], strict=False):
        x = solve_ivp(rates, (0, 30), x, "DOP853", args=tuple(u), rtol=1e-12, atol=1e-13).y[:, -1]
        np.testing.assert_allclose(reached, x, atol=1e-7)


def test_an_input_with_reduced_collocation_points():
    m = decay()
    m.u = pyo.Var(m.t, initialize=0.0)
    m.balance.deactivate()
    m.fed = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[t])
    collocation = pyo.TransformationFactory("dae.collocation")
    collocation.apply_to(m, nfe=2, ncp=3)
    collocation.reduce_collocation_points(m, var=m.u, ncp=1, contset=m.t)
    m.del_component("plant")
    m.plant = ie.PlantModel(inputs={"u": m.u}, measured={"x": m.x}, sample_time=1)
    assert final(m, inputs={"u": 1.5}) == pytest.approx(5)
