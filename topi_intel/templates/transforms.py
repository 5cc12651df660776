"""The schedules of a product between two transforms: in three launches, or in one."""

from __future__ import annotations

from collections.abc import Callable

from tvm import s_tir

from ..compute.layout import OUTPUT
from ..target import Family
from .steps import Loop, bind_lanes, launch, place, unroll
from .tiled import Nest, TileConfig, multiply

PREFETCH_AHEAD = 4096
"""Weights: a few microseconds of arithmetic, which covers the wait for memory."""


def in_one_launch(sch: s_tir.Schedule, config: TileConfig, family: Family, streams: bool) -> None:
    """A sub-group transforms a tile of patches, then multiplies and transforms back for each block tile in turn."""
    patch_tile, channel_block, pixel, y, x, lane = sch.get_loops(sch.get_sblock(OUTPUT))
    block_tile, block = sch.split(channel_block, [None, config.blocks])
    _transform(sch, family, [block, pixel, lane, y, x], "narrowed", "fetched")

    _, block, position, pixel, lane = place(sch, sch.get_sblock("products"), block_tile, "shared")
    sch.reorder(position, lane, block, pixel)
    prefetch = (PREFETCH_AHEAD, 1) if streams and not family.gpu else None
    reductions = multiply(sch, position, config, family, prefetch=prefetch)
    unroll(sch, block, pixel)
    bind_lanes(sch, lane)

    _, y, x, step, pixel, lane = place(sch, sch.get_sblock("transformed"), patch_tile, "shared")
    _transform(sch, family, [step, pixel, lane, y, x], "across", "patch")
    launch(sch, [patch_tile])
    for reduction, loop in reductions:
        sch.decompose_reduction(reduction, loop)


def _transform(sch: s_tir.Schedule, family: Family, loops: list[Loop], rows: str, loads: str) -> None:
    """A sub-group transforms one patch of one channel block: each row as it loads, then the columns.

    `loops` are those over patches, then the lane, a patch's rows and its columns. A GPU keeps the patch in registers.
    It does not fit a CPU's, where loops over rows and columns run as fast, and compile in half the time.
    """
    *patches, lane, row, column = loops
    sch.reorder(*patches, lane, column, row)
    *_, y, x, _ = place(sch, sch.get_sblock(rows), lane)
    *_, loaded, _ = place(sch, sch.get_sblock(loads), y)
    unroll(sch, row, x, loaded, *[column, y] * family.gpu)
    bind_lanes(sch, lane)


def in_three_launches(sch: s_tir.Schedule, family: Family, tiles: Callable[[Nest], None]) -> None:
    """The transforms go through memory, and `tiles` schedules the product between them."""
    *patches, y, x, lane = sch.get_loops(sch.get_sblock(OUTPUT))
    _transform(sch, family, [*patches, lane, y, x], "narrowed", "fetched")
    launch(sch, patches)

    patch_tile, channel_block, position, pixel, lane = sch.get_loops(sch.get_sblock("products"))
    tiles(Nest([patch_tile], channel_block, pixel, lane, [position]))

    patch_tile, y, x, step, pixel, lane = sch.get_loops(sch.get_sblock("transformed"))
    _transform(sch, family, [patch_tile, step, pixel, lane, y, x], "across", "patch")
    launch(sch, [patch_tile, step, pixel])
