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
    from idaes_estim.results.files import as_text, write_csv

    console.check_outputs([out, cleaned], logs)
    found = screen_log(read_log(logs, **log_options))
    if out is not None:
        table = found.findings.assign(
            **{name: found.findings[name].map(as_text) for name in ("tag", "detail")}
        )
        write_csv(table.set_index("tag"), out)
    if cleaned is not None:
        write_csv(_with_units(found.cleaned), cleaned)
    print(found, file=console.results())


def _with_units(log: Any) -> Any:
    """A unit that stood in a row or column of its own goes into the header, so that it is not lost."""
    from idaes_estim.logs.columns import split_unit

    def named(name: str) -> str:
        unit = log.attrs.get("units", {}).get(name)
        return f"{name} [{unit}]" if unit and unit != split_unit(name)[1] else name

    return log.rename(columns=named).rename_axis(named("time"))
