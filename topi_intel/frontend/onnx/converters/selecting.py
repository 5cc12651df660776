"""NonZero and NonMaxSuppression. Each fills a tensor of the largest size that it can give, and counts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from ....errors import Error
from ....ir import array_of
from ....kernels.arithmetic import quotient
from ....kernels.cumsum import running_sum
from ....kernels.imperative import Array, Routine, call_routine
from ....kernels.sort import sort_order
from ..table import Counted, Node, Value, converter, value_shape


def _listed(
    node: Node,
    counts: relax.Expr,
    shape: tuple[int, int],
    axis: int,
    entry: Callable[..., Sequence[Any]],
    *more: relax.Expr,
) -> Counted:
    """The entries of many sources, `entry(source, own place, *more)`, end to end along an axis, and then zeros."""
    (sources,), width = value_shape(counts), shape[1 - axis]

    def list_entries(code: Routine, ends: Array, *rest: Array) -> None:
        *operands, entries, total = rest
        with code.items(shape[axis]) as (place,):
            source = code.let(code.search(0, sources - 1, lambda at: ends[at] <= place), "source")
            own = code.let(place - tirx.Select(source > 0, ends[tirx.max(source - 1, 0)], 0), "own")
            filled = place < ends[sources - 1]
            for column, value in enumerate(entry(source, tirx.Select(filled, own, 0), *operands)):
                entries[column * shape[1] + place if axis else place * width + column] = tirx.Select(filled, value, 0)
            with code.when(place == 0):
                total[0] = ends[sources - 1]

    ends = running_sum(node.builder, counts, 0, "int32")
    entries, total = call_routine(node.builder, list_entries, [ends, *more], [(shape, "int64"), ((), "int32")])
    return Counted(entries, axis, total)


@converter("NonZero")
def _non_zero(node: Node) -> Value | Counted:
    shape = node.shape() or (1,)
    if (known := node.known(0)) is not None:
        return np.array(np.nonzero(known.reshape(shape)), np.int64)

    def coordinates(element: Any, _own: Any) -> list[Any]:
        return [element // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]

    found = relax.op.astype(node.apply("Cast", node.value(0), to=onnx.TensorProto.BOOL), "int32")
    return _listed(
        node, node.emit(relax.op.reshape(found, (math.prod(shape),))), (len(shape), math.prod(shape)), 1, coordinates
    )


def _edges(code: Routine, boxes: Array, box: Any, centred: bool) -> list[tuple[Any, Any]]:
    """A box's two ends along each axis."""
    numbers = [code.let(boxes[box * 4 + index].astype("float32"), "number") for index in range(4)]
    pairs = zip(numbers[:2], numbers[2:], strict=True)
    return [(a - b * 0.5, a + b * 0.5) if centred else (tirx.min(a, b), tirx.max(a, b)) for a, b in pairs]


def _overlap(first: Sequence[tuple[Any, Any]], second: Sequence[tuple[Any, Any]]) -> Any:
    """The intersection over the union."""
    sides = [tirx.max(tirx.min(a[1], b[1]) - tirx.max(a[0], b[0]), 0.0) for a, b in zip(first, second, strict=True)]
    areas = [(box[0][1] - box[0][0]) * (box[1][1] - box[1][0]) for box in (first, second)]
    return quotient(sides[0] * sides[1], areas[0] + areas[1] - sides[0] * sides[1])


@converter("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Value | Counted:
    if len(node.shape(1)) != 3 or node.shape() != (node.shape(1)[0], node.shape(1)[2], 4):
        raise Error(f"its boxes of shape {node.shape()} do not fit its scores of shape {node.shape(1)}")
    (batch, classes, size), centred = node.shape(1), bool(node.get("center_point_box"))
    given = [node.has(index) and 0 not in node.shape(index) for index in range(5)]
    limit, overlap, least = (
        node.tensor(index) if given[index] else node.scalar(0, dtype)
        for index, dtype in enumerate(("int64", "float32", "float32"), 2)
    )
    known = array_of(limit)
    rows, most = batch * classes, size if known is None else min(max(known.item(), 0), size)
    if not rows * most:
        return np.empty((0, 3), np.int64)

    def suppress(code: Routine, boxes: Array, scores: Array, order: Array, *rest: Array) -> None:
        """A work-item takes one class of one image, from its best box down."""
        limit, overlap, least, present, kept, counts = rest
        with code.items(rows) as (row,):
            room = code.let(tirx.max(tirx.min(limit[0], most), 0).astype("int32"), "room")
            count, rank, first = code.variable(0, "count"), code.variable(0, "rank"), row // classes * size
            kept[row * most] = 0
            with code.repeat_while(tirx.all(rank.value < size, count.value < room)):
                box = code.let(order[row * size + rank.value], "box")
                score = code.let(scores[row * size + box].astype("float32"), "score")
                eligible = tirx.all(box < present[0], *[score > least[0]] * given[4])
                clear, other = code.variable(eligible, "clear"), code.variable(0, "other")
                own = _edges(code, boxes, first + box, centred)
                with code.repeat_while(tirx.all(clear.value, other.value < count.value)):
                    earlier = _edges(code, boxes, first + kept[row * most + other.value], centred)
                    clear.value = tirx.Select(code.let(_overlap(own, earlier), "shared_part") > overlap[0], False, True)
                    other.value += 1
                with code.when(clear.value):
                    kept[row * most + count.value] = box
                    count.value += 1
                rank.value = tirx.Select(score <= least[0], size, rank.value + 1) if given[4] else rank.value + 1
            counts[row] = count.value

    order = sort_order(node.builder, node.tensor(1), 2, descending=True)
    # Where the boxes were themselves selected, `counting` adds how many there are.
    present = node.as_tensor(node.value(5)) if node.has(5) else node.scalar(size, "int32")
    operands = [node.tensor(0), node.tensor(1), order, limit, overlap, least, present]
    kept, counts = call_routine(node.builder, suppress, operands, [((rows, most), "int32"), ((rows,), "int32")])

    def entry(row: Any, place: Any, kept: Array) -> list[Any]:
        return [row // classes, row % classes, kept[row * most + place]]

    return _listed(node, counts, (rows * most, 3), 0, entry, kept)
