"""What every ready-made flowsheet promises."""

import pyomo.environ as pyo
import pytest
from idaes.core.util.model_statistics import degrees_of_freedom
from pyomo.util.check_units import assert_units_consistent

import idaes_estim as ie
from idaes_estim.flowsheets import activated_sludge, bsm1, tclab, williams_otto, williams_otto_plant


@pytest.mark.parametrize(
    ("module", "options", "residual"),
    [
        (williams_otto, {}, 1e-13),
        (tclab, {}, 1e-13),
        (activated_sludge, {}, 1e-7),
        (williams_otto_plant, {}, 1e-7),
        (bsm1, {"known_influent": False}, 1e-7),
    ],
)
def test_builds_silently_and_solved_then_takes_only_its_own_tags(module, options, residual, capfd, caplog):
    m = module.build_flowsheet(samples=2, **options)
    assert capfd.readouterr().out == ""
    assert not caplog.records
    assert degrees_of_freedom(m) == 0
    assert_units_consistent(m)
    for equation in m.component_data_objects(pyo.Constraint, active=True):
        # BSM1's mixer has a water balance with terms of 1e11 g/d.
        allowed = 1e-4 if "mixing" in equation.name else residual
        assert abs(pyo.value(equation.body - equation.upper)) < allowed, equation.name

    for option in ("measured", "parameters"):
        with pytest.raises(ie.TagError, match=f"`{option}` cannot hold 'pH'. Choose from"):
            module.attach_plant(m.fs, **{option: ["pH"]})
    module.attach_plant(m.fs)
    ranged = module.INPUT_RANGES.keys() - {"S_NH_0"}  # Which the soft sensor infers.
    assert ranged <= m.fs.plant.config.inputs.keys()
