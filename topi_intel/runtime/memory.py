"""A plan's buffers on a device."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from ..shapes.sizes import below, is_open
from .devices import Device
from .plan import Plan, View
from .stored import pieces_of

GUARD_BYTES = 4096
LARGE_BYTES = 1 << 15
"""From this size on, a tensor is worth mapping in place of copying."""
RECENT_CALLS = 8
"""Open buffers keep the room that any of so many calls has needed."""
# Both patterns read as NaN in float32 and in float16, so a stray read shows in the results.
_POISON = np.uint8(0xFF)
_GUARD = np.full(GUARD_BYTES // 2, 0x7FDE, np.uint16).view(np.uint8)


class Memory:
    """Owns every buffer: a kernel's arguments hold no reference to them."""

    def __init__(self, plan: Plan, device: Device, queue: cl.CommandQueue, *, guard: bool) -> None:
        """Buffers of open sizes stay empty until `resize`."""
        self._plan, self._queue, self._limits = plan, queue, device.limits
        self._margin = GUARD_BYTES if guard else 0
        self._parts: dict[View, cl.Buffer] = {}
        self._open = [index for index, size in enumerate(plan.buffers) if is_open(size)]
        self._sizes = [0 if is_open(size) else size for size in plan.buffers]
        self._recent: collections.deque[Sequence[int]] = collections.deque(maxlen=RECENT_CALLS)
        self._mapped = {p.view.buffer for p in plan.inputs if device.shares_memory and not below(p.nbytes, LARGE_BYTES)}
        self._own = [self._allocate(index, size) for index, size in enumerate(self._sizes)]
        self._buffers = list(self._own)
        self._lent: Mapping[int, cl.Buffer] = {}
        for index in plan.constants:
            offset = 0
            for piece in pieces_of(plan.constants, index):
                self.write(View(index, offset, piece.nbytes), piece)
                offset += piece.nbytes
        self._write_bands(range(len(self._sizes)))

    def _allocate(self, index: int, size: int) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR * (index in self._mapped)
        return cl.Buffer(self._queue.context, flags, max(size + 2 * self._margin, 1))  # OpenCL has no empty buffer.

    def _write_bands(self, indices: Iterable[int]) -> None:
        for index in indices if self._margin else ():
            for band in self._bands(index):
                self.write(band, _GUARD)

    @property
    def nbytes(self) -> int:
        """All that it holds on the device."""
        return sum(self._sizes)

    def resize(self, needed: Sequence[int]) -> bool:
        """Make room for a call, and let go of what recent ones had no use for. True if arguments must be set anew."""
        if len(self._recent) == RECENT_CALLS and all(sizes is needed for sizes in self._recent):
            return False
        self._recent.append(needed)
        wanted = {index: self._capacity(index, needed[index]) for index in self._open}
        if self._margin or self.nbytes + sum(wanted[n] - self._sizes[n] for n in wanted) > self._limits.memory:
            wanted = {index: needed[index] for index in self._open}
        new = {index: self._allocate(index, size) for index, size in wanted.items() if size != self._sizes[index]}
        self._parts = {view: part for view, part in self._parts.items() if view.buffer not in self._open}
        for index, buffer in new.items():
            self._sizes[index], self._own[index] = wanted[index], buffer
        self.borrow({})  # What was lent is of the last call's size.
        self._buffers = list(self._own)
        self._write_bands(new)
        return True

    def recover(self) -> None:
        """Undo what an interrupted call may have left: loans, half a resize, and inputs that are still mapped."""
        self._recent.clear()
        self._parts, self._lent = {}, {}
        for index in self._mapped:
            self._own[index] = self._allocate(index, self._sizes[index])
        self._buffers = list(self._own)
        self._write_bands(range(len(self._sizes)))

    def _capacity(self, index: int, needed: int) -> int:
        """A buffer that grows, as a cache does at each token, gets room to spare."""
        held, most = self._sizes[index], max(sizes[index] for sizes in self._recent)
        if needed > held:
            return min(max(needed, held + held // 4), self._limits.allocation)
        return most if held > 2 * most else held

    def in_use(self) -> list[cl.Buffer]:
        """What a run must keep until it has finished, since a later one may resize."""
        return [*self._own, *self._parts.values()] if self._open else []

    def borrow(self, buffers: Mapping[int, cl.Buffer]) -> set[int]:
        """Use these in place of the plan's own, until the next call. Returns the indices that change."""
        changed = {index for index in {*self._lent, *buffers} if self._lent.get(index) is not buffers.get(index)}
        self._lent = buffers
        for index in changed:
            self._buffers[index] = buffers.get(index, self._own[index])
        if changed:
            self._parts = {view: part for view, part in self._parts.items() if view.buffer not in changed}
        return changed

    def argument(self, view: View) -> cl.Buffer:
        """The buffer that a kernel gets for a view."""
        whole, start = self._buffers[view.buffer], self._margin + view.offset
        if start == 0 or view.size == 0:
            return whole
        if view not in self._parts:
            self._parts[view] = whole.get_sub_region(start, view.size)
        return self._parts[view]

    def write(self, view: View, array: np.ndarray, *, wait: bool = True) -> cl.Event | None:
        if not array.size:
            return None
        buffer, start = self._buffers[view.buffer], self._margin + view.offset
        return cl.enqueue_copy(self._queue, buffer, array, dst_offset=start, is_blocking=wait)

    def fill(self, contents: Iterable[tuple[View, np.ndarray]], *, waiting: bool) -> list[cl.Event | None]:
        """Start writes. If the caller will wait anyway, memory that the host shares is written through mappings."""
        events, mappings = [], []
        for view, array in contents:
            if waiting and view.buffer in self._mapped and array.nbytes >= LARGE_BYTES:
                mappings.append((array, *self._map(view, array, cl.map_flags.WRITE_INVALIDATE_REGION)))
            else:
                events.append(self.write(view, array, wait=False))
        for array, mapped, ready in mappings:  # All were asked for first, so only one waits for the driver to wake.
            ready.wait()
            mapped[...] = array.reshape(-1)
        return events + [mapped.base.release(self._queue) for _, mapped, _ in mappings]

    def publish(self, view: View, array: np.ndarray) -> list[cl.Event]:
        """Have `array`, whose memory is this borrowed buffer's, show what the kernels have written."""
        mapped, event = self._map(view, array, cl.map_flags.READ)
        return [event, mapped.base.release(self._queue)]

    def copy_in(self, view: View, array: Array) -> cl.Event:
        buffer, start = self._buffers[view.buffer], self._margin + view.offset
        offsets = {"src_offset": array.offset, "dst_offset": start}
        return cl.enqueue_copy(self._queue, buffer, array.base_data, byte_count=array.nbytes, **offsets)

    def copy_out(self, view: View, array: Array) -> cl.Event:
        buffer, start = self._buffers[view.buffer], self._margin + view.offset
        return cl.enqueue_copy(self._queue, array.base_data, buffer, byte_count=array.nbytes, src_offset=start)

    def clear(self, view: View) -> cl.Event:
        """Set a flag to zero."""
        buffer, start = self._buffers[view.buffer], self._margin + view.offset
        return cl.enqueue_fill_buffer(self._queue, buffer, np.int32(0), start, 4)

    def read(self, view: View, array: np.ndarray, *, wait: bool = True) -> cl.Event | None:
        if not array.size:
            return None
        buffer, start = self._buffers[view.buffer], self._margin + view.offset
        return cl.enqueue_copy(self._queue, array, buffer, src_offset=start, is_blocking=wait)

    def poison(self) -> None:
        """Fill all but the constants with NaN."""
        for index, size in enumerate(self._sizes):
            if size and index not in self._plan.constants:
                cl.enqueue_fill_buffer(self._queue, self._buffers[index], _POISON, self._margin, size)

    def damaged(self) -> list[int]:
        """The buffers whose guard bands have been written to."""
        if not self._margin:
            raise ValueError("there are no guard bands to verify; pass guard=True")
        found, content = [], np.empty_like(_GUARD)
        for index in range(len(self._buffers)):
            for band in self._bands(index):
                self.read(band, content)
                if not np.array_equal(content, _GUARD):
                    found.append(index)
                    break
        return found

    def _map(self, view: View, like: np.ndarray, flags: int) -> tuple[Any, cl.Event]:
        buffer, start = self._buffers[view.buffer], self._margin + view.offset
        return cl.enqueue_map_buffer(self._queue, buffer, flags, start, (like.size,), like.dtype, is_blocking=False)

    def _bands(self, index: int) -> tuple[View, View]:
        return View(index, -GUARD_BYTES, GUARD_BYTES), View(index, self._sizes[index], GUARD_BYTES)
