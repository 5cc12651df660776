"""The tiled product on XMX: its definition, its knobs and its schedule.

A tile is some *lines* of pixels by some blocks of output channels. A *fragment* is 8 pixels of a line, and is the rows
of one instruction. A *slice* is as many channels as there are lanes, and is its columns:

    sums[line, pixel, slice] = sum of inputs[row, step, pick(line, tap), pixel] . weights[row, step, tap, slice]

A step is the 32 bytes of input channels that one instruction takes.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
from tvm import s_tir, te

from ...dtypes import DTYPES, HALVES
from ...lowering.block_2d import COPY_2D
from ...lowering.dpas import LARGE_REGISTERS, ROWS, WORDS, Dpas, intrinsic
from ...lowering.even_threads import FUSED_LANES
from ...lowering.words import word
from ...shapes.sizes import below, capped, is_open
from ...shapes.symbolic import opaque
from ...target import MATRIX_ENGINES, Family
from ...workloads import BYTES, Workload
from ..base import Config, Effort, Template, W
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, round_up
from ..steps import (
    Block,
    Loop,
    bind_lanes,
    bind_parts,
    compute_at,
    extent,
    launch,
    prefetch,
    software_pipeline,
    stage,
    unroll,
)
from .product import Product, Tile
from .tiling import largest_divisor
from .weights import pack_for_dpas
from .xmx_cost import REGISTERS, STILL_COPIED, copy_microseconds, registers, thread_cost


@dataclass(frozen=True, kw_only=True)
class XmxProduct(Product):
    """A product on XMX. Its `pixels` are those of one line."""

    dpas: Dpas
    lines: int
    read_lines: int
    """Lines of inputs that a tile needs for one row and step."""
    bits: int = 16
    """Of a weight in memory, where bytes count in pairs. Fewer are decoded in registers, from the stage `words`."""

    @property
    def slices(self) -> int:
        return self.blocks * BLOCK // self.dpas.lanes + self.asymmetric

    @property
    def fragments(self) -> int:
        """In a line."""
        return self.pixels // ROWS

    def with_tiles(self, count: Expr) -> XmxProduct:
        """With an expression for the count of tiles in an image, which TVM can match with the last stage's loop."""
        return dataclasses.replace(self, grid=(self.grid[0], count, *self.grid[2:]))

    def define(
        self,
        item: Callable[..., Expr],
        pick: Callable[[Expr, Expr], Expr],
        weight: Callable[..., Expr],
        zero_points: Operand | None = None,
    ) -> Callable[..., Expr]:
        """The stages, and a reader `(tile_index, channel, line, pixel, second=0)` of their result.

        Takes `item(tile_index, group, row, step, line, pixel, lane)`, `pick(line, tap)` and
        `weight(tile_index, block_tile, step, row, tap, slice, word, lane)`; and asymmetric weights' zero points.
        """
        dpas, lanes = self.dpas, self.dpas.lanes
        inputs = self.operand("inputs", (self.groups, self.rows, self.steps, self.read_lines, self.pixels, lanes), item)
        weights = self.weights((self.slices, WORDS, lanes), weight)
        steps = self.steps // self.split

        def add_up(*index: Expr) -> Expr:
            *tile_index, block_tile, part, piece, line, fragment, pixel, lane = index
            axes = dict(step=steps, row=self.rows, tap=self.taps, word=WORDS, k=dpas.per_word)
            step, row, tap, at, k = over = [te.reduce_axis((0, extent), name) for name, extent in axes.items()]
            step = part * steps + step
            group = self.group_of(block_tile)
            items = functools.partial(inputs, *tile_index, group, row, step, pick(line, tap), fragment * ROWS + pixel)
            column = weights(*tile_index, block_tile, step, row, tap, piece, at, lane)
            return te.sum(dpas.term(items, column, at, k), axis=over)

        shape = (self.slices, self.lines, self.fragments, ROWS, lanes)
        sums = te.compute((*self.grid, self.block_tiles, self.split, *shape), add_up, name="sums")
        joined = self.joined(sums, shape, dpas.dtype if dpas.dtype in HALVES else "int32", zero_points)

        def result(tile_index: Sequence[Expr], channel: Expr, line: Expr, pixel: Expr, second: int = 0) -> Expr:
            block_tile, block = self.find(channel // BLOCK, second)
            piece = block * (BLOCK // lanes) + channel % BLOCK // lanes
            index = line, pixel // ROWS, pixel % ROWS, channel % lanes
            return joined(tile_index, block_tile, channel, (piece, *index), (self.slices - 1, *index))

        return result

    def pack(self, weight: Weights) -> Weights:
        """(outputs, inputs, rows, taps) in the order of reading."""
        return pack_for_dpas(weight, self.dpas, self.blocks, self.asymmetric)


@dataclass(frozen=True)
class XmxTile(Tile):
    """A tile on XMX."""

    dpas: Dpas
    depth: int
    """Steps in the body of its loop."""
    lines: int
    team: int

    def tiles(self, pixels: int) -> int:
        """Tiles along an axis, in whole work-groups."""
        return ceil_div(pixels, self.pixels * self.team) * self.team

    def product(self, workload: Workload, grid: Sequence[int], **extents: Any) -> XmxProduct:
        """A workload's product in these tiles."""
        return XmxProduct(**self.extents(workload, grid), dpas=self.dpas, lines=self.lines, **extents)


def joined(values: Sequence[Expr]) -> Expr:
    """The terms of one item."""
    return values[0] if len(values) == 1 else word(values)


def read_item(
    dpas: Dpas, data: Operand, axis: int, index: Sequence[Expr], span: int | None = None, fill: int = 0
) -> Expr:
    """An item of neighbours along an axis, or `fill` outside the data.

    `index[axis]` counts items. Where the axis is cut into groups of `span` terms, it is (group, item).
    """
    count, (group, at) = dpas.per_item, index[axis] if span else (0, index[axis])
    inside = [at * count < span] if span else []

    def term(item: Expr, part: int) -> list[Expr]:
        return [*index[:axis], item * count + part, *index[axis + 1 :]]

    if data.limits[axis] % count or (span or 0) % count:
        first, terms = group * (span or 0), []
        for part in range(count):
            position = term(at, part)
            own = [position[axis] < span] if span else []
            terms.append(
                data.guarded(*position[:axis], first + position[axis], *position[axis + 1 :], fill=fill, where=own)
            )
        return joined(terms)

    # One guard for the whole item lets its terms be read at once.
    def read(*position: Expr) -> Expr:
        return joined([data.read(*term(position[axis], part)) for part in range(count)])

    limits = (*data.limits[:axis], data.limits[axis] // count, *data.limits[axis + 1 :])
    filled = np.full(count, fill, data.dtype).view(dpas.item_dtype)[0].item()
    position = [*index[:axis], group * ((span or 0) // count) + at, *index[axis + 1 :]]
    return Operand(limits, dpas.item_dtype, read, limits, filled).guarded(*position, where=inside)


def staged(name: str, shape: Sequence[int], element: Callable[..., Expr]) -> te.Tensor:
    """A stage in global memory, with a launch of its own. Its last axes are rows, in whole fragments, and lanes."""
    *outer, rows, lanes = shape
    return te.compute((*map(opaque, outer), opaque(ceil_div(rows, ROWS)) * ROWS, lanes), element, name=name)


SPEEDUP = 8
"""XMX's peak in float16 over the device's peak in float32. Bytes go twice as fast again."""
ENCODED = "words", "scales", "zero_points"
"""The stages that weights of few bits are decoded from."""
CACHED_BYTES = 2**17
"""Weights up to here stay in the nearest cache, so that prefetching them gains nothing."""
PREFETCHED_BYTES = 24 * 1024
"""The most that a tile asks for early, so that it is still in L1 when it is read."""
STREAMED_BYTES = 2**22
"""Data from here on is unlikely to be in L2, and is prefetched too."""


@dataclass(frozen=True)
class XmxConfig(Config):
    """Knobs of a product on XMX."""

    lanes: int = field(default=16, metadata={"choices": (8, 16)})
    """XMX's sub-group size."""
    blocks: int = 1
    """Blocks of 16 output channels in a tile."""
    pixels: int = ROWS
    """Pixels, or rows of a matrix, in a line of a tile; rounded up to a multiple of 8."""
    depth: int = 1
    """Steps of 32 bytes of input channels in the body of the loop."""
    split: int = 1
    """Sub-groups that each take a part of the sum."""
    gang: int = 1
    """Tiles of the same pixels in a work-group, which find each other's inputs in the nearest cache."""
    prefetch: int = field(default=0, metadata={"least": 0})
    """Turns of the loop by which weights, and data too large for the cache, are fetched early."""
    team: int = 1
    """Tiles of the same outputs in a work-group, which find each other's weights in the nearest cache."""
    pipeline: bool = False
    """Whether each turn of the loop reads the next turn's operands into registers."""

    def tile(self, dtype: str) -> XmxTile:
        lines = getattr(self, "columns", 1)
        return XmxTile(self.blocks, self.pixels, self.split, Dpas(dtype, self.lanes), self.depth, lines, self.team)


@dataclass(frozen=True)
class XmxNest:
    """The loops of the stage that stores a product's tiles."""

    outer: Sequence[Loop]
    tiles: Sequence[Loop]
    """Over tiles with the same weights."""
    channel_block: Loop
    pixels: Sequence[Loop]
    """Within a tile."""
    channel: Loop


E = TypeVar("E", bound=XmxConfig)


def _shares_inputs(product: XmxProduct) -> bool:
    """Whether all taps' inputs are read at once: because taps overlap, or because one 2-D block read brings two."""
    return product.read_lines < product.lines * product.taps or (product.dpas.lanes == 16 and product.taps == 2)


def _part_bytes(product: XmxProduct) -> int:
    tile = product.slices * product.dpas.lanes * product.lines * product.pixels * 4
    return tile * product.split if product.split > 1 else 0


def _weight_bytes(product: XmxProduct) -> int:
    turns = product.rows * product.steps * product.taps
    return product.block_tiles * turns * product.slices * product.dpas.lanes * product.bits * 2


def declines_resources(family: Family, lanes: int, sub_groups: int, local_memory: int, needed: int) -> str | None:
    """Which of the family's limits a kernel on its XMX units would pass."""
    if lanes != min(family.lanes):
        return f"the XMX units of {family.name} take {min(family.lanes)} lanes, not {lanes}"
    if sub_groups * lanes > family.work_group:
        return f"it needs a work-group of more than {family.work_group}"
    if local_memory > family.local_memory:
        return f"it needs {local_memory} bytes of local memory, and {family.name} has {family.local_memory}"
    if needed > 2 * REGISTERS:
        return f"it needs {needed} registers a lane, and {family.name} has {2 * REGISTERS}"
    return None


class XmxTemplate(Template[W, E]):
    """Base of the templates that accumulate a tile with `dpas`."""

    requires = frozenset({MATRIX_ENGINES})
    lanes: ClassVar[tuple[int, ...]] = (8, 16)
    takes_open_sizes = True
    dtypes: tuple[str, ...] = (*HALVES, *BYTES)

    def product(self, workload: W, config: E) -> XmxProduct:
        """The product's extents."""
        raise NotImplementedError

    def most_pixels(self, workload: W, config: E) -> int:
        """The longest line that is of use."""
        raise NotImplementedError

    def copied(self, workload: W, config: E) -> int:
        """Bytes that launches ahead of the product write."""
        return 0

    def declines(self, workload: W) -> str | None:
        return None if workload.dtype in self.dtypes else f"it takes only {', '.join(self.dtypes)}"

    def reads_stored(self, config: E) -> bool:
        return not self.stages(config)

    def stores_once(self, config: E) -> bool:
        return config.lanes != FUSED_LANES  # `PairOddWorkGroups` may run the last work-group twice.

    def teams(self, workload: W, config: E) -> list[int]:
        """A work-group's tiles along each of the loops `XmxNest.tiles`."""
        return [config.team]

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        tile = dict(lanes=[min(family.lanes)], blocks=(1, 2, 4), pixels=(8, 16, 32), depth=(1, 2, 4))
        return tile | dict(split=(1, 2, 4), gang=(1, 4), team=(1, 4, 8), prefetch=(2,), pipeline=(True,))

    def defaults(self, family: Family) -> Mapping[E, float]:
        return {self.config(lanes=min(family.lanes)): 0.5}

    def fit(self, workload: W, config: E) -> E:
        pixels = round_up(capped(config.pixels, self.most_pixels(workload, config)), ROWS)
        whole = self.product(workload, dataclasses.replace(config, pixels=pixels, depth=1))
        blocks, depth = whole.fitting_blocks(config.blocks), largest_divisor(whole.steps, config.depth)
        config = dataclasses.replace(config, blocks=blocks, pixels=pixels, depth=depth)
        product = self.product(workload, config)
        split = largest_divisor(product.steps, config.split)
        while config.lanes == FUSED_LANES and split > 1 and split % 2:  # DG2 needs an even count of threads.
            split = largest_divisor(product.steps, split - 1)
        gang = largest_divisor(product.block_tiles, config.gang)
        # Teams of equal size leave the fewest tiles past the end.
        tiles = ceil_div(self.most_pixels(workload, config), pixels)
        team = config.team if is_open(tiles) else ceil_div(tiles, ceil_div(tiles, config.team))
        turns, weights = product.steps // split * product.rows, _weight_bytes(product)
        ahead = max(2, PREFETCHED_BYTES // (product.taps * product.slices * config.lanes * product.bits * 2))
        prefetch = 0 if is_open(weights) or weights <= CACHED_BYTES else min(config.prefetch, turns, ahead)
        pipeline = config.pipeline and not is_open(turns)
        return dataclasses.replace(config, split=split, gang=gang, team=team, prefetch=prefetch, pipeline=pipeline)

    def misfit(self, workload: W, config: E, family: Family) -> str | None:
        product, tiles = self.product(workload, config), config.gang * config.team
        needed = registers(product, config.pipeline)
        return declines_resources(family, config.lanes, config.split * tiles, _part_bytes(product) * tiles, needed)

    def promising(self, workload: W, config: E, family: Family) -> bool:
        return config.split == 1 or self.effort(workload.typical(), config).threads <= 2 * family.threads

    def effort(self, workload: W, config: E) -> Effort:
        """Its operations count at XMX's peak."""
        product = self.product(workload, config)
        tiles, turns = math.prod(product.grid) * product.block_tiles, product.rows * product.steps * product.taps
        columns = product.slices * config.lanes
        flops = 2 * tiles * turns * columns * product.lines * product.pixels * BLOCK / SPEEDUP
        before = copy_microseconds(max(len(self.stages(config)) - 1, 0), self.copied(workload, config))
        if self.input_layout(workload, config) is not None:
            before *= STILL_COPIED
        cost, needed = thread_cost(product, config, before), registers(product, config.pipeline)
        return Effort(flops, tiles * config.split, _weight_bytes(product), needed, thread=cost)

    def schedule_tiles(self, sch: s_tir.Schedule, nest: XmxNest, workload: W, config: E, family: Family) -> None:
        """Tile, accumulate, store, bind; and give each copy its launch."""
        product = self.product(workload, config)
        gangs, member, block = sch.split(nest.channel_block, [None, config.gang, product.stored_blocks])
        pairs = zip(nest.tiles, self.teams(workload, config), strict=True)
        teams, mates = zip(*(sch.split(loop, [None, size]) for loop, size in pairs), strict=True)
        piece, lane = sch.split(nest.channel, [None, config.lanes])
        sch.reorder(*nest.outer, *teams, gangs, member, *mates, block, *nest.pixels, piece, lane)
        turn, parts = accumulate(sch, mates[-1], product, config.pipeline)
        large_data = not below(math.prod(workload.typical().data) * DTYPES[workload.dtype].size, STREAMED_BYTES)
        if config.prefetch:
            prefetch(
                sch,
                "words" if product.bits < 16 else "weights",
                config.prefetch,
                product.steps // config.split * product.rows * config.pipeline,
            )
        if large_data:
            prefetch(sch, "inputs", 2)

        parts.append(_share_stores(sch, block, nest.pixels, config.split))
        bind_lanes(sch, lane)
        unroll(sch, piece)
        tiles = sch.fuse(member, *mates)
        for part in parts:
            bind_parts(sch, part, "y" if extent(sch, tiles) == 1 else "z")
        bind_parts(sch, tiles)
        launch(sch, [*nest.outer, *teams, gangs])
        clearing = tensorize(sch, sch.get_sblock("sums"), turn, product.dpas)
        if config.pipeline:
            software_pipeline(sch, turn, reads=1 + max(1, sum(stage(sch, name) is not None for name in ENCODED)))
        if registers(product, config.pipeline) > REGISTERS:
            sch.annotate(clearing, LARGE_REGISTERS, 1)
        for name in self.stages(config)[:-1]:
            if stage(sch, name) is not None:  # Else the data's producer has stored it so.
                copy(sch, name)


def _share_stores(sch: s_tir.Schedule, block: Loop, pixels: Sequence[Loop], split: int) -> Loop:
    """Give each part of a split sum its share of the tile to store, in whole blocks as far as they go."""
    ways = math.gcd(extent(sch, block), split)
    by_blocks, block = sch.split(block, [ways, None])
    by_pixels, pixel = sch.split(pixels[0], [split // ways, None])
    sch.reorder(by_blocks, by_pixels, block, pixel)
    unroll(sch, block, pixel, *pixels[1:])
    return sch.fuse(by_blocks, by_pixels)


def accumulate(sch: s_tir.Schedule, tile: Loop, product: XmxProduct, pipeline: bool) -> tuple[Loop, list[Loop]]:
    """Compute one tile in each iteration of a loop, from inputs and weights in registers.

    Returns the loop over its turns, and that over the parts of a split sum, if there is one.
    """
    if (parts := stage(sch, "parts")) is not None:
        *_, tile, piece, line, fragment, pixel, lane = compute_at(sch, parts, tile, "shared")
        unroll(sch, piece, line, fragment, pixel)
        bind_lanes(sch, lane)
    *_, piece, line, fragment, pixel, lane, step, row, tap, word, k = compute_at(sch, sch.get_sblock("sums"), tile)
    sch.reorder(step, row, tap, piece, line, fragment, pixel, lane, word, k)
    inputs_at = row if pipeline or _shares_inputs(product) else tap
    *_, read, pixel, lane = compute_at(sch, sch.get_sblock("inputs"), inputs_at)
    # Across a back edge, the compiler copies each operand out of a read that brings several.
    load(sch, pixel, lane, read, most=ROWS if pipeline else 32)
    encoded = product.bits < 16
    *_, own_tap, read, word, lane = compute_at(sch, sch.get_sblock("weights"), row if pipeline and not encoded else tap)
    if pipeline or encoded:
        unroll(sch, sch.fuse(own_tap, read, word))
        bind_lanes(sch, lane)
    else:
        load(sch, sch.fuse(own_tap, read, word), lane)
    for block in (block for name in ENCODED if (block := stage(sch, name)) is not None):
        *_, count, own_piece, lane = compute_at(sch, block, row)
        unroll(sch, sch.fuse(count, own_piece))
        bind_lanes(sch, lane)
    unroll(sch, tap, piece, line, fragment)
    return sch.fuse(step, row) if pipeline else step, [] if parts is None else [tile]


def load(sch: s_tir.Schedule, row: Loop, lane: Loop, *blocks: Loop, most: int = 32) -> None:
    """Copy rows to registers, by 2-D block reads where they qualify."""
    sch.annotate(row, COPY_2D, most)
    unroll(sch, *blocks, row)
    bind_lanes(sch, lane)


def tensorize(sch: s_tir.Schedule, sums: Block, step: Loop, dpas: Dpas) -> Loop:
    """Put the instruction in the sums' loop, once all else is done. Returns the loop that clears them ahead of it."""
    outer = [sch.get(loop) for loop in sch.get_loops(sums)].index(sch.get(step))
    *own, lane = sch.get_loops(sch.decompose_reduction(sums, step))[outer:]
    unroll(sch, *own)
    bind_lanes(sch, lane)
    sch.tensorize(sch.get_loops(sums)[-4], intrinsic(dpas))
    return own[0]


def copy(sch: s_tir.Schedule, name: str) -> None:
    """A sub-group writes one fragment of a stage in global memory."""
    *outer, row, lane = sch.get_loops(sch.get_sblock(name))
    fragment, row = sch.split(row, [None, ROWS])
    loops = [*outer, fragment]
    if not is_open(*(extent(sch, loop) for loop in loops)):
        loops = [sch.fuse(*loops)]
    # Sub-groups share a work-group along the loop that the most of them divide.
    members, axis = max((largest_divisor(extent(sch, loop), 8), axis) for axis, loop in enumerate(loops))
    loops[axis], member = sch.split(loops[axis], [None, members])
    sch.reorder(*loops, member)
    launch(sch, loops)
    bind_parts(sch, member)
    unroll(sch, row)
    bind_lanes(sch, lane)
