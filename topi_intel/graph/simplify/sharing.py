"""Identical subexpressions, computed once.

TVM's `EliminateCommonSubexpr` hashes every byte of every weight, and leaves an alias that would end a fused kernel.
"""

from __future__ import annotations

from tvm import relax

from ...ir import op_name
from ..rewriter import Rewriter

_UNSHARED = frozenset({"nn.pad", "permute_dims"})


class Sharer(Rewriter):
    """Rebuilds a block with one call in the place of all that equal it."""

    def rebuild(self, binding: relax.VarBinding) -> relax.Expr:
        call = self.substitute(binding.value)
        # A move costs nothing where its one reader reads through it, and a kernel once two share it.
        if not op_name(call) or op_name(call) in _UNSHARED or "inplace" in op_name(call):
            return self.emit(call)
        return self.shared(call)
