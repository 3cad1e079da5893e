import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import idaes_estim as ie
from idaes_estim.cli.main import app
from idaes_estim.flowsheets import tclab

CASE = """
import logging
from tests.plants import random_walk
import idaes_estim as ie

def build():
    print("chatter")
    logging.getLogger("idaes").warning("more chatter")
    m = random_walk()
    m.estimator = ie.EKF(plant=m.plant, prior={"x": ie.Gaussian(0, 1)}, measurement_noise={"x": 1})
    return m
"""


def command(*arguments, code="from idaes_estim.cli.main import main; main()", **options):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options
    )


def test_help_loads_nothing_heavy():
    code = (
        "import sys, idaes_estim.cli.main; print({'numpy', 'pandas', 'pyomo', 'casadi'} & set(sys.modules))"
    )
    assert command(code=code).stdout.strip() == "set()"


def test_demo_shows_both_filters_and_a_loop_and_replaces_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo.png").write_text("mine")
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0, result.exception
    assert all(word in result.stdout for word in ("EKF", "AGS-EKF", "NMPC, with 0 failed"))
    assert (tmp_path / "demo.png").read_text() == "mine"
    assert all(
        (tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("demo-2.png", "demo-2-loop.png")
    )


def test_only_results_go_to_standard_output_and_a_mistake_is_one_line(tmp_path, request):
    case, log = tmp_path / "case.py", tmp_path / "log.csv"
    case.write_text(CASE)
    log.write_text("time,pump,level\n0,0,2\n1,0,\n")
    done = command("estimate", case, log, "-c", "pump=u", "-c", "level=x", cwd=request.config.rootpath)
    table = pd.read_csv(io.StringIO(done.stdout))
    assert list(table) == ["time", "x", "x_std", "u", "u_std", "status"]
    assert table.loc[0, ["x", "x_std"]].tolist() == pytest.approx([1, 0.5**0.5])
    done = command("estimate", "tclab", log)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "no column for Q1" in done.stderr


def test_every_measured_tclab_run(measured_data, tmp_path):
    files = [*measured_data("tclab").glob("nd_*"), *measured_data("tclab").glob("apm_*")]
    assert len(files) == 8
    result = CliRunner().invoke(
        app, ["estimate", "tclab", str(files[-1]), "--plot", str(tmp_path / "out.png")]
    )
    assert result.exit_code == 0
    assert (tmp_path / "out.png").exists()
    estimator = tclab.build().fs.estimator
    for file in files:
        estimates = estimator.run(ie.read_log(file))
        assert estimates.ok.all()
        assert (estimates.mean["T1"] - estimates.samples["T1"]).abs().median() < 0.2


@pytest.mark.parametrize("name", ["nd_sin_2_50_run_1", "nd_sin_5_50_run_1", "nd_sin_5_50_run_2"])
def test_hidden_tclab_readings(measured_data, name):
    log, estimator = ie.read_log(measured_data("tclab") / f"{name}.csv"), tclab.build().fs.estimator
    for phase in (0, 30, 60):
        hidden = ((log.index - phase) % 90 < 30) & (log.index > 0)
        blanked = log.assign(T1=log["T1"].mask(hidden))
        estimates = estimator.run(blanked)
        error, held = ((guess - log["T1"])[hidden] for guess in (estimates.mean["T1"], blanked["T1"].ffill()))
        assert np.sqrt((error**2).mean()) < 0.5 * np.sqrt((held**2).mean())
        assert (error.abs() <= 2 * estimates.std["T1"][hidden]).mean() >= 0.85
