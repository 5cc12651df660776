"""Operators that are written in bfloat16 compute in float32. `ToHalf` may store their values in 16 bits again."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax

from ...ir import bindings_of, leaf_types, op_name
from ..rewriter import Rewriter, rewrite
from ..simplify.constants import fold_constants
from .sums import with_result_type


def _has_bfloat16(value: relax.Expr) -> bool:
    return any(str(getattr(leaf, "dtype", "")) == "bfloat16" for leaf in leaf_types(value.ty))


def _computes_in_bfloat16(value: relax.Expr) -> bool:
    """A cast is a rounding that the model asks for, and the types of a called function are fixed."""
    return op_name(value) not in ("", "astype") and not value.ty_args and any(map(_has_bfloat16, (value, *value.args)))


class _Widener(Rewriter):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module, [fold_constants])
        self._unrounded: dict[relax.Expr, relax.Expr] = {}

    def rebuild(self, binding: relax.VarBinding) -> relax.Expr:
        call = self.substitute(binding.value)
        if op_name(call) == "astype":
            return self.emit(self.with_arguments(call, [self._unrounded.get(call.args[0], call.args[0])]))
        if not _computes_in_bfloat16(binding.value):
            return self.emit(call)
        old, args = binding.value, [self._wide(arg) for arg in call.args]
        narrow = str(getattr(old.ty, "dtype", "")) == "bfloat16"
        wide = with_result_type(old, args, "float32") if narrow else self.with_arguments(call, args)
        return self._rounded(self.emit(wide), old.ty)

    def _wide(self, value: relax.Expr) -> relax.Expr:
        if not _has_bfloat16(value):
            return value
        if isinstance(value.ty, relax.TupleType):
            items = (self.emit(relax.TupleGetItem(value, index)) for index in range(len(value.ty.fields)))
            return relax.Tuple([self._wide(item) for item in items])
        return self._unrounded[value] if value in self._unrounded else self.emit(relax.op.astype(value, "float32"))

    def _rounded(self, value: relax.Expr, kind: tvm.ir.Type) -> relax.Expr:
        """A result in its old type, for readers that need that."""
        if isinstance(kind, relax.TupleType):
            items = (self.emit(relax.TupleGetItem(value, index)) for index in range(len(kind.fields)))
            return self.emit(relax.Tuple([self._rounded(*pair) for pair in zip(items, kind.fields, strict=True)]))
        if str(getattr(kind, "dtype", "")) != "bfloat16":
            return value
        self._unrounded[rounded := self.emit(relax.op.astype(value, "bfloat16"))] = value
        return rounded


def WidenBfloat16() -> tvm.transform.Pass:
    """After it, only casts and the user's own functions touch bfloat16."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        functions = (each for each in module.functions.values() if isinstance(each, relax.Function))
        if not any(_computes_in_bfloat16(binding.value) for each in functions for binding in bindings_of(each)):
            return module
        module = relax.transform.ConvertToDataflow(min_size=1)(module)
        return rewrite(module, lambda: _Widener(module))

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.WidenBfloat16")
