"""Files named by their keys, under one size limit.

An entry appears in one step and is never changed, so processes need no lock. Any failure is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from ..errors import Error
from .files import atomic_write

_DEFAULT_MEGABYTES = 4000
_DIGEST_BYTES = hashlib.sha256().digest_size
# The folder is the user's choice and may hold anything, so only files with these names are ever removed.
_ENTRY = re.compile(r"[0-9a-f]{64}")
_UNFINISHED = re.compile(r"\.[0-9a-f]{40}\.[0-9a-f]+\.tmp")
_ABANDONED_SECONDS = 3600
_SLACK = 50
"""A process measures the folder at its first write, and again whenever it has added this share of the limit."""

_bypassed: ContextVar[bool] = ContextVar("cache bypassed", default=False)
_unmeasured: dict[Path, float] = {}


def folder() -> Path:
    """Where the caches are. It is safe to delete at any time."""
    return Path(os.environ.get("TOPI_INTEL_CACHE") or platformdirs.user_cache_dir("topi-intel"))


def limit() -> int:
    """Most bytes that the caches hold together."""
    text = os.environ.get("TOPI_INTEL_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1e15:
            return int(float(text) * 1e6)
    raise Error(f"TOPI_INTEL_CACHE_MB must be a number of megabytes, or 0 for no cache, not {text!r}")


def key_of(*parts: str) -> str:
    """An entry's name, from all that its contents depend on."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Within the block, the compiler does all of its work here and anew. Binaries are still cached."""
    token = _bypassed.set(True)
    try:
        yield
    finally:
        _bypassed.reset(token)


def is_bypassed() -> bool:
    """Whether this is inside `bypassed`."""
    return _bypassed.get()


@dataclass(frozen=True)
class Entry:
    """A file of the cache."""

    used: float
    size: int
    path: Path


@dataclass(frozen=True)
class Cache:
    """One kind of entry."""

    name: str
    scratch: str = ""
    """An environment variable that may name another folder, for entries that will not be needed again."""

    @property
    def folder(self) -> Path:
        return Path(os.environ.get(self.scratch) or folder()) / f"{self.name}-1"

    def find(self, key: str) -> Path | None:
        """An entry's file, which thereby counts as used."""
        path = self.folder / key
        if not (limit() and os.path.isfile(path)):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return path

    @contextlib.contextmanager
    def adding(self, key: str, size: int) -> Iterator[Path | None]:
        """The path to write about `size` bytes to, atomically, or None if there is no room."""
        path, most = self.folder / key, limit()
        room = 0 < size <= most
        try:
            if room:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            room = False
        with contextlib.suppress(OSError, Error):  # Without a cache, the next start is only slower.
            yield path if room else None
        if room:
            added = _unmeasured.get(folder(), math.inf) + size
            _unmeasured[folder()] = added if added < most / _SLACK else 0
            if added >= most / _SLACK:
                _trim(most)

    def read(self, key: str) -> bytes | None:
        """What `write` stored, if it is whole."""
        path, stored = self.find(key), b""
        with contextlib.suppress(OSError):
            stored = path.read_bytes() if path else b""
        content = stored[_DIGEST_BYTES:]
        return content if stored[:_DIGEST_BYTES] == _checksum(key, content) else None

    def write(self, key: str, content: bytes) -> None:
        with self.adding(key, len(content)) as path:
            if path:
                atomic_write(path, _checksum(key, content) + content, durable=False)

    def entries(self, grace: float = _ABANDONED_SECONDS) -> list[Entry]:
        """Its entries, and the unfinished files that no writer has touched for `grace` seconds."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                with contextlib.suppress(OSError):  # Another process may have removed it.
                    status = file.stat()
                    abandoned = _UNFINISHED.fullmatch(file.name) and time.time() - status.st_mtime > grace
                    if _ENTRY.fullmatch(file.name) or abandoned:
                        found.append(Entry(status.st_mtime, status.st_size, Path(file.path)))
        return found

    def clear(self) -> None:
        """Unfinished files go too, however new: a writer that is still alive only loses its entry."""
        for entry in self.entries(grace=-math.inf):
            try:
                entry.path.unlink(missing_ok=True)
            except OSError as error:
                raise Error(f"cannot remove {os.fspath(entry.path)!r}: {error.strerror or error}") from error


SCRATCH = "TOPI_INTEL_SCRATCH"
CACHES = MODELS, KERNELS, BINARIES = Cache("models"), Cache("kernels"), Cache("binaries", SCRATCH)


def _checksum(key: str, content: bytes) -> bytes:
    """Covers the key too, so that a whole entry under another's name does not pass."""
    return hashlib.sha256(key.encode() + content).digest()


def _trim(most: int) -> None:
    """Drop the entries that have gone unused for longest."""
    entries = sorted((entry for store in CACHES for entry in store.entries()), key=lambda entry: entry.used)
    excess = sum(entry.size for entry in entries) - most
    for entry in entries:
        if excess <= 0:
            return
        with contextlib.suppress(OSError):
            entry.path.unlink(missing_ok=True)
            excess -= entry.size
