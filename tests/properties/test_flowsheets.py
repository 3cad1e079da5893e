"""IDAES flowsheets on our property functions: building, solving, and changes of phase."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from idaes.core import FlowsheetBlock
from idaes.core.solvers import get_solver
from idaes.core.util import functions
from idaes.models.properties import iapws95
from idaes.models.properties.general_helmholtz import helmholtz_available
from idaes.models.properties.modular_properties.eos.ceos_common import cubic_roots_available
from idaes.models.unit_models import Turbine
from pyomo.core.base.external import AMPLExternalFunction
from scipy.integrate import solve_ivp

import idaes_estim as ie
from idaes_estim.cli.cases import load_case
from idaes_estim.errors import EstimationError, PropertyError
from tests.cases import boiling_vessel
from tests.published.harness import pip_alone

NOISE = {"T": 0.1, "F": 0.1}


def turbine():
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=False)
    m.fs.water = iapws95.Iapws95ParameterBlock()
    m.fs.turbine = unit = Turbine(property_package=m.fs.water)
    unit.inlet.flow_mol.fix(100)
    unit.inlet.enth_mol.fix(iapws95.htpx(T=700 * pyo.units.K, P=5e6 * pyo.units.Pa))
    unit.inlet.pressure.fix(5e6)
    unit.ratioP.fix(0.01)
    unit.efficiency_isentropic.fix(1)
    unit.initialize()
    return m


def quality(m):
    return pyo.value(m.fs.turbine.control_volume.properties_out[0].vapor_frac)


@pytest.mark.parametrize("context", [pip_alone, ie.builtin_ipopt], ids=["no executable", "as installed"])
def test_a_turbine_solves_and_goes_on_working_afterwards(context):
    props = pytest.importorskip("CoolProp.CoolProp").PropsSI
    with context():
        m = turbine()
        for name in "ipopt", "ipopt_v2":
            pyo.assert_optimal_termination(get_solver(name).solve(m))
    expected = props("Q", "S", props("S", "T", 700, "P", 5e6, "Water"), "P", 5e4, "Water")
    for copy in m, m.clone():
        assert quality(copy) == pytest.approx(expected, rel=1e-6)


def test_everything_is_restored_after_an_error_and_after_nesting():
    def patched():
        solver = pyo.SolverFactory.get_class("ipopt")
        methods = AMPLExternalFunction.__init__, AMPLExternalFunction._evaluate, solver.solve
        return methods, solver, helmholtz_available(), cubic_roots_available(), functions.functions_lib()

    def nested_and_failing():
        with ie.builtin_ipopt():
            with ie.builtin_ipopt():
                pass
            assert all([helmholtz_available(), cubic_roots_available(), functions.functions_available()])
            raise ZeroDivisionError

    before = patched()
    with pytest.raises(ZeroDivisionError):
        nested_and_failing()
    assert patched() == before


def test_a_cube_root_declared_beforehand_pickles_with_its_derivatives():
    m = pyo.ConcreteModel()
    m.x, m.cbrt = pyo.Var(initialize=1), pyo.ExternalFunction(library=None, function="cbrt")
    m.root = pyo.Constraint(expr=m.cbrt(m.x) == 2)
    with ie.builtin_ipopt():
        pyo.SolverFactory("ipopt").solve(m)
        assert pyo.value(m.root.body) == pytest.approx(2)
    value, gradient, hessian = pickle.loads(pickle.dumps(m)).cbrt.evaluate_fgh([m.x.value])
    assert [value, *gradient, *hessian] == pytest.approx([2, 1 / 12, -1 / 144])


def test_watertaps_solver_needs_no_library():
    solvers = pytest.importorskip("watertap.core.solvers")
    with pip_alone():
        m = turbine()
        before = quality(m)
        m.fs.turbine.efficiency_isentropic.fix(0.9)
        pyo.assert_optimal_termination(solvers.get_solver().solve(m))
    assert before + 0.02 < quality(m) < 1


def test_unknown_names_and_solutions_out_of_range_are_named():
    m = pyo.ConcreteModel()
    m.h, m.T = pyo.Var(initialize=9000), pyo.Var(initialize=300)
    with ie.builtin_ipopt():
        m.t_hp, m.typo = (
            pyo.ExternalFunction(library="general_helmholtz_external", function=name)
            for name in ("T_hp", "T_ph")
        )
        with pytest.raises(PropertyError, match="typo calls the unknown function 'T_ph'"):
            pyo.value(m.typo("h2o", m.h, 100))
        with pytest.raises(PropertyError, match="no fluid 'water'"):
            pyo.value(m.t_hp("water", m.h, 100))
        m.temperature = pyo.Constraint(expr=m.t_hp("H2O", m.h, 100) == m.T)
        m.enthalpy = pyo.Constraint(expr=m.h == 8000)
        results = pyo.SolverFactory("ipopt").solve(m)
        assert not pyo.check_optimal_termination(results)
        assert "h2o at h = 8000 kJ/kg" in str(results.solver.message)

        # A guess outside the range is no obstacle.
        m.enthalpy.set_value(m.h == 2675.6)
        pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
    assert pyo.value(m.T) == pytest.approx(373.1, abs=0.1)


def test_the_command_line_builds_a_case_file(tmp_path):
    path = tmp_path / "steam.py"
    path.write_text("from tests.properties.test_flowsheets import turbine as build\n")
    assert 0.8 < quality(load_case(str(path)).model) < 0.9


def vessel(feed_enthalpy, duty, volume, outlet_valve):
    with ie.builtin_ipopt():
        return boiling_vessel.build(feed_enthalpy, duty, volume, outlet_valve)


@pytest.fixture(scope="module")
def drying():
    return vessel(45e3, 2e4, 0.2, outlet_valve=True)


@pytest.fixture(scope="module")
def boiling():
    return vessel(1e4, 1e4, 1e-3, outlet_valve=True)


def twin(feed_enthalpy, duties, volume):
    """The vessel's molar enthalpy at each second, by SciPy and CoolProp. The first duty is the steady one."""
    props, feed = pytest.importorskip("CoolProp.CoolProp").PropsSI, boiling_vessel.FEED

    def pressure_and_enthalpy(holdups):
        return props(
            ["P", "Hmolar"], "Dmolar", holdups[0] / volume, "Umolar", holdups[1] / holdups[0], "Water"
        )

    def rates(_, holdups, duty):
        p, h = pressure_and_enthalpy(holdups)
        outflow = feed * p / boiling_vessel.PRESSURE
        return [feed - outflow, feed * feed_enthalpy - outflow * h + duty]

    start = feed_enthalpy + duties[0] / feed
    density, energy = props(["Dmolar", "Umolar"], "P", boiling_vessel.PRESSURE, "Hmolar", start, "Water")
    holdups, enthalpies = volume * density * np.array([1, energy]), [start]
    for duty in duties[1:]:
        holdups = solve_ivp(rates, (0, 1), holdups, "Radau", args=(duty,), rtol=1e-7).y[:, -1]
        enthalpies.append(pressure_and_enthalpy(holdups)[1])
    return enthalpies


@pytest.mark.parametrize(
    ("name", "feed_enthalpy", "volume", "duties", "edge"),
    [("drying", 45e3, 0.2, (2e4, 6e4, 2e4), 1), ("boiling", 1e4, 1e-3, (1e4, 3e4, -3e4), 0)],
)
def test_estimators_follow_steam_across_the_saturation_line_and_back(
    request, name, feed_enthalpy, volume, duties, edge
):
    plant, (steady, high, low) = request.getfixturevalue(name).plant, duties
    inputs = pd.DataFrame({"Q": [high] * 7 + [low] * 8})
    run = ie.simulate(plant, inputs=inputs, measurement_noise=NOISE, seed=0)
    one_phase = (run.truth["vapour"] == edge).to_numpy()
    assert np.count_nonzero(np.diff(one_phase)) == 2
    assert run.truth["h"].to_numpy() == pytest.approx(
        twin(feed_enthalpy, [steady, *inputs.Q[:-1]], volume), 1e-5
    )
    for kind, options in (ie.EKF, {}), (ie.UKF, {}), (ie.MHE, {"horizon": 3}):
        estimator = kind(plant=plant, measurement_noise=NOISE, **options)
        estimator.construct()
        estimates = estimator.run(run.log)
        assert estimates.ok.all()
        errors = (estimates.mean["h"] - run.truth["h"]).abs() / estimates.std["h"]
        assert errors.median() < 1.5
        assert errors.iloc[-1] < 4


def test_sigma_points_on_both_sides_of_the_line_do_not_mislead_the_ukf(boiling):
    inputs = pd.DataFrame({"Q": [3e4] * 7 + [-3e4] * 10})
    ukf = ie.UKF(plant=boiling.plant, measurement_noise=NOISE)
    ukf.construct()
    for seed in range(3):
        run = ie.simulate(boiling.plant, inputs=inputs, measurement_noise=NOISE, seed=seed)
        estimates = ukf.run(run.log)
        errors = ((estimates.mean - run.truth).abs() / estimates.std)[["h", "T", "F"]]
        assert estimates.ok.all()
        assert (errors < 4).all(axis=None)


@pytest.mark.parametrize(
    ("kind", "options"), [(ie.EnKF, {"n_members": 30}), (ie.ParticleFilter, {"n_particles": 50})]
)
def test_a_sampling_filter_is_not_ok_while_lost_in_a_vessel_that_has_filled(boiling, kind, options):
    inputs = pd.DataFrame({"Q": [3e4] * 7 + [-3e4] * 7})
    run = ie.simulate(boiling.plant, inputs=inputs, measurement_noise=NOISE, seed=3)
    estimator = kind(plant=boiling.plant, measurement_noise=NOISE, **options)
    estimator.construct()
    estimates = estimator.run(run.log)
    errors = (estimates.mean["F"] - run.truth["F"]).abs() / estimates.std["F"]
    assert estimates.ok.iloc[:11].all()
    assert (errors[estimates.ok] < 4).all()


def test_nmpc_dries_wet_steam(drying):
    estimator = ie.EKF(plant=drying.plant, measurement_noise=NOISE)
    controller = ie.NMPC(plant=drying.plant, horizon=4, setpoints={"T": 445}, bounds={"Q": (0, 1e5)})
    estimator.construct()
    controller.construct()
    loop = ie.simulate(
        drying.plant, steps=6, measurement_noise=NOISE, seed=0, estimator=estimator, controller=controller
    )
    assert loop.control.ok.all()
    assert loop.truth["vapour"].iloc[0] < 1 == loop.truth["vapour"].iloc[-1]
    assert loop.truth["T"].iloc[-1] == pytest.approx(445, abs=0.5)


def test_nmpc_superheats_steam_though_saturation_ties_its_temperature_to_its_pressure():
    m = vessel(45e3, 2e4, 0.2, outlet_valve=True)
    steam = m.fs.vessel.control_volume.properties_out
    m.with_valve = ie.PlantModel(
        inputs={"Q": m.fs.vessel.heat_duty, "opening": m.fs.opening},
        measured={"T": steam[:].temperature, "P": steam[:].pressure},
        sample_time=1,
    )
    m.nmpc = ie.NMPC(
        plant=m.with_valve,
        horizon=5,
        setpoints={"T": 448, "P": 5e5},
        weights={"T": 1, "P": 1e-6},
        bounds={"Q": (0, 1e5), "opening": (0.4, 2)},
    )
    loop = ie.simulate(m.with_valve, steps=14, controller=m.nmpc)
    assert loop.control.ok.all()
    assert loop.truth[["T", "P"]].iloc[-1].tolist() == pytest.approx([448, 5e5], rel=1e-3)


def test_nmpc_superheats_steam_in_a_vessel_too_small_for_its_pressure_to_move():
    plant = vessel(45e3, 2e4, 2e-3, outlet_valve=True).plant
    controller = ie.NMPC(plant=plant, horizon=4, setpoints={"T": 470}, bounds={"Q": (0, 1e6)})
    controller.construct()
    loop = ie.simulate(plant, steps=10, controller=controller)
    assert loop.control.ok.all()
    assert loop.truth["T"].iloc[-1] == pytest.approx(470, abs=0.5)


def test_nmpc_reaches_a_set_point_that_it_has_no_slope_towards(boiling):
    controller = ie.NMPC(plant=boiling.plant, horizon=4, setpoints={"vapour": 0.02}, bounds={"Q": (0, 1e5)})
    controller.construct()
    loop = ie.simulate(boiling.plant, steps=7, controller=controller)
    assert loop.control.ok.all()
    assert loop.truth["vapour"].iloc[[0, -1]].tolist() == pytest.approx([0, 0.02], abs=5e-4)


def test_mhe_has_no_failed_step_where_water_only_just_boils(boiling):
    log = ie.simulate(boiling.plant, inputs={"Q": 3e4}, steps=7, measurement_noise=NOISE, seed=0).log
    mhe = ie.MHE(plant=boiling.plant, measurement_noise=NOISE, horizon=3)
    mhe.construct()
    assert mhe.run(log).ok.all()


def test_steam_condenses_at_a_given_pressure_where_its_energy_holdup_peaks():
    props, feed = pytest.importorskip("CoolProp.CoolProp").PropsSI, boiling_vessel.FEED
    plant, duties = vessel(1e4, 1e4, 1e-3, outlet_valve=False).plant, [4e4, 4e4, -4e4, -4e4, -4e4]
    run = ie.simulate(plant, inputs=pd.DataFrame({"Q": duties}), measurement_noise=NOISE, seed=0)

    def rate(_, h, duty):
        held = 1e-3 * props("Dmolar", "P", boiling_vessel.PRESSURE, "Hmolar", h[0], "Water")
        return (feed * (1e4 - h) + duty) / held

    expected = [11000.0]
    for duty in duties[:-1]:
        expected.append(solve_ivp(rate, (0, 1), expected[-1:], args=(duty,), rtol=1e-9).y[0, -1])
    assert run.truth["vapour"].max() > 0 == run.truth["vapour"].iloc[-1]
    assert run.truth["h"].tolist() == pytest.approx(expected, rel=1e-4)
    ekf = ie.EKF(plant=plant, measurement_noise=NOISE)
    ekf.construct()
    estimates = ekf.run(run.log)
    assert estimates.ok.all()
    assert abs(estimates.mean["h"].iloc[-1] - expected[-1]) < 4 * estimates.std["h"].iloc[-1]


def test_a_run_that_leaves_the_range_names_the_state(drying):
    with pytest.raises(EstimationError, match=r"h2o at h = .* is outside the fluid's range"):
        ie.simulate(drying.plant, inputs={"Q": 1e6}, steps=8)


@pytest.mark.slow
def test_the_compiled_model_steps_in_another_process(drying):
    model = drying.plant.compiled
    script = (
        "import pickle, sys; model = pickle.load(sys.stdin.buffer);"
        "print(model.step(model.start, 3 * model.start.u, 6.0).x[0])"
    )
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(model), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    assert float(done.stdout) == pytest.approx(
        model.step(model.start, 3 * model.start.u, 6.0).x[0], rel=1e-12
    )
