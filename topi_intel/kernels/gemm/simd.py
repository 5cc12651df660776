"""The tiled product on the vector units: its definition, its knobs and its schedule.

A lane is one output channel of a block. Every lane needs the same
inputs, which come as a *line*, and weights of its own:

    sums[pixel, block, lane] = sum of line[step, row, pick(pixel, tap, k)] * weights[step, row, tap, k, block, lane]
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvm import s_tir, te

from ...lowering.dpas import LARGE_REGISTERS
from ...lowering.prefetch import INPUTS, PREFETCH
from ...lowering.rolling import ROLLED
from ...shapes.sizes import below, capped, is_open
from ...target import Family
from ...workloads import Workload
from ..base import Config, Effort, Template, W
from ..operand import BLOCK, Expr, Operand, ceil_div, round_up
from ..steps import Block, Loop, bind_lanes, bind_parts, compute_at, extent, launch, stage, unroll
from .product import Product, Tile
from .tiling import largest_divisor
from .weights import Dot, term_size

HALF_TERMS = 160
"""Most products that are added up in float16 before the sum moves to float32."""


@dataclass(frozen=True)
class SimdTile(Tile):
    """A tile on the vector units."""

    def product(self, workload: Workload, grid: Sequence[int], **extents: Any) -> SimdProduct:
        """A workload's product in these tiles."""
        return SimdProduct(**self.extents(workload, grid), dot=Dot.of(workload), **extents)


@dataclass(frozen=True, kw_only=True)
class SimdProduct(Product):
    """A product on the vector units."""

    depth: int
    """Input channels in a step."""
    line: int
    """Inputs that a tile needs for one step and row."""
    dot: Dot | None
    """For bytes, whose inputs and weights come, and are counted, in words."""
    by_steps: bool = False
    """Whether each step has a sum of its own, so that it need not wait for the last step's additions."""

    @property
    def sum_blocks(self) -> int:
        """Blocks of sums in a tile."""
        return self.blocks + self.asymmetric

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
        factor: Callable[..., Expr] | None = None,
    ) -> Callable[..., Expr]:
        """The stages, and a reader `(tile_index, channel_block, pixel, lane, second=0)` of their result.

        Takes `line(tile_index, group, step, row, position)`, `pick(pixel, tap, k)` and
        `weight(tile_index, block_tile, step, row, tap, k, block, lane)`; and asymmetric weights' zero points.
        With `by_steps`, `factor(block_tile, step, block, lane)` multiplies each step's sum.
        """
        lines = self.operand("line", (self.groups, self.steps, self.rows, round_up(self.line, BLOCK)), line)
        weights = self.weights((self.depth, self.sum_blocks, BLOCK), weight)
        dtype = str(lines.dtype)
        steps = self.steps // self.split
        # A kernel row is never cut, so a very long one adds up in float32 from the start.
        too_long = dtype == "float16" and self.taps * self.depth > 2 * HALF_TERMS
        adds = "float32" if too_long or str(weights.dtype) == "bfloat16" else str(weights.dtype)
        run = largest_divisor(steps, HALF_TERMS // (self.rows * self.taps * self.depth)) if adds == "float16" else steps
        run = 1 if self.by_steps else run
        # Where one step is already too long for float16, every kernel row starts a new sum.
        rows = 1 if adds == "float16" and self.rows * self.taps * self.depth > HALF_TERMS else self.rows
        segments = (1 if run == steps else steps // run) * (self.rows // rows)

        def add_up(*index: Expr) -> Expr:
            *tile_index, block_tile, part, segment, pixel, block, lane = index
            axes = dict(step=run, row=rows, tap=self.taps, k=self.depth)
            step, row, tap, k = over = [te.reduce_axis((0, extent), name) for name, extent in axes.items()]
            step = part * steps + segment // (self.rows // rows) * run + step
            row = segment % (self.rows // rows) + row
            shared = lines(*tile_index, self.group_of(block_tile), step, row, pick(pixel, tap, k))
            own = weights(*tile_index, block_tile, step, row, tap, k, block, lane)
            return te.sum((self.dot or operator.mul)(shared.astype(adds), own.astype(adds)), axis=over)

        outer, inner = (*self.grid, self.block_tiles, self.split), (self.pixels, self.sum_blocks, BLOCK)
        sums = te.compute((*outer, segments, *inner), add_up, name="sums")

        def total(*index: Expr) -> Expr:
            segment = te.reduce_axis((0, segments), "segment")
            own, (block_tile, part) = sums(*index[:-3], segment, *index[-3:]).astype("float32"), index[-5:-3]
            if self.by_steps and factor is not None:
                own *= factor(block_tile, part * steps + segment, *index[-2:])
            return te.sum(own, axis=segment)

        def only(*index: Expr) -> Expr:
            return sums(*index[:-3], 0, *index[-3:])

        totals = te.compute((*outer, *inner), total, name="totals") if segments != 1 else only
        joined = self.joined(totals, inner, dtype, zero_points)

        def result(tile_index: Sequence[Expr], channel_block: Expr, pixel: Expr, lane: Expr, second: int = 0) -> Expr:
            block_tile, block = self.find(channel_block, second)
            own, ones = (pixel, block, lane), (pixel, self.blocks, lane)
            return joined(tile_index, block_tile, channel_block * BLOCK + lane, own, ones)

        return result


SHARING = ("shuffle", "line", "patch", "direct")
GPU_SPARE = 20
"""Registers of a GPU lane that go to the thread's payload, addresses, reads in flight and gaps between them all."""
SPLIT_FLOPS = 16
"""Cost of passing one partial sum through local memory, in operations at the device's peak."""
GUARD_FLOPS = 16
"""Cost of computing one pixel's input address and masking it in the padding, in operations at the device's peak."""
ADDRESS_FLOPS = 4
"""Cost of computing one pixel's input address, in operations at the device's peak."""
STAGING_FLOPS = 12
"""What moving one input to local memory costs, counted in operations at the device's peak."""
START_FLOPS = 6000
"""Cost of starting a work-group on a CPU, in operations at the device's peak."""
OWN_CACHE = 768 * 1024
"""Bytes of weights that stay in a core's own cache from one tile to the next. Of twice as many, none stay."""
CLAMPED_PIXELS = 8
"""The most pixels whose own addresses a CPU keeps in registers. A taller tile is cut down, or shares a patch."""
PREFETCH_PASSES = 16
"""With more tiles of pixels than this, fetching the weights is a small part of the work."""
LONG_SUM = 128
"""Terms in a sum from which a CPU loses nothing if the epilogue is not unrolled. With 32 terms it loses a sixth."""


@dataclass(frozen=True)
class TileConfig(Config):
    """Knobs of a tiled product."""

    blocks: int = 1
    """Blocks of 16 output channels in a tile."""
    pixels: int = 1
    """Pixels, or rows of a matrix, in a tile."""
    share: str = field(default="shuffle", metadata={"choices": SHARING})
    """How lanes get the inputs: from each other's registers, from local memory that holds a line or the tile's whole
    patch, or each straight from global memory."""
    unroll: int = BLOCK
    """Input channels in the body of the innermost loop."""
    split: int = 1
    """Sub-groups that each take a part of the sum."""
    cache_kb: int = field(default=0, metadata={"least": 0})
    """Weights that neighbouring tiles go through before they move to the next pixels, in KiB."""
    repeat: int = 1
    """Tiles of pixels that a work-group does in turn, where each is too short to be worth starting one."""

    @property
    def in_turn(self) -> bool:
        """Whether one sub-group loops over neighbouring tiles, because a CPU pays for each work-group it starts."""
        return self.share in ("patch", "direct")

    @property
    def tile(self) -> SimdTile:
        return SimdTile(self.blocks, self.pixels, self.split)


@dataclass(frozen=True)
class Nest:
    """The loops of the stage that stores a product's tiles."""

    grid: Sequence[Loop]
    channel_block: Loop
    pixel: Loop
    lane: Loop
    leading: Sequence[Loop] = ()
    """Loops that the weights depend on, which therefore run outermost."""


T = TypeVar("T", bound=TileConfig)


class Tiled(Template[W, T]):
    """Base of the templates that accumulate a tile of pixels by channel blocks in registers."""

    packed = True
    takes_open_sizes = True
    streams = 1
    """Sequential streams in which a CPU reads weights that are used once, so that more reads are in flight."""

    def product(self, workload: W, config: T) -> SimdProduct:
        """The product's extents."""
        raise NotImplementedError

    def most_pixels(self, workload: W, config: T) -> int:
        """The length of the axis that tiles of pixels lie along."""
        raise NotImplementedError

    def guarded(self, workload: W) -> bool:
        """Whether reading an input takes a test, which is too slow to repeat for every product."""
        return False

    def clamps(self, workload: W, config: T) -> bool:
        """Whether each pixel of a tile has an address of its own, because their axis may end inside the tile."""
        return False

    def stores_once(self, config: T) -> bool:
        return True

    def inputs_ahead(self, workload: W) -> int:
        """Steps by which a CPU prefetches a tile's inputs, which lie too far apart for its own prefetcher."""
        return 0

    def stage_weights(self, sch: s_tir.Schedule, step: Loop) -> None:
        """Schedule any stages that the weights of a step are computed from."""

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        if family.gpu:
            pixels: Sequence[int] = (1, 2, 4, 6, 7, 8, 12, 14, 16)
            return dict(blocks=(1, 2, 3, 4), pixels=pixels, split=(1, 2, 4, 8), cache_kb=(0, 256))
        pixels = (1, 2, 3, 4, 5, 6) if family.registers < 16 else (1, 4, 5, 6, 7, 8, 9, 10, 12, 14)
        loops = dict(unroll=(4, 16), cache_kb=(0, 64, 320, 1280), repeat=(1, 16))
        return dict(blocks=(1, 2, 3, 4), pixels=pixels, share=SHARING, **loops)

    def fit(self, workload: W, config: T) -> T:
        pixels = capped(config.pixels, self.most_pixels(workload, config))
        product = self.product(workload, dataclasses.replace(config, pixels=pixels))
        blocks = product.fitting_blocks(config.blocks)
        if (
            config.share == "direct"
            and pixels > CLAMPED_PIXELS
            and self.clamps(workload, dataclasses.replace(config, pixels=pixels))
        ):
            config, pixels = (
                (config, CLAMPED_PIXELS) if blocks > 2 else (dataclasses.replace(config, share="patch"), pixels)
            )
        config = dataclasses.replace(
            config,
            blocks=blocks,
            pixels=pixels,
            unroll=product.depth if config.share == "shuffle" else largest_divisor(product.depth, config.unroll),
            split=largest_divisor(product.steps, config.split) if config.share in ("shuffle", "direct") else 1,
        )
        product = self.product(workload, config)
        gang = gang_of(product, config, workload.dtype)
        cache_kb = ceil_div(gang * _weight_bytes(product, workload.dtype), 1024) if gang > 1 else 0
        few = not config.in_turn or below(math.prod(product.grid), PREFETCH_PASSES + 1)
        return dataclasses.replace(config, cache_kb=cache_kb, repeat=1 if few else config.repeat)

    def misfit(self, workload: W, config: T, family: Family) -> str | None:
        product, size = self.product(workload, config), term_size(workload.dtype)
        if config.share == "direct" and self.guarded(workload):
            return "share=direct would test the padding at every product"
        if config.share == "patch" and product.groups > 1:
            return "share=patch needs all output channels to read the same inputs"
        if config.split * BLOCK > family.work_group:
            return f"split={config.split} needs a work-group of more than {family.work_group}"
        lines = product.steps * product.rows if config.share == "patch" else config.split
        in_memory = config.share in ("line", "patch") or (config.share == "shuffle" and not family.sub_groups)
        memory = in_memory * lines * round_up(product.line, BLOCK) * size
        memory += (config.split > 1) * config.split * product.sum_blocks * config.pixels * BLOCK * 4
        if not below(memory, family.local_memory + 1):
            return f"it needs {memory} bytes of local memory, and {family.name} has {family.local_memory}"
        registers = self.effort(workload.typical(), config).registers + (GPU_SPARE if family.gpu else 0)
        if registers > (most := family.registers * self.occupies(config, family)):
            return f"it needs {registers:g} registers a lane, and {family.name} has {most}"
        return None

    def promising(self, workload: W, config: T, family: Family) -> bool:
        # Too few accumulators cannot hide the latency of a multiply-add.
        product = self.product(workload := workload.typical(), config)
        possible = min(self.most_pixels(workload, config), 16) * min(ceil_div(product.channels, BLOCK), 4)
        enough = config.blocks * config.pixels >= min(possible // 2, 8, family.registers // 2)
        needless = config.split > 1 and self.effort(workload, config).threads > 4 * family.threads
        # A CPU gains from an order of tiles or a shorter loop only where one sub-group does the tiles in turn.
        plain = config.cache_kb == 0 and config.unroll == product.depth
        return enough and not needless and (family.gpu or config.in_turn or plain)

    def effort(self, workload: W, config: T) -> Effort:
        product, size = self.product(workload, config), term_size(workload.dtype)
        tiles = math.prod(product.grid) * product.block_tiles
        sums = product.sum_blocks * config.pixels
        line = ceil_div(product.line, BLOCK) if config.share == "shuffle" and product.line > BLOCK else 0.5
        registers = (sums + product.sum_blocks + line) * size / 4 + (sums if size < 4 else 0)
        weights = product.block_tiles * _weight_bytes(product, workload.dtype)
        threads = tiles * config.split // (gang_of(product, config, workload.dtype) if config.in_turn else 1)
        flops = 2 * tiles * sums * BLOCK * product.terms
        if config.split > 1:
            flops += SPLIT_FLOPS * tiles * config.split * sums * BLOCK
        if config.share in ("line", "patch"):
            flops += STAGING_FLOPS * threads * product.steps * product.rows * round_up(product.line, BLOCK)
        threads = ceil_div(threads, config.repeat)
        again = refetched(_weight_bytes(product, workload.dtype), tiles - product.block_tiles)
        return Effort(flops + START_FLOPS * threads * config.in_turn, threads, weights, registers, again)

    def occupies(self, config: T, family: Family) -> int:
        return 1 + _is_large(config, family)

    def schedule_tiles(self, sch: s_tir.Schedule, nest: Nest, workload: W, config: T, family: Family) -> None:
        """Tile, accumulate, share the inputs, load the weights, bind."""
        product = self.product(workload, config)
        gang = gang_of(product, config, workload.dtype)
        gangs, block_tile, block = sch.split(nest.channel_block, [None, gang, product.stored_blocks])
        outer = [*nest.leading, gangs, *nest.grid]
        sch.reorder(*outer, block_tile, nest.lane, block, nest.pixel)

        passes = math.prod(extent(sch, loop) for loop in nest.grid)
        ahead = gang * product.terms * config.blocks * BLOCK
        waits = config.in_turn and not family.gpu and not is_open(passes, ahead)
        prefetch = (ahead, passes) if waits and 1 < passes <= PREFETCH_PASSES else None
        streams = self.streams if waits and passes == 1 and config.share == "direct" else 1
        inputs_ahead = self.inputs_ahead(workload) * (waits and config.share == "direct")
        reductions = multiply(sch, block_tile, config, family, outer[-1], prefetch, streams, inputs_ahead)
        self.stage_weights(sch, reductions[0][1])

        bind_lanes(sch, nest.lane)
        store, part = sch.split(nest.pixel, [None, config.split])
        sch.reorder(part, block, store)
        bind_parts(sch, part)
        if family.gpu or below(product.terms, LONG_SUM) or product.stored_blocks * config.pixels == 1:
            unroll(sch, block, store)
        else:
            sch.annotate(block if product.stored_blocks > 1 else store, ROLLED, 1)
        launch(sch, outer if config.in_turn else [*outer, block_tile], config.repeat)
        for reduction, loop in reductions:
            sch.decompose_reduction(reduction, loop)


def multiply(
    sch: s_tir.Schedule,
    tile: Loop,
    config: TileConfig,
    family: Family,
    patch: Loop = None,
    prefetch: tuple[int, int] | None = None,
    streams: int = 1,
    inputs_ahead: int = 0,
) -> list[tuple[Block, Loop]]:
    """Compute one tile in each iteration of a loop. Returns the reductions, to be decomposed when all else is done."""
    reductions, (step, row, tap, k, pixel, block) = _accumulate(sch, tile)
    if _is_large(config, family):
        sch.annotate(step, LARGE_REGISTERS, 1)
    if prefetch:  # A few at a time: a long burst waits for the core's fill buffers.
        sch.annotate(next((loop for loop in (tap, row) if extent(sch, loop) > 1), step), PREFETCH, list(prefetch))
    _share_inputs(sch, config, patch if config.share == "patch" else row)
    outer_k, read, inner = _split_depth(sch, config, family, k)
    if inputs_ahead and extent(sch, outer_k) > 1:
        sch.annotate(outer_k, INPUTS, [inputs_ahead])
    if streams > 1:
        stream, step = sch.split(step, [largest_divisor(extent(sch, step), streams), None])
        sch.reorder(step, row, tap, outer_k, stream)
        reductions[0] = reductions[0][0], step
    *_, weight_k, weight_block, _ = compute_at(sch, sch.get_sblock("weights"), read)
    unroll(sch, read, inner, weight_k, weight_block)
    unroll(sch, pixel, block)
    if config.share == "shuffle":
        unroll(sch, tap)
    return reductions


def _is_large(config: TileConfig, family: Family) -> bool:
    """Whether to ask for the large register file. The compiler may spill once sums fill 3/8 of the usual one."""
    return family.large_registers and config.blocks * config.pixels > family.registers * 3 // 8


def refetched(size: float, passes: int) -> float:
    """How much of so many further passes over `size` bytes misses a core's own cache."""
    return size * passes * min(max(size / OWN_CACHE - 1, 0), 1)


def _weight_bytes(product: SimdProduct, dtype: str) -> int:
    """The weights of one block tile."""
    return product.terms * product.sum_blocks * BLOCK * term_size(dtype)


def gang_of(product: SimdProduct, config: TileConfig, dtype: str) -> int:
    """Block tiles that follow each other on the same pixels."""
    if is_open(product.terms):
        return 1
    return largest_divisor(product.block_tiles, config.cache_kb * 1024 // _weight_bytes(product, dtype))


def _accumulate(sch: s_tir.Schedule, tile: Loop) -> tuple[list[tuple[Block, Loop]], list[Loop]]:
    """Nest the stages that add a tile up. Returns each reduction with its first loop, and the loops of the sums."""
    parts, totals, sums = (stage(sch, name) for name in ("parts", "totals", "sums"))
    reductions, threads = [], []
    if parts is not None:
        *_, part, pixel, block, lane = compute_at(sch, parts, tile, "shared")
        sch.reorder(lane, pixel, block)
        unroll(sch, pixel, block)
        threads.append((part, lane))
        tile = lane
    if totals is not None:
        *_, part, pixel, block, lane, segment = compute_at(sch, totals, tile)
        sch.reorder(lane, segment, pixel, block)
        unroll(sch, pixel, block)
        threads.append((part, lane))
        reductions.append((totals, segment))
        tile = segment
    *_, part, _, pixel, block, lane, step, row, tap, k = compute_at(sch, sums, tile)
    loops = [step, row, tap, k, pixel, block]
    sch.reorder(lane, *loops)
    part, lane = [*threads, (part, lane)][0]
    bind_parts(sch, part)
    bind_lanes(sch, lane)
    return [(sums, step), *reductions], loops


def _share_inputs(sch: s_tir.Schedule, config: TileConfig, loop: Loop) -> None:
    """The lanes load the line together, each every sixteenth input."""
    line = sch.get_sblock("line")
    if config.share == "direct":
        sch.compute_inline(line)
        return
    position = compute_at(sch, line, loop, "warp" if config.share == "shuffle" else "shared")[-1]
    # The line is defined up to a whole number of pieces, so all lanes load the last piece too.
    piece, lane = sch.split(position, [None, BLOCK], disable_predication=True)
    unroll(sch, piece)
    bind_lanes(sch, lane)


def _split_depth(sch: s_tir.Schedule, config: TileConfig, family: Family, k: Loop) -> list[Loop]:
    """Input channels as loops over the unrolled bodies, over block reads of weights, and over what one read brings."""
    weights = sch.get(sch.get_sblock("weights")).writes[0].source
    blocks = int(weights.shape[-2])  # Zero points take one more than the config has.
    together = largest_divisor(config.unroll, family.widest_block(weights.dtype.bits // 8) // blocks)
    return list(sch.split(k, [extent(sch, k) // config.unroll, config.unroll // together, together]))
