"""Winograd's F(m×m, r×r): transform patches of the input, multiply a matrix for each position, transform back.

For m² outputs and a pair of channels, the direct sum takes m² r² multiplications. A patch takes one for each of its
inputs: (m + r - 1)², or (2 m + 1)² for 3×3 at stride 2.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import s_tir, te, tirx

from ...target import Family
from ...workloads import Conv2d
from ..base import Effort
from ..gemm.simd import START_FLOPS, Nest, SimdProduct, SimdTile, TileConfig, Tiled, multiply, refetched
from ..gemm.tiling import block_depth
from ..gemm.weights import pack_weights
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, choose, round_up, unravel
from ..output import OUTPUT, Finish, tiled_output
from ..steps import Loop, bind_lanes, compute_at, launch, unroll
from .direct import read_input
from .toom_cook import SIZES, Transforms, transforms


def transforms_of(conv: Conv2d, size: int) -> Transforms:
    """Those of both axes."""
    return transforms(size, conv.kernel[0], conv.stride[0])


def patch_grid(conv: Conv2d, size: int) -> tuple[int, int, int]:
    """Images, rows and columns of patches."""
    batch, _, height, width = conv.output
    return batch, ceil_div(height, size), ceil_div(width, size)


def winograd_product(conv: Conv2d, size: int, tile: SimdTile) -> SimdProduct:
    """For each position in the patch, a tile is consecutive patches, across rows and images."""
    steps, depth = block_depth(conv.data[1])
    grid = (transforms_of(conv, size).span ** 2, ceil_div(math.prod(patch_grid(conv, size)), tile.pixels))
    return tile.product(conv, grid, steps=steps, depth=depth, line=(tile.pixels - 1) * BLOCK + depth)


_PIECE = 512
"""Filters that are transformed together: few enough for the cache, and for BLAS to start no threads."""


def transform_weights(weight: Weights, matrix: np.ndarray, blocks: int) -> Weights:
    """OIHW as (position, block tile, step, k, block, lane)."""
    span, count = matrix.shape
    packed: Any = pack_weights(weight, blocks).transpose((2, 3, 0, 1, 4, 5, 6))
    shape = (span * span, *packed.shape[2:])
    both = np.kron(matrix, matrix)
    if isinstance(weight, np.ndarray):
        taps = packed.reshape(count**2, -1)
        result = np.empty((len(both), taps.shape[1]), weight.dtype)
        for start in range(0, taps.shape[1], _PIECE):
            result[:, start : start + _PIECE] = both @ taps[:, start : start + _PIECE].astype("float64")
        return result.reshape(shape)

    def element(position: Expr, *index: Expr) -> Expr:
        def factor(row: Expr, tap: int) -> Expr:
            return choose(row, [tirx.const(float(value), "float32") for value in matrix[:, tap]])

        terms = (
            factor(position // span, y) * factor(position % span, x) * packed.read(y, x, *index).astype("float32")
            for y, x in np.ndindex(count, count)
        )
        return functools.reduce(operator.add, terms).astype(weight.dtype)

    return Operand(shape, weight.dtype, element, shape)


def _transform_input(conv: Conv2d, size: int, product: SimdProduct, data: Operand) -> te.Tensor:
    own, apart = transforms_of(conv, size), size * conv.stride[0]
    span, grid, pixels = own.span, patch_grid(conv, size), product.pixels
    outer = (product.grid[1], product.steps, pixels)

    def patch(patch_tile: Expr, step: Expr, pixel: Expr, y: Expr, x: Expr, lane: Expr) -> Expr:
        # Patches that only fill up the last tile lie in an image past the batch, and read zeros.
        image, row, column = unravel(patch_tile * pixels + pixel, grid)
        value = read_input(conv, data, image, 0, step * BLOCK + lane, row * apart + y, column * apart + x)
        return value.astype("float32")

    patches = te.compute((*outer, span, span, BLOCK), patch, name="patch")
    across = te.compute(
        patches.shape,
        lambda *i: choose(i[4], own.forwards([patches(*i[:4], x, i[5]) for x in range(span)])),
        name="across",
    )

    def down(patch_tile: Expr, y: Expr, x: Expr, step: Expr, pixel: Expr, lane: Expr) -> Expr:
        column = [across(patch_tile, step, pixel, row, x, lane) for row in range(span)]
        return choose(y, own.forwards(column)).astype(data.dtype)

    return te.compute((outer[0], span, span, *outer[1:], BLOCK), down, name="transformed")


def output_coordinates(conv: Conv2d, size: int, tile: SimdTile, *index: Expr) -> list[Expr]:
    """Packed coordinates, from a patch's tile, channel block and number in the tile, and a position in it."""
    patch_tile, block, pixel, y, x, lane = index
    image, row, column = unravel(patch_tile * tile.pixels + pixel, patch_grid(conv, size))
    return [image, block, row * size + y, column * size + x, lane]


def winograd(
    conv: Conv2d, size: int, tile: SimdTile, data: Operand, weight: Callable[..., Expr], finish: Finish
) -> te.Tensor:
    """The convolution, with `weight(position, block_tile, step, k, block, lane)` already transformed."""
    own, product = transforms_of(conv, size), winograd_product(conv, size, tile)
    span, distinct = own.span, len(own.weights)
    transformed = _transform_input(conv, size, product, data)

    def line(tile_index: Sequence[Expr], _group: Expr, step: Expr, _row: Expr, at: Expr) -> Expr:
        position, patch_tile = tile_index
        return transformed(patch_tile, position // span, position % span, step, at // BLOCK, at % BLOCK)

    def matrix(position: Expr) -> Expr:
        if distinct == span:
            return position
        return tirx.min(position // span, distinct - 1) * distinct + tirx.min(position % span, distinct - 1)

    result = product.define(
        line,
        pick=lambda pixel, _, k: pixel * BLOCK + k,
        weight=lambda tile_index, block_tile, step, _, __, *rest: weight(
            matrix(tile_index[0]), block_tile, step, *rest
        ),
    )
    blocks = round_up(ceil_div(conv.output[1], BLOCK), tile.blocks)
    products = te.compute(
        (product.grid[1], blocks, span * span, tile.pixels, BLOCK),
        lambda patch_tile, block, position, pixel, lane: result((position, patch_tile), block, pixel, lane),
        name="products",
    )

    outer = (product.grid[1], blocks, tile.pixels)

    def fetch(patch_tile: Expr, block: Expr, pixel: Expr, y: Expr, x: Expr, lane: Expr) -> Expr:
        return products(patch_tile, block, y * span + x, pixel, lane).astype("float32")

    fetched = te.compute((*outer, span, span, BLOCK), fetch, name="fetched")
    half_transformed = te.compute(
        (*outer, span, size, BLOCK),
        lambda *i: choose(i[4], own.backwards([fetched(*i[:4], x, i[5]) for x in range(span)])),
        name="half_transformed",
    )

    def value(*index: Expr) -> Expr:
        *patch, y, x, lane = index
        column = [half_transformed(*patch, row, x, lane) for row in range(span)]
        return choose(y, own.backwards(column)).astype(data.dtype)

    coordinates = functools.partial(output_coordinates, conv, size, tile)
    return tiled_output((*outer, size, size, BLOCK), conv.output[1], coordinates, value, finish)


PREFETCH_AHEAD = 4096
"""Weights: a few microseconds of arithmetic, which covers the wait for memory."""


def in_one_launch(sch: s_tir.Schedule, config: TileConfig, family: Family, streams: bool) -> None:
    """A sub-group transforms a tile of patches, then multiplies and transforms back for each block tile in turn."""
    patch_tile, channel_block, pixel, y, x, lane = sch.get_loops(sch.get_sblock(OUTPUT))
    block_tile, block = sch.split(channel_block, [None, config.blocks])
    _transform(sch, family, [block, pixel, lane, y, x], "half_transformed", "fetched")

    _, block, position, pixel, lane = compute_at(sch, sch.get_sblock("products"), block_tile, "shared")
    sch.reorder(position, lane, block, pixel)
    prefetch = (PREFETCH_AHEAD, 1) if streams and not family.gpu else None
    reductions = multiply(sch, position, config, family, prefetch=prefetch)
    unroll(sch, block, pixel)
    bind_lanes(sch, lane)

    _, y, x, step, pixel, lane = compute_at(sch, sch.get_sblock("transformed"), patch_tile, "shared")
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
    *_, y, x, _ = compute_at(sch, sch.get_sblock(rows), lane)
    *_, loaded, _ = compute_at(sch, sch.get_sblock(loads), y)
    unroll(sch, row, x, loaded, *[column, y] * family.gpu)
    bind_lanes(sch, lane)


def in_three_launches(sch: s_tir.Schedule, family: Family, tiles: Callable[[Nest], None]) -> None:
    """The transforms go through memory, and `tiles` schedules the product between them."""
    *patches, y, x, lane = sch.get_loops(sch.get_sblock(OUTPUT))
    _transform(sch, family, [*patches, lane, y, x], "half_transformed", "fetched")
    launch(sch, patches)

    patch_tile, channel_block, position, pixel, lane = sch.get_loops(sch.get_sblock("products"))
    tiles(Nest([patch_tile], channel_block, pixel, lane, [position]))

    patch_tile, y, x, step, pixel, lane = sch.get_loops(sch.get_sblock("transformed"))
    _transform(sch, family, [patch_tile, step, pixel, lane, y, x], "across", "patch")
    launch(sch, [patch_tile, step, pixel])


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
        share = ("direct",) if not family.gpu else ("shuffle",) if family.sub_groups else ("shuffle", "line")
        return {
            **super().knobs(family),
            "share": share,
            "size": SIZES,
            "repeat": (1,),
            "fused": (False, not family.gpu),
        }

    def most_pixels(self, workload: Conv2d, config: WinogradConfig) -> int:
        return math.prod(patch_grid(workload, config.size))

    def product(self, workload: Conv2d, config: WinogradConfig) -> SimdProduct:
        return winograd_product(workload, config.size, config.tile)

    def fit(self, workload: Conv2d, config: WinogradConfig) -> WinogradConfig:
        config = dataclasses.replace(config, size=2) if workload.kernel[0] == 5 else config  # More would round badly.
        if config.fused:
            config = dataclasses.replace(config, share="direct", split=1, cache_kb=0, repeat=1)
        return super().fit(workload, config)

    def _workspace(self, workload: Conv2d, config: WinogradConfig) -> int:
        """Bytes of transformed inputs and of products: for all patches, or for one tile if fused."""
        positions, patch_tiles = self.product(workload, config).grid
        inputs, outputs = round_up(workload.data[1], BLOCK), round_up(workload.output[1], BLOCK * config.blocks)
        channels = inputs + BLOCK * config.blocks if config.fused else patch_tiles * (inputs + outputs)
        return positions * config.pixels * channels * np.dtype(workload.dtype).itemsize

    def misfit(self, workload: Conv2d, config: WinogradConfig, family: Family) -> str | None:
        if family.gpu and transforms_of(workload, config.size).span > GPU_SPAN:
            return f"its patches are more than {GPU_SPAN} wide"
        workspace = self._workspace(workload.typical(), config)
        if workspace > (family.local_memory if config.fused else LARGEST_WORKSPACE):
            return f"its transformed patches would take {workspace} bytes of {'local ' * config.fused}memory"
        return super().misfit(workload, config, family)

    def effort(self, workload: Conv2d, config: WinogradConfig) -> Effort:
        effort = super().effort(workload, config)
        positions, patch_tiles = self.product(workload, config).grid
        starts = START_FLOPS * (effort.threads - patch_tiles) * config.fused
        channels = sum(round_up(count, BLOCK) for count in workload.weight[:2])
        flops = (
            LEAST_SAVING + effort.flops - starts + TRANSFORM_FLOPS * positions * patch_tiles * config.pixels * channels
        )
        weights = effort.traffic * len(transforms_of(workload, config.size).weights) ** 2
        if config.fused:
            # Every tile goes through all the weights, which come from a cache at best.
            traffic = weights * (1 + patch_tiles / CACHE_SPEEDUP)
            return Effort(flops, patch_tiles, traffic, effort.registers, refetched(weights, patch_tiles - 1))
        # A workspace is fetched before it is written, written, and read.
        return dataclasses.replace(effort, flops=flops, traffic=weights + 3 * self._workspace(workload, config))

    def pack(self, workload: Conv2d, config: WinogradConfig, slot: str, weight: Weights) -> Weights:
        packed = transform_weights(weight, transforms_of(workload, config.size).weights, config.blocks)
        return packed.transpose(_SWAPPED) if config.fused else packed

    def define(self, workload: Conv2d, config: WinogradConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        weight = inputs[1].transpose(_SWAPPED) if config.fused else inputs[1]
        return winograd(workload, config.size, config.tile, inputs[0], weight.read, finish)

    def stored_at(self, workload: Conv2d, config: WinogradConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return output_coordinates(workload, config.size, config.tile, *index)

    def schedule(self, sch: s_tir.Schedule, workload: Conv2d, config: WinogradConfig, family: Family) -> None:
        if config.fused:
            in_one_launch(sch, config, family, streams=math.prod(workload.weight[:2]) >= STREAMED_PAIRS)
        else:
            in_three_launches(sch, family, lambda nest: self.schedule_tiles(sch, nest, workload, config, family))
