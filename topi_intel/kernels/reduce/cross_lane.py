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

from ...shapes import sizes
from ...shapes.sizes import below, bounds, capped, is_open
from ...target import Family
from ..arithmetic import Join, folded, tree
from ..base import Config, Effort, Template, W
from ..operand import BLOCK, Expr, Shape, ceil_div, let, reshaped, unravel
from ..output import OUTPUT
from ..steps import Block, Loop, bind_lanes, bind_parts, compute_at, launch, stages_before

LONGEST_SUM = 512
"""Terms that a lane adds up one after another, before the sum moves on to a second one."""
Known = Callable[[Expr, Expr, Expr], Expr]
"""A fold's result at `(place, part, lane)`."""


@dataclass(frozen=True)
class Sweep:
    """How a tensor is gone through. A work-group has one *place* among the kept axes, and *steps* along the others.

    Its sub-groups each take a *part* of the steps. Lanes lie along one axis, which may be of either kind.
    """

    plain: Shape
    plain_axes: Shape
    packed: bool = False
    split: int = 1

    @cached_property
    def _merged(self) -> list[tuple[bool, int]]:
        """Each axis, and whether it is folded. In plain data, neighbours of one kind are one axis."""
        axes = [(axis in self.plain_axes, size) for axis, size in enumerate(self.plain)]
        if self.packed:
            return axes
        runs = itertools.groupby((axis for axis in axes if axis[1] != 1), operator.itemgetter(0))
        return [(kind, math.prod(size for _, size in run)) for kind, run in runs] or [(False, 1)]

    @property
    def shape(self) -> Shape:
        return tuple(size for _, size in self._merged)

    @property
    def wide(self) -> int:
        """The lanes' axis: that of neighbours in memory, unless it would leave most lanes idle."""
        longest = int(np.argmax([bounds(size)[1] for size in self.shape]))
        return 1 if self.packed else longest if below(self.shape[-1], 5) else len(self.shape) - 1

    @property
    def pooled(self) -> bool:
        """Whether lanes lie along a folded axis, and so pool what each has."""
        return self._merged[self.wide][0]

    def _blocks(self, folds: bool) -> list[int]:
        sizes = (ceil_div(size, BLOCK) if axis == self.wide else size for axis, size in enumerate(self.shape))
        return [size for size, (kind, _) in zip(sizes, self._merged, strict=True) if kind == folds]

    @property
    def places(self) -> int:
        return math.prod(self._blocks(False))

    @property
    def steps(self) -> int:
        return math.prod(self._blocks(True))

    @property
    def run(self) -> int:
        """Steps of one part."""
        return ceil_div(self.steps, self.split)

    def index(self, place: Expr, step: Expr, lane: Expr) -> list[Expr]:
        """The coordinates in `shape`. Past the last step or lane, one of them is past its end."""
        along = {kind: iter(unravel(at, self._blocks(kind))) for kind, at in ((False, place), (True, step))}
        index = [next(along[kind]) for kind, _ in self._merged]
        index[self.wide] = index[self.wide] * BLOCK + lane
        return index

    def in_plain(self, index: Sequence[Expr]) -> Sequence[Expr]:
        """Coordinates in `shape`, as the workload's own."""
        return reshaped(index, self.shape, self.plain)

    def fold(self, name: str, join: Join, start: Expr, term: Callable[..., Expr]) -> Known:
        """Stages that fold `term(index, place, part, lane)`. Their names say where each is kept."""
        threads, width = (self.places, self.split, BLOCK), self.shape[self.wide]
        segments = ceil_div(self.run, LONGEST_SUM) if join is operator.add else 1
        length = sizes.smaller(self.run, LONGEST_SUM) if is_open(segments) else ceil_div(self.run, segments)

        def element(step: Expr, place: Expr, part: Expr, lane: Expr) -> Expr:
            index, counts = self.index(place, step, lane), []
            if self.split * segments * length != self.steps:
                counts.append(step < self.steps)
            if self.pooled and width % BLOCK and not self.packed and not is_open(width) and width > BLOCK:
                # The last block starts early and so stays one read. Its lanes that repeat do not count.
                first = self.index(place, step, 0)[self.wide]
                index[self.wide] = tirx.min(first, width - BLOCK) + lane
                counts.append(index[self.wide] >= first)
            elif self.pooled and width % BLOCK:
                counts.append(index[self.wide] < width)
            value = term(index, place, part, lane)
            return let(value, lambda known: tirx.Select(tirx.all(*counts), known, start)) if counts else value

        def line(place: Expr, part: Expr, segment: Expr, lane: Expr) -> Expr:
            step = te.reduce_axis((0, length), "step")
            return folded(join, start, element((part * segments + segment) * length + step, place, part, lane), [step])

        def of_lines(place: Expr, part: Expr, lane: Expr) -> Expr:
            segment = te.reduce_axis((0, segments), "segment")
            return folded(join, start, lines(place, part, segment, lane), [segment])

        if segments != 1:
            lines = te.compute((*threads[:2], segments, BLOCK), line, f"{name}_line")
        known = te.compute(
            threads, of_lines if segments != 1 else lambda p, s, lane: line(p, s, 0, lane), f"{name}_own"
        )
        if self.pooled:
            lanes = self.derived(f"{name}_warp", known)
            known = self.derived(f"{name}_pooled", lambda p, s, _: tree(join, [lanes(p, s, n) for n in range(BLOCK)]))
        if self.split > 1:
            parts = self.derived(f"{name}_shared", known)
            known = self.derived(name, lambda p, _, lane: tree(join, [parts(p, n, lane) for n in range(self.split)]))
        return known

    def derived(self, name: str, value: Known) -> Known:
        """A stage that each thread computes once for its place."""
        return te.compute((self.places, self.split, BLOCK), lambda place, part, lane: value(place, part, lane), name)


JOIN_STEPS = 8
"""What the sub-groups of a split pay to join their parts, counted in steps."""
START_STEPS = 16
"""Likewise, the start of a work-group."""


@dataclass(frozen=True)
class SweepConfig(Config):
    """Knobs of a sweep."""

    split: int = 1
    """Sub-groups that each take a part of the folded axes."""
    repeat: int = 1
    """Places that a work-group does in turn."""


S = TypeVar("S", bound=SweepConfig)


class Swept(Template[W, S]):
    """The last stage has the loops place, part, perhaps a step, and lane."""

    takes_open_sizes = True

    def sweep(self, workload: W, split: int) -> Sweep:
        """How the data is gone through."""
        raise NotImplementedError

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(split=(1, 2, 4, 8, 16)) if family.gpu else dict(repeat=(1, 4, 16, 64))

    def reads_packed(self, workload: W) -> bool:
        return self.sweep(workload, 1).packed

    def fit(self, workload: W, config: S) -> S:
        sweep = self.sweep(workload, config.split)
        split = config.split if is_open(sweep.steps) else ceil_div(sweep.steps, sweep.run)
        return dataclasses.replace(config, split=split, repeat=capped(config.repeat, sweep.places))

    def misfit(self, workload: W, config: S, family: Family) -> str | None:
        fits = config.split * BLOCK <= family.work_group
        return None if fits else f"split={config.split} needs a work-group of more than {family.work_group}"

    def effort(self, workload: W, config: S) -> Effort:
        sweep = self.sweep(workload, config.split)
        threads = ceil_div(sweep.places, config.repeat) * config.split
        steps = config.repeat * (sweep.run + JOIN_STEPS * (config.split > 1)) + START_STEPS
        return Effort(threads * steps * BLOCK * 4, threads)

    def schedule(self, sch: s_tir.Schedule, workload: W, config: S, family: Family) -> None:
        """Every stage goes inside the loop over places, where its name says; then all threads are bound."""
        places, part, *steps, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        sch.reorder(lane, *steps)
        threads = [(part, lane)]
        reductions: list[tuple[Block, Loop]] = []
        for name, block in reversed(stages_before(sch, OUTPUT).items()):
            kind = name.rpartition("_")[2]
            if kind == "line":
                reductions.append((block, compute_at(sch, block, reductions[-1][1])[-1]))
                continue
            _, part, lane, *step = compute_at(sch, block, places, kind if kind in ("warp", "shared") else "local")
            threads.append((part, lane))
            reductions += [(block, loop) for loop in step]
        for part, lane in threads:
            bind_parts(sch, part)
            bind_lanes(sch, lane)
        launch(sch, [places], config.repeat)
        for block, loop in reversed(reductions):
            sch.decompose_reduction(block, loop)
