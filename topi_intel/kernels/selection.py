"""Lists whose length depends on the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from ..ir import static_shape
from ..shapes.symbolic import expression
from .cumsum import running_sum
from .imperative import Array, Routine, call_routine


def totals(builder: relax.BlockBuilder, counts: relax.Expr) -> list[relax.Expr]:
    """For a vector of int32 counts: their running sums, and their total for the host to read."""
    (sources,) = static_shape(counts)

    def last_sum(code: Routine, ends: Array, total: Array) -> None:
        with code.items(1):
            total[0] = tirx.if_then_else(expression(sources) > 0, ends[expression(sources - 1)], 0)

    ends = running_sum(builder, counts, 0, "int32", long=True)
    return [ends, *call_routine(builder, last_sum, [ends], [((), "int32")])]


def listed(
    builder: relax.BlockBuilder,
    ends: relax.Expr,
    shape: tuple[int, int],
    axis: int,
    entry: Callable[..., Sequence[Any]],
    *more: relax.Expr,
) -> relax.Expr:
    """The entries of many sources, `entry(source, own position, *more)`, end to end along an axis of their total."""
    (sources,), width = static_shape(ends), shape[1 - axis]

    def list_entries(code: Routine, ends: Array, *rest: Array) -> None:
        *operands, entries = rest
        with code.items(shape[axis]) as (position,):
            source = code.let(code.search(0, sources - 1, lambda at: ends[at] <= position), "source")
            own = code.let(position - tirx.Select(source > 0, ends[tirx.max(source - 1, 0)], 0), "own")
            for column, value in enumerate(entry(source, own, *operands)):
                entries[column * shape[1] + position if axis else position * width + column] = value

    return call_routine(builder, list_entries, [ends, *more], [(shape, "int64")])[0]


def coordinates(builder: relax.BlockBuilder, ends: relax.Expr, shape: Sequence[int], count: int) -> relax.Expr:
    """Where the `count` true elements of a mask of `shape` are, as (axes, count). `ends` are from `totals`."""

    def entry(element: Any, _own: Any) -> list[Any]:
        return [element // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]

    return listed(builder, ends, (len(shape), count), 1, entry)
