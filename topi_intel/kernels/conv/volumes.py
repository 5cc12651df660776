"""What lets a 2-D window do the work of a 3-D one. A volume lies as an image, with its slices one below another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...shapes.symbolic import extents_of
from ..arithmetic import quotient
from ..operand import Expr, ravel, unravel


@dataclass(frozen=True)
class Slide:
    """A window along one axis."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int

    def input_at(self, output: Expr, tap: Expr) -> Expr:
        return output * self.stride + tap * self.dilation - self.before

    def taps_between(self, output: Expr, low: int, high: int) -> Expr:
        """How many of an output's taps lie from `low` on, and below `high`."""
        first, end = ((edge - self.input_at(output, 0) + self.dilation - 1) // self.dilation for edge in (low, high))
        return tirx.max(tirx.min(end, self.taps) - tirx.max(first, 0), 0)


def unfolded(image: te.Tensor, depth: Slide, height: Slide, rows: int, fill: float) -> te.Tensor:
    """For each row of the result in turn, `rows` rows: those that its window meets in any slice, and then `fill`."""
    batch, channels, _, width = extents_of(image)

    def element(n: Expr, channel: Expr, row: Expr, x: Expr) -> Expr:
        output, tap = row // rows, row % rows
        z = depth.input_at(output // height.outputs, tap // height.taps)
        y = height.input_at(output % height.outputs, tap % height.taps)
        inside = tirx.all(tap < depth.taps * height.taps, z >= 0, z < depth.size, y >= 0, y < height.size)
        return tirx.if_then_else(inside, image(n, channel, z * height.size + y, x), tirx.const(fill, image.dtype))

    return te.compute((batch, channels, depth.outputs * height.outputs * rows, width), element, "unfolded")


def recounted(means: te.Tensor, slides: Sequence[Slide], counted: Sequence[tuple[int, int]], rows: int) -> te.Tensor:
    """Averages over `rows` rows, as those over the rows that lie in the ranges `counted`."""

    def element(n: Expr, channel: Expr, row: Expr, x: Expr) -> Expr:
        axes = zip(slides, unravel(row, [slide.outputs for slide in slides]), counted, strict=True)
        count = math.prod(slide.taps_between(output, *edges) for slide, output, edges in axes)
        return quotient(means(n, channel, row, x).astype("float32") * rows, tirx.max(count, 1)).astype(means.dtype)

    return te.compute(means.shape, element, "recounted")


def interleaved(
    phases: te.Tensor, height: int, shape: Sequence[int], strides: Sequence[int], before: Sequence[int]
) -> te.Tensor:
    """A volume of `shape`, from slices of `height` rows that hold each phase of the strides in a channel of its own."""

    def element(n: Expr, channel: Expr, row: Expr, x: Expr) -> Expr:
        padded = [at + skipped for at, skipped in zip([*unravel(row, shape[2:4]), x], before, strict=True)]
        (z, y, x), phase = zip(
            *((at // step, at % step) for at, step in zip(padded, strides, strict=True)), strict=True
        )
        return phases(n, channel * math.prod(strides) + ravel(phase, strides), z * height + y, x)

    return te.compute((*shape[:2], shape[2] * shape[3], shape[4]), element, "interleaved")
