"""Sums, means, products and extremes over any axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...dtypes import DTYPES, FLOATS
from ...shapes import sizes
from ...workloads import ByteRange, Reduce
from ..arithmetic import larger, quantize, quotient, smaller
from ..matching import template
from ..operand import BLOCK, Expr, Operand, let
from ..output import OUTPUT, Finish
from .cross_lane import CrossLane, CrossLaneConfig, Reduction


def _limit(dtype: str, sign: int) -> Expr:
    if dtype in FLOATS:
        return tirx.const(sign * math.inf, dtype)
    return tirx.max_value(dtype) if sign > 0 else tirx.min_value(dtype)


def reduced_at(reduction: Reduction, group: Expr, part: Expr, lane: Expr) -> list[Expr]:
    """A thread's result, in the plain coordinates of the data. All but one of those that share it are past the end."""
    index = reduction.index(group, tirx.const(0, "int32"), 0 if reduction.crosses_lanes else lane)
    spare = part + (
        lane
        if reduction.crosses_lanes
        else tirx.Select(index[reduction.lane_axis] < reduction.shape[reduction.lane_axis], 0, 1)
    )
    first, *rest = (0 if axis in reduction.plain_axes else at for axis, at in enumerate(reduction.in_plain(index)))
    return [tirx.Select(spare == 0, first, reduction.plain[0]), *rest]


def reduce(workload: Reduce, reduction: Reduction, data: Operand, finish: Finish) -> te.Tensor:
    """In 32 bits or more. An index takes a second pass, for the first element that equals the extreme."""
    data, kind = data.reshape(reduction.shape), workload.kind.removeprefix("arg")
    dtype = DTYPES[workload.dtype].accumulator
    join, start = {
        "max": (larger, _limit(dtype, -1)),
        "min": (smaller, _limit(dtype, 1)),
        "prod": (operator.mul, tirx.const(1, dtype)),
    }.get(kind, (operator.add, tirx.const(0, dtype)))
    total = reduction.reduce("total", join, start, lambda index, *_: data.clamped(*index).astype(dtype))
    most = 2**31 - 1

    def candidate(index: Sequence[Expr], *thread: Expr) -> Expr:
        at = reduction.in_plain(index)[workload.axes[0]] + tirx.const(0, "int32")

        def rank(value: Expr) -> Expr:
            found = tirx.Select(value == total(*thread), at, most)
            return tirx.Select(tirx.isnan(value), at - most, found) if dtype == "float32" else found

        return let(data.clamped(*index).astype(dtype), rank)

    first = reduction.reduce("first", smaller, tirx.const(most, "int32"), candidate) if workload.finds else total

    def element(group: Expr, part: Expr, lane: Expr) -> Expr:
        value = first(group, part, lane)
        value = tirx.Select(value < 0, value + most, value) if workload.finds else value
        if kind == "mean":
            count = sizes.larger(workload.count, 1)
            value = quotient(value, count) if "float" in str(value.ty.dtype) else value / count
        index = reduction.in_plain(
            reduction.index(group, tirx.const(0, "int32"), 0 if reduction.crosses_lanes else lane)
        )
        return finish(value.astype(workload.output_dtype), index)

    return te.compute((reduction.work_groups, reduction.split, BLOCK), element, OUTPUT)


def byte_range(reduction: Reduction, data: Operand, finish: Finish) -> te.Tensor:
    """The first two lanes hold the scale and the zero point."""
    data, zero = data.reshape(reduction.shape), tirx.const(0, "float32")
    low, high = (
        reduction.reduce(join.__name__, join, zero, lambda at, *_: data.clamped(*at)) for join in (smaller, larger)
    )

    def element(*thread: Expr) -> Expr:
        def either(step: Expr) -> Expr:
            scale = tirx.Select(low(*thread) == high(*thread), zero + 1, step)
            zero_point = quantize(-low(*thread), scale, tirx.const(0, "uint8"), "uint8").astype("float32")
            return tirx.Select(thread[2] == 0, scale, zero_point)

        return finish(let(quotient(high(*thread) - low(*thread), 255), either), thread[2:])

    return te.compute((1, reduction.split, BLOCK), element, OUTPUT)


@dataclass(frozen=True)
class ReduceConfig(CrossLaneConfig):
    template = "reduce"


@template
class ReduceTemplate(CrossLane[Reduce, ReduceConfig]):
    """It reads either layout, and writes the plain one."""

    config = ReduceConfig
    operators = (Reduce,)

    def reduction(self, workload: Reduce, config: ReduceConfig) -> Reduction:
        return Reduction(workload.data, workload.axes, workload.packed, config.split, config.unroll)

    def define(self, workload: Reduce, config: ReduceConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return reduce(workload, self.reduction(workload, config), inputs[0], finish)

    def stored_at(self, workload: Reduce, config: ReduceConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return reduced_at(self.reduction(workload, config), *index)


@dataclass(frozen=True)
class ByteRangeConfig(CrossLaneConfig):
    template = "byte_range"


@template
class ByteRangeTemplate(CrossLane[ByteRange, ByteRangeConfig]):
    """Both extremes, and the arithmetic on them, in one launch."""

    config = ByteRangeConfig
    operators = (ByteRange,)

    def reduction(self, workload: ByteRange, config: ByteRangeConfig) -> Reduction:
        return Reduction(workload.data, tuple(range(len(workload.data))), False, config.split, config.unroll)

    def define(
        self, workload: ByteRange, config: ByteRangeConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return byte_range(self.reduction(workload, config), inputs[0], finish)

    def stored_at(self, workload: ByteRange, config: ByteRangeConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return [2 * index[1] + index[2]]
