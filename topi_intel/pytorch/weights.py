"""Digests of weights, cheap enough to ask for at every call.

A tensor's version counter misses writes through `.data`, and inference tensors have none. So a storage is marked as
copy-on-write once it is hashed. PyTorch clears the mark whenever it hands out the memory for writing, and copies
nothing, since the storage has no other owner.
"""

from __future__ import annotations

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..support.tensors import to_array

_SAMPLES = 256


@dataclass(frozen=True)
class _Seen:
    digest: str
    stamp: tuple[int, int, bytes] | None
    """For a storage that cannot be marked."""


# By storage, and so shared: a mark that one graph renews must not hide the write from another.
_seen: weakref.WeakKeyDictionary[torch.UntypedStorage, _Seen] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _bytes(storage: torch.UntypedStorage) -> np.ndarray:
    return to_array(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))


def _stamp(tensor: torch.Tensor) -> tuple[int, int, bytes]:
    """The most that can be learnt cheaply of memory that PyTorch does not own: a mapped file's, or numpy's."""
    raw = _bytes(tensor.untyped_storage())
    version = 0 if tensor.is_inference() else tensor._version
    return version, raw.size, raw[:: raw.size // _SAMPLES | 1].tobytes()


def _digest(tensor: torch.Tensor) -> str:
    storage = tensor.untyped_storage()
    seen = _seen.get(storage)
    if seen is None or not (torch._C._is_cow_tensor(tensor) if seen.stamp is None else seen.stamp == _stamp(tensor)):
        digest = hashlib.sha256(_bytes(storage).data).hexdigest()
        if storage.resizable():  # Else a numpy array may share the memory, and write to it unseen.
            with contextlib.suppress(RuntimeError):
                torch._lazy_clone(tensor.detach())
        seen = _seen[storage] = _Seen(digest, None if torch._C._is_cow_tensor(tensor) else _stamp(tensor))
    return seen.digest


def digests(tensors: Sequence[torch.Tensor]) -> tuple[tuple[str, int], ...]:
    """With their types, shapes and strides, these tell the tensors' elements."""
    with _lock:
        return tuple((_digest(tensor), int(tensor.storage_offset())) for tensor in tensors)
