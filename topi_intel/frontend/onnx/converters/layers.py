"""Convolutions, matrix products and normalisations."""

import math
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ....errors import Error
from ....shapes.sizes import capped, is_open
from ...network import device_constant
from ..table import Node, converter, value_shape
from .window import Window, padded_input, read_window, sizes_attribute, split_padding


def conv_window(node: Node, weight: int = 1) -> Window:
    kernel = node.shape(weight)[2:]
    if tuple(node.get("kernel_shape") or kernel) != kernel:
        raise Error(f"its kernel_shape {node.get('kernel_shape')} is not that of its weights, {node.shape(weight)}")
    if node.get("group", 1) < 1:
        raise Error(f"it has {node.get('group')} groups")
    return read_window(node, kernel)


def _per_channel(node: Node, index: int, shape: tuple[int, ...]) -> relax.Expr:
    """A vector among the inputs, shaped to broadcast along the channels of `shape`."""
    if node.shape(index) != (shape[1],):
        raise Error(f"its input {index} has the shape {node.shape(index)}, for {shape[1]} channels")
    target, known = (1, shape[1], *[1] * (len(shape) - 2)), node.known(index)
    return relax.op.reshape(node.tensor(index), target) if known is None else device_constant(known.reshape(target))


def _add_bias(node: Node, result: relax.Expr) -> relax.Expr:
    result = node.emit(result)
    return relax.op.add(result, _per_channel(node, 2, value_shape(result))) if node.has(2) else result


@converter("Conv")
def _conv(node: Node) -> relax.Expr:
    window, groups = conv_window(node), node.get("group", 1)
    if node.shape()[1] != node.shape(1)[1] * groups:
        raise Error(f"its weights expect {node.shape(1)[1] * groups} channels, and its input's shape is {node.shape()}")
    counts = window.output_sizes(node.shape()[2:])
    if is_open(*window.padding):
        node, window = padded_input(node, window, counts, 0)
    conv = getattr(relax.op.nn, f"conv{len(window.kernel)}d")
    return _add_bias(
        node, conv(node.tensor(0), node.tensor(1), window.strides, window.padding, window.dilation, groups)
    )


@converter("ConvTranspose")
def _conv_transpose(node: Node) -> relax.Expr:
    window, sizes = conv_window(node), node.shape()[2:]
    rank, auto_pad = len(sizes), node.get("auto_pad", "NOTSET")
    extra = sizes_attribute(node, "output_padding", rank, 0)
    wanted = (node.get("output_shape") or [])[-rank:]
    if not wanted and auto_pad.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(sizes, window.strides, strict=True)]
    before, after, beyond = list(window.before), list(window.after), [0] * rank
    for axis, stride in enumerate(window.strides):
        if wanted:
            total = (sizes[axis] - 1) * stride + window.spans[axis] + extra[axis] - wanted[axis]
            before[axis], after[axis] = split_padding(total, auto_pad) if total > 0 else (0, total)
        if after[axis] < 0 or extra[axis] >= stride:
            # Relax wants an output padding below the stride. No input reaches what is past that, so it is zero.
            growth = extra[axis] - after[axis]
            after[axis], extra[axis] = max(-growth, 0), min(max(growth, 0), stride - 1)
            beyond[axis] = max(growth, 0) - extra[axis]
    conv = getattr(relax.op.nn, f"conv{rank}d_transpose")
    operands = node.tensor(0), node.tensor(1)
    result = conv(*operands, window.strides, before + after, extra, window.dilation, node.get("group", 1))
    if any(beyond):
        result = relax.op.nn.pad(result, [0] * 4 + [width for size in beyond for width in (0, size)])
    return _add_bias(node, result)


def _product(node: Node, left: relax.Expr, right: relax.Expr) -> relax.Expr:
    result = node.builder.normalize(relax.op.matmul(left, right))
    return relax.op.zeros(value_shape(result), node.dtype()) if 0 in node.shape(0) else result


@converter("MatMul", fold=True)
def _matmul(node: Node) -> relax.Expr:
    return _product(node, *node.tensors())


@converter("Gemm")
def _gemm(node: Node) -> relax.Expr:
    if not node.shape(0) or len(node.shape(1)) != 2:
        raise Error(f"it cannot multiply the shapes {node.shape(0)} and {node.shape(1)}")

    def operand(index: int, flag: str) -> relax.Expr:
        rank = len(node.shape(index))
        if not node.get(flag) or rank < 2:
            return node.tensor(index)
        return relax.op.permute_dims(node.tensor(index), [*range(rank - 2), rank - 1, rank - 2])

    def scaled(value: relax.Expr, factor: float) -> relax.Expr:
        if factor != int(factor) and "float" not in node.dtype():
            raise Error(f"it scales integers by {factor}")
        return value if factor == 1 else relax.op.multiply(value, node.scalar(factor))

    result = scaled(_product(node, operand(0, "transA"), operand(1, "transB")), node.get("alpha", 1.0))
    if node.has(2) and node.get("beta", 1.0) != 0:
        result = relax.op.add(result, scaled(node.tensor(2), node.get("beta", 1.0)))
    return result


@converter("BatchNormalization")
def _batch_norm(node: Node) -> relax.Expr:
    if node.get("training_mode"):
        raise Error("it is in training mode; export the model for inference")
    if not node.get("spatial", 1):
        raise Error("statistics for each position (spatial=0) are not supported; export with opset 9 or later")
    shape, dtype, epsilon = node.shape(), node.dtype(), node.get("epsilon", 1e-5)
    channels = shape[1] if len(shape) > 1 else 1
    if any(node.shape(index) != (channels,) for index in range(1, 5)):
        raise Error(f"its statistics do not all have the shape ({channels},) of its input's channels")
    target = (1, channels, *[1] * len(shape))[: len(shape)]
    # The statistics may be wider than the data, and a variance can be past float16's range.
    if all(node.known(index) is not None for index in range(1, 5)):
        gamma, beta, mean, variance = (node.constant(index).astype(np.float64) for index in range(1, 5))
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + epsilon)
            factors = [device_constant(each.reshape(target).astype(dtype)) for each in (scale, beta - mean * scale)]
    else:
        gamma, beta, mean, variance = (relax.op.astype(node.tensor(index), "float32") for index in range(1, 5))
        scale = node.emit(gamma / relax.op.sqrt(variance + node.scalar(epsilon, "float32")))
        factors = [relax.op.reshape(relax.op.astype(each, dtype), target) for each in (scale, beta - mean * scale)]
    return relax.op.add(relax.op.multiply(node.tensor(0), factors[0]), factors[1])


@converter("LRN")
def _local_response_norm(node: Node) -> relax.Expr:
    size, channels = node.get("size"), node.shape()[1]
    if size < 1:
        raise Error(f"its size is {size}")
    offsets = range(-capped((size - 1) // 2, channels - 1), capped(size // 2, channels - 1) + 1)

    # The sum is written out, so that this is one elementwise formula and can fuse.
    def element(at: tuple[tirx.Var, ...], x: te.Tensor) -> tirx.Expr:
        total = zero = tirx.const(0, "float32")
        for offset in offsets:
            channel = at[1] + offset
            value = x(at[0], channel, *at[2:]).astype("float32")
            total += tirx.if_then_else(tirx.all(channel >= 0, channel < channels), value * value, zero)
        base = total * (node.get("alpha", 1e-4) / size) + node.get("bias", 1.0)
        return (x(*at).astype("float32") * tirx.pow(base, -node.get("beta", 0.75))).astype(node.dtype())

    return node.compute(node.shape(), element, node.tensor(0))


@converter("Softmax", "LogSoftmax")
def _softmax(node: Node) -> relax.Expr:
    softmax = relax.op.nn.softmax if node.proto.op_type == "Softmax" else relax.op.nn.log_softmax
    shape, flattens = node.shape(), node.opset < 13
    axis = node.axis(node.get("axis", 1 if flattens else -1))
    if not flattens or math.prod(shape[axis:]) == shape[axis] or 0 in shape:
        return softmax(node.tensor(0), axis)
    rows = relax.op.reshape(node.tensor(0), (math.prod(shape[:axis]), math.prod(shape[axis:])))
    return relax.op.reshape(softmax(rows, 1), shape)


@converter("Dropout")
def _dropout(node: Node) -> list[Any]:
    if node.has(2) and node.constant(2).any() and (not node.has(1) or node.constant(1).any()):
        raise Error("it is in training mode; export the model for inference")
    dtype = "bool" if node.opset >= 10 else node.dtype()
    if is_open(*node.shape()):
        return [node.value(0), relax.op.ones(node.shape(), dtype)]
    return [node.value(0), np.broadcast_to(np.ones((), dtype), node.shape())]
