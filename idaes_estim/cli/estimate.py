"""`idaes-estim estimate`."""

import math
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from idaes_estim.cli import console, lox
from idaes_estim.cli.cases import CaseArgument, MethodOption, OptionsOption, load_case, with_tuned_options
from idaes_estim.cli.log_options import pairs, with_log_options
from idaes_estim.cli.outputs import OutOption, PlotOption, TagOption, check_files, summary
from idaes_estim.errors import EstimationError, suggestion

if TYPE_CHECKING:
    import pandas as pd

    from idaes_estim.live.tracker import Tracker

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
    log = None
    if checkpoint is not None and not live:
        from idaes_estim.live.feed import read_finished_rows

        log = read_finished_rows(logs, console.say, **log_options)
    elif not live:
        log = read_log(logs, **log_options)
    if Path(case).suffix.lower() == lox.SUFFIX:
        if live or screening or any((method, network, checkpoint, delay, options)):
            raise EstimationError(
                "a network alone runs on whole files, with --out, --plot and --tag. For the other options, "
                f"give its flowsheet as CASE, with --network {case}."
            )
        lox.estimate_alone(Path(case), log, out, plot, tag)
        return
    from idaes_estim.blocks.methods import estimator_on
    from idaes_estim.cli.feed import follow_input
    from idaes_estim.live.feed import header_of, written_past_checkpoint
    from idaes_estim.live.locks import sole_writer
    from idaes_estim.live.output import last_time_in
    from idaes_estim.live.tracker import Tracker

    model = load_case(case).model
    estimator = lox.block_for(model, network, method) if network else estimator_on(model, method)
    estimator = with_tuned_options(estimator, options)
    choose_tags(tag, estimator.config.plant.tags)
    ages = _ages(delay or [], list(estimator.config.plant.config.measured))
    if screening is not None:
        estimator.config.screening = screening
    with ExitStack() as stack:
        # A feed holds its output open, and a job with a checkpoint adds to it, so neither may share one.
        for path in (checkpoint, out if live or checkpoint else None):
            if path is not None and (path.is_file() or not path.exists()):
                stack.enter_context(sole_writer(path))
        tracker = Tracker(estimator, checkpoint)
        has_rows = out is not None and out.is_file() and out.stat().st_size > 0
        append = tracker.resume(console.say) and has_rows
        last = last_time_in(out, header_of(tracker)) if out is not None and append else None
        written = written_past_checkpoint(tracker, last)
        if log is not None:
            _estimate_log(tracker, log, out, append, written, ages, plot, tag)
        elif checkpoint is not None and has_rows and not append:
            raise EstimationError(
                f"{out} exists, but {checkpoint} does not. Move {out} away to start afresh."
            )
        else:
            follow_input(tracker, out, append, written, ages, log_options)


def _estimate_log(
    tracker: "Tracker",
    log: "pd.DataFrame",
    out: Path | None,
    append: bool,
    written: float,
    ages: dict[str, float],
    plot: Path | None,
    tags: list[str] | None,
) -> None:
    """Estimates up to the time `written` are in `out` already."""
    from idaes_estim.storage import replacing

    resumed = tracker.time is not None
    if (
        tracker.time is not None
        and abs(tracker.time_of(log.index[-1]) - tracker.time) < 1e-6 * tracker.sample_time
    ):
        console.say("The log has no new rows.")
        return
    with console.progress("Estimating", len(log)) as tick:
        estimates = tracker.estimator.run(log, resume=resumed, ages=ages, progress=tick)
    outcome = summary(estimates, first_step=0 if resumed else 1)
    if plot is not None:
        estimates.plot(plot, tags=tags)
    if out is not None and append:
        table = estimates.to_frame()
        with replacing(out) as new, out.open("rb") as old:
            shutil.copyfileobj(old, new)
            table[tracker.time_of(table.index) > written].to_csv(new, header=False, lineterminator="\n")
    else:
        estimates.to_csv(out or console.results())
        console.results().flush()
    tracker.save()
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
