"""What the commands that write estimates and plots have in common."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from idaes_estim.cli import console
from idaes_estim.errors import EstimationError

if TYPE_CHECKING:
    from idaes_estim.results.estimates import Estimates
    from idaes_estim.studies.commissioning.result import Commissioning
    from idaes_estim.studies.comparison.result import Comparison

OutOption = Annotated[Path | None, typer.Option(help="The CSV file to write. By default, standard output.")]
PlotOption = Annotated[Path | None, typer.Option(help="Save a plot, as .png, .pdf or .svg.")]
TagOption = Annotated[list[str] | None, typer.Option(help="A tag to plot. Repeatable.", show_default=False)]


def check_files(outputs: list[Path | None], plot: Path | None, sources: list[Path]) -> None:
    """Refuse what could not be written, before any work is done."""
    from idaes_estim.results.plotting import image_format

    console.check_outputs([*outputs, plot], sources)
    if plot is not None:
        image_format(plot)


def check_report_name(out: Path | None) -> None:
    if out is not None and out.suffix.lower() not in (".html", ".htm", ".csv"):
        raise EstimationError(f"{out}: --out takes a name that ends in .html or .csv.")


def deliver_report(report: "Comparison | Commissioning", out: Path | None, plot: Path | None) -> None:
    print(report, file=console.results(), flush=True)
    if out is not None:
        (report.to_csv if out.suffix.lower() == ".csv" else report.to_html)(out)
    if plot is not None:
        report.plot(plot)
    for path in filter(None, (out, plot)):
        console.say(f"Saved {path}.")


def summary(estimates: "Estimates", first_step: int = 1) -> str:
    """One line on a run. Raises if every row from `first_step` on failed."""
    failures = estimates.status[~estimates.ok]
    first = f", the first at time {failures.index[0]} ({failures.iloc[0]})" if len(failures) else ""
    if len(failures) and not estimates.ok.iloc[first_step:].any():
        raise EstimationError(f"every step failed{first}. Check the inputs' values and units.")
    return f"{estimates.method}: {len(estimates)} rows, {len(failures) or 'none'} failed{first}."
