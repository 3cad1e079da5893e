import pytest

from idaes_estim import LogError
from idaes_estim.logs import match_columns


def test_names_come_before_aliases_and_indices_are_not_units():
    columns = ["Heater 1 (%)", "Temperature 1", " t1 [K]", "x[1]"]
    aliases = {"Q1": ["heater 1"], "T1": ["Temperature 1"]}
    assert match_columns(columns, ["Q1", "T1", "x"], aliases) == {"Q1": "Heater 1 (%)", "T1": " t1 [K]"}


def test_tags_that_differ_in_case_stay_apart():
    assert match_columns(["T (K)"], ["t", "T"], {}) == {"T": "T (K)"}


@pytest.mark.parametrize(("columns", "tags"), [(["T (K)", "T (degC)"], ["T"]), (["ca"], ["CA", "Ca"])])
def test_ambiguity_is_refused(columns, tags):
    with pytest.raises(LogError, match="--column"):
        match_columns(columns, tags, {})
