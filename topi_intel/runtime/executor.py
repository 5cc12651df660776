"""Runs a plan on a device."""

from __future__ import annotations

import collections
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from ..errors import Error
from .devices import Device, find_device
from .edges import Edges, with_edges
from .limits import check_limits, check_memory, recompile_hint, without_unsafe_dpas
from .memory import Memory
from .opencl import context_of
from .plan import VIEW_ALIGNMENT, Kernel, Plan, Port, View
from .ports import Inputs, bind, check_on_device, filled, sizes_of
from .programs import build_programs
from .queues import Queue, Result, Run, doubtful, raise_fault
from .results import Results
from .sizing import Values, check_needs, dimensions, sizer

_Launch = tuple[cl.Kernel, tuple[int, ...], tuple[int, ...]]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _replaceable(plan: Plan) -> set[int]:
    """The buffers that hold one port and nothing else, so that a caller's buffer can stand in for them."""
    whole = {p.view.buffer for p in (*plan.inputs, *plan.outputs) if p.nbytes == plan.buffers[p.view.buffer]}
    # A caller's input may be a sub-buffer, which cannot be divided again.
    divided = {view.buffer for kernel in plan.kernels for view in kernel.args if view.offset}
    return whole - set(plan.constants) - (divided & {port.view.buffer for port in plan.inputs})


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


class Executor:
    """A plan made ready: programs built, buffers made and arguments set, all once. Calls take turns.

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
    ) -> None:
        self.plan, self.device = plan, find_device(device)
        check_limits(plan, self.device)
        self._edges = with_edges(without_unsafe_dpas(plan, self.device), self.device)
        self._whole = whole = self._edges.plan
        self._sizer = sizer((self._edges, plan.inputs)) if dimensions(plan.inputs) else None
        self._inputs, self._values = plan.inputs, dict[str, int]()
        self._poison, self._cache = poison, cache
        self._lock = threading.RLock()
        self._torn = False
        """Set while buffers, arguments and the queue may disagree. An exception leaves it set, for `_recover`."""
        self._arguments: dict[int, list[tuple[cl.Kernel, int, View]]] = collections.defaultdict(list)
        self._tests: dict[tuple[str, int], cl.Kernel] = {}
        self._launches: dict[int, _Launch] = {}
        self._replaceable = set() if poison or guard else _replaceable(whole)
        self._start(guard)

    @_exclusive
    def _start(self, guard: bool) -> None:
        whole = self._whole
        self.queue = Queue(context_of(self.device.handle))
        with ThreadPoolExecutor(1) as thread:  # Loading weights takes as long as loading the programs.
            memory = thread.submit(Memory, whole, self.device, self.queue, guard=guard)
            programs = build_programs((kernel.source for kernel in whole.kernels), self.device, cache=self._cache)
        self._memory = memory.result()
        self._results = Results(self.queue, self.device.shares_memory)
        self._functions = [self._function(kernel, programs[kernel.source]) for kernel in whole.kernels]
        if self._sizer is None:
            self._set_arguments()

    def _recover(self) -> None:
        """After a call that an exception cut short, trust nothing that calls change."""
        if self._torn:
            cl.CommandQueue.finish(self.queue)
            self._memory.recover()
            self._values = {}
            if self._sizer is None:
                self._set_arguments()
            self._torn = False

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The plan's, at the sizes of the last run."""
        return self._whole.kernels[self._edges.own.start : self._edges.own.stop]

    @property
    def nbytes(self) -> int:
        """The device memory that its buffers take now."""
        return self._memory.nbytes

    @_exclusive
    def run(self, inputs: Inputs, *, on_device: bool = False) -> list[Any]:
        """The outputs, in new arrays: numpy's, or with `on_device` pyopencl's, which are not waited for."""
        if self._sizer is not None:
            self._resize(sizes_of(self.plan.inputs, inputs), self._sizer)
        return self._run(inputs, on_device)

    def _resize(self, values: dict[str, int], sized: Callable[[Values], tuple[Edges, tuple[Port, ...]]]) -> None:
        edges, inputs = self._edges, self._inputs
        if values != self._values:
            check_needs(self.plan.needs, values)
            edges, inputs = sized(values)
            check_memory(edges.plan, self.device)
        self._torn = True
        self._edges, self._whole, self._inputs, self._values = edges, edges.plan, inputs, values
        if self._memory.resize(self._whole.buffers):
            self._set_arguments()
        self._torn = False

    def _run(self, inputs: Inputs, on_device: bool) -> list[Any]:
        ports = self._whole.outputs
        arrays = bind(self._whole.inputs, inputs)
        for port, array in zip(self._whole.inputs, arrays, strict=True):
            self._check_context(port, array)
        for port in ports if on_device else ():
            check_on_device(port)
        self._results.trim(ports)
        # The shape of a counted output is known only after a wait.
        if on_device and not any(port.count for port in ports):
            return self._run_ahead(arrays)
        outputs = self._run_and_wait(arrays)
        if not on_device:
            return outputs
        results = [Result(self.queue, output.shape, output.dtype) for output in outputs]
        for result, output in zip(results, outputs, strict=True):
            result.set(output)
        return results

    def _run_ahead(self, arrays: Sequence[Any]) -> list[Result]:
        self.queue.make_room()
        results = [self._results.on_device(port) for port in self._whole.outputs]
        # The caller may change a host array as soon as this returns.
        arrays = [array if isinstance(array, Array) else array.copy() for array in arrays]
        self._torn = True
        runs = self._enqueue(arrays, [(result, _buffer_of(result)) for result in results], {}, waiting=False)
        self.queue.watch(runs)
        self._torn = False
        for result in results:
            result.runs, result.events = runs, [runs[-1].done]
        return results

    def _run_and_wait(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        ports = self._whole.outputs
        counts = {port.count.view: np.empty(1, np.int32) for port in ports if port.count}
        targets = [self._results.on_host(index, port) for index, port in enumerate(ports)]
        self._torn = True
        runs = self._enqueue(arrays, targets, counts, waiting=True)
        cl.CommandQueue.finish(self.queue)
        self._torn = False
        if runs[-1].has_finished() and runs[-1].fault:  # The host's own conversion can name the value.
            for port, array in zip(self._inputs, arrays, strict=True):
                if isinstance(array, np.ndarray):
                    bind([port], [array])
        raise_fault(runs)
        self.queue.report()
        outputs = [
            filled(array, port.count.axis, int(counts[port.count.view][0])) if port.count else array
            for port, (array, _) in zip(ports, targets, strict=True)
        ]
        return [array.astype(port.dtype, copy=False) for port, array in zip(ports, outputs, strict=True)]

    def _enqueue(
        self,
        arrays: Sequence[Any],
        targets: Sequence[tuple[Any, cl.Buffer | None]],
        counts: Mapping[View, np.ndarray],
        *,
        waiting: bool,
    ) -> tuple[Run, ...]:
        """All of a run's commands. Returns the runs that its results depend on, itself last.

        A target is an output's array, and the buffer through which kernels can write straight to it.
        """
        plan, memory = self._whole, self._memory
        given = {index: array for index, array in enumerate(arrays) if isinstance(array, Array) and array.size}
        tests = [test for index in given for test in self._edges.tests[index]]
        flags = [(check, np.empty(1, np.int32)) for check in (*(check for _, check in tests), *plan.checks)]

        sources = {plan.inputs[n].view.buffer: _buffer_of(a) for n, a in given.items() if _is_aligned(a.base_data)}
        # Only a kernel's output is written in place, and for one port alone.
        taken = {port.view.buffer for port in plan.inputs}
        sinks = {
            p.view.buffer: to for p, (_, to) in zip(plan.outputs, targets, strict=True) if p.view.buffer not in taken
        }
        lent = {n: buffer for n, buffer in (sources | sinks).items() if buffer is not None and n in self._replaceable}
        self._borrow(lent)
        launches = [*(self._test(kernel) for kernel, _ in tests), *self._launches.values()]

        others = {array.queue for array in given.values()} - {self.queue, None}
        earlier = [event for array in given.values() for event in array.events] + [_mark(queue) for queue in others]
        if earlier:
            cl.enqueue_barrier(self.queue, wait_for=earlier)
        if self._poison:
            memory.poison()
        # Dropping a copy's event waits for the copy, so all are kept until the end.
        kept: list[Any] = [
            memory,
            *memory.in_use(),
            *lent.values(),
            *earlier,
            *(array.base_data for array in given.values()),
        ]
        placed = [(port.view, array) for port, array in zip(plan.inputs, arrays, strict=True)]
        kept += memory.fill(((view, a) for view, a in placed if not isinstance(a, Array)), waiting=waiting)
        kept += [memory.copy_in(*placed[index]) for index in given if placed[index][0].buffer not in lent]
        kept += [memory.clear(check.view) for check, _ in flags]
        for launch in launches:
            last = cl.enqueue_nd_range_kernel(self.queue, *launch)
        kept += [last] if launches else []
        for port, (array, buffer) in zip(plan.outputs, targets, strict=True):
            in_place = buffer is not None and lent.get(port.view.buffer) is buffer
            if not isinstance(array, Array):
                kept += memory.publish(port.view, array) if in_place else [memory.read(port.view, array, wait=False)]
            elif array.size and not in_place:
                kept.append(memory.copy_out(port.view, array))
        kept += [memory.read(check.view, flag, wait=False) for check, flag in flags]
        kept += [memory.read(view, count, wait=False) for view, count in counts.items()]

        done = _mark(self.queue)
        # Whatever changes an input next must come after the kernels that read it.
        for queue in others:
            cl.enqueue_barrier(queue, wait_for=[done])
        for array in given.values():
            array.events[:] = [done]
        inherited = doubtful(run for array in arrays if isinstance(array, Result) for run in array.runs)
        return (*inherited, Run(done, flags, kept))

    @_exclusive
    def times(self, repeats: int = 1) -> np.ndarray:
        """Seconds on the device, a row for each pass over the plan and a column for each launch.

        The passes work on the inputs of the last `run`, which must come first and be given numpy arrays.
        """
        seconds = np.zeros((repeats, len(self.plan.kernels)))
        own = self._edges.own
        launches = {index - own.start: launch for index, launch in self._launches.items() if index in own}
        cl.CommandQueue.finish(self.queue)
        self._torn = True
        self._borrow({})
        self._torn = False
        # Profiling slows every launch, so it has a queue of its own.
        queue = cl.CommandQueue(self.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        try:
            for row in seconds:
                events = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in launches.values()]
                queue.finish()
                row[list(launches)] = [(event.profile.end - event.profile.start) * 1e-9 for event in events]
        finally:
            queue.finish()
        return seconds

    @_exclusive
    def read(self, view: View, dtype: Any = np.uint8) -> np.ndarray:
        """What a view holds now, as a flat array."""
        array = np.empty(view.size // np.dtype(dtype).itemsize, dtype)
        self._memory.read(view, array)
        return array

    @_exclusive
    def damaged_buffers(self) -> list[int]:
        """Indices of the buffers that a kernel has written before or past. Needs `guard=True`."""
        return self._memory.damaged()

    def _check_context(self, port: Port, array: Any) -> None:
        if isinstance(array, Array) and array.size:
            if array.context != self.queue.context or not isinstance(array.base_data, cl.MemoryObjectHolder):
                raise Error(
                    f"input {port.name!r} is not in a buffer of this model's OpenCL context; "
                    "make it with pyopencl.array.to_device(model.queue, ...)"
                )

    def _borrow(self, buffers: Mapping[int, cl.Buffer]) -> None:
        for changed in self._memory.borrow(buffers):
            for function, index, view in self._arguments[changed]:
                function.set_arg(index, self._memory.argument(view))

    def _test(self, kernel: Kernel) -> _Launch:
        """Built when first needed, as most callers never pass indices on the device."""
        if (key := (kernel.source, kernel.args[-1].buffer)) not in self._tests:
            programs = build_programs([kernel.source], self.device, cache=self._cache)
            self._tests[key] = self._function(kernel, programs[kernel.source])
        return self._launch(kernel, self._tests[key])

    def _set_arguments(self) -> None:
        self._arguments.clear()
        self._launches = {}
        for position, (kernel, function) in enumerate(zip(self._whole.kernels, self._functions, strict=True)):
            if all(kernel.global_size):  # OpenCL refuses an empty range.
                self._launches[position] = self._launch(kernel, function)
                for index, view in enumerate(kernel.args):
                    self._arguments[view.buffer].append((function, index, view))

    def _launch(self, kernel: Kernel, function: cl.Kernel) -> _Launch:
        for index, value in enumerate((*map(self._memory.argument, kernel.args), *map(np.int32, kernel.sizes))):
            function.set_arg(index, value)
        return function, kernel.global_size or (1,), kernel.local_size or (1,)

    def _function(self, kernel: Kernel, program: Any) -> cl.Kernel:
        function, device = cl.Kernel(program, kernel.name), self.device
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
        return function
