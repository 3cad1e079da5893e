"""The small published flowsheets, built with pip alone. `benchmarks/published.py` also runs the large."""

import pytest

import idaes_estim as ie
from tests.published.harness import NAMES, Case

LARGE = {
    "fixed_bed",
    "mixer_settler",
    "solid_oxide_cell",
    "subcritical_boiler",
    "steam_tank_pid",
}
# Its NMPC does not converge reliably; see the limits in the manual.
OPEN_LOOP_ONLY = {"gas_pipeline"}


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LARGE])
def test_reference_filter_and_closed_loop(name):
    case = Case(name)
    if missing := case.missing_packages():
        pytest.skip(f"needs {missing}")
    assert case.reference_error() <= case.spec["tolerance"]

    estimates = case.estimator(ie.EKF).run(case.run.log)
    assert estimates.ok.all()
    assert case.final_error(estimates, case.run.truth) < 4

    if name == "leach_tank":
        assert case.plant.report().verdicts["Ce"] == "forgets"
    if name == "gas_pipeline":
        # At a steady flow the squares of the pressures fall in a line, so the outlet's rises as the inlet's.
        outlet = ie.simulate(case.plant, inputs={"Pin": 59}, steps=100).truth["Pout"]
        assert outlet.iloc[-1] ** 2 - outlet.iloc[0] ** 2 == pytest.approx(59**2 - 57**2, rel=0.02)

    if case.spec["nmpc"] and name not in OPEN_LOOP_ONLY:
        loop = case.closed_loop(steps=6)
        assert loop.estimates.ok.all()
        assert loop.control.ok.all()
        assert case.setpoint_error(loop.truth) < 0.8
