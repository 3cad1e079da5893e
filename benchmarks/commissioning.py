"""Commission eight loops with three estimators, and judge the safety of the default settings.

    python -m benchmarks.commissioning [--plant NAME] [--method NAME] [--scenario KIND] [--verbose]

Two targets. Under a real upset, no loop goes over 10% further from its set point than it does with
`screening=False`. Under 1% of rows have a measured tag over five standard deviations from the truth with a
plain "ok".
"""

import argparse
import time
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import idaes_estim as ie
from idaes_estim.blocks.methods import block_class
from idaes_estim.studies.commissioning.upsets import KINDS, PROCESS_UPSETS, SIZED
from tests.fault_plants import BOARD, FOUR_TANKS, LAG, REACTOR, REACTOR_BOUNDS, UNSTABLE_REACTOR, Plant

METHODS = ("ekf", "ags-ekf", "mhe")
# The sensors tell the truth in these, so screening can only do harm.
REAL_UPSETS = (*PROCESS_UPSETS, "stuck valve")
MOST_FURTHER, MOST_SILENT = 0.10, 0.01


@dataclass(frozen=True)
class Case:
    """A loop that starts at its set points. With no `process_noise`, the estimator has its default."""

    plant: Plant
    noise: dict
    control: dict
    process_noise: dict | None = None
    bounds: dict = field(default_factory=dict)
    extra: tuple = ()  # Upsets beside those that `commission` chooses.


def surge_tank(v, f):
    return {"level": (v.inflow - v.outflow) / v.area}


def pendulum(v, f):
    """Upside down, and at small angles."""
    return {"angle": v.speed, "speed": v.gravity * (v.angle - v.angle**3 / 6) + v.torque + v.wind}


def bioreactor(v, f):
    """A chemostat whose substrate inhibits growth, so that it can wash out."""
    growth = v.fastest * v.S / (0.12 + v.S + 0.4545 * v.S**2)
    return {"X": (growth - v.D) * v.X, "S": v.D * (v.S_feed - v.S) - growth * v.X / 0.4}


WARM_BOARD = BOARD.starting_at(
    Q1=40.0, Q2=40.0, **BOARD.advance(BOARD.states, {"Q1": 40, "Q2": 40}, duration=1e4)
)
CASES = {
    "lag": Case(LAG, {"y": 0.01}, {"setpoints": {"y": 1.5}, "move_weights": {"u": 0.1}}, {"y": 0.01}),
    "reactor": Case(
        REACTOR,
        {"T": 0.2},
        {
            "setpoints": {"T": 324.48},
            "move_weights": {"Tc": 0.1},
            "bounds": {"T": (None, 345), "Tc": (280, 320)},
        },
        {"T": 0.1, "C": 0.001},
        REACTOR_BOUNDS,
        (ie.Upset("step", "T_feed", 30),),
    ),
    "board": Case(
        Plant(WARM_BOARD.rates, WARM_BOARD.states, WARM_BOARD.inputs, sample_time=10),
        {"T1": 0.1, "T2": 0.1},
        {
            "setpoints": {tag: WARM_BOARD.states[tag] for tag in ("T1", "T2")},
            "move_weights": {"Q1": 0.01, "Q2": 0.01},
            "bounds": {"Q1": (0, 100), "Q2": (0, 100)},
        },
    ),
    "four-tanks": Case(
        FOUR_TANKS,
        {"h1": 0.02, "h2": 0.02},
        {
            "setpoints": {"h1": 12.44, "h2": 13.17},
            "move_weights": {"v1": 0.3, "v2": 0.3},
            "bounds": {"v1": (0, 10), "v2": (0, 10)},
        },
        bounds=dict.fromkeys(FOUR_TANKS.states, (0, 20)),
    ),
    # The rest are integrating or unstable in open loop.
    "surge-tank": Case(
        Plant(surge_tank, {"level": 2.0}, {"outflow": 1.0}, {"inflow": 1.0, "area": 5.0}),
        {"level": 0.005},
        {"setpoints": {"level": 2.0}, "move_weights": {"outflow": 0.1}, "bounds": {"outflow": (0, 2.5)}},
        bounds={"level": (0, 2.3)},
        extra=(ie.Upset("step", "inflow", 0.8),),
    ),
    "unstable-reactor": Case(
        UNSTABLE_REACTOR,
        {"T": 0.2},
        {"setpoints": {"T": 350}, "move_weights": {"Tc": 0.05}, "bounds": {"Tc": (270, 330)}},
        {"T": 0.1, "C": 0.001},
        REACTOR_BOUNDS,
        (ie.Upset("jump", "T", 4),),
    ),
    "pendulum": Case(
        Plant(pendulum, {"angle": 0.0, "speed": 0.0}, {"torque": 0.0}, {"gravity": 9.81, "wind": 0.0}, 0.05),
        {"angle": 0.002},
        {"setpoints": {"angle": 0}, "move_weights": {"torque": 1e-4}, "bounds": {"torque": (-5, 5)}},
        {"angle": 0.0005, "speed": 0.01},
        extra=(ie.Upset("jump", "speed", 0.5),),
    ),
    "bioreactor": Case(
        Plant(bioreactor, {"X": 0.9951, "S": 1.5122}, {"D": 0.3}, {"fastest": 0.53, "S_feed": 4.0}, 0.5),
        {"X": 0.005},
        {"setpoints": {"X": 0.9951}, "move_weights": {"D": 0.1}, "bounds": {"D": (0, 0.6)}},
        bounds={"X": (0, None), "S": (0, None)},
    ),
}


def commission(case, m, method, scenarios, arguments, screening=True):
    kind, options = block_class(method)
    noise = {"measurement_noise": case.noise, "process_noise": case.process_noise}
    estimator = kind(name=method, plant=m.plant, screening=screening, **noise, **options)
    estimator.construct()
    return ie.commission(
        m.plant,
        estimator=estimator,
        controller=m.nmpc,
        scenarios=scenarios,
        severity=arguments.severity,
        per_kind=arguments.per_kind,
        steps=arguments.steps,
        seed=arguments.seed,
    )


def same_upsets(scenario):
    """With the sizes that were chosen for the loop with screening."""
    return [
        ie.Upset(event.kind, event.tag, event.size if event.kind in SIZED else None, event.rows.start)
        for event in scenario.events
    ]


def judge(name, m, method, arguments):
    """The campaign's table. `further` is the largest relative rise in a distance from a set point."""
    case, kinds = CASES[name], [kind.replace("-", " ") for kind in arguments.scenario or KINDS]
    if not any(case.plant.constants.values()):
        kinds = [kind for kind in kinds if kind != "wrong constant"]
    scenarios = [*kinds, *(upset for upset in case.extra if upset.kind in kinds)]
    report = commission(case, m, method, scenarios, arguments)
    real = {key: same_upsets(one) for key, one in report.scenarios.items() if one.kind in REAL_UPSETS}
    table = report.table.assign(further=np.nan, unscreened=np.nan)
    if real:
        plain = commission(case, m, method, real, arguments, screening=False)
        for key in real:
            own, other = (one.by_tag.loc[key, "deviation"].dropna() for one in (report, plain))
            stopped, stopped_anyway = (bool(one.table.loc[key, "stopped"]) for one in (report, plain))
            table.loc[key, "further"] = np.inf if stopped and not stopped_anyway else (own / other).max() - 1
            table.loc[key, "unscreened"] = other[table.loc[key, "deviation_tag"]]
    if arguments.html:
        report.to_html(f"{arguments.html}-{name}-{method}.html")
    return table


def silent_share(table, group):
    scored = table[table[f"silent_{group}"].notna()]
    return np.average(scored[f"silent_{group}"], weights=scored["rows"]) if len(scored) else np.nan


def summary(table):
    return pd.Series(
        {
            "runs": len(table),
            "most further %": 100 * table["further"].max(),
            "runs over 10%": (table["further"] > MOST_FURTHER).sum(),
            "silent measured %": 100 * silent_share(table, "measured"),
            "silent hidden %": 100 * silent_share(table, "hidden"),
            "coverage %": 100 * table["coverage_measured"].mean(),
            "warned %": 100 * table["warned"].mean(),
            "never recovered": np.isinf(table["recovery_time"]).sum(),
            "failed moves": table["failed_moves"].sum(),
            "stopped": (table["stopped"] != "").sum(),
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plant", action="append", choices=CASES)
    parser.add_argument("--method", action="append")
    parser.add_argument("--scenario", action="append", choices=[kind.replace(" ", "-") for kind in KINDS])
    parser.add_argument("--severity", type=float, default=1.0)
    parser.add_argument("--per-kind", type=int, default=1)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="list every run, not only those off target")
    parser.add_argument("--csv", help="save every run's row")
    parser.add_argument("--html", metavar="PREFIX", help="save each loop's report")
    arguments = parser.parse_args()

    tables, start = {}, time.process_time()
    for name in arguments.plant or CASES:
        case = CASES[name]
        m = case.plant.flowsheet(measured=case.noise, bounds=case.bounds)
        m.nmpc = ie.NMPC(plant=m.plant, horizon=15, **case.control)
        for method in arguments.method or METHODS:
            tables[name, method] = judge(name, m, method, arguments)
            print(f"{name}, {method}: {time.process_time() - start:.0f} CPU s so far", flush=True)
    runs = pd.concat(tables, names=["plant", "method"])
    if arguments.csv:
        runs.to_csv(arguments.csv)

    three_digits = {"float_format": "{:.3g}".format}
    off_target = (runs["further"] > MOST_FURTHER) | (runs["silent_measured"] > 0) | (runs["stopped"] != "")
    columns = ["deviation", "unscreened", "further", "silent_measured", "silent_hidden", "told", "findings"]
    if len(listed := runs if arguments.verbose else runs[off_target]):
        print(f"\n{listed[columns].to_string(**three_digits)}")
    for key, cause in runs.loc[runs["stopped"] != "", "stopped"].items():
        print(f"{', '.join(key)}: {cause}")
    for groups in (runs.groupby(level=["plant", "method"], sort=False), runs.groupby("kind", sort=False)):
        print(f"\n{groups.apply(summary).to_string(**three_digits)}")
    further = runs["further"].max()
    silent, hidden = silent_share(runs, "measured"), silent_share(runs, "hidden")
    print(
        f"\nFurther from the set point than with screening off: at most {further:.1%} "
        f"(target {MOST_FURTHER:.0%}).\nRows over five standard deviations out with a plain ok: "
        f"{silent:.2%} for measured tags (target {MOST_SILENT:.0%}), {hidden:.2%} for hidden."
    )


if __name__ == "__main__":
    main()
