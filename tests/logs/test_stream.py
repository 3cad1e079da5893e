import io

import numpy as np
import pytest

from idaes_estim import LogError
from idaes_estim.logs import follow_log


def test_a_row_is_yielded_before_the_next_is_read():
    lines = iter(["Run 7\n", "time;TI;note\n", "s;K;\n", "5;20,5;hot\n", "2;1.234;cold\n"])
    rows = follow_log(lines, columns={"TI": "T"})
    assert next(rows) == (5, {"T": 20.5})
    assert lines.__length_hint__() == 1
    assert list(rows) == [(2, {"T": 1234})]


def test_long_rows_hold_one_tag_and_obey_quality():
    rows = list(follow_log(io.StringIO("time,tag,value,quality\n0,a,1,Good\n0,b,2,Bad\n")))
    np.testing.assert_equal(rows, [(0, {"a": 1}), (0, {"b": np.nan})])


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "empty"), ("time,a\n0,1\n1,x\n", "row 3, column 'a'"), ("time,a\n1/2/2024,1\n", "--dayfirst")],
)
def test_bad_input_is_named(text, message):
    with pytest.raises(LogError, match=message):
        list(follow_log(io.StringIO(text)))
