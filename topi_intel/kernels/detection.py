"""A detector's last steps: suppressing boxes that overlap, and pooling regions.

A region's size decides its count of samples, so the pools are loops and no formulas.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from ..ir import Bounds, dtype_of, static_shape
from ..shapes.symbolic import expression
from .arithmetic import quotient
from .imperative import Array, Routine, call_routine
from .selection import listed

TESTS_PER_LAUNCH = 1 << 18
"""Pairs of boxes that a work-item tests before it stops. A GPU's watchdog resets one that runs for seconds."""
# A region of NaN or of infinite size must not hang the device. No image has this many pixels in one bin.
_MOST_SAMPLES = 4096.0
_HALF = 0.49999997
"""The float below a half. Added before truncating, it rounds ties away from zero, and nothing else wrongly."""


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


def suppress_some(
    builder: relax.BlockBuilder,
    operands: Sequence[relax.Expr],
    state: Sequence[relax.Expr],
    centred: bool,
    thresholded: bool,
) -> list[relax.Expr]:
    """One launch of non-maximum suppression, which goes on from `state` and returns the next.

    The operands are boxes, scores, the scores' order, and the limit, overlap and least score. The state has a row for
    each class of each image, zero at first: the boxes kept, their count, and the rank of the next box to try, which is
    the number of boxes once the row is done.
    """
    (_, classes, size), (rows, most) = static_shape(operands[1]), static_shape(state[0])

    def suppress(code: Routine, boxes: Array, scores: Array, order: Array, *rest: Array) -> None:
        """A work-item takes one class of one image, from its best box down."""
        limit, overlap, least, kept_before, counts_before, ranks_before, kept, counts, ranks = rest
        with code.items(rows) as (row,):
            room = code.let(tirx.max(tirx.min(limit[0], expression(most).astype("int64")), 0).astype("int32"), "room")
            count, rank = code.variable(counts_before[row], "count"), code.variable(ranks_before[row], "rank")
            tests, first = code.variable(0, "tests"), row // classes * size
            with code.loop(count.value, "position") as position:
                kept[row * most + position] = kept_before[row * most + position]
            with code.repeat_while(tirx.all(rank.value < size, count.value < room, tests.value < TESTS_PER_LAUNCH)):
                box = code.let(order[row * size + rank.value], "box")
                score = code.let(scores[row * size + box].astype("float32"), "score")
                clear = code.variable(score > least[0] if thresholded else tirx.const(True, "bool"), "clear")
                own, other = _edges(code, boxes, first + box, centred), code.variable(0, "other")
                with code.repeat_while(tirx.all(clear.value, other.value < count.value)):
                    earlier = _edges(code, boxes, first + kept[row * most + other.value], centred)
                    clear.value = tirx.Select(code.let(_overlap(own, earlier), "shared_part") > overlap[0], False, True)
                    other.value += 1
                with code.when(clear.value):
                    kept[row * most + count.value] = box
                    count.value += 1
                tests.value += other.value + 1
                following = rank.value + 1
                rank.value = tirx.Select(score <= least[0], expression(size), following) if thresholded else following
            counts[row], ranks[row] = count.value, tirx.Select(count.value < room, rank.value, expression(size))

    return call_routine(builder, suppress, [*operands, *state], [(static_shape(each), "int32") for each in state])


def kept_boxes(builder: relax.BlockBuilder, kept: relax.Expr, ends: relax.Expr, classes: int, count: int) -> relax.Expr:
    """The image, class and number of each of the `count` boxes that are kept. `ends` are their running counts."""
    most = static_shape(kept)[1]

    def entry(row: Any, position: Any, kept: Array) -> list[Any]:
        return [row // classes, row % classes, kept[row * most + position]]

    return listed(builder, ends, (count, 3), 0, entry, kept)


def _real(size: int) -> Any:
    return expression(size).astype("float32")


def _neighbours(code: Routine, position: Any, size: int) -> list[tuple[Any, Any]]:
    """The two pixels around a coordinate, each with its weight. One more than a pixel outside has no weight."""
    position = code.let(position, "position")
    inside = tirx.all(position >= -1.0, position <= _real(size)).astype("float32")
    clamped = code.let(tirx.Select(position > 0.0, tirx.min(position, _real(size - 1)), 0.0), "clamped")
    low = code.let(clamped.astype("int32"), "low")
    share = clamped - low.astype("float32")
    return [(low, (1 - share) * inside), (tirx.min(low + 1, size - 1), share * inside)]


def aligned_regions(
    builder: relax.BlockBuilder,
    operands: Sequence[relax.Expr],
    bounds: Bounds,
    bins: Sequence[int],
    scale: float,
    mode: str,
    ratio: int,
    half_pixel: bool,
) -> relax.Expr:
    """RoiAlign of images, boxes and each box's image. `ratio` is the samples along a bin, or 0 for one a pixel."""
    images, channels, *sizes = static_shape(operands[0])
    shape = (static_shape(operands[1])[0], channels, *bins)

    def samples(code: Routine, boxes: Array, region: Any, axis: int, at: Any) -> tuple[Any, Any, Any]:
        """Along one axis of a bin: its start, the distance between its samples, and their count."""
        shift = 0.5 * half_pixel
        start, end = (boxes[region * 4 + corner + 1 - axis].astype("float32") * scale - shift for corner in (0, 2))
        length = end - start if half_pixel else tirx.max(end - start, 1.0)
        size = code.let(quotient(length, bins[axis]), "size")
        count = tirx.Select(size > 0.0, tirx.min(tirx.ceil(size), _MOST_SAMPLES), 0.0)
        count = code.let(tirx.const(ratio, "float32") if ratio > 0 else count, "count")
        return code.let(start + at.astype("float32") * size, "start"), size / count, count.astype("int32")

    def roi_align(code: Routine, data: Array, boxes: Array, sources: Array, result: Array) -> None:
        with code.items(*shape) as (region, channel, *at):
            plane = code.let(((sources[region] % images).astype("int32") * channels + channel) * sizes[0], "plane")
            (top, down, rows), (left, across, columns) = (samples(code, boxes, region, *pair) for pair in enumerate(at))
            total = code.variable(0.0 if mode == "avg" else -np.inf, "total", "float32")
            with code.loop(rows, "row") as row, code.loop(columns, "column") as column:
                ys = _neighbours(code, top + (row.astype("float32") + 0.5) * down, sizes[0])
                for x, across_weight in _neighbours(code, left + (column.astype("float32") + 0.5) * across, sizes[1]):
                    for y, weight in ys:
                        term = weight * across_weight * data[(plane + y) * sizes[1] + x].astype("float32")
                        total.value = total.value + term if mode == "avg" else tirx.max(total.value, term)
            value = total.value / (rows * columns).astype("float32") if mode == "avg" else total.value
            position = ((region * channels + channel) * bins[0] + at[0]) * bins[1] + at[1]
            result[position] = tirx.Select(rows * columns > 0, value, 0.0)

    return call_routine(builder, roi_align, operands, [(shape, dtype_of(operands[0]))], [bounds])[0]


def pooled_regions(
    builder: relax.BlockBuilder, operands: Sequence[relax.Expr], bounds: Bounds, bins: Sequence[int], scale: float
) -> relax.Expr:
    """MaxRoiPool of images, boxes of five numbers, and each box's image."""
    images, channels, *sizes = static_shape(operands[0])
    shape = (static_shape(operands[1])[0], channels, *bins)

    def span(code: Routine, boxes: Array, region: Any, axis: int, at: Any) -> list[Any]:
        """Along one axis of a bin: its first pixel, and the one after its last."""
        corners = (boxes[region * 5 + at - axis].astype("float32") * scale for at in (2, 4))
        start, end = (code.let(tirx.trunc(x + tirx.Select(x < 0.0, -_HALF, _HALF)), "corner") for x in corners)
        size = code.let(quotient(tirx.max(end - start + 1, 1.0), bins[axis]), "size")
        edges = (start + to(size * (at + i).astype("float32")) for i, to in enumerate((tirx.floor, tirx.ceil)))
        inside = (tirx.Select(x > 0.0, tirx.min(x, _real(sizes[axis])), 0.0) for x in edges)
        return [code.let(x.astype("int32"), "edge") for x in inside]

    def roi_pool(code: Routine, data: Array, boxes: Array, sources: Array, result: Array) -> None:
        with code.items(*shape) as (region, channel, *at):
            plane = code.let((sources[region] % images * channels + channel) * sizes[0], "plane")
            (top, bottom), (left, right) = (span(code, boxes, region, *pair) for pair in enumerate(at))
            best = code.variable(-np.inf, "best", "float32")
            with code.loop(bottom - top, "row") as row, code.loop(right - left, "column") as column:
                value = code.let(data[(plane + top + row) * sizes[1] + left + column].astype("float32"), "value")
                best.value = tirx.Select(value > best.value, value, best.value)
            position = ((region * channels + channel) * bins[0] + at[0]) * bins[1] + at[1]
            result[position] = tirx.Select(tirx.all(top < bottom, left < right), best.value, 0.0)

    return call_routine(builder, roi_pool, operands, [(shape, dtype_of(operands[0]))], [bounds])[0]
