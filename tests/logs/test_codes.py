import numpy as np
import pytest

from idaes_estim.logs.codes import are_codes, error_codes, is_code


@pytest.mark.parametrize(
    ("value", "low", "high", "coded"),
    [
        (9999.0, 0, 100, True),
        (999.0, 985, 990, False),
        (998.0, 0, 1, False),
        (-3.4e38, 0, 1, True),
        (2e31, 1e31, 3e31, False),
        (np.inf, 0, 1, True),
        (np.nan, 0, 1, False),
    ],
)
def test_a_code_is_believed_only_near_plausible_readings(value, low, high, coded):
    assert is_code(value, low, high) == coded
    assert are_codes(np.array([[value, 1.0]]), low, high).tolist() == [[coded, False]]


def test_a_record_vouches_for_the_codes_that_it_comes_near():
    assert error_codes(np.array([990, 999, np.nan, 9999, 1e30])).tolist() == [0, 0, 0, 1, 1]
