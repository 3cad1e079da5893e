import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import idaes_estim as ie
from idaes_estim.studies import switched_examples as examples
from idaes_estim.studies.switched_examples import label_agreement


def linear(rows=500, seed=0, noise=lambda random, rows: random.normal(0, 0.1, rows)):
    random = np.random.default_rng(seed)
    u = random.normal(size=rows)
    return pd.DataFrame({"u": u, "y": lfilter([1], [1, -0.8], np.append(0, u[:-1]) + noise(random, rows))})


@pytest.mark.parametrize(
    ("example", "order", "method", "truth"),
    [
        (examples.three_regions, 1, "regions", examples.THREE_REGIONS),
        (examples.three_regimes, 2, "markov", np.pad(examples.THREE_REGIMES, ((0, 0), (0, 1)))),
    ],
)
def test_defaults_find_the_modes(example, order, method, truth):
    log, modes = example()
    found = ie.identify_switched(log, output="y", inputs=["u"], na=order, nb=order)
    assert (found.n_modes, found.method) == (3, method)
    assert label_agreement(found.labels, modes) >= 0.97
    paired = pd.crosstab(found.labels, modes).idxmax(axis=1)
    assert np.abs((found.parameters - truth[paired]) / found.standard_errors).max(axis=None) < 4
    assert found.selection.query("chosen")[["method", "modes"]].to_numpy().tolist() == [[method, 3]]


def test_modes_are_found_although_the_input_seldom_moves():
    log, modes = examples.three_regimes(noise=0.05, hold=20)
    found = ie.identify_switched(log, output="y")
    assert found.n_modes == 3
    assert label_agreement(found.labels, modes) >= 0.97


@pytest.mark.parametrize(
    "noise",
    [
        lambda random, rows: random.uniform(-0.2, 0.2, rows),
        lambda random, rows: random.exponential(0.3, rows),
        lambda random, rows: 0.1 * random.standard_t(2, rows),
        lambda random, rows: np.zeros(rows),
    ],
    ids=["uniform", "skewed", "heavy", "none"],
)
def test_one_plant_is_one_mode_whatever_its_noise(noise):
    found = ie.identify_switched(linear(1000, noise=noise), output="y", na=1, nb=1)
    assert (found.n_modes, found.method) == (1, "single")


def test_one_mode_is_ordinary_least_squares():
    api = pytest.importorskip("statsmodels.api")
    log = linear().assign(z=np.random.default_rng(1).normal(300, 5, 500)) + 20
    found = ie.identify_switched(log, output="y", na=1, nb={"u": 2, "z": 1}, delay=[1, 0], modes=1)
    terms = {"y(t-1)": log.y.shift(1), "u(t-1)": log.u.shift(1), "u(t-2)": log.u.shift(2), "z(t)": log.z}
    theirs = api.OLS(log.y, pd.DataFrame(terms).assign(offset=1), missing="drop").fit()
    pd.testing.assert_series_equal(found.parameters.loc[0], theirs.params, check_names=False)
    np.testing.assert_allclose(found.standard_errors.loc[0], theirs.bse, rtol=1e-4)


@settings(max_examples=8)
@given(st.floats(-6, 6), st.floats(-1e4, 1e4))
def test_units_do_not_change_the_labels(exponent, shift):
    log, options = (
        examples.three_regions(200)[0],
        {"output": "y", "na": 1, "nb": 1, "modes": 3, "method": "gmm"},
    )
    plain = ie.identify_switched(log, **options)
    changed = ie.identify_switched((log + shift) * [1, 10**exponent], **options)
    assert changed.labels.equals(plain.labels)
    np.testing.assert_allclose(changed.noise_std, plain.noise_std * 10**exponent, rtol=1e-4)


def test_no_lag_reaches_across_a_gap():
    log = linear(noise=lambda random, rows: np.zeros(rows))
    log.index = pd.date_range("2024-03-31", periods=500, freq="min", tz="Europe/Berlin")
    log = log.drop(log.index[[100, *range(300, 350)]])
    log.iloc[200, 1] = np.nan
    found = ie.identify_switched(log, output="y", na=1, nb=1, modes=1)
    np.testing.assert_allclose(found.parameters.loc[0], [0.8, 1, 0], atol=1e-9)
    assert np.flatnonzero(found.labels.isna()).tolist() == [0, 100, 200, 201, 299]


def test_labels_on_row_numbers_are_not_mistaken_for_times():
    log = linear().assign(time=4.0 * np.arange(500))
    found = ie.identify_switched(log, output="y", labels=pd.Series(np.arange(500) // 250))
    assert found.switching_times.tolist() == [1000.0]


def test_a_fault_code_is_left_out_and_named():
    log = linear()
    log.loc[77, "y"] = -9999
    with pytest.warns(UserWarning, match="'y' is far outside.*-9999"):
        found = ie.identify_switched(log, output="y", na=1, nb=1, modes=1)
    np.testing.assert_allclose(found.parameters.loc[0], [0.8, 1, 0], atol=0.02)


def test_a_mode_without_excitation_is_named():
    log = linear().assign(state=np.arange(500) // 250)
    log.loc[249:, "u"] = 1.0
    with pytest.warns(UserWarning, match=r"Mode 1 has too little excitation: u\(t-1\)"):
        found = ie.identify_switched(log, output="y", na=1, nb=1, labels="state")
    assert np.isinf(found.standard_errors["u(t-1)"]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda log: log.assign(阀门=3.0), {}, "'阀门' is constant at 3"),
        (lambda log: log.assign(y=1.0), {}, "'y' is constant"),
        (lambda log: log.assign(F=1.8 * log.u + 32), {}, r"F\(t-1\) duplicates u\(t-1\).*Leave 'F' out"),
        (lambda log: log.assign(a=log.u**2, b=log.u + log.u**2), {}, r"b\(t-1\) is a fixed combination"),
        (lambda log: log.assign(copy=log.y), {"delay": 0, "nb": 1}, r"y\(t\) duplicates copy\(t\)"),
        (lambda log: log.assign(z=np.nan), {}, "'z' has no values"),
        (lambda log: log.assign(z="open"), {"inputs": "z"}, "'z' holds text"),
        (lambda log: log[:12], {}, "10 rows .* need at least 25"),
        (lambda log: log[:1], {}, "0 rows"),
        (lambda log: log.assign(y=log.y[::5]), {}, "'y' is missing from 80%"),
        (lambda log: log[:40], {"modes": 4}, "4 modes was found: mode . has"),
        (None, {"output": "yy"}, "Did you mean 'y'"),
        (None, {"inputs": ["u", "u"]}, "listed twice"),
        (None, {"inputs": ["y"]}, "is the output"),
        (None, {"na": 1.5}, "na must be a whole number"),
        (None, {"nb": [1, 2]}, "2 entries for 1 inputs"),
        (None, {"na": 90, "nb": 90}, "limit is 100"),
        (None, {"modes": 0}, "modes must be"),
        (None, {"method": "markof"}, "Did you mean 'markov'"),
        (None, {"naive_bayes": True}, "needs the method 'gmm'"),
        (None, {"labels": [0, 1]}, "one for each of the log's 500 rows"),
        (None, {"labels": np.arange(500) % 2 + 1}, "Mode 0 has 0 complete rows"),
    ],
)
def test_bad_input_is_named(change, options, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.identify_switched(change(linear()) if change else linear(), **{"output": "y"} | options)


def test_silicon_is_no_worse_than_one_arx_and_not_suspiciously_better(measured_data):
    log = ie.read_log(measured_data("blast-furnace-silicon") / "dataset_rows_1_3509.csv", interval=1)
    options = {"output": "SI", "inputs": log.columns[:10], "na": 3, "nb": 1, "delay": 0}
    single, chosen = (
        ie.identify_switched(log[:2800], modes=m, **options).predict(log).tail(709) for m in (1, None)
    )
    assert single.rmse == pytest.approx(0.0832, abs=1e-4)
    assert 0.078 < chosen.rmse < 1.02 * single.rmse
    assert chosen.ok.all()


def test_one_arx_on_the_tanks_gives_the_known_errors(measured_data):
    log = ie.read_log(measured_data("cascaded-tanks") / "estimation.csv", interval=4)
    single = ie.identify_switched(log.iloc[:768], output="yEst", modes=1)
    assert single.predict(log).tail(256).rmse == pytest.approx(0.055, abs=1e-3)
    assert single.simulate(log.tail(258)).rmse == pytest.approx(0.99, abs=0.01)
