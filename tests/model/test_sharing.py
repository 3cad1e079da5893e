"""Machine code among threads, processes and runs."""

import gc
import os
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyomo.environ as pyo
import pytest

import idaes_estim as ie
from idaes_estim.model.batch import Cloud, step_cloud
from idaes_estim.model.machine import cache
from idaes_estim.model.machine.loops import entry_point
from tests.plants import Linear, ode

FACTOR = 2.0


def scaled(value: float) -> float:
    return FACTOR * value


@pytest.mark.parametrize("kind", [ie.UKF, ie.EKF])
def test_two_blocks_of_one_plant_in_two_threads(kind):
    m, logs = Linear.build(), [Linear.log(seed, rows=200) for seed in (0, 1)]
    m.first, m.second = (kind(plant=m.plant, **Linear.options()) for _ in range(2))
    assert m.plant.n_states == 3
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            runs = list(pool.map(lambda block, log: block.run(log), (m.first, m.second), logs))
    finally:
        sys.setswitchinterval(interval)
    assert max(map(Linear.distance_from_kalman, runs, logs)) < 1e-2


def test_a_used_model_pickles_and_a_discarded_one_frees_its_code():
    model = pickle.loads(pickle.dumps(Linear.build().plant.compiled))
    expected, code = (
        model.step(model.start, np.ones(1), 1.0).x,
        weakref.ref(model.start.chart.dynamics[0].rates),
    )
    copy = pickle.loads(pickle.dumps(model))
    del model
    gc.collect()
    assert code() is None
    assert copy.step(copy.start, np.ones(1), 1.0).x.tolist() == expected.tolist()


def test_an_interrupt_in_a_python_function_ends_the_step_and_spoils_nothing():
    pressed = []

    def law(x):
        if pressed:
            raise KeyboardInterrupt
        return x

    function = pyo.ExternalFunction(law)
    function.construct()
    model = ode({"x": 1.0}, lambda v: {"x": -function(v["x"])}).plant.compiled
    start, u, tolerance = model.start, np.empty(0), np.full(1, 1e-8)
    calls = [
        lambda: model.step(start, u, 1.0).x,
        lambda: model.linearize_step(start, u, 1.0, tolerance)[0].x,
        lambda: step_cloud(model, Cloud.around(start, start.x[None]), u, 1.0, tolerance).x[0],
        lambda: model.everything.values(start)[0].x / np.e,
    ]
    for call in calls:
        call()
        pressed.append(True)
        with pytest.raises(KeyboardInterrupt):
            call()
        pressed.clear()
        assert call() == pytest.approx(start.x / np.e, rel=1e-6)


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    return lambda: sorted((tmp_path / "loops").iterdir())


def test_the_cache_goes_by_content_and_mends_damage(entries, monkeypatch):
    assert entry_point(scaled)(3.0) == 6
    (entry,) = entries()
    written = entry.stat().st_ino, entry.stat().st_mtime_ns
    assert entry_point(scaled)(3.0) == 6
    assert (entry.stat().st_ino, entry.stat().st_mtime_ns) == written
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-50], whole[:900] + bytes(100) + whole[1000:]):
        entry.write_bytes(damaged)
        assert entry_point(scaled)(3.0) == 6
        assert entry.read_bytes() != damaged
    monkeypatch.setitem(scaled.__globals__, "FACTOR", 5.0)
    assert entry_point(scaled)(3.0) == 15
    assert len(entries()) == 2


def test_loops_run_where_no_cache_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "file"))
    assert entry_point(scaled)(3.0) == 6


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="Windows has no such permissions")
def test_a_folder_that_others_can_write_to_is_not_used(entries):
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    assert cache.folder().stat().st_mode & 0o077 == 0
    cache.folder().chmod(0o777)
    cache.write("other", b"code")
    assert cache.read("key") is None and len(entries()) == 1
