"""The sliding window of depthwise convolution and pooling: lanes share nothing, and each slides along a row."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from tvm import s_tir, te

from ..shapes.sizes import capped, is_open
from ..target import Family
from ..workloads import Conv2d, Conv2dTranspose, Pool2d
from .base import Config, Effort, Template
from .gemm.simd import GPU_SPARE
from .gemm.tiling import Span
from .gemm.weights import per_word
from .operand import BLOCK, Expr, Shape, ceil_div, packed_shape
from .output import OUTPUT
from .steps import bind_lanes, compute_at, launch, unroll

Windowed = Conv2d | Conv2dTranspose | Pool2d


def _stride(window: Windowed) -> Shape:
    return (1, 1) if isinstance(window, Conv2dTranspose) else tuple(window.stride)


def taps_on_image(size: int, kernel: int, stride: int, dilation: int, before: int, outputs: int) -> range:
    """Along one axis, the taps of a window that meet the image at some output; at least one."""
    if is_open(size):
        return range(kernel)
    first = max(ceil_div(before - (outputs - 1) * stride, dilation), 0)
    return range(first, min((before + size - 1) // dilation + 1, kernel)) or range(1)


def pool_taps(pool: Pool2d) -> list[range]:
    sizes = pool.data[2:], pool.kernel, pool.stride, pool.dilation, pool.padding[:2], pool.output[2:]
    return [taps_on_image(*axis) for axis in zip(*sizes, strict=True)]


def walked(window: Windowed) -> Shape:
    """The rows and columns of taps that a kernel walks. A pool leaves out those that only ever meet padding."""
    return tuple(map(len, pool_taps(window)) if isinstance(window, Pool2d) else window.kernel)


def line_length(window: Windowed, pixels: int) -> int:
    """Inputs of one row that a tile of columns reads."""
    return int((pixels - 1) * _stride(window)[1] + (walked(window)[1] - 1) * window.dilation[1] + 1)


def slide(
    window: Windowed, pixels: int, depth: int, read: Callable[..., Expr], accumulate: Callable[..., Expr]
) -> Expr:
    """A reader of `accumulate(input, block, step, kernel_row, tap, lane, axes)`, from `read(n, c, step, y, x)`."""
    batch, blocks, height, width, _ = packed_shape(window.output)
    columns, stride = Span(width, pixels), _stride(window)
    grid, rows = (batch, blocks, height, columns.count), ceil_div(walked(window)[0], per_word(window.dtype))

    def line(*index: Expr) -> Expr:
        image, block, row, column_tile, step, kernel_row, position, lane = index
        y = row * stride[0] + kernel_row * (per_word(window.dtype) * window.dilation[0])
        return read(image, block * BLOCK + lane, step, y, columns.start(column_tile) * stride[1] + position)

    lines = te.compute((*grid, depth, rows, line_length(window, pixels), BLOCK), line, name="line")

    def add_up(image: Expr, block: Expr, row: Expr, column_tile: Expr, pixel: Expr, lane: Expr) -> Expr:
        axes = dict(step=depth, kernel_row=rows, tap=walked(window)[1])
        step, kernel_row, tap = over = [te.reduce_axis((0, extent), name) for name, extent in axes.items()]
        value = lines(
            image, block, row, column_tile, step, kernel_row, pixel * stride[1] + tap * window.dilation[1], lane
        )
        return accumulate(value, block, step, kernel_row, tap, lane, over)

    sums = te.compute((*grid, pixels, BLOCK), add_up, name="sums")
    return lambda n, block, y, x, lane: columns.find(x, lambda tile, pixel: sums(n, block, y, tile, pixel, lane))


LONGEST_LINE = 40
"""A longer line would not stay in registers, so its inputs are read where they are used."""


@dataclass(frozen=True)
class WindowConfig(Config):
    """Knobs of a sliding window."""

    pixels: int = 1
    """Columns in a tile."""
    repeat: int = 1
    """Tiles that a sub-group does in turn."""


V = TypeVar("V", bound=Windowed)
K = TypeVar("K", bound=WindowConfig)


def _tiles(workload: Windowed, pixels: int) -> int:
    batch, blocks, height, width, _ = packed_shape(workload.output)
    return batch * blocks * height * ceil_div(width, pixels)


class Window(Template[V, K]):
    """Base of the templates whose lanes each slide a window."""

    packed = True
    takes_open_sizes = True

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(pixels=(1, 2, 3, 4, 5, 6, 7, 8, 14), repeat=(1,) if family.gpu else (8, 32, 128))

    def fit(self, workload: V, config: K) -> K:
        pixels = capped(config.pixels, workload.output[3])
        return dataclasses.replace(config, pixels=pixels, repeat=capped(config.repeat, _tiles(workload, pixels)))

    def misfit(self, workload: V, config: K, family: Family) -> str | None:
        # A CPU takes the line as memory operands, so there only the sums need registers.
        registers = (
            self.effort(cast(V, workload.typical()), config).registers + GPU_SPARE if family.gpu else config.pixels + 1
        )
        if registers > family.registers:
            return f"it needs {registers:g} registers a lane, and {family.name} has {family.registers}"
        return None

    def effort(self, workload: V, config: K) -> Effort:
        tiles, line = _tiles(workload, config.pixels), line_length(workload, config.pixels)
        flops = 2 * tiles * config.pixels * BLOCK * math.prod(walked(workload))
        return Effort(
            flops, ceil_div(tiles, config.repeat), registers=config.pixels + (line if line <= LONGEST_LINE else 1)
        )

    def schedule(self, sch: s_tir.Schedule, workload: V, config: K, family: Family) -> None:
        *grid, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        column_tile, store = sch.split(column, [None, config.pixels])
        sch.reorder(lane, store)

        sums, line = sch.get_sblock("sums"), sch.get_sblock("line")
        *_, pixel, _, step, kernel_row, tap = compute_at(sch, sums, lane)
        sch.reorder(step, kernel_row, tap, pixel)
        if line_length(workload, config.pixels) <= LONGEST_LINE:
            unroll(sch, compute_at(sch, line, kernel_row)[-2], tap)
        else:
            sch.compute_inline(line)
        if math.prod(walked(workload)) <= 9:
            unroll(sch, kernel_row)

        unroll(sch, pixel, store)
        bind_lanes(sch, lane)
        launch(sch, [*grid, column_tile], config.repeat)
        sch.decompose_reduction(sums, step)
