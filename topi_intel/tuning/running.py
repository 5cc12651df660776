"""What the runner process does: check plans, and time them. It imports no TVM."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..dtypes import kind_of
from ..runtime import Device, Executor, Kernel, Plan, find_device, ports
from ..runtime.launches import Launch
from ..runtime.plan import View
from ..support.processes import Failure
from ..target import Family, family_of
from ..workloads import Composite, Elementwise, Workload

GAP_SECONDS = 2e-6
"""Between two launches, at least. Their own times leave it out, and a composite in one kernel saves it."""
_HOPELESS = 1.5
"""A candidate this many times slower than the best is not timed further."""
_PASSES = 15
_TRIAL_SECONDS = 0.5
_LEAST_ROUNDS, _MOST_ROUNDS = 7, 200
_TICK = 1e-9
_LINE_BYTES, _GROUP = 64, 64
_TOUCH = """kernel void touch(global const uint *lines, global uint *sink) {
    if (lines[get_global_id(0) * 16] == 0x9e3779b9u) sink[0] = 1;
}"""


@dataclass(frozen=True)
class Site:
    """The device that measures, and the family that candidates are compiled for."""

    index: int
    identity: str
    label: str
    family: Family


def describe(device: int | str | None, target: str | None) -> Site:
    found = find_device(device)
    return Site(found.index, found.identity, found.label, found.family if target is None else family_of(target))


def compiles_at_launch(device: Device) -> bool:
    """PoCL makes a kernel's machine code at its first launch, and keeps it in a cache of its own.

    Asked for a binary, it compiles the kernel once more for any work-group size, which triples the time of a build.
    """
    return device.platform == "Portable Computing Language"


def _checked_executor(plan: Plan, index: int) -> Executor:
    return Executor(plan, index, poison=True, guard=True, cache=not compiles_at_launch(find_device(index)))


def prepare() -> None:
    """Having this to call makes a new process import OpenCL before its first job is on the clock."""


@functools.lru_cache(maxsize=16)
def inputs_of(workload: Workload) -> dict[str, np.ndarray]:
    """The same in every process."""
    return workload.sample_inputs(np.random.default_rng(0))


@functools.lru_cache(maxsize=16)
def _expected(workload: Workload) -> list[np.ndarray]:
    return workload.expected(inputs_of(workload))


def _touch(view: View, sink: int) -> Kernel:
    """A probe that draws a view into the cache."""
    lines = view.size // _LINE_BYTES // _GROUP * _GROUP
    return Kernel("touch", _TOUCH, 0, "generic", (view, View(sink, 0, 4)), (lines,), (_GROUP,))


@functools.lru_cache(maxsize=1)
def _evictor(index: int, size: int) -> Executor:
    """Reads `size` bytes, as the rest of a network does between two runs of one layer."""
    kernels = (_touch(View(0, 0, size), 1),)
    return Executor(Plan("", (), (size, 4), {0: np.ones(size, np.uint8)}, (), (), kernels), index)


def _for_trial(plan: Plan, warmed: bool) -> Plan:
    """Each view gets a buffer of its own size, since an overrun within a larger one would miss the guard bands.

    With `warmed`, the activations are first drawn into the cache, where a network's reused buffers are.
    """
    views = [view for kernel in plan.kernels for view in kernel.args]
    views += [holder.view for holders in (plan.inputs, plan.outputs, plan.checks) for holder in holders]
    own = {view: View(buffer, 0, view.size) for buffer, view in enumerate(dict.fromkeys(views))}
    constants = {new.buffer: plan.constants[old.buffer] for old, new in own.items() if old.buffer in plan.constants}
    touches = [_touch(view, len(own)) for view in own.values() if warmed and view.buffer not in constants]
    kernels = [dataclasses.replace(kernel, args=tuple(own[view] for view in kernel.args)) for kernel in plan.kernels]
    return dataclasses.replace(
        plan,
        buffers=(*(view.size for view in own), 4),
        constants=constants,
        inputs=tuple(dataclasses.replace(port, view=own[port.view]) for port in plan.inputs),
        outputs=tuple(dataclasses.replace(port, view=own[port.view]) for port in plan.outputs),
        checks=tuple(dataclasses.replace(check, view=own[check.view]) for check in plan.checks),
        kernels=(*touches, *kernels),
    )


def _check(executor: Executor, outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], share: float) -> None:
    if executor.damaged_buffers():
        raise Failure("wrong", "it wrote outside its buffers")
    for output, wanted in zip(outputs, expected, strict=False):
        output, wanted = output.astype(np.float64), wanted.astype(np.float64)
        allowed = share * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if off := np.count_nonzero(~np.isclose(output, wanted, rtol=0, atol=allowed, equal_nan=True)):
            raise Failure("wrong", f"{off} of {wanted.size} results are off by more than {allowed:.2g}")


def computes(workload: Workload, kernel: Kernel | Launch) -> bool:
    """Whether a launch of a workload's plan is its own, or a piece's if it is a composite, and no copy around it."""
    if not isinstance(workload, Composite) or kernel.workload is None:
        return kernel.workload == workload.to_json()
    return kernel.workload["operator"] != Elementwise.operator or kernel.flops > 0


def trial(index: int, workload: Workload, plan: Plan, best: float | None, evict: int) -> float:
    """Check a candidate, and return the seconds of the workload's own launches, with `evict` bytes read before each."""
    plan = _for_trial(plan, warmed=evict > 0)
    executor = _checked_executor(plan, index)
    outputs = executor.run({port.name: inputs_of(workload)[port.name] for port in plan.inputs})
    _check(executor, outputs, _expected(workload), workload.tolerance)

    own = [computes(workload, kernel) for kernel in plan.kernels]
    pieces = {str(kernel.workload) for kernel in itertools.compress(plan.kernels, own)}
    samples: list[float] = []
    start = time.monotonic()
    while len(samples) < _PASSES:
        if evict:
            _evictor(index, evict).times()
        samples.append(float(executor.times()[0, own].sum()) + GAP_SECONDS * (len(pieces) - 1))
        hopeless = best is not None and min(samples) > _HOPELESS * best
        if len(samples) >= 3 and (hopeless or time.monotonic() - start > _TRIAL_SECONDS):
            break
    # Whatever else the machine does only adds time, while the very least is often luck.
    return max(float(np.quantile(samples, 0.25)), _TICK)


_entrants: list[Executor] = []
_first_outputs: list[np.ndarray] = []


def enter(index: int, plan: Plan, first: bool, share: float) -> float:
    """Add a plan to the contest, if it agrees with the first. Returns the seconds that a run takes."""
    if first:
        _entrants.clear()
        _first_outputs.clear()
    executor = _checked_executor(plan, index)
    start = time.monotonic()
    # Rounding may flip an argmax or a comparison, so only floats can be held to a tolerance.
    outputs = [output for output in executor.run(ports.sample_inputs(plan.inputs)) if kind_of(output.dtype) == "f"]
    seconds = time.monotonic() - start
    _check(executor, outputs, _first_outputs, share)
    if first:
        _first_outputs.extend(outputs)
    _entrants.append(executor)
    return seconds


def race(seconds: float) -> list[np.ndarray]:
    """Time the entrants in turn. Each gets a table of seconds, with a row a round and a column a launch."""
    rows: list[list[np.ndarray]] = [[] for _ in _entrants]
    end, rng = time.monotonic() + seconds, np.random.default_rng(0)
    while len(rows[0]) < _LEAST_ROUNDS or (len(rows[0]) < _MOST_ROUNDS and time.monotonic() < end):
        for entrant in rng.permutation(len(_entrants)):
            # The first pass leaves the caches as they are when this plan runs on its own.
            rows[entrant].append(np.maximum(_entrants[entrant].times(2)[1], _TICK))
    _entrants.clear()
    return [np.array(table) for table in rows]
