"""The product on the matrix engines: the config, the limits and the schedule that its templates share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from tvm import s_tir

from ..compute.engines import EngineProduct, EngineTile
from ..compute.operand import BLOCK, ceil_div, round_up
from ..compute.product import largest_divisor
from ..lowering.engines import LARGE_REGISTERS, ROWS, WORDS, Engine, intrinsic
from ..lowering.prefetch import STREAM
from ..lowering.rectangles import RECTANGLE
from ..sizes import capped, is_open
from ..target import MATRIX_ENGINES, Family
from ..workloads import BYTES
from .base import Config, Effort, Template, W
from .steps import Block, Loop, bind_lanes, bind_parts, extent, launch, place, stage, unroll

STEP_BYTES = 32
REGISTERS = 128
"""32-bit values that a lane holds at the engines' sub-group size, or twice as many with half the threads."""
SPARE = 16
"""Registers that go to the thread's payload, addresses and messages."""
SPEEDUP = 8
"""The engines' peak in float16 over the device's peak in float32. Bytes go twice as fast again."""
THREADS_TO_FILL = 4
"""An engine serves 8 threads, and is taken to be kept busy by one in this many."""
PART_BYTES = 0.125
"""What passing a byte of a split sum through local memory costs, in bytes from global memory."""
CACHED_BYTES = 2**17
"""Weights up to here stay in the nearest cache, so that prefetching them gains nothing."""
LAUNCH_BYTES = 2**19
"""What one more launch costs, likewise."""


@dataclass(frozen=True)
class EngineConfig(Config):
    """Knobs of a product on the engines."""

    lanes: int = field(default=16, metadata={"choices": (8, 16)})
    """The engines' sub-group size."""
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

    def tile(self, dtype: str) -> EngineTile:
        lines = getattr(self, "columns", 1)
        return EngineTile(Engine(dtype, self.lanes), self.blocks, self.pixels, self.split, self.depth, lines)


@dataclass(frozen=True)
class EngineNest:
    """The loops of the stage that stores a product's tiles."""

    places: Sequence[Loop]
    channel_block: Loop
    pixels: Sequence[Loop]
    """Within a tile. Parts of a split sum share out the first."""
    channel: Loop


E = TypeVar("E", bound=EngineConfig)


def _registers(product: EngineProduct) -> int:
    """Sums, the weights of one tap, and the inputs: all of them if taps share them, else one tap's."""
    lines = product.lines if product.read_lines == product.lines * product.taps else product.read_lines
    inputs = lines * product.pixels * WORDS // product.engine.lanes
    return product.slices * product.lines * product.pixels + product.slices * WORDS + inputs + SPARE


def _part_bytes(product: EngineProduct) -> int:
    tile = product.slices * product.engine.lanes * product.lines * product.pixels * 4
    return tile * product.split if product.split > 1 else 0


def _weight_bytes(product: EngineProduct) -> int:
    turns = product.rows * product.steps * product.taps
    return product.block_tiles * turns * product.slices * product.engine.lanes * WORDS * 4


def beyond(family: Family, lanes: int, sub_groups: int, local_memory: int, registers: int) -> str | None:
    """Which of the family's limits a kernel on its engines would pass."""
    if lanes != min(family.lanes):
        return f"the engines of {family.name} take {min(family.lanes)} lanes, not {lanes}"
    if sub_groups * lanes > family.work_group:
        return f"it needs a work-group of more than {family.work_group}"
    if local_memory > family.local_memory:
        return f"it needs {local_memory} bytes of local memory, and {family.name} has {family.local_memory}"
    if registers > 2 * REGISTERS:
        return f"it needs {registers} registers a lane, and {family.name} has {2 * REGISTERS}"
    return None


class OnEngines(Template[W, E]):
    """Base of the templates that accumulate a tile with `dpas`."""

    requires = frozenset({MATRIX_ENGINES})
    lanes: ClassVar[tuple[int, ...]] = (8, 16)
    takes_open_sizes = True
    dtypes: tuple[str, ...] = ("float16", *BYTES)

    def product(self, workload: W, config: E) -> EngineProduct:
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
        blocks = ceil_div(whole.channels // whole.groups, BLOCK)
        blocks = capped(config.blocks, blocks) if whole.groups == 1 else largest_divisor(blocks, config.blocks)
        depth = largest_divisor(whole.steps, config.depth)
        config = dataclasses.replace(config, blocks=blocks, pixels=pixels, depth=depth)
        product = self.product(workload, config)
        split = largest_divisor(product.steps, config.split)
        gang = 1 if split > 1 else largest_divisor(product.block_tiles, config.gang)
        turns, weights = product.steps // split * product.rows, _weight_bytes(product)
        wanted = not is_open(weights) and config.prefetch < turns and weights > CACHED_BYTES
        prefetch = config.prefetch if wanted else 0
        return dataclasses.replace(config, split=split, gang=gang, prefetch=prefetch)

    def misfit(self, workload: W, config: E, family: Family) -> str | None:
        product = self.product(workload, config)
        return beyond(family, config.lanes, config.split * config.gang, _part_bytes(product), _registers(product))

    def promising(self, workload: W, config: E, family: Family) -> bool:
        return config.split == 1 or self.effort(workload.typical(), config).threads <= 4 * family.threads

    def effort(self, workload: W, config: E) -> Effort:
        """Its operations count at the engines' peak, so that a rate is a share of that."""
        product = self.product(workload, config)
        tiles, turns = math.prod(product.places) * product.block_tiles, product.rows * product.steps * product.taps
        columns = product.slices * config.lanes
        flops = 2 * tiles * turns * columns * product.lines * product.pixels * BLOCK / SPEEDUP
        traffic = _weight_bytes(product) + PART_BYTES * tiles * _part_bytes(product)
        traffic += 2 * self.copied(workload, config) + LAUNCH_BYTES * max(len(self.stages(config)) - 1, 0)
        return Effort(flops, tiles * config.split * THREADS_TO_FILL, traffic, _registers(product))

    def schedule_tiles(self, sch: s_tir.Schedule, nest: EngineNest, workload: W, config: E) -> None:
        """Tile, accumulate, store, bind; and give each copy its launch."""
        product = self.product(workload, config)
        gangs, member, block = sch.split(nest.channel_block, [None, config.gang, config.blocks])
        piece, lane = sch.split(nest.channel, [None, config.lanes])
        sch.reorder(*nest.places, gangs, member, block, *nest.pixels, piece, lane)
        step = accumulate(sch, member, product, config.prefetch)

        store, part = sch.split(nest.pixels[0], [None, config.split])
        sch.reorder(part, block, store)
        bind_parts(sch, part)
        bind_lanes(sch, lane)
        unroll(sch, block, store, *nest.pixels[1:], piece)
        bind_parts(sch, member)
        launch(sch, [*nest.places, gangs])
        tensorize(sch, sch.get_sblock("sums"), step, product.engine)
        if _registers(product) > REGISTERS:
            sch.annotate(step, LARGE_REGISTERS, 1)
        for name in self.stages(config)[:-1]:
            copy(sch, name)


def accumulate(sch: s_tir.Schedule, tile: Loop, product: EngineProduct, prefetch: int = 0) -> Loop:
    """Compute one tile in each iteration of a loop, from inputs and weights in registers. Returns its first loop."""
    if (parts := stage(sch, "parts")) is not None:
        *_, tile, piece, line, fragment, pixel, lane = place(sch, parts, tile, "shared")
        unroll(sch, piece, line, fragment, pixel)
        bind_lanes(sch, lane)
    *_, piece, line, fragment, pixel, lane, step, row, tap, word, k = place(sch, sch.get_sblock("sums"), tile)
    sch.reorder(step, row, tap, piece, line, fragment, pixel, lane, word, k)
    shared = product.read_lines < product.lines * product.taps or (product.engine.lanes == 16 and product.taps == 2)
    *_, read, pixel, lane = place(sch, sch.get_sblock("inputs"), row if shared else tap)
    load(sch, pixel, lane, read)
    *_, read, word, lane = place(sch, sch.get_sblock("weights"), tap)
    load(sch, sch.fuse(read, word), lane)
    unroll(sch, tap, piece, line, fragment)
    if prefetch:
        sch.annotate(row if product.rows > 1 else step, STREAM, [prefetch])
    if parts is not None:
        bind_parts(sch, tile)
    return step


def load(sch: s_tir.Schedule, row: Loop, lane: Loop, *blocks: Loop) -> None:
    """Copy rows to registers, by 2-D block reads where they qualify."""
    sch.annotate(row, RECTANGLE, 1)
    unroll(sch, *blocks, row)
    bind_lanes(sch, lane)


def tensorize(sch: s_tir.Schedule, sums: Block, step: Loop, engine: Engine) -> None:
    """Clear sums ahead of their loop, and put the instruction in it. This comes when all else is done."""
    outer = [sch.get(loop) for loop in sch.get_loops(sums)].index(sch.get(step))
    *registers, lane = sch.get_loops(sch.decompose_reduction(sums, step))[outer:]
    unroll(sch, *registers)
    bind_lanes(sch, lane)
    sch.tensorize(sch.get_loops(sums)[-4], intrinsic(engine))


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
