"""An even number of threads in each work-group that runs `dpas` on 8 lanes.

DG2 runs execution units in fused pairs, and has an erratum where a work-group with `dpas` leaves half of a pair empty.
The driver unfuses them for an odd work-group, but it counts work-items, of which ours always have a multiple of 8.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..ir import collect
from .dpas import Dpas
from .lanes import map_kernels, threads_of

FUSED_LANES = 8
"""The sub-group size of `dpas` on the GPUs that fuse execution units."""


def _bound(tag: str, var: tirx.Var, extent: ir.Expr, body: tirx.Stmt) -> tirx.Stmt:
    thread = tirx.IterVar(ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
    return tirx.AttrStmt(thread, "thread_extent", extent, body)


def _paired(kernel: tirx.Stmt) -> tirx.Stmt:
    threads = threads_of(kernel)
    count = math.prod(extent for tag, (_, extent) in threads.items() if tag.startswith("threadIdx")) // FUSED_LANES
    if count % 2 == 0 or threads.get("threadIdx.x", (None, 0))[1] != FUSED_LANES or "threadIdx.z" in threads:
        return kernel
    fused = any(getattr(Dpas.of(call), "lanes", 0) == FUSED_LANES for call in collect(kernel, ir.Call))
    # Two work-groups cannot share their local memory, so a template that has some must choose an even count itself.
    if not fused or any(each.buffer.scope().startswith("shared") for each in collect(kernel, tirx.AllocBuffer)):
        return kernel

    def pair_up(attr: tirx.AttrStmt) -> tirx.Stmt:
        if attr.attr_key != "thread_extent" or attr.node.thread_tag != "blockIdx.x":
            return attr
        pair, member, groups = tirx.Var("pair", "int32"), tirx.Var("member", "int32"), attr.value.astype("int32")
        # With an odd number of work-groups, the last is run twice, and stores the same values twice.
        group = tirx.min(2 * pair + member, groups - 1).astype(str(attr.node.var.ty.dtype))
        body = tirx.SeqStmt([tirx.Bind(attr.node.var, group), attr.body])
        return _bound(
            "blockIdx.x", pair, (groups + 1) // 2, _bound("threadIdx.z", member, tirx.const(2, "int32"), body)
        )

    return tvm_ffi.structural_map(kernel, [(tirx.AttrStmt, pair_up)])


def PairOddWorkGroups() -> tvm.transform.Pass:
    """Run two such work-groups as one, wherever one has an odd number of sub-groups."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        return map_kernels(func, _paired)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.PairOddWorkGroups")
