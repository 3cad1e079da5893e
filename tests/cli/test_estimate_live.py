import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from idaes_estim.cli.main import main
from idaes_estim.live.locks import sole_writer
from idaes_estim.live.output import OutputError, RowWriter
from tests.plants import Linear

CASE = """
import idaes_estim as ie
from tests.plants import Linear

def build():
    m = Linear.build()
    m.plant.config.time_unit = "min"
    m.plant.config.units = {"y1": "m"}
    m.filter = ie.AGSEKF(plant=m.plant, **Linear.options())
    return m
"""
LOG = Linear.log(rows=30, uneven=False).round(6)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("case.py").write_text(CASE)
    LOG.to_csv("log.csv")

    def command(*arguments, stdin="", fails=False, name=("estimate", "case.py")):
        monkeypatch.setattr(sys, "argv", ["idaes-estim", *name, *arguments])
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        return err if fails else out

    return command


def table(text):
    return pd.read_csv(io.StringIO(text), index_col="time")


def test_standard_input_gives_what_the_file_gives(run):
    spoiled = LOG.assign(y1=LOG["y1"].mask(LOG.index == 4, 9999), u=LOG["u"].where(LOG.index % 2 == 0))
    spoiled.to_csv("log.csv")
    assert run("-", stdin=spoiled.to_csv()) == run("log.csv")


def test_units_and_dates_on_standard_input(run):
    expected = table(run("log.csv"))["a"].to_numpy()
    scaled = LOG.assign(y1=1000 * LOG["y1"]).rename(columns={"y1": "Y1 [mm]"})
    for index in (
        pd.Index(60 * LOG.index, name="time [s]"),
        pd.date_range("2024-05-01", periods=30, freq="30s", name="time"),
    ):
        assert table(run("-", stdin=scaled.set_axis(index).to_csv()))["a"].to_numpy() == pytest.approx(
            expected
        )


def test_a_long_feed_with_late_rows_ends_where_the_file_does(run):
    long = LOG.melt(ignore_index=False, var_name="tag").dropna()
    long = long.iloc[np.argsort(long.index + 3.2 * (long["tag"] == "y1"), kind="stable")]
    live, expected = table(run("-", stdin=long.to_csv())), table(run("log.csv"))
    assert live.drop(columns="status").iloc[-1].equals(expected.drop(columns="status").iloc[-1])
    assert live.index.is_monotonic_increasing
    assert live["status"].iloc[-1] == "ok; y1: late sample applied"


def test_a_delay(run):
    on_time = LOG.assign(y1=LOG["y1"].where(LOG.index < 12))
    on_time.to_csv("log.csv")
    on_time.assign(y1=on_time["y1"].shift(3)).to_csv("delayed.csv")
    delayed = run("delayed.csv", "--delay", "y1=1.5")
    assert table(delayed)["a"].iloc[-1] == table(run("log.csv"))["a"].iloc[-1]
    assert run("-", "--delay", "y1=1.5", stdin=Path("delayed.csv").read_text()) == delayed


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("overlap", [0, 18])
def test_resuming_adds_what_one_run_would_have_written(run, live, overlap):
    for part in (LOG.iloc[:18], LOG.iloc[18 - overlap :]):
        part.to_csv("part.csv")
        run("-" if live else "part.csv", "--checkpoint", "state.npz", "--out", "out.csv", stdin=part.to_csv())
    assert Path("out.csv").read_text() == run("log.csv")


@pytest.mark.parametrize(
    ("stdin", "message"),
    [
        ("", "empty"),
        (b"\x00\xff\x01", "binary"),
        ("time,u,y1\n0,1,2\n", "no column for y2"),
        ("time,u,y1,y2\n0,,1,1\n1,1,1,1\n", "input u has no value"),
        ("time,u,y1,y2\n0,1,1,1\n1,1,1,1\n2,1,1.2.3,1\n", "row 4, column 'y1'"),
    ],
)
def test_a_bad_feed_gets_one_line_and_leaves_the_old_output(run, stdin, message):
    Path("out.csv").write_text("old")
    error = run("-", "--out", "out.csv", stdin=stdin, fails=True)
    assert message in error and error.count("\n") == 1
    assert Path("out.csv").read_text() == "old"


def test_a_damaged_checkpoint_is_neither_used_nor_replaced(run):
    Path("state.npz").write_text("junk")
    assert "state.npz is damaged" in run("log.csv", "--checkpoint", "state.npz", fails=True)
    assert Path("state.npz").read_text() == "junk"


def test_no_screening(run):
    LOG.assign(y1=9999).to_csv("log.csv")
    assert table(run("log.csv"))["y1"].max() < 10 < table(run("log.csv", "--no-screening"))["y1"].min()


def test_screen_keeps_tags_as_text(run):
    LOG.assign(**{"=cmd": 0.0}, y2=LOG["y2"].mask(LOG.index == 2, 9999)).to_csv("log.csv")
    shown = run("log.csv", "--out", "found.csv", "--cleaned", "clean.csv", name=["screen"])
    assert "error code:\n  y2: 1" in shown
    assert "'=cmd,always zero" in Path("found.csv").read_text()
    assert np.isnan(pd.read_csv("clean.csv", index_col=0).loc[2, "y2"])


@pytest.mark.skipif(os.name == "nt", reason="needs SIGTERM")
def test_each_row_is_answered_at_once_and_a_stop_saves_the_state(run):
    lines, expected = LOG.to_csv().splitlines(keepends=True), run("log.csv").splitlines(keepends=True)
    command = [sys.executable, "-c", "from idaes_estim.cli.main import main; main()", "estimate", "case.py"]
    with subprocess.Popen(
        [*command, "-", "--checkpoint", "state.npz"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
    ) as process:
        for first, last in ((0, 2), (2, 3), (3, 4)):
            process.stdin.writelines(lines[first:last])
            process.stdin.flush()
            assert [process.stdout.readline() for _ in range(first, last)] == expected[first:last]
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert run("log.csv", "--checkpoint", "state.npz").splitlines(keepends=True)[1:] == expected[4:]


KEPT = ("--checkpoint", "state.npz", "--out", "out.csv")


def with_line(after, line):
    lines = LOG.to_csv().splitlines(keepends=True)
    return "".join([*lines[:after], line, *lines[after:]])


@pytest.mark.parametrize("line", ["20000,1,1,1\n", "4.2,1,oops?,1\n", "4.2,1,1,1,1,1\n", "4.x,1,1,1\n"])
@pytest.mark.parametrize("after", [10, 31])
def test_one_bad_row_changes_nothing(run, line, after):
    run("-", *KEPT, stdin=with_line(after, line))
    assert Path("out.csv").read_text() == run("log.csv")


def test_a_real_gap_is_followed(run):
    LOG.set_axis(LOG.index + 100.0 * (LOG.index > 7)).to_csv("log.csv")
    assert run("-", stdin=Path("log.csv").read_text()) == run("log.csv")


def test_a_feed_of_bad_rows_ends(run):
    assert "not a number" in run("-", *KEPT, stdin=with_line(10, "4.2,1,oops?,1\n" * 5), fails=True)
    assert len(table(Path("out.csv").read_text())) == 9


@pytest.mark.parametrize("restart", [False, True])
def test_a_clock_that_starts_again_is_refused(run, restart):
    again = (LOG + 0.01).to_csv(header=restart)
    if restart:
        run("-", *KEPT, stdin=LOG.to_csv())
    assert "clock" in run("-", *KEPT, stdin=again if restart else LOG.to_csv() + again, fails=True)
    assert Path("out.csv").read_text().startswith(run("log.csv"))


def test_the_estimates_before_a_bad_row_are_kept_beside_an_old_output(run):
    Path("out.csv").write_text("old")
    assert "out.unfinished.csv" in run(
        "-", "--out", "out.csv", stdin=with_line(31, "15,1,?x,1\n"), fails=True
    )
    assert Path("out.unfinished.csv").read_text() == run("log.csv")
    run("-", "--out", "out.csv", stdin=LOG.to_csv())
    assert Path("out.csv").read_text() == run("log.csv")


@pytest.mark.parametrize("source", ["-", "log.csv"])
def test_a_torn_row_and_rows_past_the_checkpoint_are_not_doubled(run, source):
    run("-", *KEPT, stdin=LOG.iloc[:10].to_csv())
    whole = run("log.csv")
    Path("out.csv").write_text(whole[: len(whole) * 2 // 3])
    run(source, *KEPT, stdin=LOG.to_csv())
    assert Path("out.csv").read_text() == whole


def test_a_row_that_cannot_be_written_is_not_in_the_checkpoint(run, monkeypatch):
    write = RowWriter.write

    def until_full(self, cells):
        if self.rows == 12:
            raise OutputError("the disk is full.")
        write(self, cells)

    with monkeypatch.context() as patch:
        patch.setattr(RowWriter, "write", until_full)
        run("-", *KEPT, stdin=LOG.to_csv(), fails=True)
    run("-", *KEPT, stdin=LOG.to_csv())
    assert Path("out.csv").read_text() == run("log.csv")


@pytest.mark.parametrize("source", ["-", "log.csv"])
def test_a_half_written_row_waits_and_a_job_with_nothing_new_succeeds(run, source):
    expected = run("log.csv")
    for text in (LOG.iloc[:20].to_csv()[:-6], LOG.to_csv(), LOG.to_csv()):
        Path("log.csv").write_text(text)
        run(source, *KEPT, stdin=text)
    assert Path("out.csv").read_text() == expected


@pytest.mark.parametrize("name", ["state.npz", "out.csv"])
def test_a_second_writer_is_refused(run, name):
    with sole_writer(Path(name)):
        assert f"{name} is in use" in run("log.csv", *KEPT, fails=True)
    assert not Path("out.csv").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("source", ["-", "log.csv"])
def test_a_full_disk_behind_standard_output_gets_one_line(run, monkeypatch, source):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        error = run(source, stdin=LOG.to_csv(), fails=True)
    assert "cannot be written" in error and error.count("\n") == 1


def test_standard_output_is_utf_8_on_any_console(run, monkeypatch):
    renamed = "    m.plant.config.inferred['Δa'] = m.plant.config.inferred.pop('a')\n    return m"
    Path("case.py").write_text(CASE.replace("    return m", renamed), "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
        run("log.csv")
        assert "Δa_std" in written.getvalue().decode()
