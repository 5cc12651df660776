"""Winograd convolution: the input transform, a tiled product for each position, the output transform."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import s_tir, te

from ..compute import winograd
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import Expr, Operand, Weights, round_up
from ..compute.product import Product
from ..lowering.prefetch import PREFETCH
from ..target import LANES, Family
from ..workloads import Conv2d
from .base import Effort
from .steps import bind_lanes, launch, place, unroll
from .tiled import Nest, TileConfig, Tiled, multiply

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
PREFETCH_AHEAD = 4096
"""Weights: a few microseconds of arithmetic, which covers the wait for memory."""

_SWAPPED = (1, 0, 2, 3, 4, 5)
"""One launch reads the weights block tile by block tile, three launches position by position."""


@dataclass(frozen=True)
class WinogradConfig(TileConfig):
    template = "conv2d_winograd"
    size: int = field(default=2, metadata={"choices": tuple(winograd.POINTS)})
    """Rows and columns of outputs from one patch."""
    fused: bool = False
    """Whether it is one launch, which keeps the transformed patches in local memory."""


class Winograd(Tiled[Conv2d, WinogradConfig]):
    """F(2×2, 3×3) and F(4×4, 3×3): 2.25 and 4 times fewer multiplications, for 1.8 and 4 times the weights."""

    config = WinogradConfig
    operators = (Conv2d,)

    def stages(self, config: WinogradConfig) -> tuple[str, ...]:
        return () if config.fused else ("input", "product", "output")

    def declines(self, workload: Conv2d) -> str | None:
        if (workload.kernel, workload.stride, workload.dilation, workload.groups) != ((3, 3), (1, 1), (1, 1), 1):
            return "it is not 3×3 with stride 1, no dilation and no groups"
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
            "size": tuple(winograd.POINTS),
            "fused": (False, not family.gpu),
        }

    def most_pixels(self, workload: Conv2d, config: WinogradConfig) -> int:
        return math.prod(winograd.patch_grid(workload, config.size))

    def product(self, workload: Conv2d, config: WinogradConfig) -> Product:
        return winograd.winograd_product(workload, config.size, config.tile)

    def fit(self, workload: Conv2d, config: WinogradConfig) -> WinogradConfig:
        if config.fused:
            config = dataclasses.replace(config, share="direct", split=1, cache_kb=0)
        return super().fit(workload, config)

    def _workspace(self, workload: Conv2d, config: WinogradConfig) -> int:
        """Bytes of transformed inputs and of products: for all patches, or for one tile if fused."""
        positions, patch_tiles = self.product(workload, config).places
        inputs, outputs = round_up(workload.data[1], LANES), round_up(workload.output[1], LANES * config.blocks)
        channels = inputs + LANES * config.blocks if config.fused else patch_tiles * (inputs + outputs)
        return positions * config.pixels * channels * np.dtype(workload.dtype).itemsize

    def misfit(self, workload: Conv2d, config: WinogradConfig, family: Family) -> str | None:
        workspace = self._workspace(workload, config)
        if workspace > (family.local_memory if config.fused else LARGEST_WORKSPACE):
            return f"its transformed patches would take {workspace} bytes of {'local ' * config.fused}memory"
        return super().misfit(workload, config, family)

    def effort(self, workload: Conv2d, config: WinogradConfig) -> Effort:
        effort = super().effort(workload, config)
        positions, patch_tiles = self.product(workload, config).places
        channels = sum(round_up(count, LANES) for count in workload.weight[:2])
        flops = LEAST_SAVING + effort.flops + TRANSFORM_FLOPS * positions * patch_tiles * config.pixels * channels
        weights = effort.traffic * positions
        if config.fused:
            # Every tile goes through all the weights, which come from a cache at best.
            return Effort(flops, patch_tiles, weights * (1 + patch_tiles / CACHE_SPEEDUP), effort.registers)
        # A workspace is fetched before it is written, written, and read.
        return dataclasses.replace(effort, flops=flops, traffic=weights + 3 * self._workspace(workload, config))

    def pack_weights(self, workload: Conv2d, config: WinogradConfig, weight: Weights) -> Weights:
        packed = winograd.transform_weights(weight, config.size, config.blocks)
        return packed.transpose(_SWAPPED) if config.fused else packed

    def define(self, workload: Conv2d, config: WinogradConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        weight = inputs[1].transpose(_SWAPPED) if config.fused else inputs[1]
        return winograd.winograd(workload, config.size, config.tile, inputs[0], weight.read, finish)

    def stored_at(self, workload: Conv2d, config: WinogradConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return winograd.output_place(workload, config.size, config.tile, *index)

    def schedule(self, sch: s_tir.Schedule, workload: Conv2d, config: WinogradConfig, family: Family) -> None:
        if config.fused:
            _in_one_launch(sch, config, family, streams=math.prod(workload.weight[:2]) >= STREAMED_PAIRS)
            return
        *patches, y, x, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        _transform(sch, patches, lane, [y, x], "narrowed", "fetched")
        launch(sch, patches)

        patch_tile, channel_block, position, pixel, lane = sch.get_loops(sch.get_sblock("products"))
        self.schedule_tiles(sch, Nest([patch_tile], channel_block, pixel, lane, [position]), workload, config, family)

        patch_tile, y, x, step, pixel, lane = sch.get_loops(sch.get_sblock("transformed"))
        _transform(sch, [patch_tile, step, pixel], lane, [x, y], "across", "patch")
        launch(sch, [patch_tile, step, pixel])


def _in_one_launch(sch: s_tir.Schedule, config: WinogradConfig, family: Family, streams: bool) -> None:
    """A sub-group transforms a tile of patches, then multiplies and transforms back for each block tile in turn."""
    patch_tile, channel_block, pixel, y, x, lane = sch.get_loops(sch.get_sblock(OUTPUT))
    block_tile, block = sch.split(channel_block, [None, config.blocks])
    _transform(sch, [block, pixel], lane, [y, x], "narrowed", "fetched")

    _, block, position, pixel, lane = place(sch, sch.get_sblock("products"), block_tile, "shared")
    sch.reorder(position, lane, block, pixel)
    reductions = multiply(sch, position, config, family)
    if streams and not family.gpu:
        sch.annotate(reductions[0][1], PREFETCH, [PREFETCH_AHEAD, 1])
    unroll(sch, block, pixel)
    bind_lanes(sch, lane)

    _, y, x, step, pixel, lane = place(sch, sch.get_sblock("transformed"), patch_tile, "shared")
    _transform(sch, [step, pixel], lane, [x, y], "across", "patch")
    launch(sch, [patch_tile])
    for reduction, loop in reductions:
        sch.decompose_reduction(reduction, loop)


def _transform(sch: s_tir.Schedule, patches: list[Any], lane: Any, inner: list[Any], rows: str, loads: str) -> None:
    """A sub-group transforms one patch of one channel block in registers: each row as it loads, then the columns."""
    sch.reorder(*patches, lane, *inner)
    *_, y, x, _ = place(sch, sch.get_sblock(rows), lane)
    *_, loaded, _ = place(sch, sch.get_sblock(loads), y)
    unroll(sch, *inner, y, x, loaded)
    bind_lanes(sch, lane)
