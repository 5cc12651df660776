"""RoiAlign and MaxRoiPool. Each region's size decides its count of samples, so these are loops and no formulas."""

from typing import Any

import numpy as np
from tvm import tirx

from ....errors import Error
from ....kernels.arithmetic import quotient
from ....kernels.imperative import Array, Routine, call_routine
from ..table import Node, Value, converter

# A region of NaN or of infinite size must not hang the device. No image has this many pixels in one bin.
_MOST_SAMPLES = 4096.0
_HALF = 0.49999997
"""The float below a half. Added before truncating, it rounds ties away from zero, and nothing else wrongly."""


def _neighbours(code: Routine, place: Any, size: int) -> list[tuple[Any, Any]]:
    """The two pixels around a place, each with its weight. A place more than a pixel outside has no weight."""
    place = code.let(place, "place")
    inside = tirx.all(place >= -1.0, place <= float(size)).astype("float32")
    clamped = code.let(tirx.Select(place > 0.0, tirx.min(place, size - 1.0), 0.0), "clamped")
    low = code.let(clamped.astype("int32"), "low")
    share = clamped - low.astype("float32")
    return [(low, (1 - share) * inside), (tirx.min(low + 1, size - 1), share * inside)]


@converter("RoiAlign")
def _roi_align(node: Node) -> Value:
    (images, channels, *sizes), regions = node.shape(), node.shape(1)[0]
    mode, ratio, scale = node.get("mode", "avg"), node.get("sampling_ratio", 0), node.get("spatial_scale", 1.0)
    mapping = node.get("coordinate_transformation_mode", "half_pixel" if node.opset >= 16 else "output_half_pixel")
    bins = node.get("output_height", 1), node.get("output_width", 1)
    if mode not in ("avg", "max") or mapping not in ("half_pixel", "output_half_pixel"):
        raise Error(f"its mode {mode!r} or its coordinate_transformation_mode {mapping!r} is unknown")
    if len(sizes) != 2 or 0 in (images, *sizes) or (node.shape(1), node.shape(2)) != ((regions, 4), (regions,)):
        raise Error(
            f"its regions {node.shape(1)} and their images {node.shape(2)} do not fit an input of {node.shape()}"
        )
    if 0 in (shape := (regions, channels, *bins)):
        return np.empty(shape, node.dtype())

    def samples(code: Routine, boxes: Array, region: Any, axis: int, at: Any) -> tuple[Any, Any, Any]:
        """Along one axis of a bin: its start, the distance between its samples, and their count."""
        shift = 0.5 * (mapping == "half_pixel")
        start, end = (boxes[region * 4 + corner + 1 - axis].astype("float32") * scale - shift for corner in (0, 2))
        length = end - start if mapping == "half_pixel" else tirx.max(end - start, 1.0)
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
            place = ((region * channels + channel) * bins[0] + at[0]) * bins[1] + at[1]
            result[place] = tirx.Select(rows * columns > 0, value, 0.0)

    operands = [node.tensor(0), node.tensor(1), node.indices(2)]
    return call_routine(node.builder, roi_align, operands, [(shape, node.dtype())], [node.bounds(2, 0, images)])[0]


@converter("MaxRoiPool")
def _max_roi_pool(node: Node) -> Value:
    (images, channels, *sizes), regions, bins = node.shape(), node.shape(1)[0], node.get("pooled_shape")
    if len(sizes) != 2 or 0 in (images, *sizes) or node.shape(1) != (regions, 5) or len(bins) != 2:
        raise Error(f"its regions {node.shape(1)} or its pooled_shape {bins} do not fit an input of {node.shape()}")
    if 0 in (shape := (regions, channels, *bins)):
        return np.empty(shape, node.dtype())

    def span(code: Routine, boxes: Array, region: Any, axis: int, at: Any) -> list[Any]:
        """Along one axis of a bin: its first pixel, and the one after its last."""
        corners = (boxes[region * 5 + at - axis].astype("float32") * node.get("spatial_scale", 1.0) for at in (2, 4))
        start, end = (code.let(tirx.trunc(x + tirx.Select(x < 0.0, -_HALF, _HALF)), "corner") for x in corners)
        size = code.let(quotient(tirx.max(end - start + 1, 1.0), bins[axis]), "size")
        edges = (start + to(size * (at + i).astype("float32")) for i, to in enumerate((tirx.floor, tirx.ceil)))
        inside = (tirx.Select(x > 0.0, tirx.min(x, float(sizes[axis])), 0.0) for x in edges)
        return [code.let(x.astype("int32"), "edge") for x in inside]

    def roi_pool(code: Routine, data: Array, boxes: Array, sources: Array, result: Array) -> None:
        with code.items(*shape) as (region, channel, *at):
            plane = code.let((sources[region] % images * channels + channel) * sizes[0], "plane")
            (top, bottom), (left, right) = (span(code, boxes, region, *pair) for pair in enumerate(at))
            best = code.variable(-np.inf, "best", "float32")
            with code.loop(bottom - top, "row") as row, code.loop(right - left, "column") as column:
                value = code.let(data[(plane + top + row) * sizes[1] + left + column].astype("float32"), "value")
                best.value = tirx.Select(value > best.value, value, best.value)
            place = ((region * channels + channel) * bins[0] + at[0]) * bins[1] + at[1]
            result[place] = tirx.Select(tirx.all(top < bottom, left < right), best.value, 0.0)

    sources = node.compute((regions,), lambda at, boxes: boxes(*at, 0).astype("int32"), node.indices(1))
    operands = [node.tensor(0), node.tensor(1), sources]
    return call_routine(node.builder, roi_pool, operands, [(shape, node.dtype())], [node.bounds(2, 0, images)])[0]
