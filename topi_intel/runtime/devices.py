"""The OpenCL devices of this machine, and the choice of one."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import logging
import numbers
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyopencl as cl

from ..errors import Error
from ..target import EXTENSIONS, FAMILIES, KEY, MATRIX_ENGINES, Family, cpu_family
from . import opencl
from .detect import gpu_family_name, is_dg2, lacks_dpas_workaround

_INTEL = 0x8086
_SUB_GROUP_SIZES, _IP_VERSION, _DEVICE_ID, _THREADS_PER_UNIT = 0x4108, 0x4250, 0x4251, 0x4255
_USUAL_THREADS_PER_UNIT = 7
"""Of the GPUs whose drivers are too old to say."""
_LISTING = threading.Lock()


@dataclass(frozen=True)
class Limits:
    """The most that a device allows. Memory is in bytes."""

    allocation: int
    memory: int
    local_memory: int
    work_group: int
    work_items: tuple[int, ...]
    """A work-group's extent along each axis."""
    alignment: int = 128
    """A sub-buffer's offset is a multiple of this."""


@dataclass(frozen=True)
class Device:
    """An OpenCL device, as its driver describes it."""

    index: int
    name: str
    platform: str
    driver: str
    kind: str
    """`gpu`, `cpu` or `other`."""
    intel: bool
    """Whether this is an Intel GPU or Intel's CPU runtime."""
    extensions: frozenset[str] = field(repr=False)
    limits: Limits = field(repr=False)
    platform_vendor: str = field(default="", repr=False)
    compute_units: int = field(default=1, repr=False)
    sub_group_sizes: tuple[int, ...] = field(default=(), repr=False)
    """Empty where the driver does not say."""
    vector_floats: int = field(default=1, repr=False)
    shares_memory: bool = field(default=False, repr=False)
    ip_version: int | None = field(default=None, repr=False)
    device_id: int | None = field(default=None, repr=False)
    handle: Any = field(default=None, repr=False, compare=False)
    """The `pyopencl.Device`."""
    threads_per_unit: int | None = field(default=None, repr=False)
    """Hardware threads in each of an Intel GPU's compute units."""

    @property
    def has_sub_groups(self) -> bool:
        """Whether it runs Intel's sub-group instructions at the width that every family's templates use."""
        # PoCL lists the extension too, and cannot build all of it.
        listed = self.intel and "cl_intel_subgroups" in self.extensions
        return listed and set(FAMILIES[KEY].lanes) <= set(self.sub_group_sizes)

    @property
    def features(self) -> frozenset[str]:
        """Those of a family's features that it has in hardware. Kernels emulate the others."""
        listed = frozenset(feature for feature, extension in EXTENSIONS.items() if extension in self.extensions)
        return listed - {MATRIX_ENGINES} if self.dpas_hazard else listed

    @property
    def is_dg2(self) -> bool:
        return self.intel and self.kind == "gpu" and is_dg2(self.ip_version, self.device_id, self.name)

    @property
    def dpas_hazard(self) -> str | None:
        """Why its matrix engines must not be used, if so."""
        if not (self.is_dg2 and lacks_dpas_workaround(self.driver)):
            return None
        return (
            f"the matrix engines of {self.name} are not used, because driver {self.driver} lacks the workaround for "
            "an erratum that corrupts their results (Wa_18023229625); install driver 23.22 or later"
        )

    @property
    def family(self) -> Family:
        """The family that suits it, held to its own limits."""
        if not self.has_sub_groups:
            family = FAMILIES["intel/portable"]
        elif self.kind == "cpu":
            family = cpu_family(self.vector_floats, self.compute_units)
        else:
            facts = self.ip_version, self.device_id, self.name, self.features, min(self.sub_group_sizes)
            family = FAMILIES[gpu_family_name(*facts) or KEY]
            threads = self.compute_units * (self.threads_per_unit or _USUAL_THREADS_PER_UNIT)
            family = dataclasses.replace(family, threads=threads, features=family.features & self.features)
        return dataclasses.replace(
            family,
            local_memory=min(family.local_memory, self.limits.local_memory),
            work_group=min(family.work_group, self.limits.work_group),
        )

    @property
    def identity(self) -> str:
        """What tuning logs know it by. One name can cover several GPUs, or processors of either vector width."""
        if not (self.intel and self.kind == "cpu"):
            number = f" [0x{self.device_id:04x}]" if self.device_id else ""
            return self.name.removesuffix(number) + number
        width = "AVX-512" if self.vector_floats >= 16 else "AVX2" if self.vector_floats >= 8 else "SSE"
        return f"{self.name} ({width})"

    @property
    def label(self) -> str:
        """How to name it beside a figure, so that nobody takes a processor's time for a GPU's."""
        if self.kind != "cpu":
            return self.identity
        runtime = "Intel's CPU OpenCL runtime" if self.intel else f"a CPU runtime ({self.platform})"
        return f"{self.identity} through {runtime}, not a GPU"

    def report(self) -> dict[str, Any]:
        """What to record beside a measurement, as plain values for JSON."""
        names = ("index", "name", "identity", "label", "kind", "platform", "driver", "compute_units")
        return {name: getattr(self, name) for name in names} | {"target": self.family.name}


def _describe(index: int, raw: cl.Device) -> Device:
    extensions = frozenset(raw.extensions.split())
    kind = "gpu" if raw.type & cl.device_type.GPU else "cpu" if raw.type & cl.device_type.CPU else "other"
    if raw.type & cl.device_type.GPU and raw.type & cl.device_type.CPU:  # A simulator claims every type.
        kind = "other"

    def ask(extension: str, parameter: int, item: Any) -> tuple[int, ...]:
        return opencl.query(raw, parameter, item) if extension in extensions else ()

    def attribute(parameter: int) -> int | None:
        return next(iter(ask("cl_intel_device_attribute_query", parameter, ctypes.c_uint)), None)

    return Device(
        index=index,
        name=raw.name.strip(),
        platform=raw.platform.name.strip(),
        driver=raw.driver_version.strip(),
        kind=kind,
        intel=raw.vendor_id == _INTEL if kind == "gpu" else kind == "cpu" and "Intel" in raw.platform.vendor,
        extensions=extensions,
        limits=Limits(
            allocation=raw.max_mem_alloc_size,
            memory=raw.global_mem_size,
            local_memory=raw.local_mem_size,
            work_group=raw.max_work_group_size,
            work_items=tuple(raw.max_work_item_sizes),
            alignment=raw.mem_base_addr_align // 8,
        ),
        platform_vendor=raw.platform.vendor.strip(),
        compute_units=raw.max_compute_units,
        sub_group_sizes=ask("cl_intel_required_subgroup_size", _SUB_GROUP_SIZES, ctypes.c_size_t),
        vector_floats=raw.native_vector_width_float,
        shares_memory=bool(raw.host_unified_memory),
        ip_version=attribute(_IP_VERSION),
        device_id=attribute(_DEVICE_ID),
        threads_per_unit=attribute(_THREADS_PER_UNIT),
        handle=raw,
    )


@functools.cache
def _all_devices() -> tuple[Device, ...]:
    devices = tuple(_describe(index, raw) for index, raw in enumerate(opencl.raw_devices()))
    if devices and opencl.cpu_runtime() and "openvino" in sys.modules and not any(d.intel for d in devices):
        logging.getLogger("topi_intel").warning(_how_to_get_one())
    return devices


def list_devices() -> list[Device]:
    """Every OpenCL device; empty if there is none."""
    with _LISTING:
        return list(_all_devices())


def find_device(device: Device | int | str | None = None) -> Device:
    """The device with this index, or with these letters in its own or its platform's name.

    By default, and among several matches: an Intel GPU, else Intel's CPU runtime, else any.
    """
    return device if isinstance(device, Device) else choose(list_devices(), device)


def choose(devices: Sequence[Device], wanted: int | str | None) -> Device:
    """`find_device` among given devices."""
    if not devices:
        raise Error(f"no OpenCL device found. {_how_to_get_one()}")
    if wanted is None:
        matches = list(devices)
    elif isinstance(wanted, str):
        part = wanted.strip().casefold()
        # A number is an index, or, from three digits on, part of a name such as "Arc A770".
        matches = [d for d in devices if str(d.index) == part]
        if not matches and not (part.lstrip("-").isdigit() and len(part) < 3):
            matches = [d for d in devices if part in d.identity.casefold() or part in d.platform.casefold()]
            matches = matches or [d for d in devices if part == d.kind or part in d.platform_vendor.casefold()]
    elif isinstance(wanted, numbers.Integral) and not isinstance(wanted, bool):
        matches = [d for d in devices if d.index == wanted]
    else:
        raise Error(f"device must be an index or part of a name, not {wanted!r}; `topi-intel devices` lists them")
    if not matches:
        listing = "; ".join(f"{d.index}: {d.name} on {d.platform}" for d in devices)
        raise Error(f"no OpenCL device matches {wanted!r}; give an index or part of a name from: {listing}")
    return min(matches, key=lambda d: (not d.intel, d.kind != "gpu", not d.has_sub_groups, d.index))


def _how_to_get_one() -> str:
    gpu = (
        "For an Intel GPU, install its driver (on Debian 12 and Ubuntu `apt install intel-opencl-icd`, and join the "
        "group `render`; on Windows, Intel's graphics driver; docs/devices.md has more)."
    )
    if opencl.cpu_runtime() is None:
        return f'{gpu} To run on an x86 processor, install the `cpu` extra: `pip install ".[cpu]"` in a checkout.'
    if "openvino" in sys.modules:
        return (
            "Intel's CPU runtime cannot load after openvino, which brings an older TBB: "
            "call topi_intel.runtime.list_devices() before importing openvino."
        )
    return (
        f"{gpu} The `cpu` extra is installed but did not load: check that intel-cmplr-lib-rt is installed too, "
        "use topi_intel before any other OpenCL call in the process, and on Windows use a shell that is not elevated."
    )
