"""`idaes-estim demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from idaes_estim.cli import console
from idaes_estim.cli.cases import CASE_HELP, Case, controller_of, load_case
from idaes_estim.cli.outputs import check_files

if TYPE_CHECKING:
    from idaes_estim.blocks.estimator import EstimatorBlockData
    from idaes_estim.blocks.nmpc import NMPCData

STEPS = 200
OUTLIER_SHARE, OUTLIER_SIZE = 0.1, 8.0


def demo(
    case: Annotated[str, typer.Argument(metavar="[CASE]", help=CASE_HELP)] = "williams-otto",
    plot: Annotated[
        Path | None, typer.Option(help="Where to save the plot. By default a new file, demo.png.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the simulated inputs and noise.")] = 0,
) -> None:
    """Show the EKF beside AGS-EKF on a simulated plant, and then a closed loop under NMPC."""
    from idaes_estim.blocks.methods import estimator_on

    plot = plot or _unused_name(Path("demo.png"))
    check_files([], plot, [Path(case)])
    console.say(f"Compiling {case}, and simulating {STEPS} samples ...")
    loaded = load_case(case)
    estimator = estimator_on(loaded.model)
    _compare_filters(estimator, loaded, seed, plot)
    if (controller := controller_of(loaded, estimator.config.plant)) is not None:
        _close_loop(estimator, controller, seed, _unused_name(plot.with_stem(f"{plot.stem}-loop")))


def _compare_filters(estimator: "EstimatorBlockData", case: Case, seed: int, path: Path) -> None:
    """Both filters are told the true noise, of which the EKF can use only the overall variance."""
    import pandas as pd

    import idaes_estim as ie
    from idaes_estim.blocks.methods import sibling
    from idaes_estim.blocks.options import parse_sensor_noise
    from idaes_estim.studies.scenarios import random_steps, usual_ranges

    plant = estimator.config.plant
    stds = parse_sensor_noise(plant, estimator.config.measurement_noise).std
    noise = {
        tag: ie.GaussianMixture([1 - OUTLIER_SHARE, OUTLIER_SHARE], [0, 0], [std, OUTLIER_SIZE * std])
        for tag, std in zip(plant.config.measured, stds, strict=True)
    }
    inputs = random_steps(plant, case.input_ranges or usual_ranges(plant), STEPS, STEPS // 5, seed)
    simulation = ie.simulate(
        plant,
        inputs=inputs if len(inputs.columns) else None,
        steps=STEPS,
        process_noise=estimator.config.process_noise,
        measurement_noise=noise,
        seed=seed,
    )
    filters = [sibling(estimator, method, measurement_noise=noise) for method in ("ekf", "ags-ekf")]
    runs = {block.METHOD: block.run(simulation.log) for block in filters}
    tags = [tag for tag in simulation.truth if tag not in simulation.inputs]
    truth = simulation.truth[tags].iloc[STEPS // 10 :]
    errors = pd.DataFrame({name: ((run.mean[tags] - truth) ** 2).mean() ** 0.5 for name, run in runs.items()})
    errors.insert(0, "", ["measured" if tag in plant.config.measured else "hidden" for tag in errors.index])
    print(
        f"Root mean square error, with {OUTLIER_SHARE:.0%} of the readings {OUTLIER_SIZE:g} times as noisy "
        f"as the rest:\n{errors.to_string(float_format='{:.3g}'.format)}",
        file=console.results(),
    )
    ie.plot_estimates(runs, path, truth=simulation.truth)
    console.say(f"Saved {path}.")


def _close_loop(estimator: "EstimatorBlockData", controller: "NMPCData", seed: int, path: Path) -> None:
    """The plant under the noise that its estimator states."""
    from idaes_estim.studies.simulation import simulate

    noise = {name: estimator.config[name] for name in ("process_noise", "measurement_noise")}
    plant = estimator.config.plant
    loop = simulate(plant, steps=STEPS, seed=seed, estimator=estimator, controller=controller, **noise)
    assert loop.control is not None
    late = loop.truth.iloc[-STEPS // 4 :].mean()
    print(
        f"\nUnder NMPC, with {int((~loop.control.ok).sum())} failed steps, the last quarter of the run "
        f"averages:\n{late.iloc[:16].to_string(float_format='{:.4g}'.format)}",
        file=console.results(),
    )
    loop.plot(path)
    console.say(f"Saved {path}.")


def _unused_name(wanted: Path) -> Path:
    """A file that the user did not name must not replace one of theirs."""
    path, number = wanted, 1
    while path.exists():
        number += 1
        path = wanted.with_stem(f"{wanted.stem}-{number}")
    return path
