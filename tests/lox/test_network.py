"""A trained network on its own, with no flowsheet."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.flowsheets import bioreactor
from idaes_estim.storage import read_archive, write_archive


def rmse(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def covered(estimates, run, rows, tag="x2"):
    return ((estimates.mean - run.truth)[tag].abs() < 2 * estimates.std[tag]).iloc[rows].mean()


def test_the_stored_network_rivals_the_analytical_observer_with_honest_error_bars(network, run):
    estimates = network.run(run.log)
    error = rmse((estimates.mean - run.truth)["x2"].iloc[100:])
    assert error < 1.5 * rmse((bioreactor.AnalyticalObserver().run(run.log) - run.truth)["x2"].iloc[100:])
    assert 0.5 < estimates.std["x2"].iloc[100:].mean() / error < 2
    assert covered(estimates, run, slice(0, 100)) > 0.8
    assert list(estimates.status) == ["ok; warming up"] * network.warm_up + ["ok"] * (801 - network.warm_up)
    assert estimates.std["x2"].iloc[0] > 30 * estimates.std["x2"].iloc[-1]


def test_step_goes_on_from_run(network, run):
    whole = network.run(run.log.iloc[:150])
    network.run(run.log.iloc[:120])
    for k in range(120, 150):
        estimate = network.step(u_prev={"u": run.log["u"].iloc[k - 1]}, y={"x1": run.log["x1"].iloc[k]})
    assert (estimate["x2"], estimate.std("x2")) == pytest.approx(
        (whole.mean["x2"].iloc[-1], whole.std["x2"].iloc[-1])
    )
    assert estimate.time == pytest.approx(run.log.index[149])
    with pytest.raises(ie.TagError, match="Did you mean 'x2'"):
        estimate["X2"]


def test_a_missing_sample_is_its_own_forecast(network, run):
    log = run.log.iloc[:210].copy()
    forecast = (log["x1"] - network.run(log).innovations["x1"]).iloc[200]
    log.iloc[200, 1] = np.nan
    missing = network.run(log).mean
    log.iloc[200, 1] = forecast
    pd.testing.assert_frame_equal(missing, network.run(log).mean, rtol=1e-10)


def test_a_gap_is_bridged_and_widens_the_error_bars(network, run):
    log, gap = run.log.copy(), slice(300, 380)
    log.iloc[gap, 1] = np.nan
    estimates = network.run(log)
    truth = run.truth["x1"].iloc[gap]
    assert rmse(estimates.mean["x1"].iloc[gap] - truth) < 0.1 * rmse(log["x1"].iloc[299] - truth)
    stds = estimates.std["x1"]
    assert stds.iloc[379] > 1.5 * stds.iloc[299]
    assert stds.iloc[-1] == stds.iloc[299]
    assert covered(estimates, run, slice(300, 450)) > 0.8


def test_missing_rows_are_missing_samples(network, run):
    log = run.log.iloc[:240].copy()
    log.iloc[205:230, 1] = np.nan
    thinned = network.run(log.dropna())
    pd.testing.assert_frame_equal(thinned.mean, network.run(log).mean.loc[thinned.mean.index], rtol=1e-9)


def test_a_silence_beyond_validation_is_reported_and_recovered_from(network, run):
    log = run.log.copy()
    log.iloc[150:450, 1] = np.nan
    estimates = network.run(log)
    assert "unsampled for longer than was validated: x1" in estimates.status.iloc[449]
    assert estimates.std["x2"].iloc[449] > network.validation.loc["x2", "spread"]
    assert estimates.status.iloc[450] == "ok; warming up"
    assert estimates.status.iloc[-1] == "ok"


def test_leaving_the_trained_range_is_reported_and_covered(network, reactor):
    inputs = pd.DataFrame({"u": np.repeat([0.3, 0.9, 0.3], [120, 120, 400])}, 0.05 * np.arange(640))
    run = ie.simulate(reactor.fs.plant, inputs=inputs, measurement_noise={"x1": 1e-4}, seed=0)
    estimates = network.run(run.log)
    assert estimates.status.iloc[121:241].str.contains("outside the training range: u").all()
    assert estimates.status.iloc[[120, -1]].tolist() == ["ok", "ok"]
    assert covered(estimates, run, slice(121, 400)) > 0.95


def test_another_plant_is_reported(network, run):
    other = bioreactor.build()
    other.fs.highest_growth_rate.fix(1.3)
    estimates = network.run(ie.simulate(other.fs.plant, inputs=run.log[["u"]]).log)
    assert (estimates.status.iloc[100:] != "ok").mean() > 0.8
    assert estimates.std["x2"].iloc[100:].median() > 5 * network.validation.loc["x2", "rmse"]


@given(st.lists(st.tuples(st.floats(allow_nan=False), st.floats()), min_size=1, max_size=12))
def test_no_reading_or_input_gives_a_wild_estimate(stored, rows):
    network = ie.load_lox(stored)
    for u, y in rows:
        estimate = network.step(u_prev={"u": u}, y={"x1": y})
        assert 0 <= estimate["x2"] < 0.2
        assert 0 < estimate.std("x2") < 1
        assert estimate.status != "ok"


def test_codes_are_set_aside_and_a_bad_input_fails_the_step(network, run):
    log = run.log.iloc[:200].copy()
    log.iloc[150, 1], log.iloc[160, 0] = -9999, np.inf
    estimates = network.run(log)
    assert estimates.status.iloc[150] == "ok; x1: error code, set aside"
    assert list(np.flatnonzero(~estimates.ok)) == [161]
    assert estimates.mean["x2"].iloc[161] == estimates.mean["x2"].iloc[160]


def test_dates_and_other_units_are_converted(network, run):
    log = run.log.iloc[:50]
    dated = log.set_axis(pd.Timestamp("2024-01-01") + pd.to_timedelta(log.index, "h")).assign(
        u=log["u"].to_numpy() / 60
    )
    dated.attrs["units"] = {"u": "1/min"}
    assert network.run(log).mean.to_numpy() == pytest.approx(network.run(dated).mean.to_numpy())
    assert network.step(u_prev={}, y={}).time == pd.Timestamp("2024-01-01 02:30")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda log: log.iloc[::2],
            "rows are 0.1 apart, but the network was trained for a sample time of 0.05",
        ),
        (lambda log: log.set_axis(log.index * 0.9), "rows are 0.045 apart"),
        (lambda log: log.rename(columns={"x1": "biomass"}), "no column for x1"),
        (lambda log: log.assign(x1_age=0.1), "x1_age marks late samples"),
    ],
)
def test_a_log_that_does_not_fit_is_refused(network, run, change, message):
    with pytest.raises(ie.LogError, match=message):
        network.run(change(run.log))


def test_jitter_in_the_times_changes_nothing(network, run):
    log = run.log.iloc[:100]
    shaken = log.set_axis(log.index + np.random.default_rng(0).uniform(-0.008, 0.008, 100))
    assert (network.run(shaken).mean.to_numpy() == network.run(log).mean.to_numpy()).all()


def test_files_keep_a_network_exactly_and_others_are_refused(network, run, tmp_path):
    path = tmp_path / "network.npz"
    network.save(path)
    assert repr(ie.load_lox(path)) == repr(network)
    assert ie.load_lox(path).run(run.log.iloc[:80]).to_csv() == network.run(run.log.iloc[:80]).to_csv()
    _, facts, arrays = read_archive(path, "Neural LOX network", 1)
    for version, change, message in [(2, {}, "newer"), (1, {"block": np.ones((2, 2))}, "damaged")]:
        write_archive(path, "Neural LOX network", version, facts, arrays | change)
        with pytest.raises(ie.StorageError, match=message):
            ie.load_lox(path)


def test_the_command_runs_a_network_without_the_modelling_or_training_libraries(stored, run, tmp_path):
    run.log.iloc[:100].to_csv(tmp_path / "log.csv")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['jax', 'optax', 'casadi', 'pyomo', 'idaes']));"
        "from idaes_estim.cli.main import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "estimate", stored, tmp_path / "log.csv"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    header, *_, last = done.stdout.splitlines()
    assert header == "time,x1,x1_std,x2,x2_std,u,u_std,status"
    assert float(last.split(",")[3]) == pytest.approx(run.truth["x2"].iloc[99], abs=5e-4)
