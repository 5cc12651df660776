"""A plan's steps, carried out on a device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyopencl as cl

from .devices import Device
from .launcher import Launcher
from .memory import Memory
from .plan import Block, Copy, Plan, Read, View
from .sizing import sizer
from .steps import Walker, every_step, values_read

_MOST_COPIES = 1024
"""Every loop copies its results. After so many copies the host waits, so that a long one cannot fill the queue."""


class Uploads:
    """The inputs on the host. Each goes to the device once a step needs it, so a branch not taken costs no copy."""

    def __init__(self, memory: Memory, placed: Iterable[tuple[View, np.ndarray]], *, waiting: bool) -> None:
        self._memory, self._waiting = memory, waiting
        self._pending = {view.buffer: (view, array) for view, array in placed}
        self.events: list[Any] = []
        """Dropping a copy's event waits for the copy, so they are kept until the run has finished."""

    def supply(self, buffers: Iterable[int]) -> None:
        if self._pending and (due := [self._pending.pop(index) for index in buffers if index in self._pending]):
            self.events += self._memory.fill(due, waiting=self._waiting)

    def read(self, step: Read) -> np.ndarray:
        """From the host if it can, which needs no wait for the device."""
        if step.view.buffer in self._pending:
            return self._pending[step.view.buffer][1]
        numbers = np.empty(len(step.names), step.dtype)
        self._memory.read(step.view, numbers)
        return numbers


class Program:
    """The launchers of a plan's blocks."""

    def __init__(self, plan: Plan, programs: Mapping[str, Any], memory: Memory, device: Device) -> None:
        self._steps, self._memory, self._walker = plan.steps, memory, Walker()
        self._blocks = {
            id(step): (Launcher(plan.kernels[step.start : step.stop], programs, memory, device), sizer(step.buffers))
            for step in every_step(plan.steps)
            if isinstance(step, Block)
        }

    def run(
        self,
        queue: cl.CommandQueue,
        values: dict[str, int],
        supply: Callable[[Iterable[int]], None],
        read: Callable[[Read], np.ndarray],
    ) -> Iterator[tuple[int, list[cl.Event | None]]]:
        """Enqueue the steps, adding to `values`. Yields each block's first kernel, and its launches' events."""
        memory, copies = self._memory, 0
        for step in self._walker.walk(self._steps, values):
            if isinstance(step, Read):
                values.update(values_read(step, read(step)))
            elif isinstance(step, Copy):
                supply([step.source.buffer])
                memory.copy(queue, step.source, step.target)
                if (copies := copies + 1) % _MOST_COPIES == 0:
                    cl.CommandQueue.finish(queue)
                    memory.retired = []
            else:
                launcher, buffers = self._blocks[id(step)]
                memory.reserve(buffers(values))
                supply(launcher.buffers)
                launches = launcher.launches(values)
                yield step.start, [launch and cl.enqueue_nd_range_kernel(queue, *launch) for launch in launches]
