import io
import sys
from pathlib import Path

import pandas as pd
import pytest

import idaes_estim as ie
from idaes_estim.cli.main import main
from tests.plants import Linear

CASE = """
import idaes_estim as ie
from tests.plants import Linear

def build():
    print("chatter")
    m = Linear.build()
    m.filter = ie.EKF(plant=m.plant, **Linear.options() | {"measurement_noise": {"y1": 0.5, "y2": 1.0}})
    return m
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("case.py").write_text(CASE)
    Linear.log(rows=200, uneven=False).to_csv("log.csv")

    def command(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["idaes-estim", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        assert "chatter" not in out
        return err.splitlines()[-1] if fails else out

    return command


def test_check(run):
    out = run("check case.py --narrow b --candidate c --noise c=0.01")
    assert "States of plant: 3" in out
    assert "One more sensor, to narrow b" in out


def test_diagnose_tune_and_use_the_result(run):
    assert "too cautious" in run("diagnose case.py log.csv --plot before.png")
    assert Path("before.png").exists()
    assert "95% interval" in run("tune case.py log.csv --process-noise none --out tuned.json")
    assert ie.read_options("tuned.json")["measurement_noise"] == pytest.approx(
        {"y1": 0.05, "y2": 0.1}, rel=0.2
    )
    assert "is consistent" in run("diagnose case.py log.csv --options tuned.json")
    filtered, smoothed = (
        pd.read_csv(io.StringIO(run(f"{name} case.py log.csv --options tuned.json")))
        for name in ("estimate", "smooth")
    )
    assert list(smoothed) == list(filtered)
    assert (smoothed["b_std"] <= filtered["b_std"]).all()
    assert smoothed["b_std"].mean() < filtered["b_std"].mean() < 0.1


def test_tune_fits_a_start(run):
    assert "b in log 1" in run("tune case.py log.csv --process-noise none --start a=1,b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check case.py --narrow bb", "Did you mean 'b'"),
        ("check case.py --noise y1=big", "not a number"),
        ("tune case.py log.csv --out log.csv", "already an input"),
        ("tune case.py log.csv --parameter a --out old.txt", "not in the plant's `parameters`"),
        ("tune case.py log.csv --start a=big", "a is 'big'. Give a number"),
        ("smooth case.py log.csv --options log.csv --out old.txt", "not a file of options"),
        ("diagnose case.py log.csv --plot a.gif", ".png"),
    ],
)
def test_mistakes_are_one_line_and_spare_old_files(run, line, message):
    Path("old.txt").write_text("old")
    assert message in run(line, fails=True)
    assert Path("old.txt").read_text() == "old"
