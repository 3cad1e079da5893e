import io

import pandas as pd
import pytest

from idaes_estim import LogError
from idaes_estim.logs import follow_log, tidy_log


def table(times, form):
    return "time;a\n" + "".join(f"{time.strftime(form)};{k}\n" for k, time in enumerate(times))


def autumn(step):
    return pd.date_range("2024-10-27 00:00", "2024-10-27 05:00", freq=step, tz="Europe/Berlin")


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%d-%b-%y %H:%M", "%y-%m-%d %H:%M", "%Y%m%d%H%M%S"]
)
def test_running_through_midnight_settles_the_order(read, form):
    times = pd.date_range("2024-03-04 22:00", periods=20, freq="h")
    assert read(table(times, form)).index.equals(times)


def test_daily_files_settle_the_order_together(read):
    times = pd.date_range("2024-03-04", periods=48, freq="h")
    days = [table(day, "%d/%m/%Y %H:%M") for day in (times[:24], times[24:])]
    assert read(*days).index.equals(times)
    with pytest.raises(LogError, match="4 March or 3 April"):
        read(days[0])
    assert read(days[0], dayfirst=False).index[0] == pd.Timestamp("2024-04-03")


@pytest.mark.parametrize("text", ["Date,Time,a\n2024-03-04,12:00,1\n", "Date,a\n45355.5,1\n"])
def test_split_and_serial_dates(read, text):
    assert list(read(text).index) == [pd.Timestamp("2024-03-04 12:00")]
    assert list(follow_log(io.StringIO(text))) == [(pd.Timestamp("2024-03-04 12:00"), {"a": 1})]


@pytest.mark.parametrize("step", ["5min", "30min", "h"])
def test_row_order_places_the_repeated_hour(read, step):
    times = autumn(step)
    text = table(times, "%Y-%m-%d %H:%M")
    assert read(text, timezone="Europe/Berlin").index.equals(times.as_unit("us"))
    assert [time for time, _ in follow_log(io.StringIO(text), timezone="Europe/Berlin")] == list(times)
    newest_first = read(table(times[::-1], "%Y-%m-%d %H:%M"), timezone="Europe/Berlin")
    assert newest_first["a"].tolist() == list(range(len(times)))[::-1]
    assert list(read(table(times, "%Y-%m-%dT%H:%M:%S%z")).index) == list(times.tz_convert("UTC"))
    with pytest.raises(LogError, match="--timezone"):
        read(text)


def test_each_tag_of_a_long_log_may_pass_the_hour_by_itself(read):
    times = autumn("20min")
    rows = [f"{time:%Y-%m-%d %H:%M},{tag},{k}\n" for tag in "ab" for k, time in enumerate(times)]
    log = read("time,tag,value\n" + "".join(rows), timezone="Europe/Berlin")
    assert log["a"].tolist() == log["b"].tolist() == list(range(len(times)))


@pytest.mark.parametrize(
    ("header", "form", "step"),
    [
        ("Timestamp,Millitm,T", "%Y-%m-%d %H:%M:%S,{ms},{value}", "500ms"),
        ("Time,Tag,Value,Milliseconds", "%d %b %Y %I:%M:%S %p,T,{value},{ms:03}", "500ms"),
        ("Date,Hour,T", "%Y-%m-%d,%H,{value}", "6h"),
        ("Year,Month,Day,Hour,Minute,T", "%Y,%m,%d,%H,%M,{value}", "250min"),
        ("Day,Month,Year,Hour,Min,Sec,ms,T", "%d,%m,%Y,%H,%M,%S,{ms},{value}", "20500ms"),
    ],
)
def test_a_date_in_several_columns(read, header, form, step):
    right = list(pd.date_range("2024-03-31 20:00", periods=6, freq=step))
    rows = [time.strftime(form).format(ms=time.microsecond // 1000, value=k) for k, time in enumerate(right)]
    text = "\n".join([header, *rows]) + "\n"
    for log in (read(text), tidy_log(pd.read_csv(io.StringIO(text)))):
        assert (list(log.index), log.to_dict("list")) == (right, {"T": list(range(6))})
    assert list(follow_log(io.StringIO(text))) == [(time, {"T": k}) for k, time in enumerate(right)]


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("Hour,Minute,T\n8,30,1\n8,45,2\n9,0,3\n", [8.5, 8.75, 9]),
        ("time (s),ms,T\n7,0,1\n7,500,2\n8,0,3\n", [7, 7.5, 8]),
        ("time (s),Minute,T\n0,0,1\n60,1,2\n120,2,3\n", [0, 60, 120]),
    ],
)
def test_a_number_of_time_in_several_columns(read, text, right):
    assert list(read(text).index) == list(tidy_log(pd.read_csv(io.StringIO(text))).index) == right
    assert [time for time, _ in follow_log(io.StringIO(text))] == right
