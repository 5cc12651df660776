"""Fourier transforms and their windows. Transforms are matrix products; the last axis is (real, imaginary)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx
from tvm.relax import op

from ....errors import Error
from ....ir import check_size
from ....kernels.fourier import summed_transform
from ....shapes.sizes import below, is_open, smaller
from ....shapes.symbolic import expression
from ...network import device_constant, device_dtype
from ..computed import extents
from ..folding import fold
from ..table import Node, Value, converter, value_shape

_LONGEST_PRODUCT = 512
"""A longer transform is split in two, as by Cooley and Tukey, if its length has factors."""
_LONGEST_PRIME = 1024
_WINDOWS = {"BlackmanWindow": (0.42, -0.5, 0.08), "HammingWindow": (25 / 46, -21 / 46), "HannWindow": (0.5, -0.5)}


def _roots(rows: int, columns: int, length: int, sign: int) -> np.ndarray:
    """The root of unity to the power of row times column, as the matrix that multiplies (real, imaginary) by it."""
    angles = sign * 2 * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % length) / length
    cos, sin = np.cos(angles), np.sin(angles)
    sin[np.abs(sin) < 1e-12] = 0  # A real signal's first and middle bins are then exactly real.
    return np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1).astype(np.float32)


def _transform(node: Node, x: relax.Expr, bins: int, sign: int) -> relax.Expr:
    """The first `bins` of the transform of each row of (rows, length, 1 or 2), as (rows, bins, 2)."""
    rows, length, parts = value_shape(x)
    if is_open(length):
        return summed_transform(node.builder, x, bins, sign)
    first = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0) if length > _LONGEST_PRODUCT else 1
    if first == 1 and length > _LONGEST_PRIME:
        return summed_transform(node.builder, x, bins, sign)
    if first == 1:
        matrix = device_constant(_roots(length, bins, length, sign)[:, :parts].reshape(length * parts, bins * 2))
        return node.emit(op.reshape(op.matmul(op.reshape(x, (rows, length * parts)), matrix), (rows, bins, 2)))
    second = length // first

    def swapped(y: relax.Expr, outer: int, inner: int, width: int) -> relax.Expr:
        moved = op.permute_dims(op.reshape(y, (rows, outer, inner, width)), (0, 2, 1, 3))
        return node.emit(op.reshape(moved, (rows * inner, outer, width)))

    def turned(at: Sequence[Any], y: te.Tensor, roots: te.Tensor) -> Any:
        row, column, part = at
        return y(row, column, 0) * roots(row % second, 0, column, part) + y(row, column, 1) * roots(
            row % second, 1, column, part
        )

    y = _transform(node, swapped(x, first, second, parts), first, sign)
    y = node.compute(value_shape(y), turned, y, device_constant(_roots(second, first, length, sign)))
    y = swapped(_transform(node, swapped(y, second, first, 2), second, sign), first, second, 2)
    return node.compute((rows, bins, 2), lambda at, y: y(*at), node.emit(op.reshape(y, (rows, length, 2))))


def _signal(node: Node, least_rank: int) -> relax.Expr:
    if len(node.shape()) < least_rank or node.shape()[-1] not in (1, 2):
        raise Error(f"its input of shape {node.shape()} must end in an axis of 1, if real, or of 2")
    return node.emit(op.astype(node.tensor(0), "float32"))


@converter("DFT")
def _dft(node: Node) -> Value:
    x, inverse, onesided = _signal(node, 2), node.get("inverse", 0), node.get("onesided", 0)
    *shape, parts = node.shape()
    axis = node.axis(int(node.constant(2).item()) if node.has(2) else node.get("axis", 1 if node.opset < 20 else -2))
    if axis == len(shape):
        raise Error("its axis is the last, which holds real and imaginary parts")
    size, others, mirrored = shape[axis], [n for n in range(len(shape)) if n != axis], bool(inverse and onesided)
    length = extents(node, 1)[0] if node.has(1) else 2 * (size - 1) if mirrored else size
    node.at_least(length, 1, "has no points to transform")
    rows, bins = math.prod(shape[n] for n in others), length // 2 + 1 if onesided and not inverse else length
    x = node.emit(op.reshape(op.permute_dims(x, [*others, axis, len(shape)]), (rows, size, parts)))

    def point(at: Sequence[Any], x: te.Tensor) -> Any:
        """Cut or filled with zeros to the length. The missing half of a real signal's spectrum is the conjugate."""
        row, position, part = at
        source = tirx.min(position, length - position) if mirrored else position
        value = tirx.if_then_else(source < size, x(row, source, part), 0.0)
        return tirx.Select(tirx.all(source != position, part == 1), -value, value) if mirrored else value

    x = x if length == size and not mirrored else node.compute((rows, length, parts), point, x)
    y = _transform(node, x, bins, 1 if inverse else -1)
    if inverse:
        y = node.compute((rows, bins, 2 - mirrored), lambda at, y: y(*at) / expression(length).astype("float32"), y)
    y = op.reshape(y, (*(shape[n] for n in others), bins, 2 - mirrored))
    order = [*range(axis), len(others), *range(axis, len(others)), len(shape)]
    return op.astype(op.permute_dims(y, order), node.dtype())


@converter("STFT")
def _stft(node: Node) -> Value:
    x = (
        node.emit(op.expand_dims(op.astype(node.tensor(0), "float32"), -1))
        if len(node.shape()) == 2
        else _signal(node, 3)
    )
    (batch, size, parts), step = value_shape(x), extents(node, 1)[0]
    lengths = [*(node.shape(2)[:1] if node.has(2) else ()), *extents(node, 3)] or [size]
    length = node.equal(lengths, "has a window that is not as long as its frames")
    node.at_least(smaller(step, length), 1, "has a step or a frame of no length")
    node.at_least(size - length, 0, "has a signal that is shorter than one frame")
    frames, bins = (size - length) // step + 1, length // 2 + 1 if node.get("onesided", 1) else length

    def sample(at: Sequence[Any], x: te.Tensor, *window: te.Tensor) -> Any:
        value = x(at[0], at[1] * step + at[2], at[3])
        return value * window[0](at[2]).astype("float32") if window else value

    framed = node.compute((batch, frames, length, parts), sample, x, *([node.tensor(2)] if node.has(2) else []))
    spectra = _transform(node, node.emit(op.reshape(framed, (batch * frames, length, parts))), bins, -1)
    return op.astype(op.reshape(spectra, (batch, frames, bins, 2)), node.dtype())


@converter(*_WINDOWS)
def _window(node: Node) -> Value:
    (size,), terms = extents(node, 0), _WINDOWS[node.proto.op_type]
    if node.proto.op_type == "HammingWindow" and node.opset >= 29:
        terms = node.get("alpha", 0.54), -node.get("beta", 0.46)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.get("output_datatype", onnx.TensorProto.FLOAT))
    if below(size, 0):
        raise Error(f"its size is {size}")
    check_size([size], "its result")
    period = size - (not node.get("periodic", 1))
    if not is_open(size):
        with np.errstate(all="ignore"):
            angles = 2 * np.pi * np.arange(size) / period
        return np.asarray(sum(weight * np.cos(n * angles) for n, weight in enumerate(terms))).astype(dtype)

    def element(at: Sequence[Any]) -> Any:
        angle = at[0].astype("float32") * (2 * math.pi) / expression(period).astype("float32")
        total = sum(
            (weight * tirx.cos(n * angle) for n, weight in enumerate(terms[1:], 1)), tirx.const(terms[0], "float32")
        )
        return total.astype(device_dtype(dtype, "its result"))

    return node.compute([size], element)


@converter("MelWeightMatrix")
def _mel_weights(node: Node) -> list[np.ndarray]:
    given = [node.constant(index).item() for index in range(5)]
    if (results := fold(node)) is None:
        raise Error(f"its bins, length, rate and edges {given} do not make a matrix")
    return results
