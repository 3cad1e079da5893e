"""Results go to standard output, and all else to standard error."""

import errno
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

import typer

from idaes_estim.errors import EstimationError
from idaes_estim.progress import Bar

_results: list[TextIO] = []


def option(text: str, *flags: str, **more: Any) -> typer.models.OptionInfo:
    return typer.Option(*flags, help=text, **more)


def results_only(command: Callable[..., None]) -> Callable[..., None]:
    """IDAES, Pyomo and users' flowsheets print to standard output, which must hold only `results()`."""

    @functools.wraps(command)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        _results[:] = [sys.stdout]
        try:
            with redirect_stdout(sys.stderr):
                command(*args, **kwargs)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
                raise
            _flush_or_discard()
            raise EstimationError(f"the results cannot be written: {error.strerror}.") from None
        except EstimationError:
            _flush_or_discard()
            raise
        if reason := _flush_or_discard():
            raise EstimationError(f"the results cannot be written: {reason}.")

    return wrapped


def _flush_or_discard() -> str:
    """Returns why standard output takes no more, if so. Python would otherwise fail on it again at exit."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return error.strerror or str(error)
    return ""


def results() -> TextIO:
    return _results[0]


def say(message: str) -> None:
    print(message, file=sys.stderr)


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each item. The bar shows only on a terminal."""
    with Bar(total, label=description) as bar:
        yield bar.advance


def check_outputs(outputs: list[Path | None], sources: list[Path]) -> None:
    """Refuse, before any work is done, a file that cannot be written or that would replace another."""
    taken = {source.resolve() for source in sources}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise EstimationError(
                f"{path} is already an input or output of this command. Choose another name."
            )
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise EstimationError(f"{path} cannot be written: {cause}.")
        taken.add(path.resolve())
