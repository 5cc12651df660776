"""Direct convolution on packed data, as tiled products. Padding is a guard on the reads, never a copy."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from tvm import te

from ..errors import Error
from ..sizes import is_open
from ..workloads import Conv2d
from .layout import Finish, flat_output, packed_output
from .operand import BLOCK, Expr, Operand, Weights, ceil_div, packed_shape
from .product import Product, Span, Tile, block_depth, pack_weights
from .words import Dot, as_words, per_word


def _inputs(conv: Conv2d) -> int:
    """Input channels of a group. Here and below, four channels of bytes count as one."""
    return ceil_div(conv.group_inputs, per_word(conv.dtype))


def pitch_of(conv: Conv2d) -> int:
    """Input channels of a pixel that lie side by side in memory, and so in a line."""
    return BLOCK // per_word(conv.dtype)


def read_input(conv: Conv2d, data: Operand, *index: Expr, inside: Collection[int] = ()) -> Expr:
    """A channel of a group, at coordinates that count from the padding's corner."""
    image, group, channel, y, x = index
    own = [channel < _inputs(conv)] if conv.groups > 1 else []
    top, left, _, _ = conv.padding
    data = as_words(data, conv.groups, getattr(conv, "pad_value", 0))
    return data.guarded(image, group * _inputs(conv) + channel, y - top, x - left, where=own, inside=inside)


def _unpadded(conv: Conv2d, *axes: int) -> list[int]:
    """The batch, and those of some axes along which no output reads padding. TVM cannot see that for open sizes."""
    return [0, *(axis for axis in axes if not any(conv.padding[axis - 2 :: 2]))]


def _line_pixels(conv: Conv2d, tile: Tile) -> int:
    return int((tile.pixels - 1) * conv.stride[1] + (conv.kernel[1] - 1) * conv.dilation[1] + 1)


def _row_places(conv: Conv2d, tile: Tile) -> tuple[int, int, int]:
    batch, _, height, width = conv.output
    return batch, height, Span(width, tile.pixels).count


def _row_output(conv: Conv2d, tile: Tile, result: Expr, finish: Finish) -> te.Tensor:
    def value(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        columns = Span(conv.output[3], tile.pixels)
        return columns.find(column, lambda index, pixel: result((image, row, index), block, pixel, lane))

    return packed_output(conv.output, value, finish)


def rows_product(conv: Conv2d, tile: Tile) -> Product:
    """A tile lies in one output row. A line is a stretch of one input row, which all kernel columns reuse."""
    steps, depth = block_depth(_inputs(conv), pitch_of(conv))
    line = (_line_pixels(conv, tile) - 1) * pitch_of(conv) + depth
    places, (rows, taps) = _row_places(conv, tile), conv.kernel
    return Product(tile, places, conv.output[1], steps, rows, taps, depth, line, conv.groups, Dot.of(conv))


def by_rows(
    conv: Conv2d, tile: Tile, data: Operand, weight: te.Tensor, finish: Finish, zero_points: Operand | None = None
) -> te.Tensor:
    """The convolution as `rows_product`."""
    columns, pitch = Span(conv.output[3], tile.pixels), pitch_of(conv)

    def line(place: Sequence[Expr], group: Expr, step: Expr, kernel_row: Expr, position: Expr) -> Expr:
        image, row, column_tile = place
        y = row * conv.stride[0] + kernel_row * conv.dilation[0]
        x = columns.start(column_tile) * conv.stride[1] + position // pitch
        return read_input(conv, data, image, group, step * pitch + position % pitch, y, x, inside=_unpadded(conv, 2))

    result = rows_product(conv, tile).define(
        line,
        pick=lambda pixel, tap, k: (pixel * conv.stride[1] + tap * conv.dilation[1]) * pitch + k,
        weight=lambda _, *index: weight(*index),
        zero_points=zero_points,
    )
    return _row_output(conv, tile, result, finish)


@functools.lru_cache(64)  # Choosing a config asks for each tile many times.
def pixels_product(conv: Conv2d, tile: Tile) -> Product:
    """A tile is consecutive pixels, across rows. A line holds what each of them reads for one kernel position."""
    batch, channels, height, width = conv.output
    steps, depth = block_depth(_inputs(conv), pitch_of(conv))
    places, rows = (batch, Span(height * width, tile.pixels).count), conv.kernel[0] * conv.kernel[1]
    line = (tile.pixels - 1) * pitch_of(conv) + depth
    return Product(tile, places, channels, steps, rows, 1, depth, line, conv.groups, Dot.of(conv))


def by_pixels(
    conv: Conv2d, tile: Tile, data: Operand, weight: te.Tensor, finish: Finish, zero_points: Operand | None = None
) -> te.Tensor:
    """The convolution as `pixels_product`."""
    _, _, height, width = conv.output
    pixels, taps, pitch = Span(height * width, tile.pixels), conv.kernel[1], pitch_of(conv)
    inside = _unpadded(conv, *(2, 3) * is_open(pixels.extent % pixels.size))

    def line(place: Sequence[Expr], group: Expr, step: Expr, tap: Expr, position: Expr) -> Expr:
        image, pixel_tile = place
        pixel = pixels.at(pixel_tile, position // pitch)
        y = pixel // width * conv.stride[0] + tap // taps * conv.dilation[0]
        x = pixel % width * conv.stride[1] + tap % taps * conv.dilation[1]
        return read_input(conv, data, image, group, step * pitch + position % pitch, y, x, inside=inside)

    result = pixels_product(conv, tile).define(
        line,
        pick=lambda pixel, _, k: pixel * pitch + k,
        weight=lambda _, block_tile, step, tap, __, *rest: weight(block_tile, step, tap // taps, tap % taps, *rest),
        zero_points=zero_points,
    )

    def value(image: Expr, block: Expr, pixel: Expr, lane: Expr) -> Expr:
        return pixels.find(pixel, lambda index, offset: result((image, index), block, offset, lane))

    return flat_output(conv.output, value, finish)


def planes_product(conv: Conv2d, tile: Tile) -> Product:
    """For few input channels, in plain NCHW. A line is a stretch of one channel's row, a column to each lane."""
    height, width = conv.kernel
    places = _row_places(conv, tile)
    return Product(
        tile, places, conv.output[1], _inputs(conv), height, 1, width, _line_pixels(conv, tile), 1, Dot.of(conv)
    )


def pack_plane_weights(weight: Weights, blocks: int) -> Weights:
    """OIHW as (block tile, channel, kernel row, kernel column, block, lane)."""
    outputs, *taps = weight.shape
    packed = pack_weights(weight.reshape((outputs, 1, taps[0], taps[1] * taps[2])), blocks)
    return packed.reshape((packed.shape[0], *taps, blocks, BLOCK))


def by_planes(
    conv: Conv2d, tile: Tile, data: Operand, weight: te.Tensor, finish: Finish, zero_points: Operand | None = None
) -> te.Tensor:
    """The convolution as `planes_product`."""
    columns = Span(conv.output[3], tile.pixels)

    def line(place: Sequence[Expr], group: Expr, channel: Expr, kernel_row: Expr, position: Expr) -> Expr:
        image, row, column_tile = place
        y = row * conv.stride[0] + kernel_row * conv.dilation[0]
        x = columns.start(column_tile) * conv.stride[1] + position
        return read_input(conv, data, image, group, channel, y, x, inside=_unpadded(conv, 2))

    result = planes_product(conv, tile).define(
        line,
        pick=lambda pixel, _, k: pixel * conv.stride[1] + k * conv.dilation[1],
        weight=lambda _, block_tile, channel, row, __, *rest: weight(block_tile, channel, row, *rest),
        zero_points=zero_points,
    )
    return _row_output(conv, tile, result, finish)


def conv2d(conv: Conv2d, data: te.Tensor, weight: te.Tensor) -> te.Tensor:
    """The bare formula, for schedules of your own: NCHW16c data, and weights from `pack_conv2d_weights`."""
    if conv.groups > 1:
        raise Error("compute.conv2d has no groups; topi_intel.schedule handles them")
    if Dot.of(conv):
        raise Error(f"compute.conv2d has no {conv.dtype}; topi_intel.schedule handles it")
    source = Operand.of(data, conv.data)
    steps, depth = block_depth(conv.group_inputs)

    def element(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        axes = dict(step=steps, kernel_row=conv.kernel[0], tap=conv.kernel[1], k=depth)
        step, kernel_row, tap, k = over = [te.reduce_axis((0, extent), name) for name, extent in axes.items()]
        y, x = row * conv.stride[0] + kernel_row * conv.dilation[0], column * conv.stride[1] + tap * conv.dilation[1]
        value = read_input(conv, source, image, 0, step * BLOCK + k, y, x)
        return te.sum(value * weight(block, step, kernel_row, tap, k, lane), axis=over)

    return te.compute(packed_shape(conv.output), element, name="conv2d")


def pack_conv2d_weights(weight: te.Tensor) -> te.Tensor:
    """OIHW as (output block, input block, row, column, input channel, output channel)."""
    packed = pack_weights(Operand.of(weight), 1)
    return te.compute((*packed.shape[:5], BLOCK), lambda *i: packed.read(*i[:5], 0, i[5]), name="packed_weight")
