"""Gathers and scatters. An index out of range is an error: at import if it is a constant, and else in a run."""

import math
from collections.abc import Sequence

from tvm import relax

from ....errors import Error
from ....kernels.scatter import Indexer, from_the_front
from ....shapes.sizes import is_open, smaller
from ..empty import empty_tensor
from ..structure import describe
from ..table import Node, Value, converter
from ..unify import fitted
from .indexing import Run, sliced


def indexer(node: Node) -> Indexer:
    return Indexer(node.builder, describe(node.proto))


def _indices(node: Node, sizes: Sequence[int]) -> relax.Expr:
    """The second input, which indexes axes of `sizes`."""
    if is_open(*sizes, *node.shape(1)):
        node.at_least(math.prod(sizes) - smaller(math.prod(node.shape(1)), 1), 0, "has an index out of range")
    if node.known(1) is not None:
        if not is_open(*sizes):
            from_the_front(node.constant(1), sizes)
        return node.tensor(1)
    if 0 in sizes and 0 not in node.shape(1) and not is_open(*node.shape(1)):
        raise Error(f"it has an index out of range for an input of shape {node.shape()}")
    return node.tensor(1)


def _within(node: Node, axis: int) -> int:
    """An axis that elementwise indices run along. On the others, they must stay inside the data."""
    for other, (size, reach) in enumerate(zip(node.shape(), node.shape(1), strict=False)):
        if other != axis and is_open(size, reach):
            node.at_least(size - reach, 0, "has indices that reach past its input")
    return axis


def _of_shape(node: Node, index: int, shape: Sequence[int]) -> relax.Expr:
    """Indices or updates, whose open sizes must be these."""
    given, fault = node.shape(index), f"has indices of shape {node.shape(1)}, which do not fit its other inputs"
    for pair in zip(given, shape, strict=True) if len(given) == len(shape) else [(math.prod(given), math.prod(shape))]:
        node.equal(pair, fault)
    return fitted(node, node.tensor(index), shape)


@converter("Gather", fold=True)
def _gather(node: Node) -> Value:
    shape, axis = node.shape(), node.axis(node.get("axis", 0))
    indices, result = _indices(node, [shape[axis]]), (*shape[:axis], *node.shape(1), *shape[axis + 1 :])
    if 0 in result:
        return empty_tensor(result, node.dtype())
    if (known := node.known(1)) is not None and known.size == 1:
        index = known.item()
        node.at_least(shape[axis], max(index + 1, -index), "has an index out of range")
        return relax.op.reshape(sliced(node, {axis: Run(index + shape[axis] * (index < 0), 1)}), result)
    return indexer(node).take(node.tensor(0), indices, axis)


@converter("GatherElements", fold=True)
def _gather_elements(node: Node) -> relax.Expr:
    axis = _within(node, node.axis(node.get("axis", 0)))
    return indexer(node).gather_elements(node.tensor(0), _indices(node, [node.shape()[axis]]), axis)


@converter("GatherND", fold=True)
def _gather_nd(node: Node) -> Value:
    shape, batch, (*outer, depth) = node.shape(), node.get("batch_dims", 0), node.shape(1)
    if len(outer) < batch or batch + depth > len(shape):
        raise Error(f"its indices of shape {node.shape(1)} do not fit its input of shape {shape}")
    if 0 in (result := (*outer, *shape[batch + depth :])):
        return empty_tensor(result, node.dtype())
    _indices(node, shape[batch : batch + depth])
    return indexer(node).gather_nd(node.tensor(0), _of_shape(node, 1, (*shape[:batch], *outer[batch:], depth)), batch)


@converter("ScatterND", fold=True)
def _scatter_nd(node: Node) -> Value:
    shape, (*outer, depth) = node.shape(), node.shape(1)
    if depth > len(shape):
        raise Error(f"its indices of shape {node.shape(1)} do not fit updates of {node.shape(2)} and data of {shape}")
    if 0 in node.shape(2):
        return node.value(0)
    indices, updates = _indices(node, shape[:depth]), _of_shape(node, 2, (*outer, *shape[depth:]))
    return indexer(node).scatter_nd(node.tensor(0), indices, updates, node.get("reduction", "none"))


@converter("Scatter", "ScatterElements", fold=True)
def _scatter_elements(node: Node) -> Value:
    if len(node.shape(1)) != len(node.shape(2)):
        raise Error(f"its indices of shape {node.shape(1)} do not fit updates of {node.shape(2)}")
    if 0 in node.shape(1):
        return node.value(0)
    axis, reduction = _within(node, node.axis(node.get("axis", 0))), node.get("reduction", "none")
    indices = _indices(node, [node.shape()[axis]])
    return indexer(node).scatter_elements(node.tensor(0), indices, _of_shape(node, 2, node.shape(1)), axis, reduction)
