"""`idaes-estim estimate`."""

import csv
import math
import shutil
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from idaes_estim.cli import console, lox
from idaes_estim.cli.cases import CaseArgument, MethodOption, OptionsOption, load_case, with_tuned_options
from idaes_estim.cli.live import follow_input, header_of, live_output
from idaes_estim.cli.log_options import pairs, with_log_options
from idaes_estim.cli.outputs import OutOption, PlotOption, TagOption, check_files, summary
from idaes_estim.errors import EstimationError, listing, suggestion
from idaes_estim.storage import replacing

if TYPE_CHECKING:
    from idaes_estim.blocks.estimator import EstimatorBlockData

STANDARD_INPUT = Path("-")


@with_log_options
def estimate(
    case: CaseArgument,
    logs: Annotated[
        list[Path],
        typer.Argument(
            metavar="LOG...",
            help="CSV, TSV, Excel or Parquet files, or - to follow rows on standard input.",
            show_default=False,
        ),
    ],
    method: MethodOption = None,
    network: Annotated[
        Path | None,
        typer.Option(help="Estimate with this file from train-lox. Give it as CASE to need no flowsheet."),
    ] = None,
    options: OptionsOption = None,
    out: OutOption = None,
    plot: PlotOption = None,
    tag: TagOption = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="Resume from this file if it exists, adding to --out, and keep it up to date."),
    ] = None,
    delay: Annotated[
        list[str] | None,
        typer.Option(
            help="A sensor whose results are logged this long after sampling. Repeatable.",
            metavar="TAG=TIME",
            show_default=False,
        ),
    ] = None,
    screening: Annotated[
        bool | None,
        typer.Option(
            "--screening/--no-screening", help="Whether to set faulty readings aside.", show_default=False
        ),
    ] = None,
    *,
    log_options: dict[str, Any],
) -> None:
    """Estimate every tag along a log. Writes time, each tag, <tag>_std and status."""
    from idaes_estim.logs import read_log
    from idaes_estim.results.plotting import choose_tags

    live = STANDARD_INPUT in logs
    if live and (len(logs) > 1 or plot is not None):
        raise EstimationError(
            "standard input (-) is followed row by row, so give no other log and no --plot."
        )
    check_files([out, checkpoint], plot, [*logs, Path(case), *filter(None, [options, network])])
    log = None if live else read_log(logs, **log_options)
    if Path(case).suffix.lower() == lox.SUFFIX:
        if live or screening or any((method, network, checkpoint, delay, options)):
            raise EstimationError(
                "a network alone runs on whole files, with --out, --plot and --tag. For the other options, "
                f"give its flowsheet as CASE, with --network {case}."
            )
        lox.estimate_alone(Path(case), log, out, plot, tag)
        return
    from idaes_estim.blocks.methods import estimator_on

    model = load_case(case).model
    estimator = lox.block_for(model, network, method) if network else estimator_on(model, method)
    estimator = with_tuned_options(estimator, options)
    choose_tags(tag, estimator.config.plant.tags)
    ages = _ages(delay or [], list(estimator.config.plant.config.measured))
    if screening is not None:
        estimator.config.screening = screening
    resumed = _resume(estimator, checkpoint)
    append = resumed and _can_be_added_to(out, header_of(estimator))
    if log is None:
        if checkpoint is not None and not append and out is not None and out.is_file() and out.stat().st_size:
            raise EstimationError(
                f"{out} exists, but {checkpoint} does not. Move {out} away to start afresh."
            )
        with live_output(out, append or checkpoint is not None) as stream:
            follow_input(estimator, stream, not append, checkpoint, ages, log_options)
        return

    with console.progress("Estimating", len(log)) as tick:
        estimates = estimator.run(log, resume=resumed, ages=ages, progress=tick)
    outcome = summary(estimates, first_step=0 if resumed else 1)
    if plot is not None:
        estimates.plot(plot, tags=tag)
    if out is not None and append:
        with replacing(out) as new, out.open("rb") as old:
            shutil.copyfileobj(old, new)
            estimates.to_frame().to_csv(new, header=False, lineterminator="\n")
    else:
        estimates.to_csv(out or console.results())
    if checkpoint is not None:
        estimator.save(checkpoint)
    console.say(outcome)
    notes = Counter(note for status in estimates.status[estimates.ok] for note in status.split("; ")[1:])
    for note, count in sorted(notes.items()):
        console.say(f"  {note} ({count})")


def _ages(delays: list[str], sensors: list[str]) -> dict[str, float]:
    ages = {}
    for tag, text in pairs("--delay", delays, "TAG=TIME").items():
        if tag not in sensors:
            raise EstimationError(f"--delay: {tag!r} is not measured. {suggestion(tag, sensors)}")
        try:
            ages[tag] = float(text)
        except ValueError:
            ages[tag] = math.nan
        if not 0 <= ages[tag] < math.inf:
            raise EstimationError(f"--delay: give {tag} a number in the flowsheet's time unit, not {text!r}.")
    return ages


def _resume(estimator: "EstimatorBlockData", checkpoint: Path | None) -> bool:
    if checkpoint is None:
        return False
    if not checkpoint.exists():
        console.say(f"There is no {checkpoint} yet: starting from the prior.")
        return False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        estimator.load(checkpoint)
    for warning in caught:
        console.say(f"warning: {warning.message}")
    session = estimator.session()
    console.say(f"Resuming from {checkpoint} at time {session.clock(session.runner.time)}.")
    return True


def _can_be_added_to(out: Path | None, header: list[str]) -> bool:
    if out is None or not out.is_file() or not out.stat().st_size:
        return False
    with out.open(encoding="utf-8", errors="replace", newline="") as stream:
        found = next(csv.reader([stream.readline(100_000)]))
    if found != header:
        raise EstimationError(
            f"{out} cannot be added to, since its columns are not {listing(header, 4)}. Choose another name."
        )
    return True
