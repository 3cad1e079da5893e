"""Files as historians, loggers and spreadsheets write them."""

import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from idaes_estim import LogError
from idaes_estim.logs import follow_log, read_log, tidy_log

WHEN = "2024-05-21 10:0{m}:0{s}"
LONG = {
    "WinCC": (
        '"VarName";"TimeString";"VarValue";"Validity";"Time_ms"',
        '"{tag}";"21.05.2024 10:0{m}:0{s}";{v},5;1;4543341{m}{s}66,7',
        '"$RT_COUNT$";11;;;',
    ),
    "IP.21": (
        "NAME,IP_TREND_TIME,IP_TREND_VALUE,IP_TREND_QSTATUS",
        "{tag},21-MAY-24 10:0{m}:0{s}.0,{v}.5,Good",
        "",
    ),
    "InfluxDB": ("_time,_field,_value", WHEN + ",{tag},{v}.5", ""),
    "InfluxDB, annotated": (
        "#group,false,false,true,true,false,false,true,true\n#default,_result,,,,,,,\n,result,table,_start,_stop,_time,_value,_field,_measurement",
        ",_result,0,2024-05-21 00:00:00,2024-05-22 00:00:00," + WHEN + ",{v}.5,value,{tag}",
        "",
    ),
    "Ignition": (
        "tagpath,intvalue,floatvalue,stringvalue,dataintegrity,t_stamp",
        "{tag},,{v}.5,,192," + WHEN,
        "",
    ),
    "Wonderware": (
        "DateTime,TagName,Value,vValue,Quality,QualityDetail,OPCQuality",
        WHEN + ",{tag},{v}.5,{v}.5,0,192,192",
        "",
    ),
    "OPC UA": (
        "NodeId,SourceTimestamp,ServerTimestamp,Value,StatusCode",
        "{tag}," + WHEN + ",2024-05-22 00:00:00,{v}.5,Good",
        "",
    ),
    "unknown names": ("Wann,Was,Wieviel", WHEN + ",{tag},{v}.5", ""),
}


def long_text(historian, by_tag=False):
    header, row, footer = LONG[historian]
    rows = [(m, tag, s, v + m) for m in range(5) for tag, s, v in (("Temp", 0, 80), ("Level", 5, 2))]
    rows.sort(key=lambda row: row[2] if by_tag else 0)
    return "\n".join([header, *(row.format(m=m, tag=tag, s=s, v=v) for m, tag, s, v in rows), footer]) + "\n"


@pytest.mark.parametrize("by_tag", [False, True])
@pytest.mark.parametrize("historian", LONG)
def test_long_exports_keep_their_tags_apart(read, historian, by_tag):
    text = long_text(historian, by_tag)
    logs = [read(text)]
    if historian not in ("WinCC", "InfluxDB, annotated", "unknown names"):
        logs.append(tidy_log(pd.read_csv(io.StringIO(text))))
        assert next(follow_log(io.StringIO(text)))[1] == {"Temp": 80.5}
    for log in logs:
        assert list(log) == ["Temp", "Level"]
        assert log["Temp"].dropna().tolist() == [80.5, 81.5, 82.5, 83.5, 84.5]
        assert log["Level"].dropna().tolist() == [2.5, 3.5, 4.5, 5.5, 6.5]
        assert log.index[0] == pd.Timestamp("2024-05-21 10:00")


def test_ignitions_table_has_numbered_tags_and_unix_times(read):
    log = read(
        "tagid,intvalue,floatvalue,dataintegrity,t_stamp\n7,,1.5,192,1716285600000\n8,3,,192,1716285600000\n"
    )
    assert log.iloc[0].to_dict() == {"7": 1.5, "8": 3}
    assert log.attrs["units"] == {"time": "ms"}


@pytest.mark.parametrize(
    ("header", "row", "columns"),
    [
        ("_time,_field,_value,device", "{t},T,{v},{label}", ["north.T", "south.T"]),
        ("time,tag,value,Halle", "{t},T,{v},{label}", ["north.T", "south.T"]),
        ("time,reactor,T,P", "{t},{label},{v},1", ["north.T", "north.P", "south.T", "south.P"]),
    ],
)
def test_one_name_on_two_devices_is_two_sensors(read, header, row, columns):
    rows = [
        row.format(t=t, v=v + t, label=label) for t in range(4) for label, v in (("north", 20), ("south", 21))
    ]
    log = read("\n".join([header, *rows]), repeated="mean")
    assert list(log) == columns
    assert log["south.T"].tolist() == [21, 22, 23, 24]


def test_a_feed_refuses_one_name_on_two_devices():
    with pytest.raises(LogError, match="'north' and 'south'"):
        list(follow_log(io.StringIO("_time,_field,_value,device\n0,T,1,north\n0,T,2,south\n")))


def test_like_sensors_that_take_turns_stay_apart(read):
    assert list(read("time,Code,Value\n" + "".join(f"{k},{'AB'[k % 2]},20.{k}\n" for k in range(8)))) == [
        "A",
        "B",
    ]
    assert list(read("time,ch,x\n0,1,20.5\n0,2,3.5\n1,1,20.6\n1,2,3.6\n")) == ["1", "2"]


def test_labels_of_periods_do_not_split_a_sensor(read):
    rows = "".join(f"{k},{k % 7},{'Auto' if k // 10 % 2 else 'Hand'},{'AB'[k // 4 % 2]}\n" for k in range(60))
    assert list(read("time,value,loop,crew\n" + rows)) == ["value"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("name", ["T1 (°C)", "Füllstand (m³)", "Débit (µS/cm)", "T – Kühler [°C]", "‰"])
def test_encodings_need_no_option(read, name, encoding):
    for rows in (2, 3000):
        text = f"time,{name}\n" + "".join(f"{k},21.{k}\n" for k in range(rows))
        assert list(read(text)) == [name]
        assert_frame_equal(read(text.encode(encoding)), read(text))


def workbook(path, rows, formats=(), epoch=None):
    book = openpyxl.Workbook()
    book.epoch = epoch or book.epoch
    for row in rows:
        book.active.append(row)
    for cell, number_format in zip(book.active["B"][1:], formats, strict=False):
        cell.number_format = number_format
    book.save(path / "log.xlsx")
    return read_log(path / "log.xlsx")


def test_a_percentage_is_read_as_it_shows(tmp_path, read):
    rows = [["time", "valve"], [0, 0.4525], [1, 1]]
    for log in (workbook(tmp_path, rows, ["0%", "0.0%"]), read("time,valve\n0,45.25%\n1,100 %\n")):
        assert (log["valve"].tolist(), log.attrs["units"]) == ([45.25, 100], {"valve": "%"})
    assert workbook(tmp_path, rows, ['0"%"', "0\\%"])["valve"].tolist() == [0.4525, 1]
    with pytest.raises(LogError, match="one format"):
        workbook(tmp_path, rows, ["0%"])


def test_day_counts_follow_the_workbooks_epoch(tmp_path):
    log = workbook(tmp_path, [["date", "T"], [43914.25, 1]], epoch=openpyxl.utils.datetime.CALENDAR_MAC_1904)
    assert log.index[0] == pd.Timestamp("2024-03-25 06:00")


@pytest.mark.parametrize(
    ("name", "step", "digits"),
    [("date", 0.5, 11), ("Timestamp", 0.1, 11), ("date", 0.025, 10), ("date", 60, 5)],
)
def test_day_counts_keep_their_spacing(read, name, step, digits):
    log = read(f"{name},T\n" + "".join(f"{45376 + k * step / 86400:.{digits}f},{k}\n" for k in range(40)))
    np.testing.assert_allclose((log.index - pd.Timestamp("2024-03-25")).total_seconds(), step * np.arange(40))


def test_the_hour_that_comes_twice_is_not_shuffled_in_nanoseconds():
    instants = pd.date_range("2024-10-26 23:00", periods=40, freq="7min", tz="UTC")
    clock = instants.tz_convert("Europe/Berlin").tz_localize(None).as_unit("ns")
    with pytest.raises(LogError, match="zone"):
        tidy_log(pd.DataFrame({"T": np.arange(40.0)}, clock))


def test_a_table_of_spaces_with_no_header(read):
    table = np.random.default_rng(0).uniform(1, 99, (20, 5))
    text = "".join("".join(f"   {value:.7e}" for value in row) + "\n" for row in table)
    with pytest.raises(LogError, match="header="):
        read(text, interval=180)
    np.testing.assert_allclose(read(text, interval=180, header=list("abcde")), table, rtol=1e-6)


def test_a_labview_file(read):
    text = (
        "LabVIEW Measurement|\nSeparator|Tab\nTime|09:00:00.5\n***End_of_Header***|\n|\nChannels|2||\n"
        "Y_Unit_Label|Volts|bar|\nX_Dimension|Time|Time|\nX0|0.0E+0|0.0E+0|\n***End_of_Header***|||\n"
        "X_Value|U|P|Comment\n0.0|1.0|2.0\n0.5|1.1|2.1\n"
    )
    log = read(text.replace("|", "\t"))
    assert log[["U", "P"]].to_dict("index") == {0: {"U": 1, "P": 2}, 0.5: {"U": 1.1, "P": 2.1}}
    assert log.attrs["units"] == {"time": "s", "U": "Volts", "P": "bar"}


def test_single_quotes(read):
    assert read("'time','a, b'\n'0','1.5'\n").to_dict("list") == {"a, b": [1.5]}


@pytest.mark.parametrize(
    "text",
    [
        "time (min),T (K)\n-,-\n0,3.5\n1,4\n",
        "time,T\n0 min,3.5 K\n1 min,4 K\n",
        "time（min）,T（K）\n0,３．５\n1,4\n",
        "time_min,T,Unit\n0,3.5,K\n1,4,K\n",
        "time_min,T unit,T\n0,K,3.5\n1,K,4\n",
        "Units,K\ntime_min,T\n0,3.5\n1,4\n",
        "time,T\n# min,K\n0,3.5\n1,4\n",
        "time,T\nmin,K\n,Av\n0,3.5\n1,4\n",
        "time_min,T/K\n0,3.5\n1,4\n",
    ],
)
def test_every_place_for_a_unit(read, text):
    log = read(text, columns={"T": "T"})
    assert (log.to_dict(), log.attrs["units"]) == ({"T": {0: 3.5, 1: 4}}, {"time": "min", "T": "K"})


def test_a_dead_flow_meter_named_q_is_no_quality_column(read):
    for name in ("Q", "Feed Q"):
        for cells in (("Bad", "Bad"), ("Bad", 1800), ("Bad", 2.5)):
            assert read("time,Feed,{}\n0,1,{}\n1,2,{}\n".format(name, *cells))["Feed"].tolist() == [1, 2]


def test_a_feed_does_not_merge_sensors_under_unknown_names():
    text = "time,Was,Wieviel\n0,Temp,80\n0,Level,2\n"
    with pytest.raises(LogError, match="'Temp' and 'Level'"):
        list(follow_log(io.StringIO(text)))
    rows = follow_log(io.StringIO(text), header="time,tag,value")
    assert [values for _, values in rows] == [{"Temp": 80}, {"Level": 2}]


@pytest.mark.parametrize(
    ("header", "row", "labels", "columns"),
    [
        ("time,id,value", "{t},{label},{v}", "12", ["1", "2"]),
        ("time,sensor,temp", "{t},{label},{v}", "12", ["1", "2"]),
        ("time,address,T,P", "{t},{label},{v},1", "12", ["1.T", "1.P", "2.T", "2.P"]),
        ("time,Raum,T,P", "{t},{label},{v},1", "AB", ["A.T", "A.P", "B.T", "B.P"]),
        ("time,Was,Wieviel", "{t},{label},{v}", "AB", ["A", "B"]),
        ("time,tag,value,Halle", "{t},T,{v},{label}", "AB", ["A.T", "B.T"]),
    ],
)
def test_sensors_that_never_share_a_time_are_not_merged(read, header, row, labels, columns):
    text = "\n".join([header, *(row.format(t=t, label=labels[t % 2], v=20 + t / 8) for t in range(20))])
    assert list(read(text)) == list(tidy_log(pd.read_csv(io.StringIO(text)))) == columns
    with pytest.raises(LogError, match="different sensors"):
        list(follow_log(io.StringIO(text)))


def test_row_numbers_and_modes_are_not_sensors(read):
    text = "id,time,T,valve,crew\n" + "".join(
        f"{k},{k},20.{k},{['Open', 'Closed'][k % 3 > 0]},{'AB'[k // 10]}\n" for k in range(20)
    )
    assert list(read(text)) == ["id", "T"]
    assert len(list(follow_log(io.StringIO(text)))) == 20
    turns = io.StringIO("time,T,crew\n0,1,A\n1,2,B\n")
    assert len(list(follow_log(turns, columns={"crew": None}))) == 2


def test_pairs_of_time_and_value_do_not_share_one_clock(read):
    with pytest.raises(LogError, match="'Time' and 'Time 2'"):
        read("Time,T,Time 2,P\n0,1,5,2\n10,2,15,3\n")
    assert len(read("time,T,Residence time,P\n0,1,5,2\n10,2,15,3\n").columns) == 3


def test_a_feed_reads_units_in_cells_and_refuses_a_change_of_unit(read):
    text, units = "time,tag,value\n0,T,21.5 degF\n0,P,3bar\n1,P,4bar\n", {}
    assert [values for _, values in follow_log(io.StringIO(text), units)] == [{"T": 21.5}, {"P": 3}, {"P": 4}]
    assert units == read(text).attrs["units"] == {"T": "degF", "P": "bar"}
    with pytest.raises(LogError, match="'degF' and in 'degC'"):
        list(follow_log(io.StringIO("time,tag,value,Dim\n0,T,70,degF\n1,T,20,degC\n")))


def test_milliseconds_after_a_colon(read):
    assert read("time,T\n2024-01-01 08:00:00:250,1\n").index[0] == pd.Timestamp("2024-01-01 08:00:00.25")


def test_units_in_names(read):
    units = {"temp_F": "F", "Level mm": "mm", "Q kJ/h": "kJ/h", "T°F": "°F", "TI-1 (degF) PV": "degF"}
    units |= {"FlowGPM": "GPM", "p/bar": "bar", "Temp °F (S/N: 12)": "°F"}
    names = [*units, "T_c", "F in/out", "Ratio C/N"]
    assert read(f"time,{','.join(names)}\n0{',1' * len(names)}\n").attrs["units"] == units


def test_a_unit_in_a_number_format(tmp_path):
    log = workbook(tmp_path, [["time", "T"], [0, 70.5], [1, 71]], ['0.0" °F"', "0\\ \\°\\F"])
    assert (log["T"].tolist(), log.attrs["units"]) == ([70.5, 71], {"T": "°F"})


def test_minutes_and_seconds_are_not_hours_and_minutes(read):
    for name, first, second, step in (("mm:ss", "59:30", "60:00.5", 30.5), ("hh:mm:ss", "0:01", "0:02", 60)):
        log = read(f"Time ({name}),T\n{first},1\n{second},2\n")
        assert (log.index[1] - log.index[0]).total_seconds() == step


@pytest.mark.parametrize("title", ["Unit,CDU-1", "Units,Metric", "h,2"])
def test_a_title_is_no_row_of_units(read, title):
    assert read(f"{title}\ntime,T,P\n0,1,2\n").attrs["units"] == {}


def test_a_feed_goes_on_beside_a_changing_state_and_a_coarse_sensor():
    text = "time,T,NO,pump\n0,1,10,Standby\n1,2,11,Duty\n2,3,10,Duty\n"
    assert len(list(follow_log(io.StringIO(text)))) == 3
    with pytest.raises(LogError, match=r"row 4.*different sensors"):
        list(follow_log(io.StringIO("time,id,value\n0,1,20\n1,1,21\n0,2,80\n")))
