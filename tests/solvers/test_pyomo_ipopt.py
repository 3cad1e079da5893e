import os
import subprocess
import sys
from pathlib import Path

import pyomo.environ as pyo
import pytest

import idaes_estim as ie
from idaes_estim.solvers.pyomo_ipopt import BuiltinIpopt, is_installed

# In a process of its own, because Pyomo remembers where it has found an executable.
INITIALISE = """
import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.core.solvers import get_solver
from idaes.core.util.initialization import initialize_by_time_element
from idaes.models.properties.modular_properties import GenericParameterBlock
from idaes.models.properties.modular_properties.examples.BT_ideal import configuration
from idaes.models.unit_models import Flash
import idaes_estim as ie
from idaes_estim.solvers.pyomo_ipopt import is_installed
from tests.cases import cstr_fixed_volume

def flash():
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=False)
    m.fs.aromatics = GenericParameterBlock(**configuration)
    m.fs.flash = unit = Flash(property_package=m.fs.aromatics)
    for variable, value in ((unit.inlet.flow_mol, 1), (unit.inlet.temperature, 368), (unit.heat_duty, 0),
                            (unit.inlet.pressure, 101325), (unit.inlet.mole_frac_comp, 0.5),
                            (unit.deltaP, 0)):
        variable.fix(value)
    return m, unit

if is_installed("ipopt"):
    raise SystemExit(77)
with ie.builtin_ipopt():
    for initialise in (lambda u: u.initialize(), lambda u: u.default_initializer().initialize(u)):
        m, unit = flash()
        initialise(unit)
        pyo.assert_optimal_termination(get_solver().solve(m))
        assert abs(pyo.value(unit.vap_outlet.flow_mol[0]) - 0.3961) < 1e-3
    m = cstr_fixed_volume.build()
    initialize_by_time_element(m.fs, m.fs.time, solver=get_solver())
    pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
    assert abs(m.fs.tank.outlet.temperature[50].value - 304.77568) < 1e-4
assert not is_installed("ipopt")
"""


def test_serves_idaes_initialisers_where_no_executable_is_installed():
    environment = os.environ | {"PATH": str(Path(sys.executable).parent)}
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", INITIALISE], cwd=root, env=environment, capture_output=True, text=True
    )
    if done.returncode == 77:
        pytest.skip("IDAES's own Ipopt is installed")
    assert done.returncode == 0, done.stderr[-2000:]


def test_never_displaces_an_installed_solver():
    if not is_installed("ipopt"):
        pytest.skip("needs the Ipopt executable")
    with ie.builtin_ipopt():
        assert not isinstance(pyo.SolverFactory("ipopt"), BuiltinIpopt)


def test_objective_bounds_duals_and_infeasibility():
    m = pyo.ConcreteModel()
    m.x, m.y, m.limit = pyo.Var(), pyo.Var(bounds=(0, 1)), pyo.Param(initialize=2.5, mutable=True)
    m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    m.budget = pyo.Constraint(expr=pyo.inequality(0, m.x + m.y, m.limit))
    m.profit = pyo.Objective(expr=5 * m.y - (m.x - 2) ** 2, sense=pyo.maximize)
    pyo.assert_optimal_termination(BuiltinIpopt().solve(m))
    assert [m.x.value, m.y.value, m.dual[m.budget]] == pytest.approx([1.5, 1, 1], abs=1e-6)
    m.impossible = pyo.Constraint(expr=m.x >= 4)
    assert BuiltinIpopt().solve(m).solver.termination_condition == pyo.TerminationCondition.infeasible
