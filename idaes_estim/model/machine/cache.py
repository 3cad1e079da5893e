"""Where compiled loops are kept between runs. An entry that is missing or damaged is only compiled again."""

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

VARIABLE = "IDAES_ESTIM_CACHE"


def folder() -> Path | None:
    """None if there is none that belongs to this user alone: what is read from it is run."""
    path = Path(os.environ.get(VARIABLE) or user_cache_path("idaes-estim", appauthor=False)) / "loops"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return None
    # Windows keeps a user's own folders private by other means.
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return path


def read(key: str) -> bytes | None:
    path = folder()
    if path is None:
        return None
    try:
        stored = (path / _name(key)).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:32], stored[32:]
    return content if checksum == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    """Another process sees the whole entry or none of it."""
    path = folder()
    if path is None:
        return
    with suppress(OSError):
        handle, partial = tempfile.mkstemp(dir=path)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(partial, path / _name(key))
        finally:
            Path(partial).unlink(missing_ok=True)


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
