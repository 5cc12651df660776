"""Sums that would lose digits, or overflow, in float16."""

from __future__ import annotations

from collections.abc import Mapping

import tvm
from tvm import relax

from ...ir import op_name
from ..rewriter import Rewriter

PRODUCTS = frozenset({"matmul", "nn.conv2d", "nn.conv2d_transpose"})


SUMS = PRODUCTS | frozenset(
    """
    collapse_sum_like collapse_sum_to cumprod cumsum einsum mean prod std sum variance nn.adaptive_avg_pool1d
    nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d nn.attention nn.attention_bias nn.avg_pool1d nn.avg_pool2d
    nn.avg_pool3d nn.conv1d nn.conv1d_transpose nn.conv3d nn.conv3d_transpose nn.group_norm nn.instance_norm
    nn.layer_norm nn.log_softmax nn.rms_norm nn.softmax
    """.split()
)


def with_result_type(call: relax.Call, args: list[relax.Expr], dtype: str) -> relax.Call:
    """The same operator on arguments of another type. Some operators note their result's type in an attribute."""
    attrs = call.attrs
    for name in ("out_dtype", "dtype"):
        if attrs is not None and str(getattr(attrs, name, None)) == str(call.ty.dtype):
            info = type(attrs).__tvm_ffi_type_info__
            fields = {field.name: getattr(attrs, field.name) for field in info.fields}
            attrs = tvm.ir.make_node(info.type_key, **{**fields, name: dtype})
    return relax.Call(call.op, args, attrs)


def in_float32(rewriter: Rewriter, call: relax.Call, known: Mapping[relax.Expr, relax.Expr]) -> relax.Expr:
    """A float16 call's result in float32. `known` has the arguments that exist so already."""

    def widened(arg: relax.Expr) -> relax.Expr:
        if isinstance(arg, relax.Tuple):
            return relax.Tuple([widened(field) for field in arg.fields])
        if arg in known:
            return known[arg]
        half = isinstance(arg.ty, relax.TensorType) and str(arg.ty.dtype) == "float16"
        return rewriter.emit(relax.op.astype(arg, "float32")) if half else arg

    return rewriter.emit(with_result_type(call, [widened(arg) for arg in call.args], "float32"))


def widen_sums(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """The last rule of matching: a float16 sum that no template takes runs in float32, as the templates' own do."""
    if op_name(call) not in SUMS or str(getattr(call.ty, "dtype", "")) != "float16":
        return None
    return rewriter.emit(relax.op.astype(in_float32(rewriter, call, {}), "float16"))
