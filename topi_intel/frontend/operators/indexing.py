"""Slices and pads."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ...errors import Error
from ...ir import check_size
from ..network import device_constant
from ..table import Node, Value, converter


def sliced(node: Node, ranges: dict[int, range]) -> Value:
    """The first input, with only a range of each of some axes."""
    shape = node.shape()
    kept = [ranges.get(axis, range(size)) for axis, size in enumerate(shape)]
    kept = [range(each.start, each.start + 1) if len(each) == 1 else each for each in kept]
    cut = [axis for axis, size in enumerate(shape) if kept[axis] != range(size)]
    if not cut:
        return node.value(0)
    if not all(kept):
        return np.empty([len(each) for each in kept], node.dtype())
    if all(each.step > 0 for each in kept):
        bounds = [[getattr(kept[axis], part) for axis in cut] for part in ("start", "stop", "step")]
        return node.emit(relax.op.strided_slice(node.tensor(0), cut, *bounds))

    def element(at: Sequence[tirx.Var], x: te.Tensor) -> tirx.Expr:
        return x(*(i * each.step + each.start for i, each in zip(at, kept, strict=True)))

    return node.compute([len(each) for each in kept], element, node.tensor(0))


@converter("Slice", fold=True)
def _slice(node: Node) -> Value:
    starts, ends = node.integers(1, "starts") or [], node.integers(2, "ends") or []
    axes, steps = node.integers(3, "axes") or range(len(starts)), node.integers(4, "steps") or [1] * len(starts)
    ranges = {}
    for axis, start, end, step in zip(map(node.axis, axes), starts, ends, steps, strict=True):
        size = node.shape()[axis]
        # Going backwards from before the first element, ONNX starts at that element, and Python gives nothing.
        ranges[axis] = range(size)[max(start, -size) : end : step]
    return sliced(node, ranges)


@converter("Split", fold=True)
def _split(node: Node) -> list[Value]:
    axis, count = node.axis(node.get("axis", 0)), len(node.proto.output)
    size, parts = node.shape()[axis], node.integers(1, "split")
    if not parts:
        chunk = -(-size // count)
        parts = [max(min(chunk, size - index * chunk), 0) for index in range(count)]
    if sum(parts) != size or len(parts) != count or min(parts) < 0:
        raise Error(f"the parts {parts} do not divide an axis of {size} among {count} outputs")
    return [sliced(node, {axis: range(*bounds)}) for bounds in pairwise([0, *accumulate(parts)])]


def _reflect(place: Any, size: int) -> Any:
    if size == 1:
        return 0
    place = place % (2 * size - 2)
    return tirx.min(place, 2 * size - 2 - place)


_PAD_SOURCES: dict[str, Callable[[Any, int], Any]] = {
    "edge": lambda place, size: tirx.max(tirx.min(place, size - 1), 0),
    "reflect": _reflect,
    "wrap": lambda place, size: place % size,
}


@converter("Pad")
def _pad(node: Node) -> Value:
    shape, mode = node.shape(), node.get("mode", "constant")
    pads, given = node.integers(1, "pads") or node.get("paddings", []), node.integers(3, "axes")
    axes = list(range(len(shape))) if given is None else [node.axis(axis) for axis in given]
    if len(pads) != 2 * len(axes):
        raise Error(f"it has {len(pads)} pads for {len(axes)} axes")
    if mode != "constant" and mode not in _PAD_SOURCES:
        raise Error(f"its mode {mode!r} is unknown")
    before, after = [0] * len(shape), [0] * len(shape)
    for axis, first, last in zip(axes, pads, pads[len(axes) :], strict=False):
        before[axis], after[axis] = first, last
    padded = [sum(sizes) for sizes in zip(before, shape, after, strict=True)]
    check_size(padded, "its result")

    # A negative pad crops, and that comes first.
    kept = [range(max(-before[axis], 0), size - max(-after[axis], 0)) for axis, size in enumerate(shape)]
    widths = [(max(first, 0), max(last, 0)) for first, last in zip(before, after, strict=True)]
    filled = node.has(2) and math.prod(node.shape(2)) > 0
    fill = node.known(2) if filled else np.array(node.get("value", 0))
    if 0 in padded:
        return np.empty(padded, node.dtype())
    if not all(kept):
        if mode != "constant":
            raise Error(f"it has no element to repeat in {mode} mode")
        scalar = relax.op.reshape(node.tensor(2), ()) if fill is None else node.scalar(fill.item())
        return relax.op.broadcast_to(scalar, padded)
    known = node.known(0)
    if known is not None and fill is not None and math.prod(padded) <= max(4 * known.size, 1 << 16):
        options: dict[str, Any] = {"constant_values": fill.item()} if mode == "constant" else {}
        return np.pad(known[tuple(slice(each.start, each.stop) for each in kept)], widths, mode, **options)
    x = sliced(node, dict(enumerate(kept)))
    if not any(map(any, widths)):
        return x
    x = device_constant(x) if isinstance(x, np.ndarray) else x
    if mode == "constant" and fill is not None and ("float" in node.dtype() or not fill.any()):
        return relax.op.nn.pad(x, [width for pair in widths for width in pair], pad_value=float(fill.item()))

    def element(at: Sequence[tirx.Var], x: te.Tensor, *value: te.Tensor) -> tirx.Expr:
        places = [i - first for i, (first, _) in zip(at, widths, strict=True)]
        grown = [axis for axis, pair in enumerate(widths) if any(pair)]
        if mode == "constant":
            inside = [tirx.all(places[axis] >= 0, places[axis] < len(kept[axis])) for axis in grown]
            return tirx.if_then_else(tirx.all(*inside), x(*places), value[0](*[0] * len(value[0].shape)))
        for axis in grown:
            places[axis] = _PAD_SOURCES[mode](places[axis], len(kept[axis]))
        return x(*places)

    value = [node.tensor(2) if fill is None else node.scalar(fill.item())] if mode == "constant" else []
    return node.compute(padded, element, x, *value)
