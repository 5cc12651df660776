"""Depthwise convolution, and any whose groups are too small for the lanes to share inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from ...lowering.words import WORD, word
from ...workloads import Conv2d, Conv2dTranspose
from ..gemm.simd import HALF_TERMS
from ..gemm.weights import Dot, in_words
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, round_up, zero_padded
from ..output import Finish, packed_output
from ..window import Window, WindowConfig, slide
from .match import straddles
from .transposed import as_oihw


def pack_lane_weights(weight: Weights) -> Weights:
    """OIHW as (channel block, input of the group, row, column, lane). Four rows of bytes count as one."""
    if str(weight.dtype) == "int8":
        weight = in_words(weight.transpose((0, 2, 1, 3))).transpose((0, 2, 1, 3))
    outputs, *rest = weight.shape
    padded = zero_padded(weight, (round_up(outputs, BLOCK), *rest))
    return padded.reshape((ceil_div(outputs, BLOCK), BLOCK, *rest)).transpose((0, 2, 3, 4, 1))


def lanewise_conv(
    conv: Conv2d | Conv2dTranspose,
    pixels: int,
    data: Operand,
    weight: te.Tensor,
    finish: Finish,
    zero_points: Operand | None = None,
) -> te.Tensor:
    """A convolution whose groups do not fill channel blocks. A transposed one slides over zero-stuffed data."""
    if isinstance(conv, Conv2d) and (dot := Dot.of(conv)):
        return _lanewise_bytes(conv, dot, pixels, data, weight, finish, zero_points)
    transposed = isinstance(conv, Conv2dTranspose)
    height, width = conv.kernel
    terms = conv.group_inputs * height * width
    accumulator = conv.dtype if terms <= HALF_TERMS else "float32"

    def read(image: Expr, channel: Expr, step: Expr, y: Expr, x: Expr) -> Expr:
        source = channel // conv.group_outputs * conv.group_inputs + step
        if not transposed:
            return data.guarded(image, source, y - conv.padding[0], x - conv.padding[1], inside=[0])
        y, x = (at + conv.padding[i] - (conv.kernel[i] - 1) * conv.dilation[i] for i, at in enumerate((y, x)))
        real = [y % conv.stride[0] == 0, x % conv.stride[1] == 0]
        return data.guarded(image, source, y // conv.stride[0], x // conv.stride[1], where=real)

    def accumulate(value: Expr, block: Expr, step: Expr, row: Expr, tap: Expr, lane: Expr, over: list[Expr]) -> Expr:
        row, tap = (height - 1 - row, width - 1 - tap) if transposed else (row, tap)
        return te.sum(value.astype(accumulator) * weight(block, step, row, tap, lane).astype(accumulator), axis=over)

    result = slide(conv, pixels, conv.group_inputs, read, accumulate)
    return packed_output(conv.output, lambda *index: result(*index).astype(conv.dtype), finish)


def _lanewise_bytes(
    conv: Conv2d, dot: Dot, pixels: int, data: Operand, weight: te.Tensor, finish: Finish, zero_points: Operand | None
) -> te.Tensor:
    """A word is four kernel rows of one column, so that it is put together once for all the taps that read it."""
    height = conv.kernel[0]

    def read(image: Expr, channel: Expr, step: Expr, y: Expr, x: Expr) -> Expr:
        source = channel // conv.group_outputs * conv.group_inputs + step
        rows = (y + row * conv.dilation[0] - conv.padding[0] for row in range(min(height, WORD)))
        column = [data.guarded(image, source, row, x - conv.padding[1], fill=conv.pad_value) for row in rows]
        return word([*column, *[0] * (WORD - len(column))])

    def accumulate(value: Expr, block: Expr, step: Expr, row: Expr, tap: Expr, lane: Expr, over: list[Expr]) -> Expr:
        term = dot(value, weight(block, step, row, tap, lane))
        if zero_points is not None:
            ones = word([(row * WORD + byte < height).astype("int8") for byte in range(WORD)])
            term -= dot(value, ones) * zero_points.clamped(block * BLOCK + lane).astype("int32")
        return te.sum(term, axis=over)

    return packed_output(conv.output, slide(conv, pixels, conv.group_inputs, read, accumulate), finish)


@dataclass(frozen=True)
class LanewiseConfig(WindowConfig):
    template = "conv2d_lanewise"


@template
class Lanewise(Window[Conv2d | Conv2dTranspose, LanewiseConfig]):
    """Depthwise convolution, and any whose groups are too small for the lanes to share inputs."""

    config = LanewiseConfig
    operators = (Conv2d, Conv2dTranspose)

    def declines(self, workload: Conv2d | Conv2dTranspose) -> str | None:
        return None if straddles(workload) else "its lanes can share their inputs"

    def pack(self, workload: Conv2d | Conv2dTranspose, config: LanewiseConfig, slot: str, weight: Weights) -> Weights:
        return pack_lane_weights(as_oihw(workload, weight) if isinstance(workload, Conv2dTranspose) else weight)

    def define(
        self, workload: Conv2d | Conv2dTranspose, config: LanewiseConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return lanewise_conv(workload, config.pixels, inputs[0], inputs[1].read, finish, *inputs[2:])
