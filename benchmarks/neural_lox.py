"""Neural LOX at full size: its targets, and a table against a tuned EKF. Prints Markdown.

python benchmarks/neural_lox.py [bioreactor] [williams-otto] [--networks FOLDER]
"""

import argparse
import copy
import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

import idaes_estim as ie
from idaes_estim.flowsheets import bioreactor, williams_otto
from idaes_estim.studies.scenarios import random_steps

TEST_RUNS, TUNING_RUNS, RECORDS = 10, 3, 40
# Multiples of the ready-made process noise, among which the EKF is tuned for each case.
NOISE_LEVELS = (1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)


@dataclass(frozen=True)
class Case:
    module: ModuleType
    hidden: list[str]
    steps: int
    hold: int
    skip: int
    seeds: tuple[int, ...]
    wrong: tuple[str, float]  # A constant, and the factor by which the true plant's differs.
    bad_guess: dict[str, float]

    def build(self, wrong=False, parameters=()):
        m = self.module.build(parameters=parameters)
        if wrong:
            constant = m.find_component(
                self.module.build(parameters=[self.wrong[0]]).fs.plant.config.parameters[self.wrong[0]].name
            )
            constant.fix(self.wrong[1] * constant.value)
        return m

    def runs(self, m, count, first_seed):
        """Under inputs that training never saw. The bioreactor starts off its line x1 + x2 = 0.1."""
        runs = []
        for seed in range(first_seed, first_seed + count):
            random = np.random.default_rng([seed, 1])
            start = {"x1": random.uniform(0.05, 0.08), "x2": random.uniform(0.02, 0.05)}
            runs.append(
                ie.simulate(
                    m.fs.plant,
                    inputs=random_steps(m.fs.plant, self.module.INPUT_RANGES, self.steps, self.hold, seed),
                    initial=start if self.module is bioreactor else None,
                    measurement_noise=m.fs.estimator.config.measurement_noise,
                    seed=seed + 10_000,
                )
            )
        return runs

    def errors(self, means, runs, rows=None):
        rows = rows or slice(self.skip, None)
        return np.vstack(
            [(mean - run.truth)[self.hidden].iloc[rows] for mean, run in zip(means, runs, strict=True)]
        )


CASES = {
    "bioreactor": Case(bioreactor, ["x2"], 400, 40, 100, (0, 1, 2), ("mu", 1.15), {"x1": 0.005, "x2": 0.3}),
    "williams-otto": Case(
        williams_otto,
        ["X_A", "X_C", "X_G"],
        300,
        15,
        50,
        (0,),
        ("a1", 1.25),
        {"X_A": 0.5, "X_C": 0.2, "X_G": 0.0},
    ),
}


def rms(errors):
    return np.sqrt(np.mean(np.square(errors), axis=0))


def row(*cells):
    text = [
        ", ".join(f"{v:.1e}" for v in cell) if isinstance(cell, np.ndarray) else str(cell) for cell in cells
    ]
    print("|", " | ".join(text), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def trained(folder, name, source, **options):
    """The network, and the processor time that it took, unless it was kept from an earlier run."""
    path = folder and folder / f"{name}.npz"
    if path and path.exists():
        return ie.load_lox(path), "kept"
    start = time.process_time()
    network = ie.train_lox(source, progress=False, **options)
    if path:
        network.save(path)
    return network, f"{time.process_time() - start:.0f} s"


def targets(name, case, folder):
    m = case.build()
    runs, ranges = case.runs(m, TEST_RUNS, 100), case.module.INPUT_RANGES
    spread = np.vstack([run.truth[case.hidden].iloc[case.skip :] for run in runs]).std(axis=0)
    header(name, f"RMSE of {', '.join(case.hidden)}", "Of its spread", "Within 2σ", "Warm-up", "Training")

    def report(label, errors, *rest):
        row(label, rms(errors), ", ".join(f"{share:.1%}" for share in rms(errors) / spread), *rest)

    networks, variants = {}, {f"seed {seed}": {"seed": seed} for seed in case.seeds}
    variants |= {"no process noise": {"process_noise": {}}, "no input term": {"input_term": False}}
    for label, options in variants.items():
        network, took = trained(folder, f"{name} {label}", m.fs.plant, input_ranges=ranges, **options)
        estimates = [network.run(run.log) for run in runs]
        errors = case.errors([estimate.mean for estimate in estimates], runs)
        stds = np.vstack([estimate.std[case.hidden].iloc[case.skip :] for estimate in estimates])
        report(
            f"Neural LOX, {label}", errors, f"{np.mean(np.abs(errors) < 2 * stds):.0%}", network.warm_up, took
        )
        networks[label] = network
    cut = copy.deepcopy(networks["seed 0"])
    weights = cut.observer.weights
    cut.observer.weights = weights._replace(
        input_term=0 * weights.input_term, feedthrough=0 * weights.feedthrough
    )
    report(
        "Neural LOX, seed 0, input term cut out",
        case.errors([cut.run(r.log).mean for r in runs], runs),
        "",
        "",
        "",
    )
    if case.module is bioreactor:
        for rates, term in (((3, 6), True), ((1, 2), True), ((3, 6), False)):
            observer = bioreactor.AnalyticalObserver(rates)
            errors = case.errors([observer.run(run.log, term) for run in runs], runs)
            report(f"Analytical, rates {rates}" + ", no input term" * (not term), errors, "", "", "")
    # The test runs have none, and the EKF is tuned to that too.
    return networks["no process noise"]


def tuned_ekf(case, m, runs, rows, prior, method=ie.EKF):
    """The EKF on `m` whose process noise does best on `runs`, against their true states."""
    options = case.module.estimator_options(m.fs.plant)
    best = None
    for level in NOISE_LEVELS:
        noise = {tag: level * std for tag, std in options["process_noise"].items()}
        block = attached(
            m,
            method(plant=m.fs.plant, **options | {"process_noise": noise, "prior": options["prior"] | prior}),
        )
        score = np.log(rms(case.errors([block.run(run.log).mean for run in runs], runs, rows))).sum()
        if best is None or score < best[0]:
            best = score, block, level
    return best[1:]


def attached(m, block):
    m.fs.add_component(f"block_{id(block)}", block)
    return block


def against_ekf(name, case, network, folder):
    m, actual, widened = case.build(), case.build(wrong=True), case.build(parameters=[case.wrong[0]])
    records = case.runs(actual, RECORDS, 1000)
    from_records = trained(folder, f"{name} records", records, effort=0.3)[0]
    options = case.module.estimator_options(widened.fs.plant)
    with_constant = trained(
        folder,
        f"{name} constant",
        widened.fs.plant,
        input_ranges=case.module.INPUT_RANGES,
        effort=0.3,
        process_noise={},
        prior={case.wrong[0]: options["prior"][case.wrong[0]]},
    )[0]
    lox = attached(m, ie.NeuralLOX(plant=m.fs.plant, network=network))
    early = slice(case.skip // 5, case.skip)
    wide = {tag: ie.Gaussian(mean, 0.3) for tag, mean in case.bad_guess.items()}
    narrow = {tag: ie.Gaussian(mean, 0.001) for tag, mean in case.bad_guess.items()}
    header(name, "Estimator", f"RMSE of {', '.join(case.hidden)}", "Within 2σ", "µs a step")
    for label, truth, rows, priors, others in (
        ("Exact model", m, None, {"": {}}, {}),
        (
            f"True `{case.wrong[0]}` × {case.wrong[1]}",
            actual,
            None,
            {"": {}},
            {"Neural LOX, trained on records of the true plant": from_records},
        ),
        (
            f"Samples {early.start} to {early.stop}",
            m,
            early,
            {
                ", usual prior": {},
                ", bad guess with a wide prior": wide,
                ", bad guess with a narrow prior": narrow,
            },
            {},
        ),
    ):
        tuning, runs = case.runs(truth, TUNING_RUNS, 500), case.runs(truth, TEST_RUNS, 100)
        field = {}
        for kind, prior in priors.items():
            block, level = tuned_ekf(case, m, tuning, rows, prior)
            field[f"EKF{kind} (noise × {level:g})"] = block
        if rows is early:
            block, level = tuned_ekf(case, m, tuning, rows, narrow, ie.AGSEKF)
            field[f"AGS-EKF, bad guess with a narrow prior (noise × {level:g})"] = block
        field |= {"Neural LOX": lox} | others
        if truth is actual:
            block, level = tuned_ekf(case, widened, tuning, rows, {})
            field[f"EKF that estimates the constant (noise × {level:g})"] = block
            field["Neural LOX that estimates the constant"] = attached(
                widened, ie.NeuralLOX(plant=widened.fs.plant, network=with_constant)
            )
        for spec, block in field.items():
            estimates, times = [], []
            for run in runs:
                start = time.process_time()
                estimates.append(block.run(run.log))
                times.append((time.process_time() - start) / len(run.log))
            errors = case.errors([estimate.mean for estimate in estimates], runs, rows)
            stds = np.vstack([e.std[case.hidden].iloc[rows or slice(case.skip, None)] for e in estimates])
            row(
                label,
                spec,
                rms(errors),
                f"{np.mean(np.abs(errors) < 2 * stds):.0%}",
                f"{1e6 * np.median(times):.0f}",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--networks", type=Path, help="keep networks here, and reuse those that exist")
    arguments = parser.parse_args()
    for name in arguments.cases or CASES:
        against_ekf(name, CASES[name], targets(name, CASES[name], arguments.networks), arguments.networks)


if __name__ == "__main__":
    main()
