"""The config and the schedule of the templates that are made of a `Sweep`'s folds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import s_tir

from ..compute.folds import Sweep
from ..compute.layout import OUTPUT
from ..compute.operand import BLOCK, ceil_div
from ..sizes import capped, is_open
from ..target import Family
from .base import Config, Effort, Template, W
from .steps import Block, Loop, bind_lanes, bind_parts, launch, place, stages_before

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
                reductions.append((block, place(sch, block, reductions[-1][1])[-1]))
                continue
            _, part, lane, *step = place(sch, block, places, kind if kind in ("warp", "shared") else "local")
            threads.append((part, lane))
            reductions += [(block, loop) for loop in step]
        for part, lane in threads:
            bind_parts(sch, part)
            bind_lanes(sch, lane)
        launch(sch, [places], config.repeat)
        for block, loop in reversed(reductions):
            sch.decompose_reduction(block, loop)
