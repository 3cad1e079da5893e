import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from idaes_estim import LogError
from idaes_estim.logs import read_log, screen_log

CLEAN = pd.DataFrame({"T1": [20.5, np.nan], "F": [1234.0, -2.5]}, index=pd.Index([0.0, 1.5], name="time"))


@pytest.mark.parametrize(
    "text",
    [
        "time,T1,F\n0,20.5,1234\n1.5,Bad,-2.5\n",
        "\ufeffTIME;T1;F\r\n0;20,5;1.234\r\n1,5;I/O Timeout;−2,5\r\n",
        'time,T1,F\n0,20.5,"1,234"\n1.5,#N/A,-2.5',
        "Run 7, north\nDate,2024-01-15\n\nt\tT1\tF\ns\tK\tkg/s\n\n0\t20.5\t1234\n1.5\t\t-2.5\nTotal\t1\t2\n",
        "# time T1 F\n0   20.5  1234\n1.5 nan -2.5\n",
        "time,T1,F,Batch,Comment\n1.5,,-2.5,12,\ntime,T1,F,Batch,Comment\n0,20.5,1234,A7,hot\nEnd\n",
        "time,tag,value,quality\n0,T1,20.5,192\n1.5,T1,0,0\n0,F,1234,192\n1.5,F,-2.5,216\n0,Mode,auto,192\n",
        "time,T1,T1 quality,F\n0,20.5,Good,1234\n1.5,0,Bad,-2.5\n",
    ],
)
def test_every_form_gives_the_clean_result(read, text):
    assert_frame_equal(read(text), CLEAN)


def test_excel_and_parquet_keep_typed_numbers_and_dates(tmp_path):
    times = pd.DatetimeIndex(["2024-02-01", "2024-02-01 00:00:30"], name="time").as_unit("us")
    log = pd.DataFrame({"T1": [1.234, np.nan], "F": [1e-7, 5.0]}, index=times)
    log.to_excel(tmp_path / "a.xlsx", startrow=2)
    zoned = log.tz_localize("Europe/Berlin")
    zoned.to_parquet(tmp_path / "a.parquet")
    assert_frame_equal(read_log(tmp_path / "a.xlsx"), log, check_exact=True)
    assert_frame_equal(read_log(tmp_path / "a.parquet"), zoned, check_exact=True)


def test_two_sheets_with_logs_need_a_choice(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        CLEAN.to_excel(book, sheet_name="one")
        (2 * CLEAN).to_excel(book, sheet_name="two")
    with pytest.raises(LogError, match="--sheet"):
        read_log(tmp_path / "a.xlsx")
    assert_frame_equal(read_log(tmp_path / "a.xlsx", sheet="two"), 2 * CLEAN)


def test_units_and_status_words_follow_a_renamed_column(read):
    log = read("Time (s),Heater 1 (%),F\n,,kg/s\n0,Bad,inf\n1,Bad,2\n", columns={"heater 1": "Q1"})
    assert log.attrs["units"] == {"time": "s", "Q1": "%", "F": "kg/s"}
    assert log.attrs["status_words"] == {"Q1": {"Bad": 2}}
    assert log["F"].tolist() == [np.inf, 2]


def test_rows_of_one_time_merge_and_the_later_value_counts(read):
    log = read("time,a,b\n1,5,6\n0,1,2\n1,7,\n", "time,c\n1,9\n")
    assert log.loc[1.0].tolist() == [7, 6, 9]
    assert log.index.tolist() == [0, 1]
    assert log.attrs["overruled"] == {"a": 1}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('time,a\n0,"1,234"\n', {"decimal": "."}, [1234]),
        ("time;a\n0;1,234\n", {"decimal": ","}, [1.234]),
        ("time,a\n0,-9999\n1,plugged\n", {"missing": ["-9999", "Plugged"]}, [np.nan, np.nan]),
        ("time,a\n0,1\n0,2\n0,6\n", {"repeated": "mean"}, [3]),
        ("time,tag,value,quality\n0,a,1,1\n1,a,2,0\n", {"good_quality": [1]}, [1, np.nan]),
        ("a,b\n3,4\n5,6\n", {"interval": 4}, [3, 5]),
        ("time,a\n0,1\n".encode("utf-16"), {"encoding": "utf-16"}, [1]),
    ],
)
def test_options(read, text, options, expected):
    np.testing.assert_array_equal(read(text, **options)["a"], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (b"\x89PNG\0\1", "binary"),
        ("time,a\n", "no rows of data"),
        ("0,1\n1,2\n", "no header"),
        ("T,a\n20,1\n21,2\n", "no time column"),
        ("time,a\n0,1\n\n1,oops\n", "row 4, column 'a': 'oops' is not a number"),
        ("time,a\nsoon,1\n1,2\n", "row 2, column 'time': 'soon' is not a time"),
        ("time;a\n0;1,234\n", "row 2, column 'a'.*--decimal"),
        ("time;a\n0;987\n1;1.234\n", "row 3, column 'a'.*--decimal"),
        ("time,a\n0,1\n1,2,5\n", "row 3: 3 cells"),
        ('time,a,note\n0,1,x\n1,2,"open\n2,3,y\n', "row 3: a quote"),
        ("time,a,a\n0,1,2\n", "two columns"),
        ("time,a\n01/02/2024,1\n02/02/2024,2\n", "row 2.*--dayfirst"),
        ("time,a\n13/02/2024,1\n02/14/2024,2\n", "row 3.*day first"),
        ("time,a\n0,1\n1,2\n2,3\n0,4\n1.01,5\n1.99,6\n", "row 5.*come again"),
        ("time,tag,value,quality\n0,a,1,1\n1,a,2,0\n", "--good-quality"),
    ],
)
def test_bad_input_is_named(read, text, message):
    with pytest.raises(LogError, match=f"log0.csv.*{message}"):
        read(text)


@given(st.lists(st.floats(), min_size=1, max_size=20), st.sampled_from(";\t|"), st.sampled_from(".,"))
def test_what_pandas_writes_reads_back_exactly(tmp_path_factory, values, separator, decimal):
    log = pd.DataFrame({"a": values, "b": 0.5}, index=pd.Index(np.arange(len(values)) / 8, name="time"))
    path = tmp_path_factory.mktemp("log") / "log.csv"
    log.iloc[::-1].to_csv(path, sep=separator, decimal=decimal)
    assert_frame_equal(read_log(path), log, check_exact=True)


def test_historian_weeks_need_no_options(measured_data):
    weeks = sorted(measured_data("wastewater-historian").glob("2013*.txt"))
    times = pd.date_range("2013-01-01 00:05", "2013-01-22", freq="5min", unit="us")
    log = read_log(weeks[::-1])
    assert log.index.equals(times)
    assert read_log(weeks[0]).index.equals(times[:2016])
    assert sum(words == {"Bad": len(log)} for words in log.attrs["status_words"].values()) == 18


@pytest.mark.parametrize("text", ["1;2,5\n0;3\n", "Rig\n1 2.5\n0 3\n", "when,level\n1,2.5\n0,3\n"])
def test_a_header_can_be_given(read, text):
    assert read(text, header=["time", "h"])["h"].to_dict() == {0: 3, 1: 2.5}


def test_each_time_can_keep_its_row_in_the_file(read):
    log = read("Title\ntime,a\n2,5\n\n1,6\n2,7\n", row_column="row")
    assert log.to_dict("index") == {1: {"a": 6, "row": 5}, 2: {"a": 7, "row": 6}}


def test_a_unit_in_every_cell_is_the_columns_unit(read):
    log = read("time,T,P,Note\n0,21.5 °C,900 W,2 pumps\n1,Bad,1.1 kW,2 pumps\n2,-3°C,1.2 kW,\n")
    assert log["T"].dropna().to_dict() == {0: 21.5, 2: -3}
    assert log.attrs["units"] == {"T": "°C"}
    assert log.attrs["status_words"] == {"T": {"Bad": 1}}
    assert screen_log(log).tags("text, left out") == ["P", "Note"]


def test_a_spreadsheets_days_are_told_from_seconds(read):
    days = read("Timestamp,a\n45355.5,1\n45355.5104166667,2\n45355.5208333333,3\n")
    assert days.index.strftime("%d %b %Y %H:%M").tolist()[1] == "04 Mar 2024 12:15"
    for times in ([45355.5, 45356.0, 45356.5], [45355.1372941, 45356.1384417, 45357.1391253]):
        assert read("Timestamp,a\n" + "".join(f"{t},1\n" for t in times)).index.tolist() == times


def test_a_short_utf_8_file_is_not_taken_for_windows_1252(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "time,u,ΔP\n0,1.5,1.51\n1,1.5,1.49\n2,1.5,1.5\n", encoding="utf-8"
    )
    assert list(read_log(path)) == ["u", "ΔP"]
