"""The options of `read_log`, for every command that reads a log."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from idaes_estim.errors import LogError

LogArgument = Annotated[
    list[Path], typer.Argument(metavar="LOG...", help="CSV, TSV, Excel or Parquet files.", show_default=False)
]


def _option(kind: Any, text: str, *flags: str, metavar: str | None = None) -> Any:
    return Annotated[kind | None, typer.Option(*flags, help=text, metavar=metavar, show_default=False)]


_OPTIONS = {
    "columns": _option(
        list[str], "Read a file's column as a tag. Repeatable.", "--column", "-c", metavar="COLUMN=TAG"
    ),
    "units": _option(
        list[str], "The unit of a column, a tag or time. Repeatable.", "--unit", metavar="COLUMN=UNIT"
    ),
    "header": _option(str, "The columns' names, for a file without them.", metavar="NAME,NAME,..."),
    "time": _option(str, "The time column, if it is not obvious."),
    "dayfirst": _option(bool, "Whether 01/02/2024 is in February or in January.", "--dayfirst/--monthfirst"),
    "decimal": _option(str, "The decimal mark, '.' or ','."),
    "timezone": _option(str, "The zone of times that name none, such as Europe/Berlin."),
    "sheet": _option(str, "A worksheet's name."),
    "encoding": _option(str, "That of text files, if not UTF-8, UTF-16 or Windows-1252."),
    "time_format": _option(str, "strptime codes, for dates in an unusual form."),
    "interval": _option(float, "The time between rows, for a file without times."),
    "missing": _option(list[str], "A word or code for a missing sample. Repeatable."),
    "good_quality": _option(list[str], "A quality flag of samples to keep. Repeatable."),
    "repeated": _option(str, "'last' or 'mean', to accept differing values at one time."),
}


def with_log_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options to a command, which receives them as the dict `log_options`."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        given = {name: value for name in _OPTIONS if (value := arguments.pop(name)) is not None}
        if "columns" in given:
            given["columns"] = {
                name: None if tag == "-" else tag
                for name, tag in pairs("--column", given["columns"], "COLUMN=TAG").items()
            }
        if "units" in given:
            given["units"] = pairs("--unit", given["units"], "COLUMN=UNIT")
        command(**arguments, log_options=given)

    own = [item for item in inspect.signature(command).parameters.values() if item.name != "log_options"]
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in _OPTIONS.items()
    ]
    wrapped.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {item.name: item.annotation for item in own + added}
    return wrapped


def pairs(flag: str, items: list[str], form: str) -> dict[str, str]:
    split = [item.rpartition("=") for item in items]
    for item, (left, _, right) in zip(items, split, strict=True):
        if not (left.strip() and right.strip()):
            raise LogError(f"{flag} takes {form}, not {item!r}.")
    return {left.strip(): right.strip() for left, _, right in split}
