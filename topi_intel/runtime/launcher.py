"""A run of kernels, kept ready to launch while sizes and buffers change."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ..errors import Error
from ..shapes.sizes import is_open
from .devices import Device
from .limits import recompile_hint
from .memory import Memory
from .plan import Kernel
from .sizing import Values, sizer

Launch = tuple[cl.Kernel, tuple[int, ...], tuple[int, ...]]


def _function(kernel: Kernel, program: Any, device: Device) -> cl.Kernel:
    function = cl.Kernel(program, kernel.name)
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
    if kernel.sizes:  # pyopencl otherwise tries one type after another, which takes ten times as long.
        function.set_scalar_arg_dtypes([None] * len(kernel.args) + [np.int32] * len(kernel.sizes))
    return function


class Launcher:
    """One compiled expression gives all its kernels' numbers. Only a kernel that reads a changed one is set anew."""

    def __init__(self, kernels: Sequence[Kernel], programs: Mapping[str, Any], memory: Memory, device: Device) -> None:
        self._kernels, self._memory = kernels, memory
        self._functions = [_function(kernel, programs[kernel.source], device) for kernel in kernels]
        self.buffers = list(dict.fromkeys(view.buffer for kernel in kernels for view in kernel.args))
        numbered: dict[int, int] = {}

        def number_of(size: int) -> int:
            return numbered.setdefault(size, len(numbered))

        self._views = [
            [(view.buffer, number_of(view.offset), number_of(view.size)) for view in k.args] for k in kernels
        ]
        self._scalars = [[*map(number_of, kernel.sizes)] for kernel in kernels]
        self._ranges = [[*map(number_of, kernel.global_size or (1,))] for kernel in kernels]
        self._numbers = sizer(tuple(numbered))
        self._open = [index for size, index in numbered.items() if is_open(size)]
        self._by_number: dict[int, set[int]] = collections.defaultdict(set)
        self._by_buffer: dict[int, set[int]] = collections.defaultdict(set)
        for index, kernel in enumerate(kernels):
            parts = (view for view in kernel.args if view.offset or memory.margin)
            for size in (*kernel.sizes, *kernel.global_size, *(n for view in parts for n in (view.offset, view.size))):
                self._by_number[numbered[size]].add(index)
            for view in kernel.args:
                self._by_buffer[view.buffer].add(index)
        self._launches: list[Launch | None] = [None] * len(kernels)
        self._sub_buffers: list[list[cl.Buffer]] = [[] for _ in kernels]
        self._last: tuple[Sequence[int], int] | None = None
        """The numbers and the memory's clock when the arguments were set; None while they are being set."""

    def launches(self, values: Values) -> Sequence[Launch | None]:
        """One for each kernel; None where its range is empty, which OpenCL refuses."""
        numbers, memory, last = self._numbers(values), self._memory, self._last
        if last == (numbers, memory.clock):
            return self._launches
        self._last = None
        if last is None:
            stale = set(range(len(self._kernels)))
        else:
            stale = set().union(
                *(self._by_number[index] for index in self._open if numbers[index] != last[0][index]),
                *(self._by_buffer[index] for index in self.buffers if memory.changed[index] > last[1]),
            )
        for index in stale:
            self._set(index, numbers)
        self._last = numbers, memory.clock
        return self._launches

    def _set(self, index: int, numbers: Sequence[int]) -> None:
        extent = tuple([numbers[entry] for entry in self._ranges[index]])
        if not all(extent):
            self._launches[index] = None
            return
        memory, function = self._memory, self._functions[index]
        buffers, sub_buffers = [], []
        for buffer, offset, size in self._views[index]:
            given = memory.buffers[buffer]
            if (start := memory.margin + numbers[offset]) and numbers[size]:
                sub_buffers.append(given := given.get_sub_region(start, numbers[size]))
            buffers.append(given)
        memory.retired += self._sub_buffers[index]
        self._sub_buffers[index] = sub_buffers
        function.set_args(*buffers, *[numbers[entry] for entry in self._scalars[index]])
        self._launches[index] = function, extent, self._kernels[index].local_size or (1,)
