"""Global pooling and softmax."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te

from ..compute import reductions
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import Operand, packed_shape
from ..target import LANES, Family
from ..workloads import GlobalPool, Softmax
from .base import Config, Effort, Template
from .steps import bind_lanes, bind_parts, launch, place, stage, unroll


@dataclass(frozen=True)
class GlobalPoolConfig(Config):
    template = "global_pool"
    split: int = 1
    """Sub-groups that each take some of the rows."""


@dataclass(frozen=True)
class SoftmaxConfig(Config):
    template = "softmax"
    repeat: int = 1
    """Softmaxes that a sub-group does in turn."""


class GlobalPoolTemplate(Template[GlobalPool, GlobalPoolConfig]):
    """A lane reduces one channel's image."""

    config = GlobalPoolConfig
    operators = (GlobalPool,)

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(split=(1, 2, 4, 8, 16))

    def fit(self, workload: GlobalPool, config: GlobalPoolConfig) -> GlobalPoolConfig:
        return GlobalPoolConfig(min(config.split, workload.data[2]))

    def misfit(self, workload: GlobalPool, config: GlobalPoolConfig, family: Family) -> str | None:
        fits = config.split * LANES <= family.work_group
        return None if fits else f"split={config.split} needs a work-group of more than {family.work_group}"

    def effort(self, workload: GlobalPool, config: GlobalPoolConfig) -> Effort:
        return Effort(workload.flops, math.prod(packed_shape(workload.data)[:2]) * config.split)

    def define(
        self, workload: GlobalPool, config: GlobalPoolConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return reductions.global_pool(workload, config.split, inputs[0], finish)

    def schedule(self, sch: s_tir.Schedule, workload: GlobalPool, config: GlobalPoolConfig, family: Family) -> None:
        *places, column, lane = sch.get_loops(sch.get_sblock(OUTPUT))
        sums, line, inside = sch.get_sblock("sums"), sch.get_sblock("line"), lane
        if (parts := stage(sch, "parts")) is not None:
            *_, part, inside = place(sch, parts, column, "shared")
            bind_parts(sch, part)
            bind_lanes(sch, inside)
        row = place(sch, sums, inside)[-1]
        pixel = place(sch, line, row)[-1]
        # Only the first sub-group stores.
        first, lane = sch.split(lane, [config.split, LANES])
        bind_parts(sch, first)
        bind_lanes(sch, lane)
        launch(sch, [*places, column])
        sch.decompose_reduction(line, pixel)
        sch.decompose_reduction(sums, row)


class SoftmaxTemplate(Template[Softmax, SoftmaxConfig]):
    """A sub-group goes along the axis three times: for the maximum, for the sum, and to store."""

    config = SoftmaxConfig
    operators = (Softmax,)

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(repeat=(1,) if family.gpu else (1, 8))

    def reads_packed(self, workload: Softmax) -> bool:
        return workload.packed

    def writes_packed(self, workload: Softmax) -> bool:
        return workload.packed

    def effort(self, workload: Softmax, config: SoftmaxConfig) -> Effort:
        return Effort(workload.flops, max(1, math.prod(workload.data) // workload.data[workload.axis] // config.repeat))

    def define(self, workload: Softmax, config: SoftmaxConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return reductions.softmax(workload, inputs[0], finish)

    def schedule(self, sch: s_tir.Schedule, workload: Softmax, config: SoftmaxConfig, family: Family) -> None:
        output = sch.get_sblock(OUTPUT)
        places = list(sch.get_loops(output))
        if workload.packed:
            lane = places.pop()
        else:
            wide = reductions.lane_axis(workload)
            places[wide], lane = sch.split(places[wide], [None, LANES])
        step = places.pop(workload.axis)
        places = places or [sch.add_unit_loop(step)]
        sch.reorder(*places, lane, step)

        names = [f"{prefix}{name}" for name in ("total", "peak") for prefix in ("", "shared_", "lane_")]
        folds = []
        for name, block in [(name, block) for name in names if (block := stage(sch, name)) is not None]:
            if name.startswith("shared_"):
                bind_lanes(sch, place(sch, block, places[-1], "warp")[-1])
                continue
            *_, own_lane, fold = place(sch, block, places[-1])
            bind_lanes(sch, own_lane)
            if workload.axis == reductions.lane_axis(workload) and not name.startswith("lane_"):
                unroll(sch, fold)
            folds.append((block, fold))
        bind_lanes(sch, lane)
        launch(sch, places, config.repeat)
        for block, fold in folds:
            sch.decompose_reduction(block, fold)
