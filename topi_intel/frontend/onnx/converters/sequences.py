"""Sequences whose length only a run knows, held as one tensor. Those of a fixed length are tuples, as in TVM."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax

from ....errors import Error
from ....shapes.sizes import is_open
from ..table import Node, Value, array_of_sizes, converter, value_shape
from .borrowed import convert_with_tvm


@dataclass(frozen=True)
class Stacked:
    """Tensors of one shape, along a first axis that they do not have."""

    tensor: relax.Expr


@dataclass(frozen=True)
class Joined:
    """Tensors end to end along one of their axes."""

    tensor: relax.Expr
    axis: int
    lengths: relax.Expr | None = None
    """Along that axis; None for the results of a loop, which can only be concatenated."""


def moved(node: Node, x: relax.Expr, source: int, target: int) -> relax.Expr:
    """With one axis in another place."""
    order = [axis for axis in range(x.ty.ndim) if axis != source]
    order.insert(target, source)
    return x if source == target else node.emit(relax.op.permute_dims(x, order))


def _held(node: Node) -> Any:
    """The first input, if it is one of these."""
    return node.value(0) if isinstance(node.value(0), Stacked | Joined) else None


def _with_lengths(sequence: Joined) -> relax.Expr:
    if sequence.lengths is None:
        raise Error("a loop gives its sequence tensors of several sizes, so only ConcatFromSequence can read that")
    return sequence.lengths


@converter("SplitToSequence")
def _split_to_sequence(node: Node) -> Any:
    axis, x, known = node.axis(node.get("axis", 0)), node.tensor(0), node.known(1)
    size = node.shape()[axis]
    if not node.has(1) or (known is not None and known.shape == () and known == 1):
        if is_open(size):
            keeps = node.has(1) or node.get("keepdims", 1)
            return Stacked(moved(node, node.emit(relax.op.expand_dims(x, axis + 1)) if keeps else x, axis, 0))
    elif node.shape(1) == () and (known is None or is_open(size)):
        raise Error(
            "it cuts pieces of one length, which must be known at compile time, as must its axis unless it is 1"
        )
    elif known is None or is_open(size):
        return Joined(x, axis, node.emit(relax.op.astype(node.tensor(1), "int64")))
    (pieces,) = convert_with_tvm(node)
    return pieces if isinstance(pieces.ty, relax.TupleType) else relax.Tuple([pieces])


@converter("SequenceLength")
def _sequence_length(node: Node) -> Any:
    if (sequence := _held(node)) is None:
        return convert_with_tvm(node)
    counted = sequence.tensor if isinstance(sequence, Stacked) else _with_lengths(sequence)
    return array_of_sizes(value_shape(counted)[:1], (), "int64")


@converter("SequenceAt")
def _sequence_at(node: Node) -> Any:
    sequence = _held(node)
    if sequence is None and node.known(1) is None:
        whole: Any = node.value(0)
        items = [node.emit(relax.TupleGetItem(whole, index)) for index in range(len(whole.ty.fields))]
        if len(set(map(value_shape, items))) == 1:
            sequence = Stacked(node.emit(relax.op.concat([relax.op.expand_dims(item, 0) for item in items])))
    if sequence is None:
        return convert_with_tvm(node)
    position = node.apply("Reshape", node.tensor(1), np.zeros(0, np.int64))
    if isinstance(sequence, Stacked):
        return node.apply("Gather", sequence.tensor, position)
    lengths = _with_lengths(sequence)
    bounds = [node.apply("Gather", node.apply("CumSum", lengths, np.array(0), exclusive=n), position) for n in (1, 0)]
    return node.apply("Slice", sequence.tensor, *bounds, np.array([sequence.axis]))


@converter("ConcatFromSequence")
def _concat_from_sequence(node: Node) -> Value | list[Any]:
    if (sequence := _held(node)) is None:
        return convert_with_tvm(node)
    if isinstance(sequence, Joined):
        if node.get("new_axis") or node.axis(node.get("axis"), sequence.tensor.ty.ndim) != sequence.axis:
            raise Error(f"its tensors differ in size along axis {sequence.axis}, so it can join them only along that")
        return sequence.tensor
    count, *shape = value_shape(sequence.tensor)
    axis = node.axis(node.get("axis"), len(shape) + node.get("new_axis", 0))
    stack = moved(node, sequence.tensor, 0, axis)
    if node.get("new_axis"):
        return stack
    return relax.op.reshape(stack, (*shape[:axis], count * shape[axis], *shape[axis + 1 :]))
