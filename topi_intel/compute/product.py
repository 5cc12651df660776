"""The sum of products behind convolutions and matrix products, in tiles.

A tile is some pixels by some blocks of output channels, and a lane is one channel of a block. Every lane needs the
same inputs, which come as a *line*, and weights of its own:

    sums[pixel, block, lane] = sum of line[step, row, pick(pixel, tap, k)] * weights[step, row, tap, k, block, lane]
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ..sizes import capped, is_open
from .operand import BLOCK, Expr, Operand, Shape, Weights, ceil_div, round_up, zero_padded
from .words import Dot

HALF_TERMS = 160
"""Most products that are added up in float16 before the sum moves to float32."""


def largest_divisor(count: int, limit: int) -> int:
    """The largest divisor of `count` that is at most `limit`, and at least 1."""
    return next(size for size in range(max(1, capped(limit, count)), 0, -1) if count % size == 0)


@dataclass(frozen=True)
class Tile:
    """The share of the output that one sub-group accumulates."""

    blocks: int = 1
    pixels: int = 1
    split: int = 1
    """Sub-groups that each take a part of the sum."""


@dataclass(frozen=True)
class Span:
    """An axis in tiles that need not divide it. The last tile starts early, so that it reads nothing past the end.

    An open axis may be shorter than a tile. Its last tile overhangs instead, and `at` repeats the last position.
    """

    extent: int
    size: int

    @property
    def count(self) -> int:
        return ceil_div(self.extent, self.size)

    def start(self, tile: Expr) -> Expr:
        """Where a tile begins."""
        return tirx.min(tile * self.size, self.extent - self.size) if self._early else tile * self.size

    def at(self, tile: Expr, offset: Expr) -> Expr:
        """A position in a tile."""
        position = self.start(tile) + offset
        return tirx.min(position, self.extent - 1) if is_open(-self.extent % self.size) else position

    @property
    def _early(self) -> int:
        return 0 if is_open(self.extent) else -self.extent % self.size

    def find(self, position: Expr, read: Callable[[Expr, Expr], Expr]) -> Expr:
        """The result at a position, from `read(tile, offset)`. Offsets stay constant, as registers need."""
        tile, offset = position // self.size, position % self.size
        if not (early := self._early):
            return read(tile, offset)
        return tirx.Select(
            tile < self.count - 1, read(tile, offset), read(tile, tirx.min(offset + early, self.size - 1))
        )


@dataclass(frozen=True)
class Product:
    """The extents of a tiled product."""

    tile: Tile
    places: Shape
    """The axes that number the tiles of pixels."""
    channels: int
    steps: int
    rows: int
    taps: int
    depth: int
    line: int
    """Inputs that a tile needs for one step and row."""
    groups: int = 1
    dot: Dot | None = None
    """For bytes, whose inputs and weights come, and are counted, in words."""

    @property
    def blocks(self) -> int:
        """Blocks of sums in a tile."""
        return self.tile.blocks + bool(self.dot and self.dot.asymmetric)

    @property
    def block_tiles(self) -> int:
        return ceil_div(self.channels, self.tile.blocks * BLOCK)

    @property
    def terms(self) -> int:
        """Products in one sum."""
        return self.steps * self.rows * self.taps * self.depth

    def define(
        self,
        line: Callable[..., Expr],
        pick: Callable[..., Expr],
        weight: Callable[..., Expr],
        zero_points: Operand | None = None,
    ) -> Callable[[Sequence[Expr], Expr, Expr, Expr], Expr]:
        """The stages, and a reader `(place, channel_block, pixel, lane)` of their result.

        Takes `line(place, group, step, row, position)`, `pick(pixel, tap, k)` and
        `weight(place, block_tile, step, row, tap, k, block, lane)`; and asymmetric weights' zero points.
        """
        tile, rank = self.tile, len(self.places)
        lines = te.compute(
            (*self.places, self.groups, self.steps, self.rows, round_up(self.line, BLOCK)),
            lambda *index: line(index[:rank], *index[rank:]),
            name="line",
        )
        weights = te.compute(
            (*self.places, self.block_tiles, self.steps, self.rows, self.taps, self.depth, self.blocks, BLOCK),
            lambda *index: weight(index[:rank], *index[rank:]),
            name="weights",
        )
        dtype = str(lines.dtype)
        steps = self.steps // tile.split
        # A kernel row is never cut, so a very long one adds up in float32 from the start.
        adds = "float32" if dtype == "float16" and self.taps * self.depth > 2 * HALF_TERMS else dtype
        run = largest_divisor(steps, HALF_TERMS // (self.rows * self.taps * self.depth)) if adds == "float16" else steps
        # Where one step is already too long for float16, every kernel row starts a new sum.
        rows = 1 if adds == "float16" and self.rows * self.taps * self.depth > HALF_TERMS else self.rows
        segments = (1 if run == steps else steps // run) * (self.rows // rows)

        def add_up(*index: Expr) -> Expr:
            *place, block_tile, part, segment, pixel, block, lane = index
            axes = dict(step=run, row=rows, tap=self.taps, k=self.depth)
            step, row, tap, k = over = [te.reduce_axis((0, extent), name) for name, extent in axes.items()]
            step = part * steps + segment // (self.rows // rows) * run + step
            row = segment % (self.rows // rows) + row
            group = block_tile // (self.block_tiles // self.groups) if self.groups > 1 else 0
            shared = lines(*place, group, step, row, pick(pixel, tap, k))
            own = weights(*place, block_tile, step, row, tap, k, block, lane)
            return te.sum((self.dot or operator.mul)(shared.astype(adds), own.astype(adds)), axis=over)

        outer, inner = (*self.places, self.block_tiles, tile.split), (tile.pixels, self.blocks, BLOCK)
        sums = te.compute((*outer, segments, *inner), add_up, name="sums")

        def total(*index: Expr) -> Expr:
            segment = te.reduce_axis((0, segments), "segment")
            return te.sum(sums(*index[:-3], segment, *index[-3:]).astype("float32"), axis=segment)

        def only(*index: Expr) -> Expr:
            return sums(*index[:-3], 0, *index[-3:])

        totals = te.compute((*outer, *inner), total, name="totals") if segments != 1 else only
        parts = te.compute((*outer, *inner), lambda *index: totals(*index), name="parts") if tile.split > 1 else totals

        def result(place: Sequence[Expr], channel_block: Expr, pixel: Expr, lane: Expr) -> Expr:
            block_tile, block = channel_block // tile.blocks, channel_block % tile.blocks

            def added(block: Expr) -> Expr:
                terms = (parts(*place, block_tile, part, pixel, block, lane) for part in range(tile.split))
                return functools.reduce(operator.add, terms).astype(dtype)

            if zero_points is None:
                return added(block)
            return added(block) - added(tile.blocks) * zero_points.clamped(channel_block * BLOCK + lane).astype(dtype)

        return result


def block_depth(channels: int, pitch: int = BLOCK) -> tuple[int, int]:
    """Input channels as (steps, depth): blocks of `pitch`, or one shorter block."""
    return ceil_div(channels, pitch), capped(pitch, channels)


def pack_weights(weight: Weights, blocks: int, pitch: int = BLOCK) -> Weights:
    """OIHW as (block tile, step, row, tap, k, block, lane): the order in which a tile reads them."""
    outputs, inputs, height, width = weight.shape
    steps, depth = block_depth(inputs, pitch)
    outputs = round_up(outputs, blocks * BLOCK)
    weight = zero_padded(weight, (outputs, steps * depth, height, width))
    weight = weight.reshape((outputs // (blocks * BLOCK), blocks, BLOCK, steps, depth, height, width))
    return weight.transpose((0, 3, 5, 6, 4, 1, 2))
