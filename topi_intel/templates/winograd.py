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
from ..compute.operand import Operand, Weights, round_up
from ..compute.product import Product
from ..target import LANES, Family
from ..workloads import Conv2d
from .base import Effort
from .steps import bind_lanes, launch, place, unroll
from .tiled import Nest, TileConfig, Tiled

LEAST_CHANNELS = 32
"""With fewer, the transforms cost more than the multiplications they save."""


@dataclass(frozen=True)
class WinogradConfig(TileConfig):
    template = "conv2d_winograd"
    size: int = field(default=2, metadata={"choices": tuple(winograd.POINTS)})
    """Rows and columns of outputs from one patch."""


class Winograd(Tiled[Conv2d, WinogradConfig]):
    """F(2×2, 3×3) and F(4×4, 3×3): 2.25 and 4 times fewer multiplications, for 1.8 and 4 times the weights."""

    config = WinogradConfig
    operators = (Conv2d,)
    stages = ("input", "product", "output")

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
        return {**super().knobs(family), "share": share, "size": tuple(winograd.POINTS)}

    def most_pixels(self, workload: Conv2d, config: WinogradConfig) -> int:
        return math.prod(winograd.patch_grid(workload, config.size))

    def product(self, workload: Conv2d, config: WinogradConfig) -> Product:
        return winograd.winograd_product(workload, config.size, config.tile)

    def _workspace(self, workload: Conv2d, config: WinogradConfig) -> int:
        """Elements of the transformed input and of the products."""
        channels = sum(round_up(count, LANES * config.blocks) for count in workload.weight[:2])
        return math.prod(self.product(workload, config).places) * config.pixels * channels

    def misfit(self, workload: Conv2d, config: WinogradConfig, family: Family) -> str | None:
        if self._workspace(workload, config) >= 2**28:
            return "its workspaces would pass 1 GiB"
        return super().misfit(workload, config, family)

    def effort(self, workload: Conv2d, config: WinogradConfig) -> Effort:
        effort = super().effort(workload, config)
        workspace = self._workspace(workload, config) * np.dtype(workload.dtype).itemsize
        return dataclasses.replace(effort, traffic=effort.traffic * (config.size + 2) ** 2 + 2 * workspace)

    def pack_weights(self, workload: Conv2d, config: WinogradConfig, weight: Weights) -> Weights:
        return winograd.transform_weights(weight, config.size, config.blocks)

    def define(self, workload: Conv2d, config: WinogradConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return winograd.winograd(workload, config.size, config.tile, inputs[0], inputs[1].read, finish)

    def schedule(self, sch: s_tir.Schedule, workload: Conv2d, config: WinogradConfig, family: Family) -> None:
        image, channel_block, row, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        patch_row, y = sch.split(row, [None, config.size])
        patch_column, x = sch.split(column, [None, config.size])
        _transform(sch, [image, channel_block, patch_row, patch_column], lane, [y, x], "narrowed", "fetched")

        patch_tile, channel_block, position, pixel, lane = sch.get_loops(sch.get_sblock("products"))
        self.schedule_tiles(sch, Nest([patch_tile], channel_block, pixel, lane, [position]), workload, config, family)

        patch_tile, y, x, step, pixel, lane = sch.get_loops(sch.get_sblock("transformed"))
        _transform(sch, [patch_tile, step, pixel], lane, [x, y], "across", "patch")


def _transform(sch: s_tir.Schedule, patches: list[Any], lane: Any, inner: list[Any], rows: str, loads: str) -> None:
    """A sub-group transforms one patch of one channel block in registers: each row as it loads, then the columns."""
    sch.reorder(*patches, lane, *inner)
    *_, y, x, _ = place(sch, sch.get_sblock(rows), lane)
    *_, loaded, _ = place(sch, sch.get_sblock(loads), y)
    unroll(sch, *inner, y, x, loaded)
    bind_lanes(sch, lane)
    launch(sch, patches)
