"""Convolutions on the matrix engines: those that read their data where it lies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import te

from ..lowering.engines import Engine
from ..workloads import Conv2d, Conv2dTranspose
from .engines import EngineProduct, EngineTile, read_item
from .layout import Finish, flat_output, packed_output
from .operand import BLOCK, Expr, Operand, ceil_div
from .product import Span

WIDEST_LINE = 5
"""Most kernel columns that share a tile's inputs. A wider kernel's would not fit the registers."""


def group_item(conv: Conv2d | Conv2dTranspose, engine: Engine, data: Operand, *index: Expr) -> Expr:
    """An item of one group's channels, or the padding."""
    image, group, item, y, x = index
    span = conv.group_inputs if conv.groups > 1 else None
    place = image, (group, item) if span else item, y, x
    return read_item(engine, data, 1, place, span, getattr(conv, "pad_value", 0))


def pointwise_product(conv: Conv2d, tile: EngineTile) -> EngineProduct:
    """For 1×1 kernels that take every pixel. A line is consecutive pixels, across rows, read where they lie."""
    batch, _, height, width = conv.output
    steps = ceil_div(conv.group_inputs, tile.engine.depth) // tile.depth
    places = batch, Span(height * width, tile.pixels).count
    return tile.product(conv, places, rows=1, steps=steps, taps=tile.depth, read_lines=tile.depth)


def pointwise(conv: Conv2d, tile: EngineTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """The convolution as `pointwise_product`."""
    (data, weight, *zero_points), (_, _, height, width) = inputs, conv.output
    pixels = Span(height * width, tile.pixels)

    def item(place: Sequence[Expr], group: Expr, _: Expr, step: Expr, tap: Expr, pixel: Expr, lane: Expr) -> Expr:
        image, pixel_tile = place
        at, pixel = (step * tile.depth + tap) * tile.engine.lanes + lane, pixels.start(pixel_tile) + pixel
        return group_item(conv, tile.engine, data, image, group, at, pixel // width, pixel % width)

    def weights(_: Sequence[Expr], block_tile: Expr, step: Expr, row: Expr, tap: Expr, *rest: Expr) -> Expr:
        return weight.read(block_tile, step * tile.depth + tap, 0, 0, *rest)

    result = pointwise_product(conv, tile).define(item, lambda _, tap: tap, weights, *zero_points)

    def value(image: Expr, block: Expr, pixel: Expr, lane: Expr) -> Expr:
        return pixels.find(pixel, lambda index, offset: result((image, index), block * BLOCK + lane, 0, offset))

    return flat_output(conv.output, value, finish)


def _shares_lines(conv: Conv2d) -> bool:
    return bool(conv.dilation[1] == 1 and conv.stride[1] < conv.kernel[1] <= WIDEST_LINE)


def columns_product(conv: Conv2d, tile: EngineTile) -> EngineProduct:
    """A line runs down a column. Its inputs are a rectangle of one plane, which neighbouring kernel columns share."""
    batch, _, height, width = conv.output
    places = batch, ceil_div(height, tile.pixels), ceil_div(width, tile.lines)
    taps = conv.kernel[1] if _shares_lines(conv) else 1
    read = (tile.lines - 1) * conv.stride[1] + taps if _shares_lines(conv) else tile.lines
    steps = ceil_div(conv.group_inputs, tile.engine.depth)
    return tile.product(conv, places, rows=math.prod(conv.kernel) // taps, steps=steps, taps=taps, read_lines=read)


def by_columns(conv: Conv2d, tile: EngineTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """The convolution as `columns_product`."""
    (data, weight), (top, left, _, _), product = inputs, conv.padding, columns_product(conv, tile)
    across, apart = conv.kernel[1] // product.taps, conv.stride[1] if _shares_lines(conv) else 1

    def item(place: Sequence[Expr], group: Expr, row: Expr, step: Expr, line: Expr, pixel: Expr, lane: Expr) -> Expr:
        image, row_tile, column_tile = place
        y = (row_tile * tile.pixels + pixel) * conv.stride[0] + row // across * conv.dilation[0]
        x = column_tile * tile.lines * conv.stride[1] + line * (conv.stride[1] // apart)
        x += row % across * conv.dilation[1]
        return group_item(conv, tile.engine, data, image, group, step * tile.engine.lanes + lane, y - top, x - left)

    def weights(_: Sequence[Expr], block_tile: Expr, step: Expr, row: Expr, tap: Expr, *rest: Expr) -> Expr:
        return weight.read(block_tile, step, row // across, row % across + tap, *rest)

    result = product.define(item, lambda line, tap: line * apart + tap, weights)

    def value(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        place = image, row // tile.pixels, column // tile.lines
        return result(place, block * BLOCK + lane, column % tile.lines, row % tile.pixels)

    return packed_output(conv.output, value, finish)
