"""Direct convolution: tiles along a row, tiles across rows, and the first layer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import s_tir, te

from ..compute import convolution
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import Operand, Weights
from ..compute.product import Product, pack_weights
from ..compute.words import weight_words
from ..target import LANES, Family
from ..workloads import Conv2d, Conv2dTranspose
from .base import Effort
from .tiled import GUARD_FLOPS, Nest, T, TileConfig, Tiled

FEW_CHANNELS = 4
"""Up to here, packing the input would mostly store zeros."""


@dataclass(frozen=True)
class RowsConfig(TileConfig):
    template = "conv2d_rows"


@dataclass(frozen=True)
class PixelsConfig(TileConfig):
    template = "conv2d_pixels"


@dataclass(frozen=True)
class FirstConfig(TileConfig):
    template = "conv2d_first"


def straddles(conv: Conv2d | Conv2dTranspose) -> str | None:
    """Why the lanes of a sub-group would not all need the same inputs."""
    if conv.groups > 1 and conv.group_outputs % LANES:
        return f"a group has {conv.group_outputs} output channels, which do not fill blocks of {LANES}"
    return None


def is_first_layer(conv: Conv2d) -> bool:
    """Whether the convolution reads plain NCHW."""
    return conv.groups == 1 and conv.data[1] <= FEW_CHANNELS


class _Direct(Tiled[Conv2d, T]):
    operators = (Conv2d,)

    def declines(self, workload: Conv2d) -> str | None:
        return "it has too few input channels to pack" if is_first_layer(workload) else straddles(workload)

    def most_pixels(self, workload: Conv2d, config: T) -> int:
        return workload.output[3]

    def guarded(self, workload: Conv2d) -> bool:
        return any(workload.padding) or (workload.groups > 1 and workload.group_inputs % LANES != 0)

    def pack_weights(self, workload: Conv2d, config: T, weight: Weights) -> Weights:
        return pack_weights(*weight_words(workload, weight, config.blocks), convolution.pitch_of(workload))

    def schedule(self, sch: s_tir.Schedule, workload: Conv2d, config: T, family: Family) -> None:
        image, channel_block, *row, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        pixel_tile, pixel = sch.split(column, [None, config.pixels])
        self.schedule_tiles(sch, Nest([image, *row, pixel_tile], channel_block, pixel, lane), workload, config, family)


class Rows(_Direct[RowsConfig]):
    """A tile lies in one row, and reuses each input line across the kernel's columns."""

    config = RowsConfig

    def declines(self, workload: Conv2d) -> str | None:
        if workload.kernel[1] == 1:
            return "its kernel has one column, so there is no line to reuse"
        return super().declines(workload)

    def product(self, workload: Conv2d, config: RowsConfig) -> Product:
        return convolution.rows_product(workload, config.tile)

    def define(self, workload: Conv2d, config: RowsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return convolution.by_rows(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


class Pixels(_Direct[PixelsConfig]):
    """A tile runs on across rows: for 1×1 kernels, small images, and kernels too wide for a line."""

    config = PixelsConfig

    def most_pixels(self, workload: Conv2d, config: PixelsConfig) -> int:
        return workload.output[2] * workload.output[3]

    def product(self, workload: Conv2d, config: PixelsConfig) -> Product:
        return convolution.pixels_product(workload, config.tile)

    def effort(self, workload: Conv2d, config: PixelsConfig) -> Effort:
        effort, product = super().effort(workload, config), self.product(workload, config)
        if config.share != "shuffle" or not self.guarded(workload):
            return effort
        # Unlike a row's, these pixels share no guard.
        guards = math.prod(product.places) * product.block_tiles * product.steps * product.rows * config.pixels
        return replace(effort, flops=effort.flops + GUARD_FLOPS * guards * LANES)

    def define(self, workload: Conv2d, config: PixelsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return convolution.by_pixels(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


class First(_Direct[FirstConfig]):
    """The first layer reads plain NCHW and writes NCHW16c, so that no kernel packs the picture."""

    config = FirstConfig

    def declines(self, workload: Conv2d) -> str | None:
        return None if is_first_layer(workload) else f"it has groups, or more than {FEW_CHANNELS} input channels"

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "unroll": (1, LANES)}

    def reads_packed(self, workload: Conv2d) -> bool:
        return False

    def product(self, workload: Conv2d, config: FirstConfig) -> Product:
        return convolution.planes_product(workload, config.tile)

    def pack_weights(self, workload: Conv2d, config: FirstConfig, weight: Weights) -> Weights:
        return convolution.pack_plane_weights(*weight_words(workload, weight, config.blocks))

    def define(self, workload: Conv2d, config: FirstConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return convolution.by_planes(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])
