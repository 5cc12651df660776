"""Norms. Statistics are float32, and of the data less one of its own elements: a large mean then costs no digits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from tvm import te, tirx

from ..workloads import Norm
from .folds import Sweep, larger
from .layout import OUTPUT, Finish, tiled_output
from .operand import BLOCK, Expr, Operand, Shape, ceil_div, let, packed_shape, reshaped

_ZERO = tirx.const(0, "float32")


def _term(norm: Norm, value: Expr) -> Expr:
    return tirx.abs(value) if norm.kind == "l1" else let(value, lambda known: known * known)


def _factor(norm: Norm, total: Expr) -> Expr:
    """What the data is multiplied by, from the sum of its terms."""
    size = (total / norm.count if norm.kind in ("layer", "rms") else total) + tirx.const(norm.epsilon, "float32")
    size = size if norm.kind == "l1" else tirx.sqrt(size)
    size = larger(size, tirx.const(norm.floor, "float32")) if norm.floor > 0 else size
    return let(size, lambda known: tirx.Select(known == 0, _ZERO, 1 / known) if norm.keeps_zeros else 1 / known)


def sweep_of(norm: Norm, split: int) -> Sweep:
    """Plain data in groups is gone through as rows."""
    if norm.groups > 1:
        return Sweep((norm.data[0] * norm.groups, norm.count), (1,), False, split)
    return Sweep(norm.data, norm.axes, norm.packed, split)


def swept_at(sweep: Sweep, place: Expr, part: Expr, step: Expr, lane: Expr) -> list[Expr]:
    """Where an element of `swept` is stored: as NCHW16c, or in the sweep's own shape."""
    index = sweep.index(place, part * sweep.run + step, 0 if sweep.packed else lane)
    return [index[0], index[1] // BLOCK, *index[2:], lane] if sweep.packed else index


def swept(norm: Norm, split: int, data: Operand, finish: Finish) -> te.Tensor:
    """One work-group finds the statistics of a place, and then stores its elements."""
    sweep = sweep_of(norm, split)
    data = data.reshape(sweep.shape)

    def read(index: Sequence[Expr]) -> Expr:
        return data.clamped(*index).astype("float32")

    def centred(index: Sequence[Expr], *thread: Expr) -> Expr:
        return read(index) - pivot(*thread) - mean(*thread) if norm.kind == "layer" else read(index)

    first = tirx.const(0, "int32")
    pivot = sweep.derived("pivot", lambda at, _, lane: read(sweep.index(at, first, 0 if sweep.pooled else lane)))
    total = sweep.fold("total", operator.add, _ZERO, lambda index, *thread: read(index) - pivot(*thread))
    mean = sweep.derived("mean", lambda *thread: total(*thread) / norm.count)
    spread = sweep.fold("spread", operator.add, _ZERO, lambda *where: _term(norm, centred(*where)))
    factor = sweep.derived("factor", lambda *thread: _factor(norm, spread(*thread)))

    def value(place: Expr, part: Expr, step: Expr, lane: Expr) -> Expr:
        index = sweep.index(place, part * sweep.run + step, lane)
        return (centred(index, place, part, lane) * factor(place, part, lane)).astype(norm.dtype)

    def plain(place: Expr, part: Expr, step: Expr, lane: Expr) -> Expr:
        return finish(
            value(place, part, step, lane), reshaped(swept_at(sweep, place, part, step, lane), sweep.shape, norm.data)
        )

    loops = (sweep.places, split, sweep.run, BLOCK)
    if norm.packed:
        return tiled_output(loops, norm.data[1], lambda *index: swept_at(sweep, *index), value, finish)
    return te.compute(loops, plain, OUTPUT)


def channels_together(norm: Norm) -> int | None:
    """For a norm over whole images, the channels that share their statistics."""
    if len(norm.data) != 4 or norm.axes not in ((2, 3), (1, 2, 3)):
        return None
    return norm.data[1] // norm.groups if norm.axes[0] == 1 else 1


def band_loops(norm: Norm, bands: int) -> Shape:
    """The loops of `banded`: image, channel block, band, row, column and lane."""
    batch, blocks, height, width, _ = packed_shape(norm.data)
    return (batch, blocks, bands, ceil_div(height, bands), width, BLOCK)


def banded_at(norm: Norm, bands: int, index: Sequence[Expr]) -> list[Expr]:
    """Where an element of `banded` is stored."""
    image, block, band, row, column, lane = index
    return [image, block, band * band_loops(norm, bands)[3] + row, column, lane]


def banded(norm: Norm, bands: int, data: Operand, finish: Finish) -> te.Tensor:
    """Over whole images, in three launches: the moments of each channel's bands of rows, their groups', the store."""
    (batch, channels, height, _), together = norm.data, channels_together(norm) or 1
    loops = _, blocks, _, rows, width, _ = band_loops(norm, bands)
    threads, centres = (batch, blocks, bands, BLOCK), norm.kind == "layer"

    def read(image: Expr, channel: Expr, y: Expr, x: Expr) -> Expr:
        return data.clamped(image, channel, y, x).astype("float32")

    def first_of(block: Expr, lane: Expr) -> Expr:
        return tirx.min(block * BLOCK + lane, channels - 1) // together * together

    def pivot_of(image: Expr, block: Expr, lane: Expr) -> Expr:
        return read(image, first_of(block, lane), 0, 0) if centres else _ZERO

    def pixels_of(band: Expr) -> Expr:
        return (tirx.max(tirx.min(height - band * rows, rows), 0) * width).astype("float32")

    def band_sum(name: str, term: Callable[..., Expr]) -> te.Tensor:
        def line(image: Expr, block: Expr, band: Expr, row: Expr, lane: Expr) -> Expr:
            column, thread = te.reduce_axis((0, width), "column"), (image, block, band, lane)
            value = read(image, block * BLOCK + lane, band * rows + row, column) - pivots(*thread)
            return te.sum(term(value, thread), column)

        def whole(image: Expr, block: Expr, band: Expr, lane: Expr) -> Expr:
            row = te.reduce_axis((0, rows), "row")
            return te.sum(tirx.Select(band * rows + row < height, lines(image, block, band, row, lane), _ZERO), row)

        lines = te.compute((batch, blocks, bands, rows, BLOCK), line, f"{name}_line")
        return te.compute(threads, whole, name)

    def moment(image: Expr, block: Expr, band: Expr, which: Expr, lane: Expr) -> Expr:
        return tirx.Select(which == 0, means(image, block, band, lane), spreads(image, block, band, lane))

    pivots = te.compute(threads, lambda image, block, _, lane: pivot_of(image, block, lane), "band_pivot")
    sums = band_sum("band_total", lambda value, _: value)
    means = te.compute(
        threads, lambda *at: sums(*at) / tirx.max(pixels_of(at[2]), 1) if centres else _ZERO, "band_mean"
    )
    spreads = band_sum("band_spread", lambda value, thread: _term(norm, value - means(*thread)))
    moments = te.compute((batch, blocks, bands, 2, BLOCK), moment, "moments")

    def group_sum(name: str, term: Callable[..., Expr]) -> te.Tensor:
        def whole(image: Expr, block: Expr, lane: Expr) -> Expr:
            member, band = te.reduce_axis((0, together), "member"), te.reduce_axis((0, bands), "band")
            channel = first_of(block, lane) + member
            mean, spread = (moments(image, channel // BLOCK, band, which, channel % BLOCK) for which in (0, 1))
            return te.sum(term(mean, spread, pixels_of(band), (image, block, lane)), [member, band])

        return te.compute((batch, blocks, BLOCK), whole, name)

    def statistic(image: Expr, block: Expr, which: Expr, lane: Expr) -> Expr:
        rest = tirx.Select(which == 1, centre(image, block, lane), _factor(norm, whole(image, block, lane)))
        return tirx.Select(which == 0, pivot_of(image, block, lane), rest)

    centre = group_sum("group_mean", lambda mean, _, pixels, __: mean * (pixels / norm.count))
    whole = group_sum("group_spread", lambda mean, own, pixels, at: own + pixels * _term(norm, mean - centre(*at)))
    statistics = te.compute((batch, blocks, 3, BLOCK), statistic, "statistics")

    def value(*index: Expr) -> Expr:
        image, block, y, x, lane = banded_at(norm, bands, index)
        pivot, mean, factor = (statistics(image, block, which, lane) for which in range(3))
        return ((read(image, block * BLOCK + lane, y, x) - pivot - mean) * factor).astype(norm.dtype)

    return tiled_output(loops, channels, lambda *index: banded_at(norm, bands, index), value, finish)
