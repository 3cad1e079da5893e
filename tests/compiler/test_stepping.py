"""`ramped=` and `integration="flowsheet"`, against closed forms, in every estimator and in NMPC."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar

import idaes_estim as ie

ESTIMATORS = [ie.EKF, ie.UKF, ie.AGSEKF, ie.GSF, ie.ParticleFilter, ie.MHE]
LOG = pd.DataFrame(
    {"u": [0.0, 1, 1, 3, 2, -1, -1, 0]}, pd.Index([0, 2, 4, 6, 7, 10, 100, 200.0], name="time")
)


def shaken(**options):
    """dx/dt = u - x + d²u/dt², so x jumps whenever the slope of u does."""
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 10))
    m.x, m.u = pyo.Var(m.t, initialize=0.5), pyo.Var(m.t, initialize=0)
    m.speed = pyo.Var(m.t, initialize=0)
    m.dx, m.du, m.acceleration = (DerivativeVar(v, initialize=0) for v in (m.x, m.u, m.speed))
    m.moving = pyo.Constraint(m.t, rule=lambda m, t: m.speed[t] == m.du[t])
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[t] - m.x[t] + m.acceleration[t])
    m.x[0].fix()
    m.plant = ie.PlantModel(
        inputs={"u": m.u}, measured={"x": m.x}, inferred={"speed": m.speed}, sample_time=2, **options
    )
    return m


def shaken_exactly(log):
    """With w = x - du/dt, which does not jump, dw/dt = u - du/dt - w."""
    u, spans = log["u"].to_numpy(), np.diff(log.index)
    w, x = 0.5, [0.5]
    for start, slope, span in zip(u, np.diff(u) / spans, spans, strict=False):
        w = start + slope * (span - 2) + (w - start + 2 * slope) * np.exp(-span)
        x.append(w + slope)
    return x


def attached(kind, m, **options):
    m.estimator = kind(plant=m.plant, measurement_noise={"x": 0.05}, **options)
    return m.estimator


def test_an_input_that_cannot_step_is_offered_a_ramp():
    with pytest.raises(ie.FlowsheetError, match=r"second derivative of the input u.*ramped=\['u'\]"):
        shaken().plant.refresh()
    with pytest.raises(ValueError, match="ramped: 'x' is not an input"):
        shaken(ramped=["x"])


def test_a_ramp_joins_the_rows_of_a_log():
    plant = shaken(ramped=["u"]).plant
    run = ie.simulate(plant, inputs=LOG)
    assert run.truth["x"].tolist() == pytest.approx(shaken_exactly(LOG), abs=1e-6)
    assert run.truth["speed"].iloc[1:].tolist() == pytest.approx(
        np.diff(LOG["u"]) / np.diff(LOG.index), abs=1e-9
    )
    assert run.log["u"].tolist() == LOG["u"].tolist()
    assert ie.simulate(plant, inputs={"u": 2}, steps=2).log["u"].tolist() == [0, 2, 2]
    report = plant.report()
    assert (report.n_states, report.degrees_of_freedom, report.verdicts["speed"]) == (1, 0, "given")


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_estimators_follow_a_ramp(kind):
    m = shaken(ramped=["u"])
    estimator = attached(kind, m, prior={"x": ie.Gaussian(0.5, 1e-3)}, process_noise={"x": 1e-4})
    # With all but one reading left out, only the model can give the answer.
    log = LOG.assign(x=[0.5, *[np.nan] * (len(LOG) - 1)])
    for estimates in (estimator.run(log), *([estimator.smooth(log)] if kind is ie.EKF else [])):
        assert estimates.ok.all()
        assert estimates.mean["x"].tolist() == pytest.approx(shaken_exactly(LOG), abs=3e-3)
        assert estimates.std["speed"].max() < 1e-9


def test_nmpc_plans_with_a_ramp_and_logs_where_the_input_was():
    m = shaken(ramped=["u"])
    m.nmpc = ie.NMPC(plant=m.plant, setpoints={"x": 2}, bounds={"u": (-5, 5)}, horizon=6)
    run = ie.simulate(m.plant, steps=12, estimator=attached(ie.EKF, m), controller=m.nmpc)
    assert run.control.ok.all()
    assert run.truth["x"].tolist() == pytest.approx(shaken_exactly(run.log), abs=1e-6)
    assert run.truth["x"].iloc[-3:].tolist() == pytest.approx([2] * 3, abs=0.01)


def lag(scheme="dae.finite_difference", rate=lambda x, u: u - x**2, arguments=(), **options):
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 6))
    m.x, m.u = pyo.Var(m.t, initialize=0.5, bounds=(0, None)), pyo.Var(m.t, initialize=1)
    m.dx = DerivativeVar(m.x)
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == rate(m.x[t], m.u[t]))
    if scheme:
        pyo.TransformationFactory(scheme).apply_to(m, nfe=6, **dict(arguments))
    m.x[0].fix()
    m.u.fix(1)
    m.plant = ie.PlantModel(inputs={"u": m.u}, measured={"x": m.x}, sample_time=2, **options)
    return m


@pytest.mark.parametrize("ramped", [[], ["u"]])
@pytest.mark.parametrize("scheme", [("dae.finite_difference", {}), ("dae.collocation", {"ncp": 2})])
def test_steps_are_the_flowsheets_own(scheme, ramped):
    m = lag(scheme[0], arguments=scheme[1], integration="flowsheet", ramped=ramped)
    truth = ie.simulate(m.plant, inputs={"u": 4}, steps=3).truth
    model, tolerance = m.plant.compiled, np.full(len(m.plant.compiled.start.x), 1e-8)
    start, move, u = model.start, 1e-6 * np.eye(len(tolerance))[0], np.array([4.0])
    difference = model.step(start.moved_to(start.x + move), u, 2).x - model.step(start, u, 2).x
    assert model.linearize_step(start, u, 2, tolerance)[1][0, 0] == pytest.approx(
        difference[0] / 1e-6, rel=1e-3
    )
    for t in m.t:
        m.u[t].fix(min(4, 1 + 1.5 * t) if ramped else 4)
    with ie.builtin_ipopt():
        pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
    assert truth["x"].tolist() == pytest.approx([m.x[t].value for t in truth.index], rel=1e-5)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_estimators_and_nmpc_step_on_the_flowsheets_elements(kind):
    m = lag(rate=lambda x, u: u - x, integration="flowsheet")
    options = {"n_particles": 20} if kind is ie.ParticleFilter else {}
    estimator = attached(kind, m, prior={"x": ie.Gaussian(0.5, 1e-3)}, process_noise={"x": 1e-4}, **options)
    estimates = estimator.run(pd.DataFrame({"u": 2.0, "x": [0.5, np.nan, np.nan]}, [0.0, 2, 4]))
    assert estimates.ok.all()
    assert estimates.mean["x"].tolist() == pytest.approx([0.5, 2 - 1.5 / 4, 2 - 1.5 / 16], abs=2e-3)
    if kind is ie.EKF:
        m.nmpc = ie.NMPC(plant=m.plant, setpoints={"x": 2}, bounds={"u": (0, 1)}, horizon=2)
        assert m.nmpc.step({"x": 0.5}).prediction["x"].iloc[1] == pytest.approx(1 - 0.5 / 4, abs=1e-4)


def test_a_runaway_is_named_and_the_flowsheets_elements_are_offered():
    plant = lag(rate=lambda x, u: u + x**2).plant
    with pytest.raises(ie.EvaluationError, match=r"x\[\*\] \(.*ran away.*integration='flowsheet'"):
        ie.simulate(plant, steps=1)
    plant = lag(rate=lambda x, u: u + x**2, integration="flowsheet").plant
    with pytest.raises(ie.EvaluationError, match="finite element has no solution"):
        ie.simulate(plant, steps=1)


def test_the_flowsheets_elements_must_be_implicit():
    with pytest.raises(ie.FlowsheetError, match="t, which is not discretised"):
        lag(None, integration="flowsheet").plant.refresh()
    with pytest.raises(ie.FlowsheetError, match="has the scheme FORWARD"):
        lag(arguments={"scheme": "FORWARD"}, integration="flowsheet").plant.refresh()


def test_the_corners_of_a_ramp_whose_fourth_derivative_is_needed():
    """With dx/dt = d⁴u/dt⁴ - 2x, the part w = x - 4 du/dt does not jump, and dw/dt = -2w - 8 du/dt."""
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 10))
    m.x, m.u, m.v = (
        pyo.Var(m.t, initialize=0.5),
        pyo.Var(m.t, initialize=0),
        pyo.Var(m.t, range(4), initialize=0),
    )
    m.dx, m.dv = DerivativeVar(m.x, initialize=0), DerivativeVar(m.v, initialize=0)
    m.chain = pyo.Constraint(
        m.t, range(4), rule=lambda m, t, k: m.v[t, k] == (m.dv[t, k - 1] if k else m.u[t])
    )
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.dv[t, 3] - 2 * m.x[t])
    m.x[0].fix()
    m.plant = ie.PlantModel(inputs={"u": m.u}, measured={"x": m.x}, sample_time=2, ramped=["u"])
    w, expected, spans = 0.5, [0.5], np.diff(LOG.index)
    for slope, span in zip(np.diff(LOG["u"]) / spans, spans, strict=True):
        w = (w + 4 * slope) * np.exp(-2 * span) - 4 * slope
        expected.append(w + 4 * slope)
    assert ie.simulate(m.plant, inputs=LOG).truth["x"].tolist() == pytest.approx(expected, abs=1e-6)
