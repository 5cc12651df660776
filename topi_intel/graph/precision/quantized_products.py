"""Convolutions and matrix products of quantised operands, as a product of bytes and the arithmetic that follows it.

    sum of (x - x_zero) (w - w_zero) = sum of x (w - w_zero)  -  x_zero * sum of (w - w_zero)

The template computes the first term, with the padding holding `x_zero`. The second is one number an output channel.
It and the scales are ordinary elementwise operators, which fuse as any others do.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
from tvm import relax

from ...errors import Error
from ...ir import array_of, constant, dtype_of, op_name, shape_of
from ...kernels.anchor import anchor
from ...kernels.conv.match import conv2d_of
from ...workloads import BYTES, Conv2d, Dense, Shape
from ..rewriter import Rewriter


class Declined(Exception):
    """No int8 template takes a product. The message says why."""


@dataclass(frozen=True)
class Integers:
    """An operand as `(values - zero_point) * scale`. Both broadcast against the values."""

    values: relax.Expr
    zero_point: relax.Expr
    """int32."""
    scale: relax.Expr | None = None

    @property
    def axes(self) -> set[int]:
        """Those along which the scale or the zero point varies."""
        rank = self.values.ty.ndim
        shapes = [_shape(each) for each in (self.zero_point, self.scale) if each is not None]
        return {rank - len(shape) + axis for shape in shapes for axis, size in enumerate(shape) if size > 1}


def _shape(value: relax.Expr) -> Shape:
    shape = shape_of(value)
    if shape is None or 0 in shape:
        raise Declined("a shape is open or empty")
    return shape


def _along(rewriter: Rewriter, vector: relax.Expr, axis: int, rank: int) -> relax.Expr:
    """One number, or one for each index of an axis, shaped to broadcast."""
    size = math.prod(_shape(vector))
    return rewriter.emit(relax.op.reshape(vector, [size if i == axis else 1 for i in range(rank)] if size > 1 else []))


def _integers(rewriter: Rewriter, value: relax.Expr) -> Integers:
    source, zero = rewriter.producer(value), constant(np.zeros((), np.int32))
    if source is not None and op_name(source) == "dequantize":
        values, rank = source.args[0], value.ty.ndim
        scale, zero_point = (_along(rewriter, each, int(source.attrs.axis) % rank, rank) for each in source.args[1:])
        wide = relax.op.astype(zero_point, "int32"), relax.op.astype(scale, "float32")
        return Integers(values, *map(rewriter.emit, wide))
    if "int" not in dtype_of(value):
        raise Declined("only one operand is quantised")
    if source is not None and op_name(source) == "reshape" and not (flat := _integers(rewriter, source.args[0])).axes:
        values, zero = relax.op.reshape(flat.values, _shape(value)), relax.op.reshape(flat.zero_point, [])
        return Integers(rewriter.emit(values), rewriter.emit(zero))
    if source is not None and op_name(source) == "subtract" and dtype_of(value) == "int32":
        if shape_of(source.args[0]) == _shape(value):
            value, zero = source.args
            source = rewriter.producer(value)
    widened = source is not None and op_name(source) == "astype" and dtype_of(value) == "int32"
    return Integers(source.args[0] if widened and source is not None else value, zero)


def is_quantized(rewriter: Rewriter, value: relax.Expr) -> bool:
    """Whether a value is dequantised, or is bytes, perhaps widened and less a zero point."""
    source = rewriter.producer(value)
    if source is not None and op_name(source) in ("subtract", "astype", "reshape") and dtype_of(value) == "int32":
        first = source.args[0]
        return dtype_of(first) in (*BYTES, "int32") and is_quantized(rewriter, first)
    return op_name(source) == "dequantize" or (isinstance(value.ty, relax.TensorType) and dtype_of(value) in BYTES)


@dataclass(frozen=True)
class _Weights:
    """Weights as the templates take them."""

    values: relax.Expr
    """int8."""
    zero_points: list[relax.Expr]
    """An int8 vector, or nothing where all are zero."""
    sums: relax.Expr
    """Of each output's weights, less their zero point."""
    reach: int
    """A bound on the sum of one output's magnitudes, its zero point's included."""


def _constant_weights(centred: np.ndarray, others: tuple[int, ...]) -> _Weights:
    """Each output gets the zero point nearest to zero that brings its weights into int8."""
    low, high = centred.min(others, keepdims=True), centred.max(others, keepdims=True)
    zero_points = np.clip(0, -128 - low.astype(np.int64), 127 - high.astype(np.int64))
    if (low + zero_points < -128).any() or (zero_points < -128).any() or (zero_points > 127).any():
        raise Declined("its weights do not fit in 8 bits")
    values = (centred + zero_points.astype(np.int32)).astype(np.int8)
    reach = (np.abs(values, dtype=np.int16) + np.abs(zero_points).astype(np.int16)).sum(others, np.int64).max()
    kept = [constant(zero_points.astype(np.int8).ravel())] if zero_points.any() else []
    return _Weights(constant(values), kept, constant(centred.sum(others, np.int32)), int(reach))


def _weights(rewriter: Rewriter, weight: Integers, axis: int) -> _Weights:
    shape, dtype = _shape(weight.values), dtype_of(weight.values)
    others = tuple(other for other in range(len(shape)) if other != axis)
    values, zero_point = array_of(weight.values), array_of(weight.zero_point)
    if values is not None and zero_point is not None and dtype in (*BYTES, "int32"):
        return _constant_weights(values.astype(np.int32) - zero_point, others)
    if dtype not in BYTES or (zero_point is None and not _is_byte(rewriter, weight.zero_point, dtype)):
        raise Declined("its weights are not int8 or uint8")
    emit, op, shift = rewriter.emit, relax.op, np.array(128 * (dtype == "uint8"), np.int32)
    if zero_point is not None and not (np.abs(zero_point - shift + 0.5) < 128).all():
        raise Declined("its weights' zero point does not fit in 8 bits")

    def signed(wide: relax.Expr) -> relax.Expr:
        return emit(op.astype(emit(op.subtract(wide, constant(shift))), "int8"))

    wide, zero_points = emit(op.astype(weight.values, "int32")), []
    if zero_point is None or (zero_point != shift).any():
        zero_points = [signed(emit(op.broadcast_to(emit(op.reshape(weight.zero_point, [-1])), [shape[axis]])))]
    sums = emit(op.sum(emit(op.subtract(wide, weight.zero_point)), list(others)))
    return _Weights(signed(wide) if shift else weight.values, zero_points, sums, 256 * math.prod(shape) // shape[axis])


def _is_byte(rewriter: Rewriter, value: relax.Expr, dtype: str) -> bool:
    """Whether a run-time int32 is known to hold only values of `dtype`."""
    while (source := rewriter.producer(value)) is not None and dtype_of(value) == "int32":
        if op_name(source) not in ("astype", "reshape"):
            return False
        value = source.args[0]
    return dtype_of(value) == dtype


def _conv2d(call: relax.Call, data: Integers, weight: Integers) -> Conv2d:
    conv = conv2d_of(call.attrs, dtype_of(data.values), _shape(data.values), _shape(weight.values))
    if conv is None:
        raise Declined("its layout is blocked")
    if data.axes or weight.axes - {0}:
        raise Declined("a scale or zero point varies along the sum")
    zero_point = array_of(data.zero_point)
    if zero_point is None and any(conv.padding):
        raise Declined("its padding holds a zero point that is known only at run time")
    try:
        return dataclasses.replace(conv, pad_value=0 if zero_point is None else int(zero_point.item()))
    except Error:
        raise Declined("its zero point does not fit in 8 bits") from None


def _dense(_call: relax.Call, data: Integers, weight: Integers) -> Dense:
    (*rows, inputs), shape = _shape(data.values), _shape(weight.values)
    if len(shape) != 2:
        raise Declined("its second operand is not a single matrix")
    if len(rows) in data.axes or 0 in weight.axes:
        raise Declined("a scale or zero point varies along the sum")
    return Dense((math.prod(rows), inputs), shape[::-1], dtype_of(data.values))


def integer_product(rewriter: Rewriter, call: relax.Call) -> relax.Expr:
    """What replaces a `conv2d` or `matmul`."""
    emit, op, is_conv = rewriter.emit, relax.op, op_name(call) == "nn.conv2d"
    data, weight = (_integers(rewriter, arg) for arg in call.args)
    if dtype_of(data.values) not in BYTES:
        raise Declined("its data is not int8 or uint8")
    if data.scale is None and dtype_of(call) != "int32":
        raise Declined("its result is not int32")
    workload = (_conv2d if is_conv else _dense)(call, data, weight)
    weights = _weights(rewriter, weight, 0 if is_conv else 1)
    if data.scale is not None and 255 * weights.reach >= 2**31:
        raise Declined("its sums could overflow int32")
    workload = dataclasses.replace(workload, asymmetric=bool(weights.zero_points))

    def by_output(vector: relax.Expr) -> relax.Expr:
        return _along(rewriter, vector, 1, 4) if is_conv else _along(rewriter, vector, 0, 1)

    args = data.values, weights.values, *weights.zero_points
    result = emit(anchor(workload, *args, shape=_shape(call), swapped=[] if is_conv else ["weight"]))
    zero_point = array_of(data.zero_point)
    if zero_point is None or zero_point.any():
        result = emit(op.subtract(result, emit(op.multiply(data.zero_point, by_output(weights.sums)))))
    if data.scale is None or weight.scale is None:
        return result
    result = emit(
        op.multiply(emit(op.astype(result, "float32")), emit(op.multiply(data.scale, by_output(weight.scale))))
    )
    return emit(op.astype(result, dtype_of(call)))
