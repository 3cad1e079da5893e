"""Timing contenders in turns, each in a process of its own so that its memory can be told apart."""

import gc
import multiprocessing
import resource
import sys
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.speed.ours import Step

# A shared machine has slow spells of a second or so, which must fall on all contenders alike.
_TURNS = 20


def megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _work(make: Callable[[], Step], pipe: Any) -> None:
    gc.freeze()
    before, started = megabytes(), perf_counter()
    step = make()
    results = [step(0)]
    pipe.send(perf_counter() - started)
    while samples := pipe.recv():
        seconds = []
        for k in samples:
            started = perf_counter()
            results.append(step(k))
            seconds.append(perf_counter() - started)
        pipe.send(seconds)
    # Estimates of the tags are read only here, outside everyone's time.
    pipe.send(
        (megabytes() - before, np.array([result() if callable(result) else result for result in results]))
    )


def in_turns(
    contenders: Mapping[str, Callable[[], Step]], count: int, patience: float = 90.0
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """The figures, and each contender's results. One that takes longer than `patience` for a turn is stopped.

    Building includes the first step, where some do most of it.
    """
    context, running, figures, results = multiprocessing.get_context("fork"), {}, {}, {}

    def answer(name: str) -> Any:
        process, pipe = running[name]
        if pipe.poll(patience):
            return pipe.recv()
        process.kill()
        del running[name]
        print(f"{name}: stopped, after no answer in {patience:g} s")
        return None

    for name, make in contenders.items():
        ours, theirs = context.Pipe()
        running[name] = context.Process(target=_work, args=(make, theirs), daemon=True), ours
        running[name][0].start()
        theirs.close()
        figures[name] = {"build, s": answer(name)}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for samples in np.array_split(np.arange(1, count), min(_TURNS, count - 1)):
        for name in list(running):
            running[name][1].send(samples.tolist())
            seconds[name] += answer(name) or []
    for name in list(running):
        running[name][1].send([])
        figures[name]["added MB"], results[name] = answer(name)
    for name, times in seconds.items():
        median, slow = np.percentile(times, [50, 99]) * 1e3 if times else (np.nan, np.nan)
        figures[name] = {"median, ms": median, "99th, ms": slow} | figures[name]
    return pd.DataFrame.from_dict(figures, orient="index").astype(float), results
