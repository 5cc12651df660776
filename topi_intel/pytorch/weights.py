"""Digests of weights, cheap enough to ask for at every call.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So a storage is marked as
copy-on-write once it is hashed. PyTorch clears the mark whenever it hands out the memory for writing, and copies
nothing, since the storage has no other owner.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch

_SAMPLES = 32


class _Seen:
    """A storage's digest, and what tells whether that still holds."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        raw = np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
        self.digest = hashlib.sha256(raw.data).hexdigest()
        with contextlib.suppress(RuntimeError):  # The memory is a mapped file's, or numpy's.
            torch._lazy_clone(tensor.detach())
        self._marked = torch._C._is_cow_tensor(tensor)
        self._stamp = address, size, _version(tensor)
        # A storage that cannot be resized may be shared with a numpy array, whose writes PyTorch never sees.
        self._sampled = None
        if not (self._marked and storage.resizable()):
            words = raw[: raw.size // 8 * 8].view(np.uint64)
            self._sampled = words[:: words.size // _SAMPLES | 1] if words.size > _SAMPLES else raw
            self._sample = self._sampled.tobytes()

    def holds(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
        if self._marked:
            untouched = torch._C._is_cow_tensor(tensor)
        else:
            untouched = (storage.data_ptr(), storage.nbytes(), _version(tensor)) == self._stamp
        # The samples are read only where the memory is known not to have moved.
        return untouched and (self._sampled is None or self._sampled.tobytes() == self._sample)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


# By storage, and so shared: a mark that one graph renews must not hide the write from another.
_seen: weakref.WeakKeyDictionary[torch.UntypedStorage, _Seen] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _digest(tensor: torch.Tensor) -> tuple[str, int]:
    seen = _seen.get(storage := tensor.untyped_storage())
    if seen is None or not seen.holds(tensor, storage):
        seen = _seen[storage] = _Seen(tensor)
    return seen.digest, tensor.storage_offset()


def digests(tensors: Sequence[torch.Tensor]) -> tuple[tuple[str, int], ...]:
    """With their types, shapes and strides, these tell the tensors' elements."""
    with _lock:
        return tuple(map(_digest, tensors))
