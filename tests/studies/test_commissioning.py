import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from typer.testing import CliRunner

import idaes_estim as ie
from idaes_estim.blocks.nmpc import NMPCData
from idaes_estim.cli.main import app
from idaes_estim.studies.commissioning.upsets import KINDS
from tests import stock
from tests.fault_plants import LAG, REACTOR, Plant

NOISE = {"measurement_noise": {"y": 0.01}, "process_noise": {"y": 0.01}}
HELD = {"inputs": {"u": 1.5}, "steps": 40}


def lag(**options):
    m = LAG.flowsheet()
    m.estimator = ie.EKF(plant=m.plant, **NOISE | options)
    m.nmpc = ie.NMPC(plant=m.plant, horizon=8, setpoints={"y": 1.5}, move_weights={"u": 0.1})
    return m


@pytest.fixture(scope="module")
def m():
    return lag()


def alone(m, *upsets, **options):
    report = ie.commission(m.plant, estimator=m.estimator, scenarios={"it": list(upsets)}, **HELD | options)
    return report.table.loc["it"], report.runs["it"]


def test_default_campaign_has_every_kind_and_matches_scipy():
    m = REACTOR.flowsheet(measured=["T"])
    m.estimator = ie.EKF(plant=m.plant, measurement_noise={"T": 0.2})
    report = ie.commission(m.plant, estimator=m.estimator, steps=20)
    assert set(report.table["kind"]) == {"normal", *KINDS}
    assert report.table.loc["normal", "findings"] == "passed"
    assert "changed by the restart" not in report.table.loc["restart", "findings"]
    name = report.table.index[report.table["kind"] == "wrong constant"][0]
    event, truth, x = report.scenarios[name].events[0], report.runs[name].truth, REACTOR.states
    assert event.tag == "T_feed"
    for coolant in truth["Tc"].iloc[:-1]:
        x = REACTOR.advance(x, {"Tc": coolant}, T_feed=350 + event.size)
    assert truth["T"].iloc[-1] == pytest.approx(x["T"], abs=1e-3)
    assert m.T_feed.value == 350


def test_violation_and_recovery_of_a_pulse_match_the_closed_form(m):
    pulse = ie.Upset("step", m.upset, size=1, start=5, duration=10)
    trusting = lag(process_noise={"y": 1.0})
    row, run = alone(trusting, ie.Upset("step", "upset", 1, 5, 10), limits={"y": (None, 1.7)})
    peak = 1 - np.exp(-1)
    assert run.truth["y"].max() == pytest.approx(1.5 + peak, abs=1e-6)
    assert (row["violation"], row["violation_tag"]) == (pytest.approx(peak - 0.2, abs=1e-6), "y")
    # It is back once within three standard deviations of the limit.
    assert row["recovery_time"] == np.ceil(10 + 10 * np.log(peak / 0.23))
    assert row["findings"] == "limit broken"
    assert alone(m, pulse)[1].truth.equals(run.truth)


@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_a_step_has_the_same_effect_in_any_unit(unit):
    plant = Plant(lambda v, f: {"y": (v.feed / unit - v.y) / 10}, {"y": 50.0}, {}, {"feed": 50 * unit})
    m = plant.flowsheet()
    m.estimator = ie.EKF(plant=m.plant, **NOISE)
    report = ie.commission(m.plant, estimator=m.estimator, scenarios="step", steps=20, severity=2)
    innovation = report.runs["normal"].estimates.innovation_std["y"].iloc[-1]
    effects = [run.truth["y"].iloc[16] - 50 for run in report.runs.values()]
    assert effects == pytest.approx([0, 40 * innovation, -40 * innovation], rel=0.05, abs=1e-6)


def test_faults_reach_the_readings_and_the_valve(m):
    healthy = alone(m, ie.Upset("spike", "y", 0))[1].log["y"].to_numpy()
    rows = np.isin(np.arange(41), [10, 11, 12])
    expected = {
        "spike": healthy + 0.5,
        "stuck sensor": healthy[9],
        "dead sensor": 0.0,
        "missing sensor": np.nan,
    }
    for kind, reading in expected.items():
        run = alone(m, ie.Upset(kind, "y", 0.5 if kind == "spike" else None, 10, 3))[1]
        np.testing.assert_allclose(run.log["y"], np.where(rows, reading, healthy))
    row, run = alone(m, ie.Upset("late sensor", "y", 4, 10, 3))
    assert (row["told_after"], row["first_status"]) == (4, "y: late sample applied")
    assert alone(m, ie.Upset("jump", "y", 0.3, 10))[1].truth["y"].iloc[10] == pytest.approx(1.8)
    ramp = pd.DataFrame({"u": np.arange(41.0)}, pd.Index(np.arange(41.0), name="time"))
    run = alone(m, ie.Upset("stuck valve", "u", start=10, duration=3), inputs=ramp)[1]
    assert list(run.truth["u"]) == list(np.where(rows, 9, ramp["u"]))
    assert list(run.log["u"]) == list(ramp["u"])


def test_an_estimator_that_is_wrong_and_silent_is_found(m):
    # With no readings, nothing can tell it of the step.
    blind = ie.Upset("missing sensor", "y", start=10, duration=31)
    row, run = alone(lag(screening=False), ie.Upset("step", "upset", 2, 10), blind)
    error = ((run.estimates.mean["y"] - run.truth["y"]).abs() / run.estimates.std["y"]).iloc[10:]
    assert row["silent_measured"] == pytest.approx((error > 5).mean())
    assert row["silent_measured"] > 0.9
    assert row["coverage_measured"] == pytest.approx((error <= 2).mean())
    assert (row["told"], row["findings"]) == (False, "not recovered, wrong but ok")


def test_a_finding_names_the_estimate_that_was_wrong():
    m = lag(screening=False)
    scenarios = {"blind": [ie.Upset("step", "upset", 2, 10), ie.Upset("missing sensor", "y", None, 10, 31)]}
    report = ie.commission(m.plant, estimator=m.estimator, scenarios=scenarios, steps=40)
    assert "of rows, worst in y)" in " ".join(str(report).split())


def test_a_runaway_is_a_result():
    m = Plant(lambda v, f: {"y": v.y**2 - v.y + v.u}, {"y": 0.0}, {"u": 0.0}).flowsheet()
    m.estimator = ie.EKF(plant=m.plant, **NOISE)
    report = ie.commission(m.plant, estimator=m.estimator, scenarios=ie.Upset("jump", "y", 1.1, 5), steps=20)
    row = report.table.loc["jump y +1.1"]
    assert row["stopped"].startswith("the plant")
    assert row["recovery_time"] == np.inf
    assert len(report.runs["jump y +1.1"].truth) == 8  # It is infinite ln(11) after the jump.
    assert not report.passed
    assert "stopped (after 8 rows" in str(report)


def test_the_normal_run_is_the_loop_of_simulate(m):
    loop = {"estimator": m.estimator, "controller": m.nmpc, "steps": 20, "seed": 3}
    loop |= {"sensors": {"y": ie.Sensor(every=3, delay=2)}}
    own = ie.commission(m.plant, scenarios="normal", **loop).runs["normal"]
    other = ie.simulate(m.plant, measurement_noise=NOISE["measurement_noise"], **loop)
    np.testing.assert_allclose(own.truth, other.truth, atol=1e-6)


def test_ramped_inputs_move_as_in_simulate():
    m = lag()
    m.plant.config.ramped = ["u"]
    inputs = pd.DataFrame({"u": 1.5 + np.sin(np.arange(12))}, pd.Index(np.arange(12.0), name="time"))
    own = ie.commission(m.plant, estimator=m.estimator, scenarios="normal", inputs=inputs).runs["normal"]
    np.testing.assert_allclose(own.truth, ie.simulate(m.plant, inputs=inputs).truth, atol=1e-6)


def test_a_running_loop_is_left_as_it_was_and_campaigns_repeat():
    tried, untouched = lag(), lag()

    def step(m, y):
        return m.nmpc.step(m.estimator.step(u_prev={"u": 1.5}, y={"y": y})).u["u"]

    for m in (tried, untouched):
        step(m, 1.51), step(m, 1.52)
    loop = {"estimator": tried.estimator, "controller": tried.nmpc, "steps": 10}
    first = ie.commission(tried.plant, scenarios=["step", "spike"], **loop)
    second = ie.commission(tried.plant, scenarios=["spike", "step"], **loop)
    pd.testing.assert_frame_equal(first.table, second.table.loc[first.table.index])
    assert step(tried, 1.53) == step(untouched, 1.53)


def test_constraints_added_to_the_problem_count():
    m = lag()
    problem = m.nmpc.problem()
    problem.least = pyo.Constraint(range(8), rule=lambda p, k: p.value["u", k] >= 1.4)
    report = ie.commission(m.plant, controller=m.nmpc, scenarios=ie.Upset("step", "upset", 1), steps=15)
    assert report.runs["step upset +1"].log["u"].min() == pytest.approx(1.4, abs=1e-5)


def test_constraints_added_to_an_estimator_count():
    m = lag()
    m.mhe = ie.MHE(plant=m.plant, horizon=3, **NOISE)
    problem = m.mhe.problem()
    problem.most = pyo.Constraint(expr=problem.value["y", 3] <= 1.49)
    report = ie.commission(m.plant, estimator=m.mhe, scenarios="normal", inputs={"u": 1.5}, steps=10)
    assert report.runs["normal"].estimates.mean["y"].iloc[3:].max() == pytest.approx(1.49, abs=1e-5)


def test_zones_and_the_flowsheets_inequalities_are_what_is_judged():
    m = LAG.flowsheet()
    m.cool = pyo.Constraint(m.t, rule=lambda m, t: 2 * m.y[t] <= 3.6)
    m.nmpc = ie.NMPC(plant=m.plant, horizon=8, setpoints={"y": (1.2, 1.6)}, move_weights={"u": 0.1})
    report = ie.commission(m.plant, controller=m.nmpc, scenarios=ie.Upset("jump", "y", 0.5), steps=20)
    assert report.table["deviation"].to_numpy() == pytest.approx([0, 0.4], abs=1e-3)
    assert report.table["violation"].to_numpy() == pytest.approx([0, 0.4], abs=1e-3)
    assert list(report.table["violation_tag"]) == ["", "cool[*]"]
    assert "zone" in report.plot(scenario="normal").axes[0].get_legend_handles_labels()[1]


def test_a_restart_that_forgets_is_found(m, monkeypatch):
    loop = {"estimator": m.estimator, "controller": m.nmpc, "scenarios": "restart", "steps": 50}
    assert "restart" not in ie.commission(m.plant, **loop).table.loc["restart", "findings"]
    for name in ("save", "load"):
        monkeypatch.setattr(NMPCData, name, lambda self, path: None)
    assert "changed by the restart" in ie.commission(m.plant, **loop).table.loc["restart", "findings"]


def test_a_time_indexed_param_can_be_named():
    _, plant, _ = stock.load("plain_tanks")
    estimator = ie.EKF(name="ekf", plant=plant, measurement_noise=dict.fromkeys(plant.config.measured, 0.01))
    estimator.construct()
    report = ie.commission(plant, estimator=estimator, scenarios=ie.Upset("step", "rain[*]", 0.1), steps=10)
    rise = report.runs["step rain[*] +0.1"].truth - report.runs["normal"].truth
    assert rise.iloc[:4].abs().max().max() == 0
    assert rise.iloc[-1].max() > 0


def test_reports_keep_names_as_text(m):
    name = "=<script>$x_$"
    report = ie.commission(m.plant, estimator=m.estimator, scenarios={name: "spike"}, steps=10)
    page = report.to_html()
    assert "<script>" not in page
    assert page.count("<img") == 3
    assert f"\n'{name},spike" in report.to_csv()


@pytest.mark.parametrize(
    ("scenarios", "message"),
    [
        (lambda: "spkie", "Did you mean 'spike'"),
        (lambda: "wrong constant", "nothing that a wrong constant could be tried on"),
        (lambda: ie.Upset("spike", "u"), "u is not a sensor"),
        (lambda: ie.Upset("step", "y", 1), "use a 'jump'"),
        (lambda: ie.Upset("step", size=1), "give the tag too"),
        (lambda: ie.Upset("stuck valve", "u", 1), "has no size"),
        (lambda: ie.Upset("spike", start=99), "outside the run's 10 steps"),
        (lambda: [3], "give a kind"),
    ],
)
def test_bad_scenarios_are_named(m, scenarios, message):
    with pytest.raises(ie.EstimationError, match=message):
        ie.commission(m.plant, estimator=m.estimator, scenarios=scenarios(), steps=10)


def test_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "case.py").write_text(f"from {__name__} import lag as build")
    arguments = "commission case.py --steps 12 --sensor y=2,1 --scenario step:upset=5 --scenario dead-sensor"
    result = CliRunner().invoke(app, [*arguments.split(), "--out", "table.csv", "--strict"])
    assert result.exit_code == 3, result.output
    assert list(pd.read_csv("table.csv")["scenario"]) == ["normal", "step upset +5", "dead sensor y"]
    assert "nmpc (NMPC)" in result.stdout
