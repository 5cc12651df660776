"""The Relax operators that have a template, as workloads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm import ir, relax, tirx

from .. import workloads
from ..errors import Error
from ..workloads import Shape, Workload


def shape_of(expr: relax.Expr) -> Shape | None:
    """A tensor's shape, if it is static."""
    shape = expr.ty.shape if isinstance(expr.ty, relax.TensorType) else None
    static = isinstance(shape, relax.ShapeExpr) and all(isinstance(extent, tirx.IntImm) for extent in shape.values)
    return tuple(map(int, shape.values)) if static else None  # type: ignore[union-attr]


def dtype_of(expr: relax.Expr) -> str:
    """A tensor's element type."""
    return str(expr.ty.dtype)


def operator_of(value: relax.Expr) -> str | None:
    """The name of the operator that a value calls."""
    return str(value.op.name) if isinstance(value, ir.Call) and isinstance(value.op, ir.Op) else None


def _ints(values: Any) -> Shape:
    return tuple(map(int, values))


def _window(attrs: Any) -> dict[str, Any]:
    return dict(stride=_ints(attrs.strides), padding=_ints(attrs.padding), dilation=_ints(attrs.dilation))


def _conv2d(attrs: Any, dtype: str, data: Shape, weight: Shape) -> Workload | None:
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "OIHW", "NCHW"):
        return None
    return workloads.Conv2d(data, weight, groups=int(attrs.groups), dtype=dtype, **_window(attrs))


def _conv2d_transpose(attrs: Any, dtype: str, data: Shape, weight: Shape) -> Workload | None:
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "IOHW", "NCHW"):
        return None
    groups, extra = int(attrs.groups), _ints(attrs.output_padding)
    return workloads.Conv2dTranspose(data, weight, groups=groups, dtype=dtype, output_padding=extra, **_window(attrs))


def _matmul(_attrs: Any, dtype: str, data: Shape, weight: Shape) -> Workload:
    return workloads.Matmul(data if len(data) > 1 else (1, *data), weight if len(weight) > 1 else (*weight, 1), dtype)


def _pool(kind: str) -> Callable[..., Workload | None]:
    def describe(attrs: Any, dtype: str, data: Shape) -> Workload | None:
        if (attrs.layout, attrs.out_layout) != ("NCHW", "NCHW"):
            return None
        flags = dict(ceil_mode=bool(attrs.ceil_mode), count_include_pad=kind == "avg" and bool(attrs.count_include_pad))
        return workloads.Pool2d(data, _ints(attrs.pool_size), kind, dtype=dtype, **flags, **_window(attrs))

    return describe


def _global_pool(kind: str) -> Callable[..., Workload | None]:
    def describe(attrs: Any, dtype: str, data: Shape) -> Workload | None:
        spatial = len(data) == 4 and attrs.axis is not None and sorted(int(a) % 4 for a in attrs.axis) == [2, 3]
        return workloads.GlobalPool(data, kind, dtype) if spatial and attrs.keepdims else None

    return describe


WORKLOADS: dict[str, Callable[..., Workload | None]] = {
    "relax.nn.conv2d": _conv2d,
    "relax.nn.conv2d_transpose": _conv2d_transpose,
    "relax.matmul": _matmul,
    "relax.nn.max_pool2d": _pool("max"),
    "relax.nn.avg_pool2d": _pool("avg"),
    "relax.mean": _global_pool("avg"),
    "relax.max": _global_pool("max"),
    "relax.sum": _global_pool("sum"),
    "relax.nn.softmax": lambda attrs, dtype, data: workloads.Softmax(data, int(attrs.axis), dtype=dtype),
}
"""By operator: from its attributes, its type and its inputs' shapes to a workload, or None."""

RESHAPES = ("relax.reshape", "relax.flatten", "relax.squeeze", "relax.expand_dims")


def workload_of(call: relax.Expr) -> Workload | None:
    """The workload of a call, if a template takes it."""
    describe = WORKLOADS.get(operator_of(call) or "")
    if describe is None:
        return None
    shapes, output = [shape_of(arg) for arg in call.args], shape_of(call)
    if output is None or None in shapes or any(dtype_of(arg) != dtype_of(call) for arg in call.args):
        return None
    try:
        workload = describe(call.attrs, dtype_of(call), *shapes)
    except Error:
        return None  # Another type, or an empty tensor: TVM's own definition takes those.
    if workload is not None and workload.output_dtype != dtype_of(call):
        return None  # A product of bytes that wraps around to bytes.
    return workload if workload is not None and math.prod(workload.output) == math.prod(output) else None


def is_reshape(call: relax.Expr) -> bool:
    """Whether a call only gives a static tensor another shape."""
    return operator_of(call) in RESHAPES and None not in (shape_of(call), shape_of(call.args[0]))
