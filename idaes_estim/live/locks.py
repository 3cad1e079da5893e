"""One writer at a time. The operating system frees the lock when its process ends, also by a kill."""

from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path

from filelock import FileLock, Timeout

from idaes_estim.errors import StorageError


@contextmanager
def sole_writer(path: Path, shown: Path | None = None) -> Iterator[None]:
    """Hold the right to write `path`. `shown` takes its place in messages."""
    path, shown = path.resolve(), shown or path
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise StorageError(f"{shown} is in use by another idaes-estim. Stop that one first.") from None
    except OSError as error:
        raise StorageError(f"{shown} cannot be written: {error.strerror or error}.") from None
    try:
        remove_leftovers(path)
        yield
    finally:
        lock.release()


def remove_leftovers(path: Path) -> None:
    """A kill leaves behind the file that `storage.replacing` had not finished."""
    for partial in path.parent.glob(f".{escape(path.name)}.*.partial"):
        partial.unlink(missing_ok=True)
