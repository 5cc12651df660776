"""Slices and pads."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, te, tirx

from ....errors import Error
from ....ir import LARGEST_TENSOR, check_size
from ....shapes.sizes import below, is_open, larger, smaller
from ...network import device_constant
from ..computed import extents, numbers
from ..empty import empty_tensor
from ..openness import COMMON
from ..table import Node, Value, converter


class Run(NamedTuple):
    """A `range` whose numbers may be open."""

    start: int
    length: int
    step: int = 1


def sliced(node: Node, ranges: Mapping[int, range | Run]) -> Value:
    """The first input, with only a range of each of some axes."""
    shape, runs = (
        node.shape(),
        {n: Run(x.start, len(x), x.step) if isinstance(x, range) else x for n, x in ranges.items()},
    )
    kept = [runs.get(axis, Run(0, size)) for axis, size in enumerate(shape)]
    kept = [Run(each.start, 1) if each.length == 1 else each for each in kept]
    cut, result = [axis for axis, size in enumerate(shape) if kept[axis] != (0, size, 1)], [x.length for x in kept]
    if not cut:
        return node.value(0)
    if not all(result):
        return empty_tensor(result, node.dtype())
    if not any(kept[axis].step < 0 or is_open(shape[axis], *kept[axis]) for axis in cut):
        starts, counts, steps = zip(*(kept[axis] for axis in cut), strict=True)
        stops = [start + (count - 1) * step + 1 for start, count, step in zip(starts, counts, steps, strict=True)]
        return node.emit(relax.op.strided_slice(node.tensor(0), cut, list(starts), stops, list(steps)))

    def element(at: Sequence[tirx.Var], x: te.Tensor) -> tirx.Expr:
        return x(*(i * each.step + each.start for i, each in zip(at, kept, strict=True)))

    return node.compute(result, element, node.tensor(0))


def _open_run(node: Node, size: int, start: int, end: int, step: int) -> Run:
    """A slice's bounds within an axis, where one of them is open."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: int, low: int) -> int:
        if not is_open(bound) and abs(bound) >= LARGEST_TENSOR:
            return high if bound > 0 else low
        if bound in node.openness.signed:  # Only a run can tell from which end it counts.
            above, under = node.openness.signed[bound]
            position = above + smaller(under, 1) * (size - under)
            return node.flow.named(smaller(larger(position, low), high), f"{node.proto.output[0]} bound")
        # So the first or last element is an axis of 1, which broadcasts.
        if bound in (-1, 1) and step > 0 and (below(0, size) or node.openness.assumes(COMMON)):
            node.at_least(size, 1, "takes an element of an empty axis")
            return bound + size * (bound < 0)
        if below(bound, 0) or (is_open(bound) and below(bound, 1)):
            node.at_least(-bound, 1, "counts no element from the end")
            return node.openness.settled(larger(bound + size, low))
        node.at_least(bound, 0, "has a bound that changes its sign")
        return node.openness.settled(smaller(bound, high))

    if step > 0:
        start = clamped(start, 0)
    else:  # A start before the first element is that element, which an empty axis does not have.
        start = high if start == -1 else smaller(clamped(start, 0), high)
    end = clamped(end, low)
    return Run(start, node.openness.settled(larger(-((start - end) // step), 0)), step)


@converter("Slice", fold=True)
def _slice(node: Node) -> Value:
    starts, ends = numbers(node, 1, "starts"), numbers(node, 2, "ends")
    axes, steps = node.integers(3, "axes") or range(len(starts)), node.integers(4, "steps") or [1] * len(starts)
    ranges: dict[int, range | Run] = {}
    for axis, start, end, step in zip(map(node.axis, axes), starts, ends, steps, strict=True):
        size = node.shape()[axis]
        if is_open(size, start, end):
            ranges[axis] = _open_run(node, size, start, end, int(step))
            continue
        # Going backwards from before the first element, ONNX starts at that element, and Python gives nothing.
        ranges[axis] = range(size)[max(start, -size) : end : step]
    return sliced(node, ranges)


@converter("Split", fold=True)
def _split(node: Node) -> list[Value]:
    axis, count = node.axis(node.get("axis", 0)), len(node.proto.output)
    size, parts = node.shape()[axis], extents(node, 1, "split")
    if not parts:
        chunk = -(-size // count)
        parts = [larger(smaller(chunk, size - index * chunk), 0) for index in range(count)]
    if is_open(size, *parts):
        node.equal([sum(parts), size], "has parts that do not add up to its input")
    elif sum(parts) != size or len(parts) != count or min(parts) < 0:
        raise Error(f"the parts {parts} do not divide an axis of {size} among {count} outputs")
    return [sliced(node, {axis: Run(*each)}) for each in zip([0, *accumulate(parts[:-1])], parts, strict=True)]


def _reflect(position: Any, size: int) -> Any:
    if size == 1:
        return 0
    position = position % larger(2 * size - 2, 1)
    return tirx.min(position, 2 * size - 2 - position)


_PAD_SOURCES: dict[str, Callable[[Any, int], Any]] = {
    "edge": lambda position, size: tirx.max(tirx.min(position, size - 1), 0),
    "reflect": _reflect,
    "wrap": lambda position, size: position % size,
}


@converter("Pad")
def _pad(node: Node) -> Value:
    shape, mode = node.shape(), node.get("mode", "constant")
    pads, given = numbers(node, 1, "pads") or node.get("paddings", []), node.integers(3, "axes")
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
    widths = [(larger(first, 0), larger(last, 0)) for first, last in zip(before, after, strict=True)]
    kept = [Run(larger(-x, 0), larger(size - sum(w), 0)) for x, size, w in zip(before, padded, widths, strict=True)]
    filled = node.has(2) and math.prod(node.shape(2)) > 0
    fill = node.known(2) if filled else np.array(node.get("value", 0))
    if 0 in padded:
        return empty_tensor(padded, node.dtype())
    if not all(each.length for each in kept):
        if mode != "constant":
            raise Error(f"it has no element to repeat in {mode} mode")
        scalar = relax.op.reshape(node.tensor(2), ()) if fill is None else node.scalar(fill.item())
        return relax.op.broadcast_to(scalar, padded)
    known = node.known(0)
    is_fixed = not is_open(*before, *after)
    if is_fixed and known is not None and fill is not None and math.prod(padded) <= max(4 * known.size, 1 << 16):
        options: dict[str, Any] = {"constant_values": fill.item()} if mode == "constant" else {}
        return np.pad(
            known[tuple(slice(each.start, each.start + each.length) for each in kept)], widths, mode, **options
        )
    for each, pair in zip(kept, widths, strict=True):
        if mode != "constant" and any(pair):
            node.at_least(each.length, 1, "has no element to repeat")
    x = sliced(node, dict(enumerate(kept)))
    if not any(map(any, widths)):
        return x
    x = device_constant(x) if isinstance(x, np.ndarray) else x
    fixed = not any(is_open(*pair) for pair in widths)
    if mode == "constant" and fixed and fill is not None and ("float" in node.dtype() or not fill.any()):
        return relax.op.nn.pad(x, [width for pair in widths for width in pair], pad_value=float(fill.item()))

    def element(at: Sequence[tirx.Var], x: te.Tensor, *value: te.Tensor) -> tirx.Expr:
        positions = [i - first for i, (first, _) in zip(at, widths, strict=True)]
        grown = [axis for axis, pair in enumerate(widths) if any(pair)]
        if mode == "constant":
            inside = [tirx.all(positions[axis] >= 0, positions[axis] < kept[axis].length) for axis in grown]
            return tirx.if_then_else(tirx.all(*inside), x(*positions), value[0](*[0] * len(value[0].shape)))
        for axis in grown:
            positions[axis] = _PAD_SOURCES[mode](positions[axis], kept[axis].length)
        return x(*positions)

    value = [node.tensor(2) if fill is None else node.scalar(fill.item())] if mode == "constant" else []
    return node.compute(padded, element, x, *value)
