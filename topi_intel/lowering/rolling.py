"""An epilogue as loops over a copy of its tile, which the driver compiles once, and not once for each value."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..ir import collect

ROLLED = "topi_intel.rolled"
"""Loop annotation: this nest only reads private arrays, and is to stay loops."""


def _rolled(nest: tirx.For) -> tirx.Stmt:
    """An index that is not constant would keep the sums themselves out of registers."""
    read = dict.fromkeys(load.source for load in collect(nest, ir.TensorLoad) if load.source.scope() == "local")
    copies = {array: tirx.decl_buffer(array.shape, array.dtype, "finished", scope="local") for array in read}
    before: list[tirx.Stmt] = []
    for array, copy in copies.items():
        at = tirx.Var("at", "int32")
        move = tirx.BufferStore(copy, tirx.BufferLoad(array, [at]), [at])
        before += [tirx.AllocBuffer(copy), tirx.For(at, 0, array.shape[0], tirx.ForKind.UNROLLED, move)]

    def load(node: ir.TensorLoad) -> ir.Expr:
        return tirx.BufferLoad(copies[node.source], node.indices) if node.source in copies else node

    body = tvm_ffi.structural_map(nest.body, [(ir.TensorLoad, load)])
    rolled = tirx.For(nest.loop_var, nest.min, nest.extent, tirx.ForKind.SERIAL, body)
    return tirx.SeqStmt([*before, rolled]) if before else rolled


def RollEpilogues() -> tvm.transform.Pass:
    """Have each nest that is marked `ROLLED` read a copy of its private arrays."""

    def visit(loop: tirx.For, mutator: Any) -> tirx.Stmt:
        return _rolled(loop) if ROLLED in loop.annotations else mutator.default_mutate(loop)

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        skip = (tirx.BufferStore, tirx.Evaluate), lambda statement, _: statement
        return func.with_body(tvm_ffi.structural_mutate(func.body, [(tirx.For, visit), skip]))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.RollEpilogues")
