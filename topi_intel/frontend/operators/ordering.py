"""Operators that depend on the order along an axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ...compute.ordering import running_sum, top_k
from ...errors import Error
from ..table import Node, Value, converter

Index = Sequence[Any]


def _along(at: Index, axis: int, place: Any) -> Index:
    return (*at[:axis], place, *at[axis + 1 :])


@converter("ArgMax", "ArgMin", fold=True)
def _arg_extreme(node: Node) -> relax.Expr:
    shape, axis, x = node.shape(), node.axis(node.get("axis", 0)), node.tensor(0)
    largest, last = node.proto.op_type == "ArgMax", node.get("select_last_index")
    extreme = node.emit((relax.op.max if largest else relax.op.min)(x, [axis], keepdims=True))

    def element(at: Index, x: te.Tensor, extreme: te.Tensor) -> tirx.Expr:
        place = te.reduce_axis((0, shape[axis]), "place")
        value = x(*_along(at, axis, place))
        # TVM's reductions start from the largest finite number, so an infinity must count as equal to that.
        if largest:
            beaten = tirx.max(value, tirx.min_value(node.dtype())) < extreme(*at)
        else:
            beaten = extreme(*at) < tirx.min(value, tirx.max_value(node.dtype()))
        index = tirx.Select(beaten, tirx.const(0 if last else shape[axis] - 1, "int32"), place.var.astype("int32"))
        return (te.max if last else te.min)(index, place)

    found = relax.op.astype(node.compute(_along(shape, axis, 1), element, x, extreme), "int64")
    return found if node.get("keepdims", 1) else relax.op.squeeze(found, [axis])


@converter("TopK", fold=True)
def _top_k(node: Node) -> list[Value]:
    shape, axis = node.shape(), node.axis(node.get("axis", -1))
    count = node.constant(1).item() if node.has(1) else node.get("k")
    if not 0 <= count <= shape[axis]:
        raise Error(f"it takes {count} elements from an axis of {shape[axis]}")
    if 0 in (result := _along(shape, axis, count)):
        return [np.empty(result, node.dtype()), np.empty(result, np.int64)]
    values, places = top_k(node.builder, node.tensor(0), axis, count, bool(node.get("largest", 1)))
    return [values, relax.op.astype(places, "int64")]


@converter("CumSum", fold=True)
def _cumulative_sum(node: Node) -> Value:
    axis, flags = node.axis(node.constant(1).item()), (bool(node.get(name)) for name in ("exclusive", "reverse"))
    return node.value(0) if 0 in node.shape() else running_sum(node.builder, node.tensor(0), axis, node.dtype(), *flags)
