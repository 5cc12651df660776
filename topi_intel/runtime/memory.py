"""A plan's buffers on a device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from ..dtypes import as_bits
from ..shapes.sizes import below, is_open
from .devices import Device
from .limits import check_allocation, check_total, tensor_name
from .plan import Plan, View
from .stored import pieces_of

GUARD_BYTES = 4096
LARGE_BYTES = 1 << 15
"""From this size on, a tensor is worth mapping in place of copying."""
RECENT_CALLS = 8
"""An open buffer shrinks once so many calls in a row have needed less than half of it."""
# Both patterns read as NaN in float32 and in float16, so a stray read shows in the results.
_POISON = np.uint8(0xFF)
_GUARD = np.full(GUARD_BYTES // 2, 0x7FDE, np.uint16).view(np.uint8)


class Memory:
    """Owns every buffer: a kernel's arguments hold no reference to them."""

    def __init__(self, plan: Plan, device: Device, queue: cl.CommandQueue, *, guard: bool) -> None:
        """Buffers of open sizes stay empty until `reserve`."""
        self._plan, self._queue, self.device = plan, queue, device
        self.margin = GUARD_BYTES if guard else 0
        self._state = {each.input.view.buffer for each in plan.state}
        self._sizes = [0 if is_open(size) or n in self._state else size for n, size in enumerate(plan.buffers)]
        self._mapped = {p.view.buffer for p in plan.inputs if device.shares_memory and not below(p.nbytes, LARGE_BYTES)}
        self._own = [self._allocate(index, size) for index, size in enumerate(self._sizes)]
        self.buffers = list(self._own)
        """What kernels get: the plan's own, or those on loan."""
        self.clock, self.changed = 0, [0] * len(self._sizes)
        """The clock advances whenever one of `buffers` is replaced, and `changed` says when each last was."""
        self.retired: list[cl.Buffer] = []
        """Replaced buffers, which enqueued commands may still use. The run that replaced them keeps them."""
        self.calls, self._well_used = 0, [0] * len(self._sizes)
        self._lent: Mapping[int, cl.Buffer] = {}
        for index in plan.constants:
            offset = 0
            for piece in pieces_of(plan.constants, index):
                self.write(View(index, offset, piece.nbytes), piece)
                offset += piece.nbytes
        for index in plan.zeroed:
            cl.enqueue_fill_buffer(queue, self._own[index], np.uint8(0), self.margin, self._sizes[index]).wait()
        self._write_bands(range(len(self._sizes)))

    def _allocate(self, index: int, size: int) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR * (index in self._mapped)
        return cl.Buffer(self._queue.context, flags, max(size + 2 * self.margin, 1))  # OpenCL has no empty buffer.

    def _write_bands(self, indices: Iterable[int]) -> None:
        for index in indices if self.margin else ():
            for band in self._bands(index):
                self.write(band, _GUARD)

    @property
    def nbytes(self) -> int:
        """All that it holds on the device."""
        return sum(self._sizes)

    def reserve(self, needed: Sequence[tuple[int, int]]) -> None:
        """Have these open buffers hold so many bytes each. What they held may be lost."""
        held, unfit = self._sizes, {}
        for index, size in needed:
            if size <= held[index] <= 2 * size and not self.margin:
                self._well_used[index] = self.calls
            elif size != held[index] and (
                size > held[index] or self.margin or self.calls - self._well_used[index] >= RECENT_CALLS
            ):
                unfit[index] = size
        if not unfit:
            return
        limits = self.device.limits
        for index, size in unfit.items():
            if size > limits.allocation:
                check_allocation(size, self.device, tensor_name(self._plan, index))
        # A buffer that grows, as a cache does at each token, gets room to spare.
        roomy = {n: max(size, min(held[n] * 5 // 4, limits.allocation)) for n, size in unfit.items() if size > held[n]}
        wanted = unfit if self.margin else unfit | roomy
        if self.nbytes + sum(size - held[index] for index, size in wanted.items()) > limits.memory:
            wanted = dict(needed)
            check_total(self.nbytes + sum(size - held[index] for index, size in wanted.items()), self.device)
        for index, size in wanted.items():
            self.retired.append(self._own[index])
            self._own[index], held[index], self._well_used[index] = self._allocate(index, size), size, self.calls
            self._replace(index, self._lent.get(index, self._own[index]))
        self._write_bands(wanted)

    def _replace(self, index: int, buffer: cl.Buffer) -> None:
        self.clock += 1
        self.buffers[index], self.changed[index] = buffer, self.clock

    def hold(self, index: int, buffer: cl.Buffer) -> None:
        """Use a buffer of the model's state, until it is given another."""
        if self._own[index] is not buffer:
            self._own[index], self._sizes[index] = buffer, buffer.size - 2 * self.margin
            self._replace(index, buffer)
            self._write_bands([index])

    def recover(self) -> None:
        """Undo what an interrupted call may have left: loans, half a resize, and inputs that are still mapped."""
        self._lent, self.retired = {}, []
        for index, size in enumerate(self._plan.buffers):
            if resized := is_open(size) and index not in self._state:
                self._sizes[index] = 0
            if resized or index in self._mapped:
                self._own[index] = self._allocate(index, self._sizes[index])
            self._replace(index, self._own[index])
        self._write_bands(range(len(self._sizes)))

    def borrow(self, buffers: Mapping[int, cl.Buffer]) -> None:
        """Use these in place of the plan's own, until the next loan."""
        for index in {*self._lent, *buffers}:
            if self._lent.get(index) is not buffers.get(index):
                self._replace(index, buffers.get(index, self._own[index]))
        self._lent = buffers

    def copy(self, queue: cl.CommandQueue, source: View, target: View) -> None:
        """As the step of that name."""
        old = self.buffers[target.buffer]
        if is_open(self._plan.buffers[target.buffer]):
            self.reserve([(target.buffer, target.offset + target.size)])
        new, start = self.buffers[target.buffer], self.margin
        if new is not old and target.offset:
            cl.enqueue_copy(queue, new, old, byte_count=target.offset, src_offset=start, dst_offset=start)
        if source.size:
            offsets = {"src_offset": start + source.offset, "dst_offset": start + target.offset}
            cl.enqueue_copy(queue, new, self.buffers[source.buffer], byte_count=source.size, **offsets)

    def write(self, view: View, array: np.ndarray, *, wait: bool = True) -> cl.Event | None:
        if not array.size:
            return None
        buffer, start = self.buffers[view.buffer], self.margin + view.offset
        return cl.enqueue_copy(self._queue, buffer, as_bits(array), dst_offset=start, is_blocking=wait)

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
        buffer, start = self.buffers[view.buffer], self.margin + view.offset
        offsets = {"src_offset": array.offset, "dst_offset": start}
        return cl.enqueue_copy(self._queue, buffer, array.base_data, byte_count=array.nbytes, **offsets)

    def copy_out(self, view: View, array: Array) -> cl.Event:
        buffer, start = self.buffers[view.buffer], self.margin + view.offset
        return cl.enqueue_copy(self._queue, array.base_data, buffer, byte_count=array.nbytes, src_offset=start)

    def clear(self, view: View) -> cl.Event:
        """Set a flag to zero."""
        buffer, start = self.buffers[view.buffer], self.margin + view.offset
        return cl.enqueue_fill_buffer(self._queue, buffer, np.int32(0), start, 4)

    def read(self, view: View, array: np.ndarray, *, wait: bool = True) -> cl.Event | None:
        if not array.size:
            return None
        buffer, start = self.buffers[view.buffer], self.margin + view.offset
        return cl.enqueue_copy(self._queue, as_bits(array), buffer, src_offset=start, is_blocking=wait)

    def poison(self) -> None:
        """Fill all but the constants, the state and the padded buffers with NaN."""
        for index, size in enumerate(self._sizes):
            if size and index not in (*self._plan.constants, *self._state, *self._plan.zeroed):
                cl.enqueue_fill_buffer(self._queue, self.buffers[index], _POISON, self.margin, size)

    def damaged(self) -> list[int]:
        """The buffers whose guard bands have been written to."""
        if not self.margin:
            raise ValueError("there are no guard bands to verify; pass guard=True")
        found, content = [], np.empty_like(_GUARD)
        for index in range(len(self.buffers)):
            for band in self._bands(index):
                self.read(band, content)
                if not np.array_equal(content, _GUARD):
                    found.append(index)
                    break
        return found

    def _map(self, view: View, like: np.ndarray, flags: int) -> tuple[Any, cl.Event]:
        buffer, start = self.buffers[view.buffer], self.margin + view.offset
        return cl.enqueue_map_buffer(self._queue, buffer, flags, start, (like.size,), like.dtype, is_blocking=False)

    def _bands(self, index: int) -> tuple[View, View]:
        return View(index, -GUARD_BYTES, GUARD_BYTES), View(index, self._sizes[index], GUARD_BYTES)
