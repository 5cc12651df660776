"""Arithmetic on 8- and 16-bit integers, which OpenCL C promotes to `int`."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..dtypes import DTYPES, INTEGERS
from .addresses import is_load

_SMALL = frozenset(name for name in INTEGERS if DTYPES[name].bits < 32)
_BITWISE = (tirx.BitwiseAnd, tirx.BitwiseNot, tirx.BitwiseOr, tirx.BitwiseXor, tirx.LShift, tirx.RShift)
_OPERATORS = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, *_BITWISE, ir.Call)


def _cast_back(node: ir.Expr) -> ir.Expr:
    dtype = str(getattr(node.ty, "dtype", ""))
    return tirx.Cast(dtype, tirx.Cast("int32", node)) if dtype in _SMALL and not is_load(node) else node


def _literal(node: tirx.IntImm) -> ir.Expr:
    """The least int32 is printed as a literal that C takes for a `long`."""
    least = node.value == -(2**31) and str(node.ty.dtype) == "int32"
    return tirx.Cast("int32", tirx.IntImm("int64", node.value)) if least else node


def KeepSmallIntegers() -> tvm.transform.Pass:
    """Convert each result back. Else it would not wrap around, and `select`, `min` and `max` would be ambiguous."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        return func.with_body(tvm_ffi.structural_map(func.body, [(_OPERATORS, _cast_back), (tirx.IntImm, _literal)]))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.KeepSmallIntegers")
