"""Keeps a long fused chain from growing exponentially in TVM's passes."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx


def _seal(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    bound: set[tirx.Var] = set()
    tvm_ffi.structural_walk(func.body, [(tirx.Let, lambda node: bound.add(node.var))])

    def seal(node: tirx.Let) -> tirx.Let:
        used: set[tirx.Var] = set()
        tvm_ffi.structural_walk(node.value, [(tirx.Var, used.add)])
        if used.isdisjoint(bound):
            return node
        # A call with no name prints as parentheses.
        return tirx.Let(node.var, tirx.call_extern(str(node.value.ty.dtype), "", node.value), node.body)

    return func.with_body(tvm_ffi.structural_map(func.body, [(tirx.Let, seal)])) if bound else func


def SealLets() -> tvm.transform.Pass:
    """Hide from TVM's analyzer each value that is bound in terms of another.

    The analyzer writes out every pure binding in full, so a chain of twenty activations would take hours.
    """
    return tirx.transform.prim_func_pass(_seal, opt_level=0, name="topi_intel.SealLets")
