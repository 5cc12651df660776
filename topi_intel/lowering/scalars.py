"""For GPUs: leave a main loop little but multiply-adds, with scalar bookkeeping and no branches."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx

from ..target import family_of
from . import intrinsics
from .intrinsics import READ_ALIGNMENT, BlockAccess
from .lanes import GENERIC, is_call, lanes_of, map_kernels, threads_of


def _applies(func: tirx.PrimFunc) -> bool:
    family = family_of(func.attrs["target"])
    return family.gpu and family.sub_groups and GENERIC not in func.attrs


def _is_position(expr: ir.Expr, bound: set[tirx.Var]) -> bool:
    """Whether an expression comes from loops and threads alone. It is then small, and safe to evaluate anywhere."""
    found: list[Any] = []
    tvm_ffi.structural_walk(expr, [((ir.TensorLoad, ir.Call, tirx.Var), found.append)])
    return all(isinstance(node, tirx.Var) and node not in bound for node in found)


def _margin(condition: ir.Expr) -> ir.Expr:
    """An int32 that is negative exactly where the condition fails. Positions are too small to overflow here."""
    if isinstance(condition, tirx.And):
        return _margin(condition.a) | _margin(condition.b)
    if isinstance(condition, tirx.LE | tirx.LT) and str(condition.a.ty.dtype) == "int32":
        return condition.b - condition.a - int(isinstance(condition, tirx.LT))
    return condition.astype("int32") - 1


def without_constant(index: ir.Expr) -> tuple[ir.Expr, int]:
    if isinstance(index, tirx.Add | tirx.Sub) and isinstance(index.b, tirx.IntImm):
        return index.a, index.b.value if isinstance(index, tirx.Add) else -index.b.value
    return index, 0


def _unbranch(node: ir.Call, bound: set[tirx.Var], lanes: int, starts: dict[int, int]) -> ir.Expr:
    """`starts` has the constant in the index of the first read under each guard. Later ones count on from it."""
    if not is_call(node, "if_then_else"):
        return node
    inside, read, fill = node.args
    fill = fill.value if isinstance(fill, tirx.Broadcast) else fill
    if not isinstance(fill, tirx.IntImm | tirx.FloatImm) or str(fill.ty.dtype) not in intrinsics.ELEMENTS:
        return node
    if access := BlockAccess.of(read):
        buffer, index, count = read.args[1].args[0], read.args[2], access.width * lanes
    elif isinstance(read, ir.TensorLoad) and read.source.scope() == "global" and read.ty.dtype.lanes == 1:
        buffer, index, count = read.source, read.indices[0], 1
    else:
        return node
    large_enough = isinstance(buffer.shape[0], tirx.IntImm) and buffer.shape[0].value >= count
    safe = _is_position(inside, bound) and _is_position(index, bound)
    if not (large_enough and safe and str(index.ty.dtype) == "int32"):
        return node
    mask, (moving, constant) = tirx.Var("inside", "int32"), without_constant(index)
    onward = constant - starts.setdefault(tvm_ffi.structural_hash([inside, moving]), constant)
    size = np.dtype(str(fill.ty.dtype)).itemsize
    if not (0 <= onward <= buffer.shape[0].value - count and onward * size % READ_ALIGNMENT == 0):
        onward = 0
    index = ((moving + (constant - onward)) & mask) + onward
    read = access.call(buffer.data, index) if access else tirx.BufferLoad(buffer, [index])
    blend = intrinsics.Blend(str(fill.ty.dtype), read.ty.dtype.lanes)
    return tirx.Let(mask, ~(_margin(inside) >> 31), blend.call(read, fill, mask))


def UnbranchReads() -> tvm.transform.Pass:
    """Make a guarded read always happen, near the buffer's start where the guard fails, and then mask its value.

    The mask comes from arithmetic, because in a loop Xe-LP pays about four instructions for each use of a flag, and
    twenty for a branch. And the compiler cannot start a read early across a branch.
    """

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        if not _applies(func):
            return func
        bound: set[tirx.Var] = set()
        tvm_ffi.structural_walk(func.body, [((tirx.Bind, tirx.Let), lambda binding: bound.add(binding.var))])

        def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
            _, lanes = threads_of(kernel).get("threadIdx.x", (None, 1))
            starts: dict[int, int] = {}
            return tvm_ffi.structural_map(kernel, [(ir.Call, lambda call: _unbranch(call, bound, lanes, starts))])

        return map_kernels(func, rewrite)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.UnbranchReads")


def _describe(attr: tirx.AttrStmt) -> tirx.Stmt:
    if attr.attr_key != "thread_extent" or attr.node.thread_tag == "threadIdx.x":
        return attr
    thread = attr.node
    builtin = tirx.Var(thread.var.name, thread.var.ty)
    value = builtin
    if thread.thread_tag.startswith("threadIdx"):
        value = intrinsics.from_lane(builtin, tirx.const(0, "int32"), uniform=True)
    extent = attr.value.value if isinstance(attr.value, tirx.IntImm) else 2**31
    known = tirx.Bind(thread.var, value & ((1 << (extent - 1).bit_length()) - 1))
    renamed = tirx.IterVar(thread.dom, builtin, thread.iter_type, thread.thread_tag)
    return tirx.AttrStmt(renamed, attr.attr_key, attr.value, tirx.SeqStmt([known, attr.body]))


def DescribeThreads() -> tvm.transform.Pass:
    """Tell the compiler what it cannot know of thread indices. It runs last, for it hides their ranges from TVM.

    A mask shows that an index is small and not negative, which takes the branches out of a division by a constant.
    A broadcast shows that a sub-group's row is the same in all lanes, so that addresses from it stay scalar.
    """

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        if not _applies(func) or lanes_of(func.body, family_of(func.attrs["target"])) is None:
            return func
        return func.with_body(tvm_ffi.structural_map(func.body, [(tirx.AttrStmt, _describe)]))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.DescribeThreads")


def _count_to_end(loop: tirx.For) -> tirx.Stmt:
    if not (isinstance(loop.min, tirx.IntImm) and isinstance(loop.extent, tirx.IntImm) and loop.extent.value > 1):
        return loop
    counter = tirx.decl_buffer((1,), loop.loop_var.ty.dtype, "turn", scope="local")
    turn = tirx.BufferLoad(counter, [0])
    body = [tirx.Bind(loop.loop_var, turn), loop.body, tirx.BufferStore(counter, loop.loop_var + 1, [0])]
    start = [tirx.AllocBuffer(counter), tirx.BufferStore(counter, loop.min, [0])]
    return tirx.SeqStmt([*start, tirx.While(turn != loop.min + loop.extent, tirx.SeqStmt(body))])


def CountToEnd() -> tvm.transform.Pass:
    """End each loop by `!=`. TVM's `for` has only `<`.

    From that, the compiler tests the count before it adds to it, so the loop is left from its middle. Xe-LP takes
    such a loop for divergent, and guards each message in it with a further instruction. A loop of one turn stays as it
    is: the compiler removes only that form, and around the other it spills the sums.
    """

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        if not _applies(func) or lanes_of(func.body, family_of(func.attrs["target"])) is None:
            return func
        return func.with_body(tvm_ffi.structural_map(func.body, [(tirx.For, _count_to_end)]))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.CountToEnd")
