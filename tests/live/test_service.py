import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import idaes_estim as ie
from idaes_estim.errors import StorageError
from idaes_estim.live.guard import Guard, UnsafeMove
from idaes_estim.live.link import Quality, Reading
from idaes_estim.live.pacing import ticks
from idaes_estim.live.state import own_folder
from tests.live import heater
from tests.live.rig import SETTINGS, Rig

ON, OFF, BAD = Reading(1.0), Reading(0.0), Reading(fault="quality BadSensorFailure")


def told(rig, text):
    return sum(text in line for line in rig.said)


def test_it_takes_over_from_the_plants_input_and_reaches_the_set_point(rig):
    rig.run(5)
    rig.x[3] = 14.0
    assert rig.run(3).mode == "standby" and not rig.moves and rig.beats == 8
    rig.enable = ON
    cycle = rig.run(120)
    assert np.abs(np.diff([14.0, *rig.moves])).max() == pytest.approx(heater.RATE)
    assert rig.x[0] == pytest.approx(heater.SETPOINT, abs=0.3) and rig.beats == 128
    written, quality = rig.published[-1]
    assert quality is Quality.GOOD and (written["wall"], written["wall_std"]) == cycle.estimates["wall"]
    assert abs(written["wall"] - rig.x[1]) < 3 * written["wall_std"]


@pytest.mark.parametrize(("switch", "beats"), [(OFF, 4), (BAD, 3)])
@pytest.mark.parametrize("when", ["enable", "enable_at_write"])
def test_letting_go_is_immediate_also_during_a_solve(rig, when, switch, beats):
    rig.enable = ON
    rig.run(3)
    setattr(rig, when, switch)
    rig.run()
    assert (len(rig.moves), rig.beats) == (3, beats)


def test_a_node_that_did_not_track_does_not_drag_the_plant(rig):
    rig.enable, rig.setpoint = ON, 55.0
    rig.run()
    assert rig.moves == [pytest.approx(10 + heater.RATE)]


def test_a_missed_cycle_does_not_let_the_set_point_jump_to_a_wrong_reading(rig):
    rig.enable = ON
    rig.run(3)
    rig.is_down = True
    rig.run()
    rig.is_down, rig.forced["heat"] = False, Reading(50.0)
    rig.run()
    assert len(rig.moves) == 4 and np.abs(np.diff(rig.moves)).max() <= heater.RATE + 1e-12


def test_a_node_that_shows_moves_late_is_not_reversed_by_two_steps(compiled_heater):
    guard, node = Guard(compiled_heater.nmpc), {"heat": Reading(10.0)}
    moves = guard.admit({"heat": 0.0}, guard.bounds(0, 0), {"heat": 10.0}, node, {"heat": 10 + heater.RATE})
    assert moves["heat"].value == pytest.approx(10)


def test_a_valve_that_does_not_follow_is_an_event(rig):
    assert rig.run(6).move_status == "ok"
    rig.enable = ON
    rig.run(2)
    assert not told(rig, "does not follow")
    rig.forced["heat"] = Reading(rig.x[3])
    rig.run(6)
    assert told(rig, "Controller: heat does not follow its command") == 1


def test_an_input_far_outside_its_bounds_is_not_taken_over(rig):
    rig.enable, rig.x[3] = ON, 70.0
    assert "outside its bounds" in rig.run(2).troubles[0] and not rig.moves and not rig.beats


@given(*[st.floats(-10, 70)] * 3, st.booleans())
def test_any_admitted_move_is_within_the_limits(compiled_heater, wanted, measured, node, is_ours):
    guard, written = Guard(compiled_heater.nmpc), {"heat": node} if is_ours else {}
    start, (lower, upper) = node if is_ours else measured, heater.BOUNDS
    try:
        moves = guard.admit(
            {"heat": wanted}, guard.bounds(0, 0), {"heat": measured}, {"heat": Reading(node)}, written
        )
    except UnsafeMove:
        assert not lower - heater.RATE < start < upper + heater.RATE
    else:
        assert (
            lower <= moves["heat"].value <= upper and abs(moves["heat"].value - start) <= heater.RATE + 1e-12
        )


def test_a_stale_sensor_is_missing_and_blindness_stops_the_heartbeat(rig):
    rig.enable = ON
    std = rig.run(10).estimates["T"][1]
    rig.forced["T"] = Reading(rig.x[0], rig.now + 10)
    cycle = rig.run(8)
    assert cycle.samples["T"].state == "stale" and cycle.estimates["T"][1] > 1.3 * std
    assert rig.published[-1][1] is Quality.DOUBTED and rig.beats == 18
    rig.forced["C"] = BAD
    assert rig.run(9).mode == "holding" and (len(rig.moves), rig.beats) == (23, 23)
    rig.forced.clear()
    assert rig.run().mode == "controlling" and rig.beats == 24 and told(rig, "No sensor has given") == 1


@pytest.mark.parametrize(
    "reading", [lambda rig: Reading(9999.0, rig.now), lambda rig: Reading(30.0, rig.now - 70)]
)
def test_a_required_sensor_must_be_believed_and_recent(model, tmp_path, reading):
    with closing(Rig(model, tmp_path, SETTINGS + 'required = ["T"]')) as rig:
        rig.run(10)
        for _ in range(8):
            rig.forced["T"] = reading(rig)
            cycle = rig.run()
        assert rig.beats == 15 and "No usable sample of T" in cycle.troubles[0]


@pytest.mark.parametrize("reading", [BAD, Reading(-9999.0), Reading(1e308), Reading(-40.0)])
def test_a_moved_input_that_is_not_known_stops_the_moves(rig, reading):
    rig.enable = ON
    rig.run(3)
    rig.forced["heat"] = reading
    rig.run(3)
    assert (len(rig.moves), rig.beats) == (3, 3) and rig.published[-1][1] is not Quality.GOOD
    rig.forced.clear()
    assert rig.run(2).mode == "controlling"


def test_it_waits_for_every_input_before_it_starts(rig):
    rig.enable, rig.forced["feed"] = ON, BAD
    assert rig.run(3).mode == "starting" and not rig.beats
    rig.forced.clear()
    assert rig.run().mode == "controlling"


@pytest.mark.parametrize("block", ["estimator", "nmpc"])
def test_an_exception_costs_one_cycle(rig, monkeypatch, block):
    rig.enable = ON
    rig.run(2)
    with monkeypatch.context() as patch:
        patch.setattr(type(getattr(rig.model, block)), "step", lambda *_, **__: 1 / 0)
        assert "ZeroDivisionError" in rig.run().troubles[0]
    assert rig.published[-1][1] is (Quality.OUTDATED if block == "estimator" else Quality.GOOD)
    assert rig.run().mode == "controlling" and (len(rig.moves), rig.beats) == (3, 3)


def test_a_refused_or_outdated_move_stops_the_heartbeat(rig, monkeypatch):
    rig.enable, rig.refused = ON, {"heat": "BadOutOfRange"}
    assert "BadOutOfRange" in rig.run().troubles[0]
    rig.refused, step = {}, type(rig.model.nmpc).step
    monkeypatch.setattr(type(rig.model.nmpc), "step", lambda *given: rig.wait(6) or step(*given))
    assert "dropped" in rig.run().troubles[0] and not rig.moves and not rig.beats


def test_a_lab_result_counts_once_at_its_source_time(rig):
    rig.forced["C"] = Reading(3.0, rig.now - 10_000)
    rig.run(20)
    rig.forced["C"] = Reading(3.1, rig.now - 70)
    cycle = rig.run()
    assert cycle.samples["C"].age == 80 and cycle.status == "ok; C: late sample applied"
    assert rig.published[-1][1] is Quality.GOOD
    rig.close()
    rig.start()
    cycle = rig.run(3)
    log = ie.read_log(rig.folder / "state" / "history.sqlite")
    assert log["C"].count() == 1
    on_time = log.assign(C=log["C"].shift(-8)).drop(columns="C_age")
    assert rig.model.estimator.run(on_time).mean["C"].iloc[-1] == pytest.approx(
        cycle.estimates["C"][0], rel=1e-9
    )


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_old_lab_result_that_a_restarted_server_stamps_anew_is_no_sample(rig, is_killed):
    rig.forced["C"] = Reading(3.01, rig.now + 10)
    rig.run(3)
    rig.is_down = True
    rig.run(6)
    if is_killed:
        rig.close()
        rig.start()
    rig.is_down, rig.forced["C"] = False, Reading(3.01, rig.now)
    rig.run(2)
    assert ie.read_history(rig.folder / "state" / "history.sqlite").readings["C"].count() == 1


def test_a_sensor_whose_clock_is_far_behind_is_told(rig):
    for _ in range(3):
        rig.forced["C"] = Reading(3.0, rig.now - 86_400)
        rig.run()
    assert told(rig, "C: time stamp too old") == 1 and rig.published[-1][1] is Quality.DOUBTED


def test_the_first_estimate_after_a_long_outage_is_doubted(rig):
    rig.run(3)
    rig.is_down = True
    rig.run(8)
    rig.is_down = False
    rig.run(2)
    assert [quality for _, quality in rig.published[-2:]] == [Quality.DOUBTED, Quality.GOOD]


def test_a_damaged_file_of_the_controller_does_not_keep_the_service_down(rig):
    rig.enable = ON
    rig.run(3)
    rig.close()
    (rig.folder / "state" / "controller.npz").write_bytes(b"torn")
    rig.start()
    rig.run()
    assert told(rig, "starts afresh") and rig.moves[-1] == pytest.approx(10 + 4 * heater.RATE)


def test_the_history_replays_to_the_live_estimates(rig):
    rig.enable = ON
    rig.run(12)
    rig.is_down = True
    rig.run(4)
    rig.is_down, rig.forced["T"] = False, BAD
    rig.wait(3)
    rig.service.cycle(3)
    rig.forced.clear()
    rig.run(40)
    path = rig.folder / "state" / "history.sqlite"
    log, history = ie.read_log(path), ie.read_history(path)
    assert log.attrs["units"]["time"] == "s" and len(log) == 57 and told(rig, "Overran: 2") == 1
    np.testing.assert_allclose(rig.model.estimator.run(log).mean["wall"], history.mean["wall"], rtol=1e-9)
    assert history.moves["heat"].dropna().tolist() == rig.moves
    assert history.cycles["trusted"].sum() == rig.beats and history.events["text"].tolist() == rig.said
    assert rig.model.estimator.smooth(log).ok.all()


def test_a_kill_leaves_no_trace_in_the_moves(model, tmp_path):
    moves = []
    for kills in ((), (1, 30, 107)):
        (folder := tmp_path / str(len(kills))).mkdir()
        with closing(Rig(model, folder)) as rig:
            # The model is then wrong, so the controller has an offset to remember.
            rig.enable, rig.forced["feed"] = ON, Reading(21.0)
            for k in range(115):
                if k in kills:
                    rig.close()
                    rig.start()
                rig.run()
            moves.append(rig.moves)
    np.testing.assert_allclose(*moves, atol=1e-4)


def test_steps_of_either_clock_disturb_neither_time_nor_history(rig):
    rig.run(5)
    rig.epoch -= 86_400 * 400
    rig.server_offset = 3600
    rig.forced["C"] = Reading(3.0, rig.now - 3600)
    assert (
        rig.run().samples["C"].state == "time unclear after a clock step" and told(rig, "clock stepped") == 2
    )
    rig.close()
    rig.epoch += 86_400 * 4000
    rig.start()
    assert rig.run().time == 50 + 10 * 1000 and rig.published[-1][1] is Quality.DOUBTED
    assert len(ie.read_log(rig.folder / "state" / "history.sqlite")) == 7


def test_old_cycles_are_deleted(model, tmp_path):
    with closing(Rig(model, tmp_path, "keep_days = 0.025\n" + SETTINGS.partition("[control]")[0])) as rig:
        rig.run(250)
        log = ie.read_log(tmp_path / "state" / "history.sqlite")
        assert (len(log), log.index[-1]) == (216, 2490) and not rig.beats


def test_a_history_that_cannot_be_written_is_told_and_the_loop_goes_on(rig):
    rig.enable = ON
    rig.run(2)
    path = rig.folder / "state" / "history.sqlite"
    with closing(sqlite3.connect(path)) as other:
        other.execute("CREATE TRIGGER full BEFORE INSERT ON samples BEGIN SELECT RAISE(ABORT, 'full'); END")
        before = rig.run(3)
        other.execute("DROP TRIGGER full")
    assert len(rig.moves) == 5 and told(rig, "cannot be written") == 1
    rig.close()
    rig.start()
    assert rig.run().time == before.time + 10 and len(ie.read_log(path)) == 3


def test_a_second_service_is_refused(tmp_path):
    with own_folder(tmp_path / "state"), pytest.raises(StorageError, match="state is in use"):
        own_folder(tmp_path / "state").__enter__()
    with own_folder(tmp_path / "state"):
        assert (tmp_path / "state").is_dir()


def test_set_points_by_date_follow_the_calendar(tmp_path):
    dates = pd.DatetimeIndex([datetime.fromtimestamp(1.8e9 + seconds, UTC) for seconds in (-1000, 200)])
    with closing(Rig(heater.build(setpoints={"T": pd.Series([30.0, 45.0], dates)}), tmp_path)) as rig:
        rig.enable = ON
        rig.run(5)
        rig.close()
        (tmp_path / "state" / "estimator.npz").unlink()
        rig.start()
        cycle = rig.run(20)
        assert max(rig.moves[:10]) < 11 and rig.moves[-1] > 20 and cycle.time == 240
        rig.epoch -= 1000
        rig.run(3)
        assert rig.moves[-1] == pytest.approx(rig.moves[-4] - 3 * heater.RATE)


def test_periods_do_not_drift_and_missed_ones_are_counted():
    clock, starts = [100.0], []

    def sleep(seconds):
        clock[0] += seconds + 0.01

    for periods, work in zip(ticks(1.0, lambda: clock[0], sleep), (0.3, 0.9, 2.5, 0.1, 0.1), strict=False):
        starts.append((periods, round(clock[0], 1)))
        clock[0] += work
    assert starts == [(1, 100), (1, 101), (1, 102), (3, 105), (1, 106)]
