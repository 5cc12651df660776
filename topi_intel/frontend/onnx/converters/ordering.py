"""Operators that depend on the order along an axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax

from ....errors import Error
from ....kernels.cumsum import running_sum
from ....kernels.sort import top_k
from ....shapes.sizes import below
from ..computed import extents
from ..empty import empty_tensor
from ..table import Node, Value, converter

Index = Sequence[Any]


def _along(at: Index, axis: int, position: Any) -> Index:
    return (*at[:axis], position, *at[axis + 1 :])


@converter("ArgMax", "ArgMin", fold=True)
def _arg_extreme(node: Node) -> relax.Expr:
    op, axis, last = relax.op, node.axis(node.get("axis", 0)), node.get("select_last_index")
    find = op.argmax if node.proto.op_type == "ArgMax" else op.argmin
    found = find(op.flip(node.tensor(0), axis) if last else node.tensor(0), axis, bool(node.get("keepdims", 1)))
    return op.subtract(node.scalar(node.shape()[axis] - 1, "int64"), found) if last else found


@converter("Hardmax")
def _hardmax(node: Node) -> Value:
    shape, flattens = node.shape(), node.opset < 13
    axis = node.axis(node.get("axis", 1 if flattens else -1))
    if 0 in shape:
        return node.value(0)
    rows = (*shape[:axis], math.prod(shape[axis:])) if flattens else shape
    first = node.emit(relax.op.argmax(relax.op.reshape(node.tensor(0), rows), axis, keepdims=True))
    hot = node.compute(rows, lambda at, first: (first(*_along(at, axis, 0)) == at[axis]).astype(node.dtype()), first)
    return relax.op.reshape(hot, shape)


@converter("TopK", fold=True)
def _top_k(node: Node) -> list[Value]:
    shape, axis = node.shape(), node.axis(node.get("axis", -1))
    count = extents(node, 1)[0] if node.has(1) else node.get("k")
    if below(count, 0) or below(shape[axis], count):
        raise Error(f"it takes {count} elements from an axis of {shape[axis]}")
    node.at_least(shape[axis] - count, 0, "takes more elements than its axis has")
    if 0 in (result := _along(shape, axis, count)):
        return [empty_tensor(result, node.dtype()), empty_tensor(result, np.int64)]
    values, positions = top_k(node.builder, node.tensor(0), axis, count, bool(node.get("largest", 1)))
    return [values, relax.op.astype(positions, "int64")]


@converter("CumSum", fold=True)
def _cumulative_sum(node: Node) -> Value:
    axis, flags = node.axis(node.constant(1).item()), (bool(node.get(name)) for name in ("exclusive", "reverse"))
    if 0 in node.shape():
        return node.value(0)
    # Rounding to float16 is a step of its own, which the compiler leaves out where the sums are positions.
    dtype = "float32" if "float" in node.dtype() else node.dtype()
    return relax.op.astype(running_sum(node.builder, node.tensor(0), axis, dtype, *flags), node.dtype())
