import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idaes_estim as ie


def signal(seed=0, rows=1000):
    return 50 + 5 * np.sin(np.arange(rows) / 50 + seed) + np.random.default_rng(seed).normal(0, 0.3, rows)


def screen(**columns):
    return ie.screen_log(pd.DataFrame(columns))


@given(seed=st.integers(0, 10_000), step=st.sampled_from([1e-6, 0.01, 0.1, 0.5, 2.0]))
def test_a_sound_signal_loses_nothing(seed, step):
    found = screen(a=np.round(signal(seed) / step) * step, b=signal(seed + 1))
    assert found.findings.empty
    assert "no faults" in repr(found)


@pytest.mark.parametrize(
    ("fault", "rows", "value"),
    [
        ("infinite", slice(5, 6), np.inf),
        ("error code", slice(0, 300), 9999.0),
        ("error code", slice(7, 9), -3.4e38),
        ("outage at zero", slice(100, 400), 0.0),
        ("always zero", slice(0, 1000), 0.0),
        ("frozen", slice(500, 560), signal()[499]),
        ("spike", slice(600, 601), 70.0),
        ("clipped", slice(75, 82), 56.5),
    ],
)
def test_a_fault_is_named_and_only_its_samples_are_removed(fault, rows, value):
    values = signal()
    values[rows] = value
    found = screen(a=values)
    assert found.findings[["fault", "first", "last"]].values.tolist() == [[fault, rows.start, rows.stop - 1]]
    assert np.flatnonzero(found.cleaned["a"].isna()).tolist() == list(range(rows.start, rows.stop))


def test_set_points_and_a_signal_that_sinks_to_zero_are_no_faults():
    level = np.maximum(signal() - 48, 0)
    found = screen(
        level=level, valve=np.repeat([0, 100, 0, 40, 70.0], 200), decay=np.exp(-np.arange(1000.0)) + 1
    )
    assert found.findings.empty


def test_a_gap_in_time():
    found = ie.screen_log(pd.DataFrame({"a": signal()}, np.arange(1000.0) + 500 * (np.arange(1000) > 10)))
    assert found.findings[["tag", "fault", "first"]].values.tolist() == [["time", "gap", 10]]


def test_one_row():
    assert screen(a=[1.0], b=[np.nan]).tags("never sampled") == ["b"]


def test_the_historian_export(measured_data):
    found = ie.screen_log(ie.read_log(sorted(measured_data("wastewater-historian").glob("2013*"))))
    table = found.findings.set_index(["fault", "tag"]).sort_index()
    assert len(found.tags("never sampled")) == 18
    assert table.loc["status word", "samples"].tolist() == [1] * 7
    assert len(found.tags("always zero")) == 6
    outages = table.loc["outage at zero"].query("samples > 1000")
    assert outages["longest"].tolist() == [373] * 14
    assert set(table.loc["clipped", "detail"]) == {"at 999.756", "at 1499.63", "at 1999.51"}
    assert table.loc["copy", "detail"].str.split(",").str[0].to_dict() == {
        "NO3_efflPST": "tracks Turb_line2",
        "TSS_efflPST": "tracks Cond_line2",
    }
    assert found.tags("sum does not close") == ["Flow_total"]


def test_measured_tclab_runs_have_no_faults(measured_data):
    for path in measured_data("tclab").glob("*_*"):
        found = ie.screen_log(ie.read_log(path))
        assert set(found.findings["fault"]) <= {"always zero", "constant"}, path.name
        # A heater is held through a step test, but no sensor stands still.
        assert all(tag.startswith(("Q", "Heater")) for tag in found.tags("constant")), path.name


def pump():
    day = np.clip(55 + np.cumsum(np.random.default_rng(0).integers(-2, 3, 120)), 30, 90)
    return np.concatenate([np.zeros(100), day, np.zeros(100)])


@pytest.mark.parametrize(
    "switch",
    [
        100.0 * (pump() > 0),
        1.0 * (pump() == 0),
        np.roll(pump() > 0, 1),
        np.repeat([0, 50, 60, 0.0], [100, 60, 60, 100]),
    ],
    ids=["relay", "stopped", "a row late", "set point"],
)
def test_a_pump_that_is_off_is_kept(switch):
    assert screen(speed=pump(), switch=switch).cleaned.notna().all(axis=None)


def test_zeros_while_the_relay_is_on_are_still_an_outage():
    speed = pump()
    speed[150:160] = 0
    found = screen(speed=speed, relay=pump() > 0)
    assert np.flatnonzero(found.cleaned["speed"].isna()).tolist() == list(range(150, 160))


def test_a_relay_does_not_excuse_a_blackout():
    on = np.repeat([1.0, 0, 1], [400, 100, 500])
    assert (
        len(screen(relay=on, **{tag: on * signal(k) for k, tag in enumerate("abcd")}).tags("outage at zero"))
        == 4
    )


def test_a_coarse_sensor_that_was_interpolated_is_not_frozen():
    for seed, swing, noise in [(0, 2, 0.3), (1, 2, 0.2), (2, 0.2, 0.3), (3, 6, 0.35), (4, 20, 0.3)]:
        random = np.random.default_rng(seed)
        meter = np.round(123 + swing * np.sin(np.arange(3000) / 300) + random.normal(0, noise, 3000))
        times = np.arange(2999) + 0.33 + random.normal(0, 0.003, 2999)
        assert screen(flow=np.interp(times, np.arange(3000), meter).round(3)).findings.empty, seed


@pytest.mark.parametrize("top", [99.983, 99.999, 100.0])
def test_one_reading_near_a_round_figure_is_not_clipped(top):
    values = np.random.default_rng(0).uniform(35, 99.8, 250)
    values[40] = top
    assert screen(a=values).findings.empty


def test_a_constant_channel_is_named_but_kept():
    found = screen(a=signal(), dead=21.5, **{"TIC1.SP": 80.0})
    assert found.findings[["tag", "fault", "detail"]].values.tolist() == [["dead", "constant", "at 21.5"]]
    assert found.cleaned.notna().all(axis=None)


def test_a_sensor_that_is_often_saturated_is_clipped():
    assert screen(a=np.minimum(signal(), 51.5)).tags("clipped") == ["a"]
