"""Convolutions: direct, Winograd, transposed and depthwise."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tvm import relax, s_tir, te

from ..compute import convolution, transposed, windows, winograd
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import BLOCK, Expr, Operand, Shape, Weights, ceil_div, round_up
from ..compute.product import Product, pack_weights
from ..compute.toom_cook import SIZES
from ..compute.transposed import as_oihw
from ..compute.words import weight_words
from ..sizes import is_open
from ..target import Family
from ..templates.base import Effort
from ..templates.tiled import ADDRESS_FLOPS, GUARD_FLOPS, START_FLOPS, Nest, T, TileConfig, Tiled, gang_of, refetched
from ..templates.transforms import in_one_launch, in_three_launches
from ..templates.windows import Window, WindowConfig
from ..workloads import Conv2d, Conv2dTranspose, Workload
from .matching import Graph, described, matcher, template, window_of


def conv2d_of(attrs: Any, dtype: str, data: Shape, weight: Shape) -> Conv2d | None:
    """The workload of Relax's `nn.conv2d`, unless its layout is blocked."""
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "OIHW", "NCHW"):
        return None
    return Conv2d(data, weight, groups=int(attrs.groups), dtype=dtype, **window_of(attrs))


@matcher("nn.conv2d", last=True)
def _conv2d(graph: Graph, call: relax.Call) -> relax.Expr | None:
    return described(graph, call, conv2d_of)


@matcher("nn.conv2d_transpose", last=True)
def _conv2d_transpose(graph: Graph, call: relax.Call) -> relax.Expr | None:
    def describe(attrs: Any, dtype: str, data: Shape, weight: Shape) -> Workload | None:
        if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "IOHW", "NCHW"):
            return None
        groups, extra = int(attrs.groups), tuple(map(int, attrs.output_padding))
        return Conv2dTranspose(data, weight, groups=groups, dtype=dtype, output_padding=extra, **window_of(attrs))

    return described(graph, call, describe)


FEW_CHANNELS = 4
"""Up to here, packing the input would mostly store zeros."""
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


def straddles(conv: Conv2d | Conv2dTranspose) -> str | None:
    """Why the lanes of a sub-group would not all need the same inputs."""
    if conv.groups > 1 and conv.group_outputs % BLOCK:
        return f"a group has {conv.group_outputs} output channels, which do not fill blocks of {BLOCK}"
    return None


def is_first_layer(conv: Conv2d) -> bool:
    """Whether the convolution reads plain NCHW."""
    return conv.groups == 1 and conv.data[1] <= FEW_CHANNELS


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
        return pack_weights(*weight_words(workload, weight, config.blocks), convolution.pitch_of(workload))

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

    def product(self, workload: Conv2d, config: FirstConfig) -> Product:
        return convolution.planes_product(workload, config.tile)

    def pack(self, workload: Conv2d, config: FirstConfig, slot: str, weight: Weights) -> Weights:
        return convolution.pack_plane_weights(*weight_words(workload, weight, config.blocks))

    def define(self, workload: Conv2d, config: FirstConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return convolution.by_planes(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


@template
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

    def product(self, workload: Conv2d, config: PixelsConfig) -> Product:
        return convolution.pixels_product(workload, config.tile)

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
        reads = math.prod(product.places) * product.block_tiles * product.steps * product.rows * config.pixels
        return replace(effort, flops=effort.flops + each * reads * BLOCK)

    def define(self, workload: Conv2d, config: PixelsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return convolution.by_pixels(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


LEAST_CHANNELS = 16
"""With fewer, the transforms cost more than the multiplications they save."""
LEAST_SAVING = 6_000_000
"""Operations that Winograd must save to be worth its extra rounding error: small layers stay direct."""
LARGEST_WORKSPACE = 2**30
TRANSFORM_FLOPS = 16
"""What transforming one value costs, counted in operations at the device's peak."""
CACHE_SPEEDUP = 8
"""How much less a byte costs from the last cache than from memory, when its wait overlaps with arithmetic."""
STREAMED_PAIRS = 96 * 96
"""Pairs of channels from which on the transformed weights outgrow a core's own cache."""

_WINDOWS = (3, 3, 1, 1), (3, 3, 2, 2), (5, 5, 1, 1)
GPU_SPAN = 6
"""A wider patch would not fit a GPU's registers while it is transformed."""

_SWAPPED = (1, 0, 2, 3, 4, 5)
"""One launch reads the weights block tile by block tile, three launches position by position."""


@dataclass(frozen=True)
class WinogradConfig(TileConfig):
    template = "conv2d_winograd"
    size: int = field(default=2, metadata={"choices": SIZES})
    """Rows and columns of outputs from one patch."""
    fused: bool = False
    """Whether it is one launch, which keeps the transformed patches in local memory."""


@template
class Winograd(Tiled[Conv2d, WinogradConfig]):
    """F(2×2, 3×3) and F(4×4, 3×3): 2.25 and 4 times fewer multiplications, for 1.8 and 4 times the weights.

    At stride 2 they save 1.4 and 1.8 times, and F(2×2, 5×5) 2.8 times.
    """

    config = WinogradConfig
    operators = (Conv2d,)
    needs_constant_weights = True

    def stages(self, config: WinogradConfig) -> tuple[str, ...]:
        return () if config.fused else ("input", "product", "output")

    def declines(self, workload: Conv2d) -> str | None:
        if (*workload.kernel, *workload.stride) not in _WINDOWS or (*workload.dilation, workload.groups) != (1, 1, 1):
            return "it is not 3×3 with stride 1 or 2, or 5×5 with stride 1, with no dilation and no groups"
        if min(workload.weight[:2]) < LEAST_CHANNELS:
            return f"it has fewer than {LEAST_CHANNELS} input or output channels"
        if workload.dtype != "float32":
            return f"the transforms amplify rounding errors beyond what {workload.dtype} can bear"
        return None

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        share = ("shuffle",) if family.gpu else ("direct",)
        return {
            **super().knobs(family),
            "share": share,
            "size": SIZES,
            "repeat": (1,),
            "fused": (False, not family.gpu),
        }

    def most_pixels(self, workload: Conv2d, config: WinogradConfig) -> int:
        return math.prod(winograd.patch_grid(workload, config.size))

    def product(self, workload: Conv2d, config: WinogradConfig) -> Product:
        return winograd.winograd_product(workload, config.size, config.tile)

    def fit(self, workload: Conv2d, config: WinogradConfig) -> WinogradConfig:
        config = dataclasses.replace(config, size=2) if workload.kernel[0] == 5 else config  # More would round badly.
        if config.fused:
            config = dataclasses.replace(config, share="direct", split=1, cache_kb=0, repeat=1)
        return super().fit(workload, config)

    def _workspace(self, workload: Conv2d, config: WinogradConfig) -> int:
        """Bytes of transformed inputs and of products: for all patches, or for one tile if fused."""
        positions, patch_tiles = self.product(workload, config).places
        inputs, outputs = round_up(workload.data[1], BLOCK), round_up(workload.output[1], BLOCK * config.blocks)
        channels = inputs + BLOCK * config.blocks if config.fused else patch_tiles * (inputs + outputs)
        return positions * config.pixels * channels * np.dtype(workload.dtype).itemsize

    def misfit(self, workload: Conv2d, config: WinogradConfig, family: Family) -> str | None:
        if family.gpu and winograd.transforms_of(workload, config.size).span > GPU_SPAN:
            return f"its patches are more than {GPU_SPAN} wide"
        workspace = self._workspace(workload.typical(), config)
        if workspace > (family.local_memory if config.fused else LARGEST_WORKSPACE):
            return f"its transformed patches would take {workspace} bytes of {'local ' * config.fused}memory"
        return super().misfit(workload, config, family)

    def effort(self, workload: Conv2d, config: WinogradConfig) -> Effort:
        effort = super().effort(workload, config)
        positions, patch_tiles = self.product(workload, config).places
        starts = START_FLOPS * (effort.threads - patch_tiles) * config.fused
        channels = sum(round_up(count, BLOCK) for count in workload.weight[:2])
        flops = (
            LEAST_SAVING + effort.flops - starts + TRANSFORM_FLOPS * positions * patch_tiles * config.pixels * channels
        )
        weights = effort.traffic * len(winograd.transforms_of(workload, config.size).weights) ** 2
        if config.fused:
            # Every tile goes through all the weights, which come from a cache at best.
            traffic = weights * (1 + patch_tiles / CACHE_SPEEDUP)
            return Effort(flops, patch_tiles, traffic, effort.registers, refetched(weights, patch_tiles - 1))
        # A workspace is fetched before it is written, written, and read.
        return dataclasses.replace(effort, flops=flops, traffic=weights + 3 * self._workspace(workload, config))

    def pack(self, workload: Conv2d, config: WinogradConfig, slot: str, weight: Weights) -> Weights:
        packed = winograd.transform_weights(
            weight, winograd.transforms_of(workload, config.size).weights, config.blocks
        )
        return packed.transpose(_SWAPPED) if config.fused else packed

    def define(self, workload: Conv2d, config: WinogradConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        weight = inputs[1].transpose(_SWAPPED) if config.fused else inputs[1]
        return winograd.winograd(workload, config.size, config.tile, inputs[0], weight.read, finish)

    def stored_at(self, workload: Conv2d, config: WinogradConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return winograd.output_place(workload, config.size, config.tile, *index)

    def schedule(self, sch: s_tir.Schedule, workload: Conv2d, config: WinogradConfig, family: Family) -> None:
        if config.fused:
            in_one_launch(sch, config, family, streams=math.prod(workload.weight[:2]) >= STREAMED_PAIRS)
        else:
            in_three_launches(sch, family, lambda nest: self.schedule_tiles(sch, nest, workload, config, family))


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
        return not transposed.tiles_exactly(workload)

    def clamps(self, workload: Conv2dTranspose, config: PhasesConfig) -> bool:
        return workload.data[3] % config.pixels != 0

    def product(self, workload: Conv2dTranspose, config: PhasesConfig) -> Product:
        return transposed.phases_product(workload, config.tile)

    def pack(self, workload: Conv2dTranspose, config: PhasesConfig, slot: str, weight: Weights) -> Weights:
        return pack_weights(transposed.as_oihw(workload, weight), config.blocks)

    def define(
        self, workload: Conv2dTranspose, config: PhasesConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return transposed.by_phases(workload, config.tile, inputs[0], inputs[1].read, finish)

    def stored_at(self, workload: Conv2dTranspose, config: PhasesConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return transposed.output_place(workload, *index)

    def schedule(self, sch: s_tir.Schedule, workload: Conv2dTranspose, config: PhasesConfig, family: Family) -> None:
        image, channel_block, row, column, phase, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        pixel_tile, pixel = sch.split(column, [None, config.pixels])
        nest = Nest([image, row, pixel_tile, phase], channel_block, pixel, lane)
        self.schedule_tiles(sch, nest, workload, config, family)


@dataclass(frozen=True)
class LanewiseConfig(WindowConfig):
    template = "conv2d_lanewise"


@template
class Lanewise(Window[Conv2d | Conv2dTranspose, LanewiseConfig]):
    """Depthwise convolution, and any whose groups are too narrow for the lanes to share inputs."""

    config = LanewiseConfig
    operators = (Conv2d, Conv2dTranspose)

    def declines(self, workload: Conv2d | Conv2dTranspose) -> str | None:
        return None if straddles(workload) else "its lanes can share their inputs"

    def pack(self, workload: Conv2d | Conv2dTranspose, config: LanewiseConfig, slot: str, weight: Weights) -> Weights:
        return windows.pack_lane_weights(as_oihw(workload, weight) if isinstance(workload, Conv2dTranspose) else weight)

    def define(
        self, workload: Conv2d | Conv2dTranspose, config: LanewiseConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return windows.lanewise_conv(workload, config.pixels, inputs[0], inputs[1].read, finish, *inputs[2:])
