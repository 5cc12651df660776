"""Depthwise convolution and pooling: lanes share nothing, and each slides its own window along a row."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import s_tir, te

from ..compute import windows
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import Operand, Weights, ceil_div, packed_shape
from ..compute.product import largest_divisor
from ..compute.transposed import as_oihw
from ..target import LANES, Family
from ..workloads import Conv2d, Conv2dTranspose, Pool2d
from .base import Config, Effort, Template
from .conv2d import straddles
from .steps import bind_lanes, launch, place, unroll
from .tiled import GPU_SPARE

LONGEST_LINE = 40
"""A longer line would not stay in registers, so its inputs are read where they are used."""


@dataclass(frozen=True)
class WindowConfig(Config):
    """Knobs of a sliding window."""

    pixels: int = 1
    """Columns in a tile."""
    repeat: int = 1
    """Tiles that a sub-group does in turn."""


@dataclass(frozen=True)
class LanewiseConfig(WindowConfig):
    template = "conv2d_lanewise"


@dataclass(frozen=True)
class PoolConfig(WindowConfig):
    template = "pool2d"


V = TypeVar("V", bound=windows.Windowed)
K = TypeVar("K", bound=WindowConfig)


def _tiles(workload: windows.Windowed, pixels: int) -> int:
    batch, blocks, height, width, _ = packed_shape(workload.output)
    return batch * blocks * height * ceil_div(width, pixels)


class _Window(Template[V, K]):
    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(pixels=(1, 2, 3, 4, 5, 6, 7, 8, 14), repeat=(1,) if family.gpu else (8, 32, 128))

    def fit(self, workload: V, config: K) -> K:
        pixels = min(config.pixels, workload.output[3])
        return dataclasses.replace(
            config, pixels=pixels, repeat=largest_divisor(_tiles(workload, pixels), config.repeat)
        )

    def misfit(self, workload: V, config: K, family: Family) -> str | None:
        # A CPU takes the line as memory operands, so there only the sums need registers.
        registers = self.effort(workload, config).registers + GPU_SPARE if family.gpu else config.pixels + 1
        if registers > family.registers:
            return f"it needs {registers:g} registers a lane, and {family.name} has {family.registers}"
        return None

    def effort(self, workload: V, config: K) -> Effort:
        tiles, line = _tiles(workload, config.pixels), windows.line_length(workload, config.pixels)
        flops = 2 * tiles * config.pixels * LANES * math.prod(workload.kernel)
        return Effort(flops, tiles // config.repeat, registers=config.pixels + (line if line <= LONGEST_LINE else 1))

    def schedule(self, sch: s_tir.Schedule, workload: V, config: K, family: Family) -> None:
        *places, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        column_tile, store = sch.split(column, [None, config.pixels])
        sch.reorder(lane, store)

        sums, line = sch.get_sblock("sums"), sch.get_sblock("line")
        *_, pixel, _, step, kernel_row, tap = place(sch, sums, lane)
        sch.reorder(step, kernel_row, tap, pixel)
        if windows.line_length(workload, config.pixels) <= LONGEST_LINE:
            unroll(sch, place(sch, line, kernel_row)[-2], tap)
        else:
            sch.compute_inline(line)
        if math.prod(workload.kernel) <= 9:
            unroll(sch, kernel_row)

        unroll(sch, pixel, store)
        bind_lanes(sch, lane)
        launch(sch, [*places, column_tile], config.repeat)
        sch.decompose_reduction(sums, step)


class Lanewise(_Window[Conv2d | Conv2dTranspose, LanewiseConfig]):
    """Depthwise convolution, and any whose groups are too narrow for the lanes to share inputs."""

    config = LanewiseConfig
    operators = (Conv2d, Conv2dTranspose)

    def declines(self, workload: Conv2d | Conv2dTranspose) -> str | None:
        return None if straddles(workload) else "its lanes can share their inputs"

    def pack_weights(self, workload: Conv2d | Conv2dTranspose, config: LanewiseConfig, weight: Weights) -> Weights:
        return windows.pack_lane_weights(as_oihw(workload, weight) if isinstance(workload, Conv2dTranspose) else weight)

    def define(
        self, workload: Conv2d | Conv2dTranspose, config: LanewiseConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return windows.lanewise_conv(workload, config.pixels, inputs[0], inputs[1].read, finish, *inputs[2:])


class Pool(_Window[Pool2d, PoolConfig]):
    """Max and average pooling."""

    config = PoolConfig
    operators = (Pool2d,)

    def define(self, workload: Pool2d, config: PoolConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return windows.pool2d(workload, config.pixels, inputs[0], finish)
