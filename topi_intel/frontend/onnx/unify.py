"""Operands whose open sizes differ as formulas: they must be equal in any run, or one is a 1 that broadcasts."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from tvm import relax, tirx

from ...ir import shape_of
from ...shapes import sizes
from ...shapes.sizes import Need, is_open, larger, smaller
from .openness import COMMON
from .structure import MICROSOFT, describe, domain_of
from .table import Node, value_shape

_BROADCASTING = frozenset(
    """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod
    Mul Or Pow PRelu Sub Sum Where Xor
    """.split()
)
_TRIAL_SIZES = (1, 0, 2, 3, 4, 7, 12, 20, 40)
_MOST_TRIALS = 729
Axis = tuple[int, int]
"""An input, and one of its axes."""
Shapes = Sequence[Sequence[int]]


def _broadcast_axes(node: Node, shapes: Shapes) -> list[list[Axis]]:
    kind, rank = node.proto.op_type, max(map(len, shapes))
    axes = range(-rank, -2 if kind == "MatMul" else 0) if kind in ("MatMul", *_BROADCASTING) else ()
    return [[(n, axis) for n, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] != 1] for axis in axes]


def _equal_axes(node: Node, shapes: Shapes) -> list[list[Axis | int]]:
    """The axes that must be equal to each other, and to a number if one is among them."""
    kind, rank = node.proto.op_type, max(map(len, shapes))
    shapes = [*shapes, (), ()]
    if domain_of(node.proto) == MICROSOFT:
        heads, width = node.get("num_heads", 1), shapes[0][-1] if shapes[0] else 0
        if kind == "GroupQueryAttention":
            packed = 0 if node.has(1) else 2 * node.get("kv_num_heads", 1)
            return [[(3, -1), (4, -1), width // max(heads + packed, 1)], [(3, 1), (4, 1), node.get("kv_num_heads", 1)]]
        if kind == "MultiHeadAttention" and len(shapes[0]) == 3:
            return [[(6, -1), width // max(heads, 1)], [(6, 1), (7, 1), heads]]
        return [[(0, -1), node.get("K")]] if kind == "MatMulNBits" and node.get("K") else []
    if kind == "Concat":
        joined = node.axis(node.get("axis", 1)) - rank
        whole = [n for n, shape in enumerate(shapes) if len(shape) == rank and 0 not in shape]
        return [[(n, axis) for n in whole] for axis in range(-rank, 0) if axis != joined]
    if kind == "MatMul":
        return [[(0, -1), (1, -min(len(shapes[1]), 2))]]
    if kind == "Gemm":
        return [[(0, -2 if node.get("transA") else -1), (1, -1 if node.get("transB") else -2)]]
    if kind == "Conv" and len(shapes[1]) > 1:
        return [[(0, 1), shapes[1][1] * node.get("group", 1)]]
    if kind in ("ConvTranspose", "BatchNormalization", "InstanceNormalization"):
        return [[(0, 1), (1, 0)]]
    if kind in ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"):
        return [[(0, axis), (1, axis)] for axis in range(-len(shapes[1]), 0) if shapes[1][axis] != 1]
    if kind in ("GRU", "LSTM", "RNN"):
        return [[(0, -1), (1, -1)], [(0, 1 - node.get("layout", 0)), (4, 0)]]
    if kind == "GroupNormalization" and node.opset >= 21:
        return [[(0, 1), (1, 0)]]
    if kind in ("DequantizeLinear", "QuantizeLinear") and len(shapes[1]) == 1 and shapes[1] != (1,):
        return [] if node.get("block_size") else [[(0, node.get("axis", 1)), (1, 0), (2, 0)]]
    if kind == "TensorScatter":
        written = node.axis(node.get("axis", -2))
        return [[(n, axis) for n in range(2 if axis else 3)] for axis in range(rank) if axis != written]
    if kind == "RotaryEmbedding":
        return [[(0, -2), (3, 1)] if node.has(3) else [(0, -2), (1, 1), (2, 1)]]
    if kind == "Attention" and len(shapes[1]) == 4:
        return [[(0, -1), (1, -1), (4, -1)], [(2, -1), (5, -1)], [(1, 1), (2, 1), (4, 1), (5, 1)]]
    if kind == "Attention" and len(shapes[1]) == len(shapes[2]) == 3 and (heads := node.get("kv_num_heads")):
        return [[(4, -1), shapes[1][-1] // heads], [(5, -1), shapes[2][-1] // heads], [(4, 1), (5, 1), heads]]
    return []


@functools.lru_cache(maxsize=256)
def _may_be_one(size: int, other: int) -> bool:
    """Whether a size is 1 where the other is not, at some small sizes of the dimensions."""
    symbols = sizes.symbols_of(size, other)
    for trial in itertools.islice(itertools.product(_TRIAL_SIZES, repeat=len(symbols)), _MOST_TRIALS):
        value = dict(zip(symbols, trial, strict=True)).__getitem__
        if sizes.rebuilt(size, value) == 1 and (result := sizes.rebuilt(other, value)) != 1 and result >= 0:
            return True
    return False


def broadcast_size(node: Node, along: Sequence[int], fault: str) -> tuple[int, set[int]]:
    """The size that sizes broadcast to, and those among them that must be stretched to it.

    A model's first form takes them to be equal, so that its kernels pay nothing for the rare case.
    """
    along, openness = list(dict.fromkeys(along)), node.openness
    # A size that an earlier node has stretched another to is not 1 unless that one is.
    parts: dict[int, set[int]] = {size: node.flow.once(("stretched to", size), set) for size in along}
    pairs = itertools.permutations(along, 2)
    ones = {a for a, b in pairs if is_open(a) and b not in parts[a] and (a in parts[b] or _may_be_one(a, b))}
    given = all(not is_open(size) or sizes.as_symbol(size) in openness.inputs for size in along)
    if not ones or openness.assumes(COMMON, likely_to_fail=given):
        return node.equal(along, fault), set()
    if firm := [size for size in along if size not in ones]:
        result = node.equal(firm, fault)
    else:
        filled = functools.reduce(smaller, along, 1)
        result = node.flow.named(functools.reduce(larger, along) * filled, node.proto.output[0])
        node.flow.once(("stretched to", result), set).update(along, *parts.values())
    for size in ones:
        openness.require(Need((size - 1) * (size - result), 0, 0, f"{describe(node.proto)} {fault}"))
    return result, ones


def fitted(node: Node, tensor: relax.Expr, shape: Sequence[int], stretched: Sequence[int] = ()) -> relax.Expr:
    """A tensor in a shape that a run must give it, except that along `stretched` it may have one element."""
    own = value_shape(tensor)
    same = [own[axis] if axis in stretched else size for axis, size in enumerate(shape)]
    tensor = tensor if tuple(same) == own else node.emit(relax.op.reshape(tensor, same))
    if not stretched:
        return tensor
    return node.compute(
        shape, lambda at, x: x(*(tirx.min(i, own[n] - 1) if n in stretched else i for n, i in enumerate(at))), tensor
    )


def unified(node: Node) -> Node:
    """The node on inputs whose shapes go together, and with a note of what that takes."""
    if not node.openness.dimensions or not node.inputs:
        return node
    old = [(shape_of(x) if isinstance(x, relax.Expr) else getattr(x, "shape", None)) or () for x in node.inputs]
    if not any(is_open(*shape) for shape in old):
        return node
    shapes, stretched, fault = (
        [list(shape) for shape in old],
        [list[int]() for _ in old],
        "has inputs whose sizes disagree",
    )
    for places in _broadcast_axes(node, old):
        if is_open(*(along := [shapes[index][axis] for index, axis in places])):
            size, ones = broadcast_size(node, along, fault)
            for index, axis in places:
                stretched[index] += [axis % len(old[index])] * (old[index][axis] in ones)
                shapes[index][axis] = size
    for tied in _equal_axes(node, old):
        places = [
            x for x in tied if isinstance(x, tuple) and x[0] < len(old) and -len(old[x[0]]) <= x[1] < len(old[x[0]])
        ]
        along = [*(shapes[index][axis] for index, axis in places), *(x for x in tied if not isinstance(x, tuple))]
        if places and is_open(*along):
            size = node.equal(along, fault)
            for index, axis in places:
                shapes[index][axis] = size
    changed = {
        name: fitted(node, node.tensor(index), shapes[index], stretched[index])
        for index, name in enumerate(node.proto.input)
        if tuple(shapes[index]) != old[index]
    }
    return dataclasses.replace(
        node,
        inputs=[changed.get(name, value) for name, value in zip(node.proto.input, node.inputs, strict=True)],
        expression=lambda name: changed[name] if name in changed else node.expression(name),
    )
