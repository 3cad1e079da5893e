"""`history_v1/` is the state of a service that was killed after 12 cycles. The tenth has a late sample."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import idaes_estim as ie
from idaes_estim.errors import LogError
from tests.live import heater
from tests.live.rig import Rig

FOLDER = Path(__file__).with_name("history_v1")


def test_the_history_opens_whole():
    log, history = (read(FOLDER / "history.sqlite") for read in (ie.read_log, ie.read_history))
    assert list(log.index) == list(range(0, 120, 10)) and log["C_age"].dropna().to_dict() == {90: 40}
    assert log["heat"].iloc[:3].tolist() == pytest.approx([12.1, 14.2, 16.3])
    assert history.moves["heat"].count() == 12 and history.cycles["trusted"].all()
    assert history.events["text"].iloc[-1] == "Controlling the plant."
    replayed = heater.build().estimator.run(log)
    np.testing.assert_allclose(replayed.mean["wall"], history.mean["wall"], rtol=1e-5)


def test_a_service_goes_on_from_it(tmp_path):
    shutil.copytree(FOLDER, tmp_path / "state")
    with closing(Rig(heater.build(), tmp_path)) as rig:
        assert rig.service.state.tracker.time == 110
        rig.wait(12)
        assert rig.run().time == 120


@pytest.mark.parametrize(
    ("pragma", "message"), [("user_version = 2", "newer"), ("application_id = 0", "not the")]
)
def test_another_format_is_refused(tmp_path, pragma, message):
    path = shutil.copy(FOLDER / "history.sqlite", tmp_path)
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA {pragma}")
    with pytest.raises(LogError, match=message):
        ie.read_log(path)
