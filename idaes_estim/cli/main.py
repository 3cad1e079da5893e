"""The entry point. Commands import what they need when they run, so that `--help` is instant."""

import gc
import io
import sys

import typer

from idaes_estim.cli import (
    check,
    commission,
    compare,
    console,
    demo,
    estimate,
    identify,
    lox,
    screen,
    serve,
    tune,
)
from idaes_estim.errors import EstimationError

app = typer.Typer(
    help="State estimation and control on dynamic IDAES flowsheets.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    estimate.estimate,
    check.check,
    screen.screen,
    tune.diagnose,
    tune.tune,
    tune.smooth,
    compare.compare,
    commission.commission,
    serve.serve,
    serve.plant,
    serve.certificate,
    lox.train_lox,
    identify.identify,
):
    app.command()(console.results_only(command))


def main() -> None:
    # The libraries make a million objects as they load, and frequent collections would add a second.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected on Windows, it would take only the characters of the local code page.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app()
    except EstimationError as error:
        console.say(f"error: {' '.join(str(error).split())}")
        sys.exit(1)
