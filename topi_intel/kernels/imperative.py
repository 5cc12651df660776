"""Kernels with loops and state of their own, such as a search or a recurrence, which no TE formula can express.

A routine means the same if its threads run one after another, so `in_sequence` makes it a reference for the host.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import tvm_ffi
from tvm import ir, relax, s_tir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ..ir import BOUNDS, IN_PLACE, ROUTINE, Bounds, bounds_attr, check_size, collect, dtype_of, op_name, static_shape
from ..lowering.dpas import LARGE_REGISTERS
from ..lowering.prefetch import prefetch
from ..shapes.sizes import is_open
from ..shapes.symbolic import defining, expression, size_arguments, with_size_params
from .operand import BLOCK, Expr, ceil_div

THREADS = 64
"""Work-items in a group. Every device allows as many, and no family takes them for one sub-group."""
_TENSOR_LOAD = "te.tensor_load"


class Array:
    """A buffer that a routine indexes and assigns to, by an offset or by a tuple of coordinates."""

    def __init__(self, buffer: tirx.Var) -> None:
        self._buffer, self.dtype = buffer, str(buffer.dtype)

    def _indices(self, index: Expr) -> list[Expr]:
        if isinstance(index, tuple):
            return list(index)
        # TVM flattens this back to the offset.
        return [0] * (len(self._buffer.shape) - 1) + [index] if len(self._buffer.shape) else []

    def __getitem__(self, index: Expr) -> Expr:
        return tirx.BufferLoad(self._buffer, self._indices(index))

    def __setitem__(self, index: Expr, value: Expr) -> None:
        value = tirx.const(value, self.dtype) if isinstance(value, int | float) else value
        value = expression(value) if is_open(value) else tirx.convert(value)
        T.buffer_store(self._buffer, value.astype(self.dtype), self._indices(index))

    @property
    def value(self) -> Expr:
        """The element of a variable."""
        return self[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self[0] = value


class Routine:
    """Writes the statements of a kernel through TVM's `IRBuilder`. `statements` gives one."""

    def array(self, size: int, dtype: str, name: str, scope: str = "local") -> Array:
        """Memory of the thread, or with the scope `shared`, of its group."""
        return Array(IRBuilder.name(name, T.alloc_buffer((size,), dtype, scope=scope, layout=None)))

    def variable(self, start: Expr, name: str, dtype: str | None = None) -> Array:
        """By default of the type of `start`."""
        made = self.array(1, dtype or str(tirx.convert(start).ty.dtype), name)
        made.value = start
        return made

    def let(self, value: Expr, name: str) -> Expr:
        """A value that is computed once, here."""
        return self.variable(value, name).value

    @contextlib.contextmanager
    def loop(self, count: Expr, name: str) -> Iterator[Expr]:
        with T.serial(0, tirx.convert(count).astype("int32")) as index:
            yield IRBuilder.name(name, index)

    @contextlib.contextmanager
    def unrolled(self, count: int, name: str) -> Iterator[Expr]:
        """A loop whose index may pick among registers."""
        with T.unroll(0, count) as index:
            yield IRBuilder.name(name, index)

    def prefetch(self, element: Expr) -> None:
        """On a CPU, draw the cache line of a tensor's element near. A view's, which is a formula, is left alone."""
        element = tirx.convert(element)
        element = element.value if isinstance(element, tirx.Cast) else element
        if isinstance(element, ir.TensorLoad) or op_name(element) == _TENSOR_LOAD:
            T.evaluate(prefetch(element))

    def run(self, call: Expr) -> None:
        """Make a call for its effect."""
        T.evaluate(call)

    def large_registers(self) -> contextlib.AbstractContextManager[None]:
        """Around a GPU kernel that takes twice the registers."""
        return T.attr(0, LARGE_REGISTERS, 1)

    def barrier(self) -> None:
        """Wait for the group's threads. The lowering adds no barrier to a kernel that has one."""
        T.evaluate(T.tvm_storage_sync("shared"))

    def repeat_while(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        return T.While(condition)

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with T.If(condition), T.Then():
            yield

    @contextlib.contextmanager
    def threads(self, count: Expr, tag: str) -> Iterator[Expr]:
        """A loop over the groups, `blockIdx.x`, or over the threads of one, `threadIdx.x` or `threadIdx.y`."""
        with T.thread_binding(0, tirx.convert(count).astype("int32"), tag) as index:
            yield IRBuilder.name(tag.partition("I")[0], index)

    @contextlib.contextmanager
    def sub_groups(self, groups: int, members: int = 1, lanes: int = BLOCK) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Work-groups of so many sub-groups. Gives the numbers of the work-group, the sub-group and the lane."""
        rows = self.threads(members, "threadIdx.y") if members > 1 else contextlib.nullcontext(0)
        with self.threads(expression(groups), "blockIdx.x") as group, rows as member:
            with self.threads(lanes, "threadIdx.x") as lane:
                yield group, member, lane

    @contextlib.contextmanager
    def shared_out(self, count: int, member: Expr, members: int, name: str) -> Iterator[Expr]:
        """A loop whose iterations the members of a group take in turn."""
        with self.loop(ceil_div(count, members), name) as turn:
            with self.when(turn * members + member < count) if count % members else contextlib.nullcontext():
                yield turn * members + member

    @contextlib.contextmanager
    def items(self, *shape: int) -> Iterator[list[Expr]]:
        """A work-item for each index of a shape."""
        count = math.prod(shape)
        with self.threads(ceil_div(count, THREADS), "blockIdx.x") as group, self.threads(THREADS, "threadIdx.x") as own:
            item = group * THREADS + own
            with self.when(item < count):
                yield [item // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]

    def search(self, low: Expr, high: Expr, is_before: Callable[[Expr], Expr]) -> Expr:
        """Binary search: the first index from `low` that `is_before` does not hold for, or else `high`."""
        first, last = self.variable(low, "low", "int32"), self.variable(high, "high", "int32")
        with self.repeat_while(first.value < last.value):
            middle = self.let(first.value + ((last.value - first.value) >> 1), "middle")
            before = self.let(is_before(middle), "before")
            first.value = tirx.Select(before, middle + 1, first.value)
            last.value = tirx.Select(before, last.value, middle)
        return first.value


def statements(write: Callable[..., None], buffers: Sequence[tirx.Var]) -> tirx.Stmt:
    """What `write(routine, *arrays)` does to these buffers."""
    with IRBuilder() as builder, T.serial(1):  # The builder collects statements only inside a frame.
        write(Routine(), *map(Array, buffers))
    return builder.get().body


def call_routine(
    builder: relax.BlockBuilder,
    write: Callable[..., None],
    operands: Sequence[relax.Expr],
    results: Sequence[tuple[Sequence[int], str]],
    bounds: Sequence[Bounds] = (),
    in_place: Sequence[int] = (),
) -> list[relax.Expr]:
    """Emit `write(routine, *operands, *results)` as a kernel. Each result is given by its shape and type."""
    kinds = [*((static_shape(x), dtype_of(x)) for x in operands), *results]
    for shape, _ in results:
        check_size(shape, "its result")
    names = write.__code__.co_varnames[1 : write.__code__.co_argcount]
    attrs = {"s_tir": True, "tirx.noalias": True, "tirx.is_scheduled": True, ROUTINE: True}
    with defining(*(shape for shape, _ in kinds)):
        buffers = [
            tirx.decl_buffer([*map(expression, shape)], dtype, names[n] if n < len(names) else f"operand{n}")
            for n, (shape, dtype) in enumerate(kinds)
        ]
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", statements(write, buffers)))
        func = with_size_params(tirx.PrimFunc(buffers, root), len(operands))
        arguments = [*operands, *size_arguments(func)]
    func = func.with_attr(attrs | ({BOUNDS: bounds_attr(bounds)} if bounds else {}))
    func = func.with_attr(IN_PLACE, list(in_place)) if in_place else func
    types = [relax.TensorType(tuple(shape), dtype) for shape, dtype in results]
    symbol = builder.add_func(func, write.__name__.strip("_"))
    call = builder.emit(relax.call_tir(symbol, arguments, types if len(types) > 1 else types[0]))
    return [builder.emit(relax.TupleGetItem(call, index)) for index in range(len(types))] if len(types) > 1 else [call]


def extern(write: Callable[[Routine, Array], None], shape: Sequence[int], dtype: str, name: str) -> te.Tensor:
    """A stage of a TE definition that `write(routine, result)` computes. It may read any tensor of the definition."""
    result = tirx.decl_buffer([*map(expression, shape)], dtype, name)
    body = statements(write, [result])
    tensors = list(dict.fromkeys(call.args[0] for call in collect(body, ir.Call) if op_name(call) == _TENSOR_LOAD))
    buffers = {tensor: tirx.decl_buffer(tensor.shape, tensor.dtype, tensor.name) for tensor in tensors}

    def load(call: ir.Call) -> Expr:
        return tirx.BufferLoad(buffers[call.args[0]], list(call.args)[1:]) if op_name(call) == _TENSOR_LOAD else call

    body = tvm_ffi.structural_map(body, [(ir.Call, load)])
    return te.extern(result.shape, tensors, lambda *_: body, name, dtype, [*buffers.values()], [result])


def in_sequence(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A routine with plain loops in the place of its threads. Any other function stays as it is."""

    def plain(loop: tirx.For) -> tirx.For:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return func.with_body(tvm_ffi.structural_map(func.body, [(tirx.For, plain)])) if ROUTINE in func.attrs else func
