"""BSM1's influent and sensors."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.flowsheets import bsm1

HEADER = "t,S_I,S_S,X_I,X_S,X_BH,S_NH,S_ND,X_ND,Q"
ROW = "30,60,50,200,28,31,7,10"
MINUTES = np.arange(121) * bsm1.MINUTE


@pytest.fixture
def read(tmp_path):
    def read(*lines, **options):
        (tmp_path / "in.csv").write_text("\n".join(lines) + "\n")
        return bsm1.read_influent(tmp_path / "in.csv", **options)

    return read


@pytest.mark.parametrize(("weather", "flow"), [("dry", 18446.33), ("rain", 21319.75), ("storm", 19744.72)])
def test_reads_the_benchmarks_files(measured_data, weather, flow):
    influent = bsm1.read_influent(measured_data("bsm1") / f"influent_{weather}.csv")
    assert list(influent) == list(bsm1.CONSTANT_INFLUENT)
    assert influent["Q_0"].iloc[:-1].mean() == pytest.approx(flow, abs=0.01)
    assert len(bsm1.as_inputs(bsm1.in_sequence(influent, influent))) == 28 * 96 + 1


def test_reads_blanks_other_spellings_and_no_header(read):
    expected = read(HEADER, f"0,{ROW},2e4", f"1,{ROW},3e4")
    assert expected.loc[1, ["Q_0", "X_BH_0", "S_ALK_0", "S_O_0"]].tolist() == [3e4, 28, 7, 0]
    rows = [line.replace(",", " \t") for line in (f" 0,{ROW},2e4", "", f" 1,{ROW},3e4")]
    pd.testing.assert_frame_equal(read("t Si Ss Xi Xs Xbh Snh Snd Xnd Q", *rows), expected)
    pd.testing.assert_frame_equal(read(*rows, header=HEADER.split(",")), expected)


def test_reads_a_spreadsheets_export_with_dates(read):
    header, row = (text.replace(",", ";") for text in (HEADER.replace("Q", "Q [m³/d]"), ROW))
    lines = ["Inlet works", header, f"25.03.2024 06:00;{row};20000,5", f"25.03.2024 18:00;{row};30000"]
    assert read(*lines)["Q_0"].to_dict() == {0: 20000.5, 0.5: 30000}


@pytest.mark.parametrize(
    ("header", "message"),
    [(f"{HEADER} (m3/h)", "is in m3/h. Convert it to m³/d"), (f"t [h]{HEADER[1:]}", "time is in h")],
)
def test_other_units_are_refused(read, header, message):
    with pytest.raises(ie.LogError, match=message):
        read(header, f"0,{ROW},800", f"1,{ROW},900")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (f"1,{ROW},-5", r"row 4: Q is negative \(-5\)"),
        (f"1,{ROW.replace('31', '-31')},2e4", r"row 4: S_NH is negative \(-31\)"),
        (f"1,{ROW},300", "row 4: the waste flow Q_w, 385 m³/d, is above the influent, 300"),
        (f"1,{ROW},Bad", "row 4: Q is not a finite number"),
        (f"1,{ROW}", "row 4: Q is not a finite number"),
        (f"-1,{ROW},-5", "row 4: Q is negative"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(ie.LogError, match=message):
        read(HEADER, f"0,{ROW},2e4", "", row)


def test_a_waste_flow_of_the_users_own_is_checked(read):
    with pytest.raises(ie.LogError, match="row 3: the waste flow Q_w, 900"):
        read(f"{HEADER},Q_w", f"0,{ROW},800,100", f"1,{ROW},800,900")
    with pytest.raises(ie.LogError, match=r"row 0 \(time 0\): the waste flow Q_w, 50000"):
        bsm1.as_inputs(bsm1.synthetic_influent(1).assign(Q_w=5e4))


@pytest.mark.parametrize(
    ("lines", "message"),
    [([f"0,{ROW},2e4"] * 2, "no header row"), (["t,Q", "0,2e4"], "no column of numbers for S_I, S_S")],
)
def test_a_file_without_the_names(read, lines, message):
    with pytest.raises(ie.LogError, match=message):
        read(*lines)


def test_the_synthetic_influent_has_the_constant_loads():
    day = bsm1.synthetic_influent(1).iloc[:-1]
    means = day.mul(day["Q_0"], axis=0).sum() / day["Q_0"].sum()
    means["Q_0"] = day["Q_0"].mean()
    assert means.to_dict() == pytest.approx(bsm1.CONSTANT_INFLUENT)
    assert day["Q_0"].max() > 1.5 * day["Q_0"].min()
    assert bsm1.as_inputs(day).attrs["source"] == "synthetic"


@given(st.lists(st.floats(1e3, 6e4), min_size=2, max_size=9), st.integers(1, 15))
def test_held_inputs_bring_the_volume_of_the_interpolated_flow(flows, parts):
    influent = pd.DataFrame({"Q_0": flows, "Q_a": flows}, np.arange(len(flows)) / 96)
    inputs = bsm1.as_inputs(influent, 1 / 96 / parts)
    assert inputs["Q_0"].iloc[:-1].sum() / parts == pytest.approx(np.trapezoid(flows))
    assert inputs["Q_a"].iloc[:-1].tolist() == np.repeat(flows[:-1], parts).tolist()


@pytest.mark.parametrize(("kind", "minutes"), [("A", 1), ("B0", 10), ("C0", 20)])
def test_a_step_is_nine_tenths_through_at_the_response_time(kind, minutes):
    step = pd.Series(np.append(2.0, np.full(1000, 12.0)), np.linspace(0, minutes * bsm1.MINUTE, 1001))
    assert bsm1.Sensor(kind, 20).read(step).iloc[-1] == pytest.approx(11, abs=0.01)


def test_sampled_sensors_hold_their_values_and_class_d_is_a_sample_late():
    ramp = pd.Series(np.arange(121.0), MINUTES)
    assert bsm1.Sensor("D", 80).read(ramp).iloc[[29, 59, 60, 89, 90, 120]].tolist() == pytest.approx(
        [0, 0, 30, 30, 60, 80]
    )
    held, continuous = (bsm1.Sensor(kind, 200).read(ramp) for kind in ("B1", "B0"))
    assert held.iloc[:-1].to_numpy() == pytest.approx(continuous.iloc[:-1:5].repeat(5).to_numpy())
    assert bsm1.measure(ramp.to_frame("COD_e"), ["COD_e"]).dropna().index.tolist() == MINUTES[::30].tolist()


def test_noise_is_a_fortieth_of_the_range_and_is_clipped():
    truth = pd.DataFrame({"S_NO_2": 10.0, "S_O_1": 0.0}, np.arange(4000) * bsm1.MINUTE)
    readings = bsm1.measure(truth, list(truth), seed=0)
    assert readings["S_NO_2"].std() == pytest.approx(0.5, rel=0.05)
    assert (readings["S_O_1"] == 0).mean() == pytest.approx(0.5, abs=0.03)
    with pytest.raises(ie.TagError, match="X_BA_5 has no usual sensor"):
        bsm1.measure(truth.assign(X_BA_5=1.0), ["X_BA_5"])
