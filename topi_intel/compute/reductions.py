"""Global pooling and softmax. Both add up in float32."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from tvm import te, tirx

from ..workloads import GlobalPool, Softmax
from .arithmetic import quotient
from .layout import OUTPUT, Finish, packed_output
from .operand import BLOCK, Expr, Operand, Shape, ceil_div, packed_shape
from .windows import maximum


def _reduce(name: str, shape: Shape, extent: int, fold: Callable[..., Expr], value: Callable[..., Expr]) -> te.Tensor:
    """A stage that folds `value(step, *index)` over `extent` steps."""

    def element(*index: Expr) -> Expr:
        step = te.reduce_axis((0, extent), "step")
        return fold(value(step, *index), axis=[step])

    return te.compute(shape, element, name=name)


def global_pool(pool: GlobalPool, split: int, data: Operand, finish: Finish) -> te.Tensor:
    """Each row is reduced first, which keeps the rounding error of a large image small."""
    batch, blocks, height, width, _ = packed_shape(pool.data)
    fold, neutral = (maximum, -math.inf) if pool.kind == "max" else (te.sum, 0)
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


def lane_axis(softmax: Softmax) -> int:
    """The axis that lanes run along: the one whose neighbours are neighbours in memory."""
    wide = [axis for axis, extent in enumerate(softmax.data) if extent != 1]
    return 1 if softmax.packed else max([softmax.axis, *wide])


def softmax(workload: Softmax, data: Operand, finish: Finish) -> te.Tensor:
    """exp(x - max) / sum. Where lanes run along the softmax's own axis, they pool their maxima and their sums."""
    shape, axis, wide = workload.data, workload.axis, lane_axis(workload)
    blocked = [ceil_div(extent, BLOCK) if index == wide else extent for index, extent in enumerate(shape)]
    steps = blocked.pop(axis)
    places = (*blocked, BLOCK)

    def element(step: Expr, *place: Expr) -> Expr:
        index = [*place[:axis], step, *place[axis:-1]]
        index[wide] = index[wide] * BLOCK + place[-1]
        value = data.clamped(*index).astype("float32")
        return tirx.Select(index[wide] < shape[wide], value, tirx.const(-math.inf, "float32"))

    def over_axis(name: str, fold: Callable[..., Expr], value: Callable[..., Expr]) -> te.Tensor:
        if axis != wide:
            return _reduce(name, places, steps, fold, value)
        own = _reduce(f"lane_{name}", places, steps, fold, value)
        shared = te.compute(places, lambda *place: own(*place), name=f"shared_{name}")
        return _reduce(name, places, BLOCK, fold, lambda lane, *place: shared(*place[:-1], lane))

    peak = over_axis("peak", maximum, element)
    total = over_axis("total", te.sum, lambda step, *place: tirx.exp(element(step, *place) - peak(*place)))

    def value(index: Sequence[Expr]) -> Expr:
        place = [at // BLOCK if number == wide else at for number, at in enumerate(index) if number != axis]
        place.append(index[wide] % BLOCK)
        return (tirx.exp(data.clamped(*index).astype("float32") - peak(*place)) / total(*place)).astype(workload.dtype)

    if workload.packed:
        return packed_output(shape, lambda n, block, y, x, lane: value((n, block * BLOCK + lane, y, x)), finish)
    return te.compute(shape, lambda *index: finish(value(index), index), name=OUTPUT)
