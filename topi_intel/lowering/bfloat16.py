"""bfloat16, which OpenCL lacks: it is kept as the upper 16 bits of a float32, and computed in float32."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx

from .intrinsics import PREFIX
from .lanes import is_call

_BITS = PREFIX + "bfloat16"
WRAPPERS = {_BITS: f"#define {_BITS}(bits) ((ushort)(bits))"}

_TYPE = re.compile(r'"bfloat16(?=(x\d+)?")')
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_MOVING_CALLS = ("call_extern", "call_pure_extern", "if_then_else", "reinterpret", "address_of")


def _is_bfloat16(value: ir.Expr) -> bool:
    return str(getattr(value.ty, "dtype", "")).startswith("bfloat16")


def _like(value: ir.Expr, dtype: str) -> str:
    """A type with as many lanes as a value has."""
    lanes = value.ty.dtype.lanes
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def _cast(value: ir.Expr, dtype: str) -> ir.Expr:
    return value.astype(_like(value, dtype))


def _reinterpret(value: ir.Expr, dtype: str) -> ir.Expr:
    return tirx.reinterpret(_like(value, dtype), value)


def _widened(value: ir.Expr) -> ir.Expr:
    if not _is_bfloat16(value):
        return value
    return _reinterpret(_cast(_reinterpret(value, "uint16"), "uint32") << tirx.const(16, "uint32"), "float32")


def _rounded(value: ir.Expr) -> ir.Expr:
    """To the nearest, ties to even. A NaN is kept apart, since the carry could make it infinite or zero."""
    bits = tirx.Var("bits", _like(value, "uint32"))

    def number(n: int) -> ir.Expr:
        lanes = value.ty.dtype.lanes
        return tirx.const(n, "uint32") if lanes == 1 else tirx.Broadcast(tirx.const(n, "uint32"), lanes)

    nearest = (bits + number(0x7FFF) + ((bits >> number(16)) & number(1))) >> number(16)
    upper = tirx.Select((bits & number(0x7FFFFFFF)) > number(0x7F800000), number(0x7FC0), nearest)
    upper = tirx.Let(bits, _reinterpret(_cast(value, "float32"), "uint32"), upper)
    return _reinterpret(_cast(upper, "uint16"), "bfloat16")


def _convert(node: tirx.Cast) -> ir.Expr:
    if _is_bfloat16(node):
        return _rounded(_widened(node.value))
    return _widened(node.value).astype(str(node.ty.dtype)) if _is_bfloat16(node.value) else node


def _binary(node: ir.Expr) -> ir.Expr:
    if not _is_bfloat16(node.a):
        return node
    result = type(node)(_widened(node.a), _widened(node.b))
    return _rounded(result) if _is_bfloat16(node) else result


def _function(node: ir.Call) -> ir.Expr:
    if not _is_bfloat16(node) or any(is_call(node, name) for name in _MOVING_CALLS):
        return node
    return _rounded(tirx.call_intrin(_like(node, "float32"), node.op.name, *map(_widened, node.args)))


def _literal(node: tirx.FloatImm) -> ir.Expr:
    if not _is_bfloat16(node):
        return node
    with np.errstate(over="ignore"):
        bits = int(np.array(node.value, np.float32).astype("bfloat16").view(np.uint16))
    return tirx.call_pure_extern("bfloat16", _BITS, tirx.const(bits, "int32"))


def LowerBfloat16() -> tvm.transform.Pass:
    """Compute in float32 until bfloat16 is only moved, then make it uint16. TVM's own passes round NaN wrongly."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        if not _TYPE.search(ir.save_json(func)):
            return func
        rules = [(tirx.Cast, _convert), ((*_ARITHMETIC, *_COMPARISONS), _binary), (ir.Call, _function)]
        func = func.with_body(tvm_ffi.structural_map(func.body, [*rules, (tirx.FloatImm, _literal)]))
        # `structural_map` does not reach the types of expressions, and the serialised form has them all.
        return ir.load_json(_TYPE.sub('"uint16', ir.save_json(func)))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.LowerBfloat16")
