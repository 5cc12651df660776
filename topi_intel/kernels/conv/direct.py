"""Direct convolution on packed data, as tiled products. Padding is a guard on the reads, never a copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import s_tir, te

from ...shapes.sizes import is_open
from ...target import Family
from ...workloads import Conv2d
from ..base import Effort
from ..gemm.simd import (
    ADDRESS_FLOPS,
    GUARD_FLOPS,
    Nest,
    SimdProduct,
    SimdTile,
    T,
    TileConfig,
    Tiled,
    gang_of,
    refetched,
)
from ..gemm.tiling import Span, block_depth
from ..gemm.weights import as_words, pack_weights, per_word, weight_words
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div
from ..output import OUTPUT, Finish, flat_output, packed_output
from .match import FEW_CHANNELS, is_first_layer, straddles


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


def _line_pixels(conv: Conv2d, tile: SimdTile) -> int:
    return int((tile.pixels - 1) * conv.stride[1] + (conv.kernel[1] - 1) * conv.dilation[1] + 1)


def _row_grid(conv: Conv2d, tile: SimdTile) -> tuple[int, int, int]:
    batch, _, height, width = conv.output
    return batch, height, Span(width, tile.pixels).count


def _row_output(conv: Conv2d, tile: SimdTile, result: Expr, finish: Finish) -> te.Tensor:
    def value(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        columns = Span(conv.output[3], tile.pixels)
        return columns.find(column, lambda index, pixel: result((image, row, index), block, pixel, lane))

    return packed_output(conv.output, value, finish)


def rows_product(conv: Conv2d, tile: SimdTile) -> SimdProduct:
    """A tile lies in one output row. A line is a stretch of one input row, which all kernel columns reuse."""
    steps, depth = block_depth(_inputs(conv), pitch_of(conv))
    line = (_line_pixels(conv, tile) - 1) * pitch_of(conv) + depth
    grid, (rows, taps) = _row_grid(conv, tile), conv.kernel
    return tile.product(conv, grid, steps=steps, rows=rows, taps=taps, depth=depth, line=line)


def by_rows(
    conv: Conv2d, tile: SimdTile, data: Operand, weight: te.Tensor, finish: Finish, zero_points: Operand | None = None
) -> te.Tensor:
    """The convolution as `rows_product`."""
    columns, pitch = Span(conv.output[3], tile.pixels), pitch_of(conv)

    def line(tile_index: Sequence[Expr], group: Expr, step: Expr, kernel_row: Expr, position: Expr) -> Expr:
        image, row, column_tile = tile_index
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
def pixels_product(conv: Conv2d, tile: SimdTile) -> SimdProduct:
    """A tile is consecutive pixels, across rows. A line holds what each of them reads for one kernel position."""
    batch, _, height, width = conv.output
    steps, depth = block_depth(_inputs(conv), pitch_of(conv))
    grid, rows = (batch, Span(height * width, tile.pixels).count), conv.kernel[0] * conv.kernel[1]
    line = (tile.pixels - 1) * pitch_of(conv) + depth
    return tile.product(conv, grid, steps=steps, rows=rows, depth=depth, line=line)


def by_pixels(
    conv: Conv2d, tile: SimdTile, data: Operand, weight: te.Tensor, finish: Finish, zero_points: Operand | None = None
) -> te.Tensor:
    """The convolution as `pixels_product`."""
    _, _, height, width = conv.output
    pixels, taps, pitch = Span(height * width, tile.pixels), conv.kernel[1], pitch_of(conv)
    inside = _unpadded(conv, *(2, 3) * is_open(pixels.extent % pixels.size))

    def line(tile_index: Sequence[Expr], group: Expr, step: Expr, tap: Expr, position: Expr) -> Expr:
        image, pixel_tile = tile_index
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


def planes_product(conv: Conv2d, tile: SimdTile) -> SimdProduct:
    """For few input channels, in plain NCHW. A line is a stretch of one channel's row, a column to each lane."""
    height, width = conv.kernel
    grid = _row_grid(conv, tile)
    return tile.product(conv, grid, steps=_inputs(conv), rows=height, depth=width, line=_line_pixels(conv, tile))


def pack_plane_weights(weight: Weights, blocks: int) -> Weights:
    """OIHW as (block tile, channel, kernel row, kernel column, block, lane)."""
    outputs, *taps = weight.shape
    packed = pack_weights(weight.reshape((outputs, 1, taps[0], taps[1] * taps[2])), blocks)
    return packed.reshape((packed.shape[0], *taps, blocks, BLOCK))


def by_planes(
    conv: Conv2d, tile: SimdTile, data: Operand, weight: te.Tensor, finish: Finish, zero_points: Operand | None = None
) -> te.Tensor:
    """The convolution as `planes_product`."""
    columns = Span(conv.output[3], tile.pixels)

    def line(tile_index: Sequence[Expr], group: Expr, channel: Expr, kernel_row: Expr, position: Expr) -> Expr:
        image, row, column_tile = tile_index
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


MOST_STREAMS = 8
"""Blocks of outputs, each with a residual, whose memory a CPU fetches ahead by itself."""
MANY_INPUTS = 512
"""Past so many input channels, a CPU loses a tenth in a loop over less than half a block of them."""


@dataclass(frozen=True)
class RowsConfig(TileConfig):
    template = "conv2d_rows"


@dataclass(frozen=True)
class PixelsConfig(TileConfig):
    template = "conv2d_pixels"


@dataclass(frozen=True)
class FirstConfig(TileConfig):
    template = "conv2d_first"


def _padded(conv: Conv2d) -> bool:
    return any(conv.padding) or (conv.groups > 1 and conv.group_inputs % BLOCK != 0)


class _Direct(Tiled[Conv2d, T]):
    operators = (Conv2d,)

    def declines(self, workload: Conv2d) -> str | None:
        return "it has too few input channels to pack" if is_first_layer(workload) else straddles(workload)

    def most_pixels(self, workload: Conv2d, config: T) -> int:
        return workload.output[3]

    def guarded(self, workload: Conv2d) -> bool:
        return is_open(workload.output[3]) or _padded(workload)

    def pack(self, workload: Conv2d, config: T, slot: str, weight: Weights) -> Weights:
        return pack_weights(*weight_words(workload, weight, config.blocks), pitch_of(workload))

    def schedule(self, sch: s_tir.Schedule, workload: Conv2d, config: T, family: Family) -> None:
        image, channel_block, *row, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        pixel_tile, pixel = sch.split(column, [None, config.pixels])
        self.schedule_tiles(sch, Nest([image, *row, pixel_tile], channel_block, pixel, lane), workload, config, family)


@template
class First(_Direct[FirstConfig]):
    """The first layer reads plain NCHW and writes NCHW16c, so that no kernel packs the picture."""

    config = FirstConfig

    def declines(self, workload: Conv2d) -> str | None:
        return None if is_first_layer(workload) else f"it has groups, or more than {FEW_CHANNELS} input channels"

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "unroll": (1, BLOCK)}

    def reads_packed(self, workload: Conv2d) -> bool:
        return False

    def product(self, workload: Conv2d, config: FirstConfig) -> SimdProduct:
        return planes_product(workload, config.tile)

    def pack(self, workload: Conv2d, config: FirstConfig, slot: str, weight: Weights) -> Weights:
        return pack_plane_weights(*weight_words(workload, weight, config.blocks))

    def define(self, workload: Conv2d, config: FirstConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return by_planes(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


@template
class Rows(_Direct[RowsConfig]):
    """A tile lies in one row, and reuses each input line across the kernel's columns."""

    config = RowsConfig

    def declines(self, workload: Conv2d) -> str | None:
        if workload.kernel[1] == 1:
            return "its kernel has one column, so there is no line to reuse"
        return super().declines(workload)

    def product(self, workload: Conv2d, config: RowsConfig) -> SimdProduct:
        return rows_product(workload, config.tile)

    def define(self, workload: Conv2d, config: RowsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return by_rows(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


@template
class Pixels(_Direct[PixelsConfig]):
    """A tile runs on across rows: for 1×1 kernels, small images, and kernels too wide for a line."""

    config = PixelsConfig

    def most_pixels(self, workload: Conv2d, config: PixelsConfig) -> int:
        return workload.output[2] * workload.output[3]

    def guarded(self, workload: Conv2d) -> bool:
        return _padded(workload)

    def clamps(self, workload: Conv2d, config: PixelsConfig) -> bool:
        return is_open(*workload.output[2:])

    def inputs_ahead(self, workload: Conv2d) -> int:
        return 2 if workload.kernel == (1, 1) else 0

    def product(self, workload: Conv2d, config: PixelsConfig) -> SimdProduct:
        return pixels_product(workload, config.tile)

    def effort(self, workload: Conv2d, config: PixelsConfig) -> Effort:
        effort, product = super().effort(workload, config), self.product(workload, config)
        if config.in_turn:
            gang, size = gang_of(product, config, workload.dtype), np.dtype(workload.dtype).itemsize
            # Columns that a stride skips leave their sets of the cache unused, so only skipped rows save room.
            inputs = math.prod(workload.data) // workload.stride[0] * size
            outputs = math.prod(workload.output) * size * (gang * config.blocks > MOST_STREAMS)
            again = refetched(inputs, product.block_tiles // gang - 1) + outputs
            effort = replace(effort, refetched=effort.refetched + again)
        if config.share == "direct" and workload.group_inputs > MANY_INPUTS and 2 * config.unroll < product.depth:
            effort = replace(effort, flops=1.1 * effort.flops)
        if config.share != "shuffle":
            return effort
        # Unlike a row's, these pixels share no guard; nor, under a stride, an address if their tile crosses rows.
        scattered = workload.stride != (1, 1) and workload.output[3] % config.pixels != 0
        each = GUARD_FLOPS if self.guarded(workload) else ADDRESS_FLOPS * scattered
        reads = math.prod(product.grid) * product.block_tiles * product.steps * product.rows * config.pixels
        return replace(effort, flops=effort.flops + each * reads * BLOCK)

    def define(self, workload: Conv2d, config: PixelsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return by_pixels(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])
