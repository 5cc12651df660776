"""Weights that stay in their file while a model is compiled, so that only their packed copies take memory."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from contextvars import ContextVar
from typing import BinaryIO

import numpy as np

_LEAST_FILE_BYTES = 2**24
"""A smaller file is simply read."""

_files: ContextVar[dict[str, tuple[mmap.mmap, np.ndarray]] | None] = ContextVar("files", default=None)


@contextlib.contextmanager
def mapping() -> Iterator[None]:
    """Lets `read` map files. Whatever is to outlive this must be `detached`, since its file may then change."""
    token = _files.set({})
    try:
        yield
    finally:
        _files.reset(token)


def read(file: BinaryIO, start: int, length: int) -> np.ndarray:
    """Bytes of an open file, which are not to be written to."""
    if (files := _files.get()) is None or file.seek(0, 2) < _LEAST_FILE_BYTES:
        file.seek(start)
        return np.frombuffer(file.read(length), np.uint8)
    if file.name not in files:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # DLPack takes no read-only memory.
        files[file.name] = memory, np.frombuffer(memory, np.uint8)
    return files[file.name][1][start : start + length]


def is_mapped(array: np.ndarray) -> bool:
    return any(np.may_share_memory(array, whole) for _, whole in (_files.get() or {}).values())


def detached(array: np.ndarray) -> np.ndarray:
    """The array, or a copy if it lies in a file."""
    return array.copy() if is_mapped(array) else array


def drop_pages() -> None:
    """Give back what has been read. It is read again if it is needed. Windows does this by itself."""
    for memory, _ in (_files.get() or {}).values() if hasattr(mmap, "MADV_DONTNEED") else ():
        memory.madvise(mmap.MADV_DONTNEED)
