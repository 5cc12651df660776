"""A plan's buffers on a device."""

from __future__ import annotations

import numpy as np
import pyopencl as cl

from .devices import Device
from .plan import Plan, View
from .stored import pieces_of

GUARD_BYTES = 4096
# Both patterns read as NaN in float32 and in float16, so a stray read shows in the results.
_POISON = np.uint8(0xFF)
_GUARD = np.full(GUARD_BYTES // 2, 0x7FDE, np.uint16).view(np.uint8)


class Memory:
    """Owns every buffer: a kernel's arguments hold no reference to them."""

    def __init__(self, plan: Plan, device: Device, queue: cl.CommandQueue, *, guard: bool) -> None:
        self._plan, self._queue = plan, queue
        self._margin = GUARD_BYTES if guard else 0
        self._parts: dict[View, cl.Buffer] = {}
        # OpenCL has no empty buffer.
        sizes = [max(size + 2 * self._margin, 1) for size in plan.buffers]
        self._buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size) for size in sizes]
        for index in plan.constants:
            offset = 0
            for piece in pieces_of(plan.constants, index):
                self.write(View(index, offset, piece.nbytes), piece)
                offset += piece.nbytes
        if guard:
            for index in range(len(sizes)):
                for band in self._bands(index):
                    self.write(band, _GUARD)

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

    def read(self, view: View, array: np.ndarray, *, wait: bool = True) -> cl.Event | None:
        if not array.size:
            return None
        buffer, start = self._buffers[view.buffer], self._margin + view.offset
        return cl.enqueue_copy(self._queue, array, buffer, src_offset=start, is_blocking=wait)

    def poison(self) -> None:
        """Fill all but the constants with NaN."""
        for index, size in enumerate(self._plan.buffers):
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

    def _bands(self, index: int) -> tuple[View, View]:
        return View(index, -GUARD_BYTES, GUARD_BYTES), View(index, self._plan.buffers[index], GUARD_BYTES)
