"""The small published flowsheets, built with pip alone. `benchmarks/published.py` also runs the large."""

import pytest

import idaes_estim as ie
from tests.published.cases import moving_bed
from tests.published.harness import NAMES, Case, pip_alone

LARGE = {"fixed_bed", "solid_oxide_cell", "subcritical_boiler"}
QUICK = {"mpc_cstr", "akzo_nobel", "peng_robinson_vessel"}


def case_named(name):
    case = Case(name)
    # Only the slow ones need other packages, and whoever asks for those must not get a silent skip.
    assert not case.missing_packages()
    return case


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in NAMES
        if name not in LARGE
    ],
)
def test_reference_filter_and_closed_loop(name):
    case = case_named(name)
    assert case.reference_error() <= case.spec["tolerance"]

    estimates = case.estimator(ie.EKF).run(case.run.log)
    assert estimates.ok.all()
    assert case.final_error(estimates, case.run.truth) < 4

    if name == "leach_tank":
        assert case.plant.report().verdicts["Ce"] == "forgets"
    if name == "mixer_settler":
        # A wild default prior, on the pressure under its liquids, would drive the filter to other states.
        assert len(case.plant.compiled.charts) == 1

    if case.spec["nmpc"]:
        # The pipeline's outlet first moves the wrong way, for five samples.
        loop = case.closed_loop(steps=12 if name == "gas_pipeline" else 6)
        assert loop.estimates.ok.all()
        assert loop.control.ok.all()
        assert case.setpoint_error(loop.truth) < 0.8


@pytest.mark.slow
def test_the_continuous_moving_bed_is_called_unstable_and_offered_its_own_grid():
    with pip_alone():
        m = moving_bed.build(integration="adaptive")
    with pytest.raises(ie.EstimationError, match=r"is unstable.* tenfold .* integration='flowsheet'"):
        ie.simulate(m.plant, inputs={"F": 135}, steps=1)


def test_the_pipeline_takes_sharp_corners_and_settles_where_it_must():
    plant = case_named("gas_pipeline").plant
    for inlet in 58.15, 59:
        outlet = ie.simulate(plant, inputs={"Pin": inlet}, steps=100).truth["Pout"]
        # At a steady flow the squares of the pressures fall in a line, so the outlet's rises as the inlet's.
        assert outlet.iloc[-1] ** 2 - outlet.iloc[0] ** 2 == pytest.approx(inlet**2 - 57**2, rel=0.02)
    assert len(plant.compiled.charts) == 1
