"""Constants, shapes, and operators that only rearrange elements."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx
from tvm import relax, te, tirx

from ....errors import Error
from ....ir import FREE_GROWTH, check_size, shape_of
from ....kernels.arithmetic import quotient
from ....kernels.kv_cache import append
from ....shapes.sizes import Need, as_symbol, below, bounds, is_open, larger, smaller
from ...network import device_dtype
from ..computed import extents, numbers
from ..empty import empty_tensor
from ..structure import describe
from ..table import Node, Value, array_of_sizes, converter
from ..unify import broadcast_size, fitted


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
    return relax.op.full(extents(node, 0), node.scalar(value.item(), dtype), dtype)


def _counted_range(node: Node) -> relax.Expr:
    """A range whose length the device works out. A step of zero gives -1, which is refused."""
    dtype, operands = node.dtype(), [node.emit(relax.op.reshape(each, ())) for each in node.tensors()]
    wide = "float32" if "float" in dtype else "int64"

    def length(_: Sequence[tirx.Var], *given: te.Tensor) -> tirx.Expr:
        start, limit, step = (each().astype(wide) for each in given)
        divisor = tirx.Select(step == 0, tirx.const(1, wide), step)
        steps = tirx.ceil(quotient(limit - start, divisor)) if wide == "float32" else -((start - limit) // divisor)
        count = tirx.min(tirx.max(steps, tirx.const(0, wide)), tirx.const(2**31, wide)).astype("int64")
        return tirx.Select(step == 0, tirx.const(-1, "int64"), count)

    (count,) = node.flow.read(node.compute((), length, *operands), f"{node.proto.output[0]}[0]")
    node.at_least(count, 0, "has a step of zero")
    return node.compute(
        [node.openness.signed.get(count, [count])[0]],
        lambda at, start, step: (start().astype(wide) + at[0].astype(wide) * step().astype(wide)).astype(dtype),
        *operands[::2],
    )


@converter("Range")
def _range(node: Node) -> Value:
    late = [isinstance(value, relax.Expr) for value in node.inputs]
    if late[0] or late[2] or (late[1] and "float" in node.dtype()):
        return _counted_range(node)
    start, limit, step = node.sizes(0)[0], (numbers(node, 1) if late[1] else node.sizes(1))[0], node.sizes(2)[0]
    if step == 0:
        raise Error("its step is zero")
    if is_open(start, limit, step):
        if is_open(step) or not all(is_open(x) or float(x).is_integer() for x in (start, limit, step)):
            return _counted_range(node)
        start, limit, step = (x if is_open(x) else int(x) for x in (start, limit, step))
        if limit in node.openness.signed and step > 0 and bounds(start)[0] >= 0:  # Below zero, it is as good as zero.
            limit = node.openness.signed[limit][0]
        count = node.openness.settled(larger(-((start - limit) // step), 0))
        wide = "int32" if is_open(start) or abs(start) + abs(step) < 2**16 else "int64"
        return node.compute([count], lambda at: (at[0].astype(wide) * step + start).astype(node.dtype()))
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
    if 0 in shape:
        return empty_tensor(shape, node.dtype())
    return node.tensor(0) if tuple(shape) == node.shape() else relax.op.reshape(node.tensor(0), tuple(shape))


def _read_target(node: Node, shape: Sequence[int]) -> list[int]:
    """A target in which numbers that the host reads may be 0, for the input's size, or -1, for what is left."""
    name, sizes, inferred = node.proto.output[0], [], []
    for axis, size in enumerate(shape):
        above, under = node.openness.signed.get(size, (size, 0))
        if size in node.openness.signed:
            node.at_least(size, 0 if -1 in shape else -1, "is given a negative size")
            if not node.get("allowzero") and axis < len(node.shape()):
                above += (1 - smaller(above + under, 1)) * node.shape()[axis]
        inferred.append(0 if -1 in shape else under)
        sizes.append(
            node.flow.named(above + inferred[-1], f"{name} target[{axis}]") if size in node.openness.signed else size
        )
    if not is_open(*inferred):
        return sizes
    node.at_least(1 - sum(inferred), 0, "is given more than one -1")
    rest = math.prod(node.shape()) // math.prod(sizes)
    return [
        node.flow.named(size + flag * (rest - 1), f"{name}[{axis}]") if is_open(flag) else size
        for axis, (size, flag) in enumerate(zip(sizes, inferred, strict=True))
    ]


@converter("Reshape")
def _reshape(node: Node) -> Value:
    shape = numbers(node, 1, "shape")
    if not node.get("allowzero"):
        shape = [size or node.shape()[node.axis(axis)] for axis, size in enumerate(shape)]
    shape = _read_target(node, shape)
    for size in filter(is_open, shape):
        node.at_least(size, 0, "would read a size as a special value")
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
    for axis, size in enumerate(shape):
        if not is_open(size) or (given and axis not in axes):
            continue
        # A rank cannot be open. With no axes given, a size of 1 gets a form of the model of its own.
        if not given and node.openness.assumes(("is not 1", str(size)), likely_to_fail=as_symbol(size) is not None):
            node.openness.require(
                Need(larger(size - 1, 1 - size), 1, None, f"{describe(node.proto)} would drop an open axis")
            )
        else:
            node.equal([size, 1], "drops an axis that is not of size 1")
            axes.append(axis)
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
    pairs = list(itertools.zip_longest(node.shape()[::-1], extents(node, 1)[::-1], fillvalue=1))[::-1]
    own, shape, stretched = [size for size, _ in pairs], [], []
    for axis, (size, wanted) in enumerate(pairs):
        if is_open(size, wanted) and 1 not in (size, wanted):
            own[axis], ones = broadcast_size(node, (size, wanted), "cannot broadcast its input")
            stretched += [axis] * (size in ones)
        elif size != wanted and 1 not in (size, wanted):
            raise Error(f"the shapes {node.shape()} and {tuple(size for _, size in pairs)} do not broadcast together")
        shape.append(wanted if size == 1 else own[axis])
    if tuple(shape) == node.shape():
        return node.value(0)
    x = node.tensor(0)
    if own != [size for size, _ in pairs]:
        x = fitted(node, node.emit(relax.op.reshape(x, [size for size, _ in pairs])), own, stretched)
    return relax.op.broadcast_to(x, shape)


@converter("Tile", fold=True)
def _tile(node: Node) -> Value:
    shape = node.shape()
    tiled = [size * count for size, count in zip(shape, extents(node, 1), strict=True)]
    check_size(tiled, "its result")
    if 0 in tiled:
        return empty_tensor(tiled, node.dtype())

    def element(at: Sequence[tirx.Var], x: te.Tensor) -> tirx.Expr:
        return x(*(i % size for i, size in zip(at, shape, strict=True)))

    return node.compute(tiled, element, node.tensor(0))


@converter("Concat", fold=True)
def _concat(node: Node) -> relax.Expr:
    parts = [node.tensor(index) for index in range(len(node.inputs)) if 0 not in node.shape(index)] or node.tensors()
    return parts[0] if len(parts) == 1 else joined(node, parts, node.axis(node.get("axis", 1), parts[0].ty.ndim))


def joined(node: Node, parts: Sequence[relax.Expr], axis: int) -> relax.Expr:
    """A concatenation. If the first part is a cache, only the others are written."""
    whole, cache = node.builder.normalize(relax.op.concat(parts, axis)), node.cache(parts[0])
    if cache is None or cache.axis != axis or shape_of(whole) is None:
        return whole
    new = parts[1] if len(parts) == 2 else node.emit(relax.op.concat(parts[1:], axis))
    cache.present = append(node.builder, cache.past, new, axis)
    return cache.view(cache.present)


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
    shape, depth = node.shape(), extents(node, 1)[0]
    axis = node.axis(node.get("axis", -1), len(shape) + 1)

    def element(at: Sequence[tirx.Var], indices: te.Tensor, values: te.Tensor) -> tirx.Expr:
        index = indices(*at[:axis], *at[axis + 1 :]).astype("int64")
        return tirx.Select(tirx.any(index == at[axis], index + depth == at[axis]), values(1), values(0))

    return node.compute((*shape[:axis], depth, *shape[axis:]), element, node.tensor(0), node.tensor(2))
