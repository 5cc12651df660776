"""The inverted residual in one kernel, for the CPU runtime.

A work-group is one sub-group. It makes a patch of the result, `step` rows at a time. For each chunk of the hidden
channels it expands the new rows into a ring in local memory, and slides the depthwise window over that ring. The
projection then reads the step's depthwise results, which never leave local memory either.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from ...shapes.sizes import capped, is_open
from ...shapes.symbolic import expression
from ...target import Family
from ...workloads import Conv2d, InvertedResidual
from ...workloads.base import span
from ..base import Config, Effort
from ..composite import Chain, Fused
from ..gemm.register_tile import (
    DEPTH,
    EPILOGUE_TERMS,
    MOST_PIXELS,
    RegisterTile,
    Turn,
    best_tiles,
    blocked,
    each_sum,
    multiply,
    pack_terms,
    tile_starts,
)
from ..gemm.simd import START_FLOPS, refetched
from ..gemm.tiling import largest_divisor
from ..imperative import Array, Routine
from ..matching import template
from ..operand import BLOCK, Expr, Weights, ceil_div, round_up, unravel, zero_padded
from .match import is_first_layer

_WINDOW_TAP = 1.3
"""What a tap of the depthwise window costs, in multiply-adds at the peak: most have a load of their own."""
_COPY_FLOPS = 8
_STRIPS = 1.15
"""How much longer strips take than whole rows: their loops' counts vary, and their reads are short."""
_FIRST_CACHE = 40 * 1024
_SECOND_CACHE_FLOPS = 0.2
"""Cost of a byte of local memory that has left a core's first cache by the time it is read."""


@dataclass(frozen=True)
class InvertedConfig(Config):
    template = "inverted_residual"
    rows: int = 1
    """Rows of a work-group's patch."""
    columns: int = 1
    """Its columns."""
    step: int = 1
    """Rows that it makes at a time."""
    blocks: int = 1
    """Blocks of 16 hidden channels in a chunk, and so in a tile of the expansion."""
    pixels: int = 1
    """Pixels in a tile of the expansion."""
    window_pixels: int = 1
    """Pixels in a tile of the depthwise layer."""
    projection_blocks: int = 1
    projection_pixels: int = 1
    split: int = 1
    """Work-groups that share out a patch's output channels. Each redoes the layers before the projection."""

    @property
    def expansion(self) -> RegisterTile:
        return RegisterTile(self.pixels, self.blocks)

    @property
    def projection(self) -> RegisterTile:
        return RegisterTile(self.projection_pixels, self.projection_blocks)


def hidden_layer(block: InvertedResidual) -> Conv2d:
    """The depthwise layer. An elementwise one has the extents of a window of one tap."""
    if block.kernel:
        return block.part("depthwise")  # type: ignore[no-any-return]
    return Conv2d(block.data, (block.data[1], 1, 1, 1), groups=block.data[1], dtype=block.dtype)


def reads_picture(block: InvertedResidual) -> bool:
    """Whether the expansion is a network's first layer, which reads plain NCHW."""
    return bool(block.expansion) and is_first_layer(block.part("expansion"))


def declines_layers(block: InvertedResidual) -> str | None:
    """Why no template runs these layers in one kernel."""
    first, window = block.part("expansion"), hidden_layer(block)
    if first and not reads_picture(block) and ((*first.kernel, *first.stride) != (1, 1, 1, 1) or any(first.padding)):
        return "its expansion is neither 1×1 nor a first layer"
    if window.padding[1] >= span(window.kernel[1], window.dilation[1]):
        return "its padding is wider than its window"
    return None


class _Patch:
    """The extents of a work-group's share."""

    def __init__(self, block: InvertedResidual, config: InvertedConfig) -> None:
        self.block, self.config, self.window = block, config, hidden_layer(block)
        window = self.window
        self.spans = tuple(map(span, window.kernel, window.dilation))
        self.chunks = ceil_div(window.data[1], config.blocks * BLOCK)
        self.ring = (config.step - 1) * window.stride[0] + self.spans[0]
        """Rows of the ring."""
        self.pitch = (config.columns - 1) * window.stride[1] + self.spans[1]
        """Its columns, padding included."""
        self.whole_rows = config.columns == window.output[3] and not is_open(window.data[3])
        inside = self.pitch - window.padding[1]
        self.expanded = min(window.data[3], inside) if self.whole_rows else self.pitch
        """The most columns that the expansion computes."""
        self.rings = self.chunks if block.outputs and config.step < config.rows else 1
        """Chunks whose rings must last from one step to the next."""

    @property
    def grid(self) -> tuple[int, ...]:
        """Work-groups by image, rows, columns and channels. Without a projection, nothing joins the chunks."""
        batch, _, height, width = self.window.output
        patches = ceil_div(height, self.config.rows), ceil_div(width, self.config.columns)
        return batch, *patches, self.config.split if self.block.outputs else self.chunks

    @property
    def lines(self) -> tuple[int, int]:
        """The count and the length of the lines of inputs that are copied for one row of the expansion.

        A first layer has one for each channel and kernel row. A strip has one for each block of channels, so that a
        tile's addresses need no clamps. Whole rows are read where they lie.
        """
        if not reads_picture(self.block):
            copies = self.block.expansion and not self.whole_rows
            return ceil_div(self.block.data[1], BLOCK) if copies else 0, self.expanded * BLOCK
        first = self.block.part("expansion")
        length = (self.expanded - 1) * first.stride[1] + first.kernel[1]
        return first.data[1] * first.kernel[0], round_up(length, BLOCK)

    @functools.cached_property
    def arrays(self) -> dict[str, int]:
        """Floats of local memory."""
        block, config, chunk = self.block, self.config, self.config.blocks * BLOCK
        return {
            "lines": self.ring * math.prod(self.lines),
            "ring": self.rings * chunk * self.ring * self.pitch * bool(block.kernel),
            "hidden": self.chunks * chunk * config.step * config.columns * bool(block.outputs),
        }


class _Writer:
    """The statements of one work-group. Rows of the ring count from the top of the padding."""

    def __init__(self, code: Routine, chain: Chain, patch: _Patch, group: Expr, lane: Expr) -> None:
        self.code, self.chain, self.patch, self.lane = code, chain, patch, lane
        self.block, self.config, self.window, self.data = patch.block, patch.config, patch.window, chain.inputs["data"]
        self.local = {name: code.array(size, "float32", name, "shared") for name, size in patch.arrays.items() if size}
        self.image, band, strip, self.share = unravel(group, patch.grid)
        self.first_row, padding = band * self.config.rows, self.window.padding[1]
        # The patch's first column and its count of them; and the same of the expansion, which starts so far into a row
        # of the ring.
        self.left, self.columns = 0, self.config.columns
        self.origin, self.expanded, self.skipped = 0, patch.expanded, padding
        if not patch.whole_rows:
            self.left = strip * self.config.columns
            self.columns = tirx.min(expression(self.window.output[3]) - self.left, self.config.columns)
            corner = self.left * self.window.stride[1] - padding
            self.origin, self.skipped = tirx.max(corner, 0), tirx.max(-corner, 0)
            self.expanded = tirx.max(tirx.min(expression(self.window.data[3]), corner + patch.pitch) - self.origin, 0)

    def write(self) -> None:
        code, config, patch, (stride, _) = self.code, self.config, self.patch, self.window.stride
        if self.block.kernel and patch.whole_rows:
            with code.loop(patch.rings * config.blocks * patch.ring, "ring_row") as row:
                self._clear_padding(lambda column: (row * patch.pitch + column) * BLOCK + self.lane)
        with self._steps() as (step, top, rows):
            first = top * stride + tirx.min(step, 1) * max(patch.spans[0] - stride, 0)
            fresh = (top + rows - 1) * stride + patch.spans[0] - first
            if "lines" in self.local:
                with code.loop(fresh, "new_row") as new:
                    self._copy_lines(first + new, new)
                code.barrier()
            with self._chunks() as chunk:
                if self.block.kernel:
                    with code.loop(fresh, "new_row") as new:
                        self._fill_row(chunk, first + new, new)
                with code.loop(config.blocks, "block") as block, code.loop(rows, "row") as row:
                    with tile_starts(code, self.columns, config.window_pixels, "window_tile") as (_, start):
                        self._slide(chunk, block, top, row, start)
            code.barrier()
            if self.block.outputs:
                self._project(top, rows)
                code.barrier()

    @contextlib.contextmanager
    def _steps(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Each step's number, first row and count of rows."""
        config, height = self.config, self.window.output[2]
        even = not is_open(height) and height % config.rows == 0
        own = config.rows if even else tirx.min(expression(height) - self.first_row, config.rows)
        with self.code.loop((own + (config.step - 1)) // config.step, "step") as step:
            full = config.step == 1 or (even and config.rows % config.step == 0)
            rows = config.step if full else tirx.min(own - step * config.step, config.step)
            yield step, self.first_row + step * config.step, rows

    def _chunks(self) -> contextlib.AbstractContextManager[Expr]:
        if self.block.outputs:
            return self.code.loop(self.patch.chunks, "chunk")
        return contextlib.nullcontext(self.share)

    def _channel(self, chunk: Expr, block: Expr) -> Expr:
        return (chunk * self.config.blocks + block) * BLOCK + self.lane

    def _read(self, channel: Expr, y: Expr, x: Expr) -> Expr:
        return self.data.guarded(self.image, channel, y, x, fill=0, inside=(0, 2, 3))

    def _within(self, x: Expr, width: int) -> Expr:
        """A column for an epilogue to read at. Only in a strip can a tile pass the last."""
        return x if self.patch.whole_rows else tirx.min(x, expression(width - 1))

    def _in_ring(self, chunk: Expr, block: Expr, row: Expr, column: Expr) -> Expr:
        patch = self.patch
        plane = chunk * self.config.blocks + block if patch.rings > 1 else block
        return ((plane * patch.ring + row % patch.ring) * patch.pitch + column) * BLOCK + self.lane

    def _clear_padding(self, at: Callable[[Expr], Expr]) -> None:
        for start, end in ((0, self.skipped), (self.skipped + self.expanded, self.patch.pitch)):
            with self.code.loop(end - start, "column") as column:
                self.local["ring"][at(start + column)] = 0

    def _copy_lines(self, row: Expr, number: Expr) -> None:
        (count, length), y = self.patch.lines, row - self.window.padding[0]
        with self.code.loop(count, "line") as line, self.code.loop(length // BLOCK, "piece") as piece:
            index = self.image, line * BLOCK + self.lane, y, self.origin + piece
            if reads_picture(self.block):
                first = self.block.part("expansion")
                down = y * first.stride[0] + line % first.kernel[0] - first.padding[0]
                across = self.origin * first.stride[1] + piece * BLOCK + self.lane - first.padding[1]
                index = self.image, line // first.kernel[0], down, across
            at = (number * count + line) * length + piece * BLOCK + self.lane
            self.local["lines"][at] = self.data.guarded(*index, fill=0, inside=[0])

    def _fill_row(self, chunk: Expr, row: Expr, number: Expr) -> None:
        """One row of a chunk's ring: zeros in the padding, and else the expansion or the data."""
        code, patch, ring, y = self.code, self.patch, self.local["ring"], row - self.window.padding[0]
        height = expression(self.window.data[2])
        with code.when(tirx.any(y < 0, y >= height)):
            with code.loop(self.config.blocks, "block") as block, code.loop(patch.pitch, "column") as at:
                ring[self._in_ring(chunk, block, row, at)] = 0
        with code.when(tirx.all(y >= 0, y < height)):
            if self.block.expansion:
                self._expand(chunk, row, number)
            else:
                with code.loop(self.expanded, "column") as at:
                    value = self._read(self._channel(chunk, 0), y, self.origin + at)
                    ring[self._in_ring(chunk, 0, row, self.skipped + at)] = value
            if not patch.whole_rows:  # A tile may have run on into the padding.
                with code.loop(self.config.blocks, "block") as block:
                    self._clear_padding(functools.partial(self._in_ring, chunk, block, row))

    def _expand(self, chunk: Expr, row: Expr, number: Expr) -> None:
        code, tile, y = self.code, self.config.expansion, row - self.window.padding[0]
        first, (count, length) = self.block.part("expansion"), self.patch.lines
        tiles, picture = ceil_div(self.patch.expanded, tile.pixels), reads_picture(self.block)
        with tile_starts(code, self.expanded, tile.pixels, "tile") as (turn, start):

            def inputs(pixel: Expr, step: Expr, k: Expr) -> Expr:
                if picture:
                    return self.local["lines"][(number * count + step) * length + (start + pixel) * first.stride[1] + k]
                if count:
                    return blocked(self.local["lines"], number * count, length // BLOCK, start + pixel, step, k)
                return self._read(step * DEPTH + k, y, start + pixel)

            ahead = Turn(number * tiles + turn, self.config.step * self.window.stride[0] * tiles)
            weights, depth = self.chain.inputs["expansion"], first.kernel[1] if picture else DEPTH
            biases = [self.chain.bias("expansion", self.image, self._channel(chunk, n)) for n in range(tile.blocks)]
            biased = all(bias is not None for bias in biases)
            sums = multiply(code, tile, self.lane, inputs, weights, chunk, depth, ahead, biases * biased)
            with each_sum(code, tile, sums) as (total, pixel, block):
                x = self._within(self.origin + start + pixel, self.window.data[3])
                index = self.image, self._channel(chunk, block), y, x
                value = self.chain.activated("expansion", total, index, biased)
                self.local["ring"][self._in_ring(chunk, block, row, self.skipped + start + pixel)] = value

    def _slide(self, chunk: Expr, block: Expr, top: Expr, row: Expr, start: Expr) -> None:
        """One tile of the depthwise or the elementwise layer."""
        code, config, y = self.code, self.config, top + row
        plane, channel = chunk * config.blocks + block, self._channel(chunk, block)
        bias = self.chain.bias("depthwise", self.image, channel) if self.block.kernel and self.block.outputs else None
        sums = self._window_sums(chunk, block, y, start, bias) if self.block.kernel else None
        with code.unrolled(config.window_pixels, "pixel") as pixel:
            index = self.image, channel, y, self._within(self.left + start + pixel, self.window.output[3])
            layer, total = ("elementwise", self._read(*index[1:])) if sums is None else ("depthwise", sums[pixel])
            if self.block.outputs:
                at = plane * config.step * config.columns + row * self.columns + start + pixel
                self.local["hidden"][at * BLOCK + self.lane] = self.chain.activated(
                    layer, total, index, bias is not None
                )
            else:
                self._store(total, plane, y, self.left + start + pixel, start + pixel < self.columns)

    def _window_sums(self, chunk: Expr, block: Expr, y: Expr, start: Expr, bias: Expr | None) -> Array:
        code, window, count = self.code, self.window, self.config.window_pixels
        (height, width), weights = window.kernel, self.chain.inputs["depthwise"]
        sums, first = code.array(count, "float32", "window"), 0 if bias is None else code.let(bias, "bias")
        with code.unrolled(count, "pixel") as pixel:
            sums[pixel] = first
        with (code.unrolled if height <= 3 else code.loop)(height, "kernel_row") as kernel_row:
            row = y * window.stride[0] + kernel_row * window.dilation[0]
            with code.unrolled(width, "tap") as tap:
                at = chunk * self.config.blocks + block, kernel_row * width + tap, 0, self.lane
                weight = code.let(weights.read(*at), "weight")
                with code.unrolled(count, "pixel") as pixel:
                    column = (start + pixel) * window.stride[1] + tap * window.dilation[1]
                    sums[pixel] += self.local["ring"][self._in_ring(chunk, block, row, column)] * weight
        return sums

    def _project(self, top: Expr, rows: Expr) -> None:
        """A tile runs on across the rows of a step."""
        code, tile, weights = self.code, self.config.projection, self.chain.inputs["projection"]
        area, pixels = self.config.step * self.config.columns, rows * self.columns
        with code.loop(weights.shape[0] // self.config.split, "block_tile") as own:
            block_tile = self.share * (weights.shape[0] // self.config.split) + own if self.config.split > 1 else own
            with tile_starts(code, pixels, tile.pixels, "tile") as (turn, start):

                def inputs(pixel: Expr, step: Expr, k: Expr) -> Expr:
                    return blocked(self.local["hidden"], 0, area, start + pixel, step, k)

                ahead = Turn(turn, ceil_div(area, tile.pixels))
                sums = multiply(code, tile, self.lane, inputs, weights, block_tile, turn=ahead)
                with each_sum(code, tile, sums) as (total, pixel, block):
                    at = start + pixel
                    if self.patch.whole_rows:  # In this form the lowering joins the two again.
                        y, x = unravel(top * self.columns + at, self.window.output[2:])
                    elif self.config.step == 1:
                        y, x = top, self.left + at
                    else:
                        y, x = top + tirx.truncdiv(at, self.columns), self.left + tirx.truncmod(at, self.columns)
                    self._store(total, block_tile * tile.blocks + block, y, x, at < pixels)

    def _store(self, total: Expr, block: Expr, y: Expr, x: Expr, in_strip: Expr) -> None:
        real = block < ceil_div(self.block.output[1], BLOCK)
        with self.code.when(real if self.patch.whole_rows else tirx.all(real, in_strip)):
            self.chain.store(total, self.image, block, self.lane, y, x)


@template
class Inverted(Fused[InvertedResidual, InvertedConfig]):
    """By bands of rows in local memory."""

    config = InvertedConfig
    operators = (InvertedResidual,)

    def declines_family(self, family: Family) -> str | None:
        return f"{family.name} has too little local memory for one sub-group's rows" if family.gpu else None

    def declines(self, workload: InvertedResidual) -> str | None:
        return declines_layers(workload) if workload.dtype == "float32" else "it takes only float32"

    def reads_packed(self, workload: InvertedResidual) -> bool:
        return not reads_picture(workload)

    def fit(self, workload: InvertedResidual, config: InvertedConfig) -> InvertedConfig:
        _, hidden, height, width = hidden_layer(workload).output
        rows, columns = capped(config.rows, height), capped(config.columns, width)
        config = dataclasses.replace(config, rows=rows, columns=columns, step=min(config.step, rows))
        patch = _Patch(workload, config)
        # A tile must fit the step with the fewest rows: the last of a patch, or of the image.
        short = 1 if is_open(height) else min(n % config.step or config.step for n in (rows, height % rows))
        most = min(patch.expanded, patch.pitch - patch.window.padding[1])
        last_blocks = min(config.projection_blocks, max(1, ceil_div(workload.outputs, BLOCK)))
        return dataclasses.replace(
            config,
            split=largest_divisor(max(1, ceil_div(workload.outputs, last_blocks * BLOCK)), config.split),
            blocks=min(config.blocks, ceil_div(hidden, BLOCK)) if workload.expansion else 1,
            pixels=min(config.pixels, most) if workload.expansion else 1,
            window_pixels=min(config.window_pixels, columns),
            projection_blocks=last_blocks,
            projection_pixels=min(config.projection_pixels, short * columns) if workload.outputs else 1,
        )

    def misfit(self, workload: InvertedResidual, config: InvertedConfig, family: Family) -> str | None:
        registers = max(config.expansion.registers, config.projection.registers, config.window_pixels + 2)
        return self.declines_resources(family, 4 * sum(_Patch(workload, config).arrays.values()), registers)

    def _patches(self, workload: InvertedResidual, family: Family) -> Iterator[InvertedConfig]:
        """Bands for each core to have one or a few, cut into steps and strips that local memory can hold."""
        typical = workload.typical()
        batch, _, height, width = hidden_layer(typical).output
        bands = {1, *(ceil_div(n * family.threads, batch) for n in (1, 2, 4))}
        heights = {8, 16} if is_open(workload.output[2]) else {ceil_div(height, count) for count in bands}
        widths = [28] if is_open(workload.output[3]) else [ceil_div(width, n) for n in (1, 2, 4, 8, 16)]
        for rows, columns in itertools.product(sorted(heights), (n for n in widths if n == width or 14 <= n <= 160)):
            for step in sorted({ceil_div(rows, ceil_div(rows, n)) for n in (1, 2, 4, 8, 16)}):
                if step == 1 or step * columns <= 256:
                    yield InvertedConfig(rows, columns, step)

    def _tiled(
        self, workload: InvertedResidual, patch: InvertedConfig, family: Family, choices: int
    ) -> Iterator[InvertedConfig]:
        """With the best few tiles of each product."""
        hidden, outputs = (ceil_div(count, BLOCK) for count in (hidden_layer(workload).data[1], workload.outputs))
        # A first layer's neighbouring pixels share inputs, which the compiler keeps in registers.
        pixels = 10 if reads_picture(workload) else MOST_PIXELS
        most = self.fit(workload, dataclasses.replace(patch, pixels=pixels, projection_pixels=MOST_PIXELS))
        expansions = best_tiles(_Patch(workload, most).expanded, hidden, family, most.pixels)
        projections = best_tiles(most.step * most.columns, max(outputs, 1), family, most.projection_pixels)
        (window,) = best_tiles(most.columns, 1, family, min(10, family.registers // 2))
        for (pixels, blocks), (last_pixels, last_blocks) in itertools.product(
            expansions[:choices], projections[:choices]
        ):
            knobs = blocks, pixels, window.pixels, last_blocks, last_pixels
            for split in (1,) if workload.expansion else (1, family.threads, 2 * family.threads):
                yield InvertedConfig(most.rows, most.columns, most.step, *knobs, split)

    def entries(self, workload: InvertedResidual, family: Family) -> Sequence[tuple[InvertedConfig, float]]:
        patches = self._patches(workload, family)
        return [(config, 1.0) for patch in patches for config in self._tiled(workload, patch, family, 1)]

    def candidates(self, workload: InvertedResidual, family: Family) -> Sequence[InvertedConfig]:
        return [each for patch in self._patches(workload, family) for each in self._tiled(workload, patch, family, 2)]

    def effort(self, workload: InvertedResidual, config: InvertedConfig) -> Effort:
        patch = _Patch(workload, config)
        window, (batch, bands, strips, _) = patch.window, patch.grid
        blocks, height = patch.chunks * config.blocks, window.output[2]
        steps = bands * ceil_div(config.rows, config.step)
        expanded = min(window.data[2], height * window.stride[0]) + (bands - 1) * (patch.spans[0] - window.stride[0])
        columns = round_up(config.columns, config.window_pixels)
        flops = 2 * BLOCK * height * columns * blocks * (_WINDOW_TAP * math.prod(workload.kernel) + EPILOGUE_TERMS)
        if workload.expansion:
            flops += expanded * config.expansion.flops(patch.expanded, blocks, math.prod(workload.expansion[1:]))
        if workload.outputs:
            outputs = ceil_div(workload.outputs, BLOCK * config.split)
            flops += steps * config.projection.flops(config.step * config.columns, outputs, window.data[1])
        flops += _COPY_FLOPS * expanded * math.prod(patch.lines) * (1 if workload.outputs else patch.chunks)
        flops *= 1 if patch.whole_rows else _STRIPS
        for name, passes in (("ring", expanded / patch.ring * patch.chunks / patch.rings), ("hidden", steps)):
            size = 4 * patch.arrays[name]
            flops += _SECOND_CACHE_FLOPS * passes * max(size - _FIRST_CACHE // 2, 0)
        weights = 4 * sum(math.prod(slot.shape) for slot in workload.slots[1:])
        flops += _SECOND_CACHE_FLOPS * steps * weights / config.split * (weights > _FIRST_CACHE)
        threads, patches = math.prod(patch.grid), batch * bands * strips
        again = weights * (min(patches, 2) - 1) / 2 + refetched(weights / config.split, batch * strips * steps - 1)
        return Effort(
            batch * strips * config.split * flops + START_FLOPS * threads,
            threads,
            weights,
            config.expansion.registers,
            again,
        )

    def pack(self, workload: InvertedResidual, config: InvertedConfig, slot: str, weight: Weights) -> Weights:
        if slot == "depthwise":
            padded = zero_padded(weight, (round_up(weight.shape[0], config.blocks * BLOCK), *weight.shape[1:]))
            return pack_terms(padded, 1, 1)
        if slot == "projection":
            return pack_terms(weight, config.projection_blocks)
        return pack_terms(weight, config.blocks, 1 if reads_picture(workload) else DEPTH)

    def write(self, code: Routine, chain: Chain, workload: InvertedResidual, config: InvertedConfig) -> None:
        patch = _Patch(workload, config)
        with code.sub_groups(math.prod(patch.grid)) as (group, _, lane):
            _Writer(code, chain, patch, group, lane).write()
