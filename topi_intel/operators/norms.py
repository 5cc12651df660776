"""The templates of norms. `norm_forms` finds them in a graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te

from ..compute import norms
from ..compute.folds import Sweep
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import BLOCK, Expr, Operand, Shape, ceil_div
from ..sizes import is_open
from ..target import Family
from ..templates.base import Config, Effort, Template
from ..templates.steps import bind_lanes, launch, place, stage, unroll
from ..templates.sweeps import START_STEPS, SweepConfig, Swept
from ..workloads import Norm
from .matching import template

LAUNCH_STEPS = 4096
"""What two more launches cost, counted in a sweep's steps."""


@dataclass(frozen=True)
class NormConfig(SweepConfig):
    template = "norm"


@template
class NormTemplate(Swept[Norm, NormConfig]):
    """A work-group goes through its data up to three times: for the mean, for the spread, and to store."""

    config = NormConfig
    operators = (Norm,)

    def declines(self, workload: Norm) -> str | None:
        return "groups of packed channels cut across the lanes" if workload.packed and workload.groups > 1 else None

    def sweep(self, workload: Norm, split: int) -> Sweep:
        return norms.sweep_of(workload, split)

    def writes_packed(self, workload: Norm) -> bool:
        return workload.packed

    def define(self, workload: Norm, config: NormConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return norms.swept(workload, config.split, inputs[0], finish)

    def stored_at(self, workload: Norm, config: NormConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return norms.swept_at(self.sweep(workload, config.split), *index)

    def stored_shape(self, workload: Norm, config: NormConfig) -> Shape | None:
        return None if workload.packed else self.sweep(workload, config.split).shape


@dataclass(frozen=True)
class BandsConfig(Config):
    template = "norm_bands"
    bands: int = 1
    """Runs of rows that an image is cut into, each for a sub-group."""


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
        return None if workload.packed and norms.channels_together(workload) else "it is for whole, packed images"

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(bands=(1, 2, 4, 8, 16, 32, 64))

    def fit(self, workload: Norm, config: BandsConfig) -> BandsConfig:
        if is_open(workload.data[2]):
            return config
        return BandsConfig(ceil_div(workload.data[2], ceil_div(workload.data[2], config.bands)))

    def effort(self, workload: Norm, config: BandsConfig) -> Effort:
        *places, rows, width, _ = norms.band_loops(workload, config.bands)
        steps = rows * width + 2 * START_STEPS + 4 * (norms.channels_together(workload) or 1)
        return Effort((math.prod(places) * steps + LAUNCH_STEPS) * BLOCK * 4, math.prod(places))

    def define(self, workload: Norm, config: BandsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return norms.banded(workload, config.bands, inputs[0], finish)

    def stored_at(self, workload: Norm, config: BandsConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return norms.banded_at(workload, config.bands, index)

    def schedule(self, sch: s_tir.Schedule, workload: Norm, config: BandsConfig, family: Family) -> None:
        *places, row, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        sch.reorder(lane, row, column)
        launches, reductions = [(places, lane)], []
        for last, names in (
            ("statistics", ("group_spread", "group_mean")),
            ("moments", ("band_spread", "band_mean", "band_total", "band_pivot")),
        ):
            *places, which, lane = sch.get_loops(sch.get_sblock(last))
            sch.reorder(lane, which)
            unroll(sch, which)
            launches.append((places, lane))
            for name, block in [(name, block) for name in names if (block := stage(sch, name)) is not None]:
                if folds := place(sch, block, lane)[len(places) + 1 :]:
                    reductions.append((block, folds[0]))
                if (line := stage(sch, f"{name}_line")) is not None:
                    reductions.append((line, place(sch, line, folds[0])[-1]))
        for places, lane in launches:
            bind_lanes(sch, lane)
            launch(sch, places)
        for block, loop in reversed(reductions):
            sch.decompose_reduction(block, loop)
