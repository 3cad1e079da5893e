"""Training, at a small size. benchmarks/neural_lox.py has the full one."""

import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm

import idaes_estim as ie
from idaes_estim.cli.main import main
from idaes_estim.flowsheets import bioreactor
from idaes_estim.lox import maps
from idaes_estim.lox.records import Records
from idaes_estim.lox.training.inverse import Immersion, polynomial
from idaes_estim.studies.scenarios import random_steps
from tests.plants import Linear, ode

pytest.importorskip("optax")

# One shape of network, so that jax compiles once for the bioreactor.
SMALL = {"eigenvalues": [-2, -5], "degree": 3, "width": 12, "effort": 0.1, "progress": False}


def substrate_error(network, run):
    return float(np.sqrt(((network.run(run.log).mean - run.truth)["x2"].iloc[100:] ** 2).mean()))


def lags(rows=1500, seed=0):
    """A record of two lags in series, whose input enters through its square."""
    random = np.random.default_rng(seed)
    u, x = np.repeat(random.uniform(-1, 1, rows // 10), 10), np.zeros((rows, 2))
    for k in range(1, rows):
        x[k] = 0.8 * x[k - 1] + 0.2 * np.array([x[k - 1, 1], u[k - 1] ** 2])
    return pd.DataFrame({"u": u, "y": x[:, 0], "hidden": x[:, 1]})


def test_the_transform_of_a_linear_plant_solves_its_sylvester_equation():
    F, random, runs = expm(Linear.A * 0.1), np.random.default_rng(0), []
    for start in random.normal(size=(200, 3)):
        x = np.array([np.linalg.matrix_power(F, k) @ start for k in range(5)])
        runs.append((np.zeros((5, 0)), x @ Linear.C[:1].T, x))
    immersion, decay = Immersion(Records.of(runs), Records.of(runs)), 0.4
    exact = (1 - decay) * Linear.C[0] @ F @ np.linalg.inv(F - decay * np.eye(3))
    points = random.normal(size=(20, 3))
    found = immersion.features(points) @ immersion.solve(np.array([decay]))
    assert found[:, 0] == pytest.approx(points @ exact, abs=1e-3)


@given(st.integers(1, 4), st.integers(1, 4))
def test_each_monomial_appears_once(size, degree):
    primes = np.array([[2.0, 3.0, 5.0, 7.0][:size]])
    terms = polynomial(primes, degree)[0]
    expected = {1.0}
    for _ in range(degree):
        expected |= {term * prime for term in expected for prime in primes[0]}
    assert sorted(terms) == sorted(expected)


@given(st.lists(st.floats(-3, 3), min_size=3, max_size=3).map(np.array))
def test_the_input_term_vanishes_at_the_nominal_input(stored, z):
    weights = ie.load_lox(stored).observer.weights
    following, _ = maps.advance(np, weights, z, maps.whiten(np, weights, z)[1], np.zeros(1))
    assert (following == weights.decay * z).all()


def test_a_plant_gives_a_repeatable_network_that_needs_its_input_term(reactor, run):
    def train(**options):
        return ie.train_lox(
            reactor.fs.plant, input_ranges=bioreactor.INPUT_RANGES, samples=8000, **SMALL, **options
        )

    network = train()
    error = substrate_error(network, run)
    assert error < 5e-4
    assert 0.5 < network.validation.loc["x2", "rmse"] / error < 2
    assert network.sensor_noise["x1"] == pytest.approx(1e-4, rel=0.02)
    assert train().fingerprint == network.fingerprint
    # Trained without it, the inverse map learns that x1 + x2 settles at 0.1, and wins some back.
    assert substrate_error(train(input_term=False), run) > 5e-4
    weights = network.observer.weights
    network.observer.weights = weights._replace(input_term=0 * weights.input_term)
    assert substrate_error(network, run) > 10 * error


def test_a_network_learns_the_disturbances_and_parameters_that_the_plants_estimator_was_told_of():
    def rates(v):
        return {"a": (v["u"] + v["feed"] - v["a"]) / 4, "b": (v["a"] - v["b"]) / 4}

    m = ode(
        {"a": 2.0, "b": 2.0},
        rates,
        inputs={"u": 1.0},
        constants={"feed": 1.0},
        measured=["b"],
        parameters=["feed"],
    )
    noise = {"process_noise": {"a": 0.02}, "measurement_noise": {"b": 0.01}}
    m.ekf = ie.EKF(plant=m.plant, prior={"feed": ie.Gaussian(1, 0.3)}, **noise)
    small = SMALL | {"eigenvalues": [-0.05, -0.3, -1], "degree": 1}
    network = ie.train_lox(m.plant, input_ranges={"u": (0, 2)}, samples=6000, **small)
    inputs = random_steps(m.plant, {"u": (0, 2)}, 100, 10, seed=0)
    field = [m.ekf, ie.NeuralLOX(plant=m.plant, network=network)]
    result = ie.compare(field, inputs=inputs, initial="prior", runs=8, skip=40)
    errors = result.errors.loc["Neural LOX"]
    assert errors.loc["feed", "rmse"] < 0.1
    assert errors["nees"].between(0.4, 2).all()
    told = result.summary.loc["Neural LOX", ["sensor_noise", "process_noise"]]
    assert told.tolist() == ["trained on the true size", "trained on some"]


def test_records_alone_give_a_network(reactor, run):
    plant, records = reactor.fs.plant, []
    for seed in range(20):
        inputs = random_steps(plant, bioreactor.INPUT_RANGES, 300, 30, seed)
        records.append(ie.simulate(plant, inputs=inputs, initial={"x1": 0.055 + 0.0015 * seed}).truth)
    network = ie.train_lox(records, inputs=["u"], measured=["x1"], measurement_noise={"x1": 1e-4}, **SMALL)
    assert (network.sample_time, network.tags) == (0.05, ["x1", "x2"])
    assert substrate_error(network, run) < 5e-4


def test_the_command_chooses_a_design_with_a_network_inverse_and_a_non_affine_input(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    lags().to_csv("record.csv", index_label="time")
    line = "train-lox record.csv --input u --measured y --noise y=0.002 --inverse network --effort 0.05"
    monkeypatch.setattr(sys, "argv", ["idaes-estim", *line.split()])
    with pytest.raises(SystemExit) as stop:
        main()
    out, err = capsys.readouterr()
    assert (stop.value.code, out.splitlines()[0]) == (0, "tag,rmse,spread,relative")
    assert "trial 8 of 8: validation error" in err
    fresh = lags(400, seed=1)
    errors = (ie.load_lox("network.npz").run(fresh[["u", "y"]]).mean["hidden"] - fresh["hidden"]).iloc[30:]
    assert np.sqrt((errors**2).mean()) < 0.05 * fresh["hidden"].std()
    with pytest.raises(SystemExit):
        main()
    assert "network.npz exists" in capsys.readouterr().err


def test_a_tag_that_the_records_do_not_determine_is_named(run):
    record = pd.concat([run.truth] * 3, ignore_index=True).set_axis(0.05 * np.arange(2403))
    record["x2"] = np.random.default_rng(0).normal(size=len(record))
    with pytest.raises(ie.TrainingError, match=r"sensors \(x1\) and inputs do not tell x2"):
        ie.train_lox(record, inputs=["u"], measured=["x1"], **SMALL | {"effort": 0.01})


@pytest.mark.parametrize(
    ("rates", "sensor", "lost"),
    [
        (lambda v: {"a": v["u"] - v["a"], "b": v["u"] - v["b"]}, lambda v: v["a"] + v["b"], "a, b"),
        (lambda v: {"a": v["u"] - v["a"], "b": (v["u"] - v["b"]) / 2}, lambda v: v["a"], "b"),
        (lambda v: {"a": v["u"] - v["a"], "b": v["a"] - 1}, lambda v: v["a"], "b"),
    ],
    ids=["summed", "apart", "integrated"],
)
def test_states_that_the_sensors_cannot_tell_apart_are_named(rates, sensor, lost):
    m = ode({"a": 1.0, "b": 1.0}, rates, inputs={"u": 1.0}, outputs={"y": sensor}, measured=["y"])
    with pytest.raises(ie.TrainingError, match=rf"sensors \(y\) cannot tell {lost} from"):
        ie.train_lox(m.plant, input_ranges={"u": (0.5, 1.5)})


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (lags(200), {}, "too little data: 200 samples of y, hidden"),
        (
            lags().assign(hidden=lambda r: r.hidden.where(r.index % 5 == 0)),
            {},
            "Values of hidden are missing",
        ),
        (lags().assign(u=0.5), {}, "the input u never moves"),
        (lags().assign(y=1.0), {}, "the sensor y never moves"),
        (lags().assign(hidden=2.0), {}, "hidden never moves"),
        (lags().assign(w=lambda r: 2 * r.u), {"inputs": ["u", "w"]}, "inputs u, w only ever move together"),
        (lags().drop(columns="hidden"), {}, "nothing to estimate"),
        (lags(), {"measured": ["level"]}, "no column for level"),
        (lags(), {"measured": None}, "give `measured`"),
        (lags(), {"input_ranges": {"u": (0, 1)}}, "input_ranges: this is for training from a PlantModel"),
        (lags(), {"eigenvalues": [1.0]}, "different negative numbers"),
        ([lags(), lags().set_axis(2.0 * np.arange(1500))], {}, "rows of record 2 are 2 apart"),
        ("record.csv", {}, "This is a str"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_that_cannot_serve_are_refused(record, options, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.train_lox(record, **{"inputs": ["u"], "measured": ["y"]} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_ranges": None}, "nothing is given for u"),
        ({"input_ranges": {"u": (0.3, 0.3)}}, "the input u never moves"),
        ({"input_ranges": {"U": (0.1, 0.3)}}, "Did you mean 'u'"),
        ({"input_ranges": {"u": (-1, 0.3)}}, "passes the flowsheet's own bounds"),
        ({"samples": 100}, "too little data"),
        ({"samples": 10**9}, "past the limit"),
    ],
)
def test_options_that_cannot_serve_are_refused(reactor, options, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.train_lox(reactor.fs.plant, **{"input_ranges": bioreactor.INPUT_RANGES} | options)


def test_a_missing_extra_gives_the_command_that_installs_it(reactor, monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(ie.TrainingError, match=r'pip install "\.\[learn\]"'):
        ie.train_lox(reactor.fs.plant, input_ranges=bioreactor.INPUT_RANGES)
