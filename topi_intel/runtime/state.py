"""A model's state: tensors that stay on the device from call to call."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from ..shapes import sizes
from .limits import check_allocation, check_total
from .memory import Memory
from .plan import Plan, State
from .sizing import SizeError, Values, sizer, values_reader


class _Contents(NamedTuple):
    buffers: tuple[cl.Buffer | None, ...]
    spares: tuple[cl.Buffer | None, ...]
    """Where a call leaves an output that is not computed in place. The two change roles if the call succeeds."""
    shapes: tuple[tuple[int, ...], ...] | None
    """None before the first call."""


class Store:
    """The state that a model's plans share. Each change is one assignment, so none is left half done."""

    def __init__(self, count: int) -> None:
        self.contents = _Contents((None,) * count, (None,) * count, None)

    def reset(self) -> None:
        """Start again. The buffers keep their room."""
        self.contents = self.contents._replace(shapes=None)


def growing(state: Sequence[State]) -> list[str]:
    """The open dimensions of the axes that a call lengthens. They start at zero."""
    pairs = (pair for each in state for pair in zip(each.input.shape, each.output.shape, strict=True))
    return [each.name for each in sizes.symbols_of(*(old for old, new in pairs if old != new))]


def sizes_reader(plan: Plan, store: Store) -> Callable[[Sequence[Sequence[int]]], dict[str, int]]:
    """What gives the open dimensions of a call, from its inputs' shapes and the state's."""
    read, empty = values_reader(plan.all_inputs), dict.fromkeys(growing(plan.state), 0)
    state_shapes = sizer(tuple(each.input.shape for each in plan.state))

    def first_shapes(shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
        """Each open dimension of the state either grows, or is an axis of an input."""
        axes = (zip(port.shape, shape, strict=False) for port, shape in zip(plan.inputs, shapes, strict=True))
        given = {each.name: size for own in axes for axis, size in own if (each := sizes.as_symbol(axis))}
        return state_shapes(collections.defaultdict(int, given | empty))

    def with_state(shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        try:
            return read([*shapes, *(store.contents.shapes or first_shapes(shapes))])
        except SizeError as error:
            raise SizeError(f"{error}. The inputs must fit the state, which reset() starts again") from None

    return with_state if plan.state else read


class Binding:
    """Gives one plan's kernels the buffers of a store."""

    def __init__(self, plan: Plan, store: Store, memory: Memory, queue: cl.CommandQueue) -> None:
        self._plan, self._store, self._memory, self._queue = plan, store, memory, queue
        self._next_shapes = sizer(tuple(each.output.shape for each in plan.state))
        self._bytes = sizer(
            tuple((each.input.nbytes, (each.output if each.in_place else each.input).nbytes) for each in plan.state)
        )
        self._copied = [index for index, each in enumerate(plan.state) if not each.in_place]
        self._sources = sizer(tuple(plan.state[index].output.view for index in self._copied))

    def begin(self, values: Values) -> list[Any]:
        """Make room for what a call appends. Returns what must live until the call has finished."""
        memory, contents, kept = self._memory, self._store.contents, list[Any]()
        buffers, offsets = list(contents.buffers), {"src_offset": memory.margin, "dst_offset": memory.margin}
        for index, (each, (filled, needed)) in enumerate(zip(self._plan.state, self._bytes(values), strict=True)):
            old = buffers[index]
            buffers[index] = new = self._fitting(old, max(filled, needed), each)
            if filled and contents.shapes is None:
                kept.append(cl.enqueue_fill_buffer(self._queue, new, np.uint8(0), memory.margin, filled))
            elif filled and new is not old:
                kept += [old, cl.enqueue_copy(self._queue, new, old, byte_count=filled, **offsets)]
            memory.hold(each.input.view.buffer, new)
        self._store.contents = contents._replace(buffers=tuple(buffers))
        return kept

    def end(self, values: Values) -> list[Any]:
        """Copy the outputs that were not computed in place to the spare buffers."""
        memory, spares, kept = self._memory, list(self._store.contents.spares), list[Any]()
        for index, view in zip(self._copied, self._sources(values), strict=True):
            kept.append(spares[index])
            spares[index] = spare = self._fitting(spares[index], view.size, self._plan.state[index])
            if view.size:
                offsets = {"src_offset": memory.margin + view.offset, "dst_offset": memory.margin}
                source = memory.buffers[view.buffer]
                kept.append(cl.enqueue_copy(self._queue, spare, source, byte_count=view.size, **offsets))
        self._store.contents = self._store.contents._replace(spares=tuple(spares))
        return kept

    def commit(self, values: Values) -> None:
        """The call has succeeded, so its outputs become the state."""
        buffers, spares = (list(each) for each in self._store.contents[:2])
        for index in self._copied:
            buffers[index], spares[index] = spares[index], buffers[index]
        self._store.contents = _Contents(tuple(buffers), tuple(spares), self._next_shapes(values))

    def _fitting(self, buffer: cl.Buffer | None, size: int, state: State) -> cl.Buffer:
        """The buffer if it holds so many bytes, or else a new one. One that grows gets half as much again."""
        memory, device = self._memory, self._memory.device
        held = 0 if buffer is None else buffer.size - 2 * memory.margin
        if buffer is not None and size <= held:
            return buffer
        check_allocation(size, device, f"the state {state.input.name!r}")
        check_total(memory.nbytes + size, device)
        if state.input.shape != state.output.shape and not memory.margin:
            size = min(size * 3 // 2, device.limits.allocation, max(size, device.limits.memory - memory.nbytes))
        return cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, max(size, 1) + 2 * memory.margin)
