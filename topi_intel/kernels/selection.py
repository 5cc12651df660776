"""Lists whose length depends on the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from ..ir import static_shape
from .cumsum import running_sum
from .imperative import Array, Routine, call_routine


def listed(
    builder: relax.BlockBuilder,
    counts: relax.Expr,
    shape: tuple[int, int],
    axis: int,
    entry: Callable[..., Sequence[Any]],
    *more: relax.Expr,
) -> list[relax.Expr]:
    """The entries of many sources, `entry(source, own place, *more)`, end to end along an axis, and then zeros."""
    (sources,), width = static_shape(counts), shape[1 - axis]

    def list_entries(code: Routine, ends: Array, *rest: Array) -> None:
        *operands, entries, total = rest
        with code.items(shape[axis]) as (place,):
            source = code.let(code.search(0, sources - 1, lambda at: ends[at] <= place), "source")
            own = code.let(place - tirx.Select(source > 0, ends[tirx.max(source - 1, 0)], 0), "own")
            filled = place < ends[sources - 1]
            for column, value in enumerate(entry(source, tirx.Select(filled, own, 0), *operands)):
                entries[column * shape[1] + place if axis else place * width + column] = tirx.Select(filled, value, 0)
            with code.when(place == 0):
                total[0] = ends[sources - 1]

    ends = running_sum(builder, counts, 0, "int32")
    return call_routine(builder, list_entries, [ends, *more], [(shape, "int64"), ((), "int32")])


def non_zero(builder: relax.BlockBuilder, mask: relax.Expr) -> list[relax.Expr]:
    """The coordinates of the true elements, as (axes, elements), and their count."""
    shape = static_shape(mask) or (1,)

    def coordinates(element: Any, _own: Any) -> list[Any]:
        return [element // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]

    found = builder.emit(relax.op.reshape(relax.op.astype(mask, "int32"), (math.prod(shape),)))
    return listed(builder, found, (len(shape), math.prod(shape)), 1, coordinates)
