"""What a job is, and the process that times one with the package of a given checkout."""

import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

Row = dict[str, Any]
# Each call that is timed, with a function from its result to the numbers on which the two sides should agree.
Calls = Iterator[tuple[Callable[[], Any], Callable[[Any], Sequence[float]]]]


class Job(NamedTuple):
    data: Callable[[], Any]  # Made once, and given to both sides.
    calls: Callable[[Any], Calls]
    turn: int = 10  # The calls that one side makes before the other does.


def rows_of(plant: Any, log: pd.DataFrame) -> list[Row]:
    inputs, readings = (log[list(plant.config[role])].to_dict("records") for role in ("inputs", "measured"))
    return [{"u_prev": u, "y": y} for u, y in zip(inputs, readings[1:], strict=False)]


def steps_of(estimator: Any, rows: Sequence[Row]) -> Calls:
    tags = list(estimator.config.plant.config.measured)
    for row in rows:
        yield partial(estimator.step, **row), lambda found: [found[t] if found.ok else np.nan for t in tags]


def serve(jobs: Mapping[str, Job]) -> None:
    """Answer each request for a turn with the time and the result of each call."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while (request := pickle.load(sys.stdin.buffer)) is not None:
        if request:
            job = jobs[request[0]]
            calls = job.calls(request[1])
        timed = []
        for call, numbers in islice(calls, job.turn):
            started = perf_counter()
            result = call()
            timed.append([perf_counter() - started, *numbers(result)])
        pickle.dump(timed, answers)
        answers.flush()
