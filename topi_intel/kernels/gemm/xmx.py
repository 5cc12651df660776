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

from ...lowering.block_2d import COPY_2D
from ...lowering.dpas import LARGE_REGISTERS, ROWS, WORDS, Dpas, intrinsic
from ...lowering.even_threads import FUSED_LANES
from ...lowering.prefetch import STREAM
from ...lowering.words import word
from ...shapes.sizes import capped, is_open
from ...shapes.symbolic import opaque
from ...target import MATRIX_ENGINES, Family
from ...workloads import BYTES, Workload
from ..base import Config, Effort, Template, W
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, round_up
from ..steps import Block, Loop, bind_lanes, bind_parts, compute_at, extent, launch, stage, unroll
from .product import Product, Tile
from .tiling import largest_divisor
from .weights import pack_for_dpas


@dataclass(frozen=True, kw_only=True)
class XmxProduct(Product):
    """A product on XMX. Its `pixels` are those of one line."""

    dpas: Dpas
    lines: int
    read_lines: int
    """Lines of inputs that a tile needs for one row and step."""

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
    ) -> Callable[[Sequence[Expr], Expr, Expr, Expr], Expr]:
        """The stages, and a reader `(tile_index, channel, line, pixel)` of their result.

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
        joined = self.joined(sums, shape, "float16" if dpas.dtype == "float16" else "int32", zero_points)

        def result(tile_index: Sequence[Expr], channel: Expr, line: Expr, pixel: Expr) -> Expr:
            block_tile, within = channel // (self.blocks * BLOCK), channel % (self.blocks * BLOCK)
            index = line, pixel // ROWS, pixel % ROWS, channel % lanes
            return joined(tile_index, block_tile, channel, (within // lanes, *index), (self.slices - 1, *index))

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


STEP_BYTES = 32
REGISTERS = 128
"""32-bit values that a lane holds at XMX's sub-group size, or twice as many with half the threads."""
SPARE = 16
"""Registers that go to the thread's payload, addresses and messages."""
SPEEDUP = 8
"""XMX's peak in float16 over the device's peak in float32. Bytes go twice as fast again."""
THREADS_TO_FILL = 4
"""An XMX unit serves 8 threads, and is taken to be kept busy by one in this many."""
PART_BYTES = 0.125
"""What passing a byte of a split sum through local memory costs, in bytes from global memory."""
CACHED_BYTES = 2**17
"""Weights up to here stay in the nearest cache, so that prefetching them gains nothing."""
LAUNCH_BYTES = 2**19
"""Cost of one more launch, in bytes from global memory."""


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
    """Turns of the loop by which weights are fetched early."""

    def tile(self, dtype: str) -> XmxTile:
        lines = getattr(self, "columns", 1)
        return XmxTile(self.blocks, self.pixels, self.split, Dpas(dtype, self.lanes), self.depth, lines)


@dataclass(frozen=True)
class XmxNest:
    """The loops of the stage that stores a product's tiles."""

    grid: Sequence[Loop]
    channel_block: Loop
    pixels: Sequence[Loop]
    """Within a tile. Parts of a split sum share out the first."""
    channel: Loop


E = TypeVar("E", bound=XmxConfig)


def _registers(product: XmxProduct) -> int:
    """Sums, the weights of one tap, and the inputs: all of them if taps share them, else one tap's."""
    lines = product.lines if product.read_lines == product.lines * product.taps else product.read_lines
    inputs = lines * product.pixels * WORDS // product.dpas.lanes
    return product.slices * product.lines * product.pixels + product.slices * WORDS + inputs + SPARE


def _part_bytes(product: XmxProduct) -> int:
    tile = product.slices * product.dpas.lanes * product.lines * product.pixels * 4
    return tile * product.split if product.split > 1 else 0


def _weight_bytes(product: XmxProduct) -> int:
    turns = product.rows * product.steps * product.taps
    return product.block_tiles * turns * product.slices * product.dpas.lanes * WORDS * 4


def declines_resources(family: Family, lanes: int, sub_groups: int, local_memory: int, registers: int) -> str | None:
    """Which of the family's limits a kernel on its XMX units would pass."""
    if lanes != min(family.lanes):
        return f"the XMX units of {family.name} take {min(family.lanes)} lanes, not {lanes}"
    if sub_groups * lanes > family.work_group:
        return f"it needs a work-group of more than {family.work_group}"
    if local_memory > family.local_memory:
        return f"it needs {local_memory} bytes of local memory, and {family.name} has {family.local_memory}"
    if registers > 2 * REGISTERS:
        return f"it needs {registers} registers a lane, and {family.name} has {2 * REGISTERS}"
    return None


class XmxTemplate(Template[W, E]):
    """Base of the templates that accumulate a tile with `dpas`."""

    requires = frozenset({MATRIX_ENGINES})
    lanes: ClassVar[tuple[int, ...]] = (8, 16)
    takes_open_sizes = True
    dtypes: tuple[str, ...] = ("float16", *BYTES)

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

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        tile = dict(lanes=[min(family.lanes)], blocks=(1, 2, 3, 4), pixels=(8, 16, 32), depth=(1, 2))
        return tile | dict(split=(1, 2, 4), gang=(1, 4), prefetch=(0, 2))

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
        gang = 1 if split > 1 else largest_divisor(product.block_tiles, config.gang)
        turns, weights = product.steps // split * product.rows, _weight_bytes(product)
        wanted = not is_open(weights) and config.prefetch < turns and weights > CACHED_BYTES
        prefetch = config.prefetch if wanted else 0
        return dataclasses.replace(config, split=split, gang=gang, prefetch=prefetch)

    def misfit(self, workload: W, config: E, family: Family) -> str | None:
        product = self.product(workload, config)
        return declines_resources(
            family, config.lanes, config.split * config.gang, _part_bytes(product), _registers(product)
        )

    def promising(self, workload: W, config: E, family: Family) -> bool:
        return config.split == 1 or self.effort(workload.typical(), config).threads <= 4 * family.threads

    def effort(self, workload: W, config: E) -> Effort:
        """Its operations count at XMX's peak, so that a rate is a share of that."""
        product = self.product(workload, config)
        tiles, turns = math.prod(product.grid) * product.block_tiles, product.rows * product.steps * product.taps
        columns = product.slices * config.lanes
        flops = 2 * tiles * turns * columns * product.lines * product.pixels * BLOCK / SPEEDUP
        traffic = _weight_bytes(product) + PART_BYTES * tiles * _part_bytes(product)
        traffic += 2 * self.copied(workload, config) + LAUNCH_BYTES * max(len(self.stages(config)) - 1, 0)
        return Effort(flops, tiles * config.split * THREADS_TO_FILL, traffic, _registers(product))

    def schedule_tiles(self, sch: s_tir.Schedule, nest: XmxNest, workload: W, config: E) -> None:
        """Tile, accumulate, store, bind; and give each copy its launch."""
        product = self.product(workload, config)
        gangs, member, block = sch.split(nest.channel_block, [None, config.gang, config.blocks])
        piece, lane = sch.split(nest.channel, [None, config.lanes])
        sch.reorder(*nest.grid, gangs, member, block, *nest.pixels, piece, lane)
        step = accumulate(sch, member, product, config.prefetch)

        store, part = sch.split(nest.pixels[0], [None, config.split])
        sch.reorder(part, block, store)
        bind_parts(sch, part)
        bind_lanes(sch, lane)
        unroll(sch, block, store, *nest.pixels[1:], piece)
        bind_parts(sch, member)
        launch(sch, [*nest.grid, gangs])
        tensorize(sch, sch.get_sblock("sums"), step, product.dpas)
        if _registers(product) > REGISTERS:
            sch.annotate(step, LARGE_REGISTERS, 1)
        for name in self.stages(config)[:-1]:
            copy(sch, name)


def accumulate(sch: s_tir.Schedule, tile: Loop, product: XmxProduct, prefetch: int = 0) -> Loop:
    """Compute one tile in each iteration of a loop, from inputs and weights in registers. Returns its first loop."""
    if (parts := stage(sch, "parts")) is not None:
        *_, tile, piece, line, fragment, pixel, lane = compute_at(sch, parts, tile, "shared")
        unroll(sch, piece, line, fragment, pixel)
        bind_lanes(sch, lane)
    *_, piece, line, fragment, pixel, lane, step, row, tap, word, k = compute_at(sch, sch.get_sblock("sums"), tile)
    sch.reorder(step, row, tap, piece, line, fragment, pixel, lane, word, k)
    shared = product.read_lines < product.lines * product.taps or (product.dpas.lanes == 16 and product.taps == 2)
    *_, read, pixel, lane = compute_at(sch, sch.get_sblock("inputs"), row if shared else tap)
    load(sch, pixel, lane, read)
    *_, read, word, lane = compute_at(sch, sch.get_sblock("weights"), tap)
    load(sch, sch.fuse(read, word), lane)
    unroll(sch, tap, piece, line, fragment)
    if prefetch:
        sch.annotate(row if product.rows > 1 else step, STREAM, [prefetch])
    if parts is not None:
        bind_parts(sch, tile)
    return step


def load(sch: s_tir.Schedule, row: Loop, lane: Loop, *blocks: Loop) -> None:
    """Copy rows to registers, by 2-D block reads where they qualify."""
    sch.annotate(row, COPY_2D, 1)
    unroll(sch, *blocks, row)
    bind_lanes(sch, lane)


def tensorize(sch: s_tir.Schedule, sums: Block, step: Loop, dpas: Dpas) -> None:
    """Clear sums ahead of their loop, and put the instruction in it. This comes when all else is done."""
    outer = [sch.get(loop) for loop in sch.get_loops(sums)].index(sch.get(step))
    *registers, lane = sch.get_loops(sch.decompose_reduction(sums, step))[outer:]
    unroll(sch, *registers)
    bind_lanes(sch, lane)
    sch.tensorize(sch.get_loops(sums)[-4], intrinsic(dpas))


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
