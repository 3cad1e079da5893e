import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from idaes_estim import LogError
from idaes_estim.logs import tidy_log


@pytest.mark.parametrize("convert", [np.array, pd.to_timedelta, lambda t: pd.to_datetime(t, unit="s")])
def test_a_time_column_is_sorted_and_merged_in_a_copy(convert):
    frame = pd.DataFrame({"time": convert([2, 1, 1]), "a": [1, 3.5, "Bad"], "note": list("xyz")})
    before = frame.copy()
    log = tidy_log(frame)
    assert list(log.index) == list(convert([1, 2]))
    assert log.to_dict("list") == {"a": [3.5, 1]}
    assert_frame_equal(frame, before)


@pytest.mark.skipif(pd.__version__ < "3", reason="without copy-on-write, only a copy is safe")
def test_a_tidy_log_is_not_copied():
    frame = pd.DataFrame({"a": [1.0, 2.0]}, index=[0.0, 1.0])
    assert np.shares_memory(tidy_log(frame)["a"].to_numpy(), frame["a"].to_numpy())
    assert frame.index.name is None


def test_stray_text_is_named():
    with pytest.raises(LogError, match="row 1, column 'a': 'oops'"):
        tidy_log(pd.DataFrame({"time": [0, 1], "a": [1, "oops"]}))
