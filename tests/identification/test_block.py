from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from idaes.core import FlowsheetBlock
from idaes.core.util.model_statistics import degrees_of_freedom
from pyomo.dae import ContinuousSet
from scipy.signal import lfilter

import idaes_estim as ie
from idaes_estim.studies.switched_examples import overflowing_tanks, three_regimes, three_regions

# The output's coefficients, the input's, the delay, and the mismatch allowed.
PLANTS = {
    "oscillating": ([1.2, -0.5], [1, 0.6], 1, 1e-5),
    "negative pole": ([-0.4, 0.25], [1, 0.3], 1, 1e-5),
    "poles at zero": ([], [1, 0.5, -0.3], 1, 2e-3),
    "delay": ([0.8], [1], 4, 2e-3),
    "negative pole and delay": ([-0.7], [1], 3, 2e-3),
}


@cache
def identified(name):
    a, b, delay, _ = PLANTS[name]
    u, v = np.random.default_rng(0).normal(size=(2, 300))
    y = lfilter([1], [1, *np.negative(a)], lfilter([0] * delay + b, [1], u) + 0.01 * v)
    log = pd.DataFrame({"u": u + 5, "y": y + 100})
    return ie.identify_switched(log, output="y", na=len(a), nb=len(b), delay=delay, modes=1)


@cache
def tanks():
    return ie.identify_switched(overflowing_tanks()[0], output="y", modes=2, method="regions")


def flowsheet(model, unit=pyo.units.s, **options):
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=True, time_set=[0, 4], time_units=unit)
    m.fs.unit = ie.IdentifiedModel(model=model, **options)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=m.fs.time, nfe=4)
    m.fs.plant = ie.PlantModel(**m.fs.unit.plant_options())
    return m


def distance(model, rows=60, **options):
    """Between the block and the identified model, both run free from rest, in spreads of the output."""
    u = model.log[model.inputs].iloc[:rows]
    m = flowsheet(model, start=u.iloc[0], **options)
    gaps = ie.simulate(m.fs.plant, inputs=u).truth["y"] - model.simulate(u, mode=options.get("mode")).mean
    return np.sqrt(np.mean(gaps.to_numpy() ** 2)) / model.log["y"].std()


@pytest.mark.parametrize("name", PLANTS)
def test_the_equations_pass_through_the_samples(name):
    assert distance(identified(name)) < PLANTS[name][3]


def test_several_inputs_with_their_own_delays():
    a, b, v = np.random.default_rng(0).normal(size=(3, 300))
    log = pd.DataFrame(
        {"流量": a, "b 2": b, "y": lfilter([1], [1, -0.7], np.roll(a, 1) - np.roll(b, 3) + 0.1 * v)}
    )
    assert distance(ie.identify_switched(log, output="y", na=1, nb=1, delay=[1, 3], modes=1)) < 2e-3


def test_one_mode_and_the_gate():
    assert distance(tanks(), mode=1) < 1e-5
    assert (
        distance(tanks(), rows=300)
        < 0.15
        < 0.3
        < abs(tanks().simulate(tanks().log, mode=0).mean - tanks().simulate(tanks().log).mean).max()
    )


def test_weights_as_inputs_switch_at_the_samples():
    log, truth = three_regimes(400, dwell=20)
    model = ie.identify_switched(log, output="y", labels=truth)
    weights = pd.get_dummies(truth, dtype=float).add_prefix("w")
    m = flowsheet(model, start={"u": log["u"].iloc[0], "y": 0.0})
    options = m.fs.unit.plant_options()
    options["inputs"] |= {f"w{k}": m.fs.unit.weight[:, k] for k in range(3)}
    m.fs.scheduled = ie.PlantModel(**options)
    # A row's mode acts over the sample that leads up to it.
    run = ie.simulate(m.fs.scheduled, inputs=log[["u"]].join(weights.shift(-1)).iloc[:200])
    wanted = model.simulate(log[["u"]].iloc[:200], mode=truth).mean
    np.testing.assert_allclose(run.truth["y"].iloc[100:], wanted.iloc[100:], atol=0.01)


def test_the_block_is_square_at_rest_and_in_the_flowsheets_time_unit():
    log = identified("delay").log.set_axis(pd.date_range("2024-01-01", periods=300, freq="30s"))
    m = flowsheet(ie.identify_switched(log, output="y", na=1, nb=1, delay=4, modes=1), unit=pyo.units.min)
    m.fs.unit.input.fix()
    assert (degrees_of_freedom(m), m.fs.unit.sample_time) == (0, pytest.approx(0.5))
    for balance in (*m.fs.unit.output_balance.values(), *m.fs.unit.state_balance.values()):
        assert pyo.value(balance.body) == pytest.approx(pyo.value(balance.upper), abs=1e-8)
    assert m.clone().fs.plant.n_states == m.fs.plant.n_states


@pytest.mark.parametrize(
    ("name", "estimator"), [("oscillating", "MHE"), ("negative pole", "AGSEKF"), ("delay", "EKF")]
)
def test_estimators_forecast_through_missing_samples(name, estimator):
    model = identified(name)
    m = flowsheet(model)
    m.fs.estimator = getattr(ie, estimator)(
        plant=m.fs.plant, process_noise={"y": 0.01}, measurement_noise={"y": 0.01}
    )
    log = model.log.iloc[:50]
    estimates = m.fs.estimator.run(log.assign(y=log["y"].iloc[:40]))
    assert estimates.ok.all()
    assert (estimates.mean["y"] - log["y"]).iloc[40:].abs().max() < 0.05 * log["y"].std()


@pytest.mark.parametrize("name", ["oscillating", "negative pole", "delay", "tanks"])
def test_nmpc_brings_the_plant_to_its_set_point(name):
    model, target = (tanks(), 9.0) if name == "tanks" else (identified(name), 100.0)
    m = flowsheet(model)
    m.fs.ekf = ie.EKF(plant=m.fs.plant, process_noise={"y": 0.01}, measurement_noise={"y": 0.01})
    m.fs.nmpc = ie.NMPC(
        plant=m.fs.plant,
        horizon=8,
        elements=2,
        setpoints={"y": target},
        move_weights={"u": 0.3},
        bounds={"u": (1.5, 8)},
    )
    run = ie.simulate(
        m.fs.plant, steps=40 if name == "tanks" else 20, estimator=m.fs.ekf, controller=m.fs.nmpc
    )
    assert abs(run.truth["y"].iloc[0] - target) > 0.3
    np.testing.assert_allclose(run.truth["y"].iloc[-5:], target, atol=0.02)


def test_what_has_no_near_continuous_form_is_refused():
    jumping = ie.identify_switched(three_regions(300)[0], output="y", na=1, nb=1, modes=3, method="gmm")
    instant = ie.identify_switched(jumping.log, output="y", delay=0, modes=1)
    for options, message in (
        ({"model": jumping}, "misses its own samples.*Choose one `mode`"),
        ({"model": jumping, "mode": 3}, "from 0 to 2"),
        ({"model": instant}, "'u' has delay 0"),
        ({"model": "model.npz"}, "result of ie.identify_switched"),
        ({"model": jumping, "start": {"U": 1}}, "Did you mean 'u'"),
    ):
        with pytest.raises(ie.EstimationError, match=message):
            ie.IdentifiedModel(**options)


def test_a_plain_pyomo_model_gives_its_time_before_discretising():
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 4))
    m.unit = ie.IdentifiedModel(model=identified("oscillating"), time=m.t)
    pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=2, ncp=2)
    m.plant = ie.PlantModel(**m.unit.plant_options())
    assert m.plant.n_states == 2
    with pytest.raises(ie.EstimationError, match="before discretising"):
        ie.IdentifiedModel(model=identified("oscillating"), time=m.t)
