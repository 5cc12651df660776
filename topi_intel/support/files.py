"""Writing a file so that a failure leaves the old one as it was."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..errors import Error

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Raise now, before long work, the error that writing `path` would raise after it."""
    name = os.fspath(path)
    target = Path(os.path.realpath(name))
    if os.path.isdir(target):
        raise Error(f"cannot write {name!r}: it is a folder; give a file's name")
    if not os.path.isdir(target.parent):
        raise Error(f"cannot write {name!r}: its folder does not exist; create it or choose another path")
    if not _is_stream(name) and not os.access(target.parent, os.W_OK):
        raise Error(f"cannot write {name!r}: its folder is not writable; choose another path")


def _is_stream(path: PathLike) -> bool:
    """A device or a pipe, such as /dev/null, which must be written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def atomic_open(path: PathLike, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only if the block ends without an error.

    `durable` waits for the disk first, which a cache has no need of.
    """
    try:
        if _is_stream(path):
            with tempfile.TemporaryFile() as spool, open(path, "wb") as stream:
                yield spool
                spool.seek(0)
                shutil.copyfileobj(spool, stream)
            return
        check_writable(path)
        target = Path(os.path.realpath(path))
        temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
        try:
            with open(temporary, "x+b") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {os.fspath(path)!r}: {error.strerror or error}") from error


def atomic_write(path: PathLike, data: bytes | str, *, durable: bool = True) -> None:
    """Replace the contents of `path` in one step. Text is written as UTF-8."""
    with atomic_open(path, durable=durable) as file:
        file.write(data.encode() if isinstance(data, str) else data)
