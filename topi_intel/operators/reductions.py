"""Pools and softmax."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, s_tir, te

from ..compute import reductions, windows
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import BLOCK, Operand, Shape, packed_shape
from ..ir import op_name
from ..sizes import capped
from ..target import Family
from ..templates.base import Config, Effort, Template
from ..templates.steps import bind_lanes, bind_parts, launch, place, stage, unroll
from ..templates.windows import Window, WindowConfig
from ..workloads import GlobalPool, Pool2d, Softmax, Workload
from .matching import Graph, described, matcher, template, window_of


@matcher("nn.max_pool2d", "nn.avg_pool2d", last=True)
def _pool2d(graph: Graph, call: relax.Call) -> relax.Expr | None:
    kind = "max" if op_name(call) == "nn.max_pool2d" else "avg"

    def describe(attrs: Any, dtype: str, data: Shape) -> Workload | None:
        if (attrs.layout, attrs.out_layout) != ("NCHW", "NCHW"):
            return None
        flags = dict(ceil_mode=bool(attrs.ceil_mode), count_include_pad=kind == "avg" and bool(attrs.count_include_pad))
        return Pool2d(data, tuple(map(int, attrs.pool_size)), kind, dtype=dtype, **flags, **window_of(attrs))

    return described(graph, call, describe)


@matcher("mean", "max", "sum", last=True)
def _global_pool(graph: Graph, call: relax.Call) -> relax.Expr | None:
    def describe(attrs: Any, dtype: str, data: Shape) -> Workload | None:
        spatial = len(data) == 4 and attrs.axis is not None and sorted(int(a) % 4 for a in attrs.axis) == [2, 3]
        return GlobalPool(data, op_name(call).replace("mean", "avg"), dtype) if spatial and attrs.keepdims else None

    return described(graph, call, describe)


@matcher("nn.softmax", last=True)
def _softmax(graph: Graph, call: relax.Call) -> relax.Expr | None:
    return described(graph, call, lambda attrs, dtype, data: Softmax(data, int(attrs.axis), dtype=dtype))


@dataclass(frozen=True)
class PoolConfig(WindowConfig):
    template = "pool2d"


@template
class Pool(Window[Pool2d, PoolConfig]):
    """Max and average pooling."""

    config = PoolConfig
    operators = (Pool2d,)

    def define(self, workload: Pool2d, config: PoolConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return windows.pool2d(workload, config.pixels, inputs[0], finish)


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


@template
class GlobalPoolTemplate(Template[GlobalPool, GlobalPoolConfig]):
    """A lane reduces one channel's image."""

    config = GlobalPoolConfig
    operators = (GlobalPool,)
    takes_open_sizes = True
    packed = True

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return dict(split=(1, 2, 4, 8, 16))

    def fit(self, workload: GlobalPool, config: GlobalPoolConfig) -> GlobalPoolConfig:
        return GlobalPoolConfig(capped(config.split, workload.data[2]))

    def misfit(self, workload: GlobalPool, config: GlobalPoolConfig, family: Family) -> str | None:
        fits = config.split * BLOCK <= family.work_group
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
        first, lane = sch.split(lane, [config.split, BLOCK])
        bind_parts(sch, first)
        bind_lanes(sch, lane)
        launch(sch, [*places, column])
        sch.decompose_reduction(line, pixel)
        sch.decompose_reduction(sums, row)


@template
class SoftmaxTemplate(Template[Softmax, SoftmaxConfig]):
    """A sub-group goes along the axis three times: for the maximum, for the sum, and to store."""

    config = SoftmaxConfig
    operators = (Softmax,)
    takes_open_sizes = True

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
            places[wide], lane = sch.split(places[wide], [None, BLOCK])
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
