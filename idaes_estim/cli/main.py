"""The entry point. Commands import what they need when they run, so that `--help` is instant."""

import sys

import typer

from idaes_estim.cli import check, compare, console, demo, estimate, hindsight, screen, identify, lox
from idaes_estim.errors import EstimationError

app = typer.Typer(
    help="State estimation and control on dynamic IDAES flowsheets.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, estimate.estimate, screen.screen, identify.identify, lox.train_lox):
    app.command()(console.results_only(command))
for command in (check.check, compare.compare, hindsight.tune, hindsight.diagnose, hindsight.smooth):
    app.command()(console.results_only(command))


def main() -> None:
    try:
        app()
    except EstimationError as error:
        console.say(f"error: {' '.join(str(error).split())}")
        sys.exit(1)
