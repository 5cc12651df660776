"""Operands whose open sizes differ as formulas, but must be equal in any run."""

import dataclasses
from collections.abc import Sequence

from tvm import relax

from ...shapes.sizes import is_open
from .table import Node

_BROADCASTING = frozenset(
    """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod
    Mul Or Pow PRelu Sub Sum Where Xor
    """.split()
)
Place = tuple[int, int]
"""An input, and one of its axes from the end."""


def _tied(node: Node, shapes: Sequence[Sequence[int]]) -> list[list[Place]]:
    """The axes that go together."""
    kind, rank = node.proto.op_type, max(map(len, shapes))

    def broadcast(axis: int) -> list[Place]:
        return [(n, axis) for n, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] != 1]

    if kind == "Concat":
        joined = node.axis(node.get("axis", 1)) - rank
        whole = [n for n, shape in enumerate(shapes) if len(shape) == rank and 0 not in shape]
        return [[(n, axis) for n in whole] for axis in range(-rank, 0) if axis != joined]
    if kind == "MatMul":
        return [*map(broadcast, range(-rank, -2)), [(0, -1), (1, -min(len(shapes[1]), 2))]]
    return [*map(broadcast, range(-rank, 0))]


def agreed(node: Node) -> Node:
    """The node on inputs whose shapes go together, and with a note of what that takes."""
    if node.proto.op_type not in ("Concat", "MatMul", *_BROADCASTING) or not node.openness.dimensions:
        return node
    shapes = [list(node.shape(index)) for index in range(len(node.inputs))]
    for places in _tied(node, shapes):
        if is_open(*(along := [shapes[index][axis] for index, axis in places])):
            size = node.equal(along, "has inputs whose sizes disagree")
            for index, axis in places:
                shapes[index][axis] = size
    changed = {
        name: node.emit(relax.op.reshape(node.tensor(index), shape))
        for index, (name, shape) in enumerate(zip(node.proto.input, shapes, strict=True))
        if tuple(shape) != node.shape(index)
    }
    return dataclasses.replace(
        node,
        inputs=[changed.get(name, value) for name, value in zip(node.proto.input, node.inputs, strict=True)],
        expression=lambda name: changed[name] if name in changed else node.expression(name),
    )
