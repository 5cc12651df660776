"""Group and instance norms of large images, with statistics gathered by bands of rows."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te, tirx

from ...shapes.sizes import is_open
from ...target import Family
from ...workloads import Norm
from ..base import Config, Effort, Template
from ..gemm.tiling import largest_divisor
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Shape, ceil_div, packed_shape, unravel
from ..output import OUTPUT, Finish, tiled_output
from ..steps import bind_lanes, compute_at, launch, stage, stages_before, unroll
from .cross_lane import START_STEPS, Reduction, fitting_unroll, schedule_reduction, streaming, unrolled_by
from .norm import ZERO, norm_factor, norm_term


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


def _joining(norm: Norm, config: BandsConfig) -> Reduction:
    """How the moments of a group's channels and bands are joined."""
    together = channels_together(norm) or 1
    shape = norm.data[0] * (norm.data[1] // together), together * config.bands
    steps = ceil_div(shape[1], BLOCK)
    split = min(ceil_div(steps, config.unroll), 8) if config.unroll > 1 else 1
    return Reduction(shape, (1,), False, split, fitting_unroll(ceil_div(steps, split), config.unroll))


def banded(norm: Norm, config: BandsConfig, data: Operand, finish: Finish) -> te.Tensor:
    """Over whole images, in three launches: the moments of each channel's bands of rows, their groups', the store."""
    (batch, channels, height, _), together, bands = norm.data, channels_together(norm) or 1, config.bands
    loops = _, blocks, _, rows, width, _ = band_loops(norm, bands)
    threads, centres = (batch, blocks, bands, BLOCK), norm.kind == "layer"

    def read(image: Expr, channel: Expr, y: Expr, x: Expr) -> Expr:
        return data.clamped(image, channel, y, x).astype("float32")

    def first_of(block: Expr, lane: Expr) -> Expr:
        return tirx.min(block * BLOCK + lane, channels - 1) // together * together

    def pivot_of(image: Expr, block: Expr, lane: Expr) -> Expr:
        return read(image, first_of(block, lane), 0, 0) if centres else ZERO

    def pixels_of(band: Expr) -> Expr:
        return (tirx.max(tirx.min(height - band * rows, rows), 0) * width).astype("float32")

    def band_sum(name: str, term: Callable[..., Expr]) -> te.Tensor:
        def line(image: Expr, block: Expr, band: Expr, row: Expr, lane: Expr) -> Expr:
            column, thread = te.reduce_axis((0, width), "column"), (image, block, band, lane)
            value = read(image, block * BLOCK + lane, band * rows + row, column) - pivots(*thread)
            return te.sum(term(value, thread), column)

        def whole(image: Expr, block: Expr, band: Expr, lane: Expr) -> Expr:
            row = te.reduce_axis((0, rows), "row")
            return te.sum(tirx.Select(band * rows + row < height, lines(image, block, band, row, lane), ZERO), row)

        lines = te.compute((batch, blocks, bands, rows, BLOCK), line, f"{name}_line")
        return te.compute(threads, whole, name)

    def moment(image: Expr, block: Expr, band: Expr, which: Expr, lane: Expr) -> Expr:
        return tirx.Select(which == 0, means(image, block, band, lane), spreads(image, block, band, lane))

    pivots = te.compute(threads, lambda image, block, _, lane: pivot_of(image, block, lane), "band_pivot")
    sums = band_sum("band_total", lambda value, _: value)
    means = te.compute(threads, lambda *at: sums(*at) / tirx.max(pixels_of(at[2]), 1) if centres else ZERO, "band_mean")
    spreads = band_sum("band_spread", lambda value, thread: norm_term(norm, value - means(*thread)))
    moments = te.compute((batch, blocks, bands, 2, BLOCK), moment, "moments")

    joining = _joining(norm, config)

    def moments_at(index: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
        """A band's mean, spread and count of pixels."""
        at = (tirx.min(at, size - 1) for at, size in zip(index, joining.shape, strict=True))
        group, element = joining.in_plain([*at])
        (image, group), (member, band) = (
            unravel(group, (batch, channels // together)),
            unravel(element, (together, bands)),
        )
        channel = group * together + member
        mean, spread = (moments(image, channel // BLOCK, band, which, channel % BLOCK) for which in (0, 1))
        return mean, spread, pixels_of(band)

    def share_of_mean(index: Sequence[Expr], *_: Expr) -> Expr:
        mean, _spread, pixels = moments_at(index)
        return mean * (pixels / norm.count)

    def share_of_spread(index: Sequence[Expr], *thread: Expr) -> Expr:
        mean, spread, pixels = moments_at(index)
        return spread + pixels * norm_term(norm, mean - centre(*thread))

    centre = joining.reduce("group_mean", operator.add, ZERO, share_of_mean)
    whole = joining.reduce("group_spread", operator.add, ZERO, share_of_spread)
    statistics = te.compute(
        (joining.work_groups, joining.split, 2, BLOCK),
        lambda group, part, which, lane: tirx.Select(
            which == 0, centre(group, part, lane), norm_factor(norm, whole(group, part, lane))
        ),
        "statistics",
    )

    def statistic(image: Expr, block: Expr, which: Expr, lane: Expr) -> Expr:
        group = image * (channels // together) + first_of(block, lane) // together
        group, own = (group, 0) if joining.crosses_lanes else (group // BLOCK, group % BLOCK)
        joined = statistics(group, 0, tirx.min(which, 1), own)
        return tirx.Select(which == 2, pivot_of(image, block, lane), joined)

    own = te.compute((batch, blocks, 3, BLOCK), statistic, "own_statistics")

    def value(*index: Expr) -> Expr:
        image, block, y, x, lane = banded_at(norm, bands, index)
        mean, factor, pivot = (own(image, block, which, lane) for which in range(3))
        return ((read(image, block * BLOCK + lane, y, x) - pivot - mean) * factor).astype(norm.dtype)

    return tiled_output(loops, channels, lambda *index: banded_at(norm, bands, index), value, finish)


LAUNCH_STEPS = 4096
"""What two more launches cost, counted in a cross-lane reduction's steps."""


@dataclass(frozen=True)
class BandsConfig(Config):
    template = "norm_bands"
    bands: int = 1
    """Runs of rows that an image is cut into, each for a sub-group."""
    unroll: int = 1
    """Pixels whose reads are in flight together."""


@template
class BandsTemplate(Template[Norm, BandsConfig]):
    """Group and instance norms of packed data, with as many threads as a large image needs."""

    config = BandsConfig
    operators = (Norm,)
    packed = True
    takes_open_sizes = True

    def stages(self, config: BandsConfig) -> tuple[str, ...]:
        return ("moments", "statistics", "store")

    def declines(self, workload: Norm) -> str | None:
        return None if workload.packed and channels_together(workload) else "it is for whole, packed images"

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(bands=(1, 2, 4, 8, 16, 32, 64, 256), unroll=(1, 8) if family.gpu else (1,))

    def fit(self, workload: Norm, config: BandsConfig) -> BandsConfig:
        height, together = workload.data[2], largest_divisor(workload.data[3], config.unroll)
        return BandsConfig(
            config.bands if is_open(height) else ceil_div(height, ceil_div(height, config.bands)), together
        )

    def effort(self, workload: Norm, config: BandsConfig) -> Effort:
        *grid, rows, width, _ = band_loops(workload, config.bands)
        steps = rows * width + 2 * START_STEPS + 4 * (channels_together(workload) or 1)
        cost = dataclasses.replace(streaming(2 * rows * width, config.unroll, 2, workload.dtype), before=6)
        return Effort((math.prod(grid) * steps + LAUNCH_STEPS) * BLOCK * 4, math.prod(grid), thread=cost)

    def define(self, workload: Norm, config: BandsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return banded(workload, config, inputs[0], finish)

    def stored_at(self, workload: Norm, config: BandsConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return banded_at(workload, config.bands, index)

    def schedule(self, sch: s_tir.Schedule, workload: Norm, config: BandsConfig, family: Family) -> None:
        *grid, row, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        sch.reorder(lane, row, column)
        unroll(sch, compute_at(sch, sch.get_sblock("own_statistics"), lane)[-2])
        unrolled_by(sch, column, config.unroll)
        bind_lanes(sch, lane)
        launch(sch, grid)

        joins = {name: block for name, block in stages_before(sch, "statistics").items() if name.startswith("group_")}
        schedule_reduction(sch, "statistics", joins, _joining(workload, config).unroll, 1)

        *grid, which, lane = sch.get_loops(sch.get_sblock("moments"))
        sch.reorder(lane, which)
        unroll(sch, which)
        reductions = []
        for name in ("band_spread", "band_mean", "band_total", "band_pivot"):
            if (block := stage(sch, name)) is not None and (summed := compute_at(sch, block, lane)[len(grid) + 1 :]):
                line = sch.get_sblock(f"{name}_line")
                reductions += [
                    (block, summed[0]),
                    (line, unrolled_by(sch, compute_at(sch, line, summed[0])[-1], config.unroll)),
                ]
        bind_lanes(sch, lane)
        launch(sch, grid)
        for block, loop in reversed(reductions):
            sch.decompose_reduction(block, loop)
