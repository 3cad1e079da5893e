"""Stored files: `.npz` archives that say what they are, in which version, and hold no pickles."""

import json
import os
import secrets
import sys
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from idaes_estim.errors import EstimationError, StorageError

PathLike = str | os.PathLike[str]

# Windows replaces no file while another program, such as a virus scanner or a backup, has it open.
_SECONDS_TO_WAIT = 5.0 if sys.platform == "win32" else 0.0


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # A device or pipe must be written, not replaced.
            with target.open("wb") as stream:
                yield stream
            return
        target = target.resolve()
        partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as stream:
                if target.exists():
                    partial.chmod(target.stat().st_mode)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            _replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise EstimationError(f"{path} cannot be written: {error.strerror or error}.") from None


def _replace(partial: Path, target: Path) -> None:
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while True:
        try:
            partial.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() >= deadline:
                cause = "it is protected, or another program has it open"
                raise PermissionError(error.errno, cause) from None
            time.sleep(0.02)


MOST_BYTES = 4 * 2**30

_HEADER = "__header__"


def write_archive(
    path: PathLike, kind: str, version: int, facts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """`facts` must be fit for JSON. An existing file is replaced only by a complete one."""
    header = json.dumps({"kind": f"idaes-estim {kind}", "version": version, "facts": facts})
    # As `np.savez`, which cannot refuse pickles before NumPy 2.2.
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in {_HEADER: np.frombuffer(header.encode(), np.uint8), **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asanyarray(array), allow_pickle=False)


def read_archive(path: PathLike, kind: str, newest: int) -> tuple[int, dict[str, Any], dict[str, np.ndarray]]:
    """The version, facts and arrays of an archive of that `kind`, in a version up to `newest`."""
    try:
        with Path(path).expanduser().open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            members = archive.zip.infolist() if archive.zip else []
            if sum(member.file_size for member in members) > MOST_BYTES:
                raise StorageError(
                    f"{path} unpacks to more than {MOST_BYTES // 2**30} GB, which is the limit."
                )
            arrays = dict(archive)
        header = json.loads(arrays.pop(_HEADER).tobytes())
        found, version, facts = header["kind"], int(header["version"]), header["facts"]
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, TypeError, EOFError, NotImplementedError):
        raise StorageError(f"{path} is damaged, or is not an idaes-estim {kind}.") from None
    if found != f"idaes-estim {kind}":
        raise StorageError(f"{path} is an {found}, not a {kind}.")
    if version > newest:
        raise StorageError(
            f"{path} was written by a newer idaes-estim (format {version}). Upgrade to read it."
        )
    return version, facts, arrays
