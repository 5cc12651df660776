"""What a builder process does: from a config to a plan, and from sources to binaries in the cache."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from .. import api, registry
from ..analysis import gpu_compiler
from ..choices import Chooser
from ..kernels.base import Config
from ..runtime import Device, Kernel, Plan, find_device, opencl
from ..runtime.programs import build_programs
from ..support.processes import Failure
from ..target import Family
from ..workloads import Workload
from .running import compiles_at_launch, inputs_of

_SPILL_SIZE = 0x4109


def prepare(additions: Sequence[Any]) -> None:
    """Make a new process know the user's operators. It thereby imports TVM before its first job is on the clock."""
    registry.adopt(additions)


def lower(workload: Workload, config: Config, family: Family) -> Plan:
    """A candidate on plain arrays, with the weights of `inputs_of` packed as a constant."""
    try:
        chooser = Chooser(family, given={workload: config})
        return api.workload_plan(workload, chooser, weights=inputs_of(workload))
    except Exception as error:
        raise Failure("build", f"{type(error).__name__}: {error}") from error


def spilled_bytes(function: cl.Kernel, device: Device) -> int | None:
    """What an Intel GPU's driver says of a kernel; None if it is no such driver or does not answer."""
    if not (device.intel and device.kind == "gpu"):
        return None
    size, pointer = ctypes.c_uint64(), ctypes.c_void_p
    handles = pointer(function.int_ptr), pointer(device.handle.int_ptr)
    room = ctypes.c_size_t(ctypes.sizeof(size))
    status = opencl.loader().clGetKernelWorkGroupInfo(*handles, _SPILL_SIZE, room, ctypes.byref(size), None)
    return None if status else size.value


def build(index: int, kernels: Sequence[tuple[str, str]], family: Family | None) -> None:
    """Leave the binaries of (name, source) pairs in the cache. Given a GPU family, refuse a kernel that spills."""
    device = find_device(index)
    try:
        programs = build_programs([source for _, source in kernels], device, cache=not compiles_at_launch(device))
    except Exception as error:
        raise Failure("build", str(error)) from error
    if family is None or not family.gpu:
        return
    for name, source in kernels:
        spills = spilled_bytes(cl.Kernel(programs[source], name), device)
        if spills is None or family.name != device.family.name:
            spills = spills or gpu_compiler.spills(source, family)
        if spills:
            raise Failure("spill", f"{name} spills registers on {family.name}")


def finish(index: int, kernels: Sequence[Kernel]) -> None:
    """Launch kernels on zeros, where the driver compiles only then. The runner would compile them one at a time."""
    device = find_device(index)
    if not compiles_at_launch(device):
        return
    queue = cl.CommandQueue(opencl.context_of(device.handle))
    for kernel in (kernel for kernel in kernels if all(kernel.global_size)):
        program = build_programs([kernel.source], device, cache=False)[kernel.source]
        zeros = (np.zeros(max(view.size, 1), np.uint8) for view in kernel.args)
        buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=each) for each in zeros]
        function = cl.Kernel(program, kernel.name)
        function.set_args(*buffers, *map(np.int32, kernel.sizes))
        cl.enqueue_nd_range_kernel(queue, function, kernel.global_size or (1,), kernel.local_size or (1,)).wait()
