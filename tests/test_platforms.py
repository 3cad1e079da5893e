"""What differs on Windows and in pandas 2. `.ci/windows` and `.ci/floors` run these tests there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import idaes_estim as ie
from idaes_estim import storage
from tests.plants import Linear

ROOT = Path(__file__).parents[1]
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows protects a file that is open")


def python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_clone_needs_no_symbolic_links(tmp_path):
    for folder in ("idaes_estim", "flowsheets"):
        assert not any(path.is_symlink() for path in (ROOT / folder).rglob("*"))
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "flowsheets" / "mine.py").write_text("print('found')")
    assert python("from idaes_estim.flowsheets import mine", cwd=tmp_path).strip() == b"found"


def test_redirected_results_keep_a_tag_outside_the_code_page(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("time,温度\n" + "".join(f"{k},0\n" for k in range(50)), encoding="utf-8")
    code, environment = "from idaes_estim.cli.main import main; main()", {"PYTHONIOENCODING": "cp1252"}
    assert "温度" in python(code, "screen", str(path), cwd=ROOT, env=os.environ | environment).decode()


@on_windows
def test_a_file_is_replaced_once_its_reader_lets_go(tmp_path, monkeypatch):
    path = tmp_path / "state.npz"
    path.write_text("old")
    with path.open() as reader:
        monkeypatch.setattr(storage.time, "sleep", lambda _: reader.close())
        monkeypatch.setattr(storage, "_SECONDS_TO_WAIT", 600)
        with storage.replacing(path) as stream:
            stream.write(b"new")
        assert reader.closed
    assert path.read_text() == "new"


@on_windows
def test_a_file_that_stays_open_is_left_whole(tmp_path, monkeypatch):
    path = tmp_path / "state.npz"
    path.write_text("old")
    monkeypatch.setattr(storage, "_SECONDS_TO_WAIT", 0.1)
    refused = pytest.raises(ie.EstimationError, match="another program has it open")
    with path.open(), refused, storage.replacing(path) as stream:
        stream.write(b"new")
    assert [(item.name, item.read_text()) for item in tmp_path.iterdir()] == [("state.npz", "old")]


def test_an_archive_holds_only_what_was_written(tmp_path):
    storage.write_archive(tmp_path / "a.npz", "test", 1, {}, {"x": np.arange(3)})
    assert list(storage.read_archive(tmp_path / "a.npz", "test", 1)[2]) == ["x"]
    with pytest.raises(ValueError, match="allow_pickle"):
        storage.write_archive(tmp_path / "b.npz", "test", 1, {}, {"x": np.array([None])})


def test_editing_results_changes_neither_the_log_nor_the_estimator():
    """pandas 2 does not copy on write, so a table may share its numbers with whatever it was made from."""

    def go_on(edit):
        m, log = Linear.build(), Linear.log(rows=12)
        m.filter = ie.EKF(plant=m.plant, **Linear.options())
        estimates = m.filter.run(log.iloc[:8])
        if edit:
            frame, mean = estimates.to_frame(), estimates.mean.copy()
            frame.iloc[:, 0] = 99.0
            assert estimates.mean.equals(mean)
            for table in (estimates.mean, estimates.std, estimates.samples, estimates.innovations):
                table.iloc[:, :] = 99.0
            assert log.equals(Linear.log(rows=12))
        return m.filter.run(log, resume=True).mean

    assert go_on(edit=True).equals(go_on(edit=False))
