import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import solve_discrete_are

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto
from tests import stock
from tests.plants import Linear, ode


@pytest.mark.parametrize("name", stock.NAMES)
def test_stock_flowsheets(name):
    _, plant, _ = stock.load(name)
    report = plant.report()
    assert report.n_states == stock.reference(name)[0]
    assert report.degrees_of_freedom == 0
    assert not set(report.states) & set(report.not_states)
    assert "never" not in report.hidden_states.values()
    assert report.states[0] in str(report)


def test_dependent_holdups_and_jumps_are_explained():
    report = stock.load("cstr_variable_volume")[1].report()
    ((holdup, reason),) = report.not_states.items()
    assert "H2O" in holdup
    assert "the input volume" in reason
    assert report.jumps == ["volume"]
    # No sensor reads the acetate, and no rate depends on it.
    assert [name for name in report.hidden_states if "SodiumAcetate" not in name] == []
    assert list(report.hidden_states.values()) == ["forgets"]


def test_an_assumed_start_is_named():
    m = ode({"x": 1.0}, lambda v: {"x": -v["x"]}, measured=["x"])
    m.x[0].unfix()
    assert m.plant.report().assumed == ["x[*]"]


def test_time_constants_and_stiffness():
    m = ode(
        {"a": 1.0, "b": 1.0, "c": 1.0},
        lambda v: {"a": -100 * v["a"], "b": v["a"] - v["b"] / 50, "c": v["b"]},
        measured=["c"],
        sample_time=2.0,
    )
    report = m.plant.report()
    np.testing.assert_allclose(report.time_constants, [0.01, 50])
    assert report.stiffness == pytest.approx(5000)
    assert "within one sample: 1 of 3" in str(report)
    assert "never settle: 1" in str(report)
    assert report.unobservable == []


@settings(max_examples=12)
@given(st.lists(st.integers(-6, 6), min_size=5, max_size=5), st.integers(-2, 2))
def test_verdicts_do_not_depend_on_units(powers, time_power):
    size, rate = (
        dict(zip(["y", "seen", "fades", "stays", "grows"], 10.0 ** np.array(powers), strict=True)),
        10.0**time_power,
    )

    def rates(v):
        y, seen, fades, _, grows = (v[name] / size[name] for name in size)
        plain = {
            "y": seen - y,
            "seen": 1 - 0.3 * seen,
            "fades": y - 0.1 * fades,
            "stays": y,
            "grows": 0.01 * grows,
        }
        return {name: rate * size[name] * plain[name] for name in size}

    report = ode(size, rates, measured=["y"]).plant.report()
    assert list(report.verdicts.values()) == ["measured", "observable", "forgets", "never", "never"]
    assert report.tags.loc["fades", "forgets_in"] == pytest.approx(np.log(20) / (0.1 * rate), rel=0.02)


@pytest.mark.parametrize(("rate", "verdict"), [(0.2, "forgets"), (0.21, "observable")])
def test_twin_tanks_can_be_told_apart_only_by_their_rates(rate, verdict):
    total = {"total": lambda v: v["a"] + v["b"]}
    m = ode(
        {"a": 1.0, "b": 2.0},
        lambda v: {"a": -0.2 * v["a"], "b": -rate * v["b"]},
        outputs=total,
        measured=["total"],
    )
    assert m.plant.report().verdicts == {"total": "measured", "a": verdict, "b": verdict}


def test_a_hidden_oscillator_never_forgets():
    m = ode(
        {"y": 1.0, "p": 1.0, "q": 0.0}, lambda v: {"y": -v["y"], "p": v["q"], "q": -v["p"]}, measured=["y"]
    )
    assert m.plant.report().verdicts == {"y": "measured", "p": "never", "q": "never"}


def test_parameters_from_rest():
    """At rest the gain does nothing, and of a and b only the product ever shows."""
    constants = {"gain": 2.0, "a": 0.5, "b": 0.4}
    m = ode(
        {"x": 0.0},
        lambda v: {"x": v["gain"] * v["u"] - v["a"] * v["b"] * v["x"]},
        inputs={"u": 0.0},
        outputs={"product": lambda v: v["a"] * v["b"], "twice": lambda v: 2 * v["u"]},
        constants=constants,
        measured=["x"],
        parameters=list(constants),
    )
    report = m.plant.report()
    assert report.unobservable == ["a", "b"]
    assert report.verdicts["twice"] == "given"
    assert report.tags.loc["a", ["verdict", "note"]].tolist() == ["never", "cannot be told from b"]
    assert "only while the inputs move" in report.tags.loc["gain", "note"]


@pytest.mark.parametrize(
    ("measured", "hidden"),
    [(["X_B", "X_E", "X_P"], {"X_G"}), (["X_A"], {"X_E", "X_G", "profit"}), (["X_E", "X_G"], set())],
)
def test_williams_otto(measured, hidden):
    """E and G take part in no reaction, so only their own sensors see them. They wash out with the flow."""
    m = williams_otto.build(measured)
    report = m.fs.plant.report()
    assert set(report.unobservable) == hidden
    assert {report.verdicts[tag] for tag in hidden} <= {"forgets"}


def test_error_bars_and_ranking_match_the_riccati_equation():
    m = Linear.build()
    m.ekf = ie.EKF(plant=m.plant, **Linear.options())
    report = m.plant.report(
        narrow="b", candidates=["a", "c", "b"], measurement_noise=dict.fromkeys("abc", 0.02)
    )
    F, _, Q = Linear.discretise(Linear.SAMPLE_TIME)

    def settled(H, stds):
        R = np.diag(np.square(stds))
        P = solve_discrete_are(F.T, H.T, Q, R)
        return np.sqrt((P - P @ H.T @ np.linalg.solve(H @ P @ H.T + R, H @ P))[1, 1])

    expected = {
        n: settled(np.vstack([Linear.C, np.eye(3)[i]]), [*Linear.SENSOR, 0.02]) for i, n in enumerate("abc")
    }
    assert report.tags.loc["b", "std"] == pytest.approx(settled(Linear.C, Linear.SENSOR), rel=1e-3)
    assert report.ranking["std"].to_dict() == pytest.approx(expected, rel=1e-3)
    assert list(report.ranking.index) == sorted(expected, key=expected.get)


def test_untagged_variables_are_candidates_where_nothing_is_inferred():
    report = stock.load("cstr_fixed_volume")[1].report(narrow="ethanol")
    assert any("EthylAcetate" in name for name in report.ranking.index)


def test_it_serves_as_an_idaes_report(capsys):
    m, stream = williams_otto.build(), io.StringIO()
    m.fs.report()
    assert "Flowsheet" in capsys.readouterr().out
    report = m.fs.plant.report(0, True, stream)
    assert stream.getvalue() == f"{report}\n" == f"{report!r}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"narrow": "aa"}, "Did you mean 'a'"),
        ({"narrow": "u"}, "is known"),
        ({"candidates": ["a"]}, "also give `narrow`"),
        ({"narrow": "a", "candidates": ["y1"]}, "measured or an input already"),
        ({"measurement_noise": {"y1": 0}}, "must be positive"),
        ({"measurement_noise": 0.1}, "give a dict"),
        ({"input_ranges": {"u": (0, None)}}, "both ends"),
        ({"input_ranges": {"a": (0, 1)}}, "not an input"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ie.EstimationError, match=message):
        Linear.build().plant.report(**options)
