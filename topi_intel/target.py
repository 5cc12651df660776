"""The device families that kernels are compiled for, and their facts. Importing this loads no TVM."""

from __future__ import annotations

import dataclasses
import functools
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .errors import Error

if TYPE_CHECKING:
    from tvm.target import Target

KEY = "intel_graphics"

MATRIX_ENGINES = "matrix_engines"
"""A feature: XMX, which multiplies tiles of float16 or bytes in one instruction, `dpas`."""
BLOCK_2D = "block_2d"
"""A feature: block reads of a rectangle, which give zeros outside their surface."""
EXTENSIONS = {
    MATRIX_ENGINES: "cl_intel_subgroup_matrix_multiply_accumulate",
    BLOCK_2D: "cl_intel_subgroup_2d_block_io",
}
"""The OpenCL extension behind each feature."""

_AVX2, _AVX512 = 8, 16
"""Floats in a vector register."""


@dataclass(frozen=True)
class Family:
    """What schedules need to know about a kind of device."""

    name: str
    table: str
    """The file in schedules/ that holds its hand-written choices, without the suffix."""
    registers: int
    """32-bit values that one lane can keep in registers, addresses included."""
    threads: int
    """Sub-groups that run at once: on the device in use, else on a typical one."""
    flops_per_byte: float
    """Peak float32 operations in the time that one byte takes to arrive from memory."""
    local_memory: int = 64 * 1024
    work_group: int = 256
    sub_groups: bool = True
    gpu: bool = True
    message: int = 128
    """Most bytes that one block-read message brings."""
    lanes: tuple[int, ...] = (16,)
    """The sub-group sizes that templates may use. The matrix engines take the smallest."""
    features: frozenset[str] = frozenset()
    """What it has that a template may require."""
    large_registers: bool = False
    """Whether a kernel may take twice the registers, and run with half the threads."""
    variable_registers: bool = False
    """Whether its compiler sizes each kernel's registers by itself, which keeps more threads than doubling them."""
    flops_per_refetched_byte: float = 0
    """As `flops_per_byte`, from a last cache that is too slow for arithmetic to hide it."""
    flops_per_launch: float = 0
    """Peak operations in the time between two launches. Those of a GPU in `GPUS` follow from its clock."""
    flops_per_stored_byte: float = 0
    """As `flops_per_byte`, for what one launch stores and the next reads, beyond what their own costs count."""
    gpu_name: str = ""
    """The key in `GPUS`, where the target names one GPU of the family."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "lanes", tuple(self.lanes))
        object.__setattr__(self, "features", frozenset(self.features))

    @property
    def target(self) -> str:
        """The name from which `family_of` finds it."""
        return self.gpu_name or self.name

    def to_json(self) -> dict[str, Any]:
        """Plain values, from which `Family(**values)` makes it again."""
        return vars(self) | {"features": sorted(self.features)}

    def widest_block(self, size: int, lanes: int | None = None) -> int:
        """Most values of `size` bytes that a lane moves in one block read; by default in the widest sub-group.

        A GPU's compiler cuts a longer read into messages, at a cost in instructions and in registers that must be
        neighbours. The CPU runtime builds wide reads from permutes.
        """
        return max(1, min(8, self.message // ((lanes or max(self.lanes)) * size))) if self.gpu else 1


# 128 registers of 32 bytes (64 on Xe2) are 64 (128) floats a lane. Threads are execution units times the
# threads of each, for a common part: UHD 630, Iris Xe, Meteor Lake H, Arc A380, Arc 140V and Panther Lake H.
_XE_HPG = Family(
    "intel/xe-hpg",
    "xe-hpg",
    registers=64,
    threads=128 * 8,
    flops_per_byte=25,
    message=256,
    lanes=(8, 16),
    features=frozenset({MATRIX_ENGINES}),
    large_registers=True,
)
_XE2 = Family(
    "intel/xe2",
    "xe2",
    registers=128,
    threads=64 * 8,
    flops_per_byte=30,
    message=256,
    features=frozenset({MATRIX_ENGINES, BLOCK_2D}),
    large_registers=True,
)
# The waits are those of a Xeon, which loses more by a wrong choice than an EPYC with its faster caches.
_CPU = Family(
    "intel/cpu",
    "cpu-avx512",
    registers=32,
    threads=2,
    flops_per_byte=10,
    local_memory=256 * 1024,
    gpu=False,
    flops_per_refetched_byte=3.5,
    flops_per_launch=3.5e6,
    flops_per_stored_byte=22,
)
FAMILIES = {
    family.name: family
    for family in (
        Family(KEY, "generic", registers=64, threads=96 * 7, flops_per_byte=30),
        Family("intel/gen9", "gen9", registers=64, threads=24 * 7, flops_per_byte=15),
        Family("intel/xe-lp", "xe-lp", registers=64, threads=96 * 7, flops_per_byte=30),
        Family("intel/xe-lpg", "xe-lpg", registers=64, threads=128 * 8, flops_per_byte=40, message=256),
        _XE_HPG,
        _XE2,
        dataclasses.replace(
            _XE2, name="intel/xe3", table="xe3", threads=96 * 10, flops_per_byte=50, variable_registers=True
        ),
        _CPU,
        Family(
            "intel/portable",
            "portable",
            registers=64,
            threads=256,
            flops_per_byte=20,
            local_memory=16 * 1024,
            work_group=128,
            sub_groups=False,
        ),
    )
}


@dataclass(frozen=True)
class Gpu:
    """One product, by Intel's published specifications."""

    name: str
    family: str
    chip: str
    """As ocloc names it."""
    cores: int
    """Xe-cores; sub-slices before Xe-HPG. Each has its own L1 cache."""
    engines: int
    """Vector engines in a core."""
    ghz: float
    memory_gbs: float
    """What kernels can reach: 80 to 90% of the peak on a card, and about 75% where the processor shares the memory."""
    l2_mb: float
    engine_threads: int = 8
    """Threads that an engine holds, with the fewest registers."""

    @property
    def threads(self) -> int:
        return self.cores * self.engines * self.engine_threads


L1_BYTES, L2_BYTES = 256, 64
"""What a core is assumed to get from each cache in a clock."""

GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("intel/uhd-630", "intel/gen9", "skl", 3, 8, 1.15, 32, 0.75, engine_threads=7),
        Gpu("intel/iris-xe", "intel/xe-lp", "tgllp", 6, 16, 1.3, 51, 3.75, engine_threads=7),
        Gpu("intel/meteor-lake", "intel/xe-lpg", "mtl-h", 8, 16, 2.25, 90, 4),
        Gpu("intel/arc-a770", "intel/xe-hpg", "dg2-g10", 32, 16, 2.4, 420, 16),
        Gpu("intel/arc-a750", "intel/xe-hpg", "dg2-g10", 28, 16, 2.4, 460, 16),
        Gpu("intel/arc-a380", "intel/xe-hpg", "dg2-g10", 8, 16, 2.45, 167, 4),
        Gpu("intel/arc-140t", "intel/xe-hpg", "arl-h", 8, 16, 2.35, 100, 8),
        Gpu("intel/arc-b580", "intel/xe2", "bmg", 20, 8, 2.85, 410, 18),
        Gpu("intel/arc-b570", "intel/xe2", "bmg", 18, 8, 2.75, 342, 13.5),
        Gpu("intel/arc-140v", "intel/xe2", "lnl-m", 8, 8, 1.95, 100, 8),
        Gpu("intel/arc-130v", "intel/xe2", "lnl-m", 7, 8, 1.85, 100, 8),
        Gpu("intel/arc-b390", "intel/xe3", "ptl", 12, 8, 2.5, 115, 16, engine_threads=10),
    )
}
TARGETS = FAMILIES | {
    name: dataclasses.replace(FAMILIES[gpu.family], threads=gpu.threads, gpu_name=name) for name, gpu in GPUS.items()
}
"""Every name that a target may have. A GPU's is its family with its own threads, as a compile on that GPU gets."""


def gpu_of(family: Family) -> Gpu | None:
    """The GPU that a target names, else its family's with as many threads, else its family's first, if it has one."""
    own = [gpu for gpu in GPUS.values() if gpu.family == ("intel/xe-lp" if family.name == KEY else family.name)]
    return min(own, key=lambda gpu: (gpu.name != family.gpu_name, gpu.threads != family.threads), default=None)


def cpu_family(vector_floats: int, cores: int = _CPU.threads) -> Family:
    """`intel/cpu` on a processor whose vector registers hold this many floats."""
    if vector_floats >= _AVX512:
        return dataclasses.replace(_CPU, threads=cores)
    # AVX2 has 16 registers, and a sub-group's value takes two.
    return dataclasses.replace(
        _CPU, table="cpu-avx2", registers=8, threads=cores, flops_per_byte=5, flops_per_refetched_byte=0
    )


@functools.cache
def _host_vector_floats() -> int:
    try:
        from numpy._core._multiarray_umath import __cpu_features__
    except ImportError:
        return _AVX2
    return _AVX512 if __cpu_features__.get("AVX512F") else _AVX2


def _host_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def family_of(target: str | Family | Target) -> Family:
    """The family that a target names. `intel/cpu` describes this machine's processor."""
    if isinstance(target, Family):
        return target
    name = target
    if not isinstance(target, str) and KEY in getattr(target, "keys", ()):
        name = str(target.attrs.get("model", KEY))
    if not isinstance(name, str) or name not in TARGETS:
        raise Error(f"unknown target {str(target)!r}; choose one of {', '.join(TARGETS)}")
    return cpu_family(_host_vector_floats(), _host_cores()) if name == _CPU.name else TARGETS[name]


def tvm_config(family: Family) -> dict[str, Any]:
    """The family as a TVM target. TVM drops tags and refuses new attributes, so `model` carries the name."""
    return {
        "kind": "opencl",
        "device": KEY,
        "model": family.target,
        "keys": [KEY, "opencl", "gpu"],
        "thread_warp_size": max(family.lanes) if family.sub_groups else 1,
        "max_num_threads": family.work_group,
        "max_threads_per_block": family.work_group,
        "max_shared_memory_per_block": family.local_memory,
    }
