import sys

import pandas as pd
import pytest

import idaes_estim as ie
from idaes_estim.cli.main import main
from idaes_estim.studies.switched_examples import label_agreement, three_regions


@pytest.fixture
def identify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log = three_regions(400)[0].rename(columns={"u": "расход"})
    log.to_csv("log.csv")
    log.to_csv("untimed.csv", index=False)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["idaes-estim", "identify", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_it_reports_scores_and_writes_every_file(identify, tmp_path):
    code, out, _ = identify(
        "log.csv -y y -u расход --na 1 --nb 1 --modes 3 --test-rows 100 "
        "--out modes.csv --forecast forecast.csv --save model.npz --plot modes.png"
    )
    assert code == 0
    assert out.startswith("y: 3 ARX modes")
    ours, single = (float(line.split()[2]) for line in out.splitlines()[-2:])
    assert ours < single / 2
    labels = pd.read_csv("modes.csv", index_col="time")["mode"]
    assert label_agreement(labels, three_regions(400)[1]) > 0.97
    forecast = ie.Identification.load("model.npz").predict(ie.read_log("log.csv"))
    assert forecast.to_csv() == (tmp_path / "forecast.csv").read_text()
    assert (tmp_path / "modes.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_needs_no_times_and_what_was_assumed_is_said(identify):
    code, out, err = identify("untimed.csv --modes 1")
    assert (code, out) == identify("log.csv --modes 1 -y y")[:2]
    assert "rows are numbered" in err
    assert "last column, 'y'" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-u flow", "no column 'flow'"),
        ("--test-rows 400", "from 0 to 399"),
        ("--save log.csv", "already an input"),
    ],
)
def test_a_mistake_is_one_line(identify, line, message):
    code, out, err = identify(f"log.csv -y y {line}")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_it_fits_the_free_run(identify):
    code, out, _ = identify("log.csv -y y --na 1 --nb 1 --modes 2 --fit simulation --test-rows 100")
    assert not code
    assert "2 blended modes, fitted to the free run" in out
