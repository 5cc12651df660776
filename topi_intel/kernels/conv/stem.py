"""A first layer at stride 2 and the max pool after it, in one kernel, for the CPU runtime.

The four phases of the picture make it a convolution at stride 1, of four times the channels and half the taps each way.
Winograd's F(4×4, r×r) does that. A work-group is one sub-group. It makes rows of Winograd's patches into a ring in
local memory, and pools each row of the result as soon as the ring holds its window.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ...shapes.sizes import capped, is_open
from ...shapes.symbolic import expression
from ...target import Family
from ...workloads import PooledConv2d
from ..arithmetic import larger
from ..base import Config, Effort
from ..composite import Chain, Fused
from ..gemm.register_tile import RegisterTile, each_sum, multiply
from ..gemm.simd import START_FLOPS
from ..imperative import Array, Routine
from ..matching import template
from ..operand import BLOCK, Expr, Weights, ceil_div, choose, round_up, unravel, zero_padded
from .match import is_first_layer
from .toom_cook import Transforms, transforms
from .winograd import LEAST_SAVING, transform_weights

SIZE = 4
"""Outputs along each side of one of Winograd's patches."""
_APART = 2 * SIZE
"""Columns of the picture from one patch to the next."""
_BEFORE = _APART - 2
"""How far to the left of its own column a lane reads for the transform across."""
_TRANSFORM_OPERATIONS = 5
"""For each value that a transform takes or gives, with its load or its store."""


@dataclass(frozen=True)
class StemConfig(Config):
    template = "pooled_conv2d"
    rows: int = 1
    """Rows of the pooled result that a work-group makes."""
    columns: int = 1
    """Its columns."""
    blocks: int = 1
    """Blocks of 16 output channels in a tile."""
    pixels: int = 1
    """Winograd's patches in a tile."""

    @property
    def tile(self) -> RegisterTile:
        return RegisterTile(self.pixels, self.blocks)


def _transforms(stem: PooledConv2d) -> Transforms:
    return transforms(SIZE, ceil_div(max(stem.weight[2:]), 2))


class _Extents:
    """Those of a work-group's share."""

    def __init__(self, stem: PooledConv2d, config: StemConfig) -> None:
        self.span, self.planes = _transforms(stem).span, 2 * stem.data[1]
        self.block_tiles = ceil_div(stem.weight[0], config.blocks * BLOCK)
        self.grid = stem.data[0], ceil_div(stem.output[2], config.rows), ceil_div(stem.output[3], config.columns)
        shares = zip((config.rows, config.columns), stem.pool_stride, stem.pool, strict=True)
        self.height, self.width = ((count - 1) * stride + taps for count, stride, taps in shares)
        """Of the convolution's result and its padding."""
        self.tiles = ceil_div(capped(self.width, stem.part("weight").output[3]), SIZE * config.pixels)
        """The most in a row."""
        self.ring = SIZE + stem.pool[0] - 1
        self.pitch = max(self.width, stem.pool_padding[1] + self.tiles * SIZE * config.pixels)
        self.line = round_up(_APART * config.pixels, BLOCK)
        """Columns of the picture under a tile."""
        self.reach = round_up(_BEFORE + self.line + 2 * (self.span - 1), BLOCK)
        """Those that its transform reads."""
        self.passes = ceil_div(self.span, SIZE)
        self.arrays = {
            "down": self.planes * self.span * self.reach,
            "transformed": self.span * self.passes * self.planes * self.line,
            "products": config.blocks * config.pixels * self.span**2 * BLOCK,
            "ring": self.block_tiles * config.blocks * self.ring * self.pitch * BLOCK,
        }
        """Floats of local memory."""


class _Writer:
    """The statements of one work-group. A plane is a channel's even or odd rows."""

    def __init__(self, code: Routine, chain: Chain, stem: PooledConv2d, config: StemConfig, *thread: Expr) -> None:
        self.code, self.chain, self.stem, self.config = code, chain, stem, config
        self.own, self.extents = _transforms(stem), _Extents(stem, config)
        self.local = {name: code.array(size, "float32", name, "shared") for name, size in self.extents.arrays.items()}
        group, self.lane = thread
        self.image, band, strip = unravel(group, self.extents.grid)
        self.top, self.left = band * config.rows, strip * config.columns
        self.height, self.width = map(expression, stem.part("weight").output[2:])
        self.corner = self.left * stem.pool_stride[1] - stem.pool_padding[1]
        """The convolution's column at the start of the ring's rows."""

    def write(self) -> None:
        code, stem, extents, config = self.code, self.stem, self.extents, self.config
        (stride, _), (taps, _), padding = stem.pool_stride, stem.pool, stem.pool_padding[0]
        bottom = tirx.min(self.top + config.rows, expression(stem.output[2]))
        first_row = tirx.max(self.top * stride - padding, 0)
        end_row = tirx.min((bottom - 1) * stride - padding + taps, self.height)
        origin, end = tirx.max(self.corner, 0), tirx.min(self.corner + extents.width, self.width)
        factors, pooled = self._factors(), code.variable(self.top, "pooled")
        with code.loop((end_row - first_row + (SIZE - 1)) // SIZE, "patch_row") as patch_row:
            y, across = first_row + patch_row * SIZE, SIZE * config.pixels
            with code.loop((end - origin + (across - 1)) // across, "tile") as tile:
                self._transform_down(y, origin + tile * across)
                code.barrier()
                self._transform_across(factors)
                code.barrier()
                with code.loop(extents.block_tiles, "block_tile") as block_tile:
                    self._multiply(block_tile)
                    with code.loop(config.blocks, "block") as block, code.loop(config.pixels, "patch") as patch:
                        self._transform_back(block_tile, block, patch, y, origin + tile * across + patch * SIZE)
            ready = tirx.Select(y + SIZE >= end_row, bottom, (y + SIZE + padding - taps) // stride + 1)
            self._pad(y, origin - self.corner, end - self.corner)
            with code.loop(ready - pooled.value, "row") as row:
                self._pool(pooled.value + row)
            pooled.value = tirx.max(pooled.value, ready)

    def _transform_down(self, y: Expr, x: Expr) -> None:
        """A lane is a column of the picture."""
        code, extents, (top, left, _, _) = self.code, self.extents, self.stem.padding
        rows = code.array(extents.span, "float32", "rows")
        with code.loop(extents.planes, "plane") as plane, code.loop(extents.reach // BLOCK, "piece") as piece:
            column = piece * BLOCK + self.lane
            with code.unrolled(extents.span, "row") as row:
                index = self.image, plane // 2, 2 * (y + row) + plane % 2 - top, 2 * x - left - _BEFORE + column
                rows[row] = self.chain.inputs["data"].guarded(*index, fill=0, inside=(0, 1))
            for row, value in enumerate(self.own.forwards([rows[n] for n in range(extents.span)])):
                self.local["down"][(plane * extents.span + row) * extents.reach + column] = value

    def _shifts(self) -> range:
        return range(1 - SIZE, self.extents.span)

    def _factors(self) -> Array:
        """For the transform across: by pass, what a lane multiplies each of its phase's neighbours by.

        The eight lanes of a patch are four positions of its two phases. So no lane ever gathers.
        """
        passes, shifts = self.extents.passes, self._shifts()
        matrix = np.pad(self.own.data, [(0, SIZE), (0, 2 * SIZE)])
        factors = self.code.array(passes * len(shifts), "float32", "factors")
        for number, (turn, shift) in enumerate(itertools.product(range(passes), shifts)):
            options = [tirx.const(float(matrix[turn * SIZE + n, n + shift]), "float32") for n in range(SIZE)]
            factors[number] = choose(self.lane % _APART // 2, options)
        return factors

    def _transform_across(self, factors: Array) -> None:
        code, extents, shifts = self.code, self.extents, self._shifts()
        near = code.array(len(shifts), "float32", "near")
        with code.loop(extents.planes, "plane") as plane, code.loop(extents.span, "row") as row:
            with code.loop(extents.line // BLOCK, "piece") as piece:
                column = piece * BLOCK + self.lane
                with code.unrolled(len(shifts), "shift") as shift:
                    near[shift] = self.local["down"][(plane * extents.span + row) * extents.reach + column + 2 * shift]
                for turn in range(extents.passes):
                    first, *rest = (factors[turn * len(shifts) + n] * near[n] for n in range(len(shifts)))
                    at = ((row * extents.passes + turn) * extents.planes + plane) * extents.line + column
                    self.local["transformed"][at] = sum(rest, first)

    def _product(self, block: Expr, patch: Expr, position: Expr) -> Expr:
        return ((block * self.config.pixels + patch) * self.extents.span**2 + position) * BLOCK + self.lane

    def _multiply(self, block_tile: Expr) -> None:
        code, extents, tile = self.code, self.extents, self.config.tile
        with code.loop(extents.span, "row") as row, code.loop(extents.span, "column") as column:
            start = (row * extents.passes + column // SIZE) * extents.planes * extents.line + column % SIZE * 2

            def inputs(patch: Expr, _step: Expr, k: Expr) -> Expr:
                return self.local["transformed"][start + k // 2 * extents.line + patch * _APART + k % 2]

            position, weights = row * extents.span + column, self.chain.inputs["weight"]
            at = block_tile * extents.span**2 + position
            sums = multiply(code, tile, self.lane, inputs, weights, at, depth=2 * extents.planes)
            with each_sum(code, tile, sums) as (total, patch, block):
                self.local["products"][self._product(block, patch, position)] = total

    def _in_ring(self, block: Expr, y: Expr, column: Expr) -> Expr:
        extents = self.extents
        return ((block * extents.ring + y % extents.ring) * extents.pitch + column) * BLOCK + self.lane

    def _transform_back(self, block_tile: Expr, block: Expr, patch: Expr, y: Expr, x: Expr) -> None:
        code, span, own = self.code, self.extents.span, block_tile * self.config.blocks + block
        half, outputs = code.array(span * SIZE, "float32", "half"), code.array(SIZE, "float32", "outputs")
        with code.unrolled(span, "column") as column:
            products = [self.local["products"][self._product(block, patch, row * span + column)] for row in range(span)]
            for row, value in enumerate(self.own.backwards(products)):
                half[row * span + column] = value
        with code.unrolled(SIZE, "row") as row:
            for column, value in enumerate(self.own.backwards([half[row * span + n] for n in range(span)])):
                outputs[column] = value
            with code.unrolled(SIZE, "column") as column:
                at = tirx.min(y + row, self.height - 1), tirx.min(x + column, self.width - 1)
                value = self.chain.activated("weight", outputs[column], (self.image, own * BLOCK + self.lane, *at))
                self.local["ring"][self._in_ring(own, y + row, x - self.corner + column)] = value

    def _pad(self, y: Expr, start: Expr, end: Expr) -> None:
        """The pool's padding, left and right of the new rows."""
        code = self.code
        with code.loop(ceil_div(self.stem.weight[0], BLOCK), "block") as block, code.loop(SIZE, "row") as row:
            for low, high in ((0, start), (end, self.extents.width)):
                with code.loop(high - low, "column") as column:
                    self.local["ring"][self._in_ring(block, y + row, low + column)] = -math.inf

    def _pool(self, row: Expr) -> None:
        """One row of the result. A window's rows outside the image repeat one inside, which changes no maximum."""
        code, stem = self.code, self.stem
        first = row * stem.pool_stride[0] - stem.pool_padding[0]
        rows = [tirx.max(tirx.min(first + tap, self.height - 1), 0) for tap in range(stem.pool[0])]
        count = tirx.min(expression(stem.output[3]) - self.left, self.config.columns)
        with code.loop(ceil_div(stem.weight[0], BLOCK), "block") as block, code.loop(count, "column") as column:
            best = code.variable(tirx.const(-math.inf, "float32"), "best")
            for y, tap in itertools.product(rows, range(stem.pool[1])):
                value = self.local["ring"][self._in_ring(block, y, column * stem.pool_stride[1] + tap)]
                best.value = larger(best.value, value)
            self.chain.store(best.value, self.image, block, self.lane, row, self.left + column)


@template
class Stem(Fused[PooledConv2d, StemConfig]):
    """By phases and Winograd: a quarter of a 7×7 layer's multiplications."""

    config = StemConfig
    operators = (PooledConv2d,)

    def declines_family(self, family: Family) -> str | None:
        return f"{family.name} has too little local memory for one sub-group's rows" if family.gpu else None

    def declines(self, workload: PooledConv2d) -> str | None:
        if not is_first_layer(workload.part("weight")) or workload.stride != (2, 2):
            return "it is not a first layer at stride 2"
        if not 3 <= max(workload.weight[2:]) <= 2 * SIZE:
            return f"its kernel is not from 3 to {2 * SIZE} wide"
        sides = zip(workload.pool_padding, workload.pool * 2, workload.pool_stride * 2, strict=True)
        if max(workload.pool) > SIZE or any(padding >= taps or stride > taps for padding, taps, stride in sides):
            return f"its pool is more than {SIZE} wide, skips pixels, or has windows in the padding"
        return None if workload.dtype == "float32" else "the transforms amplify rounding, so it takes only float32"

    def reads_packed(self, workload: PooledConv2d) -> bool:
        return False

    def fit(self, workload: PooledConv2d, config: StemConfig) -> StemConfig:
        return dataclasses.replace(
            config,
            rows=capped(config.rows, workload.output[2]),
            columns=capped(config.columns, workload.output[3]),
            blocks=min(config.blocks, ceil_div(workload.weight[0], BLOCK)),
            pixels=capped(config.pixels, ceil_div(workload.part("weight").output[3], SIZE)),
        )

    def misfit(self, workload: PooledConv2d, config: StemConfig, family: Family) -> str | None:
        return self.declines_resources(
            family, 4 * sum(_Extents(workload, config).arrays.values()), config.tile.registers
        )

    def candidates(self, workload: PooledConv2d, family: Family) -> Sequence[StemConfig]:
        batch, _, height, width = workload.typical().output
        heights = {ceil_div(height, ceil_div(n * family.threads, batch)) for n in (1, 2)}
        heights = {7, 15} if is_open(workload.output[2]) else heights | {rows | 1 for rows in heights}
        tiles = [(1, 4), (1, 5), (1, 6), (2, 4), (2, 6), (2, 7), (2, 8)]
        return [
            StemConfig(rows, columns, blocks, pixels)
            for rows, (blocks, pixels) in itertools.product(sorted(heights), tiles)
            # A strip is as wide as whole tiles allow, with the columns that its last window reaches on.
            for columns in (
                *[width] * (not is_open(workload.output[3])),
                *((n * SIZE * pixels - workload.pool[1]) // workload.pool_stride[1] + 1 for n in (2, 3, 4)),
            )
        ]

    def effort(self, workload: PooledConv2d, config: StemConfig) -> Effort:
        extents, (_, _, height, width) = _Extents(workload, config), workload.part("weight").output
        (batch, bands, strips), span = extents.grid, extents.span
        rows = bands * ceil_div(min(extents.height, height), SIZE)
        last = min(width + workload.pool_padding[1] - (strips - 1) * config.columns * workload.pool_stride[1], width)
        tiles = batch * rows * ((strips - 1) * extents.tiles + ceil_div(last, SIZE * config.pixels))
        blocks, terms = extents.block_tiles * config.blocks, 2 * extents.planes
        values = (
            extents.arrays["down"] + 2 * extents.arrays["transformed"]
        ) // BLOCK + blocks * config.pixels * span**2
        each = (
            span**2 * config.tile.flops(config.pixels, blocks, terms - 4) + 2 * BLOCK * _TRANSFORM_OPERATIONS * values
        )
        threads, pooling = math.prod(extents.grid), 2 * workload.part("pool").flops
        return Effort(LEAST_SAVING + tiles * each + pooling + START_FLOPS * threads, threads, 0, config.tile.registers)

    def pack(self, workload: PooledConv2d, config: StemConfig, slot: str, weight: Weights) -> Weights:
        """As (block tile and position, channel and phase, block, lane)."""
        matrix, (outputs, inputs, _, _) = _transforms(workload).weights, workload.weight
        taps = matrix.shape[1]
        phases = zero_padded(weight, (outputs, inputs, 2 * taps, 2 * taps)).reshape((outputs, inputs, taps, 2, taps, 2))
        phases = phases.transpose((0, 1, 3, 5, 2, 4)).reshape((outputs, 4 * inputs, taps, taps))
        packed = transform_weights(phases, matrix, config.blocks).transpose((1, 0, 2, 3, 4, 5))
        return packed.reshape((packed.shape[0] * packed.shape[1], 4 * inputs, config.blocks, BLOCK))

    def write(self, code: Routine, chain: Chain, workload: PooledConv2d, config: StemConfig) -> None:
        with code.sub_groups(math.prod(_Extents(workload, config).grid)) as (group, _, lane):
            _Writer(code, chain, workload, config, group, lane).write()
