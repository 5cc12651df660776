"""Pooling over windows, and over whole images."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...workloads import GlobalPool, Pool2d
from ..arithmetic import larger, quotient, reduce_max
from ..matching import template
from ..operand import BLOCK, Expr, Operand, packed_shape, unravel
from ..output import Finish, packed_output, tiled_output
from ..window import Window, WindowConfig, pool_taps, slide
from .cross_lane import CrossLane, CrossLaneConfig, Reduction


def counted_taps(pool: Pool2d, axis: int, position: Expr) -> Expr:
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
        count = tirx.max(counted_taps(pool, 0, row) * counted_taps(pool, 1, column), 1).astype("float32")
        return quotient(sums(image, block, row, column, lane), count).astype(pool.dtype)

    return packed_output(pool.output, average, finish)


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
class GlobalPoolConfig(CrossLaneConfig):
    template = "global_pool"


@template
class GlobalPoolTemplate(CrossLane[GlobalPool, GlobalPoolConfig]):
    """A lane reduces one channel's image."""

    config = GlobalPoolConfig
    operators = (GlobalPool,)
    packed = True

    def reduction(self, workload: GlobalPool, config: GlobalPoolConfig) -> Reduction:
        return Reduction(workload.data, (2, 3), True, config.split, config.unroll)

    def define(
        self, workload: GlobalPool, config: GlobalPoolConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        reduction, (data,) = self.reduction(workload, config), inputs
        join, start = (larger, -math.inf) if workload.kind == "max" else (operator.add, 0)
        total = reduction.reduce(
            "total", join, tirx.const(start, "float32"), lambda at, *_: data.clamped(*at).astype("float32")
        )

        def value(*thread: Expr) -> Expr:
            mean = quotient(total(*thread), math.prod(workload.data[2:])) if workload.kind == "avg" else total(*thread)
            return mean.astype(workload.dtype)

        def coordinates(group: Expr, _part: Expr, lane: Expr) -> Sequence[Expr]:
            return self.stored_at(workload, config, (group, 0, lane))

        return tiled_output((reduction.work_groups, config.split, BLOCK), workload.data[1], coordinates, value, finish)

    def stored_at(self, workload: GlobalPool, config: GlobalPoolConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        """The results of all but the first sub-group fall past the end, and are dropped."""
        group, part, lane = index
        return [*unravel(group, packed_shape(workload.data)[:2]), part, tirx.const(0, "int32"), lane]
