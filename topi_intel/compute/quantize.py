"""Between real numbers and their integers, as ONNX defines it; and the integer products as bare formulas."""

from __future__ import annotations

import numpy as np
from tvm import te, tirx

from ..workloads import Conv2d, Dense
from .operand import Expr, Operand, let


def quantize(x: Expr, scale: Expr, zero_point: Expr, dtype: str) -> Expr:
    """`x / scale`, rounded to the nearest even integer, plus the zero point, saturated. NaN gives the lowest value."""
    low, high = (tirx.const(float(bound), "float32") for bound in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    steps = tirx.nearbyint(x.astype("float32") / scale.astype("float32")) + zero_point.astype("float32")
    return let(steps, lambda v: tirx.Select(v > low, tirx.Select(v < high, v, high), low)).astype(dtype)


def dequantize(q: Expr, scale: Expr, zero_point: Expr, dtype: str) -> Expr:
    """`(q - zero_point) * scale`."""
    return ((q.astype("int32") - zero_point.astype("int32")).astype("float32") * scale.astype("float32")).astype(dtype)


def _centred(weight: Expr, output: Expr, zero_points: te.Tensor | None) -> Expr:
    return weight.astype("int32") - (0 if zero_points is None else zero_points(output).astype("int32"))


def integer_conv2d(conv: Conv2d, data: te.Tensor, weight: te.Tensor, zero_points: te.Tensor | None = None) -> te.Tensor:
    """The workload on plain tensors."""

    def element(image: Expr, output: Expr, *place: Expr) -> Expr:
        k, *taps = over = [te.reduce_axis((0, size), f"k{axis}") for axis, size in enumerate(conv.weight[1:])]
        at = (place[i] * conv.stride[i] + taps[i] * conv.dilation[i] - conv.padding[i] for i in range(2))
        channel = output // conv.group_outputs * conv.group_inputs + k
        value = Operand.of(data).guarded(image, channel, *at, fill=conv.pad_value)
        return te.sum(value.astype("int32") * _centred(weight(output, *over), output, zero_points), axis=over)

    return te.compute(conv.output, element, name="integer_conv2d")


def integer_dense(dense: Dense, data: te.Tensor, weight: te.Tensor, zero_points: te.Tensor | None = None) -> te.Tensor:
    """The workload as a graph holds it: data with any leading axes, and weights as (inputs, outputs)."""
    k = te.reduce_axis((0, dense.data[1]), "k")

    def element(*index: Expr) -> Expr:
        *row, output = index
        return te.sum(data(*row, k).astype("int32") * _centred(weight(k, output), output, zero_points), axis=k)

    return te.compute((*data.shape[:-1], dense.weight[0]), element, name="integer_dense")
