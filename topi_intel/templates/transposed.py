"""Transposed convolution, a phase of the stride at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import s_tir, te

from ..compute import transposed
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import Expr, Operand, Weights, ceil_div
from ..compute.product import Product, pack_weights
from ..target import Family
from ..workloads import Conv2dTranspose
from .conv2d import straddles
from .tiled import Nest, TileConfig, Tiled


@dataclass(frozen=True)
class PhasesConfig(TileConfig):
    template = "conv2d_phases"


class Phases(Tiled[Conv2dTranspose, PhasesConfig]):
    """A tile is columns of one row that lie a stride apart, and so use the same taps."""

    config = PhasesConfig
    operators = (Conv2dTranspose,)

    def declines(self, workload: Conv2dTranspose) -> str | None:
        return straddles(workload)

    def most_pixels(self, workload: Conv2dTranspose, config: PhasesConfig) -> int:
        return ceil_div(workload.output[3], workload.stride[1])

    def guarded(self, workload: Conv2dTranspose) -> bool:
        return True

    def product(self, workload: Conv2dTranspose, config: PhasesConfig) -> Product:
        return transposed.phases_product(workload, config.tile)

    def pack_weights(self, workload: Conv2dTranspose, config: PhasesConfig, weight: Weights) -> Weights:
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
