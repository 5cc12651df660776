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
    Ahead,
    RegisterTile,
    best_tiles,
    each_sum,
    multiply,
    pack_terms,
    tile_starts,
)
from ..gemm.simd import CLAMPED_PIXELS, START_FLOPS, refetched
from ..imperative import Array, Routine
from ..matching import template
from ..operand import BLOCK, Expr, Weights, ceil_div, round_up, unravel, zero_padded
from .match import is_first_layer

_WINDOW_TAP = 1.3
"""What a tap of the depthwise window costs, in multiply-adds at the peak: most have a load of their own."""
_FIRST_CACHE = 40 * 1024
_SECOND_CACHE_FLOPS = 0.5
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


def is_pointwise(conv: Conv2d) -> bool:
    return conv.kernel == conv.stride == (1, 1) and not any(conv.padding)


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
        self.expanded = min(window.data[3], self.pitch - window.padding[1]) if self.whole_rows else self.pitch
        """Columns that the expansion computes. The padding of whole rows is cleared once."""
        self.rings = self.chunks if block.outputs and config.step < config.rows else 1
        """Chunks whose rings must last from one step to the next."""

    @property
    def grid(self) -> tuple[int, ...]:
        """Work-groups by image, rows, columns and chunk. Without a projection, nothing joins the chunks."""
        batch, _, height, width = self.window.output
        patches = ceil_div(height, self.config.rows), ceil_div(width, self.config.columns)
        return batch, *patches, 1 if self.block.outputs else self.chunks

    @property
    def line(self) -> int:
        """Inputs of a first layer's row that the expansion reads."""
        first = self.block.part("expansion")
        return round_up((self.expanded - 1) * first.stride[1] + first.kernel[1], BLOCK)

    @functools.cached_property
    def arrays(self) -> dict[str, int]:
        """Floats of local memory."""
        block, config, chunk = self.block, self.config, self.config.blocks * BLOCK
        return {
            "lines": math.prod(block.expansion[1:3]) * self.line if reads_picture(block) else 0,
            "ring": self.rings * chunk * self.ring * self.pitch * bool(block.kernel),
            "hidden": self.chunks * chunk * config.step * config.columns * bool(block.outputs),
        }


class _Writer:
    """The statements of one work-group."""

    def __init__(self, code: Routine, chain: Chain, patch: _Patch, group: Expr, lane: Expr) -> None:
        self.code, self.chain, self.patch, self.lane = code, chain, patch, lane
        self.block, self.config, self.window, self.data = patch.block, patch.config, patch.window, chain.inputs["data"]
        self.image, band, strip, self.own_chunk = unravel(group, patch.grid)
        self.first_row = band * self.config.rows
        self.left = 0 if patch.whole_rows else strip * self.config.columns
        self.local = {name: code.array(size, "float32", name, "shared") for name, size in patch.arrays.items() if size}

    def write(self) -> None:
        code, config, patch, (stride, _) = self.code, self.config, self.patch, self.window.stride
        if self.block.kernel and patch.whole_rows:
            self._clear_padding()
        with self._steps() as (step, top, rows):
            with self._chunks() as chunk:
                if self.block.kernel:
                    first = top * stride + tirx.min(step, 1) * max(patch.spans[0] - stride, 0)
                    with code.loop((top + rows - 1) * stride + patch.spans[0] - first, "new_row") as new:
                        self._fill_row(chunk, first + new, new)
                with code.loop(config.blocks, "block") as block, code.loop(rows, "row") as row:
                    with tile_starts(code, config.columns, config.window_pixels, "window_tile") as (_, start):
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
        return contextlib.nullcontext(self.own_chunk)

    def _in_ring(self, chunk: Expr, block: Expr, row: Expr, column: Expr) -> Expr:
        """Where a lane's value lies. The row counts from the top of the padding."""
        patch = self.patch
        plane = chunk * self.config.blocks + block if patch.rings > 1 else block
        return ((plane * patch.ring + row % patch.ring) * patch.pitch + column) * BLOCK + self.lane

    def _clear_padding(self) -> None:
        patch, before = self.patch, self.window.padding[1]
        with self.code.loop(patch.rings * self.config.blocks * patch.ring, "ring_row") as row:
            for column in (*range(before), *range(before + patch.expanded, patch.pitch)):
                self.local["ring"][(row * patch.pitch + column) * BLOCK + self.lane] = 0

    def _fill_row(self, chunk: Expr, row: Expr, number: Expr) -> None:
        """One row of a chunk's ring: zeros in the padding, and else the expansion or the data."""
        code, patch, (top, left, _, _) = self.code, self.patch, self.window.padding
        ring, y, (height, width) = self.local["ring"], row - top, map(expression, self.window.data[2:])
        skipped, origin = (left, 0) if patch.whole_rows else (0, self.left * self.window.stride[1] - left)

        def keep(value: Expr, block: Expr, at: Expr) -> None:
            if not patch.whole_rows:
                value = tirx.Select(tirx.all(origin + at >= 0, origin + at < width), code.let(value, "value"), 0.0)
            ring[self._in_ring(chunk, block, row, skipped + at)] = value

        def column(at: Expr) -> Expr:
            return at if patch.whole_rows else tirx.max(tirx.min(origin + at, width - 1), 0)

        with code.when(tirx.any(y < 0, y >= height)):
            with code.loop(self.config.blocks, "block") as block, code.loop(patch.pitch, "column") as at:
                ring[self._in_ring(chunk, block, row, at)] = 0
        with code.when(tirx.all(y >= 0, y < height)):
            if not self.block.expansion:
                with code.loop(self.config.blocks, "block") as block, code.loop(patch.expanded, "column") as at:
                    keep(self._read(self._channel(chunk, block), y, column(at)), block, at)
                return
            tile, tiles = self.config.expansion, ceil_div(patch.expanded, self.config.pixels)
            inputs, depth = self._picture(y, origin) if reads_picture(self.block) else self._pixels(y, column)
            with tile_starts(code, patch.expanded, tile.pixels, "tile") as (count, start):
                ahead = Ahead(number * tiles + count, self.config.step * self.window.stride[0] * tiles)
                weights = self.chain.inputs["expansion"]
                sums = multiply(code, tile, self.lane, functools.partial(inputs, start), weights, chunk, depth, ahead)
                with each_sum(code, tile, sums) as (total, pixel, block):
                    index = self.image, self._channel(chunk, block), y, column(start + pixel)
                    keep(self.chain.activated("expansion", total, index), block, start + pixel)

    def _channel(self, chunk: Expr, block: Expr) -> Expr:
        return (chunk * self.config.blocks + block) * BLOCK + self.lane

    def _read(self, channel: Expr, y: Expr, x: Expr) -> Expr:
        return self.data.guarded(self.image, channel, y, x, fill=0, inside=(0, 2, 3))

    def _pixels(self, y: Expr, column: Callable[[Expr], Expr]) -> tuple[Callable[..., Expr], int]:
        """The inputs of a 1×1 expansion, and how many a step has."""
        return lambda start, pixel, step, k: self._read(step * DEPTH + k, y, column(start + pixel)), DEPTH

    def _picture(self, y: Expr, origin: Expr) -> tuple[Callable[..., Expr], int]:
        """Likewise for a first layer, whose step is a kernel row. The lanes copy its rows, with their padding."""
        code, first, lines, length = self.code, self.block.part("expansion"), self.local["lines"], self.patch.line
        height, width = first.kernel
        code.barrier()
        with code.loop(first.data[1] * height, "line") as line, code.loop(length // BLOCK, "piece") as piece:
            down = y * first.stride[0] + line % height - first.padding[0]
            across = origin * first.stride[1] + piece * BLOCK + self.lane - first.padding[1]
            value = self.data.guarded(self.image, line // height, down, across, fill=0, inside=(0, 1))
            lines[line * length + piece * BLOCK + self.lane] = value
        code.barrier()
        return lambda start, pixel, step, k: lines[step * length + (start + pixel) * first.stride[1] + k], width

    def _column(self, at: Expr) -> Expr:
        """Of the result; the last one for those that the last patch has past it."""
        return tirx.min(self.left + at, expression(self.window.output[3] - 1)) if self._overhangs else self.left + at

    @property
    def _overhangs(self) -> bool:
        return bool(self.window.output[3] % self.config.columns != 0)

    def _store(self, total: Expr, block: Expr, y: Expr, at: Expr) -> None:
        inside = [block < ceil_div(self.block.output[1], BLOCK)]
        inside += [self.left + at < expression(self.window.output[3])] * self._overhangs
        with self.code.when(tirx.all(*inside)):
            self.chain.store(total, self.image, block, self.lane, y, self.left + at)

    def _slide(self, chunk: Expr, block: Expr, top: Expr, row: Expr, start: Expr) -> None:
        """One tile of the depthwise or the elementwise layer."""
        code, config, y = self.code, self.config, top + row
        plane, channel = chunk * config.blocks + block, self._channel(chunk, block)
        sums = self._window_sums(chunk, block, y, start) if self.block.kernel else None
        with code.unrolled(config.window_pixels, "pixel") as pixel:
            index = self.image, channel, y, self._column(start + pixel)
            layer, total = ("elementwise", self._read(*index[1:])) if sums is None else ("depthwise", sums[pixel])
            if self.block.outputs:
                at = (plane * config.step + row) * config.columns + start + pixel
                self.local["hidden"][at * BLOCK + self.lane] = self.chain.activated(layer, total, index)
            else:
                self._store(total, plane, y, start + pixel)

    def _window_sums(self, chunk: Expr, block: Expr, y: Expr, start: Expr) -> Array:
        code, window, count = self.code, self.window, self.config.window_pixels
        (height, width), weights = window.kernel, self.chain.inputs["depthwise"]
        sums = code.array(count, "float32", "window")
        with code.unrolled(count, "pixel") as pixel:
            sums[pixel] = 0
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
        code, config, tile, weights = self.code, self.config, self.config.projection, self.chain.inputs["projection"]
        area = config.step * config.columns
        with code.loop(weights.shape[0], "block_tile") as block_tile:
            with tile_starts(code, rows * config.columns, tile.pixels, "tile") as (number, start):

                def inputs(pixel: Expr, step: Expr, k: Expr) -> Expr:
                    plane, piece = step // (BLOCK // DEPTH), step % (BLOCK // DEPTH)
                    return self.local["hidden"][(plane * area + start + pixel) * BLOCK + piece * DEPTH + k]

                ahead = Ahead(number, ceil_div(area, tile.pixels))
                sums = multiply(code, tile, self.lane, inputs, weights, block_tile, ahead=ahead)
                with each_sum(code, tile, sums) as (total, pixel, block):
                    at = start + pixel
                    if self.patch.whole_rows:  # In this form the lowering joins the two again.
                        y, x = unravel(top * config.columns + at, self.window.output[2:])
                    else:
                        y, x = top + at // config.columns, at % config.columns
                    self._store(total, block_tile * tile.blocks + block, y, x)


@template
class Inverted(Fused[InvertedResidual, InvertedConfig]):
    """By bands of rows in local memory."""

    config = InvertedConfig
    operators = (InvertedResidual,)

    def declines_family(self, family: Family) -> str | None:
        return f"{family.name} has too little local memory for one sub-group's rows" if family.gpu else None

    def declines(self, workload: InvertedResidual) -> str | None:
        if workload.expansion and not (reads_picture(workload) or is_pointwise(workload.part("expansion"))):
            return "its expansion is neither 1×1 nor a first layer"
        window = hidden_layer(workload)
        if window.padding[1] >= span(window.kernel[1], window.dilation[1]):
            return "its padding is wider than its window"
        return None if workload.dtype == "float32" else "it takes only float32"

    def reads_packed(self, workload: InvertedResidual) -> bool:
        return not reads_picture(workload)

    def fit(self, workload: InvertedResidual, config: InvertedConfig) -> InvertedConfig:
        _, hidden, height, width = hidden_layer(workload).output
        rows, columns = capped(config.rows, height), capped(config.columns, width)
        config = dataclasses.replace(config, rows=rows, columns=columns, step=min(config.step, rows))
        patch = _Patch(workload, config)
        # A tile must fit the step with the fewest rows: the last of a patch, or of the image.
        short = 1 if is_open(height) else min(n % config.step or config.step for n in (rows, height % rows))
        most = patch.expanded if patch.whole_rows or reads_picture(workload) else min(patch.expanded, CLAMPED_PIXELS)
        return dataclasses.replace(
            config,
            blocks=min(config.blocks, ceil_div(hidden, BLOCK)) if workload.expansion else 1,
            pixels=min(config.pixels, most) if workload.expansion else 1,
            window_pixels=min(config.window_pixels, columns),
            projection_blocks=min(config.projection_blocks, max(1, ceil_div(workload.outputs, BLOCK))),
            projection_pixels=min(config.projection_pixels, short * columns) if workload.outputs else 1,
        )

    def misfit(self, workload: InvertedResidual, config: InvertedConfig, family: Family) -> str | None:
        if (memory := 4 * sum(_Patch(workload, config).arrays.values())) > family.local_memory:
            return f"it needs {memory} bytes of local memory, and {family.name} has {family.local_memory}"
        registers = max(config.expansion.registers, config.projection.registers, config.window_pixels + 2)
        if registers > family.registers:
            return f"it needs {registers} registers a lane, and {family.name} has {family.registers}"
        return None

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
        most = self.fit(workload, dataclasses.replace(patch, pixels=14, projection_pixels=14))
        expansions = best_tiles(_Patch(workload, most).expanded, hidden, family, most.pixels)
        projections = best_tiles(most.step * most.columns, max(outputs, 1), family, most.projection_pixels)
        (window,) = best_tiles(most.columns, 1, family, min(10, family.registers // 2))
        for (pixels, blocks), (last_pixels, last_blocks) in itertools.product(
            expansions[:choices], projections[:choices]
        ):
            knobs = blocks, pixels, window.pixels, last_blocks, last_pixels
            yield InvertedConfig(most.rows, most.columns, most.step, *knobs)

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
            outputs = ceil_div(workload.outputs, BLOCK)
            flops += steps * config.projection.flops(config.step * config.columns, outputs, window.data[1])
        for name, passes in (("ring", expanded / patch.ring * patch.chunks / patch.rings), ("hidden", steps)):
            size = 4 * patch.arrays[name]
            flops += _SECOND_CACHE_FLOPS * passes * max(size - _FIRST_CACHE // 2, 0)
        weights = 4 * sum(math.prod(slot.shape) for slot in workload.slots[1:])
        flops += _SECOND_CACHE_FLOPS * steps * weights * (weights > _FIRST_CACHE)
        threads, patches = math.prod(patch.grid), batch * bands * strips
        again = weights * (min(patches, 2) - 1) + refetched(weights, batch * strips * steps - 1)
        return Effort(
            batch * strips * flops + START_FLOPS * threads, threads, weights, config.expansion.registers, again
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
