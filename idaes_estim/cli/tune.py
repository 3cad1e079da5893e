"""`idaes-estim smooth`, `diagnose` and `tune`: the commands that study a whole log."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.models import OptionInfo

from idaes_estim.cli import console
from idaes_estim.cli.cases import CaseArgument, MethodOption, OptionsOption, load_case, with_tuned_options
from idaes_estim.cli.log_options import LogArgument, with_log_options
from idaes_estim.cli.outputs import OutOption, PlotOption, TagOption, check_files, summary
from idaes_estim.errors import EstimationError

if TYPE_CHECKING:
    import pandas as pd

    from idaes_estim.blocks.estimator import EstimatorBlockData


def _names(what: str) -> OptionInfo:
    text = f"{what} to fit, or 'none'. Repeatable. By default all."
    return typer.Option(metavar="NAME", help=text, show_default=False)


@with_log_options
def smooth(
    case: CaseArgument,
    logs: LogArgument,
    method: MethodOption = None,
    options: OptionsOption = None,
    out: OutOption = None,
    plot: PlotOption = None,
    tag: TagOption = None,
    *,
    log_options: dict[str, Any],
) -> None:
    """Smooth every tag, using the whole log. Writes the same columns as estimate."""
    from idaes_estim.results.plotting import choose_tags

    estimator, log = _prepare(case, logs, method, options, out, plot, log_options)
    choose_tags(tag, estimator.config.plant.tags)
    with console.progress("Smoothing", 2 * len(log)) as tick:
        estimates = estimator.smooth(log, progress=tick)
    outcome = summary(estimates)
    estimates.to_csv(out or console.results())
    if plot is not None:
        estimates.plot(plot, tags=tag)
    console.say(outcome)


@with_log_options
def diagnose(
    case: CaseArgument,
    logs: LogArgument,
    method: MethodOption = None,
    options: OptionsOption = None,
    plot: PlotOption = None,
    tag: TagOption = None,
    *,
    log_options: dict[str, Any],
) -> None:
    """Say whether the filter is consistent with a log, sensor by sensor, and what to change if not."""
    from idaes_estim.results.plotting import choose_tags

    estimator, log = _prepare(case, logs, method, options, None, plot, log_options)
    choose_tags(tag, list(estimator.config.plant.config.measured))
    with console.progress("Estimating", len(log)) as tick:
        diagnosis = estimator.run(log, progress=tick).diagnose()
    print(diagnosis, file=console.results())
    if plot is not None:
        diagnosis.plot(plot, tags=tag)


@with_log_options
def tune(
    case: CaseArgument,
    logs: LogArgument,
    out: Annotated[
        Path | None, typer.Option(help="Save the tuned options as JSON, for --options and ie.read_options.")
    ] = None,
    parameter: Annotated[list[str] | None, _names("A parameter")] = None,
    measurement_noise: Annotated[list[str] | None, _names("A sensor whose noise")] = None,
    process_noise: Annotated[list[str] | None, _names("A variable whose process noise")] = None,
    options: OptionsOption = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Each file is a run of its own, not a part of one log.")
    ] = False,
    start: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A=1.0,B", help="A run's first values, once for each run. A name with no value is fitted."
        ),
    ] = None,
    *,
    log_options: dict[str, Any],
) -> None:
    """Fit noise levels and model parameters to a log by maximum likelihood, with 95% intervals."""
    from idaes_estim.blocks.estimator import EstimatorBlockData
    from idaes_estim.blocks.methods import blocks_on, estimator_on, plant_on
    from idaes_estim.logs import read_log
    from idaes_estim.studies.tuning import tune as tuning

    console.check_outputs([out], [*logs, Path(case)])
    runs = [read_log(files, **log_options) for files in (logs if separate else [logs])]
    model = load_case(case).model
    has_estimator = options is not None or blocks_on(model, EstimatorBlockData)
    guess = with_tuned_options(estimator_on(model), options) if has_estimator else plant_on(model)
    chosen = {"parameters": parameter, "measurement_noise": measurement_noise, "process_noise": process_noise}
    lists: dict[str, Any] = {
        kind: [] if names == ["none"] else names or None for kind, names in chosen.items()
    }
    with console.progress("Tuning", None) as tick:
        result = tuning.tune(
            guess, runs, starts=[_start(text) for text in start] if start else None, progress=tick, **lists
        )
    print(result, file=console.results())
    if out is None:
        console.say("To keep these options, add --out FILE.json.")
    else:
        result.save(out)
        console.say(f"Saved {out}. Use it as --options {out}.")


def _start(text: str) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    # A comma within brackets is part of a component's name.
    for entry in filter(str.strip, re.split(r",(?![^\[]*\])", text)):
        name, equals, value = (part.strip() for part in entry.partition("="))
        try:
            found[name] = float(value) if equals else None
        except ValueError:
            raise EstimationError(
                f"--start: {name} is {value!r}. Give a number, as in --start A=1.0."
            ) from None
    return found


def _prepare(
    case: str,
    logs: list[Path],
    method: str | None,
    options: Path | None,
    out: Path | None,
    plot: Path | None,
    log_options: dict[str, Any],
) -> "tuple[EstimatorBlockData, pd.DataFrame]":
    """The estimator and the log, once the outputs are known to be writable."""
    from idaes_estim.blocks.methods import estimator_on
    from idaes_estim.logs import read_log

    check_files([out], plot, [*logs, Path(case), *filter(None, [options])])
    log = read_log(logs, **log_options)
    return with_tuned_options(estimator_on(load_case(case).model, method), options), log
