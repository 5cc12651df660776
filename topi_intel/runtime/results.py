"""Memory for a run's results. It is used again once the caller has let go, as new pages cost more than a copy."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl
import pyopencl.tools

from .memory import LARGE_BYTES, RECENT_CALLS
from .plan import Port
from .queues import Queue, Result

# Intel's drivers use host memory in place if it starts on a page, and is a whole number of cache lines.
_PAGE, _LINE = 4096, 64
_GENERATIONS = 3
"""A caller who feeds results back holds one set and is about to get the next."""


@dataclass
class _Block:
    memory: np.ndarray
    buffer: cl.Buffer | None
    holder: weakref.ref[np.ndarray] | None = None
    call: int = 0
    """The number of the last call that returned it."""


class Results:
    """Makes the arrays that one executor returns."""

    def __init__(self, queue: Queue, shared: bool) -> None:
        self._queue, self._shared = queue, shared
        self._blocks: dict[int, collections.deque[_Block]] = {}
        self._calls = 0
        self._pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))

    def on_host(self, index: int, port: Port) -> tuple[np.ndarray, cl.Buffer | None]:
        """An array for an output; and a buffer that is the same memory, where the device can write to that."""
        if port.nbytes < LARGE_BYTES:
            self._blocks.pop(index, None)
            return np.empty(port.shape, port.stored), None
        blocks = self._blocks.setdefault(index, collections.deque(maxlen=_GENERATIONS))
        free = (block for block in blocks if block.holder is None or block.holder() is None)
        block = next((block for block in free if port.view.size <= block.memory.size <= 2 * port.view.size), None)
        if block is None:
            blocks.append(block := self._block(port.view.size))
        # Every view of this array refers to it, because its own base is not an array.
        flat = np.frombuffer(block.memory.data[: port.nbytes], port.stored)
        block.holder, block.call = weakref.ref(flat), self._calls
        return flat.reshape(port.shape), block.buffer

    def on_device(self, port: Port) -> Result:
        data = self._pool.allocate(port.view.size) if port.nbytes else None
        return Result(self._queue, port.shape, port.stored, data=data)

    def trim(self, ports: Sequence[Port]) -> None:
        """Before each call: give back what recent calls had no use for, and what a caller has hoarded and dropped."""
        self._calls += 1
        for index, blocks in self._blocks.items():
            if any(self._calls - block.call > RECENT_CALLS for block in blocks):
                recent = (block for block in blocks if self._calls - block.call <= RECENT_CALLS)
                self._blocks[index] = collections.deque(recent, _GENERATIONS)
        if self._pool.managed_bytes - self._pool.active_bytes > _GENERATIONS * sum(port.view.size for port in ports):
            self._pool.free_held()

    def _block(self, size: int) -> _Block:
        size += -size % _LINE
        raw = np.empty(size + _PAGE, np.uint8)
        memory = raw[-raw.ctypes.data % _PAGE :][:size]
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        return _Block(memory, cl.Buffer(self._queue.context, flags, hostbuf=memory) if self._shared else None)
