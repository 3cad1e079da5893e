import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

import idaes_estim as ie
from idaes_estim.results.diagnosis import diagnose
from tests.plants import ode

NOISE = {"process_noise": {"x": 0.05}, "measurement_noise": {"x": 0.1}}


@pytest.fixture(scope="module")
def tank():
    m = ode({"x": 1.0}, lambda v: {"x": 0.2 * (1 - v["x"])}, measured=["x"])
    return m, ie.simulate(m.plant, steps=1000, seed=0, **NOISE).log


def judged(tank, log=None, **changes):
    block = ie.EKF(plant=tank[0].plant, **NOISE | changes)
    block.construct()
    return block.run(tank[1] if log is None else log).diagnose()


def of(z, tag="y"):
    frame = pd.DataFrame({tag: z})
    return diagnose(frame, frame * 0 + 1, frame, pd.Series([], dtype=str), {})


def test_a_right_filter_passes(tank):
    diagnosis = judged(tank)
    assert diagnosis.ok
    assert "is consistent" in str(diagnosis)


@pytest.mark.parametrize(
    ("process", "sensor", "verdict", "advice"),
    [
        (0.025, 0.05, "overconfident", "Raise measurement_noise['x'] and process_noise"),
        (0.15, 0.3, "too cautious", "Multiply"),
        (0.005, 0.13, "lags", "Raise the process_noise"),
        (0.15, 0.01, "chases noise", "or lower process_noise"),
    ],
)
def test_each_wrong_tuning_gets_its_own_advice(tank, process, sensor, verdict, advice):
    diagnosis = judged(tank, process_noise={"x": process}, measurement_noise={"x": sensor})
    assert not diagnosis.ok
    assert diagnosis.verdicts == {"x": verdict}
    assert advice in diagnosis.advice["x"][0]


def test_an_offset_shows_as_bias(tank):
    diagnosis = judged(tank, tank[1] + 0.15)
    assert diagnosis.verdicts == {"x": "biased"}
    assert "above" in diagnosis.advice["x"][0]


def test_faulty_readings_are_counted_and_do_not_spoil_the_rest(tank):
    log = tank[1].copy()
    log.iloc[10::20] = 9999.0
    diagnosis = judged(tank, log)
    assert diagnosis.table.loc["x", ["set_aside", "verdict"]].tolist() == [50, "often set aside"]
    assert "no other fault" in diagnosis.verdict and not diagnosis.ok


def test_statistics_of_a_known_series():
    z = 0.5 + lfilter([0.8], [1, -0.6], np.random.default_rng(0).standard_normal(20_000))
    row = of(z).table.loc["y"]
    assert [row["size"], row["bias"], row["correlation"]] == pytest.approx([1.25**0.5, 0.5, 0.6], abs=0.04)


def test_false_alarms_are_rare():
    random = np.random.default_rng(0)
    assert sum(not of(random.standard_normal(n)).ok for n in (30, 100, 1000) for _ in range(100)) <= 5


@given(st.lists(st.floats(-1e6, 1e6) | st.just(np.nan), min_size=1, max_size=60))
def test_any_series_gets_a_verdict_and_few_samples_never_pass(z):
    diagnosis = of(z)
    assert diagnosis.verdicts["y"] in str(diagnosis)
    assert np.isfinite(z).sum() >= 20 or not diagnosis.ok


def test_a_tag_with_dollars_stays_text_in_the_plot(tmp_path):
    figure = of(np.append(np.random.default_rng(0).standard_normal(99), 50), r"$\bad$").plot(
        tmp_path / "a.png"
    )
    assert len(figure.axes) == 3
    assert (tmp_path / "a.png").stat().st_size > 10_000


def test_advice_on_scatter_says_that_it_leaves_out_the_bias():
    diagnosis = of(3 + 2 * np.random.default_rng(0).standard_normal(20_000))
    assert any(
        line.startswith("Apart from any bias, its innovations are 2 times") for line in diagnosis.advice["y"]
    )
