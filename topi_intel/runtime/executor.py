"""Runs a plan on a device."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from ..errors import Error
from .devices import Device, find_device
from .limits import check_limits, recompile_hint
from .memory import Memory
from .opencl import context_of
from .plan import Kernel, Plan, View
from .ports import Inputs, bind, filled
from .programs import build_programs

_ZERO = np.zeros(1, np.int32)


class Executor:
    """A plan made ready: programs built, buffers made and arguments set, all once. Calls take turns.

    `poison` fills all but the constants with NaN before each run, so that a value left unwritten shows.
    `guard` surrounds each buffer with bands that `damaged_buffers` verifies.
    `cache=False` keeps programs out of the binary cache, for kernels that will run only once.
    """

    def __init__(
        self,
        plan: Plan,
        device: Device | int | str | None = None,
        *,
        poison: bool = False,
        guard: bool = False,
        cache: bool = True,
    ) -> None:
        self.plan, self.device = plan, find_device(device)
        check_limits(plan, self.device)
        self._poison = poison
        self._lock = threading.Lock()
        with self._on_device():
            self._queue = cl.CommandQueue(context_of(self.device.handle))
            programs = build_programs((kernel.source for kernel in plan.kernels), self.device, cache=cache)
            self._memory = Memory(plan, self.device, self._queue, guard=guard)
            # OpenCL refuses an empty range.
            self._active = [index for index, kernel in enumerate(plan.kernels) if all(kernel.global_size)]
            self._launches = [self._launch(plan.kernels[i], programs[plan.kernels[i].source]) for i in self._active]

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        """The outputs, in new arrays."""
        plan, memory = self.plan, self._memory
        arrays = bind(plan.inputs, inputs)
        outputs = [np.empty(port.shape, port.stored) for port in plan.outputs]
        flags = [np.empty_like(_ZERO) for _ in plan.checks]
        counts = {index: (port.count, np.empty_like(_ZERO)) for index, port in enumerate(plan.outputs) if port.count}
        with self._on_device():
            if self._poison:
                memory.poison()
            # Dropping a copy's event waits for the copy, so all are kept until the end.
            copies = [memory.write(p.view, array, wait=False) for p, array in zip(plan.inputs, arrays, strict=True)]
            copies += [memory.write(check.view, _ZERO, wait=False) for check in plan.checks]
            for launch in self._launches:
                cl.enqueue_nd_range_kernel(self._queue, *launch)
            copies += [memory.read(p.view, array, wait=False) for p, array in zip(plan.outputs, outputs, strict=True)]
            copies += [memory.read(c.view, flag, wait=False) for c, flag in zip(plan.checks, flags, strict=True)]
            copies += [memory.read(count.view, value, wait=False) for count, value in counts.values()]
            self._queue.finish()
            # A command that the driver aborted, as after a GPU reset, shows in its event and not always in `finish`.
            for copy in copies:
                if copy is not None:
                    copy.wait()
        for check, flag in zip(plan.checks, flags, strict=True):
            if flag[0]:
                raise Error(check.describe(int(flag[0])))
        for index, (count, value) in counts.items():
            outputs[index] = filled(outputs[index], count.axis, int(value[0]))
        return [array.astype(port.dtype, copy=False) for port, array in zip(plan.outputs, outputs, strict=True)]

    def times(self, repeats: int = 1) -> np.ndarray:
        """Seconds on the device, a row for each pass over the plan and a column for each launch.

        The passes work on the inputs of the last `run`, which must come first.
        """
        seconds = np.zeros((repeats, len(self.plan.kernels)))
        with self._on_device():
            # Profiling slows every launch, so it has a queue of its own.
            queue = cl.CommandQueue(self._queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            for row in seconds:
                events = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in self._launches]
                queue.finish()
                row[self._active] = [(event.profile.end - event.profile.start) * 1e-9 for event in events]
        return seconds

    def read(self, view: View, dtype: Any = np.uint8) -> np.ndarray:
        """What a view holds now, as a flat array."""
        array = np.empty(view.size // np.dtype(dtype).itemsize, dtype)
        with self._on_device():
            self._memory.read(view, array)
        return array

    def damaged_buffers(self) -> list[int]:
        """Indices of the buffers that a kernel has written before or past. Needs `guard=True`."""
        with self._on_device():
            return self._memory.damaged()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except cl.MemoryError as error:
                raise Error(f"{self.device.name} ran out of memory ({error}); use a smaller batch or image") from error
            except cl.Error as error:
                raise Error(f"OpenCL failed on {self.device.name}, driver {self.device.driver}: {error}") from error

    def _launch(self, kernel: Kernel, program: Any) -> tuple[cl.Kernel, tuple[int, ...], tuple[int, ...]]:
        function, device = cl.Kernel(program, kernel.name), self.device
        for index, view in enumerate(kernel.args):
            function.set_arg(index, self._memory.argument(view))
        # These two are known only once the driver has compiled the kernel.
        local_memory = function.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device.handle)
        if local_memory > device.limits.local_memory:
            raise Error(
                f"kernel {kernel.name} takes {local_memory:,} bytes of local memory, and {device.name} has "
                f"{device.limits.local_memory:,}; {recompile_hint(device)}"
            )
        work_group = function.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle)
        if math.prod(kernel.local_size) > work_group:
            raise Error(
                f"kernel {kernel.name} has work-groups of {kernel.local_size}, and {device.name} allows it "
                f"{work_group} work-items; {recompile_hint(device)}"
            )
        return function, kernel.global_size or (1,), kernel.local_size or (1,)
