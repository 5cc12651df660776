"""Whether a plan fits a device."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings

from ..errors import Error
from ..shapes.sizes import bounds, is_open
from ..target import EXTENSIONS, MATRIX_ENGINES
from .devices import Device
from .plan import Kernel, Plan

_SMALLER = "use a smaller batch or image, or another device"
_HAS_DPAS = f"defined({EXTENSIONS[MATRIX_ENGINES]})"
"""The test by which a kernel's source chooses between `dpas` and its emulation."""
_DG2_LANES = 8


def size_text(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size:,} bytes"


def recompile_hint(device: Device) -> str:
    return f"compile the model for this device (target {device.family.name}), or choose another device"


def check_allocation(size: int, device: Device, what: str = "a tensor") -> None:
    """Refuse one buffer of `size` bytes that the device cannot make. Needs no plan, so it can come early."""
    if size > device.limits.allocation:
        raise Error(
            f"{what} takes {size_text(size)}, past the allocation limit of {device.name}, "
            f"{size_text(device.limits.allocation)}; {_SMALLER}"
        )


def _sub_group_sizes(plan: Plan) -> set[int]:
    sources = {kernel.source for kernel in plan.kernels}
    return {int(size) for source in sources for size in re.findall(r"intel_reqd_sub_group_size\((\d+)\)", source)}


def _dpas_hazard(kernel: Kernel, device: Device) -> str | None:
    if not (device.is_dg2 and _HAS_DPAS in kernel.source):
        return None
    # Earlier releases made such kernels. Work-groups of one thread pair up with each other, if their count is even.
    threads, groups = math.prod(kernel.local_size) // _DG2_LANES, kernel.global_size[0] // kernel.local_size[0]
    if threads % 2 and (threads > 1 or is_open(groups) or groups % 2) and not device.dpas_hazard:
        return f"the matrix engines of {device.name} are not used in work-groups with an odd count of threads"
    return device.dpas_hazard


def without_unsafe_dpas(plan: Plan, device: Device) -> Plan:
    """The plan with `dpas` emulated wherever this device could get it wrong."""
    kernels = tuple(
        dataclasses.replace(kernel, source=kernel.source.replace(_HAS_DPAS, "0"))
        if _dpas_hazard(kernel, device)
        else kernel
        for kernel in plan.kernels
    )
    return dataclasses.replace(plan, kernels=kernels)


def check_total(size: int, device: Device) -> None:
    """Refuse buffers of `size` bytes in all that the device cannot hold."""
    if size > device.limits.memory:
        raise Error(
            f"the model takes {size_text(size)} of memory, and {device.name} has "
            f"{size_text(device.limits.memory)}; {_SMALLER}"
        )


def tensor_name(plan: Plan, buffer: int) -> str:
    """What a message calls a buffer."""
    names = (f"tensor {port.name!r}" for port in (*plan.inputs, *plan.outputs) if port.view.buffer == buffer)
    return next(names, "a tensor")


def check_memory(plan: Plan, device: Device) -> None:
    """Refuse buffers that the device cannot hold. Open ones count at their least."""
    buffers = [int(max(bounds(size)[0], 0)) if is_open(size) else size for size in plan.buffers]
    for index, size in enumerate(buffers):
        if size > device.limits.allocation:
            check_allocation(size, device, tensor_name(plan, index))
    check_total(sum(buffers), device)


def check_limits(plan: Plan, device: Device) -> None:
    """Raise an `Error` if the device lacks an extension, the memory or the work-group size that the plan needs."""
    limits = device.limits
    if missing := [name for name in plan.extensions if name not in device.extensions]:
        precision = '; a float32 model at precision "float32" needs no cl_khr_fp16' * ("cl_khr_fp16" in missing)
        raise Error(
            f"the model was compiled for {plan.target} and needs {', '.join(missing)}, which {device.name} lacks; "
            f"{recompile_hint(device)}{precision}"
        )
    for lanes in sorted(_sub_group_sizes(plan) - set(device.sub_group_sizes)):
        raise Error(f"the model needs sub-groups of {lanes}, which {device.name} lacks; {recompile_hint(device)}")

    for hazard in {_dpas_hazard(kernel, device) for kernel in plan.kernels} - {None}:
        warnings.warn(f"{hazard}. This model emulates them, slowly; {recompile_hint(device)}", stacklevel=1)

    check_memory(plan, device)
    for kernel in plan.kernels:
        too_long = any(extent > most for extent, most in zip(kernel.local_size, limits.work_items, strict=False))
        if too_long or math.prod(kernel.local_size) > limits.work_group:
            raise Error(
                f"kernel {kernel.name} has work-groups of {kernel.local_size}, and {device.name} allows "
                f"{limits.work_group} work-items, at most {limits.work_items} by axis; {recompile_hint(device)}"
            )
        if any(view.size and view.offset % limits.alignment for view in kernel.args):
            raise Error(
                f"kernel {kernel.name} uses part of a buffer that is not aligned to the {limits.alignment} bytes "
                f"that {device.name} asks for; choose another device"
            )
