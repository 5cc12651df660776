"""Convolutions on XMX that read their data where it lies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import s_tir, te, tirx

from ...dtypes import HALVES
from ...ir import LARGEST_TENSOR
from ...lowering.dpas import ROWS, Dpas
from ...shapes.sizes import below, is_open
from ...target import BLOCK_2D, Family
from ...workloads import Conv2d, Conv2dTranspose, Workload
from ..gemm.tiling import largest_divisor
from ..gemm.xmx import E, XmxConfig, XmxNest, XmxProduct, XmxTemplate, XmxTile, read_item
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Shape, Weights, ceil_div, packed_shape
from ..output import OUTPUT, Finish, packed_output, tiled_output
from .match import is_first_layer, straddles

WIDEST_LINE = 5
"""Most kernel columns that share a tile's inputs. A wider kernel's would not fit the registers."""


def group_item(conv: Conv2d | Conv2dTranspose, dpas: Dpas, data: Operand, *index: Expr) -> Expr:
    """An item of one group's channels, or the padding."""
    image, group, item, y, x = index
    span = conv.group_inputs if conv.groups > 1 else None
    at = image, (group, item) if span else item, y, x
    return read_item(dpas, data, 1, at, span, getattr(conv, "pad_value", 0))


@dataclass(frozen=True)
class _Flat:
    """An image's pixels in tiles. One that would pass the end starts early, and so stays one read."""

    pixels: int
    size: int

    def start(self, tile: Expr) -> Expr:
        return tirx.min(tile * self.size, self.pixels - self.size)


def pointwise_product(conv: Conv2d, tile: XmxTile) -> XmxProduct:
    """For 1×1 kernels that take every pixel. A line is consecutive pixels, across rows, read where they lie."""
    batch, _, height, width = conv.output
    steps = ceil_div(conv.group_inputs, tile.dpas.depth) // tile.depth
    grid = batch, tile.tiles(height * width)
    return tile.product(conv, grid, rows=1, steps=steps, taps=tile.depth, read_lines=tile.depth)


def pointwise(conv: Conv2d, tile: XmxTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """The convolution as `pointwise_product`."""
    (data, weight, *zero_points), (_, _, height, width) = inputs, conv.output
    pixels = _Flat(height * width, tile.pixels)

    def item(tile_index: Sequence[Expr], group: Expr, _: Expr, step: Expr, tap: Expr, pixel: Expr, lane: Expr) -> Expr:
        image, pixel_tile = tile_index
        at, pixel = (step * tile.depth + tap) * tile.dpas.lanes + lane, pixels.start(pixel_tile) + pixel
        return group_item(conv, tile.dpas, data, image, group, at, pixel // width, pixel % width)

    def weights(_: Sequence[Expr], block_tile: Expr, step: Expr, row: Expr, tap: Expr, *rest: Expr) -> Expr:
        return weight.read(block_tile, step * tile.depth + tap, 0, 0, *rest)

    result = pointwise_product(conv, tile).define(item, lambda _, tap: tap, weights, *zero_points)

    def value(image: Expr, block: Expr, pixel: Expr, lane: Expr) -> Expr:
        return result((image, pixel // tile.pixels), block * BLOCK + lane, 0, pixel % tile.pixels)

    def coordinates(image: Expr, block: Expr, pixel: Expr, lane: Expr) -> list[Expr]:
        position = pixels.start(pixel // tile.pixels) + pixel % tile.pixels
        return [image, block, position // width, position % width, lane]

    loops = *packed_shape(conv.output)[:2], tile.tiles(height * width) * tile.pixels, BLOCK
    return tiled_output(loops, conv.output[1], coordinates, value, finish)


def _shares_lines(conv: Conv2d) -> bool:
    return bool(conv.dilation[1] == 1 and conv.stride[1] < conv.kernel[1] <= WIDEST_LINE)


def columns_product(conv: Conv2d, tile: XmxTile) -> XmxProduct:
    """A line runs down a column. Its inputs are a 2-D block of one plane, which neighbouring kernel columns share."""
    batch, _, height, width = conv.output
    grid = batch, ceil_div(height, tile.pixels), ceil_div(width, tile.lines)
    taps = conv.kernel[1] if _shares_lines(conv) else 1
    read = (tile.lines - 1) * conv.stride[1] + taps if _shares_lines(conv) else tile.lines
    steps = ceil_div(conv.group_inputs, tile.dpas.depth)
    return tile.product(conv, grid, rows=math.prod(conv.kernel) // taps, steps=steps, taps=taps, read_lines=read)


def by_columns(conv: Conv2d, tile: XmxTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """The convolution as `columns_product`."""
    (data, weight), (top, left, _, _), product = inputs, conv.padding, columns_product(conv, tile)
    across, apart = conv.kernel[1] // product.taps, conv.stride[1] if _shares_lines(conv) else 1

    def item(
        tile_index: Sequence[Expr], group: Expr, row: Expr, step: Expr, line: Expr, pixel: Expr, lane: Expr
    ) -> Expr:
        image, row_tile, column_tile = tile_index
        y = (row_tile * tile.pixels + pixel) * conv.stride[0] + row // across * conv.dilation[0]
        x = column_tile * tile.lines * conv.stride[1] + line * (conv.stride[1] // apart)
        x += row % across * conv.dilation[1]
        return group_item(conv, tile.dpas, data, image, group, step * tile.dpas.lanes + lane, y - top, x - left)

    def weights(_: Sequence[Expr], block_tile: Expr, step: Expr, row: Expr, tap: Expr, *rest: Expr) -> Expr:
        return weight.read(block_tile, step, row // across, row % across + tap, *rest)

    result = product.define(item, lambda line, tap: line * apart + tap, weights)

    def value(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        tile_index = image, row // tile.pixels, column // tile.lines
        return result(tile_index, block * BLOCK + lane, column % tile.lines, row % tile.pixels)

    return packed_output(conv.output, value, finish)


@dataclass(frozen=True)
class PointwiseConfig(XmxConfig):
    template = "conv2d_dpas_pointwise"


@dataclass(frozen=True)
class ColumnsConfig(XmxConfig):
    template = "conv2d_dpas_columns"
    columns: int = 1
    """Lines in a tile."""


class XmxConvolution(XmxTemplate[Any, E]):
    operators: ClassVar[tuple[type[Workload], ...]] = (Conv2d,)
    packed = True

    def declines(self, workload: Conv2d) -> str | None:
        if below(LARGEST_TENSOR, math.prod(workload.data)):  # As a 3-D layer's rows can be.
            return "its input is a view that is too large to store"
        return super().declines(workload) or straddles(workload)

    def pack(self, workload: Any, config: E, slot: str, weight: Weights) -> Weights:
        return self.product(workload, config).pack(weight)

    def schedule(self, sch: s_tir.Schedule, workload: Any, config: E, family: Family) -> None:
        image, channel_block, *phase, position, channel = sch.get_loops(sch.get_sblock(OUTPUT))
        tile, pixel = sch.split(position, [None, config.pixels])
        self.schedule_tiles(
            sch, XmxNest([image, *phase], [tile], channel_block, [pixel], channel), workload, config, family
        )


def _not_in_place(conv: Conv2d) -> str | None:
    """Why dpas cannot read the data where it lies."""
    if is_open(*conv.data[2:]):
        return "its picture's sides are open"
    if is_first_layer(conv) or (conv.groups > 1 and conv.group_inputs % BLOCK):
        return f"its inputs do not come in blocks of {BLOCK} channels"
    return None


@template
class Pointwise(XmxConvolution[PointwiseConfig]):
    """In NCHW16c, 8 consecutive pixels of float16 already are the rows of one instruction."""

    config = PointwiseConfig
    dtypes = HALVES

    def declines(self, workload: Conv2d) -> str | None:
        if (workload.kernel, workload.stride) != ((1, 1), (1, 1)) or any(workload.padding):
            return "it is not 1×1 with no stride and no padding"
        if below(math.prod(workload.output[2:]), ROWS):
            return f"it has fewer than {ROWS} pixels"
        return super().declines(workload) or _not_in_place(workload)

    def most_pixels(self, workload: Conv2d, config: PointwiseConfig) -> int:
        return math.prod(workload.output[2:]) // ROWS * ROWS

    def product(self, workload: Conv2d, config: PointwiseConfig) -> XmxProduct:
        return pointwise_product(workload, config.tile(workload.dtype))

    def define(self, workload: Conv2d, config: PointwiseConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return pointwise(workload, config.tile(workload.dtype), inputs, finish)

    def stored_at(self, workload: Conv2d, config: PointwiseConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        """A tile that started early leaves the pixels that it repeats to its neighbour."""
        (image, block, pixel, lane), count = index, math.prod(workload.output[2:])
        tile, offset = pixel // config.pixels, pixel % config.pixels
        whole, early = count // config.pixels, -count % config.pixels
        own = tirx.any(tile < whole, tirx.all(tile == whole, offset >= (early or config.pixels)))
        return [
            tirx.Select(own, image, workload.output[0]),
            block,
            _Flat(count, config.pixels).start(tile) + offset,
            lane,
        ]

    def stored_shape(self, workload: Conv2d, config: PointwiseConfig) -> Shape:
        return *packed_shape(workload.output)[:2], math.prod(workload.output[2:]), BLOCK


@template
class Columns(XmxConvolution[ColumnsConfig]):
    """2-D block reads bring columns of pixels, with the padding's zeros."""

    config = ColumnsConfig
    requires = XmxTemplate.requires | {BLOCK_2D}
    lanes = (16,)
    dtypes = HALVES

    def declines(self, workload: Conv2d) -> str | None:
        if below(workload.data[3] * workload.stride[0], 2):
            return "its rows are too short for a 2-D block read"
        return super().declines(workload) or _not_in_place(workload)

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "pixels": (8, 16), "columns": (2, 4, 5, 7), "depth": (1,)}

    def teams(self, workload: Conv2d, config: ColumnsConfig) -> list[int]:
        """As many rows and columns of tiles as divide the image's."""
        _, rows, columns = self.product(workload, config).grid
        shapes = ((down, largest_divisor(columns, config.team // down)) for down in range(1, config.team + 1))
        return list(max((shape for shape in shapes if rows % shape[0] == 0), key=math.prod))

    def most_pixels(self, workload: Conv2d, config: ColumnsConfig) -> int:
        return workload.output[2]

    def fit(self, workload: Conv2d, config: ColumnsConfig) -> ColumnsConfig:
        columns = min(config.columns, workload.output[3])
        fitted = super().fit(workload, dataclasses.replace(config, columns=columns, depth=1))
        return dataclasses.replace(
            fitted, team=math.prod(self.teams(workload, dataclasses.replace(fitted, team=config.team)))
        )

    def product(self, workload: Conv2d, config: ColumnsConfig) -> XmxProduct:
        return columns_product(workload, config.tile(workload.dtype))

    def define(self, workload: Conv2d, config: ColumnsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return by_columns(workload, config.tile(workload.dtype), inputs, finish)

    def schedule(self, sch: s_tir.Schedule, workload: Conv2d, config: ColumnsConfig, family: Family) -> None:
        image, channel_block, row, column, channel = sch.get_loops(sch.get_sblock(OUTPUT))
        row_tile, row = sch.split(row, [None, config.pixels])
        column_tile, column = sch.split(column, [None, config.columns])
        nest = XmxNest([image], [row_tile, column_tile], channel_block, [row, column], channel)
        self.schedule_tiles(sch, nest, workload, config, family)
