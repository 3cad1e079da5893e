"""Against IDAES's own libraries, CoolProp and closed forms.

The tables were computed through Pyomo 6.11 with the libraries of IDAES/idaes-ext at commit cee874dd, on the
fluid files of idaes-pse 2.13.0. Each derivative was checked by differences, and left empty if it failed.
"""

import shutil
from pathlib import Path

import casadi as ca
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from idaes_estim.errors import PropertyError
from idaes_estim.properties import helmholtz
from idaes_estim.properties.fluid import load_fluid, shipped_folder
from idaes_estim.properties.roots import root_function

HELMHOLTZ, CUBIC = (
    pd.read_csv(Path(__file__).parent / "tables" / f"{name}.csv.gz") for name in ("helmholtz", "cubic")
)
FLUIDS = sorted(set(HELMHOLTZ.fluid))
# CoolProp has the same equation of state for these.
IN_COOLPROP = {
    "h2o": "Water",
    "co2": "CO2",
    "nh3": "Ammonia",
    "propane": "Propane",
    "isobutane": "IsoButane",
    "r134a": "R134a",
    "r227ea": "R227EA",
    "r32": "R32",
}


def function(fluid, name):
    return helmholtz.helmholtz_function(load_fluid(fluid), name)


def value(fluid, name, *numbers):
    return function(fluid, name).jet(numbers)[0]


def assert_row(found, row, letters):
    numbers = [row[letter] for letter in letters if not np.isnan(row[letter])]
    derivatives = found.derivatives(numbers)
    assert derivatives.pop(()) == pytest.approx(row["value"], rel=1e-6, abs=0), row
    for term, derivative in derivatives.items():
        expected = row["d_" + "".join(letters[i] for i in term)]
        # Where a derivative is really zero, the table holds rounding.
        rounding = 1e-10 * abs(row["value"]) / np.prod([abs(numbers[i]) or 1 for i in term]) + 1e-30
        if not np.isnan(expected):
            assert derivative == pytest.approx(expected, rel=1e-4, abs=rounding), (term, row)


@pytest.mark.parametrize("fluid", FLUIDS)
def test_helmholtz_table(fluid):
    for row in HELMHOLTZ[HELMHOLTZ.fluid == fluid].to_dict("records"):
        assert_row(function(fluid, row["function"]), row, "ab")


def test_cubic_table():
    for row in CUBIC.to_dict("records"):
        assert_row(root_function(row["function"]), row, "bcd")


def test_every_function_that_idaes_declares_exists():
    from idaes.models.properties.general_helmholtz.helmholtz_functions_map import external_function_map

    assert {entry["fname"] for entry in external_function_map.values()} <= helmholtz.NAMES


@pytest.mark.parametrize("fluid", IN_COOLPROP)
def test_sweep_against_coolprop(fluid):
    """IDAES leaves out the terms of water and CO2 that only count near the critical point."""
    props = pytest.importorskip("CoolProp.CoolProp").PropsSI
    data, name, rng = load_fluid(fluid), IN_COOLPROP[fluid], np.random.default_rng(0)
    coldest, hottest = 1.1 * max(data["Tt"], data["T_min"]), min(data["T_max"], props("Tmax", name))
    for _ in range(40):
        T, p = rng.uniform(coldest, hottest), data["Pc"] * 10 ** rng.uniform(-3, 0.7)
        density = props("D", "T", T, "P", 1e3 * p, name)
        if abs(T / data["Tc"] - 1) < 0.2 and abs(density / data["rhoc"] - 1) < 0.85:
            continue
        point = density / data["rho_star"], data["T_star"] / T
        phase = "liq" if density > data["rhoc"] else "vap"
        assert value(fluid, f"v_{phase}_tp", T, p) * density == pytest.approx(1, rel=2e-5)
        assert value(fluid, "cp", *point) == pytest.approx(props("C", "T", T, "D", density, name) / 1e3, 1e-4)
        assert value(fluid, "T_hp", value(fluid, "h", *point), p) == pytest.approx(T, rel=2e-5)
    for T in rng.uniform(coldest, 0.9 * data["Tc"], 10):
        assert value(fluid, "p_sat_t", T) == pytest.approx(props("P", "T", T, "Q", 0, name) / 1e3, rel=2e-5)


def test_wet_steam_and_transport_against_coolprop():
    props, rng = pytest.importorskip("CoolProp.CoolProp").PropsSI, np.random.default_rng(1)
    for p, h in zip(10 ** rng.uniform(0.5, 4, 60), rng.uniform(50, 4000, 60), strict=True):
        T, density, s, quality = props(["T", "D", "S", "Q"], "H", 1e3 * h, "P", 1e3 * p, "Water")
        found = [value("h2o", name, h, p) for name in ("T_hp", "v_hp", "s_hp")]
        assert found == pytest.approx([T, 1 / density, s / 1e3], rel=1e-6)
        if 0 < quality < 1:
            assert value("h2o", "vf_hp", h, p) == pytest.approx(quality, rel=1e-6)
        else:
            viscosity, conductivity = props(["V", "L"], "T", T, "D", density, "Water")
            assert value("h2o", "mu_hp", h, p) == pytest.approx(1e6 * viscosity, rel=1e-4)
            assert value("h2o", "lambda_hp", h, p) == pytest.approx(1e3 * conductivity, rel=1e-4)


distances = st.builds(lambda sign, power: sign * 10**power, st.sampled_from([-1, 1]), st.floats(-6, -1))


@pytest.mark.parametrize("fluid", ["h2o", "co2"])
@given(distances, distances)
def test_flashes_invert_the_equation_around_the_critical_point(fluid, off_in_t, off_in_p):
    data = load_fluid(fluid)
    T, p = data["Tc"] * (1 + off_in_t), data["Pc"] * (1 + off_in_p)
    phase = "liq" if p > value(fluid, "p_sat_t", T) else "vap"
    for name in "hsu":
        given_value = value(fluid, f"{name}_{phase}_tp", T, p)
        assert value(fluid, f"T_{name}p", given_value, p) == pytest.approx(T, rel=1e-8)


@pytest.mark.parametrize("p", [1.0, 101.325, 5e3, 2.2e4])
def test_no_jump_at_the_saturation_line(p):
    for phase, fraction in ("liq", 0), ("vap", 1):
        h, v = (value("h2o", f"{name}_{phase}_sat_p", p) for name in "hv")
        for nudge in -1e-11, 1e-11:
            assert value("h2o", "v_hp", h + nudge, p) == pytest.approx(v, rel=1e-7)
            assert value("h2o", "vf_hp", h + nudge, p) == pytest.approx(fraction, abs=1e-8)


@pytest.mark.parametrize(
    ("name", "point"),
    [("v_vap_hp", (400, 300)), ("h_liq_tp", (500, 100)), ("v_liq_sat_t", (500,)), ("lambda_hp", (900, 5e3))],
)
def test_derivatives_in_a_model_match_differences(name, point):
    """The library has these wrong, so the tables lack them."""
    x, point = ca.SX.sym("x", len(point)), np.array(point, dtype=float)
    y = function("h2o", name)(ca.vertsplit(x))
    model = ca.Function("model", [x], [y, ca.jacobian(y, x), ca.hessian(y, x)[0]])
    centre, gradient, hessian = (part.full() for part in model(point))
    assert centre.item() == pytest.approx(value("h2o", name, *point), rel=1e-14)
    for i, step in enumerate(np.diag(1e-3 * point)):
        above, below = model(point + step), model(point - step)
        for order, exact in enumerate([gradient[:, i], hessian[i]]):
            difference = (above[order] - below[order]).full().ravel() / (2 * step[i])
            assert exact == pytest.approx(difference, rel=1e-3, abs=1e-16)


def test_properties_of_one_state_share_one_solve():
    h, p, shared = ca.SX.sym("h"), ca.SX.sym("p"), {}
    results = [function("h2o", f"{name}_hp")([h, p], shared) for name in ("T", "v", "u", "vf")]
    model = ca.Function("model", [h, p], results)
    nodes = model.instructions_sx()
    calls = [k for k in range(model.n_instructions()) if model.instruction_id(k) == ca.OP_CALL]
    assert [nodes[k].which_function().name() for k in calls].count("fluid_h2o_hp") == 1


@given(st.floats(-9, -1), st.floats(0.05, 0.45), st.floats(0.5, 2), st.sampled_from([-1, 1]))
def test_cubic_keeps_the_digits_of_a_small_root(power, share, high, sign):
    roots = sign * np.array([share * 10**power, 10**power, high])
    found = [root_function(f"cubic_root_{end}").jet(np.poly(roots)[1:])[0] for end in "lh"]
    assert found == pytest.approx([roots.min(), roots.max()], rel=1e-9, abs=0)


@given(st.tuples(*[st.integers(-12, 12)] * 3))
def test_cubic_against_numpy(quarters):
    roots = np.roots([4, *quarters])
    real = roots.real[np.abs(roots.imag) < 1e-9]
    if np.abs(np.polyval(np.polyder([4, *quarters]), roots)).min() > 1e-3:
        found = [root_function(f"cubic_root_{end}").jet(np.divide(quarters, 4))[0] for end in "lh"]
        assert found == pytest.approx([real.min(), real.max()], abs=1e-12)


@pytest.mark.parametrize(("coefficients", "root"), [((-3, 3, -1), 1), ((0, 0, 0), 0), ((0, 1, 0), 0)])
def test_cubic_at_a_triple_root_and_at_zero(coefficients, root):
    for end in "lh":
        jet = root_function(f"cubic_root_{end}").jet(coefficients)
        assert jet[0] == pytest.approx(root)
        assert np.isfinite(jet).all()


@pytest.mark.parametrize(
    ("name", "numbers", "words"),
    [
        ("T_hp", (9000, 100), "h2o at h = 9000 kJ/kg and p = 100 kPa is outside"),
        ("v_liq_hp", (-500, 100), "h = -500"),
        ("sigma_hp", (2000, -1), "p = -1"),
        ("T_sp", (5, 0), "p = 0"),
        ("T_hp", (np.nan, 100), "h = nan"),
        ("h_vap_tp", (2000, 100), "T = 2000 K"),
        ("h_liq_tp", (300, 2e6), "p = 2e"),
        ("p_sat_t", (200,), "saturated h2o at T = 200 K"),
        ("T_sat", (1e-3,), "saturated h2o at p = 0.001 kPa"),
        ("T_hp", (100,), "takes 2 numbers"),
    ],
)
def test_a_state_outside_the_range_is_named(name, numbers, words):
    with pytest.raises(PropertyError, match=words):
        value("h2o", name, *numbers)


def test_unknown_fluids_and_missing_models_are_named():
    with pytest.raises(PropertyError, match=r"no fluid 'r134'.*Did you mean 'r134a'"):
        load_fluid("r134")
    with pytest.raises(PropertyError, match="no model of the viscosity of r32"):
        function("r32", "mu")


def test_a_users_own_fluid_is_read_from_its_folder(tmp_path):
    for file in shipped_folder().glob("r32_*"):
        shutil.copy(file, tmp_path)
    parameters = tmp_path / "r32_parameters.json"
    parameters.write_text(parameters.read_text().replace('"rho_star": 424.0', '"rho_star": 848.0'))
    changed = helmholtz.helmholtz_function(load_fluid("R32", str(tmp_path)), "p")
    assert changed.jet([0.1, 1])[0] == pytest.approx(2 * value("r32", "p", 0.1, 1))

    (tmp_path / "bad_parameters.json").write_text("{")
    with pytest.raises(PropertyError, match=r"'bad'.*cannot be read"):
        load_fluid("bad", str(tmp_path))
