"""Sorts along an axis. TVM's own need the host between their kernels, or threads in lock step."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from ..ir import call_te, constant, dtype_of, static_shape
from ..shapes.sizes import capped, is_open
from ..shapes.symbolic import expression
from .imperative import Array, Routine, call_routine
from .operand import Expr, ceil_div, let

_RUN = 32
"""Elements that are ranked by counting, and that one work-item merges."""
_OPEN_PASSES = 3
"""Merges along an open axis. Their count is fixed, so the runs that each one joins are as many as the size asks."""


def around_axis(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The elements before, along and after an axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _key_type(dtype: str) -> str:
    return dtype if dtype in ("uint32", "int64", "uint64") else "int32"


def _key(x: Expr, dtype: str, descending: bool) -> Expr:
    """An integer that sorts as the number does. NaN is the largest, and the two zeros are equal."""

    def ordered(bits: Expr) -> Expr:
        size = bits & 0x7FFFFFFF
        return tirx.Select(size > 0x7F800000, tirx.max_value("int32"), tirx.Select(bits < 0, -size, size))

    key = (
        let(tirx.reinterpret("int32", x.astype("float32")), ordered) if "float" in dtype else x.astype(_key_type(dtype))
    )
    return ~key if descending else key


def sort_order(
    builder: relax.BlockBuilder, x: relax.Expr, axis: int, descending: bool = False, count: int | None = None
) -> relax.Expr:
    """A stable merge sort: int32 indices along the axis, as (other axes, axis). Only the first `count` are written."""
    (outer, size, inner), dtype = around_axis(static_shape(x), axis), dtype_of(x)
    rows, count = outer * inner, size if count is None else count
    results = [((rows, size), _key_type(dtype)), ((rows, size), "int32")]

    def sort_runs(code: Routine, data: Array, keys: Array, indices: Array) -> None:
        with code.items(rows, size) as (row, index):

            def key_at(at: Expr) -> Expr:
                return _key(data[(row // inner * size + at) * inner + row % inner], dtype, descending)

            start, own, rank = index // _RUN * _RUN, code.let(key_at(index), "own"), code.variable(0, "rank")
            with code.loop(capped(_RUN, size), "step") as step:
                other = code.let(key_at(tirx.min(start + step, size - 1)), "other")
                ahead = tirx.any(other < own, tirx.all(other == own, start + step < index))
                rank.value += tirx.all(ahead, start + step < size).astype("int32")
            keys[row * size + start + rank.value] = own
            indices[row * size + start + rank.value] = index

    def merge_runs(code: Routine, keys: Array, indices: Array, width: Array, merged: Array, moved: Array) -> None:
        """Each work-item finds where its piece of the result starts in the two runs, and merges from there."""
        with code.items(rows, ceil_div(size, _RUN)) as (row, piece):
            run = code.let(width[0], "run")
            start = code.let(tirx.truncdiv(piece * _RUN >> 1, run) * run * 2, "start")
            skipped = code.let(piece * _RUN - start, "skipped")
            with code.when(skipped < count):
                left, right = row * size + start, row * size + start + run
                lefts = code.let(tirx.min(tirx.min(size - start, run), count), "lefts")
                rights = code.let(tirx.min(tirx.max(size - start - run, 0), tirx.min(run, count)), "rights")
                low, high = tirx.max(skipped - rights, 0), tirx.min(skipped, lefts)
                taken = code.search(low, high, lambda at: keys[left + at] <= keys[right + skipped - 1 - at])
                i, j = code.variable(taken, "i"), code.variable(skipped - taken, "j")
                with code.loop(tirx.min(lefts + rights - skipped, _RUN), "step") as step:
                    first = code.variable(j.value >= rights, "first")
                    with code.when(tirx.all(i.value < lefts, j.value < rights)):
                        first.value = keys[left + i.value] <= keys[right + j.value]
                    source = code.let(tirx.Select(first.value, left + i.value, right + j.value), "source")
                    merged[left + skipped + step] = keys[source]
                    moved[left + skipped + step] = indices[source]
                    i.value += first.value.astype("int32")
                    j.value += 1 - first.value.astype("int32")

    def merge_many(code: Routine, keys: Array, positions: Array, level: Array, merged: Array, moved: Array) -> None:
        """Each element counts those that go before it in the other runs of its group."""
        with code.items(rows, size) as (row, position):
            ways, run = code.variable(1, "ways"), code.variable(_RUN, "run")
            with code.repeat_while(math.prod([ways.value] * _OPEN_PASSES) < ceil_div(size, _RUN)):
                ways.value *= 2
            with code.loop(level[0], "level"):
                run.value *= ways.value
            own = code.let(tirx.truncdiv(position, run.value), "own")
            first, rank = (
                code.let(own - (own & ways.value - 1), "first"),
                code.variable(position - own * run.value, "rank"),
            )
            with code.when(rank.value < count):
                key, last = code.let(keys[row * size + position], "key"), tirx.truncdiv(expression(size - 1), run.value)
                with code.loop(tirx.min(ways.value, last + 1 - first), "way") as way, code.when(first + way != own):
                    start = code.let((first + way) * run.value, "start")
                    length = code.let(tirx.min(tirx.min(size - start, run.value), count), "length")

                    def is_before(at: Expr) -> Expr:
                        other = keys[row * size + start + at]
                        return tirx.any(other < key, tirx.all(other == key, start < position))

                    # Indices are often sorted already, and then a run's ends tell.
                    low = code.let(tirx.Select(is_before(length - 1), length, 0), "low")
                    found = code.search(low, tirx.Select(is_before(0), length, 0), is_before)
                    rank.value += found
                with code.when(rank.value < count):
                    merged[row * size + first * run.value + rank.value] = key
                    moved[row * size + first * run.value + rank.value] = positions[row * size + position]

    pair, width = call_routine(builder, sort_runs, [x], results), _RUN
    if is_open(size):
        for level in range(_OPEN_PASSES):
            pair = call_routine(builder, merge_many, [*pair, constant(np.array([level], np.int32))], results)
        return pair[1]
    while width < size:
        # The width is an argument, so that all passes share one kernel.
        pair, width = (
            call_routine(builder, merge_runs, [*pair, constant(np.array([width], np.int32))], results),
            2 * width,
        )
    return pair[1]


def top_k(builder: relax.BlockBuilder, x: relax.Expr, axis: int, count: int, largest: bool) -> list[relax.Expr]:
    """The first `count` values in sorted order, and their int32 indices."""
    shape = static_shape(x)
    others, result = (*shape[:axis], *shape[axis + 1 :]), (*shape[:axis], count, *shape[axis + 1 :])
    order = builder.emit(relax.op.reshape(sort_order(builder, x, axis, largest, count), (*others, shape[axis])))

    def index(order: te.Tensor, at: Sequence[Expr]) -> Expr:
        return order(*at[:axis], *at[axis + 1 :], at[axis])

    def values(x: te.Tensor, order: te.Tensor) -> te.Tensor:
        return te.compute(result, lambda *at: x(*at[:axis], index(order, at), *at[axis + 1 :]), "values")

    def indices(order: te.Tensor) -> te.Tensor:
        return te.compute(result, lambda *at: index(order, at), "indices")

    return [
        builder.emit(call_te(builder, *each))
        for each in ((values, [x, order], "values"), (indices, [order], "indices"))
    ]
