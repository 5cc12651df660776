"""Transposed convolution on the vector units, a phase of the stride at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import s_tir, te, tirx

from ...target import Family
from ...workloads import Conv2dTranspose
from ..gemm.simd import Nest, SimdProduct, SimdTile, TileConfig, Tiled
from ..gemm.tiling import block_depth
from ..gemm.weights import pack_weights
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, choose, packed_shape
from ..output import OUTPUT, Finish, tiled_output
from .match import straddles
from .phases import phase_taps


def as_oihw(conv: Conv2dTranspose, weight: Weights) -> Weights:
    """The weights with output channels first, as a convolution has them."""
    grouped = weight.reshape((conv.groups, conv.group_inputs, conv.group_outputs, *conv.kernel))
    return grouped.transpose((0, 2, 1, 3, 4)).reshape((conv.output[1], conv.group_inputs, *conv.kernel))


def tiles_exactly(conv: Conv2dTranspose) -> bool:
    """Whether each input gives a patch of outputs that no other reaches, so that no read needs a test."""
    plain = not any((*conv.padding, *conv.output_padding)) and conv.dilation == (1, 1)
    return plain and conv.kernel == conv.stride and (conv.groups == 1 or conv.group_inputs % BLOCK == 0)


def _most_taps(conv: Conv2dTranspose, axis: int) -> int:
    return max(map(len, phase_taps(conv, axis)))


def _tap(conv: Conv2dTranspose, axis: int, phase: Expr, number: Expr) -> tuple[Expr, Expr]:
    """A phase's nth tap, past the kernel if it has none, and how far its input is from `output // stride`."""
    if tiles_exactly(conv):
        return phase, 0
    stride, dilation = conv.stride[axis], conv.dilation[axis]
    first = [tirx.const(taps[0][0] if taps else conv.kernel[axis], "int32") for taps in phase_taps(conv, axis)]
    tap = choose(phase, first) + number * (stride // math.gcd(stride, dilation))
    return tap, (phase + conv.padding[axis] - tap * dilation) // stride


def phases_product(conv: Conv2dTranspose, tile: SimdTile) -> SimdProduct:
    """A tile is consecutive columns of one phase. A line holds what each of them reads for one tap."""
    batch, _, height, width = conv.output
    steps, depth = block_depth(conv.group_inputs)
    grid = (batch, height, ceil_div(width, conv.stride[1] * tile.pixels), conv.stride[1])
    taps = math.prod(_most_taps(conv, axis) for axis in range(2))
    return tile.product(conv, grid, steps=steps, rows=taps, depth=depth, line=(tile.pixels - 1) * BLOCK + depth)


def output_coordinates(conv: Conv2dTranspose, *index: Expr) -> list[Expr]:
    """Packed coordinates, from ones that have a column as its quotient and its phase."""
    *outer, column, phase, lane = index
    return [*outer, column * conv.stride[1] + phase, lane]


def by_phases(conv: Conv2dTranspose, tile: SimdTile, data: Operand, weight: te.Tensor, finish: Finish) -> te.Tensor:
    """The transposed convolution as `phases_product`."""
    across, stride = _most_taps(conv, 1), conv.stride[1]

    def taps(tile_index: Sequence[Expr], number: Expr) -> tuple[Expr, Expr, Expr, Expr]:
        _, row, _, phase = tile_index
        return *_tap(conv, 0, row % conv.stride[0], number // across), *_tap(conv, 1, phase, number % across)

    def line(tile_index: Sequence[Expr], group: Expr, step: Expr, number: Expr, position: Expr) -> Expr:
        image, row, column_tile, _ = tile_index
        kernel_row, down, kernel_column, right = taps(tile_index, number)
        channel = step * BLOCK + position % BLOCK
        real = [kernel_row < conv.kernel[0], kernel_column < conv.kernel[1]]
        real += [channel < conv.group_inputs] if conv.groups > 1 else []
        y, x = row // conv.stride[0] + down, column_tile * tile.pixels + position // BLOCK + right
        if tiles_exactly(conv):
            x = tirx.min(x, conv.data[3] - 1) if conv.data[3] % tile.pixels else x
            return data.guarded(image, group * conv.group_inputs + channel, y, x, inside=(0, 2, 3))
        return data.guarded(image, group * conv.group_inputs + channel, y, x, where=real)

    def weights(tile_index: Sequence[Expr], block_tile: Expr, step: Expr, number: Expr, _: Expr, *rest: Expr) -> Expr:
        kernel_row, _, kernel_column, _ = taps(tile_index, number)
        row, column = tirx.min(kernel_row, conv.kernel[0] - 1), tirx.min(kernel_column, conv.kernel[1] - 1)
        return weight(block_tile, step, row, column, *rest)

    result = phases_product(conv, tile).define(line, lambda pixel, _, k: pixel * BLOCK + k, weights)

    def value(image: Expr, block: Expr, row: Expr, column: Expr, phase: Expr, lane: Expr) -> Expr:
        return result((image, row, column // tile.pixels, phase), block, column % tile.pixels, lane)

    *outer, width, _ = packed_shape(conv.output)
    loops = (*outer, ceil_div(width, stride), stride, BLOCK)
    return tiled_output(loops, conv.output[1], functools.partial(output_coordinates, conv), value, finish)


@dataclass(frozen=True)
class PhasesConfig(TileConfig):
    template = "conv2d_phases"


@template
class Phases(Tiled[Conv2dTranspose, PhasesConfig]):
    """A tile is columns of one row that lie a stride apart, and so use the same taps."""

    config = PhasesConfig
    operators = (Conv2dTranspose,)

    def declines(self, workload: Conv2dTranspose) -> str | None:
        return straddles(workload)

    def most_pixels(self, workload: Conv2dTranspose, config: PhasesConfig) -> int:
        return ceil_div(workload.output[3], workload.stride[1])

    def guarded(self, workload: Conv2dTranspose) -> bool:
        return not tiles_exactly(workload)

    def clamps(self, workload: Conv2dTranspose, config: PhasesConfig) -> bool:
        return workload.data[3] % config.pixels != 0

    def product(self, workload: Conv2dTranspose, config: PhasesConfig) -> SimdProduct:
        return phases_product(workload, config.tile)

    def pack(self, workload: Conv2dTranspose, config: PhasesConfig, slot: str, weight: Weights) -> Weights:
        return pack_weights(as_oihw(workload, weight), config.blocks)

    def define(
        self, workload: Conv2dTranspose, config: PhasesConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return by_phases(workload, config.tile, inputs[0], inputs[1].read, finish)

    def stored_at(self, workload: Conv2dTranspose, config: PhasesConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return output_coordinates(workload, *index)

    def schedule(self, sch: s_tir.Schedule, workload: Conv2dTranspose, config: PhasesConfig, family: Family) -> None:
        image, channel_block, row, column, phase, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        pixel_tile, pixel = sch.split(column, [None, config.pixels])
        nest = Nest([image, row, pixel_tile, phase], channel_block, pixel, lane)
        self.schedule_tiles(sch, nest, workload, config, family)
