"""Constants, shapes, and operators that only rearrange elements."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx
from tvm import relax, te, tirx

from ....errors import Error
from ....ir import FREE_GROWTH, check_size
from ....shapes.sizes import below, broadcast_shape, is_open, larger
from ...network import device_dtype
from ..table import Node, Value, array_of_sizes, converter


@converter("Constant")
def _constant(node: Node) -> np.ndarray:
    ((name, value),) = node.attributes.items()
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)


@converter("Identity")
def _identity(node: Node) -> Value:
    return node.value(0)


@converter("Shape")
def _shape(node: Node) -> Value:
    shape = node.shape()[node.get("start") : node.get("end")]
    return array_of_sizes(shape, (len(shape),), "int64")


@converter("Size")
def _size(node: Node) -> Value:
    return array_of_sizes([math.prod(node.shape())], (), "int64")


@converter("ConstantOfShape", fold=True)
def _constant_of_shape(node: Node) -> relax.Expr:
    value = node.get("value", np.zeros(1, np.float32))
    dtype = device_dtype(value.dtype, "its value")
    return relax.op.full(node.sizes(0), node.scalar(value.item(), dtype), dtype)


@converter("Range")
def _range(node: Node) -> Value:
    start, limit, step = (node.sizes(index)[0] for index in range(3))
    if step == 0:
        raise Error("its step is zero")
    if is_open(start, limit) and all(is_open(x) or x == int(x) for x in (start, limit, step)):
        start, limit, step = (x if is_open(x) else int(x) for x in (start, limit, step))
        count = node.openness.settled(larger(-((start - limit) // int(step)), 0))
        return node.compute([count], lambda at: (at[0] * step + start).astype(node.dtype()))
    count = max(int(-((start - limit) // step) if isinstance(step, int) else math.ceil((limit - start) / step)), 0)
    check_size([count], "its result")
    if count > FREE_GROWTH:
        return node.compute([count], lambda at: at[0].astype(node.dtype()) * step + start)
    return (start + np.arange(count) * step).astype(node.constant(0).dtype)


def _reshaped(node: Node, shape: Sequence[int]) -> Value:
    counts = math.prod(shape), math.prod(node.shape())
    if is_open(*counts):
        node.equal(counts, "cannot give its input that shape")
    if any(below(size, 0) for size in shape) or (counts[0] != counts[1] and not is_open(*counts)):
        raise Error(
            f"a tensor of shape {node.shape()} cannot take the shape {tuple(shape)}; "
            "the model may have been exported for another input size"
        )
    known = node.known(0)
    if known is not None and not is_open(*shape):
        return known.reshape(shape)
    return node.tensor(0) if tuple(shape) == node.shape() else relax.op.reshape(node.tensor(0), tuple(shape))


@converter("Reshape")
def _reshape(node: Node) -> Value:
    shape = node.integers(1, "shape") or []
    if not node.get("allowzero"):
        shape = [size or node.shape()[node.axis(axis)] for axis, size in enumerate(shape)]
    for axis, size in enumerate(shape):
        if is_open(size) and node.shape()[axis : axis + 1] != (size,):
            node.at_least(size, 0 if node.get("allowzero") else 1, "would read a size as a special value")
    rest, count = -math.prod(shape), math.prod(node.shape())
    if shape.count(-1) == 1 and not below(rest, 1) and (count % rest == 0 or is_open(count, rest)):
        shape[shape.index(-1)] = node.openness.settled(count // rest)
    return _reshaped(node, shape)


@converter("Flatten")
def _flatten(node: Node) -> Value:
    shape, axis = node.shape(), node.get("axis", 1)
    axis = axis if axis == len(shape) else node.axis(axis)
    return _reshaped(node, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@converter("Squeeze")
def _squeeze(node: Node) -> Value:
    shape, given = node.shape(), node.integers(1, "axes")
    axes = [node.axis(axis) for axis in given] if given else [axis for axis, size in enumerate(shape) if size == 1]
    for size in filter(is_open, [shape[axis] for axis in axes] if given else shape):
        if given:
            node.equal([size, 1], "drops an axis that is not of size 1")
        else:
            node.at_least(size, 2, "would drop an open axis")
    return _reshaped(node, [size for axis, size in enumerate(shape) if axis not in axes])


@converter("Unsqueeze")
def _unsqueeze(node: Node) -> Value:
    shape, given = list(node.shape()), node.integers(1, "axes") or []
    for axis in sorted([node.axis(axis, len(shape) + len(given)) for axis in given]):
        shape.insert(axis, 1)
    return _reshaped(node, shape)


@converter("Transpose")
def _transpose(node: Node) -> Value:
    order, known = node.get("perm") or list(reversed(range(len(node.shape())))), node.known(0)
    if known is not None:
        return known.transpose(order)
    return relax.op.permute_dims(node.tensor(0), order) if order else node.tensor(0)


@converter("Expand", fold=True)
def _expand(node: Node) -> Value:
    pairs = list(itertools.zip_longest(node.shape()[::-1], node.sizes(1)[::-1], fillvalue=1))[::-1]
    tied = [is_open(*pair) and 1 not in pair for pair in pairs]
    pairs = [(node.equal(p, "cannot broadcast its input"),) * 2 if t else p for p, t in zip(pairs, tied, strict=True)]
    own, shape = [size for size, _ in pairs], broadcast_shape(*zip(*pairs, strict=True))
    if shape == node.shape():
        return node.value(0)
    return relax.op.broadcast_to(relax.op.reshape(node.tensor(0), own) if any(tied) else node.tensor(0), shape)


@converter("Tile", fold=True)
def _tile(node: Node) -> Value:
    shape = node.shape()
    tiled = [size * count for size, count in zip(shape, node.sizes(1), strict=True)]
    check_size(tiled, "its result")
    if 0 in tiled:
        return np.empty(tiled, node.dtype())

    def element(at: Sequence[tirx.Var], x: te.Tensor) -> tirx.Expr:
        return x(*(i % size for i, size in zip(at, shape, strict=True)))

    return node.compute(tiled, element, node.tensor(0))


@converter("Concat", fold=True)
def _concat(node: Node) -> relax.Expr:
    parts = [node.tensor(index) for index in range(len(node.inputs)) if 0 not in node.shape(index)] or node.tensors()
    return parts[0] if len(parts) == 1 else relax.op.concat(parts, node.axis(node.get("axis", 1), parts[0].ty.ndim))


@converter("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: Node) -> relax.Expr:
    (batch, channels, height, width), block = node.shape(), node.get("blocksize")
    depth_first = node.get("mode", "DCR") == "DCR"
    if node.proto.op_type == "DepthToSpace":
        channels //= block**2
        split = (block, block, channels, height, width) if depth_first else (channels, block, block, height, width)
        order = (0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3)
        result = (batch, channels, height * block, width * block)
    else:
        split = (channels, height // block, block, width // block, block)
        order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
        result = (batch, channels * block**2, height // block, width // block)
    return relax.op.reshape(relax.op.permute_dims(relax.op.reshape(node.tensor(0), (batch, *split)), order), result)


@converter("EyeLike")
def _eye_like(node: Node) -> relax.Expr:
    code = node.get("dtype")
    dtype = device_dtype(onnx.helper.tensor_dtype_to_np_dtype(code), "its result") if code else node.dtype()
    return node.compute(node.shape(), lambda at: tirx.convert(at[1] - at[0] == node.get("k", 0)).astype(dtype))


@converter("Trilu", fold=True)
def _triangle(node: Node) -> relax.Expr:
    def element(at: Sequence[tirx.Var], x: te.Tensor, offset: te.Tensor) -> tirx.Expr:
        above = at[-1] - at[-2] - offset(*[0] * len(offset.shape))
        return tirx.Select(above >= 0 if node.get("upper", 1) else above <= 0, x(*at), tirx.const(0, node.dtype()))

    return node.compute(
        node.shape(), element, node.tensor(0), node.tensor(1) if node.has(1) else node.scalar(0, "int64")
    )


@converter("OneHot", fold=True)
def _one_hot(node: Node) -> relax.Expr:
    shape, depth = node.shape(), int(node.constant(1).item())
    axis = node.axis(node.get("axis", -1), len(shape) + 1)

    def element(at: Sequence[tirx.Var], indices: te.Tensor, values: te.Tensor) -> tirx.Expr:
        index = indices(*at[:axis], *at[axis + 1 :]).astype("int64")
        return tirx.Select(tirx.any(index == at[axis], index + depth == at[axis]), values(1), values(0))

    return node.compute((*shape[:axis], depth, *shape[axis:]), element, node.tensor(0), node.tensor(2))
