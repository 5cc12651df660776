"""What the compiler's results depend on, apart from its input. Finding that out imports none of it."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .cache import key_of
from .paths import data_folder

_LIBRARIES = ("numpy", "onnx", "tvm", "tvm_ffi")
_Stamp = tuple[str, int, int]


def file_digest(path: str | os.PathLike[str]) -> str | None:
    """None for what cannot be read, and for a pipe, which can be read only once."""
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def file_state(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """Differs after any write, even one that puts the old contents and date back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _stamp(path: str) -> _Stamp:
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns


def _files(root: str) -> Iterator[str]:
    if not os.path.isdir(root):
        yield root
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
        yield from (os.path.join(folder, name) for name in sorted(names) if not name.startswith("."))


@functools.cache
def _first_seen(roots: tuple[str, ...]) -> tuple[list[_Stamp], str]:
    stamps = [_stamp(path) for root in roots for path in _files(root)]
    return stamps, key_of(*(f"{os.path.basename(path)} {file_digest(path)}" for path, *_ in stamps))


def source_version(roots: Iterable[str | Path]) -> str | None:
    """A digest of these files and folders. None once they have been edited, as this process may run either version."""
    try:
        stamps, digest = _first_seen(tuple(map(str, roots)))
        return digest if all(_stamp(stamp[0]) == stamp for stamp in stamps) else None
    except OSError:
        return None


def module_roots(name: str) -> list[str]:
    """The folders of the top-level package that holds a module, or its one file. Empty if it is not installed."""
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or filter(None, [spec.origin])) if spec else []


@functools.cache
def _libraries() -> str:
    """By their files' sizes and dates, which also tell apart two builds from source with one version number."""
    roots = [Path(root) for name in _LIBRARIES for root in module_roots(name)]
    files = [path for root in roots for path in (root / "__init__.py", *sorted(root.glob("lib/*"))) if path.exists()]
    return repr([_stamp(str(path)) for path in files])


def compiler_version() -> str | None:
    """Covers this package's source, its tables and shipped logs, and the libraries that it compiles with."""
    own = source_version([Path(__file__).parent.parent, data_folder("schedules"), data_folder("tuning_logs")])
    return own and key_of(own, _libraries())
