"""`idaes-estim screen`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from idaes_estim.cli import console
from idaes_estim.cli.log_options import LogArgument, with_log_options


@with_log_options
def screen(
    logs: LogArgument,
    out: Annotated[Path | None, typer.Option(help="Also write the findings to a CSV file.")] = None,
    cleaned: Annotated[
        Path | None, typer.Option(help="Write the log without its faulty samples to a CSV file.")
    ] = None,
    *,
    log_options: dict[str, Any],
) -> None:
    """List a log's outages, error codes, and frozen, clipped or mislabelled signals. Needs no model."""
    from idaes_estim.logs import read_log, screen_log
    from idaes_estim.results.text import as_text, write_csv

    console.check_outputs([out, cleaned], logs)
    found = screen_log(read_log(logs, **log_options))
    if out is not None:
        table = found.findings.assign(
            **{name: found.findings[name].map(as_text) for name in ("tag", "detail")}
        )
        write_csv(table.set_index("tag"), out)
    if cleaned is not None:
        write_csv(found.cleaned, cleaned)
    print(found, file=console.results())
