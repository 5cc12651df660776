"""Pooling over windows, and over whole images."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te, tirx

from ...shapes.sizes import capped
from ...target import Family
from ...workloads import GlobalPool, Pool2d
from ..arithmetic import quotient, reduce_max
from ..base import Config, Effort, Template
from ..matching import template
from ..operand import BLOCK, Expr, Operand, ceil_div, packed_shape
from ..output import OUTPUT, Finish, packed_output
from ..steps import bind_lanes, bind_parts, compute_at, launch, stage
from ..window import Window, WindowConfig, pool_taps, slide
from .softmax import _reduce


def _counted(pool: Pool2d, axis: int, position: Expr) -> Expr:
    """How many taps of the window at a position go into the average's divisor."""
    before, after = pool.padding[axis::2]
    low, high = (-before, pool.data[2 + axis] + after) if pool.count_include_pad else (0, pool.data[2 + axis])
    start, dilation = position * pool.stride[axis] - before, pool.dilation[axis]
    first = tirx.max((low - start + dilation - 1) // dilation, 0)
    return tirx.max(tirx.min((high - start + dilation - 1) // dilation, pool.kernel[axis]) - first, 0)


def pool2d(pool: Pool2d, pixels: int, data: Operand, finish: Finish) -> te.Tensor:
    """Max or average pooling. Averages add up in float32."""
    fill = -math.inf if pool.kind == "max" else 0
    top, left = (pool.padding[axis] - taps.start * pool.dilation[axis] for axis, taps in enumerate(pool_taps(pool)))

    def read(image: Expr, channel: Expr, _step: Expr, y: Expr, x: Expr) -> Expr:
        return data.guarded(image, channel, y - top, x - left, fill=fill, inside=[0])

    if pool.kind == "max":
        return packed_output(pool.output, slide(pool, pixels, 1, read, lambda v, *i: reduce_max(v, i[-1])), finish)
    sums = slide(pool, pixels, 1, read, lambda value, *index: te.sum(value.astype("float32"), axis=index[-1]))

    def average(image: Expr, block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        count = tirx.max(_counted(pool, 0, row) * _counted(pool, 1, column), 1).astype("float32")
        return quotient(sums(image, block, row, column, lane), count).astype(pool.dtype)

    return packed_output(pool.output, average, finish)


def global_pool(pool: GlobalPool, split: int, data: Operand, finish: Finish) -> te.Tensor:
    """Each row is reduced first, which keeps the rounding error of a large image small."""
    batch, blocks, height, width, _ = packed_shape(pool.data)
    fold, neutral = (reduce_max, -math.inf) if pool.kind == "max" else (te.sum, 0)
    rows = ceil_div(height, split)

    def pixel(column: Expr, image: Expr, block: Expr, part: Expr, row: Expr, lane: Expr) -> Expr:
        return data.guarded(image, block * BLOCK + lane, part * rows + row, column, fill=neutral).astype("float32")

    lines = _reduce("line", (batch, blocks, split, rows, BLOCK), width, fold, pixel)
    sums = _reduce("sums", (batch, blocks, split, BLOCK), rows, fold, lambda row, *i: lines(*i[:3], row, i[3]))
    parts = te.compute(sums.shape, lambda *index: sums(*index), name="parts") if split > 1 else sums

    def value(image: Expr, block: Expr, _row: Expr, _column: Expr, lane: Expr) -> Expr:
        combine = tirx.max if pool.kind == "max" else operator.add
        total = functools.reduce(combine, (parts(image, block, part, lane) for part in range(split)))
        return (quotient(total, height * width) if pool.kind == "avg" else total).astype(pool.dtype)

    return packed_output(pool.output, value, finish)


@dataclass(frozen=True)
class PoolConfig(WindowConfig):
    template = "pool2d"


@template
class Pool(Window[Pool2d, PoolConfig]):
    """Max and average pooling."""

    config = PoolConfig
    operators = (Pool2d,)

    def define(self, workload: Pool2d, config: PoolConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return pool2d(workload, config.pixels, inputs[0], finish)


@dataclass(frozen=True)
class GlobalPoolConfig(Config):
    template = "global_pool"
    split: int = 1
    """Sub-groups that each take some of the rows."""


@template
class GlobalPoolTemplate(Template[GlobalPool, GlobalPoolConfig]):
    """A lane reduces one channel's image."""

    config = GlobalPoolConfig
    operators = (GlobalPool,)
    takes_open_sizes = True
    packed = True

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(split=(1, 2, 4, 8, 16))

    def fit(self, workload: GlobalPool, config: GlobalPoolConfig) -> GlobalPoolConfig:
        return GlobalPoolConfig(capped(config.split, workload.data[2]))

    def misfit(self, workload: GlobalPool, config: GlobalPoolConfig, family: Family) -> str | None:
        fits = config.split * BLOCK <= family.work_group
        return None if fits else f"split={config.split} needs a work-group of more than {family.work_group}"

    def effort(self, workload: GlobalPool, config: GlobalPoolConfig) -> Effort:
        return Effort(workload.flops, math.prod(packed_shape(workload.data)[:2]) * config.split)

    def define(
        self, workload: GlobalPool, config: GlobalPoolConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return global_pool(workload, config.split, inputs[0], finish)

    def schedule(self, sch: s_tir.Schedule, workload: GlobalPool, config: GlobalPoolConfig, family: Family) -> None:
        *places, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        sums, line, inside = sch.get_sblock("sums"), sch.get_sblock("line"), lane
        if (parts := stage(sch, "parts")) is not None:
            *_, part, inside = compute_at(sch, parts, column, "shared")
            bind_parts(sch, part)
            bind_lanes(sch, inside)
        row = compute_at(sch, sums, inside)[-1]
        pixel = compute_at(sch, line, row)[-1]
        # Only the first sub-group stores.
        first, lane = sch.split(lane, [config.split, BLOCK])
        bind_parts(sch, first)
        bind_lanes(sch, lane)
        launch(sch, [*places, column])
        sch.decompose_reduction(line, pixel)
        sch.decompose_reduction(sums, row)
