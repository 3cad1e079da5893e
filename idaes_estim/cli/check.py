"""`idaes-estim check`."""

from typing import Annotated

import typer

from idaes_estim.cli import console
from idaes_estim.cli.cases import CaseArgument, load_case
from idaes_estim.cli.log_options import pairs
from idaes_estim.errors import EstimationError


def check(
    case: CaseArgument,
    narrow: Annotated[
        str | None,
        typer.Option(metavar="TAG", help="Rank new sensors by how much they would narrow this tag."),
    ] = None,
    candidate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A tag or component to rank. Repeatable. By default the inferred tags."
        ),
    ] = None,
    noise: Annotated[
        list[str] | None,
        typer.Option(metavar="TAG=STD", help="The noise of a sensor or a candidate. Repeatable."),
    ] = None,
) -> None:
    """Report a flowsheet's states, degrees of freedom and time scales, and what its sensors can determine."""
    from idaes_estim.blocks.methods import plant_on

    stds = {}
    for tag, text in pairs("--noise", noise or [], "TAG=STD").items():
        try:
            stds[tag] = float(text)
        except ValueError:
            raise EstimationError(f"--noise: {text!r}, given for {tag}, is not a number.") from None
    loaded = load_case(case)
    report = plant_on(loaded.model).report(
        narrow=narrow, candidates=candidate or None, measurement_noise=stds, input_ranges=loaded.input_ranges
    )
    print(report, file=console.results())
    if narrow is None and report.unobservable:
        console.say(f"To rank new sensors, add --narrow {report.unobservable[0]}")
