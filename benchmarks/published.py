"""States, times and accuracy on published flowsheets. Run `python -m benchmarks.published [NAME ...]`.

Times are CPU times. A step's is the median, and leaves out the first, which builds what the others use.
"""

import argparse
import logging
import resource
from collections.abc import Callable, Iterator
from time import process_time
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

import idaes_estim as ie
from idaes_estim.control.nmpc import Controller
from idaes_estim.runtime.runner import Runner
from tests.published.harness import NAMES, Case

Figures = Iterator[tuple[str, Any]]


def seconds_for(action: Callable[[], Any]) -> float:
    started = process_time()
    action()
    return process_time() - started


def timing(owner: type, method: str, seconds: list[float]) -> Any:
    """A context in which the time of each call of that method is added to `seconds`."""
    original = getattr(owner, method)

    def timed(*arguments: Any, **options: Any) -> Any:
        started = process_time()
        result = original(*arguments, **options)
        seconds.append(process_time() - started)
        return result

    return patch.object(owner, method, timed)


def open_loop(case: Case) -> Figures:
    yield "build, s", seconds_for(lambda: case.model)
    yield "compile, s", seconds_for(case.plant.refresh)
    yield "states", case.plant.n_states
    yield "simulate, s", seconds_for(lambda: case.run)
    yield "error, of range", case.reference_error()
    ekf, log, seconds = case.estimator(ie.EKF), case.run.log, []
    inputs, samples = (log[list(case.plant.config[role])] for role in ("inputs", "measured"))
    for k in range(1, len(log)):
        u, y = inputs.iloc[k - 1].to_dict(), samples.iloc[k].to_dict()
        seconds.append(seconds_for(lambda u=u, y=y: ekf.step(u_prev=u, y=y)))
    yield "EKF, ms", 1e3 * np.median(seconds[1:])
    yield "slowest EKF, ms", 1e3 * max(seconds[1:])
    estimates = ekf.run(log)
    yield "EKF ok", bool(estimates.ok.all())
    yield "EKF error, std", case.final_error(estimates, case.run.truth)


def closed_loop(case: Case, steps: int) -> Figures:
    estimating, planning = list[float](), list[float]()
    with timing(Runner, "step_to", estimating), timing(Controller, "respond", planning):
        loop = case.closed_loop(steps)
    yield "MHE, ms", 1e3 * np.median(estimating[1:])
    yield "NMPC, ms", 1e3 * np.median(planning[1:])
    yield "loop ok", bool(loop.estimates.ok.all() and loop.control.ok.all())
    yield "set point error left", case.setpoint_error(loop.truth)


def figures(case: Case, loop_steps: int) -> Figures:
    try:
        yield from open_loop(case)
        if case.spec["nmpc"] and loop_steps:
            yield from closed_loop(case, loop_steps)
    except ie.EstimationError as error:
        yield "failure", str(error)
    yield "peak so far, MB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--loop-steps", type=int, default=12, help="samples in closed loop; 0 for none")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    rows: dict[str, dict[str, Any]] = {}
    for case in map(Case, options.names):
        if missing := case.missing_packages():
            print(f"{case.name}: needs {', '.join(missing)}")
            continue
        for label, value in figures(case, options.loop_steps):
            shown = f"{value:.3g}" if isinstance(value, float) else value
            rows.setdefault(case.name, {})[label] = shown
            print(f"{case.name}: {label}: {shown}", flush=True)
    print(pd.DataFrame(rows).drop("failure", errors="ignore").fillna("").to_string())


if __name__ == "__main__":
    main()
