"""`idaes-estim demo`."""

from pathlib import Path
from typing import Annotated

import typer

from idaes_estim.cli import console
from idaes_estim.cli.cases import CASE_HELP, controller_of, load_case
from idaes_estim.cli.outputs import check_files


def demo(
    case: Annotated[str, typer.Argument(metavar="[CASE]", help=CASE_HELP)] = "williams-otto",
    plot: Annotated[
        Path | None, typer.Option(help="Where to save the plot. By default a new file, demo.png.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the simulated inputs and noise.")] = 0,
) -> None:
    """Show the EKF beside AGS-EKF on a simulated plant, and then a closed loop under NMPC."""
    from idaes_estim.blocks.methods import estimator_on
    from idaes_estim.results.estimates import plot_estimates
    from idaes_estim.studies import demonstration

    plot = plot or _unused_name(Path("demo.png"))
    check_files([], plot, [Path(case)])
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
        f"{demonstration.OUTLIER_SIZE:g} times as noisy as the "
        f"rest:\n{errors.to_string(float_format='{:.3g}'.format)}",
        file=console.results(),
    )
    plot_estimates(shown.runs, plot, truth=shown.simulation.truth)
    console.say(f"Saved {plot}.")
    controller = controller_of(loaded, estimator.config.plant)
    if controller is not None:
        loop, path = (
            demonstration.close_loop(estimator, controller, seed),
            _unused_name(plot.with_stem(f"{plot.stem}-loop")),
        )
        late = loop.truth.iloc[-demonstration.STEPS // 4 :].mean()
        print(
            f"\nUnder NMPC, with {int((~loop.control.ok).sum())} failed steps, "
            "the last quarter of the run averages:\n"
            f"{late.iloc[:16].to_string(float_format='{:.4g}'.format)}",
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
