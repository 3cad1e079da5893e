"""`idaes-estim estimate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from idaes_estim.cli import console
from idaes_estim.cli.cases import CaseArgument, MethodOption, load_case
from idaes_estim.cli.log_options import LogArgument, with_log_options
from idaes_estim.errors import EstimationError


@with_log_options
def estimate(
    case: CaseArgument,
    logs: LogArgument,
    method: MethodOption = None,
    out: Annotated[
        Path | None, typer.Option(help="The CSV file to write. By default, standard output.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Save a plot, as .png, .pdf or .svg.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option(help="A tag to plot. Repeatable.", show_default=False)
    ] = None,
    *,
    log_options: dict[str, Any],
) -> None:
    """Estimate every tag along a log. Writes time, each tag, <tag>_std and status."""
    from idaes_estim.blocks.discovery import estimator_on
    from idaes_estim.logs import read_log
    from idaes_estim.results.plotting import choose_tags, image_format

    console.check_outputs([out, plot], [*logs, Path(case)])
    if plot is not None:
        image_format(plot)
    log = read_log(logs, **log_options)
    estimator = estimator_on(load_case(case).model, method)
    choose_tags(tag, estimator.config.plant.tags)
    with console.progress("Estimating", len(log)) as tick:
        estimates = estimator.run(log, progress=tick)
    failures = estimates.status[~estimates.ok]
    first = f"at time {failures.index[0]} ({failures.iloc[0]})" if len(failures) else ""
    if len(failures) and not estimates.ok.iloc[1:].any():
        raise EstimationError(f"every step failed, the first {first}. Check the inputs' values and units.")
    estimates.to_csv(out or console.results())
    if plot is not None:
        estimates.plot(plot, tags=tag)
    outcome = f"{len(failures)} failed, the first {first}" if len(failures) else "none failed"
    console.say(f"{estimates.method}: {len(estimates)} rows, {outcome}.")
