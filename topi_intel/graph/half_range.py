"""What float16 cannot hold: large or vanishing constants, and long sums."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..errors import Error
from .fold_rewriter import Rewriter, array_of, op_name
from .operators import workload_of

LARGEST = float(np.finfo(np.float16).max)
SMALLEST = float(np.finfo(np.float16).smallest_normal) / 16
"""Below this, float16 keeps fewer than 7 of its 11 bits."""

_WAY_OUT = 'use precision "float32", or rescale that layer'
# Their constants are only compared with, in float32, and exporters write "no bound" as the largest float.
_BOUNDS = frozenset("maximum minimum equal not_equal less less_equal greater greater_equal".split())
_PRODUCTS = frozenset({"matmul", "nn.conv2d", "nn.conv2d_transpose"})
SUMS = _PRODUCTS | frozenset(
    """
    collapse_sum_like collapse_sum_to cumprod cumsum einsum mean prod std sum variance nn.adaptive_avg_pool1d
    nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d nn.attention nn.attention_bias nn.avg_pool1d nn.avg_pool2d
    nn.avg_pool3d nn.conv1d nn.conv1d_transpose nn.conv3d nn.conv3d_transpose nn.group_norm nn.instance_norm
    nn.layer_norm nn.log_softmax nn.rms_norm nn.softmax
    """.split()
)


def _checked_peak(array: np.ndarray, what: str) -> float:
    """The largest finite magnitude, which float16 must reach."""
    peak = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
    if peak > LARGEST:
        raise Error(f"{what} holds {peak:.3g}, outside float16's range of ±{LARGEST:.0f}; {_WAY_OUT}")
    return peak


def narrowed_weight(weight: np.ndarray, operator: str) -> np.ndarray:
    """Weights in float16, unless that would make them infinite or leave little of them."""
    what = f"the weight of shape {weight.shape} of a {operator}, with any BatchNorm folded in,"
    peak = _checked_peak(weight, what)
    if 0 < peak < SMALLEST:
        raise Error(f"{what} holds nothing above {peak:.3g}, too small for float16's range; {_WAY_OUT}")
    return weight.astype(np.float16)


def CheckConstants() -> tvm.transform.Pass:
    """Refuse a constant that would carry a result out of float16's range. `ToHalf` checks the weights."""

    def check(call: relax.Expr) -> None:
        name = op_name(call)
        if not name or name in _BOUNDS or name in _PRODUCTS:
            return
        for operand in (field for arg in call.args for field in getattr(arg, "fields", [arg])):
            array = array_of(operand)
            if array is not None and array.dtype == np.float32:
                reader = call.args[0].name_hint if name == "call_tir" else name
                _checked_peak(array, f"a constant of shape {array.shape}, read by {reader},")

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        for block in module["main"].body.blocks:
            for binding in block.bindings:
                check(binding.value)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.CheckConstants")


def with_result_type(call: relax.Call, args: list[relax.Expr], dtype: str) -> relax.Call:
    """The same operator on arguments of another type. Some operators note their result's type in an attribute."""
    attrs = call.attrs
    for name in ("out_dtype", "dtype"):
        if attrs is not None and str(getattr(attrs, name, None)) == str(call.ty.dtype):
            info = type(attrs).__tvm_ffi_type_info__
            fields = {field.name: getattr(attrs, field.name) for field in info.fields}
            attrs = tvm.ir.make_node(info.type_key, **{**fields, name: dtype})
    return relax.Call(call.op, args, attrs)


def widen_sums(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """A rule of `Simplify`: a float16 sum that no template takes runs in float32, as the templates' own do."""
    if op_name(call) not in SUMS or str(getattr(call.ty, "dtype", "")) != "float16" or workload_of(call) is not None:
        return None

    def widened(arg: relax.Expr) -> relax.Expr:
        if isinstance(arg, relax.Tuple):
            return relax.Tuple([widened(field) for field in arg.fields])
        half = isinstance(arg.ty, relax.TensorType) and str(arg.ty.dtype) == "float16"
        return rewriter.emit(relax.op.astype(arg, "float32")) if half else arg

    wide = rewriter.emit(with_result_type(call, [widened(arg) for arg in call.args], "float32"))
    return rewriter.emit(relax.op.astype(wide, "float16"))
