"""Time and memory of `idaes-estim estimate` on 100 000 and 1 000 000 rows, and screening's false alarms.

Run `python benchmarks/long_log.py`. It takes a few minutes, and needs Linux or macOS.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import idaes_estim as ie
from idaes_estim.flowsheets import williams_otto

PERIOD = 100_000
SIZES = (100, 100_000, 1_000_000)  # The first gives the cost of starting.


def simulated_log() -> pd.DataFrame:
    """The reactor under the noise that its estimator states, with new inputs every 500 samples."""
    m, random = williams_otto.build(), np.random.default_rng(0)
    inputs = pd.DataFrame(
        {
            tag: random.uniform(*span, PERIOD // 500).repeat(500)
            for tag, span in williams_otto.INPUT_RANGES.items()
        },
        index=30.0 * np.arange(PERIOD),
    )
    noise = {name: m.fs.estimator.config[name] for name in ("process_noise", "measurement_noise")}
    return ie.simulate(m.fs.plant, inputs=inputs, seed=0, **noise).log


def write_log(path: Path, period: pd.DataFrame, rows: int) -> None:
    """Longer logs repeat the period, so the plant jumps where it starts again."""
    for start in range(0, rows, PERIOD):
        part = period.iloc[: rows - start]
        part.set_axis(part.index + 30.0 * start).to_csv(path, mode="a", header=not start, float_format="%.9g")


def estimate(log: Path, out: Path) -> tuple[float, float]:
    """Processor seconds and peak megabytes of the whole command."""
    command = ["-c", "from idaes_estim.cli.main import main; main()", "estimate", "williams-otto"]
    process = subprocess.Popen([sys.executable, *command, log, "--method", "ekf", "--out", out])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The command failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    period, seconds = simulated_log(), {}
    with tempfile.TemporaryDirectory() as folder:
        for rows in SIZES:
            log, out = Path(folder, f"{rows}.csv"), Path(folder, "estimates.csv")
            write_log(log, period, rows)
            seconds[rows], megabytes = estimate(log, out)
            print(f"{rows:>9} rows: {seconds[rows]:6.1f} s, {megabytes:4.0f} MB", flush=True)
            if rows == PERIOD:
                status = pd.read_csv(out, usecols=["status"])["status"]
                notes = Counter(note for text in status for note in text.split("; ")[1:])
                print(f"Decisions on {3 * rows} clean samples: {dict(notes) or 'none'}")
    start, short, long = seconds.values()
    print(
        f"Ratio: {long / short:.1f}, or {(long - start) / (short - start):.1f} without the cost of starting"
    )


if __name__ == "__main__":
    main()
