"""Runs a plan on a device."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from ..dtypes import teach_numpy
from ..errors import Error
from .devices import Device, find_device
from .edges import with_edges
from .launcher import Launcher
from .limits import check_limits, without_unsafe_dpas
from .memory import LARGE_BYTES, Memory
from .opencl import context_of
from .plan import VIEW_ALIGNMENT, Copy, Kernel, Plan, Port, Read, View
from .ports import Inputs, arrays_of, bind, check_on_device, filled
from .program import Program, Uploads
from .programs import build_programs
from .queues import Queue, Result, Run, doubtful, raise_fault
from .results import Results
from .sizing import SizeError, dimensions, sizer
from .state import Binding, Store, sizes_reader
from .steps import every_step, start_checker

_HOST_ALIGNMENT = 16
"""Bytes that a host array must start on for kernels to read it where it is. numpy's allocations do."""
_Target = tuple[Any, cl.Buffer | None]
"""An output's array, and the buffer through which kernels can write straight to it."""
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _replaceable(plan: Plan) -> set[int]:
    """The buffers that hold one port and nothing else, so that a caller's buffer can stand in for them."""
    whole = {p.view.buffer for p in (*plan.inputs, *plan.outputs) if p.nbytes == plan.buffers[p.view.buffer]}
    # A caller's input may be a sub-buffer, which cannot be divided again.
    divided = {view.buffer for kernel in plan.kernels for view in kernel.args if view.offset}
    whole -= {each.input.view.buffer for each in plan.state}
    return whole - set(plan.constants) - (divided & {port.view.buffer for port in plan.inputs})


def _read_in_place(plan: Plan, device: Device) -> set[int]:
    """The inputs that only kernels read, if the device is a processor that takes any pointer of the host's."""
    if device.kind != "cpu" or not device.intel:
        return set()
    if not device.handle.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_SYSTEM:
        return set()
    steps = every_step(plan.steps)
    copied = [step.source if isinstance(step, Copy) else step.view for step in steps if isinstance(step, Copy | Read)]
    copied += [port.view for port in plan.outputs]
    return {port.view.buffer for port in plan.inputs} - {view.buffer for view in copied}


def _buffer_of(array: Array) -> cl.Buffer | None:
    """The buffer that starts with an array. This handle does not keep it from returning to its pool."""
    return cl.Buffer.from_int_ptr(array.base_data.int_ptr) if array.size and not array.offset else None


def _is_aligned(buffer: cl.MemoryObjectHolder) -> bool:
    """Whether a caller's buffer starts where kernels assume. Intel's GPU driver makes a sub-buffer at any 4 bytes."""
    if buffer.get_info(cl.mem_info.FLAGS) & cl.mem_flags.USE_HOST_PTR:
        return not buffer.get_host_array((1,), np.uint8).ctypes.data % VIEW_ALIGNMENT
    return not buffer.get_info(cl.mem_info.OFFSET) % VIEW_ALIGNMENT


def _exclusive(method: _Method) -> _Method:
    """Calls take turns, and OpenCL's errors become ours. Ctrl-C could leave a context manager holding the lock."""

    @functools.wraps(method)
    def locked(self: Executor, *args: Any, **options: Any) -> Any:
        with self._lock:
            try:
                self._recover()
                return method(self, *args, **options)
            except cl.MemoryError as error:
                raise Error(f"{self.device.name} ran out of memory ({error}); use a smaller batch or image") from error
            except cl.Error as error:
                raise Error(f"OpenCL failed on {self.device.name}, driver {self.device.driver}: {error}") from error
            finally:
                if self._torn:  # Kernels may be using memory that the caller is about to free or change.
                    cl.CommandQueue.finish(self.queue)

    return cast(_Method, locked)


def _mark(queue: cl.CommandQueue) -> cl.Event:
    """An event for all that is in a queue. Another queue may wait for it only after a flush."""
    event = cl.enqueue_marker(queue)
    queue.flush()
    return event


@dataclass
class _LastCall:
    """What it takes to repeat a call."""

    values: dict[str, int] = field(default_factory=dict)
    reads: list[np.ndarray] = field(default_factory=list)
    lent: list[tuple[View, weakref.ref[np.ndarray]]] = field(default_factory=list)
    """The host's arrays that kernels read where they were."""
    fallback: Executor | None = None


class Executor:
    """A plan made ready: programs built and buffers made, once. Calls take turns.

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
        queue: Queue | None = None,
        store: Store | None = None,
    ) -> None:
        self.plan, self.device = plan, find_device(device)
        teach_numpy(*(port.dtype for port in (*plan.inputs, *plan.outputs)))  # The plan may come from another process.
        check_limits(plan, self.device)
        self._edges = with_edges(without_unsafe_dpas(plan, self.device), self.device)
        self._whole = whole = self._edges.plan
        self._check_needs = start_checker(plan)
        self._sized_inputs, self._sized_outputs = sizer((whole.inputs, self._edges.at_start)), sizer(whole.outputs)
        self._poison, self._guard, self._cache = poison, guard, cache
        self._lock = threading.RLock()
        self._torn = False
        """Set while buffers, arguments and the queue may disagree. An exception leaves it set, for `_recover`."""
        self._tests: dict[int, Launcher] = {}
        self._replaceable = set() if poison or guard else _replaceable(whole)
        self._read_in_place = _read_in_place(whole, self.device)
        self._fallbacks: dict[int, Executor] = {}
        self._last = _LastCall()
        self._store = store or Store(len(plan.state))
        self._values_of = sizes_reader(plan, self._store) if dimensions(plan.all_inputs) else None
        self._start(queue)

    @_exclusive
    def _start(self, queue: Queue | None) -> None:
        whole = self._whole
        self.queue = queue or Queue(context_of(self.device.handle))
        with ThreadPoolExecutor(1) as thread:  # Loading weights takes as long as loading the programs.
            memory = thread.submit(Memory, whole, self.device, self.queue, guard=self._guard)
            programs = build_programs((kernel.source for kernel in whole.kernels), self.device, cache=self._cache)
        self._memory = memory.result()
        self._results = Results(self.queue, self.device.shares_memory)
        self._program = Program(whole, programs, self._memory, self.device)
        self._state = Binding(whole, self._store, self._memory, self.queue) if whole.state else None

    def _recover(self) -> None:
        """After a call that an exception cut short, trust nothing that calls change."""
        if self._torn:
            cl.CommandQueue.finish(self.queue)
            self._memory.recover()
            self._torn = False

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The plan's, at the sizes of the last run."""
        if self._last.fallback is not None:
            return self._last.fallback.kernels
        return sizer(self.plan.kernels)(collections.defaultdict(int, self._last.values))

    @property
    def nbytes(self) -> int:
        """The device memory that its buffers take now."""
        return self._memory.nbytes + sum(fallback.nbytes for fallback in self._fallbacks.values())

    @_exclusive
    def reset(self) -> None:
        """Start the state again."""
        self._store.reset()

    @_exclusive
    def run(self, inputs: Inputs, *, on_device: bool = False) -> list[Any]:
        """The outputs, in new arrays: numpy's, or with `on_device` pyopencl's, which are not waited for."""
        try:
            return self._run(arrays_of(self.plan.inputs, inputs), on_device)
        except SizeError:
            for index, plan in enumerate(self.plan.fallbacks):
                with contextlib.suppress(SizeError):
                    if index not in self._fallbacks:
                        shapes = [array.shape for array in arrays_of(plan.inputs, inputs)]
                        start_checker(plan)(sizes_reader(plan, self._store)(shapes))
                        options = {"poison": self._poison, "guard": self._guard, "cache": self._cache}
                        self._fallbacks[index] = Executor(
                            plan, self.device, queue=self.queue, store=self._store, **options
                        )
                    self._last = _LastCall(fallback=self._fallbacks[index])
                    return self._fallbacks[index].run(inputs, on_device=on_device)
            raise

    def _run(self, given: Sequence[Any], on_device: bool) -> list[Any]:
        values = self._values_of([array.shape for array in given]) if self._values_of else {}
        self._check_needs(values)
        inputs, buffers = self._sized_inputs(values)
        self._memory.calls += 1
        self._torn = True
        self._memory.reserve(buffers)
        self._torn = False
        arrays = bind(inputs, given)
        for port, array in zip(inputs, arrays, strict=True):
            self._check_context(port, array)
        for port in self._whole.outputs if on_device else ():
            check_on_device(port)
        self._last = _LastCall(values)
        # The shape of a counted output is known only after a wait.
        if on_device and not any(port.count for port in self._whole.outputs):
            return self._run_ahead(inputs, arrays)
        outputs = self._run_and_wait(inputs, arrays)
        if not on_device:
            return outputs
        results = [Result(self.queue, output.shape, output.dtype) for output in outputs]
        for result, output in zip(results, outputs, strict=True):
            result.set(output)
        return results

    def _run_ahead(self, inputs: Sequence[Port], arrays: Sequence[Any]) -> list[Result]:
        self.queue.make_room()
        # The caller may change a host array as soon as this returns.
        arrays = [array if isinstance(array, Array) else array.copy() for array in arrays]
        self._torn = True
        results, runs = self._enqueue(inputs, arrays, {}, waiting=False)
        # Only a call that is known to have succeeded may change the state.
        if self._state and (runs[:-1] or runs[-1].has_checks):
            cl.CommandQueue.finish(self.queue)
            self._torn = False
            raise_fault(runs)
        self.queue.watch(runs)
        self._torn = False
        if self._state:
            self._state.commit(self._last.values)
        for result in results:
            result.runs, result.events = runs, [runs[-1].done]
        return results

    def _run_and_wait(self, inputs: Sequence[Port], arrays: Sequence[Any]) -> list[np.ndarray]:
        ports = self._whole.outputs
        counts = {port.count.view: np.empty(1, np.int32) for port in ports if port.count}
        self._torn = True
        results, runs = self._enqueue(inputs, arrays, counts, waiting=True)
        cl.CommandQueue.finish(self.queue)
        self._torn = False
        if runs[-1].has_finished() and runs[-1].fault:  # The host's own conversion can name the value.
            for port, array in zip(sizer(self.plan.inputs)(self._last.values), arrays, strict=True):
                if isinstance(array, np.ndarray):
                    bind([port], [array])
        raise_fault(runs)
        self.queue.report()
        outputs = [
            filled(array, port.count.axis, int(counts[port.count.view][0])) if port.count else array
            for port, array in zip(ports, results, strict=True)
        ]
        outputs = [array.astype(port.dtype, copy=False) for port, array in zip(ports, outputs, strict=True)]
        if self._state:
            self._state.commit(self._last.values)
        return outputs

    def _targets(self, waiting: bool) -> list[tuple[Port, _Target]]:
        ports = self._sized_outputs(self._last.values)
        self._results.trim(ports)
        if waiting:
            return [(port, self._results.on_host(index, port)) for index, port in enumerate(ports)]
        return [(port, (result := self._results.on_device(port), _buffer_of(result))) for port in ports]

    def _loans(
        self, placed: Sequence[tuple[View, Any]], targets: Sequence[tuple[Port, _Target]], waiting: bool
    ) -> dict[int, cl.Buffer]:
        """The caller's memory that kernels can use where it is."""
        loans: dict[int, Any] = {}
        for view, array in (each for each in placed if each[0].buffer in self._replaceable and each[1].size):
            if isinstance(array, Array):
                loans[view.buffer] = _buffer_of(array) if _is_aligned(array.base_data) else None
            elif waiting and view.buffer in self._read_in_place and array.nbytes >= LARGE_BYTES:
                if not array.ctypes.data % _HOST_ALIGNMENT:  # The pointer owns nothing, and serves this call alone.
                    loans[view.buffer] = cl.SVM((ctypes.c_char * 1).from_address(array.ctypes.data))
                    self._last.lent.append((view, weakref.ref(array)))
        # Only a kernel's output is written in place, and for one port alone.
        writable = self._replaceable - {view.buffer for view, _ in placed}
        loans |= {port.view.buffer: buffer for port, (_, buffer) in targets if port.view.buffer in writable}
        return {index: buffer for index, buffer in loans.items() if buffer is not None}

    def _enqueue(
        self, inputs: Sequence[Port], arrays: Sequence[Any], counts: Mapping[View, np.ndarray], *, waiting: bool
    ) -> tuple[list[Any], tuple[Run, ...]]:
        """All of a run's commands. Returns its outputs, and the runs that they depend on, itself last."""
        plan, memory, last = self._whole, self._memory, self._last
        given = {index: array for index, array in enumerate(arrays) if isinstance(array, Array) and array.size}
        tests = [test for index in given for test in self._edges.tests[index]]
        flags = [(check, np.empty(1, np.int32)) for check in (*(check for _, check in tests), *plan.checks)]
        placed = [(port.view, array) for port, array in zip(inputs, arrays, strict=True)]
        # Steps may decide the outputs' sizes, so only a plan without them writes straight to the results.
        targets = [] if self.plan.steps else self._targets(waiting)
        memory.borrow(lent := self._loans(placed, targets, waiting))

        others = {array.queue for array in given.values()} - {self.queue, None}
        earlier = [event for array in given.values() for event in array.events] + [_mark(queue) for queue in others]
        if earlier:
            cl.enqueue_barrier(self.queue, wait_for=earlier)
        if self._poison:
            memory.poison()
        # Dropping a copy's event waits for the copy, so all are kept until the end.
        kept: list[Any] = [self._program, self._tests, *lent.values(), *earlier]
        kept += [array.base_data for array in given.values()]
        kept += self._state.begin(last.values) if self._state else []
        on_host = ((view, a) for view, a in placed if not isinstance(a, Array) and view.buffer not in lent)
        uploads = Uploads(memory, on_host, waiting=waiting)
        kept += [memory.copy_in(*placed[index]) for index in given if placed[index][0].buffer not in lent]
        kept += [memory.clear(check.view) for check, _ in flags]
        for kernel, _ in tests:
            for launch in filter(None, self._test(kernel).launches(last.values)):
                cl.enqueue_nd_range_kernel(self.queue, *launch)

        def read(step: Read) -> np.ndarray:
            last.reads.append(uploads.read(step).copy())
            return last.reads[-1]

        event = None
        for _, events in self._program.run(self.queue, last.values, uploads.supply, read):
            event = next(filter(None, reversed(events)), event)
        targets = self._targets(waiting) if self.plan.steps else targets
        uploads.supply(port.view.buffer for port in (*plan.outputs, *(each.output for each in plan.state)))
        kept += self._state.end(last.values) if self._state else []
        for port, (array, buffer) in targets:
            in_place = buffer is not None and lent.get(port.view.buffer) is buffer
            if not isinstance(array, Array):
                kept += memory.publish(port.view, array) if in_place else [memory.read(port.view, array, wait=False)]
            elif array.size and not in_place:
                kept.append(memory.copy_out(port.view, array))
        kept += [memory.read(check.view, flag, wait=False) for check, flag in flags]
        kept += [memory.read(view, count, wait=False) for view, count in counts.items()]
        kept += [event, *uploads.events, *memory.retired]
        memory.retired = []

        done = _mark(self.queue)
        # Whatever changes an input next must come after the kernels that read it.
        for queue in others:
            cl.enqueue_barrier(queue, wait_for=[done])
        for array in given.values():
            array.events[:] = [done]
        inherited = doubtful(run for array in arrays if isinstance(array, Result) for run in array.runs)
        return [array for _, (array, _) in targets], (*inherited, Run(done, flags, kept))

    @_exclusive
    def times(self, repeats: int = 1) -> np.ndarray:
        """Seconds on the device, a row for each pass over the plan and a column for each of its kernels.

        The passes repeat the last `run`, which must come first and be given numpy arrays. A loop's turns are added up.
        """
        last = self._last
        if last.fallback is not None:
            return last.fallback.times(repeats)
        seconds = np.zeros((repeats, len(self._whole.kernels)))
        cl.CommandQueue.finish(self.queue)
        self._torn = True
        self._memory.borrow({})
        for view, reference in last.lent:
            if (array := reference()) is not None:
                self._memory.write(view, array)
        # Profiling slows every launch, so it has a queue of its own.
        queue = cl.CommandQueue(self.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        try:
            for row in seconds:
                read = functools.partial(lambda reads, _: next(reads), iter(last.reads))
                blocks = list(self._program.run(queue, dict(last.values), lambda _: None, read))
                queue.finish()
                for start, events in blocks:
                    for index, event in enumerate(events, start):
                        row[index] += (event.profile.end - event.profile.start) * 1e-9 if event else 0
        finally:
            queue.finish()
        self._torn = False
        return seconds[:, : len(self.plan.kernels)]

    @_exclusive
    def read(self, view: View, dtype: Any = np.uint8) -> np.ndarray:
        """What a view holds now, as a flat array."""
        array = np.empty(view.size // np.dtype(dtype).itemsize, dtype)
        self._memory.read(view, array)
        return array

    @_exclusive
    def damaged_buffers(self) -> list[int]:
        """Indices of the buffers that a kernel has written before or past. Needs `guard=True`."""
        return self._memory.damaged() + [n for each in self._fallbacks.values() for n in each.damaged_buffers()]

    def _check_context(self, port: Port, array: Any) -> None:
        if isinstance(array, Array) and array.size:
            if array.context != self.queue.context or not isinstance(array.base_data, cl.MemoryObjectHolder):
                raise Error(
                    f"input {port.name!r} is not in a buffer of this model's OpenCL context; "
                    "make it with pyopencl.array.to_device(model.queue, ...)"
                )

    def _test(self, kernel: Kernel) -> Launcher:
        """Built when first needed, as most callers never pass indices on the device."""
        if (flag := kernel.args[-1].buffer) not in self._tests:
            programs = build_programs([kernel.source], self.device, cache=self._cache)
            self._tests[flag] = Launcher([kernel], programs, self._memory, self.device)
        return self._tests[flag]
