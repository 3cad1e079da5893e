from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import idaes_estim as ie
from idaes_estim.cli.main import app
from tests.plants import Linear

CASE = """
import idaes_estim as ie
from tests.plants import Linear

def build():
    m = Linear.build()
    m.estimator = ie.EKF(plant=m.plant, **Linear.options())
    return m
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "case.py").write_text(CASE)
    Linear.log().to_csv("log.csv")
    return lambda line: CliRunner().invoke(app, ["compare", "case.py", *line.split()], catch_exceptions=False)


def test_simulated_runs(run):
    result = run("--runs 2 --steps 5 --outliers 0.1 --from-prior --out table.csv")
    table = pd.read_csv("table.csv", index_col="estimator")
    assert list(table.index) == ["EKF", "UKF", "AGS-EKF", "GSF", "Particle filter"]
    assert table.loc["UKF", "rmse a"] == pytest.approx(table.loc["EKF", "rmse a"], rel=1e-4)
    assert result.stdout.startswith("2 simulated runs of 5 steps")
    assert "moments of the true mixture" in result.stdout
    assert "Saved" not in result.stdout


def test_a_log_with_a_hidden_sensor(run, tmp_path):
    result = run("--log log.csv --hide y1 --method ekf --method gsf --out report.html")
    assert "readings of y1" in result.stdout
    assert "<th>GSF</th>" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_network_can_take_part():
    network = Path(__file__).parents[1] / "stored" / "network_v1.npz"
    line = [
        *["compare", "bioreactor", "--method", "ekf", "--method", "neural-lox", "--runs", "2", "--network"],
        str(network),
    ]
    assert "Neural LOX  trained on the true size  trained on none" in CliRunner().invoke(app, line).stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--method ukff", "Did you mean 'ukf'"),
        ("--hide y1", "need --log"),
        ("--closed-loop", "needs a controller"),
        ("--out report.pdf", "ends in .html or .csv"),
        ("--log log.csv --hide y1 --out log.csv", "already an input"),
    ],
)
def test_mistakes_are_refused(run, line, message):
    with pytest.raises(ie.EstimationError, match=message):
        run(line)
