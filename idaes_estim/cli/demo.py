"""`idaes-estim demo`."""

from pathlib import Path
from typing import Annotated

import typer

from idaes_estim.cli import console
from idaes_estim.cli.cases import CASE_HELP, load_case


def demo(
    case: Annotated[str, typer.Argument(metavar="[CASE]", help=CASE_HELP)] = "williams-otto",
    plot: Annotated[
        Path | None, typer.Option(help="Where to save the plot. By default a new file, demo.png.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the simulated inputs and noise.")] = 0,
) -> None:
    """Simulate a plant whose sensors have outliers, and estimate its states with the EKF and AGS-EKF."""
    from idaes_estim.blocks.discovery import estimator_on
    from idaes_estim.results.estimates import plot_estimates
    from idaes_estim.results.plotting import image_format
    from idaes_estim.studies import demonstration

    plot = plot or _unused_name("demo")
    console.check_outputs([plot], [Path(case)])
    image_format(plot)
    console.say(f"Compiling {case}, and simulating {demonstration.STEPS} samples ...")
    loaded = load_case(case)
    estimator = estimator_on(loaded.model)
    shown = demonstration.demonstrate(estimator, loaded.input_ranges, seed)
    errors = shown.errors()
    errors.insert(
        0,
        "",
        ["measured" if tag in estimator.config.plant.config.measured else "hidden" for tag in errors.index],
    )
    print(
        f"Root mean square error, with {demonstration.OUTLIER_SHARE:.0%} of the readings "
        f"{demonstration.OUTLIER_SIZE:g} times as noisy as the rest:\n{errors.to_string(float_format='{:.3g}'.format)}",
        file=console.results(),
    )
    plot_estimates(shown.runs, plot, truth=shown.simulation.truth)
    console.say(f"Saved {plot}.")


def _unused_name(stem: str) -> Path:
    """A file that the user did not name must not replace one of theirs."""
    path, number = Path(f"{stem}.png"), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}.png")
    return path
