"""Follows an axis whose size depends on the data from NonZero or NonMaxSuppression to the model's outputs.

Operators compute on the whole of such a tensor, filled or not. So only those may read one that keep its rows apart.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from ...errors import Error
from .folding import fold
from .table import Counted, Node, value_shape

_ELEMENTWISE = frozenset(
    """
    Abs Add And Cast CastLike Ceil Clip Div Equal Exp Floor Greater GreaterOrEqual Identity Less LessOrEqual Log Max Min
    Mod Mul Neg Not Or Pow Reciprocal Relu Round Sigmoid Sign Sqrt Sub Sum Tanh Where Xor
    """.split()
)
_REDUCTIONS = frozenset("ArgMax ArgMin ReduceMax ReduceMean ReduceMin ReduceSum".split())
# What exporters take a shape apart and put it together with, and those whose last input is one.
_MOVES = frozenset("Concat Gather Identity Reshape Slice Squeeze Unsqueeze".split())
_TAKES_SHAPE = frozenset({"ConstantOfShape", "Expand", "Reshape"})
_STAND_IN = -(2**62)
"""In a shape, this plus n is the nth count."""


class Count(NamedTuple):
    """An int32 that a run computes, and the most that it can be."""

    value: relax.Expr
    most: int


class Fill(NamedTuple):
    """Which count says how much of a tensor is filled, and along which axis."""

    number: int
    axis: int


def _refusal() -> Error:
    return Error(
        "the size of an input depends on the data, and it does not keep that axis apart; "
        "cut the model before it with onnx.utils.extract_model"
    )


def _only(fills: Sequence[Fill | None]) -> Fill:
    if len(set(fills)) != 1 or fills[0] is None:
        raise _refusal()
    return fills[0]


def _with_input(node: Node, index: int, value: relax.Expr) -> Node:
    inputs, name = list(node.inputs), node.proto.input[index]
    inputs[index] = new = node.emit(value)
    return dataclasses.replace(node, inputs=inputs, expression=lambda x: new if x == name else node.expression(x))


def _broadcast(shapes: Sequence[Sequence[int]], fills: Sequence[Fill | None]) -> Fill:
    rank = max(map(len, shapes))
    pairs = [
        ((1,) * (rank - len(shape)) + tuple(shape), fill, rank - len(shape))
        for shape, fill in zip(shapes, fills, strict=True)
    ]
    result = _only([Fill(fill.number, fill.axis + added) for _, fill, added in pairs if fill])
    if any(fill is None and shape[result.axis] != 1 for shape, fill, _ in pairs):
        raise _refusal()
    return result


def _without(fill: Fill, axes: Sequence[int], dropped: bool) -> Fill:
    """After an operator that works along other axes, and may drop them."""
    if not axes or fill.axis in axes:
        raise _refusal()
    return Fill(fill.number, fill.axis - dropped * sum(axis < fill.axis for axis in axes))


def _gathered(node: Node, data: Fill | None, indices: Fill | None) -> Fill:
    kind, axis, rank = node.proto.op_type, node.axis(node.get("axis", 0)), len(node.shape(1))
    if kind == "Gather" and data and not indices and data.axis != axis:
        return Fill(data.number, data.axis + (rank - 1) * (axis < data.axis))
    if kind == "GatherElements" and indices and (data == indices and axis != data.axis or not data):
        return indices
    if kind == "GatherND" and indices and not data and node.get("batch_dims", 0) <= indices.axis < rank - 1:
        return indices
    if kind == "Gather" and indices and not data:
        return Fill(indices.number, axis + indices.axis)
    raise _refusal()


def _reshaped(node: Node, fill: Fill, result: Sequence[int], sized: Fill | None) -> Fill:
    """The axis must stay whole, and get its size from the data: by -1, by 0 or by its own count."""
    shape = node.shape()
    target = node.integers(1, "shape") if node.proto.op_type == "Reshape" else [-1, -1]
    for axis, size in enumerate(result):
        follows = (
            sized == (fill.number, axis) if sized else (target or [])[axis] in (-1, 0 if axis == fill.axis else -1)
        )
        if follows and (size, math.prod(result[:axis])) == (shape[fill.axis], math.prod(shape[: fill.axis])):
            return Fill(fill.number, axis)
    raise _refusal()


class Counts:
    """The counted values of a model, by name."""

    def __init__(self) -> None:
        self.counts: list[Count] = []
        self.fills: dict[str, Fill] = {}
        self._cuts: dict[tuple[int, int], int] = {}
        self._found: dict[relax.Expr, tuple[Any, Fill]] = {}
        """What NonZero made of a mask. Exporters repeat it for each tensor that the mask indexes."""
        self._shapes: dict[str, np.ndarray] = {}
        """Shapes that hold a count, with its stand-in. Their values at run time have the count itself."""

    def convert(self, node: Node, convert: Callable[[Node], list[Any]]) -> list[Any]:
        """The node's results by `convert`, with a note of those that are counted."""
        names, kind = node.proto.input, node.proto.op_type
        fills, sized = [self.fills.get(name) for name in names], None
        if kind in _TAKES_SHAPE and names[-1] in self._shapes:
            node, sized = self._with_largest_shape(node)
        if kind == "NonZero" and not fills[0] and node.known(0) is None:
            if (mask := node.tensor(0)) not in self._found:
                self._found[mask] = self._started(node, convert(node))[0], self.fills[node.proto.output[0]]
            places, self.fills[node.proto.output[0]] = self._found[mask]
            return [places]
        if not (any(fills) or sized):
            return self._follow_shape(node) or self._started(node, convert(node))
        if kind == "Shape":
            return [self._shape(node, _only(fills))]
        if kind == "NonMaxSuppression":
            return self._started(node, convert(self._with_box_count(node, fills)))
        if kind == "NonZero":
            return self._started(node, convert(self._with_zeros_after(node, _only(fills))))
        if kind.startswith("Gather") and fills[1]:
            node = dataclasses.replace(node, live=self._filled(node, 1, fills[1]))
        if kind == "Gather" and fills[0] and fills[0].axis == node.axis(node.get("axis", 0)):
            node, fills[0] = self._within_count(node, fills[0]), None
            if not fills[1]:
                return convert(node)
        results = convert(node)
        fill = self._fill_of(node, fills, sized, results[0])
        self.fills.update(dict.fromkeys(node.proto.output, fill))
        return results

    def _started(self, node: Node, results: list[Any]) -> list[Any]:
        for name, result in zip(node.proto.output, results, strict=False):
            if isinstance(result, Counted):
                self.fills[name] = self._new(result.count, value_shape(result.value)[result.axis], result.axis)
        return [result.value if isinstance(result, Counted) else result for result in results]

    def _new(self, value: relax.Expr, most: int, axis: int) -> Fill:
        self.counts.append(Count(value, most))
        return Fill(len(self.counts) - 1, axis)

    def _filled(self, node: Node, index: int, fill: Fill) -> relax.Expr:
        """Where one of the node's inputs counts."""
        value, most = self.counts[fill.number]
        places = np.arange(most, dtype=np.int32).reshape(-1, *[1] * (len(node.shape(index)) - fill.axis - 1))
        filled = relax.op.less(node.as_tensor(places), value)
        return node.emit(filled if node.live is None else relax.op.logical_and(filled, node.live))

    def _with_box_count(self, node: Node, fills: Sequence[Fill | None]) -> Node:
        """The converter takes the number of boxes as a sixth input."""
        number = _only(fills[:1]).number
        if list(fills[:2]) != [(number, 1), (number, 2)] or any(fills[2:]):
            raise _refusal()
        return dataclasses.replace(node, inputs=[*map(node.optional, range(5)), self.counts[number].value])

    def _with_zeros_after(self, node: Node, fill: Fill) -> Node:
        return _with_input(node, 0, relax.op.where(self._filled(node, 0, fill), node.tensor(0), node.scalar(0)))

    def _within_count(self, node: Node, fill: Fill) -> Node:
        """For a Gather along the counted axis: that ends at the count, and an index past it is out of range."""
        op, (value, most) = relax.op, self.counts[fill.number]
        indices, count = (node.emit(op.astype(x, "int64")) for x in (node.tensor(1), value))
        zero, outside = (node.scalar(number, "int64") for number in (0, most))
        places = node.emit(op.where(op.less(indices, zero), op.add(indices, count), indices))
        inside = op.logical_and(op.greater_equal(places, zero), op.less(places, count))
        return _with_input(node, 1, op.where(inside, places, outside))

    def _fill_of(self, node: Node, fills: list[Fill | None], sized: Fill | None, result: Any) -> Fill:
        kind = node.proto.op_type
        shape = value_shape(result if isinstance(result, np.ndarray) else node.builder.normalize(result))
        if kind in _ELEMENTWISE:
            given = [index for index in range(len(fills)) if node.has(index) and (kind, index) != ("CastLike", 1)]
            return _broadcast([node.shape(index) for index in given], [fills[index] for index in given])
        if kind == "ConstantOfShape":
            return _only([sized])
        if kind == "Expand":
            return _broadcast([node.shape(), node.constant(1).tolist()], [fills[0], sized])
        if kind in ("Gather", "GatherElements", "GatherND"):
            return _gathered(node, *fills)
        if kind == "Concat":
            return _without(_only(fills), [node.axis(node.get("axis"))], dropped=False)
        fill = _only([None] if any(fills[1:]) else fills[:1])
        if kind == "Transpose":
            return Fill(fill.number, list(node.get("perm") or reversed(range(len(shape)))).index(fill.axis))
        if kind == "Unsqueeze":
            added = {node.axis(axis, len(shape)) for axis in node.integers(1, "axes") or ()}
            return Fill(fill.number, [axis for axis in range(len(shape)) if axis not in added][fill.axis])
        if kind in ("Reshape", "Flatten"):
            return _reshaped(node, fill, shape, sized)
        if kind == "Slice":
            return self._sliced(node, fill, shape[fill.axis])
        if kind not in ("Split", "Squeeze", *_REDUCTIONS):
            raise _refusal()
        axes = [node.get("axis", 0)] if kind in ("Split", "ArgMax", "ArgMin") else node.integers(1, "axes") or []
        return _without(fill, list(map(node.axis, axes)), dropped=len(shape) < len(node.shape()))

    def _sliced(self, node: Node, fill: Fill, size: int) -> Fill:
        """Along the counted axis, it may keep the first so many."""
        starts, ends = node.integers(1, "starts") or [], node.integers(2, "ends") or []
        axes = list(map(node.axis, node.integers(3, "axes") or range(len(starts))))
        if fill.axis not in axes:
            return fill
        at = axes.index(fill.axis)
        if starts[at] != 0 or ends[at] < 0 or (node.integers(4, "steps") or [1] * len(axes))[at] != 1:
            raise _refusal()
        if size == self.counts[fill.number].most:
            return fill
        if (fill.number, size) not in self._cuts:
            fewer = node.emit(relax.op.minimum(self.counts[fill.number].value, node.scalar(size, "int32")))
            self._cuts[fill.number, size] = self._new(fewer, size, fill.axis).number
        return Fill(self._cuts[fill.number, size], fill.axis)

    def _shape(self, node: Node, fill: Fill) -> Any:
        sizes = np.array(node.shape(), np.int64)
        sizes[fill.axis] = _STAND_IN + fill.number
        return self._at_run_time(node, sizes[node.get("start") : node.get("end")])

    def _at_run_time(self, node: Node, sizes: np.ndarray) -> Any:
        result: Any = sizes
        for index, count in enumerate(self.counts):
            if (places := np.asarray(sizes == _STAND_IN + index)).any():
                self._shapes[node.proto.output[0]] = sizes
                chosen = relax.op.astype(count.value, "int64")
                result = node.emit(relax.op.where(node.as_tensor(places), chosen, node.as_tensor(result)))
        return result

    def _follow_shape(self, node: Node) -> list[Any] | None:
        names = node.proto.input
        moved = names if node.proto.op_type == "Concat" else names[:1]
        if node.proto.op_type not in _MOVES or self._shapes.keys().isdisjoint(moved):
            return None
        inputs = [self._shapes.get(name, x) if name in moved else x for name, x in zip(names, node.inputs, strict=True)]
        results = fold(dataclasses.replace(node, inputs=inputs))
        return None if results is None else [self._at_run_time(node, results[0])]

    def _with_largest_shape(self, node: Node) -> tuple[Node, Fill]:
        sizes = self._shapes[node.proto.input[-1]].copy()
        fill = _only([Fill(int(size - _STAND_IN), axis) for axis, size in enumerate(sizes) if size < _STAND_IN // 2])
        sizes[fill.axis] = self.counts[fill.number].most
        return dataclasses.replace(node, inputs=[*node.inputs[:-1], sizes]), fill
