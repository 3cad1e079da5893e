"""The small published flowsheets, built with pip alone. `benchmarks/published.py` also runs the large."""

import pytest

import idaes_estim as ie
from tests.published.harness import NAMES, Case

LARGE = {
    "fixed_bed",
    "mixer_settler",
    "solid_oxide_cell",
    "subcritical_boiler",
    "feedwater_heater",
    "steam_tank_pid",
}
NOT_YET = {"tga_reduction", "gas_pipeline", "leach_tank"}


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LARGE | NOT_YET])
def test_reference_filter_and_closed_loop(name):
    case = Case(name)
    if missing := case.missing_packages():
        pytest.skip(f"needs {missing}")
    assert case.reference_error() <= case.spec["tolerance"]

    estimates = case.estimator(ie.EKF).run(case.run.log)
    assert estimates.ok.all()
    assert case.final_error(estimates, case.run.truth) < 4

    if case.spec["nmpc"]:
        loop = case.closed_loop(steps=6)
        assert loop.estimates.ok.all()
        assert loop.control.ok.all()
        assert case.setpoint_error(loop.truth) < 0.8
