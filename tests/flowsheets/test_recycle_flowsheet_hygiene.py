"""What every ready-made flowsheet promises, for those that find their own steady state."""

import pyomo.environ as pyo
import pytest
from idaes.core.util.model_statistics import degrees_of_freedom
from pyomo.util.check_units import assert_units_consistent

import idaes_estim as ie
from idaes_estim.flowsheets import activated_sludge, bsm1, williams_otto_plant

pytestmark = pytest.mark.parametrize("module", [activated_sludge, bsm1, williams_otto_plant])


def test_builds_silently_square_solved_and_in_consistent_units(module, capfd, caplog):
    m = module.build_flowsheet(samples=2)
    assert capfd.readouterr().out == ""
    assert not caplog.records
    assert degrees_of_freedom(m) == 0
    assert_units_consistent(m)
    for equation in m.component_data_objects(pyo.Constraint, active=True):
        # The mixer's water balance has terms of 1e11 g/d.
        allowed = 1e-4 if "mixing" in equation.name else 1e-7
        assert abs(pyo.value(equation.body - equation.upper)) < allowed, equation.name


def test_tags_are_checked_and_ranges_name_inputs(module):
    m = module.build_flowsheet(samples=1)
    for option in ("measured", "parameters"):
        with pytest.raises(ie.TagError, match=f"`{option}` cannot hold 'pH'. Choose from"):
            module.attach_plant(m.fs, **{option: ["pH"]})
    module.attach_plant(m.fs)
    assert module.INPUT_RANGES.keys() <= m.fs.plant.config.inputs.keys()
