"""A device's two ceilings, arithmetic and memory, measured with hand-written probes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..runtime import Device, Executor, Kernel, Plan, find_device
from ..runtime.plan import Port, View
from ..target import MATRIX_ENGINES

# Too few independent sums leave the pipeline idle, and too many spill. Where the best count lies depends on
# the registers (8 sub-group values with AVX2, 32 with AVX-512, 64 or more on a GPU), so several are tried.
_ACCUMULATORS = (4, 6, 12, 24)
_UNROLL = 8
_LAUNCH_SECONDS = 4e-3
_PASSES = 5
_STREAM_BYTES = 256 << 20
"""Several times the last cache of a desktop processor."""
_READS = 16
# The end of the builtin's name, the type of its sums, and the terms that it adds to each.
_ENGINES = {"float16": ("f16_matrix_mad_k16", "float", 16), "int8": ("i8_matrix_mad_k32", "int", 32)}
_CHAINS = 8


@dataclass(frozen=True)
class Roofline:
    """The most that a device was seen to do."""

    peak_gflops: float
    """float32, a multiply-add counting as two."""
    bandwidth_gbs: float
    """Reading from main memory. A kernel whose data is in a cache can pass it."""
    engine_float16_gflops: float | None = None
    engine_int8_gops: float | None = None
    """The matrix engines' peaks, on a device that has them."""

    def peak_of(self, kernel: Kernel) -> float:
        """The peak of the units that do a kernel's arithmetic."""
        peaks = {"float16": self.engine_float16_gflops, "int8": self.engine_int8_gops}
        used = (peaks[dtype] for dtype, (builtin, *_) in _ENGINES.items() if builtin in kernel.source)
        return next(used, None) or self.peak_gflops

    def ceiling(self, flops_per_byte: float) -> float:
        """The GFLOP/s allowed to a kernel of this intensity."""
        return min(self.peak_gflops, flops_per_byte * self.bandwidth_gbs)


def measure_roofline(device: Device | int | str | None = None) -> Roofline:
    """Probe a device, once a process. Other work on it lowers both figures."""
    return _measure(find_device(device))


@functools.cache
def _measure(device: Device) -> Roofline:
    engines = [_engine_peak(device, dtype) / 1e9 for dtype in _ENGINES if MATRIX_ENGINES in device.family.features]
    return Roofline(_peak(device) / 1e9, _bandwidth(device) / 1e9, *engines)


def _group(device: Device) -> int:
    return min(64, device.limits.work_group)


def _vector(scalar: str, width: int) -> str:
    return scalar if width == 1 else f"{scalar}{width}"


def _multiply_adds(name: str, device: Device, accumulators: int, width: int) -> str:
    value, sums = _vector("float", width), [f"s{n}" for n in range(accumulators)]
    # Elsewhere fma() can be a call into a library, while the plain expression is contracted.
    step = "{0} = fma({0}, a, b);" if device.intel and width == 1 else "{0} = {0} * a + b;"
    attribute = (
        f"__attribute__((intel_reqd_sub_group_size({max(device.family.lanes)})))" if device.has_sub_groups else ""
    )
    # Every element starts from a value of its own, or the compiler would compute one and copy it.
    elements = ", ".join(f"{n}.0f" for n in range(width))
    return f"""
{attribute} __kernel void {name}(__global const float* settings, __global {value}* out) {{
    const float a = settings[1], b = settings[2];
    const int rounds = (int)settings[0] / {accumulators * width};
    const {value} start = ({value})({elements}) + (float)get_global_id(0);
    {" ".join(f"{value} {s} = start + {n}.5f;" for n, s in enumerate(sums))}
    for (int round = 0; round < rounds; round++) {{ {" ".join(step.format(s) for s in sums) * _UNROLL} }}
    out[get_global_id(0)] = {" + ".join(sums)};
}}"""


def _peak(device: Device) -> float:
    """Operations a second, by the best of the probes."""
    # Without sub-groups, a processor's vector units are reached through vector types.
    width = device.vector_floats if device.kind == "cpu" and not device.has_sub_groups else 1
    names = {f"peak{count}": count for count in _ACCUMULATORS}
    source = "".join(_multiply_adds(name, device, count, width) for name, count in names.items())
    # Steps stay a multiple of every count, so that all the probes do the same work.
    steps = int(np.lcm.reduce(_ACCUMULATORS)) * width
    return 2 * _UNROLL * _steps_a_second(device, source, list(names), 4 * width, steps)


def _steps_a_second(device: Device, source: str, names: Sequence[str], result: int, steps: int) -> float:
    """Over all work-items, by the fastest kernel. Each takes its steps from `settings`, and writes `result` bytes."""
    items = device.compute_units * _group(device) * 16
    settings, out = View(0, 0, 12), View(1, 0, result * items)
    kernels = tuple(
        Kernel(name, source, 0, "hand-written", (settings, out), (items,), (_group(device),)) for name in names
    )
    port = Port("settings", (3,), "float32", "float32", settings)
    executor = Executor(Plan("probe", (), (settings.size, out.size), {}, (port,), (), kernels), device)
    while True:
        executor.run([np.array([steps, 0.5, 1], np.float32)])
        if executor.times(2).min() >= _LAUNCH_SECONDS or steps > 1 << 22:
            return float(steps * items / executor.times(_PASSES).min())
        steps *= 2


def engine_probe(dtype: str, lanes: int) -> str:
    """A kernel whose step is one `dpas` on each of several sums."""
    (ending, scalar, _), rows, sums = _ENGINES[dtype], "int8" if lanes == 8 else "short8", range(_CHAINS)
    builtin = f"intel_sub_group_{ending.partition('_')[0]}_{ending}"
    return f"""
{scalar}8 __attribute__((overloadable)) {builtin}({rows}, int8, {scalar}8);
__attribute__((intel_reqd_sub_group_size({lanes})))
__kernel void engines(__global const float* settings, __global {scalar}8* out) {{
    const int item = get_global_id(0), steps = (int)settings[0];
    const int8 b = (int8)(1, 2, 3, 4, 5, 6, 7, 8) * item & 0x23ff23ff;
    const {rows} a = convert_{rows}(b & 0x23ff);
    {" ".join(f"{scalar}8 s{n} = convert_{scalar}8(b + {n});" for n in sums)}
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {{
        {" ".join(f"s{n} = {builtin}(a, b, s{n});" for n in sums)}
    }}
    out[item] = {" + ".join(f"s{n}" for n in sums)};
}}"""


def _engine_peak(device: Device, dtype: str) -> float:
    """Operations a second. In each `dpas`, a work-item adds to 8 sums."""
    source = engine_probe(dtype, min(device.family.lanes))
    return 2 * _CHAINS * 8 * _ENGINES[dtype][2] * _steps_a_second(device, source, ["engines"], 32, 1)


def _reads(name: str, width: int) -> str:
    value = _vector("uint", width)
    return f"""
__kernel void {name}(__global {value}* data) {{
    __global {value}* mine = data + get_group_id(0) * get_local_size(0) * {_READS} + get_local_id(0);
    {value} sum = 0;
    {" ".join(f"sum += mine[{n} * get_local_size(0)];" for n in range(_READS))}
    if ({"sum == 1" if width == 1 else "any(sum == 1)"}) *mine = sum;
}}"""


# Equal words would be compressed by a GPU, and untouched pages are all one page on a processor.
_SCATTER = "__kernel void scatter(__global uint* data) { data[get_global_id(0)] = get_global_id(0) * 2654435761u; }"


def _bandwidth(device: Device) -> float:
    """Bytes a second, by the best of the probes."""
    size = 1 << (min(_STREAM_BYTES, device.limits.allocation, device.limits.memory // 8).bit_length() - 1)
    data, group, widths = (View(0, 0, size),), (min(256, device.limits.work_group),), (1, 4, 16)
    source = _SCATTER + "".join(_reads(f"read{width}", width) for width in widths)
    kernels = [Kernel("scatter", source, 0, "hand-written", data, (size // 4,), group)]
    kernels += [Kernel(f"read{w}", source, 0, "hand-written", data, (size // (4 * w * _READS),), group) for w in widths]
    executor = Executor(Plan("probe", (), (size,), {}, (), (), tuple(kernels)), device)
    return float(size / executor.times(2)[:, 1:].min())
