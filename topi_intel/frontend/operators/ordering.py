"""Operators that depend on the order along an axis, as plain reductions. TVM's need a sort or a scan at run time."""

from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx

from ...errors import Error
from ..table import Node, converter

Index = Sequence[Any]


def _along(at: Index, axis: int, place: Any) -> Index:
    return (*at[:axis], place, *at[axis + 1 :])


def _precedes(x: Any, y: Any, largest: bool) -> tirx.Expr:
    """Whether `x` sorts strictly before `y`. NaN counts as the largest value."""
    high, low = map(tirx.convert, (x, y) if largest else (y, x))
    if "float" not in str(high.ty.dtype):
        return low < high
    return tirx.any(low < high, tirx.isnan(low).astype("int32") < tirx.isnan(high).astype("int32"))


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
def _top_k(node: Node) -> list[relax.Expr]:
    """By counting, for each element, those that sort before it: quadratic in the axis, and wholly parallel."""
    shape, axis = node.shape(), node.axis(node.get("axis", -1))
    count = node.constant(1).item() if node.has(1) else node.get("k")
    largest = bool(node.get("largest", 1))
    if not 0 <= count <= shape[axis]:
        raise Error(f"it takes {count} elements from an axis of {shape[axis]}")

    def rank(at: Index, x: te.Tensor) -> tirx.Expr:
        place = te.reduce_axis((0, shape[axis]), "place")
        own, other = x(*at), x(*_along(at, axis, place))
        ahead, behind = (_precedes(*pair, largest).astype("int32") for pair in ((other, own), (own, other)))
        return te.sum(tirx.Select(place.var < at[axis], 1 - behind, ahead), place)

    def holder(at: Index, ranks: te.Tensor) -> tirx.Expr:
        place = te.reduce_axis((0, shape[axis]), "place")
        holds = ranks(*_along(at, axis, place)) == at[axis]
        return te.max(tirx.Select(holds, place.var.astype("int32"), tirx.const(0, "int32")), place)

    result = _along(shape, axis, count)
    indices = node.compute(result, holder, node.compute(shape, rank, node.tensor(0)))
    values = node.compute(result, lambda at, x, indices: x(*_along(at, axis, indices(*at))), node.tensor(0), indices)
    return [values, relax.op.astype(indices, "int64")]


@converter("CumSum", fold=True)
def _cumulative_sum(node: Node) -> relax.Expr:
    shape, axis = node.shape(), node.axis(node.constant(1).item())
    dtype = "float32" if "float" in node.dtype() else node.dtype()

    def element(at: Index, x: te.Tensor) -> tirx.Expr:
        place = te.reduce_axis((0, shape[axis]), "place")
        lead = place.var - at[axis] if node.get("reverse") else at[axis] - place.var
        counted = lead >= (1 if node.get("exclusive") else 0)
        return te.sum(tirx.Select(counted, x(*_along(at, axis, place)).astype(dtype), tirx.const(0, dtype)), place)

    return relax.op.astype(node.compute(shape, element, node.tensor(0)), node.dtype())
