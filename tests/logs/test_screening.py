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
        assert set(found.findings["fault"]) <= {"always zero"}, path.name
