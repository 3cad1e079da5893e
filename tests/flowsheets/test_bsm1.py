"""Published figures are from Alex et al. (2008). The 28-day runs are in benchmarks/bsm1_published.py."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from idaes.core import FlowsheetBlock, MomentumBalanceType
from idaes.models.unit_models import CSTR
from pyomo.util.check_units import assert_units_consistent
from scipy.integrate import solve_ivp

import idaes_estim as ie
from idaes_estim.flowsheets import bsm1
from idaes_estim.flowsheets.bsm1.sewage import Sewage

# Tanks 1 to 5, the underflow and the effluent.
OPEN_LOOP = {
    "S_I": [30] * 7,
    "S_S": [2.8082, 1.4588, 1.1495, 0.99532, 0.88949, 0.88949, 0.88949],
    "X_I": [1149.1183, 1149.1182, 1149.1182, 1149.1182, 1149.1182, 2247.0367, 4.3918],
    "X_S": [82.1349, 76.3862, 64.8549, 55.694, 49.3056, 96.4143, 0.18844],
    "X_BH": [2551.7631, 2553.3824, 2557.1288, 2559.18, 2559.341, 5004.6489, 9.7815],
    "X_BA": [148.3886, 148.3083, 148.9404, 149.5262, 149.7963, 292.9183, 0.57251],
    "X_P": [448.8459, 449.5167, 450.4123, 451.3087, 452.2051, 884.2618, 1.7283],
    "S_O": [0.0042984, 6.3132e-05, 1.7184, 2.4289, 0.49094, 0.49094, 0.49094],
    "S_NO": [5.3699, 3.6619, 6.5408, 9.299, 10.4152, 10.4152, 10.4152],
    "S_NH": [7.9179, 8.3445, 5.548, 2.9674, 1.7334, 1.7334, 1.7334],
    "S_ND": [1.2166, 0.88207, 0.82889, 0.76679, 0.68828, 0.68828, 0.68828],
    "X_ND": [5.2849, 5.0291, 4.3924, 3.879, 3.5272, 6.8972, 0.01348],
    "S_ALK": [4.9277, 5.0802, 4.6748, 4.2935, 4.1256, 4.1256, 4.1256],
    "TSS": [3285.188, 3282.5339, 3277.841, 3273.6203, 3269.8246, 6393.9599, 12.4969],
}
# Tanks 2 and 5.
CLOSED_LOOP = {
    "S_S": [1.6707, 0.80801],
    "X_S": [91.7032, 44.4828],
    "X_BH": [2552.3711, 2562.8514],
    "X_BA": [151.5303, 154.163],
    "S_O": [6.0271e-05, 2],
    "S_NO": [1, 13.5243],
    "S_NH": [12.5482, 0.67193],
    "S_ALK": [5.5706, 3.8277],
    "TSS": [3294.6425, 3272.5516],
}
LAYERS = ["TSS_e", *(f"TSS_layer_{layer}" for layer in range(2, 10)), "TSS_u"]
SOLUBLE = [0, 1, 7, 8, 9, 10, 12]


def asm1(z):
    _, S_S, _, X_S, X_BH, X_BA, _, S_O, S_NO, S_NH, S_ND, X_ND, _ = z.T
    oxic = S_O / (0.2 + S_O)
    anoxic = 0.8 * (1 - oxic) * S_NO / (0.5 + S_NO)
    p1, p2 = 4 * S_S / (10 + S_S) * X_BH * np.array([oxic, anoxic])
    p3 = 0.5 * S_NH / (1 + S_NH) * S_O / (0.4 + S_O) * X_BA
    p4, p5, p6 = 0.3 * X_BH, 0.05 * X_BA, 0.05 * S_ND * X_BH
    p7, p8 = 3 * (oxic + anoxic) * X_BH / (0.1 * X_BH + X_S) * np.array([X_S, X_ND])
    nitrate, ammonia = p3 / 0.24 - p2 * 0.33 / (2.86 * 0.67), p6 - 0.08 * (p1 + p2 + p3) - p3 / 0.24
    return np.transpose([
        0 * p1, p7 - (p1 + p2) / 0.67, 0 * p1, 0.92 * (p4 + p5) - p7, p1 + p2 - p4, p3 - p5, 0.08 * (p4 + p5),
        -p1 * 0.33 / 0.67 - p3 * 4.33 / 0.24, nitrate, ammonia, p8 - p6, 0.0752 * (p4 + p5) - p8,
        (ammonia - nitrate) / 14,
    ])  # fmt: skip


def textbook_rates(_, state, influent, Q_0, Q_a, Q_r, Q_w, KLa):
    """With the kinks left sharp. Each layer holds its solids and then its solubles."""
    tanks, layers = state[:65].reshape(5, 13), state[65:].reshape(10, 8)
    X, X_f = layers[:, 0], 0.75 * tanks[4, 2:7].sum()
    underflow = tanks[4] * X[9] / X_f
    underflow[SOLUBLE] = layers[9, 1:]
    Q = Q_0 + Q_a + Q_r
    fed = np.vstack([(Q_0 * influent + Q_a * tanks[4] + Q_r * underflow) / Q, tanks[:4]])
    in_tanks = Q * (fed - tanks) / np.array([[1000], [1000], [1333], [1333], [1333]]) + asm1(tanks)
    in_tanks[:, 7] += KLa * (8 - tanks[:, 7])
    D = X - 0.00228 * X_f
    G = X * np.clip(474 * (np.exp(-0.000576 * D) - np.exp(-0.00286 * D)), 0, 250)
    J = np.where((np.arange(9) < 4) & (X[1:] <= 3000), G[:-1], np.minimum(G[:-1], G[1:]))
    in_layers = np.vstack([
        (Q_0 - Q_w) * (layers[1:5] - layers[:4]),
        (Q_0 + Q_r) * (np.append(X_f, tanks[4, SOLUBLE]) - layers[4]),
        (Q_r + Q_w) * (layers[4:9] - layers[5:]),
    ]) / 1500  # fmt: skip
    in_layers[:, 0] -= np.diff(J, prepend=0, append=0)
    return np.append(in_tanks, in_layers / 0.4)


@pytest.fixture(scope="module")
def m():
    return bsm1.build()


@pytest.fixture(scope="module")
def controlled():
    return bsm1.build(pi_loops=True)


@pytest.fixture(scope="module")
def at_rest(m):
    return ie.simulate(m.fs.plant, steps=4).truth


def test_compiles_to_145_states_with_no_algebraic_loop(m):
    assert m.fs.plant.n_states == 145
    assert not len(m.fs.plant.compiled.charts[0].dynamics[1])


def test_stays_at_the_published_steady_state(at_rest):
    for name, expected in OPEN_LOOP.items():
        computed = at_rest[[f"{name}_{place}" for place in "12345ue"]].to_numpy()
        assert computed == pytest.approx(np.tile(expected, (5, 1)), rel=1e-4), name
    layers = [12.4969, 18.1132, 29.5402, 68.9779, *[356.0738] * 5, 6393.9599]
    assert at_rest[LAYERS].iloc[-1].to_numpy() == pytest.approx(layers, rel=1e-4)


def test_pi_loops_stay_at_their_published_steady_state(controlled):
    truth = ie.simulate(controlled.fs.plant, steps=2).truth.iloc[-1]
    for name, expected in CLOSED_LOOP.items():
        assert truth[[f"{name}_2", f"{name}_5"]].to_numpy() == pytest.approx(expected, rel=1e-4), name
    assert_units_consistent(controlled)


def test_the_oxygen_loop_does_not_wind_up(controlled):
    inputs = pd.DataFrame({"S_O_setpoint": [7.9] * 12 + [2.0] * 7}, np.arange(19) / 96)
    truth = ie.simulate(controlled.fs.plant, inputs=inputs).truth
    assert truth["KLa_5"].iloc[12] == pytest.approx(360, abs=1e-3)
    assert truth["S_O_5"].iloc[-1] == pytest.approx(2, abs=0.1)


def test_a_flood_on_a_high_sludge_blanket_follows_the_textbook_equations(m):
    influent, KLa = np.arange(13.0, 0, -1) * 5, np.array([10, 30, 200, 100, 150])
    flows = {"Q_0": 90_000, "Q_a": 20_000, "Q_r": 9_000, "Q_w": 600}
    inputs = {f"{j}_0": value for j, value in zip(bsm1.COMPONENTS, influent, strict=True)}
    inputs |= flows | {f"KLa_{k}": value for k, value in enumerate(KLa, 1)}
    blanket = dict(zip(LAYERS[2:], np.linspace(2500, 7000, 8), strict=True))
    truth = ie.simulate(m.fs.plant, inputs=inputs, steps=3, initial=blanket).truth

    tanks = [f"{j}_{k}" for k in range(1, 6) for j in bsm1.COMPONENTS]
    solubles, start = [f"{bsm1.COMPONENTS[i]}_e" for i in SOLUBLE], truth.iloc[0]
    layers = np.column_stack([start[LAYERS], np.tile(start[solubles], (10, 1))])
    arguments = (influent, *flows.values(), KLa)
    expected = solve_ivp(
        textbook_rates,
        (0, 3 / 96),
        np.append(start[tanks], layers),
        t_eval=truth.index,
        args=arguments,
        rtol=1e-7,
    ).y.T
    # Settling is then hindered above the feed in some layers, and free in others.
    assert truth["TSS_layer_4"].iloc[1] > 3000 > truth["TSS_layer_2"].iloc[1]
    assert truth[tanks].to_numpy() == pytest.approx(expected[:, :65], rel=1e-3)
    assert truth[LAYERS].to_numpy() == pytest.approx(expected[:, 65::8], rel=2e-3)
    assert truth[solubles].to_numpy() == pytest.approx(expected[:, 66:73], rel=1e-4)


def test_indices_at_rest(at_rest):
    figures = bsm1.evaluate(at_rest, days=4 / 96)
    e = {name: values[-1] for name, values in OPEN_LOOP.items()}
    biomass = e["X_BH"] + e["X_BA"]
    cod = e["S_I"] + e["S_S"] + e["TSS"] / 0.75
    tkn = e["S_NH"] + e["S_ND"] + e["X_ND"] + 0.08 * biomass + 0.06 * (e["X_P"] + e["X_I"])
    bod = 0.25 * (e["S_S"] + e["X_S"] + 0.92 * biomass)
    expected = {
        "EQI": 18.061 * (2 * e["TSS"] + cod + 30 * tkn + 10 * e["S_NO"] + 2 * bod),
        "AE": 3341.3867,
        "PE": 388.17,
        "ME": 240,
        "OCI": 3341.3867 + 388.17 + 240 + 5 * 0.385 * 6393.9599,
        "S_NH_e_days_above": 0,
    }
    assert figures[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)


def test_evaluation_weighs_by_flow_and_counts_stored_sludge(at_rest):
    truth = at_rest.set_axis([0.0, 1.0, 2.0, 5.0, 8.0]).assign(
        Q_e=[9, 3, 1, 1, 9], S_NH_e=[99, 1, 5, 2, 99], solids_wasted=10, solids_held=[0, 100, 0, 0, 170]
    )
    figures = bsm1.evaluate(truth)
    assert figures[["S_NH_e", "S_NH_e_days_above", "SP"]].tolist() == pytest.approx([24 / 9, 3, 20])
    with pytest.raises(ie.LogError, match="the last 9 days cannot be evaluated in a run of 8 days"):
        bsm1.evaluate(truth, days=9)


def test_the_soft_sensor_follows_an_influent_that_it_is_not_told(m):
    run = ie.simulate(m.fs.plant, inputs=bsm1.as_inputs(bsm1.synthetic_influent(0.75)))
    soft_sensor = bsm1.build(known_influent=False)
    inputs = list(soft_sensor.fs.plant.config.inputs)
    assert [tag for tag in inputs if tag.endswith("_0")] == ["Q_0"]
    log = run.log[inputs].join(bsm1.measure(run.truth, bsm1.MEASURED, seed=0))
    estimates, blind = soft_sensor.fs.estimator.run(log), ie.simulate(soft_sensor.fs.plant, inputs=log).truth
    assert estimates.ok.all()
    for tag in ("S_NH_3", "S_NH_e", "S_NO_e"):
        error, blind_error = (np.linalg.norm(x[tag] - run.truth[tag]) for x in (estimates.mean, blind))
        assert error < 0.5 * blind_error, tag
    for tag in ("X_BH_5", "X_I_5", *LAYERS):
        assert ((estimates.mean - run.truth)[tag].abs() < 2 * estimates.std[tag]).mean() > 0.9, tag


def test_the_settlers_kinks_do_not_blow_up_the_error_bars(m):
    noise = m.fs.estimator.config.measurement_noise
    night = ie.simulate(m.fs.plant, inputs={"Q_0": 12_000}, steps=10, measurement_noise=noise, seed=0)
    # These layers hold some 300 g/m³. On sharp kinks, their spread passes 2000.
    assert m.fs.estimator.run(night.log).std[LAYERS[1:-1]].max(axis=None) < 100


def test_the_model_of_sewage_learns_a_daily_pattern():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 1], time_units=pyo.units.day)
    fs.sewage = Sewage()
    for part in (fs.sewage.level, fs.sewage.wave, fs.sewage.swing, fs.sewage.dilution):
        part[0, ...].fix()
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=fs.time, nfe=1)
    fs.plant = ie.PlantModel(measured={"S_NH_0": fs.sewage.composition[:, "S_NH"]}, sample_time=1 / 24)
    prior, noise = fs.sewage.uncertainty(1 / 24)
    fs.ekf = ie.EKF(plant=fs.plant, prior=prior, process_noise=noise, measurement_noise={"S_NH_0": 1.0})
    ammonia = bsm1.synthetic_influent(5)[["S_NH_0"]].iloc[::4]
    unseen = ammonia.index > 4
    forecast = fs.ekf.run(ammonia.mask(unseen[:, None])).mean["S_NH_0"]
    assert (forecast - ammonia["S_NH_0"])[unseen].abs().mean() < 0.25 * ammonia["S_NH_0"].std()


def test_nmpc_answers_a_surge_of_ammonia_as_ipopt_alone_would(m):
    # A limit on iterations leaves every solve to Ipopt, which makes a second implementation.
    own, reference = (
        ie.simulate(
            m.fs.plant,
            inputs={"Q_0": 30_000, "S_NH_0": 50},
            steps=6,
            controller=bsm1.build_controller(horizon=4, **options).fs.nmpc,
        )
        for options in ({}, {"solver_options": {"max_iter": 500}})
    )
    assert own.control.ok.all()
    moved = ["KLa_3", "KLa_4", "KLa_5", "Q_a"]
    np.testing.assert_allclose(own.truth[moved], reference.truth[moved], rtol=1e-3)
    left_alone = ie.simulate(m.fs.plant, inputs={"Q_0": 30_000, "S_NH_0": 50}, steps=6).truth
    assert own.truth["S_NH_5"].iloc[-1] < left_alone["S_NH_5"].iloc[-1] - 0.5


def test_halving_a_tank_adds_its_states_and_tags():
    m = bsm1.build(measured=["S_NH_6"], tanks=[*bsm1.TANKS[:4], (666.5, 84), (666.5, 84)])
    truth = ie.simulate(m.fs.plant, steps=1).truth
    assert m.fs.plant.n_states == 158
    assert truth["S_NH_6"].iloc[1] == pytest.approx(truth["S_NH_6"].iloc[0], rel=1e-6)
    assert truth["S_NH_6"].iloc[1] == pytest.approx(1.7334, rel=0.15)
    assert truth["AE"].iloc[0] == pytest.approx(3341.3867)


@pytest.mark.parametrize("tank", [(0, 100), (1000, 400), 1000])
def test_a_wrong_tank_is_named(tank):
    with pytest.raises(ie.FlowsheetError, match="tank 6 is"):
        bsm1.build(tanks=[*bsm1.TANKS, tank])


def test_the_packages_work_in_a_stock_cstr():
    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=False)
    fs.water = bsm1.ASM1Properties()
    fs.kinetics = bsm1.ASM1Reactions(property_package=fs.water)
    fs.tank = CSTR(
        property_package=fs.water,
        reaction_package=fs.kinetics,
        momentum_balance_type=MomentumBalanceType.none,
    )
    assert_units_consistent(m)
    volume = fs.tank.control_volume
    held = volume.properties_out[0]
    state = [*(v.value for v in held.conc_mass_comp.values()), held.alkalinity.value]
    made = [
        sum(
            pyo.value(fs.kinetics.rate_reaction_stoichiometry[r, "Liq", j] * rate)
            for r, rate in volume.reactions[0].reaction_rate.items()
        )
        for j in bsm1.COMPONENTS
    ]
    assert made == pytest.approx(asm1(np.array(state)) * [*[1] * 12, 61])
