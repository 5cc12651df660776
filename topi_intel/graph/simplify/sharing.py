"""Identical subexpressions, computed once.

TVM's `EliminateCommonSubexpr` hashes every byte of every weight, and leaves an alias that would end a fused kernel.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable

import tvm_ffi
from tvm import ir, relax

from ...ir import array_of, op_name
from ..rewriter import Rewriter

_UNSHARED = frozenset({"nn.pad", "permute_dims"})
_SMALL = 64
"""Constants of up to so many elements are the same if their values are; larger ones only if they are one object."""


def _identity(value: relax.Expr) -> Hashable:
    if isinstance(value, relax.Tuple):
        return tuple(map(_identity, value.fields))
    array = array_of(value)
    if array is not None and array.size <= _SMALL:
        return array.shape, array.dtype.str, array.tobytes()
    return value if isinstance(value, relax.Var) or array is not None else tvm_ffi.structural_hash(value)


class Sharer(Rewriter):
    """Rebuilds a block with one call in the place of all that equal it."""

    def __init__(self, module: ir.IRModule) -> None:
        super().__init__(module)
        self._calls: dict[Hashable, list[tuple[relax.Call, relax.Expr]]] = collections.defaultdict(list)

    def rebuild(self, binding: relax.VarBinding) -> relax.Expr:
        call = self.substitute(binding.value)
        # A move costs nothing where its one reader reads through it, and a kernel once two share it.
        if not op_name(call) or op_name(call) in _UNSHARED or "inplace" in op_name(call):
            return self.emit(call)
        call = self._builder.normalize(call)
        earlier = self._calls[op_name(call), tuple(map(_identity, call.args))]
        for other, value in earlier:
            if tvm_ffi.structural_equal(other, call):
                return value
        earlier.append((call, self.emit(call)))
        return earlier[-1][1]
