"""A launch's estimated time: a gap, and then the longest of five lower bounds."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import Error
from ...runtime import Device
from ...runtime.launches import Launch
from ...support.text import table
from ...target import L1_BYTES, L2_BYTES, Gpu, gpu_of
from .. import ocloc
from .thread import CACHE_LINE, Dispatch, trace

# Assumptions, until a GPU's report replaces them.
GAP_MICROSECONDS = 2.0
_MEMORY_NANOSECONDS = 250
_L2_SHARE = 0.7
"""Of L2, for data that stays there from one launch or call to the next."""

_REGISTER_BYTES = {"intel/xe-lpg": 32, "intel/xe-hpg": 32, "intel/xe2": 64, "intel/xe3": 64}
"""The families that are covered. Earlier ones have other messages, and Gen9 has no scoreboard marks."""
_ENGINE_REGISTERS = 1024
_SHARING_STEPS = 6000
"""Instructions over which threads are compared, to see which cache lines they share."""
_NAME_WIDTH = 48


@dataclass(frozen=True)
class LaunchEstimate:
    """One launch. Its times are estimates, in microseconds."""

    name: str
    threads: int
    gpu_threads: int
    """How many of this kernel's threads the GPU holds at once."""
    waits: int
    """A thread's trips to L2 or memory that follow one another."""
    l2_bytes: int
    bounds: dict[str, float]
    """By `latency`, `issue`, `L1`, `L2` and `memory`."""
    guessed: bool
    """Whether a loop's trip count could not be worked out, so that the figures may be far off."""

    @property
    def bound(self) -> str:
        """The longest."""
        return max(self.bounds, key=self.bounds.__getitem__)

    @property
    def microseconds(self) -> float:
        """Without the gap before it, as a driver's profile would give it."""
        return self.bounds[self.bound]

    def to_json(self) -> dict[str, Any]:
        counts = {name: value for name, value in vars(self).items() if name != "bounds"}
        return counts | {"bound": self.bound, "estimated_bounds_us": self.bounds, "estimated_us": self.microseconds}


@dataclass(frozen=True)
class Estimate:
    """A call's launches on one GPU. Printing it gives a table."""

    gpu: Gpu
    launches: tuple[LaunchEstimate, ...]

    @property
    def microseconds(self) -> float:
        """Of all launches, with their gaps."""
        return sum(launch.microseconds + GAP_MICROSECONDS for launch in self.launches)

    def to_json(self) -> dict[str, Any]:
        return {
            "gpu": dataclasses.asdict(self.gpu),
            "assumed_gap_us": GAP_MICROSECONDS,
            "estimated_us": self.microseconds,
            "launches": [launch.to_json() for launch in self.launches],
        }

    def __str__(self) -> str:
        rows, parts = [], collections.defaultdict(float, {"launch gaps": GAP_MICROSECONDS * len(self.launches)})
        for index, each in enumerate(self.launches):
            counts = each.threads, each.gpu_threads, each.waits, f"{each.l2_bytes / 1e6:.2f}"
            time = f"{each.microseconds:.1f}" + "?" * each.guessed
            rows.append([index, each.name[:_NAME_WIDTH], *counts, each.bound, time])
            parts[each.bound] += each.microseconds
        header = ["#", "launch", "threads", "GPU holds", "waits", "L2 MB", "bound", "estimated us"]
        shares = ", ".join(f"{name} {time:.0f}" for name, time in sorted(parts.items(), key=lambda part: -part[1]))
        lines = [
            table(header, rows, "><>>>><>"),
            f"estimate for {self.gpu.name}: {self.microseconds:.0f} us in {len(rows)} launches ({shares})",
            "This is a floor worked out from the assembly, not a measurement: real times are longer.",
        ]
        if any(each.guessed for each in self.launches):
            lines.append("?: a loop's trip count depends on the data or is too great to follow, so it may be far off.")
        return "\n".join(lines)


def why_no_estimate(gpu: Gpu | None) -> str | None:
    if gpu is None or gpu.family not in _REGISTER_BYTES:
        return "only Meteor Lake, Arc and later GPUs are covered"
    return None


def _distinct_share(dispatch: Dispatch, group: int) -> float:
    """Of the cache lines that a work-group's threads read, the share that L2 must supply; L1 has the others.

    Each bit of a thread's number that leaves a line the same doubles that line's readers.
    """
    if group == 1 or not (lines := trace(dispatch, 0, _SHARING_STEPS).lines):
        return 1.0
    others = [trace(dispatch, 1 << bit, _SHARING_STEPS).lines for bit in range((group - 1).bit_length())]
    return sum(1 / min(group, 2 ** sum(line in other for other in others)) for line in lines) / len(lines)


def _bound(launch: Launch, binary: ocloc.Binary, gpu: Gpu, cold: dict[int, int]) -> LaunchEstimate:
    """`cold` has the bytes of each argument that comes from memory."""
    scalars = [each if isinstance(each, int) else None for each in launch.arguments]
    memory_clocks = int(_MEMORY_NANOSECONDS * gpu.ghz)
    dispatch = Dispatch(binary, _REGISTER_BYTES[gpu.family], scalars, launch.local_size, cold, memory_clocks)
    one = trace(dispatch)

    group = math.ceil(math.prod(launch.local_size) / binary.simd)
    groups = math.prod(launch.global_size) // math.prod(launch.local_size)
    on_core = math.ceil(groups / gpu.cores) * group
    on_engine = math.ceil(on_core / gpu.engines)
    resident = min(gpu.engine_threads, _ENGINE_REGISTERS // binary.registers)
    moved = one.loaded + one.stored
    through_l2 = len(one.lines) * CACHE_LINE * _distinct_share(dispatch, group) + one.stored
    clocks = {
        "latency": one.clocks * max(1, on_engine / resident),
        "issue": max(one.busy.values(), default=0) * on_engine,
        "L1": moved * on_core / L1_BYTES,
        "L2": through_l2 * on_core / L2_BYTES,
    }
    bounds = {name: count / gpu.ghz / 1e3 for name, count in clocks.items()}
    bounds["memory"] = min(sum(cold.values()), moved * groups * group) / gpu.memory_gbs / 1e3
    threads, held = groups * group, gpu.cores * gpu.engines * resident
    return LaunchEstimate(launch.name, threads, held, one.waits, int(through_l2 * threads), bounds, one.guessed)


def estimate(launches: Sequence[Launch], gpu: Gpu, cached: Collection[str] | None = None) -> Estimate:
    """The estimate for `Model.launches`. `cached` are the kinds of buffer that are in L2, where they fit.

    By default those are the temporaries, and the weights if all of them fit together.
    """
    if reason := why_no_estimate(gpu):
        raise Error(f"there is no estimate for {gpu.name}: {reason}")
    compiler, room = ocloc.find(gpu.chip), gpu.l2_mb * 1e6 * _L2_SHARE
    binaries = ocloc.binaries((launch.source for launch in launches), compiler)
    if any(binary.payload is None for binary in binaries.values()):
        raise Error(f"an estimate needs a current compiler, not {compiler.name}; docs/gpus.md says how to get one")
    buffers = [{n: a for n, a in enumerate(launch.arguments) if not isinstance(a, int)} for launch in launches]
    if cached is None:
        weights = sum(each.nbytes for own in buffers for each in own.values() if each.kind == "weight")
        cached = ("temporary", "weight") if weights <= room else ("temporary",)

    known: dict[Any, LaunchEstimate] = {}
    results = []
    for launch, own in zip(launches, buffers, strict=True):
        key = launch.source, launch.global_size, launch.arguments
        if key not in known:
            cold = {n: each.nbytes for n, each in own.items() if each.kind not in cached or each.nbytes > room}
            known[key] = _bound(launch, binaries[launch.source], gpu, cold)
        results.append(known[key])
    return Estimate(gpu, tuple(results))


def estimate_on(device: Device, launches: Sequence[Launch], cached: Collection[str] | None = None) -> Estimate:
    """As `estimate`, to stand beside times measured on a device. An `Error` says why there is none."""
    gpu = gpu_of(device.family) if device.kind == "gpu" else None
    if gpu is None:
        raise Error(f"there is no estimate for {device.name}: {why_no_estimate(gpu)}")
    if gpu.threads != device.family.threads:
        cores = max(1, device.compute_units // gpu.engines)
        gpu = dataclasses.replace(gpu, name=f"{gpu.name} with {cores} cores", cores=cores)
    return estimate(launches, gpu, cached)
