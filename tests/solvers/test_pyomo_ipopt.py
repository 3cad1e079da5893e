import os
import subprocess
import sys
from pathlib import Path

import pyomo.environ as pyo
import pytest
from pyomo.contrib.solver.common.factory import SolverFactory as NewSolverFactory
from pyomo.dae import ContinuousSet, DerivativeVar

import idaes_estim as ie
from idaes_estim.solvers.pyomo_ipopt import BuiltinIpopt, BuiltinIpoptV2, is_installed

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


def bowl(sense=pyo.minimize):
    """The optimum is x = 1.5, on its lower bound, y = 1, on its upper, and z = 2."""
    m = pyo.ConcreteModel()
    m.x, m.y, m.z = pyo.Var(initialize=3, bounds=(1.5, 9)), pyo.Var(bounds=(None, 1)), pyo.Var(initialize=1)
    m.root = pyo.Constraint(expr=m.z**2 == 4)
    m.cost = pyo.Objective(expr=int(sense) * (m.x**2 - 5 * m.y + m.z), sense=sense)
    for name in ("dual", "ipopt_zL_out", "ipopt_zU_out"):
        m.add_component(name, pyo.Suffix(direction=pyo.Suffix.IMPORT))
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor.update([(m.x, 10), (m.y, 0.2), (m.z, 3), (m.root, 0.1), (m.cost, 7)])
    return m


@pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])
@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("scaling", ["gradient-based", "user-scaling"])
def test_values_and_multipliers_are_the_executables(sense, later, scaling):
    for solver in [BuiltinIpopt()] + ([pyo.SolverFactory("ipopt")] if is_installed("ipopt") else []):
        m = bowl(sense)
        results = solver.solve(m, load_solutions=not later, options={"nlp_scaling_method": scaling})
        if later:
            assert m.x.value == 3
            m.solutions.load_from(results)
        assert [m.x.value, m.y.value, m.z.value] == pytest.approx([1.5, 1, 2], abs=1e-6)
        multipliers = [m.ipopt_zL_out[m.x], m.ipopt_zU_out[m.y], m.dual[m.root]]
        assert multipliers == pytest.approx([int(sense) * value for value in (3, -5, 0.25)], abs=1e-5)
        assert results.solver.time >= 0


@pytest.mark.parametrize(
    "arguments",
    [
        {"options_string": "tol=1e-6 max_iter=1"},
        {"options": "max_iter = 1"},
        {"options": {"max_iter": "1", "outlev": 5, "linear_solver": "ma57", "halt_on_ampl_error": "yes"}},
        {"options": {"OF_max_iter": 1, "OF_ma57_automatic_scaling": "yes"}},
        {"solver_options": {"maxit": 1.0}, "symbolic_solver_labels": True},
    ],
    ids=str,
)
def test_options_in_any_spelling_take_effect(arguments, capfd):
    results = BuiltinIpopt().solve(bowl(), **arguments)
    assert results.solver.termination_condition == pyo.TerminationCondition.maxIterations
    assert capfd.readouterr().out == ""


def test_assigned_options_a_log_file_and_a_bad_option(tmp_path):
    solver = BuiltinIpopt()
    solver.options = {"tol": 1e-6}
    solver.options.max_iter = 1
    solver.solve(bowl(), logfile=tmp_path / "ipopt.log")
    assert "Number of Iterations....: 1" in (tmp_path / "ipopt.log").read_text()
    with pytest.raises(ie.EstimationError, match="tolerance"):
        solver.solve(bowl(), options={"tolerance": 1})


def test_scaling_factors_decide_when_a_tiny_equation_is_solved():
    def root(solver, **options):
        m = pyo.ConcreteModel()
        m.x = pyo.Var(initialize=1)
        m.tiny = pyo.Constraint(expr=1e-12 * m.x**2 == 4e-12)
        m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        m.scaling_factor[m.tiny] = 1e12
        solver.solve(m, options=options)
        return m.x.value

    assert root(BuiltinIpopt()) == 1
    assert root(BuiltinIpopt(), nlp_scaling_method="user-scaling") == pytest.approx(2)
    assert root(BuiltinIpoptV2()) == pytest.approx(2)


def test_an_equation_of_fixed_variables_is_checked_and_passed_over():
    m = pyo.ConcreteModel()
    m.x, m.a = pyo.Var(initialize=1), pyo.Var()
    m.a.fix(1)
    m.root, m.given = pyo.Constraint(expr=m.x**2 == 4), pyo.Constraint(expr=m.a == 1)
    pyo.assert_optimal_termination(BuiltinIpoptV2().solve(m))
    assert m.x.value == pytest.approx(2)
    m.a.fix(2)
    assert BuiltinIpoptV2().solve(m).solver.termination_condition == pyo.TerminationCondition.infeasible


@pytest.mark.parametrize("factory", [pyo.SolverFactory, NewSolverFactory], ids=["classic", "new"])
def test_nmpc_and_mhe_take_a_solver_of_either_interface(factory):
    if not is_installed("ipopt"):
        pytest.skip("needs the Ipopt executable")
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 1))
    m.x, m.u = pyo.Var(m.t, initialize=1), pyo.Var(m.t, initialize=1)
    m.dx = DerivativeVar(m.x)
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[t] - m.x[t])
    m.plant = ie.PlantModel(inputs={"u": m.u}, measured={"x": m.x}, sample_time=1)
    shared = {"plant": m.plant, "horizon": 3, "solver": factory("ipopt"), "time_limit": 60}
    m.mhe = ie.MHE(measurement_noise={"x": 0.01}, **shared)
    m.nmpc = ie.NMPC(setpoints={"x": 1.7}, bounds={"u": (0, 4)}, **shared)
    run = ie.simulate(m.plant, steps=4, estimator=m.mhe, controller=m.nmpc)
    assert run.control.ok.all()
    assert run.estimates.ok.all()
    assert run.truth["x"].iloc[-1] == pytest.approx(1.7, abs=0.02)
    m.hasty = ie.NMPC(setpoints={"x": 1.7}, bounds={"u": (0, 4)}, solver_options={"max_iter": 1}, **shared)
    assert not m.hasty.step({"x": 1.0}).ok
