"""Gathers. An index out of range is an error: at import if it is a constant, and else when the model runs.

Kernels wrap each index around, which serves negative ones and keeps a wrong one inside the tensor.
"""

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from ...errors import Error
from ...ir import Bounds, Shape
from ..network import device_constant
from ..table import Node, Value, converter, value_shape
from .indexing import sliced


def checked_indices(node: Node, sizes: Sequence[int]) -> np.ndarray | None:
    """The second input counted from the front, if it is a constant. `sizes` broadcast along its last axis."""
    indices, limits = node.known(1), np.asarray(sizes if len(sizes) != 1 else sizes[0], np.int64)
    wrong = (
        0 in sizes and 0 not in node.shape(1) if indices is None else ((indices < -limits) | (indices >= limits)).any()
    )
    if wrong:
        raise Error(f"it has an index out of range for an input of shape {node.shape()}")
    return None if indices is None else indices % np.maximum(limits, 1)


def merged_indices(node: Node, sizes: Shape, position: int) -> tuple[relax.Expr, Bounds]:
    """Tuples of indices into axes of `sizes`, each as one index into those axes merged; and its bounds."""
    outer, total = node.shape(1)[:-1], math.prod(sizes)
    bounds = node.bounds(position, -total, total, f"it indexes axes of {sizes}")
    if (known := checked_indices(node, sizes)) is not None:
        strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)
        return device_constant(np.asarray(known @ strides, np.int32)), bounds
    if len(sizes) == 1:
        return node.emit(relax.op.reshape(node.indices(1), outer)), bounds

    def element(at: Sequence[tirx.Var], indices: te.Tensor) -> tirx.Expr:
        merged, inside = tirx.const(0, "int32"), tirx.const(True, "bool")
        for axis, size in enumerate(sizes):
            index = indices(*at, axis)
            merged = merged * size + (index % size).astype("int32")
            inside = tirx.all(inside, index >= -size, index < size)
        return tirx.Select(inside, merged, tirx.const(total, "int32"))

    return node.compute(outer, element, node.indices(1)), bounds


def take(node: Node, table: relax.Expr, indices: relax.Expr, axis: int = 0, negative: bool = True) -> relax.Expr:
    """The slices of `table` along an axis that `indices` name. `negative` ones count from the end, if allowed."""
    shape, rank = value_shape(table), len(value_shape(indices))

    def element(at: Sequence[tirx.Var], x: te.Tensor, indices: te.Tensor) -> tirx.Expr:
        return x(*at[:axis], indices(*at[axis : axis + rank]) % shape[axis], *at[axis + rank :])

    result = (*shape[:axis], *value_shape(indices), *shape[axis + 1 :])
    return node.compute(result, element, table, indices, bounds=[node.bounds(1, -shape[axis] * negative, shape[axis])])


@converter("Gather", fold=True)
def _gather(node: Node) -> Value:
    shape, axis = node.shape(), node.axis(node.get("axis", 0))
    known = checked_indices(node, [shape[axis]])
    result = (*shape[:axis], *node.shape(1), *shape[axis + 1 :])
    if 0 in result:
        return np.empty(result, node.dtype())
    if known is not None and known.size == 1:
        return relax.op.reshape(sliced(node, {axis: range(known.item(), known.item() + 1)}), result)
    return take(node, node.tensor(0), node.indices(1), axis)


def element_axis(node: Node) -> int:
    """The axis of a GatherElements or ScatterElements, whose indices are checked."""
    shape, sizes, axis = node.shape(), node.shape(1), node.axis(node.get("axis", 0))
    checked_indices(node, [shape[axis]])
    if len(sizes) != len(shape) or any(other != axis and shape[other] < size for other, size in enumerate(sizes)):
        raise Error(f"its indices of shape {sizes} reach past its input of shape {shape}")
    return axis


@converter("GatherElements", fold=True)
def _gather_elements(node: Node) -> relax.Expr:
    axis = element_axis(node)
    size = node.shape()[axis]

    def element(at: Sequence[tirx.Var], x: te.Tensor, indices: te.Tensor) -> tirx.Expr:
        return x(*at[:axis], indices(*at) % size, *at[axis + 1 :])

    return node.compute(node.shape(1), element, node.tensor(0), node.indices(1), bounds=[node.bounds(1, -size, size)])


@converter("GatherND", fold=True)
def _gather_nd(node: Node) -> Value:
    shape, batch = node.shape(), node.get("batch_dims", 0)
    *outer, depth = node.shape(1)
    if tuple(outer[:batch]) != shape[:batch] or batch + depth > len(shape):
        raise Error(f"its indices of shape {node.shape(1)} do not fit its input of shape {shape}")
    sizes, rest = shape[batch : batch + depth], shape[batch + depth :]
    if 0 in (*outer, *rest):
        return np.empty((*outer, *rest), node.dtype())
    rows, bounds = merged_indices(node, sizes, 1)

    def element(at: Sequence[tirx.Var], x: te.Tensor, rows: te.Tensor) -> tirx.Expr:
        return x(*at[:batch], rows(*at[: len(outer)]) % math.prod(sizes), *at[len(outer) :])

    table = node.emit(relax.op.reshape(node.tensor(0), (*shape[:batch], math.prod(sizes), *rest)))
    return node.compute((*outer, *rest), element, table, rows, bounds=[bounds])
