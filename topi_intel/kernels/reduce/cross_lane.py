"""Reductions along any axes, across lanes and across the sub-groups of a work-group."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from tvm import s_tir, te, tirx

from ...dtypes import DTYPES
from ...shapes import sizes
from ...shapes.sizes import below, bounds, capped, is_open
from ...target import Family
from ..arithmetic import Join, reduced, tree
from ..base import Config, Effort, Template, ThreadCost, W
from ..gemm.tiling import largest_divisor
from ..operand import BLOCK, Expr, Shape, ceil_div, let, reshaped, round_up, unravel
from ..output import OUTPUT, Finish, tiled_output
from ..steps import Block, Loop, bind_lanes, bind_parts, compute_at, extent, launch, stages_before, unroll

LONGEST_SUM = 512
"""Terms that a lane adds up one after another, before the sum moves on to a second one."""
Reduced = Callable[[Expr, Expr, Expr], Expr]
"""A reduction's result as the thread `(group, part, lane)` knows it."""


@dataclass(frozen=True)
class Reduction:
    """How a reduction is spread over threads. Each work-group has one index along the axes that are kept.

    Its sub-groups each take a *part* of the *steps* along the reduced axes. Lanes lie along one axis, of either kind.
    """

    plain: Shape
    plain_axes: Shape
    packed: bool = False
    split: int = 1
    unroll: int = 1

    @cached_property
    def _merged(self) -> list[tuple[bool, int]]:
        """Each axis, and whether it is reduced. In plain data, neighbours of one kind are one axis."""
        axes = [(axis in self.plain_axes, size) for axis, size in enumerate(self.plain)]
        if self.packed:
            return axes
        runs = itertools.groupby((axis for axis in axes if axis[1] != 1), operator.itemgetter(0))
        return [(kind, math.prod(size for _, size in run)) for kind, run in runs] or [(False, 1)]

    @property
    def shape(self) -> Shape:
        return tuple(size for _, size in self._merged)

    @property
    def lane_axis(self) -> int:
        """The lanes' axis: that of neighbours in memory, unless it would leave most lanes idle."""
        longest = int(np.argmax([bounds(size)[1] for size in self.shape]))
        return 1 if self.packed else longest if below(self.shape[-1], 5) else len(self.shape) - 1

    @property
    def crosses_lanes(self) -> bool:
        """Whether lanes lie along a reduced axis, so that their partial results must be joined."""
        return self._merged[self.lane_axis][0]

    def _blocks(self, is_reduced: bool) -> list[int]:
        sizes = (ceil_div(size, BLOCK) if axis == self.lane_axis else size for axis, size in enumerate(self.shape))
        return [size for size, (kind, _) in zip(sizes, self._merged, strict=True) if kind == is_reduced]

    @property
    def work_groups(self) -> int:
        return math.prod(self._blocks(False))

    @property
    def steps(self) -> int:
        return math.prod(self._blocks(True))

    @property
    def run(self) -> int:
        """Steps of one part."""
        return ceil_div(self.steps, self.split * self.unroll) * self.unroll

    def index(self, group: Expr, step: Expr, lane: Expr) -> list[Expr]:
        """The coordinates in `shape`. Past the last step or lane, one of them is past its end."""
        along = {kind: iter(unravel(at, self._blocks(kind))) for kind, at in ((False, group), (True, step))}
        index = [next(along[kind]) for kind, _ in self._merged]
        index[self.lane_axis] = index[self.lane_axis] * BLOCK + lane
        return index

    def in_plain(self, index: Sequence[Expr]) -> Sequence[Expr]:
        """Coordinates in `shape`, as the workload's own."""
        return reshaped(index, self.shape, self.plain)

    def reduce(self, name: str, join: Join, start: Expr, term: Callable[..., Expr]) -> Reduced:
        """Stages that reduce `term(index, group, part, lane)`. Their names say where each is kept."""
        threads, width = (self.work_groups, self.split, BLOCK), self.shape[self.lane_axis]
        segments = ceil_div(self.run, LONGEST_SUM) if join is operator.add else 1
        length = sizes.smaller(self.run, LONGEST_SUM) if is_open(segments) else ceil_div(self.run, segments)
        length = length if is_open(length) else round_up(length, self.unroll)

        def element(step: Expr, group: Expr, part: Expr, lane: Expr) -> Expr:
            counts = []
            if self.split * segments * length != self.steps:
                counts.append(step < self.steps)
                # Clamped here, where all lanes agree, the read stays a block read.
                step = tirx.min(step, self.steps - 1) if self.unroll > 1 else step
            index = self.index(group, step, lane)
            if self.crosses_lanes and width % BLOCK and not self.packed and not is_open(width) and width > BLOCK:
                # The last block starts early and so stays one read. Its lanes that repeat do not count.
                first = self.index(group, step, 0)[self.lane_axis]
                index[self.lane_axis] = tirx.min(first, width - BLOCK) + lane
                counts.append(index[self.lane_axis] >= first)
            elif self.crosses_lanes and width % BLOCK:
                counts.append(index[self.lane_axis] < width)
            value = term(index, group, part, lane)
            return let(value, lambda known: tirx.Select(tirx.all(*counts), known, start)) if counts else value

        def line(group: Expr, part: Expr, segment: Expr, lane: Expr) -> Expr:
            step = te.reduce_axis((0, length), "step")
            return reduced(join, start, element((part * segments + segment) * length + step, group, part, lane), [step])

        def of_lines(group: Expr, part: Expr, lane: Expr) -> Expr:
            segment = te.reduce_axis((0, segments), "segment")
            return reduced(join, start, lines(group, part, segment, lane), [segment])

        if segments != 1:
            lines = te.compute((*threads[:2], segments, BLOCK), line, f"{name}_line")
        known = te.compute(
            threads, of_lines if segments != 1 else lambda p, s, lane: line(p, s, 0, lane), f"{name}_own"
        )
        if self.crosses_lanes:
            lanes = self.per_thread(f"{name}_warp", known)
            known = self.per_thread(
                f"{name}_joined", lambda p, s, _: tree(join, [lanes(p, s, n) for n in range(BLOCK)])
            )
        if self.split > 1:
            parts = self.per_thread(f"{name}_shared", known)
            known = self.per_thread(name, lambda p, _, lane: tree(join, [parts(p, n, lane) for n in range(self.split)]))
        return known

    def stored_at(self, group: Expr, part: Expr, step: Expr, lane: Expr) -> list[Expr]:
        """Where an element of `mapped` is stored: as NCHW16c, or in `shape`."""
        index = self.index(group, part * self.run + step, 0 if self.packed else lane)
        return [index[0], index[1] // BLOCK, *index[2:], lane] if self.packed else index

    def mapped(self, shape: Shape, element: Callable[..., Expr], finish: Finish) -> te.Tensor:
        """A last stage with `element(index, group, part, lane)` for each element of the data, which has `shape`."""

        def value(group: Expr, part: Expr, step: Expr, lane: Expr) -> Expr:
            return element(self.index(group, part * self.run + step, lane), group, part, lane)

        def plain(group: Expr, part: Expr, step: Expr, lane: Expr) -> Expr:
            index = reshaped(self.stored_at(group, part, step, lane), self.shape, shape)
            return finish(value(group, part, step, lane), index)

        loops = (self.work_groups, self.split, self.run, BLOCK)
        if self.packed:
            return tiled_output(loops, shape[1], self.stored_at, value, finish)
        return te.compute(loops, plain, OUTPUT)

    def per_thread(self, name: str, value: Reduced) -> Reduced:
        """A stage that each thread computes once for its group."""
        return te.compute(
            (self.work_groups, self.split, BLOCK), lambda group, part, lane: value(group, part, lane), name
        )


JOIN_STEPS = 8
"""Cost of joining the sub-groups' partial results, in steps."""
START_STEPS = 16
"""Cost of starting a work-group, in steps."""


def fitting_unroll(steps: int, most: int) -> int:
    """The unrolling that rounds a number of steps up least."""
    if is_open(steps):
        return most if LONGEST_SUM % most == 0 else 1
    return ceil_div(steps, ceil_div(steps, most))


def streaming(steps: int, together: int, passes: int, dtype: str, work_group: int = 1, joins: int = 0) -> ThreadCost:
    """Of a GPU thread that goes through blocks of data, `together` at a time, and joins so many partial results."""
    size, arithmetic = steps * BLOCK * DTYPES[dtype].size, 12 * passes * steps + 8 * joins
    # The first pass waits for L2, and later ones for L1.
    waits = ceil_div(steps, together) * (220 + 60 * (passes - 1))
    return ThreadCost(work_group, 500 + waits + 2 * arithmetic, 100 + arithmetic / 2, size * passes, size)


@dataclass(frozen=True)
class CrossLaneConfig(Config):
    """Knobs of a cross-lane reduction."""

    split: int = 1
    """Sub-groups that each take a part of the reduced axes."""
    repeat: int = 1
    """Results that a work-group computes in turn."""
    unroll: int = 1
    """Steps whose reads are in flight together."""


S = TypeVar("S", bound=CrossLaneConfig)


class CrossLane(Template[W, S]):
    """Base of the templates whose last stage has the loops group, part, perhaps a step, and lane."""

    takes_open_sizes = True
    passes = 1
    """Times that it goes through the data."""

    def reduction(self, workload: W, config: S) -> Reduction:
        """How the workload is spread over threads."""
        raise NotImplementedError

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(split=(1, 2, 4, 8, 16), unroll=(1, 4, 8)) if family.gpu else dict(repeat=(1, 4, 16, 64))

    def reads_packed(self, workload: W) -> bool:
        return self.reduction(workload, self.config()).packed

    def fit(self, workload: W, config: S) -> S:
        reduction = self.reduction(workload, dataclasses.replace(config, unroll=1))
        split = config.split if is_open(reduction.steps) else ceil_div(reduction.steps, reduction.run)
        repeat = capped(config.repeat, reduction.work_groups)
        return dataclasses.replace(
            config, split=split, repeat=repeat, unroll=fitting_unroll(reduction.run, config.unroll)
        )

    def misfit(self, workload: W, config: S, family: Family) -> str | None:
        fits = config.split * BLOCK <= family.work_group
        return None if fits else f"split={config.split} needs a work-group of more than {family.work_group}"

    def effort(self, workload: W, config: S) -> Effort:
        reduction = self.reduction(workload, config)
        threads = ceil_div(reduction.work_groups, config.repeat) * config.split
        steps = config.repeat * (reduction.run + JOIN_STEPS * (config.split > 1)) + START_STEPS
        joins = (self.passes - 1 or 1) * (reduction.crosses_lanes * BLOCK + (config.split > 1) * (16 + config.split))
        cost = streaming(config.repeat * reduction.run, config.unroll, self.passes, workload.dtype, config.split, joins)
        return Effort(threads * steps * BLOCK * 4, threads, thread=cost)

    def schedule(self, sch: s_tir.Schedule, workload: W, config: S, family: Family) -> None:
        schedule_reduction(sch, OUTPUT, stages_before(sch, OUTPUT), config.unroll, config.repeat)


def unrolled_by(sch: s_tir.Schedule, loop: Loop, count: int) -> Loop:
    """Unroll so many iterations of a loop. Returns the loop that is left."""
    if count == 1:
        return loop
    outer, inner = sch.split(loop, [None, count], disable_predication=True)
    unroll(sch, inner)
    return outer


def schedule_reduction(sch: s_tir.Schedule, last: str, stages: Mapping[str, Block], together: int, repeat: int) -> None:
    """Each stage goes inside the last one's loop over work-groups, in the scope that its name ends with."""
    groups, part, *steps, lane = sch.get_loops(sch.get_sblock(last))
    sch.reorder(lane, *steps)
    threads = [(part, lane)]
    reductions: list[tuple[Block, Loop]] = []
    for name, block in reversed(list(stages.items())):
        kind = name.rpartition("_")[2]
        if kind == "line":
            reductions.append((block, unrolled_by(sch, compute_at(sch, block, reductions[-1][1])[-1], together)))
            continue
        _, part, lane, *step = compute_at(sch, block, groups, kind if kind in ("warp", "shared") else "local")
        threads.append((part, lane))
        reads = name.removesuffix("own") + "line" not in stages
        reductions += [(block, unrolled_by(sch, loop, together if reads else 1)) for loop in step]
    for step in steps:
        unrolled_by(sch, step, largest_divisor(extent(sch, step), together))
    for part, lane in threads:
        bind_parts(sch, part)
        bind_lanes(sch, lane)
    launch(sch, [groups], repeat)
    for block, loop in reversed(reductions):
        sch.decompose_reduction(block, loop)


class Normalizing(CrossLane[W, S]):
    """Base of the templates that reduce their data, and then store each of its elements in the layout it came in."""

    passes = 3

    def writes_packed(self, workload: W) -> bool:
        return self.reads_packed(workload)

    def stored_at(self, workload: W, config: S, index: Sequence[Expr]) -> Sequence[Expr]:
        return self.reduction(workload, config).stored_at(*index)

    def stored_shape(self, workload: W, config: S) -> Shape | None:
        return None if self.reads_packed(workload) else self.reduction(workload, config).shape
