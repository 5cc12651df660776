"""Sliding windows in which each lane reads inputs of its own: depthwise and narrowly grouped convolution, pooling."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import te, tirx

from ..sizes import is_open
from ..workloads import Conv2d, Conv2dTranspose, Pool2d
from .arithmetic import quotient
from .layout import Finish, packed_output
from .operand import BLOCK, Expr, Operand, Shape, Weights, ceil_div, packed_shape, round_up, zero_padded
from .product import HALF_TERMS, Span
from .words import WORD, Dot, in_words, per_word, word

Windowed = Conv2d | Conv2dTranspose | Pool2d


def maximum(value: Expr, axis: list[Expr]) -> Expr:
    """The largest value; NaN is passed over, as in ONNX. OpenCL leaves `max` undefined for infinities."""

    def larger(best: Expr, new: Expr) -> Expr:
        # Bound first: a read that stood in the branch would be repeated, by only some of the lanes.
        a, b = tirx.Var("best", best.ty), tirx.Var("candidate", new.ty)
        return tirx.Let(a, best, tirx.Let(b, new, tirx.Select(b > a, b, a)))

    return te.comm_reducer(larger, lambda dtype: tirx.const(-math.inf, dtype))(value, axis=axis)


def _stride(window: Windowed) -> Shape:
    return (1, 1) if isinstance(window, Conv2dTranspose) else tuple(window.stride)


def taps_on_image(size: int, kernel: int, stride: int, dilation: int, before: int, outputs: int) -> range:
    """Along one axis, the taps of a window that meet the image at some output; at least one."""
    if is_open(size):
        return range(kernel)
    first = max(ceil_div(before - (outputs - 1) * stride, dilation), 0)
    return range(first, min((before + size - 1) // dilation + 1, kernel)) or range(1)


def _taps(pool: Pool2d) -> list[range]:
    sizes = pool.data[2:], pool.kernel, pool.stride, pool.dilation, pool.padding[:2], pool.output[2:]
    return [taps_on_image(*axis) for axis in zip(*sizes, strict=True)]


def walked(window: Windowed) -> Shape:
    """The rows and columns of taps that a kernel walks. A pool leaves out those that only ever meet padding."""
    return tuple(map(len, _taps(window)) if isinstance(window, Pool2d) else window.kernel)


def line_length(window: Windowed, pixels: int) -> int:
    """Inputs of one row that a tile of columns reads."""
    return int((pixels - 1) * _stride(window)[1] + (walked(window)[1] - 1) * window.dilation[1] + 1)


def _slide(window: Windowed, pixels: int, depth: int, read: Callable[..., Expr], fold: Callable[..., Expr]) -> Expr:
    """A reader of `fold(input, channel_block, step, kernel_row, tap, lane, axes)`, from `read(n, c, step, y, x)`."""
    batch, blocks, height, width, _ = packed_shape(window.output)
    columns, stride = Span(width, pixels), _stride(window)
    places, rows = (batch, blocks, height, columns.count), ceil_div(walked(window)[0], per_word(window.dtype))

    def line(*index: Expr) -> Expr:
        image, block, row, column_tile, step, kernel_row, position, lane = index
        y = row * stride[0] + kernel_row * (per_word(window.dtype) * window.dilation[0])
        return read(image, block * BLOCK + lane, step, y, columns.start(column_tile) * stride[1] + position)

    lines = te.compute((*places, depth, rows, line_length(window, pixels), BLOCK), line, name="line")

    def add_up(image: Expr, block: Expr, row: Expr, column_tile: Expr, pixel: Expr, lane: Expr) -> Expr:
        axes = dict(step=depth, kernel_row=rows, tap=walked(window)[1])
        step, kernel_row, tap = over = [te.reduce_axis((0, extent), name) for name, extent in axes.items()]
        value = lines(
            image, block, row, column_tile, step, kernel_row, pixel * stride[1] + tap * window.dilation[1], lane
        )
        return fold(value, block, step, kernel_row, tap, lane, over)

    sums = te.compute((*places, pixels, BLOCK), add_up, name="sums")
    return lambda n, block, y, x, lane: columns.find(x, lambda tile, pixel: sums(n, block, y, tile, pixel, lane))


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

    def fold(value: Expr, block: Expr, step: Expr, row: Expr, tap: Expr, lane: Expr, over: list[Expr]) -> Expr:
        row, tap = (height - 1 - row, width - 1 - tap) if transposed else (row, tap)
        return te.sum(value.astype(accumulator) * weight(block, step, row, tap, lane).astype(accumulator), axis=over)

    result = _slide(conv, pixels, conv.group_inputs, read, fold)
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

    def fold(value: Expr, block: Expr, step: Expr, row: Expr, tap: Expr, lane: Expr, over: list[Expr]) -> Expr:
        term = dot(value, weight(block, step, row, tap, lane))
        if zero_points is not None:
            ones = word([(row * WORD + byte < height).astype("int8") for byte in range(WORD)])
            term -= dot(value, ones) * zero_points.clamped(block * BLOCK + lane).astype("int32")
        return te.sum(term, axis=over)

    return packed_output(conv.output, _slide(conv, pixels, conv.group_inputs, read, fold), finish)


def _counted(pool: Pool2d, axis: int, position: Expr) -> Expr:
    """How many taps of the window at a position go into the average's divisor."""
    before, after = pool.padding[axis::2]
    low, high = (-before, pool.data[2 + axis] + after) if pool.count_include_pad else (0, pool.data[2 + axis])
    start, dilation = position * pool.stride[axis] - before, pool.dilation[axis]
    first = tirx.max((low - start + dilation - 1) // dilation, 0)
    return tirx.max(tirx.min((high - start + dilation - 1) // dilation, pool.kernel[axis]) - first, 0)


def pool2d(pool: Pool2d, pixels: int, data: Operand, finish: Finish) -> te.Tensor:
    """Max or average pooling. Averages add up in float32."""
    fill = -math.inf if pool.kind == "max" else 0
    top, left = (pool.padding[axis] - taps.start * pool.dilation[axis] for axis, taps in enumerate(_taps(pool)))

    def read(image: Expr, channel: Expr, _step: Expr, y: Expr, x: Expr) -> Expr:
        return data.guarded(image, channel, y - top, x - left, fill=fill, inside=[0])

    if pool.kind == "max":
        return packed_output(pool.output, _slide(pool, pixels, 1, read, lambda v, *i: maximum(v, i[-1])), finish)
    sums = _slide(pool, pixels, 1, read, lambda value, *index: te.sum(value.astype("float32"), axis=index[-1]))

    def average(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        count = tirx.max(_counted(pool, 0, row) * _counted(pool, 1, column), 1).astype("float32")
        return quotient(sums(image, block, row, column, lane), count).astype(pool.dtype)

    return packed_output(pool.output, average, finish)
