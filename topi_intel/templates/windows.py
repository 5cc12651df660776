"""The sliding window of depthwise convolution and pooling: lanes share nothing, and each slides along a row."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from tvm import s_tir

from ..compute import windows
from ..compute.layout import OUTPUT
from ..compute.operand import BLOCK, ceil_div, packed_shape
from ..sizes import capped
from ..target import Family
from .base import Config, Effort, Template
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


V = TypeVar("V", bound=windows.Windowed)
K = TypeVar("K", bound=WindowConfig)


def _tiles(workload: windows.Windowed, pixels: int) -> int:
    batch, blocks, height, width, _ = packed_shape(workload.output)
    return batch * blocks * height * ceil_div(width, pixels)


class Window(Template[V, K]):
    """Base of the templates whose lanes each slide a window."""

    packed = True
    takes_open_sizes = True

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(pixels=(1, 2, 3, 4, 5, 6, 7, 8, 14), repeat=(1,) if family.gpu else (8, 32, 128))

    def fit(self, workload: V, config: K) -> K:
        pixels = capped(config.pixels, workload.output[3])
        return dataclasses.replace(config, pixels=pixels, repeat=capped(config.repeat, _tiles(workload, pixels)))

    def misfit(self, workload: V, config: K, family: Family) -> str | None:
        # A CPU takes the line as memory operands, so there only the sums need registers.
        registers = (
            self.effort(cast(V, workload.typical()), config).registers + GPU_SPARE if family.gpu else config.pixels + 1
        )
        if registers > family.registers:
            return f"it needs {registers:g} registers a lane, and {family.name} has {family.registers}"
        return None

    def effort(self, workload: V, config: K) -> Effort:
        tiles, line = _tiles(workload, config.pixels), windows.line_length(workload, config.pixels)
        flops = 2 * tiles * config.pixels * BLOCK * math.prod(windows.walked(workload))
        return Effort(
            flops, ceil_div(tiles, config.repeat), registers=config.pixels + (line if line <= LONGEST_LINE else 1)
        )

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
        if math.prod(windows.walked(workload)) <= 9:
            unroll(sch, kernel_row)

        unroll(sch, pixel, store)
        bind_lanes(sch, lane)
        launch(sch, [*places, column_tile], config.repeat)
        sch.decompose_reduction(sums, step)
