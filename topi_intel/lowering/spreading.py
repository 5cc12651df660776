"""Loops of open extents as work-groups.

Fused, they would fill every index with divisions by variables, which TVM cannot see through. So a schedule only marks
them, all other passes see plain loops, and this one numbers their iterations at the end.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from .lanes import map_kernels

SPREAD = "topi_intel.spread"
"""Loop annotation, inside a `blockIdx.x` of one: work-groups share it out, each doing about this many iterations."""

_LOOPS_IN_TURN = 3
"""A work-group's iterations lie in so many of the innermost loops."""


def _spread(kernel: tirx.AttrStmt) -> tirx.Stmt:
    loops: list[tirx.For] = []
    tvm_ffi.structural_walk(kernel, [(tirx.For, lambda loop: loops.extend([loop] * (SPREAD in loop.annotations)))])
    if not loops:
        return kernel
    work_group = tirx.Var("work_group", "int32")
    rest, room, total = work_group, tirx.const(int(loops[0].annotations[SPREAD]), "int32"), tirx.const(1, "int32")
    binds, shares = [], {}
    for level, loop in enumerate(loops):  # From the inside.
        extent = loop.extent.astype("int32")
        share = room if level < _LOOPS_IN_TURN else tirx.const(1, "int32")
        count, number, after = (extent + share - 1) // share, tirx.Var("number", "int32"), tirx.Var("rest", "int32")
        if loop is loops[-1]:
            binds.append(tirx.Bind(number, rest))
        else:
            binds += [tirx.Bind(number, tirx.truncmod(rest, count)), tirx.Bind(after, tirx.truncdiv(rest, count))]
        shares[loop.loop_var], rest, total = (number * share, share), after, total * count
        room = room if _is_one(room) else tirx.max(room // tirx.max(extent, 1), 1)

    def own_share(loop: tirx.For) -> tirx.Stmt:
        if loop.loop_var not in shares:
            return loop
        (start, share), turn = shares[loop.loop_var], tirx.Var("turn", "int32")
        at = start if _is_one(share) else start + turn
        body = tirx.SeqStmt([tirx.Bind(loop.loop_var, at.astype(str(loop.loop_var.ty.dtype))), loop.body])
        count = tirx.min(share, loop.extent.astype("int32") - start)
        return body if _is_one(share) else tirx.For(turn, 0, count, tirx.ForKind.SERIAL, body)

    def numbered(attr: tirx.AttrStmt) -> tirx.Stmt:
        if attr.attr_key != "thread_extent" or attr.node.thread_tag != "blockIdx.x":
            return attr
        thread = tirx.IterVar(ir.Range(0, total), work_group, attr.node.iter_type, attr.node.thread_tag)
        return tirx.AttrStmt(thread, attr.attr_key, total, tirx.SeqStmt([*binds, attr.body]))

    return tvm_ffi.structural_map(kernel, [(tirx.For, own_share), (tirx.AttrStmt, numbered)])


def _is_one(value: ir.Expr) -> bool:
    return isinstance(value, tirx.IntImm) and value.value == 1


def SpreadLoops() -> tvm.transform.Pass:
    """Give each work-group its iterations of the loops that have the annotation `SPREAD`."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        return map_kernels(func, _spread)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.SpreadLoops")
