import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given
from hypothesis import strategies as st
from idaes.core import FlowsheetBlock, MomentumBalanceType
from idaes.models.unit_models import CSTR
from pyomo.util.check_units import assert_units_consistent

from idaes_estim.flowsheets import williams_otto

SPECIES = "ABCEGP"
OPTIMUM = [0.08746, 0.38962, 0.01531, 0.29061, 0.10754, 0.10946]


def textbook_rates(x, F_B, T_R):
    A, B, C, E, G, P = x
    k = np.array([1.6599e6, 7.2117e8, 2.6745e12]) * np.exp(
        -np.array([6666.7, 8333.3, 11111]) / (T_R + 273.15)
    )
    r1, r2, r3 = k * [A * B, B * C, C * P]
    F_A, W = 1.8275, 2105.2
    D = (F_A + F_B) / W
    return [
        F_A / W - D * A - r1,
        F_B / W - D * B - r1 - r2,
        -D * C + 2 * r1 - 2 * r2 - r3,
        -D * E + 2 * r2,
        -D * G + 1.5 * r3,
        -D * P + r2 - 0.5 * r3,
    ]


def test_starts_at_the_classic_optimum():
    m = williams_otto.build_flowsheet()
    assert [m.fs.reactor.mass_frac[0, j].value for j in SPECIES] == pytest.approx(OPTIMUM, abs=6e-6)
    assert pyo.value(m.fs.profit[0]) == pytest.approx(190.99, abs=0.01)


@pytest.mark.parametrize(
    ("F_B", "T_R", "expected"),
    [
        (4, 70, [0.16332, 0.42016, 0.03731, 0.23193, 0.04699, 0.10030]),
        (7, 100, [0.04632, 0.50333, 0.00745, 0.25789, 0.08412, 0.10090]),
    ],
)
def test_steady_states_at_the_corners(solve, F_B, T_R, expected):
    m = williams_otto.build_flowsheet(samples=1)
    reactor = m.fs.reactor
    m.fs.feed_b.flow_mass.fix(F_B)
    reactor.temperature.fix(T_R + 273.15)
    reactor.mass_frac[0, :].unfix()
    reactor.mass_frac_rate[0, :].fix(0.0)
    solve(m)
    assert [reactor.mass_frac[30, j].value for j in SPECIES] == pytest.approx(expected, abs=6e-6)


@pytest.fixture(scope="module")
def one_sample():
    return williams_otto.build_flowsheet(samples=1)


@given(st.lists(st.floats(0, 1), min_size=6, max_size=6), st.floats(3, 8), st.floats(60, 110))
def test_balances_are_the_textbook_ones_whatever_the_fractions_sum_to(one_sample, x, F_B, T_R):
    reactor = one_sample.fs.reactor
    reactor.inlet_b.flow_mass[30].set_value(F_B)
    reactor.outlet.flow_mass[30].set_value(1.8275 + F_B)
    reactor.temperature[30].set_value(T_R + 273.15)
    for j, fraction in zip(SPECIES, x, strict=True):
        reactor.outlet.mass_frac_comp[30, j].set_value(fraction)
    volume = reactor.mass / reactor.config.property_package.dens_mass
    rates = [pyo.value(reactor.net_gain(30, j, volume) / reactor.mass) for j in SPECIES]
    assert rates == pytest.approx(textbook_rates(x, F_B, T_R), abs=1e-12)


def test_a_backward_step_from_fractions_that_do_not_sum_to_one(solve):
    m = williams_otto.build_flowsheet(samples=1)
    start = np.array([0.2, 0.3, 0.05, 0.1, 0.1, 0.05])
    m.fs.feed_b.flow_mass.fix(6.0)
    m.fs.reactor.temperature.fix(273.15 + 80)
    for j, fraction in zip(SPECIES, start, strict=True):
        m.fs.reactor.mass_frac[0, j].fix(fraction)
    solve(m)
    end = np.array([m.fs.reactor.mass_frac[30, j].value for j in SPECIES])
    assert (end - start) / 30 == pytest.approx(textbook_rates(end, 6.0, 80), abs=1e-11)


def test_the_packages_work_in_a_stock_cstr(solve):
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=False)
    fs.liquid = williams_otto.WilliamsOttoProperties()
    fs.kinetics = williams_otto.WilliamsOttoReactions(property_package=fs.liquid)
    fs.tank = tank = CSTR(
        property_package=fs.liquid,
        reaction_package=fs.kinetics,
        momentum_balance_type=MomentumBalanceType.none,
    )
    tank.volume.fix(2105.2 / fs.liquid.dens_mass.value)
    tank.inlet.flow_mass.fix(6.615)
    tank.inlet.temperature.fix(298.15)
    tank.inlet.mass_frac_comp.fix(0.0)
    tank.inlet.mass_frac_comp[0, "A"].fix(1.8275 / 6.615)
    tank.inlet.mass_frac_comp[0, "B"].fix(4.7875 / 6.615)
    tank.outlet.temperature.fix(273.15 + 89.703)
    tank.outlet.flow_mass[0].set_value(6.0)
    for j, guess in zip(SPECIES, [0.1, 0.4, 0.02, 0.3, 0.1, 0.1], strict=True):
        tank.outlet.mass_frac_comp[0, j].set_value(guess)
    assert_units_consistent(m)
    solve(m)
    assert [tank.outlet.mass_frac_comp[0, j].value for j in SPECIES] == pytest.approx(OPTIMUM, abs=6e-6)
