"""Joins indices that a definition took apart only to fit a buffer's shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, sym, tirx


def _paired(indices: Sequence[ir.Expr], shape: Sequence[ir.Expr]) -> list[tuple[ir.Expr, ir.Expr]]:
    """Each index with its extent. Neighbours `x // n` and `x % n` are one: TVM sees that only for a constant n."""
    axes: list[tuple[ir.Expr, ir.Expr]] = []
    for index, extent in zip(indices, shape, strict=True):
        before = axes[-1][0] if axes and not isinstance(extent, tirx.IntImm) else None
        halves = isinstance(before, tirx.FloorDiv) and isinstance(index, tirx.FloorMod)
        if halves and tvm_ffi.structural_equal([before.a, before.b, extent], [index.a, index.b, index.b]):  # type: ignore[union-attr]
            axes[-1] = index.a, axes[-1][1] * extent
        else:
            axes.append((index, extent))
    return axes


def _join(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    analyzer = sym.Analyzer()
    params = set(func.params)

    def joined(buffer: tirx.Var, indices: Sequence[ir.Expr]) -> list[ir.Expr] | None:
        if buffer not in params or len(buffer.strides) or not any(isinstance(i, tirx.FloorMod) for i in indices[1:]):
            return None
        (offset, _), *rest = _paired(indices, buffer.shape)
        for index, extent in rest:
            offset = offset * extent + index
        return [tirx.const(0, offset.ty.dtype)] * (len(indices) - 1) + [analyzer.simplify(offset)]

    def load(node: ir.TensorLoad) -> ir.Expr:
        indices = joined(node.source, list(node.indices))
        return node if indices is None else tirx.BufferLoad(node.source, indices)

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        indices = joined(node.buffer, list(node.indices))
        return node if indices is None else tirx.BufferStore(node.buffer, node.value, indices)

    return func.with_body(tvm_ffi.structural_map(func.body, [(ir.TensorLoad, load), (tirx.BufferStore, store)]))


def JoinIndices() -> tvm.transform.Pass:
    """Fold `[p // width, p % width]` back into the offset `p`.

    TVM flattens buffers after it has substituted the loop variables. By then its simplifier has reshaped the two
    halves separately and cannot join them, which leaves a division for each pixel of a tile.
    """
    return tirx.transform.prim_func_pass(_join, opt_level=0, name="topi_intel.JoinIndices")
