"""Quantised operators, all written with `quantize` and `dequantize`. The graph passes find the int8 products."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx

from ....dtypes import FLOAT8S
from ....errors import Error
from ....kernels.anchor import anchor
from ....kernels.arithmetic import quantize, quotient, round_to_float8
from ....shapes.sizes import broadcast_shape
from ....workloads import ByteRange
from ...network import device_constant
from ..structure import Form
from ..table import CONVERTERS, Node, broadcast_element, converter, value_shape
from .low_bit import dequantized_blocks

_MICROSOFT = "com.microsoft"
_NARROW = ("int4", "uint4", "int2", "uint2")
_QUANTIZED = ("int8", "uint8", "int16", "uint16")


def _operand(node: Node, index: int) -> relax.Expr:
    """An input, where constants of fewer than 8 bits become int8."""
    known = node.known(index)
    return (
        device_constant(known.astype(np.int8))
        if known is not None and str(known.dtype) in _NARROW
        else node.tensor(index)
    )


def _parameters(node: Node, scale: int, dtype: str) -> tuple[relax.Expr, relax.Expr]:
    """The scale at an index and the zero point after it, each a scalar where it is one number."""
    zero_point = _operand(node, scale + 1) if node.has(scale + 1) else node.scalar(0, dtype)
    first, second = (
        node.emit(relax.op.reshape(each, ())) if math.prod(value_shape(each)) == 1 else each
        for each in (_operand(node, scale), zero_point)
    )
    return first, second


def _linear(
    node: Node, name: str, x: relax.Expr, parameters: Sequence[relax.Expr], axis: int, dtype: str
) -> relax.Expr:
    """`quantize` or `dequantize`, with one scale, one for each index of an axis, or one for each block along it."""
    shape, block = value_shape(x), node.get("block_size", 0)
    shapes = {value_shape(each) for each in parameters} - {()}
    axis = node.axis(axis, len(shape)) if shapes else 0
    if not shapes or (not block and shapes == {(shape[axis],)}):
        if "int" in (dtype if name == "quantize" else str(x.ty.dtype)):
            return node.emit(getattr(relax.op, name)(x, *parameters, axis, dtype))
        along = (-1, *[1] * (len(shape) - 1 - axis))
        spread = [node.emit(relax.op.reshape(each, along)) if value_shape(each) else each for each in parameters]
        return _broadcast(node, name, x, spread, dtype)
    if block < 1 or shapes != {(*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])}:
        shown = " and ".join(map(str, sorted(shapes)))
        raise Error(f"a scale or zero point of shape {shown} does not fit the axis {axis} of {shape}")
    spread = [
        relax.op.take(each, device_constant(np.arange(shape[axis]) // block), axis, "clip")
        if value_shape(each)
        else each
        for each in parameters
    ]
    return _broadcast(node, name, x, list(map(node.emit, spread)), dtype)


def _broadcast(node: Node, name: str, x: relax.Expr, parameters: Sequence[relax.Expr], dtype: str) -> relax.Expr:
    """The same, with a scale and a zero point that broadcast against `x`."""
    scale, zero_point = (relax.op.astype(each, "float32") for each in parameters)
    if name == "dequantize":  # As operators, so that constant weights fold.
        centred = relax.op.subtract(relax.op.astype(x, "float32"), zero_point)
        return node.emit(relax.op.astype(relax.op.multiply(centred, scale), dtype))

    def element(at: Sequence[tirx.Var], *tensors: te.Tensor) -> tirx.Expr:
        value, step, zero = (broadcast_element(tensor, at) for tensor in tensors)
        if dtype in FLOAT8S:
            return round_to_float8(quotient(value, step) + zero, dtype, node.get("saturate", 1))
        return quantize(value, step, zero, dtype)

    return node.compute(value_shape(x), element, x, node.emit(scale), node.emit(zero_point))


def _dequantized(node: Node, index: int, axis: int = 1, dtype: str = "float32") -> relax.Expr:
    """The input at an index, whose scale and zero point follow it."""
    x = _operand(node, index)
    if str(x.ty.dtype) not in (*_QUANTIZED, "int32", "float32"):  # The last holds float8.
        raise Error(f"it cannot dequantise {x.ty.dtype}; quantise the model to int8 or uint8")
    parameters = _parameters(node, index + 1, str(x.ty.dtype))
    if any(each.ty.ndim > 1 for each in parameters) and node.proto.op_type == "QLinearMatMul":
        return _broadcast(node, "dequantize", x, parameters, dtype)
    return _linear(node, "dequantize", x, parameters, axis, dtype)


def _quantized(node: Node, x: relax.Expr, scale: int, axis: int = 1, default: str = "uint8") -> relax.Expr:
    """A float under the scale at an index, in the type of the zero point after that."""
    known = node.known(scale + 1)
    dtype = str(known.dtype) if known is not None else node.dtype(scale + 1) if node.has(scale + 1) else default
    if dtype not in (*_QUANTIZED, *FLOAT8S):
        raise Error(f"it cannot quantise to {dtype}; quantise the model to int8 or uint8")
    x = node.emit(x if "float" in str(x.ty.dtype) else relax.op.astype(x, "float32"))
    return _linear(node, "quantize", x, _parameters(node, scale, dtype), axis, dtype)


def _output_dtype(node: Node, default: str) -> str:
    code = node.get("output_dtype")
    return str(onnx.helper.tensor_dtype_to_np_dtype(code)) if code else default


@converter("QuantizeLinear")
@converter("QuantizeLinear", domain=_MICROSOFT, form=Form(3, "axis"))
def _quantize_linear(node: Node) -> relax.Expr:
    return _quantized(node, node.tensor(0), 1, node.get("axis", 1), _output_dtype(node, "uint8"))


@converter("DequantizeLinear")
@converter("DequantizeLinear", domain=_MICROSOFT, form=Form(3, "axis"))
def _dequantize_linear(node: Node) -> relax.Expr:
    axis, dtype = node.get("axis", 1), _output_dtype(node, node.dtype(1))
    dtype = "float32" if dtype == "bfloat16" else dtype
    low_bit = dequantized_blocks(node, axis, dtype)
    return _dequantized(node, 0, axis, dtype) if low_bit is None else low_bit


@converter("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> list[relax.Expr]:
    op, x, scale, zero_point = relax.op, node.tensor(0), node.scalar(1), node.scalar(0)
    if 0 not in node.shape():
        both = node.emit(anchor(ByteRange(node.shape()), x))
        scale, zero_point = (node.emit(op.reshape(op.strided_slice(both, [0], [i], [i + 1]), ())) for i in (0, 1))
    zero_point = node.emit(op.astype(zero_point, "uint8"))
    return [op.quantize(x, scale, zero_point, 0, "uint8"), scale, zero_point]


def _as(op_type: str, node: Node, *operands: relax.Expr) -> relax.Expr:
    """A standard operator, with the node's attributes, on other operands."""
    named = {str(index): operand for index, operand in enumerate(operands)}
    proto = onnx.helper.make_node(op_type, list(named), ["result"])
    opset = node.opset if node.proto.domain != _MICROSOFT else node.get("opset", 13)
    plain = dataclasses.replace(node, proto=proto, opset=opset, inputs=operands, expression=named.__getitem__)
    result: Any = CONVERTERS["", op_type].convert(plain)
    return node.emit(result[0] if isinstance(result, list) else result)


def _bias(node: Node, index: int) -> list[relax.Expr]:
    """An int32 bias, if there is one. Its scale is the product of the operands'."""
    if not node.has(index):
        return []
    first, second = (relax.op.astype(node.tensor(each), "float32") for each in (1, 4))
    return [
        node.emit(relax.op.multiply(relax.op.astype(node.tensor(index), "float32"), relax.op.multiply(first, second)))
    ]


@converter("QLinearConv")
def _qlinear_conv(node: Node) -> relax.Expr:
    return _quantized(node, _as("Conv", node, _dequantized(node, 0), _dequantized(node, 3, 0), *_bias(node, 8)), 6)


@converter("QLinearMatMul")
def _qlinear_matmul(node: Node) -> relax.Expr:
    return _quantized(node, _as("MatMul", node, _dequantized(node, 0, -2), _dequantized(node, 3, -1)), 6, -2)


def _centred(node: Node, index: int, axis: int) -> relax.Expr:
    """An operand of an integer product as int32, less its zero point, which as a vector lies along `axis`."""
    x = node.emit(relax.op.astype(node.tensor(index), "int32"))
    if not node.has(index + 2):
        return x
    shape, rank = node.shape(index + 2), len(node.shape(index))
    if len(shape) == 1:
        shape = () if shape == (1,) else shape + (1,) * (rank - 1 - node.axis(axis, rank))
    if broadcast_shape(shape, node.shape(index)) != node.shape(index):
        raise Error(f"a zero point of shape {node.shape(index + 2)} does not fit {node.shape(index)}")
    return node.emit(relax.op.subtract(x, relax.op.reshape(relax.op.astype(node.tensor(index + 2), "int32"), shape)))


@converter("MatMulInteger")
def _matmul_integer(node: Node) -> relax.Expr:
    return _as("MatMul", node, _centred(node, 0, -2), _centred(node, 1, -1))


@converter("ConvInteger")
def _conv_integer(node: Node) -> relax.Expr:
    return _as("Conv", node, _centred(node, 0, 1), _centred(node, 1, 0))


# What ONNX Runtime's quantiser writes in its QOperator format, besides the standard's own.


@converter("QGemm", domain=_MICROSOFT, form=Form(9, "alpha transA transB"))
def _quantized_gemm(node: Node) -> relax.Expr:
    weight = _dequantized(node, 3, 0 if node.get("transB") else 1)
    # Here alpha scales the bias too.
    scaled = dataclasses.replace(node, attributes={**node.attributes, "beta": node.get("alpha", 1.0)})
    result = _as("Gemm", scaled, _dequantized(node, 0), weight, *_bias(node, 6))
    return _quantized(node, result, 7) if node.has(7) else result


@converter("QLinearAdd", "QLinearMul", domain=_MICROSOFT, form=Form(8))
def _qlinear_binary(node: Node) -> relax.Expr:
    result = _as(node.proto.op_type.removeprefix("QLinear"), node, _dequantized(node, 0), _dequantized(node, 3))
    return _quantized(node, result, 6, default=node.dtype())


@converter(
    *(f"QLinear{name}" for name in "AveragePool GlobalAveragePool LeakyRelu Sigmoid Softmax".split()),
    domain=_MICROSOFT,
    form=Form(5, "alpha auto_pad axis ceil_mode channels_last count_include_pad kernel_shape opset pads strides"),
)
def _qlinear_unary(node: Node) -> relax.Expr:
    if node.get("channels_last"):
        raise Error("channels_last is not supported; save the model before ONNX Runtime optimises it")
    result = _as(node.proto.op_type.removeprefix("QLinear"), node, _dequantized(node, 0))
    return _quantized(node, result, 3, default=node.dtype())


@converter("QLinearConcat", domain=_MICROSOFT)
def _qlinear_concat(node: Node) -> relax.Expr:
    parts = [_dequantized(node, index) for index in range(2, len(node.inputs), 3)]
    return _quantized(node, _as("Concat", node, *parts), 0)
