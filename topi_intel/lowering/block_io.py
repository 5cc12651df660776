"""Block reads and writes for the global accesses that provably meet the extension's conditions."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import ir, tirx

from ..target import family_of
from .intrinsics import ELEMENTS, READ_ALIGNMENT, WRITE_ALIGNMENT, BlockAccess
from .lanes import GENERIC, LaneRewriter, lanes_of, map_kernels
from .vectorize import vectorize

BLOCK_IO = "topi_intel.block_io"
"""Function attribute, for users: False keeps the function's accesses plain."""


class _Blocks(LaneRewriter):
    """All lanes together, at `base + lane`, aligned. Buffers themselves start on at least 64 bytes."""

    def _base(self, buffer: tirx.Var, index: ir.Expr, alignment: int) -> ir.Expr | None:
        if not self.converged or buffer.scope() != "global" or str(buffer.dtype) not in ELEMENTS:
            return None
        base = self.block_base(index)
        return base if base is not None and self.multiple(base, alignment // ELEMENTS[str(buffer.dtype)].size) else None

    def load(self, node: ir.TensorLoad) -> ir.Expr:
        base = self._base(node.source, node.indices[0], READ_ALIGNMENT)
        return node if base is None else BlockAccess("read", str(node.source.dtype)).call(node.source.data, base)

    def store(self, node: tirx.BufferStore) -> tirx.Stmt:
        base = self._base(node.buffer, node.indices[0], WRITE_ALIGNMENT)
        if base is None:
            return node
        return tirx.Evaluate(BlockAccess("write", str(node.buffer.dtype)).call(node.buffer.data, base, node.value))


def LowerBlockIO(enabled: bool = True) -> tvm.transform.Pass:
    """Turn qualifying global accesses into block reads and writes, as wide as the target gains from."""

    def lower(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])

        def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
            lanes = lanes_of(kernel, family)
            if lanes is None:
                return kernel
            kernel = _Blocks(kernel, lanes).run()
            return vectorize(kernel, lanes.size, family) if family.gpu else kernel

        wanted = enabled and func.attrs.get(BLOCK_IO, True)
        return map_kernels(func, rewrite) if wanted and family.sub_groups and GENERIC not in func.attrs else func

    return tirx.transform.prim_func_pass(lower, opt_level=0, name="topi_intel.LowerBlockIO")
