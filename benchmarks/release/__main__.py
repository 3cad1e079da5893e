"""Times this checkout and another in turns, on the same data and through the public interface.

    python -m benchmarks.release PATH_OF_THE_OTHER_CHECKOUT [JOB ...]

Each side is a process of its own, with no C compiler on its path. A job's first call builds what the others
use, and is shown apart. The job `start-up` times whole commands, with an empty cache and with a full one.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.release import filters, horizons

ROOT = Path(__file__).parents[2]
JOBS = filters.JOBS | horizons.JOBS
SERVE = "from benchmarks.release.__main__ import JOBS; from benchmarks.release.job import serve; serve(JOBS)"


def python_of(checkout: Path, code: str, *arguments: Any, **variables: str) -> dict[str, Any]:
    """A command that imports the package from `checkout`, and the benchmarks from here."""
    start = (
        f"import sys; sys.path.insert(0, {str(checkout)!r}); import idaes_estim; sys.path[0] = {str(ROOT)!r}"
    )
    command = [sys.executable, "-P", "-c", f"{start}; {code}", *map(str, arguments)]
    return {"args": command, "env": os.environ | {"PATH": "", **variables}}


def turn(process: Any, request: Any) -> list[list[float]]:
    pickle.dump(request, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def figures(theirs: np.ndarray, ours: np.ndarray) -> dict[str, float]:
    row = {"calls": len(ours), "first, s": ours[0, 0], "other's first, s": theirs[0, 0]}
    for name, summary in ("median", np.median), ("mean", np.mean), ("99th", lambda s: np.percentile(s, 99)):
        row[f"{name}, ms"] = 1e3 * summary(ours[1:, 0])
        row[f"{name}, times faster"] = summary(theirs[1:, 0]) / summary(ours[1:, 0])
    gaps = np.abs(ours - theirs)[:, 1:] / np.nanmax(np.abs(theirs[:, 1:]), axis=0)
    row |= {"results differ, median": np.nanmedian(gaps), "results differ, most": np.nanmax(gaps)}
    return row | {"failed": np.isnan(ours[:, 1]).sum(), "other's failed": np.isnan(theirs[:, 1]).sum()}


def compare(other: Path, names: list[str]) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    sides, rows = [subprocess.Popen(**python_of(path, SERVE), **pipes) for path in (other, ROOT)], {}
    for name in names:
        request, theirs, ours = (name, JOBS[name].data()), [], []
        while all(answers := [turn(side, request) for side in sides]):
            request, theirs, ours = (), theirs + answers[0], ours + answers[1]
        rows[name] = figures(np.array(theirs), np.array(ours))
        print(
            f"{name}: {', '.join(f'{label} {value:.3g}' for label, value in rows[name].items())}", flush=True
        )
    for side in sides:
        side.communicate(pickle.dumps(None))
    table = pd.DataFrame(rows).T
    if set(filters.WITH_LOOPS) <= set(names):
        times = table.loc[filters.WITH_LOOPS].filter(regex="ms$|faster$")
        table.loc["with loops, geometric mean"] = np.exp(np.log(times).mean())
    print(table.to_string(float_format="{:.3g}".format))


def start_up(other: Path) -> None:
    def seconds(checkout: Path, cache: Path, arguments: list[Any]) -> float:
        main = "from idaes_estim.cli.main import main; main()"
        command, started = python_of(checkout, main, *arguments, IDAES_ESTIM_CACHE=str(cache)), perf_counter()
        subprocess.run(**command, check=True, capture_output=True, cwd=cache.parent)
        return perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        filters.reactor_log(99).to_csv(log := Path(folder, "log.csv"))
        for arguments in ["demo"], ["estimate", "williams-otto", log]:
            cache = Path(folder, f"{arguments[0]}-cache")
            first = seconds(ROOT, cache, arguments)
            times = [[seconds(checkout, cache, arguments) for checkout in (other, ROOT)] for _ in range(3)]
            theirs, ours = np.median(times, axis=0)
            print(
                f"{arguments[0]}: {first:.1f} s at first, then {ours:.1f} s; the other {theirs:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}, start-up; by default all")
    options = parser.parse_args()
    chosen = options.jobs or [*JOBS, "start-up"]
    if timed := [name for name in chosen if name != "start-up"]:
        compare(options.other.resolve(), timed)
    if "start-up" in chosen:
        start_up(options.other.resolve())
