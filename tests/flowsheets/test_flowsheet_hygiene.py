"""What every ready-made flowsheet promises, before any block is attached."""

import pytest
from idaes.core.util.model_statistics import degrees_of_freedom, large_residuals_set
from pyomo.util.check_units import assert_units_consistent

import idaes_estim as ie
from idaes_estim.flowsheets import tclab, williams_otto

pytestmark = pytest.mark.parametrize("module", [williams_otto, tclab], ids=["williams_otto", "tclab"])


def test_is_square_and_already_solved(module):
    m = module.build_flowsheet()
    assert degrees_of_freedom(m) == 0
    assert not large_residuals_set(m, tol=1e-13)


def test_units_are_consistent(module):
    assert_units_consistent(module.build_flowsheet(samples=2))


def test_builds_silently(module, capfd, caplog):
    module.build_flowsheet()
    assert capfd.readouterr().out == ""
    assert not caplog.records


@pytest.mark.parametrize("option", ["measured", "parameters"])
def test_unknown_tag_is_named(module, option):
    with pytest.raises(ie.TagError, match=f"`{option}` cannot hold 'pH'. Choose from"):
        module.build(**{option: ["pH"]})
