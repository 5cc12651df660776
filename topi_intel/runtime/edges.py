"""Kernels at a model's edges: they do for a tensor on the device what `ports` does for one on the host."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..dtypes import DTYPES, FLOATS
from ..shapes.sizes import below, is_open, larger
from .devices import Device
from .plan import Block, Check, IndexRange, Kernel, Plan, Port, View
from .ports import HALF_ADVICE
from .steps import steps_of

_GROUP = 64
_FLOATS = {name: DTYPES[name].storage for name in (*FLOATS, "float64")}
_FLAG_BYTES = 4
_LOADS = {"float16": "vload_half(i, x)", "bfloat16": "as_float((uint)x[i] << 16)"}
_STORES = {
    "float16": "vstore_half_rte({}, i, y);",
    "bfloat16": "float v = {}; uint u = as_uint(v); y[i] = isnan(v) ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;",
}


@dataclass(frozen=True)
class Edges:
    """A plan whose float ports hold the caller's types, by way of kernels before and after its own."""

    plan: Plan
    """It always has steps. The model's own kernels keep their places, and the conversions follow them."""
    at_start: tuple[tuple[int, int], ...]
    """The open buffers to make before the first step, each with its size."""
    tests: tuple[tuple[tuple[Kernel, Check], ...], ...]
    """By input, what tests its indices if the host cannot."""


def _kernel(name: str, parameters: str, body: str, args: Sequence[View], **sizes: int) -> Kernel:
    """The body runs for each `i` below the size `count`."""
    doubles = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * ("double" in parameters)
    parameters += "".join(f", int {each}" for each in sizes)
    head = f"{doubles}__kernel void {name}({parameters}) {{\n  size_t i = get_global_id(0);\n"
    source, threads = f"{head}  if (i < count) {{ {body} }}\n}}\n", -(-sizes["count"] // _GROUP) * _GROUP
    return Kernel(name, source, 0, "hand-written", tuple(args), (threads,), (_GROUP,), sizes=tuple(sizes.values()))


def _conversion(source: str, target: str, count: int, *args: View) -> Kernel:
    """A third view is a flag, set where a finite value does not fit a half. `vload_half` needs no extension."""
    parameters = f"__global const {_FLOATS[source]}* x, __global {_FLOATS[target]}* y"
    value = _LOADS.get(source, "x[i]")
    body = _STORES.get(target, "y[i] = {};").format(value)
    if len(args) == 3:
        parameters += ", __global int* flag"
        body += f" if (fabs({value}) >= 65520.0f && fabs({value}) < INFINITY) *flag = 1;"
    return _kernel(f"{source}_to_{target}", parameters, body, args, count=count)


def _index_test(port: Port, allowed: IndexRange, flag: View) -> Kernel:
    dtype = np.dtype(port.stored)
    name = DTYPES[dtype.name].storage
    low = allowed.low if dtype.kind == "i" else larger(allowed.low, 0)
    body = "if (x[i] < (long)low || x[i] >= (long)high) *flag = 1;"
    parameters = f"__global const {name}* x, __global int* flag"
    return _kernel(
        "test_indices", parameters, body, (port.view, flag), count=math.prod(port.shape), low=low, high=allowed.high
    )


def with_edges(plan: Plan, device: Device) -> Edges:
    """Ports that the device cannot convert stay as they are, for the host."""
    buffers, checks = list(plan.buffers), []
    before: list[Kernel] = []
    after: list[Kernel] = []

    def new(size: int) -> View:
        buffers.append(size)
        return View(len(buffers) - 1, 0, size)

    def converted(port: Port, is_input: bool) -> Port:
        types, count = {port.dtype, port.stored}, math.prod(port.shape)
        size = count * np.dtype(port.dtype).itemsize
        able = types <= _FLOATS.keys() and ("float64" not in types or "cl_khr_fp64" in device.extensions)
        if len(types) == 1 or not able or below(device.limits.allocation, size):
            return port
        outer = new(size)
        if not is_input:
            after.append(_conversion(port.stored, port.dtype, count, port.view, outer))
        elif port.stored == "float16":
            checks.append(Check(new(_FLAG_BYTES), f"input {port.name!r} holds a value {HALF_ADVICE}"))
            before.append(_conversion(port.dtype, port.stored, count, outer, port.view, checks[-1].view))
        else:
            before.append(_conversion(port.dtype, port.stored, count, outer, port.view))
        return dataclasses.replace(port, stored=port.dtype, view=outer)

    def test(port: Port, allowed: IndexRange) -> tuple[Kernel, Check]:
        flag = new(_FLAG_BYTES)
        return _index_test(port, allowed, flag), Check(
            flag, f"{allowed.message}; input {port.name!r} holds such an index"
        )

    inputs = tuple(converted(port, True) for port in plan.inputs)
    outputs = tuple(converted(port, False) for port in plan.outputs)
    tests = tuple(tuple(test(port, allowed) for allowed in port.ranges) for port in inputs)
    first, second, kernels = len(plan.kernels), len(plan.kernels) + len(before), (*plan.kernels, *before, *after)
    # Without steps every size is known at the start. With them, only the inputs' are.
    early = {port.view.buffer for port in (*plan.inputs, *inputs)} if plan.steps else set(range(len(buffers)))
    early -= {each.input.view.buffer for each in plan.state}
    late = tuple((k.args[1].buffer, k.args[1].size) for k in after if plan.steps and is_open(k.args[1].size))
    opening, closing = [Block(first, second)] * bool(before), [Block(second, len(kernels), late)] * bool(after)
    whole = dataclasses.replace(
        plan,
        buffers=tuple(buffers),
        inputs=inputs,
        outputs=outputs,
        kernels=kernels,
        checks=(*checks, *plan.checks),
        steps=(*opening, *steps_of(plan), *closing),
    )
    return Edges(whole, tuple((n, buffers[n]) for n in sorted(early) if is_open(buffers[n])), tests)
