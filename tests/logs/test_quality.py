import io

import numpy as np
import pandas as pd
import pytest

from idaes_estim import LogError
from idaes_estim.logs import follow_log, tidy_log

NAN = np.nan
# A good flag and one that is not. OPC DA's come from its layout QQSSSSLL, and UA's from its table of codes.
PAIRS = """
192 0|192 24|216 64|193 84|448 280|49344 49176|-16192 -16360|262336 262168|192 600|192.0 24.0|0xC0 0x18
|0x00C0 0x0000|16#C0 16#18|C0 18|C0h 1Ch|&HC0 &H0|11000000 00011000|0b11000000 0b01000000|0 2147483648 |0
-2147483648|0 1073741824|0x00000000 0x80310000|0x00960000 0x40930000|9830400 2156593152|1024 2147484672 |0
0x00A50000|Good Bad|GOOD UNCERTAIN|GoodLocalOverride BadSensorFailure|Good GoodNoData|Good_Provisional
Bad_Stale |StatusCode(Good) StatusCode(BadNoData)|OPC_QUALITY_GOOD OPC_QUALITY_BAD|192(Good) 24(Bad)|True
False|G B|OK Fault
"""


def by_file(read, text, **options):
    return read(text, **options)


def by_frame(read, text, **options):
    return tidy_log(pd.read_csv(io.StringIO(text), dtype={"T quality": str, "quality": str}), **options)


def by_stream(read, text, **options):
    return pd.DataFrame([values for _, values in follow_log(io.StringIO(text), **options)])


@pytest.mark.parametrize("route", [by_file, by_frame, by_stream])
def test_codes_in_every_notation(read, route):
    for good, bad in map(str.split, PAIRS.split("|")):
        for text in ("time,T,T quality\n0,20,{}\n1,5,{}\n", "time,tag,value,quality\n0,T,20,{}\n1,T,5,{}\n"):
            log = route(read, text.format(good, bad))
            np.testing.assert_array_equal(log["T"], [20, NAN], f"{good}, {bad}")


def test_every_code_of_opc_ua(read):
    codes = vars(pytest.importorskip("asyncua.ua.status_codes").StatusCodes)
    codes = {name: code for name, code in codes.items() if isinstance(code, int) and name[0] != "_"}
    right = [name.startswith("Good") and name != "GoodNoData" for name in codes]
    for flags in (codes, codes.values(), map(hex, codes.values())):
        rows = "".join(f"{k},T,1,{flag}\n" for k, flag in enumerate(flags))
        assert read("time,tag,value,StatusCode\n" + rows)["T"].notna().tolist() == right


@pytest.mark.parametrize("route", [by_file, by_frame, by_stream])
@pytest.mark.parametrize(
    ("text", "options", "right"),
    [
        ("time,A,A quality,T,T quality\n0,1,192,55,24\n1,2,192,55,24\n", {}, [NAN, NAN]),
        ("time,A,A quality,T,T quality\n0,1,192,55,0\n1,2,192,55,0\n", {}, [NAN, NAN]),
        ("time,A,A status,T,T status\n0,1,192,55,24\n1,2,192,55,24\n", {}, [NAN, NAN]),
        ("time,tag,value,State\n0,T,1,Good\n1,T,2,Bad\n", {}, [1, NAN]),
        ("time,T,T_Health\n0,1,Good\n1,2,Bad\n", {}, [1, NAN]),
        ("time,Tagname,Value,Confidence\n0,T,1,100\n1,T,2,-1\n2,T,3,0\n", {}, [1, NAN, NAN]),
        ("time,T,Quality\n0,1,24\n1,2,24\n", {}, [NAN, NAN]),
        ("time,T,T_Q\n0,1,Good\n1,2,Bad\n", {}, [1, NAN]),
        ("time,T,Quality of T\n0,1,192\n1,2,8\n", {}, [1, NAN]),
        ("time,T,T (quality)\n0,1,192\n1,2,8\n", {}, [1, NAN]),
        ("time,T,T valid\n0,1,1\n1,2,0\n", {}, [1, NAN]),
        ("time,A,T,Quality\n0,1,1,Good\n1,2,2,Bad\n", {}, [1, NAN]),
        ("time,A,Quality,T,Quality\n0,1,Bad,1,Good\n1,2,Good,2,Bad\n", {}, [1, NAN]),
        ("time,T,T quality\n0,20,0\n1,0,2147483648\n", {"good_quality": [0]}, [20, NAN]),
        ("time,T,T quality\n0,20,0xC0\n1,0,216\n", {"good_quality": [192]}, [20, NAN]),
        (
            "time,T,T status\n0,20,Good\n1,0,Bad\n2,21,Substituted\n",
            {"good_quality": ["Good"]},
            [20, NAN, NAN],
        ),
        ("time,TagName,Value,Quality,OPCQuality\n0,T,20,133,192\n1,T,0,1,24\n", {}, [20, NAN]),
        ("time,TagName,Value,OPCQuality\n0,T,20,0\n", {}, [NAN]),
        (
            "Name,time,Value,Good,Questionable\nT,0,20,True,False\nT,1,248,False,False\nT,2,9,True,True\n",
            {},
            [20, NAN, NAN],
        ),
    ],
)
def test_quality_columns(read, route, text, options, right):
    np.testing.assert_array_equal(route(read, text, **options)["T"], right)


@pytest.mark.parametrize(
    ("name", "first", "later"), [("quality", 24, 192), ("quality", 0, 192), ("status", 0, 2**31)]
)
def test_the_whole_column_is_looked_at(read, name, first, later):
    log = read(f"time,T,T {name}\n" + "".join(f"{k},20,{first if k < 250 else later}\n" for k in range(400)))
    assert log["T"].notna().tolist() == [later != 192] * 250 + [later == 192] * 150
    assert list(log) == ["T"]


def test_a_products_quality_and_a_pumps_status_are_data(read):
    text = "time,steam,steam quality,pump,pump status,Feed,Feed Q\n0,1,1,5,1,1,190\n1,2,0.95,0,0,1,192\n"
    assert read(text).count().tolist() == [2] * 6
    wet = "time,steam,steam quality\n0,1,1\n1,2,1\n"
    with pytest.raises(LogError, match=r"--good-quality.*--column"):
        read(wet)
    assert read(wet, columns={"steam quality": "x"})["x"].tolist() == [1, 1]


def test_a_feed_waits_to_learn_what_zero_means():
    def readings(header, rows):
        feed = follow_log(io.StringIO(header + "".join(f"\n{k},{row}" for k, row in enumerate(rows))))
        return [values["T"] for _, values in feed]

    for header in ("time,T,T quality", "time,T,Quality"):
        np.testing.assert_equal(readings(header, ["0,0"] * 30 + ["20,192"]), [NAN] * 30 + [20])
        assert readings(header, [f"{k},0" for k in range(9)]) == list(range(9))
        with pytest.raises(LogError, match=r"no reading moves.*--good-quality"):
            readings(header, ["0,0"] * 300)
        with pytest.raises(LogError, match=r"row 11.*earlier rows.*--good-quality"):
            readings(header, [f"{k},0" for k in range(9)] + ["20,192"])
    with pytest.raises(LogError, match="earlier rows of quality 24"):
        readings("time,T,T status", ["5,24", "20,192"])


@pytest.mark.parametrize(
    "text",
    [
        "time,T,T quality\n0,55,0\n1,{},0\n",
        "time,T,Quality\n0,55,0\n1,{},0\n",
        "time,tag,value,quality\n0,T,55,0\n0,P,1,0\n1,T,{},0\n1,P,1,0\n",
    ],
)
def test_zeros_alone_are_good_only_where_a_reading_moves(read, text):
    assert read(text.format(56))["T"].tolist() == [55, 56]
    with pytest.raises(LogError, match=r"no reading moves.*good_quality"):
        read(text.format(55))
    assert read(text.format(55), good_quality=[0])["T"].tolist() == [55, 55]
    assert read(text.format(55), good_quality=[192])["T"].isna().all()
