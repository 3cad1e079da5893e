"""MHE and NMPC steps beside those of another checkout, in turns and on the same data.

    python -m benchmarks.horizon_speed PATH_OF_THE_OTHER_CHECKOUT

Each side is a process of its own, and reports the processor time of its calls of `step`.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from time import thread_time
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto

ROOT = Path(__file__).parents[1]
PLANTS = runpy.run_path(str(ROOT / "tests" / "fault_plants.py"))
TURN = 10  # Steps that one side takes before the other does.

Row = dict[str, Any]
# From a row of data to the call that is timed, which returns a function that gives the result's numbers.
Step = Callable[[Row], Callable[[], Callable[[], list[float]]]]


def reactor(edge: float | None = None) -> Any:
    """NMPC's upper bound on T_R binds in most steps of the closed loop. MHE keeps X_P above `edge`."""
    m = williams_otto.build()
    low, high = williams_otto.INPUT_RANGES["T_R"]
    options = williams_otto.estimator_options(m.fs.plant)
    m.fs.plain = ie.EKF(plant=m.fs.plant, **options)
    # Older checkouts never inflate the noise.
    options |= {"inflation": False} if "inflation" in m.fs.plain.config else {}
    m.fs.ekf = ie.EKF(plant=m.fs.plant, **options)
    if edge is not None:
        m.fs.mhe = ie.MHE(plant=m.fs.plant, **options | {"bounds": options["bounds"] | {"X_P": (edge, 1)}})
    m.fs.nmpc = ie.NMPC(
        plant=m.fs.plant,
        setpoints={"X_P": 0.105, "X_E": 0.27},
        weights={"X_P": 1e4, "X_E": 1e4},
        move_weights={"F_B": 0.1, "T_R": 0.01},
        bounds=williams_otto.INPUT_RANGES | {"T_R": (low, (low + high) / 2)},
        offset_free=False,
    )
    return m


def reactor_rows() -> Iterator[Row]:
    fs = reactor().fs
    noise = {name: fs.ekf.config[name] for name in ("process_noise", "measurement_noise")}
    log = ie.simulate(fs.plant, steps=400, seed=1, estimator=fs.ekf, controller=fs.nmpc, **noise).log
    inputs, readings = (
        log[list(tags)].to_dict("records") for tags in (fs.plant.config.inputs, fs.plant.config.measured)
    )
    return ({"u_prev": u, "y": y} for u, y in zip(inputs, readings[1:], strict=False))


def moves(nmpc: Any, *arguments: Any, **options: Any) -> Callable[[], Callable[[], list[float]]]:
    def call() -> Callable[[], list[float]]:
        move = nmpc.step(*arguments, **options)
        return lambda: list(move.u.values()) if move.ok else [np.nan] * len(move.u)

    return call


def reactor_nmpc() -> Step:
    fs = reactor().fs
    return lambda row: moves(fs.nmpc, fs.ekf.step(**row))


def bounded_rows() -> Iterator[Row]:
    """With an edge that a quarter of the filter's estimates pass."""
    fs, rows = reactor().fs, list(reactor_rows())
    edge = float(np.quantile([fs.ekf.step(**row)["X_P"] for row in rows], 0.25))
    return (row | {"edge": edge} for row in rows)


def reactor_mhe() -> Step:
    model = cache(reactor)

    def step(row: Row) -> Callable[[], Callable[[], list[float]]]:
        mhe = model(row.pop("edge")).fs.mhe

        def call() -> Callable[[], list[float]]:
            estimate = mhe.step(**row)
            return lambda: [estimate["X_P"], estimate["X_E"]]

        return call

    return step


def column() -> tuple[Any, Any]:
    plant = PLANTS["COLUMN"]
    plant = plant.starting_at(**plant.advance(plant.states, plant.inputs, duration=3000))
    m = plant.equations(bounds=dict.fromkeys(plant.states, (0, 1)))
    m.D = pyo.Expression(m.t, rule=lambda m, t: m.V[t] - m.L[t])
    plant.attach(m, inferred=["D"])
    m.nmpc = ie.NMPC(
        plant=m.plant,
        setpoints={"x1": 0.02, "x41": 0.995},
        weights={"x1": 1e4, "x41": 1e4},
        move_weights={"L": 1, "V": 1},
        bounds={"L": (1, 5), "V": (1, 5), "D": (0.1, 0.9)},
    )
    return plant, m


def polymerisation() -> tuple[Any, Any]:
    plant = PLANTS["POLYMERISATION"]
    m = plant.flowsheet()
    bounds = {"m_W": (0, None), "m_A": (0, None), "m_P": (26, None), "fed": (0, 3e4), "feed": (0, 3e4)}
    bounds |= {"T_R": (361.15, 365.15), "T_ad": (None, 382.15), "T_S": (298, 400), "T_M": (298, 400)}
    bounds |= {"T_EK": (288, 400), "T_AWT": (288, 400), "Tin_M": (333.15, 373.15), "Tin_EK": (333.15, 373.15)}
    calm = {"feed": 2e-7, "Tin_M": 0.004, "Tin_EK": 0.002}
    m.nmpc = ie.NMPC(plant=m.plant, maximize="m_P", move_weights=calm, bounds=bounds, settle=False)
    return plant, m


def closed_loop_rows(plant: Any, m: Any, steps: int) -> Iterator[Row]:
    """Each state, with the inputs until then."""
    x, u = plant.states, plant.inputs
    for _ in range(steps):
        yield x | u
        u = m.nmpc.step(x | u).u
        x = plant.advance(x, u)


def on_states(m: Any) -> Step:
    return lambda row: moves(m.nmpc, row)


JOBS: dict[str, tuple[Callable[[], Iterator[Row]], Callable[[], Step]]] = {
    "Williams-Otto NMPC": (reactor_rows, reactor_nmpc),
    "Williams-Otto MHE": (bounded_rows, reactor_mhe),
    "Polymerisation NMPC": (
        lambda: closed_loop_rows(*polymerisation(), 61),
        lambda: on_states(polymerisation()[1]),
    ),
    "Column NMPC": (lambda: closed_loop_rows(*column(), 41), lambda: on_states(column()[1])),
}


def serve() -> None:
    """Answer each line of a job's name and some rows with the time and the result of each step."""
    steps: dict[str, Step] = {}
    for line in sys.stdin:
        name, rows = json.loads(line)
        if name not in steps:
            steps[name] = JOBS[name][1]()
        answers = []
        for call in [steps[name](row) for row in rows]:
            started = thread_time()
            result = call()
            answers.append([thread_time() - started, *result()])
        print(json.dumps(answers), flush=True)


def compare(other: Path, names: list[str]) -> None:
    sides = {
        side: subprocess.Popen(
            [sys.executable, "-P", __file__, "--serve"],
            env=os.environ | {"PYTHONPATH": str(path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for side, path in (("other", other), ("this", ROOT))
    }
    for name in names:
        rows, found = list(JOBS[name][0]()), {side: list[list[float]]() for side in sides}
        for start in range(0, len(rows), TURN):
            for side, process in sides.items():
                assert process.stdin and process.stdout
                print(json.dumps([name, rows[start : start + TURN]]), file=process.stdin, flush=True)
                found[side] += json.loads(process.stdout.readline())
        theirs, ours = (np.array(answers) for answers in found.values())
        table = pd.DataFrame({"other": summary(theirs[:, 0]), "this": summary(ours[:, 0])})
        gaps = np.abs(ours - theirs)[:, 1:] / np.nanmax(np.abs(theirs[:, 1:]), axis=0)
        print(f"\n{name}, {len(rows)} steps.")
        print(f"Results differ by: median {np.nanmedian(gaps):.1e}, largest {np.nanmax(gaps):.1e}.")
        print(f"Failed steps: {np.isnan(theirs[:, 1]).sum()} and {np.isnan(ours[:, 1]).sum()}.")
        at_ends = [np.isclose(ours, end(ours, axis=0), rtol=1e-9).mean(axis=0) for end in (np.min, np.max)]
        print(f"Share of the steps with each result at a bound: {np.max(at_ends, axis=0)[1:].round(2)}")
        print(table.assign(ratio=table["other"] / table["this"]).round(2).to_string(), flush=True)
    for process in sides.values():
        process.communicate()


def summary(seconds: Any) -> dict[str, float]:
    later = 1e3 * seconds[1:]
    return {
        "first step, s": seconds[0],
        "median, ms": float(np.median(later)),
        "mean, ms": later.mean(),
        "99th percentile, ms": float(np.percentile(later, 99)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, nargs="?")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve()
    elif arguments.other is None:
        parser.error("give the path of the other checkout")
    else:
        compare(arguments.other, arguments.jobs)
