"""Operators whose results' sizes depend on the data. Each counts on the device, and the host reads the count."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from ....errors import Error
from ....ir import LARGEST_TENSOR, array_of
from ....kernels import detection
from ....kernels.cumsum import running_sum
from ....kernels.selection import coordinates, totals
from ....kernels.sort import sort_order
from ....shapes.sizes import below, smaller
from ..structure import name_of
from ..table import Node, Value, converter, value_shape
from ..unify import fitted


def _flat(node: Node, x: relax.Expr) -> relax.Expr:
    return node.emit(relax.op.reshape(x, (math.prod(value_shape(x)),)))


def _true_positions(node: Node, mask: Value) -> Value:
    """As NonZero. Exporters repeat it for each tensor that a mask indexes, and those then share a size."""
    shape = value_shape(mask) or (1,)
    if isinstance(mask, np.ndarray):
        return np.array(np.nonzero(mask.reshape(shape)), np.int64)
    tensor = node.as_tensor(mask)

    def find() -> relax.Expr:
        found = node.emit(relax.op.astype(node.apply("Cast", tensor, to=onnx.TensorProto.BOOL), "int32"))
        ends, total = totals(node.builder, _flat(node, found))
        return coordinates(node.builder, ends, shape, node.flow.count(total, f"{name_of(node.proto)} count"))

    return node.flow.once(("true positions", tensor), find)


@converter("NonZero")
def _non_zero(node: Node) -> Value:
    return _true_positions(node, node.value(0))


@converter("Compress", fold=True)
def _compress(node: Node) -> Value:
    if len(node.shape(1)) != 1:
        raise Error(f"its condition has the shape {node.shape(1)}, and must be a vector")
    positions, axis = node.apply("Reshape", _true_positions(node, node.value(1)), np.array([-1])), node.get("axis")
    return node.apply(
        "Gather", _flat(node, node.tensor(0)) if axis is None else node.value(0), positions, axis=axis or 0
    )


@converter("Unique")
def _unique(node: Node) -> list[Value]:
    op, builder, axis = relax.op, node.builder, node.axis(node.get("axis")) if "axis" in node.attributes else None
    if (known := node.known(0)) is not None:
        _, firsts, inverse, counts = np.unique(known, True, True, True, axis)
        order = np.arange(len(firsts)) if node.get("sorted", 1) else np.argsort(firsts)
        return [np.take(known, firsts[order], axis), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]]
    x, axis = (_flat(node, node.tensor(0)), 0) if axis is None else (node.tensor(0), axis)
    size, others = value_shape(x)[axis], [other for other in range(x.ty.ndim) if other != axis]
    width = math.prod(value_shape(x)[other] for other in others)
    rows = node.emit(op.reshape(op.permute_dims(x, [axis, *others]), (size, width)))

    def picked(values: relax.Expr, positions: relax.Expr) -> relax.Expr:
        return node.compute(
            value_shape(positions), lambda at, values, positions: values(positions(*at)), values, positions
        )

    def order_of(values: relax.Expr) -> relax.Expr:
        return _flat(node, sort_order(builder, values, 0))

    def by_column(turn: int, carried: Sequence[relax.Expr]) -> tuple[int, list[relax.Expr], list[relax.Expr]]:
        """Stable sorts, from the last column to the first."""
        column = node.compute([size], lambda at, rows, order: rows(order(*at), width - 1 - turn), rows, *carried)
        return 1, [picked(carried[0], order_of(column))], []

    def differs(at: Sequence[Any], rows: Any, order: Any) -> Any:
        return tirx.any(at[0] == 0, rows(order(at[0]), at[1]) != rows(order(tirx.max(at[0] - 1, 0)), at[1])).astype(
            "int32"
        )

    if width == 1:
        order = order_of(_flat(node, rows))
    else:
        start = node.compute([size], lambda at: at[0].astype("int32"))
        (order,) = node.flow.loop(name_of(node.proto), [start], width, 1, by_column)
    is_first = node.emit(op.max(node.compute([size, width], differs, rows, order), 1))
    starts = node.emit(op.astype(_flat(node, _true_positions(node, is_first)), "int32"))
    (count,), firsts = value_shape(starts), picked(order, starts)

    def run_length(at: Sequence[Any], starts: Any) -> Any:
        return tirx.if_then_else(at[0] + 1 < count, starts(at[0] + 1), size) - starts(at[0])

    counts = node.compute([count], run_length, starts)
    groups = node.emit(op.subtract(running_sum(builder, is_first, 0, "int32", long=True), node.scalar(1, "int32")))
    inverse = picked(groups, order_of(order))
    if not node.get("sorted", 1):
        moved = order_of(firsts)
        firsts, counts, inverse = picked(firsts, moved), picked(counts, moved), picked(order_of(moved), inverse)
    return [
        node.apply("Gather", x, firsts, axis=axis),
        *(op.astype(each, "int64") for each in (firsts, inverse, counts)),
    ]


@converter("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Value:
    if len(node.shape()) != 3 or len(node.shape(1)) != 3:
        raise Error(f"its boxes of shape {node.shape()} do not fit its scores of shape {node.shape(1)}")
    fault, classes, name = "has boxes that do not fit its scores", node.shape(1)[1], name_of(node.proto)
    pairs = zip(node.shape(), (node.shape(1)[0], node.shape(1)[2], 4), strict=True)
    batch, size, _ = (node.equal(pair, fault) for pair in pairs)
    given = [node.has(index) and 0 not in node.shape(index) for index in range(5)]
    limit, overlap, least = (
        node.tensor(index) if given[index] else node.scalar(0, dtype)
        for index, dtype in enumerate(("int64", "float32", "float32"), 2)
    )
    known = array_of(limit)
    most = size if known is None or known.item() >= LARGEST_TENSOR else smaller(max(known.item(), 0), size)
    if not (rows := batch * classes) * most:
        return np.empty((0, 3), np.int64)
    boxes, scores = fitted(node, node.tensor(0), (batch, size, 4)), fitted(node, node.tensor(1), (batch, classes, size))
    operands = [boxes, scores, sort_order(node.builder, scores, 2, descending=True), limit, overlap, least]

    def advance(state: Sequence[relax.Expr]) -> list[relax.Expr]:
        return detection.suppress_some(node.builder, operands, state, bool(node.get("center_point_box")), given[4])

    def turn(_: int, state: Sequence[relax.Expr]) -> tuple[int, list[relax.Expr], list[relax.Expr]]:
        state = advance(state)
        unfinished = node.compute([rows], lambda at, ranks: (ranks(*at) < size).astype("int32"), state[2])
        return node.flow.count(node.emit(relax.op.sum(unfinished)), f"{name} unfinished"), state, []

    state = [node.emit(relax.op.zeros(shape, "int32")) for shape in ((rows, most), (rows,), (rows,))]
    is_short = below(size * (most + 1), detection.TESTS_PER_LAUNCH)
    kept, counts, _ = advance(state) if is_short else node.flow.loop(name, state, None, 1, turn)
    ends, total = totals(node.builder, counts)
    return detection.kept_boxes(node.builder, kept, ends, classes, node.flow.count(total, f"{name} count"))
